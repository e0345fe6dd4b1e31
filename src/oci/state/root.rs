//! The state root: finding it, and claiming and finding containers in it.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{ABSENT, Container, Folder, Record, record};

/// Engines look for these words.
const TAKEN: &str = "container with given ID already exists";

/// The folder that holds the containers.
#[derive(Clone, Debug)]
pub struct Root(PathBuf);

impl Root {
    pub fn new(given: Option<&Path>) -> Result<Self> {
        if let Some(path) = given {
            return Ok(Self(std::path::absolute(path)?));
        }
        srt_workspace::sources::state_root().map(Self)
    }

    /// The control sockets of its containers, and of the sandboxes beside them.
    pub fn registry(&self) -> srt_protocol::control::Registry {
        srt_protocol::control::Registry::new(&self.0)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    fn folder(&self, id: &str) -> Result<PathBuf> {
        let plain = id
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_+-.".contains(&byte));
        ensure!(
            plain && !id.starts_with('.') && (1..=200).contains(&id.len()),
            "invalid container ID {id:?}: use up to 200 letters, digits and _+-. with no dot first"
        );
        Ok(self.0.join(id))
    }

    pub fn check_free(&self, id: &str) -> Result<()> {
        ensure!(!self.folder(id)?.exists(), "{TAKEN}: {id}");
        Ok(())
    }

    /// Claims the record's id. The container comes locked.
    pub fn add(&self, record: Record) -> Result<Container> {
        let path = self.folder(&record.id)?;
        let making = || format!("making {}", path.display());
        DirBuilder::new()
            .mode(0o700)
            .recursive(true)
            .create(&self.0)
            .with_context(making)?;
        match DirBuilder::new().mode(0o700).create(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                bail!("{TAKEN}: {}", record.id)
            }
            result => result.with_context(making)?,
        }
        let folder = Folder::open(path)?.context("the container was deleted")?;
        folder.lock()?;
        // The folder may have been deleted and claimed again before it was opened.
        ensure!(
            !folder.entry(record::FILE).exists(),
            "{TAKEN}: {}",
            record.id
        );
        let container = Container {
            folder,
            record,
            locked: true,
        };
        container
            .save()
            .inspect_err(|_| drop(container.folder.remove()))?;
        Ok(container)
    }

    pub fn find(&self, id: &str) -> Result<Option<Container>> {
        let Some(folder) = Folder::open(self.folder(id)?)? else {
            return Ok(None);
        };
        Ok(folder.record()?.map(|record| Container {
            folder,
            record,
            locked: false,
        }))
    }

    pub fn open(&self, id: &str) -> Result<Container> {
        self.find(id)?.with_context(|| format!("{ABSENT}: {id}"))
    }

    /// Removes what a `create` left that was killed before it wrote anything.
    pub fn sweep(&self, id: &str) -> Result<()> {
        let Some(folder) = Folder::open(self.folder(id)?)? else {
            return Ok(());
        };
        folder.lock()?;
        if folder.record()?.is_none() {
            folder.remove()
        } else {
            Ok(())
        }
    }

    /// Every container, by id. One that cannot be read is reported and left out.
    pub fn list(&self) -> Result<Vec<Container>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            result => result.with_context(|| format!("reading {}", self.0.display()))?,
        };
        let names = entries
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok());
        let mut ids: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
        ids.sort();
        let found = |id: &String| {
            self.find(id)
                .inspect_err(|error| tracing::warn!("{error:#}"))
                .ok()?
        };
        Ok(ids.iter().filter_map(found).collect())
    }
}
