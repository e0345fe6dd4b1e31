//! Making and removing names.

use config_translator::policy::git::is_dot_git;
use rustix::fs::{AtFlags, FileType, Mode, Stat, mkdirat, mknodat, openat, symlinkat, unlinkat};
use rustix::io::{Errno, Result};

use super::git::is_symlink_probe;
use super::{Change, Keep};
use crate::calls::At;
use crate::lookup::{Entry, LISTING, kind, names};
use crate::request::{DONE, Reply, Request};

impl Request<'_> {
    /// With the status of what bears the name.
    pub(super) fn entry_at(&mut self, at: At) -> Result<(Entry, Option<Stat>)> {
        let text = self.caller.read_path(at.path)?;
        let found = self
            .entry(at.fd, &text)
            .map(|entry| self.writable_entry(entry))
            .and_then(|entry| entry.status().map(|status| (entry, status)));
        found.map_err(|errno| self.lookup_failed(at.fd, &text, errno))
    }

    /// `mkdir -p` relies on hearing that a folder exists before hearing that it may not make one.
    pub(super) fn vacancy_at(&mut self, at: At) -> Result<Entry> {
        match self.entry_at(at)? {
            (entry, None) => Ok(entry),
            (_, Some(_)) => Err(Errno::EXIST),
        }
    }

    pub(crate) fn make(
        &mut self,
        entry: &Entry,
        kind: FileType,
        act: impl FnOnce() -> Result<()>,
    ) -> Result<Reply> {
        // An empty file has no content to judge.
        self.permit_entry(entry, Change::Make(kind))?;
        self.keep(&entry.path, Keep::State)?;
        self.confirm_with_umask()?;
        self.act_on(&[entry], act)?;
        self.note_made(entry);
        Ok(DONE)
    }

    pub(crate) fn make_folder(&mut self, at: At, mode: u32) -> Result<Reply> {
        let entry = self.vacancy_at(at)?;
        self.make(&entry, FileType::Directory, || {
            mkdirat(&entry.folder, &entry.name, Mode::from_raw_mode(mode))
        })
    }

    pub(crate) fn make_node(&mut self, at: At, mode: u32, device: u32) -> Result<Reply> {
        let kind = match FileType::from_raw_mode(mode) {
            _ if mode & libc::S_IFMT == 0 => FileType::RegularFile,
            FileType::Directory => return Err(Errno::PERM),
            FileType::Symlink | FileType::Unknown => return Err(Errno::INVAL),
            kind => kind,
        };
        let entry = self.vacancy_at(at)?;
        self.make(&entry, kind, || {
            mknodat(
                &entry.folder,
                entry.spelled(),
                kind,
                Mode::from_raw_mode(mode),
                device.into(),
            )
        })
    }

    pub(crate) fn symlink(&mut self, target: u64, at: At) -> Result<Reply> {
        let target = Some(self.caller.read_path(target)?)
            .filter(|target| !target.is_empty())
            .ok_or(Errno::NOENT)?;
        let entry = self.vacancy_at(at)?;
        let act = || symlinkat(&target, &entry.folder, entry.spelled());
        if !is_symlink_probe(&entry.path, &target) {
            return self.make(&entry, FileType::Symlink, act);
        }
        self.permit_entry(&entry, Change::Probe)?;
        self.keep(&entry.path, Keep::State)?;
        self.confirm()?;
        act().map(|()| DONE)
    }

    pub(crate) fn remove(&mut self, at: At, flags: u32) -> Result<Reply> {
        let flags = Some(AtFlags::from_bits_retain(flags))
            .filter(|flags| AtFlags::REMOVEDIR.contains(*flags));
        let (flags, (entry, status)) = (flags.ok_or(Errno::INVAL)?, self.entry_at(at)?);
        let is_folder = kind(&status.ok_or(Errno::NOENT)?) == FileType::Directory;
        // git tries both on its own folder, and what would fail outside too is no refusal.
        if is_folder && !flags.contains(AtFlags::REMOVEDIR) {
            return Err(Errno::ISDIR);
        }
        let is_filled = || {
            names(openat(&entry.folder, &entry.name, LISTING, Mode::empty()).ok()?)
                .ok()?
                .next()
        };
        if is_folder && is_dot_git(&entry.path) && is_filled().is_some() {
            return Err(Errno::NOTEMPTY);
        }
        self.permit_entry(&entry, Change::Remove)?;
        self.keep(&entry.path, Keep::File)?;
        self.confirm()?;
        self.unlinking(&entry, |request| {
            request.act_on(&[&entry], || {
                unlinkat(&entry.folder, entry.spelled(), flags)
            })
        })?;
        Ok(DONE)
    }
}
