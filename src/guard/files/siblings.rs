//! Finding the other names of a hard-linked file. If all lie in the project and may be written,
//! it stays one file, as it would outside.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use config_translator::policy::files::resolve;
use rustix::fs::{fstat, lstat};

use super::Change;
use super::links::name_count;
use crate::lookup::{Object, same_file};
use crate::request::Request;

/// How many names one search reads, nearest to the top first.
const MAX_LISTED: usize = 500_000;
/// A tree of this many names is cheap enough to search each time.
const SMALL: usize = 1000;
/// A larger one is searched again only after this many times as long as the search took.
const REST: u32 = 20;

/// What one search found. It is only a hint: each name is checked before it counts.
pub struct Siblings {
    root: PathBuf,
    /// For each inode with several names in the tree, the folders that hold them.
    folders: HashMap<u64, Vec<PathBuf>>,
    stale_at: Instant,
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

impl Siblings {
    /// A listing gives the inode numbers, so no file is inspected.
    fn search(root: &Path) -> Self {
        let (start, mut listed, mut next) = (Instant::now(), 0, 0);
        let (mut all, mut files) = (vec![root.to_owned()], Vec::new());
        while next < all.len() && listed < MAX_LISTED {
            for entry in entries(&all[next]).take(MAX_LISTED) {
                listed += 1;
                match entry.file_type() {
                    Ok(kind) if kind.is_dir() => all.push(entry.path()),
                    _ => files.push((entry.ino(), next)),
                }
            }
            next += 1;
        }
        files.sort_unstable();
        let shared = files.chunk_by(|a, b| a.0 == b.0);
        let shared = shared.filter(|names| names.len() > 1).map(|names| {
            let mut folders: Vec<_> = names.iter().map(|name| all[name.1].clone()).collect();
            folders.dedup();
            (names[0].0, folders)
        });
        let rest = match listed > SMALL {
            true => start.elapsed() * REST,
            false => Duration::ZERO,
        };
        Self {
            root: root.to_owned(),
            folders: shared.collect(),
            stale_at: Instant::now() + rest,
        }
    }

    fn names_of(&self, file: &Object) -> Vec<PathBuf> {
        let (inode, mut seen) = (file.status.st_ino, HashSet::new());
        // A bind mount shows one folder under two paths.
        let is_new = |folder: &&PathBuf| {
            let status = folder.metadata();
            resolve(folder).links.is_empty()
                && status.is_ok_and(|status| seen.insert((status.dev(), status.ino())))
        };
        let folders = self.folders.get(&inode).into_iter().flatten();
        let listed = folders.filter(is_new).flat_map(|folder| entries(folder));
        let names = listed.filter(|entry| entry.ino() == inode);
        names
            .map(|entry| entry.path())
            .filter(|path| lstat(path).is_ok_and(|status| same_file(&status, &file.status)))
            .collect()
    }
}

impl Request<'_> {
    /// Whether every name of `file` may be written, and lies in the same tree as `path`.
    pub(super) fn may_write_all_names(&mut self, file: &Object, path: &Path) -> bool {
        let Some(root) = self.tree_of(path) else {
            return false;
        };
        let is_all = |names: &[PathBuf]| names.len() as u64 == name_count(&file.status);
        let known = self.state.files.links.siblings.take();
        let known = known.filter(|known| {
            known.root == root && (Instant::now() < known.stale_at || is_all(&known.names_of(file)))
        });
        let siblings = known.unwrap_or_else(|| Siblings::search(&root));
        let names = siblings.names_of(file);
        self.state.files.links.siblings = Some(siblings);
        // Another sandbox could have moved a name during the count, to have it counted twice.
        let changed = |status: &rustix::fs::Stat| (status.st_ctime, status.st_ctime_nsec);
        is_all(&names)
            && fstat(&file.fd).is_ok_and(|now| changed(&now) == changed(&file.status))
            && names.iter().all(|name| self.may_write_quietly(name))
    }

    /// The working directory if that holds `path`, and otherwise the nearest write root.
    fn tree_of(&self, path: &Path) -> Option<PathBuf> {
        let layer = self.domain.policy.files.layers().last()?;
        let cwd = layer.names.as_ref().map(|names| names.cwd.as_path());
        let is_root = |folder: &&Path| layer.allow_write.exactly(folder).is_some();
        let root = cwd.filter(|cwd| path.starts_with(cwd));
        root.or_else(|| path.ancestors().skip(1).find(is_root))
            .map(Path::to_owned)
    }

    /// No refusal is reported, since the caller did not ask for this name.
    fn may_write_quietly(&mut self, path: &Path) -> bool {
        let files = &self.domain.policy.files;
        files
            .may_change(path, &|bearer| self.is_old(bearer))
            .allowed
            && self.scan_around(path).is_ok()
            && matches!(
                self.ask(|host, cache| host.judge_on_disk(cache, path, Change::Write)),
                Ok(None)
            )
    }
}
