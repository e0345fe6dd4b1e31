//! Refusals, on their way from the sidecars to the log, the metrics and each Pod's events.

use std::collections::HashMap;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Event as PodEvent;
use kube::api::PostParams;
use kube::{Api, Client};
use serde_json::json;
use srt_protocol::cluster::{FOLDER, SOCKET};
use srt_protocol::events::Event;
use tokio::net::UnixDatagram;
use tokio::sync::mpsc;

use crate::metrics::Metrics;

/// A Pod gets this many events at once, and then one in each [`REFILL`].
const BURST: u32 = 10;
const REFILL: Duration = Duration::from_secs(30);
/// Between any two of the node's.
const PAUSE: Duration = Duration::from_millis(50);

pub fn listen() -> Result<UnixDatagram> {
    let (folder, socket) = (Path::new(FOLDER), Path::new(FOLDER).join(SOCKET));
    std::fs::create_dir_all(folder).context(FOLDER)?;
    let _ = std::fs::remove_file(&socket);
    let listener = UnixDatagram::bind(&socket)?;
    for (path, mode) in [
        (folder.parent().unwrap_or(folder), 0o700),
        (folder, 0o755),
        (&socket, 0o666),
    ] {
        std::fs::set_permissions(path, PermissionsExt::from_mode(mode))?;
    }
    Ok(listener)
}

pub async fn report(socket: &UnixDatagram, metrics: &Metrics, notices: &Notices) -> Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let count = socket.recv(&mut buffer).await?;
        let Ok(event) = serde_json::from_slice::<Event>(&buffer[..count]) else {
            continue;
        };
        let Some(origin) = event.origin.as_ref().filter(|_| !event.allowed) else {
            continue;
        };
        std::io::stdout().write_all(event.to_line().as_bytes())?;
        metrics.note_refusal(&event, &origin.namespace);
        // The command that it ends with works only on the node.
        let told = event.to_string();
        let text = format!(
            "{}: {}",
            origin.container_name.as_deref().unwrap_or("Pod"),
            told.split(", or run: ").next().unwrap_or(&told)
        );
        notices.send(
            [&origin.namespace, &origin.pod, &origin.pod_uid],
            if event.audit {
                "SandboxWouldRefuse"
            } else {
                "SandboxRefused"
            },
            &text,
        );
    }
}

/// Pods' events, at a rate that no workload can raise.
pub struct Notices {
    queue: mpsc::Sender<serde_json::Value>,
    node: String,
    /// By uid, when its allowance will be whole again, and what it was last told.
    spent: Mutex<HashMap<String, (Instant, Vec<String>)>>,
}

impl Notices {
    pub fn start(client: Client, node: &str) -> Self {
        let (queue, mut waiting) = mpsc::channel::<serde_json::Value>(256);
        tokio::spawn(async move {
            while let Some(Ok(event)) = waiting.recv().await.map(serde_json::from_value::<PodEvent>)
            {
                let api = Api::<PodEvent>::namespaced(
                    client.clone(),
                    event.metadata.namespace.as_deref().unwrap_or_default(),
                );
                if let Err(error) = api.create(&PostParams::default(), &event).await {
                    eprintln!("writing a Pod's event: {error}");
                }
                tokio::time::sleep(PAUSE).await;
            }
        });
        Self {
            queue,
            node: node.to_owned(),
            spent: Mutex::default(),
        }
    }

    pub fn send(&self, [namespace, name, uid]: [&String; 3], reason: &str, text: &str) {
        let (now, mut spent, text) = (
            Instant::now(),
            self.spent.lock().unwrap_or_else(PoisonError::into_inner),
            format!("{text:.1000}"),
        );
        spent.retain(|_, (whole_at, _)| *whole_at > now);
        let (whole_at, told) = spent.entry(uid.clone()).or_insert((now, Vec::new()));
        if *whole_at > now + REFILL * (BURST - 1) || told.contains(&text) {
            return;
        }
        *whole_at += REFILL;
        told.insert(0, text.clone());
        told.truncate(BURST as usize);
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let _ = self.queue.try_send(json!({
            "metadata": {"namespace": namespace, "generateName": format!("{name:.200}.")},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid},
            "type": if reason == "SandboxPolicyChanged" { "Normal" } else { "Warning" }, "reason": reason, "message": text,
            "source": {"component": "srt-node-agent", "host": self.node}, "count": 1, "firstTimestamp": time, "lastTimestamp": time,
        }));
    }
}
