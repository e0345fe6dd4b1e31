//! The guard's process, and how it and the container's first program part ways.
//!
//! An image's program stays the first process, as under runc, with the guard as a child that it
//! never sees. A host bundle's commands expect an init above them, so there the guard is the first.

use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use oci_spec::runtime::LinuxNamespaceType as Kind;
use rustix::process::{self, Pid, WaitOptions};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};
use srt_guard::{GUARDS_OWN, Guard, Setup};
use srt_sandbox::launch::network::{Layout, RELAY};
use srt_sandbox::launch::{helper, privileges, status, terminal};
use srt_sys::channel::Channel;
use srt_sys::filter;
use srt_sys::identity::Process;
use srt_sys::link::Link;
use srt_sys::poll::is_ready;
use srt_sys::process::Kin;

use super::entry::Entry;
use super::setting_up::set_up;
use super::{Plan, entry};
use crate::bundle::Bundle;
use crate::namespaces::Namespaces;
use crate::program::Program;
use crate::{capabilities, namespaces};

/// What comes through the gate.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// Carries the seccomp listener of a process that has entered.
    Listener,
    TimeIsUp,
}

/// Starts the guard, and runs `workload` in the process that has come under it. `sidecar` leads to
/// the sidecar, which takes its closing for success.
pub fn confine(
    plan: &Plan,
    bundle: &Bundle,
    program: &mut Program<'_>,
    sidecar: &Link,
    workload: impl FnOnce(&mut Program<'_>) -> Result<()>,
) -> Result<()> {
    // Each side closes the other's end.
    let links = ManuallyDrop::new(Link::pair()?);
    let (to_workload, to_guard) = &*links;
    // Held before the fork, so that none is lost, and so that only SIGKILL ends the guard.
    SigSet::all().thread_block()?;
    let enter = |program: &mut Program<'_>| {
        let kept = program
            .preserved
            .iter()
            .map(AsFd::as_fd)
            .chain([sidecar.as_fd(), to_guard.as_fd()]);
        srt_sys::process::close_others(&kept.collect::<Vec<_>>())?;
        let entry = Entry::receive(to_guard)?;
        if let Some(inner) = entry
            .namespaces
            .get(Kind::Network)
            .filter(|inner| !namespaces::is_own(Kind::Network, inner))
        {
            namespaces::enter(Kind::Network, inner)
                .context("entering the inner network namespace")?;
        }
        program.process.set_env(Some(entry.terms.variables.clone()));
        entry.apply()?;
        drop(entry);
        workload(program)
    };
    let report = |error: anyhow::Error| {
        sidecar.fail(&error);
        status::FAILURE.into()
    };
    let serve = |program: &Program<'_>, charge: Pid| {
        let post = Post::take(plan, bundle, program, sidecar, to_workload, charge);
        post.map_or_else(report, |mut post| post.serve(bundle.is_host()))
    };
    if bundle.is_host() {
        let child = || enter(program).map_or_else(report, |()| 0);
        let (child, _) =
            srt_sys::process::fork_as(Kin::Child(None), child).context("starting the workload")?;
        srt_sys::process::exit(serve(program, child))
    }
    let first = process::getpid();
    srt_sys::process::fork_as(Kin::Unseen, || serve(program, first))
        .context("starting the guard")?;
    enter(program)
}

/// The guard at work.
struct Post {
    guard: Guard,
    gate: Channel,
    /// The workload's first process.
    charge: (Pid, Process),
    signals: SignalFd,
}

impl Post {
    fn take(
        plan: &Plan,
        bundle: &Bundle,
        program: &Program<'_>,
        sidecar: &Link,
        workload: &Link,
        charge: Pid,
    ) -> Result<Self> {
        srt_sys::process::close_others(&[sidecar.as_fd(), workload.as_fd()])?;
        rustix::thread::set_name(c"srt-guard")?;
        privileges::raise_descriptor_limit();
        let made = set_up(plan, bundle, program)?;
        terminal::let_go(true)?;
        let ((gate, their_gate), (proxy, their_proxy), (events, their_events)) =
            (Channel::pair()?, Channel::pair()?, Channel::pair()?);
        let calls = made.terms.calls;
        let entry = Entry {
            terms: made.terms,
            namespaces: Namespaces::of("self")?,
            ruleset: made.ruleset,
            gate: their_gate,
        };
        let (layout, listeners) = Layout::of(&made.listeners);
        sidecar.send(
            &(layout, &made.secrets),
            &[&[their_proxy.as_fd(), their_events.as_fd()], &listeners[..]].concat(),
        )?;
        entry.send(sidecar)?;
        sidecar.send(&made.watched.0, &[made.watched.1.as_fd()])?;
        drop(made.watched);

        // It acts for the workload, so it takes the workload's label. It never calls `exec`.
        if let Some(profile) = program
            .process
            .apparmor_profile()
            .as_ref()
            .filter(|name| !name.is_empty())
        {
            std::fs::write(
                "/proc/self/attr/apparmor/current",
                format!("changeprofile {profile}"),
            )
            .context("process.apparmorProfile")?;
        }
        // It reads each caller's arguments, and takes on that caller's ids.
        let has_one_user = bundle.is_host() && !process::geteuid().is_root();
        let ids = if has_one_user {
            CapabilitySet::empty()
        } else {
            CapabilitySet::SETUID | CapabilitySet::SETGID
        };
        privileges::keep_only(capabilities::ceiling(&program.process) | GUARDS_OWN | ids)?;
        filter::compile_strict(&entry::profile(calls))?.load()?;
        let setup = Setup {
            policy: made.policy,
            proxy,
            relay: RELAY.into(),
            events,
            watch: made.watch,
        };
        let post = Self {
            guard: Guard::new(setup, calls)?,
            gate,
            charge: (
                charge,
                Process::open(charge.as_raw_pid())?.context("the workload has ended")?,
            ),
            signals: SignalFd::with_flags(
                &SigSet::all(),
                SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
            )?,
        };
        // The workload starts only once the sidecar is confined and serving.
        sidecar.wait()?;
        // The timeout counts from when every copy is closed, and a workload could stop this process.
        helper::hang_up(sidecar)?;
        entry.send(workload)?;
        Ok(post)
    }

    /// Ends with the container's status, if the guard is its first process.
    fn serve(&mut self, is_first: bool) -> ! {
        let status = self.attend(is_first).unwrap_or(status::KILLED);
        if !is_first && !self.charge.1.ends_within(Duration::ZERO) {
            // The sidecar would end the workload, but it may be what has gone.
            let _ = srt_sys::process::take_along(self.charge.0);
        }
        // Were the channels closed first, the sidecar's SIGKILL could replace the status.
        srt_sys::process::exit(status.into())
    }

    fn attend(&mut self, is_first: bool) -> Result<u8> {
        let (pid, charge) = &self.charge;
        loop {
            let end = if is_first {
                self.signals.as_fd()
            } else {
                charge.as_fd()
            };
            self.guard.serve(&[self.gate.as_fd(), end])?;
            if is_ready(&self.gate) {
                match self.gate.receive()?.context("the sidecar is gone")? {
                    (Notice::Listener, fds) => fds
                        .into_iter()
                        .for_each(|listener| self.guard.adopt(listener)),
                    (Notice::TimeIsUp, _) => return Ok(status::TIMED_OUT),
                }
            } else if !is_first {
                return Ok(0);
            }
            while is_first && let Some(signal) = self.signals.read_signal()? {
                let number = signal.ssi_signo.try_into()?;
                // What the terminal sends to the process group has reached the workload already.
                let is_shared = signal.ssi_code == libc::SI_KERNEL && number != libc::SIGHUP;
                if number != libc::SIGCHLD && !is_shared {
                    charge.signal(number)?;
                }
            }
            while is_first && let Ok(Some((child, ended))) = process::wait(WaitOptions::NOHANG) {
                if child == *pid {
                    return Ok(status::of(ended));
                }
            }
        }
    }
}
