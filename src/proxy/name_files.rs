//! The `resolv.conf` and `hosts` that send a workload's lookups to the DNS listener.

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

/// Where the DNS listener listens. Resolvers also ask there when they find no `resolv.conf`.
use srt_protocol::relay::DNS_ADDRESS;

const RESOLV_CONF: &str = "/etc/resolv.conf";
const HOSTS: &str = "/etc/hosts";

/// The files to cover, each with its new content. One that is absent or right already is left out.
pub fn name_files(
    hostname: &str,
    read: &dyn Fn(&Path) -> io::Result<Vec<u8>>,
) -> Vec<(PathBuf, Vec<u8>)> {
    let mut files = Vec::new();

    if read(Path::new(RESOLV_CONF)).is_ok() {
        files.push((RESOLV_CONF.into(), resolv_conf(DNS_ADDRESS.ip())));
    }
    if let Ok(original) = read(Path::new(HOSTS)) {
        let hosts = inner_hosts(&String::from_utf8_lossy(&original), hostname);
        files.extend(hosts.map(|hosts| (HOSTS.into(), hosts.into_bytes())));
    }
    files
}

/// With no search list, the rules see each name as the program wrote it.
pub fn resolv_conf(server: IpAddr) -> Vec<u8> {
    format!("nameserver {server}\nsearch .\n").into_bytes()
}

/// Each line of a hosts file, as its address and its names.
pub fn hosts_entries(text: &str) -> impl Iterator<Item = (IpAddr, Vec<&str>)> {
    text.lines().filter_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        Some((words.next()?.parse().ok()?, words.collect()))
    })
}

/// Keeps the loopback entries. Any other name has to get a placeholder, or the rules would see only
/// the address that the file gave for it.
fn inner_hosts(original: &str, hostname: &str) -> Option<String> {
    let (kept, dropped): (Vec<_>, Vec<_>) =
        hosts_entries(original).partition(|(address, _)| address.is_loopback());
    let has_own = hostname.is_empty() || kept.iter().any(|(_, names)| names.contains(&hostname));
    // Debian's file names multicast groups, which are no reason for a mount.
    let harmless = |(_, names): &(_, Vec<&str>)| names.iter().all(|name| name.starts_with("ip6-"));
    if has_own && dropped.iter().all(harmless) {
        return None;
    }
    let own = (!has_own).then(|| (IpAddr::from([127, 0, 0, 1]), vec![hostname]));
    let line = |(address, names): (IpAddr, Vec<&str>)| format!("{address} {}\n", names.join(" "));
    Some(kept.into_iter().chain(own).map(line).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_entries_and_the_own_name_stay() {
        let original = "127.0.0.1 localhost # us\n192.0.2.1 db.test\n192.0.2.2\tbox\nnonsense\n";
        let hosts = inner_hosts(original, "box").unwrap();
        assert_eq!(hosts, "127.0.0.1 localhost\n127.0.0.1 box\n");
        assert_eq!(inner_hosts(&(hosts + "ff02::1 ip6-allnodes"), "box"), None);
    }
}
