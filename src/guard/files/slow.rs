//! Passing an act that waits for a remote filesystem. That act was judged first, so another call may go on
//! if its own verdict does not depend on the outcome, and it does not move the place of the act.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use config_translator::policy::files::{fold, is_plain_name};
use config_translator::policy::git::Part;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::io::Errno;

use crate::lookup::Entry;
use crate::order::Act;
use crate::request::Request;

/// That of the folder above, for one that a rename is about to bring. It does not ask the filesystem.
fn device(folder: &Path) -> Option<(u32, u32)> {
    let find = |at| statx(CWD, at, AtFlags::STATX_DONT_SYNC, StatxFlags::empty());
    let mut found = folder.ancestors().map(find);
    let found = found
        .find(|found| !matches!(found, Err(Errno::NOENT)))?
        .ok()?;
    Some((found.stx_dev_major, found.stx_dev_minor))
}

fn folder_of(act: &Act) -> PathBuf {
    format!("/proc/self/fd/{}", act.folder).into()
}

fn is_within(path: &Path, folder: &Path) -> bool {
    let [path, folder] = [path, folder].map(|path| PathBuf::from(&*fold(path.as_os_str())));
    path.starts_with(folder)
}

impl Request<'_> {
    /// Whether a verdict at `path` may rest on other files, or bear on theirs.
    fn is_entangled(&self, path: &Path) -> bool {
        !is_plain_name(path)
            || Part::of(path).is_some()
            || self.domain.git_paths().has_beneath(path)
    }

    /// Whether a slow act is under way on the filesystem of `folder`.
    pub(super) fn is_stalled(&self, folder: &Path) -> bool {
        let mut slow = self.state.acts.under_way.iter().filter(|act| act.is_slow());
        slow.any(|act| device(&folder_of(act)) == device(folder))
    }

    /// Whether a change at `path` has to wait for the acts that are under way.
    pub(super) fn could_race(&self, path: &Path) -> bool {
        let is_apart = |act: &Act| {
            let folder = folder_of(act);
            let is_apart = device(path.parent()?)? != device(&folder)?
                && !is_within(&folder.read_link().ok()?, path)
                && !(act.names.iter()).any(|name| is_within(path, name) || is_within(name, path));
            Some(is_apart)
        };
        let acts = &self.state.acts.under_way;
        !acts.is_empty()
            && (self.is_entangled(path) || acts.iter().any(|act| is_apart(act) != Some(true)))
    }

    /// Runs `act`, which makes, removes or moves the names of `entries`. Others may pass it if it is slow.
    pub(super) fn act_on<T>(&mut self, entries: &[&Entry], act: impl FnOnce() -> T) -> T {
        let may_be_passed = self.has_remote_mounts
            && self.may_defer()
            && !entries.iter().any(|entry| self.is_entangled(&entry.path));
        let Some(first) = entries.first().filter(|_| may_be_passed) else {
            return act();
        };
        let names = entries.iter().map(|entry| entry.path.clone()).collect();
        (self.state).step_aside(Act::on_names(self.id, first.folder.as_raw_fd(), names));
        let done = act();
        self.state.resume(self.id);
        done
    }
}
