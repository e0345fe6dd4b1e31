//! Finding the secrets in one variable or file, and putting placeholders in their place.

use std::ops::Range;

use anyhow::{Context, Result, bail};
use config_translator::settings::{CredentialFile, CredentialVariable, OnNoMatch, Settings};
use regex_lite::Regex;

use super::jwt::{self, Jwt};
use super::secrets::{Reach, Secrets, new_placeholder, replace, stable_placeholder};

/// One entry of `credentials` whose mode is `mask`.
pub(super) struct Request<'a> {
    /// Names the entry in messages.
    pub place: String,
    extract: Option<&'a str>,
    is_jwt: bool,
    claims: Option<&'a [String]>,
    on_no_match: OnNoMatch,
    duplicates: bool,
    is_stable: bool,
    reach: Reach,
}

pub(super) enum Masked {
    Text(Vec<u8>),
    Withheld,
    Unmatched,
}

impl<'a> Request<'a> {
    pub fn for_variable(layer: &Settings, entry: &'a CredentialVariable) -> Self {
        Self {
            place: format!("credentials.envVars: {}", entry.name),
            extract: entry.extract.as_deref(),
            is_jwt: entry.decode.is_some(),
            claims: entry.mask_claims.as_deref(),
            on_no_match: entry.on_extract_no_match,
            duplicates: false,
            is_stable: entry.stable,
            reach: Reach::new(layer, entry.inject_hosts.as_deref()),
        }
    }

    pub fn for_file(layer: &Settings, entry: &'a CredentialFile) -> Self {
        Self {
            place: format!("credentials.files: {}", entry.path),
            extract: entry.extract.as_deref(),
            is_jwt: entry.decode.is_some(),
            claims: entry.mask_claims.as_deref(),
            on_no_match: entry.on_extract_no_match,
            duplicates: entry.mask_duplicates,
            is_stable: false,
            reach: Reach::new(layer, entry.inject_hosts.as_deref()),
        }
    }

    pub fn apply(&self, value: &[u8], secrets: &mut Secrets) -> Result<Masked> {
        let spans = self.spans(value)?;
        if spans.is_empty() && (self.extract.is_some() || self.is_jwt) {
            return match self.on_no_match {
                OnNoMatch::Warn => Ok(Masked::Unmatched),
                OnNoMatch::Allow => Ok(Masked::Text(value.to_vec())),
                OnNoMatch::Deny => Ok(Masked::Withheld),
                OnNoMatch::Error => bail!("{}; correct it, or the value", self.miss()),
            };
        }
        let mut pairs: Vec<(&[u8], Vec<u8>)> = Vec::new();
        let (mut masked, mut done) = (Vec::new(), 0);
        for span in spans {
            masked.extend(&value[done..span.start]);
            done = span.end;
            let real = &value[span];
            if !pairs.iter().any(|(known, _)| *known == real) {
                pairs.push((real, self.placeholder(real, secrets)?));
            }
            let placeholder = pairs.iter().find(|(known, _)| *known == real);
            masked.extend(
                placeholder
                    .into_iter()
                    .flat_map(|(_, placeholder)| placeholder),
            );
        }
        masked.extend(&value[done..]);
        if self.duplicates {
            // A placeholder maps to itself, so that a short secret is not looked for inside one.
            let copies = pairs
                .iter()
                .map(|(real, placeholder)| (*real, &placeholder[..]));
            let kept = pairs.iter().map(|(_, own)| (&own[..], &own[..]));
            masked = replace(&masked, copies.chain(kept)).unwrap_or(masked);
        }
        Ok(Masked::Text(masked))
    }

    /// Why nothing was found to mask.
    pub fn miss(&self) -> &'static str {
        match (self.is_jwt, self.claims) {
            (false, _) => "extract matches nothing",
            (true, None) => "decode finds no JWT",
            (true, Some(_)) => "decode finds no JWT with a claim of maskClaims",
        }
    }

    fn placeholder(&self, real: &[u8], secrets: &mut Secrets) -> Result<Vec<u8>> {
        let (Some(names), Some(mut token)) = (self.claims, Jwt::parse(real)) else {
            let placeholder = if self.is_jwt && Jwt::parse(real).is_some() {
                jwt::blank()?
            } else if self.is_stable {
                stable_placeholder(real)
            } else {
                new_placeholder()?
            };
            return secrets.keep(real, placeholder, &self.reach, &self.place, false);
        };
        for name in names {
            let Some(value) = token.claims.get_mut(name) else {
                continue;
            };
            let serde_json::Value::String(claim) = value else {
                value.take();
                continue;
            };
            if !claim.is_empty() {
                let source = format!("{}: {name}", self.place);
                *claim = String::from_utf8(secrets.keep(
                    claim.as_bytes(),
                    new_placeholder()?,
                    &self.reach,
                    &source,
                    true,
                )?)?;
            }
        }
        secrets.keep(
            real,
            token.with_false_signature()?,
            &self.reach,
            &self.place,
            true,
        )
    }

    fn spans(&self, value: &[u8]) -> Result<Vec<Range<usize>>> {
        let mut spans = self.candidates(value)?;
        if self.is_jwt {
            let mut has_claim = self.claims.is_none();
            spans.retain(|span| {
                let Some(token) = Jwt::parse(&value[span.clone()]) else {
                    // What `extract` names is a secret, whatever its shape.
                    return self.extract.is_some();
                };
                let mut claims = self
                    .claims
                    .into_iter()
                    .flatten()
                    .filter_map(|name| token.claims.get(name));
                has_claim |= claims.next().is_some();
                true
            });
            spans.retain(|_| has_claim);
        }
        Ok(spans)
    }

    fn candidates(&self, value: &[u8]) -> Result<Vec<Range<usize>>> {
        let spans = match self.extract.or(self.is_jwt.then_some(jwt::PATTERN)) {
            Some(extract) => {
                let text = str::from_utf8(value).ok();
                let text = text.context("extract and decode need a value in UTF-8")?;
                let regex = Regex::new(extract)?;
                let groups = regex.captures_iter(text).filter_map(|found| found.get(1));
                groups.map(|group| group.range()).collect()
            }
            // The newline that ends a file is no part of the token in it.
            None => {
                let start = value.len() - value.trim_ascii_start().len();
                Vec::from_iter(Some(start..start + value.trim_ascii().len()))
            }
        };
        Ok(spans.into_iter().filter(|span| !span.is_empty()).collect())
    }
}
