//! A folder on the host for one run's sockets and files, which the sandbox can read.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

const LASTING: &str = "lasting";

/// The folder that holds them all.
pub(crate) fn all_runs(suffix: &str) -> std::path::PathBuf {
    format!(
        "/tmp/srt-runs-{}{suffix}",
        rustix::process::geteuid().as_raw()
    )
    .into()
}

/// It is removed when this is dropped, or else by a later run.
pub struct RunFolder {
    path: String,
    _lock: File,
}

impl RunFolder {
    pub fn new() -> Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        // Not `TMPDIR`, since a socket's path has to be short. Inside a sandbox the host's is read-only.
        let inside = if std::env::var_os("SANDBOX_RUNTIME").is_some() {
            "-nested"
        } else {
            ""
        };
        let all = config_translator::policy::files::resolve("/tmp".as_ref())
            .path
            .join(all_runs(inside).file_name().unwrap_or_default());
        let _ = DirBuilder::new().mode(0o700).create(&all);
        let found = all
            .symlink_metadata()
            .with_context(|| format!("cannot make {}", all.display()))?;
        ensure!(
            found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0,
            "{} is not a private folder of yours",
            all.display()
        );
        for other in fs::read_dir(&all)?.flatten().map(|entry| entry.path()) {
            let is_old = other
                .metadata()
                .and_then(|status| status.modified())
                .is_ok_and(|time| {
                    time.elapsed()
                        .is_ok_and(|age| age > Duration::from_secs(60))
                });
            if is_old
                && !other.ends_with(LASTING)
                && File::open(&other).is_ok_and(|folder| folder.try_lock().is_ok())
            {
                let _ = fs::remove_dir_all(other);
            }
        }
        let path = format!("{}/{:.12}", all.display(), srt_sys::random::random_hex()?);
        fs::create_dir(&path).with_context(|| format!("cannot make {path}"))?;
        let lock = File::open(&path)?;
        lock.lock()?;
        Ok(Self { path, _lock: lock })
    }

    /// Its path, which needs no quoting anywhere.
    pub fn text(&self) -> &str {
        &self.path
    }

    /// A folder beside it that all runs share.
    pub fn lasting(&self) -> Result<String> {
        let path = self.path().with_file_name(LASTING);
        fs::create_dir_all(&path)?;
        Ok(path.display().to_string())
    }

    pub fn path(&self) -> &Path {
        self.path.as_ref()
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}
