//! Following a repository to its hooks, its includes and its submodules.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::{Reach, Scanner};
use crate::policy::Rule;
use crate::policy::git::references::{MAX_REFERENCES, Reference, husky_folder, references_in};
use crate::policy::git::repository::{common_by_name, is_bulk, line_path};
use crate::policy::git::{self, CONFIG, HOOKS};

/// How many worktrees or submodules one folder may hold.
const MAX_MODULES: usize = 16_384;

/// What a configuration says about paths in its worktree.
#[derive(Default)]
pub struct Configured {
    pub relative_hooks: Vec<PathBuf>,
    worktrees: Vec<PathBuf>,
}

impl Scanner<'_> {
    /// What applies to every repository.
    pub(super) fn global_config(&mut self) {
        let mut all = Configured::default();
        for environment in self.host.files.git_environments() {
            for file in environment.configs() {
                // That one is a protected name, which can be lifted.
                let is_named = file.ends_with(".gitconfig")
                    && file
                        .parent()
                        .is_some_and(|home| self.host.files.is_protected_root(home));
                if self.host.files.guards_config() && !is_named {
                    self.protect(&file, &CONFIG, false);
                }
                self.config(&file, &mut all);
            }
            let given = environment
                .parameters()
                .filter_map(|entry| Reference::of(&entry));
            let template = environment.path("GIT_TEMPLATE_DIR");
            let given = given.chain(template.map(|path| (Reference::Template, path)));
            self.references(&environment.cwd().join("-"), given.collect(), &mut all);
            if let Some(own) = environment.path("GIT_DIR") {
                let top = environment.path("GIT_WORK_TREE");
                let mut configured = self.repository(&own);
                configured
                    .relative_hooks
                    .extend_from_slice(&all.relative_hooks);
                self.worktree(top.as_deref().unwrap_or(environment.cwd()), &configured);
            }
        }
        self.scan.global_hooks = all.relative_hooks;
    }

    /// The git folder that the scanned folder belongs to, if it is the top of a repository.
    pub(super) fn git_folder(&mut self) -> Option<PathBuf> {
        let dot_git = self.folder.join(".git");
        if self.status(&dot_git).is_err() {
            let has_head = || self.status(&self.folder.join("HEAD")).is_ok();
            let is_near = self.host.files.protects_in(self.folder) && !git::is_dot_git(self.folder);
            let is_bare = is_near && has_head() && git::is_git_folder(self.folder);
            return is_bare.then(|| self.folder.to_owned());
        }
        let found = self.follow(&dot_git).path;
        if self.status(&found).is_ok_and(|status| status.is_dir()) {
            return Some(found);
        }
        let text = self.read(&dot_git, git::read_small)?;
        let route = self.follow(&self.folder.join(git::gitfile_path(&text)?));
        if self.host.files.guards_git(&dot_git) {
            let rule = Rule::entry(CONFIG.key, format!("{} leads there", dot_git.display()));
            for path in route.links.into_iter().chain(route.turns) {
                self.add(path, Reach::Way, &rule, true);
            }
            for path in common_by_name(&route.path)
                .into_iter()
                .chain([&*route.path])
            {
                self.add(path.to_owned(), Reach::GitFolder, &rule, true);
            }
        }
        Some(route.path)
    }

    pub(super) fn repository(&mut self, own: &Path) -> Configured {
        // A worktree's `commondir` can be written later, but can say only one thing.
        let common = match self.read(&own.join("commondir"), git::read_small) {
            Some(line) => own.join(line_path(&line)),
            None => common_by_name(own).unwrap_or(own).to_owned(),
        };
        let common = self.follow(&common).path;
        let mut all = Configured::default();
        let mut configs = vec![common.join("config"), own.join("config.worktree")];
        configs.extend((common != own).then(|| own.join("config")));
        for file in configs {
            if self.host.files.guards_config() && !self.follow(&file).links.is_empty() {
                self.protect(&file, &CONFIG, true);
            }
            self.config(&file, &mut all);
        }
        all.worktrees = all.worktrees.iter().map(|path| own.join(path)).collect();
        if self.host.files.guards_hooks() {
            self.links(&common.join("hooks"), &HOOKS);
        }
        all
    }

    pub(super) fn worktree(&mut self, folder: &Path, configured: &Configured) {
        for path in configured.relative_hooks.iter().chain(self.global_hooks) {
            self.hooks(&folder.join(path), true);
        }
    }

    /// Lists the folders in which `own` and its linked worktrees keep their submodules.
    pub(super) fn submodule_lists(&mut self, own: &Path) {
        let linked = self.follow(&own.join("worktrees")).path;
        let linked = self.subfolders(&linked, MAX_MODULES);
        if linked.len() == MAX_MODULES {
            return self.give_up(own);
        }
        for owner in linked.iter().map(PathBuf::as_path).chain([own]) {
            let list = self.follow(&owner.join("modules")).path;
            if self.status(&list).is_ok() {
                self.add_submodule(list);
            }
        }
    }

    /// Scans one folder among the submodules. The host's git checks each out wherever its
    /// `core.worktree` leads.
    pub(super) fn submodule(&mut self, folder: &Path) {
        let is_complete = git::is_git_folder(folder);
        if is_complete || git::is_submodules(folder) {
            let configured = self.repository(folder);
            let rule = Rule::entry(CONFIG.key, "core.worktree");
            for path in &configured.worktrees {
                let path = self.follow(path).path;
                self.worktree(&path, &configured);
                self.add(path, Reach::Way, &rule, true);
            }
        }
        for inner in self.subfolders(folder, MAX_MODULES) {
            if !is_bulk(&inner) || git::is_git_folder(&inner) {
                self.add_submodule(inner);
            }
        }
    }

    fn add_submodule(&mut self, folder: PathBuf) {
        let left = self
            .room
            .and_then(|room| room.checked_sub(git::weight(&folder)));
        if left.is_none() || self.scan.submodules.len() + 1 == MAX_MODULES {
            return self.give_up(self.folder);
        }
        self.room = left;
        self.scan.submodules.push(folder);
    }

    fn hooks(&mut self, folder: &Path, is_relative: bool) {
        // Elsewhere than at the top husky's may not be there yet, as in a worktree being checked out.
        let is_due = |_: &&Path| self.host.files.is_protected_root(self.folder) || folder.exists();
        let folder = husky_folder(folder).filter(is_due).unwrap_or(folder);
        if self.host.files.guards_hooks() && self.room.is_some() {
            self.protect(folder, &HOOKS, is_relative);
            self.links(folder, &HOOKS);
        }
    }

    fn config(&mut self, file: &Path, all: &mut Configured) {
        let named = self.read(file, references_in).unwrap_or_default();
        self.references(file, named, all);
    }

    /// Follows what `file` has `named`, and what its includes name in turn.
    fn references(&mut self, file: &Path, named: Vec<(Reference, PathBuf)>, all: &mut Configured) {
        let (mut pending, mut seen) = (Vec::new(), HashSet::from([file.to_owned()]));
        let (mut current, mut count) = (Some((file.to_owned(), named)), 0);
        while let Some((origin, named)) = current {
            count += named.len();
            if count >= MAX_REFERENCES {
                return self.give_up(file);
            }
            for (reference, value) in named {
                let environments = self.host.files.git_environments().iter();
                let mut paths: Vec<_> = environments.flat_map(|one| one.expand(&value)).collect();
                paths.dedup();
                for path in paths {
                    match reference {
                        Reference::Worktree => all.worktrees.push(value.clone()),
                        Reference::Hooks if path.is_relative() => all.relative_hooks.push(path),
                        Reference::Template if path.is_relative() => {}
                        Reference::Hooks | Reference::Template => self.hooks(&path, false),
                        Reference::Include => {
                            let included = origin.with_file_name("").join(&path);
                            if self.host.files.guards_config() {
                                self.protect(&included, &CONFIG, path.is_relative());
                            }
                            pending.extend(seen.insert(included.clone()).then_some(included));
                        }
                    }
                }
            }
            current = pending.pop().map(|next: PathBuf| {
                let named = self.read(&next, references_in).unwrap_or_default();
                (next, named)
            });
        }
    }
}
