//! Detached mounts: masks and new filesystems, and attaching one by descriptor.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use config_translator::oci::MASK;
use rustix::fs::{FileType, fstat, makedev};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags as Flags, MoveMountFlags, fsconfig_create,
    fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount,
};

use super::OWN_FOLDER;
use super::options::{copy, handle};

pub const INERT: Flags = Flags::MOUNT_ATTR_RDONLY
    .union(Flags::MOUNT_ATTR_NOSUID)
    .union(Flags::MOUNT_ATTR_NODEV)
    .union(Flags::MOUNT_ATTR_NOEXEC);

pub fn is_folder(fd: &OwnedFd) -> rustix::io::Result<bool> {
    Ok(FileType::from_raw_mode(fstat(fd)?.st_mode).is_dir())
}

/// A filesystem's device, and its random id: a device's number alone is soon used again.
pub type FilesystemId = (u64, u64);

pub fn filesystem_id(fd: &OwnedFd) -> rustix::io::Result<FilesystemId> {
    Ok((fstat(fd)?.st_dev, rustix::fs::fstatvfs(fd)?.f_fsid))
}

/// Where the content of a shown file is kept.
pub fn backing_file(index: usize) -> PathBuf {
    format!("{OWN_FOLDER}/.shown-{index}").into()
}

pub fn file_mask() -> Result<OwnedFd> {
    let null = handle(Path::new(MASK))?;
    let status = fstat(&null)?;
    let is_device = FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice;
    ensure!(
        is_device && status.st_rdev == makedev(1, 3),
        "{MASK} is not the null device"
    );
    Ok(copy(&null, INERT)?)
}

/// Makes a file in `folder`, which is [`OWN_FOLDER`], that only a workload which overrides file modes can
/// open. It has the size and mtime of the regular file at `path`, so git takes it for unchanged.
pub fn make_likeness(folder: &OwnedFd, path: &Path) -> Option<PathBuf> {
    use std::hash::{DefaultHasher, Hash, Hasher};
    use std::os::unix::fs::MetadataExt;
    let status = path.symlink_metadata().ok().filter(fs::Metadata::is_file)?;
    let mut hash = DefaultHasher::new();
    path.hash(&mut hash);
    let name = format!(".mask-{:x}", hash.finish());
    let flags =
        rustix::fs::OFlags::WRONLY | rustix::fs::OFlags::CREATE | rustix::fs::OFlags::CLOEXEC;
    let file =
        fs::File::from(rustix::fs::openat(folder, &name, flags, rustix::fs::Mode::empty()).ok()?);
    rustix::fs::fchmod(
        &file,
        rustix::fs::Mode::from_raw_mode(status.mode() & 0o100),
    )
    .ok()?;
    file.set_len(status.len())
        .and_then(|()| file.set_modified(status.modified()?))
        .ok()?;
    Some(Path::new(OWN_FOLDER).join(name))
}

/// A folder of this process's own in `/proc`, which nothing under the workload's Landlock rules can
/// open, whatever its capabilities.
pub fn seal() -> Result<OwnedFd> {
    Ok(handle(&fs::canonicalize("/proc/self/map_files")?)?)
}

/// A workload that overrides file modes could list an empty folder of mode 0, so it gets the [`seal`].
pub fn folder_mask(seal: Option<&OwnedFd>) -> rustix::io::Result<OwnedFd> {
    seal.map_or_else(
        || make("tmpfs", INERT, &["mode=000"]),
        |seal| copy(seal, INERT),
    )
}

pub fn move_onto(tree: &OwnedFd, target: &OwnedFd) -> rustix::io::Result<()> {
    let by_descriptor =
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    move_mount(tree, "", target, "", by_descriptor)
}

pub fn make(kind: &str, flags: Flags, parameters: &[&str]) -> rustix::io::Result<OwnedFd> {
    make_from(kind, kind, flags, parameters)
}

pub fn make_from(
    kind: &str,
    source: &str,
    flags: Flags,
    parameters: &[&str],
) -> rustix::io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    if let Some(label) = LABEL.get().filter(|_| kind == "tmpfs") {
        rustix::mount::fsconfig_set_string(&context, "context", label)?;
    }
    fsconfig_set_string(&context, "source", source)?;
    for parameter in parameters {
        match parameter.split_once('=') {
            Some((key, value)) => fsconfig_set_string(&context, key, value)?,
            None => fsconfig_set_flag(&context, *parameter)?,
        }
    }
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)
}

static LABEL: std::sync::OnceLock<String> = std::sync::OnceLock::new();

/// Gives an SELinux label to each tmpfs that this process and its children make.
pub fn label_with(label: Option<&str>) {
    label.inspect(|label| _ = LABEL.set((*label).to_owned()));
}
