//! What only `/proc` can tell of processes and their namespaces.

use std::os::fd::{AsFd, AsRawFd};

use rustix::fs::{Mode, OFlags, openat, stat};
use rustix::io::{Errno, Result, read};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// What `proc` calls one of our processes. It may show an outer pid namespace.
pub fn number_of(proc: impl AsFd, pid: Pid, flags: PidfdFlags) -> Result<u32> {
    let pidfd = pidfd_open(pid, flags)?;
    let path = format!("self/fdinfo/{}", pidfd.as_raw_fd());
    let mut text = [0; 512];
    let length = read(
        openat(proc, path, OFlags::CLOEXEC, Mode::empty())?,
        &mut text,
    )?;
    String::from_utf8_lossy(&text[..length])
        .lines()
        .find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok())
        .ok_or(Errno::SRCH)
}

/// The namespaces that the machine boots with, by their fixed inodes.
#[derive(Clone, Copy, Debug)]
pub enum First {
    Pid,
    User,
}

impl First {
    /// Whether this process is in it, if `/proc` can tell.
    pub fn is_own(self) -> Option<bool> {
        let (path, inode) = match self {
            Self::Pid => ("/proc/self/ns/pid", 0xefff_fffc),
            Self::User => ("/proc/self/ns/user", 0xefff_fffd),
        };
        Some(stat(path).ok()?.st_ino == inode)
    }
}

/// Whether this process lacks the host's root, even if it is root in a user namespace.
pub fn is_rootless() -> bool {
    First::User.is_own() == Some(false) || !rustix::process::geteuid().is_root()
}
