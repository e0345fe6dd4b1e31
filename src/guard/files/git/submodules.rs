//! Keeping hooks from being put in wait for a submodule that is not checked out yet.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use config_translator::policy::files::fold;
use config_translator::policy::git::{self, BULK, COMPLETING, HOOKS, is_complete};
use rustix::fs::{FileType, Mode, OFlags, fstat, openat};
use rustix::io::Result;

use super::content::{content, replace};
use super::folders::{MAX_DEPTH, has};
use crate::lookup::{Entry, LISTING, kinds};
use crate::procfs::HANDLE;
use crate::request::Request;

/// Whether this is the symlink by which `git init` tests a submodule's filesystem. Were it left
/// there, it would lead only to a sibling, which is guarded as any submodule's place is.
pub fn is_symlink_probe(path: &Path, target: &[u8]) -> bool {
    let name = path.file_name().map_or(&[][..], OsStr::as_bytes);
    target == b"testing"
        && matches!(name, [b't', random @ ..] if random.len() == 6)
        && path.parent().is_some_and(git::is_submodules)
}

/// Whether each line starts as a ref's or a log's does, and so none opens a section of a config.
fn is_ref_or_log(bytes: &[u8]) -> bool {
    let has_id = |line: &[u8]| {
        line.get(..40)
            .is_some_and(|id| id.iter().all(u8::is_ascii_hexdigit))
    };
    let mut lines = bytes.split(|byte| *byte == b'\n');
    lines.all(|line| line.is_empty() || line.starts_with(b"ref: ") || has_id(line))
}

impl Request<'_> {
    /// Names are free in a submodule's `refs` or `logs`, since a branch may be called `config`. Once
    /// the folder around them is no repository, git could take them for the place of another
    /// submodule. So they are judged when `entry`, which makes it one, goes.
    pub(in crate::files) fn vet_if_dismantled(&mut self, entry: &Entry) -> Result<()> {
        let (name, folder) = (fold(&entry.name), entry.folder.as_fd());
        let Some(path) = entry.path.parent().filter(|_| COMPLETING.contains(&&*name)) else {
            return Ok(());
        };
        if !self.domain.policy.files.guards_git(path)
            || !git::holds_submodules(path)
            || !is_complete(|part| has(folder, part))
            || is_complete(|part| !part.eq_ignore_ascii_case(&name) && has(folder, part))
        {
            return Ok(());
        }
        self.inspecting(|request| {
            let mut present = BULK.into_iter().filter(|name| has(folder, name));
            present.try_for_each(|name| request.vet_bulk(folder, &path.join(name), 0))
        })
    }

    fn vet_bulk(&self, above: BorrowedFd<'_>, path: &Path, depth: usize) -> Result<()> {
        let own = path.file_name().unwrap_or_default();
        let opened = openat(above, own, LISTING | OFlags::NOFOLLOW, Mode::empty()).ok();
        let folder = opened.filter(|_| depth <= MAX_DEPTH);
        let folder = folder.ok_or_else(|| self.refuse(path, HOOKS))?;
        let mut guarded = Vec::new();
        for listed in kinds(folder.as_fd())? {
            let (name, kind) = listed?;
            let is_guarded =
                fold(own) == "hooks" || matches!(&*fold(&name), "config" | "config.worktree");
            match kind {
                FileType::Directory => {
                    self.vet_bulk(folder.as_fd(), &path.join(name), depth + 1)?
                }
                FileType::RegularFile if is_guarded => guarded.push(name),
                FileType::RegularFile if fold(&name) != "commondir" => {}
                _ => return Err(self.refuse(&path.join(name), HOOKS)),
            }
        }
        for name in guarded {
            let file = openat(&folder, &name, HANDLE | OFlags::NOFOLLOW, Mode::empty())?;
            let bytes = content(file.as_fd())?;
            if !is_ref_or_log(&bytes) || fstat(&file)?.st_mode & 0o111 != 0 {
                return Err(self.refuse(&path.join(name), HOOKS));
            }
            self.confirm()?;
            replace(folder.as_fd(), &name, &bytes, file.as_fd())?;
        }
        Ok(())
    }
}
