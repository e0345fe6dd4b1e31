//! Containers that outlive a command: what runc's verbs do.
//!
//! `create` forks a container's first process, which builds the container around itself and waits
//! at a socket. `start` releases it. Under a policy that is also when it is confined, and when its
//! guard and its sidecar are born.

mod account;
mod attachment;
mod builder;
mod bundle;
mod capabilities;
mod cgroup;
mod confine;
mod console;
mod create;
mod delete;
mod exec;
mod hooks;
mod identity;
mod init;
mod kill;
pub mod limits;
pub mod link;
mod namespaces;
mod node;
pub mod process;
mod program;
mod seal;
mod spawn;
mod start;
mod state;
mod template;

pub use attachment::Wishes;
pub use cgroup::is_unified;
pub use confine::journal::Journal;
pub use create::Creation;
pub use exec::Tenant;
pub use node::Node;
pub use state::{Container, Root};

use crate::sys::procfs::First;

/// The version of the runtime specification that is implemented.
pub const OCI_VERSION: &str = "1.2.1";

/// Whether this process lacks the host's root, even if it is root in a user namespace.
pub fn is_rootless() -> bool {
    First::User.is_own() == Some(false) || !rustix::process::geteuid().is_root()
}

/// The folders whose content decides what a later `srt-runtime` does on the host, such as which
/// hooks it runs. No sandbox may write them, whether or not they exist yet.
pub fn steering_paths() -> impl Iterator<Item = std::path::PathBuf> {
    Root::defaults()
        .into_iter()
        .flatten()
        .chain(node::folders().into_iter().flatten())
}
