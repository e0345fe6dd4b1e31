//! Held changes: private copies of protected files, which a project's sandboxes see and the host does not.
//!
//! ```text
//! ~/.cache/srt-runtime/held/NAME-HASH/
//!     index.json   the format's version, and each copy with the host's state when it was last taken over
//!     NUMBER       the copy of one file or folder
//!     seen         the changes as the user was last shown them
//!     exclude      what sandboxes see as `.git/info/exclude` while a removal is held
//!     users        locked, shared, by each sandbox that has mounted a copy
//!     made/        the protected files that runs have made
//! ```

mod made;
mod place;
mod review;
mod root;

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use config_translator::policy::git::pattern;
pub use made::Made;
pub use place::{Place, join};
pub use review::Change;
pub use root::Root;
use serde::{Deserialize, Serialize};

use crate::history::Name;

const VERSION: u32 = 1;
const INDEX: &str = "index.json";
const MAX_ROOTS: usize = 256;
/// For the copies of one project together.
const MAX_BYTES: u64 = 1 << 30;

/// The held changes of one project.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Store {
    folder: Name,
    workspace: Name,
}

#[derive(Serialize, Deserialize)]
struct Index {
    version: u32,
    workspace: Name,
    next: u64,
    roots: Vec<Root>,
}

/// The store, while no other process may change it.
pub struct Held {
    folder: PathBuf,
    index: Index,
    saved: Vec<u8>,
    _lock: File,
}

impl Store {
    /// That of `workspace`, which is made when it is first needed. Without a home folder there is none.
    /// The folders of one repository share one.
    pub fn of(workspace: &Path) -> Option<Self> {
        let home = std::env::home_dir()?;
        let top = workspace
            .ancestors()
            .take_while(|top| !home.starts_with(top))
            .find(|top| top.join(".git").symlink_metadata().is_ok());
        // It may have been begun before there was a repository above it.
        Self::at(workspace)
            .filter(|own| top.is_none_or(|top| top == workspace) || own.stamp().is_some())
            .or_else(|| Self::at(top?))
    }

    fn at(workspace: &Path) -> Option<Self> {
        let places = || crate::store::places("held", workspace);
        let folder = places()
            .find(|folder| folder.exists())
            .or_else(|| places().next())?;
        Some(Self {
            folder: Name(folder),
            workspace: Name(workspace.to_owned()),
        })
    }

    /// That of the nearest workspace at or above `folder` that holds something.
    pub fn find(folder: &Path) -> Result<Option<Self>> {
        let folder = folder
            .canonicalize()
            .with_context(|| format!("cannot find {}", folder.display()))?;
        Ok(folder
            .ancestors()
            .filter_map(Self::at)
            .find(|store| store.stamp().is_some()))
    }

    pub fn workspace(&self) -> &Path {
        &self.workspace.0
    }

    /// Changes with the list of copies. There is none while that is empty.
    pub fn stamp(&self) -> Option<(u64, i64, i64)> {
        use std::os::unix::fs::MetadataExt;
        let status = self.folder.0.join(INDEX).metadata().ok()?;
        Some((status.ino(), status.ctime(), status.ctime_nsec()))
    }

    fn make(&self) -> Result<PathBuf> {
        use std::os::unix::fs::MetadataExt;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.folder.0)?;
        ensure!(
            self.folder.0.metadata()?.uid() == rustix::process::geteuid().as_raw(),
            "it belongs to another user"
        );
        Ok(self.folder.0.canonicalize()?)
    }

    /// Waits at most `patience` for other processes.
    pub fn open(&self, patience: Duration) -> Result<Held> {
        let open = || {
            let folder = self.make()?;
            let (lock, began) = (File::open(&folder)?, Instant::now());
            while lock.try_lock().is_err() {
                ensure!(began.elapsed() < patience, "another process is using them");
                std::thread::sleep(Duration::from_millis(2));
            }
            let (index, saved) = match fs::read(folder.join(INDEX)) {
                Err(error) if error.kind() == ErrorKind::NotFound => (
                    Index {
                        version: VERSION,
                        workspace: self.workspace.clone(),
                        next: 1,
                        roots: Vec::new(),
                    },
                    Vec::new(),
                ),
                read => read
                    .map_err(Into::into)
                    .and_then(|text| anyhow::Ok((parse(&text)?, text)))?,
            };
            ensure!(
                index.workspace == self.workspace,
                "they belong to another project"
            );
            Ok(Held {
                folder,
                index,
                saved,
                _lock: lock,
            })
        };
        open()
            .with_context(|| format!("cannot use the held changes in {}", self.folder.0.display()))
    }
}

fn parse(text: &[u8]) -> Result<Index> {
    const DAMAGED: &str = "their index is damaged; remove that folder to start afresh";
    let value: serde_json::Value = serde_json::from_slice(text).context(DAMAGED)?;
    match value["version"].as_u64() {
        Some(version) if version > VERSION.into() => {
            bail!("they have format {version}, and this release knows {VERSION}")
        }
        _ => serde_json::from_value(value).context(DAMAGED),
    }
}

impl Held {
    pub fn roots(&self) -> impl Iterator<Item = &Root> {
        self.index.roots.iter()
    }

    pub fn root(&mut self, path: &Path) -> Option<&mut Root> {
        self.index.roots.iter_mut().find(|root| root.path() == path)
    }

    pub fn copy_of(&self, root: &Root) -> PathBuf {
        self.folder.join(root.number.to_string())
    }

    /// Copies what the host has at `path`, or begins with nothing. `may_copy` is asked about each path.
    pub fn begin(
        &mut self,
        path: &Path,
        is_folder: bool,
        may_copy: &dyn Fn(&Path) -> bool,
    ) -> Result<()> {
        ensure!(
            self.index.roots.len() < MAX_ROOTS && crate::tree::size(&self.folder) < MAX_BYTES,
            "{MAX_ROOTS} paths or {} MiB are held already; see `srt-runtime held`",
            MAX_BYTES >> 20
        );
        ensure!(
            !self
                .roots()
                .any(|root| root.path().starts_with(path) || path.starts_with(root.path())),
            "part of it is held already"
        );
        let number = self.index.next;
        let copy = Place::at(&self.folder.join(number.to_string()))?;
        copy.remove()?;
        let root = Root::begin(path, number, is_folder, &copy, may_copy)
            .inspect_err(|_| _ = copy.remove())?;
        self.index.next += 1;
        self.index.roots.push(root);
        Ok(())
    }

    /// Takes over what the host has changed. A copy goes if its file or folder there has.
    pub fn follow_host(&mut self, may_copy: &dyn Fn(&Path) -> bool) {
        let folder = self.folder.clone();
        self.retain(|root| {
            let followed = Place::at(&folder.join(root.number.to_string()))
                .and_then(|copy| root.follow_host(&copy, may_copy));
            // After any other failure it is tried again.
            followed.unwrap_or_else(|error| error.kind() != ErrorKind::FileTooLarge)
        });
    }

    /// The same with no settings to say what is hidden, so only for the paths that the copies have had.
    pub fn follow_known(&mut self) {
        let paths = |root: &Root| {
            let copied = Place::at(&self.copy_of(root))
                .and_then(|copy| copy.list())
                .unwrap_or_default();
            Vec::from_iter(
                root.taken()
                    .map(|(rest, _)| rest)
                    .chain(copied.keys().map(PathBuf::as_path))
                    .map(|rest| join(root.path(), rest)),
            )
        };
        let known: std::collections::HashSet<_> = self.roots().flat_map(paths).collect();
        self.follow_host(&|path| known.contains(path));
    }

    /// The folder `from` is now at `to`.
    pub fn note_move(&mut self, from: &Path, to: &Path) {
        for root in &mut self.index.roots {
            if let Ok(rest) = root.path().strip_prefix(from) {
                root.path = Name(join(to, rest));
            }
        }
    }

    /// Forgets the copies at or beneath `paths`, or anywhere, that have grown too large to compare.
    pub fn forget_oversized(&mut self, paths: &[PathBuf]) {
        let is_due = |root: &&Root| {
            (paths.is_empty() || paths.iter().any(|path| root.path().starts_with(path)))
                && self
                    .changes_of(root)
                    .is_err_and(|error| error.kind() == ErrorKind::FileTooLarge)
        };
        let due = Vec::from_iter(self.roots().filter(is_due).map(|root| root.number));
        self.retain(|root| !due.contains(&root.number));
    }

    /// The kernel cannot hide one name in a folder, so a file whose removal is held stays in view. Gives
    /// git's list of files to pass over, and a version of it for sandboxes that names those too.
    pub fn excludes(
        &self,
        may_copy: &dyn Fn(&Path) -> bool,
    ) -> io::Result<(PathBuf, Option<PathBuf>)> {
        let (top, own) = (&self.index.workspace.0, self.folder.join("exclude"));
        let list = top.join(".git/info/exclude");
        let removed = self
            .roots()
            .filter(|root| root.is_removed && root.is_on_host());
        let patterns = Vec::from_iter(
            removed.filter_map(|root| Some(pattern(root.path().strip_prefix(top).ok()?))),
        );
        let place = Place::at(&list)?;
        let Some(state) = place
            .state()?
            .filter(|state| !patterns.is_empty() && state.kind().is_file() && may_copy(&list))
        else {
            return Ok((list, None));
        };
        let text = [vec![place.content(&state)?], patterns, vec![Vec::new()]]
            .concat()
            .join(&b'\n');
        if fs::read(&own).ok().as_ref() != Some(&text) {
            fs::write(&own, text)?;
        }
        Ok((list, Some(own)))
    }

    pub fn forget(&mut self, path: &Path) {
        self.retain(|root| root.path() != path);
    }

    fn retain(&mut self, mut stays: impl FnMut(&mut Root) -> bool) {
        for mut root in self.index.roots.extract_if(.., |root| !stays(root)) {
            root.remove_mount_point();
            let _ = Place::at(&self.folder.join(root.number.to_string()))
                .and_then(|place| place.remove());
        }
    }

    /// Keeps the copies and their mount points in place for as long as the result lives.
    pub fn enlist(&self) -> io::Result<File> {
        let users = self.users()?;
        users.try_lock_shared()?;
        Ok(users)
    }

    fn users(&self) -> io::Result<File> {
        Place::at(&self.folder.join("users"))?
            .open(rustix::fs::OFlags::CREATE | rustix::fs::OFlags::RDWR)
    }

    /// If no sandbox uses them, removes the mount points, and the copies that hold no change.
    pub fn tidy(&mut self) {
        if !self.users().is_ok_and(|users| users.try_lock().is_ok()) {
            return;
        }
        let is_due = |root: &&Root| {
            self.changes_of(root)
                .is_ok_and(|changes| changes.is_empty())
        };
        let due: Vec<_> = self
            .roots()
            .filter(is_due)
            .map(|root| root.number)
            .collect();
        self.index
            .roots
            .iter_mut()
            .for_each(Root::remove_mount_point);
        self.retain(|root| !due.contains(&root.number));
    }

    pub fn save(&mut self) -> io::Result<()> {
        let text = if self.index.roots.is_empty() {
            Vec::new()
        } else {
            serde_json::to_vec(&self.index)?
        };
        if text == self.saved {
            return Ok(());
        }

        let index = Place::at(&self.folder.join(INDEX))?;
        match text.is_empty() {
            true => index.unlink()?,
            false => index.replace(|draft| io::Write::write_all(&mut draft.make_file()?, &text))?,
        }
        self.saved = text;
        Ok(())
    }
}
