//! One list of paths from the settings, indexed for lookups.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::glob::Glob;
use super::glob_index::GlobIndex;
use super::names::fold;
use crate::policy::Rule;

/// Resolved paths and patterns, each with the rule that it came from.
#[derive(Clone, Debug, Default)]
pub struct PathSet {
    /// Keyed by bytes, which compare far faster than paths do.
    literals: BTreeMap<OsString, Rule>,
    globs: Vec<(Glob, Rule)>,
    index: GlobIndex,
}

/// How closely an entry names a path: by depth, and then a literal before a pattern.
pub(super) type Closeness = (usize, bool);

impl PathSet {
    /// The entries without wildcards. A folder comes before what is inside it.
    pub fn literals(&self) -> impl Iterator<Item = (&Path, &Rule)> {
        self.literals
            .iter()
            .map(|(path, rule)| (Path::new(path), rule))
    }

    /// The entries with wildcards.
    pub fn globs(&self) -> impl Iterator<Item = (&Glob, &Rule)> {
        self.globs.iter().map(|(glob, rule)| (glob, rule))
    }

    /// Whether there is no entry.
    pub fn is_empty(&self) -> bool {
        self.literals.is_empty() && self.globs.is_empty()
    }

    /// Adds a resolved path. The first rule to name it is the one reported.
    pub fn insert(&mut self, path: PathBuf, rule: Rule) {
        self.literals.entry(path.into()).or_insert(rule);
    }

    pub(super) fn insert_glob(&mut self, glob: Glob, rule: Rule) {
        self.index.insert(&glob, self.globs.len());
        self.globs.push((glob, rule));
    }

    pub(super) fn take_globs(&mut self) -> Vec<(Glob, Rule)> {
        self.index = GlobIndex::default();
        std::mem::take(&mut self.globs)
    }

    pub(super) fn copy_globs(&self) -> impl Iterator<Item = (Glob, Rule)> {
        self.globs.iter().cloned()
    }

    pub(super) fn has_globs(&self) -> bool {
        !self.globs.is_empty()
    }

    /// The patterns that cover `path`, each with the depth at which it does.
    pub(super) fn globs_covering(&self, path: &Path) -> impl Iterator<Item = (usize, &Rule)> {
        let candidates = self.index.candidates(path).into_iter();
        candidates.filter_map(move |position| {
            let (glob, rule) = &self.globs[position];
            Some((glob.deepest(path)?, rule))
        })
    }

    pub(super) fn remove(&mut self, path: &Path) -> Option<Rule> {
        self.literals.remove(path.as_os_str())
    }

    /// Removes `path` if `rule` is what names it.
    pub(super) fn remove_if(&mut self, path: &Path, rule: &Rule) {
        if self.exactly(path) == Some(rule) {
            self.remove(path);
        }
    }

    /// The entries without wildcards, and the folders in which the others start.
    pub fn starts(&self) -> impl Iterator<Item = &Path> {
        let literals = self.literals().map(|(path, _)| path);
        literals.chain(self.globs().map(|(glob, _)| glob.base()))
    }

    /// The rule that names or matches `path` itself, and not just a folder above it.
    pub(super) fn naming(&self, path: &Path) -> Option<&Rule> {
        let ((depth, _), rule) = self.closest(path)?;
        (depth == path.components().count()).then_some(rule)
    }

    /// The rule that names exactly `path`.
    pub fn exactly(&self, path: &Path) -> Option<&Rule> {
        self.literals.get(path.as_os_str())
    }

    /// The rule that names `path` or a folder that holds it.
    pub fn covering(&self, path: &Path) -> Option<&Rule> {
        self.closest(path).map(|(_, rule)| rule)
    }

    pub(super) fn closest(&self, path: &Path) -> Option<(Closeness, &Rule)> {
        self.closest_of(path, |_| true)
    }

    pub(super) fn closest_of(
        &self,
        path: &Path,
        counts: impl Fn(&Rule) -> bool,
    ) -> Option<(Closeness, &Rule)> {
        if self.is_empty() {
            return None;
        }
        // By bytes, which is several times faster than by components.
        let bytes = path.as_os_str().as_bytes();
        let slashes = (0..bytes.len()).rev().filter(|end| bytes[*end] == b'/');
        let literal = [bytes.len()].into_iter().chain(slashes).find_map(|end| {
            let folder = Path::new(OsStr::from_bytes(&bytes[..end.max(1)]));
            let rule = self.exactly(folder).filter(|rule| counts(rule))?;
            Some(((folder.components().count(), true), rule))
        });
        let matches = self.globs_covering(path).filter(|(_, rule)| counts(rule));
        matches
            .map(|(depth, rule)| ((depth, false), rule))
            .chain(literal)
            .max_by_key(|(closeness, _)| *closeness)
    }

    /// A rule that could name something strictly beneath `folder`.
    pub fn beneath(&self, folder: &Path) -> Option<&Rule> {
        let reaching = || self.globs().find(|(glob, _)| glob.reaches_beneath(folder));
        self.literal_beneath(folder).or_else(|| Some(reaching()?.1))
    }

    /// A rule whose path spells out a step through `folder`.
    pub fn through(&self, folder: &Path) -> Option<&Rule> {
        let passing = || self.globs().find(|(glob, _)| glob.passes_through(folder));
        self.literal_beneath(folder).or_else(|| Some(passing()?.1))
    }

    pub(super) fn literal_beneath(&self, folder: &Path) -> Option<&Rule> {
        let prefix = folder.join("").into_os_string();
        let after = (Bound::Excluded(prefix.as_os_str()), Bound::Unbounded);
        let (path, rule) = self.literals.range::<OsStr, _>(after).next()?;
        path.as_encoded_bytes()
            .starts_with(prefix.as_encoded_bytes())
            .then_some(rule)
    }

    /// Adds the entries of `other` as a filesystem that ignores letter case would see them.
    pub(super) fn add_folded(&mut self, other: &Self) {
        for (path, rule) in other.literals() {
            self.insert(fold_path(path), rule.clone());
        }
        for (glob, rule) in other.globs() {
            let folded = Glob::new(fold_path(glob.base()), &fold(glob.pattern().as_ref()));
            self.insert_glob(folded, rule.clone());
        }
    }
}

pub(super) fn fold_path(path: &Path) -> PathBuf {
    fold(path.as_os_str()).into_owned().into()
}
