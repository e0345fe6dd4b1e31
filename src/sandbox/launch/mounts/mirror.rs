//! Building a mirror: a tmpfs that shows a folder of the host name by name.

use std::ffi::OsStr;
use std::fs::FileType;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;

use anyhow::{Context, Result};
use config_translator::oci::Mirror;
use rustix::fs::{self, AtFlags, Gid, Mode, Uid};
use rustix::io::Errno;
use rustix::mount::{
    MountAttrFlags as Flags, MoveMountFlags, OpenTreeFlags, move_mount, open_tree,
};

use super::trees;

pub const PLAIN: Flags = Flags::MOUNT_ATTR_NOSUID.union(Flags::MOUNT_ATTR_NODEV);

/// An empty one, detached and writable.
pub fn make(mirror: &Mirror) -> rustix::io::Result<OwnedFd> {
    let tree = trees::make("tmpfs", PLAIN, &[&format!("mode={:o}", mirror.mode)])?;
    let (user, group) = (Uid::from_raw(mirror.owner.0), Gid::from_raw(mirror.owner.1));
    // An ordinary user's namespace knows no other owner.
    let _ = fs::chownat(&tree, "", Some(user), Some(group), AtFlags::EMPTY_PATH);
    Ok(tree)
}

/// A detached copy of the mounts at `name` in the folder `source`, which `mirror` shows.
pub fn copy_entry(source: &OwnedFd, name: &OsStr, mirror: &Mirror) -> rustix::io::Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_NO_AUTOMOUNT
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    let tree = open_tree(source, name, how)?;
    let mut flags = PLAIN;
    flags.set(Flags::MOUNT_ATTR_RDONLY, mirror.is_read_only);
    srt_sys::mount::restrict(tree.as_fd(), flags, true)?;
    Ok(tree)
}

/// Makes something to mount on. A listing gives its type, so that is the real one.
pub fn make_placeholder(
    folder: &OwnedFd,
    name: &OsStr,
    kind: fs::FileType,
) -> rustix::io::Result<()> {
    match kind {
        fs::FileType::Directory => fs::mkdirat(folder, name, Mode::empty()),
        fs::FileType::Fifo | fs::FileType::Socket => {
            fs::mknodat(folder, name, kind, Mode::empty(), 0)
        }
        _ => fs::mknodat(folder, name, fs::FileType::RegularFile, Mode::empty(), 0),
    }
}

fn raw_type(kind: FileType) -> fs::FileType {
    match kind {
        _ if kind.is_dir() => fs::FileType::Directory,
        _ if kind.is_fifo() => fs::FileType::Fifo,
        _ if kind.is_socket() => fs::FileType::Socket,
        _ => fs::FileType::RegularFile,
    }
}

/// Whether a name could not be shown for having gone or changed since it was listed, or for being a
/// dead mount. It is left out, and the watcher shows it once there is something to show.
pub fn is_passing(errno: Errno) -> bool {
    [
        Errno::NOENT,
        Errno::INVAL,
        Errno::NOTDIR,
        Errno::LOOP,
        Errno::NOTCONN,
        Errno::STALE,
        Errno::ACCESS,
    ]
    .contains(&errno)
}

/// Fills the attached mirror `tree` before any workload runs.
pub fn fill(tree: &OwnedFd, source: &OwnedFd, mirror: &Mirror) -> Result<()> {
    for (name, kind) in &mirror.planned {
        make_placeholder(tree, name, raw_type(*kind))?;
    }
    let show = |name: &OsStr, kind: FileType| {
        if kind.is_symlink() {
            return fs::symlinkat(fs::readlinkat(source, name, Vec::new())?, tree, name);
        }
        let entry = copy_entry(source, name, mirror)?;
        make_placeholder(tree, name, raw_type(kind))?;
        move_mount(
            &entry,
            "",
            tree,
            name,
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
        )
    };
    for (name, kind) in &mirror.bound {
        match show(name, *kind) {
            Err(errno) if is_passing(errno) => {}
            shown => shown.with_context(|| format!("showing {name:?}"))?,
        }
    }
    Ok(())
}
