//! What the guard and the proxy say to each other.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

/// Where the proxy answers lookups, in a sandbox that has a loopback of its own.
pub const DNS_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 53);

/// What the guard tells its sidecar.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Act(crate::events::AuditRecord),
    /// A call waits. The answer names it by the question's id.
    Question(crate::control::Question),
}

/// Random bytes that tie a connection on the relay to the request that announced it.
pub type Ticket = [u8; 16];

#[derive(Debug, Serialize, Deserialize)]
pub enum FromGuard {
    /// The workload is connecting to `address`: a placeholder, a real address, a loopback port on
    /// which nothing inside listens, or the proxy's own address.
    Dial {
        ticket: Ticket,
        address: SocketAddr,
        /// The socket is blocking, so the answer can wait for the dial to end.
        blocking: bool,
        program: Option<String>,
        /// As in an audit record.
        command: u32,
    },
    /// The workload has begun to listen on this TCP port.
    Listening(u16),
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

/// Commands are numbered from 1 to this, and then from 1 again.
pub const MAX_COMMAND: u32 = (1 << 23) - 2;
const SOURCES: u32 = Ipv4Addr::new(127, 128, 0, 0).to_bits();

/// The address from which the guard has a command's lookups come.
pub fn source_of(command: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(SOURCES | command)
}

/// The command that a lookup from `source` came from, or 0.
pub fn command_at(source: IpAddr) -> u32 {
    match source {
        IpAddr::V4(source) => source
            .to_bits()
            .checked_sub(SOURCES)
            .filter(|command| *command <= MAX_COMMAND)
            .unwrap_or(0),
        IpAddr::V6(_) => 0,
    }
}
