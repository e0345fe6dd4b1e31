//! One look of the survey at one folder.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use config_translator::policy::Rule;
use config_translator::policy::files::{
    FilePolicy, PROTECTED_NAME, links_in, protected_behind_links, protected_in, resolve,
};
use config_translator::policy::git::{self, CONFIG, HOOKS, Lead};

use crate::guard::request::Request;

/// How many folders may lie on the way to one repository's submodules.
const MAX_MODULES: usize = 16_384;

pub struct Finding {
    pub path: PathBuf,
    pub reach: Reach,
    pub rule: Rule,
    /// It goes along when the folder in which it was found is moved.
    pub travels: bool,
}

/// What is counted for remembering a path.
pub fn weight(path: &Path) -> usize {
    path.as_os_str().len() + 128
}

/// What a finding protects. None lets a symlink be made at or above its path.
pub enum Reach {
    Whole,
    /// All, but that this part can be removed or given another mode, so that the cause can be mended.
    AllBut(PathBuf),
    /// All, but that what is in a `.git` can be removed.
    AllButGit,
    /// Nothing more than that.
    Way,
}

pub struct Look<'a, 'b> {
    request: &'a Request<'b>,
    files: &'a FilePolicy,
    folder: &'a Path,
    found: Vec<Finding>,
    /// How much more it may find, by [`weight`]. It has none once it has given up.
    room: Option<usize>,
}

/// What a configuration says about paths in its worktree.
#[derive(Default)]
struct Configured {
    relative_hooks: Vec<PathBuf>,
    worktrees: Vec<PathBuf>,
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

impl<'a, 'b> Look<'a, 'b> {
    pub fn new(request: &'a Request<'b>, folder: &'a Path, room: usize) -> Self {
        Self {
            request,
            files: &request.domain.policy.files,
            folder,
            found: Vec::new(),
            room: Some(room),
        }
    }

    /// What git's global configuration leads to.
    pub fn global(mut self) -> Vec<Finding> {
        let mut hooks = Vec::new();
        for file in git::global_configs(&self.homes()) {
            if self.files.guards_config() && !file.ends_with(".gitconfig") {
                self.protect(&file, &CONFIG, false);
            }
            hooks.extend(self.config(&file).relative_hooks);
        }
        self.request.domain.survey.borrow_mut().global_hooks = hooks;
        self.found
    }

    /// What the folder's repository and its protected names lead to.
    pub fn folder(mut self) -> Vec<Finding> {
        let dot_git = self.folder.join(".git");
        let own = match fs::metadata(&dot_git) {
            Ok(status) if status.is_dir() => Some(resolve(&dot_git).path),
            Ok(_) => self
                .read(&dot_git)
                .and_then(|text| git::gitfile_target(self.folder, &text)),
            Err(_) => Some(self.folder.to_owned())
                .filter(|bare| self.files.is_top(bare) && git::is_git_folder(bare)),
        };
        if self.files.protects_in(self.folder) {
            self.names();
        }
        if let Some(own) = own {
            let configured = self.repository(&own);
            self.worktree(self.folder, &configured);
            if self.files.guards_hooks() || self.files.guards_config() {
                self.submodules(&own);
            }
        }
        self.found
    }

    /// Whether the folder holds what the git folder `own` would take for hooks.
    pub fn has_hooks_of(mut self, own: &Path) -> bool {
        let mut hooks = self.repository(own).relative_hooks;
        hooks.extend_from_slice(&self.request.domain.survey.borrow().global_hooks);
        self.files.guards_hooks()
            && (self.room.is_none()
                || hooks
                    .iter()
                    .any(|path| self.folder.join(path).symlink_metadata().is_ok()))
    }

    fn homes(&self) -> Vec<&'a Path> {
        let mut homes: Vec<_> = self
            .request
            .domain
            .chain()
            .filter_map(|domain| domain.home.as_deref())
            .collect();
        homes.dedup();
        homes
    }

    fn add(&mut self, finding: Finding) {
        match self
            .room
            .map(|room| room.checked_sub(weight(&finding.path)))
        {
            Some(Some(left)) => {
                self.room = Some(left);
                self.found.push(finding);
            }
            _ => self.give_up(self.folder),
        }
    }

    /// What was not found could be anywhere, so everything is closed.
    fn give_up(&mut self, cause: &Path) {
        if self.room.take().is_some() {
            let why = format!("{} leads to too many files", cause.display());
            self.found.push(Finding {
                path: "/".into(),
                reach: Reach::AllButGit,
                rule: Rule::entry(CONFIG.key, why),
                travels: false,
            });
        }
    }

    fn protect(&mut self, path: &Path, rule: &Rule, is_relative: bool) {
        let at = resolve(path);
        let is_relative = is_relative
            && at
                .links
                .iter()
                .all(|link| fs::read_link(link).is_ok_and(|text| text.is_relative()));
        for path in at.links.into_iter().chain([at.path]) {
            let travels = is_relative && path.starts_with(self.folder);
            self.add(Finding {
                path,
                reach: Reach::Whole,
                rule: rule.clone(),
                travels,
            });
        }
    }

    /// Protects whatever `path`, or a symlink inside it, leads to.
    fn links(&mut self, path: &Path, rule: &Rule) {
        for link in links_in(path) {
            self.protect(&link, rule, true);
        }
    }

    fn names(&mut self) {
        for path in protected_in(self.folder).filter(|path| {
            path.symlink_metadata()
                .is_ok_and(|status| !status.is_file())
        }) {
            let verdict = self
                .files
                .may_change(&path, &|bearer| self.request.is_old(bearer));
            if verdict.rule.key == PROTECTED_NAME {
                self.links(&path, &verdict.rule);
            }
        }
        // The policy itself follows the links that a top had when the first change was judged.
        for path in protected_behind_links(self.folder) {
            let is_old = |bearer: &Path| self.request.is_old(bearer);
            let verdict = self.files.may_change(&path, &is_old);
            if verdict.rule.key == PROTECTED_NAME
                && self.files.may_change(&resolve(&path).path, &is_old).allowed
            {
                self.protect(&path, &verdict.rule, true);
            }
        }
    }

    fn repository(&mut self, own: &Path) -> Configured {
        let (hooks, configs) = git::hooks_and_configs(own, |file| self.read(file));
        let mut all = Configured::default();
        for file in configs {
            if self.files.guards_config() && file.is_symlink() {
                self.protect(&file, &CONFIG, true);
            }
            let Configured {
                relative_hooks,
                worktrees,
            } = self.config(&file);
            all.relative_hooks.extend(relative_hooks);
            all.worktrees
                .extend(worktrees.iter().map(|path| own.join(path)));
        }
        if self.files.guards_hooks() {
            self.links(&hooks, &HOOKS);
        }
        all
    }

    fn worktree(&mut self, folder: &Path, configured: &Configured) {
        let global = self.request.domain.survey.borrow().global_hooks.clone();
        for path in configured.relative_hooks.iter().chain(&global) {
            self.hooks(&folder.join(path), true);
        }
    }

    /// The host's git checks a submodule out wherever its `core.worktree` leads.
    fn submodules(&mut self, own: &Path) {
        let linked = entries(&own.join("worktrees"))
            .take(MAX_MODULES)
            .map(|entry| entry.path().join("modules"));
        let (mut pending, mut visited) =
            (linked.chain([own.join("modules")]).collect::<Vec<_>>(), 0);
        while let Some(folder) = pending.pop().filter(|_| self.room.is_some()) {
            visited += 1;
            if visited + pending.len() > MAX_MODULES {
                return self.give_up(own);
            }
            let is_complete = git::is_git_folder(&folder);
            let is_bulk = git::BULK.iter().any(|name| folder.ends_with(name));
            // A submodule's name may have such a part too.
            let is_repository =
                |above: &Path| git::is_git_folder(above) || above.join("config").is_file();
            if is_bulk && !is_complete && folder.parent().is_some_and(is_repository) {
                continue;
            }
            if is_complete || git::is_submodules(&folder) {
                let configured = self.repository(&folder);
                for path in configured.worktrees.iter().map(|path| resolve(path).path) {
                    self.worktree(&path, &configured);
                    self.add(Finding {
                        path,
                        reach: Reach::Way,
                        rule: Rule::entry(CONFIG.key, "core.worktree"),
                        travels: true,
                    });
                }
            }
            let inside =
                entries(&folder).filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            pending.extend(inside.take(MAX_MODULES).map(|entry| entry.path()));
        }
    }

    fn hooks(&mut self, folder: &Path, is_relative: bool) {
        // Elsewhere than at the top husky's may not be there yet, as in a worktree being checked out.
        let is_due = |_: &&Path| self.files.is_top(self.folder) || folder.exists();
        let folder = git::husky_folder(folder).filter(is_due).unwrap_or(folder);
        if self.files.guards_hooks() && self.room.is_some() {
            self.protect(folder, &HOOKS, is_relative);
            self.links(folder, &HOOKS);
        }
    }

    fn config(&mut self, file: &Path) -> Configured {
        let mut configured = Configured::default();
        let leads = git::leads(file, &self.homes(), |file| self.read(file));
        let is_whole = leads.len() < git::MAX_LEADS;
        for lead in leads {
            match lead {
                Lead::Worktree(path) => configured.worktrees.push(path),
                Lead::Hooks(path) if path.is_relative() => configured.relative_hooks.push(path),
                Lead::Hooks(path) => self.hooks(&path, false),
                Lead::Include(path, is_relative) if self.files.guards_config() => {
                    self.protect(&path, &CONFIG, is_relative)
                }
                Lead::Include(..) => {}
            }
        }
        if !is_whole {
            self.give_up(file);
        }
        configured
    }

    /// A workload can close its own files to the guard, by their modes or by a lease, and open them
    /// again later.
    fn read(&mut self, file: &Path) -> Option<Vec<u8>> {
        if self.room == Some(0) {
            self.give_up(self.folder);
        }
        self.room?;
        let error = match git::read_small(file) {
            Ok(bytes) => return Some(bytes),
            Err(error) => error,
        };
        if error.kind() == ErrorKind::WouldBlock {
            self.close(file, format!("{} is leased", file.display()));
        } else if error.kind() == ErrorKind::PermissionDenied
            && self.files.may_read(file).allowed
            && self.files.may_read(&resolve(file).path).allowed
            && self.folder.is_absolute()
        {
            let (closed, status) = file
                .ancestors()
                .find_map(|at| Some((at, at.metadata().ok()?)))?;
            if status.uid() == rustix::process::geteuid().as_raw() {
                self.close(closed, format!("{} cannot be read", closed.display()));
            }
        }
        None
    }

    /// What cannot be known to be safe is refused: nothing in the folder changes but `cause`. A top's
    /// hooks may lie outside it, and are promised there too.
    fn close(&mut self, cause: &Path, why: String) {
        let (reach, rule) = (
            Reach::AllBut(cause.to_owned()),
            Rule::entry(CONFIG.key, why),
        );
        self.room = self.room.map(|room| room.saturating_sub(3 * weight(cause)));
        let is_top = self.files.is_top(self.folder);
        // The global configuration has no folder of its own.
        let path = Path::new("/").join(if is_top { Path::new("") } else { self.folder });
        self.found.push(Finding {
            path,
            reach,
            rule,
            travels: !is_top,
        });
    }
}
