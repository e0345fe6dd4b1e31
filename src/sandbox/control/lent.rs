//! Connections that a client has given up, to become the standard descriptors of a command.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::{Context, Result};
use rustix::event::PollFlags;
use srt_protocol::control::Connection;

/// Past so many that no command has taken, the oldest is closed.
const MAX_LENT: usize = 1024;

#[derive(Default)]
pub struct Lent {
    sockets: BTreeMap<u64, OwnedFd>,
    count: u64,
}

impl Lent {
    /// Gives the id by which a spawn names it. The caller must stop serving `connection`.
    pub fn keep(&mut self, connection: &Connection) -> Result<u64> {
        let socket = UnixStream::from(connection.as_fd().try_clone_to_owned()?);
        // A command waits for a slow reader, as it would on a pipe.
        socket.set_write_timeout(None)?;
        self.drop_abandoned()?;
        if self.sockets.len() == MAX_LENT {
            self.sockets.pop_first();
        }
        self.count += 1;
        self.sockets.insert(self.count, socket.into());
        Ok(self.count)
    }

    /// A client that has hung up will name its connections in no spawn.
    fn drop_abandoned(&mut self) -> Result<()> {
        let sockets = self.sockets.values().map(AsFd::as_fd);
        let mut events = srt_sys::poll::wait(sockets, Some(Instant::now()))?.into_iter();
        let is_gone = |events: PollFlags| events.intersects(PollFlags::HUP | PollFlags::ERR);
        self.sockets
            .retain(|_, _| !events.next().is_some_and(is_gone));
        Ok(())
    }

    pub fn take(&mut self, ids: [u64; 3]) -> Result<Vec<OwnedFd>> {
        let take = |id| {
            let socket = self.sockets.remove(&id);
            socket.with_context(|| format!("no connection is lent as {id}"))
        };
        ids.map(take).into_iter().collect()
    }
}
