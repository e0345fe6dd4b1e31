//! Requests that the proxy shows to the program which owns the sandbox, and what that decides.

use config_translator::settings::YesLasts;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// So much of a request's body can be shown.
pub const MAX_BODY: u32 = 8 << 20;

/// A request or a connection that waits for a [`Decision`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Review {
    /// It stays the same when the request comes again with its body.
    pub id: u64,
    /// What is to be decided.
    pub purpose: Purpose,
    /// Where the connection goes.
    pub host: String,
    /// Its port.
    pub port: u16,
    /// The program that has made it, when that is known.
    pub program: Option<String>,
    /// There is none in a question about an address or a tunnel.
    pub request: Option<HttpRequest>,
}

/// What a [`Review`] is for.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(
    tag = "kind",
    rename_all = "camelCase",
    rename_all_fields = "camelCase"
)]
pub enum Purpose {
    /// Allow says that a rule's condition holds, and deny that it does not.
    Condition {
        /// The rule's `when`.
        when: Value,
    },
    /// A rule leaves it to the owner.
    Ask {
        /// What a yes covers.
        about: About,
        /// The entry of the ask list, if one matched.
        entry: Option<String>,
        /// That entry's `reason`.
        reason: Option<String>,
        /// That entry's `yesLasts`.
        yes_lasts: Option<YesLasts>,
    },
    /// The rules allow it, and `network.filterRequest` is set.
    Filter,
}

/// What a yes covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum About {
    /// A connection to a host that an ask rule names whole.
    Address,
    /// A connection whose requests cannot be read.
    Tunnel,
    /// A request that the host's allow rules do not name.
    Unlisted,
    /// A request that an ask rule names.
    Request,
}

/// A request as the command sent it, with placeholders in place of secrets.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HttpRequest {
    /// Such as `GET`.
    pub method: String,
    /// `https` if it came inside TLS, or else `http`.
    pub scheme: String,
    /// The scheme, host and port that it goes to.
    pub origin: String,
    /// The path and query as they were spelled.
    pub target: String,
    /// The same with dot segments resolved.
    pub normalized_target: String,
    /// A server could take the two for different resources.
    pub is_ambiguous: bool,
    /// The rules count it as a write.
    pub is_write: bool,
    /// The TLS server name.
    pub server_name: Option<String>,
    /// A character of a value stands for one byte.
    pub headers: Vec<(String, String)>,
    /// It declares a body.
    pub has_body: bool,
    /// After [`Decision::Body`], its first 8 MiB in base64.
    pub body: Option<String>,
    /// That is all of it.
    pub is_whole: bool,
}

/// The owner's word on a [`Review`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(
    tag = "action",
    rename_all = "camelCase",
    rename_all_fields = "camelCase"
)]
pub enum Decision {
    /// Yes. Only a filter's edits are applied.
    Allow {
        /// Every spelling of these is removed.
        #[serde(default)]
        remove_headers: Vec<String>,
        /// Then these are set. On plain HTTP that needs `network.allowPlaintextHeaderSet`.
        #[serde(default)]
        set_headers: Vec<(String, String)>,
        /// The response's status and headers are to be told.
        #[serde(default)]
        observe: bool,
    },
    /// No.
    Deny {
        /// The command gets it as the response's body.
        #[serde(default)]
        reason: Option<String>,
        /// From 400 to 599. The default is 403.
        #[serde(default)]
        status: Option<u16>,
    },
    /// Show it again, with its body.
    Body,
    /// Nothing could be decided, so it is refused.
    Fail,
}

impl Decision {
    /// Yes, as it is.
    pub const ALLOW: Self = Self::Allow {
        remove_headers: Vec::new(),
        set_headers: Vec::new(),
        observe: false,
    };
    /// No, with the usual response.
    pub const DENY: Self = Self::Deny {
        reason: None,
        status: None,
    };
}

/// The head of the response to a request that is observed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Responded {
    pub id: u64,
    pub status: u16,
    pub headers: Vec<(String, String)>,
}
