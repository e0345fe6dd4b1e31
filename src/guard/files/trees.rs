//! Renaming a folder out of the temporary space. Nothing in there has been judged, so each entry is
//! judged at its new path as it is copied.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use config_translator::policy::files::{Change, fold, protected_name};
use config_translator::policy::git::{COMPLETING, is_complete};
use rustix::fs::{
    FileType, Mode, OFlags, RenameFlags, fchmod, fstat, mkdirat, openat, readlinkat, renameat_with,
    symlinkat,
};
use rustix::io::{Errno, Result};
use srt_sys::copy::{Content, fill};

use super::Keep;
use super::copy::draft_name;
use crate::lookup::{Entry, LISTING, kinds};
use crate::procfs::path_to;
use crate::request::Request;

const MAX_DEPTH: usize = 64;
/// A git folder is judged as it comes together, so `mv` has to copy it step by step.
const GITS: [&str; 2] = [".git", "commondir"];

fn remove(folder: &OwnedFd, name: impl AsRef<Path>) {
    let _ = srt_workspace::remove_tree(&Path::new(&path_to(folder.as_fd())).join(name));
}

impl Request<'_> {
    pub(super) fn move_tree_out(
        &mut self,
        from: &Entry,
        to: &Entry,
        flags: RenameFlags,
    ) -> Result<()> {
        let (draft, mut copied) = (draft_name()?, HashSet::new());
        self.has_written = true;
        let moved = self
            .copy_folder(
                (&from.folder, from.name.as_ref()),
                (&to.folder, draft.as_ref()),
                &to.path,
                0,
                &mut copied,
            )
            .and_then(|()| match self.writers_of(&copied)?.is_empty() {
                true => renameat_with(&to.folder, &draft, &to.folder, to.spelled(), flags),
                false => Err(Errno::XDEV),
            });
        moved
            .inspect(|()| remove(&from.folder, &from.name))
            .inspect_err(|_| remove(&to.folder, &draft))
    }

    /// `path` is where the folder is going to be. `copied` gets each file's inode.
    fn copy_folder(
        &mut self,
        from: (&OwnedFd, &Path),
        to: (&OwnedFd, &Path),
        path: &Path,
        depth: usize,
        copied: &mut HashSet<u64>,
    ) -> Result<()> {
        let source = openat(from.0, from.1, LISTING, Mode::empty())?;
        mkdirat(to.0, to.1, Mode::RWXU)?;
        let folder = openat(to.0, to.1, LISTING, Mode::empty())?;
        let mut parts = Vec::new();
        for listed in kinds(source.as_fd())? {
            let (name, kind) = listed?;
            let (path, name) = (path.join(&name), Path::new(&name));
            parts.extend(
                COMPLETING
                    .iter()
                    .filter(|part| **part == fold(name.as_os_str())),
            );
            if depth == MAX_DEPTH
                || is_complete(|part| {
                    parts
                        .iter()
                        .any(|own: &&str| own.eq_ignore_ascii_case(part))
                })
                || GITS.contains(&&*fold(name.as_os_str()))
                || self.permit(&path, Change::Arrive(kind))?.is_some()
            {
                return Err(Errno::XDEV);
            }
            self.keep(&path, Keep::State)?;
            match kind {
                FileType::Directory => {
                    self.copy_folder((&source, name), (&folder, name), &path, depth + 1, copied)?
                }
                FileType::Symlink => {
                    symlinkat(readlinkat(&source, name, Vec::new())?, &folder, name)?
                }
                FileType::RegularFile => {
                    let file = File::from(openat(
                        &source,
                        name,
                        OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC,
                        Mode::empty(),
                    )?);
                    let copy = openat(
                        &folder,
                        name,
                        OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
                        Mode::empty(),
                    )?;
                    copied.insert(fstat(&file)?.st_ino);
                    fill(&copy.into(), &file, Content::Spare)?;
                }
                _ => return Err(Errno::XDEV),
            }
            if protected_name(&path).is_some() {
                self.remember_made(folder.as_fd(), name);
            }
        }
        fchmod(&folder, Mode::from_raw_mode(fstat(&source)?.st_mode))
    }
}
