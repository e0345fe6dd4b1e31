//! Each call, as it is performed on a private copy.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use config_translator::policy::Verdict;
use config_translator::policy::files::Change;
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, RenameFlags, chmod, fstat, mkdirat, openat, renameat_with,
    symlinkat, unlinkat,
};
use rustix::io::{Errno, Result};
use srt_protocol::events::Operation;
use srt_sys::seccomp::AddFdOptions;
use srt_workspace::history::Name;

use super::{Copy, HELD, ToKeeper};
use crate::calls::{At, Attribute, Call, Subject};
use crate::files::Keep;
use crate::files::git::content;
use crate::lookup::{End, Entry, FOLDER, Object, kind, names, peek};
use crate::procfs::{HANDLE, path_to};
use crate::request::{DONE, Reply, Request};

impl Request<'_> {
    /// Has a second go at a call that has failed with `errno`, and reports the refusal if that stands.
    pub(crate) fn perform_held(&mut self, call: Call, errno: Errno) -> Result<Reply> {
        let refusal = self.unreported.take();
        // A removed file's copy is still there.
        let has_removed = || {
            self.state
                .files
                .keeper
                .iter()
                .flat_map(|keeper| &keeper.shown)
                .any(|shown| shown.is_removed)
        };
        if refusal.is_none() && !(errno == Errno::EXIST && has_removed()) {
            return Err(errno);
        }
        self.unreported
            .set(Some(refusal.unwrap_or((Default::default(), HELD))));
        self.is_holding = true;
        let reply = match call {
            Call::Open { at, flags, mode } => self.open_copy(
                at,
                OFlags::from_bits_retain(flags),
                Mode::from_raw_mode(mode),
            ),
            Call::OpenHow { at, how, .. } => self.caller.read(how, 16).and_then(|bytes| {
                let [flags, _, mode, _] =
                    std::array::from_fn(|at| u32::from_ne_bytes(bytes.as_chunks().0[at]));
                self.open_copy(
                    at,
                    OFlags::from_bits_retain(flags),
                    Mode::from_raw_mode(mode),
                )
            }),
            Call::MakeFolder { at, mode } => {
                self.make_folder_in_copy(at, Mode::from_raw_mode(mode))
            }
            Call::Symlink { target, at } => self.symlink_in_copy(target, at),
            Call::Remove { at, flags } => {
                self.remove_from_copy(at, AtFlags::from_bits_retain(flags))
            }
            Call::Rename { from, to, flags } => {
                self.rename_into_copy(from, to, RenameFlags::from_bits_retain(flags))
            }
            Call::Link { from, to, .. } => self.link_into_copy(from, to),
            Call::Change(subject, attribute) => self.change_copy(subject, attribute),
            _ => Err(errno),
        };
        match self.unreported.take().filter(|_| reply.is_err()) {
            Some((path, rule)) => {
                if rule != HELD {
                    self.report(Operation::FileWrite, &path, &Verdict::deny(rule));
                }
                Err(errno)
            }
            None => reply,
        }
    }

    fn hold_for(&mut self, entry: &Entry, change: Change) -> Result<Copy> {
        if entry.name == "." || entry.name == ".." {
            return Err(Errno::ACCESS);
        }
        let is_free = self.is_held(&entry.path) && self.is_free_on_host(&entry.path, change)?;
        self.hold(
            &entry.path,
            change == Change::Make(FileType::Directory),
            is_free,
        )
    }

    /// Refuses `what` at a protected path, for which a copy could not stand in.
    fn cannot_hold(&self, path: &std::path::Path, what: &str) -> Errno {
        let earlier = self.unreported.take().filter(|(_, rule)| *rule != HELD);
        let is_ours = self.is_held(path).then(|| {
            (
                path.to_owned(),
                config_translator::policy::Rule::entry(
                    "it is protected, and this cannot be held",
                    what,
                ),
            )
        });
        self.unreported
            .set(earlier.or(is_ours).or(Some((path.to_owned(), HELD))));
        Errno::ACCESS
    }

    /// Gives a removed file the mode of a new one.
    fn revive(&mut self, copy: &Copy, mode: Mode) -> Result<()> {
        let umask =
            u32::from_str_radix(self.status()?.field("Umask"), 8).map_err(|_| Errno::SRCH)?;
        chmod(
            path_to(copy.handle.as_fd()),
            mode.difference(Mode::from_raw_mode(umask)),
        )?;
        self.ask_keeper(&copy.root, &ToKeeper::Revive(Name(copy.root.clone())), &[])
            .map(drop)
    }

    fn open_copy(&mut self, at: At, flags: OFlags, mode: Mode) -> Result<Reply> {
        let text = self.caller.read_path(at.path)?;
        let mut entry = self.entry(at.fd, &text)?;
        let is_exclusive = flags.contains(OFlags::CREATE | OFlags::EXCL);
        if !is_exclusive && !flags.contains(OFlags::NOFOLLOW) {
            let End::Entry(end, _) = self.follow(entry)? else {
                return Err(Errno::ACCESS);
            };
            entry = end;
        }
        if flags.intersects(OFlags::DIRECTORY) || entry.slash {
            return Err(Errno::ACCESS);
        }
        let copy = self.hold_for(&entry, Change::Write)?;
        let ours = flags | OFlags::CLOEXEC | OFlags::NOCTTY;
        let opened = if copy.is_root() {
            match copy.is_removed {
                true if !flags.contains(OFlags::CREATE) => return Err(Errno::NOENT),
                true => chmod(path_to(copy.handle.as_fd()), Mode::RUSR | Mode::WUSR)?,
                false if is_exclusive => return Err(Errno::EXIST),
                false => {}
            }
            let opened = rustix::fs::open(
                path_to(copy.handle.as_fd()),
                ours.difference(OFlags::CREATE | OFlags::EXCL | OFlags::NOFOLLOW),
                Mode::empty(),
            )?;
            if copy.is_removed {
                self.revive(&copy, mode)?;
            }
            opened
        } else {
            let entry = copy.entry(&entry)?;
            self.confirm_with_umask()?;
            openat(&entry.folder, &entry.name, ours | OFlags::NOFOLLOW, mode)?
        };
        Ok(Reply::File(
            opened,
            AddFdOptions::new(flags.contains(OFlags::CLOEXEC)),
        ))
    }

    fn make_folder_in_copy(&mut self, at: At, mode: Mode) -> Result<Reply> {
        let entry = self.vacancy_at(at)?;
        let copy = self.hold_for(&entry, Change::Make(FileType::Directory))?;
        if !copy.is_root() {
            let entry = copy.entry(&entry)?;
            self.confirm_with_umask()?;
            mkdirat(&entry.folder, &entry.name, mode)?;
        }
        Ok(DONE)
    }

    fn symlink_in_copy(&mut self, target: u64, at: At) -> Result<Reply> {
        let (target, (entry, _)) = (self.caller.read_path(target)?, self.entry_at(at)?);
        // The root itself has to be something that can be mounted.
        let is_inside = self.is_held(&entry.path)
            || self
                .ask(|host, cache| host.held_root(cache, &entry.path))
                .is_some_and(|(root, _)| root != entry.path);
        if !is_inside
            || self
                .shown_at(&entry.path)
                .is_some_and(|shown| shown.root.0 == entry.path)
        {
            return Err(self.cannot_hold(&entry.path, "a symlink"));
        }
        let entry = self
            .hold_for(&entry, Change::Make(FileType::Symlink))?
            .entry(&entry)?;
        symlinkat(target, &entry.folder, entry.spelled()).map(|()| DONE)
    }

    fn remove_from_copy(&mut self, at: At, flags: AtFlags) -> Result<Reply> {
        let (entry, status) = self.entry_at(at)?;
        let is_folder = kind(&status.ok_or(Errno::NOENT)?) == FileType::Directory;
        if entry.name == "."
            || entry.name == ".."
            || is_folder != flags.contains(AtFlags::REMOVEDIR)
        {
            self.unreported.take();
            return Err(if is_folder {
                Errno::ISDIR
            } else {
                Errno::NOTDIR
            });
        }
        let is_held = self.is_held(&entry.path);
        let on_host = is_held && self.is_free_on_host(&entry.path, Change::Remove)?;
        let hosts = entry
            .path
            .parent()
            .and_then(|folder| self.on_host(folder, FOLDER).ok());
        let real = hosts
            .as_ref()
            .and_then(|folder| peek(folder, &entry.name).ok()?);
        // What is there for a mount alone is empty.
        let is_users = real.is_some_and(|real| is_folder || real.st_size > 0);
        let copy = self.hold(&entry.path, is_folder, on_host || (is_held && !is_users))?;
        if on_host && real.is_some() {
            self.keep(&entry.path, Keep::File)?;
        }
        if !copy.is_root() {
            let own = copy.entry(&entry)?;
            unlinkat(&own.folder, own.spelled(), flags)?;
            hosts
                .filter(|_| on_host)
                .inspect(|folder| _ = unlinkat(folder, &entry.name, flags));
            return Ok(DONE);
        }

        if is_folder
            && names(copy.open("".as_ref(), OFlags::DIRECTORY | OFlags::CLOEXEC)?)?
                .next()
                .is_some()
        {
            return Err(Errno::NOTEMPTY);
        }
        self.ask_keeper(
            &entry.path,
            &ToKeeper::Remove {
                root: Name(copy.root),
                on_host,
            },
            &[],
        )
        .map(|_| DONE)
    }

    /// Gives `to` the content and mode of a file that is not held.
    fn copy_in(&mut self, source: &Object, to: &Entry, flags: RenameFlags) -> Result<()> {
        if kind(&source.status) != FileType::RegularFile || flags.contains(RenameFlags::EXCHANGE) {
            return Err(Errno::XDEV);
        }
        let split = self.split_config(source, to)?;
        let copy = self.hold(
            &to.path,
            false,
            split.as_ref().is_some_and(|split| split.is_harmless),
        )?;
        if !copy.is_root() {
            return self.copy_out(source, &copy.entry(to)?, flags);
        }
        if flags.contains(RenameFlags::NOREPLACE) && !copy.is_removed {
            return Err(Errno::EXIST);
        }
        let path = path_to(copy.handle.as_fd());
        let bytes = match &split {
            Some(split) => split.whole.clone(),
            None => content(source.fd.as_fd())?,
        };
        chmod(&path, Mode::RUSR | Mode::WUSR)?;
        // In place, since other sandboxes have it mounted.
        let file = File::from(rustix::fs::open(
            &path,
            OFlags::WRONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )?);
        file.write_all_at(&bytes, 0)
            .and_then(|()| file.set_len(bytes.len() as u64))
            .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
        chmod(&path, Mode::from_raw_mode(source.status.st_mode))?;
        if copy.is_removed {
            self.ask_keeper(&to.path, &ToKeeper::Revive(Name(copy.root)), &[])?;
        }
        split
            .and_then(|split| split.for_host)
            .map_or(Ok(()), |bytes| self.write_through(&to.path, &bytes))
    }

    fn rename_into_copy(&mut self, from: At, to: At, flags: RenameFlags) -> Result<Reply> {
        let ((from, moved), (to, _)) = (self.entry_at(from)?, self.entry_at(to)?);
        let found = kind(&moved.ok_or(Errno::NOENT)?);
        if self.is_held(&from.path) || !self.is_free_on_host(&from.path, Change::Leave)? {
            let source = self.hold_for(&from, Change::Leave)?;
            let layers = self.domain.policy.files.layers();
            let carries_denied = found == FileType::Directory
                && [&from, &to].iter().any(|end| {
                    layers.iter().any(|layer| {
                        layer
                            .deny_write
                            .beneath(&end.path)
                            .or(layer.deny_read.beneath(&end.path))
                            .is_some()
                    })
                });
            if source.is_root() {
                return Err(self.cannot_hold(&from.path, "a rename"));
            }
            if !to.path.starts_with(&source.root) || carries_denied {
                // `mv` and the like then copy and remove, and each of those calls is judged.
                return Err(Errno::XDEV);
            }
            let (from, to) = (
                source.entry(&from)?,
                self.hold_for(&to, Change::Arrive(found))?.entry(&to)?,
            );
            return renameat_with(
                &from.folder,
                from.spelled(),
                &to.folder,
                to.spelled(),
                flags,
            )
            .map(|()| DONE);
        }
        self.permit_entry(&from, Change::Leave)?;
        self.keep(&from.path, Keep::File)?;
        self.copy_in(&Self::object_at(&from)?, &to, flags)?;
        unlinkat(&from.folder, &from.name, AtFlags::empty()).map(|()| DONE)
    }

    /// The new name gets a copy, so that no write to it can reach another file.
    fn link_into_copy(&mut self, from: At, to: At) -> Result<Reply> {
        let text = self.caller.read_path(from.path)?;
        let (source, to) = (
            self.object(from.fd, &text, AtFlags::SYMLINK_NOFOLLOW)?,
            self.entry_at(to)?.0,
        );
        // The guard reads it, so it has to be the workload's own.
        let is_own = |path: &std::path::PathBuf| {
            self.domain
                .policy
                .files
                .may_change(path, &|_| false)
                .allowed
                || self.is_scratch(path)
        };
        if !source
            .path
            .as_ref()
            .is_some_and(|path| self.domain.policy.files.is_in_view(path) && is_own(path))
        {
            return Err(Errno::XDEV);
        }
        self.copy_in(&source, &to, RenameFlags::NOREPLACE)
            .map(|()| DONE)
    }

    fn change_copy(&mut self, subject: Subject, attribute: Attribute) -> Result<Reply> {
        let (object, _) = self.subject(subject)?;
        let path = object.path.ok_or(Errno::ACCESS)?;
        let change = if matches!(attribute, Attribute::Length(_)) {
            Change::Write
        } else {
            Change::Attributes(kind(&object.status))
        };
        let is_free = self.is_held(&path) && self.is_free_on_host(&path, change)?;
        let copy = self.hold(&path, false, is_free)?;
        let fd = if copy.is_root() {
            copy.handle
        } else {
            copy.open(&copy.rest, HANDLE | OFlags::NOFOLLOW)?
        };
        let (name, value) = self.extended_arguments(attribute)?;
        self.set_attribute(
            Object {
                status: fstat(&fd)?,
                fd,
                path: None,
            },
            attribute,
            name,
            value,
        )
    }
}
