//! The caller's stdio and terminal, which the workload uses directly.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use rustix::fs::{FileType, Mode, OFlags, fstat};
use rustix::io::Errno;
use rustix::process::{getpgrp, test_kill_process_group};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout, stderr, stdin, stdout};
use rustix::termios::{isatty, tcgetpgrp, tcsetpgrp, ttyname};

pub fn stdio() -> [BorrowedFd<'static>; 3] {
    [stdin(), stdout(), stderr()]
}

/// A folder's descriptor leads to the host's mounts, beneath every cover.
pub fn refuse_folders() -> Result<()> {
    let is_folder =
        |fd| fstat(fd).is_ok_and(|status| FileType::from_raw_mode(status.st_mode).is_dir());
    ensure!(
        !stdio().into_iter().any(is_folder),
        "standard input, output and error cannot be a folder"
    );
    Ok(())
}

/// Whether all of stdio is a terminal.
pub fn is_interactive() -> bool {
    stdio().into_iter().all(isatty)
}

/// The path of the terminal among stdio.
pub fn name() -> Option<PathBuf> {
    let name = stdio()
        .into_iter()
        .find(|fd| isatty(fd))
        .and_then(|fd| ttyname(fd, Vec::new()).ok())?;
    name.into_string().ok().map(PathBuf::from)
}

/// Lets go of stdin and stdout, so that the other end sees the workload close them.
pub fn let_go(of_stderr: bool) -> io::Result<()> {
    let null = rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    dup2_stdin(&null)?;
    dup2_stdout(&null)?;
    if of_stderr {
        dup2_stderr(&null)?;
    }
    Ok(())
}

/// The controlling terminal, if stdio has a terminal at all.
pub struct Terminal(OwnedFd);

impl Terminal {
    pub fn open() -> Option<Self> {
        stdio().into_iter().find(|fd| isatty(fd))?;
        rustix::fs::open("/dev/tty", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
            .ok()
            .map(Self)
    }

    /// Takes the foreground back from a job of the workload that ended while it had it.
    pub fn reclaim(&self) {
        // In a nested sandbox our own group has no number.
        let has_number = nix::unistd::getpgrp().as_raw() > 0;
        if has_number
            && tcgetpgrp(self.0.as_fd())
                .is_ok_and(|group| test_kill_process_group(group) == Err(Errno::SRCH))
        {
            let _ = tcsetpgrp(self.0.as_fd(), getpgrp());
        }
    }
}
