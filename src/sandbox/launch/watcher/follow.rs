//! The watcher's loop: from what the host has changed to the part of the plan that is due again.

use std::collections::{BTreeSet, HashSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use config_translator::oci::{Planner, mount_point};
use config_translator::policy::TMP;
use config_translator::policy::files::{
    FilePolicy, GlobScanner, Match, PathChange, Scanned, resolve,
};
use srt_sys::link::Link;

use super::copies::Copies;
use super::inotify::{ARRIVALS, CONTENT, NAMES, Watches};
use super::remount::Remounter;
use super::shown::ShownFiles;
use crate::launch::mounts;

/// Between checks for what no event tells of, such as another machine's change to a shared filesystem.
const ROUND: Duration = Duration::from_secs(5);
/// The same with nothing to hide. Such a sandbox takes none of the user's few inotify queues.
const UNWATCHED_ROUND: Duration = Duration::from_millis(250);
/// The same once the user has no more queues or watches.
const BLIND_ROUND: Duration = Duration::from_millis(20);
/// Until a mirror shows a file that looked temporary.
const SETTLING_ROUND: Duration = Duration::from_millis(500);
/// The coarsest clock that a filesystem stamps with.
const CLOCK_STEP: Duration = Duration::from_secs(2);
/// How many folders are scanned before events get their turn.
const SCAN_BATCH: usize = 16;

pub struct Follower {
    files: FilePolicy,
    planner: Planner,
    mounts: Remounter,
    shown: ShownFiles,
    watches: Watches,
    scanner: GlobScanner,
    /// Each path that a rule names, and the folders and symlinks on the way to it.
    ways: HashSet<PathBuf>,
    mirrored: HashSet<PathBuf>,
    next_round: Instant,
    /// Of the folders that matter, at the last two rounds without a queue.
    stamps: [u64; 2],
    /// What the first scan listed, and is not watched yet.
    unwatched: Scanned,
}

impl Follower {
    pub fn new(
        mut files: FilePolicy,
        planner: Planner,
        mounts: Remounter,
        shown: ShownFiles,
        mut scanned: Scanned,
    ) -> Self {
        for link in scanned.links.drain(..).map(PathBuf::from) {
            files.hide(&link, files.may_read(&link).rule);
        }
        let conceals = files.concealed().next().is_some();
        Self {
            watches: if conceals {
                Watches::open()
            } else {
                Watches::default()
            },
            scanner: files.scanner(),
            ways: HashSet::new(),
            mirrored: HashSet::new(),
            next_round: Instant::now()
                + if conceals {
                    Duration::ZERO
                } else {
                    UNWATCHED_ROUND
                },
            unwatched: scanned,
            stamps: [0; 2],
            files,
            planner,
            mounts,
            shown,
        }
    }

    /// Follows the host, and the changes of the rules that come from `owner`, until `end` is readable
    /// or closed.
    pub fn run(
        &mut self,
        end: BorrowedFd<'_>,
        owner: &Link,
        mut copies: Option<Copies>,
    ) -> Result<()> {
        let ended = self.follow(end, owner, copies.as_mut());
        // If the sandbox was killed, its guard has not asked for this.
        let _ = copies.map(|mut copies| copies.finish(&self.files));
        ended
    }

    fn follow(
        &mut self,
        end: BorrowedFd<'_>,
        owner: &Link,
        mut copies: Option<&mut Copies>,
    ) -> Result<()> {
        loop {
            let is_busy = !self.scanner.is_idle() || !self.unwatched.folders.is_empty();
            let deadline = if is_busy {
                Instant::now()
            } else {
                copies
                    .as_ref()
                    .and_then(|copies| copies.deadline())
                    .map_or(self.next_round, |due| due.min(self.next_round))
            };
            let ready = srt_sys::poll::wait(
                [end, owner.as_fd()]
                    .into_iter()
                    .chain(copies.iter().map(AsFd::as_fd))
                    .chain(self.watches.queue()),
                Some(deadline),
            )?;
            if !ready[0].is_empty() {
                return Ok(());
            }
            if !ready[1].is_empty() {
                let Some(((change, ceiling), _)) = owner.next()? else {
                    return Ok(());
                };
                match self.admit(&change, ceiling) {
                    Ok(change) => {
                        let root = self.remount_for(&change).and_then(|()| mounts::copy_root());
                        owner.send(
                            &change,
                            &[root.inspect_err(|error| _ = owner.fail(error))?.as_fd()],
                        )?;
                    }
                    Err(refusal) => _ = owner.fail(&refusal),
                }
            }
            let changes = self.watches.read();
            self.hear(changes.paths)?;
            if changes.overflowed || self.next_round <= Instant::now() {
                self.round(changes.overflowed)?;
            }
            self.scan()?;
            if let Some(own) = &mut copies {
                if ready[2].is_empty() {
                    own.tend(&self.files, &self.mounts.view);
                } else if !own.serve(&self.files, &mut self.mounts.view)? {
                    copies = None;
                }
            }
        }
    }

    /// Takes `change` into the rules, unless the host's `/tmp` would have to cover the sandbox's own.
    fn admit(&mut self, change: &PathChange, ceiling: usize) -> Result<PathChange> {
        let mut files = self.files.clone();
        let change = files
            .change(change, ceiling)
            .map_err(|refusal| anyhow::anyhow!(refusal))?;
        let covers_tmp = change.writes
            && change.allows
            && mount_point(&files, &change.path, true)
                .is_some_and(|top| top == Path::new(TMP) && self.mirrored.contains(&top));
        anyhow::ensure!(
            !covers_tmp,
            "this sandbox has a /tmp of its own; make a folder in the host's and grant that, or put the path into the settings and restart"
        );
        self.files = files;
        Ok(change)
    }

    fn remount_for(&mut self, change: &PathChange) -> Result<()> {
        if self.watches.queue().is_none() && !change.writes && !change.allows {
            self.watches = Watches::open();
        }
        let mut files = self.files.clone();
        files.expand_reads()?;
        let plan = self.planner.plan(&files, &mounts::is_read_only);
        if let Some(top) = mount_point(&files, &change.path, change.writes && change.allows) {
            let replaced = self
                .mounts
                .replace(&top, &plan, &files, &|path| self.shown.backing_of(path));
            replaced.with_context(|| format!("mounting {}", top.display()))?;
        }
        self.replan()
    }

    fn hear(&mut self, paths: Vec<PathBuf>) -> Result<()> {
        let (mut is_on_a_way, mut siblings) = (false, BTreeSet::new());
        for path in paths {
            let Some((folder, name)) = path.parent().zip(path.file_name()) else {
                continue;
            };
            let (is_way, is_mirrored) = (self.ways.contains(&path), self.mirrored.contains(folder));
            if !is_mirrored {
                self.conceal_at_once(&path, is_way)?;
            }
            self.scanner.examine(folder, name);
            if is_way {
                let bases = self
                    .files
                    .pattern_bases()
                    .filter(|base| base.starts_with(&path));
                bases.for_each(|base| self.scanner.enqueue(base.to_owned()));
            }
            is_on_a_way |= is_way;
            siblings.extend(is_mirrored.then_some(path));
        }
        if is_on_a_way {
            self.replan()?;
        } else if !siblings.is_empty() {
            self.remount(&|path| path.ancestors().any(|above| siblings.contains(above)))?;
        }
        self.mask_matches()
    }

    /// Outside a mirror the host's file is in view until this is done, so it comes before planning.
    fn conceal_at_once(&self, path: &Path, is_way: bool) -> Result<()> {
        if let Some(index) = self.shown.backing_of(path) {
            return self.mounts.show(index, path);
        }
        let is_concealed = !self.files.may_read(path).allowed || self.files.is_masked(path);
        // Part of a folder may have to stay open, and what is in a hidden one is out of view already.
        let is_due = || {
            !(is_way && path.is_dir())
                && path
                    .parent()
                    .is_some_and(|folder| self.files.may_read(folder).allowed)
        };
        if is_concealed && is_due() {
            self.mounts.mask(path)
        } else {
            Ok(())
        }
    }

    /// Checks all that events would have told of.
    fn round(&mut self, has_lost_events: bool) -> Result<()> {
        let pause = match self.watches.queue() {
            _ if self.watches.is_incomplete => BLIND_ROUND,
            Some(_) => ROUND,
            None => UNWATCHED_ROUND,
        };
        self.next_round = Instant::now() + pause;
        if pause == UNWATCHED_ROUND {
            // An idle sandbox is to cost next to nothing.
            let folders = self
                .ways
                .iter()
                .filter_map(|way| way.parent())
                .chain(self.mirrored.iter().map(PathBuf::as_path));
            let stamp = |folder: &Path| {
                rustix::fs::stat(folder)
                    .ok()
                    .map(|status| (status.st_ino, status.st_ctime, status.st_ctime_nsec))
            };
            let mut hash = std::hash::DefaultHasher::new();
            std::hash::Hash::hash(&BTreeSet::from_iter(folders.map(stamp)), &mut hash);
            let stamps = std::hash::Hasher::finish(&hash);
            // A change in the same tick of the clock shows in no stamp, so one more round follows each.
            let earlier = self.stamps;
            self.stamps = [earlier[1], stamps];
            if earlier == [stamps; 2] {
                return Ok(());
            }
        }
        self.replan()?;
        self.files
            .existing_copies()
            .try_for_each(|copy| self.mounts.mask(&copy.path))?;
        if has_lost_events || (self.watches.is_incomplete && self.scanner.is_idle()) {
            self.files
                .pattern_bases()
                .for_each(|base| self.scanner.enqueue(base.to_owned()));
        }
        Ok(())
    }

    /// Follows every symlink afresh and reads the masked files, before it remounts.
    fn replan(&mut self) -> Result<()> {
        // A folder is watched before it is relied on, so no change falls between the two.
        loop {
            self.watch_ways();
            if !self.files.resolve_denials() {
                break;
            }
            let earlier = std::mem::replace(&mut self.scanner, self.files.scanner());
            self.scanner.resume(earlier);
            self.files
                .pattern_bases()
                .for_each(|base| self.scanner.enqueue(base.to_owned()));
        }
        self.shown.refresh(&self.files, &self.mounts)?;
        self.remount(&|_| true)
    }

    fn remount(&mut self, is_due: &dyn Fn(&Path) -> bool) -> Result<()> {
        let mut plan = self.planner.plan(&self.files, &mounts::is_read_only);
        if plan
            .mirrors
            .keys()
            .any(|folder| !self.mirrored.contains(folder))
        {
            plan.mirrors
                .keys()
                .for_each(|folder| self.watches.add(folder, NAMES));
            plan = self.planner.plan(&self.files, &mounts::is_read_only);
        }
        if plan.mirrors.values().any(|mirror| mirror.is_unsettled) {
            self.next_round = self.next_round.min(Instant::now() + SETTLING_ROUND);
        }
        self.mirrored = self.mounts.apply(&plan, &self.files, is_due, &|path| {
            self.shown.backing_of(path)
        })?;
        self.shown
            .fixed()
            .try_for_each(|(index, path)| self.mounts.show(index, path))
    }

    fn watch_ways(&mut self) {
        let fixed = self.shown.fixed_ways();
        let named = self
            .files
            .concealed()
            .chain(self.planner.anchors())
            .chain(self.files.caches().map(|cache| cache.path.as_path()))
            .chain(self.files.reopened());
        let named = named.chain(
            self.files
                .layers()
                .iter()
                .flat_map(|layer| layer.changes.paths())
                .map(|(path, _)| path),
        );
        let named = named.chain(fixed.iter().map(PathBuf::as_path));
        self.ways = named
            .flat_map(Path::ancestors)
            .map(Path::to_owned)
            .collect();
        // From the top, so that a folder which appears meanwhile is heard of.
        let folders: BTreeSet<&Path> = self.ways.iter().filter_map(|path| path.parent()).collect();
        for folder in folders
            .into_iter()
            .chain(self.mirrored.iter().map(PathBuf::as_path))
        {
            self.watches.add(folder, NAMES);
        }
        self.files
            .masked()
            .for_each(|file| self.watches.add(&file, CONTENT));
    }

    fn scan(&mut self) -> Result<()> {
        let since = self
            .unwatched
            .began
            .and_then(|began| began.checked_sub(CLOCK_STEP));
        for _ in 0..SCAN_BATCH {
            if let Some(folder) = self.scanner.next_folder() {
                self.watches.add(&folder, ARRIVALS);
                self.scanner.list(&folder);
            } else if let Some(folder) = self.unwatched.folders.pop().map(PathBuf::from) {
                self.watches.add(&folder, ARRIVALS);
                if has_changed_since(&folder, since) {
                    self.scanner
                        .list_new(&folder, &|inner| has_changed_since(inner, since));
                }
            }
        }
        self.mask_matches()
    }

    fn mask_matches(&mut self) -> Result<()> {
        let mut needs_plan = false;
        for Match {
            path,
            rule,
            is_closed,
        } in self.scanner.take_matches()
        {
            if !is_closed && self.files.may_read(&path).allowed {
                continue;
            }
            let at = resolve(&path);
            if !at.links.is_empty() || self.files.reopened().any(|open| open.starts_with(&at.path))
            {
                needs_plan |= self.files.hide(&path, rule);
            } else if !at
                .path
                .parent()
                .is_some_and(|folder| self.mirrored.contains(folder))
            {
                self.mounts.mask(&at.path)?;
            }
        }
        if needs_plan { self.replan() } else { Ok(()) }
    }
}

/// The workload can set any time but that of the last change.
fn has_changed_since(path: &Path, since: Option<SystemTime>) -> bool {
    let since = since.and_then(|since| since.duration_since(SystemTime::UNIX_EPOCH).ok());
    let changed = rustix::fs::stat(path)
        .ok()
        .and_then(|status| u64::try_from(status.st_ctime).ok());
    changed
        .zip(since)
        .is_none_or(|(changed, since)| changed >= since.as_secs())
}
