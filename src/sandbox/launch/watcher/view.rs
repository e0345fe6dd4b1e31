//! The running sandbox's mounts, as the watcher inspects and changes them.
//!
//! The watcher's own mount namespace is a copy from before the sandbox's mounts were made, so paths
//! mean what they do on the host. It visits the sandbox's only to attach a mount. From its own it
//! may rename and remove what is a mount point in the other.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    self, AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, StatVfsMountFlags,
    StatxAttributes, StatxFlags,
};
use rustix::io::{Errno, Result};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags, move_mount, open_tree};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::launch::mounts::trees::{FilesystemId, filesystem_id};
use crate::launch::mounts::{mirror, trees};

/// The name under which an entry is made ready, so that it replaces the old one in one step.
const STAGED: &str = ".srt-staged";
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Device, inode and time of birth. An inode's number alone is soon used again.
pub type FileId = (u64, u64, i64, u32);

/// What is at a path.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub id: FileId,
    pub kind: FileType,
    pub is_mount: bool,
}

pub fn status(folder: impl AsFd, name: impl rustix::path::Arg) -> Result<Status> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH | AtFlags::NO_AUTOMOUNT;
    let found = fs::statx(
        folder,
        name,
        flags,
        StatxFlags::TYPE | StatxFlags::INO | StatxFlags::BTIME,
    )?;
    let device = fs::makedev(found.stx_dev_major, found.stx_dev_minor);
    Ok(Status {
        id: (
            device,
            found.stx_ino,
            found.stx_btime.tv_sec,
            found.stx_btime.tv_nsec,
        ),
        kind: FileType::from_raw_mode(found.stx_mode.into()),
        is_mount: found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
    })
}

pub struct View {
    outside: OwnedFd,
    inside: OwnedFd,
    root: OwnedFd,
    /// Our own. A container's `/proc` does not have this process.
    namespaces: OwnedFd,
    /// The filesystems that only we can write. Nothing is ever made on any other.
    own: Vec<FilesystemId>,
    /// The folders that a change of the rules has mounted over. The workload may still be inside.
    covered: Vec<(PathBuf, OwnedFd)>,
    /// The private copies that have been mounted. They are not masks.
    copies: Vec<FileId>,
}

fn enter(namespace: BorrowedFd<'_>) -> Result<()> {
    move_into_link_name_space(namespace, Some(LinkNameSpaceType::Mount))
}

impl View {
    /// It leaves this process in `outside`.
    pub fn new(outside: OwnedFd, inside: OwnedFd, own: Vec<FilesystemId>) -> Result<Self> {
        let namespaces = fs::open("/proc/self/ns", HANDLE, Mode::empty())?;
        enter(inside.as_fd())?;
        let root = fs::open("/", HANDLE, Mode::empty())?;
        enter(outside.as_fd())?;
        Ok(Self {
            outside,
            inside,
            root,
            namespaces,
            own,
            covered: Vec::new(),
            copies: Vec::new(),
        })
    }

    /// Runs `act` in the sandbox's mount namespace.
    pub fn visit<T, E: From<Errno>>(
        &self,
        act: impl FnOnce() -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        enter(self.inside.as_fd())?;
        let result = act();
        // From the wrong side every mask would look like the file that it hides.
        enter(self.outside.as_fd()).unwrap_or_else(|_| srt_sys::process::exit(1));
        result
    }

    /// A handle on what the workload finds at `path`, which has no symlink on the way.
    pub fn open(&self, path: &Path) -> Result<OwnedFd> {
        let path = Path::new(".").join(path.strip_prefix("/").unwrap_or(path));
        fs::openat2(
            &self.root,
            path,
            HANDLE | OFlags::NOFOLLOW,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )
    }

    pub fn status(&self, path: &Path) -> Result<Status> {
        status(self.open(path)?, "")
    }

    pub fn is_own(&self, file: &OwnedFd) -> bool {
        filesystem_id(file).is_ok_and(|id| self.own.contains(&id))
    }

    pub fn is_read_only(&self, path: &Path) -> bool {
        let found = self.open(path).and_then(fs::fstatvfs);
        found.is_ok_and(|found| found.f_flag.contains(StatVfsMountFlags::RDONLY))
    }

    /// Whether something of ours stands in for the host's file at `path`.
    pub fn is_masked(&self, path: &Path) -> Result<bool> {
        let real = status(CWD, path)?;
        Ok(self.status(path).is_ok_and(|seen| {
            seen.is_mount
                && !self.is_copy(seen.id)
                && (seen.id != real.id || seen.kind == FileType::CharacterDevice)
        }))
    }

    /// A handle through which `folder` can be changed, if it is ours.
    pub fn writable(&self, folder: &OwnedFd) -> Result<Option<OwnedFd>> {
        if !self.is_own(folder) {
            return Ok(None);
        }
        let how = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_EMPTY_PATH;
        let copy = self.visit(|| open_tree(folder, "", how))?;
        srt_sys::mount::make_writable(copy.as_fd())?;
        Ok(Some(copy))
    }

    /// The folder at `path`. In a filesystem of ours it is made if need be, like the one above it.
    pub fn make_folder(&self, path: &Path) -> Result<OwnedFd> {
        match (self.open(path), path.parent().zip(path.file_name())) {
            (Err(Errno::NOENT), Some((above, name))) => {
                let above = self
                    .writable(&self.make_folder(above)?)?
                    .ok_or(Errno::NOENT)?;
                fs::mkdirat(
                    &above,
                    name,
                    Mode::from_raw_mode(fs::fstat(&above)?.st_mode),
                )?;
                self.open(path)
            }
            (found, _) => found,
        }
    }

    /// Turns the view to a copy of the sandbox's mounts, which no workload sees. Gives what
    /// [`Self::turn_back`] needs.
    pub fn turn_to_copy(&mut self) -> Result<[OwnedFd; 2]> {
        let (inside, root) = self.visit(|| {
            srt_sys::process::unshare(rustix::thread::UnshareFlags::NEWNS)?;
            Ok::<_, Errno>((
                fs::openat(&self.namespaces, "mnt", OFlags::CLOEXEC, Mode::empty())?,
                fs::open("/", HANDLE, Mode::empty())?,
            ))
        })?;
        Ok([
            std::mem::replace(&mut self.inside, inside),
            std::mem::replace(&mut self.root, root),
        ])
    }

    pub fn turn_back(&mut self, [inside, root]: [OwnedFd; 2]) {
        (self.inside, self.root) = (inside, root);
    }

    /// Mounts `tree` over the folder `at`, and keeps what was there within reach.
    pub fn cover(&mut self, tree: &OwnedFd, at: &Path) -> Result<()> {
        let before = self.make_folder(at)?;
        self.visit(|| trees::move_onto(tree, &before))?;
        self.covered.push((at.to_owned(), before));
        Ok(())
    }

    pub fn is_copy(&self, id: FileId) -> bool {
        self.copies.contains(&id)
    }

    /// Shows a private copy in place of the host's `at`.
    pub fn mount_copy(&mut self, tree: &OwnedFd, at: &Path) -> Result<()> {
        let own = status(tree, "")?;
        self.copies.push(own.id);
        match own.kind == FileType::Directory && self.status(at).is_ok() {
            true => self.cover(tree, at),
            false => self.attach(tree, at),
        }
    }

    /// Takes off the private copy at `at`. Says whether none is left there.
    pub fn unmount_copy(&self, at: &Path) -> bool {
        let unmount = || {
            let (folder, name) = at.parent().zip(at.file_name()).ok_or(Errno::INVAL)?;
            let folder = self.open(folder)?;
            self.visit(|| {
                rustix::process::fchdir(&folder)?;
                match self.is_copy(status(&folder, name)?.id) {
                    true => {
                        rustix::mount::unmount(name, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)
                    }
                    false => Ok(()),
                }
            })
        };
        unmount().is_ok() || self.open(at).is_err()
    }

    /// The workload has renamed the folder `from`, and the mounts in it have gone along.
    pub fn note_move(&mut self, from: &Path, to: &Path) {
        for (path, _) in &mut self.covered {
            if let Ok(rest) = path.strip_prefix(from) {
                *path = to.iter().chain(rest).collect();
            }
        }
    }

    /// Puts what `make` gives over each covered view of the host's `path`.
    pub fn conceal_covered(
        &self,
        path: &Path,
        make: impl Fn() -> anyhow::Result<OwnedFd>,
    ) -> anyhow::Result<()> {
        for (top, folder) in &self.covered {
            let inside = path
                .strip_prefix(top)
                .ok()
                .filter(|inside| !inside.as_os_str().is_empty());
            let seen = inside.and_then(|inside| {
                fs::openat2(
                    folder,
                    inside,
                    HANDLE | OFlags::NOFOLLOW,
                    Mode::empty(),
                    ResolveFlags::NO_SYMLINKS,
                )
                .ok()
            });
            if let Some(seen) = seen
                && status(&seen, "")?.id == status(CWD, path)?.id
            {
                let tree = make()?;
                self.visit(|| trees::move_onto(&tree, &seen))?;
            }
        }
        Ok(())
    }

    /// Attaches a tmpfs that we go on to furnish, read-only.
    pub fn attach_own(&mut self, tree: &OwnedFd, at: &Path) -> Result<()> {
        srt_sys::mount::restrict(
            tree.as_fd(),
            rustix::mount::MountAttrFlags::MOUNT_ATTR_RDONLY,
            false,
        )?;
        self.attach(tree, at)?;
        self.own.push(filesystem_id(tree)?);
        Ok(())
    }

    /// Shows `tree` at `at`. In a folder of ours it takes the place of what was there.
    pub fn attach(&self, tree: &OwnedFd, at: &Path) -> Result<()> {
        let (folder, name) = at.parent().zip(at.file_name()).ok_or(Errno::INVAL)?;
        let (folder, kind) = (self.make_folder(folder)?, status(tree, "")?.kind);
        let is_vacant = status(&folder, name).is_ok_and(|seen| !seen.is_mount && seen.kind == kind);
        let writable = if is_vacant {
            None
        } else {
            self.writable(&folder)?
        };
        let Some(writable) = writable else {
            let target = self.open(at)?;
            // The host has put a symlink there, which is followed afresh.
            if status(&target, "")?.kind == FileType::Symlink {
                return Err(Errno::LOOP);
            }
            return self.visit(|| trees::move_onto(tree, &target));
        };
        let _ = remove(&writable, STAGED.as_ref());
        mirror::make_placeholder(&writable, STAGED.as_ref(), kind)?;
        self.visit(|| {
            move_mount(
                tree,
                "",
                &folder,
                STAGED,
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
            )
        })?;
        commit(&writable, name)
    }

    /// Makes `at` a symlink to `target`, if it is in a folder of ours.
    pub fn symlink(&self, target: &Path, at: &Path) -> Result<()> {
        let (folder, name) = at.parent().zip(at.file_name()).ok_or(Errno::INVAL)?;
        let folder = self.make_folder(folder)?;
        let present = fs::readlinkat(&folder, name, Vec::new());
        if present.is_ok_and(|present| present.as_bytes() == target.as_os_str().as_bytes()) {
            return Ok(());
        }
        let Some(writable) = self.writable(&folder)? else {
            return Ok(());
        };
        let _ = remove(&writable, STAGED.as_ref());
        fs::symlinkat(target, &writable, STAGED)?;
        commit(&writable, name)
    }
}

/// The names in a folder of ours.
pub fn names(folder: &OwnedFd) -> Result<Vec<OsString>> {
    let listing = fs::openat(
        folder,
        ".",
        OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let names = Dir::new(listing)?
        .flatten()
        .map(|entry| OsStr::from_bytes(entry.file_name().to_bytes()).to_owned());
    Ok(names.filter(|name| name != "." && name != "..").collect())
}

fn commit(folder: &OwnedFd, name: &OsStr) -> Result<()> {
    match fs::renameat(folder, STAGED, folder, name) {
        Err(Errno::ISDIR | Errno::NOTDIR) => {
            remove(folder, name).and_then(|()| fs::renameat(folder, STAGED, folder, name))
        }
        other => other,
    }
}

/// The kernel detaches what is mounted there in one piece, so whoever is still inside finds every
/// mask in place. Unmounting would take the masks off.
pub fn remove(folder: &OwnedFd, name: &OsStr) -> Result<()> {
    match fs::unlinkat(folder, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {
            // Places for mounts may have been made in it.
            let inner = fs::openat(folder, name, HANDLE | OFlags::NOFOLLOW, Mode::empty())?;
            names(&inner)?
                .iter()
                .try_for_each(|name| remove(&inner, name))?;
            fs::unlinkat(folder, name, AtFlags::REMOVEDIR)
        }
        other => other,
    }
}
