//! The change of settings that would allow a refused act.

use std::fmt;

use config_translator::policy::files::key::UNPROTECT;
use config_translator::policy::files::{PROTECTED_NAME, is_kernels};
use config_translator::policy::git;
use config_translator::policy::network::SPECIAL_ADDRESS;
use serde::{Deserialize, Serialize};

use super::{Operation, Rule};

/// The key that lets ssh use the user's keys, which is narrower than opening their agent's socket.
pub const SSH_AGENT: &str = "credentials.sshAgent";

/// One change to the settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fix {
    /// What to do with the key.
    pub action: Action,
    /// The settings key, such as `filesystem.allowWrite`.
    pub key: String,
    /// The entry to add or remove, or the JSON text of the value to set.
    pub value: String,
}

/// What a [`Fix`] does with its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Action {
    /// Add an entry to the list.
    Add,
    /// Remove an entry from the list.
    Remove,
    /// Give the key a value.
    Set,
}

impl Fix {
    /// The `srt-runtime allow` command that does the same for `target`, quoted for a shell.
    pub(super) fn command(&self, target: &str, container: Option<&str>) -> Option<String> {
        let access = match self.key.as_str() {
            "filesystem.allowRead" => "read",
            "filesystem.allowWrite" | "filesystem.denyWrite" | UNPROTECT => "write",
            "network.allowedDomains" => "connect",
            _ => return None,
        };
        let target = if access == "connect" {
            &self.value
        } else {
            target
        };
        let name = container.into_iter().flat_map(|id| ["--name", id]);
        // What is escaped for the terminal would no longer be the same name.
        let is_plain = !target.starts_with('-') && super::printable(target) == target;
        shlex::try_join(
            ["srt-runtime", "allow"]
                .into_iter()
                .chain(name)
                .chain([access, target]),
        )
        .ok()
        .filter(|_| is_plain)
    }

    /// Nothing for the rules that no setting lifts.
    pub fn of(operation: Operation, target: &str, rule: &Rule) -> Option<Self> {
        use Action::{Add, Remove, Set};

        let key = rule.key.as_str();
        let (action, key, value) = match (key, rule.entry.as_deref()) {
            ("filesystem.denyRead", Some(entry)) if operation != Operation::FileRead => {
                (Remove, key, entry)
            }
            ("filesystem.allowWrite", _) if is_kernels(target.as_ref()) => return None,
            ("filesystem.denyRead", _) => (Add, "filesystem.allowRead", target),
            (
                "filesystem.allowWrite"
                | "network.allowedDomains"
                | "network.allowUnixSockets"
                | "credentials.sshAgent.hosts"
                | "network.allowRead"
                | "network.allowWrite",
                None,
            ) => (Add, key, target),
            (
                "filesystem.denyWrite"
                | "credentials.files"
                | "network.deniedDomains"
                | "network.deniedResolvedAddresses"
                | "network.denyRead"
                | "network.denyWrite",
                Some(entry),
            ) => (Remove, key, entry),
            ("network.refuseOpaqueTunnels" | "network.requireHostMatch", _) => (Set, key, "false"),
            ("network.ambiguousRequestTarget", _) => (Set, key, "\"normalize\""),
            (SPECIAL_ADDRESS, _) if target.starts_with("localhost:") => {
                (Add, "network.allowedDomains", target)
            }
            // The other entries are folders that lead to protected names.
            (PROTECTED_NAME, Some(name)) if !name.starts_with('/') => (Add, UNPROTECT, name),
            (git::REMOTE, Some(host)) => (Add, "network.allowedDomains", host),
            ("credentials.sshAgent.signCommits", _) => (Set, key, "true"),
            (SSH_AGENT, _) => (
                Set,
                key,
                r#"{"hosts": ["github.com"], "signCommits": true}"#,
            ),
            ("askTimeout", _) => (Set, key, "\"10m\""),
            _ if key == git::REPOSITORY.key => (Set, key, "true"),
            _ if key == git::HOOKS.key => (Add, UNPROTECT, ".git/hooks"),
            _ if key == git::CONFIG.key => (Set, "filesystem.allowGitConfig", "true"),
            _ => return None,
        };
        Some(Self {
            action,
            key: key.to_owned(),
            value: value.to_owned(),
        })
    }
}

impl fmt::Display for Fix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, value, .. } = self;
        match self.action {
            Action::Add => write!(f, "add \"{value}\" to {key}"),
            Action::Remove => write!(f, "remove \"{value}\" from {key}"),
            Action::Set => write!(f, "set {key} to {value}"),
        }
    }
}
