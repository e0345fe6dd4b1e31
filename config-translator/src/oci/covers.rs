//! The bind plan: the mounts that hide, reopen, freeze and open paths on a read-only root.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use oci_spec::runtime::Mount;

use super::mount;
use crate::policy::files::{FilePolicy, Layer, is_kernels};

/// What covers a hidden file. On a `nodev` mount nobody can open it, root included.
pub const MASK: &str = "/dev/null";
/// A mount option, also known to crun: make a symlink like the source instead of binding.
pub const COPY_SYMLINK: &str = "copy-symlink";

/// What the file rules ask of the mount table.
#[derive(Clone, Debug)]
pub struct Covers {
    /// Otherwise the root and all its submounts are made read-only first.
    pub root_is_writable: bool,
    /// A folder comes before what is inside it. Sources are as they were before any of this.
    pub mounts: Vec<Mount>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Access {
    Hidden,
    ReadOnly,
    Writable,
}

/// Plans a mount wherever access differs from that of the folder above.
///
/// With a guard the writable area may be wider than the rules, as for a pattern or an absent path.
pub fn covers(files: &FilePolicy, cwd: &Path, guarded: bool) -> Covers {
    let anchors: Vec<_> = files
        .layers()
        .iter()
        .map(|layer| anchors(layer, guarded))
        .collect();
    let (points, closed) = points(files, &anchors);
    let access = |path: &Path| {
        let opens = |(layer, anchors): (&Layer, &BTreeSet<PathBuf>)| {
            let anchored = path.ancestors().any(|folder| anchors.contains(folder));
            let frozen = path
                .ancestors()
                .any(|folder| layer.deny_write.exactly(folder).is_some());
            let private = layer.private.covering(path).is_some();
            !frozen && (private || (!is_kernels(path) && (anchored || layer.writes_by_default)))
        };
        if closed.contains(path) || (!files.may_read(path).allowed && path.parent().is_some()) {
            Access::Hidden
        } else if files.layers().iter().zip(&anchors).all(opens) {
            Access::Writable
        } else {
            Access::ReadOnly
        }
    };
    let root = access(Path::new("/"));
    let mut planned: Vec<(PathBuf, Access)> = Vec::new();
    let mut above: Vec<(&Path, Access)> = vec![(Path::new("/"), root)];
    for point in &points {
        above.retain(|(folder, _)| point.starts_with(folder));
        let (folder, mut inherited) = above[above.len() - 1];
        if files.is_private(point) && !files.is_private(folder) {
            inherited = Access::Writable;
        }
        let wanted = access(point);
        if wanted == inherited {
            continue;
        }
        if !guarded && inherited == Access::Writable {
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
        planned.push((point.clone(), wanted));
        above.push((point, wanted));
    }
    Covers {
        root_is_writable: root == Access::Writable,
        mounts: render(files, &planned, cwd),
    }
    .with_caches(files, guarded)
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

fn render(files: &FilePolicy, planned: &[(PathBuf, Access)], cwd: &Path) -> Vec<Mount> {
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
            Access::Writable => mount("bind", path, path, "rbind rw nosuid nodev"),
            Access::ReadOnly => mount("bind", path, path, "rbind ro nosuid nodev"),
            Access::Hidden if path.metadata().is_ok_and(|status| !status.is_dir()) => {
                mount("bind", MASK, path, "bind ro nosuid nodev noexec")
            }
            Access::Hidden if entered => {
                mount("tmpfs", "tmpfs", path, "ro nosuid nodev noexec mode=111")
            }
            Access::Hidden => mount("tmpfs", "tmpfs", path, "ro nosuid nodev noexec mode=000"),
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
        covers(&policy, &context.cwd, guarded)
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
