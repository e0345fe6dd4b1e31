//! The caches that a project has in place of the host's: where the tools look for them, where they
//! are kept, and how the one leads to the other.

use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use super::environment::EnvironmentPolicy;
use super::{Context, Error, Rule, Verdict};
use crate::settings::{PathEntry, Preset, Settings, ToolCache};

/// The built-in rule for a preset's cache. Its entry is the cache's name.
pub const PROJECT_CACHE: &str = "project cache";
/// The built-in rule that closes the folder in which every project's caches are kept.
pub const CACHE_STORE: &str = "cache store";
/// The built-in rule that keeps the host's own cache as it is.
pub const HOST_CACHE: &str = "host's cache";

const XDG_FOLDERS: [(&str, &str); 3] = [
    (".local/state/", "XDG_STATE_HOME"),
    (".cache/", "XDG_CACHE_HOME"),
    (".local/share/", "XDG_DATA_HOME"),
];

/// What a run's caches depend on, beyond the settings. The default gives none.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct CacheContext {
    /// The folders that hold the stores of all projects.
    pub stores: Vec<PathBuf>,
    /// The folder of this project's caches.
    pub project: Option<PathBuf>,
    /// Without mounts, the tools are pointed at the store by their variables.
    pub by_variables: bool,
    variables: Vec<(String, OsString)>,
}

impl CacheContext {
    /// Takes the variables that move a cache from the caller's.
    pub fn read_variables(&mut self, get: impl Fn(&str) -> Option<OsString>) {
        let tools = Preset::ALL.iter().flat_map(|preset| preset.caches());
        let names = tools.flat_map(|tool| tool.variables).map(|(name, _)| *name);
        let names = names.chain(XDG_FOLDERS.map(|(_, name)| name));
        self.variables = names
            .filter_map(|name| Some((name.to_owned(), get(name)?)))
            .collect();
    }
}

/// One cache of one project.
#[derive(Clone, Debug)]
pub struct Cache {
    /// What it is.
    pub tool: &'static ToolCache,
    /// Its path in a project's store.
    pub name: String,
    /// The host's own, resolved. With mounts, the project's appears here.
    pub path: PathBuf,
    /// The project's.
    pub kept: PathBuf,
    /// Whether [`Self::kept`] is mounted on [`Self::path`].
    pub is_mounted: bool,
    /// Whether the settings let the host's be read.
    pub may_warm: bool,
    /// What `allowWrite` names inside it, which stays the host's.
    pub shared: Vec<PathBuf>,
    pub(super) made: Arc<OnceLock<Option<Made>>>,
}

#[derive(Debug)]
pub(super) struct Made {
    source: PathBuf,
    identity: (u64, u64),
}

impl Cache {
    /// Records what to mount, and its status. `None` says that the cache could not be made.
    pub fn settle(&self, made: Option<(PathBuf, &Metadata)>) {
        let made = made.map(|(source, status)| Made {
            source,
            identity: (status.dev(), status.ino()),
        });
        self.made.get_or_init(|| made);
    }

    /// What to mount on [`Self::path`], once it is settled.
    pub fn source(&self) -> Option<&Path> {
        Some(&self.made.get()?.as_ref()?.source)
    }

    /// Whether the sandbox finds the project's cache at `path`, and not the host's.
    pub fn replaces(&self, path: &Path) -> bool {
        let is_shared = || self.shared.iter().any(|shared| path.starts_with(shared));
        self.is_mounted && path.starts_with(&self.path) && !is_shared()
    }

    /// The verdict on a change to `path`, if that is inside this cache's mount.
    pub(super) fn may_change(&self, path: &Path) -> Option<Verdict> {
        if !self.replaces(path) {
            return None;
        }
        // The mount comes off if the host removes its folder, and the path is then the host's.
        let is_in_place = |made: &Made| {
            let status = self.path.symlink_metadata();
            status.is_ok_and(|status| (status.dev(), status.ino()) == made.identity)
        };
        Some(match self.made.get() {
            Some(made) if !made.as_ref().is_some_and(is_in_place) => {
                Verdict::deny(Rule::entry(HOST_CACHE, self.name.as_str()))
            }
            _ => Verdict::allow(Rule::entry(PROJECT_CACHE, self.name.as_str())),
        })
    }
}

/// Where a tool will look for a cache.
pub(super) struct Location {
    pub name: String,
    pub tool: &'static ToolCache,
    pub path: PathBuf,
    /// One of the tool's own variables, or of XDG's, put it there.
    pub is_chosen: bool,
}

/// The caches of the presets in `settings`, going by the variables that the workload will have.
pub(super) fn locate(settings: &Settings, context: &Context) -> Result<Vec<Location>, Error> {
    let environment = EnvironmentPolicy::new(std::slice::from_ref(settings))?;
    let folder = |name: &str| {
        let mut given = context.caches.variables.iter();
        let given = given.find(|(own, _)| own == name && environment.admits(name));
        let set = settings.environment.set.get(name).map(OsStr::new);
        let value = set.or(given.map(|(_, value)| value.as_os_str()))?;
        let value = match name {
            "GOPATH" => std::env::split_paths(value).next()?,
            _ => PathBuf::from(value),
        };
        match value.strip_prefix("~") {
            _ if value.as_os_str().is_empty() => None,
            _ if name.starts_with("XDG_") && value.is_relative() => None,
            Ok(rest) => Some(context.home.as_ref()?.join(rest)),
            Err(_) => Some(context.cwd.join(value)),
        }
    };
    let one = |tool: &'static ToolCache| {
        let mut own = tool.variables.iter();
        let chosen = own.find_map(|(name, rest)| Some(folder(name)?.join(rest)));
        let chosen = chosen.or_else(|| {
            XDG_FOLDERS.iter().find_map(|(start, name)| {
                let rest = tool.usual?.strip_prefix(start)?;
                Some(folder(name)?.join(rest))
            })
        });
        Some(Location {
            tool,
            name: tool.name.to_owned(),
            is_chosen: chosen.is_some(),
            path: chosen.or_else(|| Some(context.home.as_ref()?.join(tool.usual?)))?,
        })
    };
    let tools = settings.presets.iter().flat_map(|preset| preset.caches());
    let listed = per_project(settings).iter().filter_map(|entry| {
        let path: PathBuf = context
            .anchor(entry)
            .map(|(start, rest)| start.join(rest))?
            .components()
            .collect();
        let name = path
            .to_string_lossy()
            .replace('%', "%25")
            .replace('/', "%2F");
        Some(Location {
            tool: &ToolCache::LISTED,
            name: format!("listed/{name}"),
            path,
            is_chosen: false,
        })
    });
    Ok(tools.filter_map(one).chain(listed).collect())
}

fn per_project(settings: &Settings) -> &[String] {
    settings
        .filesystem
        .as_ref()
        .map_or(&[], |files| &files.per_project)
}

/// Whether `settings` give the project any cache.
pub fn has_any(settings: &Settings) -> bool {
    !settings.presets.is_empty() || !per_project(settings).is_empty()
}

/// Turns the presets' caches into write roots, for a sandbox that does not see the host's: one in
/// a container, or inside another sandbox.
pub fn open_in_place(settings: &mut Settings, context: &Context) -> Result<(), Error> {
    if !has_any(settings) {
        return Ok(());
    }
    let found = locate(settings, context)?;
    let paths = found.iter().filter_map(|found| found.path.to_str());
    let files = settings.filesystem.get_or_insert_default();
    files.allow_write.extend(paths.map(PathEntry::literal));
    files.per_project.clear();
    settings.presets.clear();
    Ok(())
}
