//! Making processes, and shaping the one that is running.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::io::{Errno, Result};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::UnshareFlags;

use super::check;

const EXIT_SIGNAL: u64 = libc::SIGCHLD.unsigned_abs() as u64;

/// Runs `child` in a copy of this process, in the new `namespaces`, and ends the copy with the
/// status that it returns. Values that `child` does not own are never dropped in the copy.
///
/// Only a process with one thread may call this: a lock that another thread holds would stay
/// locked in the copy. That is why the library starts `srt` rather than launching by itself.
pub fn fork(namespaces: UnshareFlags, child: impl FnOnce() -> i32) -> Result<Pid> {
    Ok(part(
        clone(u64::from(namespaces.bits()) | EXIT_SIGNAL)?,
        child,
    ))
}

/// How a new process is related to the one that makes it.
#[derive(Clone, Copy, Debug)]
pub enum Kin<'a> {
    /// A child, born in this version 2 cgroup if the kernel permits. Moving a process there later
    /// takes a system-wide lock, and several milliseconds.
    Child(Option<BorrowedFd<'a>>),
    /// A child of the caller's parent.
    Sibling,
    /// A child that `wait` passes over, so a program that the caller becomes does not meet it.
    Unseen,
}

/// Like [`fork`], and under the same condition. Also says whether the child was born in the cgroup
/// that `kin` names.
pub fn fork_as(kin: Kin<'_>, child: impl FnOnce() -> i32) -> Result<(Pid, bool)> {
    let (flags, cgroup) = match kin {
        Kin::Child(cgroup) => (EXIT_SIGNAL, cgroup),
        Kin::Sibling => (
            EXIT_SIGNAL | u64::from(libc::CLONE_PARENT.unsigned_abs()),
            None,
        ),
        Kin::Unseen => (0, None),
    };
    let placed = cgroup.and_then(|cgroup| clone_into(cgroup).ok());
    let born = placed.map_or_else(|| clone(flags), Ok)?;
    Ok((part(born, child), placed.is_some()))
}

/// It returns twice, so its result must go to [`part`].
fn clone(flags: u64) -> Result<libc::c_long> {
    // SAFETY: with no stack and no CLONE_VM this is `fork`: the child has memory of its own.
    check(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) })
}

fn clone_into(cgroup: BorrowedFd<'_>) -> Result<libc::c_long> {
    const INTO_CGROUP: u64 = 1 << 33;
    // `struct clone_args`: the flags, the exit signal and the cgroup are its only fields here.
    let cgroup = cgroup.as_raw_fd().unsigned_abs().into();
    let args: [u64; 11] = [INTO_CGROUP, 0, 0, 0, EXIT_SIGNAL, 0, 0, 0, 0, 0, cgroup];
    // SAFETY: as in `clone`. The kernel reads only the array.
    check(unsafe { libc::syscall(libc::SYS_clone3, args.as_ptr(), size_of_val(&args)) })
}

/// Returns in the parent. The child never does, even if it panics.
fn part(born: libc::c_long, child: impl FnOnce() -> i32) -> Pid {
    match i32::try_from(born).ok().and_then(Pid::from_raw) {
        Some(pid) => pid,
        None => exit(catch_unwind(AssertUnwindSafe(child)).unwrap_or(125)),
    }
}

/// Tries something irreversible in a child of [`fork`].
pub fn attempt(namespaces: UnshareFlags, act: impl FnOnce() -> Result<()>) -> Result<()> {
    let child = fork(namespaces, || act().err().map_or(0, Errno::raw_os_error))?;
    match waitpid(Some(child), WaitOptions::empty())?.and_then(|(_, status)| status.exit_status()) {
        Some(0) => Ok(()),
        status => Err(status.map_or(Errno::PERM, Errno::from_raw_os_error)),
    }
}

/// Ends the process without running exit handlers or flushing buffers copied from a parent.
pub fn exit(status: i32) -> ! {
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(status) }
}

/// Moves this thread into new namespaces.
pub fn unshare(namespaces: UnshareFlags) -> Result<()> {
    if namespaces.contains(UnshareFlags::FILES) {
        return Err(Errno::INVAL);
    }
    // SAFETY: the descriptor table stays shared, which is the function's only condition.
    unsafe { rustix::thread::unshare_unsafe(namespaces) }
}

fn close_range(first: u32, last: u32, flags: u32) -> Result<()> {
    // SAFETY: no memory is involved. Each caller says why no owner is left with a stale number.
    check(unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) }).map(drop)
}

/// Closes every descriptor above stdio but `keep`.
///
/// For the start of a child of [`fork`], where the parent's owners are never used or dropped.
/// Everything that the child itself owns must be in `keep`.
pub fn close_others(keep: &[BorrowedFd<'_>]) -> Result<()> {
    let mut kept: Vec<u32> = keep
        .iter()
        .map(|fd| fd.as_raw_fd().unsigned_abs())
        .collect();
    kept.sort_unstable();
    let mut first = 3;
    for number in kept {
        if number > first {
            close_range(first, number - 1, 0)?;
        }
        first = first.max(number + 1);
    }
    close_range(first, u32::MAX, 0)
}

/// Marks every descriptor from `first` on as close-on-exec. Nothing is closed until then.
pub fn close_on_exec_from(first: u32) -> Result<()> {
    close_range(first, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
}

/// Has the kernel kill `pid` when this process ends. Unlike a signal from inside its namespace,
/// that also works on a namespace's first process.
pub fn take_along(pid: Pid) -> Result<()> {
    let (request, pid) = (libc::PTRACE_SEIZE, pid.as_raw_nonzero().get());
    let options = libc::c_long::from(libc::PTRACE_O_EXITKILL);
    // SAFETY: this request takes its options by value.
    check(unsafe { libc::ptrace(request, pid, 0usize, options) }).map(drop)
}

/// Leaves the caller's session keyring for a new one.
pub fn new_session_keyring() -> Result<()> {
    let operation = libc::KEYCTL_JOIN_SESSION_KEYRING;
    // SAFETY: a null name asks for an anonymous keyring.
    check(unsafe { libc::syscall(libc::SYS_keyctl, operation, 0usize) }).map(drop)
}

fn transfer(call: libc::c_long, pid: Pid, address: u64, local: libc::iovec) -> Result<usize> {
    let remote = [address, local.iov_len as u64];
    let pid = pid.as_raw_nonzero().get();
    // SAFETY: `local` describes a live slice, which is mutable when the call writes to it. The
    // remote address belongs to another process and is checked by the kernel.
    let count = check(unsafe {
        libc::syscall(
            call,
            pid,
            &raw const local,
            1usize,
            remote.as_ptr(),
            1usize,
            0usize,
        )
    })?;
    usize::try_from(count).map_err(|_| Errno::FAULT)
}

/// Copies from another process's memory. It may stop short at a page that is not mapped.
pub fn read_memory(pid: Pid, address: u64, into: &mut [u8]) -> Result<usize> {
    let local = libc::iovec {
        iov_base: into.as_mut_ptr().cast(),
        iov_len: into.len(),
    };
    transfer(libc::SYS_process_vm_readv, pid, address, local)
}

/// Copies into another process's memory.
pub fn write_memory(pid: Pid, address: u64, from: &[u8]) -> Result<usize> {
    let local = libc::iovec {
        iov_base: from.as_ptr().cast_mut().cast(),
        iov_len: from.len(),
    };
    transfer(libc::SYS_process_vm_writev, pid, address, local)
}

/// Another process's soft and hard limits on `resource`.
pub fn limits(pid: Pid, resource: u32) -> Result<[u64; 2]> {
    let mut limits = [0u64; 2];
    // SAFETY: with no new limits the kernel only writes the two old ones.
    check(unsafe {
        libc::syscall(
            libc::SYS_prlimit64,
            pid.as_raw_pid(),
            resource,
            0usize,
            limits.as_mut_ptr(),
        )
    })?;
    Ok(limits)
}
