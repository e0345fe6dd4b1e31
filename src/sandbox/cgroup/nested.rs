//! A cgroup for a sandbox on the host, where no engine has said where it goes.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};
use srt_sys::random::random_hex;

use super::hierarchy::{
    MOUNT, UNIFIED, folder_of, hand_down_controllers, has, hierarchies, is_unified, write,
};
use super::{Cgroup, Driver, Resources};

/// Each limit: its controller, its key there, and its file in version 1, in the order of writing.
const FILES: [(&str, &str, &str); 5] = [
    ("memory", "limit", "memory.limit_in_bytes"),
    ("memory", "swap", "memory.memsw.limit_in_bytes"),
    ("cpu", "period", "cpu.cfs_period_us"),
    ("cpu", "quota", "cpu.cfs_quota_us"),
    ("pids", "limit", "pids.max"),
];

impl Cgroup {
    /// A scope where systemd owns the tree, and otherwise a cgroup as near to the caller's as can be.
    pub fn nearby(resources: Resources) -> Result<Self> {
        let name = &random_hex()?[..16];
        if is_unified() && libcgroups::systemd::booted() {
            return Self::scope(&format!(":srt:{name}"), resources);
        }
        let (mounts, mut folders) = (hierarchies(), BTreeMap::new());
        for (controller, ..) in FILES
            .iter()
            .filter(|(controller, key, _)| resources.get(controller, key).is_some())
        {
            let listed = if is_unified() { UNIFIED } else { controller };
            let missing = || format!("this host has no {controller} controller");
            let (hierarchy, mount) = mounts
                .iter()
                .find(|(name, _)| has(name, listed))
                .with_context(missing)?;
            let mut parent = folder_of("self", hierarchy, mount).with_context(missing)?;
            if is_unified() {
                // A cgroup that holds processes cannot hand controllers down, unless it is the root.
                if parent.components().ne(Path::new(MOUNT).components()) {
                    parent.pop();
                }
                hand_down_controllers(&parent);
                let offered = std::fs::read_to_string(parent.join("cgroup.subtree_control"))?;
                let offered = offered
                    .split_ascii_whitespace()
                    .any(|one| one == *controller);
                ensure!(
                    offered,
                    "the cgroup {} does not offer the {controller} controller",
                    parent.display()
                );
            }
            access(&parent, Access::WRITE_OK)
                .with_context(|| format!("the cgroup {}", parent.display()))?;
            folders.insert(hierarchy.clone(), parent.join(format!("srt-{name}")));
        }
        Ok(Self {
            name: name.into(),
            driver: Driver::Nested,
            properties: Vec::new(),
            folders,
            resources,
        })
    }

    /// libcgroups needs the same path in every version 1 hierarchy, which these do not have.
    pub(super) fn limit_nested(&self, resources: &Resources) -> Result<()> {
        for (controller, key, file) in FILES {
            if let Some(value) = resources.get(controller, key) {
                let folder = self
                    .legacy(controller)
                    .with_context(|| format!("the sandbox has no {controller} cgroup"))?;
                write(&folder.join(file), value)
                    .with_context(|| format!("writing {value} to {file}"))?;
            }
        }
        Ok(())
    }
}
