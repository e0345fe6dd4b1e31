//! Serving HTTP/1.1: at the proxy's listener, and inside a tunnel whose requests have to be seen.

mod body;
mod decided;
pub(crate) mod edits;
mod forward;
pub mod headers;
mod link;
mod reviewed;
mod signing;
mod target;

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use config_translator::policy::network::{HostName, Traffic};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::rt::{TokioIo, TokioTimer};
use link::{Link, Place};
use rustix::net::{RecvFlags, recv, sockopt};
use tokio::net::TcpStream;
use tokio::task::spawn_local;

use super::client::Client;
use super::failure::Failure;
use super::limits::{HEAD_BYTES, IDLE, Limits, Slot};
use super::permit::ConnectionPermit;
use super::stream::Stream;
use super::{stream, tunnel};

type Body = Either<Incoming, Full<Bytes>>;

/// One client's connection.
struct Session {
    client: Rc<Client>,
    /// Where every request goes, inside a tunnel.
    fixed: Option<Place>,
    /// Under `srt proxy`, the TLS server name that the client sent.
    server_name: Option<String>,
    /// The tunnel's own connection, until the first request takes it.
    dialled: Cell<Option<(Rc<ConnectionPermit>, Stream)>>,
    /// The connection of the previous request.
    link: Cell<Option<Link>>,
    sequel: Cell<Option<Sequel>>,
}

/// What the connection turns into after the response.
enum Sequel {
    Tunnel(Rc<ConnectionPermit>, Stream),
    Upgraded(Link),
    /// A tunnel that is opened at once, and dialled only for a request that a decider allows.
    Undialled(ConnectionPermit),
}

/// Why a request gets no response from its host.
enum Unanswered {
    Failed(Failure),
    /// The host closed a connection that it had kept open. The client is cut off likewise, since
    /// only it knows whether the request may be sent again.
    Stale,
}

impl From<Failure> for Unanswered {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// Serves requests for whole URLs, and CONNECT.
pub async fn serve_proxy(client: Rc<Client>, near: Stream) {
    let reader = match client.gate().limits.reader().await {
        Ok(reader) => reader,
        Err(busy) => return near.close(&busy.wire()).await,
    };
    let session = Session::new(client, None);
    if let Some(near) = Box::pin(session.converse(near)).await {
        Box::pin(session.conclude(near, Some(reader))).await;
    }
}

/// Serves the requests in a tunnel. `tls_name` is the name under which its TLS was opened.
pub async fn serve_tunnel(
    permit: &Rc<ConnectionPermit>,
    tls_name: Option<HostName>,
    near: Stream,
    far: Stream,
) {
    let place = Place {
        host: permit.host.clone(),
        port: permit.port,
        // A server proves the name that was dialled. Only for an address does the client choose.
        tls_name: tls_name.map(|name| permit.host.address().map_or(permit.host.clone(), |_| name)),
    };
    let session = Session::new(Rc::clone(&permit.client), Some(place));
    session.dialled.set(Some((Rc::clone(permit), far)));
    if let Some(Some(near)) = permit.while_valid(session.converse(near)).await {
        session.conclude(near, None).await;
    }
}

impl Session {
    fn new(client: Rc<Client>, fixed: Option<Place>) -> Self {
        Self {
            client,
            fixed,
            server_name: None,
            dialled: Cell::new(None),
            link: Cell::new(None),
            sequel: Cell::new(None),
        }
    }

    /// Answers requests until there are no more, and gives the stream back unless it broke.
    async fn converse(&self, near: Stream) -> Option<Stream> {
        let half_closes = near.tcp().is_some();
        let socket = near.socket().try_clone_to_owned().ok()?;
        let service = service_fn(|request| Box::pin(self.answer(request)));
        let mut builder = http1::Builder::new();
        if self.client.gate().decider.is_some() {
            builder.max_headers(2 * crate::decider::frames::MAX_HEADERS);
        }
        let connection = builder
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE)
            .max_header_size(HEAD_BYTES)
            .max_buf_size(HEAD_BYTES)
            .half_close(half_closes)
            .preserve_header_case(true)
            .title_case_headers(true)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(near), service);
        let outcome = tokio::select! {
            biased;
            outcome = connection.without_shutdown() => outcome,
            () = abandoned(&socket, &self.client.gate().limits) => return None,
        };
        let parts = match outcome {
            Ok(parts) => parts,
            // hyper has answered the client's mistake, and the answer has to outlive its input.
            Err(error) if error.is_parse() => {
                return Some(TcpStream::from_std(socket.into()).ok()?.into());
            }
            Err(error) => {
                if error.is_user() {
                    // A response was cut short.
                    stream::abort(&socket);
                }
                return None;
            }
        };
        let mut near = parts.io.into_inner();
        near.unread(&parts.read_buf);
        Some(near)
    }

    async fn conclude(self, mut near: Stream, reader: Option<Slot>) {
        let unsent = || self.client.gate().limits.unsent();
        match self.sequel.take() {
            Some(Sequel::Tunnel(permit, far)) => {
                near.charge(reader);
                drop(spawn_local(tunnel::carry(permit, near, far, unsent())))
            }
            Some(Sequel::Undialled(permit)) => {
                drop(reader);
                Box::pin(decided::serve(permit, near)).await
            }
            Some(Sequel::Upgraded(link)) => {
                let Some((permit, mut far)) = link.into_stream().await else {
                    return;
                };
                let joined = tunnel::join(&mut near, &mut far, unsent());
                if permit.while_valid(joined).await.is_none() {
                    near.abort();
                }
            }
            None => {
                drop((self.link.take(), self.dialled.take()));
                near.close(&[]).await;
            }
        }
    }

    async fn answer(&self, request: Request<Incoming>) -> Result<Response<Body>, &'static str> {
        let is_last = self.fixed.is_none() && request.version() == Version::HTTP_10;
        let mut response = match self.dispatch(request).await {
            Ok(response) => response,
            Err(Unanswered::Failed(failure)) if self.client.gate().decider.is_some() => {
                decided::refusal(failure).map(Either::Right)
            }
            Err(Unanswered::Failed(failure)) => failure.response().map(Either::Right),
            Err(Unanswered::Stale) => return Err("the host closed the connection"),
        };
        // A proxy keeps no such client (RFC 9112, section 9.3), and hyper closes after this version.
        if is_last {
            *response.version_mut() = Version::HTTP_10;
        }
        Ok(response)
    }

    async fn dispatch(&self, request: Request<Incoming>) -> Result<Response<Body>, Unanswered> {
        let at_listener = self.fixed.is_none();
        let password = headers::proxy_password(request.headers());
        if at_listener && !self.client.knows_password(password.as_deref()) {
            let status = StatusCode::PROXY_AUTHENTICATION_REQUIRED;
            let message = "This proxy serves one sandbox; use the URL in its HTTP_PROXY";
            return Err(Failure::new(status, "proxy-auth-required", message).into());
        }
        match *request.method() {
            Method::CONNECT if at_listener => Ok(self.connect(&request).await?),
            _ if headers::has_unsafe_method(request.method(), request.headers()) => {
                let message = "The proxy does not permit this method on";
                Err(Failure::unfit(StatusCode::NOT_IMPLEMENTED, message)
                    .marked("method_refused")
                    .into())
            }
            _ => self.forward(request).await,
        }
    }

    async fn connect(&self, request: &Request<Incoming>) -> Result<Response<Body>, Failure> {
        let (host, port) = target::of_connect(&self.client, request.uri())?;
        let sequel = if self.client.gate().decider.is_some() {
            Sequel::Undialled(decided::admit(&self.client, host, port).await?)
        } else {
            let (permit, far) = tunnel::open(&self.client, host, port, Traffic::Tunnel).await?;
            Sequel::Tunnel(permit, far)
        };
        self.sequel.set(Some(sequel));
        Ok(Response::new(Either::Right(Full::default())))
    }
}

/// Ends when the client has given up on a silent host, which hyper does not notice while it waits.
///
/// A client that has closed looks like one that only has no more to send. Probes tell them apart
/// after a minute or so, and neither is waited for while others need its place.
async fn abandoned(socket: &OwnedFd, limits: &Limits) {
    const PERIOD: Duration = Duration::from_secs(2);
    loop {
        tokio::time::sleep(PERIOD).await;
        if let Ok((0, _)) = recv(socket, &mut [0; 1], RecvFlags::PEEK) {
            if limits.lacks_readers() || sockopt::socket_error(socket) != Ok(Ok(())) {
                return stream::abort(socket);
            }
            let _ = sockopt::set_tcp_keepidle(socket, PERIOD);
            let _ = sockopt::set_socket_keepalive(socket, true);
        }
    }
}
