//! Following the symlinks that the host has made or changed on the way to a denied path.

use std::fs;

use super::{Reach, Scanner};
use crate::policy::files::{Denial, Glob};

impl Scanner<'_> {
    /// Protects what each denial leads to now. The policy itself covers where it led at the start.
    pub(super) fn denials(&mut self) {
        for denial in self.host.files.denials() {
            let Denial { at, rule, .. } = denial;
            let route = self.follow(denial.written);
            let new_links = route.links.into_iter();
            for link in new_links.filter(|link| !at.links.contains(link)) {
                self.add(link, Reach::Whole, rule, false);
            }
            if route.path != at.path {
                let glob = |pattern| Reach::Matching(Glob::new(route.path.clone(), pattern));
                let reach = denial.pattern.map_or(Reach::Whole, glob);
                self.add(route.path, reach, rule, false);
            }
        }
    }

    /// Protects the target of each symlink in the scanned folder that a read pattern matches. The
    /// watcher masks it, but a rename could carry it out of the link's reach for the next run.
    pub(super) fn hidden_links(&mut self) {
        let files = self.host.files;
        if files.pattern_bases().next().is_none() || !files.may_read(self.folder).allowed {
            return;
        }
        let entries = fs::read_dir(self.folder).into_iter().flatten().flatten();
        for link in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())) {
            let verdict = files.may_read(&link.path());
            if !verdict.allowed {
                self.protect(&link.path(), &verdict.rule, false);
            }
        }
    }
}
