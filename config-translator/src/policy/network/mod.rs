//! Which hosts a workload may reach, and what it may ask of them.

mod addresses;
mod consent;
pub(super) mod glob;
mod host;
mod layer;
mod parent;
mod path;
mod patterns;
mod requests;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

pub use addresses::SPECIAL_ADDRESS;
pub use consent::{Consent, Objection};
pub use host::{BadHost, HostName};
use layer::NetworkLayer;
pub use layer::TlsLimits;
pub use parent::{Parent, ParentProtocol, Parents, Traffic};
pub use path::RequestPath;
pub use patterns::HostSet;
pub use requests::{ASK_READ, Access};

use super::{Rule, Verdict};
use crate::settings::{AmbiguousTarget, Publish, Settings, Sigv4, Unsignable, shortened};

/// Where the proxy listens inside a sandbox that has a loopback of its own.
pub const PROXY_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 61080);

const ALLOWED: &str = "network.allowedDomains";
/// The rule that refuses a host which no list names.
pub const UNLISTED: Rule = Rule::bare(ALLOWED);

/// An entry that cannot be enforced.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key}: {:?}: {problem}", shortened(entry))]
pub struct Error {
    /// The settings key.
    pub key: &'static str,
    /// The entry as it was written.
    pub entry: String,
    /// What is wrong, and how to write it.
    pub problem: String,
}

impl Error {
    pub(crate) fn new(key: &'static str, entry: &str, problem: impl Into<String>) -> Self {
        Self {
            key,
            entry: entry.to_owned(),
            problem: problem.into(),
        }
    }
}

/// How closely the proxy has to look at a connection to one host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scrutiny {
    /// A rule that has to judge each request.
    pub request_rule: Option<Rule>,
    /// A rule that forbids whatever the proxy cannot read as requests.
    pub opaque_rule: Option<Rule>,
    /// Response headers are to be removed.
    pub strips_headers: bool,
    /// The owner decides on each request that can be seen.
    pub filters: bool,
    /// TLS is to be opened, within these limits.
    pub tls: Option<TlsLimits>,
    /// The Host header and the TLS server name must be the connection's own.
    pub require_host_match: bool,
}

/// The network rules of every layer. Cloning it is cheap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NetworkPolicy(Arc<Rules>);

#[derive(Debug, Default, PartialEq, Eq)]
struct Rules {
    layers: Vec<NetworkLayer>,
    parents: Parents,
    published: Vec<Publish>,
    stripped: BTreeSet<String>,
}

impl NetworkPolicy {
    /// Checks and indexes the rules. The first layer is the outermost: only it may choose a parent
    /// proxy, and a later one may publish only ports that it does.
    pub fn new(layers: &[Settings]) -> Result<Self, Error> {
        let mut rules = Rules::default();
        for settings in layers {
            let network = &settings.network;
            let parents = Parents::from_settings(network)?;
            check_published(&network.publish)?;
            if rules.layers.is_empty() {
                rules.parents = parents;
                rules.published.clone_from(&network.publish);
            } else {
                rules.narrow(&parents, &network.publish)?;
            }
            let stripped = network.strip_response_headers.iter();
            rules
                .stripped
                .extend(stripped.map(|name| fold_header(name)));
            rules.layers.push(NetworkLayer::new(settings)?);
        }
        Ok(Self(Arc::new(rules)))
    }

    /// Refuses a masked credential of `layers` that could go to the wrong host. That is judged at the
    /// start only: later rules must be free to close a secret's hosts.
    pub(super) fn check_credentials(&self, layers: &[Settings]) -> Result<(), Error> {
        let mut pairs = self.0.layers.iter().zip(layers);
        pairs.try_for_each(|(layer, settings)| layer.check_credentials(settings))
    }

    /// Whether a connection to `host` may be made. A name must then pass [`Self::vet`] as well.
    pub fn may_connect(&self, host: &HostName, port: u16) -> Verdict {
        self.every_layer(|layer| layer.may_connect(host, port))
    }

    /// Whether `host` may be reached on some port, so that its name is worth an answer.
    pub fn may_resolve(&self, host: &HostName) -> Verdict {
        self.every_layer(|layer| layer.may_resolve(host))
    }

    /// Whether a callback may overturn this refusal: no rule names the host, and none forbids asking.
    pub fn may_ask(&self, verdict: &Verdict) -> bool {
        verdict.rule == UNLISTED && !self.0.layers.iter().any(|layer| layer.strict)
    }

    /// Checks an address that `host` resolved to. `own` has the addresses of the dialling host.
    pub fn vet(
        &self,
        host: &HostName,
        address: IpAddr,
        port: u16,
        own: &[IpAddr],
    ) -> Result<(), Rule> {
        let mut layers = self.0.layers.iter();
        let closed =
            layers.find_map(|layer| layer.closing(host, address.to_canonical(), port, own));
        closed.map_or(Ok(()), Err)
    }

    /// A rule of the settings that closes addresses on `port`. While there is one, no name may be
    /// dialled at an address that has not passed [`Self::vet`].
    pub fn address_rule(&self, port: u16) -> Option<Rule> {
        let mut layers = self.0.layers.iter();
        layers.find_map(|layer| layer.address_rule(port))
    }

    /// The refusal of one request on a connection that may be made.
    pub fn check_request(
        &self,
        host: &HostName,
        port: u16,
        access: Access,
        path: &RequestPath,
    ) -> Result<(), Rule> {
        self.examine_request(host, port, access, path, &Consent::default())
            .map_err(Objection::into_rule)
    }

    /// What the proxy has to see of a connection to `host`.
    pub fn scrutiny(&self, host: &HostName, port: u16) -> Scrutiny {
        let layers = || self.0.layers.iter();
        let opening = layers().filter_map(|layer| layer.tls.as_ref());
        let opening = opening.filter(|(_, excluded, only)| {
            !excluded.contains(host, port)
                && only.as_ref().is_none_or(|only| only.contains(host, port))
        });
        let tls = opening
            .map(|(limits, ..)| *limits)
            .reduce(|a, b| TlsLimits {
                tunnels: a.tunnels.min(b.tunnels),
                handshake: a.handshake.min(b.handshake),
            });
        let request_rule = layers().find_map(|layer| layer.requests.needing_sight(host, port));
        let opaque = layers().any(|layer| layer.refuse_opaque);
        let opaque = opaque.then_some(Rule::bare("network.refuseOpaqueTunnels"));
        let excluded = tls.is_none() && self.terminates_tls();
        Scrutiny {
            request_rule: request_rule.cloned(),
            opaque_rule: request_rule.cloned().or(opaque),
            filters: layers().any(|layer| layer.filters),
            strips_headers: !self.0.stripped.is_empty() && !excluded,
            tls,
            require_host_match: layers().any(|layer| layer.require_host_match),
        }
    }

    /// The strictest `ambiguousRequestTarget` among the layers that judge requests to `host`.
    pub fn on_ambiguous_path(&self, host: &HostName, port: u16) -> AmbiguousTarget {
        let chosen = |choice| {
            let mut layers = self.0.layers.iter().filter(|l| l.ambiguous == choice);
            layers.any(|layer| {
                choice == AmbiguousTarget::Normalize
                    || layer.filters
                    || layer.requests.needing_sight(host, port).is_some()
            })
        };
        let strictest = [AmbiguousTarget::Refuse, AmbiguousTarget::Normalize];
        let choice = strictest.into_iter().find(|&choice| chosen(choice));
        choice.unwrap_or(AmbiguousTarget::AsSpelled)
    }

    /// Whether `stripResponseHeaders` names this header.
    pub fn strips(&self, header: &str) -> bool {
        !self.0.stripped.is_empty() && self.0.stripped.contains(&fold_header(header))
    }

    /// Whether every layer has `allowPlaintextHeaderSet`.
    pub fn sets_plaintext_headers(&self) -> bool {
        self.0.layers.iter().all(|layer| layer.plaintext_header_set)
    }

    /// Whether every layer's `credentials.sigv4` lets this kind of AWS request pass.
    pub fn passes_unsignable(&self, kind: fn(&Sigv4) -> Unsignable) -> bool {
        let mut layers = self.0.layers.iter();
        layers.all(|layer| kind(&layer.sigv4) == Unsignable::Passthrough)
    }

    /// The socket of `mitmProxy`.
    pub fn mitm_socket(&self) -> Option<&Path> {
        self.0.parents.mitm_socket()
    }

    /// The text that the settings give for a refusal by `rule`.
    pub fn reason(&self, rule: &Rule) -> Option<&str> {
        self.0.layers.iter().find_map(|layer| layer.reason(rule))
    }

    /// The proxy that dials `host` for us: the one in the settings, or else the caller's.
    pub fn parent(
        &self,
        caller: &Parents,
        host: &HostName,
        port: u16,
        traffic: Traffic,
    ) -> Result<Option<Parent>, Error> {
        self.0.parents.choose(caller, host, port, traffic)
    }

    /// The ports inside that can be reached from outside.
    pub fn published(&self) -> &[Publish] {
        &self.0.published
    }

    /// Whether some layer has `tlsTerminate`.
    pub fn terminates_tls(&self) -> bool {
        self.0.layers.iter().any(|layer| layer.tls.is_some())
    }

    /// Whether the settings hold a parent proxy's password, so that their file must be hidden.
    pub fn holds_password(&self) -> bool {
        self.0.parents.have_login()
    }

    /// A denial by name outranks a host that is merely unlisted, which a callback could let through.
    fn every_layer(&self, judge: impl Fn(&NetworkLayer) -> Verdict) -> Verdict {
        let rank = |verdict: &Verdict| {
            (
                verdict.allowed,
                verdict.rule.key == ASK_READ,
                verdict.rule == UNLISTED,
            )
        };
        let verdicts = self.0.layers.iter().rev().map(judge);
        verdicts.min_by_key(rank).unwrap_or(Verdict::deny(UNLISTED))
    }
}

impl Rules {
    fn narrow(&mut self, parents: &Parents, published: &[Publish]) -> Result<(), Error> {
        if *parents != Parents::default() && *parents != self.parents {
            let problem = "settings that narrow a profile cannot send its traffic through another \
                           proxy; name the proxy in the profile";
            return Err(Error::new("network", "parentProxy", problem));
        }
        if let Some(port) = published.iter().find(|port| !self.published.contains(port)) {
            let problem = "the profile does not publish that port; add it there";
            let entry = port.outside.to_string();
            return Err(Error::new("network.publish", &entry, problem));
        }
        if !published.is_empty() {
            self.published = published.to_vec();
        }
        Ok(())
    }
}

fn check_published(published: &[Publish]) -> Result<(), Error> {
    let mut seen = BTreeSet::new();
    for port in published {
        let (number, problem) = if port.inside == PROXY_ADDRESS.port() {
            (port.inside, "that port is the proxy's own")
        } else if !seen.insert(port.outside) {
            (port.outside, "that port is published twice")
        } else {
            continue;
        };
        return Err(Error::new("network.publish", &number.to_string(), problem));
    }
    Ok(())
}

/// Gateways treat `-`, `_` and `.` in a header's name alike.
fn fold_header(name: &str) -> String {
    name.to_ascii_lowercase().replace(['_', '.'], "-")
}
