//! What a node's agent and the runtime tell each other, through one folder.
//!
//! ```text
//! /run/srt-node/shared/
//!     UID.json   one Pod's policy, which the agent replaces as it changes
//!     events     the agent's datagram socket, which takes an event in each message
//! ```

use config_translator::settings::Settings;
use serde::{Deserialize, Serialize};

/// While this file exists, a Pod does not start without its policy.
pub const MARKER: &str = "/etc/srt-runtime/cluster";
/// Only root can enter the folder above it. A sidecar that has opened it can use it.
pub const FOLDER: &str = "/run/srt-node/shared";
pub const SOCKET: &str = "events";
pub const VERSION: u32 = 1;

/// All that the cluster says of one Pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodPolicy {
    pub version: u32,
    /// Why it may not start.
    pub error: Option<String>,
    /// Of each `ClusterSandboxPolicy`.
    pub ceilings: Vec<Settings>,
    /// Of each `SandboxPolicy` that selects it.
    pub policies: Vec<Settings>,
    /// Its `io.srt.*` annotations.
    pub annotations: std::collections::BTreeMap<String, String>,
    /// Only the ceilings are enforced.
    pub audit: bool,
    /// Those that it declares, or that are probed.
    pub ports: Vec<u16>,
}

impl PodPolicy {
    pub fn file_name(uid: &str) -> Option<String> {
        let is_plain = !uid.is_empty()
            && uid
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        is_plain.then(|| format!("{uid}.json"))
    }
}

/// Which container of which Pod an event is from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Origin {
    pub namespace: String,
    pub pod: String,
    pub pod_uid: String,
    /// The pause container has none.
    pub container_name: Option<String>,
}

impl Origin {
    /// From the annotations that containerd or CRI-O gives a container.
    pub fn of<'a>(annotation: impl Fn(&str) -> Option<&'a String>) -> Option<Self> {
        let either = |containerd: &str, cri_o: &str| {
            annotation(&format!("io.kubernetes.cri.{containerd}"))
                .or_else(|| annotation(&format!("io.kubernetes.{cri_o}")))
                .cloned()
        };
        Some(Self {
            namespace: either("sandbox-namespace", "pod.namespace")?,
            pod: either("sandbox-name", "pod.name")?,
            pod_uid: either("sandbox-uid", "pod.uid").unwrap_or_default(),
            container_name: either("container-name", "container.name").filter(|name| name != "POD"),
        })
    }
}
