//! The proxy sidecar: the only way out of the sandbox's network namespace.
//!
//! A connection comes in by one of the [`listeners`], as HTTP, SOCKS5 or plain TCP. Whichever it is,
//! [`client::Client::admit`] decides, [`upstream`] resolves, vets and dials, and [`tunnel`] or
//! [`http`] carries the bytes for as long as the [`permit`] holds. All of it runs on one thread.

mod client;
pub mod credentials;
pub mod decider;
pub mod dns;
mod failure;
mod gate;
pub mod http;
mod limits;
pub mod listeners;
pub mod name_files;
mod permit;
mod publish;
mod relay;
mod review;
mod rules;
mod serve;
pub mod socks;
pub mod ssh_agent;
mod stdio;
mod stream;
#[cfg(test)]
mod tests;
mod tls;
pub mod tunnel;
mod upstream;

use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use config_translator::policy::network::{NetworkPolicy, Parents};
use listeners::Listeners;
pub use publish::publish;
pub use review::Reviewer;
pub use rules::Rules;
use serve::Entrance;
use srt_protocol::control::Question;
use srt_protocol::events::Reporter;
pub use stdio::connect_stdio;
use tokio::sync::mpsc;
pub use upstream::NameFiles;

use crate::credentials::Secrets;

/// Puts a question to the sandbox's owner. It never blocks, and the answer goes to the closure.
pub type Asker = Arc<dyn Fn(Question, Box<dyn FnOnce(bool) + Send>) + Send + Sync>;

/// How the proxy reaches the network.
#[derive(Default)]
pub struct Options {
    /// The parent proxies that the caller's variables name.
    pub parents: Parents,
    /// What to resolve names with, in place of the system's resolver.
    pub names: Option<NameFiles>,
    /// Decides on hosts that no rule names.
    pub ask: Option<Asker>,
    /// Without one, a request that a rule leaves to the owner is refused.
    pub reviewer: Option<Arc<dyn Reviewer>>,
}

/// The proxy of one sandbox, or of one pod. It has no thread until it is woken.
pub struct Proxy {
    rules: Rules,
    publisher: Publisher,
    arrivals: Option<mpsc::UnboundedReceiver<listeners::Published>>,
    state: State,
}

/// Hands a proxy more published ports, from any thread.
#[derive(Clone)]
pub struct Publisher(mpsc::UnboundedSender<listeners::Published>);

impl Publisher {
    pub fn add(&self, ports: Vec<listeners::Published>) {
        // If the proxy is gone, they close here.
        ports.into_iter().for_each(|port| drop(self.0.send(port)));
    }
}

enum State {
    Asleep(Box<Options>, Vec<Entrance>),
    Awake(mpsc::UnboundedSender<Entrance>, JoinHandle<()>),
}

impl Proxy {
    pub fn new(policy: NetworkPolicy, options: Options) -> Self {
        let (publisher, arrivals) = mpsc::unbounded_channel();
        Self {
            rules: Rules::new(policy),
            publisher: Publisher(publisher),
            arrivals: Some(arrivals),
            state: State::Asleep(Box::new(options), Vec::new()),
        }
    }

    /// Serves one more workload. What comes through `listeners` is reported to `reporter` and may use
    /// `secrets`.
    pub fn serve(&mut self, listeners: Listeners, reporter: Reporter, secrets: Secrets) {
        let entrance = Entrance {
            listeners,
            reporter,
            secrets,
        };
        match &mut self.state {
            State::Asleep(_, waiting) => waiting.push(entrance),
            // If the thread is gone, the listeners close here.
            State::Awake(entrances, _) => drop(entrances.send(entrance)),
        }
    }

    /// The descriptors that call for [`Self::wake`] when one of them is readable.
    pub fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        match &self.state {
            State::Asleep(_, waiting) => waiting.iter().flat_map(|e| e.listeners.fds()).collect(),
            State::Awake(..) => Vec::new(),
        }
    }

    /// Starts the thread, unless it runs. After a failure the listeners are closed.
    pub fn wake(&mut self) -> io::Result<()> {
        let State::Asleep(options, waiting) = &mut self.state else {
            return Ok(());
        };
        let (options, waiting) = (std::mem::take(&mut **options), std::mem::take(waiting));
        let (entrances, arriving) = mpsc::unbounded_channel();
        waiting.into_iter().for_each(|e| drop(entrances.send(e)));
        let (runtime, rules) = (serve::runtime()?, self.rules.watch());
        let ports = self.arrivals.take();
        let run = move || serve::run(runtime, rules, options, arriving, ports);
        let thread = thread::Builder::new().name("proxy".into()).spawn(run)?;
        self.state = State::Awake(entrances, thread);
        Ok(())
    }

    /// Ports that are added to a proxy that sleeps wait until it is woken.
    pub fn publisher(&self) -> Publisher {
        self.publisher.clone()
    }

    pub fn rules(&self) -> Rules {
        self.rules.clone()
    }

    /// Sends on what the workload wrote before it ended, then closes and reports each connection.
    pub fn finish(self) {
        if let State::Awake(entrances, thread) = self.state {
            drop(entrances);
            let _ = thread.join();
        }
    }
}

/// What the proxy may need to read: the resolver's files and libraries, and the trust store.
pub fn readable_paths() -> Vec<PathBuf> {
    let resolver = [
        "/etc/gai.conf",
        "/etc/host.conf",
        "/etc/hosts",
        "/etc/ld.so.cache",
        "/etc/nsswitch.conf",
        "/etc/resolv.conf",
        // resolv.conf is often a link into one of these, where it is replaced as networks change.
        "/mnt/wsl",
        "/run/NetworkManager",
        "/run/resolvconf",
        "/run/systemd/resolve",
        "/lib",
        "/lib64",
        "/nix/store",
        "/usr",
    ];
    let resolver = resolver.into_iter().map(PathBuf::from);
    resolver.chain(credentials::host_trust_paths()).collect()
}
