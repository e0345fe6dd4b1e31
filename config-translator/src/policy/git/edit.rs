//! Which edits of a repository's configuration a workload may make.

use std::collections::{HashMap, HashSet};

use super::config::{Entry, select};
use super::keys::{KeyKind, Scope, boolean, kind};
use super::url::remote_host;
use crate::policy::network::HostName;

/// What else must hold for a change to be harmless. Each item has the key that brought it.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Needs {
    /// The hosts of new URLs.
    pub hosts: Vec<(String, HostName, u16)>,
    /// New values of `core.worktree`, which is where the host's git would write files.
    pub worktrees: Vec<(String, Vec<u8>)>,
}

/// Judges the replacement of the file `old` by `new`, in a repository that is at most of `scope`.
/// A refusal gives the key at fault.
pub fn judge_change(old: &[u8], new: &[u8], scope: Scope) -> Result<Needs, String> {
    if old == new {
        return Ok(Needs::default());
    }
    let matters = |entry: &Entry| entry.section == "remote" || kind(entry) != KeyKind::Harmless;
    let (old, new) = select(old, matters)
        .zip(select(new, matters))
        .ok_or("a malformed or oversized file")?;
    let known: HashSet<&Entry> = old.iter().collect();
    let added: Vec<&Entry> = new.iter().filter(|entry| !known.contains(entry)).collect();
    let fault = (added.iter().copied())
        .find(|entry| kind(entry) == KeyKind::Other)
        .or_else(|| moved(&old, &new))
        .or_else(|| risked(&old, &new, &added, scope));
    fault.map_or_else(|| needs(&added), |entry| Err(entry.key()))
}

/// The order of the fixed entries matters too, since the last value of a key wins.
fn moved<'a>(old: &'a [Entry], new: &'a [Entry]) -> Option<&'a Entry> {
    let other = |entry: &&Entry| kind(entry) == KeyKind::Other;
    let (mut before, mut after) = (old.iter().filter(other), new.iter().filter(other));
    before
        .find(|entry| after.next() != Some(entry))
        .or_else(|| after.next())
}

fn remote(entry: &Entry) -> Option<&[u8]> {
    (entry.subsection.as_deref()).filter(|_| entry.section == "remote")
}

/// The entries that take effect: every refspec, and the last value of any other key.
fn in_effect(entries: &[Entry]) -> HashSet<&Entry> {
    let keyed = entries.iter().map(|entry| {
        let is_list = matches!(&*entry.name, "fetch" | "push");
        let value = entry.value.as_ref().filter(|_| is_list);
        (
            (&entry.section, &entry.subsection, &entry.name, value),
            entry,
        )
    });
    keyed.collect::<HashMap<_, _>>().into_values().collect()
}

/// An entry through which the edit lets git discard more than it did.
fn risked<'a>(
    old: &'a [Entry],
    new: &'a [Entry],
    added: &[&'a Entry],
    widest: Scope,
) -> Option<&'a Entry> {
    let is_bare = |entries: &[Entry]| {
        let last = entries.iter().rfind(|entry| kind(entry) == KeyKind::Bare);
        last.and_then(boolean) == Some(true)
    };
    let scope = widest.min(if is_bare(new) {
        Scope::Mirror
    } else {
        Scope::New
    });
    let exceeds =
        |entry: &Entry, scope| matches!(kind(entry), KeyKind::Risky(needed) if needed > scope);
    let (before, after) = (in_effect(old), in_effect(new));
    let loses_bare = is_bare(old) && !is_bare(new);
    let gained = new
        .iter()
        .filter(|entry| after.contains(entry))
        .find(|entry| {
            (exceeds(entry, scope) && !before.contains(entry))
                || (loses_bare && exceeds(entry, Scope::New))
        });

    let remotes: HashSet<_> = new.iter().filter_map(remote).collect();
    let is_safeguard = |entry: &&Entry| kind(entry) == KeyKind::Safeguard;
    let identity = |entry: &Entry| {
        (
            entry.key(),
            entry.value.clone().filter(|v| v.starts_with(b"^")),
        )
    };
    let kept: HashSet<_> = after
        .iter()
        .copied()
        .filter(is_safeguard)
        .map(identity)
        .collect();
    let lost = old.iter().filter(is_safeguard).find(|entry| {
        scope == Scope::Any
            && before.contains(entry)
            && !kept.contains(&identity(entry))
            && remote(entry).is_none_or(|name| remotes.contains(name))
    });

    // A remote that the user set to mirror or to force keeps its URL, and gets no new pushes.
    let forcing = after
        .iter()
        .filter(|entry| exceeds(entry, scope.max(Scope::New)));
    let forcing = forcing.filter(|entry| matches!(&*entry.name, "mirror" | "push"));
    let forcing: HashSet<_> = forcing.copied().filter_map(remote).collect();
    let redirected = added.iter().copied().find(|entry| {
        let name = remote(entry).or(entry.value.as_deref());
        kind(entry) == KeyKind::Url && name.is_some_and(|name| forcing.contains(name))
    });
    gained.or(lost).or(redirected)
}

fn needs(added: &[&Entry]) -> Result<Needs, String> {
    let mut needs = Needs::default();
    for entry in added {
        let value = entry.value.as_deref().unwrap_or_default();
        if kind(entry) == KeyKind::Worktree {
            needs.worktrees.push((entry.key(), value.to_vec()));
        }
        let url = (kind(entry) == KeyKind::Url).then_some(value);
        // A promisor remote with no URL is fetched from by its name.
        for url in url.into_iter().chain(remote(entry)) {
            let host = str::from_utf8(url)
                .ok()
                .and_then(remote_host)
                .ok_or_else(|| entry.key())?;
            needs
                .hosts
                .extend(host.map(|(host, port)| (entry.key(), host, port)));
        }
    }
    Ok(needs)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: &str =
        "[core]\nbare = false\nhooksPath = .husky\n[remote \"origin\"]\nurl = https://a.test/r\n";

    fn adding(text: &str) -> Result<Needs, String> {
        judge_change(
            OLD.as_bytes(),
            format!("{OLD}{text}").as_bytes(),
            Scope::Any,
        )
    }

    #[test]
    fn only_harmless_keys_may_change() {
        let harmless = "[branch \"a\"]\nremote = origin\nmerge = refs/heads/a\n[user]\nname = n\n";
        assert_eq!(adding(harmless), Ok(Needs::default()));
        for (text, key) in [
            ("[core]\nfsmonitor = x", "core.fsmonitor"),
            ("[CORE] sshCommand = x", "core.sshcommand"),
            ("[user]\rname=a\n[alias]\nst = !x", "alias.st"),
            (
                "[includeIf \"gitdir:/\"]\npath = x",
                "includeif.gitdir:/.path",
            ),
            ("[filter.x]\nclean = x", "filter.x.clean"),
            ("[submodule \"a\"]\nupdate = !x", "submodule.a.update"),
            (
                "[remote \"origin\"]\nuploadpack = x",
                "remote.origin.uploadpack",
            ),
            ("[remote \"b\"]\nurl = ext::sh -c x", "remote.b.url"),
            ("[branch \"a\"]\nremote = ext::x", "branch.a.remote"),
            ("[core]\nhooksPath = .husky", "core.hookspath"),
        ] {
            assert_eq!(adding(text), Err(key.to_owned()));
        }
        assert_eq!(
            judge_change(OLD.as_bytes(), b"", Scope::Any),
            Err("core.hookspath".to_owned())
        );
    }
}
