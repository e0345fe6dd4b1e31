//! The one judgement of a change to a file, which the guard and `explain` both ask for.

use std::path::Path;

use git::is_dot_git;
use rustix::fs::FileType;

use super::{FilePolicy, resolve};
use crate::policy::git::{self, Host, Judged, Part, PathCache};
use crate::policy::{Rule, Verdict};

/// What a call would do at one path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// Something new gets this name.
    Make(FileType),
    /// `git init` makes the symlink by which it learns whether the filesystem has them.
    Probe,
    /// Something that exists gets this name, by a link or a rename.
    Arrive(FileType),
    /// It is opened for writing.
    Write,
    /// Mode, owner or extended attributes.
    Attributes(FileType),
    /// It gets a second name, through which it could be written.
    Alias,
    /// It is removed.
    Remove,
    /// It is renamed.
    Leave,
    /// The folder that holds it, this many levels up, is renamed.
    CarriedFrom(usize),
    /// Such a rename brings something to this name.
    CarriedTo(FileType),
}

impl Change {
    /// Whether a symlink gets the name.
    pub fn makes_symlink(self) -> bool {
        match self {
            Self::Make(kind) | Self::Arrive(kind) | Self::CarriedTo(kind) => {
                kind == FileType::Symlink
            }
            other => other == Self::Probe,
        }
    }
}

impl Host<'_> {
    /// What the lists and the protected names say. It comes before [`Self::judge_on_disk`].
    pub fn judge_by_name(&self, path: &Path, change: Change) -> Verdict {
        let verdict = self.files.may_change(path, self.is_old);
        let makes_parent =
            || change == Change::Make(FileType::Directory) && self.files.may_create_parent(path);
        Verdict {
            allowed: verdict.allowed || makes_parent(),
            ..verdict
        }
    }

    /// What follows from the symlinks and repositories on disk, for a `cache` that is current at
    /// `path`. If the file's content has to be judged too, says how.
    pub fn judge_on_disk(
        &self,
        cache: &PathCache,
        path: &Path,
        change: Change,
    ) -> Result<Option<Judged>, Rule> {
        let judged = self.judge_ungranted(cache, path, change);
        let Some(root) = self.files.granted_root(path).filter(|_| judged != Ok(None)) else {
            return judged;
        };
        // A grant lifts the rule that holds at its own path.
        let rule = |judged: &Result<Option<Judged>, Rule>| {
            judged.as_ref().map_or_else(
                |rule| Some(rule.key),
                |judged| judged.map(|_| git::CONFIG.key),
            )
        };
        let is_lifted = !is_dot_git(root)
            && rule(&self.judge_ungranted(cache, root, Change::Write)) == rule(&judged);
        if is_lifted { Ok(None) } else { judged }
    }

    fn judge_ungranted(
        &self,
        cache: &PathCache,
        path: &Path,
        change: Change,
    ) -> Result<Option<Judged>, Rule> {
        let files = self.files;
        let refusal = (files.denial_ignoring_case(path))
            .filter(|_| ignores_case(path))
            .cloned()
            .or_else(|| change.makes_symlink().then(|| files.rule_through(path))?)
            .or_else(|| Some(cache.forbidding(files, path, change)?.1.clone()));
        refusal.map_or_else(|| self.git_rule(cache, path, change), Err)
    }

    /// Seatbelt has no guard, so there nothing that a scan would find is refused.
    fn scan_as_guard(&self, cache: &mut PathCache, path: &Path) {
        if cfg!(target_os = "linux") {
            cache.refresh(self, path);
        }
    }

    fn judge(&self, cache: &mut PathCache, path: &Path, change: Change) -> Verdict {
        let verdict = self.judge_by_name(path, change);
        if verdict.rule == super::UNLISTED && self.files.is_in_private_tmp(path) {
            return Verdict::allow(Rule::bare(super::PRIVATE_FOLDER));
        }
        if !verdict.allowed || self.files.is_private(path) {
            return verdict;
        }
        self.scan_as_guard(cache, path);
        match self.judge_on_disk(cache, path, change) {
            Ok(None) => verdict,
            Ok(Some(_)) => Verdict::deny(git::CONFIG),
            Err(rule) => Verdict::deny(rule),
        }
    }
}

impl FilePolicy {
    /// Whether a sandbox that started now would have `path` in its own `/tmp`.
    fn is_in_private_tmp(&self, path: &Path) -> bool {
        let top = path
            .ancestors()
            .find(|top| top.parent() == Some(crate::policy::TMP.as_ref()));
        let opens_tmp = |layer: &super::Layer| {
            layer.allow_write.starts().any(|root| {
                root.ancestors().find(|at| at.is_dir()) == Some(crate::policy::TMP.as_ref())
            })
        };
        cfg!(target_os = "linux")
            && top.is_some_and(|top| top.symlink_metadata().is_err())
            && !self.layers.iter().any(opens_tmp)
    }

    /// Whether a sandbox that started now could write to `path` at will.
    pub fn may_write(&self, path: &Path) -> Verdict {
        self.may_write_with(&mut PathCache::default(), path)
    }

    /// The same, for many questions in a row.
    pub fn may_write_with(&self, cache: &mut PathCache, path: &Path) -> Verdict {
        let change = match path.symlink_metadata() {
            Err(_) => Change::Make(FileType::RegularFile),
            Ok(status) if status.is_dir() && Part::of(path).is_none() => {
                Change::Attributes(FileType::Directory)
            }
            Ok(_) => Change::Write,
        };
        Host::new(self).judge(cache, path, change)
    }

    /// The same for a path that may have symlinks in it, making the folders on the way.
    pub fn may_open_to_write(&self, path: &Path) -> Verdict {
        let (host, at, cache) = (Host::new(self), resolve(path), &mut PathCache::default());
        if let Some(hidden) = self.hidden_link(&at.links) {
            return hidden;
        }
        at.links
            .iter()
            .for_each(|link| host.scan_as_guard(cache, link));
        let verdict = self.may_write_with(cache, &at.path);
        let parents = at.path.ancestors().skip(1);
        let mut absent = parents
            .take_while(|folder| verdict.allowed && !folder.exists() && !self.is_private(folder))
            .filter(|_| !self.is_private(&at.path))
            .map(|folder| host.judge(cache, folder, Change::Make(FileType::Directory)));
        absent.find(|made| !made.allowed).unwrap_or(verdict)
    }

    /// Whether a sandbox that started now could read `path`, which may have symlinks in it.
    pub fn may_open_to_read(&self, path: &Path) -> Verdict {
        let at = resolve(path);
        self.hidden_link(&at.links)
            .unwrap_or_else(|| self.may_read(&at.path))
    }

    /// Asks `question` of this policy as a run would have it: a read pattern that matches a symlink
    /// hides its target too.
    pub fn as_started(&self, question: impl Fn(&Self) -> Verdict) -> Verdict {
        let verdict = question(self);
        let has_patterns = |layer: &super::Layer| layer.deny_read.globs().next().is_some();
        if !verdict.allowed || !self.layers.iter().any(has_patterns) {
            return verdict;
        }
        let mut started = self.clone();
        started
            .expand_reads()
            .map_or(verdict, |_| question(&started))
    }

    /// A symlink in a hidden folder cannot be followed, unless it is the way to a granted path.
    fn hidden_link(&self, links: &[std::path::PathBuf]) -> Option<Verdict> {
        let is_shown = |link| {
            self.layers
                .iter()
                .any(|layer| layer.approaches.contains(link))
        };
        let links = links
            .iter()
            .filter(|link| link.iter().count() > 2 && !is_shown(link));
        links
            .filter_map(|link| Some(self.may_read(link.parent()?)))
            .find(|verdict| !verdict.allowed)
    }
}

/// Seatbelt compares names by itself.
#[cfg(not(target_os = "linux"))]
fn ignores_case(_: &Path) -> bool {
    false
}

/// Whether a folder above `path` may ignore letter case. Only those known not to are trusted.
#[cfg(target_os = "linux")]
fn ignores_case(path: &Path) -> bool {
    use rustix::fs::{Mode, OFlags};
    use rustix::io::Errno;

    /// ext4, f2fs, tmpfs, btrfs, XFS and overlayfs.
    const EXACT: [u32; 6] = [
        0xef53,
        0xf2f5_2010,
        0x0102_1994,
        0x9123_683e,
        0x5846_5342,
        0x794c_7630,
    ];
    const CASEFOLD: u32 = 0x4000_0000;
    path.ancestors().skip(1).any(|folder| {
        let Ok(folder) =
            rustix::fs::open(folder, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
        else {
            return rustix::fs::lstat(folder).err() != Some(Errno::NOENT);
        };
        let exact = rustix::fs::fstatfs(&folder)
            .is_ok_and(|found| u32::try_from(found.f_type).is_ok_and(|kind| EXACT.contains(&kind)));
        !exact
            || rustix::fs::ioctl_getflags(&folder).is_ok_and(|flags| flags.bits() & CASEFOLD != 0)
    })
}
