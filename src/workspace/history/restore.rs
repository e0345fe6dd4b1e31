//! Carrying an undo out. Each step starts from a descriptor of its folder, and follows no symlink.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use srt_sys::copy::{Content, fill};

use super::changes::{Changes, same_content};
use super::journal::{FileId, State};
use super::recorder::{Keep, Recorder, open_held};
use super::undo::Steps;
use super::{HANDLE, History, path_to, reach};

pub(super) struct Restorer<'a> {
    history: &'a History,
    changes: &'a Changes,
    /// The undo's own record, from its first change on.
    recorder: Option<Recorder>,
    /// The mode that each folder is to have at the end. Until then it is open to its owner.
    modes: BTreeMap<PathBuf, u32>,
    /// Where each old file has its first name again.
    placed: HashMap<FileId, PathBuf>,
    /// The files that someone has changed since the run, under a name that it did not remove.
    others: std::collections::HashSet<FileId>,
}

impl History {
    /// The paths in `folder`.
    #[doc(hidden)]
    pub fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let entries = crate::tree::entries(&reach(
            &self.root,
            folder,
            OFlags::DIRECTORY | OFlags::CLOEXEC,
        )?)?;
        Ok(entries
            .into_iter()
            .map(|(name, _)| folder.join(name))
            .collect())
    }
}

impl<'a> Restorer<'a> {
    pub fn new(history: &'a History, changes: &'a Changes) -> Self {
        Self {
            history,
            changes,
            recorder: None,
            modes: BTreeMap::new(),
            placed: HashMap::new(),
            others: Default::default(),
        }
    }

    pub fn is_at_work(&self) -> bool {
        self.recorder.is_some()
    }

    /// Goes on with the journal as it reads now that the folders are open.
    pub fn with(self, changes: &'a Changes) -> Self {
        Self { changes, ..self }
    }

    /// What bears `path`, as it would be had we not opened it.
    pub fn state(&self, path: &Path) -> io::Result<Option<State>> {
        Ok(self.history.state(path)?.map(|state| State {
            mode: self.modes.get(path).copied().unwrap_or(state.mode),
            ..state
        }))
    }

    fn record(&mut self, path: &Path, keep: Keep) -> io::Result<()> {
        let (run, state) = (self.changes.run, self.history.state(path)?);
        let recorder = match &mut self.recorder {
            Some(recorder) => recorder,
            empty => empty.insert(
                self.history
                    .begin(&format!("srt-runtime undo {run}"), Some(run))?,
            ),
        };
        recorder.before(path, state, keep)
    }

    /// Runs `act`, which changes `path`, on its folder and its name.
    fn change(
        &mut self,
        path: &Path,
        keep: Keep,
        act: impl FnOnce(&mut Self, &OwnedFd, &Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let (above, name) = path
            .parent()
            .zip(path.file_name())
            .ok_or(io::ErrorKind::InvalidInput)?;
        let folder = reach(&self.history.root, above, HANDLE | OFlags::DIRECTORY)
            .map_err(|_| io::Error::other("its folder is gone, or a symlink is in its place"))?;
        self.record(path, keep)?;
        let done = act(self, &folder, name.as_ref());
        let state = State::at(&folder, name.as_ref())?;
        self.recorder
            .iter_mut()
            .for_each(|recorder| recorder.after(path, state.clone()));
        done
    }

    fn set_mode(&mut self, path: &Path, mode: u32) -> io::Result<()> {
        self.change(path, Keep::State, |_, folder, name| {
            let handle = fs::openat(
                folder,
                name,
                HANDLE | OFlags::NOFOLLOW | OFlags::DIRECTORY,
                Mode::empty(),
            )?;
            Ok(fs::chmod(path_to(&handle), Mode::from_raw_mode(mode))?)
        })
    }

    /// Lets us into the folders that the run has closed.
    pub fn open_folders(&mut self) -> Result<()> {
        for (path, change) in &self.changes.paths {
            let is_closed = |state: &State| state.kind().is_dir() && state.mode & 0o700 != 0o700;
            if (change.stage != super::changes::Stage::Settled
                || change.after.as_ref().is_some_and(is_closed))
                && let Ok(Some(now)) = self.history.state(path)
                && is_closed(&now)
                && self.set_mode(path, now.mode | 0o700).is_ok()
            {
                self.modes.insert(path.clone(), now.mode);
            }
        }
        Ok(())
    }

    /// Gives the paths that could not be restored, each with the reason.
    pub fn restore(&mut self, steps: &Steps) -> BTreeMap<PathBuf, String> {
        let (mut failed, changes) = (BTreeMap::new(), self.changes);
        for (path, now) in steps.iter().rev() {
            let stays = changes.paths[path]
                .before
                .as_ref()
                .zip(now.as_ref())
                .is_some_and(|(before, now)| {
                    before.kind() == now.kind()
                        && (now.kind().is_dir() || (now.kind().is_file() && before.id == now.id))
                });
            if now.is_some()
                && !stays
                && let Err(error) = self.remove(path)
            {
                failed.insert(path.clone(), error.to_string());
            }
        }
        // A file that has kept one of its names gets the others back as links.
        for (path, before) in changes.paths.iter().filter_map(|(path, change)| {
            Some((
                path,
                change
                    .before
                    .as_ref()
                    .filter(|before| before.links > 1 && before.kind().is_file())?,
            ))
        }) {
            if let Ok(Some(now)) = self.history.state(path)
                && now.id == before.id
                && (steps.contains_key(path)
                    || self.history.is_as_before(changes, path, Some(&now)))
            {
                self.placed.insert(before.id, path.clone());
            }
        }
        for path in steps.keys() {
            if let Some(before) = changes.paths[path]
                .before
                .as_ref()
                .filter(|_| !failed.contains_key(path))
                && let Err(error) = self.change(path, Keep::State, |this, folder, name| {
                    this.make(before, folder, name, path)
                })
            {
                failed.insert(path.clone(), error.to_string());
            }
        }
        failed
    }

    fn remove(&mut self, path: &Path) -> io::Result<()> {
        let Some(now) = self.history.state(path)? else {
            return Ok(());
        };
        if now.kind().is_dir() {
            // Only under `force` is anything left in it.
            self.history
                .list(path)?
                .iter()
                .try_for_each(|inside| self.remove(inside))?;
        } else if now.links > 1
            && self
                .history
                .stored(self.changes.run, now.id, true)
                .is_some()
        {
            // Its old content is going to be written back.
            self.record(path, Keep::Content)?;
        }
        let flags = if now.kind().is_dir() {
            AtFlags::REMOVEDIR
        } else {
            AtFlags::empty()
        };
        self.change(path, Keep::File, |_, folder, name| {
            Ok(fs::unlinkat(folder, name, flags)?)
        })?;
        self.modes.remove(path);
        Ok(())
    }

    fn make(
        &mut self,
        before: &State,
        folder: &OwnedFd,
        name: &Path,
        path: &Path,
    ) -> io::Result<()> {
        match (before.kind(), &before.target) {
            (_, Some(target)) => fs::symlinkat(&target.0, folder, name)?,
            (FileType::Directory, _) => {
                if State::at(folder, name)?.is_none() {
                    fs::mkdirat(folder, name, Mode::RWXU)?;
                }
                self.modes.insert(path.to_owned(), before.mode);
            }
            (FileType::RegularFile, _) => {
                match State::at(folder, name)? {
                    Some(now) if now.id == before.id => self.rewrite(before, path)?,
                    _ => self.place(before, folder, name)?,
                }
                self.placed
                    .entry(before.id)
                    .or_insert_with(|| path.to_owned());
            }
            (kind, _) => fs::mknodat(folder, name, kind, Mode::empty(), 0)?,
        }
        let handle = fs::openat(folder, name, HANDLE | OFlags::NOFOLLOW, Mode::empty())?;
        let Some(now) = State::at(&handle, "".as_ref())? else {
            return Ok(());
        };
        if self.others.contains(&now.id) {
            return Ok(());
        }
        if now.owner != before.owner {
            let id = |id| Some(id).filter(|id| !super::journal::is_unmapped(*id));
            let _ = fs::chownat(
                &handle,
                "",
                id(before.owner.0).map(Uid::from_raw),
                id(before.owner.1).map(Gid::from_raw),
                AtFlags::EMPTY_PATH,
            );
        }
        if now.kind().is_dir()
            || now.kind().is_symlink()
            || (now.resembles(before) && now.owner == before.owner)
        {
            return Ok(());
        }
        fs::chmod(path_to(&handle), Mode::from_raw_mode(before.mode))?;
        let time = Timespec {
            tv_sec: before.mtime.div_euclid(1_000_000_000),
            tv_nsec: before.mtime.rem_euclid(1_000_000_000),
        };
        Ok(fs::utimensat(
            CWD,
            path_to(&handle),
            &Timestamps {
                last_access: time,
                last_modification: time,
            },
            AtFlags::empty(),
        )?)
    }

    /// Gives a file that still has its name its old content, which its other names then have too.
    fn rewrite(&mut self, before: &State, path: &Path) -> io::Result<()> {
        let handle = reach(&self.history.root, path, HANDLE)?;
        if !same_content(&self.content(before)?, &open_held(&handle, OFlags::RDONLY)?)? {
            self.record(path, Keep::Content)?;
            io::copy(
                &mut self.content(before)?,
                &mut open_held(&handle, OFlags::WRONLY | OFlags::TRUNC)?,
            )?;
        }
        self.drop_link(before.id);
        Ok(())
    }

    /// A file that has its name again needs none in the record.
    fn drop_link(&mut self, id: FileId) {
        self.recorder
            .iter_mut()
            .for_each(|recorder| _ = recorder.release(id));
        let _ = self
            .history
            .stored(self.changes.run, id, false)
            .map(|stored| std::fs::remove_file(stored.path));
    }

    fn content(&self, before: &State) -> io::Result<File> {
        self.history
            .content(self.changes, before, true)
            .ok_or_else(|| io::Error::other("its old content is no longer kept"))
    }

    /// Gives the old file this name: the very file if it is kept, so that its other names are its own again.
    fn place(&mut self, before: &State, folder: &OwnedFd, name: &Path) -> io::Result<()> {
        let (history, run) = (self.history, self.changes.run);
        let link = |handle: &OwnedFd| {
            fs::linkat(CWD, path_to(handle), folder, name, AtFlags::SYMLINK_FOLLOW)
        };
        if let Some(first) = self.placed.get(&before.id)
            && reach(&history.root, first, HANDLE)
                .and_then(|handle| link(&handle))
                .is_ok()
        {
            if State::at(folder, name)?.is_some_and(|now| now.id == before.id) {
                self.drop_link(before.id);
            }
            return Ok(());
        }
        let runs = self
            .recorder
            .iter()
            .map(|recorder| recorder.id)
            .chain([run]);
        let itself = runs
            .filter_map(|run| history.stored(run, before.id, false))
            .next();
        let content = || self.content(before);
        if let Some(itself) = itself
            && let Some(now) = State::at(&itself.handle, "".as_ref())?
        {
            let is_intact = (now.size, now.mtime) == (before.size, before.mtime)
                && history.stored(run, before.id, true).is_none()
                || same_content(&content()?, &open_held(&itself.handle, OFlags::RDONLY)?)?;
            let is_others = now.links > 1
                && self.changes.is_touched_later(&now)
                && itself.path.starts_with(history.file(run, ""));
            let may_rewrite = now.links > 1 && !self.changes.is_later(&now);
            if (is_intact || may_rewrite) && link(&itself.handle).is_ok() {
                if !is_intact {
                    io::copy(
                        &mut content()?,
                        &mut open_held(&itself.handle, OFlags::WRONLY | OFlags::TRUNC)?,
                    )?;
                }
                self.drop_link(before.id);
                self.others
                    .extend((is_others && is_intact).then_some(before.id));
                return Ok(());
            }
        }
        let source = content()?;
        let file = File::from(fs::openat(
            folder,
            name,
            OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
            Mode::RUSR,
        )?);
        Ok(fill(&file, &source, Content::Spare)?)
    }

    /// Gives the folders their modes, and completes the undo's record. Gives its id.
    pub fn finish(mut self, status: u8) -> Result<Option<u64>> {
        for (path, mode) in std::mem::take(&mut self.modes).into_iter().rev() {
            self.set_mode(&path, mode)
                .with_context(|| format!("cannot set the mode of {path:?}"))?;
        }
        self.recorder
            .map(|mut recorder| {
                recorder.settle(Some(status), |_| false)?;
                Ok(recorder.id)
            })
            .transpose()
    }
}
