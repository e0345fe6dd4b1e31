//! What decides about files: path patterns, and git's configuration.

use std::path::Path;

use config_translator::policy::files::Glob;
use config_translator::policy::git;

use super::assert_normal;

/// A pattern, a newline and a path: the guard's automaton and Seatbelt's expression agree.
pub fn path_pattern(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let (pattern, path) = text.split_once('\n').unwrap_or((&text, "a"));
    // The policy is asked only about resolved paths, and takes only short patterns.
    let resolved = path.split('/').all(|name| !matches!(name, "" | "." | ".."));
    if !resolved || pattern.len() > 512 || text.contains('\0') {
        return;
    }
    let glob = Glob::new("/w".into(), pattern);
    let whole = Path::new("/w").join(path);
    let depth = whole.components().count();
    let matched = glob.deepest(&whole);
    // POSIX gives `&&` and `~~` no meaning between brackets, and regex-lite refuses them.
    if !["&&", "~~"]
        .iter()
        .any(|pair| glob.to_regex().contains(pair))
    {
        let regex = regex_lite::Regex::new(&format!("(?s)^{}(/.*)?$", glob.to_regex())).unwrap();
        assert_eq!(matched.is_some(), regex.is_match(path), "{regex}");
        // Chance seldom finds the one character on which two classes differ.
        for name in pattern
            .matches(|c| c != '/' && c != '.')
            .chain(["a"])
            .take(8)
        {
            let matched = glob.deepest(&Path::new("/w").join(name));
            assert_eq!(matched.is_some(), regex.is_match(name), "{regex} on {name}");
        }
    }
    for folder in whole.ancestors().skip(1).filter(|_| matched == Some(depth)) {
        assert!(glob.reaches_beneath(folder), "{folder:?}");
    }
}

/// An old file, a NUL and a new one: no change that passes adds or drops a key that runs a program.
pub fn git_config(bytes: &[u8]) {
    let mut files = bytes.splitn(2, |byte| *byte == 0);
    let [old, new] = [(); 2].map(|()| files.next().unwrap_or_default());
    let runs = |entry: &git::Entry| {
        ["alias", "include", "includeif", "filter"].contains(&&*entry.section)
            || ["core.pager", "core.sshcommand", "core.editor"].contains(&&*entry.key())
    };
    let running = |file| git::parse(file).map(|all| Vec::from_iter(all.into_iter().filter(runs)));
    if git::judge_change(old, new, git::Scope::Mirror).is_ok() {
        assert_eq!(running(old), running(new));
    }
    let entries = git::parse(new).unwrap_or_default();
    assert_eq!(git::parse(&written(&entries)).as_ref(), Some(&entries));
    let values = entries.into_iter();
    for value in values.filter_map(|entry| entry.value) {
        if let Some(Some((host, _))) = git::remote_host(&String::from_utf8_lossy(&value)) {
            assert_normal(&host);
        }
    }
}

/// Entries in the form in which git itself writes them, with everything quoted.
fn written(entries: &[git::Entry]) -> Vec<u8> {
    let quoted = |text: &[u8]| {
        let escaped = text.iter().flat_map(|&byte| match byte {
            b'\n' => vec![b'\\', b'n'],
            b'"' | b'\\' => vec![b'\\', byte],
            _ => vec![byte],
        });
        [b"\"", &Vec::from_iter(escaped)[..], b"\""].concat()
    };
    let mut file = Vec::new();
    for entry in entries {
        // Only what comes before the first header has no section.
        if !entry.section.is_empty() || entry.subsection.is_some() {
            let middle = entry
                .subsection
                .as_deref()
                .map(|middle| [b" ", &quoted(middle)[..]].concat());
            file.extend(
                [
                    b"[",
                    entry.section.as_bytes(),
                    &middle.unwrap_or_default(),
                    b"]\n",
                ]
                .concat(),
            );
        }
        let value = entry
            .value
            .as_deref()
            .map(|value| [b"=", &quoted(value)[..]].concat());
        file.extend([entry.name.as_bytes(), &value.unwrap_or_default(), b"\n"].concat());
    }
    file
}
