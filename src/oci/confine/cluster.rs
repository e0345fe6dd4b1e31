//! Going by the policy that a node's agent gives each Pod.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use config_translator::settings::{Settings, merge};
use srt_protocol::cluster::{FOLDER, MARKER, Origin, PodPolicy, SOCKET};
use srt_protocol::events::Event;
use srt_sandbox::logs::{Log, Scope};

use crate::node::{Layers, Node};

/// The agent hears of a Pod when the kubelet does.
const PATIENCE: Duration = Duration::from_secs(10);

/// The policy of the Pod that `origin` names, if this node has an agent.
pub fn layers(node: &Node, origin: Option<&Origin>) -> Result<Option<Layers>> {
    let Some(origin) = origin.filter(|_| Path::new(MARKER).exists()) else {
        return Ok(None);
    };
    let name = PodPolicy::file_name(&origin.pod_uid)
        .context("the engine has not named the Pod's uid; containerd does from 1.6.16")?;
    let (file, began) = (Path::new(FOLDER).join(name), Instant::now());
    while !file.exists() {
        ensure!(
            began.elapsed() < PATIENCE,
            "the Pod's policy has not reached this node; see whether the srt-node-agent Pod there runs"
        );
        std::thread::sleep(Duration::from_millis(5));
    }
    node.layers_of_pod(
        serde_json::from_slice(&std::fs::read(&file)?)
            .with_context(|| file.display().to_string())?,
    )
    .map(Some)
}

/// A sidecar's way to the agent's folder, which it can no longer reach by name.
pub struct Follower {
    folder: File,
    pub path: PathBuf,
    name: String,
    last: Vec<u8>,
    /// The latest that had no fault, once one has followed those of the start.
    good: Option<Layers>,
}

/// What a change of the policy means for one container.
pub enum Change {
    /// Only the proxy's rules differ.
    Live(Box<Layers>),
    /// It cannot take effect in a running container.
    Restart,
}

impl Follower {
    pub fn open(origin: &Origin) -> Result<Self> {
        let folder = File::open(FOLDER).context(FOLDER)?;
        let path = format!("/proc/self/fd/{}", folder.as_raw_fd()).into();
        Ok(Self {
            folder,
            path,
            name: PodPolicy::file_name(&origin.pod_uid).context("the Pod has no uid")?,
            last: Vec::new(),
            good: None,
        })
    }

    /// While the agent is away, events reach only the container's own journal.
    pub fn log(&self) -> Result<Log> {
        let (socket, folder) = (UnixDatagram::unbound()?, self.folder.try_clone()?);
        socket.set_write_timeout(Some(Duration::from_secs(1)))?;
        Ok(Log::new(
            "the node's agent",
            Scope::Violations,
            move |event: Event| {
                let _ = socket.send_to(
                    event.to_line().as_bytes(),
                    format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()),
                );
                Ok(())
            },
        ))
    }

    /// A file that is gone or cannot be read changes nothing. The pause container minds only the network.
    pub fn look(&mut self, node: &Node, running: &Layers, is_pause: bool) -> Option<Change> {
        let text = std::fs::read(self.path.join(&self.name))
            .ok()
            .filter(|text| *text != self.last)?;
        self.last = text;
        let pod: PodPolicy = serde_json::from_slice(&self.last).ok()?;
        let wanted = match node
            .layers_of_pod(pod.clone())
            .ok()
            .filter(|wanted| wanted.keep_off_the_node().is_ok())
        {
            Some(wanted) => self.good.insert(wanted).clone(),
            None => narrowed(self.good.as_ref().unwrap_or(running).clone(), pod),
        };
        let fixed = |layers: &Layers| {
            [
                fixed_parts(&layers.stack(), is_pause),
                fixed_parts(&layers.audited(), is_pause),
            ]
        };
        Some(if fixed(running) == fixed(&wanted) {
            Change::Live(Box::new(wanted))
        } else {
            Change::Restart
        })
    }
}

/// A fault in one layer widens nothing, and must not keep the others' changes from a running Pod either.
fn narrowed(mut layers: Layers, new: PodPolicy) -> Layers {
    if let Some(old) = &mut layers.cluster {
        let policies = new
            .policies
            .into_iter()
            .filter(|policy| policy.network.mitm_proxy.is_none())
            .collect();
        for (own, more) in [
            (&mut old.ceilings, new.ceilings),
            (&mut old.policies, policies),
        ] {
            let more = Vec::from_iter(
                more.into_iter()
                    .map(Settings::expanded)
                    .filter(|layer| !own.contains(layer)),
            );
            own.extend(more);
        }
        old.audit &= new.audit;
    }
    layers
}

/// The layers without the proxy's rules. One that has nothing else can come and go, unless another
/// grants what needs every layer's consent.
fn fixed_parts(layers: &[Settings], is_pause: bool) -> Vec<Settings> {
    let parts = layers.iter().map(|layer| {
        let mut fixed = merge(layer, Settings::default()).0;
        fixed.ignore_violations.clear();
        if is_pause {
            Settings {
                network: fixed.network,
                ..Settings::default()
            }
        } else {
            fixed
        }
    });
    let (mut parts, bare): (Vec<_>, Vec<_>) =
        parts.partition(|fixed| *fixed != Settings::default());
    let grants = |fixed: &Settings| {
        fixed.allow_nested_user_namespaces
            || fixed.network.allow_all_unix_sockets
            || !fixed.network.allow_unix_sockets.is_empty()
    };
    if parts.iter().any(grants) {
        parts.extend(bare.into_iter().take(1));
    }
    parts
}
