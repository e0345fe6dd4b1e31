//! The temporary folder of a sandbox that has no mounts of its own, or of `doctor`'s trial.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use srt_proxy::credentials::Shown;
use srt_sys::random::random_hex;

/// A folder that only its owner can enter. It is removed when dropped.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn new() -> Result<Self> {
        let above = std::env::temp_dir();
        let make = || {
            let path = above
                .canonicalize()?
                .join(format!("srt-{}", &random_hex()?[..12]));
            DirBuilder::new().mode(0o700).create(&path)?;
            let scratch = Self(path);
            fs::create_dir(scratch.temp()).map(|()| scratch)
        };
        make().with_context(|| {
            format!(
                "making a temporary folder in {}; TMPDIR names another place",
                above.display()
            )
        })
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The part that the workload may write.
    pub fn temp(&self) -> PathBuf {
        self.0.join("tmp")
    }

    pub fn show(&self, files: &[Shown]) -> Result<()> {
        let write = |file: &Shown| {
            fs::write(&file.path, &file.content)
                .with_context(|| format!("writing {}", file.path.display()))
        };
        files
            .iter()
            .filter(|file| file.path.starts_with(&self.0))
            .try_for_each(write)
    }

    /// Call it once the workload is gone. It may have left folders that it closed to itself.
    pub fn remove(&self) {
        if fs::remove_dir_all(&self.0).is_ok() {
            return;
        }
        let mut pending = vec![self.0.clone()];
        while let Some(folder) = pending.pop() {
            let _ = fs::set_permissions(&folder, Permissions::from_mode(0o700));
            let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
            pending.extend(
                entries
                    .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                    .map(|entry| entry.path()),
            );
        }
        let _ = fs::remove_dir_all(&self.0);
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.remove();
    }
}
