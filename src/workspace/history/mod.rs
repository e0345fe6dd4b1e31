//! The undo record: what each run found at the paths that it changed.
//!
//! ```text
//! ~/.cache/srt-runtime/history/NAME-HASH/NUMBER/
//!     run.json    the format's version, the command and its start
//!     journal     a line for each path before its first change, and lines for what the run left there
//!     end.json    the status and the totals, unless the run was killed
//!     ID          a removed file itself, by a hard link
//!     ID.copy     a file's old content
//! ```

mod changes;
mod diff;
mod journal;
mod recorder;
mod restore;
mod undo;

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
pub use diff::{ChangeKind, Diff, FileDiff};
pub use journal::{FileId, Name, State};
pub use recorder::{Keep, Recorder};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use serde::{Deserialize, Serialize};
pub use undo::{UndoOptions, Undone};

const VERSION: u32 = 1;
const HEADER: &str = "run.json";
const ENDING: &str = "end.json";
const JOURNAL: &str = "journal";
/// Each start lists them.
const MAX_RUNS: usize = 1000;
pub(crate) const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// The recorded runs of one workspace.
#[derive(Clone, Debug)]
pub struct History {
    workspace: PathBuf,
    /// Every path is resolved from here. A file can be linked only within one mount.
    root: Arc<OwnedFd>,
    folder: Arc<OwnedFd>,
}

/// One recorded command, or one undo.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Run {
    /// A later run has a higher one.
    pub id: u64,
    /// Its command line.
    pub command: String,
    /// Seconds since 1970.
    pub started: u64,
    /// The run that it undoes.
    pub undoes: Option<u64>,
    /// It has none if it still runs, or was killed.
    pub status: Option<u8>,
    /// It has not ended.
    pub is_running: bool,
    /// How many files and symlinks it has changed.
    pub files: usize,
    /// How many folders.
    pub folders: usize,
}

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    workspace: journal::Name,
    command: String,
    started: u64,
    undoes: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct Ending {
    status: u8,
    files: usize,
    folders: usize,
    bytes: u64,
}

/// What [`History::prune`] leaves.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The bytes of all runs together.
    pub size: u64,
    /// The time since a run's start.
    pub age: Duration,
}

impl From<&config_translator::settings::HistoryBounds> for Bounds {
    fn from(set: &config_translator::settings::HistoryBounds) -> Self {
        Self {
            size: set.max_size.unwrap_or(2 << 30),
            age: set.max_age.unwrap_or(Duration::from_secs(30 * 24 * 3600)),
        }
    }
}

fn path_to(fd: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |time| time.as_secs())
}

/// Opens `path` without following any symlink.
pub(crate) fn reach(root: &OwnedFd, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let inside = Path::new(".").join(path.strip_prefix("/").unwrap_or(path));
    match (
        openat2(
            root,
            &inside,
            flags | OFlags::NOFOLLOW,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        ),
        path.parent().zip(path.file_name()),
    ) {
        (Err(rustix::io::Errno::NAMETOOLONG), Some((above, name))) => rustix::fs::openat(
            reach(root, above, HANDLE | OFlags::DIRECTORY)?,
            name,
            flags | OFlags::NOFOLLOW,
            Mode::empty(),
        ),
        (opened, _) => opened,
    }
}

fn places(workspace: &Path) -> impl Iterator<Item = PathBuf> {
    crate::store::places("history", workspace)
}

impl History {
    /// Makes the folder for the runs in `workspace`, and gives its real path. Call it before the
    /// policy is made, which hides only a store that exists.
    #[doc(hidden)]
    pub fn prepare(workspace: &Path) -> Result<PathBuf> {
        let folder = places(workspace)
            .find(|folder| folder.exists())
            .or_else(|| places(workspace).next());
        let folder =
            folder.context("the record is kept under your home folder, and HOME is not set")?;
        let made = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder);
        made.and_then(|()| folder.canonicalize())
            .with_context(|| format!("cannot make {}", folder.display()))
    }

    /// Opens what [`Self::prepare`] made, as `root` shows it.
    #[doc(hidden)]
    pub fn open(root: OwnedFd, folder: &Path, workspace: &Path) -> Result<Self> {
        let open = || {
            let folder = reach(&root, folder, OFlags::DIRECTORY | OFlags::CLOEXEC)?;
            ensure!(
                rustix::fs::fstat(&folder)?.st_uid == rustix::process::geteuid().as_raw(),
                "it belongs to another user"
            );
            Ok(folder.into())
        };
        let folder = open().with_context(|| format!("cannot use {}", folder.display()))?;
        Ok(Self {
            workspace: workspace.to_owned(),
            root: root.into(),
            folder,
        })
    }

    /// That of the nearest workspace at or above `folder` in which a run was recorded.
    pub fn find(folder: &Path) -> Result<Option<Self>> {
        let folder = folder
            .canonicalize()
            .with_context(|| format!("cannot find {}", folder.display()))?;
        let kept = |workspace| {
            Some((
                places(workspace).find_map(|place| place.canonicalize().ok())?,
                workspace,
            ))
        };
        let open = |(place, workspace): (PathBuf, &Path)| {
            Self::open(
                rustix::fs::openat(CWD, "/", HANDLE, Mode::empty())?,
                &place,
                workspace,
            )
        };
        folder.ancestors().find_map(kept).map(open).transpose()
    }

    /// The folder whose runs these are.
    pub fn workspace(&self) -> &Path {
        &self.workspace
    }

    fn file(&self, run: u64, name: &str) -> PathBuf {
        path_to(&self.folder).join(format!("{run}/{name}"))
    }

    /// Oldest first.
    fn ids(&self) -> io::Result<Vec<u64>> {
        let names = fs::read_dir(path_to(&self.folder))?.flatten();
        let mut ids: Vec<_> = names
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect();
        ids.sort_unstable();
        Ok(ids)
    }

    /// There is none if the run was killed as it began.
    fn header(&self, id: u64) -> Result<Option<Header>> {
        let text = match fs::read(self.file(id, HEADER)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read?,
        };
        let Ok(header) = serde_json::from_slice::<serde_json::Value>(&text) else {
            return Ok(None);
        };
        ensure!(
            header["version"] == VERSION,
            "run {id} has format {}, and this release knows {VERSION}; use the release that recorded it",
            header["version"]
        );
        Ok(Some(serde_json::from_value::<Header>(header)?)
            .filter(|header| header.workspace.0 == self.workspace))
    }

    fn ending(&self, id: u64) -> Option<Ending> {
        serde_json::from_slice(&fs::read(self.file(id, ENDING)).ok()?).ok()
    }

    /// Whether a guard still writes its journal.
    fn is_held(&self, id: u64) -> bool {
        File::open(self.file(id, JOURNAL)).is_ok_and(|journal| journal.try_lock_shared().is_err())
    }

    fn describe(&self, id: u64) -> Result<Option<Run>> {
        let Some(Header {
            command,
            started,
            undoes,
            ..
        }) = self.header(id)?
        else {
            return Ok(None);
        };
        let (is_held, ending) = (self.is_held(id), self.ending(id));
        let (files, folders) = match &ending {
            Some(ending) if !is_held => (ending.files, ending.folders),
            _ => self.changes(id)?.count(),
        };
        Ok(Some(Run {
            id,
            command,
            started,
            undoes,
            is_running: is_held && ending.is_none(),
            status: ending.map(|ending| ending.status),
            files,
            folders,
        }))
    }

    /// Every run that is kept, oldest first.
    pub fn runs(&self) -> Result<Vec<Run>> {
        self.ids()?
            .into_iter()
            .filter_map(|id| self.describe(id).transpose())
            .collect()
    }

    /// The run with this id, or else the last that changed something.
    pub fn run(&self, id: Option<u64>) -> Result<Run> {
        if let Some(id) = id {
            return self
                .describe(id)?
                .with_context(|| format!("there is no run {id}; see `srt-runtime history`"));
        }
        for id in self.ids()?.into_iter().rev() {
            if let Some(run) = self.describe(id)?.filter(|run| run.files + run.folders > 0) {
                return Ok(run);
            }
        }
        bail!(
            "no recorded run has changed anything in {}",
            self.workspace.display()
        )
    }

    /// Removes the oldest runs that pass `bounds`, but none from `spared` on, and none that runs.
    /// Gives how many.
    pub fn prune(&self, bounds: Bounds, spared: Option<u64>) -> Result<usize> {
        let (mut size, mut count, ids) = (0, 0, self.ids()?);
        for (index, &id) in ids.iter().rev().enumerate() {
            let folder = self.file(id, "");
            size += self
                .ending(id)
                .map_or_else(|| crate::tree::size(&folder), |ending| ending.bytes);
            let started = fs::metadata(self.file(id, HEADER)).and_then(|header| header.modified());
            let is_old =
                started.is_ok_and(|started| started.elapsed().is_ok_and(|age| age >= bounds.age));
            if (size > bounds.size || is_old || index >= MAX_RUNS)
                && spared.is_none_or(|spared| id < spared)
                && !self.is_held(id)
            {
                // Without its header no half of it is taken for the whole.
                let _ = fs::remove_file(self.file(id, HEADER));
                crate::tree::remove(&folder).with_context(|| format!("cannot remove run {id}"))?;
                count += 1;
            }
        }
        Ok(count)
    }

    /// Prunes once `recorder`'s run has ended, if that can matter.
    #[doc(hidden)]
    pub fn prune_after(&self, recorder: &Recorder, bounds: Bounds) -> Result<usize> {
        let oldest = self.ids()?.first().and_then(|id| self.header(*id).ok()?);
        let is_stale = oldest
            .is_some_and(|header| now().saturating_sub(header.started) >= bounds.age.as_secs());
        match is_stale || !recorder.is_empty() || recorder.id.is_multiple_of(64) {
            true => self.prune(bounds, Some(recorder.id)),
            false => Ok(0),
        }
    }
}
