//! Reads and programs. Mounts and Landlock decide those, and the guard mostly just reports.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use config_translator::policy::files::{is_kernels, key, resolve};
use rustix::fs::{AtFlags, FileType, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use srt_protocol::control::Access;
use srt_protocol::events::Operation;

use super::Opening;
use crate::calls::At;
use crate::lookup::kind;
use crate::procfs::HANDLE;
use crate::request::{Reply, Request};

impl Request<'_> {
    pub(super) fn open_for_reading(
        &mut self,
        at: At,
        flags: OFlags,
        resolve: u32,
    ) -> Result<Reply> {
        let watched = self.state.calls.reads && (resolve == 0 || self.domain.shares_namespaces);
        let Some(text) = watched
            .then(|| self.caller.read_path(at.path).ok())
            .flatten()
        else {
            return Ok(Reply::Resume);
        };
        if resolve != 0 {
            let follows = !flags.contains(OFlags::NOFOLLOW);
            let resolve = ResolveFlags::from_bits_retain(resolve.into());
            if let Ok(entry) = self.entry_within(at.fd, &text, follows, resolve) {
                self.permit_read(&entry.path)?;
            }
            return Ok(Reply::Resume);
        }
        let follow = if flags.contains(OFlags::NOFOLLOW) {
            AtFlags::SYMLINK_NOFOLLOW
        } else {
            AtFlags::empty()
        };
        let object = match self.object(at.fd, &text, follow) {
            Ok(object) => object,
            Err(errno) => {
                let files = &self.domain.policy.files;
                if let Some(path) = self
                    .meant(at.fd, &text)
                    .filter(|_| matches!(errno, Errno::ACCESS | Errno::NOENT) && files.hides())
                    && let Some(reply) = self.ask_to_read(&path, flags)
                {
                    return reply;
                }
                self.report_hidden(Operation::FileRead, at.fd, &text, errno);
                return Ok(Reply::Resume);
            }
        };
        let Some(path) = &object.path else {
            return Ok(Reply::Resume);
        };
        if let Some(reply) = self.ask_to_read(path, flags) {
            return reply;
        }
        let is_plain = matches!(
            kind(&object.status),
            FileType::RegularFile | FileType::Directory
        );
        if self.permit_read(path)?
            && self.state.calls.opens_for_reading
            && is_plain
            && !is_kernels(path)
            && self.confirm().is_ok()
        {
            return Opening {
                handle: object.fd,
                flags,
            }
            .attempt()
            .or(Ok(Reply::Resume));
        }
        Ok(Reply::Resume)
    }

    /// How the open ends, if `path` is the owner's to decide on.
    fn ask_to_read(&self, path: &Path, flags: OFlags) -> Option<Result<Reply>> {
        let verdict = self.domain.policy.files.may_read(path);
        if verdict.allowed || verdict.rule.key != key::ASK_READ || self.domain.parent.is_some() {
            return None;
        }
        if self.approved.iter().any(|approved| approved == path) {
            return Some(self.open_approved(path, flags));
        }
        let exists = self.on_host(path, HANDLE).err() != Some(Errno::NOENT);
        (exists && self.put_to_owner(Access::Read, path, &verdict.rule))
            .then_some(Err(Errno::ACCESS))
    }

    /// Says whether `path` may be read. Without mounts a denial is an error, since Landlock knows
    /// only the files that were there at the start.
    fn permit_read(&self, path: &Path) -> Result<bool> {
        let verdict = self.domain.policy.files.may_read(path);
        if !verdict.allowed {
            self.report(Operation::FileRead, path, &verdict);
            if self.domain.shares_namespaces {
                return Err(Errno::ACCESS);
            }
        }
        Ok(verdict.allowed)
    }

    /// A lookup inside a hidden folder fails before there is a path to judge.
    pub(super) fn lookup_failed(&self, fd: i32, text: &[u8], errno: Errno) -> Errno {
        self.report_hidden(Operation::FileWrite, fd, text, errno);
        errno
    }

    pub(crate) fn report_hidden(&self, operation: Operation, fd: i32, text: &[u8], errno: Errno) {
        let files = &self.domain.policy.files;
        if matches!(errno, Errno::ACCESS | Errno::NOENT)
            && files.hides()
            && let Some(path) = self.meant(fd, text)
        {
            let verdict = files.may_read(&path);
            let is_asked = || {
                operation == Operation::FileWrite
                    && self.put_to_owner(Access::Write, &path, &verdict.rule)
            };
            if !verdict.allowed && !is_asked() {
                self.report(operation, &path, &verdict);
            }
        }
    }

    /// The path that the caller meant, for a report. Nothing is decided by it.
    fn meant(&self, fd: i32, text: &[u8]) -> Option<PathBuf> {
        let procfs = &self.state.procfs;
        let start = match text.first()? {
            b'/' => PathBuf::new(),
            _ => procfs
                .name_of(procfs.handle(self.caller, fd).ok()?.as_fd())
                .ok()?,
        };
        Some(resolve(&start.join(OsStr::from_bytes(text))).path)
    }

    pub(crate) fn note_exec(&mut self, at: At) -> Reply {
        let text = self.caller.read_path(at.path);
        let program = text.and_then(|text| self.object(at.fd, &text, AtFlags::EMPTY_PATH));
        if let Some(path) = program.ok().and_then(|program| program.path) {
            self.report(
                Operation::Exec,
                &path,
                &self.domain.policy.files.may_read(&path),
            );
        }
        Reply::Resume
    }
}
