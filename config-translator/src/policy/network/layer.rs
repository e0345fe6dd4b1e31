//! The network rules of one settings file.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use super::addresses::{self, SPECIAL_ADDRESS};
use super::host::HostName;
use super::patterns::{HostSet, Hosts, Pattern, parse_range};
use super::requests::{RequestRules, split_path};
use super::{ALLOWED, Error};
use crate::policy::{Rule, Verdict};
use crate::settings::spelling::{listed, names};
use crate::settings::{AmbiguousTarget, CredentialMode, Network, Settings};

const DENIED: &str = "network.deniedDomains";
const DENIED_RESOLVED: &str = "network.deniedResolvedAddresses";

/// How many connections the proxy opens at once, and how long it waits for each handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TlsLimits {
    /// `tlsTerminate.maxTunnels`.
    pub tunnels: u32,
    /// `tlsTerminate.handshakeTimeoutMs`.
    pub handshake: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct NetworkLayer {
    pub allowed: HostSet,
    denied: HostSet,
    denied_resolved: HostSet,
    reasons: BTreeMap<String, String>,
    pub requests: RequestRules,
    pub strict: bool,
    /// The limits of TLS termination, and the hosts left out of it.
    pub tls: Option<(TlsLimits, HostSet, Option<HostSet>)>,
    pub refuse_opaque: bool,
    pub filters: bool,
    pub require_host_match: bool,
    pub ambiguous: AmbiguousTarget,
    pub plaintext_header_set: bool,
    pub sigv4: crate::settings::Sigv4,
}

impl NetworkLayer {
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        let network = &settings.network;
        let mut allowed = HostSet::new(ALLOWED, &network.allowed_domains)?;
        for &port in &network.allow_local_ports {
            allowed.insert(Pattern {
                hosts: Hosts::Name("localhost".into()),
                port: Some(port),
                rule: Rule::entry("network.allowLocalPorts", port.to_string()),
            });
        }
        let mut denied_resolved = HostSet::default();
        for entry in &network.denied_resolved_addresses {
            let range = parse_range(entry).ok_or_else(|| {
                let plain = || "it is neither an IP address nor a CIDR range".to_owned();
                Error::new(
                    DENIED_RESOLVED,
                    entry,
                    names::host(entry).unwrap_or_else(plain),
                )
            })?;
            denied_resolved.insert(Pattern {
                hosts: Hosts::Range(range),
                port: None,
                rule: Rule::entry(DENIED_RESOLVED, entry.as_str()),
            });
        }
        let tls = network.tls_terminate.as_ref().map(|tls| {
            let limits = TlsLimits {
                tunnels: tls.max_tunnels.unwrap_or(256),
                handshake: Duration::from_millis(tls.handshake_timeout_ms.unwrap_or(10_000).into()),
            };
            let excluded =
                HostSet::new("network.tlsTerminate.excludeDomains", &tls.exclude_domains);
            let only = tls
                .only_domains
                .as_ref()
                .map(|hosts| HostSet::new("network.tlsTerminate.onlyDomains", hosts));
            Ok::<_, Error>((limits, excluded?, only.transpose()?))
        });
        Ok(Self {
            allowed,
            denied: HostSet::new(DENIED, &network.denied_domains)?,
            denied_resolved,
            reasons: network.denied_domain_reasons.clone(),
            requests: RequestRules::new(network)?,
            strict: network.strict_allowlist,
            tls: tls.transpose()?,
            filters: network.filter_request,
            refuse_opaque: network.refuse_opaque_tunnels,
            require_host_match: network.require_host_match,
            ambiguous: network.ambiguous_request_target,
            plaintext_header_set: network.allow_plaintext_header_set,
            sigv4: settings.credentials.sigv4,
        })
    }

    /// Refuses a masked credential whose hosts are unclear or unreachable, or whose `extract`
    /// cannot work.
    pub fn check_credentials(&self, settings: &Settings) -> Result<(), Error> {
        let variables = settings.credentials.env_vars.iter().map(|v| {
            let place = ("credentials.envVars", &v.name);
            (v.mode, place, &v.extract, &v.inject_hosts)
        });
        let files = settings.credentials.files.iter().map(|f| {
            let place = ("credentials.files", &f.path);
            (f.mode, place, &f.extract, &f.inject_hosts)
        });
        let entries = variables.chain(files);
        let ambiguity = LazyCell::new(|| ambiguous_recipients(&settings.network));
        for (_, (key, name), extract, hosts) in entries.filter(|e| e.0 == CredentialMode::Mask) {
            if hosts.is_none()
                && let Some(problem) = &*ambiguity
            {
                return Err(Error::new(key, name, problem));
            }
            for entry in hosts.iter().flatten() {
                let key = "credentials: injectHosts";
                let pattern = Pattern::parse(key, entry)?;
                if !self.allowed.spans(&pattern) && !self.requests.hosts().spans(&pattern) {
                    let problem = "nothing allows that host; add it to network.allowedDomains";
                    return Err(Error::new(key, entry, problem));
                }
            }
            let Some(extract) = extract else { continue };
            let problem = match regex_lite::Regex::new(extract) {
                Ok(regex) if regex.captures_len() > 1 => continue,
                Ok(_) => "it needs a group in parentheses around the secret".to_owned(),
                Err(error) => error.to_string(),
            };
            return Err(Error::new("credentials: extract", extract, problem));
        }
        Ok(())
    }

    pub fn may_connect(&self, host: &HostName, port: u16) -> Verdict {
        let denial = self.denied.find(host, port).map(|pattern| &pattern.rule);
        if let Some(rule) = denial.or_else(|| self.requests.closing(host, port)) {
            return Verdict::deny(rule.clone());
        }
        let Some(allowing) = self.allowing(host).find(|entry| entry.covers_port(port)) else {
            return Verdict::deny(Rule::bare(ALLOWED));
        };
        let closed = match host.address() {
            Some(address) => self.closing(host, address, port, &[]),
            None if host.is_loopback() && !self.names_loopback(host, port) => {
                Some(Rule::entry(SPECIAL_ADDRESS, "loopback"))
            }
            None => None,
        };
        closed.map_or_else(|| Verdict::allow(allowing.rule.clone()), Verdict::deny)
    }

    /// The verdict for the most permitted port of `host`.
    pub fn may_resolve(&self, host: &HostName) -> Verdict {
        if let Some(denial) = self.denied.on(host).find(|entry| entry.port.is_none()) {
            return Verdict::deny(denial.rule.clone());
        }
        // A host that is asked about needs an address to be asked at.
        if let Some(rule) = [0, 80, 443]
            .iter()
            .filter_map(|port| self.requests.closing(host, *port))
            .find(|rule| rule.key == super::ASK_READ)
        {
            return Verdict::allow(rule.clone());
        }
        let mut verdict = Verdict::deny(Rule::bare(ALLOWED));
        for entry in self.allowing(host) {
            // No entry names port 0, so it stands for a port that none singles out.
            verdict = self.may_connect(host, entry.port.unwrap_or(0));
            if verdict.allowed {
                break;
            }
        }
        verdict
    }

    /// The rule that keeps `host` from being dialled at `address`. `own` has this host's addresses.
    pub fn closing(
        &self,
        host: &HostName,
        address: IpAddr,
        port: u16,
        own: &[IpAddr],
    ) -> Option<Rule> {
        let literal = HostName::from(address);
        // A wide range such as 0.0.0.0/0 is not a choice to open each closed range inside it.
        let listed = |inside: &dyn Fn(&IpNet) -> bool| {
            let mut entries = self.allowing(&literal).filter(|e| e.covers_port(port));
            entries.any(|entry| match &entry.hosts {
                Hosts::Range(range) => inside(range),
                Hosts::Name(_) => true,
                Hosts::Any | Hosts::Below(_) => false,
            })
        };
        for destination in addresses::destinations(address) {
            let name = HostName::from(destination);
            let mut denials = self.denied.on(&name).filter(|e| e.covers_port(port));
            if let Some(denial) = denials.find(|entry| entry.hosts != Hosts::Any) {
                return Some(denial.rule.clone());
            }
            if address.is_loopback() && host.is_loopback() {
                let mut entries = self.allowing(host).filter(|e| e.covers_port(port));
                if entries.any(|entry| matches!(entry.hosts, Hosts::Name(_) | Hosts::Below(_))) {
                    continue;
                }
            }
            let resolved = self.denied_resolved.on(&name);
            let resolved = resolved.filter_map(|entry| match entry.hosts {
                Hosts::Range(range) => Some((range, entry.rule.clone())),
                _ => None,
            });
            for (closed, rule) in resolved.chain(addresses::special(destination)) {
                if !listed(&|range| closed.contains(range) || range.addr() == range.broadcast()) {
                    return Some(rule);
                }
            }
            if own.contains(&destination) && !listed(&|range| range.prefix_len() > 0) {
                return Some(Rule::entry(SPECIAL_ADDRESS, "this host"));
            }
        }
        None
    }

    pub fn address_rule(&self, port: u16) -> Option<Rule> {
        let mut lists = [&self.denied_resolved, &self.denied].into_iter();
        Some(lists.find_map(|list| list.first_range(port))?.rule.clone())
    }

    pub fn reason(&self, rule: &Rule) -> Option<&str> {
        match (rule.key, &rule.entry) {
            (DENIED, Some(entry)) => self.reasons.get(&**entry).map(String::as_str),
            _ => self.requests.reason(rule),
        }
    }

    fn allowing(&self, host: &HostName) -> impl Iterator<Item = &Pattern> {
        self.allowed.on(host).chain(self.requests.hosts().on(host))
    }

    /// Whether `host` is a loopback name that an entry lets through on purpose, which `*` is not.
    fn names_loopback(&self, host: &HostName, port: u16) -> bool {
        let deliberate = |entry: &Pattern| match &entry.hosts {
            Hosts::Any => false,
            Hosts::Range(range) => range.addr().is_loopback(),
            Hosts::Name(_) | Hosts::Below(_) => true,
        };
        host.is_loopback() && (self.allowing(host)).any(|e| e.covers_port(port) && deliberate(e))
    }
}

/// What to tell about a mask without `injectHosts`, unless at most one host is allowed.
fn ambiguous_recipients(network: &Network) -> Option<String> {
    let granted = network.allow_read.iter().chain(&network.allow_write);
    let granted = granted.filter_map(|entry| Some(split_path(entry.path.as_ref()?).ok()?.0));
    let entries = network.allowed_domains.iter().map(String::as_str);
    let (mut single, mut wide) = (BTreeMap::new(), false);
    for entry in entries.chain(granted) {
        let host = match Pattern::parse(ALLOWED, entry).map(|pattern| pattern.hosts) {
            Ok(Hosts::Name(name)) => name.into(),
            Ok(Hosts::Range(range)) if range.addr() == range.broadcast() => range.to_string(),
            _ => {
                wide = true;
                continue;
            }
        };
        single.entry(host).or_insert(entry);
    }
    if !wide && single.len() <= 1 {
        return None;
    }
    let mut hosts: Vec<_> = single.into_values().collect();
    hosts.extend(wide.then_some("HOST"));
    Some(format!(
        r#"more than one host is allowed, so say which may get this secret: add "injectHosts": [{}] to its entry, with only the hosts that it is for"#,
        listed(&hosts)
    ))
}
