//! The options of a mount that libcontainer passes over, or passes on to a kernel that refuses them.

use anyhow::{Result, ensure};
use oci_spec::runtime::Mount;

/// They ask for nothing that a filesystem lets a mount choose today.
const IDLE: [&str; 4] = ["silent", "loud", "iversion", "noiversion"];
/// libcontainer drops these. With a value it takes them for the filesystem's, and the kernel goes
/// by the name alone.
const OF_SUPERBLOCK: [&str; 3] = ["sync", "async", "dirsync"];

const PROPAGATION: [(&str, u64); 4] = [
    ("private", libc::MS_PRIVATE),
    ("slave", libc::MS_SLAVE),
    ("shared", libc::MS_SHARED),
    ("unbindable", libc::MS_UNBINDABLE),
];

/// A propagation type, and whether it reaches the mounts beneath.
pub fn propagation(word: &str) -> Option<(&'static str, u64, bool)> {
    let plain = word.strip_prefix('r').unwrap_or(word);
    PROPAGATION
        .iter()
        .find(|(name, _)| *name == plain)
        .map(|&(name, flag)| (name, flag, plain != word))
}

/// The options of `mount` in the form that libcontainer needs.
pub fn translate(mount: &Mount) -> Result<Vec<String>> {
    let mut options = mount.options().clone().unwrap_or_default();
    ensure!(
        !take(&mut options, &["remount"]),
        "the option remount is not supported"
    );
    take(&mut options, &IDLE);
    for option in options
        .iter_mut()
        .filter(|option| OF_SUPERBLOCK.contains(&option.as_str()))
    {
        option.push_str("=1");
    }
    Ok(options)
}

/// Whether `word` is there, with no `opposite` after it.
pub fn prevails(options: &[String], word: &str, opposite: &str) -> bool {
    let last = options.iter().rfind(|one| *one == word || *one == opposite);
    last.is_some_and(|one| one == word)
}

/// Removes `words`, and says whether any was there.
pub fn take(options: &mut Vec<String>, words: &[&str]) -> bool {
    let before = options.len();
    options.retain(|option| !words.contains(&option.as_str()));
    options.len() < before
}
