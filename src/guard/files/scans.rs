//! Keeping each sandbox's git path cache current.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use config_translator::policy::git::{Host, PathCache};
use rustix::io::{Errno, Result};

use super::Change;
use super::watcher::Notice;
use crate::domain::{Domain, Watch};
use crate::procfs::path_to;
use crate::request::Request;

/// Past this weight in all sandboxes together, the one with most has to scan again.
const MAX_CACHED: usize = 3 << 20;

impl Request<'_> {
    /// Asks the policy of `domain` with what the guard knows about the disk.
    pub(super) fn ask_for<T>(&self, domain: &Domain, question: impl FnOnce(&Host<'_>) -> T) -> T {
        question(&Host {
            files: &domain.policy.files,
            is_old: &|path| self.is_older_than(domain, path),
            unmasked: self.state.files.unmasked.as_ref().map(|(_, path)| &**path),
            is_held: &|path| self.is_held(path),
            watch: &|_, _, _| true,
            is_stalled: &|folder| self.is_stalled(folder),
        })
    }

    pub(super) fn ask<T>(&self, question: impl FnOnce(&Host<'_>, &PathCache) -> T) -> T {
        let cache = self.domain.git_paths();
        self.ask_for(&self.domain, |host| question(host, &cache))
    }

    pub(super) fn update_caches(&self, update: impl Fn(&mut PathCache)) {
        for domain in self.state.nest.iter() {
            update(&mut domain.git_paths_mut());
        }
    }

    /// Scans whatever bears on `path` and is out of date.
    pub(crate) fn scan_around(&mut self, path: &Path) -> Result<()> {
        self.take_notices();
        self.refresh_around(path)
    }

    /// Whether the verdict on the folder of `path` allows `change`. It scans nothing.
    pub(super) fn is_allowed_by_folder(&self, path: &Path, change: Change) -> bool {
        let files = &self.domain.policy.files;
        let verdict = || self.domain.git_paths_mut().folder_verdict(files, path);
        self.domain.watch != Watch::Everything
            && self.state.audited.is_none()
            && verdict().is_some_and(|folder| folder.allows(files, path, change))
            && !self.is_held(path)
    }

    /// The same as [`Self::scan_around`], right after [`Self::take_notices`].
    pub(super) fn refresh_around(&mut self, path: &Path) -> Result<()> {
        let domain = self.domain.clone();
        if domain.git_paths().is_current(path) {
            return Ok(());
        }
        if path.parent().is_some_and(|folder| self.is_stalled(folder)) {
            self.is_behind = true;
            return Err(Errno::AGAIN);
        }
        let sizes = || {
            self.state
                .nest
                .iter()
                .map(|domain| (domain.git_paths().size(), domain))
        };
        while sizes().map(|(size, _)| size).sum::<usize>() > MAX_CACHED
            && let Some((_, largest)) = sizes().max_by_key(|(size, _)| *size)
        {
            largest.git_paths_mut().shrink();
        }
        // A scan that could open nothing would find nothing. It holds two descriptors at most.
        let spare = || rustix::io::fcntl_dupfd_cloexec(self.listener, 0);
        drop((spare()?, spare()?));
        // What is found holds for every caller, so it must not depend on what this one can read.
        let assumed = self.state.identities.assumed();
        self.state.identities.restore();
        let watcher = &self.state.files.watcher;
        self.ask_for(&domain, |host| {
            let host = Host {
                watch: &|origin, path, interest| watcher.borrow_mut().watch(origin, path, interest),
                ..*host
            };
            domain.git_paths_mut().refresh(&host, path);
        });
        assumed.map_or(Ok(()), |assumed| self.state.identities.assume(&assumed))
    }

    pub(super) fn take_notices(&self) {
        self.state.files.watcher.borrow_mut().drain(|notice| {
            for domain in self.state.nest.iter() {
                let mut cache = domain.git_paths_mut();
                match notice {
                    Notice::Scan(folder) => cache.rescan(folder),
                    Notice::Name { path, is_folder } => {
                        cache.note_name(&domain.policy.files, path, is_folder);
                    }
                    Notice::Move(folder) => cache.forget_beneath(folder),
                    Notice::Unwatched(folder) => cache.expire(folder),
                    Notice::Overflow => cache.reset(),
                }
            }
        });
    }
}

impl crate::Guard {
    /// Has changes held from now on.
    pub fn hold_with(&mut self, keeper: super::held::Keeper) {
        let files = &mut self.shared.order.alone().files;
        files.keeper = Some(keeper);
        files.take_root();
    }

    /// `root` is the root folder as it was before the sandbox's mounts. Through it the guard reads git's
    /// configuration where that is hidden, and writes what the owner opens later.
    pub fn reach_through(&mut self, root: std::os::fd::OwnedFd) {
        let path = PathBuf::from(path_to(root.as_fd()));
        self.shared.order.alone().files.unmasked = Some((root.into(), path));
    }
}
