//! The rules of a running sandbox: its settings, and what its owner has changed since.

use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context as _, Result, bail, ensure};
use config_translator::policy::files::PathChange;
use config_translator::policy::network::{HostName, HostSet, NetworkPolicy};
use config_translator::settings::{Publish, Settings, merge};
use srt_protocol::control::{Access, Grant};

use super::lock;

/// So many grants and revocations can be in force at once.
const MAX_CHANGES: usize = 4096;
const ALLOWED: &str = "network.allowedDomains";

/// Puts rules in force. When a call returns they hold, and after an error nothing has changed.
pub trait Enforcer: Send + Sync {
    fn set_network(&self, policy: NetworkPolicy) -> Result<()>;

    /// Starts to listen on the outside port.
    fn publish(&self, _: Publish) -> Result<()> {
        bail!("this sandbox has no network of its own, so its ports can be reached as they are")
    }

    /// Gives the change with its path resolved.
    fn change_files(&self, _: &PathChange) -> Result<PathChange> {
        bail!(
            "this sandbox's file rules are fixed at its start; put the path into the settings, and restart it"
        )
    }
}

impl Enforcer for srt_proxy::Rules {
    fn set_network(&self, policy: NetworkPolicy) -> Result<()> {
        Ok(self.replace(policy)?)
    }
}

pub struct LiveRules {
    enforcer: Box<dyn Enforcer>,

    current: Mutex<Current>,
    /// The first container of a pod, if this one uses its proxy.
    proxy_of: Option<String>,
}

#[derive(Clone)]
struct Current {
    /// A node's profile and a cluster's policies, which nothing here widens.
    ceilings: Vec<Settings>,
    /// The ports that the engine has declared.
    declared: Vec<Publish>,
    own: Option<Settings>,
    /// Each host's and port's latest change, oldest first, with whether it allows.
    changes: Vec<(Grant, bool)>,
}

/// Whether `grant` allows the act that `asked` names.
pub fn covers(grant: &Grant, asked: &Grant) -> bool {
    match (grant.access, asked.access) {
        (Access::Connect, Access::Connect) => {
            let hosts = HostSet::new(ALLOWED, std::slice::from_ref(&grant.target));
            let asked = HostName::parse_with_port(&asked.target);
            matches!((hosts, asked), (Ok(hosts), Ok((host, Some(port)))) if hosts.contains(&host, port))
        }
        (Access::Write, Access::Write | Access::Read) | (Access::Read, Access::Read) => {
            Path::new(&asked.target).starts_with(&grant.target)
        }
        _ => false,
    }
}

fn ports(target: &str) -> Result<Publish> {
    serde_json::from_value(target.into()).with_context(|| format!("cannot publish {target:.40}"))
}

impl LiveRules {
    pub fn new(
        ceilings: Vec<Settings>,
        own: Option<Settings>,
        enforcer: impl Enforcer + 'static,
    ) -> Self {
        Self {
            enforcer: Box::new(enforcer),
            proxy_of: None,
            current: Mutex::new(Current {
                ceilings,
                declared: Vec::new(),
                own,
                changes: Vec::new(),
            }),
        }
    }

    #[must_use]
    pub fn with_proxy_of(self, proxy_of: Option<String>) -> Self {
        Self { proxy_of, ..self }
    }

    /// Applies what can change, and gives the keys that differ but cannot. Grants stay.
    pub fn update(&self, wanted: Settings) -> Result<Vec<String>> {
        let mut current = lock(&self.current);
        let (merged, fixed) = merge(&current.own.clone().unwrap_or_default(), wanted.expanded());
        let next = Current {
            own: Some(merged),
            ..current.clone()
        };
        self.enforcer.set_network(self.network(&next)?)?;
        *current = next;
        Ok(fixed)
    }

    /// Takes every layer anew, as when a cluster's policy has changed. Grants go.
    pub fn replace(&self, ceilings: Vec<Settings>, own: Option<Settings>) -> Result<()> {
        let mut current = lock(&self.current);
        let next = Current {
            ceilings,
            own,
            changes: Vec::new(),
            declared: current.declared.clone(),
        };
        self.enforcer.set_network(self.network(&next)?)?;
        *current = next;
        Ok(())
    }

    /// Publishes a port whatever the layers list.
    pub fn declare(&self, ports: Publish) -> Result<()> {
        let mut current = lock(&self.current);
        let mut next = current.clone();
        next.declared.push(ports);
        let policy = self.network(&next)?;
        self.enforcer
            .publish(ports)
            .and_then(|()| self.enforcer.set_network(policy))?;
        *current = next;
        Ok(())
    }

    /// Grants or revokes, and gives the target as it was understood.
    pub(super) fn change(&self, asked: &Grant, is_allowed: bool) -> Result<Grant> {
        let mut current = lock(&self.current);
        let mut grant = asked.clone();
        ensure!(
            grant.target.len() <= 4096,
            "a target may have at most 4096 bytes"
        );
        match grant.access {
            Access::Read | Access::Write => {
                ensure!(
                    grant.target.starts_with('/'),
                    "{:?} is not an absolute path",
                    grant.target
                );
                let change = PathChange {
                    path: grant.target.into(),
                    writes: grant.access == Access::Write,
                    allows: is_allowed,
                };
                grant.target = self
                    .enforcer
                    .change_files(&change)?
                    .path
                    .to_string_lossy()
                    .into_owned();
                return Ok(grant);
            }
            Access::Connect => drop(HostSet::new(ALLOWED, std::slice::from_ref(&grant.target))?),
            Access::Publish => drop(ports(&grant.target)?),
            Access::Request => bail!("a request is answered, and not granted"),
        }
        let mut next = current.clone();
        next.changes.retain(|(earlier, _)| *earlier != grant);
        ensure!(
            next.changes.len() < MAX_CHANGES,
            "the sandbox already has {MAX_CHANGES} grants and revocations"
        );
        next.changes.push((grant.clone(), is_allowed));
        self.set_network(&current, &next, &grant, is_allowed)?;
        *current = next;
        Ok(grant)
    }

    fn set_network(
        &self,
        current: &Current,
        next: &Current,
        grant: &Grant,
        is_allowed: bool,
    ) -> Result<()> {
        let policy = self.network(next)?;
        if grant.access == Access::Connect
            && is_allowed
            && let Ok((host, port)) = HostName::parse_with_port(&grant.target)
        {
            let verdict = port.map_or_else(
                || policy.may_resolve(&host),
                |port| policy.may_connect(&host, port),
            );
            let hint = if !current.ceilings.is_empty() {
                "no grant passes the node's profile"
            } else {
                "to lift a denial, grant that very entry"
            };
            ensure!(
                verdict.allowed,
                "{} stays refused by {}; {hint}",
                grant.target,
                verdict.rule
            );
        }
        let before = self.network(current)?;
        self.enforcer.set_network(policy.clone())?;
        let mut new = policy
            .published()
            .iter()
            .filter(|ports| !before.published().contains(ports));
        new.try_for_each(|ports| self.enforcer.publish(*ports))
            .or_else(|error| self.enforcer.set_network(before.clone()).and(Err(error)))
    }

    fn network(&self, current: &Current) -> Result<NetworkPolicy> {
        if let Some(first) = &self.proxy_of {
            bail!("a pod has one set of network rules; change those of {first}");
        }
        // A container that has only a profile changes a copy of it, which the profile still bounds.
        let mut own = current
            .own
            .clone()
            .or_else(|| current.ceilings.last().cloned())
            .unwrap_or_default();
        let network = &mut own.network;
        if let Some(ceiling) = current
            .ceilings
            .iter()
            .rfind(|ceiling| network.publish.is_empty() && !ceiling.network.publish.is_empty())
        {
            network.publish.clone_from(&ceiling.network.publish);
        }
        for (grant, is_allowed) in &current.changes {
            let target = &grant.target;
            match grant.access {
                Access::Connect if *is_allowed => {
                    network
                        .denied_domains
                        .retain(|entry| !entry.eq_ignore_ascii_case(target));
                    network.denied_domain_reasons.remove(target);
                    network.allowed_domains.push(target.clone());
                }
                // Another entry may allow it too, as a wildcard does.
                Access::Connect => network.denied_domains.push(target.clone()),
                Access::Publish => {
                    let ports = ports(target)?;
                    let was_last = network
                        .publish
                        .iter()
                        .all(|other| other.outside == ports.outside);
                    ensure!(
                        *is_allowed || current.ceilings.is_empty() || !was_last,
                        "a container cannot withdraw the last port that its profile publishes"
                    );
                    network
                        .publish
                        .retain(|other| other.outside != ports.outside);
                    network.publish.extend(is_allowed.then_some(ports));
                }
                Access::Read | Access::Write | Access::Request => {}
            }
        }
        let is_unchanged =
            current.own.is_none() && current.changes.is_empty() && !current.ceilings.is_empty();
        let mut layers = Vec::from_iter(
            current
                .ceilings
                .iter()
                .cloned()
                .chain((!is_unchanged).then_some(own)),
        );
        for (at, layer) in layers.iter_mut().enumerate() {
            let listed = &mut layer.network.publish;
            let unlisted = Vec::from_iter(current.declared.iter().filter(|ports| {
                (at == 0 || !listed.is_empty())
                    && listed.iter().all(|own| own.outside != ports.outside)
            }));
            listed.extend(unlisted);
        }
        Ok(NetworkPolicy::new(&layers)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_proxys_rules_change_and_the_rest_is_named() {
        let read = |text: &str| Settings::parse(text.as_bytes(), "test").unwrap();
        let running = r#"{"filesystem": {"allowWrite": ["."]},
            "network": {"allowedDomains": ["a.test"], "allowUnixSockets": ["/s"]}}"#;
        let wanted = r#"{"allowPty": true, "network": {"allowedDomains": ["b.test"]}}"#;
        let (merged, fixed) = merge(&read(running), read(wanted));
        assert_eq!(merged, read(&running.replace("a.test", "b.test")));
        assert_eq!(fixed, ["allowPty", "network.allowUnixSockets"]);
    }
}
