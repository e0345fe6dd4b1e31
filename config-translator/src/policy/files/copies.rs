//! The names under which editors and tools keep a copy of a file, beside it.

use std::path::{Path, PathBuf};

/// Backups and lock files: of vim, Emacs, nano, `sed -i.bak`, patch, git and JetBrains' editors.
const ENDINGS: [&str; 7] = [
    "~",
    ".save",
    ".bak",
    ".orig",
    ".lock",
    "___jb_tmp___",
    "___jb_old___",
];

/// The files that `path` could be a copy of. Most names give none.
pub(super) fn originals(path: &Path) -> impl Iterator<Item = PathBuf> {
    let name = path.file_name().and_then(|name| name.to_str());
    let stem = name
        .and_then(stem)
        .filter(|stem| !matches!(*stem, "" | "." | ".."));
    // vim and rsync put a dot before a name that has none.
    let undotted = stem.and_then(|stem| stem.strip_prefix('.'));
    let undotted = undotted.filter(|stem| !matches!(*stem, "." | ".."));
    stem.into_iter()
        .chain(undotted)
        .map(|stem| path.with_file_name(stem))
}

/// Whether `name` could be a copy of anything.
pub(super) fn could_be_copy(name: &str) -> bool {
    stem(name).is_some()
}

fn stem(name: &str) -> Option<&str> {
    let (before, last) = name.rsplit_once('.').unwrap_or(("", ""));
    let is_vims = matches!(last.as_bytes(), [b's', b'w', b'a'..=b'p'] | b"un~");
    // write-file-atomic, which npm uses, appends a random number.
    let is_random = last.len() >= 6 && last.bytes().all(|byte| byte.is_ascii_digit());
    let temporary = || {
        let (stem, rest) = name.rsplit_once(".tmp")?;
        (!rest.starts_with(char::is_alphabetic)).then_some(stem)
    };
    temporary()
        .or((is_vims || is_random).then_some(before))
        .or_else(|| name.strip_prefix('#')?.strip_suffix('#'))
        .or_else(|| ENDINGS.iter().find_map(|ending| name.strip_suffix(ending)))
}

/// Whether `path` is named as the file that a tool fills before renaming it over another: by
/// `sed -i`, GLib, Python's and Rust's `tempfile`, `mktemp` and most hand-written code.
pub fn looks_temporary(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = name.to_ascii_lowercase();
    (name.starts_with("sed") && name.len() == 9)
        || name.starts_with(".goutputstream-")
        || name.contains("tmp")
        || name.contains(".temp")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_known_by_its_name() {
        let is_copy = |name: &str, of: &str| {
            originals(&Path::new("/a").join(name))
                .any(|original| original == Path::new("/a").join(of))
        };
        for name in [
            "key~",
            ".key.swp",
            ".key.un~",
            "#key#",
            "key.lock",
            "key.tmp.12.3456789",
            "key.3918204",
        ] {
            assert!(is_copy(name, "key"), "{name}");
        }
        assert!(is_copy(".env.swo", ".env"));
        for name in [
            "key",
            "key.tmpl",
            "key.11",
            "key.pub",
            "monkey~",
            "key.example",
        ] {
            assert!(!is_copy(name, "key"), "{name}");
        }
        assert_eq!(originals(Path::new("/a/..~")).count(), 0);
    }
}
