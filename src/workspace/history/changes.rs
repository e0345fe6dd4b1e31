//! A run's journal as it is read back, and finding the content that it speaks of.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};

use super::journal::{self, FileId, Line, State};
use super::recorder::open_held;
use super::{HANDLE, History, JOURNAL, reach};

/// How long a run can have outlived its journal's last sign of life, in nanoseconds.
const SLACK: i64 = 300_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// A change has begun, and the run did not live to note its result.
    Begun,
    /// A file may have been written since.
    Open,
    /// Its times may have been set since.
    Closed,
    Settled,
}

pub(super) struct PathChange {
    pub before: Option<State>,
    pub after: Option<State>,
    pub stage: Stage,
    pub is_shared: bool,
}

pub(super) struct Changes {
    pub run: u64,
    pub paths: BTreeMap<PathBuf, PathChange>,
    /// The run changed nothing after this.
    end: i64,
    /// Where each file was, or was left.
    names: HashMap<FileId, Vec<PathBuf>>,
    /// The runs after it, oldest first.
    later: Vec<u64>,
}

/// A file in the record.
pub(super) struct Stored {
    pub handle: OwnedFd,
    pub path: PathBuf,
}

impl History {
    pub(super) fn changes(&self, run: u64) -> Result<Changes> {
        self.changes_as(run, &|path| self.state(path))
    }

    /// `state` says what bears a path now.
    pub(super) fn changes_as(
        &self,
        run: u64,
        state: &dyn Fn(&Path) -> io::Result<Option<State>>,
    ) -> Result<Changes> {
        let read = || {
            let journal = File::open(self.file(run, JOURNAL))?;
            let status = journal.metadata()?;
            let mut paths = BTreeMap::<_, PathChange>::new();
            let mut lines = BufReader::new(journal).split(b'\n').peekable();
            while let Some(text) = lines.next() {
                let (name, after, stage) = match serde_json::from_slice(&text?) {
                    Ok(Line::Before(name, before)) => {
                        let first = PathChange {
                            after: before.clone(),
                            before,
                            stage: Stage::Begun,
                            is_shared: false,
                        };
                        paths.entry(name.0).or_insert(first).stage = Stage::Begun;
                        continue;
                    }
                    Ok(Line::Shared(name)) => {
                        paths
                            .entry(name.0)
                            .and_modify(|change| change.is_shared = true);
                        continue;
                    }
                    Ok(Line::During(name, state)) => (name, state, Stage::Open),
                    Ok(Line::Closed(name, state)) => (name, state, Stage::Closed),
                    Ok(Line::After(name, state)) => (name, state, Stage::Settled),
                    // The change that it was to come before has not been made.
                    Err(_) if lines.peek().is_none() => break,
                    Err(error) => return Err(io::Error::from(error)),
                };
                paths
                    .entry(name.0)
                    .and_modify(|change| (change.after, change.stage) = (after, stage));
            }
            let end = status
                .mtime()
                .saturating_mul(1_000_000_000)
                .saturating_add(status.mtime_nsec() + SLACK);
            let later = self.ids()?.into_iter().filter(|id| *id > run).collect();
            Ok(Changes {
                run,
                paths,
                end,
                names: HashMap::new(),
                later,
            })
        };
        let mut changes =
            read().with_context(|| format!("cannot read the journal of run {run}"))?;
        for (path, change) in &mut changes.paths {
            if change.stage != Stage::Settled
                && let Ok(now) = state(path)
                && change.could_have_left(now.as_ref(), changes.end)
            {
                change.after = now;
            }
            for state in change.before.iter().chain(&change.after) {
                changes
                    .names
                    .entry(state.id)
                    .or_default()
                    .push(path.clone());
            }
        }
        Ok(changes)
    }

    /// The file `id` as `run` has kept it: itself, or a copy of its content.
    pub(super) fn stored(&self, run: u64, id: FileId, is_copy: bool) -> Option<Stored> {
        let path = self.file(run, &format!("{id}{}", if is_copy { ".copy" } else { "" }));
        let handle = rustix::fs::open(&path, HANDLE | OFlags::NOFOLLOW, Mode::empty()).ok()?;
        Some(Stored { handle, path })
    }

    /// Opens the content that a file had in `state`, which is from before the run or from after it.
    pub(super) fn content(
        &self,
        changes: &Changes,
        state: &State,
        is_before: bool,
    ) -> Option<File> {
        let stored = |run| {
            [true, false]
                .into_iter()
                .filter_map(move |is_copy| Some(self.stored(run, state.id, is_copy)?.handle))
        };
        let named = changes
            .names
            .get(&state.id)
            .into_iter()
            .flatten()
            .filter_map(|path| reach(&self.root, path, HANDLE).ok());
        // A run that only moved a file may have set its times too.
        let moved = changes
            .names
            .get(&state.id)
            .into_iter()
            .flatten()
            .filter_map(|path| changes.paths[path].after.as_ref());
        let times: Vec<_> = moved
            .filter(|after| is_before && after.id == state.id)
            .chain([state])
            .map(|state| state.mtime)
            .collect();
        let fits = |handle: &OwnedFd| {
            State::at(handle, "".as_ref()).is_ok_and(|found| {
                found.is_some_and(|found| {
                    found.kind().is_file()
                        && found.size == state.size
                        && times.contains(&found.mtime)
                })
            })
        };
        let own = is_before.then(|| stored(changes.run).next()).flatten();
        let handle = own.or_else(|| {
            named
                .chain(changes.later.iter().copied().flat_map(stored))
                .find(fits)
        })?;
        open_held(&handle, OFlags::RDONLY).ok()
    }

    /// Whether `path`, which has `now`, is as the run found it.
    pub(super) fn is_as_before(&self, changes: &Changes, path: &Path, now: Option<&State>) -> bool {
        let before = changes.paths[path].before.as_ref();
        let has_same_content = |before: &State| {
            let present = reach(&self.root, path, HANDLE)
                .ok()
                .and_then(|handle| open_held(&handle, OFlags::RDONLY).ok());
            self.content(changes, before, true)
                .zip(present)
                .is_some_and(|(old, new)| same_content(&old, &new).unwrap_or(false))
        };
        !journal::differs(before, now)
            || before
                .zip(now)
                .is_some_and(|(before, now)| before.resembles(now) && has_same_content(before))
    }
}

pub(super) fn same_content(a: &File, b: &File) -> io::Result<bool> {
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    loop {
        for (file, chunk) in [(a, &mut ours), (b, &mut theirs)] {
            chunk.clear();
            file.take(1 << 16).read_to_end(chunk)?;
        }
        if ours != theirs || ours.is_empty() {
            return Ok(ours == theirs);
        }
    }
}

impl PathChange {
    /// For a path that is not settled, in a run that lived until `end`.
    fn could_have_left(&self, now: Option<&State>, end: i64) -> bool {
        let is_same_file = self.after.as_ref().map(|after| after.id) == now.map(|now| now.id);
        let outline = |state: &State| (state.mode, state.size);
        let is_rewritten = self.stage == Stage::Closed
            && self.after.as_ref().is_some_and(|after| after.links == 1)
            && self.after.as_ref().map(outline) != now.map(outline);
        !is_rewritten
            && (is_same_file || self.stage == Stage::Begun)
            && now.is_none_or(|now| now.ctime <= end || now.kind().is_dir())
    }

    pub fn is_change(&self) -> bool {
        journal::differs(self.before.as_ref(), self.after.as_ref())
    }

    /// Whether the path, which has `now`, holds the run's work and nobody else's.
    pub fn is_as_left(&self, now: Option<&State>) -> bool {
        !self.is_shared
            && match (&self.after, now) {
                (Some(after), Some(now)) => after.resembles(now),
                (after, now) => after.as_ref() == now,
            }
    }
}

impl Changes {
    pub fn count(&self) -> (usize, usize) {
        journal::count(
            self.paths
                .iter()
                .map(|(path, change)| (path, change.before.as_ref(), change.after.as_ref())),
        )
    }

    /// Whether a file in the record has been changed since the run, under another of its names.
    pub fn is_touched_later(&self, state: &State) -> bool {
        state.ctime > self.end
    }

    /// The same, for its content.
    pub fn is_later(&self, state: &State) -> bool {
        state.mtime > self.end - SLACK
    }
}
