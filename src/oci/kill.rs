//! Listing, signalling and freezing a container's processes.

use anyhow::{Context, Result, bail, ensure};
use srt_sys::identity::Identity;

use super::state::{Container, Status};

impl Container {
    /// Signals its first process, or with `all` each of the workload's.
    pub fn kill(&self, signal: i32, all: bool) -> Result<()> {
        let init = self.init()?;
        if signal == libc::SIGKILL && (all || init.is_some() || !self.record.own_pid_namespace) {
            let had_processes = init.is_some() || !self.processes()?.is_empty();
            ensure!(all || had_processes, "container not running");
            return self.kill_everything();
        }
        match (init, all) {
            (_, true) => {
                let members = self.processes()?;
                for (pid, process) in members.iter().map(|member| (member.pid, member.open())) {
                    process?
                        .map_or(Ok(()), |process| process.signal(signal))
                        .with_context(|| format!("process {pid}"))?;
                }
                Ok(())
            }
            (Some(init), false) => init.signal(signal),
            (None, false) => bail!("container not running"),
        }
    }

    /// The workload's processes: those of its cgroup or, without one, of its pid namespace.
    pub fn processes(&self) -> Result<Vec<Identity>> {
        let list = || match (&self.record.cgroup, self.record.init) {
            (Some(cgroup), _) => Ok(cgroup.processes()),
            (None, Some(init)) if self.init()?.is_some() => {
                anyhow::Ok(if self.record.own_pid_namespace {
                    init.neighbours()
                } else {
                    vec![init.pid]
                })
            }
            (None, _) => Ok(Vec::new()),
        };
        let named: Vec<_> = list()?
            .into_iter()
            .filter_map(|pid| Identity::of(rustix::process::Pid::from_raw(pid)?).ok())
            .collect();
        // Listed again, in case an id went to a process elsewhere before it was named.
        let members = list()?;
        let ours = |member: &Identity| self.record.sidecar == Some(*member);
        Ok(named
            .into_iter()
            .filter(|member| members.binary_search(&member.pid).is_ok() && !ours(member))
            .collect())
    }

    pub(super) fn kill_everything(&self) -> Result<()> {
        if let Some(init) = self.init()? {
            init.signal(libc::SIGKILL)?;
        }
        match &self.record.cgroup {
            Some(cgroup) if !self.record.own_pid_namespace || cgroup.is_frozen() => cgroup.kill(),
            _ => Ok(()),
        }
    }

    pub fn freeze(&mut self, frozen: bool) -> Result<()> {
        self.lock()?;
        match (self.status()?, frozen) {
            (Status::Running | Status::Created, true) => {
                self.cgroup()?.freeze(self.record.confined)
            }
            (Status::Paused, false) => self.cgroup()?.thaw(),
            (_, true) => bail!("container not running"),
            (_, false) => bail!("container not paused"),
        }
    }
}
