//! Turns settings into a confined process.
//!
//! Three processes take part. The `sidecar` is `srt` itself, and stays outside. It starts `init`,
//! which builds the sandbox and then serves as its guard, and init starts the `workload`.

pub mod caches;
pub mod confine;
mod descendants;
pub mod helper;
mod init;
mod job;
pub mod landlock;
pub mod level;
pub mod limits;
mod link;
pub mod mounts;
pub mod namespaces;
pub mod network;
pub mod privileges;
pub mod reports;
pub mod scratch;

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

use crate::options::RunOptions;

/// Runs `command` to its end, and gives the exit status that stands for it. The process must have
/// one thread.
pub fn run(run_options: RunOptions, command: Vec<OsString>) -> Result<u8> {
    let signals = Signals::hold()?;
    let start = |level| Sidecar::start(Job::new(&run_options, &command, level)?, &signals);
    let level = Level::best(&run_options.settings)?;
    let sidecar = start(level).or_else(|error| {
        start(level.without_namespaces(&run_options.settings, &error.downcast::<NoNamespaces>()?)?)
    })?;
    sidecar.serve(run_options, &signals)
}
