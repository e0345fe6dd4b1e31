//! What one sandbox may take of the proxy.

use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::timeout;

use super::failure::Failure;

const CONNECTIONS: u64 = 8192;
/// Connections that hold buffers because the proxy reads them. A tunnel holds none.
const READERS: usize = 512;
/// Descriptors left for listeners, lookups, pipes and the rest of the sidecar.
const SPARE_FDS: u64 = 256;

/// The longest head of a request or response.
pub const HEAD_BYTES: usize = 64 * 1024;
/// For a client to say where it wants to go.
pub const GREETING: Duration = Duration::from_secs(10);
/// For a client to send the head of its next request.
pub const IDLE: Duration = Duration::from_secs(60);
/// For a lookup and the dial together, and again for the server's TLS handshake.
pub const DIAL: Duration = Duration::from_secs(30);
/// For the last bytes of a workload that has ended.
pub const GRACE: Duration = Duration::from_secs(2);

/// The bytes of request bodies that are held back at one time, to be hashed or shown.
pub const HELD_BYTES: u32 = 128 << 20;

pub type Slot = OwnedSemaphorePermit;

/// Held while bytes that the workload has written may still be on their way out.
pub type Unsent = watch::Receiver<()>;

pub struct Limits {
    connections: Arc<Semaphore>,
    readers: Arc<Semaphore>,
    held: Arc<Semaphore>,
    unsent: watch::Sender<()>,
}

impl Limits {
    /// Raises this process's limit on descriptors, and fits the connections into what it gets.
    pub fn new() -> Self {
        // While it is being set up, a connection can hold a third descriptor.
        let wanted = 3 * CONNECTIONS + SPARE_FDS;
        let limit = getrlimit(Resource::Nofile);
        let reachable = limit.maximum.map_or(wanted, |hard| hard.min(wanted));
        // macOS refuses more than OPEN_MAX, whatever the hard limit says.
        for size in [reachable, reachable.min(10240)] {
            let current = limit.current.map(|soft| soft.max(size));
            if setrlimit(Resource::Nofile, Rlimit { current, ..limit }).is_ok() {
                break;
            }
        }
        let fds = getrlimit(Resource::Nofile).current.unwrap_or(wanted);
        let connections = (fds.saturating_sub(SPARE_FDS) / 2).clamp(16, CONNECTIONS);
        Self {
            connections: Arc::new(Semaphore::new(connections.try_into().unwrap_or(16))),
            readers: Arc::new(Semaphore::new(READERS)),
            held: Arc::new(Semaphore::new(HELD_BYTES as usize)),
            unsent: watch::Sender::new(()),
        }
    }

    pub fn connection(&self) -> Result<Slot, Failure> {
        let slot = Arc::clone(&self.connections).try_acquire_owned();
        slot.map_err(|_| Failure::busy("too-many-connections"))
    }

    /// Waits a while for its turn, since most readers turn into tunnels within a moment.
    pub async fn reader(&self) -> Result<Slot, Failure> {
        let turn = timeout(GREETING, Arc::clone(&self.readers).acquire_owned()).await;
        let slot = turn.ok().and_then(Result::ok);
        slot.ok_or_else(|| Failure::busy("too-many-requests"))
    }

    /// Waits a while for room to hold this many bytes of a body.
    pub async fn room(&self, bytes: u32) -> Result<Slot, Failure> {
        let turn = timeout(GREETING, Arc::clone(&self.held).acquire_many_owned(bytes)).await;
        let slot = turn.ok().and_then(Result::ok);
        slot.ok_or_else(|| Failure::busy("too-many-requests"))
    }

    pub fn lacks_readers(&self) -> bool {
        self.readers.available_permits() == 0
    }

    pub fn reader_now(&self) -> Result<Slot, Failure> {
        let slot = Arc::clone(&self.readers).try_acquire_owned();
        slot.map_err(|_| Failure::busy("too-many-requests"))
    }

    pub fn unsent(&self) -> Unsent {
        self.unsent.subscribe()
    }

    pub async fn all_sent(&self) {
        let _ = timeout(GRACE, self.unsent.closed()).await;
    }
}
