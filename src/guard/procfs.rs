//! What the guard learns of a caller from `/proc`, and how it gets at its descriptors.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags, open, openat, readlinkat};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};

use super::caller::Caller;

pub const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
/// `PIDFD_THREAD`, of Linux 6.9.
const THREAD: PidfdFlags = PidfdFlags::from_bits_retain(OFlags::EXCL.bits());

/// The guard's view of `/proc`.
pub struct Procfs {
    root: OwnedFd,
    descriptors: OwnedFd,
    /// The guard's number there.
    pub own: String,
    /// It belongs to an outer pid namespace, where a fresh one could not be mounted.
    pub foreign: bool,
    folder: Kept,
    status: Kept,
    pidfd: Kept,
}

/// A descriptor for each of the latest callers, newest first. Each use of one fails once that thread
/// is gone, even if another has its number.
#[derive(Default)]
struct Kept(RefCell<VecDeque<(u32, OwnedFd)>>);

impl Kept {
    /// Enough for a pool of threads, as Node's, to take turns.
    const MAX: usize = 8;

    fn with<T>(
        &self,
        caller: Caller,
        open: impl FnOnce() -> Result<OwnedFd>,
        act: impl Fn(&OwnedFd) -> Result<T>,
    ) -> Result<T> {
        let mut kept = self.0.borrow_mut();
        if let Some(at) = kept.iter().position(|(number, _)| *number == caller.number) {
            match act(&kept[at].1) {
                Ok(value) => return Ok(value),
                Err(_) => kept.remove(at),
            };
        }
        kept.truncate(crate::cache_size(Self::MAX) - 1);
        kept.push_front((caller.number, open()?));
        act(&kept[0].1)
    }
}

impl Procfs {
    pub fn open() -> Result<Self> {
        let root = open("/proc", HANDLE, Mode::empty())?;
        let own = readlinkat(&root, "self", Vec::new())?
            .to_string_lossy()
            .into_owned();
        Ok(Self {
            descriptors: openat(&root, "self/fd", HANDLE, Mode::empty())?,
            foreign: own != getpid().to_string(),
            folder: Kept::default(),
            status: Kept::default(),
            pidfd: Kept::default(),
            own,
            root,
        })
    }

    /// The same view, for another thread.
    pub fn try_clone(&self) -> std::io::Result<Self> {
        Ok(Self {
            root: self.root.try_clone()?,
            descriptors: self.descriptors.try_clone()?,
            own: self.own.clone(),
            foreign: self.foreign,
            folder: Kept::default(),
            status: Kept::default(),
            pidfd: Kept::default(),
        })
    }

    /// Whether `/proc/NUMBER` is the guard. Each of its threads has such a folder, though none is listed.
    pub fn is_own_thread(&self, number: &OsStr) -> bool {
        crate::lookup::peek(&self.root, std::path::Path::new("self/task").join(number))
            .map(|found| found.is_some())
            != Ok(false)
    }

    /// Gives the file that `fd` holds one more name.
    pub fn link(&self, fd: BorrowedFd<'_>, folder: &OwnedFd, name: &OsStr) -> Result<()> {
        rustix::fs::linkat(
            &self.descriptors,
            DecInt::new(fd.as_raw_fd()),
            folder,
            name,
            rustix::fs::AtFlags::SYMLINK_FOLLOW,
        )
    }

    /// What the kernel calls one of the guard's own descriptors.
    pub fn name_of(&self, fd: BorrowedFd<'_>) -> Result<PathBuf> {
        let number = DecInt::new(fd.as_raw_fd());
        let name = readlinkat(&self.descriptors, number, Vec::with_capacity(512))?;
        Ok(OsString::from_vec(name.into_bytes()).into())
    }

    pub fn read(&self, path: &str) -> Result<String> {
        read_whole(&openat(&self.root, path, OFlags::CLOEXEC, Mode::empty())?)
    }

    pub fn caller(&self, thread: u32) -> Result<Caller> {
        let pid = Pid::from_raw(thread.cast_signed()).ok_or(Errno::SRCH)?;
        let number = if self.foreign {
            self.number_of(pid).ok_or(Errno::SRCH)?
        } else {
            thread
        };
        Ok(Caller {
            thread: pid,
            number,
        })
    }

    /// What an outer `/proc` calls one of our threads.
    fn number_of(&self, thread: Pid) -> Option<u32> {
        let by_pidfd = |pid, flags| srt_sys::procfs::number_of(&self.root, pid, flags).ok();
        let among_threads = |process: u32| {
            let mut threads = std::fs::read_dir(format!("/proc/{process}/task"))
                .ok()?
                .flatten();
            threads.find_map(|entry| {
                let number = entry.file_name().to_str()?.parse().ok()?;
                let status = Status(self.read(&format!("{number}/status")).ok()?);
                (status.innermost("NSpid") == Some(thread)).then_some(number)
            })
        };
        by_pidfd(thread, THREAD).or_else(|| {
            let mut older = (2..=thread.as_raw_pid()).rev().filter_map(Pid::from_raw);
            older.find_map(|pid| among_threads(by_pidfd(pid, PidfdFlags::empty())?))
        })
    }

    pub fn status(&self, caller: Caller) -> Result<Status> {
        let open = || self.entry(caller, "status", OFlags::CLOEXEC);
        self.status.with(caller, open, read_whole).map(Status)
    }

    pub fn entry(&self, caller: Caller, name: &str, flags: OFlags) -> Result<OwnedFd> {
        self.in_folder(caller, |folder| openat(folder, name, flags, Mode::empty()))
    }

    fn in_folder<T>(&self, caller: Caller, act: impl Fn(&OwnedFd) -> Result<T>) -> Result<T> {
        let open = || {
            openat(
                &self.root,
                DecInt::new(caller.number),
                HANDLE,
                Mode::empty(),
            )
        };
        self.folder.with(caller, open, act)
    }

    /// Where a relative path starts. A copy of the descriptor is the cheapest way there.
    pub fn start(&self, caller: Caller, fd: i32) -> Result<OwnedFd> {
        match fd {
            libc::AT_FDCWD => self.handle(caller, fd),
            _ => self
                .copy_from_thread(caller, fd)
                .or_else(|_| self.handle(caller, fd)),
        }
    }

    /// A handle on the file behind the caller's `fd`, or on its working directory.
    pub fn handle(&self, caller: Caller, fd: i32) -> Result<OwnedFd> {
        if fd == libc::AT_FDCWD {
            return self.entry(caller, "cwd", HANDLE);
        }
        match self.entry(caller, &format!("fd/{fd}"), HANDLE) {
            Err(Errno::NOENT) => Err(Errno::BADF),
            // The folder is closed to all but root once the caller is not dumpable.
            Err(Errno::ACCESS) => self.copy(caller, fd),
            other => other,
        }
    }

    /// The caller's open file itself.
    pub fn copy(&self, caller: Caller, fd: i32) -> Result<OwnedFd> {
        match self.copy_from_thread(caller, fd) {
            Err(Errno::INVAL) => {
                let process = self.status(caller)?.innermost("NStgid");
                let pidfd = pidfd_open(process.ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
                pidfd_getfd(pidfd, fd, PidfdGetfdFlags::empty())
            }
            other => other,
        }
    }

    /// It gives EINVAL before Linux 6.9.
    fn copy_from_thread(&self, caller: Caller, fd: i32) -> Result<OwnedFd> {
        let open = || pidfd_open(caller.thread, THREAD);
        self.pidfd.with(caller, open, |pidfd| {
            pidfd_getfd(pidfd, fd, PidfdGetfdFlags::empty())
        })
    }

    /// The flags with which the caller opened `fd`, for when it cannot be copied.
    pub fn flags(&self, caller: Caller, fd: i32) -> Result<OFlags> {
        let text = self
            .read(&format!("{}/fdinfo/{fd}", caller.number))
            .map(Status);
        let bits = text
            .ok()
            .and_then(|text| u32::from_str_radix(text.field("flags"), 8).ok());
        bits.map(OFlags::from_bits_retain).ok_or(Errno::BADF)
    }

    pub fn program(&self, caller: Caller) -> Option<String> {
        let path = self
            .in_folder(caller, |folder| readlinkat(folder, "exe", Vec::new()))
            .ok()?;
        Some(path.to_string_lossy().into_owned())
    }
}

/// The path under which the guard reaches its own `fd`, for calls that take no descriptor.
pub fn path_to(fd: BorrowedFd<'_>) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

/// These files are made in one piece, so a read that does not fill the buffer has all of it.
fn read_whole(file: &OwnedFd) -> Result<String> {
    let mut bytes = Vec::with_capacity(2048);
    while rustix::io::pread(file, rustix::buffer::spare_capacity(&mut bytes), 0)?
        == bytes.capacity()
    {
        bytes = Vec::with_capacity(bytes.capacity() * 8);
    }
    Ok(String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
}

/// Lines of `Name:<tab>value`. The kernel escapes the one value that a workload chooses.
pub struct Status(String);

impl Status {
    pub fn field(&self, name: &str) -> &str {
        let mut values = self
            .0
            .split('\n')
            .filter_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        values.next().unwrap_or_default().trim()
    }

    pub fn bits(&self, name: &str) -> u64 {
        u64::from_str_radix(self.field(name), 16).unwrap_or(0)
    }

    pub fn numbers(&self, name: &str) -> impl Iterator<Item = u32> {
        self.field(name)
            .split_ascii_whitespace()
            .map_while(|word| word.parse().ok())
    }

    pub fn innermost(&self, name: &str) -> Option<Pid> {
        Pid::from_raw(self.numbers(name).last()?.cast_signed())
    }
}
