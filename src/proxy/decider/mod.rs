//! `srt proxy`: the HTTP proxy by itself, for a workload that runs elsewhere. Another program, the
//! decider, names the hosts and gives a verdict on each request.

pub mod frames;
mod link;

use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use config_translator::policy::network::{NetworkPolicy, Parent, Parents};
use config_translator::settings::{Network, Settings};
use frames::{DeciderHello, ToDecider};
use hyper::header::HeaderName;
pub(crate) use link::{Decider, unavailable};
use rustix::net::{AddressFamily, getsockname, sockopt};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::watch;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::sleep;

use crate::client::{Client, Member};
use crate::credentials::{self, Authority, Secrets};
use crate::gate::Gate;
use crate::stream::Stream;
use crate::{Options, http, serve, upstream};

pub(crate) const DENY_REASON: HeaderName = HeaderName::from_static("x-deny-reason");
/// No name may lead here, beside the addresses that are closed in a sandbox too.
const PRIVATE: [&str; 5] = [
    "10.0.0.0/8",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "100.64.0.0/10",
    "fc00::/7",
];
/// For waiting requests to get their 503.
const LAST_WORDS: Duration = Duration::from_millis(100);

/// What `srt proxy` was handed.
pub struct Standalone {
    /// A listening TCP or Unix socket.
    pub listener: OwnedFd,
    pub from_decider: OwnedFd,
    pub to_decider: OwnedFd,
    /// The proxy ends when this does.
    pub lifeline: Option<OwnedFd>,
    /// A certificate and its key, as PEM.
    pub ca: Option<String>,
    pub strip_response_headers: Vec<String>,
    pub plaintext_header_set: bool,
    pub parent: Option<Parent>,
}

impl Standalone {
    /// Serves until the lifeline ends, or fails with the decider or the listener.
    pub fn run(self) -> Result<()> {
        let mut secrets = Secrets::default();
        if let Some(pem) = &self.ca {
            let certificate = credentials::certificates_in(pem.as_bytes());
            let authority = Authority::given(certificate, pem.clone(), credentials::host_roots());
            secrets.authority =
                Some(authority.ok().context(
                    "--ca-fd: expected a CA's certificate and its unencrypted key, as PEM",
                )?);
        }
        if let Some(file) = self
            .parent
            .as_ref()
            .and_then(|parent| parent.token_file.as_ref())
        {
            upstream::read_token(file).context("--parent-proxy-token-file")?;
        }
        let runtime = serve::runtime()?;
        let outcome = LocalSet::new().block_on(&runtime, async {
            let mut this = self;
            let lifeline = this.lifeline.take().map(reader).transpose().context("--lifeline-fd")?;
            let ended = async {
                match lifeline {
                    Some(mut lifeline) => drop(tokio::io::copy(&mut lifeline, &mut tokio::io::sink()).await),
                    None => pending().await,
                }
            };
            tokio::select! { biased; () = ended => Ok(()), outcome = this.serve(secrets) => outcome }
        });
        runtime.shutdown_background();
        outcome
    }

    async fn serve(self, secrets: Secrets) -> Result<()> {
        let listener =
            Listener::new(self.listener).context("--listen-fd: expected a listening socket")?;
        let mut from = BufReader::new(reader(self.from_decider).context("the decider's stream")?);
        rustix::io::ioctl_fionbio(&self.to_decider, true)?;
        let mut to = pipe::Sender::from_owned_fd_unchecked(self.to_decider)
            .context("the decider's stream")?;
        let greeting = async {
            to.write_all(&link::encode(&ToDecider::Hello { proto: 1 })?)
                .await?;
            DeciderHello::read(&link::read_frame(&mut from).await?)
        };
        let hello = greeting.await.context("decider unavailable")?;
        let network = Network {
            allowed_domains: hello.allowed_domains,
            denied_domains: hello.denied_domains,
            // A parent looks names up itself.
            denied_resolved_addresses: PRIVATE
                .iter()
                .filter(|_| self.parent.is_none())
                .map(|&range| range.into())
                .collect(),
            strip_response_headers: [self.strip_response_headers, vec![DENY_REASON.to_string()]]
                .concat(),
            refuse_opaque_tunnels: true,
            allow_plaintext_header_set: self.plaintext_header_set,
            tls_terminate: self.ca.map(|_| Default::default()),
            ..Network::default()
        };
        let policy = NetworkPolicy::new(&[Settings {
            network,
            ..Settings::default()
        }])
        .context("the decider's hello")?;
        let (_rules, watched) = watch::channel(policy);
        let parents = self.parent.map(Parents::only).unwrap_or_default();
        let (decider, outgoing) = Decider::new();
        let decider = Rc::new(decider);
        let mut gate = Gate::new(
            watched,
            Options {
                parents,
                ..Options::default()
            },
        );
        gate.decider = Some(Rc::clone(&decider));
        let member = Member::new(Rc::new(gate), Arc::new(drop), secrets, None);
        let outcome = tokio::select! {
            outcome = decider.converse(from, to, outgoing) => outcome.context("decider unavailable"),
            outcome = listener.serve(&member) => outcome.context("accepting a connection"),
        };
        decider.close();
        sleep(LAST_WORDS).await;
        outcome
    }
}

/// Reads a pipe or a socket.
fn reader(fd: OwnedFd) -> io::Result<pipe::Receiver> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    pipe::Receiver::from_owned_fd_unchecked(fd)
}

enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    fn new(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        if getsockname(&fd)?.address_family() == AddressFamily::UNIX {
            return UnixListener::from_std(fd.into()).map(Self::Unix);
        }
        sockopt::set_tcp_nodelay(&fd, true)?;
        TcpListener::from_std(fd.into()).map(Self::Tcp)
    }

    async fn serve(&self, member: &Rc<Member>) -> io::Result<()> {
        loop {
            let accepted = match self {
                Self::Tcp(listener) => listener
                    .accept()
                    .await
                    .map(|(socket, _)| Stream::from(socket)),
                Self::Unix(listener) => listener.accept().await.map(|(socket, _)| socket.into()),
            };
            match (accepted, Client::new(member, None, 0)) {
                (Ok(near), Ok(client)) => drop(spawn_local(http::serve_proxy(client, near))),
                (Ok(near), Err(busy)) => drop(rustix::io::write(near.socket(), &busy.wire())),
                (Err(error), _) if error.kind() == io::ErrorKind::InvalidInput => {
                    return Err(error);
                }
                (Err(_), _) => sleep(Duration::from_millis(50)).await,
            }
        }
    }
}
