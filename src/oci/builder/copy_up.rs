//! `tmpcopyup`: filling a tmpfs with what the image has in its place.

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, ensure};
use rustix::fs::{self, AtFlags, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;

const MAX_DEPTH: usize = 256;

/// Copies folders, files and links. No link is followed, and later mounts are left alone.
pub fn copy(from: BorrowedFd<'_>, to: BorrowedFd<'_>) -> Result<()> {
    copy_folder(from, to, 0)
}

fn copy_folder(from: BorrowedFd<'_>, to: BorrowedFd<'_>, depth: usize) -> Result<()> {
    ensure!(
        depth < MAX_DEPTH,
        "the folders are nested more than {MAX_DEPTH} deep"
    );
    for entry in Dir::read_from(from)? {
        let entry = entry?;
        let name = entry.file_name();
        if name != c"." && name != c".." {
            copy_entry(from, to, name, depth)
                .with_context(|| name.to_string_lossy().into_owned())?;
        }
    }
    Ok(())
}

fn copy_entry(from: BorrowedFd<'_>, to: BorrowedFd<'_>, name: &CStr, depth: usize) -> Result<()> {
    let stat = fs::statat(from, name, AtFlags::SYMLINK_NOFOLLOW)?;
    let mode = Mode::from_raw_mode(stat.st_mode);
    let open = |folder, flags, mode| {
        fs::openat2(
            folder,
            name,
            flags | OFlags::CLOEXEC,
            mode,
            ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV,
        )
    };
    let source = || open(from, OFlags::RDONLY | OFlags::NONBLOCK, Mode::empty());
    let made = match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => {
            let _ = fs::mkdirat(to, name, mode);
            open(to, OFlags::RDONLY | OFlags::DIRECTORY, Mode::empty()).map(Some)
        }
        FileType::RegularFile => {
            open(to, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, mode).map(Some)
        }
        FileType::Symlink => {
            fs::symlinkat(fs::readlinkat(from, name, Vec::new())?, to, name).map(|()| None)
        }
        _ => return Ok(()),
    };
    let mut made = match made {
        Err(Errno::EXIST | Errno::XDEV | Errno::NOTDIR) => return Ok(()),
        made => made?.map(File::from),
    };
    match &mut made {
        Some(folder) if FileType::from_raw_mode(stat.st_mode).is_dir() => {
            copy_folder(source()?.as_fd(), folder.as_fd(), depth + 1)?
        }
        Some(file) => drop(std::io::copy(&mut File::from(source()?), file)?),
        None => {}
    }
    let (user, group) = (Uid::from_raw(stat.st_uid), Gid::from_raw(stat.st_gid));
    match fs::chownat(to, name, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW) {
        // The user namespace does not map the owner.
        Err(Errno::INVAL) => {}
        result => result?,
    }
    Ok(made.map_or(Ok(()), |made| fs::fchmod(made, mode))?)
}
