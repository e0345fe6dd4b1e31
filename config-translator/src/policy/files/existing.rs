//! Finding the protected names that exist today.

use std::fs;
use std::path::{Path, PathBuf};

use super::catalog::{NameNode, ROOT};
use super::layer::Layer;
use super::names::fold;
use super::resolve::{Resolved, resolve};
use crate::policy::{Rule, git};

/// Visits what exists in `folder` of the names beneath `node` and of the folders on the way to
/// them, and says which are symlinks.
pub(super) fn walk(
    folder: &Path,
    node: &'static NameNode,
    visit: &mut impl FnMut(&Path, &'static NameNode, bool),
) {
    /// A larger folder is asked for each name instead.
    const MAX_LISTED: usize = 4096;
    if !node.is_way() {
        return;
    }
    let listing = fs::read_dir(folder);
    let (mut is_whole, mut found) = (listing.is_ok(), Vec::new());
    for (count, entry) in listing.into_iter().flatten().flatten().enumerate() {
        if count == MAX_LISTED {
            is_whole = false;
            break;
        }
        for child in node.children(&fold(&entry.file_name())) {
            found.extend(entry.file_type().map(|kind| (entry.path(), child, kind)));
        }
    }
    if !is_whole && folder.is_dir() {
        for child in node.literals() {
            let path = folder.join(child.part);
            if !found.iter().any(|(listed, ..)| *listed == path) {
                let status = path.symlink_metadata();
                found.extend(status.map(|status| (path, child, status.file_type())));
            }
        }
    }
    for (path, child, kind) in found {
        visit(&path, child, kind.is_symlink());
        if !kind.is_file() {
            walk(&path, child, visit);
        }
    }
}

fn names_beneath(folder: &Path, node: &'static NameNode) -> Vec<PathBuf> {
    let mut found = Vec::from_iter(node.name.map(|_| folder.to_owned()));
    walk(folder, node, &mut |path, node, _| {
        found.extend(node.name.map(|_| path.to_owned()));
    });
    found
}

/// What exists in `folder` and is protected if that is a project or the home folder.
pub fn protected_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    names_beneath(folder, &ROOT).into_iter()
}

/// The names in `folder`, present or not, whose way passes a symlink such as a linked `.claude`.
pub fn protected_behind_links(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    walk(folder, &ROOT, &mut |path, node, is_link| {
        if is_link && node.is_way() {
            let names = node.names().into_iter().map(|(rest, _)| rest);
            let literals = names.filter(|rest| !rest.is_empty() && !rest.contains('*'));
            found.extend(literals.map(|rest| path.join(rest)));
            found.extend(names_beneath(path, node));
        }
    });
    found.sort();
    found.dedup();
    found
}

/// The symlinks at or beneath a protected path. Samples are the workload's own, and are left out.
pub fn links_in(path: &Path) -> Vec<PathBuf> {
    /// The workload cannot add to a protected folder.
    const MAX_NAMES: usize = 4096;
    let (mut links, mut pending, mut listed) = (Vec::new(), vec![path.to_owned()], 0);
    while let Some(path) = pending.pop().filter(|_| listed < MAX_NAMES) {
        let inside = fs::read_dir(&path).into_iter().flatten().flatten();
        let inside =
            inside.filter(|entry| !entry.file_name().as_encoded_bytes().ends_with(b".sample"));
        let inside = inside.take(MAX_NAMES).inspect(|_| listed += 1);
        pending.extend(
            inside
                .filter(|entry| !entry.file_type().is_ok_and(|kind| kind.is_file()))
                .map(|entry| entry.path()),
        );
        if path.is_symlink() {
            links.push(path);
        }
    }
    links
}

/// What mounts have to protect where there is no guard.
pub(super) fn protected(layer: &Layer) -> Vec<(Resolved, Rule)> {
    let Some(names) = &layer.names else {
        return Vec::new();
    };
    let exists = |path: &Path| path.symlink_metadata().is_ok();
    let moved = names.sites().all();
    let moved = moved.filter(|site| !std::ptr::eq(site.node, &*ROOT));
    let mut found: Vec<_> = moved
        .flat_map(|site| names_beneath(&site.path, site.node))
        .filter(|path| exists(path))
        .filter_map(|path| Some((resolve(&path), names.protecting(&path, &exists)?)))
        .collect();
    let mut pending: Vec<PathBuf> = names
        .protected_roots
        .literals()
        .map(|(top, _)| top.to_owned())
        .collect();
    while let Some(folder) = pending.pop() {
        let named = protected_in(&folder)
            .filter_map(|path| Some((names.protecting(&path, &exists)?, path)));
        let git_folder = if git::is_git_folder(&folder) {
            folder.clone()
        } else {
            folder.join(".git")
        };
        let parts = [
            (layer.guards_hooks, git::HOOKS, git_folder.join("hooks")),
            (layer.guards_config, git::CONFIG, git_folder.join("config")),
            (
                layer.guards_config,
                git::CONFIG,
                git_folder.join("config.worktree"),
            ),
            (git_folder.is_file(), git::CONFIG, git_folder),
        ];
        let parts = parts
            .into_iter()
            .filter_map(|(guarded, rule, path)| guarded.then_some((rule, path)));
        let present = named.chain(parts).filter(|(_, path)| exists(path));
        found.extend(present.map(|(rule, path)| (resolve(&path), rule)));
        if names.searches(&folder, 2) {
            let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
            let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            pending.extend(folders.map(|entry| entry.path()).filter(|path| {
                names.watches(path) && names.protected_roots.exactly(path).is_none()
            }));
        }
    }
    found
}
