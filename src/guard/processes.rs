//! Calls that name other processes.
//!
//! The workload stays in its caller's process group, so that the terminal treats it like the command
//! itself. Inside the pid namespace that group has the number 0.

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpgid, getpid};
use rustix::io::{Errno, Result};

use super::request::{DONE, Reply, Request};

impl Request<'_> {
    /// A shell gives the terminal back to the group that it came from as it exits, and fails if it
    /// cannot. `srt` does that for it a moment later.
    pub(super) fn set_foreground(&self, fd: i32, group: u64) -> Result<Reply> {
        self.state.procfs.handle(self.caller, fd)?;
        let is_outside = self.caller.read(group, 4)? == [0; 4];
        Ok(if is_outside { DONE } else { Reply::Resume })
    }

    /// Setting a limit needs only the same user, so it could starve the guard, and without a pid
    /// namespace any process on the host.
    pub(super) fn limit_process(&mut self, pid: i32) -> Result<Reply> {
        let is_own = self
            .status()?
            .innermost("NStgid")
            .is_some_and(|own| own.as_raw_pid() == pid);
        let is_inside = !self.domain.shares_namespaces
            && pid != getpid().as_raw()
            && !self.state.procfs.is_own_thread(pid.to_string().as_ref());
        // One that does not exist yet could be a thread of the guard's by the time the kernel looks.
        if is_inside && pid > 0 && kill(Pid::from_raw(pid), None) == Err(nix::errno::Errno::ESRCH) {
            return Err(Errno::SRCH);
        }
        if is_own || is_inside {
            Ok(Reply::Resume)
        } else {
            Err(Errno::PERM)
        }
    }

    /// `kill(0, …)` would reach the group's members on the host.
    pub(super) fn signal_group(&self, signal: i32) -> Result<Reply> {
        let is_member = |pid: &Pid| getpgid(Some(*pid)).map(Pid::as_raw) == Ok(0);
        let caller = Pid::from_raw(self.caller.thread.as_raw_pid());
        // No process can return to a group that it has no number for.
        if getpgid(Some(caller)).map_err(|_| Errno::SRCH)?.as_raw() != 0 {
            return Ok(Reply::Resume);
        }
        if signal == 0 {
            return Ok(DONE);
        }
        let signal = Signal::try_from(signal).map_err(|_| Errno::INVAL)?;
        self.confirm()?;
        let listed = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let listed =
            listed.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw));
        let members: Vec<_> = match self.state.procfs.foreign {
            true => vec![caller],
            false => listed
                .filter(|pid| *pid != getpid())
                .filter(is_member)
                .collect(),
        };
        for pid in members {
            let _ = kill(pid, signal);
        }
        Ok(DONE)
    }
}
