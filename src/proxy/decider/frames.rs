//! The messages of the decider protocol, version 1. The decider's are read strictly: anything that
//! could be taken in two ways ends the link.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use config_translator::policy::network::HostName;
use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use serde::de::{self, DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::http::edits::{HeaderEdits, folded, is_framing};

pub const MAX_FRAME: u32 = 1 << 20;
pub const MAX_HEADERS: usize = 190;
const MAX_HEADER_BYTES: usize = 64 << 10;
const MAX_FIELD: usize = 8 << 10;
const MAX_REASON: usize = 1 << 10;
const MAX_BODY: u32 = 32 << 20;
const CREDENTIAL_HEADERS: [&str; 4] = [
    "authorization",
    "cookie",
    "proxy-authorization",
    "x-api-key",
];

#[derive(Serialize)]
#[serde(tag = "t", rename_all = "lowercase")]
pub(super) enum ToDecider<'a> {
    Hello {
        proto: u32,
    },
    Req {
        id: u64,
        #[serde(flatten)]
        question: Question<'a>,
    },
    Body {
        id: u64,
        data: String,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        cut: bool,
    },
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Question<'a> {
    method: &'a str,
    host: String,
    port: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    host_header: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sni: Option<&'a str>,
    path: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    query: Option<&'a str>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    headers: BTreeMap<&'a str, Vec<String>>,
}

impl<'a> Question<'a> {
    /// Fails for a request that the protocol cannot carry.
    pub fn new(
        head: &'a Parts,
        (host, port): (&HostName, u16),
        sni: Option<&'a str>,
    ) -> Result<Self> {
        let mut headers = BTreeMap::<_, Vec<_>>::new();
        for (name, value) in &head.headers {
            // A header's bytes are Latin-1.
            let value = value.as_bytes().iter().copied().map(char::from);
            headers
                .entry(name.as_str())
                .or_default()
                .push(value.collect());
        }
        let host_header = headers.remove("host").and_then(|mut values| values.pop());
        check_headers(headers.iter().map(|(name, values)| (*name, &values[..])))?;
        ensure!(
            head.uri.path().len() <= MAX_FIELD,
            "a path has at most 8 KiB"
        );
        Ok(Self {
            method: head.method.as_str(),
            host: host
                .address()
                .map_or_else(|| host.to_string(), |address| address.to_string()),
            port,
            host_header: host_header.filter(|value: &String| !value.is_empty()),
            sni,
            path: head.uri.path(),
            query: head.uri.query().filter(|query| !query.is_empty()),
            headers,
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct DeciderHello {
    t: String,
    proto: u32,
    pub allowed_domains: Vec<String>,
    pub denied_domains: Vec<String>,
}

impl DeciderHello {
    pub fn read(frame: &[u8]) -> Result<Self> {
        let hello: Self = object(frame)?;
        ensure!(
            hello.t == "hello" && hello.proto == 1,
            "expected a hello with proto 1"
        );
        Ok(hello)
    }
}

pub enum Verdict {
    Allow(Allowance),
    Deny(StatusCode, Option<String>),
    NeedBody(u32),
}

pub struct Allowance {
    edits: HeaderEdits,
    /// Its class and its value.
    credential: Option<(String, String)>,
}

impl Allowance {
    pub fn edits_for(mut self, host: &HostName) -> HeaderEdits {
        if let Some((class, value)) = self.credential {
            let value = match (class.as_str(), host.name()) {
                // git's transport there takes no bearer token.
                ("github", Some("github.com")) => format!(
                    "Basic {}",
                    BASE64_STANDARD.encode(format!("x-access-token:{value}"))
                ),
                _ => format!("Bearer {value}"),
            };
            self.edits
                .remove
                .extend(CREDENTIAL_HEADERS.map(HeaderName::from_static));
            self.edits
                .set
                .extend(value.try_into().map(|value| (AUTHORIZATION, value)));
        }
        self.edits
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Fields {
    t: String,
    id: u64,
    action: String,
    #[serde(default, deserialize_with = "filled")]
    set_headers: Option<Sets>,
    #[serde(default, deserialize_with = "filled")]
    remove_headers: Option<Vec<String>>,
    #[serde(default, deserialize_with = "filled")]
    cred: Option<String>,
    #[serde(default, deserialize_with = "filled")]
    credential: Option<String>,
    #[serde(default, deserialize_with = "filled")]
    status: Option<u16>,
    #[serde(default, deserialize_with = "filled")]
    reason: Option<String>,
    #[serde(default, deserialize_with = "filled")]
    max: Option<u32>,
}

impl Verdict {
    /// Gives the request's id too.
    pub fn read(frame: &[u8]) -> Result<(u64, Self)> {
        let fields: Fields = object(frame)?;
        ensure!(fields.t == "verdict", "expected a verdict");
        let edits = fields.set_headers.is_some() || fields.remove_headers.is_some();
        let edits = edits || fields.cred.is_some() || fields.credential.is_some();
        let id = fields.id;
        let verdict = match (
            &*fields.action,
            edits,
            fields.status,
            &fields.reason,
            fields.max,
        ) {
            ("allow", _, None, None, None) => Self::Allow(allowance(fields)?),
            ("deny", false, Some(status @ 400..600), reason, None) => {
                let fits = |reason: &String| reason.len() <= MAX_REASON && is_plain(reason);
                ensure!(
                    reason.iter().all(fits),
                    "a reason has at most 1 KiB, and no control character"
                );
                Self::Deny(status.try_into()?, fields.reason)
            }
            ("need_body", false, None, None, Some(most @ 1..=MAX_BODY)) => Self::NeedBody(most),
            _ => bail!("the verdict's fields do not fit its action"),
        };
        Ok((id, verdict))
    }
}

fn allowance(fields: Fields) -> Result<Allowance> {
    let (sets, removals) = (
        fields.set_headers.unwrap_or_default().0,
        fields.remove_headers.unwrap_or_default(),
    );
    check_headers(sets.iter().map(|(name, values)| (&**name, &values[..])))?;
    check_headers(removals.iter().map(|name| (&**name, &[][..])))?;
    let editable = |name: &String| {
        let name = HeaderName::from_lowercase(name.as_bytes())
            .context("a header's name is a token in lower case")?;
        ensure!(!is_framing(&name), "{name} cannot be changed");
        Ok(name)
    };
    let mut edits = HeaderEdits {
        remove: removals.iter().map(editable).collect::<Result<_>>()?,
        set: Vec::new(),
    };
    for (name, values) in sets {
        let name = editable(&name)?;
        ensure!(
            !CREDENTIAL_HEADERS.contains(&&*folded(&name)),
            "{name} is set through cred and credential"
        );
        // A name with no value only takes the client's away.
        edits.remove.push(name.clone());
        for value in values {
            let bytes: Result<Vec<u8>, _> = value.chars().map(u8::try_from).collect();
            edits.set.push((
                name.clone(),
                HeaderValue::from_bytes(&bytes.context("a header's value is Latin-1")?)?,
            ));
        }
    }
    ensure!(
        fields.cred.is_some() == fields.credential.is_some(),
        "cred and credential go together"
    );
    let fits = |value: &String| {
        value.len() <= MAX_FIELD && value.bytes().all(|byte| byte.is_ascii_graphic())
    };
    ensure!(
        fields.credential.iter().all(fits),
        "a credential is at most 8 KiB of printable ASCII"
    );
    Ok(Allowance {
        edits,
        credential: fields.cred.zip(fields.credential),
    })
}

fn check_headers<'a>(headers: impl Iterator<Item = (&'a str, &'a [String])>) -> Result<()> {
    let (mut count, mut bytes) = (0, 0);
    for (name, values) in headers {
        ensure!(
            values.iter().all(|value| is_plain(value)),
            "a header's value has a control character"
        );
        count += values.len().max(1);
        bytes += name.len() + values.iter().map(String::len).sum::<usize>();
    }
    ensure!(
        count <= MAX_HEADERS && bytes <= MAX_HEADER_BYTES,
        "there are more than 190 headers, or 64 KiB of them"
    );
    Ok(())
}

fn is_plain(text: &str) -> bool {
    text.chars().all(|c| c == '\t' || !c.is_control())
}

/// serde would take a list for a struct too, and its errors can quote a credential.
fn object<T: DeserializeOwned>(frame: &[u8]) -> Result<T> {
    ensure!(
        frame.trim_ascii_start().starts_with(b"{"),
        "a frame holds one JSON object"
    );
    let place = |error: serde_json::Error| {
        anyhow::anyhow!(
            "a frame is malformed, or has a wrong, missing or repeated field, at column {}",
            error.column()
        )
    };
    serde_json::from_slice(frame).map_err(place)
}

/// An optional field is left out, and never null or empty.
fn filled<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default + PartialEq>(
    from: D,
) -> Result<Option<T>, D::Error> {
    let value = Some(T::deserialize(from)?).filter(|value| *value != T::default());
    value.map(Some).ok_or_else(|| de::Error::custom("empty"))
}

/// A map in which no key is repeated.
#[derive(Default, PartialEq)]
struct Sets(BTreeMap<String, Vec<String>>);

impl<'de> Deserialize<'de> for Sets {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Sets {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("headers with their values")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, values)) = map.next_entry()? {
            if self.0.insert(name, values).is_some() {
                return Err(de::Error::custom("repeated"));
            }
        }
        Ok(self)
    }
}
