//! Vetting a folder that becomes a repository, or that is moved among git's own.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use config_translator::policy::files::fold;
use config_translator::policy::git::{
    self, BULK, COMPLETING, CONFIG, HOOK_FOLDERS, HOOKS, holds_submodules, is_complete, is_dot_git,
    leads_to_submodules,
};
use rustix::fs::{FileType, Mode, OFlags, openat};
use rustix::io::{Errno, Result};

use super::Judged;
use super::content::{content, replace};
use crate::lookup::{Entry, FOLDER, LISTING, kinds, names, peek};
use crate::procfs::HANDLE;
use crate::request::Request;

/// How deep a moved folder is searched for submodules.
pub(super) const MAX_DEPTH: usize = 64;

/// A name that cannot be inspected counts as present.
pub(super) fn has(folder: BorrowedFd<'_>, name: &str) -> bool {
    !matches!(peek(folder, name), Ok(None))
}

/// Whether moving `folder` would carry a submodule's files, or a symlink among submodules. The former
/// were not judged for their new place, and a relative worktree would lead elsewhere from there.
fn carries_submodules(folder: BorrowedFd<'_>, ends: [&Path; 2], depth: usize) -> Result<bool> {
    if !ends.into_iter().any(leads_to_submodules) {
        return Ok(false);
    }
    let is_submodule = depth > 0 && ends.into_iter().any(git::is_submodules);
    let parts = ["config", "config.worktree", "commondir", "hooks"];
    if depth > MAX_DEPTH || (is_submodule && parts.iter().any(|part| has(folder, part))) {
        return Ok(true);
    }
    let listing = openat(folder, ".", LISTING, Mode::empty())?;
    for listed in kinds(listing.as_fd())? {
        let (name, kind) = listed?;
        let [from, to] = ends.map(|end| end.join(&name));
        let carries = match kind {
            _ if BULK.contains(&&*fold(&name)) && is_complete(|part| has(folder, part)) => false,
            FileType::Symlink => leads_to_submodules(&to),
            FileType::Directory => {
                let inner = openat(folder, &name, FOLDER | OFlags::NOFOLLOW, Mode::empty())?;
                carries_submodules(inner.as_fd(), [&from, &to], depth + 1)?
            }
            _ => false,
        };
        if carries {
            return Ok(true);
        }
    }
    Ok(false)
}

impl Request<'_> {
    /// git takes any folder for a repository once it has the right names in it. The last of them
    /// may itself be a file that has to be judged.
    pub(in crate::files) fn vet_if_completed(
        &mut self,
        entry: &Entry,
        kind: FileType,
    ) -> Result<Option<Judged>> {
        let (name, folder) = (fold(&entry.name), entry.folder.as_fd());
        let Some(path) = entry.path.parent().filter(|_| COMPLETING.contains(&&*name)) else {
            return Ok(None);
        };
        let completes = is_complete(|part| part.eq_ignore_ascii_case(&name) || has(folder, part));
        if !completes
            || is_complete(|part| has(folder, part))
            || is_dot_git(path)
            || !self.domain.policy.files.guards_git(path)
        {
            return Ok(None);
        }
        self.vet(folder, path)?;
        self.remember_made(folder, Path::new(""));
        match (&*name, kind) {
            ("commondir", FileType::RegularFile) => Ok(Some(Judged::CommonDir)),
            ("commondir", _) => Err(self.refuse(&entry.path, CONFIG)),
            _ => Ok(None),
        }
    }

    /// Paths in a git folder's files may mean something else once it has moved.
    pub(in crate::files) fn vet_if_moved(&self, from: &Entry, to: &Entry) -> Result<()> {
        if !self.domain.policy.files.guards_git(&to.path) {
            return Ok(());
        }
        let folder = openat(
            &from.folder,
            &from.name,
            FOLDER | OFlags::NOFOLLOW,
            Mode::empty(),
        )?;
        if fold(&from.name) == "worktrees" && !to.path.ends_with("worktrees") {
            let listing = openat(&folder, ".", LISTING, Mode::empty())?;
            let holds = |name: &OsStr, part| {
                !matches!(
                    peek(&folder, Path::new(name).join(part)),
                    Ok(None) | Err(Errno::NOTDIR)
                )
            };
            let shares = |name: &OsStr| holds(name, "commondir") || holds(name, "modules");
            if names(listing)?.any(|listed| listed.map_or(true, |(name, _)| shares(&name))) {
                return Err(self.refuse(&from.path, CONFIG));
            }
        }
        let becomes_one = is_complete(|part| has(folder.as_fd(), part)) || is_dot_git(&to.path);
        // Submodules move only one at a time, vetted. git would fill any other folder among them and
        // keep the hooks that it found there, and their relative worktrees would lead elsewhere.
        let is_among = holds_submodules(&from.path) || holds_submodules(&to.path);
        let holds_some = [&from.path, &to.path]
            .iter()
            .any(|path| holds_submodules(&path.join("modules")));
        let is_whole_list = holds_submodules(&to.path) && !git::is_submodules(&to.path);
        if is_whole_list
            || (is_among && !becomes_one)
            || ((holds_some || becomes_one) && has(folder.as_fd(), "modules"))
            || carries_submodules(folder.as_fd(), [&from.path, &to.path], 0)?
        {
            return Err(self.refuse(&to.path, HOOKS));
        }
        if becomes_one {
            self.vet(folder.as_fd(), &to.path)
        } else {
            Ok(())
        }
    }

    /// Accepts `folder` as the git folder `path` if the workload could have made it so under guard.
    fn vet(&self, folder: BorrowedFd<'_>, path: &Path) -> Result<()> {
        let files = &self.domain.policy.files;
        let is_sample = |listed: Result<(std::ffi::OsString, FileType)>| {
            listed.is_ok_and(|(name, _)| name.as_bytes().ends_with(b".sample"))
        };
        for name in HOOK_FOLDERS.into_iter().filter(|_| files.guards_hooks()) {
            let only_samples = match openat(folder, name, LISTING, Mode::empty()) {
                Ok(listing) => names(listing)?.all(is_sample),
                Err(errno) => errno == Errno::NOENT,
            };
            if !only_samples {
                return Err(self.refuse(&path.join(name), HOOKS));
            }
        }
        let configs = [
            ("config", Judged::Config),
            ("config.worktree", Judged::Config),
        ];
        let configs = configs.into_iter().filter(|_| files.guards_config());
        for (name, judged) in configs.chain([("commondir", Judged::CommonDir)]) {
            let file = match openat(folder, name, HANDLE | OFlags::NOFOLLOW, Mode::empty()) {
                Err(Errno::NOENT) => continue,
                other => other?,
            };
            let bytes = content(file.as_fd()).map_err(|_| self.refuse(&path.join(name), CONFIG))?;
            self.judge(&path.join(name), judged, (b"", &bytes), false)?;
            self.confirm()?;
            replace(folder, name.as_ref(), &bytes, file.as_fd())?;
        }
        Ok(())
    }
}
