//! TCP. A listener inside the sandbox wins, and any other address is put to the proxy.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};

use config_translator::policy::network::PROXY_ADDRESS;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_getfl, fstat};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::sockopt::{ipv6_v6only, socket_domain};
use rustix::net::{AddressFamily, SocketFlags, SocketType, getpeername, socket_with};
use rustix::rand::{GetRandomFlags, getrandom};
use srt_protocol::relay::{FromGuard, Ticket};

use super::Connecting;
use crate::domain::{Domain, Watch};
use crate::parked::Wait;
use crate::request::{Reply, Request};

const INET: [u8; 2] = 2u16.to_ne_bytes();
const INET6: [u8; 2] = 10u16.to_ne_bytes();
const LATEST_REFUSAL: Timespec = Timespec {
    tv_sec: 1,
    tv_nsec: 0,
};
const MAX_LISTENERS: usize = 1024;

/// On a shared loopback: the port and inode of each socket that began to listen inside, with the
/// domains that it counts as inside of.
#[derive(Default)]
pub struct Listening(VecDeque<(u16, u64, Vec<u64>)>);

impl Listening {
    /// Whether whatever listens at `address` is inside `domain`.
    pub fn is_inside(&self, domain: &Domain, address: SocketAddr) -> bool {
        if !domain.shares_namespaces {
            return address.ip().is_loopback();
        }
        let own = self
            .0
            .iter()
            .filter(|(port, _, domains)| *port == address.port() && domains.contains(&domain.id));
        let own: Vec<String> = own.map(|(_, inode, _)| inode.to_string()).collect();
        if own.is_empty() || !is_localhost(address) {
            return false;
        }
        // It may have been closed since, and the port taken by another.
        let tables = ["tcp", "tcp6"].map(|name| {
            std::fs::read_to_string(format!("/proc/self/net/{name}")).unwrap_or_default()
        });
        let ending = format!(":{:04X}", address.port());
        let rows = tables
            .iter()
            .flat_map(|table| table.lines())
            .map(|line| line.split_whitespace().collect::<Vec<_>>());
        let mut listeners = rows
            .filter(|row| row.len() > 9 && row[1].ends_with(&ending) && row[3] == "0A")
            .peekable();
        listeners.peek().is_some() && listeners.all(|row| own.iter().any(|inode| inode == row[9]))
    }
}

/// The host may redirect other loopback addresses, as Docker does for its resolver.
fn is_localhost(address: SocketAddr) -> bool {
    [
        Ipv4Addr::LOCALHOST.into(),
        IpAddr::from(Ipv6Addr::LOCALHOST),
    ]
    .contains(&address.ip().to_canonical())
}

/// A connection that the proxy has been asked about.
pub struct Dialling {
    socket: OwnedFd,
    pub ticket: Ticket,
}

impl Dialling {
    pub fn into_relay(self, relay: &[SocketAddr]) -> Result<Connecting> {
        let of_kind = |ipv6| {
            relay
                .iter()
                .copied()
                .find(|address| address.is_ipv6() == ipv6)
        };
        let address = match socket_domain(&self.socket)? {
            AddressFamily::INET => of_kind(false),
            _ if ipv6_v6only(&self.socket)? => of_kind(true),
            _ => of_kind(false)
                .map(|address| (Ipv4Addr::LOCALHOST.to_ipv6_mapped(), address.port()).into()),
        };
        let address = encode(address.ok_or(Errno::NETUNREACH)?);
        Ok(Connecting {
            ticket: Some(self.ticket),
            ..Connecting::new(self.socket, address)
        })
    }
}

pub fn parse(address: &[u8]) -> Option<SocketAddr> {
    let (&[a, b, high, low], rest) = address.split_first_chunk()?;
    let ip = match [a, b] {
        INET if address.len() >= 16 => IpAddr::from(*rest.first_chunk::<4>()?),
        INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some((ip, u16::from_be_bytes([high, low])).into())
}

pub fn encode(address: SocketAddr) -> Vec<u8> {
    let port = address.port().to_be_bytes();
    match address.ip() {
        IpAddr::V4(ip) => [&INET[..], &port, &ip.octets(), &[0; 8]].concat(),
        IpAddr::V6(ip) => [&INET6[..], &port, &[0; 4], &ip.octets(), &[0; 4]].concat(),
    }
}

/// Gives the proxy a socket with which to reach a published port.
pub fn lend(domain: &Domain, ipv6: bool) {
    let family = if ipv6 {
        AddressFamily::INET6
    } else {
        AddressFamily::INET
    };
    // A nested sandbox's proxy is itself a workload, and makes its own sockets.
    let socket = socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)
        .ok()
        .filter(|_| domain.parent.is_none());
    let _ = domain.proxy.send(
        &FromGuard::Socket,
        socket.as_ref().map(AsFd::as_fd).as_slice(),
    );
}

impl Request<'_> {
    pub(super) fn connect_tcp(
        &mut self,
        socket: OwnedFd,
        family: AddressFamily,
        raw: Vec<u8>,
    ) -> Result<Reply> {
        self.confirm()?;
        let is_ipv6 = family == AddressFamily::INET6;
        let Some(spelled) = parse(&raw).filter(|address| address.is_ipv6() == is_ipv6) else {
            // AF_UNSPEC dissolves a connection.
            return if raw.starts_with(&[0, 0]) {
                Connecting::new(socket, raw).attempt()
            } else {
                Err(Errno::AFNOSUPPORT)
            };
        };
        let ip = match spelled.ip().to_canonical() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        };
        let address = SocketAddr::new(ip, spelled.port());
        let mut connecting = Connecting::new(socket, raw);
        // Announcing a connection to the proxy itself tells it which program made it.
        let announces =
            address == PROXY_ADDRESS && (self.domain.watch != Watch::Nothing || self.command != 0);
        if !announces
            && self
                .state
                .sockets
                .listening
                .is_inside(&self.domain, address)
        {
            let mut trial = connecting.advance();
            // A busy kernel puts off loopback's packets, a refusal among them.
            if matches!(trial, Ok(false) | Err(Errno::INPROGRESS))
                && !self.has_listener(address.port())
            {
                let mut socket = [PollFd::new(&connecting.socket, PollFlags::OUT)];
                let _ = retry_on_intr(|| poll(&mut socket, Some(&LATEST_REFUSAL)));
                trial = connecting.advance();
            }
            match trial {
                Err(Errno::CONNREFUSED) => {}
                other => return connecting.reply(other?),
            }
        } else if getpeername(&connecting.socket).is_ok() {
            return Err(Errno::ISCONN);
        }
        let ticket = connecting.ticket.insert(Ticket::default());
        getrandom(&mut ticket[..], GetRandomFlags::empty())?;
        let (ticket, socket) = (*ticket, connecting.socket);
        let blocking = !fcntl_getfl(&socket)?.contains(OFlags::NONBLOCK);
        let program = self.state.procfs.program(self.caller);
        self.domain
            .proxy
            .send(
                &FromGuard::Dial {
                    ticket,
                    address,
                    blocking,
                    program,
                    command: self.command,
                },
                &[],
            )
            .map_err(|_| Errno::NETUNREACH)?;
        Ok(Reply::Later(Wait::Dial(Dialling { socket, ticket })))
    }

    /// Whether a socket in the caller's network listens on `port`. Those come first in each table.
    fn has_listener(&self, port: u16) -> bool {
        let ending = format!(":{port:04X}");
        let open = |name| self.state.procfs.entry(self.caller, name, OFlags::CLOEXEC);
        let mut tables = ["net/tcp", "net/tcp6"].into_iter().flat_map(open);
        tables.any(|table| {
            let rows = BufReader::new(File::from(table)).lines().skip(1);
            rows.map_while(
                |row| match Vec::from_iter(row.ok()?.split_whitespace())[..] {
                    [_, local, _, "0A", ..] => Some(local.ends_with(&ending)),
                    _ => None,
                },
            )
            .any(|is_there| is_there)
        })
    }

    /// On a shared network the workload may listen only on loopback.
    pub(super) fn permit_tcp_address(&self, address: Option<SocketAddr>) -> Result<()> {
        let is_loopback = address.is_some_and(is_localhost);
        // Around a nested sandbox there may be a namespace that has no other address.
        if is_loopback || !self.state.calls.shares_namespaces {
            Ok(())
        } else {
            Err(Errno::ACCESS)
        }
    }

    pub(super) fn note_listening(&mut self, socket: &OwnedFd) -> Result<()> {
        let port = SocketAddr::try_from(rustix::net::getsockname(socket)?)?.port();
        let listening = &mut self.state.sockets.listening.0;
        listening.push_front((port, fstat(socket)?.st_ino, self.domain.ids()));
        listening.truncate(MAX_LISTENERS);
        Ok(())
    }
}
