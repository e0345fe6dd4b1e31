//! What is held, and accepting or discarding it.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use config_translator::policy::git::{self, Part, Reference};
use rustix::fs::{Mode, fchmod, symlinkat};

use super::place::{Place, join};
use super::{Held, Root};
use crate::history::{ChangeKind, FileDiff, State};

const SEEN: &str = "seen";
const SYMLINK: u32 = 0o120_000;

/// A mode and the bytes of a file or symlink.
type Version = (u32, Vec<u8>);

/// One file or symlink that differs between the host and the copy.
pub struct Change {
    /// Absolute.
    pub path: PathBuf,
    root: PathBuf,
    old: Option<Version>,
    new: Option<Version>,
    /// The host's files that git would begin to run or include because of it.
    enabled: Vec<(PathBuf, Version)>,
}

impl Change {
    pub fn kind(&self) -> ChangeKind {
        match (&self.old, &self.new) {
            (None, _) => ChangeKind::Added,
            (_, None) => ChangeKind::Deleted,
            _ => ChangeKind::Modified,
        }
    }

    /// A program can hide behind a NUL, so no file is passed over as binary.
    pub fn patch(&self, shown_as: &Path) -> Result<Vec<u8>> {
        let side =
            |version: &Option<Version>| version.clone().map(|(mode, bytes)| (mode, Some(bytes)));
        let mut patch = FileDiff::new(shown_as, side(&self.old), side(&self.new))?.patch;
        for (path, version) in &self.enabled {
            patch.extend(b"That makes git use this file, which is on the host already:\n");
            patch.extend(FileDiff::new(path, None, side(&Some(version.clone())))?.patch);
        }
        Ok(patch)
    }

    fn rest(&self) -> &Path {
        self.path.strip_prefix(&self.root).unwrap_or(&self.path)
    }

    /// A line of [`SEEN`].
    fn digest(&self) -> String {
        let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
        digest.update(self.path.as_os_str().as_bytes());
        digest.update(&[0]);
        if let Some((mode, bytes)) = &self.new {
            digest.update(&mode.to_le_bytes());
            digest.update(bytes);
        }
        for (path, (_, bytes)) in &self.enabled {
            [
                path.as_os_str().as_bytes(),
                &bytes.len().to_le_bytes(),
                bytes,
            ]
            .iter()
            .for_each(|part| digest.update(part));
        }
        digest
            .finish()
            .as_ref()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect()
    }
}

fn version(place: &Place, rest: &Path, state: Option<&State>) -> io::Result<Option<Version>> {
    let read = |state: &State| {
        // Set-id bits are never carried to the host.
        let mode = if state.target.is_some() {
            SYMLINK
        } else {
            state.mode & 0o100_777
        };
        Ok((mode, place.inside(rest)?.content(state)?))
    };
    state
        .filter(|state| !state.kind().is_dir())
        .map(read)
        .transpose()
}

/// What a change to a repository's config at `path` adds to the hooks and includes that git uses.
fn enabled_by(
    path: &Path,
    old: &Option<Version>,
    new: &Option<Version>,
) -> io::Result<Vec<(PathBuf, Version)>> {
    let Some((folder, Part::Config)) = Part::of(path) else {
        return Ok(Vec::new());
    };
    let named = |version: &Option<Version>| {
        Vec::from_iter(
            version
                .iter()
                .filter_map(|(_, bytes)| git::parse(bytes))
                .flatten()
                .filter_map(|entry| Reference::of(&entry)),
        )
    };
    let (before, mut found) = (named(old), Vec::new());
    for (kind, target) in named(new)
        .into_iter()
        .filter(|reference| !before.contains(reference))
    {
        let target = match kind {
            Reference::Hooks => {
                folder.with_file_name(git::husky_folder(&target).unwrap_or(&target).as_os_str())
            }
            Reference::Include => folder.join(target),
            _ => continue,
        };
        let target = config_translator::policy::files::resolve(&target).path;
        let Ok(place) = Place::at(&target) else {
            continue;
        };
        for (rest, state) in place.list()? {
            found.extend(
                version(&place, &rest, Some(&state))?
                    .map(|version| (join(&target, &rest), version)),
            );
        }
    }
    Ok(found)
}

impl Held {
    pub(super) fn changes_of(&self, root: &Root) -> io::Result<Vec<Change>> {
        let (host, copy) = (Place::at(root.path())?, Place::at(&self.copy_of(root))?);
        let (theirs, mut ours) = (root.on_host(&host)?, copy.list()?);
        ours.retain(|_, _| !root.is_removed);
        // What was hidden when it was copied is in neither.
        let known: BTreeSet<&Path> = root
            .taken()
            .map(|(rest, _)| rest)
            .chain(ours.keys().map(PathBuf::as_path))
            .collect();
        let mut changes = Vec::new();
        for rest in known {
            let (old, new) = (
                version(&host, rest, theirs.get(rest))?,
                version(&copy, rest, ours.get(rest))?,
            );
            // As to git, only whether it can be run matters of a mode.
            let [before, after] = [&old, &new]
                .map(|side| side.as_ref().map(|(mode, bytes)| (mode & 0o170_100, bytes)));
            if before != after {
                changes.push(Change {
                    enabled: enabled_by(root.path(), &old, &new)?,
                    path: join(root.path(), rest),
                    root: root.path().to_owned(),
                    old,
                    new,
                });
            }
        }
        Ok(changes)
    }

    /// The changes at or beneath one of `paths`, or all of them.
    pub fn changes(&self, paths: &[PathBuf]) -> Result<Vec<Change>> {
        let is_wanted =
            |path: &Path| paths.is_empty() || paths.iter().any(|wanted| path.starts_with(wanted));
        let mut all = Vec::new();
        for root in self.roots().filter(|root| {
            is_wanted(root.path()) || paths.iter().any(|wanted| wanted.starts_with(root.path()))
        }) {
            let changes = self.changes_of(root).with_context(|| {
                format!(
                    "cannot compare {}; `srt-runtime held discard` drops it",
                    root.path().display()
                )
            })?;
            all.extend(changes.into_iter().filter(|change| is_wanted(&change.path)));
        }
        all.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(all)
    }

    /// Notes that the user has been shown `changes`. With `are_all`, what was shown before no longer counts.
    pub fn note_seen(&self, changes: &[Change], are_all: bool) -> io::Result<()> {
        let mut file = std::fs::File::options()
            .create(true)
            .write(true)
            .truncate(are_all)
            .append(!are_all)
            .open(self.folder.join(SEEN))?;
        file.write_all(
            String::from_iter(changes.iter().map(|change| change.digest() + "\n")).as_bytes(),
        )
    }

    /// For when the user has dealt with all that was held.
    pub fn forget_seen(&self) {
        let _ = std::fs::remove_file(self.folder.join(SEEN));
    }

    /// Makes `changes` on the host. A sandbox that still runs cannot slip in what the user was not shown.
    pub fn accept(&mut self, changes: &[Change]) -> Result<()> {
        let seen = std::fs::read_to_string(self.folder.join(SEEN)).ok();
        let seen: Option<BTreeSet<_>> = seen.as_ref().map(|seen| seen.lines().collect());
        for change in changes {
            ensure!(
                seen.as_ref()
                    .is_none_or(|seen| seen.contains(&*change.digest())),
                "{:?} has changed since you were shown it; run `srt-runtime held show` again",
                change.path
            );
        }
        // Removals first, since a file may take the place of a folder.
        let (removals, others): (Vec<_>, Vec<_>) =
            changes.iter().partition(|change| change.new.is_none());
        removals.into_iter().chain(others).try_for_each(|change| {
            install(change).with_context(|| format!("cannot change {:?}", change.path))
        })
    }

    /// Makes the copies of `changes` as the host has them.
    pub fn discard(&mut self, changes: &[Change]) -> Result<()> {
        for change in changes {
            let folder = self.folder.clone();
            let root = self.root(&change.root).context("it is no longer held")?;
            let (host, copy) = (
                Place::at(root.path())?,
                Place::at(&folder.join(root.number.to_string()))?,
            );
            let state = root
                .taken()
                .find(|(rest, _)| *rest == change.rest())
                .map(|(_, state)| state.clone());
            root.take_over(&host, &copy, change.rest(), state.as_ref())
                .with_context(|| format!("cannot discard {:?}", change.path))?;
        }
        Ok(())
    }
}

fn install(change: &Change) -> io::Result<()> {
    let folders = Vec::from_iter(
        change
            .path
            .ancestors()
            .skip(1)
            .take_while(|above| above.starts_with(&change.root)),
    );
    let Some((mode, bytes)) = &change.new else {
        Place::at(&change.path)?.unlink()?;
        // As git does, it leaves no empty folder.
        let _ = folders
            .iter()
            .try_for_each(|folder| io::Result::Ok(Place::at(folder)?.unlink()?));
        return Ok(());
    };
    folders
        .iter()
        .rev()
        .try_for_each(|folder| Place::at(folder)?.make_folder(0o755))?;
    Place::at(&change.path)?.replace(|draft| match *mode {
        SYMLINK => Ok(symlinkat(&bytes[..], &draft.folder, &draft.name)?),
        mode => {
            let mut file = draft.make_file()?;
            file.write_all(bytes)?;
            Ok(fchmod(file, Mode::from_raw_mode(mode))?)
        }
    })
}
