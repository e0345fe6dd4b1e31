//! Path patterns: `*`, `?`, `[a-z]` and `**`.
//!
//! Beyond matching, the guard has to know whether anything beneath a folder could match, and
//! Seatbelt needs the pattern as a regular expression. So a pattern runs as a small automaton, in
//! time that is linear in the path.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq, Eq)]
enum Token {
    Char(char),
    /// `?`, or a bracket expression. Neither matches a slash.
    Class {
        negated: bool,
        ranges: Vec<(char, char)>,
    },
    /// `*`
    Name,
    /// `**` next to other text.
    Anything,
    /// Stands before `Anything` and a slash, which may both be skipped: `**/`.
    Folders,
}

/// A pattern beneath a folder whose own name has no wildcards. It covers what it matches and
/// everything inside that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob {
    base: PathBuf,
    source: String,
    tokens: Vec<Token>,
    /// Text that every match holds. Looking for it first rules out most paths.
    needle: String,
}

/// Whether `text` has a wildcard. A bracket that never closes is an ordinary character.
pub fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '[']) && parse(text).iter().any(|t| !matches!(t, Token::Char(_)))
}

impl Glob {
    /// `pattern` is relative to `base`.
    pub fn new(base: PathBuf, pattern: &str) -> Self {
        let tokens = parse(pattern);
        let text = |token: &Token| match token {
            Token::Char(c) if *c != '/' => *c,
            _ => '\0',
        };
        let texts: String = tokens.iter().map(text).collect();
        let needle = texts.split('\0').max_by_key(|run| run.len());
        Self {
            needle: needle.unwrap_or_default().to_owned(),
            source: pattern.to_owned(),
            base,
            tokens,
        }
    }

    /// The folder that every match lies beneath.
    pub fn base(&self) -> &Path {
        &self.base
    }

    /// The part beneath [`Self::base`].
    pub fn pattern(&self) -> &str {
        &self.source
    }

    pub(super) fn needle(&self) -> &str {
        &self.needle
    }

    /// The number of components in the longest of `path` and its ancestors that matches.
    pub fn deepest(&self, path: &Path) -> Option<usize> {
        let rest = self.beneath(path).filter(|rest| self.may_occur_in(rest))?;
        let mut states = self.start();
        let mut deepest = None;
        for (index, name) in rest.split('/').enumerate() {
            states = name.chars().fold(states, |states, c| self.step(&states, c));
            if states.contains(&self.tokens.len()) {
                deepest = Some(self.base.components().count() + index + 1);
            }
            states = self.step(&states, '/');
        }
        deepest
    }

    /// A quick test that a relative path passes whenever it matches.
    pub fn may_occur_in(&self, text: &str) -> bool {
        text.contains(&self.needle)
    }

    /// Whether something beneath `folder` could match.
    pub fn reaches_beneath(&self, folder: &Path) -> bool {
        self.base.starts_with(folder) || !self.inside(folder).is_empty()
    }

    /// Whether the pattern spells out a step through `folder`, rather than crossing it by `**`.
    pub fn passes_through(&self, folder: &Path) -> bool {
        let after_name = |&state: &usize| match self.tokens[..state] {
            [.., Token::Folders, _, _] => false,
            [.., Token::Char('/')] => true,
            _ => false,
        };
        self.base.starts_with(folder) || self.inside(folder).iter().any(after_name)
    }

    /// A POSIX extended expression for the part beneath [`Self::base`], without anchors.
    pub fn to_regex(&self) -> String {
        self.regex_from(0)
    }

    /// A folder and an expression for the matches that lie strictly beneath `folder`, if any can.
    pub fn regex_beneath<'a>(&'a self, folder: &'a Path) -> Option<(&'a Path, String)> {
        if self.base.starts_with(folder) {
            return Some((&self.base, self.to_regex()));
        }
        let rests = self
            .inside(folder)
            .into_iter()
            .map(|state| self.regex_from(state));
        let rests: Vec<_> = rests
            .filter(|rest| !rest.is_empty() && !rest.starts_with('/'))
            .collect();
        (!rests.is_empty()).then(|| (folder, format!("({})", rests.join("|"))))
    }

    fn regex_from(&self, state: usize) -> String {
        let mut regex = String::new();
        let mut tokens = self.tokens[state..].iter();
        while let Some(token) = tokens.next() {
            match token {
                Token::Char(c) if r"\.^$|?*+()[]{}".contains(*c) => regex.extend(['\\', *c]),
                Token::Char(c) => regex.push(*c),
                Token::Name => regex.push_str("[^/]*"),
                Token::Anything => regex.push_str(".*"),
                Token::Folders => {
                    regex.push_str("(.*/)?");
                    tokens.nth(1);
                }
                Token::Class { negated, ranges } => {
                    regex.push_str(if *negated { "[^/" } else { "[" });
                    for &(low, high) in ranges {
                        regex.push(low);
                        regex.extend((low != high).then_some(['-', high]).into_iter().flatten());
                    }
                    regex.push(']');
                }
            }
        }
        regex
    }

    fn beneath<'a>(&self, path: &'a Path) -> Option<Cow<'a, str>> {
        let rest = path.strip_prefix(&self.base).ok()?.to_string_lossy();
        (!rest.is_empty()).then_some(rest)
    }

    /// The states in which a name inside `folder` would be read.
    fn inside(&self, folder: &Path) -> Vec<usize> {
        let Some(rest) = self.beneath(folder) else {
            return Vec::new();
        };
        let text = rest.chars().chain(['/']);
        text.fold(self.start(), |states, c| self.step(&states, c))
    }

    fn start(&self) -> Vec<usize> {
        let mut states = Vec::new();
        self.enter(0, &mut states);
        states
    }

    fn enter(&self, state: usize, states: &mut Vec<usize>) {
        if states.contains(&state) {
            return;
        }
        states.push(state);
        match self.tokens.get(state) {
            Some(Token::Name | Token::Anything) => self.enter(state + 1, states),
            Some(Token::Folders) => {
                self.enter(state + 1, states);
                self.enter(state + 3, states);
            }
            _ => {}
        }
    }

    fn step(&self, states: &[usize], c: char) -> Vec<usize> {
        let within =
            |ranges: &[(char, char)]| ranges.iter().any(|&(low, high)| low <= c && c <= high);
        let mut next = Vec::with_capacity(states.len() + 2);
        for &state in states {
            match self.tokens.get(state) {
                Some(Token::Char(own)) if *own == c => self.enter(state + 1, &mut next),
                Some(Token::Class { negated, ranges })
                    if c != '/' && within(ranges) != *negated =>
                {
                    self.enter(state + 1, &mut next);
                }
                Some(Token::Name) if c != '/' => self.enter(state, &mut next),
                Some(Token::Anything) => self.enter(state, &mut next),
                _ => {}
            }
        }
        next
    }
}

fn parse(pattern: &str) -> Vec<Token> {
    let mut tokens = Vec::new();
    let mut rest = pattern;
    while let Some(c) = rest.chars().next() {
        let starts_name = matches!(tokens.last(), None | Some(Token::Char('/')));
        let after = &rest[c.len_utf8()..];
        let (token, after) = match c {
            '*' if after.starts_with('*') => {
                let after = after.trim_start_matches('*');
                if starts_name && after.starts_with('/') {
                    tokens.push(Token::Folders);
                }
                (Token::Anything, after)
            }
            '*' => (Token::Name, after),
            '?' => (
                Token::Class {
                    negated: true,
                    ranges: Vec::new(),
                },
                after,
            ),
            '[' => class(after).unwrap_or((Token::Char('['), after)),
            c => (Token::Char(c), after),
        };
        tokens.push(token);
        rest = after;
    }
    tokens
}

/// Reads what follows a `[`. Members that dialects of regular expressions read differently make
/// the brackets ordinary text.
fn class(text: &str) -> Option<(Token, &str)> {
    let (body, after) = text.split_once(']')?;
    let members = body.strip_prefix(['!', '^']).unwrap_or(body);
    let ranges = class_ranges(members);
    let sound = |&(low, high): &(char, char)| low <= high && !(low..=high).contains(&'/');
    let usable = !ranges.is_empty() && ranges.iter().all(sound) && !members.contains(['[', '\\']);
    let negated = members.len() < body.len();
    let ranges = unambiguous(ranges, negated);
    usable.then_some((Token::Class { negated, ranges }, after))
}

/// The first and last character of each range between brackets. A single one is both.
pub(crate) fn class_ranges(members: &str) -> Vec<(char, char)> {
    let chars: Vec<char> = members.chars().collect();
    let mut ranges = Vec::new();
    let mut rest = &chars[..];
    while let [low, tail @ ..] = rest {
        let (high, tail) = match tail {
            ['-', high, tail @ ..] => (high, tail),
            _ => (low, tail),
        };
        ranges.push((*low, *high));
        rest = tail;
    }
    ranges
}

/// The same members, in an order that a regular expression reads alike. There a hyphen is a member
/// only when it stands alone at one end, and a caret is none at the start.
fn unambiguous(mut ranges: Vec<(char, char)>, negated: bool) -> Vec<(char, char)> {
    let has_hyphen = ranges.iter().any(|&(low, high)| low == '-' || high == '-');
    ranges.retain(|&range| range != ('-', '-'));
    for (low, high) in &mut ranges {
        // Its neighbours.
        *low = if *low == '-' { '.' } else { *low };
        *high = if *high == '-' { ',' } else { *high };
    }
    if has_hyphen {
        let before_caret = !negated && ranges.first().is_some_and(|range| range.0 == '^');
        ranges.insert(if before_caret { 0 } else { ranges.len() }, ('-', '-'));
    }
    ranges
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn glob(pattern: &str) -> Glob {
        Glob::new("/w".into(), pattern)
    }

    #[test]
    fn a_pattern_covers_its_matches_and_what_is_inside_them() {
        for (pattern, path, expected) in [
            ("*.key", "/w/a.key", Some(3)),
            ("*.key", "/w/a.key/inner", Some(3)),
            ("*.key", "/w/sub/a.key", None),
            ("*.key", "/work/a.key", None),
            ("*", "/w", None),
            ("**/.env", "/w/.env", Some(3)),
            ("**/.env", "/w/a/b/.env", Some(5)),
            ("**/.env", "/w/a/b.env", None),
            ("a/**/b", "/w/a/b", Some(4)),
            ("**.pem", "/w/a/b.pem", Some(4)),
            ("?[a-c][!x]", "/w/éby", Some(3)),
            ("?[a-c][!x]", "/w/ébx", None),
            ("[*", "/w/[id", Some(3)),
        ] {
            assert_eq!(
                glob(pattern).deepest(Path::new(path)),
                expected,
                "{pattern} on {path}"
            );
        }
    }

    #[test]
    fn only_a_spelled_out_folder_is_passed_through() {
        let glob = glob("**/.github/workflows");
        assert!(glob.passes_through(Path::new("/w/a/.github")));
        assert!(!glob.passes_through(Path::new("/w/a")));
        assert!(glob.reaches_beneath(Path::new("/w/a")));
        assert!(!glob.reaches_beneath(Path::new("/x")));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::with_cases(2000)
        })]

        #[test]
        fn the_expression_agrees_with_the_automaton(
            pattern in r"([ab.é?/]|\*|\*\*|\[a-b\]|\[!a\]|\[){1,6}",
            path in r"[ab.é\[]{0,2}[ab](/[ab.é\[]{0,2}[ab]){0,3}",
        ) {
            let glob = glob(&pattern);
            let regex = regex_lite::Regex::new(&format!("^{}(/.*)?$", glob.to_regex())).unwrap();
            let matched = glob.deepest(&Path::new("/w").join(&path)).is_some();
            prop_assert_eq!(matched, regex.is_match(&path));
        }
    }
}
