//! What the guard and the proxy say to each other.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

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
