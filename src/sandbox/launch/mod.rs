//! Turns settings into a confined process.
//!
//! The `sidecar` is `srt` itself, and stays outside. It starts `init`, which builds the sandbox and
//! then serves as its guard. Init starts the first `workload`, and the `spawner` any later one. A
//! container has the same parts, with the engine's start in place of `sidecar` and `init`.

pub mod attach;
pub mod attend;
pub mod caches;
pub mod confine;
mod descendants;
mod detach;
pub mod entry;
pub mod helper;
mod init;
mod job;
pub mod join;
pub mod landlock;
pub mod level;
pub mod limits;
pub mod mounts;
pub mod namespaces;
pub mod network;
pub mod notices;
pub mod plan;
pub mod privileges;
pub mod reports;
mod runs;
pub mod scratch;
mod sidecar;
pub mod signals;
mod spawner;
pub mod status;
pub mod supervisor;
mod temporary;
pub mod terminal;
pub mod watcher;
mod workload;

use std::ffi::OsString;

use anyhow::Result;
use job::Job;
use level::Level;
use rustix::process::{Signal, set_parent_process_death_signal};
use sidecar::Sidecar;
use signals::Signals;
use srt_sys::link::Cause;

use crate::options::{Flags, RunOptions};

/// Makes a sandbox, and gives the exit status that stands for its end. It ends with `command`, or
/// without one when it is closed. The process must have one thread.
pub fn run(flags: &Flags, command: Vec<OsString>) -> Result<u8> {
    // A program that kills the shell of its wrapped line means the command too.
    if flags.client.is_some() {
        set_parent_process_death_signal(Some(Signal::KILL))?;
    }
    if !flags.detach {
        return RunOptions::with(flags, &command, |run_options| {
            serve(run_options, &command, None)
        });
    }
    detach::detach(|ready| {
        let served = RunOptions::with(flags, &command, |run_options| {
            serve(run_options, &command, Some(ready))
        });
        served
            .inspect_err(|error| eprintln!("srt: {error:#}"))
            .unwrap_or(status::FAILURE)
    })
}

fn serve(
    run_options: &mut RunOptions,
    command: &[OsString],
    ready: Option<detach::Ready>,
) -> Result<u8> {
    let signals = Signals::hold()?;
    let level = Level::best(&run_options.settings)?;
    let claim = if level == Level::Nested {
        None
    } else {
        run_options.claim()?
    };
    let start = |level| {
        Sidecar::start(
            Job::new(run_options, command, level)?,
            run_options,
            &signals,
        )
    };
    let sidecar = start(level).or_else(|error| match Cause::of(&error) {
        Cause::NoNamespaces => start(level.without_namespaces(&run_options.settings, &error)?),
        _ => Err(error),
    })?;
    sidecar.serve(run_options, claim, ready, &signals)
}
