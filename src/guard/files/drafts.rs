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

use super::git::{Judged, content};
use crate::guard::lookup::{Entry, same_file};
use crate::guard::procfs::path_to;
use crate::guard::request::{Reply, Request};
use crate::sys::seccomp::Gift;

/// High enough to be free, and below the usual limit. Its length is a power of two.
pub const DRAFT_SLOTS: Range<u32> = 1008..1024;
/// The guard does not hear of `close`, so the oldest is dropped.
const MAX_DRAFTS: usize = 32;
/// For the content of all drafts together.
const MAX_BYTES: usize = MAX_CONFIG_BYTES;
const MAX_PIECES: usize = 1024;

pub struct Draft {
    file: File,
    status: Stat,
    path: PathBuf,
    judged: Judged,
    old: Vec<u8>,
    new: Vec<u8>,
}

/// Makes `draft` the newest, and drops the oldest that no longer fit.
fn keep(drafts: &mut Vec<Draft>, draft: Draft) {
    drafts.retain(|other| !same_file(&other.status, &draft.status));
    drafts.insert(0, draft);
    drafts.truncate(MAX_DRAFTS);
    let mut bytes = 0;
    drafts.retain(|draft| {
        bytes += draft.old.len() + draft.new.len();
        bytes <= MAX_BYTES
    });
}

impl Request<'_> {
    /// With a `mode` the file is new. An old one keeps its content until a write is accepted.
    pub(super) fn open_draft(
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
        let number = Some(DRAFT_SLOTS.clone().find(is_free).ok_or(Errno::MFILE)?);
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
        let draft = Draft {
            status: fstat(&file)?,
            file: file.into(),
            path: entry.path.clone(),
            judged,
            old,
            new,
        };
        keep(&mut self.state.files.drafts, draft);
        Ok(Reply::File(
            reader,
            Gift {
                close_on_exec: flags.contains(OFlags::CLOEXEC),
                number,
            },
        ))
    }

    pub(in crate::guard) fn write_draft(
        &mut self,
        fd: i32,
        data: u64,
        count: u64,
        gathers: bool,
    ) -> Result<Reply> {
        let status = self.state.procfs.handle(self.caller, fd).and_then(fstat);
        let mut drafts = self.state.files.drafts.iter();
        let Some(index) = status
            .ok()
            .and_then(|status| drafts.position(|draft| same_file(&draft.status, &status)))
        else {
            return Ok(Reply::Resume);
        };
        let draft = &self.state.files.drafts[index];
        let mut new = draft.new.clone();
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
            .name_of(draft.file.as_fd())
            .is_ok_and(|path| path == draft.path);
        if !in_place
            || !self
                .domain
                .policy
                .files
                .may_change(&draft.path, &|_| true)
                .allowed
        {
            return Err(Errno::BADF);
        }
        self.judge(
            &draft.path,
            draft.judged,
            (&draft.old, &new),
            self.in_old_repository(&draft.path),
        )?;
        self.confirm()?;
        let written = draft
            .file
            .write_all_at(&new, 0)
            .and_then(|()| draft.file.set_len(new.len() as u64));
        if let Err(error) = written {
            // Part of a harmless file need not be harmless.
            let _ = draft.file.set_len(0);
            return Err(Errno::from_io_error(&error).unwrap_or(Errno::IO));
        }
        let count = new.len() - draft.new.len();
        let drafts = &mut self.state.files.drafts;
        let draft = Draft {
            new,
            ..drafts.remove(index)
        };
        keep(drafts, draft);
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
