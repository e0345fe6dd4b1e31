//! Recognising git folders on disk. See gitrepository-layout(5).

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::config::{MAX_CONFIG_BYTES, select};
use super::is_dot_git;
use crate::policy::files::{fold, resolve};

/// Whether a folder with the entries that `has` reports is one that git would use, whatever its
/// name. `worktrees` stands in for `HEAD`, since a worktree brings its own.
pub fn is_complete(has: impl Fn(&str) -> bool) -> bool {
    (has("objects") && has("refs") && (has("HEAD") || has("worktrees")))
        || (has("commondir") && has("HEAD"))
}

/// Whether git would use `folder`. One that cannot be inspected counts, since a workload can close the folders above it.
pub fn is_git_folder(folder: &Path) -> bool {
    let absent = |error: io::Error| {
        matches!(
            error.kind(),
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
        )
    };
    is_dot_git(folder)
        || is_complete(|name| !folder.join(name).symlink_metadata().is_err_and(absent))
}

/// The folders of a git folder that can be huge, and that hold no submodule.
pub const BULK: [&str; 6] = ["objects", "refs", "logs", "lfs", "rr-cache", "annex"];

/// Whether `folder` is one of [`BULK`] in a git folder. Elsewhere such a name is part of a submodule's.
pub fn is_bulk(folder: &Path) -> bool {
    is_named(folder, &BULK)
        && (folder.parent())
            .is_some_and(|own| is_complete(|name| own.join(name).symlink_metadata().is_ok()))
}

fn is_named(path: &Path, names: &[&str]) -> bool {
    path.file_name()
        .is_some_and(|name| names.contains(&&*fold(name)))
}

/// Whether `folder` is where git would keep a submodule, whose name may have several parts.
pub fn is_submodules(folder: &Path) -> bool {
    let is_worktree = |at: &Path| common_by_name(at).is_some_and(is_dot_git);
    let list = folder.ancestors().skip(1).position(|at| {
        is_named(at, &["modules"])
            && at
                .parent()
                .is_some_and(|owner| is_dot_git(owner) || is_worktree(owner))
    });
    list.is_some_and(|depth| !folder.ancestors().take(depth + 1).any(is_bulk))
}

/// The git folder in whose `worktrees` the folder `own` lies.
pub(super) fn common_by_name(own: &Path) -> Option<&Path> {
    own.parent()
        .filter(|list| is_named(list, &["worktrees"]))?
        .parent()
}

/// Whether `path` is the `modules` folder of a repository, or where a submodule could be inside it.
pub fn holds_submodules(path: &Path) -> bool {
    is_submodules(&path.join("-"))
}

/// The same, or a folder on the way there: `.git`, its `worktrees`, or one of those.
pub fn leads_to_submodules(path: &Path) -> bool {
    holds_submodules(path)
        || ["modules", "-/modules"]
            .iter()
            .any(|rest| holds_submodules(&path.join(rest)))
}

/// Opens a regular file, without waiting for a lease on it.
pub(super) fn open_regular(path: &Path) -> io::Result<fs::File> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut options = fs::File::options();
    options.read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Reads a regular file of at most [`MAX_CONFIG_BYTES`].
pub fn read_small(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut file = open_regular(path)?.take(MAX_CONFIG_BYTES as u64 + 1);
    match file.read_to_end(&mut bytes)? {
        0..=MAX_CONFIG_BYTES => Ok(bytes),
        _ => Err(io::ErrorKind::FileTooLarge.into()),
    }
}

/// The path in a `.git` file, as it is written.
pub fn gitfile_path(content: &[u8]) -> Option<&Path> {
    content.strip_prefix(b"gitdir: ").map(line_path)
}

/// The one line of a `commondir` or `gitdir` file. git keeps blanks at its end, and stops at a NUL.
pub(super) fn line_path(line: &[u8]) -> &Path {
    let end = line.iter().rposition(|byte| !matches!(byte, b'\r' | b'\n'));
    let mut parts = line[..end.map_or(0, |last| last + 1)].split(|byte| *byte == 0);
    Path::new(OsStr::from_bytes(parts.next().unwrap_or_default()))
}

fn path_in(folder: &Path, line: &[u8]) -> PathBuf {
    resolve(&folder.join(line_path(line))).path
}

/// The git folder that commits made in `cwd` are written to, if it is in a repository.
///
/// Anyone who can write to a folder can put a `.git` file there, so one counts only if the
/// repository that it names points back at it.
pub fn repository_of(cwd: &Path) -> Result<Option<PathBuf>, String> {
    let Some(dot_git) = cwd
        .ancestors()
        .map(|folder| folder.join(".git"))
        .find(|path| path.symlink_metadata().is_ok())
    else {
        return Ok(None);
    };
    let top = dot_git.parent().unwrap_or(cwd);
    if dot_git
        .symlink_metadata()
        .is_ok_and(|status| status.is_dir())
    {
        return Ok(Some(dot_git));
    }
    let forged = || format!("the repository that {dot_git:?} names does not point back at it");
    let content = read_small(&dot_git).map_err(|_| forged())?;
    let folder = resolve(&top.join(gitfile_path(&content).ok_or_else(forged)?)).path;
    let line = |name: &str| Some(path_in(&folder, &read_small(&folder.join(name)).ok()?));
    let own = if let Some(common) = line("commondir") {
        let listed = folder.parent() == Some(&common.join("worktrees"));
        (listed && line("gitdir").as_ref() == Some(&dot_git)).then_some(common)
    } else {
        let entries = read_small(&folder.join("config"))
            .ok()
            .and_then(|config| select(&config, |entry| entry.name == "worktree"));
        let entry = entries
            .into_iter()
            .flatten()
            .rfind(|entry| entry.key() == "core.worktree");
        let worktree = entry.and_then(|entry| Some(path_in(&folder, &entry.value?)));
        (worktree.as_deref() == Some(top)).then_some(folder)
    };
    own.filter(|own| is_complete(|name| own.join(name).exists()))
        .map(Some)
        .ok_or_else(forged)
}
