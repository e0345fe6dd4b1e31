//! Making the mounts agree with a grant or a revocation, with no moment in which a secret shows.

use std::path::Path;

use anyhow::{Context, Result};
use config_translator::oci::MountPlan;
use config_translator::policy::files::FilePolicy;
use rustix::fs::{CWD, FileType};
use rustix::mount::{MountAttrFlags, OpenTreeFlags, open_tree};

use super::remount::Remounter;
use super::view::status;
use crate::launch::mounts::options::{self, Step};
use crate::launch::mounts::trees;

impl Remounter {
    /// Shows `top` as `plan` has it. `shown` is as for [`Self::apply`].
    pub fn replace(
        &mut self,
        top: &Path,
        plan: &MountPlan,
        files: &FilePolicy,
        shown: &dyn Fn(&Path) -> Option<usize>,
    ) -> Result<()> {
        // The way to it may lead through a hidden folder.
        self.apply(
            plan,
            files,
            &|path| path != top && top.starts_with(path),
            shown,
        )?;
        let planned = plan.mounts.iter().find(|mount| mount.destination() == top);
        let Some(mount) = planned.filter(|mount| options::bind_source(mount).is_some()) else {
            return if files.may_read(top).allowed {
                Ok(())
            } else {
                self.hide(top)
            };
        };
        let is_read_only = mount
            .options()
            .iter()
            .flatten()
            .any(|option| option == "ro");
        let real = status(CWD, top)?;
        let seen = self.view.status(top).ok().filter(|seen| seen.id == real.id);
        if seen.is_some_and(|seen| seen.is_mount) && self.flip(top, is_read_only).is_ok() {
            return Ok(());
        }
        if seen.is_some() && self.view.is_read_only(top) == is_read_only {
            return Ok(());
        }
        let Step::Attach(tree) = options::prepare(mount)? else {
            return Ok(());
        };
        if real.kind != FileType::Directory {
            return Ok(self.view.attach(&tree, top)?);
        }
        self.view.make_folder(top)?;
        let real_view = self.view.turn_to_copy().context("copying the mounts")?;
        let mut furnish = || {
            let folder = self.view.open(top)?;
            self.view.visit(|| trees::move_onto(&tree, &folder))?;
            let beneath = MountPlan {
                mounts: plan
                    .mounts
                    .iter()
                    .filter(|mount| mount.destination().starts_with(top))
                    .cloned()
                    .collect(),
                ..plan.clone()
            };
            self.apply(&beneath, files, &|_| true, shown)?;
            let whole = OpenTreeFlags::OPEN_TREE_CLONE
                | OpenTreeFlags::OPEN_TREE_CLOEXEC
                | OpenTreeFlags::AT_EMPTY_PATH
                | OpenTreeFlags::AT_RECURSIVE;
            let folder = self.view.open(top)?;
            anyhow::Ok(self.view.visit(|| open_tree(&folder, "", whole))?)
        };
        let furnished = furnish();
        self.view.turn_back(real_view);
        Ok(self.view.cover(&furnished?, top)?)
    }

    /// What stands in for a folder may be a mirror, which [`Self::mask`] would take for a mask.
    fn hide(&mut self, path: &Path) -> Result<()> {
        if path.is_dir() && self.view.open(path).is_ok() {
            return Ok(self.view.cover(&self.folder_mask()?, path)?);
        }
        self.mask(path)
    }

    /// Changes a mount where it is, so that those who are inside it see that too. The kernel refuses
    /// to make one read-only while a file on it is open for writing.
    fn flip(&self, top: &Path, is_read_only: bool) -> rustix::io::Result<()> {
        use std::os::fd::AsFd;
        let mount = self.view.open(top)?;
        self.view.visit(|| match is_read_only {
            true => {
                srt_sys::mount::restrict(mount.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY, false)
            }
            false => srt_sys::mount::make_writable(mount.as_fd()),
        })
    }
}
