//! One verdict for a whole folder. In most folders no rule tells one name from another, but for the
//! few names that mean something anywhere. So the guard remembers such a folder, and then judges a
//! change there in a time that depends on neither the rules nor the depth.

use std::path::Path;

use super::copies::could_be_copy;
use super::set::{PathSet, fold_path};
use super::{Change, FilePolicy, Layer, fold, protected_name};
use crate::policy::git::{COMPLETING, HOOK_FOLDERS, PathCache};

/// Says that in some folder every change but a symlink is allowed outright to a name that it [`allows`](Self::allows).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlainFolder {
    is_in_cache: bool,
}

/// Whether the last name of `path` means nothing to git or to the list of protected names. No change to
/// such a file bears on the verdict for another.
pub fn is_plain_name(path: &Path) -> bool {
    path.file_name().map(fold).is_some_and(|name| {
        name != ".git" && !COMPLETING.contains(&&*name) && protected_name(path).is_none()
    })
}

impl Layer {
    fn refusing_lists(&self) -> [&PathSet; 5] {
        [
            &self.deny_write,
            &self.pinned,
            &self.hold,
            &self.ask_write,
            &self.versions,
        ]
    }

    fn treats_alike_in(&self, folder: &Path) -> bool {
        let is_clear = |list: &PathSet, folder: &Path| {
            list.covering(folder).is_none() && list.literal_beneath(folder).is_none()
        };
        let mut mounts =
            (self.caches.iter()).flat_map(|cache| cache.shared.iter().chain([&cache.path]));
        (self.refusing_lists().into_iter().chain([&self.private])).all(|list| is_clear(list, folder))
            && is_clear(&self.folded, &fold_path(folder))
            // The folder may have been reopened inside a hidden one.
            && self.deny_read.literal_beneath(folder).is_none()
            && self.changes.beneath(folder).is_none()
            && [true, false].iter().all(|writes| self.changes.at(folder, *writes).is_none())
            && !mounts.any(|mount| mount.parent() == Some(folder))
            && self.names.as_ref().is_none_or(|names| {
                !names.is_protected_root(folder)
                    && !names.is_way(folder)
                    && !names.has_protected_root_beneath(folder)
            })
    }

    /// Whether a pattern, or the rule on copies of hidden files, could refuse `path`.
    fn singles_out(&self, path: &Path, name: &str) -> bool {
        let mut lists = self.refusing_lists().into_iter().chain([&self.deny_read]);
        lists.any(|list| list.globs_covering(path).next().is_some())
            || (self.folded.has_globs() && self.folded.covering(&fold_path(path)).is_some())
            || (could_be_copy(name) && self.hiding_copy(path).is_some())
    }
}

impl PlainFolder {
    /// `cache` has to be current inside `folder`.
    pub fn of(files: &FilePolicy, cache: &PathCache, folder: &Path) -> Option<Self> {
        // Whether those are a repository's depends on the disk.
        let could_hold_hooks = |name| HOOK_FOLDERS.contains(&&*fold(name));
        let is_plain = folder.parent().is_some()
            && !folder.iter().any(could_hold_hooks)
            && files.may_change(folder, &|_| true).allowed
            && files
                .layers
                .iter()
                .all(|layer| layer.treats_alike_in(folder))
            && cache.forbidding(files, folder, Change::Write).is_none()
            && !cache.has_beneath(folder);
        is_plain.then(|| Self {
            is_in_cache: files.caches().any(|cache| cache.replaces(folder)),
        })
    }

    /// Whether the verdict holds for `path`, which lies directly in the folder.
    pub fn allows(self, files: &FilePolicy, path: &Path, change: Change) -> bool {
        let name = path.file_name().unwrap_or_default();
        let folded = fold(name);
        let is_mounted = || {
            let mut verdicts = files.caches().filter_map(|cache| cache.may_change(path));
            verdicts.all(|verdict| verdict.allowed)
        };
        !change.makes_symlink()
            && is_plain_name(path)
            && !HOOK_FOLDERS.contains(&&*folded)
            && !matches!(&*folded, "config" | "config.worktree")
            && !(files.layers.iter()).any(|layer| layer.singles_out(path, &name.to_string_lossy()))
            && (!self.is_in_cache || is_mounted())
    }
}
