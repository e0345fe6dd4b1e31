//! A request's way through the rules that need the owner: conditions, questions, and then the filter.

use base64::prelude::{BASE64_STANDARD, Engine};
use config_translator::policy::Rule;
use config_translator::policy::network::{Access, Consent, Objection, RequestPath};
use hyper::body::Body;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use hyper::http::{request, response};
use srt_protocol::control::{About, Decision, HttpRequest, MAX_BODY, Purpose, Responded};

use super::Session;
use super::body::RequestBody;
use super::edits::HeaderEdits;
use super::target::Target;
use crate::failure::Failure;
use crate::permit::{ConnectionPermit, Usage};

const FILTER: Rule = Rule::bare("network.filterRequest");

/// One request, in the form in which it will be sent.
pub(super) struct Examined<'a> {
    pub permit: &'a ConnectionPermit,
    pub target: &'a Target,
    pub head: &'a mut request::Parts,
    pub body: &'a mut RequestBody,
    pub access: Access,
}

fn listed(headers: &HeaderMap) -> Vec<(String, String)> {
    let text = |value: &HeaderValue| value.as_bytes().iter().copied().map(char::from).collect();
    headers
        .iter()
        .map(|(name, value)| (name.to_string(), text(value)))
        .collect()
}

fn edits(remove: &[String], set: &[(String, String)]) -> Option<HeaderEdits> {
    let name = |name: &String| HeaderName::try_from(name).ok();
    let value = |text: &str| {
        HeaderValue::from_bytes(
            &text
                .chars()
                .map(|c| u8::try_from(c).ok())
                .collect::<Option<Vec<_>>>()?,
        )
        .ok()
    };
    Some(HeaderEdits {
        remove: remove.iter().map(name).collect::<Option<_>>()?,
        set: set
            .iter()
            .map(|(key, text)| Some((name(key)?, value(text)?)))
            .collect::<Option<_>>()?,
    })
}

impl Session {
    /// Returns once the request may go to `path`. Gives the id under which its response is to be told.
    pub(super) async fn examine(
        &self,
        mut exchange: Examined<'_>,
        path: &str,
    ) -> Result<Option<u64>, Failure> {
        let (permit, claim, access) = (exchange.permit, &exchange.target.claim, exchange.access);
        let (client, path, mut consent) =
            (&self.client, RequestPath::new(path), Consent::default());
        let place = (&permit.host, permit.port);
        loop {
            let policy = client.gate().policy();
            let (purpose, rule) = match [&permit.host, &claim.host].iter().try_for_each(|host| {
                policy.examine_request(host, permit.port, access, &path, &consent)
            }) {
                Ok(()) | Err(Objection::Refused(_)) => break,
                Err(Objection::Condition(rule, when)) => (Purpose::Condition { when }, rule),
                Err(Objection::Asked(rule)) => (client.question(About::Request, &rule), rule),
                Err(Objection::Unlisted(rule)) => (client.question(About::Unlisted, &rule), rule),
            };
            match (
                Box::pin(self.show(&mut exchange, purpose.clone())).await?.1,
                purpose,
            ) {
                (Decision::Allow { .. }, Purpose::Condition { when }) => {
                    consent.conditions.push((when, true))
                }
                (Decision::Deny { .. }, Purpose::Condition { when }) => {
                    consent.conditions.push((when, false))
                }
                (Decision::Allow { .. }, _) => consent.is_approved = true,
                (refusal, _) => return Err(client.refuse_as(refusal, place, &rule)),
            }
        }
        permit.put_to(Usage::Request(access, path, consent), Some(claim.clone()))?;
        if !client
            .gate()
            .policy()
            .scrutiny(&permit.host, permit.port)
            .filters
        {
            return Ok(None);
        }
        match Box::pin(self.show(&mut exchange, Purpose::Filter)).await? {
            (
                id,
                Decision::Allow {
                    remove_headers,
                    set_headers,
                    observe,
                },
            ) => {
                // The rules may have changed while the owner thought.
                permit.review()?;
                let may_set = self.is_secure() || client.gate().policy().sets_plaintext_headers();
                let edits =
                    edits(&remove_headers, &set_headers).ok_or_else(|| permit.refuse(&FILTER))?;
                edits.apply(&mut exchange.head.headers, may_set)?;
                Ok(observe.then_some(id))
            }
            (_, refusal) => Err(client.refuse_as(refusal, place, &FILTER)),
        }
    }

    fn is_secure(&self) -> bool {
        self.fixed
            .as_ref()
            .is_some_and(|place| place.tls_name.is_some())
    }

    async fn show(
        &self,
        exchange: &mut Examined<'_>,
        purpose: Purpose,
    ) -> Result<(u64, Decision), Failure> {
        let (place, head) = (&exchange.target.place, &exchange.head);
        let (path, query) = (
            RequestPath::new(head.uri.path()),
            head.uri
                .query()
                .map(|query| format!("?{query}"))
                .unwrap_or_default(),
        );
        let has_body = !exchange.body.is_end_stream();
        let request = HttpRequest {
            method: head.method.to_string(),
            scheme: if self.is_secure() { "https" } else { "http" }.to_owned(),
            origin: format!(
                "http{}://{}:{}",
                if place.tls_name.is_some() { "s" } else { "" },
                place.host,
                place.port
            ),
            target: format!("{}{query}", head.uri.path()),
            normalized_target: format!("{}{query}", path.normal()),
            is_ambiguous: path.is_ambiguous(),
            is_write: exchange.access == Access::Write,
            server_name: place
                .tls_name
                .as_ref()
                .filter(|_| self.is_secure())
                .map(ToString::to_string),
            headers: listed(&head.headers),
            has_body,
            body: None,
            is_whole: !has_body,
        };
        let mut review = self
            .client
            .review(purpose, (&place.host, place.port), Some(request));
        let (id, mut decision) = (review.id, self.client.decision(review.clone()).await);
        if let (Decision::Body, Some(request)) = (&decision, &mut review.request) {
            let (bytes, is_whole) = exchange
                .body
                .hold(MAX_BODY, &self.client.gate().limits)
                .await?;
            (request.body, request.is_whole) = (Some(BASE64_STANDARD.encode(bytes)), is_whole);
            decision = self.client.decision(review).await;
        }
        Ok((id, decision))
    }

    pub(super) fn tell_response(&self, id: u64, head: &response::Parts) {
        if let Some(reviewer) = &self.client.gate().reviewer {
            reviewer.responded(Responded {
                id,
                status: head.status.as_u16(),
                headers: listed(&head.headers),
            });
        }
    }
}
