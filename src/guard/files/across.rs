//! Links and renames between two mounts, which the host has on one filesystem or which lead out of
//! the temporary space. The kernel would refuse both with `EXDEV`.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use config_translator::policy::{PRIVATE_TEMP, TMP};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, SeekFrom, Stat, StatxAttributes, StatxFlags,
    fcntl_getfl, fstat, openat, readlinkat, renameat_with, seek, stat, statx, symlinkat, unlinkat,
};
use rustix::io::{Errno, Result};
use srt_sys::copy::{Content, fill};
use srt_sys::seccomp::AddFdOptions;

use super::copy::{draft_name, open_source};
use super::{FileId, file_id};
use crate::lookup::{Entry, FOLDER, Object, kind, names, same_file};
use crate::procfs::{HANDLE, path_to};
use crate::request::Request;

/// The device of the temporary space, if `/tmp` is a folder of it.
pub fn scratch_device() -> Option<u64> {
    let device = stat(TMP).ok()?.st_dev;
    (stat(PRIVATE_TEMP).ok()?.st_dev == device).then_some(device)
}

/// Opens the absolute `path` in another root.
pub(super) fn beneath(root: &OwnedFd, path: &Path, flags: OFlags) -> Result<OwnedFd> {
    let inside = [b".", path.as_os_str().as_encoded_bytes()].join(&b'/');
    rustix::fs::openat2(
        root,
        inside,
        flags,
        Mode::empty(),
        rustix::fs::ResolveFlags::NO_SYMLINKS,
    )
}

/// The same, if that is the file whose status is `held`.
fn same_on_host(root: &OwnedFd, held: &Stat, path: &Path, flags: OFlags) -> Result<OwnedFd> {
    let found = beneath(root, path, flags).map_err(|_| Errno::XDEV)?;
    same_file(&fstat(&found)?, held)
        .then_some(found)
        .ok_or(Errno::XDEV)
}

/// The folders that one thread last linked from and to, in the guard's own copy of the host's mounts.
/// On a local filesystem a descriptor keeps its inode's number from being used again.
#[derive(Default)]
pub struct HostFolders(RefCell<VecDeque<(FileId, Arc<OwnedFd>)>>);

impl HostFolders {
    const MAX: usize = 16;

    /// The folder `id`. If it is not at hand, `place` gives that copy's root and its path there.
    pub(super) fn get(
        &self,
        id: FileId,
        place: impl FnOnce() -> Option<(Arc<OwnedFd>, PathBuf)>,
    ) -> Option<Arc<OwnedFd>> {
        let mut kept = self.0.borrow_mut();
        if let Some((_, folder)) = kept.iter().find(|(own, _)| *own == id) {
            return Some(Arc::clone(folder));
        }
        let (root, path) = place()?;
        let folder = beneath(&root, &path, FOLDER).ok();
        let folder = folder.filter(|folder| file_id(folder.as_fd(), "".as_ref()) == Ok(id))?;
        kept.truncate(crate::cache_size(Self::MAX) - 1);
        kept.push_front((id, folder.into()));
        Some(Arc::clone(&kept[0].1))
    }
}

/// The inode that a line of `/proc/PID/maps` shares, if it is in the temporary space.
fn shared_inode(line: &str) -> Option<u64> {
    let [_, access, _, _, inode, path] = Vec::from_iter(line.split_ascii_whitespace().take(6))[..]
    else {
        return None;
    };
    let is_temporary = [TMP, PRIVATE_TEMP, "/dev/shm"]
        .iter()
        .any(|top| path.starts_with(top));
    inode
        .parse()
        .ok()
        .filter(|_| access.ends_with('s') && is_temporary)
}

impl Request<'_> {
    /// Whether `path` is in the sandbox's own `/tmp`, and not in what that shows of the host's. A
    /// nested sandbox has none.
    pub(super) fn is_scratch(&self, path: &Path) -> bool {
        let is_own =
            |top: &Path| match statx(CWD, top, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty()) {
                Ok(found) => !found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
                Err(errno) => errno == Errno::NOENT,
            };
        let name = path
            .strip_prefix(TMP)
            .ok()
            .filter(|_| self.state.files.scratch.is_some());
        name.is_some_and(|inside| {
            inside
                .iter()
                .next()
                .is_none_or(|top| is_own(&Path::new(TMP).join(top)))
        })
    }

    /// Whether the file is in the temporary space.
    pub(super) fn is_temporary(&self, status: &Stat) -> bool {
        self.state.files.scratch == Some(status.st_dev)
    }

    /// What `held` holds at `path`, in the guard's own copy of the host's mounts.
    pub(super) fn beyond_mounts(
        &self,
        held: &OwnedFd,
        path: &Path,
        flags: OFlags,
    ) -> Result<OwnedFd> {
        let (root, _) = self.state.files.unmasked.as_ref().ok_or(Errno::XDEV)?;
        same_on_host(root, &fstat(held)?, &self.host_path(path), flags)
    }

    /// Where the host has what the sandbox sees at `path`.
    pub(super) fn host_path(&self, path: &Path) -> PathBuf {
        let cache = self
            .domain
            .outermost()
            .policy
            .files
            .caches()
            .find(|cache| cache.replaces(path));
        let kept = cache
            .and_then(|cache| Some(cache.source()?.join(path.strip_prefix(&cache.path).ok()?)));
        kept.unwrap_or_else(|| path.to_owned())
    }

    pub(super) fn folder_beyond_mounts(&self, entry: &Entry) -> Result<OwnedFd> {
        self.beyond_mounts(
            &entry.folder,
            entry.path.parent().ok_or(Errno::XDEV)?,
            FOLDER,
        )
    }

    /// Renames, within one mount or not.
    pub(super) fn rename_across(
        &mut self,
        from: &Entry,
        to: &Entry,
        flags: RenameFlags,
    ) -> Result<()> {
        let rename = |old: &OwnedFd, new: &OwnedFd| {
            renameat_with(old, from.spelled(), new, to.spelled(), flags)
        };
        match self.act_on(&[from, to], || rename(&from.folder, &to.folder)) {
            Err(Errno::XDEV) => rename(
                &self.folder_beyond_mounts(from)?,
                &self.folder_beyond_mounts(to)?,
            ),
            done => done,
        }
    }

    /// Gives the name `to` to a copy of a file or symlink in the temporary space. The caller's
    /// descriptors of it are turned to the copy, so that its later writes arrive.
    pub(super) fn copy_out(
        &mut self,
        source: &Object,
        to: &Entry,
        flags: RenameFlags,
    ) -> Result<()> {
        let draft = draft_name()?;
        let mut copy = None;
        let place = |copy: &mut Option<File>| {
            match kind(&source.status) {
                FileType::Symlink => {
                    symlinkat(readlinkat(&source.fd, "", Vec::new())?, &to.folder, &draft)?
                }
                FileType::RegularFile => {
                    let file = openat(
                        &to.folder,
                        &draft,
                        OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
                        Mode::empty(),
                    )?;
                    fill(
                        copy.insert(file.into()),
                        &open_source(source)?,
                        Content::Spare,
                    )?;
                }
                _ => return Err(Errno::XDEV),
            }
            renameat_with(&to.folder, &draft, &to.folder, to.spelled(), flags)
        };
        let writers = self.writers_of(&[source.status.st_ino].into())?;
        self.has_written = true;
        place(&mut copy).inspect_err(|_| _ = unlinkat(&to.folder, &draft, AtFlags::empty()))?;
        for (number, old, copy) in writers
            .into_iter()
            .filter_map(|(number, old)| Some((number, old, copy.as_ref()?)))
        {
            let mode = fcntl_getfl(&old)? & (OFlags::RWMODE | OFlags::APPEND | OFlags::NONBLOCK);
            let new =
                rustix::fs::open(path_to(copy.as_fd()), mode | OFlags::CLOEXEC, Mode::empty())?;
            seek(&new, SeekFrom::Start(rustix::fs::tell(&old)?))?;
            let close_on_exec = self
                .state
                .procfs
                .flags(self.caller, number.cast_signed())?
                .contains(OFlags::CLOEXEC);
            self.listener.give(
                self.id,
                new.as_fd(),
                AddFdOptions {
                    close_on_exec,
                    number: Some(number),
                },
            )?;
            self.given += 1;
        }
        Ok(())
    }

    /// The caller's descriptors that write these files of the temporary space. Another process's cannot be turned, and nor can a
    /// mapping, so then the move fails as one between filesystems does.
    pub(super) fn writers_of(
        &mut self,
        inodes: &std::collections::HashSet<u64>,
    ) -> Result<Vec<(u32, OwnedFd)>> {
        let own = self.status()?.field("Tgid").to_owned();
        let (procfs, mut writers) = (&self.state.procfs, Vec::new());
        for process in std::fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
        {
            let is_workload = process.parse::<u32>().is_ok() && process != procfs.own;
            let Some(Ok(folder)) = is_workload.then(|| {
                rustix::fs::open(
                    format!("/proc/{process}/fd"),
                    OFlags::DIRECTORY | OFlags::CLOEXEC,
                    Mode::empty(),
                )
            }) else {
                continue;
            };
            let maps = std::fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
            if String::from_utf8_lossy(&maps)
                .lines()
                .filter_map(shared_inode)
                .any(|inode| inodes.contains(&inode))
            {
                return Err(Errno::XDEV);
            }
            for (name, _) in names(&folder)?.flatten() {
                let look = |flags| rustix::fs::statat(&folder, &name, flags);
                // The link's own mode says how the file is open.
                let writes = look(AtFlags::empty())
                    .is_ok_and(|held| self.is_temporary(&held) && inodes.contains(&held.st_ino))
                    && look(AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|link| link.st_mode & 0o200 != 0);
                match name
                    .to_str()
                    .and_then(|name| name.parse::<u32>().ok())
                    .filter(|_| writes)
                {
                    Some(number) if process == own => writers.push((
                        number,
                        procfs
                            .copy(self.caller, number.cast_signed())
                            .map_err(|_| Errno::XDEV)?,
                    )),
                    Some(_) => return Err(Errno::XDEV),
                    None => {}
                }
            }
        }

        // Duplicates share an offset, and their replacements would not.
        if writers.len() > 1 {
            return Err(Errno::XDEV);
        }
        Ok(writers)
    }

    pub(super) fn object_at(entry: &Entry) -> Result<Object> {
        let fd = openat(
            &entry.folder,
            &entry.name,
            HANDLE | OFlags::NOFOLLOW,
            Mode::empty(),
        )?;
        Ok(Object {
            status: fstat(&fd)?,
            fd,
            path: Some(entry.path.clone()),
        })
    }
}
