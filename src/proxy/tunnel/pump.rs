//! Moving bytes between two streams, each way until its sender closes.
//!
//! Between two sockets a byte is taken from one only when the other has accepted it. So a tunnel
//! holds no buffer, however many of them stall.

use std::cell::RefCell;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use rustix::net::{RecvFlags, Shutdown, sockopt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::task::coop::consume_budget;

#[cfg(target_os = "linux")]
use super::splice::splice;
use crate::failure::Failure;
use crate::limits::{IDLE, Unsent};
use crate::stream::Stream;

const CHUNK: usize = 64 * 1024;
/// A move of this size suggests that more is coming, and that a pipe is worth its cost.
const BULK: usize = 16 * 1024;

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; CHUNK]);
}

/// Why one direction ended before its sender closed.
pub enum Stop {
    /// The sender was reset.
    Sender,
    /// The receiver takes no more. What it has sent may still be worth delivering.
    Receiver,
    Refused(Failure),
}

/// Looks at bytes that are about to go out, and says how many may: those, and perhaps more.
pub trait Check: FnMut(&[u8]) -> Result<u64, Failure> {}
impl<F: FnMut(&[u8]) -> Result<u64, Failure>> Check for F {}

/// Joins two streams with nothing checked.
pub async fn join(near: &mut Stream, far: &mut Stream, unsent: Unsent) {
    let _ = both_ways(near, far, unchecked, unsent).await;
}

/// Ends when both directions have, or with the refusal of `check`, which sees what `near` sends.
pub async fn both_ways(
    near: &mut Stream,
    far: &mut Stream,
    check: impl Check,
    unsent: Unsent,
) -> Result<(), Failure> {
    let outcome = if near.tcp().is_some() && far.tcp().is_some() {
        between_sockets(near, far, check, unsent).await
    } else {
        Box::pin(between_streams(near, far, check, unsent)).await
    };
    match outcome {
        Ok(()) => {}
        Err(Stop::Refused(failure)) => return Err(failure),
        Err(_) => {
            near.abort();
            far.abort();
        }
    }
    Ok(())
}

fn unchecked(_: &[u8]) -> Result<u64, Failure> {
    Ok(u64::MAX)
}

/// One direction's end leaves the other to go on, unless it broke the connection.
fn ended(outcome: Result<(), Stop>) -> Result<(), Stop> {
    match outcome {
        Err(Stop::Receiver) => Ok(()),
        other => other,
    }
}

async fn between_sockets(
    near: &mut Stream,
    far: &mut Stream,
    check: impl Check,
    unsent: Unsent,
) -> Result<(), Stop> {
    let (outward, inward) = (
        std::mem::take(&mut near.early),
        std::mem::take(&mut far.early),
    );
    let meter = far.meter.clone().unwrap_or_default();
    let (Some(near), Some(far)) = (near.tcp(), far.tcp()) else {
        return Ok(());
    };
    let sending = async {
        let _unsent = unsent;
        ended(Flow::new(near, far, &meter.sent, check).run(outward).await)
    };
    let receiving = Flow::new(far, near, &meter.received, unchecked).run(inward);
    let (mut sending, mut receiving) = (std::pin::pin!(sending), std::pin::pin!(receiving));
    tokio::select! {
        biased;
        sent = &mut sending => sent?,
        received = &mut receiving => return async { ended(received)?; sending.await }.await,
    }
    tokio::select! {
        biased;
        received = receiving => ended(received),
        () = gone(near) => Err(Stop::Sender),
    }
}

/// Ends when a peer that has stopped sending turns out to have closed altogether. Without it, a
/// silent server would keep the tunnel for ever.
async fn gone(socket: &TcpStream) {
    tokio::time::sleep(IDLE).await;
    let _ = sockopt::set_tcp_keepidle(socket, IDLE);
    let _ = sockopt::set_socket_keepalive(socket, true);
    let _ = socket.ready(Interest::ERROR).await;
}

struct Flow<'a, C> {
    from: &'a TcpStream,
    to: &'a TcpStream,
    count: &'a AtomicU64,
    check: C,
    /// How many of the next bytes have passed the check.
    cleared: u64,
}

impl<'a, C: Check> Flow<'a, C> {
    fn new(from: &'a TcpStream, to: &'a TcpStream, count: &'a AtomicU64, check: C) -> Self {
        Self {
            from,
            to,
            count,
            check,
            cleared: 0,
        }
    }

    async fn run(mut self, mut early: Bytes) -> Result<(), Stop> {
        while !early.is_empty() {
            self.to.writable().await.map_err(|_| Stop::Receiver)?;
            let length = self.offer(&early)?;
            early = early.slice(length..);
            self.count_off(length);
        }
        let mut length = 0;
        loop {
            consume_budget().await;
            let spliced = match usize::try_from(self.cleared).unwrap_or(usize::MAX) {
                limit if length >= BULK && limit >= BULK => splice(self.from, self.to, limit).await,
                _ => None,
            };
            length = match spliced {
                Some(outcome) => outcome?,
                None => self.copy().await?,
            };
            if length == 0 {
                return rustix::net::shutdown(self.to, Shutdown::Write).map_err(|_| Stop::Receiver);
            }
            self.count_off(length);
        }
    }

    /// Moves some bytes through the shared buffer. None are moved only at the end of the input.
    async fn copy(&mut self) -> Result<usize, Stop> {
        let from = self.from;
        let receive = |buffer: &mut [u8], flags| {
            let attempt = || Ok(rustix::net::recv(from, buffer, flags)?.0);
            pending_as_none(from.try_io(Interest::READABLE, attempt)).map_err(|_| Stop::Sender)
        };
        loop {
            from.readable().await.map_err(|_| Stop::Sender)?;
            self.to.writable().await.map_err(|_| Stop::Receiver)?;
            let moved = BUFFER.with_borrow_mut(|buffer| {
                let seen = receive(buffer, RecvFlags::PEEK)?;
                let Some(seen @ 1..) = seen else {
                    return Ok(seen);
                };
                let taken = self.offer(&buffer[..seen])?;
                if taken == 0 {
                    return Ok(None);
                }
                // What is taken off has to be what was checked, or the two would drift apart.
                match receive(&mut buffer[..taken], RecvFlags::empty())? {
                    Some(length) if length == taken => Ok(Some(taken)),
                    _ => Err(Stop::Sender),
                }
            });
            if let Some(length) = moved? {
                return Ok(length);
            }
        }
    }

    /// Checks what is new in `bytes`, and writes as many of them as fit.
    fn offer(&mut self, bytes: &[u8]) -> Result<usize, Stop> {
        self.cleared = clear(self.cleared, bytes, &mut self.check)?;
        let written = pending_as_none(self.to.try_write(bytes)).map_err(|_| Stop::Receiver)?;
        Ok(written.unwrap_or(0))
    }

    fn count_off(&mut self, length: usize) {
        self.cleared = self.cleared.saturating_sub(length as u64);
        self.count.fetch_add(length as u64, Relaxed);
    }
}

/// Extends `cleared` over all of `bytes`.
fn clear(cleared: u64, bytes: &[u8], check: &mut impl Check) -> Result<u64, Stop> {
    match usize::try_from(cleared).ok().and_then(|at| bytes.get(at..)) {
        None | Some([]) => Ok(cleared),
        Some(new) => Ok(cleared.saturating_add(check(new).map_err(Stop::Refused)?)),
    }
}

pub fn pending_as_none(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(not(target_os = "linux"))]
async fn splice(_: &TcpStream, _: &TcpStream, _: usize) -> Option<Result<usize, Stop>> {
    None
}

async fn between_streams(
    near: &mut Stream,
    far: &mut Stream,
    check: impl Check,
    unsent: Unsent,
) -> Result<(), Stop> {
    let (from_near, to_near) = tokio::io::split(near);
    let (from_far, to_far) = tokio::io::split(far);
    let sending = async {
        let _unsent = unsent;
        ended(copy_stream(from_near, to_far, check).await)
    };
    let receiving = async { ended(copy_stream(from_far, to_near, unchecked).await) };
    tokio::try_join!(sending, receiving).map(drop)
}

async fn copy_stream(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut check: impl Check,
) -> Result<(), Stop> {
    let (mut buffer, mut cleared) = (Vec::with_capacity(BULK), 0);
    loop {
        match from.read_buf(&mut buffer).await {
            Ok(1..) => {}
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(Stop::Sender),
            // Many peers close TLS without saying so. What runs inside it has framing of its own.
            _ => break,
        }
        cleared = clear(cleared, &buffer, &mut check)?.saturating_sub(buffer.len() as u64);
        to.write_all(&buffer).await.map_err(|_| Stop::Receiver)?;
        to.flush().await.map_err(|_| Stop::Receiver)?;
        buffer.clear();
    }
    to.shutdown().await.map_err(|_| Stop::Receiver)
}
