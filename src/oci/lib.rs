//! Containers that outlive a command: what runc's verbs do.
//!
//! `create` forks a container's first process, which builds the container around itself and waits
//! at a socket. `start` releases it. Under a policy that is also when it is confined, and when its
//! guard and its sidecar are born.

#![cfg(target_os = "linux")]

mod account;
mod attachment;
mod builder;
mod bundle;
mod capabilities;

mod confine;
mod console;
mod create;
mod delete;
mod exec;
mod hooks;

mod init;
mod kill;
mod limits;

mod namespaces;
mod net_devices;
mod node;
pub mod process;
mod program;
mod seal;
mod seccomp_agent;
mod selinux;
mod spawn;
mod start;
mod state;
mod systemd;
mod template;

pub use attachment::AttachOptions;
pub use confine::journal::Journal;
pub use create::Creation;
pub use exec::Tenant;
pub use node::Node;
pub use state::{Container, Root};

/// The version of the runtime specification that is implemented.
pub const OCI_VERSION: &str = "1.2.1";
