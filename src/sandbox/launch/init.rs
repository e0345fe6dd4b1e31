//! The first process inside. It builds the sandbox, starts the workload, and is then its guard and
//! the reaper of its orphans. All of this runs in a child of `clone` that never calls `exec`.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use rustix::event::PollFlags;
use rustix::process::{
    DumpableBehavior, Gid, Uid, getpid, set_child_subreaper, set_dumpable_behavior,
    set_parent_process_death_signal,
};
use rustix::thread::{CapabilitySet, UnshareFlags};
use srt_guard::held::Keeper;
use srt_guard::{GUARDS_OWN, Guard, Recording, Setup};
use srt_sys::channel::Channel;
use srt_sys::filter;
use srt_sys::link::{Cause, Failure, Link};

use super::attend::{Attendant, First};
use super::entry::Entry;
use super::job::Job;
use super::join::Namespaces;
use super::landlock::{self, LandlockOptions};
use super::level::Level;
use super::mounts::{self, Extras};
use super::network::{self, Layout};
use super::notices::{ToInit, ToSidecar};
use super::signals::Signals;
use super::spawner::Handover;
use super::workload::{self, WorkloadStart};
use super::{descendants, namespaces, privileges, status, terminal, watcher};

/// `spawner` is there if the sandbox takes later commands.
pub fn main(
    job: &mut Job,
    sidecar: Channel,
    spawner: Option<Handover>,
    signals: &Signals,
    ids: (Uid, Gid),
) -> u8 {
    let (mut recording, mut keeper) = (None, None);
    let ended = start(job, &sidecar, spawner, signals, ids).and_then(|mut attendant| {
        let status = attendant.attend();
        (recording, keeper) = attendant
            .guard
            .as_mut()
            .map(Guard::finish)
            .unwrap_or_default();
        // Closing its descriptors takes a while, which the sidecar need not wait for.
        std::mem::forget(attendant);
        status
    });
    if job.level.has_namespaces() {
        descendants::end_namespace()
    } else {
        descendants::end_all()
    }
    // A killed sidecar's descriptors close before its death kills us. Either way the run has no status.
    let finished = match (recording, &ended) {
        (Some(recording), Ok(status)) if !has_hung_up(&sidecar) => recording.finish(*status),
        _ => Ok(()),
    };
    if let Err(error) = finished {
        let _ = sidecar.send(
            &ToSidecar::Warning(format!(
                "the record cannot be completed, though the run can be undone: {error}"
            )),
            &[],
        );
    }
    if let Some(held) = keeper.map(Keeper::finish).filter(|held| !held.is_empty()) {
        let _ = sidecar.send(
            &ToSidecar::Held(super::notices::held(&held, &job.plan.context.cwd)),
            &[],
        );
    }
    if let Some(scratch) = &job.scratch {
        scratch.remove();
    } else if matches!(ended, Ok(1..)) && super::temporary::is_short() {
        let _ = sidecar.send(
            &ToSidecar::Warning(super::temporary::SHORTAGE.to_owned()),
            &[],
        );
    }
    let message = ended.map_or_else(
        |error| ToSidecar::Failed(Failure::of(&error)),
        ToSidecar::Ended,
    );
    if sidecar.send(&message, &[]).is_ok() {
        0
    } else {
        status::FAILURE
    }
}

fn start<'a>(
    job: &mut Job,
    sidecar: &'a Channel,
    spawner: Option<Handover>,
    signals: &'a Signals,
    ids: (Uid, Gid),
) -> Result<Attendant<'a>> {
    let kept = [sidecar.as_fd(), signals.as_fd()]
        .into_iter()
        .chain(spawner.iter().map(AsFd::as_fd));
    srt_sys::process::close_others(&kept.collect::<Vec<_>>())?;
    // A signal to every process named `srt` is meant for the workload, once.
    rustix::thread::set_name(c"sandbox-init")?;
    let descriptor_limit = privileges::raise_descriptor_limit();
    if job.level != Level::Nested {
        srt_sys::mark::enter_sandbox()?;
    }
    let (relay, unmasked, keeper) = if job.level.has_namespaces() {
        build_namespaces(job, sidecar, ids)?
    } else {
        (share_namespaces(sidecar)?, None, None)
    };
    let namespaces = (spawner.is_some() && job.level.has_namespaces())
        .then(|| Namespaces::of("self"))
        .transpose()?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let ruleset = landlock::workload_ruleset(&LandlockOptions {
        files: &job.plan.policy.files,
        refuses_writes: job.calls.writes && job.level != Level::Unguarded,
        scopes_signals: landlock::scopes_signals(),
        host_devices: (!job.level.has_namespaces()).then(|| host_devices(job)),
        confines_sockets: job.calls.confines_datagrams && job.level != Level::Unguarded,
        has_stdio: !job.command.is_empty(),
    })?;
    privileges::keep_only(privileges::kept(&job.spec) | GUARDS_OWN)?;
    let restrictions = job
        .spec
        .linux()
        .as_ref()
        .and_then(|linux| linux.seccomp().as_ref());
    filter::compile_strict(restrictions.context("the spec has no seccomp profile")?)?.load()?;
    expect(sidecar)?;

    let recording = start_recording(job, unmasked.as_ref(), sidecar).context("record")?;
    let (gate, their_gate) = Channel::pair()?;
    if let Some(spawner) = spawner {
        let entry = Entry {
            calls: job.calls,
            namespaces: namespaces.unwrap_or_default(),
            ruleset: ruleset.as_ref().context("Landlock is off")?.try_clone()?,
            gate: their_gate.as_fd().try_clone_to_owned()?.into(),
        };
        spawner.take(entry, job, signals, descriptor_limit)?;
    }
    let start = WorkloadStart {
        job,
        signals,
        sidecar,
        gate: their_gate,
        ruleset,
        relay: relay.clone(),
        descriptor_limit,
    };
    // What the group has had so far did not reach the workload, which gets the sidecar's copy.
    signals.take().for_each(drop);
    let first = match job.command.is_empty() {
        true => First::None,
        false => {
            let workload =
                srt_sys::process::fork(UnshareFlags::empty(), || workload::main(&start).into());
            First::InCallersGroup(
                workload.context("starting the workload")?,
                Default::default(),
            )
        }
    };
    drop(start);
    terminal::let_go(true)?;
    if !job.level.has_namespaces() {
        // Someone has to outlive a SIGKILL to the process group, and end what has left it.
        rustix::process::setpgid(None, None)?;
    }
    let mut guard = match job.level {
        Level::Full | Level::Bare => Some(become_guard(job, sidecar, relay)?),
        Level::Unguarded => sidecar.send(&ToSidecar::Guarded, &[]).map(|()| None)?,
        Level::Nested => None,
    };
    if let Some((guard, recording)) = guard.as_mut().zip(recording) {
        guard.record(recording);
    }
    if let Some((guard, root)) = guard.as_mut().zip(unmasked) {
        guard.reach_through(root);
    }
    if let Some((guard, keeper)) = guard.as_mut().zip(keeper) {
        guard.hold_with(keeper);
    }
    Ok(Attendant {
        guard,
        sidecar,
        gate: Some(gate),
        signals,
        first,
        has_timed_out: false,
    })
}

fn start_recording(
    job: &Job,
    root: Option<&OwnedFd>,
    sidecar: &Channel,
) -> Result<Option<Recording>> {
    let Some(folder) = &job.history else {
        return Ok(None);
    };
    let root = root.map_or_else(
        || std::fs::File::open("/").map(Into::into),
        OwnedFd::try_clone,
    )?;
    let history = srt_workspace::history::History::open(root, folder, &job.plan.context.cwd)?;
    let mut recording = Recording::new(history, (&job.settings.history).into());
    if !job.command.is_empty() {
        let run = recording
            .begin(0, &crate::options::quoted(&job.command))
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        sidecar.send(&ToSidecar::Recorded(run), &[])?;
    }
    Ok(Some(recording))
}

fn has_hung_up(sidecar: &Channel) -> bool {
    srt_sys::poll::wait([sidecar.as_fd()], Some(Instant::now()))
        .is_ok_and(|events| events[0].contains(PollFlags::HUP))
}

fn expect(sidecar: &Channel) -> Result<()> {
    match sidecar.receive()? {
        Some((ToInit::Mapped | ToInit::Go, _)) => Ok(()),
        _ => bail!("the sidecar is gone"),
    }
}

/// Returns the relay's addresses and, if the guard will need them, the root as it was before the mounts and
/// its line to the watcher.
fn build_namespaces(
    job: &Job,
    sidecar: &Channel,
    (user, group): (Uid, Gid),
) -> Result<(Vec<SocketAddr>, Option<OwnedFd>, Option<Keeper>)> {
    // If the sidecar died before this, waiting for its next message shows it.
    set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    // AppArmor lets the namespaces be made, and refuses these.
    if user.is_root() {
        expect(sidecar)?;
    } else {
        namespaces::map_self(user, group)
            .map_err(|error| Cause::NoNamespaces.error(format!("mapping the user: {error}")))?;
    }
    mounts::isolate()
        .map_err(|errno| Cause::NoNamespaces.error(format!("changing mounts: {errno}")))?;
    let (to_watcher, theirs) = Link::pair()?;
    let relay = hand_over(
        sidecar,
        &network::open_own(job.level == Level::Full)?,
        Some(theirs),
    )?;

    // The mounts hide the store.
    let has_copies = job.held.as_ref().map(|store| store.stamp().is_some());
    let files = &job.plan.policy.files;
    let unmasked = (files.hides()
        || files.asks()
        || job.calls.asks_writes
        || job.history.is_some()
        || job.has_several_roots)
        .then(mounts::copy_root)
        .transpose()?;
    let overrides_modes = privileges::kept(&job.spec).contains(CapabilitySet::DAC_OVERRIDE);
    let may_keep_proc = job.settings.enable_weaker_nested_sandbox;
    let own = mounts::build(
        &job.spec,
        &Extras {
            shown: &job.plan.prepared.files,
            mirrors: Some(&job.mirrors),
            seals: overrides_modes,
            terminal: terminal::name(),
            may_keep_proc,
        },
    )?;
    watcher::hand_over(&to_watcher, own, overrides_modes, None)?;
    let keeper = has_copies.map(|has_copies| Keeper::new(to_watcher, has_copies));
    Ok((relay, unmasked, keeper.transpose()?))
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

fn become_guard(job: &mut Job, sidecar: &Channel, relay: Vec<SocketAddr>) -> Result<Guard> {
    let ((proxy, their_proxy), (events, their_events)) = (Channel::pair()?, Channel::pair()?);
    sidecar.send(
        &ToSidecar::Guarded,
        &[their_proxy.as_fd(), their_events.as_fd()],
    )?;
    let policy = std::mem::take(&mut job.plan.policy);
    Guard::new(
        Setup {
            policy,
            proxy,
            relay,
            events,
            watch: job.watch,
        },
        job.calls,
    )
}
