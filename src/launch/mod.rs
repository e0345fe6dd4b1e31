//! Turns settings into a confined process.
//!
//! Three processes take part. The `sidecar` is `srt` itself, and stays outside. It starts `init`,
//! which builds the sandbox and then serves as its guard, and init starts the `workload`.

pub mod caches;
pub mod confine;
mod descendants;
mod init;
mod job;
pub mod landlock;
pub mod level;
mod link;
pub mod mounts;
pub mod namespaces;
pub mod network;
pub mod privileges;
pub mod reports;
pub mod scratch;
pub mod seccomp;
mod sidecar;
mod signals;
pub mod status;
mod temporary;
pub mod terminal;
pub mod watcher;
mod workload;

use std::ffi::OsString;

use anyhow::Result;
use job::Job;
use level::{Level, NoNamespaces};
use sidecar::Sidecar;
use signals::Signals;

use crate::oversight::Oversight;

/// Runs `command` to its end, and gives the exit status that stands for it. The process must have
/// one thread.
pub fn run(oversight: Oversight, command: Vec<OsString>) -> Result<u8> {
    let signals = Signals::hold()?;
    let start = |level| Sidecar::start(Job::new(&oversight, &command, level)?, &signals);
    let level = Level::best(&oversight.settings)?;
    let sidecar = start(level).or_else(|error| {
        start(level.without_namespaces(&oversight.settings, &error.downcast::<NoNamespaces>()?)?)
    })?;
    sidecar.serve(oversight, &signals)
}
