//! Opening a file in a way that could make or change it.

use std::os::fd::{AsFd, OwnedFd};

use config_translator::policy::files::{UNLISTED, is_kernels};
use rustix::fs::{
    Access, AtFlags, FileType, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, Stat, fcntl_setfl,
    fstatfs, openat, openat2,
};
use rustix::io::{Errno, Result};
use srt_sys::seccomp::AddFdOptions;

use super::copy::Content;
use super::{Change, Keep};
use crate::calls::At;
use crate::lookup::{End, Entry, FOLDER, Object, kind, split};
use crate::parked::Wait;
use crate::procfs::{HANDLE, path_to};
use crate::request::{Reply, Request};

/// What the guard adds to each open of its own.
const OURS: OFlags = OFlags::CLOEXEC.union(OFlags::NOCTTY);

fn file(file: OwnedFd, flags: OFlags) -> Reply {
    Reply::File(file, AddFdOptions::new(flags.contains(OFlags::CLOEXEC)))
}

/// Before its ABI 3, Landlock refuses to truncate only what is also opened for writing.
fn may_truncate_unseen(flags: OFlags) -> bool {
    flags.contains(OFlags::TRUNC)
        && ![OFlags::WRONLY, OFlags::RDWR].contains(&(flags & OFlags::RWMODE))
}

/// An allowed open of a file that the guard already holds. It may block, as a FIFO's does.
pub struct Opening {
    pub(super) handle: OwnedFd,
    pub(super) flags: OFlags,
}

impl Opening {
    pub fn attempt(self) -> Result<Reply> {
        // Wherever it is mounted, what it shows depends on who opens it.
        if fstatfs(&self.handle)?.f_type == PROC_SUPER_MAGIC {
            return if may_truncate_unseen(self.flags)
                || (self.flags.intersects(OFlags::RWMODE | OFlags::CREATE)
                    && srt_sys::landlock::abi() == 0)
            {
                Err(Errno::ACCESS)
            } else {
                Ok(Reply::Resume)
            };
        }
        let empties = self.flags.contains(OFlags::TRUNC)
            && !may_truncate_unseen(self.flags)
            && !self.flags.contains(OFlags::APPEND)
            && kind(&rustix::fs::fstat(&self.handle)?) == FileType::RegularFile;
        let mut flags =
            self.flags.difference(OFlags::NOFOLLOW | OFlags::CREATE) | OFlags::NONBLOCK | OURS;
        if empties {
            flags.remove(OFlags::TRUNC);
        }
        let waits = !self.flags.contains(OFlags::NONBLOCK);
        let is_fifo =
            || rustix::fs::fstat(&self.handle).is_ok_and(|status| kind(&status) == FileType::Fifo);
        match rustix::fs::open(path_to(self.handle.as_fd()), flags, Mode::empty()) {
            Err(Errno::NXIO) if waits && is_fifo() => Ok(Reply::Later(Wait::Open(self))),
            Err(Errno::AGAIN) if waits => Ok(Reply::Later(Wait::Open(self))),
            opened => {
                let opened = opened?;
                fcntl_setfl(&opened, self.flags)?;
                let options = AddFdOptions::new(self.flags.contains(OFlags::CLOEXEC));
                Ok(if empties {
                    Reply::Emptied(opened, options)
                } else {
                    Reply::File(opened, options)
                })
            }
        }
    }
}

impl Request<'_> {
    pub(crate) fn open_how(&mut self, at: At, how: u64, size: u64) -> Result<Reply> {
        let field = |bytes: &[u8; 8]| u32::try_from(u64::from_ne_bytes(*bytes)).ok();
        let size = usize::try_from(size)
            .ok()
            .filter(|size| (24..=4096).contains(size));
        let bytes = size
            .map(|size| self.caller.read(how, size))
            .transpose()?
            .unwrap_or_default();
        match bytes
            .as_chunks()
            .0
            .iter()
            .map(field)
            .collect::<Option<Vec<_>>>()
            .as_deref()
        {
            Some([flags, mode, resolve, rest @ ..]) if rest.iter().all(|field| *field == 0) => {
                self.open(at, *flags, *mode, *resolve)
            }
            // The kernel has the right error for it.
            _ => Ok(Reply::Resume),
        }
    }

    pub(crate) fn open(&mut self, at: At, flags: u32, mode: u32, resolve: u32) -> Result<Reply> {
        let (flags, mode) = (OFlags::from_bits_retain(flags), Mode::from_raw_mode(mode));
        let writes = flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC);
        if flags.contains(OFlags::PATH) {
            return Ok(Reply::Resume);
        }
        if !writes && !flags.contains(OFlags::CREATE) {
            return self.open_for_reading(at, flags, resolve);
        }
        // Kernels differ on this pair, and they look at the flags before the path.
        if flags.contains(OFlags::CREATE | OFlags::DIRECTORY)
            && rustix::fs::open("", flags, mode).err() == Some(Errno::INVAL)
        {
            return Err(Errno::INVAL);
        }
        let text = self.caller.read_path(at.path)?;
        if flags.contains(OFlags::TMPFILE) {
            return self.open_unnamed(at.fd, &text, flags, mode);
        }
        let exclusive = flags.contains(OFlags::CREATE | OFlags::EXCL);
        let follows = !exclusive && !flags.contains(OFlags::NOFOLLOW);
        let found = match resolve {
            0 => self.entry(at.fd, &text),
            _ => self.entry_within(
                at.fd,
                &text,
                follows,
                ResolveFlags::from_bits_retain(resolve.into()),
            ),
        };
        let end = found.and_then(|entry| match follows && resolve == 0 {
            true => self.follow(entry),
            false => entry.status().map(|status| End::Entry(entry, status)),
        });
        match end.map_err(|errno| self.lookup_failed(at.fd, &text, errno))? {
            // Only a folder can be meant, so it always fails, and the kernel knows how.
            End::Entry(entry, _) if entry.slash => {
                openat(&entry.folder, entry.spelled(), flags | OURS, mode).and(Err(Errno::ISDIR))
            }
            End::Entry(_, Some(_)) if exclusive => Err(Errno::EXIST),
            End::Entry(_, None) if !flags.contains(OFlags::CREATE) => Err(Errno::NOENT),
            // With `O_CREAT` the kernel could be led to make another file.
            End::Entry(entry, Some(_)) if !writes && self.state.calls.lacks_landlock => {
                self.open_to_read(entry.into_object()?, flags)
            }
            End::Held(object) if !writes && self.state.calls.lacks_landlock => {
                self.open_to_read(object, flags)
            }
            End::Entry(_, Some(_)) | End::Held(_) if !writes => {
                self.open_for_reading(at, flags, resolve)
            }
            End::Entry(entry, status) => {
                self.open_entry(self.writable_entry(entry), status.as_ref(), flags, mode)
            }
            End::Held(object) => self.open_held(object, flags),
        }
    }

    /// For devices, pipes, `/proc` and the private folders, where Landlock's answer is the right one.
    fn leave_to_landlock(&self, flags: OFlags) -> Result<Reply> {
        if self.state.calls.lacks_landlock
            || (self.state.calls.truncation_is_open && may_truncate_unseen(flags))
        {
            return Err(Errno::ACCESS);
        }
        Ok(Reply::Resume)
    }

    fn open_entry(
        &mut self,
        entry: Entry,
        status: Option<&Stat>,
        flags: OFlags,
        mode: Mode,
    ) -> Result<Reply> {
        let found = status.map(kind);
        let is_private = self.domain.policy.files.is_private(&entry.path);
        match found {
            Some(FileType::Symlink) if !flags.contains(OFlags::DIRECTORY) => {
                return Err(Errno::LOOP);
            }
            Some(FileType::Symlink) => return Err(Errno::NOTDIR),
            Some(FileType::Directory) => return Err(Errno::ISDIR),
            Some(_)
                if is_kernels(&entry.path) && !is_private && self.state.calls.lacks_landlock =>
            {
                return self.open_special(entry.into_object()?, flags);
            }
            Some(_) if is_kernels(&entry.path) && !is_private => {
                return self.leave_to_landlock(flags);
            }
            _ => {}
        }
        let change = if found.is_some() {
            Change::Write
        } else {
            Change::Make(FileType::RegularFile)
        };
        if let Some(judged) = self.permit_entry(&entry, change)? {
            self.keep(&entry.path, Keep::Content)?;
            return self.open_mediated(&entry, judged, found.is_none().then_some(mode), flags);
        }
        if is_private && let Ok(reply) = self.leave_to_landlock(flags) {
            return Ok(reply);
        }
        if found.is_some() {
            let object = entry.into_object()?;
            return self.open_existing(object, flags);
        }
        self.keep(&entry.path, Keep::State)?;
        self.confirm_with_umask()?;
        // Only the host, or another sandbox, can have put a symlink there since.
        let ours = flags | OFlags::NOFOLLOW | OURS;
        let opened = self.act_on(&[&entry], || openat(&entry.folder, &entry.name, ours, mode))?;
        let options = AddFdOptions::new(flags.contains(OFlags::CLOEXEC));
        self.note_made(&entry);
        Ok(Reply::Made(opened, options, entry))
    }

    /// Reopening a descriptor, as `/dev/stdout` does. Landlock has a rule for writable stdio.
    fn open_held(&mut self, object: Object, flags: OFlags) -> Result<Reply> {
        let files = &self.domain.policy.files;
        let listed = object
            .path
            .as_ref()
            .filter(|path| files.may_change(path, &|_| true).rule != UNLISTED && !is_kernels(path));
        let is_deleted =
            object.status.st_nlink == 0 && kind(&object.status) == FileType::RegularFile;
        match listed {
            // A log that the caller of `srt` redirected to may well be denied by name.
            Some(path) if files.may_change(path, &|_| true).allowed => {
                if self.permit(path, Change::Alias)?.is_some() {
                    return Err(Errno::ACCESS);
                }
            }
            None if is_deleted => {}
            None if object
                .path
                .as_ref()
                .is_some_and(|path| self.domain.parent.is_none() && self.is_scratch(path)) => {}
            // Landlock has rules for the first command's alone.
            _ if self.command != 0
                && kind(&object.status) == FileType::RegularFile
                && flags & OFlags::RWMODE == OFlags::WRONLY
                && self.is_output(&object) =>
            {
                return self.confirm().and_then(|()| {
                    Opening {
                        handle: object.fd,
                        flags,
                    }
                    .attempt()
                });
            }
            _ if self.state.calls.lacks_landlock => return self.open_special(object, flags),
            _ => return self.leave_to_landlock(flags),
        }
        self.open_existing(object, flags)
    }

    fn open_existing(&mut self, mut object: Object, flags: OFlags) -> Result<Reply> {
        // With O_DIRECTORY no file is opened.
        if !flags.contains(OFlags::DIRECTORY) {
            let access = match flags & OFlags::RWMODE {
                OFlags::WRONLY => Access::WRITE_OK,
                _ => Access::WRITE_OK | Access::READ_OK,
            };
            // These two can fail the open, which must then have emptied nothing.
            let content = match flags & (OFlags::TRUNC | OFlags::DIRECT | OFlags::NOATIME) {
                OFlags::TRUNC => Content::Dropped,
                _ => Content::Kept,
            };
            object = self.prepare_change(object, (access, content), Keep::Content)?;
        }
        let handle = object.fd;
        self.finish_with(move || Opening { handle, flags }.attempt())
    }

    /// The file is judged by its name when it gets one.
    fn open_unnamed(&mut self, fd: i32, text: &[u8], flags: OFlags, mode: Mode) -> Result<Reply> {
        let follow = if flags.contains(OFlags::NOFOLLOW) {
            AtFlags::SYMLINK_NOFOLLOW
        } else {
            AtFlags::empty()
        };
        let folder = self.object(fd, text, follow)?;
        let path = folder.path.as_ref().ok_or(Errno::NOENT)?;
        let verdict = self
            .domain
            .policy
            .files
            .may_change(path, &|bearer| self.is_old(bearer));
        if !verdict.allowed
            && !self.opens_as_scratch(path, &verdict)
            && kind(&folder.status) == FileType::Directory
        {
            return Err(self.refuse(path, verdict.rule));
        }
        self.confirm_with_umask()?;
        Ok(file(openat(&folder.fd, ".", flags | OURS, mode)?, flags))
    }

    /// The kernel resolves a path under `openat2`'s restrictions.
    pub(super) fn entry_within(
        &mut self,
        fd: i32,
        text: &[u8],
        follows: bool,
        resolve: ResolveFlags,
    ) -> Result<Entry> {
        let start = self.state.procfs.handle(self.caller, fd)?;
        let find = |text: &[u8], flags| {
            openat2(
                &start,
                text,
                flags,
                Mode::empty(),
                resolve | ResolveFlags::NO_MAGICLINKS,
            )
        };
        match find(
            text,
            if follows {
                HANDLE
            } else {
                HANDLE | OFlags::NOFOLLOW
            },
        ) {
            Ok(found) => {
                let path = self.held(found)?.path.ok_or(Errno::NOENT)?;
                self.entry(libc::AT_FDCWD, path.as_os_str().as_encoded_bytes())
            }
            Err(Errno::NOENT) if !text.is_empty() => {
                let (above, name, slash) = split(text);
                let (folder, path) =
                    self.with_path(find(if above.is_empty() { b"." } else { above }, FOLDER)?)?;
                Ok(Entry::new(folder, path, name, slash))
            }
            Err(errno) => Err(errno),
        }
    }
}
