//! The guard: it judges each call that could change a file or open a connection, and performs the
//! allowed ones itself.
//!
//! Nothing that the workload does can come between a verdict and its act: `order.rs` says which calls
//! overlap. A call that would block is parked and tried again.

#![cfg(target_os = "linux")]

mod caller;
mod calls;
mod domain;
mod files;
mod filter;
mod identity;
mod lookup;
pub mod nested;
mod order;
mod parked;
mod processes;
mod procfs;
mod replies;
mod request;
pub mod sockets;
mod threads;
mod worker;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use config_translator::policy::files::{FilePolicy, PathChange};
use domain::Domain;
pub use domain::{Setup, Watch};
pub use files::{Recording, held};
pub use filter::{Calls, filter};
pub use identity::GUARDS_OWN;
use identity::Identities;
use nested::Nest;
use parked::Parked;
use procfs::Procfs;
use replies::Source;
use request::Word;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use srt_protocol::relay::ToGuard;
use threads::Shared;
use worker::Worker;

/// Serves the notifications of any number of filters.
pub struct Guard {
    listeners: Vec<Arc<Source>>,
    shared: Arc<Shared>,
    /// Made for the first call.
    worker: Option<Worker>,
}

/// How many descriptors a cache may keep, if the guard's limit is not so low that calls would lack them.
fn cache_size(usual: usize) -> usize {
    static IS_LOW: LazyLock<bool> =
        LazyLock::new(|| (getrlimit(Resource::Nofile).current).is_some_and(|limit| limit < 256));
    if *IS_LOW { 1 } else { usual }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What outlives one call.
struct State {
    parked: Vec<Parked>,
    acts: order::Acts,
    calls: Calls,
    procfs: Procfs,
    identities: Identities,
    nest: Nest,
    files: files::FileState,
    sockets: sockets::SocketState,
    /// How many have been put to the owner.
    questions: u64,
    recording: Option<Recording>,
    /// In audit mode, the rules whose refusals are only reported.
    audited: Option<FilePolicy>,
}

impl Guard {
    /// For a process that has the workload's namespaces and root, and that is neither under its
    /// Landlock rules nor under [`filter`].
    pub fn new(setup: Setup, calls: Calls) -> Result<Self> {
        let state = State {
            parked: Vec::new(),
            acts: order::Acts::default(),
            calls,
            procfs: Procfs::open().context("opening /proc for the guard")?,
            identities: Identities::own(calls.starts_as_one_user),
            nest: Nest::new(Domain::new(setup, calls.shares_namespaces)),
            files: files::FileState::new(),
            sockets: sockets::SocketState::default(),
            questions: 0,
            recording: None,
            audited: None,
        };
        Ok(Self {
            listeners: Vec::new(),
            shared: Arc::new(Shared::new(state)),
            worker: None,
        })
    }

    /// Serves one more listener of [`filter`], whose acts are reported as those of `command`.
    pub fn adopt(&mut self, listener: OwnedFd, command: u32) {
        self.listeners
            .push(Arc::new(Source::new(listener, command)));
    }

    /// Takes the owner's answer to a question, and judges its call again.
    pub fn answer(&mut self, id: u64, is_allowed: bool) {
        let order = &self.shared.order;
        let taken = (order.state().parked.iter_mut()).find_map(|parked| parked.take_asking(id));
        let Some((source, mut asking)) = taken else {
            return;
        };
        asking.approved.extend(is_allowed.then_some(asking.path));
        let word = Word {
            approved: asking.approved,
            is_refused: !is_allowed,
        };
        let call = (asking.notification, word);
        let remote = (self.worker.as_ref()).filter(|worker| worker.has_remote_mounts);
        if !remote.is_some_and(|worker| self.shared.serve_aside(&source, worker, call.clone())) {
            Worker::serve_alone(&self.shared, &source, call.0, &call.1, false);
        }
        order.state().identities.restore();
    }

    /// Reports each allowed change that `files` would refuse. Call it before serving.
    pub fn audit(&mut self, files: FilePolicy) {
        self.shared.order.state().audited = Some(files);
    }

    /// Keeps the old state of what changes. Call it before serving.
    pub fn record(&mut self, recording: Recording) {
        self.shared.order.state().recording = Some(recording);
    }

    /// Runs `act`, if there is a recording.
    pub fn with_recording<T>(&mut self, act: impl FnOnce(&mut Recording) -> T) -> Option<T> {
        self.shared.order.state().recording.as_mut().map(act)
    }

    /// No call is judged after this.
    pub fn finish(&mut self) -> (Option<Recording>, Option<held::Keeper>) {
        let mut state = self.shared.order.alone();
        let rest = (state.recording.take(), state.files.keeper.take());
        std::mem::forget(state);
        rest
    }

    /// Applies a grant or a revocation. The first `ceiling` layers are not widened.
    pub fn change(&mut self, change: &PathChange, ceiling: usize) -> Result<PathChange> {
        let mut state = self.shared.order.alone();
        let change = state
            .nest
            .change(change, ceiling)
            .map_err(anyhow::Error::msg)?;
        state.files.keeper.iter_mut().for_each(held::Keeper::show);
        state.files.take_root();
        Ok(change)
    }

    /// Serves until one of `wake` is readable or closed. It fails if the proxy is gone.
    pub fn serve(&mut self, wake: &[BorrowedFd<'_>]) -> Result<()> {
        loop {
            let unserved = (self.listeners.iter()).filter(|source| !source.pool.is_serving());
            let sources =
                Vec::from_iter(unserved.map(|source| (Arc::clone(source), source.pool.running())));
            // Their threads may come to be held up.
            let check =
                (sources.len() < self.listeners.len()).then(|| Instant::now() + order::SLOW);
            let (domains, others, patience) = self.shared.order.state().awaited(check);
            let all = (wake.iter().copied())
                .chain(sources.iter().map(|(source, _)| source.listener.as_fd()))
                .chain(domains.iter().map(|domain| domain.proxy.as_fd()))
                .chain(others.iter().map(|other| other.as_fd()))
                .chain(self.shared.waker().map(AsFd::as_fd));
            let mut polled =
                Vec::from_iter(all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            match poll(&mut polled, patience.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno).context("waiting for the workload's calls"),
            }
            let ready = Vec::from_iter(polled.iter().map(PollFd::revents));
            let (woken, rest) = ready.split_at(wake.len());
            let (notified, rest) = rest.split_at(sources.len());
            let (addressed, rest) = rest.split_at(domains.len());

            if rest.iter().any(|events| !events.is_empty()) {
                self.shared
                    .waker()
                    .inspect(|waker| _ = rustix::io::read(waker, &mut [0; 8]));
                self.shared.order.alone().take_news()?;
            }
            for ((source, threads), events) in sources.iter().zip(notified) {
                self.take_call(source, *threads, *events)?;
            }
            let state = &mut *self.shared.order.state();
            for (domain, _) in domains
                .iter()
                .zip(addressed)
                .filter(|(_, events)| !events.is_empty())
            {
                state.take_message(domain)?;
            }
            state.recording.iter_mut().for_each(Recording::tend);
            let mut parked = std::mem::take(&mut state.parked);
            parked.retain_mut(|parked| parked.try_again(state));
            state.parked = parked;
            if woken.iter().any(|events| !events.is_empty()) {
                state.identities.restore();
                return Ok(());
            }
        }
    }

    /// `source` had so many `threads` before it was polled.
    fn take_call(&mut self, source: &Arc<Source>, threads: usize, events: PollFlags) -> Result<()> {
        if events.contains(PollFlags::IN) {
            let worker = match &mut self.worker {
                Some(worker) => worker,
                none => none.insert(Worker::new(&self.shared.order.state())?),
            };
            match threads {
                0 => self.shared.take_call(source, worker),
                _ => self.shared.relieve(source, worker),
            }
        } else if events.contains(PollFlags::HUP) {
            // ERR says only that a signal came while the kernel waited for the filter's lock.
            self.listeners.retain(|other| !Arc::ptr_eq(source, other));
            self.shared.order.state().identities.restore();
            self.with_recording(|recording| recording.note_gone(source.command));
        }
        Ok(())
    }
}

/// A descriptor that can be polled while the state is not locked.
type Waker = Arc<dyn AsFd>;

impl State {
    /// The sandboxes whose proxies may speak, what else may, and how long the guard may sleep.
    fn awaited(
        &self,
        check: Option<Instant>,
    ) -> (
        Vec<Arc<Domain>>,
        Vec<Waker>,
        Option<rustix::event::Timespec>,
    ) {
        let recording = self.recording.as_ref();
        let others = (self.files.keeper.iter().map(held::Keeper::waker))
            .chain(recording.and_then(Recording::waker))
            .chain(self.sockets.notices.wakers());
        (
            self.nest.iter().cloned().collect(),
            others.collect(),
            parked::patience(
                &self.parked,
                recording
                    .and_then(Recording::due)
                    .into_iter()
                    .chain(check)
                    .min(),
            ),
        )
    }

    fn take_news(&mut self) -> Result<()> {
        // Another thread may have taken what it said.
        if let Some(keeper) = self
            .files
            .keeper
            .as_mut()
            .filter(|keeper| srt_sys::poll::is_ready(keeper.waker()))
        {
            keeper.hear()?;
            self.files.take_root();
        }
        self.sockets.notices.pass_on();
        if let Some(recording) = &mut self.recording {
            self.identities.restore();
            recording.take_closings(&[]);
        }
        Ok(())
    }

    fn take_message(&mut self, domain: &Domain) -> Result<()> {
        match domain.proxy.receive() {
            Ok(Some((ToGuard::Answer { ticket, errno }, _))) => {
                // A nested sandbox names its own relay, which must be one that it could reach anyway.
                let listening = &self.sockets.listening;
                let is_astray = |parent: &Arc<Domain>| {
                    !domain
                        .relay
                        .iter()
                        .all(|relay| listening.is_inside(parent, *relay))
                };
                let errno = if domain.parent.as_ref().is_some_and(is_astray) {
                    libc::EACCES
                } else {
                    errno
                };
                for parked in &mut self.parked {
                    parked.hear(domain, &ticket, errno);
                }
            }
            Ok(Some((ToGuard::WantSocket { ipv6 }, _))) => sockets::lend(domain, ipv6),
            Ok(None) | Err(_) => {
                ensure!(domain.parent.is_some(), "the proxy is gone");
                self.nest.close(domain);
                self.parked.retain(|parked| parked.is_in(&self.nest));
            }
        }
        Ok(())
    }
}
