//! Filters for paths. A folder's name is always text, whatever characters it holds.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Error;
use super::tree::Filter;
use crate::policy::files::{PathSet, class_ranges};

/// Letters that one character stands for where case is ignored, beyond their own two forms.
const LOOKALIKES: [(&str, &str); 7] = [
    ("ss", "ß|ẞ"),
    ("st", "ﬅ|ﬆ"),
    ("ff", "ﬀ"),
    ("fi", "ﬁ"),
    ("fl", "ﬂ"),
    ("s", "ſ"),
    ("k", "\u{212a}"),
];

pub(super) fn text(path: &Path) -> Result<&str, Error> {
    let problem = || {
        Error(format!(
            "{path:?} is not UTF-8, as every path on macOS must be"
        ))
    };
    path.to_str().ok_or_else(problem)
}

pub(super) fn literal(path: &Path) -> Result<Filter, Error> {
    text(path).map(Filter::literal)
}

pub(super) fn subpath(path: &Path) -> Result<Filter, Error> {
    text(path).map(Filter::subpath)
}

/// The paths beneath `base` that `regex` matches, and all that is inside them.
pub(super) fn matching(base: &Path, regex: &str) -> Result<Filter, Error> {
    exactly(base, regex).map(|start| Filter::regex(start + "(/|$)"))
}

/// Those paths alone.
pub(super) fn matching_exactly(base: &Path, regex: &str) -> Result<Filter, Error> {
    exactly(base, regex).map(|start| Filter::regex(start + "$"))
}

fn exactly(base: &Path, regex: &str) -> Result<String, Error> {
    Ok(format!(
        "^{}/{regex}",
        escape(text(base)?.trim_end_matches('/'))
    ))
}

/// All that `set` names.
pub(super) fn covered(set: &PathSet) -> Result<Vec<Filter>, Error> {
    let literals = set.literals().map(|(path, _)| subpath(path));
    let globs = set
        .globs()
        .map(|(glob, _)| matching(glob.base(), &glob.to_regex()));
    literals.chain(globs).collect()
}

/// A denied path as it was resolved, as the disk spells it, and by way of the links into `/private`.
pub(super) fn spellings(path: &Path) -> Vec<PathBuf> {
    let short = path.strip_prefix("/private").ok();
    let short = short.filter(|rest| {
        ["etc", "tmp", "var"]
            .iter()
            .any(|top| rest.starts_with(top))
    });
    let others = [
        path.canonicalize().ok(),
        short.map(|rest| Path::new("/").join(rest)),
    ];
    let others = others.into_iter().flatten().filter(|other| other != path);
    std::iter::once(path.to_owned()).chain(others).collect()
}

pub(super) fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if r"\.^$|?*+()[]{}".contains(c) {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}

/// `regex` for a volume that ignores letter case.
pub(super) fn any_case(regex: &str) -> String {
    let mut folded = String::new();
    let mut rest = regex;
    while let Some(c) = rest.chars().next() {
        let length = match c {
            '\\' => 1 + rest[1..].chars().next().map_or(0, char::len_utf8),
            '[' => rest.find(']').map_or(rest.len(), |end| end + 1),
            _ => c.len_utf8(),
        };
        let starts = |letters: &str| {
            rest.get(..letters.len())
                .is_some_and(|start| start.eq_ignore_ascii_case(letters))
        };
        let (taken, forms) = match LOOKALIKES.iter().find(|(letters, _)| starts(letters)) {
            Some((letters, others)) if letters.len() > 1 => {
                let each: String = [&letters[..1], &letters[1..]].map(any_case).concat();
                (2, format!("({each}|{others})"))
            }
            Some((letter, other)) => (1, format!("({letter}|{}|{other})", letter.to_uppercase())),
            None if c == '[' => (length, class_in_any_case(&rest[..length])),
            None if c.is_ascii_alphabetic() => (
                1,
                format!("[{}{}]", c.to_ascii_lowercase(), c.to_ascii_uppercase()),
            ),
            None if c.is_lowercase() || c.is_uppercase() => (
                length,
                format!("({}|{})", c.to_lowercase(), c.to_uppercase()),
            ),
            None => (length, rest[..length].to_owned()),
        };
        folded.push_str(&forms);
        rest = &rest[taken..];
    }
    folded
}

/// A bracket expression, or else the other forms of its letters. A negated one stays as it is: it
/// takes the other case of what it leaves out already.
fn class_in_any_case(class: &str) -> String {
    /// No later character has a case.
    const LAST_CASED: char = '\u{1e943}';
    if class.starts_with("[^") {
        return class.to_owned();
    }
    let members: BTreeSet<String> = class_ranges(class.trim_matches(['[', ']']))
        .into_iter()
        .flat_map(|(low, high)| low..=LAST_CASED.min(high))
        .filter(|c| c.is_lowercase() || c.is_uppercase())
        .map(String::from)
        .collect();
    let mut others = BTreeSet::new();
    for letter in &members {
        let lower = letter.to_lowercase();
        let alike = LOOKALIKES.iter().filter(|(letters, _)| *letters == lower);
        others.extend(alike.map(|(_, form)| (*form).to_owned()));
        others.extend([letter.to_uppercase(), lower]);
    }
    // Seatbelt may read brackets byte by byte, so only ASCII goes between them.
    let (narrow, wide): (Vec<_>, Vec<_>) = others
        .difference(&members)
        .partition(|form| form.len() == 1);
    let mut forms = vec![class.to_owned()];
    let narrow: String = narrow.into_iter().map(String::as_str).collect();
    forms.extend((!narrow.is_empty()).then(|| format!("[{narrow}]")));
    forms.extend(wide.into_iter().cloned());
    match &forms[..] {
        [only] => only.clone(),
        _ => format!("({})", forms.join("|")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_matched_in_each_spelling_that_a_volume_takes_for_it() {
        let regex = format!("^{}$", any_case(r"\.profiles/[a-c]é"));
        let regex = regex_lite::Regex::new(&regex).unwrap();
        for name in [".profiles/aé", ".PROFILES/bÉ", ".proﬁleſ/cé"] {
            assert!(regex.is_match(name), "{name}");
        }
        for name in ["xprofiles/aé", ".profiles/dé"] {
            assert!(!regex.is_match(name), "{name}");
        }
    }

    #[test]
    fn a_bracket_expression_takes_each_case_of_its_letters_and_no_other_letter() {
        for (class, taken, left) in [
            ("[a-c]", "abcABC", "dD-"),
            ("[0-9X-]", "5xX-", "yY"),
            ("[és]", "éÉsSſ", "eE"),
            ("[Z-a]", "zZ_aA", "bB"),
            ("[^/a]", "AbB", "a/"),
        ] {
            let regex = regex_lite::Regex::new(&format!("^{}$", any_case(class))).unwrap();
            let matches = |c: char| regex.is_match(&c.to_string());
            assert!(
                taken.chars().all(matches) && !left.chars().any(matches),
                "{regex}"
            );
        }
    }

    #[test]
    fn a_path_under_private_is_denied_under_its_short_name_too() {
        let both = spellings(Path::new("/private/var/absent"));
        assert_eq!(
            both,
            ["/private/var/absent", "/var/absent"].map(PathBuf::from)
        );
        assert_eq!(spellings(Path::new("/private/various")).len(), 1);
    }
}
