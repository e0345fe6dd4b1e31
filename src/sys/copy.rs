//! Making a file the same as another in all but its inode.

use std::fs::File;
use std::io::{self, Read};

use rustix::fs::{
    Gid, Mode, SeekFrom, Timespec, Timestamps, Uid, XattrFlags, fchmod, fchown, fgetxattr,
    flistxattr, fremovexattr, fsetxattr, fstat, ftruncate, futimens, ioctl_ficlone, seek,
};
use rustix::io::{Errno, Result};

/// `XATTR_SIZE_MAX` and `XATTR_LIST_MAX`.
pub const MAX_ATTRIBUTE: usize = 65536;

/// What the copy needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    /// All.
    Kept,
    /// All but the bytes: the caller is about to empty it.
    Dropped,
    /// The bytes, mode and times, and what it can be given of the rest.
    Spare,
}

/// Each step would undo one that came after it: a write or a new owner clears the set-id bits.
pub fn fill(copy: &File, source: &File, content: Content) -> Result<()> {
    let (status, fresh) = (fstat(source)?, fstat(copy)?);
    fchmod(copy, Mode::RUSR | Mode::WUSR)?;
    if content != Content::Dropped && ioctl_ficlone(copy, source).is_err() {
        copy_data(copy, source)?;
        ftruncate(copy, status.st_size.cast_unsigned())?;
    }
    let user = (status.st_uid != fresh.st_uid).then(|| Uid::from_raw(status.st_uid));
    let group = (status.st_gid != fresh.st_gid).then(|| Gid::from_raw(status.st_gid));
    let owned = fchown(copy, user, group).and(copy_attributes(copy, source));
    if content != Content::Spare {
        owned?;
    }
    fchmod(copy, Mode::from_raw_mode(status.st_mode))?;
    let time = |tv_sec, nanoseconds| Timespec {
        tv_sec,
        tv_nsec: i64::try_from(nanoseconds).unwrap_or(0),
    };
    let times = Timestamps {
        last_access: time(status.st_atime, status.st_atime_nsec),
        last_modification: time(status.st_mtime, status.st_mtime_nsec),
    };
    futimens(copy, &times)
}

/// Holes stay holes.
fn copy_data(mut copy: &File, source: &File) -> Result<()> {
    let mut end = 0;
    loop {
        let start = match seek(source, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(()),
            found => found?,
        };
        end = seek(source, SeekFrom::Hole(start))?;
        seek(source, SeekFrom::Start(start))?;
        seek(copy, SeekFrom::Start(start))?;
        io::copy(&mut source.take(end - start), &mut copy)
            .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
    }
}

fn attributes(file: &File) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut buffer = vec![0; MAX_ATTRIBUTE];
    let length = match flistxattr(file, &mut buffer[..]) {
        Err(Errno::NOTSUP) => 0,
        listed => listed?,
    };
    let list = buffer[..length].to_vec();
    let names = list.split(|byte| *byte == 0);
    let read = names.filter(|name| !name.is_empty()).map(|name| {
        let length = fgetxattr(file, name, &mut buffer[..])?;
        Ok((name.to_vec(), buffer[..length].to_vec()))
    });
    read.collect()
}

fn copy_attributes(copy: &File, source: &File) -> Result<()> {
    let (mut wanted, inherited) = (attributes(source)?, attributes(copy)?);
    for (name, _) in &inherited {
        if name.starts_with(b"system.") && !wanted.iter().any(|(own, _)| own == name) {
            fremovexattr(copy, &name[..])?;
        }
    }
    // An ACL can take away the right to write that the others need.
    wanted.sort_by_key(|(name, _)| name.starts_with(b"system."));
    for attribute @ (name, value) in &wanted {
        // The kernel drops a file's capabilities when it is written.
        if !inherited.contains(attribute) && name != b"security.capability" {
            fsetxattr(copy, &name[..], value, XattrFlags::empty())?;
        }
    }
    Ok(())
}
