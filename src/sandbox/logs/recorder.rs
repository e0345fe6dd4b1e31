//! Takes a sandbox's acts, and sees that each log and the closing summary get theirs.

use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use config_translator::settings::Settings;
use srt_protocol::events::{AuditRecord, Event, Operation, Reporter, Summary};

use super::ignore::Ignored;
use super::{Log, Scope};

const SUMMARY_LINES: usize = 5;

/// The events of one sandbox.
#[derive(Clone)]
pub struct Recorder(Arc<Parts>);

struct Parts {
    ignored: Ignored,
    logs: Vec<Log>,
    summary: Option<Mutex<Summary>>,
}

impl Recorder {
    /// Records the acts of `command`, which is what `ignoreViolations` of `settings` is matched
    /// against. With `summary`, a run ends with its refusals on stderr.
    pub fn new(settings: &Settings, command: &str, logs: Vec<Log>, summary: bool) -> Self {
        let home = std::env::var_os("HOME").map(PathBuf::from);
        Self(Arc::new(Parts {
            ignored: Ignored::new(&settings.ignore_violations, command, home.as_deref()),
            logs,
            summary: summary.then(|| Mutex::new(Summary::new(SUMMARY_LINES))),
        }))
    }

    /// How much the logs ask for. With none, reads need not be watched.
    pub fn scope(&self) -> Option<Scope> {
        let scopes = self.0.logs.iter().map(|log| log.scope);
        scopes.max()
    }

    /// Whether a run ends with its refusals.
    pub fn summarises(&self) -> bool {
        self.0.summary.is_some()
    }

    pub fn reporter(&self) -> Reporter {
        let parts = Arc::clone(&self.0);
        Arc::new(move |act| _ = parts.record(act))
    }

    /// Takes one act. Says whether it counts, which one that the settings ignore does not.
    pub fn record(&self, act: AuditRecord) -> bool {
        self.0.record(act)
    }

    /// Completes the logs, and lists the refusals. A command that ends with `status` 0 may still have left
    /// something undone.
    pub fn finish(&self, status: u8) {
        let lost = self.0.logs.iter().filter_map(|log| log.close().err());
        let mut text: String = lost.map(|problem| format!("srt: {problem}\n")).collect();
        if let Some(summary) = &self.0.summary {
            let summary = summary.lock().unwrap_or_else(PoisonError::into_inner);
            if !summary.is_empty() {
                text += &summary.told(status);
            }
        }
        // With stderr closed there is nobody to tell.
        let _ = std::io::stderr().write_all(text.as_bytes());
    }
}

impl Parts {
    fn record(&self, act: AuditRecord) -> bool {
        let is_refusal = !act.allowed && !act.operation.is_decision();
        if is_refusal && self.ignored.covers(&act) {
            return false;
        }
        for log in &self.logs {
            if is_refusal
                || act.operation.is_decision()
                || act.operation == Operation::FileHeld
                || log.scope == Scope::Audit
            {
                log.push(act.clone());
            }
        }
        let has_expired = act.rule.0 == "askTimeout";
        if let Some(summary) = self.summary.as_ref().filter(|_| is_refusal || has_expired) {
            let mut summary = summary.lock().unwrap_or_else(PoisonError::into_inner);
            summary.add(Event::new(act));
        }
        true
    }
}
