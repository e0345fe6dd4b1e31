//! One layer's rules on requests: its allow, ask and deny lists.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::Value;

use super::Error;
use super::glob::Glob;
use super::host::{HostName, split_port};
use super::path::{Readings, RequestPath};
use super::patterns::{HostSet, Hosts, Pattern};
use crate::policy::{Rule, Verdict};
use crate::settings::{Network, RequestGrant, Restriction, YesLasts};

const ALLOW_READ: &str = "network.allowRead";
const ALLOW_WRITE: &str = "network.allowWrite";
/// The keys whose entries leave a request to the owner.
pub const ASK_READ: &str = "network.askRead";
pub(super) const ASK_WRITE: &str = "network.askWrite";
const DENY_READ: &str = "network.denyRead";
const DENY_WRITE: &str = "network.denyWrite";

/// What a request does to a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// A GET or HEAD that carries nothing.
    Read,
    /// Anything else.
    Write,
}

/// Entries that let requests through: an allow list, or a denial's `unless`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Grants {
    hosts: HostSet,
    /// The path of each entry that has one.
    paths: HashMap<Arc<str>, Readings<Glob>>,
    /// Those under which each entry counts. One that has none is not listed.
    conditions: HashMap<(&'static str, Arc<str>), Vec<Value>>,
    /// Conditions that have no entry.
    anywhere: Vec<Value>,
}

/// Says whether a rule's `when` holds of the request.
pub(super) type Holds<'a> = &'a dyn Fn(&Rule, &Value) -> bool;

/// One entry of [`Grants`].
struct Grant<'a> {
    rule: &'a Rule,
    path: Option<&'a Readings<Glob>>,
    conditions: Option<&'a Vec<Value>>,
}

impl Grant<'_> {
    fn is_whole(&self) -> bool {
        self.path.is_none() && self.conditions.is_none()
    }

    /// A path that cannot be read plainly is granted only along with its whole host.
    fn covers(&self, plain: Option<&Readings>, holds: Holds<'_>) -> bool {
        let on_path = |globs: &Readings<Glob>| {
            plain.is_some_and(|plain| {
                globs.split.matches(&plain.split) && globs.joined.matches(&plain.joined)
            })
        };
        self.path.is_none_or(on_path)
            && self
                .conditions
                .is_none_or(|all| all.iter().any(|when| holds(self.rule, when)))
    }
}

impl Grants {
    fn add(&mut self, key: &'static str, grants: &[RequestGrant]) -> Result<(), Error> {
        let always: HashSet<_> = grants
            .iter()
            .filter(|grant| grant.when.is_none())
            .map(|grant| &grant.path)
            .collect();
        for RequestGrant { path, when } in grants {
            let Some(entry) = path else {
                self.anywhere.extend(when.clone());
                continue;
            };
            if !always.contains(path) {
                self.conditions
                    .entry((key, entry.as_str().into()))
                    .or_default()
                    .extend(when.clone());
            }
            let refuse = |problem| Error::new(key, entry, problem);
            let (host, path) = split_path(entry).map_err(refuse)?;
            let mut pattern = Pattern::parse(key, host).map_err(|error| refuse(error.problem))?;
            pattern.rule = Rule::entry(key, entry.as_str());
            self.hosts.insert(pattern);
            if !path.split.is_empty() {
                let exact = Glob::is_one(&path.split) && !entry.ends_with("/**");
                let tail = if exact { "/?" } else { "(?:/.*)?" };
                let glob = |path| Glob::with(path, "[^/]", tail).map_err(refuse);
                let (split, joined) = (glob(&path.split)?, glob(&path.joined)?);
                self.paths
                    .insert(entry.as_str().into(), Readings { split, joined });
            }
        }
        Ok(())
    }

    fn on(&self, host: &HostName, port: u16) -> impl Iterator<Item = Grant<'_>> {
        let patterns = self.hosts.on(host).filter(move |p| p.covers_port(port));
        patterns.map(|Pattern { rule, .. }| {
            let entry = rule.entry.as_ref();
            Grant {
                rule,
                path: entry.and_then(|entry| self.paths.get(entry)),
                conditions: entry.and_then(|entry| self.conditions.get(&(rule.key, entry.clone()))),
            }
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum DeniedHosts {
    Set(Box<HostSet>),
    Glob(Glob, Option<u16>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Denial {
    rule: Rule,
    hosts: DeniedHosts,
    path: Option<Glob>,
    unless: Arc<Grants>,
    reason: Option<String>,
    when: Option<Value>,
    yes_lasts: Option<YesLasts>,
}

impl Denial {
    fn list(key: &'static str, restriction: &Restriction) -> Result<Vec<Self>, Error> {
        let mut unless = Grants::default();
        unless.add(key, &restriction.unless)?;
        let unless = Arc::new(unless);
        let one = |entry: &String| -> Result<Self, String> {
            let (host, path) = split_path(entry)?;
            let hosts = match HostSet::new(key, &[host.to_owned()]) {
                Ok(set) => DeniedHosts::Set(Box::new(set)),
                Err(error) => host_glob(host).ok_or(error.problem)?,
            };
            // Many servers route `/a.json` and `/a;b` as `/a`, and take `%2F` into a segment.
            let glob =
                (!path.split.is_empty()).then(|| Glob::with(&path.split, ".", "(?:[/.;].*)?"));
            Ok(Self {
                rule: Rule::entry(key, entry.as_str()),
                hosts,
                path: glob.transpose()?,
                unless: Arc::clone(&unless),
                reason: restriction.reason.clone(),
                when: restriction.when.clone(),
                yes_lasts: restriction.yes_lasts,
            })
        };
        let entries = restriction.paths.iter();
        entries
            .map(|entry| one(entry).map_err(|problem| Error::new(key, entry, problem)))
            .collect()
    }

    fn is_on(&self, host: &HostName, port: u16) -> bool {
        let named = match &self.hosts {
            DeniedHosts::Set(set) => set.contains(host, port),
            DeniedHosts::Glob(glob, own) => {
                own.is_none_or(|own| own == port) && glob.matches(&host.to_string())
            }
        };
        named && !self.unless.on(host, port).any(|grant| grant.is_whole())
    }

    /// Whether it covers every request to this host.
    fn is_total(&self, host: &HostName, port: u16) -> bool {
        [DENY_READ, ASK_READ].contains(&self.rule.key)
            && self.path.is_none()
            && self.when.is_none()
            && self.unless.anywhere.is_empty()
            && self.is_on(host, port)
            && self.unless.on(host, port).next().is_none()
    }

    /// One that asks about a whole host does so once, for the connection.
    fn judges_requests(&self, host: &HostName, port: u16) -> bool {
        self.is_on(host, port) && !(self.rule.key == ASK_READ && self.is_total(host, port))
    }
}

fn host_glob(host: &str) -> Option<DeniedHosts> {
    let (host, port) = split_port(host).ok()?;
    let spelled_like_a_name = HostName::parse(&host.replace('*', "x")).is_ok() && host.is_ascii();
    let glob = Glob::new(&host.trim_end_matches('.').to_ascii_lowercase()).ok()?;
    spelled_like_a_name.then_some(DeniedHosts::Glob(glob, port))
}

/// An entry's host, and its path in the forms in which requests are matched.
pub(super) fn split_path(entry: &str) -> Result<(&str, Readings), String> {
    if entry.contains("://") {
        return Err("write the host and the path, without a scheme".into());
    }
    let (mut host, mut path) = entry.split_at(entry.find('/').unwrap_or(entry.len()));
    if let Ok(Pattern {
        hosts: Hosts::Range(range),
        ..
    }) = Pattern::parse("", entry)
    {
        if HostName::parse(host).is_ok_and(|first| first.address() != Some(range.addr())) {
            return Err(format!(
                "write a range as {range}, and such a path with a / at its end"
            ));
        }
        (host, path) = (entry, "");
    }
    if path
        .split_once('?')
        .is_some_and(|(_, query)| query.contains('='))
    {
        return Err("rules do not see a query; write the path alone".into());
    }
    let path = path.strip_suffix("/**").unwrap_or(path);
    let path = Readings::of(path.trim_end_matches('/'));
    Ok((host, path.ok_or("its percent escapes are not UTF-8")?))
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct RequestRules {
    grants: Grants,
    denials: Vec<Denial>,
}

impl RequestRules {
    pub fn new(network: &Network) -> Result<Self, Error> {
        let mut rules = Self::default();
        rules.grants.add(ALLOW_WRITE, &network.allow_write)?;
        rules.grants.add(ALLOW_READ, &network.allow_read)?;
        for (key, list) in [
            (DENY_READ, &network.deny_read),
            (DENY_WRITE, &network.deny_write),
            (ASK_READ, &network.ask_read),
            (ASK_WRITE, &network.ask_write),
        ] {
            for restriction in list {
                rules.denials.extend(Denial::list(key, restriction)?);
            }
        }
        Ok(rules)
    }

    /// The hosts that the allow lists let a connection reach.
    pub fn hosts(&self) -> &HostSet {
        &self.grants.hosts
    }

    /// The denial that leaves no request to this host, or else the rule that asks about all of them.
    pub fn closing(&self, host: &HostName, port: u16) -> Option<&Rule> {
        self.denials
            .iter()
            .find(|denial| denial.is_total(host, port))
            .map(|denial| &denial.rule)
    }

    /// A rule that lets some requests to this host through and not others.
    pub fn needing_sight(&self, host: &HostName, port: u16) -> Option<&Rule> {
        if let Some(denial) = self
            .denials
            .iter()
            .find(|denial| denial.judges_requests(host, port))
        {
            return Some(&denial.rule);
        }
        let mut grants = self.grants.on(host, port).peekable();
        let first = grants.peek()?.rule;
        let whole = grants.any(|grant| grant.rule.key == ALLOW_WRITE && grant.is_whole());
        (!whole).then_some(first)
    }

    /// The verdict on a request, unless no rule bears on it.
    pub fn judge(
        &self,
        host: &HostName,
        port: u16,
        access: Access,
        path: &RequestPath,
        holds: Holds<'_>,
    ) -> Option<Verdict> {
        let plain = LazyCell::new(|| path.plain());
        let applies = |denial: &&Denial| {
            let on_path = |glob: &Glob| {
                plain
                    .as_ref()
                    .is_none_or(|plain| glob.matches(&plain.split))
            };
            ([DENY_READ, ASK_READ].contains(&denial.rule.key) || access == Access::Write)
                && denial.judges_requests(host, port)
                && denial.path.as_ref().is_none_or(on_path)
                && denial
                    .when
                    .as_ref()
                    .is_none_or(|when| holds(&denial.rule, when))
                && !(denial.unless.on(host, port)).any(|grant| grant.covers(plain.as_ref(), holds))
                && !denial
                    .unless
                    .anywhere
                    .iter()
                    .any(|when| holds(&denial.rule, when))
        };
        if let Some(denial) = self.denials.iter().find(applies) {
            return Some(Verdict::deny(denial.rule.clone()));
        }
        let mut grants = self.grants.on(host, port).peekable();
        grants.peek()?;
        let grant = grants.find(|grant| {
            (grant.rule.key == ALLOW_WRITE || access == Access::Read)
                && grant.covers(plain.as_ref(), holds)
        });
        Some(match (grant, access) {
            (Some(grant), _) => Verdict::allow(grant.rule.clone()),
            (None, Access::Read) => Verdict::deny(Rule::bare(ALLOW_READ)),
            (None, Access::Write) => Verdict::deny(Rule::bare(ALLOW_WRITE)),
        })
    }

    pub fn yes_lasts(&self, rule: &Rule) -> Option<YesLasts> {
        self.denials
            .iter()
            .filter(|denial| denial.rule == *rule)
            .find_map(|denial| denial.yes_lasts)
    }

    pub fn reason(&self, rule: &Rule) -> Option<&str> {
        let mut denials = self.denials.iter().filter(|denial| denial.rule == *rule);
        denials.find_map(|denial| denial.reason.as_deref())
    }
}
