//! A conversation between two of our processes, in which either may answer with a failure.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::channel::Channel;

/// Escaped once more, a piece still fits a packet.
const PIECE: usize = 24 * 1024;
/// Far above an environment and a settings file together.
const MAX_BYTES: usize = 32 << 20;

/// An error that has come from another process, with what its receiver may have to know of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub cause: Cause,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Other,
    /// The host does not let us make namespaces, or use them.
    NoNamespaces,
    /// The program does not exist.
    NotFound,
    /// It exists, and cannot be run.
    NotRunnable,
}

impl Cause {
    pub fn of(error: &anyhow::Error) -> Self {
        error
            .downcast_ref::<Failure>()
            .map_or(Self::Other, |failure| failure.cause)
    }

    pub fn error(self, text: impl Into<String>) -> anyhow::Error {
        Failure {
            cause: self,
            text: text.into(),
        }
        .into()
    }
}

impl Failure {
    pub fn of(error: &anyhow::Error) -> Self {
        Self {
            cause: Cause::of(error),
            text: format!("{error:#}"),
        }
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Failure {}

/// Each side knows from its place in the conversation what type comes next.
#[derive(Debug)]
pub struct Link(Channel);

impl Link {
    pub fn pair() -> Result<(Self, Self)> {
        let (a, b) = Channel::pair().context("making a socket pair")?;
        Ok((Self(a), Self(b)))
    }

    pub fn connect(path: &Path) -> rustix::io::Result<Self> {
        let socket = socket()?;
        net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(Self(socket.into()))
    }

    /// Makes sending and receiving fail when the other side does nothing for this long.
    pub fn limit_waits(&self, time: std::time::Duration) -> Result<()> {
        use rustix::net::sockopt::{Timeout, set_socket_timeout};
        Ok([Timeout::Recv, Timeout::Send]
            .into_iter()
            .try_for_each(|way| set_socket_timeout(self, way, Some(time)))?)
    }

    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.transmit(&Ok::<_, ()>(message), fds)
    }

    /// Makes the other side's `receive` fail with `error`. Says whether anyone was there.
    pub fn fail(&self, error: &anyhow::Error) -> bool {
        self.transmit(&Err::<(), _>(Failure::of(error)), &[])
            .is_ok()
    }

    fn transmit(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<()> {
        let text = serde_json::to_string(message)?;
        let mut rest = text.as_str();
        while rest.len() > PIECE {
            let cut = (0..=PIECE)
                .rfind(|&at| rest.is_char_boundary(at))
                .unwrap_or(0);
            self.0.send(&(&rest[..cut], false), &[])?;
            rest = &rest[cut..];
        }
        Ok(self.0.send(&(rest, true), fds)?)
    }

    /// The next message, or `None` once the other side has gone.
    pub fn next<T: DeserializeOwned>(&self) -> Result<Option<(T, Vec<OwnedFd>)>> {
        let mut text = String::new();
        while let Some(((piece, last), fds)) = self.0.receive::<(String, bool)>()? {
            text += &piece;
            ensure!(
                text.len() <= MAX_BYTES,
                "a message is longer than {MAX_BYTES} bytes"
            );
            if last {
                let message: Result<T, Failure> = serde_json::from_str(&text)?;
                return Ok(Some((message?, fds)));
            }
        }
        Ok(None)
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        self.next()?
            .context("the container's process ended unexpectedly")
    }

    /// Waits until the other side lets this one go on.
    pub fn wait(&self) -> Result<()> {
        self.receive::<()>().map(drop)
    }

    pub fn release(&self) -> Result<()> {
        self.send(&(), &[])
    }
}

impl From<OwnedFd> for Link {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A socket in a container's state folder, at which later commands open a [`Link`].
#[derive(Debug)]
pub struct Listener(OwnedFd);

impl Listener {
    pub fn bind(path: &Path) -> Result<Self> {
        let socket = socket()?;
        net::bind(&socket, &SocketAddrUnix::new(path)?).context("binding a control socket")?;
        net::listen(&socket, 1024)?;
        Ok(Self(socket))
    }

    pub fn accept(&self) -> rustix::io::Result<Link> {
        let socket = retry_on_intr(|| net::accept_with(&self.0, SocketFlags::CLOEXEC))?;
        Ok(Link(socket.into()))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn socket() -> rustix::io::Result<OwnedFd> {
    net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_longer_than_a_packet_arrives_whole_and_a_failure_as_an_error() {
        let (near, far) = Link::pair().unwrap();
        let long = "\"é\\".repeat(100_000);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                far.send(&long, &[far.as_fd()]).unwrap();
                far.fail(&Cause::NotFound.error("cause").context("step"));
            });
            let (text, fds) = near.receive::<String>().unwrap();
            assert_eq!((text == long, fds.len()), (true, 1));
            let error = near.wait().unwrap_err();
            assert_eq!(
                (Cause::of(&error), &*error.to_string()),
                (Cause::NotFound, "step: cause")
            );
        });
    }
}
