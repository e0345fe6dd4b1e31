//! What names a host: entries, SOCKS5, a TLS hello, a DNS query and a hosts file.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::task::{Context, Poll, Waker};

use config_translator::policy::network::{HostName, HostSet, Parent, Parents};
use srt_proxy::dns;
use srt_proxy::name_files::hosts_entries;
use srt_proxy::socks::Message;
use srt_proxy::tunnel::hello;
use srt_proxy::tunnel::hello::Progress;

use super::assert_normal;

/// An entry, a newline and a destination: a name has one spelling, and an entry covers itself.
pub fn host_pattern(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let (entry, destination) = text.split_once('\n').unwrap_or((&text, &text));
    let set = HostSet::new("network.allowedDomains", &[entry.to_owned()]);
    if let Ok((host, port)) = HostName::parse_with_port(destination) {
        assert_normal(&host);
        let covered = set.map(|set| set.contains(&host, port.unwrap_or(443)));
        assert!(entry != destination || covered.unwrap_or(true));
    }
    // A proxy's URL is a login and a destination, and no error repeats the login.
    let url = format!("socks5://me:{}@{destination}", "\u{f8ff}".repeat(8));
    match Parent::parse("HTTP_PROXY", &url) {
        Ok(parent) => assert_normal(&parent.host),
        Err(error) => assert!(!error.entry.contains("me:\u{f8ff}") || text.contains('\u{f8ff}')),
    }
    Parents::from_variables(&[("NO_PROXY".into(), entry.into())]);
}

/// A SOCKS5 destination is normalised, and a parent proxy would be told the same one.
pub fn socks(bytes: &[u8]) {
    let read = |mut bytes: &[u8]| {
        let reading = std::pin::pin!(Message::read(&mut bytes));
        match reading.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(message) => message.ok(),
            Poll::Pending => unreachable!("a slice is always ready"),
        }
    };
    if let Some(message) = read(bytes)
        && let Ok((host, port)) = &message.place
    {
        assert_normal(host);
        let passed_on = Message::encode(message.code, host, *port);
        assert_eq!(read(&passed_on), Some(message));
    }
}

/// How a TLS hello is cut into packets does not change what is read from it.
pub fn tls_hello(bytes: &[u8]) {
    let whole = hello::read(bytes);
    for cut in (1..bytes.len()).filter(|cut| *cut < 12 || cut % 61 == 0) {
        let early = hello::read(&bytes[..cut]);
        if matches!(early, Ok(Progress::NotTls | Progress::Complete(_))) {
            assert_eq!(early, whole, "after {cut} bytes");
        }
    }
}

/// A response fits a plain UDP packet and gets none itself, and the name that is judged is the one
/// in the query, label for label.
pub fn dns_query(bytes: &[u8]) {
    let found = Some((Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST));
    let response = dns::respond(bytes, |query| {
        if let Some(host) = dns::host_in(query) {
            assert_normal(&host);
            let labels = query.name.iter().map(<[u8]>::to_ascii_lowercase);
            assert!(
                labels.eq(host.to_string().split('.').map(str::as_bytes)),
                "{host}"
            );
        }
        found
    });
    if let Some(response) = response {
        assert!(response.len() <= 512 && response[..2] == bytes[..2]);
        assert_eq!(dns::respond(&response, |_| found), None);
    }
}

/// The hosts file that a workload sees has its own name, leads only to the loopback, and is final.
pub fn hosts_file(bytes: &[u8]) {
    let cover = |original: &[u8]| {
        let mut files =
            srt_proxy::name_files::name_files("box", &|_| Ok(original.to_vec())).into_iter();
        files.find_map(|(path, content)| path.ends_with("hosts").then_some(content))
    };
    let seen = cover(bytes).unwrap_or_else(|| bytes.to_vec());
    assert_eq!(cover(&seen), None);
    let text = String::from_utf8_lossy(&seen);
    assert!(hosts_entries(&text).any(|(_, names)| names.contains(&"box")));
    for (address, names) in hosts_entries(&text) {
        let of_groups = names.iter().all(|name| name.starts_with("ip6-"));
        assert!(address.is_loopback() || of_groups, "{address} {names:?}");
    }
}
