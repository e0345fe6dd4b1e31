//! The last steps before a command runs. All of this is between `clone` and `exec`.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use rustix::process::{DumpableBehavior, Resource, Rlimit, set_dumpable_behavior, setrlimit};
use srt_guard::nested::Registration;
use srt_sys::channel::Channel;
use srt_sys::link::Failure;

use super::job::Job;
use super::level::Level;
use super::notices::ToSidecar;
use super::signals::Signals;
use super::{entry, privileges, status};

/// What init hands down to the first command.
pub struct WorkloadStart<'a> {
    pub job: &'a Job,
    pub signals: &'a Signals,
    pub sidecar: &'a Channel,
    pub gate: Channel,
    pub ruleset: Option<OwnedFd>,
    pub relay: Vec<SocketAddr>,
    pub descriptor_limit: Rlimit,
}

/// Returns only to give the exit status of a failure.
pub fn main(start: &WorkloadStart<'_>) -> u8 {
    if let Err(error) = confine(start).and_then(|()| let_go(start.signals, start.descriptor_limit))
    {
        let _ = start
            .sidecar
            .send(&ToSidecar::Failed(Failure::of(&error)), &[]);
        return status::FAILURE;
    }
    execute(&start.job.command, &start.job.plan.prepared.environment)
}

/// Becomes `command`, or gives the exit status that says why not.
pub fn execute(command: &[OsString], variables: &[(OsString, OsString)]) -> u8 {
    let [program, arguments @ ..] = command else {
        return status::FAILURE;
    };
    let error = Command::new(program)
        .args(arguments)
        .env_clear()
        .envs(variables.iter().cloned())
        .exec();
    // A folder on PATH that cannot be searched turns "not found" into "permission denied".
    let is_found = || {
        let path = variables
            .iter()
            .rfind(|(name, _)| name == "PATH")
            .map_or(OsStr::new(""), |(_, value)| value);
        program.as_encoded_bytes().contains(&b'/')
            || std::env::split_paths(path).any(|folder| folder.join(program).exists())
    };
    if error.kind() == ErrorKind::NotFound || !is_found() {
        eprintln!("srt: {program:?}: command not found");
        return status::NOT_FOUND;
    }
    eprintln!("srt: {program:?}: {error}");
    status::NOT_RUNNABLE
}

/// Gives the process what its caller had, and nothing of ours.
pub fn let_go(signals: &Signals, descriptor_limit: Rlimit) -> Result<()> {
    setrlimit(Resource::Nofile, descriptor_limit)?;
    srt_sys::process::close_on_exec_from(3)?;
    signals.release()
}

fn confine(start: &WorkloadStart<'_>) -> Result<()> {
    let job = start.job;
    // The guard reads the arguments of `execve`. No other process is in this Landlock domain yet.
    set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    privileges::keep_only(privileges::kept(&job.spec))?;
    if job.level == Level::Nested {
        let (proxy, events) = Registration::new(
            &job.settings,
            &job.plan.context,
            start.relay.clone(),
            job.watch,
        )
        .submit()?;
        start
            .sidecar
            .send(&ToSidecar::Guarded, &[proxy.as_fd(), events.as_fd()])?;
        if !job.calls.all_unix_sockets && !job.calls.confines_datagrams {
            srt_guard::nested::refuse_datagrams()?;
        }
    }
    start.ruleset.iter().try_for_each(entry::restrict)?;
    if job.level.has_own_guard() {
        entry::come_under_guard(job.calls, &start.gate, 0)?;
    }
    Ok(())
}
