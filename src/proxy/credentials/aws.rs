//! AWS Signature Version 4. The workload signs with a placeholder, and the proxy signs the same
//! request again with the real key.

use std::collections::BTreeSet;
use std::ffi::OsStr;

use anyhow::{Context, Result};
use config_translator::policy::network::HostName;
use config_translator::settings::{AwsPair, Sigv4, Unsignable};
use hyper::header::{AUTHORIZATION, DATE, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use ring::{digest, hmac};
use serde::{Deserialize, Serialize};

use super::{Secrets, Sources, Variables};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const ASYMMETRIC_ALGORITHM: &str = "AWS4-ECDSA-P256-SHA256";
const TOKEN: &str = "x-amz-security-token";
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');
/// These sign the path as it is sent. All others normalise it and encode it once more.
const S3: [&str; 4] = ["s3", "s3express", "s3-object-lambda", "s3-outposts"];

/// One key, in the values that the workload has.
#[derive(Serialize, Deserialize)]
pub(super) struct AwsKey {
    id: String,
    secret: String,
    token: Option<String>,
}

pub enum Plan {
    Sign(Signing),
    Unsignable(&'static Kind),
}

/// A kind of request that cannot be signed again.
pub struct Kind {
    pub key: &'static str,
    pub why: &'static str,
    pub choice: fn(&Sigv4) -> Unsignable,
}

const STREAMING: Kind = Kind {
    key: "credentials.sigv4.streaming",
    why: "Each chunk is signed with the masked key. Turn off chunked encoding or payload signing in the SDK",
    choice: |sigv4| sigv4.streaming,
};
const PRESIGNED: Kind = Kind {
    key: "credentials.sigv4.presigned",
    why: "The URL is signed with the masked key. Make the request through the SDK instead",
    choice: |sigv4| sigv4.presigned,
};
const SIGV4A: Kind = Kind {
    key: "credentials.sigv4.sigv4a",
    why: "The request is signed with SigV4a and the masked key. Use a regional endpoint",
    choice: |sigv4| sigv4.sigv4a,
};

/// The real key, and what the workload chose to sign.
pub struct Signing {
    id: Vec<u8>,
    secret: Vec<u8>,
    token: Option<Vec<u8>>,
    /// `DATE/REGION/SERVICE/aws4_request`.
    scope: String,
    headers: BTreeSet<String>,
    pub stated_payload: Option<String>,
}

impl Secrets {
    /// Links the variables of each key whose secret is masked.
    pub(super) fn pair_aws_keys(&mut self, sources: &Sources<'_>, variables: &Variables) {
        let usual = AwsPair {
            access_key_id_var: "AWS_ACCESS_KEY_ID".into(),
            secret_access_key_var: "AWS_SECRET_ACCESS_KEY".into(),
            session_token_var: Some("AWS_SESSION_TOKEN".into()),
        };
        let value = |name: &String| Some(variables.get(OsStr::new(name))?.to_str()?.to_owned());
        let named = sources
            .layers
            .iter()
            .flat_map(|layer| &layer.credentials.aws_pairs);
        // The first key with a request's id signs it, so one that the settings name comes first.
        for pair in named.chain([&usual]) {
            let secret = value(&pair.secret_access_key_var).filter(|secret| self.reserve(secret));
            if let Some((id, secret)) = value(&pair.access_key_id_var).zip(secret) {
                let token = pair.session_token_var.as_ref().and_then(value);
                self.aws.push(AwsKey { id, secret, token });
            }
        }
    }

    /// Gives nothing unless a masked key has signed the request and may go to all of `hosts`.
    pub fn plan_aws(
        &self,
        head: &Parts,
        hosts: &[&HostName],
        port: u16,
        secure: bool,
    ) -> Option<Plan> {
        if self.aws.is_empty() {
            return None;
        }
        // An id is no secret and may be left unmasked.
        let key_for = |credential: &str| {
            let id = credential.split('/').next()?;
            let key = self.aws.iter().find(|key| key.id == id)?;
            let goes = |placeholder| self.goes_to(placeholder, hosts, port, secure);
            let parts = [&key.id, &key.secret].into_iter().chain(&key.token);
            parts
                .filter_map(|part| goes(part))
                .reduce(|all, own| all && own)?
                .then_some(key)
        };
        let header =
            text(&head.headers, AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let Some((algorithm @ (ALGORITHM | ASYMMETRIC_ALGORITHM), fields)) = header else {
            let (_, credential) = parameters(head).find(|(name, _)| name == b"X-Amz-Credential")?;
            return key_for(str::from_utf8(&credential).ok()?)
                .map(|_| Plan::Unsignable(&PRESIGNED));
        };
        let field = |name| {
            fields
                .split(',')
                .find_map(|field| field.trim().strip_prefix(name))
        };
        let credential = field("Credential=")?;
        let key = key_for(credential)?;
        let stated_payload = text(&head.headers, "x-amz-content-sha256");
        if algorithm == ASYMMETRIC_ALGORITHM {
            return Some(Plan::Unsignable(&SIGV4A));
        }
        // STREAMING-UNSIGNED-PAYLOAD-TRAILER, today's usual upload, has no signature in its body.
        if stated_payload.is_some_and(|payload| payload.starts_with("STREAMING-AWS4-")) {
            return Some(Plan::Unsignable(&STREAMING));
        }
        Some(Plan::Sign(Signing {
            id: self.reveal(&key.id),
            secret: self.reveal(&key.secret),
            token: key
                .token
                .as_deref()
                .filter(|token| !token.is_empty())
                .map(|token| self.reveal(token)),
            scope: credential.split_once('/')?.1.to_owned(),
            headers: field("SignedHeaders=")?
                .split(';')
                .map(str::to_ascii_lowercase)
                .collect(),
            stated_payload: stated_payload.map(str::to_owned),
        }))
    }
}

impl Signing {
    /// Signs the request as it is about to be sent.
    pub fn sign(mut self, head: &mut Parts, payload: &str) -> Result<()> {
        let scope: Vec<_> = self.scope.split('/').collect();
        let [_, _, service, "aws4_request"] = scope[..] else {
            anyhow::bail!("The AWS credential scope is not DATE/REGION/SERVICE/aws4_request");
        };
        if let Some(token) = &self.token {
            head.headers.insert(TOKEN, HeaderValue::from_bytes(token)?);
            self.headers.insert(TOKEN.into());
        }
        // A header that concerned only the hop to the proxy is gone.
        self.headers
            .retain(|name| head.headers.contains_key(name) && name != AUTHORIZATION.as_str());
        let names = Vec::from_iter(self.headers.iter().map(String::as_str)).join(";");
        let path = canonical_path(head.uri.path(), service);
        let mut request =
            format!("{}\n{path}\n{}\n", head.method, canonical_query(head)).into_bytes();
        for name in &self.headers {
            let values: Vec<_> = head
                .headers
                .get_all(name)
                .iter()
                .map(canonical_value)
                .collect();
            request.extend([name.as_bytes(), b":", &values.join(&b','), b"\n"].concat());
        }
        request.extend(format!("\n{names}\n{payload}").bytes());

        let time = timestamp(&head.headers).context("The AWS request has no X-Amz-Date")?;
        let message = format!(
            "{ALGORITHM}\n{time}\n{}\n{}",
            self.scope,
            sha256_hex(&request)
        );
        let chain = |key: Vec<u8>, part: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes())
                .as_ref()
                .to_vec()
        };
        let parts = scope.into_iter().chain([message.as_str()]);
        let signature = hex(&parts.fold([b"AWS4", &self.secret[..]].concat(), chain));
        let (id, scope) = (String::from_utf8_lossy(&self.id), &self.scope);
        let value = format!(
            "{ALGORITHM} Credential={id}/{scope}, SignedHeaders={names}, Signature={signature}"
        );
        head.headers.insert(AUTHORIZATION, value.try_into()?);
        Ok(())
    }
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex(digest::digest(&digest::SHA256, bytes).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The time of signing, as in `20150830T123600Z`. A `Date` header may give it in either form.
fn timestamp(headers: &HeaderMap) -> Option<String> {
    let stated = text(headers, "x-amz-date").or_else(|| text(headers, DATE.as_str()))?;
    let Ok(time) = httpdate::parse_http_date(stated).map(time::OffsetDateTime::from) else {
        return Some(stated.to_owned());
    };
    let ((year, month, day), (hour, minute, second)) = (time.to_calendar_date(), time.to_hms());
    let month = u8::from(month);
    Some(format!(
        "{year:04}{month:02}{day:02}T{hour:02}{minute:02}{second:02}Z"
    ))
}

fn canonical_path(path: &str, service: &str) -> String {
    if S3.contains(&service) {
        return path.to_owned();
    }
    let mut segments = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    segments.extend((path.ends_with('/') && !segments.is_empty()).then_some(""));
    format!(
        "/{}",
        percent_encode(segments.join("/").as_bytes(), RESERVED_IN_PATH)
    )
}

/// The query's names and values, decoded as a form's.
fn parameters(head: &Parts) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
    let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).collect();
    let pairs = head
        .uri
        .query()
        .unwrap_or_default()
        .split('&')
        .filter(|pair| !pair.is_empty());
    pairs
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
        .map(move |(name, value)| (decode(name), decode(value)))
}

fn canonical_query(head: &Parts) -> String {
    let encode = |bytes: Vec<u8>| percent_encode(&bytes, RESERVED).to_string();
    let mut pairs: Vec<_> = parameters(head)
        .map(|(name, value)| [name, value].map(encode))
        .collect();
    pairs.sort();
    Vec::from_iter(pairs.iter().map(|pair| pair.join("="))).join("&")
}

fn canonical_value(value: &HeaderValue) -> Vec<u8> {
    let words = value.as_bytes().split(u8::is_ascii_whitespace);
    Vec::from_iter(words.filter(|word| !word.is_empty())).join(&b' ')
}
