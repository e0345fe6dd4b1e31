//! The sockets through which a workload reaches the proxy.

use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use config_translator::settings::Publish;
use srt_sys::channel::Channel;

use super::NameFiles;

/// Sockets made inside the sandbox and served from outside it.
#[derive(Debug, Default)]
pub struct Listeners {
    /// HTTP, CONNECT and SOCKS5, told apart by the first byte.
    pub proxy: Vec<TcpListener>,
    /// Connections that the guard redirected. Each opens with its ticket.
    pub relay: Vec<TcpListener>,
    pub dns: Option<UdpSocket>,
    /// Carries the messages of [`srt_protocol::relay`].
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

impl Listeners {
    pub(super) fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let published = self.published.iter().map(|port| &port.listener);
        let listeners = self.proxy.iter().chain(&self.relay).chain(published);
        (listeners.map(AsFd::as_fd))
            .chain(self.dns.iter().map(AsFd::as_fd))
            .chain(self.guard.iter().chain(&self.refreshed).map(AsFd::as_fd))
    }
}
