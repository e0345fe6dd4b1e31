//! A bundle's mounts: checked, put in a form that libcontainer handles, and finished after it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use oci_spec::runtime::{LinuxNamespaceType, Mount};
use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::mount::MountAttrFlags;
use srt_sandbox::cgroup;
use srt_sandbox::cgroup::Cgroup;
use srt_sandbox::launch::mounts::trees;
use srt_sys::procfs::is_rootless;

use super::idmap::Mapping;
use super::options::{prevails, propagation, take, translate};
use super::staging::Staging;
use super::{copy_up, procfs};
use crate::bundle::Bundle;

#[derive(Debug)]
struct Entry {
    mount: Mount,
    /// What libcontainer does not know, and `ro` where more is put into the mount first.
    late: MountAttrFlags,
    /// libcontainer passes over these options.
    propagation: Option<(u64, bool)>,
    /// For `tmpcopyup`: the image's folder that it covers.
    covered: Option<OwnedFd>,
}

#[derive(Debug)]
pub struct Mounts {
    entries: Vec<Entry>,
    staging: Staging,
    root_propagation: Option<(&'static str, u64, bool)>,
    read_only_root: bool,
    /// `linux.maskedPaths`, which can bury a mount.
    masked: Vec<String>,
    label: Option<String>,
}

impl Mounts {
    pub fn plan(bundle: &Bundle, cgroup: Option<&Cgroup>) -> Result<Self> {
        let root_propagation = match bundle.linux.rootfs_propagation().as_deref() {
            None | Some("") => None,
            Some(word) => Some(
                propagation(word)
                    .with_context(|| format!("linux.rootfsPropagation: unknown value {word:?}"))?,
            ),
        };
        let read_only_root = bundle
            .spec
            .root()
            .as_ref()
            .is_some_and(|root| root.readonly() == Some(true));
        let mut plan = Self {
            entries: Vec::new(),
            staging: Staging::default(),
            root_propagation,
            read_only_root,
            label: bundle.mount_label().map(str::to_owned),
            masked: bundle.linux.masked_paths().clone().unwrap_or_default(),
        };
        // libcontainer makes the links in /dev by a path of the host's, which would follow this one.
        ensure!(
            !bundle.rootfs.join("dev").is_symlink(),
            "the image's /dev is a symbolic link; it must be a folder"
        );
        let image = fs::open(
            &bundle.rootfs,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        for mount in bundle.spec.mounts().iter().flatten() {
            plan.add(mount.clone(), bundle, image.as_fd(), cgroup)
                .with_context(|| format!("mounts: {}", mount.destination().display()))?;
        }
        Ok(plan)
    }

    fn add(
        &mut self,
        mut mount: Mount,
        bundle: &Bundle,
        image: BorrowedFd<'_>,
        cgroup: Option<&Cgroup>,
    ) -> Result<()> {
        let mut options = translate(&mount)?;
        let is_bind = libcontainer::rootfs::utils::is_bind(&mount);
        let kind = if is_bind {
            "bind".to_owned()
        } else {
            mount.typ().clone().context("it has no type")?
        };
        let source = mount
            .source()
            .clone()
            .filter(|source| !source.as_os_str().is_empty());
        let source = if is_bind {
            bundle.folder.join(source.context("it has no source")?)
        } else {
            source.unwrap_or(kind.clone().into())
        };
        // As runc does, it takes a destination that is spelled from the host's root too.
        let named = Path::new("/").join(
            mount
                .destination()
                .strip_prefix(&bundle.rootfs)
                .unwrap_or(mount.destination()),
        );
        // Such a source is looked up once the earlier mounts are made.
        let is_inside = source.strip_prefix(&bundle.rootfs).is_ok_and(|rest| {
            self.entries.iter().any(|entry| {
                Path::new("/")
                    .join(rest)
                    .starts_with(entry.mount.destination())
            })
        });
        let (destination, in_image) = self.resolve(&bundle.rootfs, &named)?;
        check_destination(&kind, &source, &named, &destination)?;
        let is_mapped = bundle.namespace(LinuxNamespaceType::User).is_some() && !is_rootless();
        let source = if let Some(mapping) = Mapping::of(&mount, &mut options, bundle)? {
            ensure!(
                is_bind && !is_inside,
                "only a bind mount from outside the container can be idmapped"
            );
            self.staging.take_mapped(
                &source,
                options.iter().any(|word| word == "rbind"),
                &mapping,
            )?
        } else if is_bind && is_mapped && !is_inside {
            self.staging.take(source)?
        } else {
            source
        };

        let propagation = options
            .iter()
            .rev()
            .find_map(|word| propagation(word))
            .map(|(_, flag, tree)| (flag, tree));
        let copies = take(&mut options, &["tmpcopyup"]);
        ensure!(
            !copies || kind == "tmpfs",
            "the option tmpcopyup is only for a tmpfs"
        );
        let covered = (in_image && kind == "tmpfs")
            .then(|| open_folder(image, &destination).ok())
            .flatten();
        if let Some(folder) = covered
            .as_ref()
            .filter(|_| !options.iter().any(|word| word.starts_with("mode=")))
        {
            options.push(format!("mode={:o}", fs::fstat(folder)?.st_mode & 0o7777));
        }
        let mut late = MountAttrFlags::empty();
        late.set(
            MountAttrFlags::MOUNT_ATTR_NOSYMFOLLOW,
            prevails(&options, "nosymfollow", "symfollow"),
        );
        take(&mut options, &["nosymfollow", "symfollow"]);
        // libcontainer would leave version 1 hierarchies writable, whatever the options say.
        let hierarchies =
            (kind == "cgroup" && !cgroup::is_unified()).then(|| cgroup::legacy_view(cgroup));
        let read_only = prevails(&options, "ro", "rw");
        let seal =
            read_only && (copies || hierarchies.is_some() || destination == Path::new("/dev"));
        let mut binds = Vec::new();
        for (name, folder) in hierarchies.iter().flatten() {
            let mut bind = Mount::default();
            bind.set_destination(destination.join(name))
                .set_source(Some(folder.clone()));
            bind.set_typ(Some("bind".into()))
                .set_options(Some(options.clone()));
            binds.push(Entry {
                mount: bind,
                late,
                propagation: None,
                covered: None,
            });
        }
        if seal {
            take(&mut options, &["ro"]);
            late |= MountAttrFlags::MOUNT_ATTR_RDONLY;
        }
        // Only a filesystem of the container's own can have one label for all.
        if matches!(&*kind, "tmpfs" | "devpts") || hierarchies.is_some() {
            options.extend(
                self.label
                    .iter()
                    .filter(|_| !options.iter().any(|word| word.starts_with("context=")))
                    .map(|label| format!("context={label}"))
                    .collect::<Vec<_>>(),
            );
        }
        mount
            .set_uid_mappings(None)
            .set_gid_mappings(None)
            .set_typ(Some(kind))
            .set_source(Some(source))
            .set_destination(destination);
        if hierarchies.is_some() {
            options.push("mode=755".into());
            mount
                .set_typ(Some("tmpfs".into()))
                .set_source(Some("tmpfs".into()));
        }
        mount.set_options(Some(options));
        self.entries.push(Entry {
            mount,
            late,
            propagation,
            covered: covered.filter(|_| copies),
        });
        self.entries.append(&mut binds);
        Ok(())
    }

    /// Follows the image's links, which libcontainer cannot do for a dangling one. Also says whether
    /// the place is still the image's, rather than inside an earlier mount.
    fn resolve(&self, rootfs: &Path, named: &Path) -> Result<(PathBuf, bool)> {
        let mounted = |path: &Path| {
            self.entries
                .iter()
                .any(|entry| path.starts_with(entry.mount.destination()))
        };
        if mounted(named)
            && !named
                .components()
                .any(|part| part == std::path::Component::ParentDir)
        {
            return Ok((named.to_owned(), false));
        }
        let resolved = Path::new("/").join(safe_path::scoped_resolve(rootfs, named)?);
        let in_image = !mounted(&resolved);
        Ok((resolved, in_image))
    }

    pub fn for_libcontainer(&self) -> Vec<Mount> {
        self.entries
            .iter()
            .map(|entry| entry.mount.clone())
            .collect()
    }

    pub fn root_propagation(&self) -> Option<String> {
        self.root_propagation.map(|(name, ..)| name.to_owned())
    }

    /// The descriptors that [`Self::finish`] needs. They lead to the host, so close them after it.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.entries
            .iter()
            .filter_map(|entry| Some(entry.covered.as_ref()?.as_fd()))
            .chain(self.staging.descriptors())
    }

    /// Does what must come before libcontainer, in the container's first process.
    pub fn prepare(&self) -> Result<()> {
        super::become_root()?;
        self.staging
            .lay_out()
            .context("reaching the sources of bind mounts")
    }

    /// Does what libcontainer left undone, inside the container.
    pub fn finish(&self, cwd: &Path) -> Result<()> {
        let root = fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        if let Some((_, flag, true)) = self.root_propagation {
            srt_sys::mount::set_propagation(root.as_fd(), flag, true)
                .context("linux.rootfsPropagation")?;
        }
        for (at, entry) in self.entries.iter().enumerate() {
            let path = entry.mount.destination();
            let buried = self.entries[at + 1..]
                .iter()
                .any(|later| path.starts_with(later.mount.destination()));
            if let Some(label) = self
                .label
                .as_ref()
                .filter(|_| !buried && entry.mount.typ().as_deref() == Some("mqueue"))
            {
                fs::fsetxattr(
                    open_folder(root.as_fd(), path)?,
                    "security.selinux",
                    label.as_bytes(),
                    fs::XattrFlags::empty(),
                )
                .context("linux.mountLabel")?;
            }
            if !buried {
                entry
                    .finish(root.as_fd(), &self.masked)
                    .with_context(|| format!("mounts: {}", path.display()))?;
            }
        }
        self.label_masks(root.as_fd())
            .context("linux.mountLabel: linux.maskedPaths")?;
        // If it cannot be made, entering it fails with the cause. A link of /proc is not followed,
        // since it could lead to the host.
        if open(root.as_fd(), cwd, OFlags::PATH).is_err() {
            let mut folder = PathBuf::new();
            for part in cwd {
                if let Ok(parent) = open(root.as_fd(), &folder, OFlags::PATH) {
                    let _ = fs::mkdirat(parent, part, Mode::from_raw_mode(0o755));
                }
                folder.push(part);
            }
        }
        if self.read_only_root {
            srt_sys::mount::restrict(root.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY, false)
                .context("root.readonly")?;
        }
        Ok(())
    }

    /// libcontainer's masks have the runtime's label, so listing one would fail rather than show nothing.
    fn label_masks(&self, root: BorrowedFd<'_>) -> rustix::io::Result<()> {
        let Some(label) = &self.label else {
            return Ok(());
        };
        let folder = |path: &String| open(root, path.as_ref(), OFlags::PATH | OFlags::DIRECTORY);
        for mask in self.masked.iter().flat_map(folder) {
            let empty = trees::make("tmpfs", trees::INERT, &[&format!("context={label}")])?;
            trees::move_onto(&empty, &mask)?;
        }
        Ok(())
    }
}

impl Entry {
    fn finish(&self, root: BorrowedFd<'_>, masked: &[String]) -> Result<()> {
        let path = self.mount.destination();
        if let Some(covered) = &self.covered {
            copy_up::copy(covered.as_fd(), open_folder(root, path)?.as_fd())
                .context("tmpcopyup")?;
        }
        if self.late.is_empty() && self.propagation.is_none() {
            return Ok(());
        }
        // A mount that a mask has buried needs nothing more. Its propagation restricts nothing.
        let may_be_gone = self.late.is_empty() || masked.iter().any(|mask| path.starts_with(mask));
        let mount = match open(root, path, OFlags::PATH) {
            Err(rustix::io::Errno::NOENT) if may_be_gone => {
                return Ok(());
            }
            mount => mount?,
        };
        if !self.late.is_empty() {
            srt_sys::mount::restrict(mount.as_fd(), self.late, false)?;
        }
        if let Some((flag, tree)) = self.propagation {
            srt_sys::mount::set_propagation(mount.as_fd(), flag, tree)?;
        }
        Ok(())
    }
}

fn check_destination(kind: &str, source: &Path, named: &Path, resolved: &Path) -> Result<()> {
    if matches!(kind, "proc" | "sysfs") {
        ensure!(
            named == resolved,
            "filesystem {kind} must be mounted on ordinary directory, not through a link"
        );
    }
    ensure!(
        resolved != Path::new("/"),
        "nothing can be mounted over the root; use root.path"
    );
    // libcontainer would replace /dev/ptmx in the host's folder.
    ensure!(
        kind != "bind" || resolved != Path::new("/dev"),
        "/dev cannot be bound; pass single devices instead"
    );
    let is_proc = || {
        kind == "proc"
            || fs::statfs(source)
                .is_ok_and(|found| kind == "bind" && found.f_type == fs::PROC_SUPER_MAGIC)
    };
    match resolved.strip_prefix("/proc") {
        Ok(rest) if rest.as_os_str().is_empty() && is_proc() => Ok(()),
        Ok(rest) if !procfs::is_replaceable(rest) => {
            bail!("it cannot be mounted because it is inside /proc")
        }
        _ => Ok(()),
    }
}

fn open(root: BorrowedFd<'_>, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    loop {
        match fs::openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve) {
            // Any mount or rename on the host during the walk makes the kernel doubt a `..`.
            Err(rustix::io::Errno::AGAIN) => {}
            result => return result,
        }
    }
}

fn open_folder(root: BorrowedFd<'_>, path: &Path) -> rustix::io::Result<OwnedFd> {
    open(root, path, OFlags::RDONLY | OFlags::DIRECTORY)
}
