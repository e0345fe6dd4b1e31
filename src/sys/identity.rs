//! Naming a process in a way that outlives the reuse of its id.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub pid: i32,
    /// Clock ticks from boot to the process's birth.
    start_time: u64,
}

impl Identity {
    pub fn of(pid: Pid) -> Result<Self> {
        let pid = pid.as_raw_nonzero().get();
        let start_time = start_time(pid).ok().flatten();
        Ok(Self {
            pid,
            start_time: start_time.with_context(|| format!("reading /proc/{pid}/stat"))?,
        })
    }

    /// The process, unless it has ended.
    pub fn open(self) -> Result<Option<Process>> {
        let Some(process) = Process::open(self.pid)? else {
            return Ok(None);
        };
        // Checked once the descriptor is held, so the id cannot have changed hands in between.
        let same = start_time(self.pid)? == Some(self.start_time);
        Ok((same && !process.ends_within(Duration::ZERO)).then_some(process))
    }

    /// The processes of its pid namespace, in order. Where it cannot be inspected, a child shows
    /// which namespace that is.
    pub fn neighbours(self) -> Vec<i32> {
        let namespace = |pid: i32| std::fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
        let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid))
            .unwrap_or_default();
        let mut family = [self.pid].into_iter().chain(
            children
                .split_ascii_whitespace()
                .filter_map(|pid| pid.parse().ok()),
        );
        let own = family.find_map(namespace);
        let names = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut pids: Vec<_> = pids
            .filter(|&pid| pid == self.pid || (own.is_some() && namespace(pid) == own))
            .collect();
        pids.sort_unstable();
        pids
    }
}

fn start_time(pid: i32) -> Result<Option<u64>> {
    let stat = match std::fs::read(format!("/proc/{pid}/stat")) {
        Ok(stat) => stat,
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
            return Ok(None);
        }
        Err(error) => return Err(error).with_context(|| format!("reading /proc/{pid}/stat")),
    };
    // The second field is the program's name, which may hold anything.
    let stat = String::from_utf8_lossy(&stat);
    let field = stat
        .rsplit_once(')')
        .and_then(|(_, rest)| rest.split_ascii_whitespace().nth(19));
    Ok(field.and_then(|field| field.parse().ok()))
}

/// A pidfd. It becomes readable when the process ends.
#[derive(Debug)]
pub struct Process(OwnedFd);

impl Process {
    pub fn open(pid: i32) -> Result<Option<Self>> {
        match Pid::from_raw(pid.max(0)).map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
            Some(Ok(fd)) => Ok(Some(Self(fd))),
            // The last two mean that the id is now a thread's.
            None | Some(Err(Errno::SRCH | Errno::INVAL | Errno::NOENT)) => Ok(None),
            Some(Err(errno)) => Err(errno).with_context(|| format!("opening process {pid}")),
        }
    }

    /// Signals it. One that has just ended needs no signal.
    pub fn signal(&self, signal: i32) -> Result<()> {
        match crate::signal::send(self.as_fd(), signal) {
            Err(Errno::SRCH) => Ok(()),
            result => result.with_context(|| format!("sending signal {signal}")),
        }
    }

    pub fn ends_within(&self, time: Duration) -> bool {
        crate::poll::is_ready_within(self, time)
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_born_at_another_time_is_not_the_one_that_was_named() {
        let own = Identity::of(rustix::process::getpid()).unwrap();
        assert!(own.open().unwrap().is_some());
        let earlier = Identity {
            start_time: own.start_time - 1,
            ..own
        };
        assert!(earlier.open().unwrap().is_none());
    }
}
