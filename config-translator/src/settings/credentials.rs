//! The `environment` and `credentials` sections.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::is_default;

/// Which environment variables the command gets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Environment {
    /// When present, only these names or globs get in, with a minimum such as PATH and HOME.
    #[serde(skip_serializing_if = "is_default")]
    pub allow: Option<Vec<String>>,
    /// Names or globs that never get in.
    #[serde(skip_serializing_if = "is_default")]
    pub deny: Vec<String>,
    /// Variables to set.
    #[serde(skip_serializing_if = "is_default")]
    pub set: BTreeMap<String, String>,
}

/// Secrets that the command may use but not read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Credentials {
    /// Environment variables that hold secrets.
    #[serde(skip_serializing_if = "is_default")]
    pub env_vars: Vec<CredentialVariable>,
    /// Files that hold secrets.
    #[serde(skip_serializing_if = "is_default")]
    pub files: Vec<CredentialFile>,
    /// Put real values into plain HTTP requests too, where anyone on the path can read them.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_plaintext_inject: bool,
}

/// An environment variable that holds a secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct CredentialVariable {
    /// The variable's name.
    pub name: String,
    /// Whether the command gets nothing or a placeholder.
    pub mode: CredentialMode,
    /// A regular expression whose first group is the secret. The rest of the value is kept.
    #[serde(default, skip_serializing_if = "is_default")]
    pub extract: Option<String>,
    /// What to do when `extract` matches nothing. The default is "deny".
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_extract_no_match: OnNoMatch,
    /// The hosts that get the real value: none, if the list is empty. It may be left out where
    /// only one host is allowed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inject_hosts: Option<Vec<String>>,
}

/// A file that holds a secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct CredentialFile {
    /// The file's path. With "deny" it may be a folder or a glob.
    pub path: String,
    /// Whether the command gets nothing or a placeholder.
    pub mode: CredentialMode,
    /// A regular expression whose first group is the secret. The rest of the file is kept.
    #[serde(default, skip_serializing_if = "is_default")]
    pub extract: Option<String>,
    /// What to do when `extract` matches nothing. The default is "deny".
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_extract_no_match: OnNoMatch,
    /// Also mask copies of an extracted secret elsewhere in the file.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mask_duplicates: bool,
    /// The hosts that get the real value: none, if the list is empty. It may be left out where
    /// only one host is allowed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inject_hosts: Option<Vec<String>>,
}

/// What the command gets in place of a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CredentialMode {
    /// Nothing.
    Deny,
    /// A placeholder, which the proxy replaces in requests to the secret's hosts.
    Mask,
}

/// What to do when `extract` matches nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnNoMatch {
    /// Say so, and leave the value readable.
    Warn,
    /// Say so, and withhold the value.
    #[default]
    Deny,
    /// Refuse to start.
    Error,
    /// Leave the value readable and say nothing, for a file that holds a secret only at times.
    Allow,
}
