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
        // CRI-O passes on whatever a Pod's author writes, so there only the kubelet's labels count.
        let read = |value: &dyn Fn(&str) -> Option<String>,
                    [namespace, pod, uid, container]: [&str; 4]| {
            Some(Self {
                namespace: value(namespace)?,
                pod: value(pod)?,
                pod_uid: value(uid).unwrap_or_default(),
                container_name: value(container).filter(|name| name != "POD"),
            })
        };
        match annotation("io.kubernetes.cri-o.Labels") {
            Some(labels) => {
                let labels: serde_json::Value = serde_json::from_str(labels).ok()?;
                read(
                    &|key| Some(labels[format!("io.kubernetes.{key}")].as_str()?.to_owned()),
                    ["pod.namespace", "pod.name", "pod.uid", "container.name"],
                )
            }
            None => read(
                &|key| annotation(&format!("io.kubernetes.cri.{key}")).cloned(),
                [
                    "sandbox-namespace",
                    "sandbox-name",
                    "sandbox-uid",
                    "container-name",
                ],
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn under_cri_o_an_annotation_cannot_name_another_pod() {
        let forged = ["namespace", "name", "uid"].map(|key| {
            (
                format!("io.kubernetes.cri.sandbox-{key}"),
                "other".to_owned(),
            )
        });
        let mut all = std::collections::HashMap::from(forged);
        let uid = |all: &std::collections::HashMap<String, String>| {
            super::Origin::of(|key| all.get(key)).unwrap().pod_uid
        };
        assert_eq!(uid(&all), "other");
        let labels = r#"{"io.kubernetes.pod.namespace": "a", "io.kubernetes.pod.name": "b", "io.kubernetes.pod.uid": "own"}"#;
        all.insert("io.kubernetes.cri-o.Labels".to_owned(), labels.to_owned());
        assert_eq!(uid(&all), "own");
    }
}
