//! A sandbox's side of the control protocol, on every system. Each connection has a thread, and a
//! sandbox that nobody talks to has none.

mod audience;
mod commands;
pub mod control_fd;
mod conversation;
mod lent;
mod questions;
mod reviews;
mod rules;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
pub use audience::{Audience, log_to};
pub use commands::{Commands, Runs};
use config_translator::settings::Settings;
use questions::Questions;
pub use rules::{Enforcer, LiveRules};
use srt_protocol::control::{Access, Claim, Connection, Description, ErrorKind, Response};
use srt_protocol::events::Reporter;
use srt_proxy::Asker;

use crate::logs::Recorder;

const MAX_CONNECTIONS: usize = 1024;
/// How long a client may leave its messages unread before it is dropped.
const PATIENCE: Duration = Duration::from_secs(30);

/// What the connections of one sandbox share.
pub struct Session {
    description: Description,
    /// As they were at the start.
    settings: Settings,
    audience: Arc<Audience>,
    questions: Questions,
    reviews: Mutex<reviews::Reviews>,
    lent: Mutex<lent::Lent>,
    /// What the owner is asked about where no rule decides.
    asks: Vec<Access>,
    backend: OnceLock<Backend>,
    connections: AtomicUsize,
}

/// What a running sandbox does for its session.
pub struct Backend {
    pub rules: LiveRules,
    /// Without them it takes no further command.
    pub commands: Option<Commands>,
    /// Has the sandbox end, and does not wait.
    pub close: Box<dyn Fn() + Send + Sync>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Session {
    pub fn new(
        mut description: Description,
        settings: &Settings,
        recorder: Recorder,
        asks: Vec<Access>,
    ) -> Arc<Self> {
        description.pid = std::process::id();
        description.started = SystemTime::UNIX_EPOCH
            .elapsed()
            .map_or(0, |time| time.as_secs());
        Arc::new(Self {
            description,
            settings: settings.clone(),
            audience: Arc::new(Audience::new(recorder)),
            questions: Questions::default(),
            reviews: Mutex::default(),
            lent: Mutex::default(),
            asks,
            backend: OnceLock::new(),
            connections: AtomicUsize::new(0),
        })
    }

    /// Comes before any connection is served.
    pub fn attach(&self, backend: Backend) {
        let _ = self.backend.set(backend);
    }

    fn backend(&self) -> Result<&Backend> {
        self.backend.get().context("the sandbox is still starting")
    }

    pub fn rules(&self) -> Result<&LiveRules> {
        Ok(&self.backend()?.rules)
    }

    pub fn reporter(&self) -> Reporter {
        let audience = Arc::clone(&self.audience);
        Arc::new(move |act| audience.record(act))
    }

    /// What asks the owner about hosts that no rule names, if the owner wants that.
    pub fn asker(self: &Arc<Self>) -> Option<Asker> {
        let session = Arc::clone(self);
        let ask: Asker = Arc::new(move |question, reply| session.ask(question, reply));
        self.asks.contains(&Access::Connect).then_some(ask)
    }

    /// Applies the network rules of `wanted`, and gives the keys that differ but cannot change.
    pub fn update(&self, wanted: Settings) -> Result<Vec<String>> {
        let fixed = self.backend()?.rules.update(wanted)?;
        self.questions.forget_refusals();
        Ok(fixed)
    }

    /// Serves the client that created the sandbox. With `is_tether` the sandbox ends when it goes,
    /// and with `answers` it gets the questions.
    pub fn serve_owner(
        self: &Arc<Self>,
        connection: Connection,
        is_tether: bool,
        answers: bool,
    ) -> io::Result<()> {
        let session = Arc::clone(self);
        let watcher = answers.then(|| self.questions.watch(connection.sender.clone(), true));
        let serve = move || {
            session.converse(connection);
            session.lose_reviewer();
            watcher
                .into_iter()
                .for_each(|key| session.questions.unwatch(key));
            if let Some(backend) = session.backend.get().filter(|_| is_tether) {
                (backend.close)();
            }
        };
        std::thread::Builder::new()
            .name("control".into())
            .spawn(serve)
            .map(drop)
    }

    /// Completes the logs of a sandbox that has ended with `status`.
    pub fn finish(&self, status: u8) {
        self.audience.finish(status);
    }
}

/// A sandbox's control socket.
pub struct Server {
    pub claim: Claim,
    pub session: Arc<Session>,
}

impl Server {
    /// Takes one connection. Call it when the descriptor is readable.
    pub fn accept(&self) {
        let Ok((socket, _)) = self.claim.listener.accept() else {
            // The proxy has taken every descriptor, and the client stays in the queue.
            return std::thread::sleep(Duration::from_millis(20));
        };
        let _ = socket.set_write_timeout(Some(PATIENCE));
        let is_workload = is_workload(&socket);
        let mut connection = Connection::new(socket);
        let sender = connection.sender.clone();
        let refuse = |message: String| {
            drop(sender.send(&Response::Error {
                kind: ErrorKind::Sandbox,
                message,
            }))
        };
        if is_workload {
            return refuse("a sandboxed process cannot control a sandbox".to_owned());
        }
        if self.session.connections.load(Ordering::Relaxed) >= MAX_CONNECTIONS {
            return refuse(format!(
                "the sandbox already has {MAX_CONNECTIONS} connections"
            ));
        }
        let session = Arc::clone(&self.session);
        let serve = move || {
            session.connections.fetch_add(1, Ordering::Relaxed);
            if conversation::greet(&mut connection).is_ok() {
                session.converse(connection);
            }
            session.connections.fetch_sub(1, Ordering::Relaxed);
        };
        if let Err(error) = std::thread::Builder::new()
            .name("control".into())
            .spawn(serve)
        {
            refuse(format!("the sandbox cannot start a thread: {error}"));
        }
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.claim.listener.as_fd()
    }
}

#[cfg(target_os = "linux")]
fn is_workload(socket: &UnixStream) -> bool {
    srt_sys::mark::is_workload(socket)
}

/// Seatbelt refuses a workload's `connect`.
#[cfg(not(target_os = "linux"))]
fn is_workload(_: &UnixStream) -> bool {
    false
}

pub use conversation::greet;
