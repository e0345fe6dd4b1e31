//! The processes in a cgroup: listing and killing them, and removing it after them.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use libcgroups::common::CgroupManager;
use srt_sys::identity::Process;

use super::Cgroup;
use super::hierarchy::{UNIFIED, tree, write};

/// How long killed processes get to leave.
const PATIENCE: Duration = Duration::from_secs(10);

impl Cgroup {
    /// The ids of the processes in it and below it.
    pub fn processes(&self) -> Vec<i32> {
        // Version 2 lists them cheaply, and in version 1 each hierarchy has them all.
        let folder = self
            .folders
            .get(UNIFIED)
            .or(self.legacy("freezer"))
            .or(self.folders.values().next());
        let lists = folder
            .into_iter()
            .flat_map(|folder| tree(folder))
            .filter_map(|folder| fs::read_to_string(folder.join("cgroup.procs")).ok());
        let mut pids: Vec<i32> = lists
            .flat_map(|list| {
                list.lines()
                    .filter_map(|line| line.parse().ok())
                    .collect::<Vec<_>>()
            })
            .collect();
        pids.sort_unstable();
        pids.dedup();
        pids
    }

    fn kill_each(&self) -> Result<()> {
        // Listed again once each is held, in case its id has gone to a process elsewhere.
        for batch in self.processes().chunks(256) {
            let held: Vec<_> = batch
                .iter()
                .map(|&pid| Ok((pid, Process::open(pid)?)))
                .collect::<Result<_>>()?;
            let members = self.processes();
            for (_, process) in held
                .iter()
                .filter(|(pid, _)| members.binary_search(pid).is_ok())
            {
                process
                    .as_ref()
                    .map_or(Ok(()), |process| process.signal(libc::SIGKILL))?;
            }
        }
        Ok(())
    }

    /// Kills every process in it, even frozen ones, without waiting for them.
    pub fn kill(&self) -> Result<()> {
        if self
            .folders
            .get(UNIFIED)
            .is_none_or(|folder| write(&folder.join("cgroup.kill"), 1).is_err())
        {
            self.kill_each()?;
        }
        for folder in self
            .legacy("freezer")
            .into_iter()
            .flat_map(|folder| tree(folder))
        {
            let _ = write(&folder.join("freezer.state"), "THAWED");
        }
        Ok(())
    }

    /// Whether it still has processes after those of a passing command have had time to go.
    pub fn stays_in_use(&self) -> bool {
        (0..100).all(|_| {
            let busy = !self.processes().is_empty();
            if busy {
                std::thread::sleep(Duration::from_millis(20));
            }
            busy
        })
    }

    /// Removes it, killing what is left in it.
    pub fn remove(&self) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        let mut pause = Duration::from_micros(200);
        for folder in self.folders.values() {
            while let Err(error) = self.vacate(folder) {
                let busy = error.kind() == ErrorKind::ResourceBusy;
                ensure!(
                    busy && Instant::now() < deadline,
                    "removing the cgroup {}: {error}",
                    folder.display()
                );
                self.kill()?;
                std::thread::sleep(pause);
                pause = (pause * 2).min(Duration::from_millis(50));
            }
        }
        // systemd collects an empty scope by itself. Asking makes the name free at once.
        if self.is_scope() && self.folders.values().any(|folder| folder.exists()) {
            let _ = self.manager().map(|manager| manager.remove());
        }
        Ok(())
    }

    fn vacate(&self, folder: &Path) -> io::Result<()> {
        if self.is_scope() {
            return if self.processes().is_empty() {
                Ok(())
            } else {
                Err(ErrorKind::ResourceBusy.into())
            };
        }
        let remove = |folder: &Path| {
            fs::remove_dir(folder)
                .or_else(|error| if folder.exists() { Err(error) } else { Ok(()) })
        };
        remove(folder).or_else(|_| {
            tree(folder)
                .iter()
                .rev()
                .try_for_each(|folder| remove(folder))
        })
    }
}
