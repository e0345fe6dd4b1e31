//! Writing a judged file in place, as `git worktree add`, `cp -r` and `tar x` do.
//!
//! The caller gets no descriptor, but a number that the filter sends here with each call on it. Each
//! write is judged with all that came before, and the guard carries it out.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use config_translator::policy::git::MAX_CONFIG_BYTES;
use rustix::fs::{Mode, OFlags, Stat, Timespec, Timestamps, fstat, openat};
use rustix::io::{Errno, Result};

use super::git::{Judged, content};
use crate::lookup::{Entry, same_file};

use crate::request::{DONE, Reply, Request};

/// Above every descriptor under the kernel's default `fs.nr_open`, and low enough for a program that
/// keeps a table by number. Its length is a power of two.
pub const MEDIATED_FDS: Range<u32> = 1 << 20..(1 << 20) + 1024;
/// The calls on such a number that are served, beside those that change attributes.
pub const MEDIATED_CALLS: &str =
    "write writev close fstat newfstatat statx fsync fdatasync fcntl lseek utimensat";
/// A process may end without `close`, so the oldest is dropped.
const MAX_MEDIATED: usize = 32;
/// For the content of all mediated writes together.
const MAX_BYTES: usize = MAX_CONFIG_BYTES;
const MAX_PIECES: usize = 1024;

pub struct MediatedWrite {
    number: i32,
    file: File,
    status: Stat,
    path: PathBuf,
    judged: Judged,
    old: Vec<u8>,
    new: Vec<u8>,
}

/// Makes `write` the newest, and drops the oldest that no longer fit.
fn keep(mediated_writes: &mut Vec<MediatedWrite>, write: MediatedWrite) {
    mediated_writes.retain(|other| !same_file(&other.status, &write.status));
    mediated_writes.insert(0, write);
    mediated_writes.truncate(MAX_MEDIATED);
    let mut bytes = 0;
    mediated_writes.retain(|write| {
        bytes += write.old.len() + write.new.len();
        bytes <= MAX_BYTES
    });
}

impl Request<'_> {
    /// With a `mode` the file is new. An old one keeps its content until a write is accepted.
    pub(super) fn open_mediated(
        &mut self,
        entry: &Entry,
        judged: Judged,
        mode: Option<Mode>,
        flags: OFlags,
    ) -> Result<Reply> {
        let files = &mut self.state.files;
        files.mediated_opens = (files.mediated_opens + 1) % (MEDIATED_FDS.end - MEDIATED_FDS.start);
        let number = (MEDIATED_FDS.start + files.mediated_opens).cast_signed();
        let making = mode.map_or(OFlags::empty(), |_| OFlags::CREATE | OFlags::EXCL);
        let ours = making | OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        self.confirm_with_umask()?;
        let file = openat(
            &entry.folder,
            &entry.name,
            ours,
            mode.unwrap_or(Mode::empty()),
        )?;
        if mode.is_some() {
            self.note_made(entry);
        }
        let old = if mode.is_some() {
            Vec::new()
        } else {
            content(file.as_fd())?
        };

        let new = if flags.contains(OFlags::APPEND) {
            old.clone()
        } else {
            Vec::new()
        };
        let write = MediatedWrite {
            number,
            status: fstat(&file)?,
            file: file.into(),
            path: entry.path.clone(),
            judged,
            old,
            new,
        };
        keep(&mut self.state.files.mediated_writes, write);
        self.given += 1;
        Ok(Reply::Value(number.into()))
    }

    fn mediated_at(&self, fd: i32) -> Option<usize> {
        let index = self
            .state
            .files
            .mediated_writes
            .iter()
            .position(|write| write.number == fd)?;
        self.state
            .procfs
            .handle(self.caller, fd)
            .is_err()
            .then_some(index)
    }

    /// The file that the number `fd` stands for.
    pub(super) fn mediated_file(&self, fd: i32) -> Option<OwnedFd> {
        let write = &self.state.files.mediated_writes[self.mediated_at(fd)?];
        Some(write.file.try_clone().ok()?.into())
    }

    /// One of [`MEDIATED_CALLS`].
    pub(crate) fn serve_mediated(
        &mut self,
        name: &str,
        [fd, a, b, c, d, _]: [u64; 6],
    ) -> Result<Reply> {
        let Some(index) = self.mediated_at(crate::calls::low(fd).cast_signed()) else {
            return Ok(Reply::Resume);
        };
        let write = &self.state.files.mediated_writes[index];
        let (file, end) = (&write.file, write.new.len() as u64);
        let is_itself = || a == 0 || self.caller.read(a, 1) == Ok(vec![0]);
        match name {
            "write" | "writev" => self.write_mediated(index, a, b, name == "writev"),
            "close" => Ok(self.state.files.mediated_writes.remove(index)).map(|_| DONE),
            "fsync" | "fdatasync" => rustix::fs::fsync(file).map(|()| DONE),
            "fstat" => self.write_back(a, |_| srt_sys::descriptor::raw_stat(file.as_fd())),
            "newfstatat" | "fstatat" if is_itself() => {
                self.write_back(b, |_| srt_sys::descriptor::raw_stat(file.as_fd()))
            }
            "statx" if is_itself() => self.write_back(d, |_| {
                srt_sys::descriptor::raw_statx(file.as_fd(), crate::calls::low(c))
            }),
            "fcntl" => match crate::calls::low(a).cast_signed() {
                libc::F_GETFD => Ok(Reply::Value(libc::FD_CLOEXEC.into())),
                libc::F_GETFL => Ok(Reply::Value(libc::O_WRONLY.into())),
                libc::F_SETFD | libc::F_SETFL => Ok(DONE),
                _ => Err(Errno::INVAL),
            },
            // Each write appends, so the end is the only place to be.
            "lseek" if a == if b == 0 { end } else { 0 } => Ok(Reply::Value(end.cast_signed())),
            "lseek" => Err(Errno::SPIPE),
            "utimensat" if a == 0 => {
                let bytes = (b != 0).then(|| self.caller.read(b, 32)).transpose()?;
                let now = Timespec {
                    tv_sec: 0,
                    tv_nsec: rustix::fs::UTIME_NOW,
                };
                let [last_access, last_modification] = [0, 2].map(|at| {
                    bytes.as_ref().map_or(now, |bytes| {
                        let [tv_sec, tv_nsec] =
                            [at, at + 1].map(|at| i64::from_ne_bytes(bytes.as_chunks().0[at]));
                        Timespec { tv_sec, tv_nsec }
                    })
                });
                rustix::fs::futimens(
                    file,
                    &Timestamps {
                        last_access,
                        last_modification,
                    },
                )
                .map(|()| DONE)
            }
            _ => Ok(Reply::Resume),
        }
    }

    fn write_mediated(
        &mut self,
        index: usize,
        data: u64,
        count: u64,
        gathers: bool,
    ) -> Result<Reply> {
        let write = &self.state.files.mediated_writes[index];
        let mut new = write.new.clone();
        for (address, length) in self.pieces(data, count, gathers)? {
            let length = usize::try_from(length)
                .ok()
                .filter(|length| *length <= MAX_CONFIG_BYTES.saturating_sub(new.len()));
            new.extend(self.caller.read(address, length.ok_or(Errno::FBIG)?)?);
        }
        // It was judged for that place, and for the sandbox that could write there.
        let in_place = self
            .state
            .procfs
            .name_of(write.file.as_fd())
            .is_ok_and(|path| path == write.path);
        if !in_place
            || !self
                .domain
                .policy
                .files
                .may_change(&write.path, &|_| true)
                .allowed
        {
            return Err(Errno::BADF);
        }
        self.judge(
            &write.path,
            write.judged,
            (&write.old, &new),
            self.in_old_repository(&write.path),
        )?;
        self.confirm()?;
        let written = write
            .file
            .write_all_at(&new, 0)
            .and_then(|()| write.file.set_len(new.len() as u64));
        if let Err(error) = written {
            // Part of a harmless file need not be harmless.
            let _ = write.file.set_len(0);
            return Err(Errno::from_io_error(&error).unwrap_or(Errno::IO));
        }
        let count = new.len() - write.new.len();
        let mediated_writes = &mut self.state.files.mediated_writes;
        let write = MediatedWrite {
            new,
            ..mediated_writes.remove(index)
        };
        keep(mediated_writes, write);
        Ok(Reply::Value(count.try_into().unwrap_or(0)))
    }

    /// The address and length of each part of the data.
    fn pieces(&self, data: u64, count: u64, gathers: bool) -> Result<Vec<(u64, u64)>> {
        if !gathers {
            return Ok(vec![(data, count)]);
        }
        let count = usize::try_from(count)
            .ok()
            .filter(|count| *count <= MAX_PIECES)
            .ok_or(Errno::INVAL)?;
        let vectors = self.caller.read(data, count * 16)?;
        let words: Vec<u64> = vectors
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u64::from_ne_bytes)
            .collect();
        Ok(words
            .as_chunks()
            .0
            .iter()
            .map(|&[address, length]| (address, length))
            .collect())
    }
}
