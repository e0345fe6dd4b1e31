//! Walking folders that a workload may have filled, or may be changing. Every step is taken from a
//! descriptor, and none follows a symlink.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::sys::stat::{FchmodatFlags, fchmodat};
use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat, openat, renameat, statat, unlinkat,
};
use rustix::io::Errno;

/// Each level holds a descriptor.
pub const MAX_DEPTH: usize = 64;

pub fn enter(folder: impl AsFd, name: impl AsRef<OsStr>) -> io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(folder, name.as_ref(), flags, Mode::empty())?)
}

/// What is in `folder`. An entry that vanishes meanwhile is left out.
pub fn entries(folder: &OwnedFd) -> io::Result<Vec<(OsString, Stat)>> {
    let mut found = Vec::new();
    for entry in Dir::read_from(folder)? {
        let name = OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned();
        if name != "." && name != ".." {
            let status = statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW);
            found.extend(status.map(|status| (name, status)));
        }
    }
    Ok(found)
}

pub fn kind(status: &Stat) -> FileType {
    FileType::from_raw_mode(status.st_mode)
}

/// The bytes that the files beneath `path` take, as far as they can be seen.
pub fn size(path: &Path) -> u64 {
    fn add(folder: &OwnedFd, depth: usize, seen: &mut HashSet<u64>) -> u64 {
        let mut bytes = 0;
        for (name, status) in entries(folder).unwrap_or_default() {
            if status.st_nlink == 1 || seen.insert(status.st_ino) {
                bytes += u64::try_from(status.st_blocks).unwrap_or(0) * 512;
            }
            if kind(&status).is_dir() && depth < MAX_DEPTH {
                bytes += enter(folder, &name).map_or(0, |inner| add(&inner, depth + 1, seen));
            }
        }
        bytes
    }
    enter(CWD, path).map_or(0, |top| add(&top, 0, &mut HashSet::new()))
}

/// Removes the folder at `path`, if there is one, whatever the modes and the depth inside.
pub fn remove(path: &Path) -> io::Result<()> {
    remove_at(CWD, path)
}

pub(crate) fn remove_at(folder: impl AsFd, name: impl AsRef<OsStr>) -> io::Result<()> {
    let top = match enter(&folder, &name) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        opened => opened?,
    };
    while empty(&top, &top, 0)? {}
    Ok(unlinkat(folder, name.as_ref(), AtFlags::REMOVEDIR)?)
}

/// What lies too deep is moved to `top`. Says whether anything was.
fn empty(top: &OwnedFd, folder: &OwnedFd, depth: usize) -> io::Result<bool> {
    let mut moved = false;
    for (name, status) in entries(folder)? {
        let removed = if kind(&status).is_dir() {
            // Go leaves its modules read-only. If this fails, the next step says why.
            let (owner, how) = (
                nix::sys::stat::Mode::S_IRWXU,
                FchmodatFlags::NoFollowSymlink,
            );
            if status.st_mode & 0o700 != 0o700 {
                let _ = fchmodat(Some(folder.as_raw_fd()), name.as_os_str(), owner, how);
            }
            if depth == MAX_DEPTH {
                moved = true;
                renameat(folder, &name, top, format!("deep-{}", status.st_ino))
            } else {
                moved |= empty(top, &enter(folder, &name)?, depth + 1)?;
                unlinkat(folder, &name, AtFlags::REMOVEDIR)
            }
        } else {
            unlinkat(folder, &name, AtFlags::empty())
        };
        if removed != Err(Errno::NOENT) {
            removed?;
        }
    }
    Ok(moved)
}
