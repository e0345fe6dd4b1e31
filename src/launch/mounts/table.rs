//! Attaching mounts, and making the places for them in filesystems of our own.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use config_translator::oci::{MASK, TEMPORARY_SOURCE};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, chmodat, fstat, makedev, mkdirat, openat};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags as Flags, MoveMountFlags, fsconfig_create,
    fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount,
};

use super::options::{Step, copy, handle};
use super::{Extras, OWN_FOLDER};
use crate::launch::level::WEAKER;
use crate::sys;

const INERT: Flags = Flags::MOUNT_ATTR_RDONLY
    .union(Flags::MOUNT_ATTR_NOSUID)
    .union(Flags::MOUNT_ATTR_NODEV)
    .union(Flags::MOUNT_ATTR_NOEXEC);

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

#[derive(Default)]
pub struct Table {
    /// The device of each tmpfs made here. Nothing is ever created on any other.
    own: Vec<u64>,
    /// Those that become read-only once they are furnished.
    unsealed: Vec<OwnedFd>,
    /// The root of the temporary space, which the first of its folders covers.
    temporary: Option<OwnedFd>,
}

fn is_folder(fd: &OwnedFd) -> Result<bool> {
    Ok(FileType::from_raw_mode(fstat(fd)?.st_mode).is_dir())
}

impl Table {
    pub fn carry_out(&mut self, step: Step<'_>, at: &Path, extras: &Extras<'_>) -> Result<()> {
        match step {
            Step::Nothing => Ok(()),
            Step::Attach(tree) => self.attach(&tree, at),
            Step::Symlink(target) if self.make_parents(at)? => Ok(symlink(target, at)?),
            Step::Symlink(_) => Ok(()),
            Step::Temporary(flags, parameters) => self.attach_temporary(flags, &parameters, at),
            Step::Mask => {
                let null = handle(Path::new(MASK))?;
                let status = fstat(&null)?;
                let is_device =
                    FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice;
                ensure!(
                    is_device && status.st_rdev == makedev(1, 3),
                    "{MASK} is not the null device"
                );
                cover(&copy(&null, INERT)?, at)
            }
            Step::Filesystem {
                kind: "tmpfs",
                parameters,
                ..
            } if parameters == ["mode=000"] => match extras.seals {
                true => cover(
                    &copy(&handle(&fs::canonicalize("/proc/self/map_files")?)?, INERT)?,
                    at,
                ),
                false => cover(&make("tmpfs", INERT, &parameters)?, at),
            },
            Step::Filesystem {
                kind: "tmpfs",
                flags,
                parameters,
            } => {
                let tree = make(
                    "tmpfs",
                    flags.difference(Flags::MOUNT_ATTR_RDONLY),
                    &parameters,
                )?;
                self.attach(&tree, at)?;
                self.own.push(fstat(&tree)?.st_dev);
                self.unsealed
                    .extend(flags.contains(Flags::MOUNT_ATTR_RDONLY).then_some(tree));
                let links = DEVICE_LINKS.iter().filter(|_| at == Path::new("/dev"));
                Ok(links
                    .into_iter()
                    .try_for_each(|(link, target)| symlink(target, link))?)
            }
            Step::Filesystem {
                kind: "proc",
                flags,
                parameters,
            } => match make("proc", flags, &parameters) {
                Err(Errno::PERM) if extras.may_keep_proc => self.freeze(at),
                Err(Errno::PERM) => bail!(
                    "a fresh /proc is forbidden where parts of the host's are covered, as in a \
                     container. To keep the host's, which shows its processes, {WEAKER}"
                ),
                tree => self.attach(&tree?, at),
            },
            Step::Filesystem {
                kind,
                flags,
                parameters,
            } => self.attach(&make(kind, flags, &parameters)?, at),
        }
    }

    fn attach_temporary(&mut self, flags: Flags, parameters: &[&str], at: &Path) -> Result<()> {
        let root = match self.temporary.take() {
            Some(root) => root,
            None => {
                let root = make_from("tmpfs", TEMPORARY_SOURCE, flags, parameters)?;
                // Before Linux 6.15 only an attached mount can be copied.
                self.attach(&root, at)?;
                self.own.push(fstat(&root)?.st_dev);
                root
            }
        };
        let name = at.file_name().context("it has no name")?;
        mkdirat(&root, name, Mode::RWXU)?;
        chmodat(&root, name, Mode::from_raw_mode(0o1777), AtFlags::empty())?;
        let folder = openat(&root, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        self.temporary = Some(root);
        self.attach(&copy(&folder, flags)?, at)
    }

    fn attach(&self, tree: &OwnedFd, at: &Path) -> Result<()> {
        let target = match handle(at) {
            Err(Errno::NOENT) if self.make_parents(at)? => {
                if is_folder(tree)? {
                    fs::create_dir(at)
                } else {
                    fs::write(at, "")
                }?;
                handle(at)
            }
            other => other,
        };
        Ok(move_onto(tree, &target?)?)
    }

    /// Makes the folders above `at` like the one that holds them. Returns whether that is ours.
    fn make_parents(&self, at: &Path) -> Result<bool> {
        let mut missing = Vec::new();
        for folder in at.ancestors().skip(1) {
            let status = match handle(folder) {
                Err(Errno::NOENT) => {
                    missing.push(folder);
                    continue;
                }
                other => fstat(other?)?,
            };
            // An engine's `/dev` is a tmpfs of the container's own.
            if !self.own.contains(&status.st_dev) && at != Path::new(OWN_FOLDER) {
                return Ok(false);
            }
            for folder in missing.into_iter().rev() {
                fs::create_dir(folder)?;
                rustix::fs::chmod(folder, Mode::from_raw_mode(status.st_mode))?;
            }
            break;
        }
        Ok(true)
    }

    /// Makes `path` read-only if it exists.
    pub fn freeze(&self, path: &Path) -> Result<()> {
        match handle(path) {
            Err(Errno::NOENT) => Ok(()),
            found => found
                .and_then(|found| move_onto(&copy(&found, Flags::MOUNT_ATTR_RDONLY)?, &found))
                .map_err(Into::into),
        }
    }

    /// Makes `content` appear at `path`, unless that is absent or hidden.
    pub fn show(&self, index: usize, path: &Path, content: &[u8]) -> Result<()> {
        let is_new = path.starts_with(OWN_FOLDER);
        if !is_new && !path.is_file() {
            return Ok(());
        }
        let own = if is_new {
            path.to_owned()
        } else {
            PathBuf::from(format!("{OWN_FOLDER}/.shown-{index}"))
        };
        ensure!(self.make_parents(&own)?, "{OWN_FOLDER} is missing");
        fs::write(&own, content)?;
        fs::set_permissions(&own, fs::Permissions::from_mode(0o444))?;
        if is_new {
            Ok(())
        } else {
            cover(&copy(&handle(&own)?, INERT)?, path)
        }
    }

    /// A working directory inside a hidden folder is made there, empty.
    pub fn finish(self, cwd: &Path) -> Result<()> {
        if fs::metadata(cwd).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            self.make_parents(&cwd.join("-"))
                .context("making the working directory")?;
        }
        let seal =
            |tree: &OwnedFd| sys::mount::restrict(tree.as_fd(), Flags::MOUNT_ATTR_RDONLY, false);
        Ok(self.unsealed.iter().try_for_each(seal)?)
    }
}

/// What has gone since it was planned needs no cover.
fn cover(tree: &OwnedFd, at: &Path) -> Result<()> {
    match handle(at).and_then(|target| move_onto(tree, &target)) {
        Err(Errno::NOENT) if !at.exists() => Ok(()),
        other => Ok(other?),
    }
}

fn move_onto(tree: &OwnedFd, target: &OwnedFd) -> rustix::io::Result<()> {
    let by_descriptor =
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    move_mount(tree, "", target, "", by_descriptor)
}

fn make(kind: &str, flags: Flags, parameters: &[&str]) -> rustix::io::Result<OwnedFd> {
    make_from(kind, kind, flags, parameters)
}

fn make_from(
    kind: &str,
    source: &str,
    flags: Flags,
    parameters: &[&str],
) -> rustix::io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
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
