//! `state.json`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use srt_sandbox::cgroup::Cgroup;
use srt_sys::identity::Identity;

use crate::bundle::Bundle;

pub const FILE: &str = "state.json";
pub const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Creating,
    Created,
    Running,
    Paused,
    Stopped,
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The content of `state.json`. A new field must be optional, or else the format is a new one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    version: u32,
    pub id: String,
    pub bundle: PathBuf,
    pub rootfs: PathBuf,
    pub created: String,
    pub annotations: BTreeMap<String, String>,
    /// How far our commands have brought it. What it did by itself is asked of the kernel.
    pub reached: Status,
    pub init: Option<Identity>,
    pub sidecar: Option<Identity>,
    pub cgroup: Option<Cgroup>,
    pub hooks: oci_spec::runtime::Hooks,
    /// Its other processes end with its first.
    pub own_pid_namespace: bool,
    /// It runs under a policy.
    pub confined: bool,
    /// The inode of the inner network namespace that its sidecar serves.
    pub inner_network: Option<u64>,
}

impl Record {
    /// Whether its root is the host's own.
    pub fn is_host(&self) -> bool {
        self.rootfs == Path::new("/")
    }

    pub fn new(id: &str, bundle: &Bundle, confined: bool) -> Self {
        let now = std::time::SystemTime::now();
        Self {
            version: VERSION,
            id: id.to_owned(),
            bundle: bundle.folder.clone(),
            rootfs: bundle.rootfs.clone(),
            created: humantime::format_rfc3339_nanos(now).to_string(),
            annotations: bundle
                .spec
                .annotations()
                .clone()
                .into_iter()
                .flatten()
                .collect(),
            reached: Status::Creating,
            init: None,
            sidecar: None,
            cgroup: None,
            hooks: bundle.spec.hooks().clone().unwrap_or_default(),
            own_pid_namespace: bundle.makes(oci_spec::runtime::LinuxNamespaceType::Pid),
            confined,
            inner_network: None,
        }
    }
}
