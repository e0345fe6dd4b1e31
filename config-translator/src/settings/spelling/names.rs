//! Slips in the names of variables, hosts and headers, and in rules on requests.

use super::{Slip, common, first_variable, several};
use crate::settings::validate::MAX_PATH_BYTES;

const NO_VARIABLES: &str = "variables are not expanded; write the value out";

fn advice(entry: &str, find: fn(&str) -> Option<Slip>) -> Option<String> {
    if entry.len() > MAX_PATH_BYTES {
        return Some(format!("an entry has at most {MAX_PATH_BYTES} bytes"));
    }
    Some(find(entry)?.settled(find).advice())
}

fn words(entry: &str) -> Option<Slip> {
    several(entry, |_, c, _| c.is_whitespace() || ",;|".contains(c))
}

fn unescaped(entry: &str) -> Option<Slip> {
    let meant = || Slip::new("a backslash escapes nothing", [entry.replace('\\', "")]);
    entry.contains('\\').then(meant)
}

/// How to write a variable's name or glob, if it is misspelled.
pub(crate) fn variable(entry: &str) -> Option<String> {
    advice(entry, |entry| {
        let named = || {
            let (before, name, after) = first_variable(entry)?;
            let meant = format!("{before}{name}{after}");
            Some(Slip::new("a variable goes by its bare name", [meant]))
        };
        let regex = || {
            let meant = entry.trim_matches(['^', '$']).replace(".*", "*");
            let is_one = entry.starts_with(['^', '.']) || entry.ends_with('$');
            ((is_one || entry.contains("_.*")) && meant != entry)
                .then(|| Slip::new("an entry is a glob, not a regular expression", [meant]))
        };
        let slip = common(entry).or_else(named).or_else(|| words(entry));
        slip.or_else(regex).or_else(|| unescaped(entry))
    })
}

/// How to write a host that could not be read, if that can be told.
pub(crate) fn host(entry: &str) -> Option<String> {
    advice(entry, |entry| {
        let dotted = || {
            let name = entry.strip_prefix('.')?;
            let meant = [name.to_owned(), format!("*.{name}")];
            Some(Slip::new("a leading dot is no wildcard", meant))
        };
        let variable = || first_variable(entry).map(|_| Slip::unclear(NO_VARIABLES));
        let slip = common(entry).or_else(variable).or_else(|| words(entry));
        slip.or_else(|| unescaped(entry)).or_else(dotted)
    })
}

/// How to write a header's name, if it is misspelled.
pub(crate) fn header(entry: &str) -> Option<String> {
    advice(entry, |entry| {
        let valued = || {
            Some(Slip::new(
                "a header goes by its name",
                [entry.split_once(':')?.0],
            ))
        };
        let odd = || {
            let plain = |c: char| c.is_ascii_alphanumeric() || "-_.#&+^~".contains(c);
            let cause = "expected a header's whole name, with no wildcard";
            (!entry.chars().all(plain)).then(|| Slip::unclear(cause))
        };
        let slip = common(entry).or_else(valued).or_else(|| words(entry));
        slip.or_else(odd)
    })
}

/// How to write a denied `host/path`, if it is misspelled. Percent escapes spell any character.
pub(crate) fn request(entry: &str) -> Option<String> {
    advice(entry, |entry| {
        let variable = || {
            // Paths such as OData's `$metadata` are real.
            let (_, name, _) = first_variable(entry)?;
            (entry.contains("${") || !name.contains(char::is_lowercase))
                .then(|| Slip::unclear(NO_VARIABLES))
        };
        let placeholder = || {
            let mut names = entry.split('/').skip(1);
            let cause = "a path has no placeholders; write * for any segment";
            (names.any(|name| name.starts_with([':', '<']))).then(|| Slip::unclear(cause))
        };
        let listed = || {
            several(entry, |_, c, after| {
                let next = after.trim_start().split('/').next().unwrap_or_default();
                let leads_to_host = next.contains('.') && (c != ' ' || after.contains('/'));
                c.is_control() || (" ,;|".contains(c) && leads_to_host)
            })
        };
        let slip = common(entry).or_else(variable).or_else(placeholder);
        slip.or_else(listed).or_else(|| unescaped(entry))
    })
}
