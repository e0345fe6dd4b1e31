//! What the sandbox refused or allowed: as the guard and the proxy report it, and as users get it.

mod event;
mod fix;
pub mod read;
mod summary;

use std::sync::Arc;

use config_translator::policy::Verdict;
pub use event::{Event, Rule, escaped_line, inert, printable};
pub use fix::{Action, Fix};
pub use read::read_log;
use serde::{Deserialize, Serialize};
pub use summary::Summary;

/// The kind of act that an event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Operation {
    /// Opening a file or folder for reading.
    FileRead,
    /// Making, changing, moving or removing a file or folder.
    FileWrite,
    /// Reaching a host.
    NetworkOutbound,
    /// Connecting to a Unix socket.
    UnixConnect,
    /// Running a program.
    Exec,
    /// Changing a protected file or folder in a private copy.
    FileHeld,
    /// Asking the ssh agent for a signature, or for anything but its list of keys.
    SshAgent,
    /// The owner widened the rules.
    Grant,
    /// The owner narrowed them.
    Revoke,
    /// A question was answered, or its time ran out.
    Answer,
}

impl Operation {
    /// Whether it is the owner's act, and not the workload's.
    pub fn is_decision(self) -> bool {
        matches!(self, Self::Grant | Self::Revoke | Self::Answer)
    }
}

/// One act, as the guard or the proxy saw it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AuditRecord {
    pub operation: Operation,
    /// An absolute path, or `host:port`.
    pub target: String,
    pub program: Option<String>,
    pub allowed: bool,
    /// The key and entry of the rule that decided.
    pub rule: (String, Option<String>),
    /// Bytes sent and received over an allowed connection.
    pub bytes: Option<(u64, u64)>,
    /// The spawned command whose tree it came from, or 0.
    pub command: u32,
    /// It went ahead in audit mode, though the rule refuses it.
    #[serde(default)]
    pub audit: bool,
}

impl AuditRecord {
    pub fn new(operation: Operation, target: String, verdict: &Verdict) -> Self {
        let entry = verdict.rule.entry.as_deref().map(str::to_owned);
        Self {
            operation,
            target,
            program: None,
            allowed: verdict.allowed,
            rule: (verdict.rule.key.to_owned(), entry),
            bytes: None,
            command: 0,
            audit: false,
        }
    }
}

impl AuditRecord {
    /// A write that nothing allowed.
    pub fn refused_write(target: &str) -> Self {
        let rule = config_translator::policy::Rule::bare("filesystem.allowWrite");
        Self::new(
            Operation::FileWrite,
            target.to_owned(),
            &Verdict::deny(rule),
        )
    }
}

/// The key and the entry of the rule for what an operator's layer does not list.
pub const CEILING: &str = "ceiling";
pub const BEYOND_CEILING: &str =
    "the profile or the cluster's policy does not list it, so only the operator can allow it";

/// Takes acts from any thread of the sidecar. It never blocks.
pub type Reporter = Arc<dyn Fn(AuditRecord) + Send + Sync>;

/// The C library asks these sockets before each lookup of a user or a host, and does well without.
pub fn is_name_service(socket: &std::path::Path) -> bool {
    let folders = [
        "/run/nscd",
        "/run/systemd/resolve",
        "/run/systemd/userdb",
        "/var/lib/sss",
        "/var/run/nscd",
    ];
    folders.iter().any(|folder| socket.starts_with(folder))
}
