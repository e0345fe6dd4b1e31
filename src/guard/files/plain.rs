//! The calls that can overlap: making a file, a folder or a hard link, and removing one, under a name that
//! means nothing to git or to the list of protected names.
//!
//! No verdict on one of these depends on another, so only judging takes the lock. They follow no symlink and
//! report nothing. Whatever is not allowed outright is passed over, and then served alone.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use config_translator::policy::files::{Change, fold, is_kernels, protected_name};
use config_translator::policy::git::{COMPLETING, is_dot_git};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, fstat, mkdirat, openat, openat2, unlinkat,
};
use rustix::io::{Errno, Result};
use srt_sys::seccomp::{AddFdOptions, Notification};

use super::across::same_on_host;
use super::file_id;
use crate::caller::Caller;
use crate::calls::{At, Call};
use crate::domain::Watch;
use crate::identity::{Identities, Identity};
use crate::lookup::{Entry, FOLDER, Object, is_plain_and_absolute, kind, same_file, split};
use crate::procfs::{HANDLE, Procfs, Status};
use crate::request::{DONE, Reply, Request};
use crate::{Source, State, lock};

/// Held while a file gains or loses a name, so that its names are counted in order.
fn lock_names(inode: u64) -> MutexGuard<'static, ()> {
    static STRIPES: [Mutex<()>; 256] = [const { Mutex::new(()) }; 256];
    lock(&STRIPES[usize::from(inode.to_le_bytes()[0])])
}

/// One such call.
pub struct Plain<'a> {
    state: &'a Mutex<State>,
    source: &'a Source,
    id: u64,
    caller: Caller,
    /// This thread's own.
    procfs: &'a Procfs,
    identities: &'a Identities,
    status: Option<Status>,
}

impl Request<'_> {
    fn permits_plainly(&mut self, path: &Path, change: Change) -> bool {
        self.domain.watch != Watch::Everything
            && !self.domain.policy.files.is_private(path)
            && !self.was_opened(path)
            && self.permit(path, change) == Ok(None)
            && !self.is_in_protected_name
    }
}

impl<'a> Plain<'a> {
    /// Gives nothing if it has done nothing.
    pub(crate) fn serve(
        state: &'a Mutex<State>,
        source: &'a Source,
        notification: &Notification,
        (procfs, identities): (&'a Procfs, &'a Identities),
    ) -> Option<Result<Reply>> {
        let call = Call::decode(notification.number, notification.args)?;
        let caller = procfs.caller(notification.thread).ok()?;
        let mut own = Self {
            state,
            source,
            id: notification.id,
            caller,
            procfs,
            identities,
            status: None,
        };
        match call {
            Call::Open { at, flags, mode } => own.make_file(
                at,
                OFlags::from_bits_retain(flags),
                Mode::from_raw_mode(mode),
            ),
            Call::MakeFolder { at, mode } => own.make_folder(at, Mode::from_raw_mode(mode)),
            Call::Link { from, to, flags: 0 } => own.link(from, to),
            Call::Remove { at, flags } => own.remove(at, AtFlags::from_bits_retain(flags)),
            _ => None,
        }
    }

    fn status(&mut self) -> Option<&Status> {
        if self.status.is_none() {
            self.status = self.procfs.status(self.caller).ok();
        }
        self.status.as_ref()
    }

    /// Takes on the caller's identity, and resolves as it.
    fn entry(&mut self, at: At) -> Option<Entry> {
        let identity = match self.identities.vary() {
            true => Identity::of(self.status()?).ok()?,
            false => self.identities.plain(),
        };
        self.identities.assume(&identity).ok()?;
        let text = self.caller.read_path(at.path).ok()?;
        let (above, name, slash) = split(&text);
        if matches!(name, b"." | b"..") || is_kernels(OsStr::from_bytes(&text).as_ref()) {
            return None;
        }
        let start = (!text.starts_with(b"/"))
            .then(|| self.procfs.start(self.caller, at.fd))
            .transpose()
            .ok()?;
        let folder = match above {
            b"" => start?,
            _ => openat2(
                start.as_ref().map_or(CWD, AsFd::as_fd),
                above,
                FOLDER,
                Mode::empty(),
                ResolveFlags::NO_SYMLINKS,
            )
            .ok()?,
        };
        let path = match is_plain_and_absolute(above) {
            true => OsStr::from_bytes(above).into(),
            false => self.procfs.name_of(folder.as_fd()).ok()?,
        };
        Some(Entry::new(folder, path, name, slash)).filter(|entry| {
            entry.path.is_absolute()
                && !is_kernels(&entry.path)
                && !COMPLETING.contains(&&*fold(&entry.name))
                && !is_dot_git(&entry.path)
                && protected_name(&entry.path).is_none()
        })
    }

    fn locked<T>(&self, act: impl FnOnce(&mut Request<'_>) -> T) -> Option<T> {
        let mut state = lock(self.state);
        let mut request = Request::new(self.source, self.id, self.caller, &mut state).ok()?;
        request.is_silent = true;
        Some(act(&mut request))
    }

    fn permit(&self, entry: &Entry, change: Change) -> Option<()> {
        self.locked(|request| request.permits_plainly(&entry.path, change))?
            .then_some(())
    }

    /// As [`Request::confirm`].
    fn confirm(&self) -> Option<()> {
        self.source.listener.is_waiting(self.id).then_some(())
    }

    fn confirm_with_umask(&mut self) -> Option<()> {
        self.identities.assume_umask(self.status()?).ok()?;
        self.confirm()
    }

    fn make_file(&mut self, at: At, flags: OFlags, mode: Mode) -> Option<Result<Reply>> {
        if !flags.contains(OFlags::CREATE) || flags.intersects(OFlags::PATH | OFlags::TMPFILE) {
            return None;
        }
        let is_exclusive = flags.contains(OFlags::EXCL);
        let entry = self.entry(at).filter(|entry| {
            !entry.slash && (is_exclusive || entry.status().is_ok_and(|found| found.is_none()))
        })?;
        self.permit(&entry, Change::Make(FileType::RegularFile))?;
        self.confirm_with_umask()?;
        // Another call may have given the name to a file that is linked from outside.
        let ours = OFlags::EXCL | OFlags::CLOEXEC | OFlags::NOCTTY;
        match openat(&entry.folder, &entry.name, flags | ours, mode) {
            Err(Errno::EXIST) if !is_exclusive => None,
            made => Some(made.map(|file| {
                Reply::Made(
                    file,
                    AddFdOptions::new(flags.contains(OFlags::CLOEXEC)),
                    entry,
                )
            })),
        }
    }

    fn make_folder(&mut self, at: At, mode: Mode) -> Option<Result<Reply>> {
        let entry = self.entry(at)?;
        self.permit(&entry, Change::Make(FileType::Directory))?;
        self.confirm_with_umask()?;
        Some(mkdirat(&entry.folder, &entry.name, mode).map(|()| DONE))
    }

    fn link(&mut self, from: At, to: At) -> Option<Result<Reply>> {
        let from = self.entry(from).filter(|from| !from.slash)?;
        let mut source = Request::object_at(&from)
            .ok()
            .filter(|source| kind(&source.status) == FileType::RegularFile)?;
        let _names = lock_names(source.status.st_ino);
        source.status = from
            .status()
            .ok()?
            .filter(|now| same_file(now, &source.status))?;
        let (path, to) = (
            source.path.as_deref()?,
            self.entry(to).filter(|to| !to.slash)?,
        );
        let permits = |request: &mut Request<'_>| {
            !request.is_temporary(&source.status)
                && !request.domain.policy.files.crosses_private(path, &to.path)
                && request.permits_plainly(path, Change::Alias)
                && request.permits_plainly(&to.path, Change::Arrive(FileType::RegularFile))
        };
        self.locked(permits)?.then_some(())?;
        self.confirm()?;
        let linked = match self.procfs.link(source.fd.as_fd(), &to.folder, &to.name) {
            Err(Errno::XDEV) => {
                let (file, folder) = self.beyond_mounts(&source, &to)?;
                self.procfs.link(file.as_fd(), &folder, &to.name)
            }
            linked => linked,
        };
        if linked.is_ok() {
            self.locked(|request| request.note_linked(&source));
        }
        Some(linked.map(|()| DONE))
    }

    fn beyond_mounts(&self, source: &Object, to: &Entry) -> Option<(OwnedFd, OwnedFd)> {
        let ends = [source.path.as_deref()?, to.path.parent()?];
        let (root, [file, folder]) = self.locked(|request| {
            Some((
                request.state.files.unmasked.as_ref()?.0.clone(),
                ends.map(|end| request.host_path(end)),
            ))
        })??;
        let file = same_on_host(&root, &source.status, &file, HANDLE | OFlags::NOFOLLOW).ok()?;
        Some((
            file,
            same_on_host(&root, &fstat(&to.folder).ok()?, &folder, FOLDER).ok()?,
        ))
    }

    fn remove(&mut self, at: At, flags: AtFlags) -> Option<Result<Reply>> {
        let entry = AtFlags::REMOVEDIR
            .contains(flags)
            .then(|| self.entry(at))?
            .filter(|entry| !entry.slash)?;
        let bearer = || file_id(entry.folder.as_fd(), entry.name.as_ref()).ok();
        let id = bearer()?;
        let _names = lock_names(id.2);
        bearer().filter(|now| *now == id)?;
        self.permit(&entry, Change::Remove)?;
        self.confirm()?;
        let removed = unlinkat(&entry.folder, &entry.name, flags);
        if removed.is_ok() {
            self.locked(|request| request.note_unlinked(id));
        }
        Some(removed.map(|()| DONE))
    }
}
