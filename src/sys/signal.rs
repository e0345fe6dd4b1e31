//! Signals by number, since nix and rustix have no names for the real-time ones.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::sys::signal::{SigHandler, Signal};
use rustix::io::Result;
use rustix::process::Pid;

use super::check;

/// Signals a child that has not been reaped, whose id is therefore still its own.
pub fn send_to_child(child: Pid, signal: i32) -> Result<()> {
    // SAFETY: no memory is involved.
    check(unsafe { libc::kill(child.as_raw_pid(), signal) }).map(drop)
}

/// The same for the process group that the child leads.
pub fn send_to_group(child: Pid, signal: i32) -> Result<()> {
    // SAFETY: no memory is involved.
    check(unsafe { libc::killpg(child.as_raw_pid(), signal) }).map(drop)
}

/// Signals the process of a pidfd, or of a folder in `/proc`.
pub fn send(pidfd: BorrowedFd<'_>, signal: i32) -> Result<()> {
    let (call, fd) = (libc::SYS_pidfd_send_signal, pidfd.as_raw_fd());
    // SAFETY: with no `siginfo_t` the kernel reads no memory.
    check(unsafe { libc::syscall(call, fd, signal, 0usize, 0usize) }).map(drop)
}

/// Gives `signal` its default action.
pub fn reset(signal: Signal) {
    // SAFETY: no handler is installed. It fails only for signals that have no other action.
    let _ = unsafe { nix::sys::signal::signal(signal, SigHandler::SigDfl) };
}
