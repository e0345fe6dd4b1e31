//! The git path cache: files that are protected not for their own names but because something
//! protected leads to them, such as a symlink, `core.hooksPath` or `include.path`.
//!
//! Start-up scans nothing. The first change scans the global configuration, the protected roots and the
//! repositories within the search depth. Any other folder is scanned when something beneath it is
//! first changed.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::scanner::Finding;
use super::{Host, Interest, Reach, Scanner, is_dot_git};
use crate::policy::Rule;
use crate::policy::files::{Change, FilePolicy, PROTECTED_NAME, PlainFolder, fold, protected_name};

/// A network filesystem reports no change that another machine makes, so even a watched scan expires.
const FRESH_FOR: Duration = Duration::from_secs(2);
/// A scan that could not be watched lasts this many times as long as it took.
const UNWATCHED_FACTOR: u32 = 10;
/// What one refresh may find, by [`weight`]. Past it everything is closed.
pub(super) const MAX_FOUND: usize = 3 << 20;
/// Stands for git's global configuration among the folders.
pub(super) const GLOBAL: &str = "";
/// Stands likewise for the settings' denials. It is relative, as no folder is.
pub(super) const DENIALS: &str = "denials";
const SUBMODULE: &str = "\0";
const PATH_MAX: usize = 4096;
/// Enough for the two ends of a link on each thread of an installer.
const MAX_VERDICTS: usize = 32;

/// What is counted for remembering a path.
pub fn weight(path: &Path) -> usize {
    path.as_os_str().len() + 128
}

/// What the scanner has found for one policy.
#[derive(Default)]
pub struct PathCache {
    /// When the scan of each folder expires.
    fresh: HashMap<OsString, Instant>,
    /// By the folder in which they were found.
    found: BTreeMap<PathBuf, Vec<Finding>>,
    /// Folders whose findings could lie anywhere, so that they are scanned before any change.
    due: BTreeSet<PathBuf>,
    /// Folders to search for repositories. Before the first search there is no list.
    unsearched: Option<Vec<PathBuf>>,
    /// The top of the repository that each folder among submodules belongs to, by [`submodule_key`].
    owners: HashMap<PathBuf, PathBuf>,
    global_hooks: Vec<PathBuf>,
    size: usize,
    /// The folders that were last judged as a whole, newest first, each with when a scan that it rests
    /// on expires. A verdict goes with such a scan, and all go with a new finding.
    verdicts: VecDeque<(OsString, Instant, Option<PlainFolder>)>,
}

/// A submodule is scanned apart from its superproject, so that cloning many takes linear time. No
/// folder has this name.
fn submodule_key(folder: &Path) -> PathBuf {
    folder.join(SUBMODULE)
}

fn is_within(path: &str, folder: &str) -> bool {
    path.strip_prefix(folder.trim_end_matches('/'))
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// The folders above `path`, outermost first. The kernel could not find one with a longer path.
fn folders_above(path: &Path) -> impl Iterator<Item = &Path> {
    let bytes = path.as_os_str().as_bytes();
    let ends = (0..bytes.len().min(PATH_MAX)).filter(|end| bytes[*end] == b'/');
    ends.map(|end| Path::new(OsStr::from_bytes(&bytes[..end.max(1)])))
}

impl PathCache {
    /// The memory that it holds, by [`weight`].
    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether a change at `path` can be judged without a [`Self::refresh`].
    pub fn is_current(&self, path: &Path) -> bool {
        self.current_until(path).is_some()
    }

    fn has_nothing_due(&self) -> bool {
        self.due.is_empty() && self.unsearched.as_ref().is_some_and(Vec::is_empty)
    }

    fn current_until(&self, path: &Path) -> Option<Instant> {
        let scans = folders_above(path).chain([GLOBAL, DENIALS].map(Path::new));
        let expiry = scans.map(|at| self.fresh.get(at.as_os_str())).min()??;
        Some(*expiry).filter(|expiry| self.has_nothing_due() && Instant::now() < *expiry)
    }

    /// The verdict on the folder that holds `path`, if it has one and no [`Self::refresh`] is needed.
    pub fn folder_verdict(&mut self, files: &FilePolicy, path: &Path) -> Option<PlainFolder> {
        if let Some(verdict) = self.remembered(path) {
            return verdict.filter(|_| self.has_nothing_due());
        }
        let (folder, until) = (path.parent()?, self.current_until(path)?);
        let verdict = PlainFolder::of(files, self, folder);
        self.verdicts.truncate(MAX_VERDICTS - 1);
        self.verdicts.push_front((folder.into(), until, verdict));
        verdict
    }

    fn remembered(&self, path: &Path) -> Option<Option<PlainFolder>> {
        let folder = path.parent()?.as_os_str();
        let (_, until, verdict) = self.verdicts.iter().find(|(at, ..)| at == folder)?;
        (Instant::now() < *until).then_some(*verdict)
    }

    fn forget_verdicts_beneath(&mut self, folder: &Path) {
        // The keys that are no folders bear on all of them.
        let prefix = Some(folder.as_os_str().as_bytes()).filter(|_| folder.is_absolute());
        (self.verdicts).retain(|(at, ..)| !at.as_bytes().starts_with(prefix.unwrap_or_default()));
    }

    /// Scans whatever bears on `path` and is out of date.
    pub fn refresh(&mut self, host: &Host<'_>, path: &Path) {
        let (now, full) = (Instant::now(), self.size + MAX_FOUND);
        if !self.is_fresh(Path::new(GLOBAL), now) {
            self.scan(host, Path::new(GLOBAL), full);
            // A scan that has only expired stands until the next round, if a new one would have to wait.
            let may_stand =
                |root: &Path| self.fresh.contains_key(root.as_os_str()) && (host.is_stalled)(root);
            let roots = host.files.protected_roots().filter(|root| !may_stand(root));
            self.due.extend(Vec::from_iter(roots.map(Path::to_owned)));
        }
        self.search(host);
        let bearing = folders_above(path).chain([Path::new(DENIALS)]);
        let stale = bearing.filter(|at| !self.is_fresh(at, now));
        self.due
            .extend(stale.map(Path::to_owned).collect::<Vec<_>>());
        let mut done = BTreeSet::new();
        while let Some(key) = self.due.pop_first() {
            if done.insert(key.clone()) {
                self.scan(host, &key, full);
            }
        }
    }

    fn is_fresh(&self, folder: &Path, now: Instant) -> bool {
        let expiry = self.fresh.get(folder.as_os_str());
        expiry.is_some_and(|expiry| now < *expiry)
    }

    /// Lists the folders within the search depth, and marks those that could lead anywhere.
    fn search(&mut self, host: &Host<'_>) {
        let roots = || host.files.names().map(|names| names.cwd.clone()).collect();
        let mut pending = self.unsearched.replace(Vec::new()).unwrap_or_else(roots);
        while let Some(folder) = pending.pop() {
            if !host.files.protects_in(&folder) || folder.ancestors().any(is_dot_git) {
                continue;
            }
            (host.watch)(&folder, &folder, Interest::Searched);
            let mut leads_on = false;
            for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
                let (name, Ok(kind)) = (entry.file_name(), entry.file_type()) else {
                    continue;
                };
                leads_on |= kind.is_symlink()
                    || (kind.is_dir() && name.as_bytes().starts_with(b"."))
                    || name == ".git"
                    || name == "HEAD";
                pending.extend(kind.is_dir().then(|| entry.path()));
            }
            self.due.extend(leads_on.then_some(folder));
        }
    }

    fn scan(&mut self, host: &Host<'_>, folder: &Path, full: usize) {
        let began = Instant::now();
        let files = host.files;
        let is_submodule = folder.ends_with(SUBMODULE);
        let exists = |_: &PathBuf| folder.parent().is_some_and(|at| host.exists(at));
        let owner = match is_submodule {
            true => self.owners.get(folder).cloned().filter(exists),
            false => Some(folder.to_owned()),
        };
        let is_guarded = |at: &PathBuf| {
            let is_private = at.is_absolute() && files.is_private(at);
            at == Path::new(DENIALS) || (files.protected_roots().next().is_some() && !is_private)
        };
        let Some(owner) = owner.filter(is_guarded) else {
            self.owners.remove(folder);
            return self.store(folder, Vec::new(), false, FRESH_FOR);
        };
        let scanner = Scanner::new(
            host,
            &owner,
            &self.global_hooks,
            full.saturating_sub(self.size),
        );
        let scan = match folder.parent().filter(|_| is_submodule) {
            Some(own) => scanner.run_for_submodule(folder, own),
            None => scanner.run(),
        };
        for key in scan.submodules.iter().map(|at| submodule_key(at)) {
            // A submodule's own checkout lists its submodules too, but the top's claim is stronger.
            let known = self.owners.get(&key);
            let is_new = known.is_none_or(|known| {
                *known != owner
                    && files.is_protected_root(&owner)
                    && !files.is_protected_root(known)
            });
            if is_new {
                self.owners.insert(key.clone(), owner.clone());
            }
            if is_new || !self.is_fresh(&key, began) {
                self.due.insert(key);
            }
        }
        if folder == Path::new(GLOBAL) && scan.global_hooks != self.global_hooks {
            self.global_hooks = scan.global_hooks;
            self.forget_beneath(Path::new("/"));
            self.unsearched = None;
        }
        let lasts = match scan.is_watched {
            true => FRESH_FOR,
            false => FRESH_FOR.min(began.elapsed() * UNWATCHED_FACTOR),
        };
        self.store(folder, scan.found, !scan.submodules.is_empty(), lasts);
    }

    fn store(&mut self, folder: &Path, found: Vec<Finding>, has_submodules: bool, lasts: Duration) {
        let weigh = |found: &[Finding]| {
            let paths = found.iter().map(|one| weight(&one.path));
            paths.sum::<usize>() + found.first().map_or(0, |_| weight(folder))
        };
        self.size += weigh(&found);
        if !found.is_empty() {
            self.verdicts.clear();
        }
        let replaced = match found.is_empty() && !has_submodules {
            true => self.found.remove(folder),
            false => self.found.insert(folder.to_owned(), found),
        };
        self.size -= weigh(&replaced.unwrap_or_default());
        if self
            .fresh
            .insert(folder.into(), Instant::now() + lasts)
            .is_none()
        {
            self.size += weight(folder);
        }
    }

    /// Has `folder` scanned before the next change, wherever that is.
    pub fn rescan(&mut self, folder: &Path) {
        self.expire(folder);
        if folder != Path::new(GLOBAL) {
            self.due.insert(folder.to_owned());
        }
    }

    /// The same for the submodule whose git folder is `folder`, which may not be known yet.
    pub fn rescan_submodule(&mut self, folder: &Path) {
        for above in folder.ancestors() {
            self.expire(&submodule_key(above));
            if let Some(top) = above.parent().filter(|_| is_dot_git(above)) {
                self.rescan(top);
            }
        }
    }

    /// Has `folder` scanned before the next change beneath it.
    pub fn expire(&mut self, folder: &Path) {
        if self.fresh.remove(folder.as_os_str()).is_some() {
            self.size -= weight(folder);
            self.forget_verdicts_beneath(folder);
        }
    }

    /// Expires all at or beneath `folder`. What had findings is scanned before the next change.
    pub fn forget_beneath(&mut self, folder: &Path) {
        self.forget_verdicts_beneath(folder);
        let prefix = folder.as_os_str().as_bytes();
        self.fresh.retain(|scanned, _| {
            let stays = !scanned.as_bytes().starts_with(prefix);
            self.size -= if stays { 0 } else { weight(scanned.as_ref()) };
            stays
        });
        let origins: Vec<_> = self.origins_beneath(folder).map(Path::to_owned).collect();
        origins.iter().for_each(|origin| self.rescan(origin));
    }

    /// Frees all but the list of folders that had findings.
    pub fn shrink(&mut self) {
        let origins = std::mem::take(&mut self.found).into_keys();
        self.due
            .extend(origins.filter(|origin| origin.is_absolute() && !origin.ends_with(SUBMODULE)));
        self.owners.clear();
        self.verdicts.clear();
        (self.fresh, self.size) = (HashMap::new(), 0);
    }

    /// Starts afresh, since changes have gone unreported.
    pub fn reset(&mut self) {
        self.shrink();
        self.unsearched = None;
    }

    /// The folder `from` is now at `to`.
    pub fn note_move(&mut self, from: &Path, to: &Path) {
        let origins = self
            .origins_beneath(from)
            .chain(self.due.iter().map(PathBuf::as_path));
        let moved = origins
            .filter_map(|origin| Some(to.iter().chain(origin.strip_prefix(from).ok()?).collect()));
        self.due.extend(moved.collect::<Vec<PathBuf>>());
        self.forget_beneath(from);
        self.forget_beneath(to);
    }

    /// The name `path` has come or gone in a watched folder.
    pub fn note_name(&mut self, files: &FilePolicy, path: &Path, is_folder: bool) {
        if is_folder {
            self.expire(path);
            if let Some(list) = self.unsearched.as_mut().filter(|_| files.protects_in(path)) {
                list.push(path.to_owned());
            }
        }
        let is_hidden_link =
            || !is_folder && files.hides() && !files.may_read(path).allowed && path.is_symlink();
        let known = self.remembered(path).flatten();
        if known.is_some_and(|folder| folder.allows(files, path, Change::Write)) {
            return;
        }
        if is_dot_git(path) || protected_name(path).is_some() || is_hidden_link() {
            let parts = protected_name(path).map_or(1, |name| name.split('/').count());
            path.ancestors()
                .nth(parts)
                .into_iter()
                .for_each(|folder| self.rescan(folder));
        }
    }

    fn origins_beneath<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = &'a Path> {
        let origins = self
            .found
            .range(folder.to_owned()..)
            .map(|(origin, _)| &**origin);
        origins.take_while(move |origin| origin.starts_with(folder))
    }

    /// Whether a finding lies at or beneath `folder`, or was made there.
    pub fn has_beneath(&self, folder: &Path) -> bool {
        let folded = fold(folder.as_os_str());
        let is_beneath = |one: &Finding| {
            is_within(&one.folded, &folded)
                || matches!(&one.reach, Reach::Matching(glob) if glob.reaches_beneath(folder))
        };
        self.found.iter().any(|(origin, found)| {
            (!found.is_empty() && origin.starts_with(folder)) || found.iter().any(is_beneath)
        })
    }

    /// The folders whose `.git` file names `target`.
    pub fn pointing_at(&self, target: &Path) -> Vec<PathBuf> {
        let folded = fold(target.as_os_str());
        let names = |one: &Finding| one.reach == Reach::GitFolder && one.folded == folded;
        let origins = self
            .found
            .iter()
            .filter(|(_, found)| found.iter().any(names));
        origins.map(|(origin, _)| origin.clone()).collect()
    }

    /// Whether files in `worktree` would become hooks if its git folder were `own`.
    pub fn would_run_hooks(&self, host: &Host<'_>, worktree: &Path, own: &Path) -> bool {
        Scanner::new(host, worktree, &self.global_hooks, MAX_FOUND).has_hooks_of(own)
    }

    /// The rule of a finding that forbids `change` at `path`, and the folder in which it was found.
    pub fn forbidding(
        &self,
        files: &FilePolicy,
        path: &Path,
        change: Change,
    ) -> Option<(&Path, &Rule)> {
        let (folded, is_link) = (fold(path.as_os_str()), change.makes_symlink());
        let forbids = |key: &Path, finding: &Finding| {
            let origin = || self.owners.get(key).map_or(key.to_owned(), PathBuf::clone);
            let is_exempt = || match change {
                Change::Remove => {
                    !files.is_protected_root(&origin())
                        && origin().is_absolute()
                        && finding.rule.key != PROTECTED_NAME
                }
                Change::CarriedFrom(depth) => path
                    .ancestors()
                    .nth(depth)
                    .is_some_and(|moved| origin().starts_with(moved)),
                _ => false,
            };
            let applies = match &finding.reach {
                Reach::Whole => is_within(&folded, &finding.folded),
                Reach::Matching(glob) => glob.deepest(path).is_some(),
                Reach::AllBut(cause) => {
                    let mends = matches!(change, Change::Remove | Change::Attributes(_));
                    is_within(&folded, &finding.folded) && !(mends && path.starts_with(cause))
                }
                Reach::AllButGit => change != Change::Remove || !path.ancestors().any(is_dot_git),
                Reach::Way | Reach::GitFolder => false,
            };
            (applies && !(finding.travels && is_exempt()))
                || (is_link && is_within(&finding.folded, &folded))
        };
        self.found.iter().find_map(|(origin, found)| {
            let finding = found.iter().find(|finding| forbids(origin, finding))?;
            Some((&**origin, &finding.rule))
        })
    }
}
