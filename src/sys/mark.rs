//! The mark that every process of a sandbox bears: its `RLIMIT_LOCKS`, which the kernel has ignored
//! since 2.4, children inherit, and the guard's filter lets nobody change.
//!
//! The hard limit says which sandbox a process is in, and the soft one which command it came from.

use std::io::Read;
use std::os::fd::AsFd;

use rustix::fs::{Mode, OFlags, openat};
use rustix::io::{Errno, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The hard limit in an outermost sandbox. Those nested in it count down from there.
pub const OUTERMOST: u64 = 1 << 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub command: u64,
    pub sandbox: u64,
}

impl Mark {
    pub fn own() -> Self {
        let Rlimit { current, maximum } = getrlimit(Resource::Locks);
        Self {
            command: current.unwrap_or(u64::MAX),
            sandbox: maximum.unwrap_or(u64::MAX),
        }
    }

    /// Of the process whose folder in `/proc` this is. Anyone may read it there.
    pub fn of(process: impl AsFd) -> Result<Self> {
        let mut limits = String::new();
        let file = openat(process, "limits", OFlags::CLOEXEC, Mode::empty())?;
        std::fs::File::from(file)
            .read_to_string(&mut limits)
            .map_err(|_| Errno::SRCH)?;
        let line = limits
            .lines()
            .find_map(|line| line.strip_prefix("Max file locks"));
        let mut numbers = line
            .unwrap_or_default()
            .split_whitespace()
            .map(|word| word.parse().unwrap_or(u64::MAX));
        let (command, sandbox) = numbers.next().zip(numbers.next()).ok_or(Errno::SRCH)?;
        Ok(Self { command, sandbox })
    }

    /// Of a process or thread of the same user, by the caller's own numbering.
    pub fn of_pid(pid: rustix::process::Pid) -> Result<Self> {
        let [command, sandbox] = crate::process::limits(pid, Resource::Locks as u32)?;
        Ok(Self { command, sandbox })
    }
}

/// Marks this process as one of a new sandbox.
pub fn enter_sandbox() -> Result<()> {
    let mark = Some(OUTERMOST.min(Mark::own().sandbox.saturating_sub(1)));
    setrlimit(
        Resource::Locks,
        Rlimit {
            current: mark,
            maximum: mark,
        },
    )
}

/// Marks it as one of `command`, which lies far below [`OUTERMOST`].
pub fn enter_command(command: u64) -> Result<()> {
    setrlimit(
        Resource::Locks,
        Rlimit {
            current: Some(command),
            ..getrlimit(Resource::Locks)
        },
    )
}

/// Whether the process at the other end of `socket` may be in a sandbox that this one is not in.
pub fn is_workload(socket: impl AsFd) -> bool {
    let peer = || {
        let pid = crate::net::peer_pid(socket.as_fd())?;
        Mark::of_pid(pid).or_else(|_| {
            let proc = rustix::fs::open("/proc", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            let number =
                crate::procfs::number_of(&proc, pid, rustix::process::PidfdFlags::empty())?;
            Mark::of(openat(
                proc,
                number.to_string(),
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
            )?)
        })
    };
    peer().map_or(true, |peer| peer.sandbox < Mark::own().sandbox)
}
