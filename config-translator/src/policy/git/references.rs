//! Config references: the other files and folders that a configuration makes git use.

use std::ffi::OsStr;
use std::io::{self, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::config::{self, Entry};
use super::repository::open_regular;

/// For one configuration with all that it includes.
pub const MAX_REFERENCES: usize = 1024;
/// It bounds only the time that a scan takes.
pub const MAX_SCANNED_MIB: u64 = 64;
/// `PATH_MAX`. git could not open a longer one.
const MAX_PATH_BYTES: usize = 4096;

/// What a configuration uses a path for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference {
    /// `core.hooksPath`. A relative one starts at the worktree.
    Hooks,
    /// `core.worktree`. A relative one starts at the git folder.
    Worktree,
    /// `include.path`, whatever its condition. A relative one starts at the including file.
    Include,
    /// `init.templateDir`, whose hooks and configuration each new repository gets.
    Template,
}

impl Reference {
    /// With the path as it is written. An entry under a broken header could be in any section.
    pub fn of(entry: &Entry) -> Option<(Self, PathBuf)> {
        let reference = match (entry.section.as_str(), entry.name.as_str()) {
            ("core" | "", "hookspath") => Self::Hooks,
            ("core" | "", "worktree") => Self::Worktree,
            ("include" | "includeif" | "", "path") => Self::Include,
            ("init" | "", "templatedir") => Self::Template,
            _ => return None,
        };
        let value = entry.value.as_deref()?;
        let value = value.strip_prefix(b":(optional)").unwrap_or(value);
        let is_path = (1..MAX_PATH_BYTES).contains(&value.len());
        is_path.then(|| (reference, OsStr::from_bytes(value).into()))
    }
}

/// What `file` itself names, up to [`MAX_REFERENCES`]. A malformed line takes nothing else away.
pub fn references_in(file: &Path) -> io::Result<Vec<(Reference, PathBuf)>> {
    let file = open_regular(file)?;
    if file.metadata()?.len() > MAX_SCANNED_MIB << 20 {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let (mut found, mut failure) = (Vec::new(), None);
    let bytes = BufReader::new(file.take(MAX_SCANNED_MIB << 20)).bytes();
    let bytes = bytes.map_while(|byte| byte.map_err(|error| failure = Some(error)).ok());
    config::read(bytes.fuse(), |entry| {
        if found.len() < MAX_REFERENCES {
            found.extend(Reference::of(entry));
        }
    });
    failure.map_or(Ok(found), Err)
}

/// husky's generated hooks run the files of the same name one folder up.
pub fn husky_folder(hooks: &Path) -> Option<&Path> {
    hooks.parent().filter(|_| hooks.ends_with(".husky/_"))
}
