//! The first process inside. It builds the sandbox, starts the workload, and is then its guard and
//! the reaper of its orphans. All of this runs in a child of `clone` that never calls `exec`.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, bail};
use nix::unistd::{self, getpgid, getpgrp};
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::{
    DumpableBehavior, Gid, Pid, Uid, WaitOptions, getpid, set_child_subreaper,
    set_dumpable_behavior, set_parent_process_death_signal, wait,
};
use rustix::thread::{CapabilitySet, UnshareFlags};
use srt_guard::{GUARDS_OWN, Guard, Setup};
use srt_sys::channel::Channel;
use srt_sys::filter;
use srt_sys::link::Link;

use super::job::Job;
use super::landlock::LandlockOptions;
use super::level::{Level, NoNamespaces};
use super::link::{ToInit, ToSidecar};
use super::mounts::Extras;
use super::network::Layout;
use super::signals::{Shared, Signals};
use super::workload::Start;
use super::{
    descendants, landlock, mounts, namespaces, network, privileges, status, terminal, watcher,
    workload,
};

pub fn main(job: &mut Job, sidecar: Channel, signals: &Signals, ids: (Uid, Gid)) -> u8 {
    let ended =
        start(job, &sidecar, signals, ids).and_then(|running| running.supervise(&sidecar, signals));
    if job.level.has_namespaces() {
        descendants::end_namespace()
    } else {
        descendants::end_all()
    }
    if let Some(scratch) = &job.scratch {
        scratch.remove();
    } else if matches!(ended, Ok(1..)) && super::temporary::is_short() {
        let _ = sidecar.send(&ToSidecar::ShortOfSpace, &[]);
    }
    let message = match ended.map_err(anyhow::Error::downcast) {
        Ok(status) => ToSidecar::Ended(status),
        Err(Ok(NoNamespaces(cause))) => ToSidecar::NoNamespaces(cause),
        Err(Err(error)) => ToSidecar::Failed(format!("{error:#}")),
    };
    if sidecar.send(&message, &[]).is_ok() {
        0
    } else {
        status::FAILURE
    }
}

fn start(job: &mut Job, sidecar: &Channel, signals: &Signals, ids: (Uid, Gid)) -> Result<Running> {
    srt_sys::process::close_others(&[sidecar.as_fd(), signals.as_fd()])?;
    // A signal to every process named `srt` is meant for the workload, once.
    rustix::thread::set_name(c"sandbox-init")?;
    let descriptor_limit = privileges::raise_descriptor_limit();
    let (relay, unmasked) = if job.level.has_namespaces() {
        build_namespaces(job, sidecar, ids)?
    } else {
        (share_namespaces(sidecar)?, None)
    };
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;

    let ruleset = landlock::workload_ruleset(&LandlockOptions {
        files: &job.policy.files,
        refuses_writes: job.calls.writes && job.level != Level::Unguarded,
        scopes_signals: landlock::scopes_signals(),
        host_devices: (!job.level.has_namespaces()).then(|| host_devices(job)),
    })?;
    privileges::keep_only(privileges::kept(&job.spec) | GUARDS_OWN)?;
    let restrictions = job
        .spec
        .linux()
        .as_ref()
        .and_then(|linux| linux.seccomp().as_ref());
    filter::compile_strict(restrictions.context("the spec has no seccomp profile")?)?.load()?;

    expect(sidecar)?;
    let (from_workload, init) = Channel::pair()?;
    let start = Start {
        job,
        signals,
        sidecar,
        init,
        ruleset,
        relay: relay.clone(),
        descriptor_limit,
    };
    // What the group has had so far did not reach the workload, which gets the sidecar's copy.
    signals.take().for_each(drop);
    let workload = srt_sys::process::fork(UnshareFlags::empty(), || workload::main(start).into())
        .context("starting the workload")?;
    terminal::let_go(true)?;
    if !job.level.has_namespaces() {
        // Someone has to outlive a SIGKILL to the process group, and end what has left it.
        rustix::process::setpgid(None, None)?;
    }
    let mut guard = match job.level {
        Level::Full | Level::Bare => Some(become_guard(job, sidecar, &from_workload, relay)?),
        Level::Unguarded => sidecar.send(&ToSidecar::Guarded, &[]).map(|()| None)?,
        Level::Nested => None,
    };
    if let Some((guard, root)) = guard.as_mut().zip(unmasked) {
        guard.scan_through(root);
    }
    Ok(Running {
        workload,
        guard,
        shared_signals: Shared::default(),
    })
}

fn expect(sidecar: &Channel) -> Result<()> {
    match sidecar.receive()? {
        Some((ToInit::Mapped | ToInit::Go, _)) => Ok(()),
        _ => bail!("the sidecar is gone"),
    }
}

/// Returns the relay's addresses and, if paths are hidden, the root as it was before that.
fn build_namespaces(
    job: &Job,
    sidecar: &Channel,
    (user, group): (Uid, Gid),
) -> Result<(Vec<SocketAddr>, Option<OwnedFd>)> {
    // If the sidecar died before this, waiting for its next message shows it.
    set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    // AppArmor lets the namespaces be made, and refuses these.
    if user.is_root() {
        expect(sidecar)?;
    } else {
        namespaces::map_self(user, group)
            .map_err(|error| NoNamespaces(format!("mapping the user: {error}")))?;
    }
    mounts::isolate().map_err(|errno| NoNamespaces(format!("changing mounts: {errno}")))?;
    let (to_watcher, theirs) = Link::pair()?;
    let relay = hand_over(
        sidecar,
        &network::open_own(job.level == Level::Full)?,
        Some(theirs),
    )?;

    let copy = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    let unmasked = (job.policy.files.hides()).then(|| open_tree(rustix::fs::CWD, "/", copy));
    let unmasked = unmasked.transpose().context("copying the mounts")?;
    let overrides_modes = privileges::kept(&job.spec).contains(CapabilitySet::DAC_OVERRIDE);
    let may_keep_proc = job.settings.enable_weaker_nested_sandbox;
    let own = mounts::build(
        &job.spec,
        &Extras {
            shown: &job.prepared.files,
            mirrors: Some(&job.mirrors),
            seals: overrides_modes,
            terminal: terminal::name(),
            may_keep_proc,
        },
    )?;
    watcher::hand_over(&to_watcher, own, overrides_modes, None)?;
    Ok((relay, unmasked))
}

fn share_namespaces(sidecar: &Channel) -> Result<Vec<SocketAddr>> {
    set_child_subreaper(Some(getpid()))?;
    hand_over(sidecar, &network::open_shared()?, None)
}

fn hand_over(
    sidecar: &Channel,
    listeners: &srt_proxy::listeners::Listeners,
    watcher: Option<Link>,
) -> Result<Vec<SocketAddr>> {
    let (layout, mut fds) = Layout::of(listeners);
    fds.extend(watcher.iter().map(AsFd::as_fd));
    sidecar.send(&ToSidecar::Listeners(layout), &fds)?;
    Ok(network::relay_addresses(listeners))
}

/// The nodes that the spec would have put into a `/dev` of the sandbox's own.
fn host_devices(job: &Job) -> Vec<std::path::PathBuf> {
    let mounts = job.spec.mounts().iter().flatten();
    let nodes = mounts.filter(|mount| {
        mount.destination().starts_with("/dev")
            && mount.source().as_ref() == Some(mount.destination())
    });
    let nodes = nodes.filter(|mount| {
        !mount
            .options()
            .iter()
            .flatten()
            .any(|option| option == "nodev")
    });
    nodes
        .map(|mount| mount.destination().clone())
        .chain(["/dev/ptmx".into(), "/dev/pts".into()])
        .collect()
}

fn become_guard(
    job: &mut Job,
    sidecar: &Channel,
    workload: &Channel,
    relay: Vec<SocketAddr>,
) -> Result<Guard> {
    let ((proxy, their_proxy), (events, their_events)) = (Channel::pair()?, Channel::pair()?);
    sidecar.send(
        &ToSidecar::Guarded,
        &[their_proxy.as_fd(), their_events.as_fd()],
    )?;
    let policy = std::mem::take(&mut job.policy);
    let mut guard = Guard::new(
        Setup {
            policy,
            proxy,
            relay,
            events,
            watch: job.watch,
        },
        job.calls,
    )?;
    // If none comes, the workload has said why and is ending.
    for listener in workload
        .receive::<()>()?
        .into_iter()
        .flat_map(|(_, fds)| fds)
    {
        guard.adopt(listener);
    }
    Ok(guard)
}

struct Running {
    workload: Pid,
    guard: Option<Guard>,
    shared_signals: Shared,
}

impl Running {
    /// Returns the exit status for the workload's first process.
    fn supervise(mut self, sidecar: &Channel, signals: &Signals) -> Result<u8> {
        loop {
            let wake = [signals.as_fd(), sidecar.as_fd()];
            match &mut self.guard {
                Some(guard) => guard.serve(&wake)?,
                None => drop(srt_sys::poll::wait(wake, None)?),
            }
            // A signal to the group reaches init before the sidecar can tell of it.
            let has_message = srt_sys::poll::is_ready(sidecar);
            // The sidecar never passes on what a terminal sent.
            for (signal, _) in signals.take().filter(|(_, from_terminal)| !from_terminal) {
                self.shared_signals.note(signal);
            }
            if let Some(status) = self.reap(sidecar)? {
                return Ok(status);
            }
            match has_message.then(|| sidecar.receive()).transpose()? {
                Some(Some((ToInit::Signal(signal), _))) => self.pass_on(signal),
                Some(_) => return Ok(status::KILLED),
                None => {}
            }
        }
    }

    fn reap(&self, sidecar: &Channel) -> Result<Option<u8>> {
        while let Ok(Some((child, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            if child != self.workload {
                continue;
            }
            match status.stopping_signal() {
                Some(signal) => sidecar.send(&ToSidecar::Stopped(signal), &[])?,
                None => return Ok(Some(status::of(status))),
            }
        }
        Ok(None)
    }

    fn pass_on(&mut self, signal: i32) {
        // Outside the pid namespace a group has the number 0, which only nix allows.
        let group = getpgid(Some(unistd::Pid::from_raw(self.workload.as_raw_pid())));
        if !self.shared_signals.claim(signal) || group != Ok(getpgrp()) {
            let _ = srt_sys::signal::send_to_child(self.workload, signal);
        }
    }
}
