//! Resolving a path as the caller would, to a descriptor and the true path of what it holds.
//!
//! The kernel resolves any path without symlinks. Those are followed here, since in the guard
//! `/proc/self`, and so `/dev/stdout`, would be the guard's own.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, Stat, fstat,
    fstatfs, lstat, openat, openat2, readlinkat, statat,
};
use rustix::io::{Errno, Result};

use super::procfs::HANDLE;
use super::request::Request;

const MAX_LINKS: u8 = 40;
/// How far above a folder whose path is too long for the kernel a shorter one is looked for.
const MAX_CLIMB: usize = 4096;
pub const FOLDER: OFlags = HANDLE.union(OFlags::DIRECTORY);
pub const LISTING: OFlags = OFlags::DIRECTORY
    .union(OFlags::NOFOLLOW)
    .union(OFlags::CLOEXEC);

/// A name in a folder. Nothing need bear it yet.
pub struct Entry {
    pub folder: OwnedFd,
    pub name: OsString,
    /// A slash followed the name.
    pub slash: bool,
    pub path: PathBuf,
}

/// An existing file.
pub struct Object {
    pub fd: OwnedFd,
    pub status: Stat,
    /// A pipe, a deleted file or one of another mount namespace has none.
    pub path: Option<PathBuf>,
}

/// Where a path ends once its last symlink has been followed.
pub enum End {
    /// With the status of what bears the name.
    Entry(Entry, Option<Stat>),
    /// It led through a link in `/proc` to a file that some process holds.
    Held(Object),
}

enum Link {
    Text(Vec<u8>),
    Jump(OwnedFd),
}

pub fn kind(status: &Stat) -> FileType {
    FileType::from_raw_mode(status.st_mode)
}

pub fn same_file(a: &Stat, b: &Stat) -> bool {
    (a.st_dev, a.st_ino) == (b.st_dev, b.st_ino)
}

/// The status of `name`, itself if it is a symlink, or `None` if there is no such name.
pub fn peek(folder: impl AsFd, name: impl rustix::path::Arg) -> Result<Option<Stat>> {
    match statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        other => other.map(Some),
    }
}

/// The names in an open folder.
pub fn names(folder: impl AsFd) -> Result<impl Iterator<Item = Result<(OsString, FileType)>>> {
    let named = |entry: rustix::fs::DirEntry| {
        (
            OsStr::from_bytes(entry.file_name().to_bytes()).to_owned(),
            entry.file_type(),
        )
    };
    let entries =
        Dir::new(rustix::io::fcntl_dupfd_cloexec(folder, 0)?)?.map(move |entry| entry.map(named));
    Ok(entries.filter(|entry| {
        !entry
            .as_ref()
            .is_ok_and(|(name, _)| name == "." || name == "..")
    }))
}

/// The same, with each kind found out where the filesystem does not list it.
pub fn kinds(folder: BorrowedFd<'_>) -> Result<impl Iterator<Item = Result<(OsString, FileType)>>> {
    Ok(names(folder)?.map(move |listed| match listed? {
        (name, FileType::Unknown) => {
            let status = peek(folder, &name)?.ok_or(Errno::NOENT)?;
            Ok((name, kind(&status)))
        }
        known => Ok(known),
    }))
}

/// The folder part, the last name, and whether a slash follows that.
pub fn split(text: &[u8]) -> (&[u8], &[u8], bool) {
    let Some(last) = text.iter().rposition(|byte| *byte != b'/') else {
        return (b"/", b".", false);
    };
    let start = text[..last]
        .iter()
        .rposition(|byte| *byte == b'/')
        .map_or(0, |slash| slash + 1);
    (&text[..start], &text[start..=last], last + 1 < text.len())
}

/// Whether `folder`, which ends in a slash, is spelled as the kernel would name it.
pub fn is_plain_and_absolute(folder: &[u8]) -> bool {
    let names = folder.split(|byte| *byte == b'/').skip(1);
    folder.starts_with(b"/")
        && names
            .filter(|name| matches!(*name, b"" | b"." | b".."))
            .count()
            == 1
}

impl Entry {
    pub fn new(folder: OwnedFd, mut path: PathBuf, name: &[u8], slash: bool) -> Self {
        match name {
            b"." => {}
            b".." => drop(path.pop()),
            name => path.push(OsStr::from_bytes(name)),
        }
        Self {
            folder,
            name: OsString::from_vec(name.to_vec()),
            slash,
            path,
        }
    }

    pub fn status(&self) -> Result<Option<Stat>> {
        peek(&self.folder, &self.name)
    }

    /// The name as the caller wrote it, for a call that never follows its last part.
    pub fn spelled(&self) -> OsString {
        let mut name = self.name.clone();
        name.extend(self.slash.then_some(OsStr::new("/")));
        name
    }

    pub fn into_object(self) -> Result<Object> {
        let flags = if self.slash { FOLDER } else { HANDLE } | OFlags::NOFOLLOW;
        let fd = openat(&self.folder, &self.name, flags, Mode::empty())?;
        Ok(Object {
            status: fstat(&fd)?,
            fd,
            path: Some(self.path),
        })
    }
}

impl Request<'_> {
    /// `text` starts from the caller's descriptor `fd`.
    pub(super) fn entry(&mut self, fd: i32, text: &[u8]) -> Result<Entry> {
        let start = match text.first() {
            None => return Err(Errno::NOENT),
            Some(b'/') => None,
            Some(_) => Some(self.state.procfs.start(self.caller, fd)?),
        };
        self.entry_from(start, text, &mut 0)
    }

    fn entry_from(&mut self, start: Option<OwnedFd>, text: &[u8], links: &mut u8) -> Result<Entry> {
        let (above, name, slash) = split(text);
        let from = start.as_ref().map_or(CWD, AsFd::as_fd);
        let direct = match above {
            b"" => Err(Errno::LOOP),
            above => openat2(
                from,
                above,
                FOLDER,
                Mode::empty(),
                ResolveFlags::NO_SYMLINKS,
            ),
        };

        let (folder, path) = match direct {
            Ok(folder) if is_plain_and_absolute(above) => (folder, OsStr::from_bytes(above).into()),
            Ok(folder) => self.with_path(folder)?,
            Err(Errno::LOOP) => {
                let folder = self.walk(start, above, links)?;
                self.with_path(folder)?
            }
            Err(errno) => return Err(errno),
        };
        Ok(Entry::new(folder, path, name, slash))
    }

    fn walk(&mut self, mut at: Option<OwnedFd>, text: &[u8], links: &mut u8) -> Result<OwnedFd> {
        let mut pending = Vec::new();
        let mut text = Some(text.to_vec());
        loop {
            if let Some(text) = text.take() {
                if text.starts_with(b"/") {
                    at = Some(openat(CWD, "/", FOLDER, Mode::empty())?);
                }
                pending.extend(
                    text.rsplit(|byte| *byte == b'/')
                        .filter(|name| !name.is_empty())
                        .map(<[u8]>::to_vec),
                );
            }
            let folder = at.as_ref().ok_or(Errno::NOENT)?.as_fd();
            let Some(name) = pending.pop() else {
                return at.ok_or(Errno::NOENT);
            };
            match self.link_at(folder, OsStr::from_bytes(&name), links)? {
                None => {
                    at = Some(openat(
                        folder,
                        name,
                        FOLDER | OFlags::NOFOLLOW,
                        Mode::empty(),
                    )?)
                }
                Some(Link::Jump(target)) => at = Some(target),
                Some(Link::Text(target)) => text = Some(target),
            }
        }
    }

    /// Where `name` leads, if it is a symlink.
    fn link_at(
        &mut self,
        folder: BorrowedFd<'_>,
        name: &OsStr,
        links: &mut u8,
    ) -> Result<Option<Link>> {
        let text = match readlinkat(folder, name, Vec::new()) {
            Err(Errno::INVAL) => return Ok(None),
            other => other,
        };
        *links += 1;
        if *links > MAX_LINKS {
            return Err(Errno::LOOP);
        }
        let path = self.state.procfs.name_of(folder).unwrap_or_default();
        if fstatfs(folder)?.f_type != PROC_SUPER_MAGIC {
            self.scan_around(&path.join(name))?;
            return Ok(Some(Link::Text(text?.into_bytes())));
        }
        let (process, thread) = (self.status()?.field("Tgid").to_owned(), self.caller.number);
        let procfs = &self.state.procfs;
        let owned_by = |number: &str| path.starts_with(Path::new("/proc").join(number));
        let descriptor = name
            .to_str()
            .and_then(|name| name.parse::<u32>().ok())
            .filter(|_| path.ends_with("fd"));
        Ok(Some(match (name.as_bytes(), descriptor) {
            (b"self", _) => Link::Text(process.into()),
            (b"thread-self", _) => Link::Text(format!("{process}/task/{thread}").into()),
            _ if path == Path::new("/proc") => Link::Text(text?.into_bytes()),
            _ if path
                .iter()
                .nth(2)
                .is_some_and(|number| procfs.is_own_thread(number))
                || !path.starts_with("/proc") =>
            {
                return Err(Errno::ACCESS);
            }
            // Landlock would keep the caller from a process outside its sandbox.
            _ if self.domain.shares_namespaces && !owned_by(&process) => return Err(Errno::ACCESS),
            (_, Some(fd)) if owned_by(&process) && text == Err(Errno::ACCESS) => {
                Link::Jump(procfs.copy(self.caller, fd.cast_signed())?)
            }
            _ => Link::Jump(openat(folder, name, HANDLE, Mode::empty())?),
        }))
    }

    /// Follows `entry` for as long as it is a symlink.
    pub(super) fn follow(&mut self, mut entry: Entry) -> Result<End> {
        let mut links = 0;
        loop {
            let status = match entry.status() {
                Err(Errno::ACCESS) if entry.path.starts_with("/proc") => None,
                Ok(Some(status)) if kind(&status) == FileType::Symlink => Some(status),
                other => return Ok(End::Entry(entry, other?)),
            };
            match self.link_at(entry.folder.as_fd(), &entry.name, &mut links)? {
                None => return Err(Errno::AGAIN),
                Some(Link::Jump(fd)) => return self.held(fd).map(End::Held),
                Some(Link::Text(mut target)) => {
                    // `fs.protected_symlinks` may forbid following another user's link.
                    let foreign = status
                        .is_some_and(|link| link.st_uid != rustix::process::geteuid().as_raw());
                    if foreign
                        && statat(&entry.folder, &entry.name, AtFlags::empty()).err()
                            == Some(Errno::ACCESS)
                    {
                        return Err(Errno::ACCESS);
                    }
                    target.extend(entry.slash.then_some(b'/'));
                    entry = self.entry_from(Some(entry.folder), &target, &mut links)?;
                }
            }
        }
    }

    /// The existing file that `text` names. With `AT_EMPTY_PATH` it may be `fd` itself.
    pub(super) fn object(&mut self, fd: i32, text: &[u8], flags: AtFlags) -> Result<Object> {
        if text.is_empty() && flags.contains(AtFlags::EMPTY_PATH) {
            return self.held(self.state.procfs.handle(self.caller, fd)?);
        }
        let entry = self.entry(fd, text)?;
        if flags.contains(AtFlags::SYMLINK_NOFOLLOW) && !entry.slash {
            return entry.into_object();
        }
        match self.follow(entry)? {
            End::Entry(entry, _) => entry.into_object(),
            End::Held(object) => Ok(object),
        }
    }

    /// The name that the kernel has for a descriptor counts only if it still leads to that file. A
    /// file that lives on under another name is judged by the one that it lost.
    pub(super) fn held(&self, fd: OwnedFd) -> Result<Object> {
        let status = fstat(&fd)?;
        let verify = |path: PathBuf| {
            let lost = path.as_os_str().as_bytes().strip_suffix(b" (deleted)");
            match (lstat(&path), lost) {
                (Ok(found), _) if same_file(&found, &status) => Some(path),
                (Err(Errno::ACCESS), None) => Some(path),
                (_, Some(lost)) if status.st_nlink > 0 => Some(OsStr::from_bytes(lost).into()),
                _ => None,
            }
        };
        let path = self.state.procfs.name_of(fd.as_fd()).ok();
        Ok(Object {
            path: path.filter(|path| path.is_absolute()).and_then(verify),
            fd,
            status,
        })
    }

    /// The kernel names nothing whose path is longer than a page, so the rest is found by listing
    /// the folders above.
    pub(super) fn with_path(&self, folder: OwnedFd) -> Result<(OwnedFd, PathBuf)> {
        let mut below: Vec<OsString> = Vec::new();
        let mut above: Option<OwnedFd> = None;
        while below.len() < MAX_CLIMB {
            let at = above.as_ref().unwrap_or(&folder);
            match self.state.procfs.name_of(at.as_fd()) {
                Ok(mut path) if path.is_absolute() => {
                    path.extend(below.iter().rev());
                    return Ok((folder, path));
                }
                Ok(_) => return Err(Errno::NOTDIR),
                Err(Errno::NAMETOOLONG) => {}
                Err(errno) => return Err(errno),
            }
            let (own, parent) = (fstat(at)?, openat(at, "..", LISTING, Mode::empty())?);
            let is_own = |name: &OsString| {
                peek(&parent, name)
                    .is_ok_and(|found| found.is_some_and(|found| same_file(&found, &own)))
            };
            below.push(
                names(&parent)?
                    .flatten()
                    .map(|(name, _)| name)
                    .find(is_own)
                    .ok_or(Errno::NOENT)?,
            );
            above = Some(parent);
        }
        Err(Errno::NAMETOOLONG)
    }
}
