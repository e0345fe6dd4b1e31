//! The calls that change files, and the one judgement that they all pass.

mod across;
mod attributes;
mod copy;
mod entries;
mod git;
pub mod held;
mod links;
mod mediated;
mod moves;
mod open;
mod plain;
mod questions;
mod reads;
mod recording;
mod scans;
mod siblings;
mod slow;
mod special;
mod trees;
mod watcher;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

pub(crate) use across::HostFolders;
use config_translator::policy::files::{Change, UNLISTED, protected_name};
use config_translator::policy::git::{Host, REPOSITORY, is_dot_git, repository_of};
use config_translator::policy::{Rule, Verdict};
use git::Judged;
pub use mediated::{MEDIATED_CALLS, MEDIATED_FDS};
pub use open::Opening;
pub(crate) use plain::Plain;
use recording::Keep;
pub use recording::Recording;
use rustix::fs::{Access, AtFlags, CWD, Statx, StatxFlags, accessat, statx};
use rustix::io::{Errno, Result};
use srt_protocol::events::{AuditRecord, BEYOND_CEILING, CEILING, Operation};

use super::domain::{Domain, Watch};
use super::lookup::Entry;
use super::request::Request;

/// Past this many, a new protected file counts as an old one.
const MAX_MADE: usize = 50_000;

/// Device, inode and time of birth. An inode's number alone is soon used again.
type FileId = (u32, u32, u64, i64, u32);

#[derive(Default)]
pub struct FileState {
    /// The protected files and git folders that the workload made, each with the newest domain of
    /// that moment. All others count as older than the sandbox, even if the host made them since.
    made: HashMap<FileId, u64>,
    /// How many files and folders it has made at or in those names.
    made_in_all: usize,
    mediated_writes: Vec<mediated::MediatedWrite>,
    mediated_opens: u32,
    watcher: RefCell<watcher::Watcher>,
    /// The root without the mounts that hide paths, and a path that leads to it.
    unmasked: Option<(std::sync::Arc<OwnedFd>, PathBuf)>,
    links: links::Links,
    /// The device of the sandbox's own `/tmp`.
    pub scratch: Option<u64>,
    /// Without one nothing is held.
    pub keeper: Option<held::Keeper>,
}

impl FileState {
    pub fn new() -> Self {
        Self {
            scratch: across::scratch_device(),
            ..Self::default()
        }
    }
}

fn file_id(folder: BorrowedFd<'_>, path: &Path) -> Result<FileId> {
    inspect(folder, path).map(|found| id_in(&found))
}

/// With an empty `path` it is `folder` itself. A symlink is not followed.
fn inspect(folder: BorrowedFd<'_>, path: &Path) -> Result<Statx> {
    let wanted = StatxFlags::TYPE
        | StatxFlags::NLINK
        | StatxFlags::INO
        | StatxFlags::BTIME
        | StatxFlags::MNT_ID;
    statx(
        folder,
        path,
        AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH,
        wanted,
    )
}

fn id_in(found: &Statx) -> FileId {
    (
        found.stx_dev_major,
        found.stx_dev_minor,
        found.stx_ino,
        found.stx_btime.tv_sec,
        found.stx_btime.tv_nsec,
    )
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
            let newest = self.state.nest.newest;
            self.state.files.made.insert(id, newest);
        }
    }

    /// Follows each act that gave `entry` a new bearer.
    pub(super) fn note_made(&mut self, entry: &Entry) {
        if self.is_in_protected_name && self.state.files.made_in_all < MAX_MADE {
            self.state.files.made_in_all += 1;
            self.keep_as_made(entry);
        }
        if protected_name(&entry.path).is_some() || is_dot_git(&entry.path) {
            self.remember_made(entry.folder.as_fd(), entry.name.as_ref());
        }
        if let Some(worktree) = entry.path.parent().filter(|_| is_dot_git(&entry.path)) {
            self.update_caches(|cache| cache.rescan(worktree));
        }
    }

    /// Reports a refusal, and gives the error for it.
    fn refuse(&self, path: &Path, rule: Rule) -> Errno {
        let errno = if rule == UNLISTED {
            Errno::ROFS
        } else {
            Errno::ACCESS
        };
        if self.is_silent {
            return errno;
        }
        // What the caller could not have done outside either is no news: Python tries to cache its
        // system modules on every start.
        let closed = |path: &Path| {
            accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS) == Err(Errno::ACCESS)
        };
        if rule == UNLISTED && path.parent().is_some_and(closed) && (closed(path) || !path.exists())
        {
            return Errno::ACCESS;
        }
        if self.may_be_held(path, &rule)
            || self.put_to_owner(srt_protocol::control::Access::Write, path, &rule)
        {
            return errno;
        }
        // Every JVM tries this, whatever TMPDIR says, and does well without.
        if !path
            .as_os_str()
            .as_encoded_bytes()
            .starts_with(b"/tmp/hsperfdata_")
        {
            self.report(
                Operation::FileWrite,
                path,
                &Verdict::deny(self.narrowest(path, rule)),
            );
        }
        errno
    }

    /// One setting opens all of the repository that the workspace belongs to.
    fn narrowest(&self, path: &Path, rule: Rule) -> Rule {
        if rule == UNLISTED
            && self
                .domain
                .policy
                .files
                .is_beyond(self.state.calls.ceilings, path)
        {
            return Rule::entry(CEILING, BEYOND_CEILING);
        }
        let names = self
            .domain
            .policy
            .files
            .layers()
            .last()
            .and_then(|layer| layer.names.as_ref());
        let is_gits = rule == UNLISTED
            && path
                .iter()
                .any(|name| name.as_encoded_bytes().ends_with(b".git"));
        let repository = names
            .filter(|_| is_gits)
            .and_then(|names| repository_of(&names.cwd).ok()?);
        match repository.is_some_and(|repository| path.starts_with(repository)) {
            true => REPOSITORY,
            false => rule,
        }
    }

    /// Judges a change to the name `entry`. If the file's content has to be judged too, says how.
    pub(super) fn permit_entry(&mut self, entry: &Entry, change: Change) -> Result<Option<Judged>> {
        let judged = self.permit(&entry.path, change)?;
        match change {
            _ if self.is_scratch(&entry.path) => Ok(judged),
            Change::Make(kind) | Change::Arrive(kind) => {
                Ok(self.vet_if_completed(entry, kind)?.or(judged))
            }
            Change::Remove | Change::Leave => self.vet_if_dismantled(entry).map(|()| judged),
            _ => Ok(judged),
        }
    }

    /// Whether all that refuses `path` is that no list names it, and it is in the sandbox's own `/tmp`.
    fn opens_as_scratch(&self, path: &Path, verdict: &Verdict) -> bool {
        verdict.rule == UNLISTED
            && !verdict.allowed
            && self.domain.parent.is_none()
            && self.is_scratch(path)
    }

    /// Removing is not planting: what an earlier run made below the top can be removed or carried off.
    fn judge_by_name(&mut self, path: &Path, change: Change) -> Verdict {
        let is_named = Cell::new(false);
        let is_old = |bearer: &Path| {
            is_named.set(true);
            self.is_old(bearer)
        };
        let verdict = self.ask(|host, _| {
            Host {
                is_old: &is_old,
                ..*host
            }
            .judge_by_name(path, change)
        });
        self.is_in_protected_name = is_named.get();
        if verdict.allowed
            || !is_named.get()
            || !matches!(change, Change::Remove | Change::CarriedFrom(_))
        {
            return verdict;
        }
        Some(self.domain.policy.files.may_change(path, &|_| false))
            .filter(|as_new| as_new.allowed && self.was_made_earlier(path))
            .unwrap_or(verdict)
    }

    fn permit(&mut self, path: &Path, change: Change) -> Result<Option<Judged>> {
        if self.could_race(path) {
            self.is_behind = true;
            return Err(Errno::AGAIN);
        }
        self.take_notices();
        if self.is_allowed_by_folder(path, change) {
            self.is_in_protected_name = false;
            return Ok(None);
        }
        self.judge_change(path, change)
    }

    /// Comes right after [`Self::take_notices`].
    fn judge_change(&mut self, path: &Path, change: Change) -> Result<Option<Judged>> {
        let domain = self.domain.clone();
        let files = &domain.policy.files;
        if !matches!(change, Change::CarriedFrom(_) | Change::CarriedTo(_)) {
            self.divert(path)?;
        }
        let verdict = self.judge_by_name(path, change);
        if self.opens_as_scratch(path, &verdict) {
            return Ok(None);
        }
        if !verdict.allowed && !self.is_approved(path, &verdict.rule) {
            return Err(self.refuse(path, verdict.rule));
        }
        if files.is_private(path) {
            return Ok(None);
        }
        self.refresh_around(path)?;
        let mut judged = self.ask(|host, cache| host.judge_on_disk(cache, path, change));
        // Not every cause of a finding is watched: a mode, a lease, or a change on another machine.
        if judged.is_err()
            && let Some(origin) =
                self.ask(|_, cache| Some(cache.forbidding(files, path, change)?.0.to_owned()))
        {
            domain.git_paths_mut().rescan(&origin);
            self.scan_around(path)?;
            judged = self.ask(|host, cache| host.judge_on_disk(cache, path, change));
        }
        let judged = judged.map_err(|rule| self.refuse(path, rule))?;
        if let Some(refusal) = self
            .state
            .audited
            .as_ref()
            .map(|files| {
                self.ask(|host, cache| {
                    let host = Host { files, ..*host };
                    let refusal = host.judge_on_disk(cache, path, change).err();
                    refusal.map_or_else(|| host.judge_by_name(path, change), Verdict::deny)
                })
            })
            .filter(|verdict| !verdict.allowed)
        {
            domain.report(AuditRecord {
                audit: true,
                ..self.record_of(Operation::FileWrite, path, &refusal)
            });
        }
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
