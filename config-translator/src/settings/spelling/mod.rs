//! Spellings that mean something to a shell or another tool, and nothing here. A denial that is
//! written in one would match nothing, so it is refused with the spelling that works.

pub(crate) mod names;
pub(crate) mod paths;

use super::shortened;

const QUOTES: [char; 7] = ['"', '\'', '`', '“', '”', '‘', '’'];
/// How many entries a message spells out.
const MAX_SHOWN: usize = 8;

/// What is wrong with an entry.
struct Slip {
    cause: &'static str,
    /// The entries that were meant, if that can be told.
    meant: Vec<String>,
}

impl Slip {
    fn new(cause: &'static str, meant: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let meant = meant.into_iter().map(Into::into);
        Self {
            cause,
            meant: meant.filter(|entry: &String| !entry.is_empty()).collect(),
        }
    }

    fn unclear(cause: &'static str) -> Self {
        Self::new(cause, None::<String>)
    }

    /// Corrects the correction until `find` accepts it, since one entry may hold several slips.
    fn settled(mut self, find: impl Fn(&str) -> Option<Self>) -> Self {
        for _ in 0..8 {
            let mut next = Vec::new();
            for entry in self.meant.iter().take(MAX_SHOWN + 1) {
                match find(entry) {
                    Some(slip) if slip.meant.is_empty() => return slip,
                    Some(slip) => next.extend(slip.meant),
                    None => next.push(entry.clone()),
                }
            }
            self.meant = next;
        }
        self
    }

    fn advice(&self) -> String {
        if self.meant.is_empty() {
            return self.cause.to_owned();
        }
        format!("{}; write {}", self.cause, listed(&self.meant))
    }
}

/// The first few of `entries`, as they would stand in a JSON list.
pub(crate) fn listed(entries: &[impl AsRef<str>]) -> String {
    let quoted = |entry: &_| format!("{:?}", shortened(AsRef::as_ref(entry)));
    let mut shown: Vec<_> = entries.iter().take(MAX_SHOWN).map(quoted).collect();
    shown.extend((entries.len() > MAX_SHOWN).then(|| "…".to_owned()));
    shown.join(", ")
}

/// The slips that look the same in every list.
fn common(entry: &str) -> Option<Slip> {
    let invisible = |c| matches!(c, '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}');
    if entry.trim() != entry {
        return Some(Slip::new("it starts or ends with a blank", [entry.trim()]));
    }
    if entry.contains(invisible) || entry.contains('\u{a0}') {
        let meant = entry.replace(invisible, "").replace('\u{a0}', " ");
        return Some(Slip::new("it holds an invisible character", [meant]));
    }
    if entry.split('/').any(|name| name.starts_with(QUOTES)) || entry.ends_with('"') {
        let meant = entry.replace(QUOTES, "");
        return Some(Slip::new("quotes are not removed", [meant]));
    }
    if entry.starts_with('!') {
        return Some(Slip::unclear(
            r#""!" makes no exception; name only what is denied, and put exceptions in allowRead or unless"#,
        ));
    }
    let (before, rest) = entry.split_once('{')?;
    let (choices, after) = rest.split_once('}')?;
    if before.ends_with('$') {
        return None;
    }
    if !choices.contains(',') || choices.contains('{') {
        return Some(Slip::unclear(
            "braces are not expanded; write each entry out, or use *",
        ));
    }
    let choices = choices.split(',').take(MAX_SHOWN + 1);
    let meant = choices.map(|choice| format!("{before}{}{after}", choice.trim()));
    Some(Slip::new("braces are not expanded", meant))
}

/// Splits `entry` at each character that `separates` what is before it from what is after it.
/// Inside a bracket expression none does.
fn several(entry: &str, separates: impl Fn(&str, char, &str) -> bool) -> Option<Slip> {
    let (mut pieces, mut start, mut bracketed) = (Vec::new(), 0, false);
    for (at, c) in entry.char_indices() {
        bracketed = c == '[' || (bracketed && c != ']');
        let end = at + c.len_utf8();
        if !bracketed && separates(&entry[start..at], c, &entry[end..]) {
            pieces.push(entry[start..at].trim());
            start = end;
        }
    }
    if pieces.is_empty() {
        return None;
    }
    pieces.push(entry[start..].trim());
    Some(Slip::new("an entry names one thing", pieces))
}

/// The first `$NAME`, `${NAME}`, `$(NAME)`, `$env:NAME` or `%NAME%`: what precedes it, its name,
/// and what follows.
fn first_variable(entry: &str) -> Option<(&str, &str, &str)> {
    let in_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    entry.match_indices(['$', '%']).find_map(|(at, sign)| {
        let rest = &entry[at + 1..];
        let (name, after) = match (sign, rest.chars().next()?) {
            ("$", '{') => rest[1..].split_once('}')?,
            ("$", '(') => rest[1..].split_once(')')?,
            (_, first) if first.is_ascii_digit() || !in_name(first) => return None,
            _ => {
                let rest = rest.strip_prefix("env:").unwrap_or(rest);
                let (name, after) = rest.split_at(rest.find(|c| !in_name(c)).unwrap_or(rest.len()));
                match sign {
                    // Two characters between percent signs are a URL's escape.
                    "%" => (name, after.strip_prefix('%').filter(|_| name.len() > 2)?),
                    _ => (name, after),
                }
            }
        };
        Some((&entry[..at], name, after))
    })
}
