//! Hearing of the names that come and go in folders.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

/// Names that appear in a folder.
pub const ARRIVALS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MOVED_TO)
    .union(WatchFlags::ONLYDIR);
/// Those, and names that go.
pub const NAMES: WatchFlags = ARRIVALS
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVED_FROM);
/// A file's being rewritten in place.
pub const CONTENT: WatchFlags = WatchFlags::CLOSE_WRITE;

/// Symlinks and bind mounts can give one folder several paths.
const MAX_PATHS: usize = 16;
/// So that a flood of events cannot keep the first of them waiting.
const BATCH: usize = 256;

#[derive(Default)]
pub struct Watches {
    queue: Option<OwnedFd>,
    paths: HashMap<i32, Vec<PathBuf>>,
    /// The user's quota of queues or of watches has run out, so some changes go unheard.
    pub is_incomplete: bool,
}

/// What has happened since the last call.
#[derive(Default)]
pub struct Changes {
    pub paths: Vec<PathBuf>,
    /// The kernel has dropped events.
    pub overflowed: bool,
}

impl Watches {
    pub fn open() -> Self {
        let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self {
            is_incomplete: queue.is_none(),
            queue,
            paths: HashMap::new(),
        }
    }

    pub fn queue(&self) -> Option<BorrowedFd<'_>> {
        self.queue.as_ref().map(AsFd::as_fd)
    }

    /// What is absent is heard of through the folder above it.
    pub fn add(&mut self, path: &Path, events: WatchFlags) {
        let Some(queue) = &self.queue else { return };
        match inotify::add_watch(queue, path, events | WatchFlags::MASK_ADD) {
            Ok(watch) => {
                let paths = self.paths.entry(watch).or_default();
                if !paths.iter().any(|known| known == path) {
                    paths.truncate(MAX_PATHS - 1);
                    paths.retain(|known| known.exists());
                    paths.insert(0, path.to_owned());
                }
            }
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => {}
            // A folder that cannot be listed is checked from time to time.
            Err(Errno::ACCESS) => {}
            Err(_) => self.is_incomplete = true,
        }
    }

    pub fn read(&mut self) -> Changes {
        let mut changes = Changes::default();
        let Some(queue) = &self.queue else {
            return changes;
        };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(queue, &mut buffer);
        while changes.paths.len() < BATCH || !reader.is_buffer_empty() {
            let Ok(event) = reader.next() else { break };
            changes.overflowed |= event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            if event.events().contains(ReadFlags::IGNORED) {
                self.paths.remove(&event.wd());
            }
            let name = event
                .file_name()
                .map(|name| OsStr::from_bytes(name.to_bytes()));
            let paths = self.paths.get(&event.wd()).into_iter().flatten();
            changes
                .paths
                .extend(paths.map(|path| name.map_or(path.clone(), |name| path.join(name))));
        }
        changes
    }
}
