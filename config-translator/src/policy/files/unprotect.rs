//! `filesystem.unprotect`: the protected names that the settings lift.

use super::catalog::{ProtectedName, fits, protected_names};
use super::key;
use super::names::{GIT_CONFIG, GIT_HOOKS};
use crate::policy::Error;

/// One entry: a name, a folder on the way to several, or one file that a wildcard stands for.
#[derive(Clone, Debug)]
pub struct Unprotected {
    /// In lower case, from the project or the home folder.
    pub path: String,
    /// It started with `~/`, so it lifts nothing in a project.
    pub home_only: bool,
}

impl Unprotected {
    pub(super) fn parse(entry: &str) -> Result<Self, Error> {
        let text = entry.trim_start_matches("./").trim_end_matches('/');
        let parsed = Self {
            path: text.trim_start_matches("~/").to_lowercase(),
            home_only: text.starts_with("~/"),
        };
        let last = parsed.path.rsplit('/').next();
        let is_git = !parsed.home_only && [GIT_HOOKS, GIT_CONFIG].contains(&parsed.path.as_str());
        if is_git || protected_names().any(|name| parsed.lifts(&name, true, last)) {
            return Ok(parsed);
        }
        // No name is longer, and comparing takes time by the length.
        let start: String = text.chars().take(80).collect();
        let names = protected_names().map(|name| name.text);
        let nearest = names
            .chain([GIT_HOOKS, GIT_CONFIG])
            .min_by_key(|name| strsim::levenshtein(name, &start));
        let problem = format!(
            "not a protected name; the nearest is {:?}, and docs/protected-names.md has all",
            nearest.unwrap_or_default()
        );
        Err(Error::new(key::UNPROTECT, entry, problem))
    }

    /// Whether this lifts `name`: all that it stands for, or else the file whose last part is `last`.
    pub(super) fn lifts(&self, name: &ProtectedName, in_home: bool, last: Option<&str>) -> bool {
        let listed = name.path().to_lowercase();
        let is_whole = listed
            .strip_prefix(&self.path)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
        let (own, listed) = (split(&self.path), split(&listed));
        let is_one = own.0 == listed.0 && last == Some(own.1) && fits(listed.1, own.1);
        (in_home || !self.home_only) && (is_whole || is_one)
    }
}

fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}
