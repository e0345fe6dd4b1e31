//! The addresses of a name, and of this host.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use config_translator::policy::network::HostName;
use tokio::sync::{OnceCell, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::snapshot::{NameFiles, Snapshot};
use crate::failure::Failure;

/// Long enough for a burst of connections to share one lookup. Each of them is vetted afresh.
const FRESH: Duration = Duration::from_secs(1);
const MAX_REMEMBERED: usize = 256;
/// The system's resolver takes a thread for each.
const MAX_LOOKUPS: usize = 16;

/// How long a connection waits for a lookup that it can do without.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long a name that took longer is not waited for again.
const SLOW_FOR: Duration = Duration::from_secs(60);

/// The addresses, and the longer name that a search domain made, if one did.
type Found = (Vec<IpAddr>, Option<HostName>);
type Lookup = OnceCell<(Result<Found, Failure>, Instant)>;

pub struct Resolver {
    snapshot: Option<Snapshot>,
    recent: RefCell<HashMap<HostName, Rc<Lookup>>>,
    turns: Arc<Semaphore>,
    /// Lookups that nobody waits for any more must not hold up that of the parent's own name.
    optional_turns: Arc<Semaphore>,
    slow: RefCell<HashMap<HostName, Instant>>,
    own: RefCell<Option<(Rc<[IpAddr]>, Instant)>>,
}

impl Resolver {
    pub fn new(files: Option<NameFiles>) -> Self {
        Self {
            snapshot: files.map(Snapshot::new),
            recent: RefCell::default(),
            turns: Arc::new(Semaphore::new(MAX_LOOKUPS)),
            optional_turns: Arc::new(Semaphore::new(MAX_LOOKUPS)),
            slow: RefCell::default(),
            own: RefCell::default(),
        }
    }

    pub async fn resolve(&self, host: &HostName) -> Result<Vec<IpAddr>, Failure> {
        Ok(self.resolve_fully(host).await?.0)
    }

    pub async fn resolve_fully(&self, host: &HostName) -> Result<Found, Failure> {
        self.resolve_in_turn(host, &self.turns).await
    }

    /// The addresses of `host`, or none if the lookup fails or is slow.
    pub async fn resolve_if_quick(&self, host: &HostName) -> Vec<IpAddr> {
        let was_slow = |at: &Instant| at.elapsed() < SLOW_FOR;
        if self.slow.borrow().get(host).is_some_and(was_slow) {
            return Vec::new();
        }
        let lookup = self.resolve_in_turn(host, &self.optional_turns);
        if let Ok(found) = timeout(PATIENCE, lookup).await {
            return found.unwrap_or_default().0;
        }
        let mut slow = self.slow.borrow_mut();
        if slow.len() >= MAX_REMEMBERED {
            slow.clear();
        }
        slow.insert(host.clone(), Instant::now());
        Vec::new()
    }

    async fn resolve_in_turn(
        &self,
        host: &HostName,
        turns: &Arc<Semaphore>,
    ) -> Result<Found, Failure> {
        if let Some(address) = host.address() {
            return Ok((vec![address], None));
        }
        if host.is_loopback() {
            return Ok((
                vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
                None,
            ));
        }
        let look_up = || async {
            let found = Box::pin(self.look_up(host.to_string(), turns)).await;
            let failed = |error| Failure::io(format_args!("Looking up {host}"), &error);
            (found.map_err(failed), Instant::now())
        };
        self.shared(host).get_or_init(look_up).await.0.clone()
    }

    /// The addresses of the namespace that the proxy dials from.
    pub fn own_addresses(&self) -> Result<Rc<[IpAddr]>, Failure> {
        let mut own = self.own.borrow_mut();
        if let Some((addresses, _)) = own.as_ref().filter(|(_, at)| at.elapsed() < FRESH) {
            return Ok(Rc::clone(addresses));
        }
        let interfaces = nix::ifaddrs::getifaddrs()
            .map_err(|errno| Failure::io("Listing this host's addresses", &errno.into()))?;
        let addresses = interfaces.filter_map(|interface| {
            let address = interface.address?;
            let v4 = address.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip()));
            v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
        });
        Ok(Rc::clone(
            &own.insert((addresses.collect(), Instant::now())).0,
        ))
    }

    /// The lookup of `host` that is under way or fresh, or else a new one.
    fn shared(&self, host: &HostName) -> Rc<Lookup> {
        let mut recent = self.recent.borrow_mut();
        if recent.len() >= MAX_REMEMBERED {
            recent.clear();
        }
        let lookup = recent.entry(host.clone()).or_default();
        if lookup.get().is_some_and(|(_, at)| at.elapsed() >= FRESH) {
            *lookup = Rc::default();
        }
        Rc::clone(lookup)
    }

    async fn look_up(&self, name: String, turns: &Arc<Semaphore>) -> io::Result<Found> {
        let turn = Arc::clone(turns).acquire_owned().await;
        if let Some(snapshot) = &self.snapshot {
            let (addresses, full) = snapshot.look_up(&name).await?;
            return Ok((
                addresses,
                HostName::parse(&full)
                    .ok()
                    .filter(|full| full.to_string() != name),
            ));
        }
        // The thread keeps its turn even when nobody waits for it any more.
        let system = spawn_blocking(move || {
            let _turn = turn;
            let found = (name, 0).to_socket_addrs()?;
            Ok((
                found.map(|address| address.ip().to_canonical()).collect(),
                None,
            ))
        });
        system.await?
    }
}
