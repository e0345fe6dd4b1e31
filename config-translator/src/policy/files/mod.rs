//! Which files a workload may read and write, and which Unix sockets it may reach.
//!
//! Every question takes an absolute path with no symlink in it, as [`resolve`] gives.

mod caches;
mod catalog;
mod change;
mod copies;
mod denials;
mod existing;
mod expand;
mod glob;
mod glob_index;
mod grants;
mod held;
mod hidden_git;
mod layer;
mod names;
mod placement;
mod plain;
mod resolve;
mod set;
mod sites;
#[cfg(test)]
mod tests;
mod unprotect;

use std::path::Path;

pub use catalog::{ProtectedName, protected_name, protected_names};
pub use change::Change;
pub use copies::looks_temporary;
pub(super) use denials::Denial;
pub use denials::Scanned;
pub use existing::{links_in, protected_behind_links, protected_in};
pub use expand::{GlobScanner, Match, existing_matches};
pub(crate) use glob::class_ranges;
pub use glob::{Glob, has_wildcard};
pub use grants::{Changes, GRANTED, PathChange, REVOKED};
pub use held::is_holdable;
pub use layer::Layer;
pub use names::{Names, fold};
pub use plain::{PlainFolder, is_plain_name};
pub use resolve::{Resolved, resolve};
pub use set::PathSet;
pub use unprotect::Unprotected;

use super::{Context, Error, Rule, Verdict, git};
use crate::settings::Settings;

/// The settings keys that rules come from.
pub mod key {
    #![allow(missing_docs)]
    pub const DENY_READ: &str = "filesystem.denyRead";
    pub const ALLOW_READ: &str = "filesystem.allowRead";
    pub const ALLOW_WRITE: &str = "filesystem.allowWrite";
    pub const DENY_WRITE: &str = "filesystem.denyWrite";
    pub const ASK_READ: &str = "filesystem.askRead";
    pub const ASK_WRITE: &str = "filesystem.askWrite";
    pub const HOLD: &str = "filesystem.hold";
    pub const UNPROTECT: &str = "filesystem.unprotect";
    pub const SOCKETS: &str = "network.allowUnixSockets";
}

/// The built-in rule for shell, editor and agent files. Its entry is the name.
pub const PROTECTED_NAME: &str = "protected name";
/// The built-in rule for the files that the policy comes from.
pub const SETTINGS_FILE: &str = "settings file";
/// The built-in rule for `srt` and `srt-runtime` themselves.
pub const OWN_PROGRAM: &str = "the sandbox's own program";
/// The built-in rule that opens the temporary folder.
pub const PRIVATE_FOLDER: &str = "private folder";
/// The rule that refuses a write which no list names.
pub const UNLISTED: Rule = Rule::bare(key::ALLOW_WRITE);

/// Whether `path` is in one of the trees that the kernel fills, which no write rule opens.
pub fn is_kernels(path: &Path) -> bool {
    let mut names = path
        .as_os_str()
        .as_encoded_bytes()
        .split(|byte| *byte == b'/');
    match names.nth(1) {
        Some(b"dev") => names.next() != Some(b"shm"),
        top => matches!(top, Some(b"proc" | b"sys")),
    }
}

/// The file rules of every layer.
#[derive(Clone, Debug, Default)]
pub struct FilePolicy {
    layers: Vec<Layer>,
    /// Of whoever started each sandbox.
    git: Vec<git::GitEnvironment>,
}

impl FilePolicy {
    /// With `hides_sources` the files that the settings came from cannot be read either.
    pub fn new(layers: &[Settings], context: &Context, hides_sources: bool) -> Result<Self, Error> {
        let layers = layers
            .iter()
            .map(|settings| Layer::new(settings, context, hides_sources));
        Ok(Self {
            layers: layers.collect::<Result<_, _>>()?,
            git: vec![context.git.clone()],
        })
    }

    /// This policy with the layers of `inner` on top.
    #[must_use]
    pub fn narrowed(&self, inner: Self) -> Self {
        Self {
            layers: self.layers.iter().cloned().chain(inner.layers).collect(),
            git: self.git.iter().cloned().chain(inner.git).collect(),
        }
    }

    /// The layers, outermost first.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// Entries that were left out because following them would not be safe.
    pub fn warnings(&self) -> impl Iterator<Item = &str> {
        self.layers
            .iter()
            .flat_map(|layer| &layer.warnings)
            .map(String::as_str)
    }

    /// Replaces write patterns and protected names by what they match now, for a sandbox with no guard.
    pub fn expand_writes(&mut self) -> Result<(), Error> {
        self.layers.iter_mut().try_for_each(Layer::expand_writes)
    }

    /// Whether any file rule is in force.
    pub fn restricts(&self) -> bool {
        let open = |l: &Layer| {
            l.writes_by_default
                && l.deny_read.is_empty()
                && l.deny_write.is_empty()
                && l.ask_write.is_empty()
                && l.hold.is_empty()
        };
        !self.layers.iter().all(open)
    }

    /// Whether `path` may be read.
    pub fn may_read(&self, path: &Path) -> Verdict {
        self.every_layer(|layer| layer.may_read(path))
    }

    /// Whether `path` may be made, changed or removed, git's files aside. `is_old` says whether
    /// the bearer of a protected name exists and was not made by this sandbox.
    pub fn may_change(&self, path: &Path, is_old: &dyn Fn(&Path) -> bool) -> Verdict {
        self.every_layer(|layer| layer.may_change(path, is_old))
    }

    /// Whether a folder that no list names may be made at `path`, on the way to one that does.
    pub fn may_create_parent(&self, path: &Path) -> bool {
        self.layers.iter().all(|layer| {
            let verdict = layer.may_change(path, &|_| true);
            verdict.allowed
                || (verdict.rule == UNLISTED
                    && (layer.allow_write.beneath(path).is_some()
                        || layer
                            .changes
                            .beneath(path)
                            .is_some_and(|rule| rule.key == GRANTED)))
        })
    }

    /// The `denyWrite` rule that `path` falls under if its filesystem ignores letter case.
    pub fn denial_ignoring_case(&self, path: &Path) -> Option<&Rule> {
        let mut denying = self.layers.iter().filter(|layer| !layer.folded.is_empty());
        denying.find_map(|layer| layer.folded.covering(&set::fold_path(path)))
    }

    /// The rule that a symlink at `path` would lead astray, in this run or the next.
    pub fn rule_through(&self, path: &Path) -> Option<Rule> {
        self.layers.iter().find_map(|layer| {
            let lists = [
                &layer.deny_write,
                &layer.deny_read,
                &layer.pinned,
                &layer.ask_write,
                &layer.hold,
            ];
            let listed = lists.into_iter().find_map(|list| list.through(path));
            listed
                .cloned()
                .or_else(|| layer.names.as_ref()?.through(path))
        })
    }

    /// Whether something beneath `folder` could be refused though the folder itself is not.
    pub fn watches_beneath(&self, folder: &Path) -> bool {
        self.layers.iter().any(|layer| {
            let names = layer.names.as_ref();
            let lists = [
                &layer.deny_write,
                &layer.deny_read,
                &layer.pinned,
                &layer.ask_write,
                &layer.hold,
            ];
            let mut lists = lists.into_iter().chain(&layer.sockets);
            lists.any(|list| list.beneath(folder).is_some())
                || layer.changes.beneath(folder).is_some()
                || names.is_some_and(|names| {
                    names.watches(folder) || names.has_protected_root_beneath(folder)
                })
        })
    }

    /// Whether a protected name could lie directly in `folder`.
    pub fn protects_in(&self, folder: &Path) -> bool {
        self.names().any(|names| names.watches(folder))
    }

    /// The working directory, the home folder and the write roots, where names are protected.
    pub fn protected_roots(&self) -> impl Iterator<Item = &Path> {
        self.names()
            .flat_map(|names| names.protected_roots.literals())
            .map(|(top, _)| top)
    }

    /// Whether `folder` is one of [`Self::protected_roots`].
    pub fn is_protected_root(&self, folder: &Path) -> bool {
        self.names().any(|names| names.is_protected_root(folder))
    }

    /// Whether `path` is in a folder that only the sandbox sees.
    pub fn is_private(&self, path: &Path) -> bool {
        self.layers
            .iter()
            .all(|layer| layer.private.covering(path).is_some())
    }

    /// Whether one path is in a private folder and the other is not. What was made there has not
    /// been judged, so it must not be moved out or pointed at.
    pub fn crosses_private(&self, a: &Path, b: &Path) -> bool {
        let differs =
            |private: &PathSet| private.covering(a).is_some() != private.covering(b).is_some();
        self.layers.iter().any(|layer| differs(&layer.private))
            || self.is_per_project(a) != self.is_per_project(b)
    }

    /// Whether `path` is in a folder of `filesystem.perProject` that the host does not see.
    fn is_per_project(&self, path: &Path) -> bool {
        self.caches()
            .any(|cache| *cache.tool == crate::settings::ToolCache::LISTED && cache.replaces(path))
    }

    /// Whether anything is hidden.
    pub fn hides(&self) -> bool {
        self.layers
            .iter()
            .any(|layer| !layer.deny_read.is_empty() || layer.changes.hides())
    }

    /// Where the host's git looks for its configuration.
    pub fn git_environments(&self) -> &[git::GitEnvironment] {
        &self.git
    }

    /// Whether any of git's files are guarded at `path`.
    pub fn guards_git(&self, path: &Path) -> bool {
        (self.guards_hooks() || self.guards_config())
            && !self.is_private(path)
            && !self.is_per_project(path)
    }

    /// Whether git's hooks are guarded.
    pub fn guards_hooks(&self) -> bool {
        self.layers.iter().any(|layer| layer.guards_hooks)
    }

    /// Whether git's configuration is guarded.
    pub fn guards_config(&self) -> bool {
        self.layers.iter().any(|layer| layer.guards_config)
    }

    /// Whether the socket at `path`, which was bound outside the sandbox, may be reached.
    pub fn may_connect_unix(&self, path: &Path) -> Verdict {
        self.every_layer(|layer| layer.may_connect_unix(path))
    }

    /// Whether every Unix socket may be reached.
    pub fn opens_all_sockets(&self) -> bool {
        self.layers.iter().all(|layer| layer.sockets.is_none())
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &Names> {
        self.layers.iter().filter_map(|layer| layer.names.as_ref())
    }

    /// A denial by name outranks a path that is merely unlisted, and that a question. No layer allows nothing.
    fn every_layer(&self, judge: impl Fn(&Layer) -> Verdict) -> Verdict {
        let verdicts = self.layers.iter().rev().map(judge);
        let decisive = verdicts.min_by_key(|verdict| {
            (
                verdict.allowed,
                [key::ASK_READ, key::ASK_WRITE].contains(&verdict.rule.key),
                verdict.rule == UNLISTED,
            )
        });
        decisive.unwrap_or(Verdict::deny(UNLISTED))
    }
}
