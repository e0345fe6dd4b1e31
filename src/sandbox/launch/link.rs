//! What the sidecar and init say to each other.

use serde::{Deserialize, Serialize};

use super::network::Layout;

#[derive(Debug, Serialize, Deserialize)]
pub enum ToInit {
    /// The ids of its user namespace are mapped.
    Mapped,
    /// The sidecar is confined and the limits hold, so the workload may start.
    Go,
    Signal(i32),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToSidecar {
    /// The namespaces work. It carries the listening sockets, and then the link for the watcher.
    Listeners(Layout),
    /// It carries the guard's channels for the proxy and for events, if there is a guard.
    Guarded,
    /// The workload was stopped by this signal.
    Stopped(i32),
    /// The command has failed, and its temporary space is full.
    ShortOfSpace,
    /// No process of the workload is left.
    Ended(u8),
    NoNamespaces(String),
    Failed(String),
}
