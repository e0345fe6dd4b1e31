//! The list of protected names in `names.txt`, indexed as a tree of their parts.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

use super::names::fold;

/// One protected name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProtectedName {
    /// As rules and `unprotect` spell it: `.vscode`, or `~/.ssh/rc` for one of the home folder.
    pub text: &'static str,
    /// It is a folder.
    pub is_folder: bool,
    /// How the host comes to run it.
    pub reason: &'static str,
}

impl ProtectedName {
    /// Whether it holds only in the home folder.
    pub fn is_home(&self) -> bool {
        self.text.starts_with("~/")
    }

    /// Its path from the project or the home folder.
    pub fn path(&self) -> &'static str {
        self.text.trim_start_matches("~/")
    }
}

/// Every protected name.
pub fn protected_names() -> impl Iterator<Item = ProtectedName> {
    let lines = include_str!("names.txt").lines();
    let entries = lines.filter(|line| !line.starts_with('#'));
    entries.filter_map(|line| {
        let (text, reason) = line.split_once("  ")?;
        Some(ProtectedName {
            text: text.trim_end_matches('/'),
            is_folder: text.ends_with('/'),
            reason: reason.trim_start(),
        })
    })
}

/// The project's name that `path` ends with.
pub fn protected_name(path: &Path) -> Option<&'static str> {
    let last = path
        .as_os_str()
        .as_bytes()
        .rsplit(|byte| *byte == b'/')
        .next()?;
    LAST_PARTS.children(&fold(OsStr::from_bytes(last))).next()?;
    let path = fold(path.as_os_str());
    let mut found = None;
    for (slash, _) in path
        .rmatch_indices('/')
        .chain([(usize::MAX, "")])
        .take(*MOST_PARTS)
    {
        let tail = &path[slash.wrapping_add(1)..];
        ROOT.descend(tail, &mut |node, rest| {
            let name = node.name.filter(|name| rest.is_empty() && !name.is_home());
            found = found.or(name.map(|name| name.text));
        });
    }
    found
}

/// What the project's names end with. Nearly every path ends otherwise.
static LAST_PARTS: LazyLock<NameNode> = LazyLock::new(|| {
    let mut parts = NameNode::default();
    for name in protected_names().filter(|name| !name.is_home()) {
        parts.add(name.path().rsplit('/').next().unwrap_or_default());
    }
    parts
});

static MOST_PARTS: LazyLock<usize> = LazyLock::new(|| {
    let names = protected_names().filter(|name| !name.is_home());
    names
        .map(|name| name.path().split('/').count())
        .max()
        .unwrap_or(0)
});

/// Built on first use, so a command that changes nothing does not pay for it.
pub(super) static ROOT: LazyLock<NameNode> = LazyLock::new(|| {
    let mut root = NameNode::default();
    for name in protected_names() {
        name.path().split('/').fold(&mut root, NameNode::add).name = Some(name);
    }
    root
});

/// A protected name, or a folder on the way to one.
#[derive(Debug, Default)]
pub(super) struct NameNode {
    /// The last part, as the list spells it.
    pub part: &'static str,
    folded: Cow<'static, str>,
    pub name: Option<ProtectedName>,
    /// Both are sorted by `folded`.
    literals: Vec<NameNode>,
    wildcards: Vec<NameNode>,
}

/// Whether `part` fits `pattern`, which has one `*` at most.
pub(super) fn fits(pattern: &str, part: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => part
            .strip_prefix(start)
            .is_some_and(|rest| rest.ends_with(end)),
        None => pattern == part,
    }
}

/// The same by the first and last byte alone.
fn could_fit(pattern: &str, part: &str) -> bool {
    let (pattern, part) = (pattern.as_bytes(), part.as_bytes());
    let agree = |own: Option<&u8>, other| own == Some(&b'*') || own == other;
    agree(pattern.first(), part.first()) && agree(pattern.last(), part.last())
}

impl NameNode {
    fn add(&mut self, part: &'static str) -> &mut Self {
        let folded = fold(OsStr::new(part));
        let list = match part.contains('*') {
            true => &mut self.wildcards,
            false => &mut self.literals,
        };
        let found = list.binary_search_by(|node| node.folded.cmp(&folded));
        let index = found.unwrap_or_else(|index| {
            let node = Self {
                part,
                folded,
                ..Self::default()
            };
            list.insert(index, node);
            index
        });
        &mut list[index]
    }

    pub fn literals(&self) -> &[Self] {
        &self.literals
    }

    pub fn is_way(&self) -> bool {
        !self.literals.is_empty() || !self.wildcards.is_empty()
    }

    /// The children that the folded `part` stands for.
    pub fn children<'a>(&'a self, part: &str) -> impl Iterator<Item = &'a Self> {
        let literal = self
            .literals
            .binary_search_by(|node| node.folded.bytes().cmp(part.bytes()));
        let wildcards = self.wildcards.iter();
        (literal.ok().map(|index| &self.literals[index]).into_iter()).chain(
            wildcards.filter(move |node| could_fit(&node.folded, part) && fits(&node.folded, part)),
        )
    }

    /// Visits this node and each that the folded `path` passes from it, with what is left of `path`.
    pub fn descend<'a, 'p>(&'a self, path: &'p str, visit: &mut impl FnMut(&'a Self, &'p str)) {
        visit(self, path);
        if !path.is_empty() {
            let (part, rest) = path.split_once('/').unwrap_or((path, ""));
            for child in self.children(part) {
                child.descend(rest, visit);
            }
        }
    }

    /// The names at or beneath this node, each with its path from here.
    pub fn names(&self) -> Vec<(String, ProtectedName)> {
        let mut all = Vec::from_iter(self.name.map(|name| (String::new(), name)));
        for child in self.literals.iter().chain(&self.wildcards) {
            all.extend(child.names().into_iter().map(|(rest, name)| {
                let slash = if rest.is_empty() { "" } else { "/" };
                (format!("{}{slash}{rest}", child.part), name)
            }));
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_is_one_new_name_with_a_reason() {
        let lines = include_str!("names.txt").lines();
        let lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
        assert_eq!(lines.count(), ROOT.names().len());
        for name in protected_names() {
            let is_plain = |part: &str| !part.is_empty() && part.matches('*').count() <= 1;
            assert!(name.path().split('/').all(is_plain), "{name:?}");
            assert!(!name.reason.is_empty(), "{name:?}");
        }
    }

    #[test]
    fn the_manual_lists_each_name() {
        let page = include_str!("../../../../docs/protected-names.md");
        for name in protected_names() {
            let slash = if name.is_folder { "/" } else { "" };
            assert!(
                page.contains(&format!("`{}{slash}`", name.text)),
                "{name:?}"
            );
        }
    }
}
