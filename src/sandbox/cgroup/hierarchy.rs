//! The cgroup filesystems of this host.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

pub const MOUNT: &str = "/sys/fs/cgroup";
/// Our name for the version 2 hierarchy, and its usual folder beside those of version 1.
pub const UNIFIED: &str = "unified";

pub fn is_unified() -> bool {
    rustix::fs::statfs(MOUNT).is_ok_and(|found| found.f_type == libc::CGROUP2_SUPER_MAGIC)
}

/// Each hierarchy's mount, by the controllers that it has.
pub fn hierarchies() -> BTreeMap<String, PathBuf> {
    if is_unified() {
        return [(UNIFIED.to_owned(), MOUNT.into())].into();
    }
    let folders = fs::read_dir(MOUNT)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let mounted = folders.filter(|entry| entry.path().join("cgroup.procs").exists());
    mounted
        .map(|entry| {
            (
                entry.file_name().to_string_lossy().into_owned(),
                entry.path(),
            )
        })
        .collect()
}

/// Whether a hierarchy's name, such as `cpu,cpuacct`, lists `controller`.
pub fn has(hierarchy: &str, controller: &str) -> bool {
    hierarchy.split(',').any(|one| one == controller)
}

/// The folder that `process` is in, in one hierarchy.
pub fn folder_of(process: impl std::fmt::Display, name: &str, mount: &Path) -> Option<PathBuf> {
    let table = fs::read_to_string(format!("/proc/{process}/cgroup")).ok()?;
    table.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let listed = if controllers.is_empty() {
            UNIFIED
        } else {
            controllers.trim_start_matches("name=")
        };
        listed
            .split(',')
            .any(|one| has(name, one))
            .then(|| mount.join(path))
    })
}

/// A folder and those beneath it, each before its children.
pub fn tree(top: &Path) -> Vec<PathBuf> {
    let (mut folders, mut next) = (vec![top.to_owned()], 0);
    while let Some(folder) = folders.get(next) {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        folders.extend(
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
        next += 1;
    }
    folders
}

pub fn make_folder(hierarchy: &str, folder: &Path) -> io::Result<()> {
    let Some(parent) = folder
        .parent()
        .filter(|_| folder.starts_with(MOUNT) && folder != Path::new(MOUNT))
    else {
        return Ok(());
    };
    let has_cpuset = has(hierarchy, "cpuset");
    let text = |file: PathBuf| fs::read_to_string(file).map(|text| text.trim().to_owned());
    // A new cpuset has no processors or memory, and a parent may be as new as this one.
    if !parent.exists()
        || (has_cpuset && text(parent.join("cpuset.mems")).is_ok_and(|mems| mems.is_empty()))
    {
        make_folder(hierarchy, parent)?;
    }
    if hierarchy == UNIFIED {
        hand_down_controllers(parent);
    }
    match fs::create_dir(folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        result => result?,
    }
    for file in ["cpuset.cpus", "cpuset.mems"]
        .into_iter()
        .filter(|_| has_cpuset)
    {
        if text(folder.join(file))?.is_empty() {
            write(&folder.join(file), text(parent.join(file))?)?;
        }
    }
    Ok(())
}

/// Offers each controller to the cgroups below `folder`. A limit whose controller cannot be had
/// fails later, by name.
pub fn hand_down_controllers(folder: &Path) {
    let names = |file| fs::read_to_string(folder.join(file)).unwrap_or_default();
    if folder != Path::new(MOUNT) && is_unified() {
        folder.parent().map(hand_down_controllers);
    }
    let enabled = names("cgroup.subtree_control");
    for name in names("cgroup.controllers").split_ascii_whitespace() {
        if is_unified() && !enabled.split_ascii_whitespace().any(|one| one == name) {
            let _ = write(&folder.join("cgroup.subtree_control"), format!("+{name}"));
        }
    }
}

/// Writes a control file in one call, and never makes one.
pub fn write(file: &Path, value: impl std::fmt::Display) -> io::Result<()> {
    fs::OpenOptions::new()
        .write(true)
        .open(file)?
        .write_all(value.to_string().as_bytes())
}
