//! The files through which a repository makes git run a program.

mod cache;
mod concealed;
mod config;
mod edit;
mod environment;
mod keys;
mod references;
mod repository;
mod rules;
mod scanner;
mod split;
mod url;

use std::path::Path;

pub use cache::{PathCache, weight};
pub use concealed::{Concealment, pattern};
pub use config::{Entry, MAX_CONFIG_BYTES, parse};
pub use edit::{Needs, judge_change};
pub use environment::GitEnvironment;
pub use keys::Scope;
pub use repository::{
    BULK, gitfile_path, holds_submodules, is_complete, is_git_folder, is_submodules,
    leads_to_submodules, read_small, repository_of,
};
pub use rules::{COMPLETING, Judged};
pub use scanner::{Host, Interest};
pub(super) use scanner::{Reach, Scanner};
pub use split::with_keys_of;
pub use url::remote_host;

use super::Rule;
use super::files::fold;

/// The built-in rule for hooks, and for the folder that `core.hooksPath` names.
pub const HOOKS: Rule = Rule::bare("git hooks");
/// The built-in rule for configuration, and for the files that say where it is.
pub const CONFIG: Rule = Rule::bare("git config");

/// The folders that are guarded as hooks. The last two are older ways to name a remote, which would
/// get round the rule on URLs.
pub const HOOK_FOLDERS: [&str; 3] = ["hooks", "remotes", "branches"];

/// A guarded part of a git folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The `hooks` folder itself.
    Hooks,
    /// Anything in it but a sample.
    Hook,
    /// `config` or `config.worktree`.
    Config,
    /// `commondir`, which says whose hooks and configuration a worktree uses.
    CommonDir,
}

impl Part {
    /// The git folder that `path` is a guarded part of.
    pub fn of(path: &Path) -> Option<(&Path, Self)> {
        let own = fold(path.file_name()?);
        path.ancestors().enumerate().find_map(|(depth, at)| {
            let name = fold(at.file_name()?);
            let part = match (&*name, depth) {
                (name, 0) if HOOK_FOLDERS.contains(&name) => Self::Hooks,
                ("hooks", 1) if own.ends_with(".sample") => return None,
                (name, _) if HOOK_FOLDERS.contains(&name) => Self::Hook,
                ("config" | "config.worktree", 0) => Self::Config,
                ("commondir", 0) => Self::CommonDir,
                _ => return None,
            };
            // git would fill a submodule's folder around whatever it found there. But `hooks` may
            // be the name of a submodule too, so only what could be a hook is kept out.
            let could_run = name == "hooks"
                && depth == 1
                && (own == "update" || own.contains('-'))
                && !own.starts_with("packed-refs");
            let counts_early = part != Self::Hook || could_run;
            let folder = at.parent()?;
            (is_git_folder(folder) || (counts_early && is_submodules(folder)))
                .then_some((folder, part))
        })
    }
}

/// Whether `path` is named `.git`.
pub fn is_dot_git(path: &Path) -> bool {
    path.file_name().is_some_and(|name| fold(name) == ".git")
}

/// Refuses a write to the workspace's repository, where that lies outside it.
pub const REPOSITORY: super::Rule = super::Rule::bare("git.allowRepository");
/// The key of the rule that refuses a remote on a host that may not be reached. Its entry is the host.
pub const REMOTE: &str = "git remote";
pub use references::{Reference, husky_folder};
