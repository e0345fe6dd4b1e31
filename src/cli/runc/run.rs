//! `run`: of a container by its id as in runc, or of a bundle by its folder.

use std::path::Path;

use anyhow::{Context, Result};
use srt_oci::{Node, Root};

use super::flags::{Globals, Run};

impl Run {
    pub(super) fn names_bundle(&self) -> bool {
        let is_path = self.id.contains('/') || Path::new(&self.id).join("config.json").is_file();
        is_path && self.create.bundle.is_none()
    }

    pub(super) fn carry_out(&self, globals: &Globals, root: &Root, node: &Node) -> Result<u8> {
        let name = self.names_bundle().then(|| self.name()).transpose()?;
        let mut creation = super::creation(globals, &self.create, &self.id, node, self.detach);
        if let Some(name) = &name {
            (creation.id, creation.bundle) = (name, self.id.as_ref());
        }
        if !self.detach && !self.no_subreaper {
            rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        }
        creation.run(root, self.keep)
    }

    /// The folder's name. A run that nobody will ask for by name adds its pid, so that any number
    /// can go on at once.
    fn name(&self) -> Result<String> {
        let folder = Path::new(&self.id)
            .canonicalize()
            .with_context(|| format!("opening the bundle {}", self.id))?;
        let name = folder
            .file_name()
            .unwrap_or("root".as_ref())
            .to_string_lossy();
        let plain = |c: char| c.is_ascii_alphanumeric() || "_+-.".contains(c);
        let name = name.trim_start_matches('.').replace(|c| !plain(c), "_");
        Ok(if self.detach || self.keep {
            name
        } else {
            format!("{name}-{}", std::process::id())
        })
    }
}
