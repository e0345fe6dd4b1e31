//! What each key of a repository's configuration can make git do.

use super::config::Entry;

/// Sections and their names that run no program, name no file and discard nothing. `*` stands for
/// any name, and after a section for any subsection.
const HARMLESS: [(&str, &str); 27] = [
    ("advice", "*"),
    ("branch", "*"),
    ("branch.*", "*"),
    ("color", "*"),
    ("color.*", "*"),
    ("commit", "verbose"),
    (
        "core",
        "abbrev autocrlf commitgraph compression eol filemode longpaths multipackindex precomposeunicode preloadindex quotepath repositoryformatversion safecrlf sparsecheckout sparsecheckoutcone untrackedcache whitespace",
    ),
    ("diff", "algorithm renames"),
    (
        "extensions",
        "objectformat relativeworktrees worktreeconfig",
    ),
    ("feature", "manyfiles"),
    ("gc", "autodetach"),
    ("http", "postbuffer"),
    ("index", "sparse version"),
    ("init", "defaultbranch"),
    ("lfs", "repositoryformatversion"),
    ("lfs.*", "access locksverify"),
    ("log", "date decorate"),
    ("merge", "conflictstyle ff"),
    ("pull", "ff rebase"),
    ("push", "autosetupremote default followtags"),
    ("rebase", "autosquash autostash"),
    (
        "remote.*",
        "followremotehead gh-resolved partialclonefilter promisor skipdefaultupdate tagopt",
    ),
    ("rerere", "autoupdate enabled"),
    ("status", "branch short showuntrackedfiles"),
    ("submodule", "active"),
    (
        "submodule.*",
        "active branch fetchrecursesubmodules ignore shallow",
    ),
    ("user", "*"),
];

/// A kind of repository. Each may be given all that the ones before it may.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// One that is older than the sandbox.
    #[default]
    Any,
    /// One that the sandbox made, which holds none of the user's work.
    New,
    /// One that the sandbox made and that is bare, as `git clone --mirror` makes it.
    Mirror,
    /// None.
    Nowhere,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum KeyKind {
    Harmless,
    Url,
    Worktree,
    Bare,
    /// It keeps git from discarding something, so only a new repository may lose it.
    Safeguard,
    /// It can be removed, but added only in this scope.
    Risky(Scope),
    /// It cannot be added, removed or moved.
    Other,
}

/// A spelling that is not known here is neither true nor false, and so never the safe value.
pub(super) fn boolean(entry: &Entry) -> Option<bool> {
    let value = entry.value.as_deref().unwrap_or(b"true");
    match &value.to_ascii_lowercase()[..] {
        b"true" | b"yes" | b"on" | b"1" => Some(true),
        b"false" | b"no" | b"off" | b"0" | b"" => Some(false),
        _ => None,
    }
}

pub(super) fn kind(entry: &Entry) -> KeyKind {
    let value = entry.value.as_deref().unwrap_or_default();
    let scope = match entry.subsection {
        Some(_) => format!("{:.16}.*", entry.section),
        None => format!("{:.16}", entry.section),
    };
    let safe_if = |safe, otherwise| match boolean(entry) == Some(safe) {
        true => KeyKind::Safeguard,
        false => KeyKind::Risky(otherwise),
    };
    match (scope.as_str(), entry.name.as_str()) {
        // Wherever git takes a remote's name, it takes a URL too.
        ("remote.*", "url" | "pushurl")
        | ("submodule.*", "url")
        | ("branch.*", "remote" | "pushremote")
        | ("extensions", "partialclone")
        | ("remote", "pushdefault") => KeyKind::Url,
        ("core", "worktree") => KeyKind::Worktree,
        ("core", "bare") => KeyKind::Bare,
        ("remote.*", "fetch") => fetch_refspec(value),
        ("remote.*", "push") => push_refspec(value),
        // These delete a remote's branches, or the user's own tags.
        ("remote.*", "mirror") | ("remote.*" | "fetch", "prunetags") => {
            safe_if(false, Scope::Mirror)
        }
        // These drop refs or objects, or carry a command over to other branches and checkouts.
        ("remote.*" | "fetch", "prune")
        | ("gc" | "maintenance", "auto")
        | ("rebase", "updaterefs")
        | ("submodule", "recurse") => safe_if(false, Scope::New),
        ("core", "logallrefupdates") if value == b"always" => KeyKind::Safeguard,
        ("receive", "denycurrentbranch") if value == b"refuse" => KeyKind::Safeguard,
        ("core", "logallrefupdates")
        | ("extensions", "preciousobjects")
        | ("receive", "denycurrentbranch" | "denynonfastforwards") => safe_if(true, Scope::New),
        // Signing runs the user's own program, with a key that may be named by its file.
        ("commit" | "tag", "gpgsign") if boolean(entry) == Some(false) => KeyKind::Harmless,
        ("commit" | "tag", "gpgsign") | ("user", "signingkey") => KeyKind::Risky(Scope::New),
        // `git init` sets these. Later they would open the repository to other users, or mislead
        // the checks that keep a checkout from overwriting files.
        ("core", "ignorecase" | "sharedrepository" | "symlinks") => KeyKind::Risky(Scope::New),
        // With it, a push that is forced for one branch is forced for all.
        ("push", "default") if value == b"matching" => KeyKind::Risky(Scope::Mirror),
        // It starts the editor.
        ("pull" | "branch.*", "rebase") if value.starts_with(b"i") => {
            KeyKind::Risky(Scope::Nowhere)
        }
        ("core", "fsmonitor") if value == b"false" => KeyKind::Harmless,
        ("branch.*", "mergeoptions") => KeyKind::Other,
        ("submodule.*", "update") if !value.starts_with(b"!") => KeyKind::Harmless,
        ("extensions", "refstorage") if matches!(value, b"files" | b"reftable") => {
            KeyKind::Harmless
        }
        (scope, name) => {
            let names = HARMLESS.iter().find(|(own, _)| *own == scope);
            let listed = names
                .is_some_and(|(_, names)| names.split(' ').any(|own| own == name || own == "*"));
            if listed {
                KeyKind::Harmless
            } else {
                KeyKind::Other
            }
        }
    }
}

/// A refspec's source and destination. git splits it at the last colon.
fn sides(refspec: &[u8]) -> (&[u8], &[u8]) {
    match refspec.iter().rposition(|byte| *byte == b':') {
        Some(colon) => (&refspec[..colon], &refspec[colon + 1..]),
        None => (refspec, b""),
    }
}

/// Even without `+`, a fetch that prunes deletes what its destination matches.
fn fetch_refspec(refspec: &[u8]) -> KeyKind {
    match sides(refspec) {
        ([b'^', ..], b"") => KeyKind::Safeguard,
        (_, to) if to.is_empty() || to.starts_with(b"refs/remotes/") => KeyKind::Harmless,
        // As a shallow clone of a tag writes.
        (_, to) if to.starts_with(b"refs/tags/") && !to.contains(&b'*') => {
            KeyKind::Risky(Scope::New)
        }
        _ => KeyKind::Risky(Scope::Mirror),
    }
}

/// A `+` forces. An empty source deletes, and so does an object id of zeros.
fn push_refspec(refspec: &[u8]) -> KeyKind {
    match sides(refspec).0 {
        [b'^', ..] => KeyKind::Safeguard,
        from if from == b"HEAD" || (from.starts_with(b"refs/") && !from.contains(&b':')) => {
            KeyKind::Harmless
        }
        _ => KeyKind::Risky(Scope::Nowhere),
    }
}
