//! The protected names: files that a shell, an editor or an agent on the host runs by itself.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use super::PROTECTED_NAME;
use super::catalog::{NameNode, ProtectedName, ROOT};
use super::resolve::resolve;
use super::set::{PathSet, fold_path};
use super::sites::{Relocation, Site, Sites, relocations};
use super::unprotect::Unprotected;
use crate::policy::{Error, Rule};

pub(super) const GIT_HOOKS: &str = ".git/hooks";
pub(super) const GIT_CONFIG: &str = ".git/config";

/// A name as a filesystem that ignores letter case compares it.
pub fn fold(name: &OsStr) -> Cow<'_, str> {
    match name.to_str().filter(|name| name.is_ascii()) {
        Some(name) if name.bytes().any(|byte| byte.is_ascii_uppercase()) => {
            name.to_ascii_lowercase().into()
        }
        Some(name) => name.into(),
        // By way of upper case, since the long s has no other lower-case form.
        None => name.to_string_lossy().to_uppercase().to_lowercase().into(),
    }
}

/// Where one layer protects those names.
#[derive(Clone, Debug)]
pub struct Names {
    /// The working directory, the home folder and the write roots.
    pub protected_roots: PathSet,
    /// The working directory.
    pub cwd: PathBuf,
    /// The home folder, which is one of the protected roots.
    pub home: Option<PathBuf>,
    /// `mandatoryDenySearchDepth`.
    pub depth: usize,
    /// `filesystem.unprotect`.
    pub unprotected: Vec<Unprotected>,
    relocations: Vec<Relocation>,
    /// A filesystem that ignores letter case reaches a top under other spellings too.
    folded_roots: PathSet,
    /// Found before the first change is judged, so that a start lists no folder.
    sites: Arc<OnceLock<Sites>>,
}

impl Names {
    pub(super) fn new(cwd: PathBuf, depth: usize, unprotect: &[String]) -> Result<Self, Error> {
        let unprotected = unprotect.iter().map(|entry| Unprotected::parse(entry));
        Ok(Self {
            protected_roots: PathSet::default(),
            cwd,
            home: None,
            depth,
            unprotected: unprotected.collect::<Result<_, _>>()?,
            relocations: Vec::new(),
            folded_roots: PathSet::default(),
            sites: Arc::default(),
        })
    }

    pub(super) fn add_protected_root(&mut self, top: PathBuf, rule: Rule) {
        self.folded_roots.insert(fold_path(&top), rule.clone());
        self.protected_roots.insert(top, rule);
        self.sites = Arc::default();
    }

    /// Says which top is the home folder. `variable` gives the user's environment.
    pub(super) fn set_home(
        &mut self,
        home: Option<&Path>,
        variable: impl Fn(&str) -> Option<OsString>,
    ) {
        self.home = home.map(|home| resolve(home).path);
        self.relocations = relocations(variable);
        self.sites = Arc::default();
    }

    pub(super) fn sites(&self) -> &Sites {
        self.sites.get_or_init(|| {
            let protected_roots = self.protected_roots.literals().map(|(top, _)| top);
            Sites::find(
                protected_roots,
                self.home.as_deref(),
                &self.relocations,
                |site| !self.beneath(site.node, site.in_home).is_empty(),
            )
        })
    }

    /// Whether `unprotect` lists `name`.
    pub fn lifts(&self, name: &str) -> bool {
        self.unprotected.iter().any(|entry| entry.path == name)
    }

    fn holds(&self, name: &ProtectedName, in_home: bool, last: Option<&str>) -> bool {
        let mut unprotected = self.unprotected.iter();
        (in_home || !name.is_home()) && !unprotected.any(|entry| entry.lifts(name, in_home, last))
    }

    /// The names in force at or beneath `node`, each with its path from there.
    fn beneath(&self, node: &NameNode, in_home: bool) -> Vec<(String, ProtectedName)> {
        let mut names = node.names();
        names.retain(|(_, name)| self.holds(name, in_home, None));
        names
    }

    /// The names that hold at every top.
    pub fn at_protected_roots(&self) -> Vec<String> {
        let names = self.beneath(&ROOT, false).into_iter();
        names.map(|(path, _)| path).collect()
    }

    /// Each resolved path at which more names hold, with those. An empty name is the path itself.
    pub fn elsewhere(&self) -> impl Iterator<Item = (&Path, Vec<String>)> {
        let more = |site: &Site| {
            let is_protected_root = std::ptr::eq(site.node, &*ROOT);
            if is_protected_root && !site.in_home {
                return Vec::new();
            }
            let names = self.beneath(site.node, site.in_home).into_iter();
            let names = names.filter(|(_, name)| !is_protected_root || name.is_home());
            names.map(|(path, _)| path).collect()
        };
        let sites = self.sites().all();
        let sites = sites.map(move |site| (site.path.as_path(), more(site)));
        sites.filter(|(_, names)| !names.is_empty())
    }

    /// The symlinks that lead to those paths, and must stay as they are.
    pub fn links(&self) -> &[PathBuf] {
        &self.sites().links
    }

    /// The rule that keeps `path` from being changed. Below the top a name is protected only if
    /// `is_old` says so of the file or folder that bears it.
    pub(super) fn protecting(&self, path: &Path, is_old: &dyn Fn(&Path) -> bool) -> Option<Rule> {
        let folded = fold(path.as_os_str());
        let holding = |node: &NameNode, in_home, rest: &str| {
            let name = node.name?;
            let bearer = folded[..folded.len() - rest.len()].trim_end_matches('/');
            self.holds(&name, in_home, bearer.rsplit('/').next())
                .then_some(name)
        };
        let (sites, mut found) = (self.sites(), None);
        sites.descend(&folded, |site, node, rest| {
            found = found.or_else(|| holding(node, site.in_home, rest));
        });
        let cwd = fold(self.cwd.as_os_str());
        let below = folded.strip_prefix(cwd.trim_end_matches('/'));
        let below = below.filter(|rest| rest.starts_with('/')).unwrap_or("");
        for (slash, _) in below.match_indices('/').take(self.depth).skip(1) {
            let tail = &below[slash + 1..];
            let above = |rest: &str| path.ancestors().nth(rest.split_terminator('/').count());
            ROOT.descend(tail, &mut |node, rest| {
                found = found.or_else(|| {
                    let name = holding(node, false, rest)?;
                    // The depth is that of a file, which for a folder means a file inside it.
                    let reach = name.text.split('/').count() + usize::from(name.is_folder);
                    (self.searches(above(tail)?, reach) && is_old(above(rest)?)).then_some(name)
                });
            });
        }
        let named = found.map(|name| Rule::entry(PROTECTED_NAME, name.text));
        named.or_else(|| sites.pinned.exactly(Path::new(&*folded)).cloned())
    }

    pub(super) fn is_protected_root(&self, folder: &Path) -> bool {
        self.folded_roots.exactly(&fold_path(folder)).is_some()
    }

    pub(super) fn has_protected_root_beneath(&self, folder: &Path) -> bool {
        let folder = fold_path(folder);
        let sets = [&self.folded_roots, &self.sites().reached];
        sets.iter().any(|set| set.beneath(&folder).is_some())
    }

    /// Whether a file `reach` levels beneath `folder` is within the search depth.
    pub(super) fn searches(&self, folder: &Path, reach: usize) -> bool {
        let mut rest = folder.iter();
        self.cwd
            .iter()
            .all(|name| rest.next().is_some_and(|own| fold(own) == fold(name)))
            && rest.clone().count() + reach <= self.depth
            && !rest.any(|name| name == "node_modules")
    }

    /// Whether a protected name could lie directly in `folder`.
    pub(super) fn watches(&self, folder: &Path) -> bool {
        self.is_protected_root(folder) || self.searches(folder, 1) || self.is_way(folder)
    }

    /// The rule that a symlink at `path` would lead astray.
    pub(super) fn through(&self, path: &Path) -> Option<Rule> {
        let folded = fold_path(path);
        let listed = [&self.folded_roots, &self.sites().reached]
            .into_iter()
            .find_map(|set| set.exactly(&folded).or_else(|| set.through(&folded)));
        let way = || Rule::entry(PROTECTED_NAME, path.to_string_lossy());
        listed.cloned().or_else(|| self.is_way(path).then(way))
    }

    /// Whether `path` is a folder on the way to a name that is in force, as `.claude` is.
    pub(super) fn is_way(&self, path: &Path) -> bool {
        let mut found = false;
        self.sites()
            .descend(&fold(path.as_os_str()), |site, node, rest| {
                found |= rest.is_empty()
                    && node.is_way()
                    && !self.beneath(node, site.in_home).is_empty();
            });
        found
    }
}
