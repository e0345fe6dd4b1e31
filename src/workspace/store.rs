//! Where projects' stores are, and what each says about itself.
//!
//! ```text
//! ~/.cache/srt-runtime/projects/NAME-HASH/
//!     project.json    the format's version, and the project's path
//!     guarded/        caches that may hold hard links to the host's files
//!     unguarded/      caches that hold none
//! ```

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use config_translator::policy::caches::CacheContext;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};

use super::tree;

const VERSION: u32 = 1;
const PROJECTS: &str = "projects";
const RECORD: &str = "project.json";
pub(crate) const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
pub(super) const GUARDED: &str = "guarded";
pub(super) const UNGUARDED: &str = "unguarded";

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    /// With percent escapes, since a path need not be UTF-8.
    path: String,
}

/// The store of one project.
pub struct Project {
    pub folder: PathBuf,
}

/// The caches of a run in `workspace`, which has no symlink in it, going by our own variables.
pub fn cache_context(workspace: &Path) -> CacheContext {
    let mac = cfg!(target_os = "macos");
    let set = if mac { UNGUARDED } else { GUARDED };
    let mut context = CacheContext::default();
    context.project =
        store_near(workspace).map(|store| store.join(PROJECTS).join(name(workspace)).join(set));
    context.stores = stores();
    context.by_variables = mac;
    context.read_variables(|name| std::env::var_os(name));
    context
}

/// The one for `workspace`. Files can be linked and cloned only within one filesystem.
pub(crate) fn store_near(workspace: &Path) -> Option<PathBuf> {
    let stores = stores();
    let device = |path: &Path| Some(path.ancestors().find_map(|at| at.metadata().ok())?.dev());
    let near = stores
        .iter()
        .find(|one| stores.len() > 1 && device(one) == device(workspace));
    near.or(stores.first()).cloned()
}

/// Where the things of one `kind` may be kept for `workspace`, the best place first.
#[cfg(target_os = "linux")]
pub(crate) fn places(kind: &str, workspace: &Path) -> impl Iterator<Item = PathBuf> {
    let (name, stores) = (
        name(workspace),
        store_near(workspace).into_iter().chain(stores()),
    );
    stores.map(move |store| store.join(kind).join(&name))
}

pub(crate) fn stores() -> Vec<PathBuf> {
    let chosen = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let usual = std::env::home_dir().map(|home| home.join(".cache"));
    let bases = chosen.into_iter().chain(usual);
    let bases = bases.filter(|base| base.is_absolute());
    let mut stores: Vec<_> = bases.map(|base| base.join("srt-runtime")).collect();
    stores.dedup();
    stores
}

/// The hash is FNV-1a. It need not resist collisions, since the record holds the whole path.
pub(crate) fn name(workspace: &Path) -> String {
    let bytes = workspace.as_os_str().as_bytes().iter();
    let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
    });
    let last = workspace.file_name().unwrap_or_default().to_string_lossy();
    let plain = last.chars().filter(char::is_ascii_alphanumeric).take(24);
    format!("{}-{hash:016x}", String::from_iter(plain))
}

impl Project {
    /// Every store that there is.
    pub fn all() -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for store in stores() {
            let projects = store.join(PROJECTS);
            let entries = match projects.canonicalize().and_then(fs::read_dir) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                other => other.with_context(|| format!("cannot list {}", projects.display()))?,
            };
            let is_folder = |entry: &fs::DirEntry| entry.file_type().is_ok_and(|it| it.is_dir());
            all.extend(entries.flatten().filter(is_folder).map(|one| one.path()));
        }
        all.sort();
        all.dedup();
        Ok(all.into_iter().map(|folder| Self { folder }).collect())
    }

    /// Makes the store of `workspace` at `folder`, or checks the one that is there.
    pub(super) fn open(folder: &Path, workspace: &Path) -> Result<Self> {
        let project = Self {
            folder: folder.to_owned(),
        };
        if !folder.join(RECORD).exists() {
            project.create(workspace)?;
        }
        let record = project.record()?;
        ensure!(
            record.version == VERSION,
            "it has format {}, and this release knows {VERSION}; clear it with `srt-runtime cache clear`",
            record.version
        );
        ensure!(
            project.folder.symlink_metadata()?.uid() == rustix::process::geteuid().as_raw(),
            "it belongs to another user"
        );
        ensure!(record.path() == workspace, "it belongs to another project");
        Ok(project)
    }

    fn create(&self, workspace: &Path) -> Result<()> {
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700).create(&self.folder)?;
        let _lock = self.lock()?;
        let record = Record {
            version: VERSION,
            path: percent_encode(workspace.as_os_str().as_bytes(), ESCAPED).to_string(),
        };
        let draft = self.folder.join("project.new");
        fs::write(&draft, serde_json::to_vec(&record)?)?;
        Ok(fs::rename(draft, self.folder.join(RECORD))?)
    }

    /// Waits until no other process is filling or clearing this store.
    pub(super) fn lock(&self) -> io::Result<File> {
        let folder = File::open(&self.folder)?;
        folder.lock().map(|()| folder)
    }

    fn record(&self) -> Result<Record> {
        let read = || {
            Ok(serde_json::from_slice(&fs::read(
                self.folder.join(RECORD),
            )?)?)
        };
        read().map_err(|error: anyhow::Error| {
            error.context("its record is damaged; clear it with `srt-runtime cache clear`")
        })
    }

    /// The project's folder, unless the record is damaged.
    pub fn workspace(&self) -> Option<PathBuf> {
        Some(self.record().ok()?.path())
    }

    /// Whether this is the store of `workspace`.
    pub fn is_of(&self, workspace: &Path) -> bool {
        self.folder.ends_with(name(workspace))
    }

    /// The bytes on the disk, with those that are shared with the host's caches.
    pub fn size(&self) -> u64 {
        tree::size(&self.folder)
    }

    pub fn clear(&self) -> Result<()> {
        let cleared = self.lock().and_then(|_lock| tree::remove(&self.folder));
        cleared.with_context(|| format!("cannot remove {}", self.folder.display()))
    }
}

impl Record {
    fn path(&self) -> PathBuf {
        OsString::from_vec(percent_decode_str(&self.path).collect()).into()
    }
}
