//! A file or folder that a workload may be changing, listed and copied without following a symlink.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, ResolveFlags, mkdirat, openat, openat2, renameat, symlinkat,
    unlinkat,
};
use rustix::io::Errno;
use srt_sys::copy::{Content, fill};

use crate::history::{HANDLE, State};
use crate::tree;

/// The most that one held file or folder may have.
pub const MAX_NAMES: usize = 20_000;
pub const MAX_BYTES: u64 = 128 << 20;

/// By the path from the root, which is the empty one. A folder comes before what is in it.
pub type Listing = BTreeMap<PathBuf, State>;

/// A name in a folder. Nothing need bear it.
pub struct Place {
    pub folder: OwnedFd,
    pub name: OsString,
}

/// `rest` may be empty, and then adds no slash.
pub fn join(root: &Path, rest: &Path) -> PathBuf {
    root.iter().chain(rest).collect()
}

impl Place {
    pub fn at(path: &Path) -> io::Result<Self> {
        Self::from(CWD, path)
    }

    fn from(start: impl std::os::fd::AsFd, path: &Path) -> io::Result<Self> {
        let (above, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let folder = openat2(
            start,
            above.join("."),
            HANDLE | OFlags::DIRECTORY,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )?;
        Ok(Self {
            folder,
            name: name.to_owned(),
        })
    }

    pub fn inside(&self, rest: &Path) -> io::Result<Self> {
        Self::from(&self.folder, &join(self.name.as_ref(), rest))
    }

    pub fn state(&self) -> io::Result<Option<State>> {
        Ok(State::at(&self.folder, self.name.as_ref())?)
    }

    pub fn open(&self, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(openat(&self.folder, &self.name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// A file's bytes, or a symlink's.
    pub fn content(&self, state: &State) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        match &state.target {
            Some(target) => bytes.extend(target.0.as_os_str().as_encoded_bytes()),
            None => {
                _ = self
                    .open(OFlags::RDONLY)?
                    .take(MAX_BYTES)
                    .read_to_end(&mut bytes)?
            }
        }
        Ok(bytes)
    }

    /// Its files, folders and symlinks.
    pub fn list(&self) -> io::Result<Listing> {
        let (mut listing, mut bytes) = (Listing::new(), 0_u64);
        let mut pending = vec![PathBuf::new()];
        while let Some(rest) = pending.pop() {
            let place = self.inside(&rest)?;
            let Some(state) = place.state()? else {
                continue;
            };
            let kind = state.kind();
            if kind.is_dir() {
                let entries = tree::entries(&tree::enter(&place.folder, &place.name)?)?;
                pending.extend(entries.into_iter().map(|(name, _)| rest.join(name)));
            } else if !kind.is_file() && !kind.is_symlink() {
                continue;
            }
            bytes = bytes.saturating_add(state.size);
            if listing.len() + pending.len() >= MAX_NAMES
                || bytes > MAX_BYTES
                || rest.iter().count() > tree::MAX_DEPTH
            {
                return Err(io::Error::new(
                    ErrorKind::FileTooLarge,
                    format!(
                        "it has more than {MAX_NAMES} names, {} levels or {} MiB",
                        tree::MAX_DEPTH,
                        MAX_BYTES >> 20
                    ),
                ));
            }
            listing.insert(rest, state);
        }
        Ok(listing)
    }

    /// Gives this name to what `make` puts at a draft, in one step.
    pub fn replace(&self, make: impl FnOnce(&Self) -> io::Result<()>) -> io::Result<()> {
        let draft = Self {
            folder: self.folder.try_clone()?,
            name: format!(".srt-draft-{}", std::process::id()).into(),
        };
        draft.remove()?;
        let made = make(&draft).and_then(|()| {
            Ok(renameat(
                &draft.folder,
                &draft.name,
                &self.folder,
                &self.name,
            )?)
        });
        made.inspect_err(|_| _ = draft.remove())
    }

    /// Makes this like `source`, but for what a folder holds.
    pub fn copy_from(&self, source: &Self, state: &State) -> io::Result<()> {
        let present = self.state()?;
        if present
            .as_ref()
            .is_some_and(|present| present.kind().is_dir() != state.kind().is_dir())
        {
            self.remove()?;
        }
        match &state.target {
            Some(target) => {
                self.replace(|draft| Ok(symlinkat(&target.0, &draft.folder, &draft.name)?))
            }
            None if state.kind().is_dir() => self.make_folder(state.mode),
            None => self.replace(|draft| {
                Ok(fill(
                    &draft.make_file()?,
                    &source.open(OFlags::RDONLY)?,
                    Content::Spare,
                )?)
            }),
        }
    }

    pub fn make_file(&self) -> io::Result<File> {
        self.open(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)
    }

    pub fn make_folder(&self, mode: u32) -> io::Result<()> {
        match mkdirat(&self.folder, &self.name, Mode::from_raw_mode(mode)) {
            Err(Errno::EXIST) => Ok(()),
            made => Ok(made?),
        }
    }

    /// Removes a file, or a folder that is empty.
    pub fn unlink(&self) -> rustix::io::Result<()> {
        match unlinkat(&self.folder, &self.name, AtFlags::empty()) {
            Err(Errno::ISDIR) => unlinkat(&self.folder, &self.name, AtFlags::REMOVEDIR),
            Err(Errno::NOENT) => Ok(()),
            done => done,
        }
    }

    /// Removes it with all that it holds.
    pub fn remove(&self) -> io::Result<()> {
        match self.unlink() {
            Err(Errno::NOTEMPTY) => tree::remove_at(&self.folder, &self.name),
            done => Ok(done?),
        }
    }
}
