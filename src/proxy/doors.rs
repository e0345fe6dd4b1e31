//! The sockets through which a workload reaches the proxy, and what the guard and the proxy say
//! to each other.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use config_translator::settings::Publish;
use serde::{Deserialize, Serialize};

use super::NameFiles;
use crate::channel::Channel;

/// Where the DNS door listens. Resolvers also ask there when they find no `resolv.conf`.
pub const DNS_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 53);

/// Sockets made inside the sandbox and served from outside it.
#[derive(Debug, Default)]
pub struct Doors {
    /// HTTP, CONNECT and SOCKS5, told apart by the first byte.
    pub proxy: Vec<TcpListener>,
    /// Connections that the guard redirected. Each opens with its [`Ticket`].
    pub relay: Vec<TcpListener>,
    pub dns: Option<UdpSocket>,
    /// Carries [`FromGuard`] and [`ToGuard`].
    pub guard: Option<Channel>,
    /// Each message carries a file with the secrets as they are now.
    pub refreshed: Option<Channel>,
    /// The way in. Unlike the others, these are made outside.
    pub published: Vec<Published>,
    /// What to resolve this workload's names with, if it has files of its own.
    pub names: Option<NameFiles>,
}

/// A port of `network.publish`, already bound.
#[derive(Debug)]
pub struct Published {
    pub(super) listener: TcpListener,
    pub(super) ports: Publish,
}

impl Doors {
    pub(super) fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let published = self.published.iter().map(|port| &port.listener);
        let listeners = self.proxy.iter().chain(&self.relay).chain(published);
        (listeners.map(AsFd::as_fd))
            .chain(self.dns.iter().map(AsFd::as_fd))
            .chain(self.guard.iter().chain(&self.refreshed).map(AsFd::as_fd))
    }
}

/// Random bytes that tie a connection on the relay to the request that announced it.
pub type Ticket = [u8; 16];

#[derive(Debug, Serialize, Deserialize)]
pub enum FromGuard {
    /// The workload is connecting to `address`: a stand-in, a real address, a loopback port on
    /// which nothing inside listens, or the proxy's own address.
    Dial {
        ticket: Ticket,
        address: SocketAddr,
        /// The socket is blocking, so the answer can wait for the dial to end.
        blocking: bool,
        program: Option<String>,
    },
    /// Answers [`ToGuard::WantSocket`], in order. It carries the descriptor if one could be made.
    Socket,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToGuard {
    /// With `errno` 0 the guard connects the workload's socket to the relay. Otherwise `connect`
    /// fails with it.
    Answer { ticket: Ticket, errno: i32 },
    /// Asks for an unconnected TCP socket of the inner namespace, to reach a published port.
    WantSocket { ipv6: bool },
}
