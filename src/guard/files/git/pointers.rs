//! Keeping a rename from leading a `.git` file to a repository that would run planted hooks.

use std::path::{Path, PathBuf};

use config_translator::policy::files::resolve;
use config_translator::policy::git::{self, CONFIG, HOOKS, is_dot_git};
use rustix::fs::FileType;
use rustix::io::Result;

use crate::request::Request;

impl Request<'_> {
    /// Whether files in `worktree` would become hooks if its git folder were `target`.
    pub(super) fn would_run_hooks(&self, worktree: &Path, target: &Path) -> bool {
        self.ask(|host, cache| cache.would_run_hooks(host, worktree, target))
    }

    /// Judges `from` as the rename of the folder `depth` levels above it carries it to `to`.
    pub(in crate::files) fn vet_carried(
        &self,
        (from, to): (&Path, &Path),
        kind: FileType,
        depth: usize,
    ) -> Result<()> {
        if !self.domain.policy.files.guards_git(to) {
            return Ok(());
        }
        let roots = from.ancestors().nth(depth).zip(to.ancestors().nth(depth));
        let Some((old_root, new_root)) = roots else {
            return Ok(());
        };
        if kind == FileType::Directory {
            // A pointer that moves along is judged by itself.
            let pointers = self.ask(|_, cache| cache.pointing_at(to));
            let mut staying = pointers.iter().filter(|at| !at.starts_with(old_root));
            return match staying.any(|worktree| self.would_run_hooks(worktree, from)) {
                true => Err(self.refuse(to, HOOKS)),
                false => Ok(()),
            };
        }
        let folders = from.parent().zip(to.parent()).filter(|_| is_dot_git(from));
        let Some(((old_folder, new_folder), text)) =
            folders.and_then(|at| Some((at, git::read_small(from).ok()?)))
        else {
            return Ok(());
        };
        let Some(named) = git::gitfile_path(&text) else {
            return Ok(());
        };
        // Symlinks that move along cannot be followed yet, so a way through one is refused.
        let before_move = |path: &Path| -> PathBuf {
            let rest = path.strip_prefix(new_root);
            rest.map_or(path.to_owned(), |rest| {
                old_root.iter().chain(rest).collect()
            })
        };
        let way = new_folder.join(named);
        let mut steps = way.ancestors().map(|at| resolve(at).path);
        let is_unknown = steps.any(|at| at.starts_with(new_root) && before_move(&at).is_symlink());
        let target = |folder| self.ask(|host, _| host.gitfile_target(folder, &text));
        match target(new_folder).map(|target| before_move(&target)) {
            _ if is_unknown => Err(self.refuse(to, CONFIG)),
            same if same == target(old_folder) => Ok(()),
            Some(own) if self.would_run_hooks(old_folder, &own) => Err(self.refuse(to, HOOKS)),
            Some(own) if !self.domain.policy.files.is_private(&own) => Ok(()),
            _ => Err(self.refuse(to, CONFIG)),
        }
    }
}
