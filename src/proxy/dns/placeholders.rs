//! The addresses that stand for names inside the sandbox.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use config_translator::policy::network::HostName;

/// 198.19.0.0/17 and 2001:2::/113 lie in the ranges kept for benchmarks (RFC 2544 and RFC 5180).
const FIRST_V4: u32 = Ipv4Addr::new(198, 19, 0, 0).to_bits();
const FIRST_V6: u128 = Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 0).to_bits();
const ADDRESSES: u16 = 1 << 15;
/// Only half of the addresses are in use, so that a forgotten one rests before it names another.
const REMEMBERED: u16 = ADDRESSES / 2;

#[derive(Default)]
pub struct PlaceholderAddresses {
    numbers: HashMap<HostName, u16>,
    names: HashMap<u16, HostName>,
    latest: u16,
}

impl PlaceholderAddresses {
    pub fn addresses(&mut self, host: HostName) -> (Ipv4Addr, Ipv6Addr) {
        let known = self.numbers.get(&host).copied();
        let number = known.unwrap_or_else(|| self.assign(host));
        let v4 = FIRST_V4 + u32::from(number);
        (v4.into(), (FIRST_V6 + u128::from(number)).into())
    }

    pub fn name(&self, address: IpAddr) -> Option<HostName> {
        let number = match address {
            IpAddr::V4(address) => address.to_bits().checked_sub(FIRST_V4)?.into(),
            IpAddr::V6(address) => address.to_bits().checked_sub(FIRST_V6)?,
        };
        self.names.get(&number.try_into().ok()?).cloned()
    }

    fn assign(&mut self, host: HostName) -> u16 {
        self.latest = (self.latest + 1) % ADDRESSES;
        if let Some(oldest) = self.names.remove(&((self.latest + REMEMBERED) % ADDRESSES)) {
            self.numbers.remove(&oldest);
        }
        self.names.insert(self.latest, host.clone());
        self.numbers.insert(host, self.latest);
        self.latest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_name_is_forgotten_and_its_address_rests() {
        let host = |number: u16| HostName::parse(&format!("n{number}.test")).unwrap();
        let mut placeholders = PlaceholderAddresses::default();
        let (v4, v6) = placeholders.addresses(host(0));
        for number in 1..REMEMBERED {
            placeholders.addresses(host(number));
        }
        assert_eq!(placeholders.addresses(host(0)), (v4, v6));
        assert_eq!(placeholders.name(v4.into()), Some(host(0)));
        assert_eq!(placeholders.name(v6.into()), Some(host(0)));
        for number in REMEMBERED..ADDRESSES {
            placeholders.addresses(host(number));
            assert_eq!(placeholders.name(v4.into()), None);
        }
        assert_eq!(placeholders.numbers.len(), usize::from(REMEMBERED));
    }
}
