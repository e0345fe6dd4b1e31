//! Learning from inotify that something which a scan has read has changed.
//!
//! The kernel queues an event before the call that caused it returns. So a guard that empties the
//! queue before each verdict never goes by a state that the host has already left.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use config_translator::policy::git::{Interest, weight};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;

/// By [`weight`], for the folders that were merely written in. Past it the oldest is let go.
const MAX_VISITED: usize = 256 << 10;
/// For all watches together. Past it a scan goes unwatched.
const MAX_WEIGHT: usize = 2 << 20;
/// A read that gives less has emptied the queue, since one more event would have fitted.
const ONE_READ: u64 = 3072;
/// Keys of [`Watch::scans`] that no name can be.
const ANY: &str = "";
const SUBFOLDERS: &str = "/";

/// What has changed.
pub enum Notice<'a> {
    /// Something that the scan of this folder read.
    Scan(&'a Path),
    /// A name came or went.
    Name { path: &'a Path, is_folder: bool },
    /// A folder was renamed from or to this path.
    Move(&'a Path),
    /// This folder is no longer watched.
    Unwatched(&'a Path),
    /// Events were lost.
    Overflow,
}

#[derive(Default)]
struct FolderWatch {
    /// Where it was last scanned as a folder.
    folder: Option<PathBuf>,
    /// The folders whose scans depend on each name.
    scans: HashMap<OsString, BTreeSet<OsString>>,
    is_lasting: bool,
    weight: usize,
}

#[derive(Default)]
pub struct Watcher {
    /// Made for the first scan, so a command that writes nothing has none.
    queue: Option<OwnedFd>,
    watches: HashMap<i32, FolderWatch>,
    weight: usize,
    visited: VecDeque<(i32, usize)>,
    visited_weight: usize,
}

impl Watcher {
    /// Watches `path` for the scan of `origin`, and says whether it could.
    pub fn watch(&mut self, origin: &Path, path: &Path, interest: Interest) -> bool {
        if self.queue.is_none() {
            self.queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        }
        let Some(queue) = self.queue.as_ref().filter(|_| self.weight < MAX_WEIGHT) else {
            return false;
        };
        let (target, key) = match (interest, path.parent().zip(path.file_name())) {
            (Interest::Name, Some((folder, name))) => (folder, Some(name)),
            (Interest::Visited | Interest::Searched, _) => (path, None),
            (Interest::Subfolders, _) => (path, Some(OsStr::new(SUBFOLDERS))),
            _ => (path, Some(OsStr::new(ANY))),
        };
        let events = match interest {
            Interest::Content if !target.is_file() => return true,
            Interest::Content => WatchFlags::MODIFY | WatchFlags::ATTRIB,
            _ => WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::ONLYDIR,
        };
        let id = match inotify::add_watch(queue, target, events) {
            Ok(id) => id,
            // SELinux can forbid watching what may be read.
            Err(Errno::ACCESS) => {
                return accessat(CWD, target, Access::READ_OK, AtFlags::EACCESS).is_err();
            }
            // The folder above reports it if it appears.
            Err(errno) => return !matches!(errno, Errno::NOSPC | Errno::NOMEM),
        };
        let watch = self.watches.entry(id).or_default();
        let mut added = 0;
        match key {
            Some(key) => {
                let scans = watch.scans.entry(key.to_owned()).or_default();
                if scans.insert(origin.into()) {
                    added = weight(origin) + key.len();
                }
            }
            None if watch.folder.replace(path.to_owned()).is_none() => added = weight(path),
            None => {}
        }
        watch.is_lasting |= interest != Interest::Visited;
        watch.weight += added;
        self.weight += added;
        if !watch.is_lasting && added > 0 {
            self.visited.push_back((id, added));
            self.visited_weight += added;
        }
        true
    }

    /// Reports all that has changed since the last call.
    pub fn drain(&mut self, mut report: impl FnMut(Notice<'_>)) {
        let Some(queue) = &self.queue else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(queue, &mut buffer);
        let (mut taken, mut queued) = (0, None);
        while let Ok(event) = events.next() {
            let (flags, id) = (event.events(), event.wd());
            let name = OsStr::from_bytes(event.file_name().map_or(b"", |name| name.to_bytes()));
            // A header of 16 bytes, and the name with its NUL padded to as many.
            let padded = event
                .file_name()
                .map_or(0, |_| (name.len() + 1).next_multiple_of(16));
            taken += 16 + padded as u64;
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                report(Notice::Overflow);
            } else if let Some(watch) = self.watches.get(&id) {
                watch.report(name, flags, &mut report);
                if flags.contains(ReadFlags::IGNORED) {
                    self.weight -= watch.weight;
                    self.watches.remove(&id);
                }
            }
            // Only what was queued by the first read, so that a busy host cannot keep the guard here.
            let count = || taken + rustix::io::ioctl_fionread(queue).unwrap_or(u64::MAX - taken);
            if events.is_buffer_empty()
                && (taken < ONE_READ || taken >= *queued.get_or_insert_with(count))
            {
                break;
            }
        }
        while self.visited_weight > MAX_VISITED
            && let Some((id, weight)) = self.visited.pop_front()
        {
            self.visited_weight -= weight;
            if self.watches.get(&id).is_some_and(|watch| !watch.is_lasting)
                && let Some(watch) = self.watches.remove(&id)
            {
                let _ = inotify::remove_watch(queue, id);
                self.weight -= watch.weight;
                watch.report(OsStr::new(ANY), ReadFlags::IGNORED, &mut report);
            }
        }
    }
}

impl FolderWatch {
    fn report(&self, name: &OsStr, flags: ReadFlags, report: &mut impl FnMut(Notice<'_>)) {
        let is_folder = flags.contains(ReadFlags::ISDIR);
        let keys = [name, OsStr::new(ANY), OsStr::new(SUBFOLDERS)];
        let keys = keys[..2 + usize::from(is_folder)].iter();
        for scan in keys.filter_map(|key| self.scans.get(*key)).flatten() {
            report(Notice::Scan(scan.as_ref()));
        }
        let Some(folder) = &self.folder else { return };
        if flags.contains(ReadFlags::IGNORED) {
            return report(Notice::Unwatched(folder));
        }
        let path = &folder.join(name);
        if is_folder && flags.intersects(ReadFlags::MOVED_FROM | ReadFlags::MOVED_TO) {
            report(Notice::Move(path));
        }
        report(Notice::Name { path, is_folder });
    }
}
