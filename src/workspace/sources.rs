//! The files that a run's rules come from, which its workload must not change.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use config_translator::policy::Context;
use config_translator::settings::{DEFAULT_FILE, Settings};
use srt_sys::descriptor::names_descriptor;

/// The folders whose content decides what a later `srt-runtime` does on the host, such as which
/// hooks it runs. No sandbox may write them, whether or not they exist yet.
pub fn runtime_config_paths() -> impl Iterator<Item = std::path::PathBuf> {
    state_roots().into_iter().chain(node_folders()).flatten()
}

/// The folder of the node's configuration, for the whole system.
pub const SYSTEM_FOLDER: &str = "/etc/srt-runtime";

/// Where the node's configuration can be: the user's own, and the system's.
pub fn node_folders() -> [Option<PathBuf>; 2] {
    let base = std::env::var_os("XDG_CONFIG_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    let base = base.or_else(|| Some(std::env::home_dir()?.join(".config")));
    [
        base.map(|base| base.join("srt-runtime")),
        Some(SYSTEM_FOLDER.into()),
    ]
}

/// Where containers are recorded: for root, for a user with a session, and for one without.
pub fn state_roots() -> [Option<PathBuf>; 3] {
    let session = std::env::var_os("XDG_RUNTIME_DIR")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    let last = format!("/tmp/srt-runtime-{}", rustix::process::geteuid().as_raw());
    [
        Some("/run/srt-runtime".into()),
        session.map(|folder| folder.join("srt-runtime")),
        Some(last.into()),
    ]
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
    context.caches = crate::cache_context(&context.cwd);
    context.programs = crate::programs::running();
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
pub fn on_disk(path: &Path) -> Result<Option<PathBuf>> {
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
