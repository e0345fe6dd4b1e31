//! A profile as a tree of values. Text is made from it last, in one place, so that no path can be
//! read as syntax.

use std::fmt::{self, Display, Write};

use super::Error;

/// `sandbox-exec` rejects the whole profile over one longer string.
pub(super) const MAX_STRING: usize = 1024;
/// The profile is an argument, and shares 1 MiB with the command and its environment.
const MAX_TEXT: usize = 512 << 10;

/// What a filter takes beyond its text, at the least: ` (regex "")`.
pub(super) const MIN_FILTER: usize = 11;

/// Refuses a profile that will have at least `bytes`. Asking early saves building a huge one.
pub(super) fn fits(bytes: usize) -> Result<(), Error> {
    let problem = "the rules make a Seatbelt profile of more than 512 KiB; name folders or \
                   patterns in place of single files";
    (bytes <= MAX_TEXT)
        .then_some(())
        .ok_or_else(|| Error(problem.to_owned()))
}

/// What an operation must be about for a rule to match.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Filter {
    /// `(NAME "TEXT")`.
    Text(&'static str, String),
    /// `(NAME WORDS)`, with words from our own code.
    Words(&'static str, &'static str),
    /// `(END ip "HOST:PORT")`.
    Ip(&'static str, String),
    All(Vec<Filter>),
    Any(Vec<Filter>),
    Not(Box<Filter>),
}

impl Filter {
    pub fn literal(path: impl Into<String>) -> Self {
        Self::Text("literal", path.into())
    }

    /// A path and all that is beneath it.
    pub fn subpath(path: impl Into<String>) -> Self {
        Self::Text("subpath", path.into())
    }

    pub fn regex(pattern: impl Into<String>) -> Self {
        Self::Text("regex", pattern.into())
    }

    /// What this matches and none of `exceptions` does.
    pub fn except(self, exceptions: impl IntoIterator<Item = Self>) -> Self {
        let negated = exceptions.into_iter().map(|one| Self::Not(Box::new(one)));
        let mut all: Vec<_> = std::iter::once(self).chain(negated).collect();
        match all.len() {
            1 => all.remove(0),
            _ => Self::All(all),
        }
    }

    fn check(&self) -> Result<(), Error> {
        match self {
            Self::Text(_, text) if Quoted(text).to_string().len() > MAX_STRING => {
                let start: String = text.chars().take(80).collect();
                Err(Error(format!(
                    "the rule that starts {start:?} is longer than the {MAX_STRING} bytes that \
                     Seatbelt takes; shorten it or name a parent folder"
                )))
            }
            Self::Not(inner) => inner.check(),
            Self::All(parts) | Self::Any(parts) => parts.iter().try_for_each(Self::check),
            _ => Ok(()),
        }
    }
}

impl Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut list = |name: &str, parts: &[Self]| {
            write!(f, "({name}")?;
            parts.iter().try_for_each(|part| write!(f, " {part}"))?;
            f.write_char(')')
        };
        match self {
            Self::All(parts) => list("require-all", parts),
            Self::Any(parts) => list("require-any", parts),
            Self::Not(part) => write!(f, "(require-not {part})"),
            Self::Text(name, text) => write!(f, "({name} {})", Quoted(text)),
            Self::Words(name, words) => write!(f, "({name} {words})"),
            Self::Ip(end, address) => write!(f, "({end} ip {})", Quoted(address)),
        }
    }
}

#[derive(Clone, Debug)]
enum Item {
    Comment(&'static str),
    ProfileRule(ProfileRule),
    /// A rule about an operation that older systems do not know, and so would reject.
    WhereKnown(ProfileRule),
}

#[derive(Clone, Debug)]
struct ProfileRule {
    allows: bool,
    operations: &'static str,
    /// Any of them matches. With none, the rule matches everything.
    filters: Vec<Filter>,
}

/// A Seatbelt profile. Displaying it gives the text for `sandbox-exec -p`.
#[derive(Clone, Debug)]
pub struct Profile {
    /// Marks each refusal in the system's log.
    tag: String,
    items: Vec<Item>,
}

impl Profile {
    pub(super) fn new(tag: &str) -> Self {
        Self {
            tag: tag.to_owned(),
            items: Vec::new(),
        }
    }

    pub(super) fn comment(&mut self, text: &'static str) {
        self.items.push(Item::Comment(text));
    }

    pub(super) fn allow_all(&mut self, operations: &'static str) {
        self.items
            .push(Item::ProfileRule(ProfileRule::bare(true, operations)));
    }

    pub(super) fn deny_all(&mut self, operations: &'static str) {
        self.items
            .push(Item::ProfileRule(ProfileRule::bare(false, operations)));
    }

    /// Adds nothing for an empty list, which Seatbelt would read as "everything".
    pub(super) fn allow(
        &mut self,
        operations: &'static str,
        filters: impl IntoIterator<Item = Filter>,
    ) {
        let rule = ProfileRule::filtered(true, operations, filters);
        self.items.extend(rule.map(Item::ProfileRule));
    }

    pub(super) fn deny(
        &mut self,
        operations: &'static str,
        filters: impl IntoIterator<Item = Filter>,
    ) {
        let rule = ProfileRule::filtered(false, operations, filters);
        self.items.extend(rule.map(Item::ProfileRule));
    }

    pub(super) fn deny_where_known(&mut self, operation: &'static str, filter: Filter) {
        let rule = ProfileRule::filtered(false, operation, [filter]);
        self.items.extend(rule.map(Item::WhereKnown));
    }

    pub(super) fn checked(self) -> Result<Self, Error> {
        for item in &self.items {
            if let Item::ProfileRule(rule) | Item::WhereKnown(rule) = item {
                rule.filters.iter().try_for_each(Filter::check)?;
            }
        }
        fits(self.to_string().len())?;
        Ok(self)
    }

    fn write_rule(&self, f: &mut fmt::Formatter<'_>, rule: &ProfileRule) -> fmt::Result {
        let effect = if rule.allows { "allow" } else { "deny" };
        let gap = if rule.filters.len() > 1 { "\n  " } else { " " };
        write!(f, "({effect} {}", rule.operations)?;
        for filter in &rule.filters {
            write!(f, "{gap}{filter}")?;
        }
        if !rule.allows {
            write!(f, "{gap}(with message {})", Quoted(&self.tag))?;
        }
        f.write_char(')')
    }
}

impl ProfileRule {
    fn bare(allows: bool, operations: &'static str) -> Self {
        Self {
            allows,
            operations,
            filters: Vec::new(),
        }
    }

    fn filtered(
        allows: bool,
        operations: &'static str,
        filters: impl IntoIterator<Item = Filter>,
    ) -> Option<Self> {
        let mut seen = std::collections::HashSet::new();
        let fresh = filters
            .into_iter()
            .filter(|one| seen.insert(one.to_string()));
        let filters: Vec<_> = fresh.collect();
        (!filters.is_empty()).then_some(Self {
            allows,
            operations,
            filters,
        })
    }
}

impl Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(version 1)\n")?;
        for item in &self.items {
            match item {
                Item::Comment(text) => write!(f, "\n; {text}")?,
                Item::ProfileRule(rule) => self.write_rule(f, rule)?,
                Item::WhereKnown(rule) => {
                    write!(f, "(if (defined? '{}) ", rule.operations)?;
                    self.write_rule(f, rule)?;
                    f.write_char(')')?;
                }
            }
            f.write_char('\n')?;
        }
        Ok(())
    }
}

/// A string of Seatbelt's Scheme.
struct Quoted<'a>(&'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for c in self.0.chars() {
            match c {
                '"' | '\\' => write!(f, "\\{c}")?,
                _ if c.is_ascii_control() => write!(f, "\\x{:02x}", u32::from(c))?,
                _ => f.write_char(c)?,
            }
        }
        f.write_char('"')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_list_makes_no_rule() {
        let mut profile = Profile::new("t");
        profile.allow("file-write*", []);
        assert_eq!(profile.to_string(), "(version 1)\n");
    }

    #[test]
    fn a_path_cannot_end_its_string() {
        assert_eq!(
            Filter::literal("/a\\\")) (allow default)\n").to_string(),
            r#"(literal "/a\\\")) (allow default)\x0a")"#
        );
    }

    #[test]
    fn a_string_that_seatbelt_would_reject_is_refused_by_name() {
        let of_length = |length| {
            let mut profile = Profile::new("t");
            let long = Filter::subpath("/".repeat(length));
            profile.deny("file-read*", [Filter::subpath("/").except([long])]);
            profile.checked()
        };
        assert!(of_length(1000).is_ok());
        assert!(of_length(1100).unwrap_err().0.contains("1024 bytes"));
    }
}
