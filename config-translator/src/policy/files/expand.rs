//! Finding what a pattern matches today, for rules that a mount has to carry.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, FileType};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::copies::originals;
use super::glob::Glob;
use super::resolve::{Resolved, resolve};
use crate::policy::{Error, Rule};

/// Each match takes a mount, and the kernel allows 100,000 by default.
pub const MAX_MATCHES: usize = 50_000;

/// Whether a pattern takes something away or gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sense {
    /// Symlinks are followed, and a folder that cannot be listed counts as a match: a workload
    /// could have closed it in an earlier run in order to open it in this one.
    Denies,
    /// Symlinks are passed over, since a workload could have planted them.
    Allows,
}

/// A path that a pattern matches.
#[derive(Debug)]
pub struct Match {
    /// As the pattern reaches it, perhaps through symlinks.
    pub path: PathBuf,
    /// The pattern's rule.
    pub rule: Rule,
    /// It is a folder that could hold a match, and cannot be listed.
    pub is_closed: bool,
}

pub(super) fn expand(
    globs: Vec<(Glob, Rule)>,
    sense: Sense,
) -> Result<Vec<(Resolved, Rule)>, Error> {
    let found = GlobScanner::new(globs, sense).walk(|_| {})?;
    let resolved = |found: Match| (resolve(&found.path), found.rule);
    Ok(found.into_iter().map(resolved).collect())
}

/// What `pattern` matches beneath `base` today, symlinks aside.
pub fn existing_matches(base: &Path, pattern: &str, rule: Rule) -> Result<Vec<PathBuf>, Error> {
    let found = expand(
        vec![(Glob::new(base.to_owned(), pattern), rule)],
        Sense::Allows,
    )?;
    Ok(found.into_iter().map(|(at, _)| at.path).collect())
}

/// Searches folders for the matches of some patterns, one folder at a time.
#[derive(Debug)]
pub struct GlobScanner {
    globs: Vec<(Glob, Rule)>,
    walk: Walk,
}

#[derive(Debug)]
struct Walk {
    sense: Sense,
    found: Vec<Match>,
    pending: Vec<PathBuf>,
    followed: HashSet<PathBuf>,
}

/// The patterns that could match in one folder, each with whether the folder's own path holds the
/// text that its matches need.
type Live<'a> = Vec<(&'a Glob, &'a Rule, bool)>;

fn live_in<'a>(globs: &'a [(Glob, Rule)], folder: &Path) -> Live<'a> {
    let text = folder.to_string_lossy();
    let live = globs.iter().filter(|(glob, _)| searches(glob, folder));
    live.map(|(glob, rule)| (glob, rule, glob.may_occur_in(&text)))
        .collect()
}

fn searches(glob: &Glob, folder: &Path) -> bool {
    folder.starts_with(glob.base()) && glob.reaches_beneath(folder)
}

impl GlobScanner {
    pub(super) fn new(globs: Vec<(Glob, Rule)>, sense: Sense) -> Self {
        let walk = Walk {
            sense,
            found: Vec::new(),
            pending: Vec::new(),
            followed: HashSet::new(),
        };
        Self { globs, walk }
    }

    /// Lists each folder once, however many patterns reach it, and tells `listed` of it.
    pub(super) fn walk(mut self, mut listed: impl FnMut(&Path)) -> Result<Vec<Match>, Error> {
        let bases: HashSet<PathBuf> = self
            .globs
            .iter()
            .map(|(glob, _)| glob.base().to_owned())
            .collect();
        for base in &bases {
            self.walk.pending.push(base.clone());
            while let Some(folder) = self.next_folder() {
                if folder != *base && bases.contains(&folder) {
                    continue;
                }
                self.list(&folder);
                listed(&folder);
                if let Some(Match { rule, .. }) = self.walk.found.get(MAX_MATCHES) {
                    let problem = format!(
                        "patterns match more than {MAX_MATCHES} paths; name their folders instead"
                    );
                    return Err(Error::new(
                        rule.key,
                        rule.entry.as_deref().unwrap_or_default(),
                        problem,
                    ));
                }
            }
        }
        Ok(self.walk.found)
    }

    /// Puts `folder` among those that are still to be listed.
    pub fn enqueue(&mut self, folder: PathBuf) {
        self.walk.pending.push(folder);
    }

    /// Whether no folder is still to be listed.
    pub fn is_idle(&self) -> bool {
        self.walk.pending.is_empty()
    }

    /// A folder that is still to be listed.
    pub fn next_folder(&mut self) -> Option<PathBuf> {
        if self.is_idle() {
            self.walk.followed.clear();
        }
        self.walk.pending.pop()
    }

    /// Takes over the work that `earlier` has left.
    pub fn resume(&mut self, earlier: Self) {
        self.walk = earlier.walk;
    }

    /// The matches that were found since the last call.
    pub fn take_matches(&mut self) -> Vec<Match> {
        std::mem::take(&mut self.walk.found)
    }

    /// Looks at every name in `folder`.
    pub fn list(&mut self, folder: &Path) {
        let live = live_in(&self.globs, folder);
        let Some((_, rule, _)) = live.first() else {
            return;
        };
        match fs::read_dir(folder) {
            Ok(entries) => {
                for entry in entries.flatten() {
                    self.walk
                        .examine(folder, &entry.file_name(), entry.file_type().ok(), &live);
                }
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            Err(_) if self.walk.sense == Sense::Allows => {}
            Err(_) => self.walk.found.push(Match {
                path: folder.to_owned(),
                rule: (*rule).clone(),
                is_closed: true,
            }),
        }
    }

    /// The same for a folder that was listed before: only those in it that are `new` are listed in turn.
    pub fn list_new(&mut self, folder: &Path, is_new: &dyn Fn(&Path) -> bool) {
        let known = self.walk.pending.len();
        self.list(folder);
        let inner = self.walk.pending.split_off(known);
        self.walk
            .pending
            .extend(inner.into_iter().filter(|inner| is_new(inner)));
    }

    /// Looks at one name that has appeared in `folder`.
    pub fn examine(&mut self, folder: &Path, name: &OsStr) {
        let live = live_in(&self.globs, folder);
        if !live.is_empty()
            && let Ok(status) = folder.join(name).symlink_metadata()
        {
            self.walk
                .examine(folder, name, Some(status.file_type()), &live);
        }
    }
}

impl Walk {
    fn examine(&mut self, folder: &Path, name: &OsStr, kind: Option<FileType>, live: &Live<'_>) {
        let is_link = kind.is_some_and(|kind| kind.is_symlink());
        if is_link && self.sense == Sense::Allows {
            return;
        }
        let text = name.to_string_lossy();
        let mut likely = live
            .iter()
            .filter(|(glob, _, hinted)| *hinted || glob.may_occur_in(&text));
        let matches = |glob: &Glob| {
            let path = folder.join(name);
            let is_match = |path: &Path| glob.deepest(path) == Some(path.components().count());
            is_match(&path)
                || (self.sense == Sense::Denies
                    && originals(&path).any(|original| is_match(&original)))
        };
        if let Some((_, rule, _)) = likely.find(|(glob, ..)| matches(glob)) {
            self.found.push(Match {
                path: folder.join(name),
                rule: (*rule).clone(),
                is_closed: false,
            });
        }
        if kind.is_some_and(|kind| !kind.is_dir() && !is_link) {
            return;
        }
        let path = folder.join(name);
        let deeper = live.iter().map(|(glob, ..)| *glob);
        let deeper: Vec<&Glob> = deeper.filter(|glob| glob.reaches_beneath(&path)).collect();
        let leaves_files = super::is_kernels(&path) && !super::is_kernels(folder);
        if !deeper.is_empty() && !leaves_files && (!is_link || self.follows(&path, &deeper)) {
            self.pending.push(path);
        }
    }

    /// A link into the tree that is being walked shows nothing new, unless a pattern names it.
    fn follows(&mut self, link: &Path, globs: &[&Glob]) -> bool {
        let Some(target) = fs::canonicalize(link).ok().filter(|target| target.is_dir()) else {
            return false;
        };
        let named = globs.iter().any(|glob| glob.passes_through(link));
        let is_apart =
            |glob: &&Glob| !target.starts_with(glob.base()) && !glob.base().starts_with(&target);
        let news = globs.iter().any(is_apart) && !super::is_kernels(&target);
        let own = || {
            resolve(link.parent().unwrap_or(link))
                .path
                .join(link.file_name().unwrap_or_default())
        };
        (named && self.followed.insert(own())) || (news && self.followed.insert(target))
    }
}
