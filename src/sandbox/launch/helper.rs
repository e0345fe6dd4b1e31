//! Forking a process of our own, which reports its failure over a link.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::{Context, Result};
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, Signal, WaitOptions};
use srt_sys::link::Link;
use srt_sys::process::Kin;
use tracing::subscriber::NoSubscriber;

use super::terminal;
use crate::cgroup::Cgroup;

/// Runs `child` in a new process in `cgroup`, with stdio and `keep` as its only descriptors. Its
/// failure comes out of the link.
pub fn fork(
    name: &CStr,
    cgroup: Option<&mut Cgroup>,
    keep: &[BorrowedFd<'_>],
    child: impl FnOnce(&Link) -> Result<()>,
) -> Result<(Pid, Link)> {
    let (near, far) = Link::pair()?;
    let folder = cgroup.as_deref().and_then(Cgroup::open_unified);
    let (pid, placed) =
        srt_sys::process::fork_as(Kin::Child(folder.as_ref().map(AsFd::as_fd)), || {
            // The log's path means something else in a container, and stderr is the workload's.
            let _silence = tracing::subscriber::set_default(NoSubscriber::new());
            conclude(&far, || {
                srt_sys::process::close_others(&[keep, &[far.as_fd()]].concat())?;
                rustix::thread::set_name(name)?;
                let joined = cgroup.as_deref().map_or(Ok(()), Cgroup::join_legacy);
                far.wait()?;
                joined.and_then(|()| child(&far))
            })
        })
        .context("starting a process")?;
    drop(far);
    let admitted = cgroup
        .filter(|_| !placed)
        .map_or(Ok(()), |cgroup| cgroup.admit(pid));
    admitted
        .and_then(|()| near.release())
        .inspect_err(|_| end(pid))?;
    Ok((pid, near))
}

pub fn conclude(link: &Link, work: impl FnOnce() -> Result<()>) -> i32 {
    let failure = work().inspect_err(|error| _ = link.fail(error));
    failure.is_err().into()
}

/// Kills a child of this process, and reaps it.
pub fn end(child: Pid) {
    let _ = process::kill_process(child, Signal::KILL);
    reap(child);
}

pub fn reap(child: Pid) {
    let _ = retry_on_intr(|| process::waitpid(Some(child), WaitOptions::empty()));
}

/// Lets go of the caller's terminal, stdio and working directory, so that nobody waits on them.
pub fn detach() -> Result<()> {
    let _ = process::setsid();
    process::chdir("/")?;
    Ok(terminal::let_go(true)?)
}

/// Closes what a descriptor leads to, in a forked process that only borrows it. Its number stays
/// taken, by something inert.
pub fn hang_up(fd: impl AsFd) -> Result<()> {
    let inert = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?;
    nix::unistd::dup3(
        inert.as_raw_fd(),
        fd.as_fd().as_raw_fd(),
        nix::fcntl::OFlag::O_CLOEXEC,
    )?;
    Ok(())
}
