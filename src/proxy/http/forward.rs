//! One request: judged, given its secrets and sent on, and its response cleaned on the way back.

use std::error::Error;
use std::rc::Rc;

use config_translator::policy::network::{NetworkPolicy, RequestPath, Traffic};
use config_translator::settings::AmbiguousTarget;
use http_body_util::{Either, Full};
use hyper::body::{Body as _, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION, TRAILER, UPGRADE};
use hyper::http::{request, response};
use hyper::{Request, Response, StatusCode, Version};

use super::body::RequestBody;
use super::link::{Link, Place};
use super::target::Target;
use super::{Body, Sequel, Session, Unanswered, headers};
use crate::credentials::Echoes;
use crate::failure::{AMBIGUOUS_TARGET, Failure};
use crate::permit::ConnectionPermit;
use crate::upstream;
use crate::upstream::Far;

/// How a request gets to its host.
enum Way {
    Kept(Link),
    Dialled(Rc<ConnectionPermit>, Far),
    Admitted(Rc<ConnectionPermit>),
}

impl Session {
    pub(super) async fn forward(
        &self,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Unanswered> {
        let (mut head, body) = request.into_parts();
        let mut body = RequestBody::from(body);
        let target = Target::of(&self.client, &head, self.fixed.as_ref())?;
        let decider = self.client.gate().decider.as_ref();
        if decider.is_some() {
            self.check_form(&head, &target)?;
        }
        let way = self.way_to(&target.place).await?;
        let (Way::Kept(Link { permit, .. }) | Way::Dialled(permit, _) | Way::Admitted(permit)) =
            &way;
        let path = prepare(permit, &target, &mut head)?;
        let access = headers::access(&head, !body.is_end_stream());
        let observed = self
            .examine(
                super::reviewed::Examined {
                    permit,
                    target: &target,
                    head: &mut head,
                    body: &mut body,
                    access,
                },
                &path,
            )
            .await?;
        if let Some(decider) = decider {
            Box::pin(self.consult(decider, &mut head, &mut body, &target)).await?;
        }
        let signing = self.plan_signing(permit, &target, &head, &mut body).await?;
        if self.fixed.is_none() {
            if headers::is_last_hop(&mut head) {
                return Ok(Response::new(Either::Right(Full::default())));
            }
            headers::add_via(&mut head.headers, head.version);
        }
        let kept = matches!(way, Way::Kept(_));
        let mut link = self.link(way, &target.place).await?;
        let echoes = self.address(&mut head, &target, path, &link)?;
        if let Some((signing, payload)) = signing {
            signing
                .sign(&mut head, &payload)
                .map_err(Failure::bad_request)?;
        }
        let may_switch = head.headers.contains_key(UPGRADE);
        let response = match link
            .sender
            .send_request(Request::from_parts(head, body))
            .await
        {
            Ok(response) => response,
            Err(error) if kept && !error.is_parse() => return Err(Unanswered::Stale),
            Err(error) => return Err(broken(&target.place, &error).into()),
        };
        let (mut head, body) = response.into_parts();
        let switches = head.status == StatusCode::SWITCHING_PROTOCOLS;
        if switches && !may_switch {
            return Err(Failure::upstream("The host switched protocols unasked").into());
        }
        if head.status == StatusCode::PROXY_AUTHENTICATION_REQUIRED && link.forwarder.is_some() {
            return Err(Failure::upstream("The parent proxy refused the login").into());
        }
        // `TE` is never passed on, so the host was offered no other coding.
        if !body.is_end_stream() && !headers::has_plain_coding(&head.headers) {
            let message = "The host used a transfer coding other than chunked";
            return Err(Failure::upstream(message).into());
        }
        self.clean(&mut head, &echoes);
        if let Some(id) = observed {
            self.tell_response(id, &head);
        }
        match switches {
            true => self.sequel.set(Some(Sequel::Upgraded(link))),
            false => self.link.set(Some(link)),
        }
        Ok(Response::from_parts(head, Either::Left(body)))
    }

    /// Nothing is looked up or dialled here, since the request is still to be judged.
    async fn way_to(&self, place: &Place) -> Result<Way, Failure> {
        if let Some((permit, stream)) = self.dialled.take() {
            permit.review()?;
            let forwarder = None;
            return Ok(Way::Dialled(permit, Far { stream, forwarder }));
        }
        if let Some(mut link) = self.link.take().filter(|link| link.place == *place)
            && link.sender.ready().await.is_ok()
            && link.permit.review().is_ok()
        {
            return Ok(Way::Kept(link));
        }
        let permit = self.client.admit(place.host.clone(), place.port).await?;
        Ok(Way::Admitted(Rc::new(permit)))
    }

    async fn link(&self, way: Way, place: &Place) -> Result<Link, Failure> {
        let (permit, far) = match way {
            Way::Kept(link) => return Ok(link),
            Way::Dialled(permit, far) => {
                match Link::new(place.clone(), Rc::clone(&permit), far).await {
                    // A server drops a connection whose handshake is long in coming. Nothing was sent.
                    Err(failure) if failure.status == StatusCode::BAD_GATEWAY => {
                        let far = upstream::dial(&permit, Traffic::Tunnel).await?;
                        (permit, far)
                    }
                    outcome => return outcome,
                }
            }
            Way::Admitted(permit) => {
                let plain = self.fixed.is_none() && place.tls_name.is_none();
                let traffic = if plain {
                    Traffic::Http
                } else {
                    Traffic::Tunnel
                };
                let far = upstream::dial(&permit, traffic).await?;
                (permit, far)
            }
        };
        Link::new(place.clone(), permit, far).await
    }

    /// Writes the request as its host is to get it, secrets included.
    fn address(
        &self,
        head: &mut request::Parts,
        target: &Target,
        path: String,
        link: &Link,
    ) -> Result<Echoes, Failure> {
        let Place {
            host,
            port,
            tls_name,
        } = &target.place;
        let mut uri = path;
        if link.forwarder.is_some() {
            uri.insert_str(0, &format!("http://{host}:{port}"));
        }
        uri.extend(head.uri.query().map(|query| format!("?{query}")));
        head.uri = uri.parse().map_err(Failure::bad_request)?;
        head.version = Version::HTTP_11;
        head.headers.insert(HOST, target.host_header.clone());

        let secrets = &self.client.member.secrets;
        let echoes = secrets.inject(
            &mut head.headers,
            &target.hosts(),
            *port,
            tls_name.is_some(),
        );
        let echoes = echoes
            .map_err(|error| Failure::unfit(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, error))?;
        if let Some(login) = link.forwarder.as_ref().and_then(upstream::login_header) {
            let login = HeaderValue::try_from(login).map_err(Failure::upstream)?;
            head.headers.insert(PROXY_AUTHORIZATION, login);
        }
        Ok(echoes)
    }

    fn clean(&self, head: &mut response::Parts, echoes: &Echoes) {
        let switches = head.status == StatusCode::SWITCHING_PROTOCOLS;
        let protocol = head.headers.get(UPGRADE).filter(|_| switches).cloned();
        headers::pass_on(&mut head.headers, protocol);
        if self.fixed.is_none() {
            headers::add_via(&mut head.headers, head.version);
            headers::add_date(&mut head.headers);
        }
        head.version = Version::HTTP_11;
        let policy = self.client.gate().policy();
        let names = head
            .headers
            .keys()
            .filter(|name| policy.strips(name.as_str()));
        for name in names.cloned().collect::<Vec<_>>() {
            head.headers.remove(name);
        }
        // Only trailers that are announced get through, and they would get round both checks.
        head.headers.remove(TRAILER);
        let secrets = &self.client.member.secrets;
        if !secrets.is_empty() {
            secrets.mask_again(&mut head.headers, echoes);
            head.extensions.remove::<ReasonPhrase>();
        }
    }
}

/// Puts the request into the form in which it is judged and sent, and gives the path to send.
fn prepare(
    permit: &ConnectionPermit,
    target: &Target,
    head: &mut request::Parts,
) -> Result<String, Failure> {
    let policy = permit.client.gate().policy();
    if !headers::has_plain_coding(&head.headers) {
        let message = "The proxy takes no transfer coding but chunked";
        return Err(Failure::unfit(StatusCode::NOT_IMPLEMENTED, message));
    }
    if let Some(claim) = &target.overruled {
        (permit.client).check_claim(&policy, (&permit.host, permit.port), claim)?;
    }
    let scrutiny =
        [&permit.host, &target.claim.host].map(|host| policy.scrutiny(host, permit.port));
    let request_rule = scrutiny.iter().find_map(|each| each.request_rule.as_ref());
    if let Some(rule) = request_rule.filter(|_| headers::overrides_path(&head.headers)) {
        return Err(permit.refuse(rule));
    }
    let sees_all = scrutiny
        .iter()
        .any(|each| each.opaque_rule.is_some() || each.filters);
    let upgrade = headers::upgrade(head, sees_all);
    headers::pass_on(&mut head.headers, upgrade);
    if sees_all {
        // Only announced trailers are sent on, and no rule would see them.
        head.headers.remove(TRAILER);
    }
    path_to_send(&policy, permit, target, head.uri.path())
}

fn path_to_send(
    policy: &NetworkPolicy,
    permit: &ConnectionPermit,
    target: &Target,
    spelled: &str,
) -> Result<String, Failure> {
    let path = RequestPath::new(spelled);
    let choices =
        [&permit.host, &target.claim.host].map(|h| policy.on_ambiguous_path(h, permit.port));
    let chosen = |choice| path.is_ambiguous() && choices.contains(&choice);
    if chosen(AmbiguousTarget::Refuse) {
        return Err(permit.refuse(&AMBIGUOUS_TARGET));
    }
    let normalised = chosen(AmbiguousTarget::Normalize);
    Ok(if normalised { path.normal() } else { spelled }.to_owned())
}

fn broken(place: &Place, error: &hyper::Error) -> Failure {
    let cause = error.source().map(|cause| format!(": {cause}"));
    let (host, port, cause) = (&place.host, place.port, cause.unwrap_or_default());
    Failure::upstream(format_args!("Asking {host}:{port}: {error}{cause}"))
}
