//! Renames and hard links, which can bring a protected name into being or carry a file out from
//! under its rule.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use config_translator::policy::Rule;
use config_translator::policy::files::{Layer, UNLISTED, key};
use config_translator::policy::git::is_dot_git;
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, RenameFlags, Stat, openat, renameat_with, unlinkat,
};
use rustix::io::{Errno, Result};

use super::git::Judged;
use super::{Change, Keep};
use crate::calls::At;
use crate::lookup::{Entry, LISTING, kind, kinds, peek, same_file};
use crate::procfs::HANDLE;
use crate::request::{DONE, Reply, Request};

/// How deep a renamed folder is searched for what a rule names.
const MAX_DEPTH: usize = 256;

impl Request<'_> {
    pub(crate) fn link(&mut self, from: At, to: At, flags: u32) -> Result<Reply> {
        let flags = AtFlags::from_bits_retain(flags);
        if !(AtFlags::SYMLINK_FOLLOW | AtFlags::EMPTY_PATH).contains(flags) {
            return Err(Errno::INVAL);
        }
        let follow = if flags.contains(AtFlags::SYMLINK_FOLLOW) {
            AtFlags::empty()
        } else {
            AtFlags::SYMLINK_NOFOLLOW
        };
        let text = self.caller.read_path(from.path)?;
        let source = self.object(from.fd, &text, follow | (flags & AtFlags::EMPTY_PATH))?;
        let entry = self.vacancy_at(to)?;
        let files = &self.domain.policy.files;
        let is_copied = self.is_temporary(&source.status)
            && !self.is_temporary(&rustix::fs::fstat(&entry.folder)?);
        match &source.path {
            // The kernel gives a name only to a file that never had one.
            None if source.status.st_nlink == 0 => {}
            // As between two mounts. Tools that link from a cache then copy instead.
            None => return Err(Errno::XDEV),
            Some(path)
                if (files.crosses_private(path, &entry.path) && !is_copied) || {
                    let verdict = files.may_change(path, &|_| false);
                    verdict.rule == UNLISTED && !self.opens_as_scratch(path, &verdict)
                } =>
            {
                return Err(Errno::XDEV);
            }
            Some(path) => {
                self.permit(path, Change::Alias)?;
                self.permit_socket_move(&source.status, path, &entry.path)?;
            }
        }
        let judged = self.permit_entry(&entry, Change::Arrive(kind(&source.status)))?;
        // The file can now be written under another name.
        source
            .path
            .iter()
            .try_for_each(|path| self.keep(path, Keep::State))?;
        self.keep(&entry.path, Keep::State)?;
        self.has_written = judged.is_some();
        self.confirm()?;
        match judged {
            Some(judged) => self.install(source.fd.as_fd(), &entry, judged)?,
            None if is_copied => self.copy_out(&source, &entry, RenameFlags::NOREPLACE)?,
            None => {
                let link = |file: &OwnedFd, folder: &OwnedFd| {
                    self.state
                        .procfs
                        .link(file.as_fd(), folder, &entry.spelled())
                };
                match (link(&source.fd, &entry.folder), &source.path) {
                    (Err(Errno::XDEV), Some(path)) => link(
                        &self.beyond_mounts(&source.fd, path, HANDLE | OFlags::NOFOLLOW)?,
                        &self.folder_beyond_mounts(&entry)?,
                    )?,
                    (done, _) => done?,
                }
            }
        }
        if judged.is_none() && !is_copied {
            self.note_linked(&source);
        }
        self.note_made(&entry);
        Ok(DONE)
    }

    pub(crate) fn rename(&mut self, from: At, to: At, flags: u32) -> Result<Reply> {
        let flags = RenameFlags::from_bits_retain(flags);
        let exchanges = flags.contains(RenameFlags::EXCHANGE);
        if (exchanges && flags != RenameFlags::EXCHANGE) || flags.bits() > 7 {
            return Err(Errno::INVAL);
        }
        let ((from, moved), (to, replaced)) = (self.entry_at(from)?, self.entry_at(to)?);

        if [&from, &to]
            .iter()
            .any(|entry| entry.name == "." || entry.name == "..")
        {
            // It always fails, and the kernel knows how.
            return renameat_with(
                &from.folder,
                from.spelled(),
                &to.folder,
                to.spelled(),
                flags,
            )
            .map(|()| DONE);
        }

        let moved = moved.ok_or(Errno::NOENT)?;
        // The temporary space is another filesystem, and only what was judged may leave it.
        let is_copied = self.is_temporary(&moved)
            && !exchanges
            && !self.is_temporary(&rustix::fs::fstat(&to.folder)?);
        match &replaced {
            Some(_) if flags.contains(RenameFlags::NOREPLACE) => return Err(Errno::EXIST),
            None if exchanges => return Err(Errno::NOENT),
            _ if !is_copied
                && self
                    .domain
                    .policy
                    .files
                    .crosses_private(&from.path, &to.path) =>
            {
                return Err(Errno::XDEV);
            }
            _ => {}
        }
        if exchanges
            && [&from, &to]
                .iter()
                .any(|entry| self.has_copies_beneath(&entry.path))
        {
            return Err(Errno::BUSY);
        }
        let judged = self.permit_move(&from, &to, &moved)?;
        let back = replaced
            .filter(|_| exchanges)
            .map(|other| self.permit_move(&to, &from, &other));
        let judged_back = back.transpose()?.flatten();
        let is_itself = replaced.is_some_and(|other| same_file(&other, &moved));
        if is_copied {
            self.keep(&to.path, Keep::State)?;
        } else {
            self.keep_moved(&from.path, &to.path)?;
        }
        if exchanges {
            self.keep_moved(&to.path, &from.path)?;
        } else if replaced.is_some() && !is_itself {
            self.keep(&to.path, Keep::File)?;
        }
        if judged.is_some() {
            self.keep(&from.path, Keep::File)?;
            self.has_written = true;
        }
        self.confirm()?;
        match judged {
            None if is_copied && kind(&moved) == FileType::Directory => {
                self.move_tree_out(&from, &to, flags)?
            }
            None if is_copied => {
                self.copy_out(&Self::object_at(&from)?, &to, flags)?;
                unlinkat(&from.folder, &from.name, AtFlags::empty())?;
            }
            None if replaced.is_some() && !exchanges && !is_itself => {
                self.unlinking(&to, |request| request.rename_across(&from, &to, flags))?
            }
            None if judged_back.is_none() => self.rename_across(&from, &to, flags)?,
            Some(judged) if !exchanges && !is_itself => {
                self.install(Self::object_at(&from)?.fd.as_fd(), &to, judged)?;
                unlinkat(&from.folder, &from.name, AtFlags::empty())?;
            }
            _ => return Err(Errno::ACCESS),
        }
        for entry in [Some(&to), exchanges.then_some(&from)]
            .into_iter()
            .flatten()
        {
            // A git folder keeps its age, whatever it was called in between.
            if !is_dot_git(&entry.path) || judged.is_some() {
                self.note_made(entry);
            }
        }
        if exchanges || kind(&moved) == FileType::Directory {
            self.move_copies(&from.path, &to.path);
            self.update_caches(|cache| {
                cache.note_move(&from.path, &to.path);
                if exchanges {
                    cache.note_move(&to.path, &from.path);
                }
                if let Some(worktree) = to.path.parent().filter(|_| is_dot_git(&to.path)) {
                    cache.rescan(worktree);
                }
            });
        }
        Ok(DONE)
    }

    fn permit_move(&mut self, from: &Entry, to: &Entry, moved: &Stat) -> Result<Option<Judged>> {
        self.permit_entry(from, Change::Leave)?;
        self.permit_moving_copies(&from.path)?;
        self.permit_socket_move(moved, &from.path, &to.path)?;
        let judged = self.permit_entry(to, Change::Arrive(kind(moved)))?;
        if kind(moved) == FileType::Directory
            && !self.domain.policy.files.is_private(&to.path)
            && !self.is_scratch(&to.path)
        {
            self.inspecting(|request| {
                request.permit_carrying(
                    from.folder.as_fd(),
                    Path::new(&from.name),
                    (&from.path, &to.path),
                    1,
                )?;
                request.vet_carried((&from.path, &to.path), FileType::Directory, 0)?;
                request.vet_if_moved(from, to)
            })?;
        }
        Ok(judged)
    }

    /// A host's socket must not get a name that `allowUnixSockets` lists.
    fn permit_socket_move(&self, moved: &Stat, from: &Path, to: &Path) -> Result<()> {
        let opens = |layer: &Layer| {
            layer.may_connect_unix(to).allowed && !layer.may_connect_unix(from).allowed
        };
        let is_foreign =
            kind(moved) == FileType::Socket && !self.holders_of(moved).contains(&self.domain.id);
        if is_foreign && self.domain.policy.files.layers().iter().any(opens) {
            return Err(self.refuse(from, Rule::bare(key::SOCKETS)));
        }
        Ok(())
    }

    /// Judges what is inside the folder `name`, wherever a rule could name it before or after.
    fn permit_carrying(
        &mut self,
        above: BorrowedFd<'_>,
        name: &Path,
        (from, to): (&Path, &Path),
        depth: usize,
    ) -> Result<()> {
        self.scan_around(&from.join("*"))?;
        let watched = |path: &Path| {
            self.domain.policy.files.watches_beneath(path)
                || self.domain.git_paths().has_beneath(path)
        };
        if !watched(from) && !watched(to) {
            return Ok(());
        }
        if depth > MAX_DEPTH {
            return Err(Errno::ACCESS);
        }
        let folder = openat(above, name, LISTING, Mode::empty())?;
        for listed in kinds(folder.as_fd())? {
            let (name, found) = listed?;
            let (from, to) = (from.join(&name), to.join(&name));
            self.permit(&from, Change::CarriedFrom(depth))?;
            self.permit(&to, Change::CarriedTo(found))?;
            self.vet_carried((&from, &to), found, depth)?;
            if found == FileType::Socket
                && let Some(status) = peek(&folder, &name)?
            {
                self.permit_socket_move(&status, &from, &to)?;
            } else if found == FileType::Directory {
                self.permit_carrying(folder.as_fd(), Path::new(&name), (&from, &to), depth + 1)?;
            }
        }
        Ok(())
    }
}
