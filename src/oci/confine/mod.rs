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
pub mod guard;
pub mod handover;
pub mod journal;
mod pod;
mod setting_up;
pub mod sidecar;
pub mod variables;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use config_translator::policy::environment::EnvironmentPolicy;
use config_translator::policy::network::NetworkPolicy;
use oci_spec::runtime::LinuxNamespaceType as Kind;
pub use pod::forget;
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use super::bundle::Bundle;
use super::capabilities;
use super::namespaces::Namespaces;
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
        let mut shares_with = None;
        if let Some(pod) = join
            .get(Kind::Network)
            .map(|namespace| pod::find(root, namespace))
            .transpose()?
            .flatten()
        {
            if pod.rules == pod::rules(&layers) {
                shares_with = Some(pod.owner);
            } else {
                join.set(Kind::Network, pod.outer);
            }
        }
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
        let may_bind = capabilities::running(&bundle.process)
            .contains(CapabilitySet::NET_BIND_SERVICE)
            && (bundle.namespace(Kind::User).is_none()
                || bundle.namespace(Kind::Network).is_some());
        Ok(Self {
            binds_low_ports: may_bind || layers.profile.is_some(),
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
