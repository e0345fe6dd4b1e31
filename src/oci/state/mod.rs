//! What is remembered of each container between commands.
//!
//! A container is a folder under the root. Its files are replaced whole, so a reader needs no lock.
//! A command that changes them holds a lock on the folder.

mod folder;
mod record;
mod root;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use folder::Folder;
pub use record::{Record, Status};
pub use root::Root;
use serde::Serialize;
use srt_sandbox::cgroup::Cgroup;
use srt_sys::identity::{Identity, Process};

use super::OCI_VERSION;

/// Engines look for these words.
const ABSENT: &str = "container does not exist";

#[derive(Debug)]
pub struct Container {
    pub folder: Folder,
    pub record: Record,
    locked: bool,
}

/// The state as the runtime specification defines it, with runc's additions.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report<'a> {
    oci_version: &'static str,
    pub id: &'a str,
    pub pid: i32,
    pub status: Status,
    pub bundle: &'a Path,
    rootfs: &'a Path,
    pub created: &'a str,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    annotations: &'a BTreeMap<String, String>,
    pub owner: String,
}

impl Container {
    /// Waits for other commands, and reads what they left. Says whether the container still exists.
    pub fn try_lock(&mut self) -> Result<bool> {
        self.folder.lock()?;
        self.locked = true;
        Ok(self
            .folder
            .record()?
            .map(|record| self.record = record)
            .is_some())
    }

    pub fn lock(&mut self) -> Result<()> {
        ensure!(self.try_lock()?, "{ABSENT}: {}", self.record.id);
        Ok(())
    }

    pub fn unlock(&mut self) {
        self.folder.unlock();
        self.locked = false;
    }

    pub fn save(&self) -> Result<()> {
        self.folder.write(record::FILE, &self.record)
    }

    pub fn cgroup(&self) -> Result<&Cgroup> {
        self.record
            .cgroup
            .as_ref()
            .context("the container has no cgroup")
    }

    /// Its first process, unless that has ended.
    pub fn init(&self) -> Result<Option<Process>> {
        self.record.init.map_or(Ok(None), Identity::open)
    }

    pub fn status(&self) -> Result<Status> {
        if self.record.reached == Status::Creating {
            // `create` keeps the lock to its end, so if the lock is free it has ended.
            if !self.locked && self.folder.is_locked()? {
                return Ok(Status::Creating);
            }
            let reached = self.folder.record()?.map(|record| record.reached);
            return Ok(reached
                .filter(|&reached| reached != Status::Creating)
                .unwrap_or(Status::Stopped));
        }
        Ok(match self.init()? {
            None => Status::Stopped,
            Some(_) if self.record.cgroup.as_ref().is_some_and(Cgroup::is_frozen) => Status::Paused,
            Some(_) => self.record.reached,
        })
    }

    pub fn report(&self, status: Status) -> Report<'_> {
        let record = &self.record;
        let owner = self.folder.owner();
        Report {
            oci_version: OCI_VERSION,
            id: &record.id,
            pid: record
                .init
                .filter(|_| status != Status::Stopped)
                .map_or(0, |init| init.pid),
            status,
            bundle: &record.bundle,
            rootfs: &record.rootfs,
            created: &record.created,
            annotations: &record.annotations,
            owner: super::account::find(owner).map_or(format!("#{owner}"), |account| account.name),
        }
    }
}
