//! The bind plan: the mounts that hide, reopen, freeze and open paths on a read-only root.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use oci_spec::runtime::Mount;
use serde::{Deserialize, Serialize};

use super::mirrors::{self, Mirror};
use super::mount;
use crate::policy::TMP;
use crate::policy::files::{FilePolicy, Layer, is_kernels, resolve};

/// What covers a hidden file. On a `nodev` mount nobody can open it, root included.
pub const MASK: &str = "/dev/null";
/// A mount option, also known to crun: make a symlink like the source instead of binding.
pub const COPY_SYMLINK: &str = "copy-symlink";

/// The type of a mount that shows its source through a [`Mirror`].
pub const MIRROR: &str = "srt-mirror";

/// What the file rules ask of the mount table.
#[derive(Clone, Debug)]
pub struct MountPlan {
    /// Otherwise the root and all its submounts are made read-only first.
    pub root_is_writable: bool,
    /// A folder comes before what is inside it. Sources are as they were before any of this.
    pub mounts: Vec<Mount>,
    /// What the mounts of the type [`MIRROR`] show.
    pub mirrors: BTreeMap<PathBuf, Mirror>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum MountAccess {
    Hidden,
    ReadOnly,
    Writable,
    /// As the folder above, through a [`Mirror`].
    Mirror,
}

/// Plans the mounts of one sandbox: at its start, and again whenever the host has changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Planner {
    /// Of each layer. They stay as they were at the start, so no later plan opens more.
    anchors: Vec<BTreeSet<PathBuf>>,
    cwd: PathBuf,
    home: Option<PathBuf>,
    guarded: bool,
    has_private_tmp: bool,
}
impl Planner {
    /// With a guard the writable area may be wider than the rules, as for a pattern or an absent path.
    pub fn new(files: &FilePolicy, cwd: &Path, home: Option<&Path>, guarded: bool) -> Self {
        let anchors = files.layers().iter().map(|layer| anchors(layer, guarded));
        Self {
            anchors: anchors.collect(),
            cwd: cwd.to_owned(),
            home: home.map(|home| resolve(home).path),
            guarded,
            has_private_tmp: false,
        }
    }

    /// Gives the workload a `/tmp` of its own, unless the rules open or hide the host's.
    #[must_use]
    pub fn with_private_tmp(self, has_private_tmp: bool) -> Self {
        Self {
            has_private_tmp,
            ..self
        }
    }

    /// The part of the plan that can be written down: no masked file, and no mirror.
    pub fn stored(&self, files: &FilePolicy) -> MountPlan {
        plan_mounts(self, files, None)
    }

    /// The whole plan for the host as it is now. `is_read_only` says whether a folder's own mount is.
    pub fn plan(&self, files: &FilePolicy, is_read_only: &dyn Fn(&Path) -> bool) -> MountPlan {
        plan_mounts(self, files, Some(is_read_only))
    }

    /// Whether more than one mount is writable, so that a file may have to move between two.
    pub fn has_several_roots(&self, files: &FilePolicy) -> bool {
        self.anchors().count() + files.caches().count() > 1
    }

    /// The workload's working directory.
    pub fn cwd(&self) -> &Path {
        &self.cwd
    }

    /// The paths that are mounted writable.
    pub fn anchors(&self) -> impl Iterator<Item = &Path> {
        self.anchors.iter().flatten().map(PathBuf::as_path)
    }
}

/// Plans a mount wherever access differs from that of the folder above.
fn plan_mounts(
    planner: &Planner,
    files: &FilePolicy,
    is_read_only: Option<&dyn Fn(&Path) -> bool>,
) -> MountPlan {
    let Planner {
        anchors,
        cwd,
        home,
        guarded,
        has_private_tmp,
    } = planner;
    let (mut points, closed) = points(files, anchors);
    // These get mounts of their own, so that a change of the rules can be made on them alone.
    let changes = files
        .layers()
        .iter()
        .flat_map(|layer| layer.changes.paths());
    let mut apart: BTreeSet<_> = changes
        .filter_map(|(path, opens)| mount_point(files, path, opens))
        .collect();
    points.extend(apart.iter().cloned());
    let granted: Vec<_> = files
        .layers()
        .iter()
        .flat_map(|layer| layer.changes.paths())
        .filter(|(_, opens)| *opens)
        .filter_map(|(path, _)| mount_point(files, path, true))
        .collect();
    if is_read_only.is_some()
        && *guarded
        && cwd.parent().is_some()
        && !anchors
            .iter()
            .flatten()
            .any(|anchor| cwd.starts_with(anchor))
        && files.may_read(cwd).allowed
        && !is_kernels(cwd)
        && files.layers().iter().all(|layer| !layer.writes_by_default)
    {
        points.insert(cwd.clone());
        apart.insert(cwd.clone());
    }
    let access = |path: &Path| {
        let opens = |(layer, anchors): (&Layer, &BTreeSet<PathBuf>)| {
            let anchored = path.ancestors().any(|folder| anchors.contains(folder));
            let frozen = path
                .ancestors()
                .any(|folder| layer.deny_write.exactly(folder).is_some());
            let private = layer.private.covering(path).is_some();
            let is_open = !frozen
                && (private || (!is_kernels(path) && (anchored || layer.writes_by_default)));
            match layer.changes.opens(path) {
                Some(true) => !frozen || files.may_change(path, &|_| false).allowed,
                Some(false) => false,
                None => is_open || granted.iter().any(|folder| folder == path),
            }
        };
        let is_masked = is_read_only.is_some() && files.is_masked(path);
        if is_masked
            || closed.contains(path)
            || (!files.may_read(path).allowed && path.parent().is_some())
        {
            MountAccess::Hidden
        } else if files.layers().iter().zip(anchors).all(opens) {
            MountAccess::Writable
        } else {
            MountAccess::ReadOnly
        }
    };
    let mut mirrors = is_read_only.map_or_else(BTreeMap::new, |is_read_only| {
        mirrors::list(
            files,
            home.as_deref(),
            *has_private_tmp && access(TMP.as_ref()) == MountAccess::ReadOnly,
            |folder| match access(folder) {
                // A mirror there would show the host's cache in place of the project's.
                _ if files.caches().any(|cache| cache.replaces(folder)) => false,
                MountAccess::ReadOnly => true,
                MountAccess::Writable => !files.is_private(folder) && is_read_only(folder),
                _ => false,
            },
        )
    });
    for (folder, mirror) in &mut mirrors {
        mirror.is_read_only = access(folder) == MountAccess::ReadOnly;
        points.insert(folder.clone());
        points.extend(mirror.planned.iter().map(|(name, _)| folder.join(name)));
    }
    let root = access(Path::new("/"));
    let mut planned: Vec<(PathBuf, MountAccess)> = Vec::new();
    let mut above: Vec<(&Path, MountAccess)> = vec![(Path::new("/"), root)];
    for point in &points {
        above.retain(|(folder, _)| point.starts_with(folder));
        let (folder, mut inherited) = above[above.len() - 1];
        if files.is_private(point) && !files.is_private(folder) {
            inherited = MountAccess::Writable;
        }
        let wanted = access(point);
        let mirror = mirrors
            .contains_key(point)
            .then(|| (point.clone(), MountAccess::Mirror));
        if wanted == inherited && (wanted == MountAccess::Hidden || !apart.contains(point)) {
            planned.extend(mirror);
            continue;
        }
        if !*guarded && inherited == MountAccess::Writable {
            // A mount point cannot be renamed, so nothing can be moved out from under its rule.
            let between: Vec<&Path> = point
                .ancestors()
                .skip(1)
                .take_while(|at| *at != folder)
                .collect();
            for &pin in between.iter().rev() {
                planned.push((pin.to_owned(), inherited));
                above.push((pin, inherited));
            }
        }
        planned.push(mirror.unwrap_or_else(|| (point.clone(), wanted)));
        above.push((point, wanted));
    }
    let mut plan = MountPlan {
        root_is_writable: root == MountAccess::Writable,
        mounts: render(files, &planned, cwd),
        mirrors,
    }
    .with_caches(files, *guarded);
    for path in plan.mounts.iter().map(Mount::destination) {
        if let Some(mirror) = path
            .parent()
            .and_then(|folder| plan.mirrors.get_mut(folder))
            && let Some(at) = mirror
                .bound
                .iter()
                .position(|(name, _)| path.ends_with(name))
        {
            mirror.planned.push(mirror.bound.swap_remove(at));
        }
    }
    plan
}

/// Where the mounts change for a grant or a revocation at `path`. What may be written and is not a
/// folder needs the folder around it, so that it can be made and replaced.
pub fn mount_point(files: &FilePolicy, path: &Path, opens: bool) -> Option<PathBuf> {
    let folder = path.ancestors().find(|folder| folder.is_dir());
    let folder = folder
        .filter(|folder| opens && folder.parent().is_some() && files.may_read(folder).allowed);
    folder.or(path.exists().then_some(path)).map(Path::to_owned)
}

/// The existing paths that have to be mounted writable for one layer's grants.
fn anchors(layer: &Layer, guarded: bool) -> BTreeSet<PathBuf> {
    let literals = layer.allow_write.literals().map(|(path, _)| path);
    let grants = literals.chain(layer.allow_write.globs().map(|(glob, _)| glob.base()));
    let anchor = |path: &Path| {
        // The folder around a file is better, as the file can then be replaced.
        let folder = path.ancestors().find(|folder| folder.is_dir());
        let folder = folder.filter(|folder| guarded && layer.deny_read.covering(folder).is_none());
        folder.or(path.exists().then_some(path)).map(Path::to_owned)
    };
    grants.filter_map(anchor).collect()
}

/// The existing paths at which access may change, and the folders that hide one from inspection.
fn points(
    files: &FilePolicy,
    anchors: &[BTreeSet<PathBuf>],
) -> (BTreeSet<PathBuf>, BTreeSet<PathBuf>) {
    let mut points: BTreeSet<PathBuf> = anchors.iter().flatten().cloned().collect();
    let mut closed = BTreeSet::new();
    for layer in files.layers() {
        let lists = [
            (&layer.deny_read, true),
            (&layer.allow_read, false),
            (&layer.deny_write, false),
        ];
        let entries = lists
            .into_iter()
            .flat_map(|(list, hides)| list.literals().map(move |(path, _)| (path, hides)));
        for (path, hides) in entries {
            match fs::symlink_metadata(path) {
                Ok(status) if status.is_symlink() => {}
                Ok(_) => drop(points.insert(path.to_owned())),
                Err(error)
                    if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
                // A closed folder or a dead mount is in the way, and could open later.
                Err(_) if hides => {
                    let is_entered = |folder: &Path| folder.join(".").is_dir();
                    let in_the_way = path
                        .ancestors()
                        .find(|at| at.parent().is_some_and(is_entered));
                    closed.extend(in_the_way.map(Path::to_owned));
                }
                Err(_) => {}
            }
        }
    }
    if !files.may_read(Path::new("/")).allowed {
        let entries = fs::read_dir("/").into_iter().flatten().flatten();
        points.extend(
            entries
                .map(|entry| entry.path())
                .filter(|path| !path.is_symlink()),
        );
    }
    points.extend(closed.iter().cloned());
    points.remove(Path::new("/"));
    (points, closed)
}

fn render(files: &FilePolicy, planned: &[(PathBuf, MountAccess)], cwd: &Path) -> Vec<Mount> {
    let links = files.layers().iter().flat_map(|layer| &layer.approaches);
    let links: BTreeSet<_> = links
        .filter(|link| link.iter().count() > 2 && !files.may_read(link).allowed)
        .collect();
    let mut mounts = Vec::new();
    for (index, (path, access)) in planned.iter().enumerate() {
        let mut inside = planned
            .get(index + 1)
            .map(|(next, _)| next)
            .into_iter()
            .chain(links.iter().copied());
        let entered = cwd.starts_with(path) || inside.any(|next| next.starts_with(path));
        mounts.push(match access {
            MountAccess::Writable => mount("bind", path, path, "rbind rw nosuid nodev"),
            MountAccess::Mirror => mount(MIRROR, path, path, "ro nosuid nodev"),
            MountAccess::ReadOnly => mount("bind", path, path, "rbind ro nosuid nodev"),
            MountAccess::Hidden if path.metadata().is_ok_and(|status| !status.is_dir()) => {
                mount("bind", MASK, path, "bind ro nosuid nodev noexec")
            }
            MountAccess::Hidden if entered => {
                mount("tmpfs", "tmpfs", path, "ro nosuid nodev noexec mode=111")
            }
            MountAccess::Hidden => mount("tmpfs", "tmpfs", path, "ro nosuid nodev noexec mode=000"),
        });
    }
    mounts.extend(
        links
            .iter()
            .map(|link| mount("bind", link, link, &format!("bind {COPY_SYMLINK}"))),
    );
    mounts
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::policy::Context;

    fn plan(files: Value, guarded: bool) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        for file in [
            "home/.ssh/key",
            "home/bin/tool",
            "work/a/b/locked",
            "work/.env",
            "work/.git/config",
        ] {
            fs::create_dir_all(top.join(file).parent().unwrap()).unwrap();
            fs::write(top.join(file), "").unwrap();
        }
        let settings = serde_json::from_value(json!({"filesystem": files})).unwrap();
        let context = Context::new(top.join("work"), Some(top.join("home")));
        let mut policy = FilePolicy::new(&[settings], &context, false).unwrap();
        policy.expand_reads().unwrap();
        if !guarded {
            policy.expand_writes().unwrap();
        }
        let line = |mount: &Mount| {
            let options = mount.options().as_ref().unwrap();
            let masked = mount.source().as_deref() == Some(Path::new(MASK));
            let how = if masked {
                "mask"
            } else {
                options
                    .iter()
                    .find(|o| o.starts_with("mode"))
                    .unwrap_or(&options[1])
            };
            format!(
                "{} {how}",
                mount.destination().strip_prefix(&top).unwrap().display()
            )
        };
        Planner::new(&policy, &context.cwd, None, guarded)
            .stored(&policy)
            .mounts
            .iter()
            .map(line)
            .collect()
    }

    #[test]
    fn a_mount_is_planned_only_where_access_changes() {
        let files = json!({
            "denyRead": ["~", "~/.ssh", "**/.env", "absent"],
            "allowRead": ["~/bin"],
            "allowWrite": [".", "a", "not/yet"],
            "denyWrite": ["a/b/locked", "~/bin/tool"],
        });
        let expected = [
            "home mode=111",
            "home/bin ro",
            "work rw",
            "work/.env mask",
            "work/a/b/locked ro",
        ];
        assert_eq!(plan(files, true), expected);
    }

    #[test]
    fn without_a_guard_what_exists_is_frozen_and_its_folders_are_pinned() {
        let files = json!({"allowWrite": ["."], "denyWrite": ["**/locked"]});
        let expected = [
            "work rw",
            "work/.git rw",
            "work/.git/config ro",
            "work/a rw",
            "work/a/b rw",
            "work/a/b/locked ro",
        ];
        assert_eq!(plan(files, false), expected);
    }
}
