//! The guard's reports on their way to the logs.

use std::path::Path;

use srt_guard::Watch;
use srt_protocol::events::{AuditRecord, Operation, Reporter};
use srt_sys::channel::Channel;
use srt_sys::poll::is_ready;

use crate::logs::Scope;

/// So that a flood of refusals cannot keep the sidecar from its signals.
const BATCH: usize = 512;

pub fn watch(scope: Option<Scope>) -> Watch {
    match scope {
        None => Watch::Nothing,
        Some(Scope::Violations) => Watch::Refusals,
        Some(Scope::Audit) => Watch::Everything,
    }
}

/// Passes on what has arrived, without waiting. Returns whether more can come.
///
/// The guard cannot see into a hidden folder, so it reports looking for a file that is not there
/// either. With `on_host` such reports are dropped.
pub fn pass_on(events: &Channel, reporter: &Reporter, on_host: bool) -> bool {
    for _ in (0..BATCH).take_while(|_| is_ready(events)) {
        let Ok(Some((act, _))) = events.receive::<AuditRecord>() else {
            return false;
        };
        let looks = matches!(act.operation, Operation::FileRead | Operation::UnixConnect)
            && act.target.starts_with('/');
        let is_absent = || {
            !act.target.contains('\u{fffd}')
                && Path::new(&act.target)
                    .try_exists()
                    .is_ok_and(|exists| !exists)
        };
        if !(on_host && looks && !act.allowed && is_absent()) {
            reporter(act);
        }
    }
    true
}
