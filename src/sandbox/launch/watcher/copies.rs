//! Mounting the private copies of held files, on the guard's word.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use config_translator::policy::files::FilePolicy;
use config_translator::policy::git::PathCache;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::MountAttrFlags as Flags;
use srt_guard::held::{Answer, FromKeeper, Shown, ToKeeper};
use srt_sys::link::Link;
use srt_workspace::held::{Held, Made, Place, Root, Store, join};
use srt_workspace::history::Name;

use super::view::{View, status};
use crate::launch::mounts;
use crate::launch::mounts::options::{copy, handle};

/// Between looks at the host's files while a copy is shown.
const ROUND: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(5);
/// The most files of one folder that keep the host's inode until they are changed.
const MAX_BOUND: usize = 512;
const PLAIN: Flags = Flags::MOUNT_ATTR_NOSUID.union(Flags::MOUNT_ATTR_NODEV);

pub struct Copies {
    guard: Link,
    store: Store,
    made: Made,
    shown: Vec<Shown>,
    /// What was held at the last look, shown or not.
    known: Vec<(PathBuf, bool)>,
    stamp: Option<(u64, i64, i64)>,
    enlisted: Option<File>,
    next_round: Instant,
    has_sent_root: bool,
    has_nudged: bool,
    has_held: bool,
}

fn summary(held: &Held) -> Vec<(PathBuf, bool)> {
    held.roots()
        .map(|root| (root.path().to_owned(), root.is_removed))
        .collect()
}

impl Copies {
    pub fn new(guard: Link, store: Store) -> Self {
        Self {
            guard,
            made: Made::new(store.clone()),
            store,
            shown: Vec::new(),
            known: Vec::new(),
            stamp: None,
            enlisted: None,
            next_round: Instant::now(),
            has_sent_root: false,
            has_nudged: false,
            has_held: false,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        (!self.shown.is_empty()).then_some(self.next_round)
    }

    /// Takes over the host's changes, and tells the guard if the mounts have to change.
    pub fn tend(&mut self, files: &FilePolicy, view: &View) {
        let began = Instant::now();
        if began < self.next_round
            || self.has_nudged
            || (self.shown.is_empty() && self.store.stamp() == self.stamp)
        {
            return;
        }
        if let Ok(mut held) = self.store.open(Duration::ZERO) {
            held.follow_host(&|path| files.is_in_view(path));
            let _ = held.save();
            self.stamp = self.store.stamp();
            let has_fallen =
                |shown: &Shown| !view.status(&shown.root.0).is_ok_and(|seen| seen.is_mount);
            if summary(&held) != self.known || self.shown.iter().any(has_fallen) {
                self.has_nudged = self.guard.send(&FromKeeper::Nudge, &[]).is_ok();
            }
        }
        self.next_round = Instant::now() + ROUND.max(began.elapsed() * 20);
    }

    /// Serves one message. Says whether the guard is still there.
    pub fn serve(&mut self, files: &FilePolicy, view: &mut View) -> Result<bool> {
        let Ok(Some((message, mut fds))) = self.guard.next() else {
            return Ok(false);
        };
        let (mut answer, mut handle) = (Answer::default(), None);
        let done = match message {
            ToKeeper::Made(state) => {
                // Without the note it counts as the user's.
                let _ = self.made.note(&state);
                return Ok(true);
            }
            ToKeeper::WasMade(state) => {
                answer.was_made = self.made.has(&state);
                Ok(())
            }
            ToKeeper::Finish => self.finish(files).map(|changed| answer.changed = changed),
            ToKeeper::Show if self.shown.is_empty() && self.store.stamp().is_none() => Ok(()),
            message => self
                .change(message, fds.pop(), files, view)
                .map(|copy| handle = copy),
        };
        if !self.shown.is_empty() && !std::mem::replace(&mut self.has_sent_root, true) {
            let root = mounts::copy_root()?;
            let _ = self.guard.send(&FromKeeper::Root, &[root.as_fd()]);
        }
        self.has_nudged = false;
        answer.failure = done.err().map(|error| format!("{error:#}"));
        answer.shown.clone_from(&self.shown);
        Ok(self
            .guard
            .send(
                &FromKeeper::Answer(answer),
                &Vec::from_iter(handle.iter().map(AsFd::as_fd)),
            )
            .is_ok())
    }

    fn change(
        &mut self,
        message: ToKeeper,
        content: Option<OwnedFd>,
        files: &FilePolicy,
        view: &mut View,
    ) -> Result<Option<OwnedFd>> {
        let mut held = self.store.open(PATIENCE)?;
        if let ToKeeper::Moved(from, to) = &message {
            held.note_move(&from.0, &to.0);
            for shown in &mut self.shown {
                if let Ok(rest) = shown.root.0.strip_prefix(&from.0) {
                    shown.root = Name(join(&to.0, rest));
                }
            }
            view.note_move(&from.0, &to.0);
        }
        let may_copy = |path: &Path| files.is_in_view(path);
        held.follow_host(&may_copy);
        let mut is_new = false;
        let mut change = || match &message {
            ToKeeper::Hold {
                root, is_folder, ..
            } => {
                is_new = held.root(&root.0).is_none();
                if is_new {
                    held.begin(&root.0, *is_folder, &may_copy)
                } else {
                    Ok(())
                }
            }
            ToKeeper::Revive(root) => held
                .root(&root.0)
                .map(|root| root.is_removed = false)
                .context("it is not held"),
            ToKeeper::Remove { root, on_host } => remove(&mut held, &root.0, *on_host),
            ToKeeper::WriteThrough(root) => {
                let (root, content) = held
                    .root(&root.0)
                    .zip(content.as_ref())
                    .context("it is not held")?;
                Ok(root.write_through(File::from(content.try_clone()?))?)
            }
            _ => Ok(()),
        };
        let changed = change();
        let wanted = match &message {
            ToKeeper::Hold { root, path, .. } => Some((&*root.0, &*path.0)),
            _ => None,
        };
        let shown = self.show(
            &mut held,
            wanted.map(|(root, _)| root),
            matches!(message, ToKeeper::Show),
            files,
            view,
        );
        let saved = held.save();
        (self.known, self.stamp) = (summary(&held), self.store.stamp());
        changed.and(shown).and(saved.map_err(Into::into))?;
        let Some((root, path)) = wanted else {
            return Ok(None);
        };
        let root = held
            .roots()
            .find(|own| own.path() == root)
            .context("it is not held")?;
        let (own, seen) = (held.copy_of(root), view.open(root.path())?);
        ensure!(
            status(&seen, "")?.id == status(CWD, &own)?.id,
            "part of it is hidden"
        );
        if is_new {
            bind_unchanged(root, path, view);
        } else if path != root.path()
            && view.status(path).is_ok_and(|seen| seen.is_mount)
            && may_copy(path)
        {
            // The kernel takes a mount off when its name is given to another file.
            let place = Place::at(&join(&own, path.strip_prefix(root.path())?))?;
            place.copy_from(&place, &place.state()?.context("it is gone")?)?;
        }
        self.has_held = true;
        Ok(Some(seen))
    }

    /// Mounts each copy that these rules protect, and unmounts the others. With `judges_all` that is asked
    /// again of those that are shown.
    fn show(
        &mut self,
        held: &mut Held,
        wanted: Option<&Path>,
        judges_all: bool,
        files: &FilePolicy,
        view: &mut View,
    ) -> Result<()> {
        let (mut cache, earlier) = (PathCache::default(), std::mem::take(&mut self.shown));
        let mut outcome = Ok(());
        for (path, _) in summary(held) {
            let was_shown = earlier.iter().any(|shown| shown.root.0 == path);
            let is_known =
                !judges_all && (was_shown || self.known.iter().any(|(known, _)| *known == path));
            let is_due = wanted == Some(&path)
                || if is_known {
                    was_shown
                } else {
                    !files.may_write_with(&mut cache, &path).allowed
                };
            match is_due.then(|| self.mount(held, &path, files, view)) {
                Some(Ok(shown)) => self.shown.extend(shown),
                Some(Err(error)) if wanted == Some(&path) => outcome = Err(error),
                // The user is to hear that this run does not see it.
                None if !is_known => self.has_held = true,
                _ => {}
            }
        }
        if let Ok((list, own)) = held.excludes(&|path| files.is_in_view(path)) {
            match own {
                Some(own) if view.status(&list).is_ok_and(|seen| !seen.is_mount) => {
                    _ = handle(&own)
                        .and_then(|own| copy(&own, PLAIN | Flags::MOUNT_ATTR_RDONLY))
                        .and_then(|tree| view.mount_copy(&tree, &list))
                }
                Some(_) => {}
                None => _ = view.unmount_copy(&list),
            }
        }
        for shown in earlier {
            // One that stays must not be taken for the host's.
            if !self.shown.iter().any(|own| own.root == shown.root)
                && !view.unmount_copy(&shown.root.0)
            {
                self.shown.push(shown);
            }
        }
        outcome
    }

    fn mount(
        &mut self,
        held: &mut Held,
        path: &Path,
        files: &FilePolicy,
        view: &mut View,
    ) -> Result<Option<Shown>> {
        let root = held
            .roots()
            .find(|root| root.path() == path)
            .context("it is not held")?;
        let own = held.copy_of(root);
        let shown = Shown {
            root: Name(path.to_owned()),
            is_folder: root.is_folder,
            is_removed: root.is_removed,
        };
        let id = status(CWD, &own)?.id;
        if view.status(path).is_ok_and(|seen| seen.id == id) {
            return Ok(Some(shown));
        }
        let (copied, hosts) = (Place::at(&own)?.list()?, Place::at(path)?.list()?);
        if !files.is_in_view(path)
            || !copied
                .keys()
                .chain(hosts.keys())
                .all(|rest| files.is_in_view(&join(path, rest)))
        {
            return Ok(None);
        }
        if self.enlisted.is_none() {
            self.enlisted = Some(held.enlist()?);
        }
        held.root(path).map(Root::make_mount_point).transpose()?;
        view.unmount_copy(path);
        view.mount_copy(&copy(&handle(&own)?, PLAIN)?, path)?;
        Ok(Some(shown))
    }

    /// Gives the files that differ from the host's, if this sandbox has changed a copy.
    pub fn finish(&mut self, files: &FilePolicy) -> Result<Vec<Name>> {
        self.made.close();
        self.shown.clear();
        if self.enlisted.take().is_none() && !self.has_held {
            return Ok(Vec::new());
        }
        let mut held = self.store.open(PATIENCE)?;
        held.follow_host(&|path| files.is_in_view(path));
        held.tidy();
        held.save()?;
        let changes = if self.has_held {
            held.changes(&[])?
        } else {
            Vec::new()
        };
        Ok(changes
            .into_iter()
            .map(|change| Name(change.path))
            .collect())
    }
}

impl AsFd for Copies {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.guard.as_fd()
    }
}

/// The kernel cannot hide a name that the host has, so that one stays in view, empty.
fn remove(held: &mut Held, path: &Path, on_host: bool) -> Result<()> {
    let root = held
        .roots()
        .find(|root| root.path() == path)
        .context("it is not held")?;
    if on_host {
        Place::at(path)?.unlink()?;
    }
    if on_host || !root.is_on_host() {
        held.forget(path);
    } else if !root.is_folder {
        // With no mode git fails on it, and does not record it as empty.
        let own = held.copy_of(root);
        rustix::fs::chmod(&own, Mode::WUSR)?;
        rustix::fs::fchmod(
            Place::at(&own)?.open(OFlags::WRONLY | OFlags::TRUNC)?,
            Mode::empty(),
        )?;
        held.root(path)
            .into_iter()
            .for_each(|root| root.is_removed = true);
    }
    Ok(())
}

/// git takes a file whose inode changes in the middle of a rebase for one with local changes. So those
/// beside `changing` stay the host's own, read-only, until their turn comes.
fn bind_unchanged(root: &Root, changing: &Path, view: &View) {
    let files = root
        .taken()
        .filter(|(_, state)| root.is_folder && state.kind().is_file());
    for path in files
        .map(|(rest, _)| root.path().join(rest))
        .filter(|path| path != changing)
        .take(MAX_BOUND)
    {
        let _ = handle(&path)
            .and_then(|file| copy(&file, PLAIN | Flags::MOUNT_ATTR_RDONLY))
            .and_then(|tree| view.attach(&tree, &path));
    }
}
