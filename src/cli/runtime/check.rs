//! `check`: the settings as they will be enforced.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use config_translator::policy::files::{FilePolicy, PathSet, has_wildcard, key};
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
                ask_read: entries(&layer.deny_read, key::ASK_READ),
                ..files.clone()
            };
        }
    }
    if cfg!(target_os = "linux") {
        note_weak_denials(&policy.files);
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

/// A folder that can be written cannot be a mirror, so there a mask follows the host's change.
fn note_weak_denials(files: &FilePolicy) {
    let is_open = |folder: &Path| {
        let inside = folder.join("srt-check");
        !files.is_private(folder) && files.may_change(&inside, &|_| false).allowed
    };
    let patterns = files.pattern_bases();
    let folders = files.concealed().filter_map(Path::parent).chain(patterns);
    for folder in folders
        .filter(|folder| is_open(folder))
        .collect::<BTreeSet<_>>()
    {
        eprintln!(
            "note: {} can be written, so a secret that the host makes or replaces there during a run is in view for an instant; one outside the write roots never is",
            printable(&folder.to_string_lossy())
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
