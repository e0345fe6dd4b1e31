//! Calls that wait for the owner's word, and reaching what the owner has opened since the start.
//!
//! After a yes the call is resolved and judged afresh, since the answer is about a path and not about
//! whatever the arguments hold by then.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use config_translator::policy::Rule;
use config_translator::policy::files::{UNLISTED, is_kernels, key};
use rustix::fs::{FileType, OFlags, fstat};
use rustix::io::{Errno, Result};
use srt_protocol::control::{Access, Question};

use super::Opening;
use crate::lookup::{Entry, FOLDER, Object, kind};
use crate::procfs::HANDLE;
use crate::request::{Reply, Request};

impl Request<'_> {
    /// Whether the owner has said yes to this call's `path`, and that is all that `rule` asks for.
    pub(super) fn is_approved(&self, path: &Path, rule: &Rule) -> bool {
        (*rule == UNLISTED || rule.key == key::ASK_WRITE)
            && self.approved.iter().any(|approved| approved == path)
    }

    /// Has the call put to the owner in place of failing, if `rule` leaves it to them.
    pub(super) fn put_to_owner(&self, access: Access, path: &Path, rule: &Rule) -> bool {
        let is_open = [key::ASK_READ, key::ASK_WRITE].contains(&rule.key)
            || (*rule == UNLISTED && self.state.calls.asks_writes);
        // A nested sandbox's rules are not the owner's to lift, and a name that is not UTF-8 cannot be shown.
        let is_due = is_open
            && self.may_ask
            && self.domain.parent.is_none()
            && !is_kernels(path)
            && !self.approved.iter().any(|approved| approved == path);
        let Some(target) = path.to_str().filter(|_| is_due) else {
            return false;
        };
        let folder = path
            .parent()
            .filter(|folder| folder.parent().is_some())
            .and_then(Path::to_str);
        let mut question = Question::new(
            access,
            target.to_owned(),
            folder.map(str::to_owned),
            self.state.procfs.program(self.caller),
        );
        question.reason = (*rule != UNLISTED).then(|| rule.to_string());
        self.question.set(Some(question));
        true
    }

    /// What the host has at `path`, whatever is mounted there inside.
    pub(super) fn on_host(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let (root, _) = self.state.files.unmasked.as_ref().ok_or(Errno::ROFS)?;
        super::across::beneath(root, path, flags)
    }

    /// Whether `path` became writable after the caller may have entered a read-only mount of it.
    pub(super) fn was_opened(&self, path: &Path) -> bool {
        let files = &self.domain.policy.files;
        let is_opened = self.approved.iter().any(|approved| approved == path)
            || files.granted_root(path).is_some();
        is_opened
            && files.may_read(path).allowed
            && !files.is_masked(path)
            && !files.is_private(path)
            && !files.caches().any(|cache| cache.replaces(path))
    }

    /// Comes last in a lookup: nothing is resolved from the folder that it gives.
    pub(crate) fn writable_entry(&self, mut entry: Entry) -> Entry {
        if let Some(folder) = entry
            .path
            .parent()
            .filter(|_| entry.name != "." && entry.name != ".." && self.was_opened(&entry.path))
            && rustix::fs::fstatvfs(&entry.folder)
                .is_ok_and(|found| found.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY))
        {
            entry.folder = self.on_host(folder, FOLDER).unwrap_or(entry.folder);
        }
        entry
    }

    pub(super) fn writable_object(&self, object: Object) -> Result<Object> {
        let path = object.path.as_deref().filter(|path| self.was_opened(path));
        match path.and_then(|path| self.on_host(path, HANDLE | OFlags::NOFOLLOW).ok()) {
            Some(fd) => Ok(Object {
                status: fstat(&fd)?,
                fd,
                path: object.path,
            }),
            None => Ok(object),
        }
    }

    /// Opens a hidden file for one read. A folder's descriptor would lead to all that is hidden.
    pub(super) fn open_approved(&self, path: &Path, flags: OFlags) -> Result<Reply> {
        let handle = self.on_host(path, HANDLE)?;
        if kind(&fstat(handle.as_fd())?) != FileType::RegularFile {
            return Err(Errno::ACCESS);
        }
        self.confirm()?;
        Opening { handle, flags }.attempt()
    }
}
