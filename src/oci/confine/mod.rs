//! Putting a container under its policy.
//!
//! `create` only checks that it can be done, and writes the [`Plan`]. The rest waits for `start`,
//! since until then the engine may still be plugging in the network and writing files:
//!
//! 1. `start` forks the [`sidecar`], which moves into the engine's network namespace, the outer one.
//! 2. The first process forks the [`guard`], which mounts the file rules, makes the inner
//!    namespace, and hands its sockets to the sidecar. In a host bundle the two swap places.
//! 3. The first process takes its entry from the guard and becomes the program. Each `exec`
//!    later gets the same entry from the sidecar.

mod admission;
pub mod cluster;
pub mod guard;
pub mod handover;
pub mod journal;
mod node_log;
mod pod;
mod podman;
mod setting_up;
pub mod sidecar;
pub mod variables;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use config_translator::policy::environment::EnvironmentPolicy;
use config_translator::policy::network::NetworkPolicy;
use oci_spec::runtime::LinuxNamespaceType as Kind;
pub use pod::forget;
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use srt_protocol::cluster::Origin;

use super::bundle::Bundle;
use super::capabilities;
use super::namespaces::{Namespaces, is_own};
use super::node::{Layers, Node};
use super::state::{Container, Root};

const PLAN: &str = "policy.json";

/// What `create` settles for `start` and `exec`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub layers: Layers,
    /// The command line, for `ignoreViolations`.
    command: String,
    event_log: Option<PathBuf>,
    /// The engine's `hosts` and `resolv.conf`, by their paths on the host. An image's own are not
    /// used: they could point an allowed name anywhere.
    hosts: Option<PathBuf>,
    resolv_conf: Option<PathBuf>,
    /// The container whose inner namespace and proxy this one shares.
    shares_with: Option<String>,
    /// Otherwise, the inode of the engine's namespace, if other containers may have joined it too.
    #[serde(default)]
    outer: Option<u64>,
    /// It has an address of its own, which is not the node's.
    #[serde(default)]
    has_own_address: bool,
    #[serde(default)]
    origin: Option<Origin>,
    /// What a changed policy of the Pod is read with.
    #[serde(default)]
    node: Node,
    /// The command that reaches podman, if that is the engine.
    #[serde(default)]
    podman: Vec<String>,
    /// Whether `network.publish` may take a privileged port.
    #[serde(default)]
    binds_low_ports: bool,
    #[serde(default)]
    mount_label: Option<String>,
    /// The runtime's own folders, which a host bundle would otherwise see.
    state_root: PathBuf,
    node_folder: PathBuf,
    /// The runtime's executables, which a host bundle must not replace.
    #[serde(skip)]
    programs: Vec<PathBuf>,
    /// The certificates that the host trusts, if TLS is to be opened. Only the guard needs them.
    #[serde(skip)]
    roots: String,
}

impl Plan {
    /// Refuses a container that the policy could not hold. For a member of a pod it may change the
    /// network namespace in `join`.
    pub fn new(
        layers: Layers,
        bundle: &Bundle,
        join: &mut Namespaces,
        node: &Node,
        root: &Root,
    ) -> Result<Self> {
        let (origin, mut layers, mut shares_with) = (bundle.origin(), layers, None);
        if let Some(pod) = join
            .get(Kind::Network)
            .map(|namespace| pod::find(root, namespace))
            .transpose()?
            .flatten()
        {
            // Its annotations may have been edited since the Pod started.
            if origin.is_some()
                && layers.cluster.is_none()
                && pod.layers.cluster.is_none()
                && bundle
                    .spec
                    .annotations()
                    .iter()
                    .flatten()
                    .any(|(key, id)| key == "io.kubernetes.cri.sandbox-id" && *id == pod.owner)
            {
                layers = pod.layers;
            }
            if pod.rules == pod::rules(&layers) {
                shares_with = Some(pod.owner);
            } else {
                join.set(Kind::Network, pod.outer);
            }
        }
        let joined = join
            .get(Kind::Network)
            .filter(|namespace| !is_own(Kind::Network, namespace));
        let outer = joined
            .filter(|_| shares_with.is_none())
            .map(File::metadata)
            .transpose()?
            .map(|status| status.ino());
        let has_own_address =
            !bundle.is_host() && (joined.is_some() || bundle.makes(Kind::Network));
        let is_infra = bundle
            .process
            .args()
            .iter()
            .flatten()
            .next()
            .is_some_and(|program| ["/catatonit", "/pause"].contains(&&**program));
        let stack = layers.stack();
        let opens_tls = NetworkPolicy::new(&stack)?.terminates_tls();
        EnvironmentPolicy::new(&stack)?;
        anyhow::ensure!(
            stack
                .iter()
                .all(|layer| layer.credentials.ssh_agent.is_none()),
            "credentials.sshAgent works under `srt` and the libraries, where your agent is at hand; remove it"
        );
        admission::check(bundle, join, &stack)?;
        let source = |path: &str| {
            let mount = bundle
                .spec
                .mounts()
                .iter()
                .flatten()
                .rfind(|mount| mount.destination() == Path::new(path));
            Some(
                bundle
                    .folder
                    .join(mount.filter(|_| !bundle.is_host())?.source().as_ref()?),
            )
        };
        let has_ceiling = layers
            .cluster
            .as_ref()
            .is_some_and(|pod| !pod.ceilings.is_empty())
            && node.resolv_conf.is_none();
        for file in ["/etc/hosts", "/etc/resolv.conf"]
            .into_iter()
            .filter(|_| has_ceiling)
        {
            anyhow::ensure!(
                !source(file).is_some_and(|source| source
                    .iter()
                    .any(|name| name == "volumes" || name == "volume-subpaths")),
                "a volume at {file} could lead a name that the ClusterSandboxPolicy allows anywhere; remove it"
            );
        }
        let may_bind = capabilities::running(&bundle.process)
            .contains(CapabilitySet::NET_BIND_SERVICE)
            && (bundle.namespace(Kind::User).is_none()
                || bundle.namespace(Kind::Network).is_some());
        Ok(Self {
            binds_low_ports: may_bind
                || !layers.ceilings().is_empty()
                || (layers.cluster.is_some() && has_own_address),
            outer,
            has_own_address,
            podman: if has_own_address
                && !is_infra
                && origin.is_none()
                && layers.takes_declared_ports()
            {
                podman::command()
            } else {
                Vec::new()
            },
            origin,
            node: node.clone(),
            programs: srt_workspace::programs::running(),
            layers,
            command: bundle
                .process
                .args()
                .as_deref()
                .unwrap_or_default()
                .join(" "),
            event_log: node.event_log.clone(),
            hosts: source("/etc/hosts").filter(|_| node.resolv_conf.is_none()),
            resolv_conf: node.resolv_conf.clone().or(source("/etc/resolv.conf")),
            shares_with,
            mount_label: bundle.mount_label().map(str::to_owned),
            state_root: root.path().to_owned(),
            node_folder: node.folder.clone(),
            roots: opens_tls
                .then(srt_proxy::credentials::host_roots)
                .unwrap_or_default(),
        })
    }

    pub fn save(&self, container: &Container) -> Result<()> {
        container.folder.write(PLAN, self)
    }

    pub fn of(container: &Container) -> Result<Self> {
        container
            .folder
            .read(PLAN)?
            .with_context(|| format!("container {} has no policy", container.record.id))
    }

    /// The container whose sidecar runs the proxy, if that is another.
    fn owner(&self) -> Result<Option<Container>> {
        let open = |id: &String| {
            Root::new(Some(&self.state_root))?
                .open(id)
                .context("the pod's first container is gone")
        };
        self.shares_with.as_ref().map(open).transpose()
    }
}
