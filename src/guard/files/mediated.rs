//! Writing a judged file in place, as `git worktree add`, `cp -r` and `tar x` do.
//!
//! The caller gets a read-only descriptor with a number whose `write` the filter sends here. Each
//! write is judged with all that came before, and the guard carries it out. Under any other number
//! the descriptor cannot write at all.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use config_translator::policy::git::MAX_CONFIG_BYTES;
use rustix::fs::{Mode, OFlags, Stat, fstat, openat};
use rustix::io::{Errno, Result};
use srt_sys::seccomp::AddFdOptions;

use super::git::{Judged, content};
use crate::lookup::{Entry, same_file};
use crate::procfs::path_to;
use crate::request::{Reply, Request};

/// High enough to be free, and below the usual limit. Its length is a power of two.
pub const MEDIATED_FDS: Range<u32> = 1008..1024;
/// The guard does not hear of `close`, so the oldest is dropped.
const MAX_MEDIATED: usize = 32;
/// For the content of all mediated writes together.
const MAX_BYTES: usize = MAX_CONFIG_BYTES;
const MAX_PIECES: usize = 1024;

pub struct MediatedWrite {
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
        let is_free = |slot: &u32| {
            self.state
                .procfs
                .handle(self.caller, slot.cast_signed())
                .err()
                == Some(Errno::BADF)
        };
        let number = Some(MEDIATED_FDS.clone().find(is_free).ok_or(Errno::MFILE)?);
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
        let old = content(file.as_fd())?;
        let reader = rustix::fs::open(path_to(file.as_fd()), OFlags::CLOEXEC, Mode::empty())?;
        let new = if flags.contains(OFlags::APPEND) {
            old.clone()
        } else {
            Vec::new()
        };
        let write = MediatedWrite {
            status: fstat(&file)?,
            file: file.into(),
            path: entry.path.clone(),
            judged,
            old,
            new,
        };
        keep(&mut self.state.files.mediated_writes, write);
        Ok(Reply::File(
            reader,
            AddFdOptions {
                close_on_exec: flags.contains(OFlags::CLOEXEC),
                number,
            },
        ))
    }

    pub(crate) fn write_mediated(
        &mut self,
        fd: i32,
        data: u64,
        count: u64,
        gathers: bool,
    ) -> Result<Reply> {
        let status = self.state.procfs.handle(self.caller, fd).and_then(fstat);
        let mut mediated_writes = self.state.files.mediated_writes.iter();
        let Some(index) = status
            .ok()
            .and_then(|status| mediated_writes.position(|write| same_file(&write.status, &status)))
        else {
            return Ok(Reply::Resume);
        };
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
