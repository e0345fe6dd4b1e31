//! Held changes: a call that the host must be spared is performed on a private copy instead.
//!
//! The usual judgement comes first and fails. The call is then read and resolved afresh, and every act
//! here starts from a descriptor of the copy, so no race can turn one on the host's files.

mod calls;
mod config;
mod keeper;
mod writers;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use config_translator::policy::files::{Change, is_holdable, key};
use config_translator::policy::{Rule, Verdict};
pub use keeper::{Answer, FromKeeper, Keeper, Shown, ToKeeper};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::{Errno, Result};
use srt_protocol::events::Operation;
use srt_workspace::history::{Name, State};

use crate::lookup::{Entry, FOLDER};
use crate::request::Request;

/// The private copy in which one path is about to change.
struct Copy {
    root: PathBuf,
    /// Of the copy of `root`.
    handle: OwnedFd,
    /// From `root`.
    rest: PathBuf,
    is_removed: bool,
}

impl Copy {
    fn is_root(&self) -> bool {
        self.rest.as_os_str().is_empty()
    }

    fn open(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        openat2(
            &self.handle,
            Path::new(".").join(path),
            flags,
            Mode::empty(),
            within,
        )
    }

    /// `like`, in the copy of its folder.
    fn entry(&self, like: &Entry) -> Result<Entry> {
        let folder = self.open(self.rest.parent().ok_or(Errno::BUSY)?, FOLDER)?;
        Ok(Entry {
            folder,
            name: like.name.clone(),
            slash: like.slash,
            path: like.path.clone(),
        })
    }
}

impl Request<'_> {
    fn shown_at(&self, path: &Path) -> Option<&Shown> {
        self.state.files.keeper.as_ref()?.covering(path)
    }

    pub(super) fn is_held(&self, path: &Path) -> bool {
        self.shown_at(path).is_some()
    }

    /// Puts off the report of a refusal, if a private copy might serve.
    pub(super) fn may_be_held(&self, path: &Path, rule: &Rule) -> bool {
        let is_due = self.state.files.keeper.is_some() && is_holdable(rule) && !self.is_holding;
        if is_due {
            self.unreported.set(Some((path.to_owned(), rule.clone())));
        }
        is_due
    }

    fn ask_keeper(
        &mut self,
        path: &Path,
        message: &ToKeeper,
        fds: &[BorrowedFd<'_>],
    ) -> Result<(Answer, Option<OwnedFd>)> {
        let keeper = self.state.files.keeper.as_mut().ok_or(Errno::ACCESS)?;
        let answer = keeper.ask(message, fds);
        self.state.files.take_root();
        answer.map_err(|error| {
            self.refuse(
                path,
                Rule::entry("it is protected, and cannot be held", format!("{error:#}")),
            )
        })
    }

    /// Whether the host's own file could be changed so.
    fn is_free_on_host(&mut self, path: &Path, change: Change) -> Result<bool> {
        self.scan_around(path)?;
        Ok(self.judge_by_name(path, change).allowed
            && self.ask(|host, cache| host.judge_on_disk(cache, path, change)) == Ok(None))
    }

    /// Gives the copy for a change to `path`, if the caller may make that, and otherwise the usual refusal.
    /// With `is_harmless` any caller may.
    fn hold(&mut self, path: &Path, is_folder: bool, is_harmless: bool) -> Result<Copy> {
        let verdict = self.domain.policy.files.may_hold(path);
        self.scan_around(path)?;
        let found = self.ask(|host, cache| host.held_root(cache, path));
        let root = self
            .shown_at(path)
            .map(|shown| &*shown.root.0)
            .or(found.as_ref().map(|(root, _)| *root));
        let root = root.ok_or(Errno::ACCESS)?.to_owned();
        let rule = found.map_or(verdict.rule.clone(), |(_, rule)| rule);
        if !verdict.allowed || !(is_harmless || rule.key == key::HOLD || self.is_tools_work()) {
            let earlier = self
                .unreported
                .take()
                .filter(|(_, earlier)| *earlier != HELD);
            self.unreported.set(earlier.or(Some((
                path.to_owned(),
                if is_holdable(&rule) {
                    rule
                } else {
                    verdict.rule
                },
            ))));
            return Err(Errno::ACCESS);
        }
        self.unreported.take();
        self.confirm()?;
        let message = ToKeeper::Hold {
            is_folder: is_folder || root != path,
            root: Name(root.clone()),
            path: Name(path.to_owned()),
        };
        let handle = self
            .ask_keeper(path, &message, &[])?
            .1
            .ok_or(Errno::MFILE)?;
        if is_holdable(&rule) {
            self.report(Operation::FileHeld, &root, &Verdict::allow(rule));
        }
        Ok(Copy {
            rest: path.strip_prefix(&root).unwrap_or(path).to_owned(),
            is_removed: self.shown_at(path).is_some_and(|shown| shown.is_removed),
            root,
            handle,
        })
    }

    /// Fails the usual way to a path at which the sandbox sees a copy.
    pub(super) fn divert(&self, path: &Path) -> Result<()> {
        match self.is_held(path) {
            true => {
                self.unreported.set(Some((path.to_owned(), HELD)));
                Err(Errno::ACCESS)
            }
            false => Ok(()),
        }
    }

    /// A git folder is vetted when it moves, and that would see the copies of its parts.
    pub(super) fn permit_moving_copies(&self, folder: &Path) -> Result<()> {
        let mut shown = self
            .state
            .files
            .keeper
            .iter()
            .flat_map(|keeper| &keeper.shown);
        let is_part = |root: &Path| {
            root.parent() == Some(folder)
                && config_translator::policy::git::Part::of(root).is_some()
        };
        if shown.any(|shown| is_part(&shown.root.0)) {
            Err(Errno::BUSY)
        } else {
            Ok(())
        }
    }

    pub(super) fn has_copies_beneath(&self, folder: &Path) -> bool {
        self.state
            .files
            .keeper
            .iter()
            .flat_map(|keeper| &keeper.shown)
            .any(|shown| shown.root.0.starts_with(folder))
    }

    pub(super) fn move_copies(&mut self, from: &Path, to: &Path) {
        if self.has_copies_beneath(from)
            && let Some(keeper) = &mut self.state.files.keeper
        {
            let _ = keeper.ask(
                &ToKeeper::Moved(Name(from.to_owned()), Name(to.to_owned())),
                &[],
            );
        }
    }

    /// Lets later runs remove what bears `entry`.
    pub(super) fn keep_as_made(&mut self, entry: &Entry) {
        if let Some(keeper) = &mut self.state.files.keeper
            && let Ok(Some(state)) = State::at(&entry.folder, entry.name.as_ref())
        {
            let _ = keeper.tell(&ToKeeper::Made(state), &[]);
        }
    }

    pub(super) fn was_made_earlier(&mut self, path: &Path) -> bool {
        let flags = crate::procfs::HANDLE | OFlags::NOFOLLOW;
        let handle = if self.is_held(path) {
            self.on_host(path, flags)
        } else {
            rustix::fs::open(path, flags, Mode::empty())
        };
        let state = handle
            .and_then(|handle| State::at(&handle, "".as_ref()))
            .ok()
            .flatten();
        let keeper = self
            .state
            .files
            .keeper
            .as_mut()
            .filter(|_| self.domain.parent.is_none());
        let answer = keeper
            .zip(state)
            .and_then(|(keeper, state)| keeper.ask(&ToKeeper::WasMade(state), &[]).ok());
        answer.is_some_and(|(answer, _)| answer.was_made)
    }
}

/// Stands for whichever rule has had a path held.
const HELD: Rule = Rule::bare("held change");

impl super::FileState {
    /// The scanner must see the host's files beneath the copies.
    pub(crate) fn take_root(&mut self) {
        if let Some(root) = self
            .keeper
            .as_mut()
            .and_then(|keeper| keeper.root.take())
            .filter(|_| self.unmasked.is_none())
        {
            let path = crate::procfs::path_to(root.as_fd()).into();
            self.unmasked = Some((root.into(), path));
        }
    }
}
