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

/// The kernel's `struct stat`, to be passed on to another process.
#[cfg(target_os = "linux")]
pub fn raw_stat(fd: std::os::fd::BorrowedFd<'_>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; size_of::<libc::stat>()];
    // SAFETY: the kernel writes one such structure, which on our architectures is the C library's.
    check(unsafe {
        libc::syscall(
            libc::SYS_fstat,
            std::os::fd::AsRawFd::as_raw_fd(&fd),
            bytes.as_mut_ptr(),
        )
    })?;
    Ok(bytes)
}

/// The same for `struct statx`.
#[cfg(target_os = "linux")]
pub fn raw_statx(fd: std::os::fd::BorrowedFd<'_>, mask: u32) -> Result<Vec<u8>> {
    let (mut bytes, fd) = (vec![0; 256], std::os::fd::AsRawFd::as_raw_fd(&fd));
    // SAFETY: the kernel reads the empty name, and writes 256 bytes.
    check(unsafe {
        libc::syscall(
            libc::SYS_statx,
            fd,
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            mask,
            bytes.as_mut_ptr(),
        )
    })?;
    Ok(bytes)
}
