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
    /// Names that the globs in `deny` do not cover.
    #[serde(skip_serializing_if = "is_default")]
    pub except: Vec<String>,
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
    /// Put them into plain HTTP requests to this machine's loopback.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_loopback_inject: bool,

    /// What the command may do with the keys in your ssh agent.
    #[serde(skip_serializing_if = "is_default")]
    pub ssh_agent: Option<SshAgent>,
    /// Masked variables that make up one AWS key, where they do not have the usual names.
    #[serde(skip_serializing_if = "is_default")]
    pub aws_pairs: Vec<AwsPair>,
    /// What becomes of AWS requests that the proxy cannot sign again.
    #[serde(skip_serializing_if = "is_default")]
    pub sigv4: Sigv4,
}

/// What the command may do with the keys in your ssh agent. It can always list them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct SshAgent {
    /// The hosts that it may log in to, as `known_hosts` names them, each with a port if you like.
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: Vec<String>,
    /// Whether it may sign git's commits and tags.
    #[serde(skip_serializing_if = "is_default")]
    pub sign_commits: bool,
}

/// The masked variables that hold one AWS key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct AwsPair {
    /// The variable with the access key id. Its `injectHosts` get signed requests.
    pub access_key_id_var: String,
    /// The variable with the secret access key.
    pub secret_access_key_var: String,
    /// The variable with the session token.
    #[serde(default, skip_serializing_if = "is_default")]
    pub session_token_var: Option<String>,
}

/// What becomes of each kind of AWS request that the proxy cannot sign again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Sigv4 {
    /// An upload in which each chunk is signed.
    #[serde(skip_serializing_if = "is_default")]
    pub streaming: Unsignable,
    /// A URL with the signature in its query.
    #[serde(skip_serializing_if = "is_default")]
    pub presigned: Unsignable,
    /// A request that is signed with SigV4a.
    #[serde(skip_serializing_if = "is_default")]
    pub sigv4a: Unsignable,
}

/// What becomes of an AWS request that the proxy cannot sign again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Unsignable {
    /// It is answered with 403.
    #[default]
    Deny,
    /// It is sent with the placeholder's signature, which AWS rejects.
    Passthrough,
}

/// How a secret is encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    /// As a JSON Web Token.
    Jwt,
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
    /// With "jwt", the secrets are JSON Web Tokens, and their placeholders are shaped like one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub decode: Option<Encoding>,
    /// With `decode`: the claims to mask. The token's other claims stay readable.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(min = 1))]
    pub mask_claims: Option<Vec<String>>,
    /// What to do when `extract` or `decode` finds nothing. The default is "deny".
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_extract_no_match: OnNoMatch,
    /// The hosts that get the real value: none, if the list is empty. It may be left out where
    /// only one host is allowed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inject_hosts: Option<Vec<String>>,
    /// Make the placeholder from a hash of the secret, so that it is the same in each run. A secret that can be
    /// guessed could be found from it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stable: bool,
}

impl CredentialVariable {
    /// Whether one placeholder stands for all of the value.
    pub fn is_masked_whole(&self) -> bool {
        self.mode == CredentialMode::Mask && self.extract.is_none() && self.decode.is_none()
    }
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
    /// With "jwt", the secrets are JSON Web Tokens, and their placeholders are shaped like one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub decode: Option<Encoding>,
    /// With `decode`: the claims to mask. The token's other claims stay readable.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(min = 1))]
    pub mask_claims: Option<Vec<String>>,
    /// What to do when `extract` or `decode` finds nothing. The default is "deny".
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
