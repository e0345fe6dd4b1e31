//! Descriptors that the caller of our binary left open for us.

use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use rustix::io::{Errno, Result};

use super::check;

/// Takes over the inherited descriptor `number`, and keeps it from any program that we start.
///
/// Descriptors that this process opened are close-on-exec and inherited ones are not, so one that
/// already has an owner here is refused. So is stdio.
pub fn adopt(number: RawFd) -> Result<OwnedFd> {
    // SAFETY: F_GETFD only reads a flag, and fails on a number that is not open.
    let flags = check(unsafe { libc::fcntl(number, libc::F_GETFD) })?;
    if number <= libc::STDERR_FILENO || flags & libc::FD_CLOEXEC != 0 {
        return Err(Errno::BADF);
    }
    // SAFETY: the number is open, and nothing here owns it, as argued above.
    let fd = unsafe { OwnedFd::from_raw_fd(number) };
    rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::CLOEXEC)?;
    Ok(fd)
}

/// Whether `path` is one of the kernel's links to our own descriptors.
pub fn names_descriptor(path: &std::path::Path) -> bool {
    let links = [
        "/dev/fd",
        "/dev/stdin",
        "/dev/stdout",
        "/dev/stderr",
        "/proc/self",
    ];
    links.iter().any(|own| path.starts_with(own))
}
