//! Finding where an entry of the settings lies on this filesystem.

use std::path::{Path, PathBuf};

use super::glob::{Glob, has_wildcard};
use super::resolve::{Resolved, resolve};
use super::set::PathSet;
use crate::policy::{Context, Error, Rule};
use crate::settings::PathEntry;

/// `PATH_MAX`.
const MAX_ENTRY_BYTES: usize = 4096;
const MAX_PATTERN_BYTES: usize = 512;

/// An entry with its symlinks followed as far as its first wildcard.
#[derive(Clone, Debug)]
pub(super) struct Placed {
    /// Absolute, with its symlinks still in it.
    pub written: PathBuf,
    pub at: Resolved,
    pub pattern: Option<String>,
    pub rule: Rule,
}

pub(super) fn place(
    entry: &PathEntry,
    key: &'static str,
    context: &Context,
) -> Result<Vec<Placed>, Error> {
    let fault = |problem: &str| Error::new(key, &entry.path, problem);
    if entry.path.len() > MAX_ENTRY_BYTES || entry.path.contains('\0') {
        return Err(fault("a path has at most 4096 bytes, and none is NUL"));
    }
    let (start, mut rest) = context
        .anchor(&entry.path)
        .ok_or_else(|| fault("HOME is not set, so ~ means nothing"))?;
    let placed = |path: &str, pattern: Option<&str>| Placed {
        pattern: pattern.map(str::to_owned),
        ..Placed::literal(&start.join(path), Rule::entry(key, entry.path.as_str()))
    };
    if !entry.literal {
        // A rule covers what is inside its path anyway.
        rest = if rest == "**" {
            ""
        } else {
            rest.trim_end_matches("/**")
        };
    }
    let names: Vec<&str> = rest
        .split('/')
        .filter(|name| !matches!(*name, "" | "."))
        .collect();
    let first = names
        .iter()
        .position(|name| !entry.literal && has_wildcard(name));
    let Some((base, pattern)) = first.map(|first| names.split_at(first)) else {
        return Ok(vec![placed(rest, None)]);
    };
    if pattern.contains(&"..") || pattern.join("/").len() > MAX_PATTERN_BYTES {
        return Err(fault(
            "after its first wildcard a pattern has at most 512 bytes, and no \"..\"",
        ));
    }
    let mut all = vec![placed(&base.join("/"), Some(&pattern.join("/")))];
    // Whoever writes `app/[id]` for a folder of that name means that folder.
    let bracketed = names
        .iter()
        .rposition(|name| name.contains('[') && !name.contains(['*', '?']));
    if let Some((base, pattern)) = bracketed.map(|last| names.split_at(last + 1))
        && start.join(base.join("/")).symlink_metadata().is_ok()
    {
        let pattern = pattern.join("/");
        all.push(match has_wildcard(&pattern) {
            true => placed(&base.join("/"), Some(&pattern)),
            false => placed(rest, None),
        });
    }
    Ok(all)
}

pub(super) fn place_all(
    entries: &[PathEntry],
    key: &'static str,
    context: &Context,
) -> Result<Vec<Placed>, Error> {
    let mut all = Vec::new();
    for entry in entries {
        all.extend(place(entry, key, context)?);
    }
    Ok(all)
}

impl Placed {
    pub fn literal(path: &Path, rule: Rule) -> Self {
        Self {
            written: path.to_owned(),
            at: resolve(path),
            pattern: None,
            rule,
        }
    }

    /// Follows its symlinks as they are now.
    pub fn resolve_again(&mut self) {
        self.at = resolve(&self.written);
    }

    pub fn is_same_entry(&self, other: &Self) -> bool {
        (&self.written, &self.pattern) == (&other.written, &other.pattern)
    }

    pub fn add_to(&self, set: &mut PathSet) {
        let (path, rule) = (self.at.path.clone(), self.rule.clone());
        match &self.pattern {
            Some(pattern) => set.insert_glob(Glob::new(path, pattern), rule),
            None => set.insert(path, rule),
        }
    }
}
