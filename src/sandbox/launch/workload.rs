//! The last steps before the command runs. All of this is between `clone` and `exec`.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::process::{DumpableBehavior, Resource, Rlimit, set_dumpable_behavior, setrlimit};
use srt_guard::nested::Registration;
use srt_sys::channel::Channel;

use super::job::Job;
use super::level::Level;
use super::link::ToSidecar;
use super::privileges;
use super::signals::Signals;
use super::status::FAILURE;

/// What init hands down.
pub struct Start<'a> {
    pub job: &'a Job,
    pub signals: &'a Signals,
    pub sidecar: &'a Channel,
    /// Takes the seccomp listener to init.
    pub init: Channel,
    pub ruleset: Option<OwnedFd>,
    pub relay: Vec<SocketAddr>,
    pub descriptor_limit: Rlimit,
}

/// Returns only to give the exit status of a failure.
pub fn main(start: Start<'_>) -> u8 {
    if let Err(error) = confine(&start) {
        let _ = start
            .sidecar
            .send(&ToSidecar::Failed(format!("{error:#}")), &[]);
        return FAILURE;
    }
    let [program, arguments @ ..] = &start.job.command[..] else {
        return FAILURE;
    };
    let variables = &start.job.prepared.environment;
    let error = Command::new(program)
        .args(arguments)
        .env_clear()
        .envs(variables.iter().cloned())
        .exec();
    // A folder on PATH that cannot be searched turns "not found" into "permission denied".
    let is_found = || {
        let path = variables
            .iter()
            .find(|(name, _)| name == "PATH")
            .map_or(OsStr::new(""), |(_, value)| value);
        program.as_encoded_bytes().contains(&b'/')
            || std::env::split_paths(path).any(|folder| folder.join(program).exists())
    };
    if error.kind() == ErrorKind::NotFound || !is_found() {
        eprintln!("srt: {program:?}: command not found");
        return 127;
    }
    eprintln!("srt: {program:?}: {error}");
    126
}

fn confine(start: &Start<'_>) -> Result<()> {
    let job = start.job;
    // The guard reads the arguments of `execve`. No other process of the workload exists yet.
    set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    privileges::keep_only(privileges::kept(&job.spec))?;
    if job.level == Level::Nested {
        let (proxy, events) =
            Registration::new(&job.settings, &job.context, start.relay.clone(), job.watch)
                .submit()?;
        start
            .sidecar
            .send(&ToSidecar::Guarded, &[proxy.as_fd(), events.as_fd()])?;
        if !job.calls.all_unix_sockets {
            srt_guard::nested::refuse_datagrams()?;
        }
    }
    if let Some(ruleset) = &start.ruleset {
        srt_sys::landlock::restrict_self(ruleset.as_fd()).context("applying the Landlock rules")?;
    }
    if matches!(job.level, Level::Full | Level::Bare) {
        let listener = srt_guard::filter(job.calls)
            .load_with_listener()
            .context("loading the guard's filter")?;
        start.init.send(&(), &[listener.as_fd()])?;
    }
    setrlimit(Resource::Nofile, start.descriptor_limit)?;
    srt_sys::process::close_on_exec_from(3)?;
    start.signals.release()
}
