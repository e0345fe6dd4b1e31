//! The calls that can overlap: making a file, a folder or a hard link, renaming a file, and removing one,
//! under a [plain name](is_plain_name).
//!
//! No verdict on one of these depends on another, so only judging takes the guard's state. They follow no
//! symlink and report nothing. Whatever is not allowed outright is passed over, and then served alone.

use std::cell::Cell;
use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, MutexGuard};

use config_translator::policy::files::{Change, is_kernels, is_plain_name};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, ResolveFlags, Statx, StatxAttributes,
    linkat, makedev, mkdirat, openat, openat2, renameat_with, unlinkat,
};
use rustix::io::{Errno, Result};
use rustix::process::Resource;
use srt_sys::seccomp::{AddFdOptions, Notification};

use super::{FileId, id_in, inspect};
use crate::caller::Caller;
use crate::calls::{At, Call};
use crate::domain::Watch;
use crate::identity::Identity;
use crate::lookup::{Entry, FOLDER, is_plain_and_absolute, split};
use crate::order::{Act, Moment, Order};
use crate::procfs::Status;
use crate::request::{DONE, Reply, Request};
use crate::worker::Worker;
use crate::{Source, State};

const ATTEMPTS: usize = 3;
const ARRIVE: Change = Change::Arrive(FileType::RegularFile);

/// One such call.
pub struct Plain<'a> {
    order: &'a Order,
    began: Moment,
    source: &'a Source,
    id: u64,
    caller: Caller,
    worker: &'a Worker,
    status: Option<Status>,
    /// Another call has ended since its first lookup, and may have changed what that found.
    was_overtaken: Cell<bool>,
}

/// Permission for one act. It borrows the folder, which the list of acts names.
struct Permit<'a> {
    order: &'a Order,
    id: u64,
    domain: u64,
    _entry: &'a Entry,
}

impl<'a> Permit<'a> {
    fn end(self) -> MutexGuard<'a, State> {
        self.order.end(self.id)
    }
}

impl Request<'_> {
    fn permits_plainly(&mut self, entry: &Entry, change: Change) -> bool {
        let path = &entry.path;
        self.is_allowed_by_folder(path, change)
            || (self.domain.watch != Watch::Everything
                && !self.domain.policy.files.is_private(path)
                && !self.was_opened(path)
                && self.judge_change(path, change) == Ok(None)
                && !self.is_in_protected_name)
    }
}

/// The bearer of `entry`, unless that is a mount.
fn bearer(entry: &Entry) -> Result<Statx> {
    let found = inspect(entry.folder.as_fd(), entry.name.as_ref())?;
    let is_mount = found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
    if is_mount {
        Err(Errno::BUSY)
    } else {
        Ok(found)
    }
}

fn is_file(found: &Statx) -> bool {
    FileType::from_raw_mode(found.stx_mode.into()) == FileType::RegularFile
}

impl<'a> Plain<'a> {
    /// Gives nothing if it has done nothing.
    pub(crate) fn serve(
        order: &'a Order,
        source: &'a Source,
        notification: &Notification,
        call: Call,
        worker: &'a Worker,
    ) -> Option<Result<Reply>> {
        let mut own = Self {
            order,
            began: order.now(),
            source,
            id: notification.id,
            caller: worker.procfs.caller(notification.thread).ok()?,
            worker,
            status: None,
            was_overtaken: Cell::new(false),
        };
        // Served alone, it would overtake the next in turn.
        for _ in 0..ATTEMPTS {
            match own.attempt(call) {
                None if own.was_overtaken.take() => own.began = order.now(),
                served => return served,
            }
        }
        None
    }

    fn attempt(&mut self, call: Call) -> Option<Result<Reply>> {
        match call {
            Call::Open { at, flags, mode } => self.make_file(
                at,
                OFlags::from_bits_retain(flags),
                Mode::from_raw_mode(mode),
            ),
            Call::MakeFolder { at, mode } => self.make_folder(at, Mode::from_raw_mode(mode)),
            Call::Link { from, to, flags: 0 } => self.link(from, to),
            Call::Rename { from, to, flags: 0 } => self.rename(from, to),
            Call::Remove { at, flags } => self.remove(at, AtFlags::from_bits_retain(flags)),
            _ => None,
        }
    }

    fn status(&mut self) -> Option<&Status> {
        if self.status.is_none() {
            self.status = self.worker.procfs.status(self.caller).ok();
        }
        self.status.as_ref()
    }

    /// Takes on the caller's identity, and resolves as it.
    fn entries<const N: usize>(&mut self, ends: [At; N]) -> Option<[Entry; N]> {
        let identities = &self.worker.identities;
        let identity = identities.without_status(self.caller);
        let identity = identity.or_else(|| Identity::of(self.status()?).ok())?;
        identities.assume(&identity).ok()?;
        let entries = ends.iter().map(|at| self.entry(*at));
        entries.collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    fn entry(&self, at: At) -> Option<Entry> {
        let (text, procfs) = (self.caller.read_path(at.path).ok()?, &self.worker.procfs);
        let (above, name, slash) = split(&text);
        if matches!(name, b"." | b"..") || is_kernels(OsStr::from_bytes(&text).as_ref()) {
            return None;
        }
        let start = (!text.starts_with(b"/")).then(|| procfs.start(self.caller, at.fd));
        let start = start.transpose().ok()?;
        let from = start.as_ref().map_or(CWD, AsFd::as_fd);
        let folder = match above {
            b"" => start?,
            _ => openat2(
                from,
                above,
                FOLDER,
                Mode::empty(),
                ResolveFlags::NO_SYMLINKS,
            )
            .ok()?,
        };
        let path = match is_plain_and_absolute(above) {
            true => OsStr::from_bytes(above).into(),
            false => procfs.name_of(folder.as_fd()).ok()?,
        };
        let entry = Entry::new(folder, path, name, slash);
        (entry.path.is_absolute() && !is_kernels(&entry.path) && is_plain_name(&entry.path))
            .then_some(entry)
    }

    /// Judges each change, and lists the act, by which `inodes` gain or lose a name. It is performed in the
    /// last entry's folder.
    fn permit<'e>(
        &self,
        changes: &[(&'e Entry, Change)],
        inodes: [Option<u64>; 2],
    ) -> Option<Permit<'e>>
    where
        'a: 'e,
    {
        let (first, last) = (changes.first()?.0, changes.last()?.0);
        if self.worker.has_remote_mounts {
            // A scan would wait for these while it holds the state.
            changes
                .iter()
                .for_each(|(entry, _)| _ = inspect(entry.folder.as_fd(), ".git".as_ref()));
        }
        let state = Some(self.order.judging()).filter(|state| state.acts.admit_plain())?;
        if !state.acts.are_unchanged(self.began, inodes) {
            self.was_overtaken.set(true);
            return None;
        }
        let mut request = Request::new(self.source, self.id, self.caller, state).ok()?;
        request.is_silent = true;
        request.take_notices();
        let files = &request.domain.policy.files;
        let is_allowed = (changes.len() == 1 || !files.crosses_private(&first.path, &last.path))
            && (changes.iter()).all(|(entry, change)| request.permits_plainly(entry, *change))
            && request.confirm().is_ok();
        is_allowed.then(|| {
            let act = Act::plain(self.id, last.folder.as_raw_fd(), inodes);
            request.state.acts.under_way.push(act);
            Permit {
                order: self.order,
                id: self.id,
                domain: request.domain.id,
                _entry: last,
            }
        })
    }

    fn permit_making<'e>(&mut self, entry: &'e Entry, kind: FileType) -> Option<Permit<'e>>
    where
        'a: 'e,
    {
        self.worker.identities.assume_umask(self.status()?).ok()?;
        self.permit(&[(entry, Change::Make(kind))], [None; 2])
    }

    fn make_file(&mut self, at: At, flags: OFlags, mode: Mode) -> Option<Result<Reply>> {
        if !flags.contains(OFlags::CREATE) || flags.intersects(OFlags::PATH | OFlags::TMPFILE) {
            return None;
        }
        let ([entry], is_exclusive) = (self.entries([at])?, flags.contains(OFlags::EXCL));
        if entry.slash || !(is_exclusive || entry.status().is_ok_and(|found| found.is_none())) {
            return None;
        }
        self.has_room().filter(|has_room| *has_room)?;
        let permit = self.permit_making(&entry, FileType::RegularFile)?;
        // Another call may have given the name to a file that is linked from outside.
        let ours = OFlags::EXCL | OFlags::CLOEXEC | OFlags::NOCTTY;
        let made = openat(&entry.folder, &entry.name, flags | ours, mode);
        drop(permit.end());
        let options = AddFdOptions::new(flags.contains(OFlags::CLOEXEC));
        match made {
            Err(Errno::EXIST) if !is_exclusive => None,
            made => Some(made.map(|file| Reply::File(file, options))),
        }
    }

    /// Whether the caller's table of descriptors can still grow. If not, a new file may have to be removed again.
    fn has_room(&mut self) -> Option<bool> {
        let [limit, _] =
            srt_sys::process::limits(self.caller.thread, Resource::Nofile as u32).ok()?;
        Some(u64::from(self.status()?.numbers("FDSize").next()?) < limit)
    }

    fn make_folder(&mut self, at: At, mode: Mode) -> Option<Result<Reply>> {
        let [entry] = self.entries([at])?;
        let permit = self.permit_making(&entry, FileType::Directory)?;
        let made = mkdirat(&entry.folder, &entry.name, mode);
        drop(permit.end());
        Some(made.map(|()| DONE))
    }

    /// The two ends of a link or a rename, and the regular file that bears the first.
    fn ends(&mut self, from: At, to: At) -> Option<(Entry, Entry, Statx)> {
        let [from, to] = self.entries([from, to])?;
        let file = bearer(&from).ok().filter(|file| {
            let device = makedev(file.stx_dev_major, file.stx_dev_minor);
            is_file(file) && self.worker.scratch != Some(device)
        })?;
        (!from.slash && !to.slash).then_some((from, to, file))
    }

    fn link(&mut self, from: At, to: At) -> Option<Result<Reply>> {
        let (from, to, file) = self.ends(from, to)?;
        let folder = |entry: &Entry| inspect(entry.folder.as_fd(), "".as_ref()).ok();
        let target = folder(&to)?;
        let on_host = match target.stx_mnt_id == file.stx_mnt_id {
            true => None,
            false => Some([
                self.on_host(&from, id_in(&folder(&from)?))?,
                self.on_host(&to, id_in(&target))?,
            ]),
        };
        let [old, new] = on_host
            .as_ref()
            .map_or([&from.folder, &to.folder], |[old, new]| [old, new]);
        let permit = self.permit(
            &[(&from, Change::Alias), (&to, ARRIVE)],
            [Some(file.stx_ino), None],
        )?;
        let linked = linkat(old, &from.name, new, &to.name, AtFlags::empty());
        let (domain, count) = (permit.domain, file.stx_nlink.into());
        let mut state = permit.end();
        match linked {
            Ok(()) => (state.files.links).note_linked((id_in(&file), count), count == 1, domain),
            // A remote filesystem may have given a removed folder's number to another.
            Err(Errno::NOENT | Errno::STALE) if on_host.is_some() => return None,
            Err(errno) => return Some(Err(errno)),
        }
        Some(Ok(DONE))
    }

    /// The folder `id` that holds `entry`, where no mount parts it from the rest of its filesystem.
    fn on_host(&self, entry: &Entry, id: FileId) -> Option<Arc<OwnedFd>> {
        self.worker.host_folders.get(id, || {
            let state = self.order.judging();
            let request = Request::new(self.source, self.id, self.caller, state).ok()?;
            let (root, _) = request.state.files.unmasked.as_ref()?;
            Some((Arc::clone(root), request.host_path(entry.path.parent()?)))
        })
    }

    fn rename(&mut self, from: At, to: At) -> Option<Result<Reply>> {
        let (from, to, file) = self.ends(from, to)?;
        let (replaced, flags) = match bearer(&to) {
            Ok(other) if is_file(&other) && other.stx_ino != file.stx_ino => {
                (Some(other), RenameFlags::empty())
            }
            // The names of a file that got there since would be miscounted.
            Err(Errno::NOENT) => (None, RenameFlags::NOREPLACE),
            _ => return None,
        };
        let inodes = [Some(file), replaced].map(|file| Some(file?.stx_ino));
        let permit = self.permit(&[(&from, Change::Leave), (&to, ARRIVE)], inodes)?;
        let renamed = renameat_with(&from.folder, &from.name, &to.folder, &to.name, flags);
        let mut state = permit.end();
        // A failure may be due to the flag, or to a mount that the guard can get round.
        renamed.ok()?;
        replaced.inspect(|other| state.files.links.note_unlinked(id_in(other)));
        Some(Ok(DONE))
    }

    fn remove(&mut self, at: At, flags: AtFlags) -> Option<Result<Reply>> {
        let [entry] = AtFlags::REMOVEDIR
            .contains(flags)
            .then(|| self.entries([at]))??;
        let found = bearer(&entry).ok().filter(|_| !entry.slash)?;
        let permit = self.permit(&[(&entry, Change::Remove)], [Some(found.stx_ino), None])?;
        let removed = unlinkat(&entry.folder, &entry.name, flags);
        let mut state = permit.end();
        if removed.is_ok() {
            state.files.links.note_unlinked(id_in(&found));
        }
        Some(removed.map(|()| DONE))
    }
}
