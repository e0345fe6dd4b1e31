//! Entries such as `*.example.com:443`, and sets of them that answer in time that does not grow
//! with their size.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use ipnet::IpNet;

use super::Error;
use super::host::{HostName, split_port};
use crate::policy::Rule;
use crate::settings::spelling::names;

const LOCALHOST: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Hosts {
    Any,
    Name(Box<str>),
    /// Every name under this one, but not the name itself.
    Below(Box<str>),
    Range(IpNet),
}

/// One entry of a list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Pattern {
    pub hosts: Hosts,
    pub port: Option<u16>,
    pub rule: Rule,
}

impl Pattern {
    pub fn parse(key: &'static str, entry: &str) -> Result<Self, Error> {
        let refuse = |problem| Error::new(key, entry, names::host(entry).unwrap_or(problem));
        let (hosts, port) = read(entry).map_err(refuse)?;
        let rule = Rule::entry(key, Arc::<str>::from(entry));
        Ok(Self { hosts, port, rule })
    }

    pub fn covers_port(&self, port: u16) -> bool {
        self.port.is_none_or(|own| own == port)
    }
}

fn read(entry: &str) -> Result<(Hosts, Option<u16>), String> {
    if entry.contains("://") {
        return Err("write the host alone, without a scheme".into());
    }
    if let Some(range) = parse_range(entry) {
        // Without a prefix length, the last group of an IPv6 address could be meant as a port.
        if entry.contains('/') || !entry.contains(':') {
            return Ok((Hosts::Range(range), None));
        }
    }
    let (host, port) = split_port(entry).map_err(|error| error.to_string())?;
    let hosts = match host {
        "" => return Err("the host is missing; every host is written as *".into()),
        "*" => Hosts::Any,
        _ if host.contains('/') => {
            Hosts::Range(parse_range(host).ok_or(
                "it is not a CIDR range; paths belong in allowRead and the lists beside it",
            )?)
        }
        _ => {
            let parent = host.strip_prefix("*.");
            let host = parent.unwrap_or(host);
            if host.contains('*') {
                return Err("a * stands alone or as the first label, as in *.example.com".into());
            }
            let host = HostName::parse(host).map_err(|error| error.to_string())?;
            match (host.name(), host.address(), parent) {
                (Some(name), _, None) => Hosts::Name(name.into()),
                (Some(name), _, Some(_)) => Hosts::Below(name.into()),
                (_, Some(address), None) => Hosts::Range(address.into()),
                _ => return Err("a range of addresses is written as in 192.0.2.0/24".into()),
            }
        }
    };
    Ok((hosts, port))
}

/// Reads an address or a CIDR range, with or without brackets. IPv4-mapped ones become IPv4.
pub(super) fn parse_range(text: &str) -> Option<IpNet> {
    let bare = text.replace(['[', ']'], "");
    let range = match bare.parse::<IpAddr>() {
        Ok(address) => IpNet::from(address),
        Err(_) => bare.parse::<IpNet>().ok()?.trunc(),
    };
    match (range.addr(), range.addr().to_canonical()) {
        (IpAddr::V6(_), mapped @ IpAddr::V4(_)) => {
            IpNet::new(mapped, range.prefix_len().checked_sub(96)?).ok()
        }
        _ => Some(range),
    }
}

/// A list of host patterns, indexed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostSet {
    any: Vec<Pattern>,
    names: HashMap<Box<str>, Vec<Pattern>>,
    below: HashMap<Box<str>, Vec<Pattern>>,
    ranges: HashMap<IpNet, Vec<Pattern>>,
    prefix_lengths: BTreeSet<u8>,
}

impl HostSet {
    /// Reads the entries of the list `key`.
    pub fn new(key: &'static str, entries: &[String]) -> Result<Self, Error> {
        let mut set = Self::default();
        for entry in entries {
            set.insert(Pattern::parse(key, entry)?);
        }
        Ok(set)
    }

    /// Whether an entry covers `host` on `port`.
    pub fn contains(&self, host: &HostName, port: u16) -> bool {
        self.find(host, port).is_some()
    }

    pub(super) fn insert(&mut self, pattern: Pattern) {
        let bucket = match &pattern.hosts {
            Hosts::Any => &mut self.any,
            Hosts::Name(name) => self.names.entry(name.clone()).or_default(),
            Hosts::Below(name) => self.below.entry(name.clone()).or_default(),
            Hosts::Range(range) => {
                self.prefix_lengths.insert(range.prefix_len());
                self.ranges.entry(*range).or_default()
            }
        };
        bucket.reserve_exact(1);
        bucket.push(pattern);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.any.is_empty()
            && self.names.is_empty()
            && self.below.is_empty()
            && self.ranges.is_empty()
    }

    /// The first entry, in the order of the alphabet, that covers addresses on `port`.
    pub(super) fn first_range(&self, port: u16) -> Option<&Pattern> {
        let ranges = self.ranges.values().flatten();
        let ranges = ranges.filter(|pattern| pattern.covers_port(port));
        ranges.min_by_key(|pattern| &pattern.rule.entry)
    }

    /// The most specific entry that covers `host` on `port`.
    pub(super) fn find(&self, host: &HostName, port: u16) -> Option<&Pattern> {
        self.on(host).find(|pattern| pattern.covers_port(port))
    }

    /// The entries that cover `host` on some port, most specific first.
    ///
    /// A program that dials `localhost` is seen dialling an address, so the name and its two
    /// addresses stand for each other.
    pub(super) fn on<'a>(&'a self, host: &HostName) -> impl Iterator<Item = &'a Pattern> + use<'a> {
        let mut found = Vec::new();
        if let Some(name) = host.name() {
            found.extend(self.names.get(name));
            let parents = name.match_indices('.').map(|(dot, _)| &name[dot + 1..]);
            found.extend(parents.filter_map(|parent| self.below.get(parent)));
            if name == "localhost" {
                found.extend(LOCALHOST.into_iter().flat_map(|own| self.around(own)));
            }
        }
        if let Some(address) = host.address() {
            if LOCALHOST.contains(&address) {
                found.extend(self.names.get("localhost"));
            }
            found.extend(self.around(address));
        }
        found.into_iter().flatten().chain(&self.any)
    }

    /// Whether the entries cover every host that `pattern` does, on some port.
    pub(super) fn spans(&self, pattern: &Pattern) -> bool {
        let host = match &pattern.hosts {
            Hosts::Any => return !self.is_empty(),
            Hosts::Name(name) => HostName::parse(name),
            // Only a wildcard covers a label that nobody would list.
            Hosts::Below(name) => HostName::parse(&format!("_.{name}")),
            Hosts::Range(range) => Ok(range.addr().into()),
        };
        host.is_ok_and(|host| self.on(&host).next().is_some())
    }

    fn around(&self, address: IpAddr) -> impl Iterator<Item = &Vec<Pattern>> {
        let lengths = self.prefix_lengths.iter().rev();
        let ranges = lengths.filter_map(move |&length| IpNet::new(address, length).ok());
        ranges.filter_map(|range| self.ranges.get(&range.trunc()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn covers(entry: &str, authority: &str) -> bool {
        let (host, port) = HostName::parse_with_port(authority).unwrap();
        let set = HostSet::new("list", &[entry.to_owned()]).unwrap();
        set.contains(&host, port.unwrap())
    }

    #[test]
    fn each_form_of_entry_covers_what_it_says_and_no_more() {
        for (entry, inside, outside) in [
            ("a.test", "a.test:1", "b.a.test:1"),
            ("*.a.test", "c.b.a.test:1", "a.test:1"),
            ("*.a.test", "b.a.test:1", "ba.test:1"),
            ("A.Test.:443", "a.test:443", "a.test:80"),
            ("*:22", "192.0.2.1:22", "a.test:23"),
            ("bücher.test", "xn--bcher-kva.test:1", "bucher.test:1"),
            ("192.0.2.1", "[::ffff:192.0.2.1]:1", "192.0.2.2:1"),
            ("192.0.2.9/24:5432", "192.0.2.200:5432", "192.0.3.1:5432"),
            ("[2001:db8::1]:443", "[2001:db8:0::1]:443", "[::1]:443"),
            ("2001:db8::/32", "[2001:db8::5]:1", "[2001:db9::5]:1"),
            ("[2001:db8::]/32:80", "[2001:db8::5]:80", "[2001:db8::5]:1"),
            ("::ffff:192.0.2.0/120", "192.0.2.7:1", "192.0.3.7:1"),
            ("localhost:80", "[::1]:80", "127.0.0.2:80"),
            ("127.0.0.1:80", "localhost:80", "[::1]:80"),
        ] {
            assert!(covers(entry, inside), "{entry} should cover {inside}");
            assert!(!covers(entry, outside), "{entry} covers {outside}");
        }
    }

    #[test]
    fn a_bad_entry_is_refused_with_its_fix() {
        for (entry, fix) in [
            ("https://a.test", "without a scheme"),
            ("a.test/path", "allowRead"),
            ("a*.test", "first label"),
            (":443", "written as *"),
            ("2001:db8::1:443", "brackets"),
            ("a.test:http", "1 to 65535"),
            ("*.192.0.2.1", "192.0.2.0/24"),
        ] {
            let error = Pattern::parse("list", entry).unwrap_err().to_string();
            assert!(error.contains(entry) && error.contains(fix), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_text_is_read_or_refused(text in r"[a0-9xü*.:/\[\]%\x00 ]{0,16}") {
            let _ = Pattern::parse("list", &text);
            if let Ok(host) = HostName::parse(&text) {
                prop_assert_eq!(HostName::parse(&host.to_string()), Ok(host));
            }
        }

        #[test]
        fn the_index_agrees_with_trying_each_entry(
            entries in prop::collection::vec(r"(\*\.)?([ab]\.){0,2}[ab]", 0..6),
            name in r"([ab]{1,2}\.){0,3}[ab]",
        ) {
            let expected = entries.iter().any(|entry| match entry.strip_prefix('*') {
                Some(suffix) => name.ends_with(suffix),
                None => name == *entry,
            });
            let set = HostSet::new("list", &entries).unwrap();
            prop_assert_eq!(set.contains(&HostName::parse(&name).unwrap(), 1), expected);
        }
    }
}
