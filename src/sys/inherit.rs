//! Leaving one descriptor open for one child, in a program whose other threads start children too.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use super::check;

/// A command that passes a descriptor on each time it is started.
#[derive(Debug)]
pub struct InheritedFds {
    pub command: Command,
    number: Arc<AtomicI32>,
}

impl InheritedFds {
    pub fn new(mut command: Command) -> Self {
        let number = Arc::new(AtomicI32::new(-1));
        let inherited = Arc::clone(&number);
        let keep_open = move || {
            // SAFETY: F_SETFD changes a flag in the child's own table, or fails.
            check(unsafe { libc::fcntl(inherited.load(Ordering::Relaxed), libc::F_SETFD, 0) })?;
            Ok(())
        };
        // SAFETY: between fork and exec the closure loads an atomic and makes one async-signal-safe
        // call. It takes no lock and allocates nothing.
        unsafe { command.pre_exec(keep_open) };
        Self { command, number }
    }

    /// Starts the command with `fd` open under its present number, which `variable` tells it.
    pub fn spawn(&mut self, variable: &str, fd: BorrowedFd<'_>) -> io::Result<Child> {
        self.number.store(fd.as_raw_fd(), Ordering::Relaxed);
        self.command.env(variable, fd.as_raw_fd().to_string());
        self.command.spawn()
    }
}
