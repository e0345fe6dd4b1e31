//! Bringing the sandbox's mounts into line with a new plan. No mask is ever taken off, though a grant can
//! mount over one.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsStr;
use std::fs::FileType as ListedType;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use config_translator::oci::{Mirror, MountPlan};
use config_translator::policy::files::FilePolicy;
use oci_spec::runtime::Mount;
use rustix::fs::{self, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::MountAttrFlags;

use super::view;
use super::view::{FileId, View, status};
use crate::launch::mounts;
use crate::launch::mounts::options::{Step, copy, handle};
use crate::launch::mounts::trees::{INERT, backing_file};
use crate::launch::mounts::{OWN_FOLDER, mirror, options, trees};

/// How many concealed files and folders are known again under another name.
const MAX_REMEMBERED: usize = 4096;

pub struct Remounter {
    pub view: View,
    /// What a hidden folder is masked with, if the workload overrides file modes.
    seal: Option<OwnedFd>,
    /// The working directory and the write roots. The workload may be inside the mounts that show
    /// these, so nothing is mounted over them that would leave those out of our reach.
    occupied: Vec<PathBuf>,
    /// The guard refuses what a denial of writes names, so that needs no mount.
    is_guarded: bool,
    /// What mirrors have kept from view, with the name that it had.
    concealed: VecDeque<(FileId, PathBuf)>,
}

/// The host has changed the path again, and we will hear of that.
fn unless_passing(result: Result<()>) -> Result<()> {
    match result {
        Err(error)
            if error
                .downcast_ref()
                .copied()
                .is_some_and(mirror::is_passing) =>
        {
            Ok(())
        }
        other => other,
    }
}

impl Remounter {
    pub fn new(
        view: View,
        seal: Option<OwnedFd>,
        occupied: Vec<PathBuf>,
        is_guarded: bool,
    ) -> Self {
        Self {
            view,
            seal,
            occupied,
            is_guarded,
            concealed: VecDeque::new(),
        }
    }

    /// Carries out the part of `plan` for which `is_due` holds. `shown` gives the backing file of a
    /// path that has one. Returns the folders that the sandbox sees as mirrors.
    pub fn apply(
        &mut self,
        plan: &MountPlan,
        files: &FilePolicy,
        is_due: &dyn Fn(&Path) -> bool,
        shown: &dyn Fn(&Path) -> Option<usize>,
    ) -> Result<HashSet<PathBuf>> {
        let mut mirrored = Vec::new();
        for mount in &plan.mounts {
            let at = mount.destination().as_path();
            let done = match (
                plan.mirrors.get(at).filter(|_| options::is_mirror(mount)),
                shown(at),
            ) {
                (Some(mirror), _) => self
                    .mirror(at, mirror, files, is_due, shown)
                    .map(|is_mirrored| mirrored.extend(is_mirrored.then_some((at, mirror)))),
                _ if !is_due(at) => Ok(()),
                (None, Some(index)) if files.is_masked(at) => self.show(index, at),
                _ => self.mount(mount, files),
            };
            unless_passing(done).with_context(|| format!("mounting {}", at.display()))?;
        }
        // Last, so that a link never leads to what is not there yet, or no longer.
        for finish in [Self::link, Self::sweep] {
            for (at, mirror) in &mirrored {
                unless_passing(finish(self, at, mirror, is_due))
                    .with_context(|| format!("mirroring {}", at.display()))?;
            }
        }
        Ok(mirrored.into_iter().map(|(at, _)| at.to_owned()).collect())
    }

    /// Hides what is at `path`, unless it is a symlink.
    pub fn mask(&self, path: &Path) -> Result<()> {
        let mask = || {
            let make = match status(CWD, path)?.kind {
                FileType::Symlink => return Ok(()),
                kind => move || match kind {
                    FileType::Directory => Ok(self.folder_mask()?),
                    _ => self.file_mask(path),
                },
            };
            self.view.conceal_covered(path, make)?;
            if self.view.is_masked(path)? {
                return Ok(());
            }
            Ok(self.view.attach(&make()?, path)?)
        };
        unless_passing(mask()).with_context(|| format!("hiding {}", path.display()))
    }

    fn file_mask(&self, path: &Path) -> Result<OwnedFd> {
        let folder = || {
            self.view
                .writable(&self.view.open(OWN_FOLDER.as_ref()).ok()?)
                .ok()?
        };
        match self
            .seal
            .is_none()
            .then(folder)
            .flatten()
            .and_then(|folder| trees::make_likeness(&folder, path))
        {
            Some(likeness) => {
                let likeness = self.view.open(&likeness)?;
                Ok(self.view.visit(|| copy(&likeness, INERT))?)
            }
            None => self.view.visit(trees::file_mask),
        }
    }

    pub fn folder_mask(&self) -> rustix::io::Result<OwnedFd> {
        self.view.visit(|| trees::folder_mask(self.seal.as_ref()))
    }

    /// Puts a backing file over `path`.
    pub fn show(&self, index: usize, path: &Path) -> Result<()> {
        let show = || {
            let backing = self.view.open(&backing_file(index))?;
            let own = status(&backing, "")?.id;
            self.view
                .conceal_covered(path, || Ok(self.view.visit(|| copy(&backing, INERT))?))?;
            if status(CWD, path)?.kind != FileType::RegularFile
                || self.view.status(path).is_ok_and(|seen| seen.id == own)
            {
                return Ok(());
            }
            let tree = self.view.visit(|| copy(&backing, INERT))?;
            Ok(self.view.attach(&tree, path)?)
        };
        unless_passing(show()).with_context(|| format!("showing {}", path.display()))
    }

    /// Gives a backing file its content, which shows at once wherever it is mounted.
    pub fn write(&self, index: usize, content: &[u8]) -> Result<()> {
        let folder = self.view.writable(&self.view.open(OWN_FOLDER.as_ref())?)?;
        let (folder, path) = (folder.context("it is not ours")?, backing_file(index));
        let flags = OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC;
        let name = path.file_name().unwrap_or_default();
        let file = std::fs::File::from(fs::openat(folder, name, flags, Mode::RUSR)?);
        fs::fchmod(&file, Mode::from_raw_mode(0o444))?;
        file.write_all_at(content, 0)?;
        Ok(file.set_len(content.len() as u64)?)
    }

    fn mount(&mut self, mount: &Mount, files: &FilePolicy) -> Result<()> {
        let at = mount.destination();
        if let Some(source) = options::bind_source(mount) {
            return self.bind(mount, source);
        }
        match options::prepare(mount)? {
            Step::Symlink(target) => Ok(self.view.symlink(&target, at)?),
            // Something inside it is open.
            Step::Filesystem {
                kind,
                flags,
                parameters,
            } if parameters != ["mode=000"] => {
                if !(self.view.is_masked(at)? && self.view.is_own(&self.view.open(at)?)) {
                    let tree = trees::make(
                        kind,
                        flags.difference(MountAttrFlags::MOUNT_ATTR_RDONLY),
                        &parameters,
                    )?;
                    self.view.attach_own(&tree, at)?;
                }
                Ok(())
            }
            // Its secrets could not be told from the rest, so what was shown has to go.
            Step::Mask
                if files.is_masked(at)
                    && self
                        .view
                        .status(at)
                        .is_ok_and(|seen| seen.kind == FileType::RegularFile) =>
            {
                Ok(self.view.attach(&self.view.visit(trees::file_mask)?, at)?)
            }
            _ => self.mask(at),
        }
    }

    fn bind(&self, mount: &Mount, source: &Path) -> Result<()> {
        let (at, real) = (mount.destination(), status(CWD, source)?);
        if self.view.status(at).is_ok_and(|seen| seen.id == real.id) {
            let is_as_planned = match mount
                .options()
                .iter()
                .flatten()
                .any(|option| option == "ro")
            {
                true => self.is_guarded || self.view.is_read_only(at),
                false => !self.view.is_read_only(at) || mounts::is_read_only(source),
            };
            if is_as_planned {
                return Ok(());
            }
        }
        match options::prepare(mount)? {
            Step::Attach(tree) => Ok(self.view.attach(&tree, at)?),
            _ => Ok(()),
        }
    }

    /// Returns whether the sandbox has the mirror.
    fn mirror(
        &mut self,
        at: &Path,
        mirror: &Mirror,
        files: &FilePolicy,
        is_due: &dyn Fn(&Path) -> bool,
        shown: &dyn Fn(&Path) -> Option<usize>,
    ) -> Result<bool> {
        let seen = self.view.open(at).ok();
        let is_mounted = seen
            .as_ref()
            .is_some_and(|seen| status(seen, "").is_ok_and(|seen| seen.is_mount));
        if !(is_mounted && seen.as_ref().is_some_and(|seen| self.view.is_own(seen))) {
            let is_occupied = self.occupied.iter().any(|path| path.starts_with(at));
            if !is_due(at)
                || mirror.is_private
                || (is_occupied
                    && self.view.status(at).ok().map(|seen| seen.id) == Some(status(CWD, at)?.id))
            {
                return Ok(false);
            }
            self.view.attach_own(&mirror::make(mirror)?, at)?;
        }
        let source = handle(at)?;
        for (name, kind) in mirror.planned.iter().chain(&mirror.bound) {
            let path = at.join(name);
            let is_concealed = || {
                !files.may_read(&path).allowed
                    || files.is_masked(&path)
                    || files.conceals_through(&path)
            };
            if is_due(&path)
                && !kind.is_symlink()
                && is_concealed()
                && let Ok(real) = status(&source, name)
            {
                self.remember(real.id, path);
            }
        }
        for (name, kind) in mirror.bound.iter().filter(|(_, kind)| !kind.is_symlink()) {
            let path = at.join(name);
            if is_due(&path) {
                let is_overlaid = shown(&path).is_some() && self.view.status(&path).is_ok();
                if !is_overlaid {
                    unless_passing(self.bind_entry(&source, name, *kind, &path, mirror))?;
                }
            }
        }
        Ok(true)
    }

    fn remember(&mut self, id: FileId, path: PathBuf) {
        let entry = (id, path);
        if !self.concealed.contains(&entry) {
            self.concealed.truncate(MAX_REMEMBERED - 1);
            self.concealed.push_front(entry);
        }
    }

    fn bind_entry(
        &self,
        source: &OwnedFd,
        name: &OsStr,
        listed: ListedType,
        path: &Path,
        mirror: &Mirror,
    ) -> Result<()> {
        let real = status(source, name)?;
        // A mirror stays one, even if its folder has grown past the limit.
        let is_current = |seen: OwnedFd| {
            status(&seen, "").is_ok_and(|found| {
                found.id == real.id
                    || self.view.is_copy(found.id)
                    || (found.is_mount
                        && found.kind == FileType::Directory
                        && listed.is_dir()
                        && self.view.is_own(&seen))
            })
        };
        // In `/tmp` the workload may have taken the name first.
        if self.view.open(path).is_ok_and(is_current)
            || (mirror.is_private && self.view.status(path).is_ok_and(|seen| !seen.is_mount))
        {
            return Ok(());
        }
        let tree = mirror::copy_entry(source, name, mirror)?;
        let copied = status(&tree, "")?;
        let names: Vec<_> = self
            .concealed
            .iter()
            .filter(|(id, _)| *id == copied.id)
            .collect();
        let is_in_place = listed.is_dir() && names.iter().any(|(_, known)| known == path);
        let was_moved = !names.is_empty() && !is_in_place;
        if was_moved
            || copied.kind == FileType::Symlink
            || (copied.kind == FileType::Directory) != listed.is_dir()
        {
            return Ok(());
        }
        Ok(self.view.attach(&tree, path)?)
    }

    fn link(&self, at: &Path, mirror: &Mirror, is_due: &dyn Fn(&Path) -> bool) -> Result<()> {
        let links = mirror.bound.iter().filter(|(_, kind)| kind.is_symlink());
        for path in links
            .map(|(name, _)| at.join(name))
            .filter(|path| is_due(path) && !(mirror.is_private && self.view.status(path).is_ok()))
        {
            if let Ok(target) = std::fs::read_link(&path) {
                self.view.symlink(&target, &path)?;
            }
        }
        Ok(())
    }

    /// Removes the names that the host no longer has.
    fn sweep(&self, at: &Path, mirror: &Mirror, is_due: &dyn Fn(&Path) -> bool) -> Result<()> {
        let folder = self.view.open(at)?;
        let listed: HashSet<_> = mirror
            .bound
            .iter()
            .chain(&mirror.planned)
            .map(|(name, _)| name)
            .collect();
        let mut gone = view::names(&folder)?;
        // A listing can miss a name that is being replaced.
        gone.retain(|name| {
            !listed.contains(name)
                && (!mirror.is_private || status(&folder, name).is_ok_and(|seen| seen.is_mount))
                && is_due(&at.join(name))
                && status(CWD, at.join(name)).err() == Some(Errno::NOENT)
        });
        if !gone.is_empty()
            && let Some(writable) = self.view.writable(&folder)?
        {
            gone.iter()
                .try_for_each(|name| view::remove(&writable, name))?;
        }
        Ok(())
    }
}
