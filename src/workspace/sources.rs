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
    state_roots()
        .into_iter()
        .chain(node_folders())
        .flatten()
        .chain([crate::run_folder::all_runs("")])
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

/// The one of those that this process records containers and sandboxes in.
pub fn state_root() -> Result<PathBuf> {
    use std::os::unix::fs::{DirBuilderExt, MetadataExt};
    let [system, session, last] = state_roots();
    #[cfg(target_os = "linux")]
    let is_rootless = srt_sys::procfs::is_rootless();
    #[cfg(not(target_os = "linux"))]
    let is_rootless = true;
    if let Some(path) = if is_rootless { session } else { system } {
        return Ok(path);
    }
    // Anyone can make a name in /tmp first, and the state says which hooks to run.
    let path = last.unwrap_or_default();
    let _ = fs::DirBuilder::new().mode(0o700).create(&path);
    let found = path
        .symlink_metadata()
        .with_context(|| format!("making {}", path.display()))?;
    anyhow::ensure!(
        found.is_dir()
            && found.uid() == rustix::process::geteuid().as_raw()
            && found.mode() & 0o077 == 0,
        "{} is not a private folder of yours; set XDG_RUNTIME_DIR",
        path.display()
    );
    Ok(path)
}

/// Settings, and where they came from.
#[derive(Clone, Debug)]
pub struct Found {
    pub settings: Settings,
    /// The absolute path of their file, which may be absent.
    pub file: Option<PathBuf>,
    /// The folder of the project whose file that is. Their relative paths start there.
    pub project: Option<PathBuf>,
}

impl From<Settings> for Found {
    fn from(settings: Settings) -> Self {
        Self {
            settings,
            file: None,
            project: None,
        }
    }
}

/// The settings in the `named` file, or else in the project's if it is trusted, or else in the user's.
pub fn find_settings(named: Option<&Path>) -> Result<Found> {
    let near = || crate::trust::project_file(&std::env::current_dir().ok()?);
    if let Some(file) = named.is_none().then(near).flatten() {
        if let Some(content) = crate::trust::trusted(&file) {
            let settings = Settings::parse(&content, &file.display().to_string())?;
            return Ok(Found {
                settings,
                project: file.parent().map(Path::to_owned),
                file: Some(file),
            });
        }
        eprintln!(
            "srt: {file:?} is not used, since you have not trusted it as it is now; see `srt-runtime trust`"
        );
    }
    let (settings, _) = Settings::find(named, std::env::home_dir().as_deref())?;
    Ok(Found {
        settings,
        file: settings_path(named)?,
        project: None,
    })
}

/// The absolute path of the `named` file, or of the user's.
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
