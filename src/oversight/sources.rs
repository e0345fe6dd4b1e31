//! The files that a run's rules come from, which its workload must not change.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use config_translator::policy::Context;
use config_translator::settings::{DEFAULT_FILE, Settings};

use crate::events::names_descriptor;
#[cfg(target_os = "linux")]
pub use crate::lifecycle::steering_paths;

/// Only Linux has containers, whose state and profiles every launch protects.
#[cfg(not(target_os = "linux"))]
pub fn steering_paths() -> impl Iterator<Item = PathBuf> {
    std::iter::empty()
}

/// The settings in the `named` file or the default one, and that file's absolute path.
pub fn find_settings(named: Option<&Path>) -> Result<(Settings, Option<PathBuf>)> {
    let (settings, _) = Settings::find(named, std::env::home_dir().as_deref())?;
    Ok((settings, settings_path(named)?))
}

/// That path alone.
pub fn settings_path(named: Option<&Path>) -> Result<Option<PathBuf>> {
    let path = named.map(Path::to_owned).or_else(default_file);
    path.map_or(Ok(None), |path| on_disk(&path))
}

/// What the paths of a run in `workspace` are read against. `files` cannot be written.
pub fn context(workspace: PathBuf, files: impl IntoIterator<Item = PathBuf>) -> Context {
    let mut context = Context::new(workspace, std::env::home_dir()).with_own_environment();
    context.caches = crate::workspace::cache_context(&context.cwd);
    context.sources.extend(files);
    // A later run may go by the default file, whichever this one goes by.
    let default = default_file().filter(|file| !context.sources.contains(file));
    context
        .sources
        .extend(default.filter(|file| file.is_absolute()));
    context
}

fn default_file() -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(DEFAULT_FILE))
}

/// Where the workload could find the file that we opened as `path`: nowhere if it is a pipe or a
/// terminal.
pub(super) fn on_disk(path: &Path) -> Result<Option<PathBuf>> {
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Ok(None);
    }
    if names_descriptor(path) {
        return Ok(fs::canonicalize(path).ok());
    }
    let absolute = std::path::absolute(path);
    Ok(Some(absolute.with_context(|| {
        format!("cannot locate {}", path.display())
    })?))
}
