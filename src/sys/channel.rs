//! Messages and descriptors between our own processes, over a socket pair.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Room for a path of `PATH_MAX` bytes, twice over, with every byte escaped.
const MAX_BYTES: usize = 64 * 1024;
const MAX_FDS: usize = 16;

/// One end of a SEQPACKET pair. Each packet is one JSON value.
#[derive(Debug)]
pub struct Channel(OwnedFd);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (a, b) = rustix::net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((Self(a), Self(b)))
    }

    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let fits = fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(fds));
        if !fits || bytes.len() > MAX_BYTES {
            return Err(rustix::io::Errno::MSGSIZE.into());
        }
        let data = [IoSlice::new(&bytes)];
        retry_on_intr(|| rustix::net::sendmsg(self, &data, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    /// The next message, or `None` once the other end is closed.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
        let (_, size) = receiving(|| {
            rustix::net::recv(self, &mut [0u8; 0], RecvFlags::PEEK | RecvFlags::TRUNC)
        })?;
        if size == 0 {
            return Ok(None);
        }
        let mut bytes = vec![0; size.min(MAX_BYTES)];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut data = [IoSliceMut::new(&mut bytes)];
        let received = receiving(|| {
            rustix::net::recvmsg(self, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        if received.flags.contains(ReturnFlags::TRUNC) {
            return Err(rustix::io::Errno::MSGSIZE.into());
        }
        Ok(Some((serde_json::from_slice(&bytes)?, fds)))
    }
}

/// A peer that closes with messages unread is reported once, ahead of what it had sent.
fn receiving<T>(mut call: impl FnMut() -> rustix::io::Result<T>) -> rustix::io::Result<T> {
    match retry_on_intr(&mut call) {
        Err(rustix::io::Errno::CONNRESET) => retry_on_intr(call),
        other => other,
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Channel {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_words_of_a_peer_that_did_not_listen_still_arrive() {
        let (ours, theirs) = Channel::pair().unwrap();
        ours.send(&1, &[]).unwrap();
        theirs.send(&2, &[]).unwrap();
        drop(theirs);
        assert_eq!(ours.receive::<u8>().unwrap().unwrap().0, 2);
        assert!(ours.receive::<u8>().unwrap().is_none());
    }
}
