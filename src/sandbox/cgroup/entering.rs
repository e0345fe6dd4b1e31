//! Putting a process into a cgroup.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, bail, ensure};
use libcgroups::common::CgroupManager;
use rustix::process::Pid;

use super::Cgroup;
use super::hierarchy::{MOUNT, UNIFIED, folder_of, has, is_unified, write};

impl Cgroup {
    pub fn open_unified(&self) -> Option<OwnedFd> {
        fs::File::open(self.folders.get(UNIFIED)?)
            .ok()
            .map(OwnedFd::from)
    }

    /// Moves the calling thread into the version 1 folders. A thread that moves itself is spared
    /// the system-wide lock.
    pub fn join_legacy(&self) -> Result<()> {
        for (_, folder) in self.folders.iter().filter(|(name, _)| *name != UNIFIED) {
            write(&folder.join("tasks"), "0")
                .with_context(|| format!("error adding pid to the cgroup {}", folder.display()))?;
        }
        Ok(())
    }

    /// Moves a process into the version 2 folder, and does nothing where there is none.
    pub fn admit(&mut self, pid: Pid) -> Result<()> {
        let number = pid.as_raw_nonzero().get();
        let through_systemd = |cgroup: &Self| {
            anyhow::Ok(
                cgroup
                    .manager()?
                    .add_task(nix::unistd::Pid::from_raw(number))?,
            )
        };
        if self.is_scope() && self.folders.is_empty() {
            (if self.properties.is_empty() {
                through_systemd(self)
            } else {
                self.start_unit(number)
            })
            .with_context(|| format!("asking systemd for the scope {}", self.name.display()))?;
            let folder = folder_of(number, UNIFIED, MOUNT.as_ref())
                .context("systemd's scope is out of view")?;
            // systemd knows nothing of some controllers, such as hugetlb.
            folder.parent().map(super::hierarchy::hand_down_controllers);
            self.folders.insert(UNIFIED.to_owned(), folder);
            if self.processes() != [number] {
                self.folders.clear();
                bail!(
                    "the scope {} is not empty: another container uses it",
                    self.name.display()
                );
            }
            return self.restrict();
        }
        let Some(folder) = self.folders.get(UNIFIED) else {
            return Ok(());
        };
        match write(&folder.join("cgroup.procs"), number) {
            // A login session lies outside the part of the tree that its user may write.
            Err(error) if self.is_scope() && error.kind() == ErrorKind::PermissionDenied => {
                through_systemd(self)
            }
            result => result.map_err(Into::into),
        }
        .with_context(|| format!("error adding pid {number} to cgroups: {}", folder.display()))
    }

    /// Where `exec` puts a process: `places` holds its `--cgroup` values, and `init` is the pid of
    /// the container's first process.
    pub fn for_tenant(&self, places: &[String], init: i32) -> Result<Self> {
        let mut cgroup = self.clone();
        for place in places {
            let (controllers, path) = place
                .split_once(':')
                .map_or((None, place.as_str()), |(names, path)| (Some(names), path));
            ensure!(
                !path.split('/').any(|part| part == ".."),
                "bad sub cgroup path: {path}"
            );
            if let Some(unknown) = controllers
                .into_iter()
                .flat_map(|names| names.split(','))
                .find(|name| self.legacy(name).is_none())
            {
                bail!("unknown controller {unknown} in --cgroup {place}");
            }
            for (name, folder) in &mut cgroup.folders {
                if controllers.is_none_or(|names| names.split(',').any(|one| has(name, one))) {
                    *folder = self.folders[name].join(path.trim_start_matches('/'));
                }
            }
        }
        // A cgroup that hands its controllers down takes no process, as when systemd runs inside.
        if let Some(folder) = cgroup
            .folders
            .get_mut(UNIFIED)
            .filter(|_| places.is_empty() && is_unified())
            && !fs::read(folder.join("cgroup.subtree_control"))
                .is_ok_and(|names| names.trim_ascii().is_empty())
            && let Some(own) = folder_of(init, UNIFIED, MOUNT.as_ref())
        {
            *folder = own;
        }
        Ok(cgroup)
    }

    /// Moves a process into each of its folders.
    pub fn adopt(&mut self, pid: Pid) -> Result<()> {
        for (_, folder) in self.folders.iter().filter(|(name, _)| *name != UNIFIED) {
            write(&folder.join("cgroup.procs"), pid.as_raw_nonzero())
                .with_context(|| format!("entering {}", folder.display()))?;
        }
        self.admit(pid)
    }
}
