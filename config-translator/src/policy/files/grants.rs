//! What the owner grants or revokes while a sandbox runs. A grant lifts what refuses its own path,
//! and nothing that names a path beneath it.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{FilePolicy, Layer, PROTECTED_NAME, PathSet, is_kernels, key, resolve};
use crate::policy::{Rule, Verdict};

/// The rules of a grant and of a revocation. The entry is the path.
pub const GRANTED: &str = "granted";
/// See [`GRANTED`].
pub const REVOKED: &str = "revoked";
const MAX_CHANGES: usize = 1024;

/// One grant or revocation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathChange {
    /// Absolute.
    pub path: PathBuf,
    /// Otherwise it is about reading.
    pub writes: bool,
    /// Otherwise it revokes.
    pub allows: bool,
}

/// The changes of one layer. The one that names a path most closely holds.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    reads: PathSet,
    writes: PathSet,
}

/// The change that holds at a path.
#[derive(Clone, Copy)]
pub(super) struct Changed<'a> {
    pub depth: usize,
    pub rule: &'a Rule,
}

impl Changed<'_> {
    pub fn allows(self) -> bool {
        self.rule.key == GRANTED
    }

    /// Whether it lifts an entry of the settings that names a path of this depth. The rules that
    /// are built in have no entry.
    pub fn lifts(self, depth: usize, denial: &Rule) -> bool {
        let keys = [
            key::DENY_READ,
            key::DENY_WRITE,
            key::ASK_READ,
            key::ASK_WRITE,
        ];
        self.allows() && depth <= self.depth && denial.entry.is_some() && keys.contains(&denial.key)
    }

    /// The granted path above `path`.
    pub fn root(self, path: &Path) -> &Path {
        path.ancestors()
            .nth(path.components().count() - self.depth)
            .unwrap_or(path)
    }
}

impl Changes {
    pub(super) fn at(&self, path: &Path, writes: bool) -> Option<Changed<'_>> {
        let ((depth, _), rule) = if writes { &self.writes } else { &self.reads }.closest(path)?;
        Some(Changed { depth, rule })
    }

    /// Each changed path, with whether it may be written.
    pub fn paths(&self) -> impl Iterator<Item = (&Path, bool)> {
        let writes = self
            .writes
            .literals()
            .map(|(path, rule)| (path, rule.key == GRANTED));
        writes.chain(self.reads.literals().map(|(path, _)| (path, false)))
    }

    /// Whether a write grant, or else a revocation, holds at `path`.
    pub fn opens(&self, path: &Path) -> Option<bool> {
        self.at(path, true).map(Changed::allows)
    }

    pub(super) fn hides(&self) -> bool {
        self.reads.literals().any(|(_, rule)| rule.key == REVOKED)
    }

    pub(super) fn beneath(&self, folder: &Path) -> Option<&Rule> {
        self.writes
            .beneath(folder)
            .or_else(|| self.reads.beneath(folder))
    }

    /// The later change replaces the earlier ones at and beneath its path.
    fn apply(&mut self, change: &PathChange) {
        let rule = Rule::entry(
            if change.allows { GRANTED } else { REVOKED },
            change.path.to_string_lossy(),
        );
        let put = |set: &mut PathSet| {
            let beneath = set
                .literals()
                .map(|(path, _)| path.to_owned())
                .filter(|path| path.starts_with(&change.path));
            beneath
                .collect::<Vec<_>>()
                .iter()
                .for_each(|path| drop(set.remove(path)));
            set.insert(change.path.clone(), rule.clone());
        };
        put(if change.writes {
            &mut self.writes
        } else {
            &mut self.reads
        });
    }
}

impl FilePolicy {
    /// Applies `change` to every layer but the first `ceiling`, which can only be narrowed. Gives it
    /// with its path resolved. After an error nothing has changed.
    pub fn change(&mut self, change: &PathChange, ceiling: usize) -> Result<PathChange, String> {
        let at = resolve(&change.path);
        let is_planted = |link: &&PathBuf| {
            let verdict = self.may_change(link, &|_| false);
            verdict.allowed || verdict.rule.key == key::ASK_WRITE
        };
        if let Some(link) = at.links.iter().find(is_planted).filter(|_| change.allows) {
            return Err(format!(
                "a command could have planted the symlink {link:?}; name {:?} if you mean it",
                at.path
            ));
        }
        let change = PathChange {
            path: at.path,
            ..change.clone()
        };
        let path = &change.path;
        if !self.restricts() {
            return Err("the sandbox has no file rules, so it cannot enforce any".to_owned());
        }
        if is_kernels(path) || path.parent().is_none() {
            return Err(format!("the rules for {path:?} are fixed at the start"));
        }
        if self
            .layers
            .iter()
            .any(|layer| layer.changes.paths().count() >= MAX_CHANGES)
        {
            return Err(format!(
                "the sandbox already has {MAX_CHANGES} changed paths"
            ));
        }
        let mut next = self.clone();
        for (index, layer) in next.layers.iter_mut().enumerate() {
            // Within the ceiling a grant can still take a revocation back.
            let was_revoked = layer
                .changes
                .at(path, change.writes)
                .is_some_and(|changed| !changed.allows());
            if index >= ceiling {
                layer.take(&change);
            } else if !change.allows && self.layers.len() == ceiling {
                layer.changes.apply(&change);
            } else if was_revoked {
                if change.writes {
                    &mut layer.changes.writes
                } else {
                    &mut layer.changes.reads
                }
                .remove(path);
            }
        }
        let verdict = if change.writes {
            next.may_change(path, &|_| true)
        } else {
            next.may_read(path)
        };
        if change.allows && !verdict.allowed {
            let hint = if ceiling > 0 {
                "; no grant passes the node's profile"
            } else {
                ""
            };
            return Err(format!("{path:?} stays refused by {}{hint}", verdict.rule));
        }
        *self = next;
        Ok(change)
    }

    /// This policy of a nested sandbox, with the layers around it as they now are in `outer`.
    #[must_use]
    pub fn within(&self, outer: &Self) -> Self {
        let mut policy = self.clone();
        policy.layers[..outer.layers.len()].clone_from_slice(&outer.layers);
        policy
    }

    /// Whether one of the first `count` layers refuses a change at `path`.
    pub fn is_beyond(&self, count: usize, path: &Path) -> bool {
        self.layers
            .iter()
            .take(count)
            .any(|layer| !layer.may_change(path, &|_| false).allowed)
    }

    /// The path whose write grant holds at `path`, if every layer has one.
    pub fn granted_root<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let depths = self.layers.iter().map(|layer| {
            Some(
                layer
                    .changes
                    .at(path, true)
                    .filter(|changed| changed.allows())?
                    .depth,
            )
        });
        let depth = depths.min()??;
        path.ancestors().nth(path.components().count() - depth)
    }

    /// Whether the owner is to be asked about some reads.
    pub fn asks_reads(&self) -> bool {
        let lists = self.layers.iter().map(|layer| &layer.deny_read);
        let mut rules = lists.flat_map(|list| {
            list.literals()
                .map(|(_, rule)| rule)
                .chain(list.globs().map(|(_, rule)| rule))
        });
        rules.any(|rule| rule.key == key::ASK_READ)
    }

    /// The same for any act on a file.
    pub fn asks(&self) -> bool {
        self.asks_reads() || self.layers.iter().any(|layer| !layer.ask_write.is_empty())
    }
}

impl Layer {
    fn take(&mut self, change: &PathChange) {
        self.changes.apply(change);
        let path = &change.path;
        if !(change.allows && change.writes) {
            return;
        }
        if !self.may_read(path).allowed {
            self.changes.apply(&PathChange {
                writes: false,
                ..change.clone()
            });
        }
        if let Some(names) = self
            .names
            .as_mut()
            .filter(|names| !path.is_file() && names.protecting(path, &|_| true).is_none())
        {
            names.add_protected_root(
                path.clone(),
                Rule::entry(PROTECTED_NAME, path.to_string_lossy()),
            );
        }
    }

    /// What a change makes of the settings' `verdict` on reading `path`.
    pub(super) fn changed_reading(&self, path: &Path, verdict: Verdict) -> Verdict {
        let depth = || {
            self.deny_read
                .closest(path)
                .map_or(usize::MAX, |((depth, _), _)| depth)
        };
        match self.changes.at(path, false) {
            Some(changed) if !changed.allows() => Verdict::deny(changed.rule.clone()),
            Some(changed) if !verdict.allowed && changed.lifts(depth(), &verdict.rule) => {
                Verdict::allow(changed.rule.clone())
            }
            _ => verdict,
        }
    }
}
