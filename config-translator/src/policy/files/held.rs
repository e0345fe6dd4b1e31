//! Which refused changes can be made in a private copy instead, and what has to be copied for them.

use std::path::Path;

use super::{Change, FilePolicy, PROTECTED_NAME, key};
use crate::policy::git::{self, Host, Part, PathCache, is_dot_git, is_git_folder};
use crate::policy::{Rule, Verdict};

/// Whether `rule` is there to protect the host, and so has nothing against a private copy.
pub fn is_holdable(rule: &Rule) -> bool {
    [PROTECTED_NAME, key::HOLD, git::HOOKS.key, git::CONFIG.key].contains(&rule.key)
}

impl FilePolicy {
    /// Whether a private copy of `path` may change.
    pub fn may_hold(&self, path: &Path) -> Verdict {
        self.every_layer(|layer| layer.changing(path, None))
    }

    /// Whether `path` is neither hidden nor masked, so that it may be copied.
    pub fn is_in_view(&self, path: &Path) -> bool {
        self.may_read(path).allowed && !self.is_masked(path)
    }
}

impl Host<'_> {
    /// The outermost file or folder at or above `path` that one rule protects whole, and that rule.
    pub fn held_root<'a>(&self, cache: &PathCache, path: &'a Path) -> Option<(&'a Path, Rule)> {
        let refusal = |path: &Path| {
            let verdict = self.judge_by_name(path, Change::Write);
            match verdict.allowed {
                true => match self.judge_on_disk(cache, path, Change::Write) {
                    // That of a repository which this run has made.
                    Ok(Some(git::Judged::Config)) => Some(git::CONFIG),
                    judged => judged.err(),
                },
                false => Some(verdict.rule),
            }
        };
        // An entry under this key says why a whole repository is closed.
        let rule = refusal(path).filter(|rule| {
            is_holdable(rule) && (rule.key != git::CONFIG.key || rule.entry.is_none())
        })?;
        let is_part = |at: &&Path| {
            !is_dot_git(at) && !is_git_folder(at) && refusal(at).as_ref() == Some(&rule)
        };
        // A copy would cover what stays the host's, or the project's.
        let is_whole = |at: &&Path| {
            rule.key != key::HOLD
                || self.files.layers().iter().all(|layer| {
                    layer.allow_write.beneath(at).is_none()
                        && layer.caches.iter().all(|cache| !cache.path.starts_with(at))
                })
        };
        let root = path
            .ancestors()
            .take_while(is_part)
            .take_while(|at| *at == path || is_whole(at))
            .last()?;
        let is_fixed = self
            .files
            .protected_roots()
            .any(|top| top.starts_with(root))
            || matches!(Part::of(root), Some((_, Part::CommonDir)));
        (!is_fixed).then_some((root, rule))
    }
}
