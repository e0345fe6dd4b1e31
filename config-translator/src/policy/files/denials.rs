//! What the entries that deny come to on this filesystem. The host can change that at any time, so
//! it can be worked out again.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::copies::{could_be_copy, originals};
use super::expand::{GlobScanner, Match, Sense, expand};
use super::glob::Glob;
use super::placement::Placed;
use super::resolve::{Resolved, resolve};
use super::{FilePolicy, Layer};
use crate::policy::{Error, Rule};

/// The symlink by which the kubelet switches a volume from one `..TIME` folder to the next.
const KUBELET_LINK: &str = "..data";
/// How many names of one folder are searched for copies of a concealed file.
const MAX_SIBLINGS: usize = 10_000;

/// What an entry takes away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    Hide,
    Mask,
    Freeze,
}

/// An entry that hides, masks or freezes.
pub(in crate::policy) struct Denial<'a> {
    /// As far as its first wildcard, with its symlinks still in it.
    pub written: &'a Path,
    /// Where that led when the policy last followed it.
    pub at: &'a Resolved,
    /// The rest.
    pub pattern: Option<&'a str>,
    pub rule: &'a Rule,
}

/// Where the read patterns were looked for, so that the same places can be watched.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Scanned {
    /// A folder that is unchanged since then holds no new match.
    pub began: Option<SystemTime>,
    /// The folders that were listed.
    pub folders: Vec<OsString>,
    /// The matches that are symlinks.
    pub links: Vec<OsString>,
}

impl Layer {
    pub(super) fn add_denial(&mut self, placed: Placed, effect: Effect) {
        for link in &placed.at.links {
            self.pinned.insert(link.clone(), placed.rule.clone());
        }
        match effect {
            Effect::Hide => placed.add_to(&mut self.deny_read),
            Effect::Mask | Effect::Freeze => placed.add_to(&mut self.deny_write),
        }
        if effect == Effect::Mask {
            placed.add_to(&mut self.masked);
        }
        if effect != Effect::Freeze {
            placed.add_to(&mut self.concealed);
            for link in &placed.at.links {
                self.concealed.insert(link.clone(), placed.rule.clone());
            }
            if let Some((glob, rule)) = versions(&placed)
                && !self.versions.globs().any(|(known, _)| *known == glob)
            {
                self.versions.insert_glob(glob, rule);
            }
        }
        self.denials.push((placed, effect));
    }

    /// Denies what a search has found.
    pub(super) fn deny_found(&mut self, at: Resolved, rule: Rule, effect: Effect) {
        for link in at.links {
            self.pinned.insert(link, rule.clone());
        }
        match effect {
            Effect::Hide => self.deny_read.insert(at.path, rule),
            Effect::Mask | Effect::Freeze => self.deny_write.insert(at.path, rule),
        }
    }

    /// The rule that hides `path` for being a copy, or another version, of a concealed file.
    pub(super) fn hiding_copy(&self, path: &Path) -> Option<&Rule> {
        if self.concealed.is_empty() {
            return None;
        }
        let version = self.versions.covering(path);
        let version = version.filter(|_| self.masked.exactly(path).is_none());
        let copy = || {
            originals(path).find_map(|original| {
                let rule = self.concealed.naming(&original)?;
                self.allow_read.naming(&original).is_none().then_some(rule)
            })
        };
        version
            .or_else(copy)
            .filter(|_| self.allow_read.naming(path).is_none())
    }

    fn scanner(&self) -> GlobScanner {
        let globs = self
            .deny_read
            .copy_globs()
            .chain(self.versions.copy_globs());
        GlobScanner::new(globs.collect(), Sense::Denies)
    }

    fn expand_reads(&mut self, scanned: &mut Scanned) -> Result<(), Error> {
        let mut found = self
            .scanner()
            .walk(|folder| scanned.folders.push(folder.into()))?;
        found.retain(|found| found.is_closed || !self.may_read(&found.path).allowed);
        found.extend(self.existing_copies());
        for (at, rule) in expand(self.allow_read.copy_globs().collect(), Sense::Allows)? {
            // At equal depth a literal outranks a pattern.
            if self.deny_read.exactly(&at.path).is_none() {
                self.allow_read.insert(at.path, rule);
            }
        }
        for Match { path, rule, .. } in found {
            let at = resolve(&path);
            scanned
                .links
                .extend((!at.links.is_empty()).then(|| path.into()));
            self.deny_found(at, rule, Effect::Hide);
        }
        Ok(())
    }

    fn existing_copies(&self) -> Vec<Match> {
        let folders = self
            .concealed
            .literals()
            .filter_map(|(path, _)| path.parent());
        let folders: BTreeSet<&Path> = folders.collect();
        let listed = |folder| {
            fs::read_dir(folder)
                .into_iter()
                .flatten()
                .flatten()
                .take(MAX_SIBLINGS)
        };
        let entries = folders.into_iter().flat_map(listed);
        let entries = entries.filter(|entry| could_be_copy(&entry.file_name().to_string_lossy()));
        let hidden = |entry: fs::DirEntry| {
            let path = entry.path();
            let rule = self.hiding_copy(&path)?.clone();
            Some(Match {
                path,
                rule,
                is_closed: false,
            })
        };
        entries.filter_map(hidden).collect()
    }
}

/// The kubelet writes a Secret's next version into a new folder before any link leads there.
fn versions(placed: &Placed) -> Option<(Glob, Rule)> {
    let link = placed
        .at
        .links
        .iter()
        .find(|link| link.ends_with(KUBELET_LINK))?;
    let volume = link.parent()?;
    let inside = placed.at.path.strip_prefix(volume).ok()?.iter().skip(1);
    let mut pattern = String::from("..[0-9]*");
    for name in inside {
        pattern.push('/');
        pattern.push_str(&name.to_string_lossy().replace(['*', '?', '['], "?"));
    }
    pattern.extend(placed.pattern.iter().map(|rest| format!("/{rest}")));
    Some((Glob::new(volume.to_owned(), &pattern), placed.rule.clone()))
}

impl FilePolicy {
    /// Adds what each read pattern matches now, since a mount can hide only what exists.
    pub fn expand_reads(&mut self) -> Result<Scanned, Error> {
        let mut scanned = Scanned {
            began: Some(SystemTime::now()),
            ..Scanned::default()
        };
        for layer in &mut self.layers {
            layer.expand_reads(&mut scanned)?;
        }
        // The last is watched first, and a secret is most often near the top.
        scanned
            .folders
            .sort_by_key(|folder| std::cmp::Reverse(folder.len()));
        Ok(scanned)
    }

    /// Finds what the read patterns of every layer match.
    pub fn scanner(&self) -> GlobScanner {
        let lists = self
            .layers
            .iter()
            .flat_map(|layer| [&layer.deny_read, &layer.versions]);
        GlobScanner::new(
            lists.flat_map(|list| list.copy_globs()).collect(),
            Sense::Denies,
        )
    }

    /// Follows the symlinks of each denial again. Returns whether any leads elsewhere now. Grants
    /// stay as they were, and so does the denial of what a symlink led to before.
    pub fn resolve_denials(&mut self) -> bool {
        let mut has_changed = false;
        for layer in &mut self.layers {
            let mut moved = Vec::new();
            layer.denials.retain_mut(|(placed, effect)| {
                let before = placed.at.clone();
                placed.resolve_again();
                let stays = placed.at == before;
                moved.extend((!stays).then(|| (placed.clone(), *effect, before.path)));
                stays
            });
            has_changed |= !moved.is_empty();
            for (placed, effect, before) in moved {
                if let Some(rule) = layer.masked.remove(&before) {
                    layer.deny_read.insert(before, rule);
                }
                if effect == Effect::Mask {
                    layer.deny_read.remove_if(&placed.at.path, &placed.rule);
                }
                layer.add_denial(placed, effect);
            }
        }
        has_changed
    }

    pub(in crate::policy) fn denials(&self) -> impl Iterator<Item = Denial<'_>> {
        let entries = self.layers.iter().flat_map(|layer| &layer.denials);
        entries.map(|(placed, _)| Denial {
            written: &placed.written,
            at: &placed.at,
            pattern: placed.pattern.as_deref(),
            rule: &placed.rule,
        })
    }

    /// Hides `path`, and whatever it leads to from now on. Returns whether that is new.
    pub fn hide(&mut self, path: &Path, rule: Rule) -> bool {
        let placed = Placed::literal(path, rule);
        let is_new = |layer: &&mut Layer| {
            !layer
                .denials
                .iter()
                .any(|(known, effect)| *effect == Effect::Hide && known.is_same_entry(&placed))
        };
        let layer = self.layers.first_mut().filter(is_new);
        layer
            .map(|layer| layer.add_denial(placed, Effect::Hide))
            .is_some()
    }

    /// The copies that editors and tools have left beside what is concealed by name.
    pub fn existing_copies(&self) -> impl Iterator<Item = Match> {
        self.layers.iter().flat_map(Layer::existing_copies)
    }

    /// What is open to reading inside a hidden folder.
    pub fn reopened(&self) -> impl Iterator<Item = &Path> {
        let lists = self
            .layers
            .iter()
            .flat_map(|layer| layer.allow_read.literals());
        lists.map(|(path, _)| path)
    }

    /// What is hidden or masked by name, the symlinks on the way, and the folders in which patterns start.
    pub fn concealed(&self) -> impl Iterator<Item = &Path> {
        self.layers
            .iter()
            .flat_map(|layer| layer.concealed.starts())
    }

    /// The folders in which read patterns start.
    pub fn pattern_bases(&self) -> impl Iterator<Item = &Path> {
        let lists = self
            .layers
            .iter()
            .flat_map(|layer| [&layer.deny_read, &layer.versions]);
        lists.flat_map(|list| list.globs().map(|(glob, _)| glob.base()))
    }

    /// Whether an entry that hides or masks spells out a step through `folder`.
    pub fn conceals_through(&self, folder: &Path) -> bool {
        let mut lists = self
            .layers
            .iter()
            .flat_map(|layer| [&layer.concealed, &layer.versions]);
        lists.any(|list| list.through(folder).is_some())
    }

    /// Whether `path` is shown with placeholders for its secrets.
    pub fn is_masked(&self, path: &Path) -> bool {
        self.layers
            .iter()
            .any(|layer| layer.masked.exactly(path).is_some())
    }

    /// The masked files.
    pub fn masked(&self) -> impl Iterator<Item = PathBuf> {
        let lists = self.layers.iter().flat_map(|layer| layer.masked.literals());
        lists.map(|(path, _)| path.to_owned())
    }

    /// Whether `path` is a symlink on the way to something concealed, or was one when last resolved.
    pub fn is_concealed_link(&self, path: &Path) -> bool {
        self.layers.iter().any(|layer| {
            layer.concealed.exactly(path).is_some() && layer.pinned.exactly(path).is_some()
        })
    }
}
