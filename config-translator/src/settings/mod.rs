//! The settings file: its keys, and reading it as people save it.
//!
//! The types mirror the keys and hold nothing else. Their doc comments are the descriptions in the
//! JSON Schema. Serialising leaves out every key that holds its default.

mod amend;
mod caches;
mod credentials;
mod dialects;
mod fault;
mod filesystem;
mod network;
mod presets;
mod read;
mod requests;
mod resources;
mod schema;
pub(crate) mod spelling;
mod tree;
mod update;
mod validate;

use std::collections::BTreeMap;

pub use amend::{Addition, amend};
pub use caches::{CacheKind, ToolCache};
pub use credentials::{
    AwsPair, CredentialFile, CredentialMode, CredentialVariable, Credentials, Encoding,
    Environment, OnNoMatch, Sigv4, SshAgent, Unsignable,
};
pub(crate) use fault::shortened;
pub use filesystem::{Filesystem, Git, PathEntry};
pub use network::{AmbiguousTarget, MitmProxy, Network, ParentProxy, Publish, TlsTerminate};
pub use presets::Preset;
pub use read::{DEFAULT_FILE, Error, MAX_BYTES, parse_as, read_file};
pub use requests::{RequestGrant, Restriction, YesLasts};
pub use resources::{HistoryBounds, Resources, parse_duration};
pub use schema::schema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use update::merge;

/// What a sandboxed command may read, write and reach.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Settings {
    /// What becomes of an act that no section names. "allow" opens files, and on macOS more. It
    /// needs `network.default` to be "deny".
    #[serde(skip_serializing_if = "is_default")]
    pub default: Option<Fallback>,
    /// Tools that get their hosts, their variables, and caches of the project's own.
    #[serde(skip_serializing_if = "is_default")]
    pub presets: Vec<Preset>,
    /// Which files may be read and written. A container without this section keeps the filesystem
    /// that its engine gave it.
    #[serde(skip_serializing_if = "is_default")]
    pub filesystem: Option<Filesystem>,
    /// Which hosts and sockets may be reached.
    #[serde(skip_serializing_if = "is_default")]
    pub network: Network,
    /// Which environment variables the command gets.
    #[serde(skip_serializing_if = "is_default")]
    pub environment: Environment,
    /// Secrets that the command may use but not read.
    #[serde(skip_serializing_if = "is_default")]
    pub credentials: Credentials,
    /// Access to git repositories.
    #[serde(skip_serializing_if = "is_default")]
    pub git: Git,
    /// Limits on memory, processors, processes and time.
    #[serde(skip_serializing_if = "is_default")]
    pub resources: Resources,
    /// Linux: record what each command changes, for `srt-runtime diff` and `undo`.
    #[serde(skip_serializing_if = "is_default")]
    pub record: bool,
    /// How much of that record is kept.
    #[serde(skip_serializing_if = "is_default")]
    pub history: HistoryBounds,
    /// How long a question waits before it counts as refused, written as for `resources.timeout`.
    /// The default is "2m".
    #[serde(
        skip_serializing_if = "is_default",
        serialize_with = "resources::write_duration",
        deserialize_with = "resources::read_duration"
    )]
    #[schemars(with = "Option<resources::Amount>")]
    pub ask_timeout: Option<std::time::Duration>,
    /// Device nodes to pass in beyond the harmless ones, as globs such as "/dev/nvidia*".
    #[serde(skip_serializing_if = "is_default")]
    pub devices: Vec<String>,
    /// Refusals to leave out of the reports: text found in the command line, or "*" for every
    /// command, mapped to paths or hosts. It allows nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub ignore_violations: BTreeMap<String, Vec<String>>,
    /// How deep below the working directory existing shell, editor and agent files are protected.
    /// The default is 3.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(range(min = 1, max = 10))]
    pub mandatory_deny_search_depth: Option<u8>,
    /// Linux: run with fewer protections where user namespaces or the guard are unavailable.
    #[serde(skip_serializing_if = "is_default")]
    pub enable_weaker_nested_sandbox: bool,
    /// Linux: let the command make user namespaces of its own, as a browser does.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_nested_user_namespaces: bool,
    /// macOS: let the command ask the system's trust service, which Go programs need for TLS and
    /// which can reach the network for them.
    #[serde(skip_serializing_if = "is_default")]
    pub enable_weaker_network_isolation: bool,
    /// macOS: let the command send Apple Events and open applications, which run unconfined.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_apple_events: bool,
    /// macOS: let the command use pseudo-terminals.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_pty: bool,
}

/// What becomes of an act that no list names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Fallback {
    /// It is refused.
    Deny,
    /// It goes ahead.
    Allow,
}

impl Settings {
    /// `mandatoryDenySearchDepth`, or its default.
    pub fn search_depth(&self) -> usize {
        self.mandatory_deny_search_depth.map_or(3, usize::from)
    }

    /// Whether a path that no list names is writable.
    pub fn writes_by_default(&self) -> bool {
        let own = self.filesystem.as_ref().and_then(|files| files.default);
        own.or(self.default) == Some(Fallback::Allow)
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
