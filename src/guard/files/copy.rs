//! Giving a file's name to a copy that differs in nothing but its inode.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{AtFlags, Mode, OFlags, fstat, openat, renameat, unlinkat};
use rustix::io::{Errno, Result};
use rustix::rand::{GetRandomFlags, getrandom};
use srt_sys::copy::fill;
pub(super) use srt_sys::copy::{Content, MAX_ATTRIBUTE};

use crate::lookup::{Entry, Object, same_file};
use crate::procfs::{HANDLE, path_to};

/// It does not wait for a lease to be given up.
pub(super) fn open_source(file: &Object) -> Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    rustix::fs::open(path_to(file.fd.as_fd()), flags, Mode::empty()).map(File::from)
}

/// For a copy until it is whole.
pub(super) fn draft_name() -> Result<String> {
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty())?;
    Ok(format!(".srt-copy-{:016x}", u64::from_ne_bytes(random)))
}

/// Returns a handle of the copy. On failure `entry` is as it was.
pub(super) fn replace_with_copy(source: &File, entry: &Entry, content: Content) -> Result<OwnedFd> {
    let name = draft_name()?;
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let copy = File::from(openat(&entry.folder, &name, flags, Mode::empty())?);
    let replace = || {
        fill(&copy, source, content)?;
        let handle = rustix::fs::open(path_to(copy.as_fd()), HANDLE, Mode::empty())?;
        // The host may have saved a new file there meanwhile.
        if !same_file(&entry.status()?.ok_or(Errno::STALE)?, &fstat(source)?) {
            return Err(Errno::STALE);
        }
        renameat(&entry.folder, &name, &entry.folder, &entry.name).map(|()| handle)
    };
    replace().inspect_err(|_| {
        let _ = unlinkat(&entry.folder, &name, AtFlags::empty());
    })
}
