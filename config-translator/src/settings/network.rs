//! The `network` section.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::requests::{self, RequestGrant, Restriction};
use super::{Fallback, is_default};

/// Nothing is reachable unless allowed, and a denial wins.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    /// Only "deny": a host that no list names is always refused.
    #[serde(skip_serializing_if = "is_default")]
    pub default: Option<Fallback>,
    /// With false, the ports that a Pod or `podman -p` declares stay shut unless `publish` lists them, and so
    /// does `kubectl port-forward`.
    #[serde(skip_serializing_if = "is_default")]
    pub declared_ports: Option<bool>,
    /// Hosts that may be reached: a name, "*.name", an address, `[v6]`, a CIDR range or "*", each
    /// with an optional ":port".
    #[serde(skip_serializing_if = "is_default")]
    pub allowed_domains: Vec<String>,
    /// Hosts that may not be reached, whatever else allows them.
    #[serde(skip_serializing_if = "is_default")]
    pub denied_domains: Vec<String>,
    /// Text to show with a refusal, under the entry of `deniedDomains` that it explains.
    #[serde(skip_serializing_if = "is_default")]
    pub denied_domain_reasons: BTreeMap<String, String>,
    /// Addresses and CIDR ranges that an allowed name may not resolve to.
    #[serde(skip_serializing_if = "is_default")]
    pub denied_resolved_addresses: Vec<String>,
    /// Never ask the library's callback about a host that no rule names.
    #[serde(skip_serializing_if = "is_default")]
    pub strict_allowlist: bool,
    /// Where GET and HEAD requests may go, as "host" or "host/path/**".
    #[serde(
        skip_serializing_if = "is_default",
        deserialize_with = "requests::grants"
    )]
    #[schemars(schema_with = "requests::grants_schema")]
    pub allow_read: Vec<RequestGrant>,
    /// Where any request may go.
    #[serde(
        skip_serializing_if = "is_default",
        deserialize_with = "requests::grants"
    )]
    #[schemars(schema_with = "requests::grants_schema")]
    pub allow_write: Vec<RequestGrant>,
    /// Where every request waits for the owner's word.
    #[serde(skip_serializing_if = "is_default")]
    pub ask_read: Vec<Restriction>,
    /// Where requests other than GET and HEAD do.
    #[serde(skip_serializing_if = "is_default")]
    pub ask_write: Vec<Restriction>,
    /// The program that runs the sandbox decides on each request that the proxy can see. Without one, all are refused.
    #[serde(skip_serializing_if = "is_default")]
    pub filter_request: bool,
    /// Where every request is refused.
    #[serde(skip_serializing_if = "is_default")]
    pub deny_read: Vec<Restriction>,
    /// Where requests other than GET and HEAD are refused.
    #[serde(skip_serializing_if = "is_default")]
    pub deny_write: Vec<Restriction>,
    /// Response headers that never reach the command.
    #[serde(skip_serializing_if = "is_default")]
    pub strip_response_headers: Vec<String>,
    /// Refuse every tunnel whose requests the proxy cannot see.
    #[serde(skip_serializing_if = "is_default")]
    pub refuse_opaque_tunnels: bool,
    /// Refuse a request whose Host header or TLS server name differs from where it is sent.
    #[serde(skip_serializing_if = "is_default")]
    pub require_host_match: bool,
    /// What becomes of a request whose path changes when it is normalised.
    #[serde(skip_serializing_if = "is_default")]
    pub ambiguous_request_target: AmbiguousTarget,
    /// Open HTTPS in the proxy, so that request rules and credentials apply to it.
    #[serde(skip_serializing_if = "is_default")]
    pub tls_terminate: Option<TlsTerminate>,
    /// Let a program that decides on requests set headers on plain HTTP too, where anyone on the
    /// path can read them.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_plaintext_header_set: bool,
    /// An HTTP proxy on a Unix socket, through which some hosts are reached.
    #[serde(skip_serializing_if = "is_default")]
    pub mitm_proxy: Option<MitmProxy>,
    /// The proxy through which ours reaches the network. Without it, HTTP_PROXY, HTTPS_PROXY and
    /// NO_PROXY of the caller apply.
    #[serde(skip_serializing_if = "is_default")]
    pub parent_proxy: Option<ParentProxy>,
    /// The port on the host's loopback of an HTTP proxy of your own, which then does the filtering.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(range(min = 1))]
    pub http_proxy_port: Option<u16>,
    /// The port on the host's loopback of a SOCKS5 proxy of your own, which then does the filtering.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(range(min = 1))]
    pub socks_proxy_port: Option<u16>,
    /// Ports of the host's loopback that may be reached.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_local_ports: Vec<u16>,
    /// Ports inside to make reachable from outside: 3000, or "8080:3000" for outside:inside.
    #[serde(skip_serializing_if = "is_default")]
    pub publish: Vec<Publish>,
    /// macOS: let the command listen on, and connect to, any local port.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_local_binding: bool,
    /// Unix sockets of the host that may be reached, by path.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_unix_sockets: Vec<String>,
    /// Every Unix socket of the host may be reached.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_all_unix_sockets: bool,
    /// macOS: more Mach services that may be looked up. A name may end in "*".
    #[serde(skip_serializing_if = "is_default")]
    pub allow_mach_lookup: Vec<String>,
}

/// What becomes of a request whose path changes when it is normalised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum AmbiguousTarget {
    /// It is answered with 400.
    #[default]
    Refuse,
    /// It is sent as it was spelled.
    AsSpelled,
    /// It is sent in its normal form.
    Normalize,
}

/// How the proxy opens HTTPS.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct TlsTerminate {
    /// The PEM certificate of the CA that signs for each host. Without it, one is made for the run.
    #[serde(skip_serializing_if = "is_default")]
    pub ca_cert_path: Option<String>,
    /// The PEM key of that CA.
    #[serde(skip_serializing_if = "is_default")]
    pub ca_key_path: Option<String>,
    /// Hosts whose connections pass unopened.
    #[serde(skip_serializing_if = "is_default")]
    pub exclude_domains: Vec<String>,
    /// When present, only these hosts' connections are opened.
    #[serde(skip_serializing_if = "is_default")]
    pub only_domains: Option<Vec<String>>,
    /// PEM files of more CAs for the command to trust.
    #[serde(skip_serializing_if = "is_default")]
    pub extra_ca_cert_paths: Vec<String>,
    /// How many connections may be open at once. The default is 256.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(range(min = 1, max = 65536))]
    pub max_tunnels: Option<u32>,
    /// How long the command may take over its handshake. The default is 10000.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(range(min = 100, max = 600_000))]
    pub handshake_timeout_ms: Option<u32>,
}

/// The proxy through which ours reaches the network.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ParentProxy {
    /// The URL of the proxy for plain HTTP.
    #[serde(skip_serializing_if = "is_default")]
    pub http: Option<String>,
    /// The URL of the proxy for everything else. It falls back to `http`.
    #[serde(skip_serializing_if = "is_default")]
    pub https: Option<String>,
    /// Hosts to dial directly, separated by commas as in NO_PROXY.
    #[serde(skip_serializing_if = "is_default")]
    pub no_proxy: Option<String>,
}

/// An HTTP proxy on a Unix socket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct MitmProxy {
    /// The socket's absolute path.
    pub socket_path: String,
    /// The hosts that go through it, once they are allowed.
    pub domains: Vec<String>,
}

/// A port inside the sandbox, and the one outside that leads to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publish {
    /// The port on the host's loopback, or on the container's address.
    pub outside: u16,
    /// The port on which the command listens.
    pub inside: u16,
}

impl Serialize for Publish {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.outside == self.inside {
            return serializer.serialize_u16(self.inside);
        }
        serializer.collect_str(&format_args!("{}:{}", self.outside, self.inside))
    }
}

impl<'de> Deserialize<'de> for Publish {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Ports;

        impl Visitor<'_> for Ports {
            type Value = Publish;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(r#"a port from 1 to 65535, or "OUTSIDE:INSIDE""#)
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Publish, E> {
                match u16::try_from(number) {
                    Ok(port @ 1..) => Ok(Publish {
                        outside: port,
                        inside: port,
                    }),
                    _ => Err(E::invalid_value(Unexpected::Unsigned(number), &self)),
                }
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Publish, E> {
                let (outside, inside) = text.split_once(':').unwrap_or((text, text));
                match (outside.parse(), inside.parse()) {
                    (Ok(outside @ 1..), Ok(inside @ 1..)) => Ok(Publish { outside, inside }),
                    _ => Err(E::invalid_value(Unexpected::Str(text), &self)),
                }
            }
        }

        deserializer.deserialize_any(Ports)
    }
}

impl JsonSchema for Publish {
    fn schema_name() -> Cow<'static, str> {
        "Publish".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [
            {"type": "integer", "minimum": 1, "maximum": 65535},
            {"type": "string", "pattern": "^[0-9]+(:[0-9]+)?$"}
        ]})
    }
}
