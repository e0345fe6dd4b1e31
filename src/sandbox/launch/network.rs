//! The sandbox's loopback, and the sockets on it that the proxy serves.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use config_translator::policy::network::PROXY_ADDRESS;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};
use serde::{Deserialize, Serialize};
use srt_protocol::relay::DNS_ADDRESS;
use srt_proxy::listeners::Listeners;

/// Like the proxy's, above the ports that the kernel hands out.
const RELAY_PORT: u16 = 61081;
const BACKLOG: i32 = 4096;
/// Loopback is never congested, and the timers of a host's BBR take a tenth of a fast transfer.
/// Every kernel has this one, and lets anyone choose it.
const UNPACED: &str = "reno";
/// `getaddrinfo` with AI_ADDRCONFIG asks for no IPv4 address unless there is one beside 127.0.0.1.
const SECOND_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

/// Where a guard in a network namespace of its own finds the relay.
pub const RELAY: [SocketAddr; 2] = [
    SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), RELAY_PORT),
    SocketAddr::new(IpAddr::V6(Ipv6Addr::LOCALHOST), RELAY_PORT),
];

/// How many descriptors of each kind a message carries.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Layout {
    proxy: usize,
    relay: usize,
}

/// In a new network namespace, while still privileged there.
pub fn open_own(guarded: bool) -> Result<Listeners> {
    let open = || -> io::Result<Listeners> {
        let socket = socket_with(
            AddressFamily::INET,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        srt_sys::net::raise_loopback(socket.as_fd(), SECOND_ADDRESS)?;
        // Where `/proc/sys` is read-only, low ports stay closed as they are outside.
        let _ = std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
        let _ = std::fs::write("/proc/sys/net/ipv4/tcp_congestion_control", UNPACED);
        let mut listeners = Listeners {
            proxy: vec![listen(PROXY_ADDRESS)?],
            ..Listeners::default()
        };
        if guarded {
            rustix::net::bind(&socket, &DNS_ADDRESS)?;
            listeners.dns = Some(UdpSocket::from(socket));
            listeners.relay = relay(RELAY_PORT)?;
        }
        Ok(listeners)
    };
    open().context("setting up the sandbox's loopback")
}

/// In a namespace that another container has made, with a proxy of its own.
pub fn open_beside() -> Result<Listeners> {
    let dns = (1..=u8::MAX).find_map(|last| {
        UdpSocket::bind((Ipv4Addr::new(127, 0, 1, last), DNS_ADDRESS.port())).ok()
    });
    Ok(Listeners {
        dns: Some(dns.context("the pod has no address left for a DNS listener")?),
        ..open_shared()?
    })
}

/// On a loopback that others use too there is only the relay, which takes nothing without a ticket.
pub fn open_shared() -> Result<Listeners> {
    Ok(Listeners {
        relay: relay(0).context("listening on loopback")?,
        ..Listeners::default()
    })
}

/// A kernel may have no IPv6.
fn relay(port: u16) -> io::Result<Vec<TcpListener>> {
    let [v4, v6] = RELAY.map(|address| listen(SocketAddr::new(address.ip(), port)));
    Ok([v4?].into_iter().chain(v6).collect())
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv6() {
        AddressFamily::INET6
    } else {
        AddressFamily::INET
    };
    let socket = socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // Connections inherit it.
    let _ = sockopt::set_tcp_congestion(&socket, UNPACED);
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

pub fn relay_addresses(listeners: &Listeners) -> Vec<SocketAddr> {
    listeners
        .relay
        .iter()
        .filter_map(|listener| listener.local_addr().ok())
        .collect()
}

impl Layout {
    /// Takes the sockets apart for a message.
    pub fn of(listeners: &Listeners) -> (Self, Vec<BorrowedFd<'_>>) {
        let tcp = listeners
            .proxy
            .iter()
            .chain(&listeners.relay)
            .map(AsFd::as_fd);
        let fds = tcp.chain(listeners.dns.iter().map(AsFd::as_fd)).collect();
        (
            Self {
                proxy: listeners.proxy.len(),
                relay: listeners.relay.len(),
            },
            fds,
        )
    }

    pub fn listeners(self, fds: Vec<OwnedFd>) -> Listeners {
        let mut fds = fds.into_iter();
        Listeners {
            proxy: fds.by_ref().take(self.proxy).map(Into::into).collect(),
            relay: fds.by_ref().take(self.relay).map(Into::into).collect(),
            dns: fds.next().map(Into::into),
            ..Listeners::default()
        }
    }
}
