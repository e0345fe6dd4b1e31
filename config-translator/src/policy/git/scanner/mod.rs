//! The scanner: it finds the files that one folder's repository and protected names lead to.

mod denials;
mod host;
mod repositories;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

pub use host::{Host, Interest};

use super::cache::{DENIALS, GLOBAL, MAX_FOUND, weight};
use super::{CONFIG, gitfile_path};
use crate::policy::Rule;
use crate::policy::files::{
    Glob, PROTECTED_NAME, fold, protected_behind_links, protected_in, resolve,
};

/// A path that is protected because something else leads to it.
pub struct Finding {
    pub path: PathBuf,
    /// The same in one letter case, since some filesystems ignore it.
    pub folded: String,
    pub reach: Reach,
    pub rule: Rule,
    /// It goes along when the folder in which it was found is moved.
    pub travels: bool,
}

/// What a finding protects. None lets a symlink be made at or above its path.
#[derive(PartialEq, Eq)]
pub enum Reach {
    Whole,
    /// What this pattern matches beneath the path.
    Matching(Glob),
    /// All, but that this part can be removed or given another mode, so that the cause can be mended.
    AllBut(PathBuf),
    /// All, but that what is in a `.git` can be removed.
    AllButGit,
    /// Nothing more than that.
    Way,
    /// The same, for the folder that a `.git` file names.
    GitFolder,
}

#[derive(Default)]
pub struct Scan {
    pub found: Vec<Finding>,
    /// Relative values of a global `core.hooksPath`, which apply in every repository.
    pub global_hooks: Vec<PathBuf>,
    /// Folders among its submodules, each of which gets a scan of its own.
    pub submodules: Vec<PathBuf>,
    /// Each change to what was read will be reported.
    pub is_watched: bool,
}

pub struct Scanner<'a> {
    host: &'a Host<'a>,
    folder: &'a Path,
    /// What the scan is cached and watched under.
    key: &'a Path,
    global_hooks: &'a [PathBuf],
    scan: Scan,
    watched: HashSet<(PathBuf, Interest)>,
    saw_hidden: bool,
    /// How much more it may find, by [`weight`]. It has none once it has given up.
    room: Option<usize>,
}

impl<'a> Scanner<'a> {
    pub(super) fn new(
        host: &'a Host<'a>,
        folder: &'a Path,
        global_hooks: &'a [PathBuf],
        room: usize,
    ) -> Self {
        Self {
            host,
            folder,
            key: folder,
            global_hooks,
            scan: Scan {
                is_watched: true,
                ..Scan::default()
            },
            watched: HashSet::new(),
            saw_hidden: false,
            room: Some(room),
        }
    }

    pub(super) fn run(mut self) -> Scan {
        let files = self.host.files;
        if self.folder == Path::new(GLOBAL) {
            self.global_config();
            return self.scan;
        }
        if self.folder == Path::new(DENIALS) {
            self.denials();
            return self.scan;
        }
        let has_names = files.protects_in(self.folder);
        let interest = if has_names {
            Interest::Searched
        } else {
            Interest::Visited
        };
        self.scan.is_watched = (self.host.watch)(self.folder, self.folder, interest);
        if has_names {
            self.names();
            self.hidden_links();
        }
        if let Some(own) = self.own_repository()
            && (files.guards_hooks() || files.guards_config())
        {
            self.submodule_lists(&own);
        }
        self.scan
    }

    /// Scans `folder`, which lies among the submodules of this one.
    pub(super) fn run_for_submodule(mut self, key: &'a Path, folder: &Path) -> Scan {
        self.key = key;
        self.submodule(folder);
        self.scan
    }

    /// What the global configuration and the protected roots' repositories lead to, where finding that took
    /// reading something hidden.
    pub fn hidden(host: &Host<'_>) -> Vec<Finding> {
        let mut global = Scanner::new(host, Path::new(GLOBAL), &[], MAX_FOUND);
        global.global_config();
        let Scan {
            mut found,
            global_hooks,
            ..
        } = global.scan;
        found.retain(|_| global.saw_hidden);
        for top in host.files.protected_roots() {
            let mut scanner = Scanner::new(host, top, &global_hooks, MAX_FOUND);
            scanner.own_repository();
            if scanner.saw_hidden || (global.saw_hidden && !global_hooks.is_empty()) {
                found.extend(scanner.scan.found);
            }
        }
        found
    }

    /// Whether the folder holds what the git folder `own` would take for hooks.
    pub(super) fn has_hooks_of(mut self, own: &Path) -> bool {
        let hooks = self.repository(own).relative_hooks;
        let mut hooks = hooks.iter().chain(self.global_hooks);
        let is_unknown =
            |finding: &Finding| matches!(finding.reach, Reach::AllBut(_) | Reach::AllButGit);
        self.host.files.guards_hooks()
            && (self.scan.found.iter().any(is_unknown)
                || hooks.any(|path| self.status(&self.folder.join(path)).is_ok()))
    }

    fn own_repository(&mut self) -> Option<PathBuf> {
        let own = self.git_folder()?;
        let configured = self.repository(&own);
        self.worktree(self.folder, &configured);
        Some(own)
    }

    fn add(&mut self, path: PathBuf, reach: Reach, rule: &Rule, travels: bool) {
        match self.room.map(|room| room.checked_sub(weight(&path))) {
            Some(Some(left)) => {
                self.room = Some(left);
                self.push(path, reach, rule.clone(), travels);
            }
            _ => self.give_up(self.folder),
        }
    }

    fn push(&mut self, path: PathBuf, reach: Reach, rule: Rule, travels: bool) {
        self.scan.found.push(Finding {
            folded: fold(path.as_os_str()).into_owned(),
            path,
            reach,
            rule,
            travels,
        });
    }

    /// What was not found could be anywhere, so everything is closed.
    fn give_up(&mut self, cause: &Path) {
        if self.room.take().is_some() {
            let why = format!("{} leads to too many files", cause.display());
            self.push(
                "/".into(),
                Reach::AllButGit,
                Rule::entry(CONFIG.key, why),
                false,
            );
        }
    }

    /// What cannot be known to be safe is refused: nothing in the folder changes but `cause`. A top's
    /// hooks may lie outside it, and are promised there too.
    fn close(&mut self, cause: &Path, why: String) {
        self.room = self.room.map(|room| room.saturating_sub(3 * weight(cause)));
        let is_everywhere =
            self.host.files.is_protected_root(self.folder) || self.folder == Path::new(GLOBAL);
        let path = if is_everywhere {
            Path::new("/")
        } else {
            self.folder
        };
        let rule = Rule::entry(CONFIG.key, why);
        self.push(
            path.to_owned(),
            Reach::AllBut(cause.to_owned()),
            rule,
            !is_everywhere,
        );
    }

    fn protect(&mut self, path: &Path, rule: &Rule, is_relative: bool) {
        let route = self.follow(path);
        let is_relative = is_relative && !route.has_absolute_link;
        for path in route.links.into_iter().chain([route.path]) {
            let travels = is_relative && path.starts_with(self.folder);
            self.add(path, Reach::Whole, rule, travels);
        }
        for path in route.turns {
            self.add(path, Reach::Way, rule, true);
        }
    }

    /// Protects whatever `path`, or a symlink inside it, leads to.
    fn links(&mut self, path: &Path, rule: &Rule) {
        let route = self.follow(path);
        if !route.links.is_empty() {
            self.protect(path, rule, true);
        }
        for link in self.links_beneath(&route.path) {
            self.protect(&link, rule, true);
        }
    }

    fn names(&mut self) {
        let files = self.host.files;
        for path in protected_in(self.folder) {
            if path
                .symlink_metadata()
                .is_ok_and(|status| !status.is_file())
            {
                let verdict = files.may_change(&path, self.host.is_old);
                if verdict.rule.key == PROTECTED_NAME {
                    self.links(&path, &verdict.rule);
                }
            }
        }
        // The policy itself follows the links that a protected root had at the first change.
        for path in protected_behind_links(self.folder) {
            let verdict = files.may_change(&path, self.host.is_old);
            let target = resolve(&path).path;
            if verdict.rule.key == PROTECTED_NAME
                && files.may_change(&target, self.host.is_old).allowed
            {
                self.protect(&path, &verdict.rule, true);
            }
        }
    }
}

impl Host<'_> {
    /// The git folder that a `.git` file in `folder` names, unless that depends on who asks.
    pub fn gitfile_target(&self, folder: &Path, content: &[u8]) -> Option<PathBuf> {
        let path = folder.join(gitfile_path(content)?);
        let route = Scanner::new(self, folder, &[], MAX_FOUND).follow(&path);
        (!route.is_personal()).then_some(route.path)
    }
}
