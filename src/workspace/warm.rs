//! Filling a new cache from the host's, so that the first build need not download it all again.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use config_translator::policy::caches::Cache;
use config_translator::policy::files::FilePolicy;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, Stat, linkat, openat};

use super::tree::{MAX_DEPTH, enter, entries, kind};

pub const MAX_FILES: u32 = 100_000;
/// Clones and links take no room, and do not count.
pub const MAX_COPIED: u64 = 512 << 20;
/// Locks, and downloads that are unfinished or failed.
const TRANSIENT: [&str; 5] = ["lock", "tmp", "part", "partial", "lastUpdated"];

struct Warming<'a> {
    files: &'a FilePolicy,
    may_link: bool,
    may_clone: bool,
    files_left: u32,
    bytes_left: u64,
    is_whole: bool,
}

/// Fills `draft`, which no sandbox can reach. Says whether the budget was enough. A file that
/// cannot be taken is left out, since the tool can fetch it.
pub fn warm(cache: &Cache, draft: &Path, files: &FilePolicy, may_link: bool) -> bool {
    let mut warming = Warming {
        files,
        may_link,
        may_clone: true,
        files_left: MAX_FILES,
        bytes_left: MAX_COPIED,
        is_whole: true,
    };
    if let Ok(host) = enter(CWD, &cache.path) {
        for seed in cache.tool.seeds {
            let steps: Vec<_> = seed.split_terminator('/').collect();
            warming.take_folder(&host, &cache.path, draft, &steps, 0);
        }
    }
    warming.is_whole
}

impl Warming<'_> {
    /// `steps` is what is left of the way to the seed.
    fn take_folder(
        &mut self,
        folder: &OwnedFd,
        from: &Path,
        to: &Path,
        steps: &[&str],
        depth: usize,
    ) {
        for (name, status) in entries(folder).unwrap_or_default() {
            let (from, to) = (from.join(&name), to.join(&name));
            let is_wanted = steps
                .first()
                .is_none_or(|step| *step == "*" || name == *step);
            if !is_wanted || !self.may_take(&from) {
                continue;
            }
            if self.files_left == 0 {
                self.is_whole = false;
                return;
            }
            if kind(&status).is_dir() && depth < MAX_DEPTH {
                if let Ok(inner) = fs::create_dir_all(&to).and_then(|()| enter(folder, &name)) {
                    let steps = steps.get(1..).unwrap_or_default();
                    self.take_folder(&inner, &from, &to, steps, depth + 1);
                }
            } else if kind(&status).is_file() && steps.is_empty() {
                self.files_left -= 1;
                if self.take_file(folder, &name, &status, &to).is_err() {
                    let _ = fs::remove_file(&to);
                }
            }
        }
    }

    fn may_take(&self, path: &Path) -> bool {
        let is_transient = |end: &OsStr| TRANSIENT.iter().any(|known| end == *known);
        // A masked file counts as readable, and is among those that cannot be written.
        let is_masked = self.files.layers().iter().any(|layer| {
            let rule = layer.deny_write.exactly(path);
            rule.is_some_and(|rule| rule.key == "credentials.files")
        });
        // A repository's files do not stand alone.
        let is_passing = path.extension().is_some_and(is_transient) && path.is_file();
        !(path.ends_with(".git") || is_passing || is_masked) && self.files.may_read(path).allowed
    }

    fn take_file(
        &mut self,
        folder: &OwnedFd,
        name: &OsStr,
        status: &Stat,
        to: &Path,
    ) -> io::Result<()> {
        let open = || {
            let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            io::Result::Ok(File::from(openat(folder, name, flags, Mode::empty())?))
        };
        let mode = if status.st_mode & 0o100 == 0 {
            0o644
        } else {
            0o755
        };
        if self.may_clone {
            if clone(&open()?, to, mode).is_ok() {
                return Ok(());
            }
            self.may_clone = false;
            let _ = fs::remove_file(to);
        }
        if self.may_link && linkat(folder, name, CWD, to, AtFlags::empty()).is_ok() {
            return Ok(());
        }
        let size = u64::try_from(status.st_size).unwrap_or(u64::MAX);
        let Some(left) = self.bytes_left.checked_sub(size) else {
            self.is_whole = false;
            return Ok(());
        };
        self.bytes_left = left;
        io::copy(&mut open()?, &mut create(to, mode)?).map(drop)
    }
}

fn create(path: &Path, mode: u32) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.write(true).create_new(true).mode(mode).open(path)
}

#[cfg(target_os = "linux")]
fn clone(source: &File, to: &Path, mode: u32) -> io::Result<()> {
    Ok(rustix::fs::ioctl_ficlone(create(to, mode)?, source)?)
}

#[cfg(target_os = "macos")]
fn clone(source: &File, to: &Path, _mode: u32) -> io::Result<()> {
    Ok(rustix::fs::fclonefileat(
        source,
        CWD,
        to,
        rustix::fs::CloneFlags::empty(),
    )?)
}
