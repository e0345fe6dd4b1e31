//! Bringing a process into a container's cgroup and its user, time and pid namespaces.
//!
//! A pid namespace takes only new processes, so a short-lived one goes ahead: the stage. What it
//! forks is our own child, for the engine to adopt when we exit. libcontainer has such a stage too,
//! but that cannot do without a cgroup, nor join a user namespace for `exec`.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, ensure};
use libcontainer::process::cpu_affinity::set_cpuset_affinity_from_string;
use libcontainer::syscall::syscall::create_syscall;
use oci_spec::runtime::{LinuxNamespaceType as Kind, Process};
use rustix::process::{self, DumpableBehavior, Pid};
use srt_sandbox::cgroup::Cgroup;
use srt_sandbox::launch::helper::{conclude, end, fork, reap};
use srt_sys::link::Link;
use srt_sys::process::Kin;

use super::bundle::Bundle;
use super::namespaces;
use super::namespaces::Namespaces;

/// Where a container's process goes.
pub struct Place<'a> {
    pub cgroup: Option<&'a mut Cgroup>,
    pub join: &'a Namespaces,
    /// The bundle whose new namespaces are made. `exec` makes none.
    pub bundle: Option<&'a Bundle>,
    pub process: &'a Process,
    pub keep: Vec<BorrowedFd<'a>>,
}

/// Makes the process. It runs `body` once the link releases it, and ends if the link closes first.
pub fn spawn(place: Place<'_>, body: impl FnOnce(&Link) -> Result<()>) -> Result<(Pid, Link)> {
    let Place {
        cgroup,
        join,
        bundle,
        process,
        keep,
    } = place;
    let new = |kind| bundle.filter(|bundle| bundle.makes(kind));
    let inherited = [&keep[..], &join.parts().1].concat();
    let (stage, link) = fork(c"srt-runtime", cgroup, &inherited, |link| {
        // Raising a limit takes rights that the container's user namespace does not give.
        set_limits(process)?;
        set_affinity(process, bundle.is_none())?;
        join.join()?;
        if new(Kind::User).is_some() {
            namespaces::make(Kind::User)?;
            link.release()?;
            link.wait()?;
        }
        if let Some(bundle) = new(Kind::Time) {
            namespaces::make(Kind::Time)?;
            namespaces::shift_clocks(&bundle.linux)?;
        }
        if new(Kind::Pid).is_some() {
            namespaces::make(Kind::Pid)?;
        }
        // From here on, a container's processes can see ours.
        process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        srt_sys::process::close_others(&[&keep[..], &[link.as_fd()]].concat())?;
        let born = srt_sys::process::fork_as(Kin::Sibling, || {
            conclude(link, || link.wait().and_then(|()| body(link)))
        });
        link.send(
            &born
                .context("starting the container's process")?
                .0
                .as_raw_nonzero(),
            &[],
        )
    })?;
    if let Some(bundle) = new(Kind::User) {
        let mapped = link
            .wait()
            .and_then(|()| namespaces::map_ids(stage, &bundle.linux));
        mapped
            .and_then(|()| link.release())
            .inspect_err(|_| end(stage))?;
    }
    // Once the process is born it holds the link too, so only this shows that the stage was killed.
    reap(stage);
    ensure!(
        srt_sys::poll::is_ready(&link),
        "the container's process ended unexpectedly"
    );
    let pid = Pid::from_raw(link.receive()?.0).context("the container's process has no id")?;
    Ok((pid, link))
}

fn set_limits(process: &Process) -> Result<()> {
    if let Some(score) = process.oom_score_adj() {
        std::fs::write("/proc/self/oom_score_adj", score.to_string())
            .context("process.oomScoreAdj")?;
    }
    for limit in process.rlimits().iter().flatten() {
        create_syscall()
            .set_rlimit(limit)
            .with_context(|| format!("process.rlimits: {}", limit.typ()))?;
    }
    Ok(())
}

/// The runtime's own affinity is not passed on. The kernel cuts the list down to the container's cpuset.
fn set_affinity(process: &Process, is_exec: bool) -> Result<()> {
    let affinity = process.exec_cpu_affinity().as_ref().filter(|_| is_exec);
    let Some(cpus) = affinity.and_then(|affinity| {
        affinity
            .cpu_affinity_final()
            .as_ref()
            .or(affinity.initial().as_ref())
    }) else {
        let mut all = rustix::thread::CpuSet::new();
        (0..rustix::thread::CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
        let _ = rustix::thread::sched_setaffinity(None, &all);
        return Ok(());
    };
    set_cpuset_affinity_from_string(nix::unistd::Pid::this(), cpus)
        .context("process.execCPUAffinity")
}
