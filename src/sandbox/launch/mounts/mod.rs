//! Carrying out a spec's mounts on the root that is already there. Nothing pivots: the root is made
//! read-only in place, and each mount is attached on top by descriptor.

pub mod mirror;
pub mod options;
mod table;
pub mod trees;

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
pub use trees::label_with;

use anyhow::{Context, Result, bail};
use config_translator::oci;
use config_translator::policy::files::resolve;
use oci_spec::runtime::{Mount, Spec};
use rustix::fs::{Mode, OFlags, StatVfsMountFlags};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, MountPropagationFlags, mount_change};
use srt_proxy::credentials::Shown;
use table::Table;
use trees::FilesystemId;

/// Where the sandbox's own files appear.
pub const OWN_FOLDER: &str = "/dev/srt";

/// What a launch adds to the mounts of the spec.
#[derive(Default)]
pub struct Extras<'a> {
    pub shown: &'a [Shown],
    pub mirrors: Option<&'a BTreeMap<PathBuf, oci::Mirror>>,
    /// For a workload that overrides file modes, and so could list an empty folder of mode 0.
    /// Hidden folders are then covered by one of this process's own in `/proc`, which nothing
    /// under the workload's Landlock rules can open. So the caller must be the guard.
    pub seals: bool,
    /// The caller's terminal, which becomes `/dev/console` so that it has a name inside.
    pub terminal: Option<PathBuf>,
    /// If a fresh `/proc` is forbidden, keep the host's.
    pub may_keep_proc: bool,
}

/// Cuts this mount namespace off from the host's. It is the first step that needs privilege there.
pub fn isolate() -> rustix::io::Result<()> {
    mount_change(
        "/",
        MountPropagationFlags::REC | MountPropagationFlags::PRIVATE,
    )
}

/// Builds a host bundle's filesystem, after [`isolate`], and enters its working directory.
/// Gives the filesystems that only we can write.
pub fn build(spec: &Spec, extras: &Extras<'_>) -> Result<Vec<FilesystemId>> {
    let mut mounts = spec.mounts().clone().unwrap_or_default();
    mounts.extend(
        extras
            .terminal
            .iter()
            .map(|name| oci::mount("bind", name, "/dev/console", "bind ro nosuid noexec")),
    );
    let linux = spec.linux().as_ref();
    let frozen = linux
        .and_then(|linux| linux.readonly_paths().as_deref())
        .unwrap_or_default();
    if linux
        .and_then(|linux| linux.masked_paths().as_ref())
        .is_some_and(|paths| !paths.is_empty())
    {
        bail!("linux.maskedPaths: a bundle whose root is / hides paths with filesystem.denyRead");
    }
    let is_writable = spec.root().as_ref().and_then(|root| root.readonly()) != Some(true);
    let cwd = spec
        .process()
        .as_ref()
        .map_or(Path::new("/"), |process| process.cwd());
    apply(&mounts, frozen, is_writable, cwd, extras)
}

/// Puts the file rules on a container's finished root, and enters `cwd`.
pub fn restrict(
    plan: &oci::MountPlan,
    cwd: &Path,
    temporary: Vec<Mount>,
    extras: &Extras<'_>,
) -> Result<Vec<FilesystemId>> {
    // These two stay as the engine made them.
    let mut mounts: Vec<_> = ["/dev", "/proc"]
        .map(|path| oci::mount("bind", path, path, "rbind rw"))
        .into();
    mounts.push(oci::mount(
        "tmpfs",
        "tmpfs",
        OWN_FOLDER,
        "ro nosuid nodev mode=755",
    ));
    mounts.extend(temporary);
    mounts.extend_from_slice(&plan.mounts);
    apply(&mounts, &[], plan.root_is_writable, cwd, extras)
}

fn apply(
    mounts: &[Mount],
    frozen: &[String],
    is_writable: bool,
    cwd: &Path,
    extras: &Extras<'_>,
) -> Result<Vec<FilesystemId>> {
    let doing = |mount: &Mount| format!("mounting {}", mount.destination().display());
    // Sources are taken first, while they are still writable and uncovered.
    let steps = mounts
        .iter()
        .map(|mount| options::prepare(mount).with_context(|| doing(mount)));
    let steps = steps.collect::<Result<Vec<_>>>()?;
    let mut flags = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    flags.set(MountAttrFlags::MOUNT_ATTR_RDONLY, !is_writable);
    let root = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    srt_sys::mount::restrict(root.as_fd(), flags, true)
        .context("making the root read-only, which needs Linux 5.12")?;

    let mut table = Table::default();
    for (mount, step) in mounts.iter().zip(steps) {
        let is_in_place = mount.source().as_ref() == Some(mount.destination());
        match table.carry_out(step, mount.destination(), extras) {
            // The host is replacing it, and the watcher mounts what takes its place.
            Err(error) if is_in_place && error.downcast_ref() == Some(&Errno::NOENT) => {}
            done => done.with_context(|| doing(mount))?,
        }
    }
    for path in frozen {
        table
            .freeze(Path::new(path))
            .with_context(|| format!("making {path} read-only"))?;
    }
    for (index, file) in extras.shown.iter().enumerate() {
        table
            .show(index, &resolve(&file.path).path, &file.content)
            .with_context(|| format!("showing {}", file.path.display()))?;
    }
    let own = table
        .finish(cwd)
        .context("sealing the sandbox's own folders")?;

    match rustix::process::chdir(cwd) {
        // A folder above it is closed to us. The inherited one is as good, unless it was covered.
        Err(Errno::ACCESS)
            if !mounts
                .iter()
                .any(|mount| cwd.starts_with(mount.destination())) =>
        {
            Ok(())
        }
        entered => entered
            .with_context(|| format!("entering {}; start from another folder", cwd.display())),
    }?;
    Ok(own)
}

/// A copy of this process's mounts that is attached nowhere.
pub fn copy_root() -> Result<std::os::fd::OwnedFd> {
    let flags = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    options::handle(Path::new("/"))
        .and_then(|root| options::copy(&root, flags))
        .context("copying the mounts")
}

/// Whether the mount that holds `folder` is read-only.
pub fn is_read_only(folder: &Path) -> bool {
    rustix::fs::statvfs(folder).is_ok_and(|found| found.f_flag.contains(StatVfsMountFlags::RDONLY))
}
