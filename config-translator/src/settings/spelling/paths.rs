//! Slips in denied paths. A file may bear any name, so these are judged against the disk.

use std::io::ErrorKind;
use std::path::Path;

use percent_encoding::percent_decode_str;

use super::{Slip, common, first_variable, several};
use crate::policy::files::{has_wildcard, key};
use crate::policy::{Context, Error};
use crate::settings::validate::MAX_PATH_BYTES;
use crate::settings::{CredentialMode, Settings};

const CREDENTIALS: &str = "credentials.files";

/// Refuses a denied path that was meant for a shell.
pub(crate) fn check(settings: &Settings, context: &Context) -> Result<(), Error> {
    for files in settings.filesystem.iter().filter(|files| !files.disabled) {
        for (list, key) in [
            (&files.deny_read, key::DENY_READ),
            (&files.deny_write, key::DENY_WRITE),
            (&files.ask_read, key::ASK_READ),
            (&files.ask_write, key::ASK_WRITE),
            (&files.hold, key::HOLD),
        ] {
            for entry in list.iter().filter(|entry| !entry.literal) {
                if let Some(advice) = advice(&entry.path, context) {
                    let otherwise =
                        r#"For a file of that very name, write {"path": …, "literal": true}"#;
                    return Err(Error::new(
                        key,
                        &entry.path,
                        format!("{advice}. {otherwise}"),
                    ));
                }
            }
        }
    }
    for file in &settings.credentials.files {
        let path = &file.path;
        if let Some(advice) = advice(path, context) {
            return Err(Error::new(CREDENTIALS, path, advice));
        }
        if file.mode == CredentialMode::Mask && has_wildcard(path) && !exists(path, context) {
            let problem = r#"a pattern cannot be masked; name each file, or use the mode "deny""#;
            return Err(Error::new(CREDENTIALS, path, problem));
        }
    }
    Ok(())
}

fn advice(entry: &str, context: &Context) -> Option<String> {
    // The policy refuses it.
    if entry.len() > MAX_PATH_BYTES {
        return None;
    }
    let find = |entry: &str| find(entry, context);
    let slip = find(entry)?.settled(find);
    // What exists is spelled right, and only the rest is in doubt.
    let ends = entry.rmatch_indices('/').map(|(slash, _)| slash);
    let mut ends = [entry.len()].into_iter().chain(ends);
    let real = ends.find(|&end| end > 0 && exists(&entry[..end], context));
    let is_real = real.is_some_and(|end| find(&format!(".{}", &entry[end..])).is_none());
    // A cloned repository can bring a folder named `$HOME`, which must not switch the rule off.
    let is_meant = |meant: &String| meant.starts_with(['~', '/']) && exists(meant, context);
    let is_decoy =
        || !entry.starts_with(['/']) && !entry.starts_with("~/") && slip.meant.iter().any(is_meant);
    (!is_real || is_decoy()).then(|| slip.advice())
}

/// A path that cannot be inspected may well exist.
fn exists(entry: &str, context: &Context) -> bool {
    context.anchor(entry).is_some_and(|(start, rest)| {
        let found = start.join(rest).symlink_metadata();
        found.map_or_else(
            |error| error.kind() == ErrorKind::PermissionDenied,
            |_| true,
        )
    })
}

fn find(entry: &str, context: &Context) -> Option<Slip> {
    common(entry)
        .or_else(|| foreign(entry))
        .or_else(|| listed(entry, context))
        .or_else(|| variable(entry))
        .or_else(|| backslash(entry))
        .or_else(|| tilde(entry, context.home.as_deref()))
}

/// The notations of URLs, Windows, agents' permission rules and richer globs.
fn foreign(entry: &str) -> Option<Slip> {
    if let Some(rest) = entry.strip_prefix("file:") {
        let rest = rest.strip_prefix("//").unwrap_or(rest);
        let path = percent_decode_str(rest.strip_prefix("localhost").unwrap_or(rest));
        return Some(Slip::new("a path is not a URL", [path.decode_utf8_lossy()]));
    }
    if let Some(("Read" | "Edit" | "Write", rest)) = entry.split_once('(') {
        let meant = rest.strip_suffix(')')?;
        return Some(Slip::new("an entry is a bare path", [meant]));
    }
    if matches!(entry.as_bytes(), [drive, b':', b'/' | b'\\', ..] if drive.is_ascii_uppercase()) {
        return Some(Slip::unclear(
            "there are no drives; start the path with / or ~/",
        ));
    }
    let extended = ["@(", "!(", "+(", "/?(", "[[:"]
        .iter()
        .any(|sign| entry.contains(sign));
    let alternatives = entry.contains('(') && entry.contains('|');
    (extended || alternatives || entry.starts_with('^')).then(|| {
        Slip::unclear("the only wildcards are *, **, ? and [a-z]; write one entry for each choice")
    })
}

fn listed(entry: &str, context: &Context) -> Option<Slip> {
    let starts_path = |text: &str| {
        let starts = ["~", "/", ".", "$", "**/"];
        starts.iter().any(|start| text.starts_with(start))
    };
    if entry.contains(" #") && !entry.contains(['/']) || entry.contains(" # ") {
        let meant = entry.split(" #").next();
        return Some(Slip::new("an entry holds no comment", meant));
    }
    several(entry, |before, c, after| match c {
        ',' | ';' | '|' | '\n' | '\r' | '\t' => true,
        ':' => starts_path(after),
        // Names such as `Application Support` and `Screenshot *.png` are one path.
        ' ' if !before.ends_with('\\') => {
            starts_path(after)
                || (before.contains("*.") && after.starts_with('*'))
                || (exists(before, context) && exists(after, context))
        }
        _ => false,
    })
}

fn variable(entry: &str) -> Option<Slip> {
    let (before, name, after) = first_variable(entry)?;
    let start = match name {
        _ if !before.is_empty() => None,
        "HOME" | "USERPROFILE" | "userHome" | "env:HOME" => Some("~"),
        "PWD" | "pwd" | "CD" | "workspaceFolder" => Some("."),
        _ => None,
    };
    Some(match start {
        Some(start) => Slip::new("variables are not expanded", [format!("{start}{after}")]),
        None => Slip::unclear(
            "variables are not expanded; write the path out, with ~ for the home folder",
        ),
    })
}

fn backslash(entry: &str) -> Option<Slip> {
    let (before, after) = entry.split_once('\\')?;
    let meant = match after.chars().next() {
        Some(c @ ('*' | '?' | '[')) => format!("{before}[{c}]{}", &after[1..]),
        Some(c) if " ()]&'!#~".contains(c) => format!("{before}{after}"),
        // As in `.*\.pem`.
        Some('.') if before.is_empty() || before.ends_with(".*") => {
            let cause = "an entry is a glob, not a regular expression; write it as in **/*.pem";
            return Some(Slip::unclear(cause));
        }
        _ => entry.replace('\\', "/"),
    };
    Some(Slip::new(
        "a backslash neither escapes nor separates",
        [meant],
    ))
}

fn tilde(entry: &str, home: Option<&Path>) -> Option<Slip> {
    const CAUSE: &str = "only a leading ~/ stands for the home folder";
    if let Some((_, rest)) = entry.split_once("/~/") {
        return Some(Slip::new(CAUSE, [format!("~/{rest}")]));
    }
    let rest = entry.strip_prefix('~')?;
    let (user, tail) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    match user.chars().next()? {
        '.' => Some(Slip::new(CAUSE, [format!("~/{rest}")])),
        // Editors' backups and lock files: `~*`, `~$*`.
        '*' | '?' | '[' | '$' => None,
        _ if home.is_some_and(|home| home.ends_with(user)) => {
            Some(Slip::new(CAUSE, [format!("~{tail}")]))
        }
        _ => Some(Slip::unclear(
            "~user is not expanded; write ~/ for your own home folder, or else the absolute path",
        )),
    }
}
