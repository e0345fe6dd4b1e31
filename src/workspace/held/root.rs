//! One held file or folder, and how its copy follows the host.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, fchmod};
use serde::{Deserialize, Serialize};
use srt_sys::copy::{Content, fill};

use super::place::{Listing, Place, join};
use crate::history::{FileId, Name, State};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Root {
    pub(super) path: Name,
    pub(super) number: u64,
    pub is_folder: bool,
    /// A file's copy stays, empty, when it is removed, since it is mounted.
    pub is_removed: bool,
    /// The folder that it is in. Another of that name has nothing to do with it.
    parent: FileId,
    /// The empty file or folder that was made on the host for the copy to be mounted on.
    mount_point: Option<FileId>,
    /// What the host had when it was last taken over.
    base: Vec<(Name, State)>,
}

fn is_same(a: Option<&State>, b: Option<&State>) -> bool {
    let stamp = |state: &State| {
        (!state.kind().is_dir()).then_some((state.id, state.mode, state.size, state.mtime))
    };
    a.map(stamp) == b.map(stamp)
}

fn folder_id(place: &Place) -> io::Result<FileId> {
    Ok(State::at(&place.folder, "".as_ref())?
        .ok_or(ErrorKind::NotFound)?
        .id)
}

impl Root {
    pub fn path(&self) -> &Path {
        &self.path.0
    }

    /// Whether the host has it too.
    pub fn is_on_host(&self) -> bool {
        !self.base.is_empty()
    }

    /// The paths, from this one, that were taken over from the host.
    pub fn taken(&self) -> impl Iterator<Item = (&Path, &State)> {
        self.base.iter().map(|(rest, state)| (&*rest.0, state))
    }

    pub(super) fn begin(
        path: &Path,
        number: u64,
        is_folder: bool,
        copy: &Place,
        may_copy: &dyn Fn(&Path) -> bool,
    ) -> io::Result<Self> {
        let host = Place::at(path)?;
        let listing = host.list()?;
        if !listing.keys().all(|rest| may_copy(&join(path, rest))) {
            return Err(io::Error::other("part of it is hidden"));
        }
        let is_folder = host
            .state()?
            .map_or(is_folder, |state| state.kind().is_dir());
        match is_folder {
            true => {
                copy.make_folder(listing.get(Path::new("")).map_or(0o755, |state| state.mode))?
            }
            false => drop(copy.make_file()?),
        }
        let mut root = Self {
            path: Name(path.to_owned()),
            number,
            is_folder,
            is_removed: !is_folder,
            parent: folder_id(&host)?,
            mount_point: None,
            base: Vec::new(),
        };
        match root.follow_host(copy, may_copy)? {
            true => Ok(root),
            false => Err(io::Error::other("it is neither a file nor a folder")),
        }
    }

    /// What the host has there, apart from our mount point.
    pub(super) fn on_host(&self, host: &Place) -> io::Result<Listing> {
        let mut listing = host.list()?;
        if listing.len() == 1 {
            listing.retain(|_, state| !self.is_mount_point(state));
        }
        Ok(listing)
    }

    fn is_mount_point(&self, state: &State) -> bool {
        Some(state.id) == self.mount_point && (self.is_folder || state.size == 0)
    }

    /// Says whether the copy still has a place.
    pub(super) fn follow_host(
        &mut self,
        copy: &Place,
        may_copy: &dyn Fn(&Path) -> bool,
    ) -> io::Result<bool> {
        let host = match Place::at(self.path()) {
            Ok(host) if folder_id(&host)? == self.parent => host,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(error),
            _ => return Ok(false),
        };
        let fits = |state: State| {
            if self.is_folder {
                state.kind().is_dir()
            } else {
                state.kind().is_file()
            }
        };
        if !host.state()?.map_or(!self.is_on_host(), fits) || copy.state()?.is_none() {
            return Ok(false);
        }
        let mut now = self.on_host(&host)?;
        now.retain(|rest, _| may_copy(&join(self.path(), rest)));
        let base: Listing = self
            .taken()
            .map(|(rest, state)| (rest.to_owned(), state.clone()))
            .collect();
        let changed: BTreeSet<&PathBuf> = now
            .keys()
            .chain(base.keys())
            .filter(|rest| !is_same(now.get(*rest), base.get(*rest)))
            .collect();
        for rest in changed {
            self.take_over(&host, copy, rest, now.get(rest))?;
        }
        if !now.is_empty() {
            self.mount_point = None;
        }
        self.base = now
            .into_iter()
            .map(|(rest, state)| (Name(rest), state))
            .collect();
        Ok(true)
    }

    /// Makes the copy of `rest` as the host has it.
    pub(super) fn take_over(
        &mut self,
        host: &Place,
        copy: &Place,
        rest: &Path,
        state: Option<&State>,
    ) -> io::Result<()> {
        if !self.is_folder {
            // In place, since other sandboxes have it mounted.
            rustix::fs::chmodat(
                &copy.folder,
                &copy.name,
                Mode::RUSR | Mode::WUSR,
                rustix::fs::AtFlags::empty(),
            )?;
            let file = copy.open(OFlags::WRONLY)?;
            self.is_removed = state.is_none();
            return match state {
                Some(_) => Ok(fill(&file, &host.open(OFlags::RDONLY)?, Content::Spare)?),
                None => file.set_len(0),
            };
        }
        let Some(state) = state else {
            return match copy.inside(rest) {
                Ok(place) if !rest.as_os_str().is_empty() => place.remove(),
                _ => Ok(()),
            };
        };
        // The workload may have removed the folders on the way.
        for above in Vec::from_iter(rest.ancestors().skip(1)).into_iter().rev() {
            let source = host.inside(above)?;
            copy.inside(above)?
                .copy_from(&source, &source.state()?.ok_or(ErrorKind::NotFound)?)?;
        }
        copy.inside(rest)?.copy_from(&host.inside(rest)?, state)
    }

    /// Puts `content` on the host in place of a file, and leaves the copy as it is.
    pub fn write_through(&mut self, mut content: impl io::Read) -> io::Result<()> {
        let host = Place::at(self.path())?;
        let mode = host.state()?.ok_or(ErrorKind::NotFound)?.mode;
        host.replace(|draft| {
            let mut file = draft.make_file()?;
            io::copy(&mut content, &mut file)?;
            Ok(fchmod(file, Mode::from_raw_mode(mode))?)
        })?;
        self.base = Vec::from_iter(host.state()?.map(|state| (Name(PathBuf::new()), state)));
        Ok(())
    }

    /// A mount needs something to be put on.
    pub fn make_mount_point(&mut self) -> io::Result<()> {
        let host = Place::at(self.path())?;
        if host.state()?.is_none() {
            match self.is_folder {
                true => host.make_folder(0o755)?,
                false => drop(host.make_file()?),
            }
            self.mount_point = host.state()?.map(|state| state.id);
        }
        Ok(())
    }

    pub(super) fn remove_mount_point(&mut self) {
        if let Ok(host) = Place::at(self.path())
            && host
                .state()
                .is_ok_and(|state| state.is_some_and(|state| self.is_mount_point(&state)))
        {
            let _ = host.unlink();
        }
        self.mount_point = None;
    }
}
