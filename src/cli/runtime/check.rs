//! `check`: the settings as they will be enforced.

use std::path::Path;

use anyhow::Result;
use config_translator::policy::files::{PathSet, has_wildcard, key};
use config_translator::settings::{Filesystem, PathEntry, Settings};
use srt_protocol::events::printable;

use super::source::{Loaded, Source};

/// Prints settings that mean the same from any folder: presets expanded, other spellings folded,
/// and paths resolved.
pub fn run(source: &Source) -> Result<()> {
    let Loaded {
        settings, policy, ..
    } = source.load()?;
    let mut effective = settings;
    for layer in policy.files.layers() {
        if let Some(files) = effective
            .filesystem
            .as_mut()
            .filter(|files| !files.disabled)
        {
            *files = Filesystem {
                deny_read: entries(&layer.deny_read, key::DENY_READ),
                allow_read: entries(&layer.allow_read, key::ALLOW_READ),
                allow_write: entries(&layer.allow_write, key::ALLOW_WRITE),
                deny_write: entries(&layer.deny_write, key::DENY_WRITE),
                ..files.clone()
            };
        }
        if cfg!(target_os = "linux") {
            note_weak_denials(&layer.deny_read);
        }
    }
    hide_logins(&mut effective);
    super::print(serde_json::to_string_pretty(&effective)? + "\n")
}

/// The entries that came from the list `key`.
fn entries(set: &PathSet, key: &str) -> Vec<PathEntry> {
    let literals = set
        .literals()
        .filter(|(_, rule)| rule.key == key)
        .map(|(path, _)| {
            let path = path.display().to_string();
            let literal = has_wildcard(&path);
            PathEntry { path, literal }
        });
    let globs = set
        .globs()
        .filter(|(_, rule)| rule.key == key)
        .map(|(glob, rule)| {
            // No entry can be part literal and part pattern, so that one stays as it was written.
            let written = rule
                .entry
                .as_deref()
                .filter(|_| has_wildcard(&glob.base().to_string_lossy()));
            let joined = || glob.base().join(glob.pattern()).display().to_string();
            written.map_or_else(joined, str::to_owned).into()
        });
    literals.chain(globs).collect()
}

fn note_weak_denials(denied: &PathSet) {
    let note = |paths: Vec<&Path>, text: &str| {
        let Some(first) = paths.first() else { return };
        let first = printable(&first.to_string_lossy());
        match paths.len() - 1 {
            0 => eprintln!("note: {first}: {text}"),
            others => eprintln!("note: {first} and {others} more: {text}"),
        }
    };
    let listed = || {
        denied
            .literals()
            .filter(|(_, rule)| rule.key == key::DENY_READ)
            .map(|(path, _)| path)
    };
    note(
        listed().filter(|path| path.is_file()).collect(),
        "a hidden file comes back into view if the host replaces it during a run; hiding its folder is stronger",
    );
    note(
        listed().filter(|path| !path.exists()).collect(),
        "a path that is absent at the start is not hidden if the host makes it during a run",
    );
    if denied.globs().next().is_some() {
        eprintln!(
            "note: a denyRead pattern hides what it matches at the start, and each start searches for that"
        );
    }
}

/// The output ends up in terminals and bug reports.
fn hide_logins(settings: &mut Settings) {
    let Some(parent) = &mut settings.network.parent_proxy else {
        return;
    };
    for url in [&mut parent.http, &mut parent.https].into_iter().flatten() {
        if let Some(end) = url.rfind('@') {
            let start = url[..end].find("://").map_or(0, |scheme| scheme + 3);
            url.replace_range(start..end, "***");
        }
    }
}
