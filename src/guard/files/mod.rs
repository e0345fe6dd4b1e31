//! The calls that change files, and the one judgement that they all pass.

mod attributes;
mod copy;
mod drafts;
mod entries;
mod git;
mod links;
mod look;
mod moves;
mod open;
mod reads;
mod siblings;
mod survey;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use config_translator::policy::files::{UNLISTED, protected_name};
use config_translator::policy::git::is_dot_git;
use config_translator::policy::{Rule, Verdict};
pub use drafts::DRAFT_SLOTS;
use git::Judged;
pub use open::Opening;
use rustix::fs::{Access, AtFlags, CWD, FileType, Mode, OFlags, StatxFlags, accessat, statx};
use rustix::io::{Errno, Result};
pub use survey::Survey;

use super::domain::{Domain, Watch};
use super::lookup::Entry;
use super::request::Request;
use crate::events::Operation;

/// Past this many, a new protected file counts as an old one.
const MAX_MADE: usize = 50_000;

/// Device, inode and time of birth. An inode's number alone is soon used again.
type FileId = (u32, u32, u64, i64, u32);

#[derive(Default)]
pub struct Memory {
    /// The protected files and git folders that the workload made, each with the newest domain of
    /// that moment. All others count as older than the sandbox, even if the host made them since.
    made: HashMap<FileId, u64>,
    drafts: Vec<drafts::Draft>,
    links: links::Links,
}

fn file_id(folder: BorrowedFd<'_>, path: &Path) -> Result<FileId> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
    let found = statx(folder, path, flags, StatxFlags::INO | StatxFlags::BTIME)?;
    Ok((
        found.stx_dev_major,
        found.stx_dev_minor,
        found.stx_ino,
        found.stx_btime.tv_sec,
        found.stx_btime.tv_nsec,
    ))
}

/// What a call would do at one path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Make(FileType),
    /// Something that exists gets this name, by a link or a rename.
    Arrive(FileType),
    Write,
    /// Mode, owner or extended attributes.
    Attributes(FileType),
    /// It gets a second name, through which it could be written.
    Alias,
    Remove,
    /// It is renamed.
    Leave,
    /// The folder that holds it, this many levels up, is renamed.
    CarriedFrom(usize),
    CarriedTo(FileType),
}

impl Request<'_> {
    /// Whether the bearer of `path` exists, and is older than this sandbox.
    fn is_old(&self, path: &Path) -> bool {
        self.is_older_than(&self.domain, path)
    }

    fn is_older_than(&self, domain: &Domain, path: &Path) -> bool {
        match file_id(CWD, path) {
            Ok(id) => self
                .state
                .files
                .made
                .get(&id)
                .is_none_or(|newest| *newest < domain.id),
            Err(errno) => !matches!(errno, Errno::NOENT | Errno::NOTDIR),
        }
    }

    fn remember_made(&mut self, folder: BorrowedFd<'_>, name: &Path) {
        if self.state.files.made.len() < MAX_MADE
            && let Ok(id) = file_id(folder, name)
        {
            self.state.files.made.insert(id, self.state.nest.newest);
        }
    }

    /// Follows each act that gave `entry` a new bearer.
    pub(super) fn note_made(&mut self, entry: &Entry) {
        if protected_name(&entry.path).is_some() || is_dot_git(&entry.path) {
            self.remember_made(entry.folder.as_fd(), entry.name.as_ref());
        }
        if let Some(worktree) = entry.path.parent().filter(|_| is_dot_git(&entry.path)) {
            self.forget_beneath(&[worktree]);
        }
    }

    /// Reports a refusal, and gives the error for it.
    fn refuse(&self, path: &Path, rule: Rule) -> Errno {
        let errno = if rule == UNLISTED {
            Errno::ROFS
        } else {
            Errno::ACCESS
        };
        // What the caller could not have done outside either is no news: Python tries to cache its
        // system modules on every start.
        let closed = |path: &Path| {
            accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS) == Err(Errno::ACCESS)
        };
        if rule == UNLISTED && path.parent().is_some_and(closed) && (closed(path) || !path.exists())
        {
            return Errno::ACCESS;
        }
        // Every JVM tries this, whatever TMPDIR says, and does well without.
        if !path
            .as_os_str()
            .as_encoded_bytes()
            .starts_with(b"/tmp/hsperfdata_")
        {
            self.report(Operation::FileWrite, path, &Verdict::deny(rule));
        }
        errno
    }

    /// Judges a change to the name `entry`. If the file's content has to be judged too, says how.
    pub(super) fn permit_entry(&mut self, entry: &Entry, change: Change) -> Result<Option<Judged>> {
        let judged = self.permit(&entry.path, change)?;
        match change {
            Change::Make(kind) | Change::Arrive(kind) => {
                Ok(self.vet_if_completed(entry, kind)?.or(judged))
            }
            _ => Ok(judged),
        }
    }

    fn permit(&mut self, path: &Path, change: Change) -> Result<Option<Judged>> {
        let domain = self.domain.clone();
        let files = &domain.policy.files;
        let verdict = files.may_change(path, &|bearer| self.is_old(bearer));
        if !verdict.allowed
            && (change != Change::Make(FileType::Directory) || !files.may_pave(path))
        {
            return Err(self.refuse(path, verdict.rule));
        }
        if files.is_private(path) {
            return Ok(None);
        }
        self.survey_around(path)?;
        let is_link = matches!(change, Change::Make(kind) | Change::Arrive(kind) | Change::CarriedTo(kind) if kind == FileType::Symlink);
        let refusal = (files
            .denial_ignoring_case(path)
            .filter(|_| ignores_case(path))
            .cloned())
        .or_else(|| is_link.then(|| files.rule_through(path)).flatten())
        .or_else(|| self.surveyed_rule(path, change, is_link));
        let judged = refusal.map_or_else(|| self.git_rule(path, change), Err);
        let judged = judged.map_err(|rule| self.refuse(path, rule))?;
        if domain.watch == Watch::Everything
            && !matches!(
                change,
                Change::Alias | Change::CarriedFrom(_) | Change::CarriedTo(_)
            )
        {
            self.report(Operation::FileWrite, path, &Verdict::allow(verdict.rule));
        }
        Ok(judged)
    }
}

/// Whether a folder above `path` may ignore letter case. Only those known not to are trusted.
fn ignores_case(path: &Path) -> bool {
    /// ext4, f2fs, tmpfs, btrfs, XFS and overlayfs.
    const EXACT: [u32; 6] = [
        0xef53,
        0xf2f5_2010,
        0x0102_1994,
        0x9123_683e,
        0x5846_5342,
        0x794c_7630,
    ];
    const CASEFOLD: u32 = 0x4000_0000;
    path.ancestors().skip(1).any(|folder| {
        let Ok(folder) =
            rustix::fs::open(folder, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
        else {
            return rustix::fs::lstat(folder).err() != Some(Errno::NOENT);
        };
        let exact = rustix::fs::fstatfs(&folder)
            .is_ok_and(|found| u32::try_from(found.f_type).is_ok_and(|kind| EXACT.contains(&kind)));
        !exact
            || rustix::fs::ioctl_getflags(&folder).is_ok_and(|flags| flags.bits() & CASEFOLD != 0)
    })
}
