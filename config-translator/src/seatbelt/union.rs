//! Many names in many folders as a few regular expressions. A compiled profile may have 65,535
//! bytes, so the folders share the names, and a common start is spelled once.

use std::collections::BTreeMap;
use std::path::Path;

use super::Error;
use super::pattern::{any_case, escape, text};
use super::tree::{Filter, MAX_STRING};

/// How much of one string the folders may take. The rest is for the names.
const FOLDERS_ROOM: usize = 500;

/// Expressions for the start of a path that together match `folders`, and all beneath `deep`.
pub(super) fn of_folders(folders: &[&Path], deep: Option<&Path>) -> Result<Vec<String>, Error> {
    let mut paths = Vec::new();
    for folder in folders {
        let parts = text(folder)?.split('/').filter(|part| !part.is_empty());
        let mut parts: Vec<_> = parts.map(|part| escape(part) + "/").collect();
        parts.extend((deep == Some(folder)).then(|| "(.*/)?".to_owned()));
        paths.push(parts);
    }
    let all = pack(paths, FOLDERS_ROOM).into_iter();
    Ok(all.map(|regex| format!("^/{regex}")).collect())
}

/// Filters that together match each of `names`, in any case, between `start` and `end`.
pub(super) fn of_names(start: &str, names: &[String], end: &str) -> Vec<Filter> {
    let parts = |name: &String| {
        let (dot, rest) = name.split_at(usize::from(name.starts_with('.')));
        let parts = [dot].into_iter().chain(rest.split_inclusive('/'));
        parts
            .filter(|part| !part.is_empty())
            .map(name_regex)
            .collect()
    };
    // Two bytes are for the quotes.
    let room = MAX_STRING.saturating_sub(quoted_length(start) + end.len() + 2);
    let all = pack(names.iter().map(parts).collect(), room).into_iter();
    all.map(|regex| Filter::regex(format!("{start}{regex}{end}")))
        .collect()
}

/// A protected name in any case.
pub(super) fn name_regex(name: &str) -> String {
    any_case(&escape(name).replace(r"\*", "[^/]*"))
}

fn quoted_length(regex: &str) -> usize {
    let extra = |byte: u8| match byte {
        b'\\' | b'"' => 1,
        _ if byte.is_ascii_control() => 3,
        _ => 0,
    };
    regex.len() + regex.bytes().map(extra).sum::<usize>()
}

/// Unions of `paths`, each within `room` unless one path alone is longer.
fn pack(mut paths: Vec<Vec<String>>, room: usize) -> Vec<String> {
    paths.sort();
    paths.dedup();
    let paths: Vec<&[String]> = paths.iter().map(Vec::as_slice).collect();
    let (mut packed, mut rest) = (Vec::new(), &paths[..]);
    while !rest.is_empty() {
        let too_many = (2..=rest.len()).find(|count| quoted_length(&union(&rest[..*count])) > room);
        let (taken, left) = rest.split_at(too_many.map_or(rest.len(), |count| count - 1));
        packed.push(union(taken));
        rest = left;
    }
    packed
}

fn union(paths: &[&[String]]) -> String {
    let mut by_first: BTreeMap<&str, Vec<&[String]>> = BTreeMap::new();
    for (first, rest) in paths.iter().filter_map(|path| path.split_first()) {
        by_first.entry(first).or_default().push(rest);
    }
    let branches = by_first.iter();
    let branches: Vec<_> = branches
        .map(|(first, rests)| format!("{first}{}", union(rests)))
        .collect();
    let is_optional = paths.iter().any(|path| path.is_empty());
    match (&branches[..], is_optional) {
        ([], _) => String::new(),
        ([only], false) => only.clone(),
        (_, false) => format!("({})", branches.join("|")),
        (_, true) => format!("({})?", branches.join("|")),
    }
}
