//! Reading one mount of a spec.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use config_translator::oci::{COPY_SYMLINK, MASK, MIRROR, TEMPORARY_SOURCE};
use oci_spec::runtime::Mount;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags as Flags, OpenTreeFlags, open_tree};

pub enum Step<'a> {
    /// A detached copy of the source.
    Attach(OwnedFd),
    /// Hiding a file. The cover is taken from `/dev` as it will be by then.
    Mask,
    Symlink(PathBuf),
    /// The folder that a mirror shows.
    Mirror(OwnedFd),
    Filesystem {
        kind: &'a str,
        flags: Flags,
        parameters: Vec<&'a str>,
    },
    /// A folder of the one tmpfs that holds the temporary space.
    Temporary(Flags, Vec<&'a str>),
    /// The path has gone since it was planned.
    Nothing,
}

/// The plan's paths have no symlinks. One that has appeared since could lead anywhere.
pub fn handle(path: &Path) -> rustix::io::Result<OwnedFd> {
    openat2(
        CWD,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )
}

/// A detached copy of the mounts at `source`, with `flags` added. Submounts always come along,
/// since a user namespace may not look beneath them.
pub fn copy(source: &OwnedFd, flags: Flags) -> rustix::io::Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    let tree = open_tree(source, "", how | OpenTreeFlags::AT_RECURSIVE)?;
    srt_sys::mount::restrict(tree.as_fd(), flags, true)?;
    Ok(tree)
}

pub fn is_mirror(mount: &Mount) -> bool {
    mount.typ().as_deref() == Some(MIRROR)
}

/// What one of the planner's mounts binds, if it is neither a mask nor a symlink.
pub fn bind_source(mount: &Mount) -> Option<&Path> {
    let binds = mount
        .options()
        .iter()
        .flatten()
        .any(|option| option == "rbind");
    mount.source().as_deref().filter(|_| binds)
}

pub fn prepare(mount: &Mount) -> Result<Step<'_>> {
    let kind = mount.typ().as_deref().unwrap_or("bind");
    let (mut flags, mut parameters, mut binds) = (Flags::empty(), Vec::new(), kind == "bind");
    for option in mount.options().iter().flatten() {
        match option.as_str() {
            "ro" => flags |= Flags::MOUNT_ATTR_RDONLY,
            "nosuid" => flags |= Flags::MOUNT_ATTR_NOSUID,
            "nodev" => flags |= Flags::MOUNT_ATTR_NODEV,
            "noexec" => flags |= Flags::MOUNT_ATTR_NOEXEC,
            "bind" | "rbind" => binds = true,
            "rw" | "private" | "rprivate" => {}
            other => parameters.push(other),
        }
    }
    if is_mirror(mount) {
        return match handle(mount.destination()) {
            Err(Errno::NOENT) => Ok(Step::Nothing),
            folder => Ok(Step::Mirror(folder?)),
        };
    }
    if !binds && mount.source().as_deref() == Some(Path::new(TEMPORARY_SOURCE)) {
        return Ok(Step::Temporary(flags, parameters));
    }
    if !binds {
        return Ok(Step::Filesystem {
            kind,
            flags,
            parameters,
        });
    }
    let source = mount.source().as_deref().context("it has no source")?;
    match parameters[..] {
        [] if source == Path::new(MASK) && flags.contains(Flags::MOUNT_ATTR_NODEV) => {
            Ok(Step::Mask)
        }
        [] => match handle(source) {
            Err(Errno::NOENT) if source == mount.destination() => Ok(Step::Nothing),
            opened => Ok(Step::Attach(copy(
                &opened.with_context(|| format!("opening {}", source.display()))?,
                flags,
            )?)),
        },
        [COPY_SYMLINK] => Ok(Step::Symlink(std::fs::read_link(source)?)),
        _ => bail!("a bundle whose root is / cannot have the options {parameters:?}"),
    }
}
