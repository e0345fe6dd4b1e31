//! Bind sources that a container's root, in a user namespace, has no right to walk to, or
//! that are idmapped.
//!
//! They are taken outside, and shown to libcontainer under a path that it can reach.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use oci_spec::runtime::LinuxNamespaceType as Kind;
use rustix::fs::{CWD, FileType, fstat};
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags, mount, move_mount, open_tree};

use crate::namespaces;

/// Every host has it, and nothing needs it while a container is built.
const PLACE: &str = "/dev/pts";

#[derive(Debug, Default)]
pub struct Staging(Vec<OwnedFd>);

fn place(index: usize) -> PathBuf {
    Path::new(PLACE).join(index.to_string())
}

impl Staging {
    /// Gives the path to bind instead of `source`, which is the same if anyone can walk to it.
    pub fn take(&mut self, source: PathBuf) -> Result<PathBuf> {
        let is_closed = |folder: &Path| {
            folder
                .metadata()
                .is_ok_and(|found| found.permissions().mode() & 0o001 == 0)
        };
        let ways = [source.canonicalize().unwrap_or_default(), source.clone()];
        if !ways
            .iter()
            .flat_map(|way| way.ancestors().skip(1))
            .any(is_closed)
        {
            return Ok(source);
        }
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE;
        self.0.push(
            open_tree(CWD, &source, flags)
                .with_context(|| format!("its source {}", source.display()))?,
        );
        Ok(place(self.0.len() - 1))
    }

    /// Gives the path of `source` with its owners mapped.
    pub fn take_mapped(
        &mut self,
        source: &Path,
        is_tree: bool,
        mapping: &super::idmap::Mapping,
    ) -> Result<PathBuf> {
        let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        flags.set(OpenTreeFlags::AT_RECURSIVE, is_tree);
        let tree = open_tree(CWD, source, flags)
            .with_context(|| format!("its source {}", source.display()))?;
        srt_sys::mount::map_ids(
            tree.as_fd(),
            mapping.namespace.as_fd(),
            mapping.is_recursive,
        )
        .context("idmap, which not every filesystem supports")?;
        self.0.push(tree);
        Ok(place(self.0.len() - 1))
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.iter().map(AsFd::as_fd)
    }

    /// For the container's root, before libcontainer starts. It all goes with the old root.
    pub fn lay_out(&self) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        namespaces::make(Kind::Mount)?;
        rustix::mount::mount_change(PLACE, rustix::mount::MountPropagationFlags::PRIVATE)?;
        mount("tmpfs", PLACE, "tmpfs", MountFlags::empty(), None)?;
        for (index, tree) in self.0.iter().enumerate() {
            match FileType::from_raw_mode(fstat(tree)?.st_mode) {
                FileType::Directory => std::fs::create_dir(place(index))?,
                _ => std::fs::write(place(index), "")?,
            }
            move_mount(
                tree,
                "",
                CWD,
                place(index),
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
            )?;
        }
        Ok(())
    }
}
