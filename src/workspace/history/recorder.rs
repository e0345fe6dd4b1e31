//! Writing one run's record. Each path's old state is stored before its first change, so a run that
//! is killed at any moment can be undone.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, chmod, linkat, mkdirat, openat, renameat, unlinkat};
use rustix::io::Errno;
use srt_sys::copy::{Content, fill};

use super::journal::{self, FileId, Line, Name, State};
use super::{
    ENDING, Ending, HANDLE, HEADER, Header, History, JOURNAL, VERSION, now, path_to, reach,
};

/// Past so many paths in one run, a change to one more is refused.
const MAX_PATHS: usize = 1_000_000;
/// A long path counts once more for each time this many bytes.
const PATH_BYTES: usize = 256;
/// A file that was only moved, or only had its mode changed, needs no copy. So many bytes of them get
/// one all the same, so that they can be restored whatever becomes of them later.
const SPARE_COPIES: u64 = 32 << 20;
const BLOCK: u64 = 4096;

/// What a change puts at risk, beside the path's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    /// Nothing: the file stays as it is, under a name that is recorded.
    State,
    /// The file loses this name.
    File,
    /// It is written in place.
    Content,
}

struct Tracked {
    before: Option<State>,
    left: Option<State>,
    /// It has been changed since the last `After`.
    is_open: bool,
    is_shared: bool,
}

#[derive(Clone)]
struct Kept {
    /// As the run found it, under whichever name it met first.
    first: State,
    is_linked: bool,
    is_copied: bool,
}

/// One run's record, open for writing.
pub struct Recorder {
    pub id: u64,
    /// No process of the run is left.
    pub is_over: bool,
    history: History,
    folder: OwnedFd,
    journal: File,
    length: u64,
    unwritten: Vec<u8>,
    paths: HashMap<PathBuf, Tracked>,
    /// The files that are older than the run.
    old: HashMap<FileId, Kept>,
    bytes: u64,
    weight: usize,
    status: Option<u8>,
}

/// Opens the file that `handle` holds, even if its mode shuts out its owner.
pub(super) fn open_held(handle: &OwnedFd, flags: OFlags) -> io::Result<File> {
    let open = || {
        rustix::fs::open(
            path_to(handle),
            flags | OFlags::NONBLOCK | OFlags::CLOEXEC,
            Mode::empty(),
        )
    };
    let opened = open().or_else(|errno| {
        let mode = Mode::from_raw_mode(rustix::fs::fstat(handle)?.st_mode);
        if errno != Errno::ACCESS || chmod(path_to(handle), mode | Mode::RUSR | Mode::WUSR).is_err()
        {
            return Err(errno);
        }
        let opened = open();
        chmod(path_to(handle), mode).and(opened)
    });
    Ok(opened?.into())
}

impl History {
    /// Starts the record of a run.
    #[doc(hidden)]
    pub fn begin(&self, command: &str, undoes: Option<u64>) -> io::Result<Recorder> {
        let mut id = self.ids()?.last().map_or(1, |last| last + 1);
        while let Err(errno) = mkdirat(&*self.folder, id.to_string(), Mode::RWXU) {
            if errno != Errno::EXIST {
                return Err(errno.into());
            }
            id += 1;
        }
        let journal = File::create_new(self.file(id, JOURNAL))?;
        journal.lock()?;
        let header = Header {
            version: VERSION,
            workspace: Name(self.workspace.clone()),
            command: format!("{command:.4096}"),
            started: now(),
            undoes,
        };
        fs::write(self.file(id, HEADER), serde_json::to_vec(&header)?)?;
        Ok(Recorder {
            id,
            is_over: false,
            history: self.clone(),
            folder: openat(&*self.folder, id.to_string(), HANDLE, Mode::empty())?,
            journal,
            length: 0,
            unwritten: Vec::new(),
            paths: HashMap::new(),
            old: HashMap::new(),
            bytes: 3 * BLOCK,
            weight: 0,
            status: None,
        })
    }

    /// What bears `path` now. Nothing does if a symlink is on the way.
    #[doc(hidden)]
    pub fn state(&self, path: &Path) -> io::Result<Option<State>> {
        match reach(&self.root, path, HANDLE) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            handle => Ok(State::at(&handle?, "".as_ref())?),
        }
    }
}

impl Recorder {
    pub(super) fn is_empty(&self) -> bool {
        self.paths.is_empty()
    }

    fn note(&mut self, line: &Line) {
        // Writing to memory does not fail.
        let _ = serde_json::to_writer(&mut self.unwritten, line);
        self.unwritten.push(b'\n');
    }

    /// Writes the lines that wait. The journal's mtime then says that the run was alive.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.unwritten.is_empty() {
            return self.journal.set_modified(SystemTime::now());
        }
        self.journal.write_all_at(&self.unwritten, self.length)?;
        self.length += self.unwritten.len() as u64;
        self.unwritten.clear();
        Ok(())
    }

    pub fn has_status(&self) -> bool {
        self.status.is_some()
    }

    pub fn has_unwritten(&self) -> bool {
        !self.unwritten.is_empty()
    }

    /// Comes before each change to `path`, which has `state`. After an error the change must not be made.
    pub fn before(&mut self, path: &Path, state: Option<State>, keep: Keep) -> io::Result<()> {
        let file = state.as_ref().filter(|state| state.kind().is_file());
        let is_first = !self.paths.contains_key(path);
        if is_first {
            if self.weight >= MAX_PATHS {
                return Err(io::Error::new(
                    ErrorKind::QuotaExceeded,
                    format!("a run can change {MAX_PATHS} paths"),
                ));
            }
            self.weight += 1 + path.as_os_str().len() / PATH_BYTES;
            self.old.extend(
                file.filter(|file| !self.old.contains_key(&file.id))
                    .map(|file| {
                        (
                            file.id,
                            Kept {
                                first: file.clone(),
                                is_linked: false,
                                is_copied: false,
                            },
                        )
                    }),
            );
        }
        if let Some(file) = file.filter(|file| self.old.contains_key(&file.id)) {
            self.keep(path, file, keep)?;
        }
        if is_first {
            let before = file
                .map(|file| self.old[&file.id].first.clone())
                .or(state.clone());
            let mark = self.unwritten.len();
            self.note(&Line::Before(Name(path.to_owned()), before.clone()));
            self.flush()
                .inspect_err(|_| self.unwritten.truncate(mark))?;
            self.paths.insert(
                path.to_owned(),
                Tracked {
                    before,
                    left: state,
                    is_open: true,
                    is_shared: false,
                },
            );
            return Ok(());
        }
        let Some(tracked) = self.paths.get_mut(path) else {
            return Ok(());
        };
        let is_as_left = match (&tracked.left, &state) {
            (Some(left), Some(now)) => {
                left.id == now.id && (tracked.is_open || left.resembles(now))
            }
            (left, now) => left == now,
        };
        tracked.is_open = true;
        if !is_as_left {
            self.share(path);
        }
        // If the run is killed in this change, what it had left before must not count as its last word.
        self.note(&Line::Before(Name(path.to_owned()), None));
        self.flush()
    }

    fn keep(&mut self, path: &Path, file: &State, keep: Keep) -> io::Result<()> {
        let mut kept = self.old[&file.id].clone();
        let links = keep == Keep::File && !kept.is_linked && (!kept.is_copied || file.links > 1);
        let mut copies = keep == Keep::Content && !kept.is_copied;
        if !links && !copies {
            return Ok(());
        }
        let handle = reach(&self.history.root, path, HANDLE)?;
        if State::at(&handle, "".as_ref())?.is_none_or(|held| held.id != file.id) {
            return Err(Errno::AGAIN.into());
        }
        if links {
            kept.is_linked = linkat(
                CWD,
                path_to(&handle),
                &self.folder,
                file.id.to_string(),
                AtFlags::SYMLINK_FOLLOW,
            )
            .is_ok();
            copies = !kept.is_linked && !kept.is_copied;
        }
        if copies {
            self.copy(&handle, file.id)?;
            kept.is_copied = true;
        }
        self.bytes += file.size.next_multiple_of(BLOCK);
        self.old.insert(file.id, kept);
        Ok(())
    }

    fn copy(&self, handle: &OwnedFd, id: FileId) -> io::Result<()> {
        const DRAFT: &str = "draft";
        let _ = unlinkat(&self.folder, DRAFT, AtFlags::empty());
        let copy = openat(
            &self.folder,
            DRAFT,
            OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
            Mode::RUSR,
        )?;
        let source = open_held(handle, OFlags::RDONLY)?;
        let copied = fill(&copy.into(), &source, Content::Spare)
            .and_then(|()| renameat(&self.folder, DRAFT, &self.folder, format!("{id}.copy")));
        Ok(copied.inspect_err(|_| _ = unlinkat(&self.folder, DRAFT, AtFlags::empty()))?)
    }

    /// Follows each change to `path`, whether or not it succeeded.
    pub fn after(&mut self, path: &Path, state: Option<State>) {
        let Some(tracked) = self.paths.get_mut(path) else {
            return;
        };
        tracked.left.clone_from(&state);
        tracked.is_open = true;
        state.iter().for_each(|state| _ = self.release(state.id));
        self.note(&Line::During(Name(path.to_owned()), state));
    }

    /// Follows the closing of a file that the run had open for writing.
    pub fn closed(&mut self, path: &Path, state: State) {
        if self.paths.get(path).is_some_and(|tracked| {
            tracked
                .left
                .as_ref()
                .is_some_and(|left| left.id == state.id)
        }) {
            self.note(&Line::Closed(Name(path.to_owned()), Some(state)));
        }
    }

    /// Drops the record's link to a file that has a recorded name, where it would count as a link from
    /// outside. Says whether there was one.
    pub fn release(&mut self, id: FileId) -> bool {
        let kept = self.old.get_mut(&id).filter(|kept| kept.is_linked);
        kept.is_some_and(|kept| {
            kept.is_linked = unlinkat(&self.folder, id.to_string(), AtFlags::empty()).is_err();
            true
        })
    }

    /// Notes that someone else has changed `path`, if this run is at work on it.
    pub fn share(&mut self, path: &Path) {
        if let Some(tracked) = self
            .paths
            .get_mut(path)
            .filter(|tracked| tracked.is_open && !tracked.is_shared)
        {
            tracked.is_shared = true;
            self.note(&Line::Shared(Name(path.to_owned())));
        }
    }

    /// Notes what the run has left, but for the files that it still has open, and its status if that is known.
    pub fn settle(
        &mut self,
        status: Option<u8>,
        is_written: impl Fn(FileId) -> bool,
    ) -> io::Result<()> {
        let mut paths = std::mem::take(&mut self.paths);
        let mut room = SPARE_COPIES;
        for (path, tracked) in paths.iter_mut().filter(|(_, tracked)| tracked.is_open) {
            let Ok(now) = self.history.state(path) else {
                continue;
            };
            // A mode can be changed under another of a file's names.
            let is_alone = tracked
                .left
                .as_ref()
                .is_none_or(|left| left.links == 1 || left.kind().is_dir());
            let outline = |state: &Option<State>| {
                state
                    .as_ref()
                    .map(|state| (state.id, is_alone.then_some(state.mode & !0o6000)))
            };
            if outline(&now) != outline(&tracked.left)
                || now.as_ref().is_some_and(|now| is_written(now.id))
            {
                continue;
            }
            let now = match now {
                Some(now) if self.release(now.id) => self.history.state(path)?,
                other => other,
            };
            let is_at_risk = |file: &&State| {
                self.old.get(&file.id).is_some_and(|kept| !kept.is_copied)
                    && journal::differs(tracked.before.as_ref(), Some(file))
            };
            if let Some(file) = now.as_ref().filter(is_at_risk)
                && let Some(left) = room.checked_sub(file.size + 4 * BLOCK)
            {
                room = left;
                let _ = self.keep(path, file, Keep::Content);
            }
            self.note(&Line::After(Name(path.clone()), now.clone()));
            (tracked.left, tracked.is_open) = (now, false);
        }
        self.paths = paths;
        self.flush()?;
        self.status = self.status.or(status);
        let Some(status) = self.status else {
            return Ok(());
        };
        let (files, folders) = journal::count(
            self.paths
                .iter()
                .map(|(path, tracked)| (path, tracked.before.as_ref(), tracked.left.as_ref())),
        );
        let ending = Ending {
            status,
            files,
            folders,
            bytes: self.bytes + self.length,
        };
        File::create(self.history.file(self.id, ENDING))?.write_all(&serde_json::to_vec(&ending)?)
    }
}
