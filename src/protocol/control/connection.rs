//! Lines of JSON on a Unix socket, with the descriptors that some of them carry.

use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Room for the largest settings together with the largest environment.
pub const MAX_LINE: u64 = 16 << 20;
const MAX_FDS: usize = 3;

#[cfg(target_os = "linux")]
const FLAGS: (SendFlags, RecvFlags) = (SendFlags::NOSIGNAL, RecvFlags::CMSG_CLOEXEC);
#[cfg(not(target_os = "linux"))]
const FLAGS: (SendFlags, RecvFlags) = (SendFlags::empty(), RecvFlags::empty());

pub struct Connection {
    lines: BufReader<Receiver>,
    pub sender: Sender,
}

/// The sending half, which threads share.
#[derive(Clone)]
pub struct Sender {
    socket: Arc<UnixStream>,
    turn: Arc<Mutex<()>>,
}

struct Receiver {
    socket: Arc<UnixStream>,
    fds: Vec<OwnedFd>,
}

impl Connection {
    pub fn new(socket: UnixStream) -> Self {
        let socket = Arc::new(socket);
        let sender = Sender {
            socket: Arc::clone(&socket),
            turn: Arc::default(),
        };
        Self {
            lines: BufReader::new(Receiver {
                socket,
                fds: Vec::new(),
            }),
            sender,
        }
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.sender.send(message)
    }

    /// The next message, or `None` at the end.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        read_message(&mut self.lines)
    }

    /// The descriptors that have come since the last call.
    pub fn take_fds(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.lines.get_mut().fds)
    }

    /// Whether part of a message has been read, of which `poll` would not tell.
    pub fn has_buffered(&self) -> bool {
        !self.lines.buffer().is_empty()
    }

    /// Waits until one of the two has something to receive, and says whether this one has.
    pub fn speaks_before(&self, other: &Self) -> io::Result<bool> {
        if self.has_buffered() || other.has_buffered() {
            return Ok(self.has_buffered());
        }
        let mut polled = [self, other].map(|one| PollFd::new(one, PollFlags::IN));
        retry_on_intr(|| poll(&mut polled, None))?;
        Ok(!polled[0].revents().is_empty())
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sender.socket.as_fd()
    }
}

impl Sender {
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.send_with(message, &[])
    }

    pub fn send_with(
        &self,
        message: &impl Serialize,
        mut fds: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let mut rest = &line[..];
        while !rest.is_empty() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
                return Err(Errno::MSGSIZE.into());
            }
            let sent = retry_on_intr(|| {
                net::sendmsg(&*self.socket, &[IoSlice::new(rest)], &mut control, FLAGS.0)
            });
            // Half a line would garble the next.
            let sent = sent.inspect_err(|errno| {
                if *errno == Errno::AGAIN {
                    self.hang_up()
                }
            })?;
            (rest, fds) = (&rest[sent..], &[]);
        }
        Ok(())
    }

    /// Ends the connection, for every thread that holds it.
    pub fn hang_up(&self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }
}

impl Read for Receiver {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = match net::recvmsg(
            &*self.socket,
            &mut [IoSliceMut::new(buffer)],
            &mut control,
            FLAGS.1,
        ) {
            // The peer has gone with something of ours unread.
            Err(Errno::CONNRESET) => return Ok(0),
            other => other?,
        };
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                self.fds = fds.collect();
            }
        }
        Ok(received.bytes)
    }
}

/// The next line of `lines` as a message, or `None` at their end.
pub fn read_message<T: DeserializeOwned>(lines: &mut impl BufRead) -> io::Result<Option<T>> {
    let mut line = Vec::new();
    match lines.take(MAX_LINE).read_until(b'\n', &mut line)? as u64 {
        0 => Ok(None),
        MAX_LINE => Err(io::Error::other(format!(
            "a message may have at most {} MiB",
            MAX_LINE >> 20
        ))),
        _ => Ok(Some(serde_json::from_slice(&line)?)),
    }
}
