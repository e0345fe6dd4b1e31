//! The program's own word on what no rule decides.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use config_translator::policy::network::HostName;
use srt_protocol::control::{Access, Answer, Decision, Question, Review};

use super::link::lock;

const MAX_REMEMBERED: usize = 4096;

#[derive(Clone)]
pub(super) enum Decider {
    Hosts(HostDecider),
    Questions(Arc<dyn Fn(&Question) -> Answer + Send + Sync>),
}

type HostDecider = Arc<dyn Fn(&str, u16) -> bool + Send + Sync>;
pub(super) type Reviewer = Arc<dyn Fn(&Review) -> Decision + Send + Sync>;

/// A decider, for one running sandbox.
pub(super) struct Callback {
    decider: Decider,
    turn: Mutex<()>,
    hosts: Mutex<HashMap<String, bool>>,
}

impl Decider {
    pub fn asks(&self) -> Vec<Access> {
        match self {
            Self::Hosts(_) => vec![Access::Connect],
            Self::Questions(_) => vec![Access::Connect, Access::Write],
        }
    }

    pub fn callback(&self) -> Arc<Callback> {
        Arc::new(Callback {
            decider: self.clone(),
            turn: Mutex::default(),
            hosts: Mutex::default(),
        })
    }
}

impl Callback {
    /// One question at a time. A panic means no.
    pub fn decide(&self, question: &Question) -> Answer {
        let _turn = lock(&self.turn);
        let decide = || match (&self.decider, HostName::parse_with_port(&question.target)) {
            (Decider::Questions(decide), _) => decide(question),
            (Decider::Hosts(decide), Ok((host, Some(port))))
                if question.access == Access::Connect =>
            {
                let known = lock(&self.hosts).get(&question.target).copied();
                let is_allowed = known.unwrap_or_else(|| decide(&host.to_string(), port));
                let mut hosts = lock(&self.hosts);
                if hosts.len() < MAX_REMEMBERED {
                    hosts.insert(question.target.clone(), is_allowed);
                }
                if is_allowed { Answer::Once } else { Answer::No }
            }
            (Decider::Hosts(_), _) => Answer::No,
        };
        catch_unwind(AssertUnwindSafe(decide)).unwrap_or(Answer::No)
    }

    /// The rules have changed.
    pub fn forget(&self) {
        lock(&self.hosts).clear();
    }
}
