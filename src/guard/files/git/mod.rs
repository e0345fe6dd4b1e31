//! Judging what git's files say, and the folders that hold them.

mod content;
mod folders;
mod pointers;
mod submodules;

pub(super) use config_translator::policy::git::Judged;
pub(super) use content::{config_rule, content};
pub(super) use submodules::is_symlink_probe;
