//! The real values behind the placeholders, and the exchange of one for the other in headers.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::sync::OnceLock;
use std::{fmt, io};

use anyhow::{Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use config_translator::policy::network::{HostName, HostSet};
use config_translator::settings::Settings;
use hyper::header::{HOST, HeaderMap, HeaderValue};
use memchr::memmem;
use serde::{Deserialize, Serialize};
use srt_sys::random::random_hex;

use super::authority::Authority;
use super::aws::AwsKey;

const PREFIX: &str = "srt_stand_in_";
const MAX_SECRETS: usize = 1024;
const MAX_FORMER: usize = 16;
/// A shorter value turns up by chance in text that has nothing to do with it.
const DISTINCTIVE: usize = 16;
/// A head full of placeholders for a long secret would otherwise swell to many megabytes.
const MAX_INJECTED: usize = 64 * 1024;

/// A request asks for more than [`MAX_INJECTED`].
#[derive(Debug, thiserror::Error)]
#[error("The secrets in one request come to more than 64 KiB")]
pub struct Swollen;

/// What the proxy knows and the workload must not.
#[derive(Default, Serialize, Deserialize)]
pub struct Secrets {
    /// What a client has to show, where the proxy's port is open to other programs.
    pub password: Option<String>,
    pub authority: Option<Authority>,
    #[serde(default)]
    pub(super) aws: Vec<AwsKey>,
    kept: RefCell<Vec<Secret>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Secret {
    /// The entry of the settings that masks it first.
    source: String,
    placeholder: String,
    real: Vec<u8>,
    /// One for each entry that masks it. A request has to be within all of them.
    reaches: Vec<Reach>,
    /// It only signs requests, and is never sent.
    #[serde(default)]
    signs: bool,
    /// It is a token whose placeholder shows some claims, or a claim in one. Such a placeholder
    /// cannot outlast the value, as it would show the old expiry.
    #[serde(default)]
    shows_claims: bool,
    /// The placeholders that it had before a refresh, newest first. They still work.
    #[serde(default)]
    former: Vec<String>,
}

/// Where one entry lets a secret go.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Reach {
    hosts: Vec<String>,
    plaintext: bool,
    #[serde(default)]
    loopback: bool,
    #[serde(skip)]
    index: OnceLock<HostSet>,
}

impl Reach {
    /// The hosts are fixed at the start, so a host that is allowed later gets no secret.
    pub fn new(layer: &Settings, hosts: Option<&[String]>) -> Self {
        Self {
            hosts: hosts.unwrap_or(&layer.network.allowed_domains).to_vec(),
            plaintext: layer.credentials.allow_plaintext_inject,
            loopback: layer.credentials.allow_loopback_inject,
            index: OnceLock::new(),
        }
    }

    fn covers(&self, host: &HostName, port: u16, secure: bool) -> bool {
        let index = || HostSet::new("injectHosts", &self.hosts).unwrap_or_default();
        (secure || self.plaintext || (self.loopback && host.is_loopback()))
            && self.index.get_or_init(index).contains(host, port)
    }
}

impl Secret {
    fn goes_to(&self, host: &HostName, port: u16, secure: bool) -> bool {
        (self.reaches.iter()).all(|reach| reach.covers(host, port, secure))
    }
}

pub(super) fn new_placeholder() -> Result<String> {
    Ok(format!("{PREFIX}{}", random_hex()?))
}

pub(super) fn stable_placeholder(real: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, &[PREFIX.as_bytes(), real].concat());
    digest.as_ref()[..16]
        .iter()
        .fold(PREFIX.to_owned(), |text, byte| format!("{text}{byte:02x}"))
}

/// What went into one request, each with the text that the workload had sent in its place.
#[derive(Default)]
pub struct Echoes(Vec<(Vec<u8>, Vec<u8>)>);

impl Secrets {
    /// Keeps `real` and gives its placeholder. Text that is masked already only has its reach cut.
    pub(super) fn keep(
        &mut self,
        real: &[u8],
        placeholder: String,
        reach: &Reach,
        source: &str,
        shows_claims: bool,
    ) -> Result<Vec<u8>> {
        let kept = self.kept.get_mut();
        let inside = |secret: &&mut Secret| holds(real, secret.placeholder.as_bytes());
        let mut whole = false;
        for secret in kept.iter_mut().filter(inside) {
            secret.reaches.push(reach.clone());
            whole |= secret.placeholder.as_bytes() == real;
        }
        if whole {
            return Ok(real.to_vec());
        }
        ensure!(
            kept.len() < MAX_SECRETS,
            "at most {MAX_SECRETS} secrets can be masked"
        );

        kept.push(Secret {
            source: source.to_owned(),
            placeholder: placeholder.clone(),
            real: real.to_vec(),
            reaches: vec![reach.clone()],
            signs: false,
            shows_claims,
            former: Vec::new(),
        });
        Ok(placeholder.into_bytes())
    }

    /// Keeps the secret behind `placeholder` for signing, and says whether there is one.
    pub(super) fn reserve(&mut self, placeholder: &str) -> bool {
        let mut kept = self.kept.get_mut().iter_mut();
        let found = kept.find(|secret| secret.placeholder == placeholder);
        found.map(|secret| secret.signs = true).is_some()
    }

    /// The real value of `text`, which need not be a placeholder.
    pub(super) fn reveal(&self, text: &str) -> Vec<u8> {
        let kept = self.kept.borrow();
        let found = kept.iter().find(|secret| secret.placeholder == text);
        found
            .map_or(text.as_bytes(), |secret| &secret.real)
            .to_vec()
    }

    /// Whether the secret behind `placeholder`, if there is one, may go to all of `hosts`.
    pub(super) fn goes_to(
        &self,
        placeholder: &str,
        hosts: &[&HostName],
        port: u16,
        secure: bool,
    ) -> Option<bool> {
        let kept = self.kept.borrow();
        let secret = kept
            .iter()
            .find(|secret| secret.placeholder == placeholder)?;
        Some(hosts.iter().all(|host| secret.goes_to(host, port, secure)))
    }

    /// `text` with placeholders for the secrets that it repeats, if it repeats any.
    pub fn mask_copies(&self, text: &[u8]) -> Option<Vec<u8>> {
        replace(text, distinctive(&self.kept.borrow()))
    }

    /// A copy that can mask, and sign nothing.
    pub fn for_masking(&self) -> Self {
        Self {
            kept: self.kept.clone(),
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.kept.borrow().is_empty()
    }

    /// Whether some secret may go to `host` over plain HTTP.
    pub fn go_plainly_to(&self, host: &HostName, port: u16) -> bool {
        (self.kept.borrow().iter()).any(|secret| secret.goes_to(host, port, false))
    }

    /// Puts in the real value of each secret that may go to all of `hosts`.
    pub fn inject(
        &self,
        headers: &mut HeaderMap,
        hosts: &[&HostName],
        port: u16,
        secure: bool,
    ) -> Result<Echoes, Swollen> {
        let kept = self.kept.borrow();
        let due = kept
            .iter()
            .filter(|secret| !secret.signs)
            .filter(|secret| hosts.iter().all(|host| secret.goes_to(host, port, secure)));
        let pairs: Vec<_> = due
            .flat_map(|s| {
                s.former
                    .iter()
                    .chain([&s.placeholder])
                    .map(|own| (own.as_bytes(), &s.real[..]))
            })
            .collect();
        let mut echoes = Echoes::default();
        if pairs.is_empty() {
            return Ok(echoes);
        }
        let mut room = MAX_INJECTED;
        let mut unmask = |text: &[u8]| {
            for (placeholder, real) in &pairs {
                if let count @ 1.. = memmem::find_iter(text, placeholder).count() {
                    let length = count.saturating_mul(real.len());
                    room = room.checked_sub(length).ok_or(Swollen)?;
                    echoes.0.push((real.to_vec(), placeholder.to_vec()));
                }
            }
            Ok(replace(text, pairs.iter().copied()))
        };
        let mut logins = Vec::new();
        for (_, value) in headers.iter_mut().filter(|(name, _)| **name != HOST) {
            let real = match basic_login(value.as_bytes()) {
                Some((encoded, login)) => unmask(&login)?.map(|login| {
                    let login = BASE64_STANDARD.encode(login);
                    logins.push((login.clone().into_bytes(), encoded.to_vec()));
                    format!("Basic {login}").into_bytes()
                }),
                None => unmask(value.as_bytes())?,
            };
            set(value, real);
        }
        echoes.0.extend(logins);
        Ok(echoes)
    }

    /// Masks the secrets that a response's headers repeat.
    pub fn mask_again(&self, headers: &mut HeaderMap, echoes: &Echoes) {
        let sent = echoes.0.iter().map(|(real, own)| (&real[..], &own[..]));
        let kept = self.kept.borrow();
        let pairs: Vec<_> = sent.chain(distinctive(&kept)).collect();
        for value in headers.values_mut() {
            let masked = replace(value.as_bytes(), pairs.iter().copied());
            set(value, masked);
        }
    }

    /// A copy without the CA or the password.
    pub fn of_files(&self) -> Self {
        Self {
            kept: self.kept.clone(),
            ..Self::default()
        }
    }

    /// Takes on the `fresh` secrets in place of those from the same entries. One that is unchanged
    /// keeps its placeholder, and the others take those that are left, in order. Gives each fresh
    /// placeholder with the one that replaces it, and whether anything has changed.
    pub(super) fn succeed(&mut self, fresh: Self) -> (Vec<(String, String)>, bool) {
        let (kept, mut fresh) = (self.kept.get_mut(), fresh.kept.into_inner());
        let is_refreshed = |old: &mut Secret| fresh.iter().any(|new| new.source == old.source);
        let mut earlier: Vec<_> = kept.extract_if(.., is_refreshed).collect();
        let (mut renamed, mut has_changed) = (Vec::new(), false);
        let is_new = |new: &Secret| {
            !earlier
                .iter()
                .any(|old| old.source == new.source && old.real == new.real)
        };
        let claims_changed = fresh.iter().any(|new| new.shows_claims && is_new(new));
        let mut waiting: Vec<_> = fresh.iter_mut().collect();
        for must_be_equal in [true, false] {
            has_changed |= !must_be_equal && waiting.len() + earlier.len() > 0;
            waiting.retain_mut(|new| {
                let fits = |old: &Secret| {
                    old.source == new.source && (!must_be_equal || old.real == new.real)
                };
                let Some(at) = earlier.iter().position(fits) else {
                    return true;
                };
                let Secret {
                    placeholder: old,
                    former,
                    ..
                } = earlier.remove(at);
                new.former = former;
                if new.shows_claims && claims_changed {
                    new.former.insert(0, old);
                    new.former.truncate(MAX_FORMER);
                    return false;
                }
                renamed.push((std::mem::replace(&mut new.placeholder, old.clone()), old));
                false
            });
        }
        for secret in &mut fresh {
            // A later entry may have taken an earlier one's placeholder for part of its secret.
            let pairs = renamed
                .iter()
                .map(|(new, old)| (new.as_bytes(), old.as_bytes()));
            secret.real =
                replace(&secret.real, pairs).unwrap_or_else(|| std::mem::take(&mut secret.real));
        }
        kept.append(&mut fresh);
        (renamed, has_changed)
    }

    /// The real values, for [`Self::import`].
    pub fn export(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&self.kept)
    }

    /// Replaces the real values.
    pub fn import(&self, exported: impl io::Read) -> serde_json::Result<()> {
        self.kept
            .replace(serde_json::from_reader(io::BufReader::new(exported))?);
        Ok(())
    }
}

fn distinctive(kept: &[Secret]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let long = kept
        .iter()
        .filter(|secret| secret.real.len() >= DISTINCTIVE);
    long.map(|secret| (&secret.real[..], secret.placeholder.as_bytes()))
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secrets").finish_non_exhaustive()
    }
}

/// Replaces the first of each pair by its second in one pass, the longest match first. It gives
/// nothing if there is no match.
pub(super) fn replace<'a>(
    text: &[u8],
    pairs: impl Iterator<Item = (&'a [u8], &'a [u8])>,
) -> Option<Vec<u8>> {
    let places = |(from, to): (&'a [u8], &'a [u8])| {
        memmem::find_iter(text, from).map(move |at| (at, Reverse(from.len()), to))
    };
    let mut matches: Vec<_> = pairs.flat_map(places).collect();
    if matches.is_empty() {
        return None;
    }
    matches.sort_by_key(|&(at, length, _)| (at, length));
    let (mut result, mut done) = (Vec::new(), 0);
    for (at, Reverse(length), to) in matches {
        if at >= done {
            result.extend(text[done..at].iter().chain(to));
            done = at + length;
        }
    }
    result.extend(&text[done..]);
    Some(result)
}

fn holds(text: &[u8], part: &[u8]) -> bool {
    memmem::find(text, part).is_some()
}

/// The login of a `Basic` value (RFC 7617), encoded and decoded.
fn basic_login(value: &[u8]) -> Option<(&[u8], Vec<u8>)> {
    let (scheme, rest) = value.split_at_checked("Basic ".len())?;
    let encoded = scheme
        .eq_ignore_ascii_case(b"Basic ")
        .then(|| rest.trim_ascii())?;
    Some((encoded, BASE64_STANDARD.decode(encoded).ok()?))
}

/// A secret of several lines cannot stand in a header, so its placeholder stays.
fn set(value: &mut HeaderValue, new: Option<Vec<u8>>) {
    if let Some(new) = new.and_then(|new| HeaderValue::from_bytes(&new).ok()) {
        *value = new;
    }
}
