//! What a container's events say beyond the verdict: that audit mode let a connection through, or that
//! only the operator can allow it.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use config_translator::policy::network::{HostName, NetworkPolicy, UNLISTED};
use config_translator::settings::Settings;
use srt_protocol::events::{AuditRecord, BEYOND_CEILING, CEILING, Operation, Reporter};

use crate::node::Layers;

#[derive(Clone, Default)]
pub struct Remarks(Arc<Mutex<Rules>>);

#[derive(Default)]
struct Rules {
    /// Those whose refusals are only reported.
    audited: Option<NetworkPolicy>,
    /// The operator's, where others narrow them.
    ceiling: Option<NetworkPolicy>,
}

impl Remarks {
    pub fn set(&self, layers: &Layers) -> Result<()> {
        let of = |layers: Vec<Settings>| {
            (!layers.is_empty())
                .then(|| NetworkPolicy::new(&layers))
                .transpose()
        };

        let rules = Rules {
            audited: of(layers.audited())?,
            ceiling: of(layers.narrowed_ceilings())?,
        };
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = rules;
        Ok(())
    }

    pub fn reporting_to(&self, report: Reporter) -> Reporter {
        let own = self.clone();
        Arc::new(move |act| report(own.add_to(act)))
    }

    fn add_to(&self, mut act: AuditRecord) -> AuditRecord {
        let rules = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let policy = if act.allowed {
            &rules.audited
        } else {
            &rules.ceiling
        };
        let refusal = policy
            .as_ref()
            .filter(|_| act.operation == Operation::NetworkOutbound)
            .and_then(|policy| {
                let (host, port) = HostName::parse_with_port(&act.target).ok()?;
                Some(port.map_or_else(
                    || policy.may_resolve(&host),
                    |port| policy.may_connect(&host, port),
                ))
                .filter(|verdict| !verdict.allowed)
            });
        match refusal {
            Some(verdict) if act.allowed => {
                act = AuditRecord {
                    audit: true,
                    program: act.program,
                    ..AuditRecord::new(act.operation, act.target, &verdict)
                }
            }
            Some(verdict) if verdict.rule == UNLISTED => {
                act.rule = (CEILING.to_owned(), Some(BEYOND_CEILING.to_owned()))
            }
            _ => {}
        }
        act
    }
}
