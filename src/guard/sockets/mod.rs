//! `connect`, `bind` and `listen`.
//!
//! The first two are not handed back to the kernel while a Unix socket is forbidden, even for a TCP
//! socket: another thread could put a Unix socket under the same number.

mod held;
mod notices;
pub mod tcp;
pub mod unix;

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};

pub use notices::NOTIFY_SOCKET;
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::{Errno, Result};
use rustix::net::sockopt::{socket_domain, socket_type};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType};
use srt_protocol::relay::{DNS_ADDRESS, Ticket, source_of};
pub use tcp::{Dialling, lend};

use super::parked::Wait;
use super::request::{DONE, Reply, Request};

/// `sizeof(struct sockaddr_storage)`.
const MAX_ADDRESS: usize = 128;

#[derive(Default)]
pub struct SocketState {
    held: held::Held,
    pub(crate) notices: notices::Notices,
    bound: unix::Bound,
    pub listening: tcp::Listening,
    /// Of the guard's network namespace.
    cookie: Option<u64>,
}

/// Splits the flags off a socket's type.
fn type_and_flags(kind: u32) -> (SocketType, SocketFlags) {
    (
        SocketType::from_raw(kind & 0xf),
        SocketFlags::from_bits_retain(kind & !0xf),
    )
}

/// An allowed connection that is being made.
pub struct Connecting {
    socket: OwnedFd,
    address: Vec<u8>,
    /// The socket file that `address` leads to.
    _pinned: Option<OwnedFd>,
    /// What the relay must hear before any of the workload's bytes.
    ticket: Option<Ticket>,
}

impl Connecting {
    fn new(socket: OwnedFd, address: Vec<u8>) -> Self {
        Self {
            socket,
            address,
            _pinned: None,
            ticket: None,
        }
    }

    /// Returns whether the connection is made. Over loopback it is made or refused at once, unless
    /// the listener's backlog is full or the kernel is busy.
    fn advance(&self) -> Result<bool> {
        let flags = fcntl_getfl(&self.socket)?;
        let blocks = !flags.contains(OFlags::NONBLOCK);
        if blocks {
            fcntl_setfl(&self.socket, flags | OFlags::NONBLOCK)?;
        }
        let connect = || srt_sys::net::connect(self.socket.as_fd(), &self.address);
        let result = connect().or_else(|errno| {
            if errno == Errno::INPROGRESS {
                connect()
            } else {
                Err(errno)
            }
        });
        if blocks {
            fcntl_setfl(&self.socket, flags)?;
        }
        match result {
            Ok(()) => Ok(true),
            Err(Errno::ALREADY | Errno::AGAIN) if blocks || self.ticket.is_some() => Ok(false),
            Err(Errno::ALREADY) => Err(Errno::INPROGRESS),
            Err(errno) => Err(errno),
        }
    }

    fn reply(self, connected: bool) -> Result<Reply> {
        if !connected {
            return Ok(Reply::Later(Wait::Connect(self)));
        }
        if let Some(ticket) = &self.ticket {
            rustix::net::send(
                &self.socket,
                ticket,
                SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
            )?;
        }
        Ok(DONE)
    }

    pub fn attempt(self) -> Result<Reply> {
        let connected = self.advance()?;
        self.reply(connected)
    }
}

impl Request<'_> {
    fn address(&self, address: u64, length: u32) -> Result<Vec<u8>> {
        let length = usize::try_from(length)
            .ok()
            .filter(|length| *length <= MAX_ADDRESS);
        self.caller.read(address, length.ok_or(Errno::INVAL)?)
    }

    /// Puts the unspecified address in place of the container's own, which its loopback does not have.
    fn localised(&self, mut raw: Vec<u8>) -> Vec<u8> {
        if let Some(own) = tcp::parse(&raw).filter(|address| {
            self.state
                .calls
                .own_addresses
                .contains(&Some(address.ip().to_canonical()))
        }) {
            raw[if own.is_ipv4() { 4..8 } else { 8..24 }].fill(0);
        }
        raw
    }

    /// Whether `socket` is of the sandbox's network namespace. One that was passed in is not.
    fn is_local(&mut self, socket: &OwnedFd) -> Result<bool> {
        let own = match self.state.sockets.cookie {
            Some(cookie) => cookie,
            None => srt_sys::net::namespace_cookie(
                rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None)?.as_fd(),
            )?,
        };
        Ok(*self.state.sockets.cookie.insert(own)
            == srt_sys::net::namespace_cookie(socket.as_fd())?)
    }

    pub(super) fn connect(&mut self, fd: i32, address: u64, length: u32) -> Result<Reply> {
        let socket = self.socket_at(fd, Errno::ISCONN)?;
        let address = self.localised(self.address(address, length)?);
        let family = socket_domain(&socket)?;
        let reply = match family {
            AddressFamily::UNIX => self.connect_unix(socket, address),
            _ if !self.is_local(&socket)? => Err(Errno::ACCESS),
            AddressFamily::INET | AddressFamily::INET6
                if socket_type(&socket)? == SocketType::STREAM =>
            {
                self.connect_tcp(socket, family, address)
            }
            AddressFamily::INET | AddressFamily::INET6 if self.domain.shares_namespaces => {
                Err(Errno::ACCESS)
            }
            _ => self.confirm().and_then(|()| {
                if self.command != 0 && tcp::parse(&address) == Some(DNS_ADDRESS) {
                    // One that is bound already keeps its address.
                    let _ =
                        rustix::net::bind(&socket, &SocketAddr::from((source_of(self.command), 0)));
                }
                Connecting::new(socket, address).attempt()
            }),
        };
        if matches!(reply, Ok(_) | Err(Errno::INPROGRESS)) {
            self.release(fd);
        }
        reply
    }

    pub(super) fn bind(&mut self, fd: i32, address: u64, length: u32) -> Result<Reply> {
        let socket = self.socket_at(fd, Errno::INVAL)?;
        let address = self.localised(self.address(address, length)?);
        match socket_domain(&socket)? {
            AddressFamily::UNIX => return self.bind_unix(&socket, &address),
            _ if !self.is_local(&socket)? => return Err(Errno::ACCESS),
            AddressFamily::INET | AddressFamily::INET6 => {
                self.permit_tcp_address(tcp::parse(&address))?
            }
            _ => {}
        }
        self.confirm()?;
        let bind = || srt_sys::net::bind(socket.as_fd(), &address);
        bind().or_else(|errno| {
            if errno == Errno::ADDRINUSE && self.drop_closed() {
                bind()
            } else {
                Err(errno)
            }
        })?;
        Ok(DONE)
    }

    pub(super) fn listen(&mut self, fd: i32, backlog: i32) -> Result<Reply> {
        let socket = match self.socket_at(fd, Errno::INVAL) {
            Ok(socket) => socket,
            // It was let go when it began to listen, and only the backlog would change.
            Err(Errno::INVAL) => return Ok(DONE),
            Err(errno) => return Err(errno),
        };
        let is_tcp = matches!(
            socket_domain(&socket)?,
            AddressFamily::INET | AddressFamily::INET6
        );
        if is_tcp && !self.is_local(&socket)? {
            return Err(Errno::ACCESS);
        }
        if is_tcp
            && self.state.calls.announces_ports
            && let Ok(own) = SocketAddr::try_from(rustix::net::getsockname(&socket)?)
            && own.port() != 0
        {
            let _ = self
                .domain
                .proxy
                .send(&srt_protocol::relay::FromGuard::Listening(own.port()), &[]);
        }
        if !self.domain.shares_namespaces {
            // The kernel's own call names the true process to those who connect.
            return Ok(Reply::Resume);
        }
        if is_tcp {
            self.permit_tcp_address(rustix::net::getsockname(&socket)?.try_into().ok())?;
        }
        self.confirm()?;
        rustix::net::listen(&socket, backlog)?;
        if is_tcp {
            self.note_listening(&socket)?;
        }
        self.release(fd);
        Ok(DONE)
    }
}
