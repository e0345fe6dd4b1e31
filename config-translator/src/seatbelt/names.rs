//! The protected names and git's files.
//!
//! Seatbelt can neither tell a new file from an old one nor read a file. So names are protected at
//! every depth of the working directory, and git's configuration cannot change at all.

use std::path::{Path, PathBuf};

use super::pattern::{any_case, escape, matching, matching_exactly};
use super::tree::{Filter, MIN_FILTER, fits};
use super::{Error, Run, pattern, union};
use crate::policy::files::{Layer, Names, resolve};
use crate::policy::git;

const ANY_FOLDER: &str = "(.*/)?";

#[derive(Default)]
pub(super) struct Protected {
    /// What cannot be written.
    pub frozen: Vec<Filter>,
    /// What cannot be made, moved or removed.
    pub pinned: Vec<Filter>,
    /// Folders that must stay where they are, and so must their parents.
    pub anchors: Vec<PathBuf>,
}

pub(super) fn protected(layer: &Layer, run: &Run) -> Result<Protected, Error> {
    let mut found = Protected::default();
    let Some(names) = &layer.names else {
        return Ok(found);
    };
    found.add_names(layer, names)?;
    found.add_git(layer, names)?;
    // uv and cargo keep repositories in their caches, which the host does not use.
    let own = [run.temp()]
        .into_iter()
        .chain(layer.caches.iter().map(|cache| cache.kept.clone()));
    let own = own
        .map(|folder| pattern::subpath(&folder))
        .collect::<Result<Vec<_>, _>>()?;
    for filters in [&mut found.frozen, &mut found.pinned] {
        if !filters.is_empty() {
            *filters = vec![Filter::Any(std::mem::take(filters)).except(own.clone())];
        }
    }
    Ok(found)
}

impl Protected {
    fn add_names(&mut self, layer: &Layer, names: &Names) -> Result<(), Error> {
        fits(
            names
                .protected_roots
                .literals()
                .count()
                .saturating_mul(MIN_FILTER),
        )?;
        let is_open = |path: &Path| {
            let writable = &layer.allow_write;
            writable.covering(path).is_some() || writable.beneath(path).is_some()
        };
        let (mut frozen, mut protected_roots) = (Vec::new(), Vec::new());
        for (top, _) in names.protected_roots.literals() {
            protected_roots.extend((is_open(top) && !top.is_file()).then_some(top));
            // One that is absent has to be made, so it cannot be pinned.
            self.anchors.extend(top.exists().then(|| top.to_owned()));
        }
        let everywhere = names.at_protected_roots();
        for start in union::of_folders(&protected_roots, Some(&names.cwd))? {
            frozen.extend(union::of_names(&start, &everywhere, "(/|$)"));
        }
        for start in union::of_folders(&protected_roots, None)? {
            self.pinned
                .extend(union::of_names(&start, &ways(&everywhere), "$"));
        }
        for (site, mut more) in names.elsewhere() {
            more.retain(|name| {
                let known = name.split('/').take_while(|part| !part.contains('*'));
                is_open(&known.fold(site.to_owned(), |path, part| path.join(part)))
            });
            if more.is_empty() {
                continue;
            }
            self.anchors.push(site.to_owned());
            if more.iter().any(String::is_empty) {
                frozen.push(pattern::subpath(site)?);
                continue;
            }
            for start in union::of_folders(&[site], None)? {
                frozen.extend(union::of_names(&start, &more, "(/|$)"));
                self.pinned
                    .extend(union::of_names(&start, &ways(&more), "$"));
            }
        }
        self.anchors.extend_from_slice(names.links());
        if !frozen.is_empty() {
            self.frozen
                .push(Filter::Any(frozen).except(partly_lifted(names)?));
        }
        Ok(())
    }

    fn add_git(&mut self, layer: &Layer, names: &Names) -> Result<(), Error> {
        let mut parts = Vec::new();
        parts.extend(layer.guards_hooks.then_some("hooks"));
        if layer.guards_config {
            parts.extend(["config", "config.worktree", "commondir"]);
        }
        if parts.is_empty() {
            return Ok(());
        }
        let root = Path::new("/");
        let (dot_git, nested) = (any_case(r"\.git"), any_case("(modules|worktrees)"));
        let regexes: Vec<_> = parts.iter().map(|part| any_case(&escape(part))).collect();
        let inside = format!("({nested}/.*/)?({})", regexes.join("|"));
        self.frozen
            .push(matching(root, &format!("{ANY_FOLDER}{dot_git}/{inside}"))?);
        let folders = format!("{ANY_FOLDER}{dot_git}(/{nested}(/[^/]+)?)?");
        self.pinned.push(matching_exactly(root, &folders)?);
        // A file of this name says where the repository is.
        self.frozen.push(Filter::All(vec![
            matching_exactly(root, &format!("{ANY_FOLDER}{dot_git}"))?,
            Filter::Words("vnode-type", "REGULAR-FILE"),
        ]));
        for (top, _) in names.protected_roots.literals() {
            let folder = resolve(&top.join(".git")).path;
            for folder in [top, &folder] {
                if git::is_git_folder(folder) && !git::is_dot_git(folder) {
                    self.frozen.push(matching(folder, &inside)?);
                    self.anchors.push(folder.to_owned());
                }
            }
            parts
                .iter()
                .try_for_each(|part| self.follow(&folder.join(part)))?;
        }
        Ok(())
    }

    /// Protects what `path` leads to, if it is a symlink.
    fn follow(&mut self, path: &Path) -> Result<(), Error> {
        let target = resolve(path);
        if !target.links.is_empty() {
            self.frozen.push(pattern::subpath(&target.path)?);
            self.anchors.push(target.path);
            self.anchors.extend(target.links);
        }
        Ok(())
    }
}

/// The folders on the way to `names`. Seatbelt cannot see what a renamed folder holds.
fn ways(names: &[String]) -> Vec<String> {
    let above = names.iter().flat_map(|name| {
        let ends = name.match_indices('/');
        ends.map(|(end, _)| name[..end].to_owned())
    });
    above.collect()
}

/// What `unprotect` lifts of a name that stays: one file of a wildcard's, or the home folder's.
fn partly_lifted(names: &Names) -> Result<Vec<Filter>, Error> {
    let mut filters = Vec::new();
    for entry in &names.unprotected {
        let regex = union::name_regex(&entry.path);
        match &names.home {
            Some(home) if entry.home_only => filters.push(matching(home, &regex)?),
            _ if entry.home_only => {}
            _ => filters.push(Filter::regex(format!("/{regex}$"))),
        }
    }
    Ok(filters)
}
