//! Which host a key belongs to, by the user's `known_hosts`.

use config_translator::policy::network::HostName;
use ring::hmac;
use ssh_agent_lib::ssh_key::known_hosts::{Entry, HostPatterns, Marker};
use ssh_agent_lib::ssh_key::public::KeyData;

const DEFAULT_PORT: u16 = 22;

pub struct KnownHosts(Vec<Entry>);

/// How the file spells a host.
fn spelled(host: &HostName, port: u16) -> String {
    let host = host
        .address()
        .map_or(host.to_string(), |address| address.to_string());
    if port == DEFAULT_PORT {
        host
    } else {
        format!("[{host}]:{port}")
    }
}

/// Without a port any will do. A pattern with a wildcard vouches for no one host.
fn names(patterns: &HostPatterns, host: &HostName, port: Option<u16>) -> bool {
    match patterns {
        HostPatterns::Patterns(names) => names.iter().any(|name| {
            let own = name
                .rsplit_once("]:")
                .map_or(Some(DEFAULT_PORT), |(_, own)| own.parse().ok());
            port.or(own)
                .is_some_and(|port| name.eq_ignore_ascii_case(&spelled(host, port)))
        }),
        HostPatterns::HashedName { salt, hash } => {
            let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, salt);
            let mut ports = port.map_or(1..=u16::MAX, |port| port..=port);
            ports.any(|port| hmac::sign(&key, spelled(host, port).as_bytes()).as_ref() == hash)
        }
    }
}

impl KnownHosts {
    /// As ssh does, it passes over a line that it cannot read.
    pub fn parse(text: &str) -> Self {
        let lines = text
            .lines()
            .map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
        Self(
            lines
                .filter(|line| !line.starts_with('#'))
                .filter_map(|line| line.parse().ok())
                .collect(),
        )
    }

    fn with_key(&self, key: &KeyData) -> impl Iterator<Item = &Entry> {
        self.0
            .iter()
            .filter(move |entry| entry.public_key().key_data() == key)
    }

    /// The keys that the file gives one of `hosts`, and has not revoked.
    pub fn is_of(&self, key: &KeyData, (host, port): &(HostName, Option<u16>)) -> bool {
        self.with_key(key)
            .all(|entry| entry.marker() != Some(&Marker::Revoked))
            && self
                .with_key(key)
                .any(|entry| entry.marker().is_none() && names(entry.host_patterns(), host, *port))
    }

    /// The first name that the file has for `key` in plain text.
    pub fn name_of(&self, key: &KeyData) -> Option<String> {
        self.with_key(key)
            .find_map(|entry| match entry.host_patterns() {
                HostPatterns::Patterns(names) if entry.marker().is_none() => {
                    Some(names.first()?.replace(['[', ']'], ""))
                }
                _ => None,
            })
    }

    pub fn has(&self, key: &KeyData) -> bool {
        self.with_key(key).next().is_some()
    }
}
