//! Judging what a git configuration, a `commondir` or a `.git` file says, and putting it in place.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use config_translator::policy::Rule;
use config_translator::policy::files::resolve;
use config_translator::policy::git::{self, CONFIG, HOOKS, MAX_CONFIG_BYTES, Scope, is_dot_git};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, fstat, openat, renameat, unlinkat};
use rustix::io::{Errno, Result};

use super::Judged;
use crate::lookup::{Entry, kind};
use crate::procfs::{HANDLE, path_to};
use crate::request::Request;

impl Request<'_> {
    /// Judges the replacement of the content `old` at `path` by `new`.
    pub(in crate::files) fn judge(
        &self,
        path: &Path,
        judged: Judged,
        (old, new): (&[u8], &[u8]),
        is_old: bool,
    ) -> Result<()> {
        let fault = self.fault(path, judged, (old, new), is_old)?;
        fault.map_or(Ok(()), |key| {
            Err(self.refuse(path, config_rule(key, old, new)))
        })
    }

    /// The same, giving the key at fault.
    pub(in crate::files) fn fault(
        &self,
        path: &Path,
        judged: Judged,
        (old, new): (&[u8], &[u8]),
        is_old: bool,
    ) -> Result<Option<String>> {
        let folder = path.parent().ok_or(Errno::ACCESS)?;
        let scope = match is_old {
            true => Scope::Any,
            false
                if is_dot_git(folder)
                    || git::is_submodules(folder)
                    || !path.ends_with("config") =>
            {
                Scope::New
            }
            false => Scope::Mirror,
        };
        Ok(match judged {
            _ if old == new => None,
            // The folder two levels up is guarded for holding `worktrees`.
            Judged::CommonDir => {
                let listed = folder
                    .parent()
                    .is_some_and(|above| above.ends_with("worktrees"));
                (!listed || !matches!(new, b"../.." | b"../..\n")).then(|| "commondir".to_owned())
            }
            Judged::Pointer => {
                self.update_caches(|cache| cache.rescan(folder));
                let target = self.ask(|host, _| host.gitfile_target(folder, new));
                let target = target.filter(|_| !new.contains(&0));
                if target
                    .as_ref()
                    .is_some_and(|target| self.would_run_hooks(folder, target))
                {
                    return Err(self.refuse(path, HOOKS));
                }
                (!target.is_some_and(|target| self.is_ours(path, &target)))
                    .then(|| "gitdir".to_owned())
            }
            Judged::Config => git::judge_change(old, new, scope).map_or_else(Some, |needs| {
                let reaches = |host, port| {
                    self.domain
                        .chain()
                        .all(|domain| domain.policy.network.may_connect(host, port).allowed)
                };
                let unreachable = needs
                    .hosts
                    .iter()
                    .find(|(_, host, port)| is_old && !reaches(host, *port));
                if !needs.worktrees.is_empty() {
                    self.update_caches(|cache| cache.rescan_submodule(folder));
                }
                let astray = || {
                    needs.worktrees.iter().find(|(_, value)| {
                        !self.is_safe_worktree(folder, Path::new(OsStr::from_bytes(value)))
                    })
                };
                unreachable
                    .map(|(key, ..)| key.clone())
                    .or_else(|| Some(astray()?.0.clone()))
            }),
        })
    }

    /// The host's git would check a submodule's files out at `value`. The scan of the superproject
    /// keeps that from becoming a symlink, and only what cannot move may point beyond its own worktree.
    fn is_safe_worktree(&self, folder: &Path, value: &Path) -> bool {
        let files = &self.domain.policy.files;
        let climb = value
            .components()
            .take_while(|part| *part == Component::ParentDir)
            .count();
        let is_plain = value
            .components()
            .skip(climb)
            .all(|part| matches!(part, Component::Normal(_)));
        let (Some(base), Some(dot_git)) = (
            folder.ancestors().nth(climb),
            folder.ancestors().find(|above| is_dot_git(above)),
        ) else {
            return false;
        };
        let target = resolve(&folder.join(value));
        // What is fixed only for a nested sandbox can still be moved by the one around it.
        let outermost = self.domain.outermost();
        let is_in_protected_root = outermost
            .policy
            .files
            .protected_roots()
            .any(|top| target.path.starts_with(top));
        let is_near = dot_git.parent().is_some_and(|top| base.starts_with(top))
            || (is_in_protected_root && self.ask_for(outermost, |host| host.is_fixed(dot_git)));
        is_plain
            && is_near
            && git::is_submodules(folder)
            && target.links.is_empty()
            && self.is_ours(folder, &target.path)
            && !target.path.ancestors().any(is_dot_git)
            && files.rule_through(&target.path).is_none()
    }

    /// Whether a file at `path` may point at `target`: the workload could write there, under guard.
    fn is_ours(&self, path: &Path, target: &Path) -> bool {
        let files = &self.domain.policy.files;
        files.may_change(target, &|_| true).allowed && !files.crosses_private(path, target)
    }

    /// Whether `path` is in a git folder that is older than the sandbox.
    pub(in crate::files) fn in_old_repository(&self, path: &Path) -> bool {
        path.parent().is_none_or(|folder| self.is_old(folder))
    }

    /// Gives `entry` the content of `source`, if that is harmless.
    pub(in crate::files) fn install(
        &mut self,
        source: BorrowedFd<'_>,
        entry: &Entry,
        judged: Judged,
    ) -> Result<()> {
        let old = match openat(
            &entry.folder,
            &entry.name,
            HANDLE | OFlags::NOFOLLOW,
            Mode::empty(),
        ) {
            Err(Errno::NOENT) => Vec::new(),
            other => content(other?.as_fd())?,
        };
        let new = content(source)?;
        self.judge(
            &entry.path,
            judged,
            (&old, &new),
            self.in_old_repository(&entry.path),
        )?;
        replace(entry.folder.as_fd(), &entry.name, &new, source)
    }
}

/// The rule that refuses `key`. If that is a remote's URL, it is the host that is at fault.
pub(in crate::files) fn config_rule(key: String, old: &[u8], new: &[u8]) -> Rule {
    let hosts = git::judge_change(old, new, Scope::Any)
        .into_iter()
        .flat_map(|needs| needs.hosts);
    let host = hosts.into_iter().find(|(own, ..)| *own == key);
    host.map_or(Rule::entry(CONFIG.key, key), |(_, host, _)| {
        Rule::entry(git::REMOTE, host.to_string())
    })
}

pub(in crate::files) fn content(file: BorrowedFd<'_>) -> Result<Vec<u8>> {
    if kind(&fstat(file)?) != FileType::RegularFile {
        return Err(Errno::ACCESS);
    }
    let file = rustix::fs::open(
        path_to(file),
        OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let mut bytes = Vec::new();
    File::from(file)
        .take(MAX_CONFIG_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(|_| Errno::IO)?;
    if bytes.len() > MAX_CONFIG_BYTES {
        Err(Errno::FBIG)
    } else {
        Ok(bytes)
    }
}

/// Puts a new file with the judged bytes at `name`, since the workload may still hold the one
/// that they were read from. It gets the mode of `like`.
pub(super) fn replace(
    folder: BorrowedFd<'_>,
    name: &OsStr,
    bytes: &[u8],
    like: BorrowedFd<'_>,
) -> Result<()> {
    let mut random = [0; 8];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
    let passing = format!(".srt-{:016x}", u64::from_ne_bytes(random));
    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
    let mut file = File::from(openat(folder, &passing, flags, Mode::RUSR)?);
    let written = file
        .write_all(bytes)
        .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO));
    // Some filesystems have no modes.
    let _ =
        fstat(like).and_then(|like| rustix::fs::fchmod(&file, Mode::from_raw_mode(like.st_mode)));
    written
        .and_then(|()| renameat(folder, &passing, folder, name))
        .inspect_err(|_| {
            let _ = unlinkat(folder, &passing, AtFlags::empty());
        })
}
