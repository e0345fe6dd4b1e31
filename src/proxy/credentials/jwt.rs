//! Placeholders that are shaped like the JSON Web Token (RFC 7519) which they stand for, since
//! programs read a token before they send it.

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use serde_json::{Map, Value, json};
use srt_sys::random::random_hex;

use super::secrets::new_placeholder;

/// `eyJ` is `{"` in base64.
pub const PATTERN: &str = r"(eyJ[\w-]+\.[\w-]+\.[\w-]+)";
/// The start of the year 2100.
const FAR_AHEAD: u64 = 4_102_444_800;

pub struct Jwt<'a> {
    header: &'a str,
    pub claims: Map<String, Value>,
}

impl<'a> Jwt<'a> {
    pub fn parse(text: &'a [u8]) -> Option<Self> {
        let parts: Vec<_> = str::from_utf8(text).ok()?.splitn(4, '.').collect();
        let [header, payload, _] = parts[..] else {
            return None;
        };
        let object = |part| serde_json::from_slice::<Map<_, _>>(&BASE64.decode(part).ok()?).ok();
        object(header)?.get("alg")?;
        Some(Self {
            header,
            claims: object(payload)?,
        })
    }

    /// The token with its claims as they are now. The real signature would let the workload test
    /// guesses at a masked claim.
    pub fn with_false_signature(&self) -> Result<String> {
        let payload = BASE64.encode(serde_json::to_vec(&self.claims)?);
        Ok(format!(
            "{}.{payload}.{}",
            self.header,
            BASE64.encode(random_hex()?)
        ))
    }
}

/// A token that tells nothing. It names an algorithm, since some servers accept `none`.
pub fn blank() -> Result<String> {
    let header = BASE64.encode(json!({"alg": "HS256", "typ": "JWT"}).to_string());
    let claims = [
        ("sub".into(), new_placeholder()?.into()),
        ("exp".into(), FAR_AHEAD.into()),
    ];
    Jwt {
        header: &header,
        claims: Map::from_iter(claims),
    }
    .with_false_signature()
}
