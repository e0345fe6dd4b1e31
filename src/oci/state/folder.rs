//! One container's files, and the lock on them.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::record;
use super::record::{Record, VERSION};

/// One container's folder, held open so that a later container of the same id is never mistaken
/// for it.
#[derive(Debug)]
pub struct Folder {
    handle: File,
    path: PathBuf,
}

impl Folder {
    pub(super) fn open(path: PathBuf) -> Result<Option<Self>> {
        match File::open(&path) {
            Ok(handle) => Ok(Some(Self { handle, path })),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("opening {}", path.display())),
        }
    }

    pub fn root(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// A path to an entry, short enough for a socket's address.
    pub fn entry(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.handle.as_raw_fd()).into()
    }

    pub fn write(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let draft = self.entry("draft");
        let written = fs::write(&draft, serde_json::to_vec(value)?);
        let written = written.and_then(|()| fs::rename(draft, self.entry(name)));
        written.with_context(|| format!("writing {}", self.path.join(name).display()))
    }

    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let reading = || format!("reading {}", self.path.join(name).display());
        match fs::read(self.entry(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => serde_json::from_slice(&bytes.with_context(reading)?).with_context(reading),
        }
    }

    pub(super) fn record(&self) -> Result<Option<Record>> {
        let Some(value) = self.read::<serde_json::Value>(record::FILE)? else {
            return Ok(None);
        };
        let file = self.path.join(record::FILE);
        ensure!(
            value["version"] == VERSION,
            "{} has format {}, and this release reads format {VERSION}; use the runtime that made it",
            file.display(),
            value["version"]
        );
        serde_json::from_value(value).with_context(|| format!("reading {}", file.display()))
    }

    pub(super) fn lock(&self) -> Result<()> {
        retry_on_intr(|| flock(&self.handle, FlockOperation::LockExclusive))
            .with_context(|| format!("locking {}", self.path.display()))
    }

    pub(super) fn unlock(&self) {
        let _ = flock(&self.handle, FlockOperation::Unlock);
    }

    /// Whether any command, this one included, holds the lock.
    pub(super) fn is_locked(&self) -> Result<bool> {
        let probe = File::open(self.entry("."))?;
        Ok(flock(&probe, FlockOperation::NonBlockingLockShared).is_err())
    }

    pub(super) fn owner(&self) -> u32 {
        self.handle.metadata().map_or(0, |folder| folder.uid())
    }

    /// The caller holds the lock.
    pub fn remove(&self) -> Result<()> {
        let own = self.handle.metadata()?;
        if self
            .path
            .metadata()
            .is_ok_and(|there| there.ino() == own.ino())
            && own.nlink() > 0
        {
            fs::remove_dir_all(&self.path)
                .with_context(|| format!("removing {}", self.path.display()))?;
        }
        Ok(())
    }
}

impl AsFd for Folder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}
