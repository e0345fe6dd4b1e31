//! What may happen to git's hooks and configuration.

use std::path::Path;

use rustix::fs::FileType;

use super::{CONFIG, HOOKS, Host, Part, PathCache, is_dot_git, is_git_folder, leads_to_submodules};
use crate::policy::Rule;
use crate::policy::files::{Change, fold};

/// A file that may change only if its content is harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Judged {
    /// `config` or `config.worktree`.
    Config,
    /// `commondir`.
    CommonDir,
    /// A `.git` file.
    Pointer,
}

/// The names whose arrival can complete a git folder.
pub const COMPLETING: [&str; 5] = ["head", "objects", "refs", "worktrees", "commondir"];

impl Host<'_> {
    /// Whether `folder` is an old git folder at the top, which cannot be taken apart.
    pub fn is_fixed(&self, folder: &Path) -> bool {
        let worktree = folder.parent().filter(|_| is_dot_git(folder));
        (self.files.is_protected_root(folder)
            || worktree.is_some_and(|top| self.files.is_protected_root(top)))
            && (self.is_old)(folder)
    }

    pub(in crate::policy) fn git_rule(
        &self,
        cache: &PathCache,
        path: &Path,
        change: Change,
    ) -> Result<Option<Judged>, Rule> {
        use Change::*;
        use FileType::{Directory, RegularFile};
        let files = self.files;
        if !files.guards_git(path) || matches!(change, CarriedTo(_)) {
            return Ok(None);
        }
        let goes = matches!(change, Remove | Leave | CarriedFrom(_));
        let part = Part::of(path).filter(|(_, part)| match part {
            Part::Hooks | Part::Hook => files.guards_hooks(),
            Part::Config => files.guards_config(),
            Part::CommonDir => true,
        });
        match (part, change) {
            (Some((folder, Part::Hooks | Part::Hook)), Remove | CarriedFrom(_))
                if !self.is_fixed(folder) =>
            {
                Ok(None)
            }
            (Some((_, Part::Hooks | Part::Config)), Make(Directory)) => Ok(None),
            (Some((folder, Part::Hook)), Make(Directory)) if !is_git_folder(folder) => Ok(None),
            (Some((folder, Part::Hooks)), Attributes(Directory)) if !self.is_fixed(folder) => {
                Ok(None)
            }
            (Some((_, Part::Hooks | Part::Hook)), _) => Err(HOOKS),
            (Some((_, Part::Config)), Make(RegularFile) | Arrive(RegularFile)) => {
                Ok(Some(Judged::Config))
            }
            (Some((_, Part::CommonDir)), Make(RegularFile) | Arrive(RegularFile)) => {
                Ok(Some(Judged::CommonDir))
            }
            (Some((folder, _)), _) if goes && !self.is_fixed(folder) => Ok(None),
            (Some(_), Attributes(_)) => Ok(None),
            (Some(_), _) => Err(CONFIG),
            (None, Make(Directory) | Arrive(Directory))
                if is_dot_git(path)
                    && path
                        .parent()
                        .is_some_and(|top| cache.would_run_hooks(self, top, path)) =>
            {
                Err(HOOKS)
            }
            (None, Make(FileType::Symlink) | Arrive(FileType::Symlink))
                if !is_dot_git(path) && leads_to_submodules(path) =>
            {
                Err(HOOKS)
            }
            (None, Make(Directory) | Attributes(_) | Probe) => Ok(None),
            (None, _) if is_dot_git(path) => match change {
                _ if self.is_fixed(path) => Err(CONFIG),
                Make(RegularFile) | Arrive(RegularFile) | Write => Ok(Some(Judged::Pointer)),
                Arrive(Directory) | Remove | Leave | CarriedFrom(_) => Ok(None),
                _ => Err(CONFIG),
            },
            (None, _) => {
                // Without one of these a bare repository's hooks would be ordinary files.
                let completes = goes
                    && COMPLETING[..3]
                        .iter()
                        .any(|name| path.file_name().is_some_and(|own| fold(own) == *name));
                let bare = path
                    .parent()
                    .filter(|folder| completes && !is_dot_git(folder));
                if bare.is_some_and(|folder| self.is_fixed(folder) && is_git_folder(folder)) {
                    Err(CONFIG)
                } else {
                    Ok(None)
                }
            }
        }
    }
}
