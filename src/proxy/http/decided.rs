//! HTTP under `srt proxy`: every tunnel is opened, and nothing is dialled before a decider allows a
//! request.

use std::rc::Rc;

use bytes::Bytes;
use config_translator::policy::network::HostName;
use http_body_util::Full;
use hyper::body::Body as _;
use hyper::header::HeaderValue;
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use tokio::time::timeout;

use super::Session;
use super::body::RequestBody;
use super::edits::{folded, is_framing};
use super::link::Place;
use super::target::Target;
use crate::client::Client;
use crate::decider::frames::{Question, Verdict};
use crate::decider::{DENY_REASON, Decider, unavailable};
use crate::failure::{Failure, HOST_MISMATCH, TOO_MANY_TUNNELS};
use crate::permit::ConnectionPermit;
use crate::stream::Stream;
use crate::tls;
use crate::tunnel::Opened;

/// The response to a refusal, with the status and code that the protocol gives it.
pub fn refusal(mut failure: Failure) -> Response<Full<Bytes>> {
    failure.status = match failure.mark {
        Some("method_refused") => StatusCode::METHOD_NOT_ALLOWED,
        Some("parent_refused") => StatusCode::FORBIDDEN,
        _ => failure.status,
    };
    let mark = failure.mark.map(HeaderValue::from_static);
    let mut response = failure.response();
    response
        .headers_mut()
        .extend(mark.map(|mark| (DENY_REASON, mark)));
    response
}

pub async fn admit(
    client: &Rc<Client>,
    host: HostName,
    port: u16,
) -> Result<ConnectionPermit, Failure> {
    let permit = client.admit(host, port).await?;
    match client.gate().policy().scrutiny(&permit.host, port).tls {
        Some(limits) if client.gate().opened.get() < limits.tunnels => Ok(permit),
        Some(_) => Err(permit.refuse(&TOO_MANY_TUNNELS)),
        None => Err(Failure::denied(
            StatusCode::FORBIDDEN,
            "opaque_tunnel",
            "The proxy has no CA with which to open a tunnel",
        )),
    }
}

pub async fn serve(permit: ConnectionPermit, near: Stream) {
    let (client, host, port) = (&permit.client, &permit.host, permit.port);
    let Some(limits) = client.gate().policy().scrutiny(host, port).tls else {
        return;
    };
    let Some(_opened) = Opened::count(client.gate(), limits) else {
        return;
    };
    let Ok(Ok(near)) = timeout(limits.handshake, tls::accept(&client.member, host, near)).await
    else {
        return tracing::debug!("the tunnel to {host}:{port} did not start with a TLS handshake");
    };
    let place = Place {
        host: host.clone(),
        port,
        tls_name: Some(host.clone()),
    };
    let session = Session {
        server_name: near.server_name().map(str::to_owned),
        ..Session::new(Rc::clone(client), Some(place))
    };
    if let Some(near) = session.converse(near).await {
        session.conclude(near, None).await;
    }
}

impl Session {
    /// Refuses a request that the decider and the host could read in different ways.
    pub(super) fn check_form(&self, head: &Parts, target: &Target) -> Result<(), Failure> {
        let Place {
            host,
            port,
            tls_name,
        } = &target.place;
        if self.fixed.is_none() && self.client.gate().parents != Default::default() {
            let message = "Behind a parent proxy, a request has to come through a tunnel";
            return Err(Failure::denied(
                StatusCode::FORBIDDEN,
                "tunnel_required",
                message,
            ));
        }
        let path = head.uri.path();
        if !path.starts_with('/') || path.starts_with("//") || path.starts_with("/\\") {
            return Err(Failure::bad_request(
                "The request's path does not start with one slash",
            ));
        }
        let usual_port = if tls_name.is_some() { 443 } else { 80 };
        let mut claims = target.overruled.iter().chain([&target.claim]);
        let agrees = claims
            .all(|claim| claim.host == *host && claim.port.unwrap_or(usual_port) == *port)
            && self
                .server_name
                .iter()
                .all(|name| HostName::parse(name).as_ref() == Ok(host));
        agrees
            .then_some(())
            .ok_or_else(|| Failure::refused(&HOST_MISMATCH, None))
    }

    /// Returns once the decider has allowed the request, with its edits made.
    pub(super) async fn consult(
        &self,
        decider: &Decider,
        head: &mut Parts,
        body: &mut RequestBody,
        target: &Target,
    ) -> Result<(), Failure> {
        // A gateway would take `Transfer_Encoding` for the real one.
        let is_disguised = |name: &&_| is_framing(name) && folded(name) != name.as_str();
        for name in head
            .headers
            .keys()
            .filter(is_disguised)
            .cloned()
            .collect::<Vec<_>>()
        {
            head.headers.remove(name);
        }
        let is_secure = self.fixed.is_some();
        let (gate, Place { host, port, .. }) = (self.client.gate(), &target.place);

        let question = Question::new(head, (host, *port), self.server_name.as_deref());
        let mut exchange = decider.ask(question.map_err(Failure::bad_request)?)?;
        let mut verdict = exchange.verdict().await?;
        if let Verdict::NeedBody(most) = verdict {
            let is_bodyless = matches!(head.method, Method::GET | Method::HEAD | Method::OPTIONS);
            if is_bodyless && !body.is_end_stream() {
                let message = "A request with this method cannot have a body";
                return Err(Failure::denied(
                    StatusCode::FORBIDDEN,
                    "bodyless_method_body",
                    message,
                ));
            }
            verdict = tokio::select! {
                held = body.hold(most, &gate.limits) => {
                    let (bytes, is_whole) = held.map_err(|failure| if failure.mark.is_some() { failure } else { unavailable() })?;
                    exchange.show(&bytes, is_whole)?;
                    exchange.verdict().await?
                }
                denial = exchange.interruption() => denial?,
            };
        }
        match verdict {
            Verdict::Allow(allowance) => {
                let may_set = is_secure || gate.policy().sets_plaintext_headers();
                allowance.edits_for(host).apply(&mut head.headers, may_set)
            }
            Verdict::Deny(status, reason) => {
                let reason = reason.unwrap_or_else(|| "denied by sandbox policy".into());
                Err(Failure::denied(status, "decider", reason))
            }
            Verdict::NeedBody(_) => Err(unavailable()),
        }
    }
}
