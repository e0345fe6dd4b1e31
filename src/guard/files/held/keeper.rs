//! The guard's line to the process that keeps the held changes and mounts them.
//!
//! A copy is mounted only while the guard waits for an answer, so it always knows which paths show one.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use srt_sys::link::Link;
use srt_workspace::history::{Name, State};

#[derive(Debug, Serialize, Deserialize)]
pub enum ToKeeper {
    /// Mount what is due.
    Show,
    /// `path`, which is `root` or beneath it, is about to change. The answer carries the copy of `root`.
    Hold {
        root: Name,
        path: Name,
        is_folder: bool,
    },
    /// This file exists again.
    Revive(Name),
    /// The copy is removed and, with `on_host`, the host's own too.
    Remove { root: Name, on_host: bool },
    /// It carries content that the host's file may have.
    WriteThrough(Name),
    /// A folder has been renamed.
    Moved(Name, Name),
    /// The workload has made this protected file. There is no answer.
    Made(State),
    /// Whether an earlier run made it.
    WasMade(State),
    /// The workload has ended.
    Finish,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromKeeper {
    /// Something is due to be mounted.
    Nudge,
    /// It carries the root as the host has it.
    Root,
    Answer(Answer),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    pub shown: Vec<Shown>,
    /// Why it could not be done.
    pub failure: Option<String>,
    pub was_made: bool,
    /// After [`ToKeeper::Finish`], each file that differs from the host's.
    pub changed: Vec<Name>,
}

/// A copy that the sandbox sees.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shown {
    pub root: Name,
    pub is_folder: bool,
    pub is_removed: bool,
}

pub struct Keeper {
    link: std::sync::Arc<Link>,
    pub(super) shown: Vec<Shown>,
    /// Until the guard takes it.
    pub(crate) root: Option<OwnedFd>,
    is_used: bool,
}

impl Keeper {
    /// With `has_copies` it returns once those are mounted.
    pub fn new(link: Link, has_copies: bool) -> Result<Self> {
        let mut keeper = Self {
            link: link.into(),
            shown: Vec::new(),
            root: None,
            is_used: false,
        };
        if has_copies {
            keeper.ask(&ToKeeper::Show, &[])?;
        }
        Ok(keeper)
    }

    pub(super) fn tell(&mut self, message: &ToKeeper, fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.is_used = true;
        self.link.send(message, fds)
    }

    pub(super) fn ask(
        &mut self,
        message: &ToKeeper,
        fds: &[BorrowedFd<'_>],
    ) -> Result<(Answer, Option<OwnedFd>)> {
        self.tell(message, fds)?;
        loop {
            match self.link.next()?.context("the watcher is gone")? {
                // Every answer settles that.
                (FromKeeper::Nudge, _) => {}
                (FromKeeper::Root, mut fds) => self.root = fds.pop(),
                (FromKeeper::Answer(mut answer), mut fds) => {
                    self.shown = std::mem::take(&mut answer.shown);
                    return answer
                        .failure
                        .take()
                        .map_or(Ok((answer, fds.pop())), |failure| {
                            Err(anyhow::Error::msg(failure))
                        });
                }
            }
        }
    }

    pub(crate) fn waker(&self) -> crate::Waker {
        self.link.clone()
    }

    /// Call it when the link is readable.
    pub(crate) fn hear(&mut self) -> Result<()> {
        self.link
            .next::<FromKeeper>()?
            .context("the watcher is gone")?;
        self.show();
        Ok(())
    }

    /// What cannot be mounted stays as the host has it, and protected.
    pub(crate) fn show(&mut self) {
        let _ = self.ask(&ToKeeper::Show, &[]);
    }

    pub(crate) fn covering(&self, path: &Path) -> Option<&Shown> {
        self.shown
            .iter()
            .find(|shown| path.starts_with(&shown.root.0))
    }

    /// Gives the files that are held, if this sandbox has changed a copy.
    pub fn finish(mut self) -> Vec<Name> {
        let answer = self
            .is_used
            .then(|| self.ask(&ToKeeper::Finish, &[]).ok())
            .flatten();
        answer.map(|(answer, _)| answer.changed).unwrap_or_default()
    }
}

impl AsFd for Keeper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.as_fd()
    }
}
