//! Keeping what a call is about to change, for undo.
//!
//! Writes to an open file pass no guard, so inotify says when one is closed. A closing for which the
//! guard opened nothing is someone else's write, which an undo must leave alone.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use config_translator::policy::files::is_kernels;
use config_translator::policy::{Rule, Verdict};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, Result};
use srt_protocol::events::Operation;
pub use srt_workspace::history::Keep;
use srt_workspace::history::{Bounds, FileId, History, Recorder};

use crate::request::{Reply, Request};

/// How often a run with open files shows that it is alive.
const HEARTBEAT: Duration = Duration::from_millis(100);

/// Past so many open files, the closing of one more counts as someone else's.
const MAX_WRITERS: usize = 1 << 20;

/// The records of the runs that one guard serves.
pub struct Recording {
    history: History,
    bounds: Bounds,
    /// By command.
    runs: HashMap<u32, Recorder>,
    closings: Option<std::sync::Arc<OwnedFd>>,
    folders: HashMap<i32, PathBuf>,
    last_folder: PathBuf,
    /// How many times each file is open for writing, and by which command.
    writers: HashMap<FileId, (u32, u32)>,
    /// The files that the present call may take the last name of. No closing is told of those.
    leaving: Vec<FileId>,
    beat: Instant,
}

impl Recording {
    pub fn new(history: History, bounds: Bounds) -> Self {
        Self {
            history,
            bounds,
            runs: HashMap::new(),
            closings: None,
            folders: HashMap::new(),
            last_folder: PathBuf::new(),
            writers: HashMap::new(),
            leaving: Vec::new(),
            beat: Instant::now(),
        }
    }

    /// Starts the run of `command`, and gives its id.
    pub fn begin(&mut self, command: u32, line: &str) -> io::Result<u64> {
        let recorder = self.history.begin(line, None)?;
        Ok(self.runs.entry(command).insert_entry(recorder).get().id)
    }

    /// Notes a command's status. What it has left running still counts as its run.
    pub fn note_exit(&mut self, command: u32, status: u8) -> io::Result<()> {
        self.take_closings(&[]);
        let Some(recorder) = self.runs.get_mut(&command) else {
            return Ok(());
        };
        recorder.settle(Some(status), |id| self.writers.contains_key(&id))?;
        let pruned = self.history.prune_after(recorder, self.bounds);
        self.close_records();
        pruned.map(drop).map_err(io::Error::other)
    }

    /// No process of `command` is left. Its record stays open until its status is known.
    pub(crate) fn note_gone(&mut self, command: u32) {
        self.take_closings(&[]);
        self.writers.retain(|_, (writer, _)| *writer != command);
        if let Some(recorder) = self.runs.get_mut(&command) {
            recorder.is_over = true;
            let _ = recorder.settle(None, |_| false);
        }
        self.close_records();
    }

    fn close_records(&mut self) {
        self.runs
            .retain(|_, recorder| !(recorder.is_over && recorder.has_status()));
    }

    /// Ends every run, once the workload is gone. `status` is the first command's.
    pub fn finish(mut self, status: u8) -> io::Result<()> {
        self.take_closings(&[]);
        self.writers.clear();
        Vec::from_iter(self.runs.keys().copied())
            .into_iter()
            .try_for_each(|command| self.note_exit(command, status))
    }

    pub(crate) fn waker(&self) -> Option<crate::Waker> {
        Some(self.closings.clone()?)
    }

    /// When [`Self::tend`] is due, at the latest.
    pub(crate) fn due(&self) -> Option<Instant> {
        (!self.writers.is_empty() || self.runs.values().any(Recorder::has_unwritten))
            .then_some(self.beat + HEARTBEAT)
    }

    pub(crate) fn tend(&mut self) {
        if self.due().is_some_and(|due| due <= Instant::now()) {
            self.beat = Instant::now();
            let is_writing =
                |command: &u32| self.writers.values().any(|(writer, _)| writer == command);
            // If this fails, so does the next change.
            self.runs
                .iter_mut()
                .filter(|(command, recorder)| recorder.has_unwritten() || is_writing(command))
                .for_each(|(_, recorder)| _ = recorder.flush());
        }
    }

    /// The guard itself has just written the `excused` paths.
    pub(crate) fn take_closings(&mut self, excused: &[PathBuf]) {
        let Some(closings) = &self.closings else {
            return;
        };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(closings, &mut buffer);
        while let Ok(event) = reader.next() {
            let Some((folder, name)) = self.folders.get(&event.wd()).zip(event.file_name()) else {
                self.folders.remove(&event.wd());
                continue;
            };
            let path = folder.join(OsStr::from_bytes(name.to_bytes()));
            let Some(state) = self
                .history
                .state(&path)
                .ok()
                .flatten()
                .filter(|state| state.kind().is_file() && !excused.contains(&path))
            else {
                continue;
            };
            let writer = self.writers.get_mut(&state.id).map(|(command, count)| {
                *count -= 1;
                (*command, *count)
            });
            for (command, recorder) in &mut self.runs {
                match writer {
                    Some((own, 0)) if own == *command => recorder.closed(&path, state.clone()),
                    Some((own, _)) if own == *command => {}
                    _ => recorder.share(&path),
                }
            }
            if writer.is_some_and(|(_, count)| count == 0) {
                self.writers.remove(&state.id);
            }
        }
    }

    /// Without a watch, another's write in place passes for the run's own.
    fn watch(&mut self, folder: &Path) {
        if folder != self.last_folder {
            self.closings = self.closings.take().or_else(|| {
                inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
                    .ok()
                    .map(Into::into)
            });
            let flags = WatchFlags::CLOSE_WRITE | WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK;
            let watch = self
                .closings
                .as_ref()
                .and_then(|closings| inotify::add_watch(closings, folder, flags).ok());
            self.folders
                .extend(watch.map(|watch| (watch, folder.to_owned())));
            folder.clone_into(&mut self.last_folder);
        }
    }

    /// With `is_again` this call may have changed `path` already.
    fn keep(&mut self, command: u32, path: &Path, keep: Keep, is_again: bool) -> io::Result<()> {
        let state = self.history.state(path)?;
        let recorder = self
            .runs
            .get_mut(&command)
            .ok_or_else(|| io::Error::other("the run has no record"))?;

        if let Some(last) = state
            .as_ref()
            .filter(|state| keep == Keep::File && state.links == 1)
        {
            self.leaving.push(last.id);
        }
        if is_again {
            recorder.after(path, state.clone());
        }
        state
            .iter()
            .filter(|_| keep != Keep::File)
            .for_each(|state| _ = recorder.release(state.id));
        recorder.before(path, state, keep)
    }
}

impl Request<'_> {
    fn is_recorded(&self, path: &Path) -> bool {
        let files = &self.domain.outermost().policy.files;
        self.state.recording.is_some()
            && !is_kernels(path)
            && !self.is_scratch(path)
            && !files.is_private(path)
            && files
                .layers()
                .iter()
                .all(|layer| layer.unrecorded.covering(path).is_none())
            && !files
                .caches()
                .any(|cache| cache.replaces(path) || path.starts_with(&cache.kept))
    }

    /// The record is the owner's, whoever calls.
    fn as_owner<T>(&mut self, act: impl FnOnce(&mut Recording) -> T) -> Result<T> {
        let assumed = self.state.identities.assumed().ok_or(Errno::ACCESS)?;
        self.state.identities.restore();
        let done = self.state.recording.as_mut().map(act).ok_or(Errno::IO);
        self.state.identities.assume(&assumed).and(done)
    }

    /// Comes before a permitted change to `path`. If the old state cannot be kept, the call fails.
    pub(crate) fn keep(&mut self, path: &Path, keep: Keep) -> Result<()> {
        if !self.is_recorded(path) {
            return Ok(());
        }
        let (command, is_first) = (self.command, self.touched.is_empty());
        let is_again = self.touched.last().is_some_and(|last| last == path);
        let kept = self.as_owner(|recording| {
            if is_first {
                recording.take_closings(&[]);
            }
            recording.keep(command, path, keep, is_again)
        })?;
        kept.map(|()| self.touched.push(path.to_owned()))
            .map_err(|error| {
                self.report(
                    Operation::FileWrite,
                    path,
                    &Verdict::deny(Rule::entry(
                        "the old state cannot be recorded",
                        error.to_string(),
                    )),
                );
                Errno::from_io_error(&error).unwrap_or(Errno::NOSPC)
            })
    }

    /// The same for a rename, with all that is inside a folder.
    pub(super) fn keep_moved(&mut self, from: &Path, to: &Path) -> Result<()> {
        if !self.is_recorded(from) && !self.is_recorded(to) {
            return Ok(());
        }
        let keep = if self.is_recorded(to) {
            Keep::State
        } else {
            Keep::File
        };
        let mut pending = vec![(from.to_owned(), to.to_owned())];
        while let Some((from, to)) = pending.pop() {
            self.keep(&from, keep)?;
            self.keep(&to, Keep::State)?;
            let inside = match self.as_owner(|recording| recording.history.list(&from))? {
                Err(error)
                    if [libc::ENOTDIR, libc::ELOOP]
                        .map(Some)
                        .contains(&error.raw_os_error()) =>
                {
                    continue;
                }
                listed => {
                    listed.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?
                }
            };
            pending.extend(
                inside
                    .into_iter()
                    .filter_map(|path| Some((path.clone(), to.join(path.file_name()?)))),
            );
        }
        Ok(())
    }

    /// Follows each call.
    pub(crate) fn note_results(&mut self, reply: &Result<Reply>) {
        if self.touched.is_empty() {
            return;
        }
        let (command, mut touched) = (self.command, std::mem::take(&mut self.touched));
        touched.dedup();
        let writes = matches!(reply, Ok(Reply::File(file, _) | Reply::Emptied(file, _) | Reply::Made(file, ..)) if fcntl_getfl(file).is_ok_and(|flags| flags.intersects(OFlags::RWMODE)));
        let (has_written, writes) = (self.has_written, u32::from(writes) + self.given);
        let _ = self.as_owner(|recording| {
            if has_written {
                recording.take_closings(&touched);
            }
            for path in &touched {
                let Ok(state) = recording.history.state(path) else {
                    continue;
                };
                recording
                    .leaving
                    .retain(|id| state.as_ref().is_none_or(|state| state.id != *id));
                match (&state, path.parent()) {
                    (Some(state), Some(folder)) if state.kind().is_file() => {
                        recording.watch(folder);
                        if writes > 0 && recording.writers.len() < MAX_WRITERS {
                            recording.writers.entry(state.id).or_insert((command, 0)).1 += writes;
                        }
                    }
                    _ => recording.last_folder.clear(),
                }
                if let Some(recorder) = recording.runs.get_mut(&command) {
                    recorder.after(path, state);
                }
            }
            recording
                .leaving
                .drain(..)
                .for_each(|id| _ = recording.writers.remove(&id));
        });
    }
}
