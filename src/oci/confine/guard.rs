//! The guard's process, and how it and the container's first program part ways.
//!
//! An image's program stays the first process, as under runc, with the guard as a child that it
//! never sees. A host bundle's commands expect an init above them, so there the guard is the first.

use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;
use oci_spec::runtime::LinuxNamespaceType as Kind;
use rustix::process::{self, Pid};
use rustix::thread::CapabilitySet;
use srt_guard::{GUARDS_OWN, Guard, Setup};
use srt_sandbox::launch::attend::{Attendant, First};
use srt_sandbox::launch::entry::{self, Entry};
use srt_sandbox::launch::network::{Layout, RELAY, relay_addresses};
use srt_sandbox::launch::plan::Screen;
use srt_sandbox::launch::signals::Signals;
use srt_sandbox::launch::{helper, privileges, status, terminal};
use srt_sys::channel::Channel;
use srt_sys::identity::Process;
use srt_sys::link::Link;
use srt_sys::process::Kin;

use super::setting_up::set_up;
use super::{Plan, variables};
use crate::bundle::Bundle;
use crate::capabilities;
use crate::namespaces::{self, Namespaces};
use crate::program::Program;

/// Starts the guard, and runs `workload` in the process that has come under it. `sidecar` leads to
/// the sidecar, which takes its closing for success.
/// With the plan comes the inner namespace of a sibling, if there is one.
pub fn confine(
    (plan, sibling): (&Plan, Option<std::fs::File>),
    bundle: &Bundle,
    program: &mut Program<'_>,
    sidecar: &Link,
    workload: impl FnOnce(&mut Program<'_>) -> Result<()>,
) -> Result<()> {
    let (own_addresses, is_beside) = (super::setting_up::addresses(plan), sibling.is_some());
    if let Some(inner) = sibling {
        namespaces::enter(Kind::Network, &inner).context("joining the pod's loopback")?;
    }
    let place = super::setting_up::Network {
        own_addresses,
        is_beside,
    };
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
        variables::set(
            &mut program.process,
            &to_guard.receive::<Screen>()?.0.first(),
        );
        entry.apply()?;
        drop(entry);
        workload(program)
    };
    let report = |error: anyhow::Error| {
        sidecar.fail(&error);
        status::FAILURE.into()
    };
    let serve = |program: &Program<'_>, first: Pid| {
        let started = start((plan, place), bundle, program, sidecar, to_workload, first);
        started.map_or_else(report, |(guard, gate, parent)| {
            attend(guard, &gate, first, parent)
        })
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

/// Gives the guard, its gate, and in an image the first process, whose child this one is.
fn start(
    (plan, place): (&Plan, super::setting_up::Network),
    bundle: &Bundle,
    program: &Program<'_>,
    sidecar: &Link,
    workload: &Link,
    first: Pid,
) -> Result<(Guard, Channel, Option<Process>)> {
    srt_sys::process::close_others(&[sidecar.as_fd(), workload.as_fd()])?;
    rustix::thread::set_name(c"srt-guard")?;
    privileges::raise_descriptor_limit();
    let made = set_up(plan, place, bundle, program)?;
    terminal::let_go(true)?;
    let ((gate, their_gate), (proxy, their_proxy), (events, their_events)) =
        (Channel::pair()?, Channel::pair()?, Channel::pair()?);
    let calls = made.calls;
    let entry = Entry {
        calls,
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
    sidecar.send(&made.screen, &[])?;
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
    crate::selinux::set("current", &program.process)
        .context("the guard needs the policy module in deploy/selinux")?;
    // It reads each caller's arguments, and takes on that caller's ids.
    let has_one_user = bundle.is_host() && !process::geteuid().is_root();
    let ids = if has_one_user {
        CapabilitySet::empty()
    } else {
        CapabilitySet::SETUID | CapabilitySet::SETGID
    };
    privileges::keep_only(capabilities::ceiling(&program.process) | GUARDS_OWN | ids)?;
    srt_sys::mark::enter_sandbox()?;
    entry::load_profile(calls)?;
    let setup = Setup {
        policy: made.policy,
        proxy,
        relay: if place.is_beside {
            relay_addresses(&made.listeners)
        } else {
            RELAY.into()
        },
        events,
        watch: made.watch,
    };
    let mut guard = Guard::new(setup, calls)?;
    made.audited
        .into_iter()
        .for_each(|files| guard.audit(files));
    made.unmasked
        .into_iter()
        .for_each(|root| guard.reach_through(root));
    let parent = (!bundle.is_host())
        .then(|| Process::open(first.as_raw_pid())?.context("the workload has ended"))
        .transpose()?;
    // The workload starts only once the sidecar is confined and serving.
    sidecar.wait()?;
    // The timeout counts from when every copy is closed, and a workload could stop this process.
    helper::hang_up(sidecar)?;
    entry.send(workload)?;
    workload.send(&made.screen, &[])?;
    Ok((guard, gate, parent))
}

/// Ends with the container's status, if the guard is its first process.
fn attend(guard: Guard, gate: &Channel, pid: Pid, parent: Option<Process>) -> ! {
    let Ok(signals) = Signals::hold() else {
        srt_sys::process::exit(status::FAILURE.into())
    };
    let first = parent.map_or(First::Child(pid), First::Parent);
    let mut attendant = Attendant {
        guard: Some(guard),
        sidecar: gate,
        gate: None,
        signals: &signals,
        first,
        has_timed_out: false,
    };
    let status = attendant.attend().unwrap_or(status::KILLED);
    if matches!(&attendant.first, First::Parent(parent) if !parent.ends_within(Duration::ZERO)) {
        // The sidecar would end the workload, but it may be what has gone.
        let _ = srt_sys::process::take_along(pid);
    }
    // Were the channels closed first, the sidecar's SIGKILL could replace the status.
    srt_sys::process::exit(status.into())
}
