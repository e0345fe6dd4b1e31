//! What init is told, and what it tells the sidecar.

use std::ffi::OsString;

use config_translator::policy::environment::EnvironmentPolicy;
use config_translator::policy::files::PathChange;
use serde::{Deserialize, Serialize};
use srt_sys::link::Failure;

use srt_workspace::history::Name;

use super::network::Layout;

#[derive(Debug, Serialize, Deserialize)]
pub enum ToInit {
    /// The ids of its user namespace are mapped.
    Mapped,
    /// The sidecar is confined and the limits hold, so the workload may start.
    Go,
    /// It carries the seccomp listener of a process that has entered, with its command's number.
    Listener(u32),
    /// For the first process.
    Signal(i32),
    /// The first process is asked to end, and its status no longer counts.
    TimeIsUp,
    /// Everything ends now.
    Close,
    /// The owner's word on one of the guard's questions.
    Answer { id: u64, is_allowed: bool },
    /// A grant or a revocation, and how many layers it cannot widen. It carries a link for the
    /// outcome, and then perhaps the root as the host has it.
    Change(PathChange, usize),
    /// A command with this number and line is about to start. It carries a link for its run's id.
    Begin(u32, String),
    /// It has ended with this status. It carries a link that is closed once that is noted.
    End(u32, u8),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToSidecar {
    /// The namespaces work. It carries the listening sockets, and then the link for the watcher.
    Listeners(Layout),
    /// It carries the guard's channels for the proxy and for events, if there is a guard.
    Guarded,
    /// The first process was stopped by this signal.
    Stopped(i32),
    /// For the user.
    Warning(String),
    /// The same, unless they have asked for quiet.
    Held(String),
    /// The id of the first command's run.
    Recorded(u64),
    /// No process of the workload is left.
    Ended(u8),
    Failed(Failure),
}

/// Tells the user of `files`, which differ between the host and the private copies.
pub fn held(files: &[Name], workspace: &std::path::Path) -> String {
    const MOST: usize = 5;
    let name = |file: &Name| {
        srt_protocol::events::printable(&format!(
            "{:.200}",
            file.0
                .strip_prefix(workspace)
                .unwrap_or(&file.0)
                .to_string_lossy()
        ))
    };
    let mut names = Vec::from_iter(files.iter().take(MOST).map(name));
    names.extend((files.len() > MOST).then(|| format!("and {} more", files.len() - MOST)));
    format!(
        "held back from the host: {}; review with `srt-runtime held show`",
        names.join(", ")
    )
}

/// Names the variables of `given` that the rules kept from the workload, which may be why it failed.
pub fn withheld(
    given: &[(OsString, OsString)],
    kept: &[(OsString, OsString)],
    policy: &EnvironmentPolicy,
) -> Option<String> {
    const MOST: usize = 8;
    let names = given.iter().map(|(name, _)| name).filter(|name| {
        !policy.admits(&name.to_string_lossy()) && kept.iter().all(|(own, _)| own != *name)
    });
    let mut names =
        Vec::from_iter(names.map(|name| srt_protocol::events::printable(&name.to_string_lossy())));
    names.sort();
    let more = names.split_off(names.len().min(MOST)).len();
    names.extend((more > 0).then(|| format!("and {more} more")));
    (!names.is_empty()).then(|| {
        format!(
            "the settings withheld these variables: {}",
            names.join(", ")
        )
    })
}
