//! A container's cgroup: where it lies, and making it.
//!
//! libcgroups applies limits and talks to systemd. The folders are handled here, because it takes
//! over a cgroup that is in use, and kills whatever it finds there.

mod counters;
mod devices;
mod entering;
mod freezer;
mod hierarchy;
mod members;
mod nested;
mod resources;
mod unit;
mod usage;

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
pub use devices::allow_all as allows_all_devices;
pub use hierarchy::is_unified;
use hierarchy::{MOUNT, UNIFIED, folder_of, has, hierarchies, make_folder, write};
use libcgroups::common::{AnyCgroupManager, CgroupConfig};
pub use resources::Resources;
use serde::{Deserialize, Serialize};
pub use usage::MemoryKills;

/// What a container sees of each version 1 hierarchy, under each name that the host has for it.
pub fn legacy_view(cgroup: Option<&Cgroup>) -> Vec<(String, PathBuf)> {
    let inherited = || {
        hierarchies()
            .into_iter()
            .filter_map(|(name, mount)| Some((folder_of("self", &name, &mount)?, name)))
    };
    let folders = cgroup.map_or_else(
        || inherited().map(|(folder, name)| (name, folder)).collect(),
        |cgroup| cgroup.folders.clone(),
    );
    let mut view = Vec::new();
    for (name, folder) in folders.into_iter().filter(|(_, folder)| folder.exists()) {
        let aliases = name.split(',').filter(|alias| *alias != name);
        view.extend(
            aliases
                .chain([name.as_str()])
                .map(|name| (name.to_owned(), folder.clone())),
        );
    }
    view
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Driver {
    Files,
    Systemd,
    /// Beneath the caller's own cgroups, and only in the hierarchies that its limits need.
    Nested,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cgroup {
    /// A path from the root of each hierarchy, or systemd's `slice:prefix:name`.
    name: PathBuf,
    driver: Driver,
    /// Empty until systemd has made the scope.
    folders: BTreeMap<String, PathBuf>,
    resources: Resources,
    /// Of the scope, in `busctl`'s words.
    #[serde(skip)]
    properties: Vec<Vec<String>>,
}

impl Cgroup {
    /// A cgroup at `path` in each hierarchy. Nothing is made yet.
    pub fn at(path: &Path, resources: Resources) -> Result<Self> {
        let parts: PathBuf = path
            .components()
            .filter(|part| !matches!(part, Component::RootDir | Component::CurDir))
            .collect();
        let below = parts
            .components()
            .all(|part| matches!(part, Component::Normal(_)));
        ensure!(
            below && parts.file_name().is_some(),
            "{} is not a cgroup below the root",
            path.display()
        );
        let folders: BTreeMap<_, _> = hierarchies()
            .into_iter()
            .map(|(name, mount)| (name, mount.join(&parts)))
            .collect();
        ensure!(
            !folders.is_empty(),
            "no cgroup filesystem is mounted at {MOUNT}"
        );
        let cgroup = Self {
            name: Path::new("/").join(parts),
            driver: Driver::Files,
            properties: Vec::new(),
            folders,
            resources,
        };
        ensure!(
            cgroup.processes().is_empty(),
            "the container's cgroup is not empty: another container uses {}",
            path.display()
        );
        ensure!(
            !cgroup.is_frozen(),
            "found the container's cgroup unexpectedly frozen: thaw {}",
            path.display()
        );
        Ok(cgroup)
    }

    /// A transient scope, which systemd makes around the first process that is admitted.
    pub fn scope(name: &str, resources: Resources) -> Result<Self> {
        ensure!(
            is_unified(),
            "systemd's cgroups are supported on cgroup v2 only; use the cgroupfs driver"
        );
        ensure!(
            name.split(':').count() == 3 && !name.contains('/'),
            "{name:?} is not of systemd's form slice:prefix:name"
        );
        Ok(Self {
            name: name.into(),
            driver: Driver::Systemd,
            properties: Vec::new(),
            folders: BTreeMap::new(),
            resources,
        })
    }

    pub fn resources(&self) -> &Resources {
        &self.resources
    }

    pub fn is_scope(&self) -> bool {
        self.driver == Driver::Systemd
    }

    /// Makes the folders and puts the limits in force.
    pub fn make(&self) -> Result<()> {
        if self.is_scope() {
            return Ok(());
        }
        for (name, folder) in &self.folders {
            make_folder(name, folder)
                .with_context(|| format!("making the cgroup {}", folder.display()))?;
        }
        self.restrict()
    }

    fn restrict(&self) -> Result<()> {
        self.resources.apply(self)?;
        let rules = self.resources.devices()?;
        rules
            .map_or(Ok(()), |rules| devices::restrict(self, &rules))
            .context("linux.resources.devices")
    }

    pub fn update(&mut self, resources: Resources) -> Result<()> {
        resources.check_against_usage(self)?;
        resources.apply(self)?;
        self.resources = resources;
        Ok(())
    }

    fn manager(&self) -> Result<AnyCgroupManager> {
        let container_name = self
            .name
            .to_string_lossy()
            .rsplit([':', '/'])
            .next()
            .unwrap_or_default()
            .to_owned();
        let config = CgroupConfig {
            cgroup_path: self.name.clone(),
            systemd_cgroup: self.is_scope(),
            container_name,
        };
        Ok(libcgroups::common::create_cgroup_manager(config)?)
    }

    /// A manager that only reads and writes files, even where systemd owns the cgroup.
    fn files(&self) -> Result<AnyCgroupManager> {
        ensure!(
            self.driver != Driver::Nested || is_unified(),
            "this needs cgroup v2, or a bundle with linux.cgroupsPath"
        );
        match self
            .folders
            .get(UNIFIED)
            .and_then(|folder| folder.strip_prefix(MOUNT).ok())
        {
            Some(path) if is_unified() => {
                Ok(libcgroups::v2::manager::Manager::new(MOUNT.into(), path.to_owned())?.any())
            }
            _ => self.manager(),
        }
    }

    /// The folder of a version 1 controller.
    fn legacy(&self, controller: &str) -> Option<&PathBuf> {
        self.folders
            .iter()
            .find(|(name, _)| has(name, controller))
            .map(|(_, folder)| folder)
    }

    /// The folder that holds a controller's files.
    fn folder(&self, controller: &str) -> Option<&PathBuf> {
        self.legacy(controller).or(self.folders.get(UNIFIED))
    }
}
