//! Requests whose verdict depends on the sandbox's owner: on a rule's `when`, or on a question.

use std::cell::OnceCell;

use serde_json::Value;

use super::requests::{ASK_READ, ASK_WRITE};
use super::{Access, HostName, NetworkPolicy, RequestPath};
use crate::policy::Rule;
use crate::settings::YesLasts;

/// What the owner has said of one request.
#[derive(Clone, Debug, Default)]
pub struct Consent {
    /// Each condition that it was asked, and whether that holds.
    pub conditions: Vec<(Value, bool)>,
    /// It has said yes to the request.
    pub is_approved: bool,
}

/// Why a request cannot go yet.
#[derive(Debug)]
pub enum Objection {
    /// No word of the owner's changes that.
    Refused(Rule),
    /// It depends on this condition.
    Condition(Rule, Value),
    /// An ask rule names it.
    Asked(Rule),
    /// The host's allow rules do not name it.
    Unlisted(Rule),
}

impl Objection {
    /// The rule that refuses the request if the owner says no more.
    pub fn into_rule(self) -> Rule {
        match self {
            Self::Refused(rule)
            | Self::Condition(rule, _)
            | Self::Asked(rule)
            | Self::Unlisted(rule) => rule,
        }
    }
}

fn asks(rule: &Rule) -> bool {
    [ASK_READ, ASK_WRITE].contains(&rule.key)
}

impl NetworkPolicy {
    /// Judges one request on a connection that may be made. A denial beats a question, and that an allowance.
    pub fn examine_request(
        &self,
        host: &HostName,
        port: u16,
        access: Access,
        path: &RequestPath,
        consent: &Consent,
    ) -> Result<(), Objection> {
        let unknown = OnceCell::new();
        let holds = |rule: &Rule, when: &Value| {
            let known = consent.conditions.iter().find(|(asked, _)| asked == when);
            if known.is_none() {
                unknown.get_or_init(|| Objection::Condition(rule.clone(), when.clone()));
            }
            known.is_some_and(|(_, holds)| *holds)
        };
        let layers = &self.0.layers;
        let mut open = None;
        for (index, layer) in layers.iter().enumerate() {
            let Some(verdict) = layer
                .requests
                .judge(host, port, access, path, &holds)
                .filter(|verdict| !verdict.allowed)
            else {
                continue;
            };
            // What a profile leaves out is not the owner's to add.
            let is_unlisted = verdict.rule.entry.is_none()
                && index + 1 == layers.len()
                && !layers.iter().any(|layer| layer.strict);
            match verdict.rule {
                rule if asks(&rule) => open = Some(Objection::Asked(rule)),
                rule if is_unlisted => open = open.or(Some(Objection::Unlisted(rule))),
                rule => return Err(unknown.into_inner().unwrap_or(Objection::Refused(rule))),
            }
        }
        unknown
            .into_inner()
            .or(open.filter(|_| !consent.is_approved))
            .map_or(Ok(()), Err)
    }

    /// Whether a yes can let a tunnel to `host` hide its requests: TLS would be opened, and no denial needs to see them.
    pub fn may_ask_about_tunnel(&self, host: &HostName, port: u16) -> bool {
        let [layer] = &self.0.layers[..] else {
            return false;
        };
        let rule = layer.requests.needing_sight(host, port);
        !layer.refuse_opaque
            && self.scrutiny(host, port).tls.is_some()
            && rule.is_some_and(|rule| asks(rule) || (rule.key.contains(".allow") && !layer.strict))
    }

    /// The most that a yes to `rule` may cover.
    pub fn yes_lasts(&self, rule: &Rule) -> Option<YesLasts> {
        self.0
            .layers
            .iter()
            .find_map(|layer| layer.requests.yes_lasts(rule))
    }
}
