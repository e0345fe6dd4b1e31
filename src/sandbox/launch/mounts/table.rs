//! Attaching mounts, and making the places for them in filesystems of our own.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use config_translator::oci::TEMPORARY_SOURCE;
use rustix::fs::{AtFlags, Mode, OFlags, chmodat, fstat, mkdirat, openat};
use rustix::io::Errno;
use rustix::mount::MountAttrFlags as Flags;

use super::options::{Step, copy, handle};
use super::trees::{
    self, FilesystemId, INERT, backing_file, file_mask, filesystem_id, folder_mask, is_folder,
    make, make_from, move_onto, seal,
};
use super::{Extras, OWN_FOLDER, mirror};
use crate::launch::level::WEAKER;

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
    shown: HashSet<usize>,
    /// The root of the temporary space, which the first of its folders covers.
    temporary: Option<OwnedFd>,
    /// That filesystem, if `/tmp` is on it.
    private: Option<FilesystemId>,
}

impl Table {
    pub fn carry_out(&mut self, step: Step<'_>, at: &Path, extras: &Extras<'_>) -> Result<()> {
        match step {
            Step::Nothing => Ok(()),
            Step::Attach(tree) => self.attach(&tree, at),
            Step::Symlink(target) if self.make_parents(at)? => Ok(symlink(target, at)?),
            Step::Symlink(_) => Ok(()),
            Step::Mirror(source) => {
                let mirror = extras.mirrors.and_then(|all| all.get(at));
                let mirror = mirror.context("a bundle cannot have a mirror")?;
                if let Some(root) = self.temporary.as_ref().filter(|_| mirror.is_private) {
                    let tree = temporary_folder(root, "root-tmp".as_ref(), mirror::PLAIN)?;
                    self.attach(&tree, at)?;
                    self.private = Some(filesystem_id(&tree)?);
                    return mirror::fill(&tree, &source, mirror);
                }
                let tree = mirror::make(mirror)?;
                self.attach(&tree, at)?;
                mirror::fill(&tree, &source, mirror)?;
                self.own.push(fstat(&tree)?.st_dev);
                self.unsealed.push(tree);
                Ok(())
            }
            Step::Temporary(flags, parameters) => self.attach_temporary(flags, &parameters, at),
            Step::Mask => match extras.shown.iter().position(|file| file.path == at) {
                Some(index) if at.is_file() => self.show(index, at, &extras.shown[index].content),
                _ => self.hide(at, extras),
            },
            Step::Filesystem {
                kind: "tmpfs",
                parameters,
                ..
            } if parameters == ["mode=000"] => self.hide(at, extras),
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
        let folder = temporary_folder(&root, name, flags)?;
        self.temporary = Some(root);
        self.attach(&folder, at)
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

    /// The mask suits what is there now, which the host may have changed since the plan.
    fn hide(&self, at: &Path, extras: &Extras<'_>) -> Result<()> {
        // A dead mount does not say what it is.
        cover(at, |target| match is_folder(target).unwrap_or(true) {
            true => Ok(folder_mask(extras.seals.then(seal).transpose()?.as_ref())?),
            false => self.file_mask(at, extras),
        })
    }

    fn file_mask(&self, at: &Path, extras: &Extras<'_>) -> Result<OwnedFd> {
        let folder = handle(OWN_FOLDER.as_ref()).ok().filter(|_| !extras.seals);
        match folder.and_then(|folder| trees::make_likeness(&folder, at)) {
            Some(likeness) => Ok(copy(&handle(&likeness)?, INERT)?),
            None => file_mask(),
        }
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

    /// Makes `content` appear at `path`, unless that is absent or hidden. It is kept in a file of
    /// our own, which `index` names.
    pub fn show(&mut self, index: usize, path: &Path, content: &[u8]) -> Result<()> {
        let is_new = path.starts_with(OWN_FOLDER);
        if !self.shown.insert(index) || (!is_new && !path.is_file()) {
            return Ok(());
        }
        let own = if is_new {
            path.to_owned()
        } else {
            backing_file(index)
        };
        ensure!(self.make_parents(&own)?, "{OWN_FOLDER} is missing");
        fs::write(&own, content)?;
        fs::set_permissions(&own, fs::Permissions::from_mode(0o444))?;
        if is_new {
            Ok(())
        } else {
            cover(path, |_| Ok(copy(&handle(&own)?, INERT)?))
        }
    }

    /// A working directory inside a hidden folder is made there, empty. Gives
    /// the filesystems that only we can write.
    pub fn finish(self, cwd: &Path) -> Result<Vec<FilesystemId>> {
        if fs::metadata(cwd).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            self.make_parents(&cwd.join("-"))
                .context("making the working directory")?;
        }
        let seal = |tree: &OwnedFd| {
            srt_sys::mount::restrict(tree.as_fd(), Flags::MOUNT_ATTR_RDONLY, false)?;
            Ok(filesystem_id(tree)?)
        };
        self.unsealed
            .iter()
            .map(seal)
            .chain(self.private.map(Ok))
            .collect()
    }
}

fn temporary_folder(
    root: &OwnedFd,
    name: &std::ffi::OsStr,
    flags: Flags,
) -> rustix::io::Result<OwnedFd> {
    mkdirat(root, name, Mode::RWXU)?;
    chmodat(root, name, Mode::from_raw_mode(0o1777), AtFlags::empty())?;
    copy(
        &openat(root, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?,
        flags,
    )
}

/// What has gone since it was planned needs no mask, and what the host keeps replacing gets one
/// from the watcher.
fn cover(at: &Path, mask: impl Fn(&OwnedFd) -> Result<OwnedFd>) -> Result<()> {
    const TRIES: usize = 8;
    for _ in 0..TRIES {
        let covered = match handle(at) {
            Ok(target) => move_onto(&mask(&target)?, &target),
            Err(errno) => Err(errno),
        };
        if covered != Err(Errno::NOENT) {
            return Ok(covered?);
        }
    }
    Ok(())
}
