//! Serving a listener from several threads, for as long as several callers keep it busy.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockWriteGuard};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFlags, eventfd};
use rustix::process::{Resource, getrlimit};
use rustix::thread::UnshareFlags;
use srt_sys::seccomp::Notification;

use crate::files::Plain;
use crate::identity::Identities;
use crate::procfs::Procfs;
use crate::request::{Request, Word};
use crate::{Source, State, lock, parked};

/// Judging is serial, and about a fifth of a call.
const MAX_THREADS: usize = 8;
/// The load is taken over this many calls. It is high if the caller changes in an eighth of them.
const WINDOW: u32 = 256;
/// More than a workload can make the guard hold, so that no thread takes the last from another's scan.
const MIN_DESCRIPTORS: u64 = 4 * parked::MAX as u64;
const IDLE: Duration = Duration::from_millis(200);

/// What the guard's threads have in common.
pub struct Shared {
    /// [Plain](Plain) calls read it from the first lookup to the reply. All else writes it, and so runs alone.
    state: RwLock<Mutex<State>>,
    /// Has the first thread look at the state again.
    nudge: OnceLock<OwnedFd>,
    running: AtomicUsize,
}

/// The state, while no other call is under way.
pub struct Alone<'a>(RwLockWriteGuard<'a, Mutex<State>>);

impl Alone<'_> {
    pub fn state(&mut self) -> &mut State {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// How much one listener's callers overlap.
#[derive(Default)]
pub struct Load {
    caller: u32,
    calls: u32,
    changes: u32,
    is_high: bool,
}

impl Load {
    fn note(&mut self, caller: u32) -> bool {
        self.changes += u32::from(std::mem::replace(&mut self.caller, caller) != caller);
        self.calls += 1;
        let is_due = self.calls == WINDOW;
        if is_due {
            self.is_high = self.changes >= WINDOW / 8;
            (self.calls, self.changes) = (0, 0);
        }
        is_due && self.is_high
    }
}

/// What one thread needs for plain calls.
pub struct Worker {
    procfs: Procfs,
    identities: Identities,
}

impl Worker {
    /// There is none where each change has to be recorded or reported in order.
    pub fn new(state: &State) -> Option<Self> {
        let is_possible = state.recording.is_none()
            && state.audited.is_none()
            && !(state.identities.vary() && state.calls.user_namespaces);
        Some(Self {
            procfs: is_possible.then(|| state.procfs.try_clone().ok())??,
            identities: state.identities.clone(),
        })
    }
}

impl Shared {
    pub fn new(state: State) -> Self {
        Self {
            state: RwLock::new(Mutex::new(state)),
            nudge: OnceLock::new(),
            running: AtomicUsize::new(0),
        }
    }

    pub fn alone(&self) -> Alone<'_> {
        Alone(self.state.write().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn waker(&self) -> Option<&OwnedFd> {
        self.nudge.get()
    }

    fn nudge(&self) {
        self.waker()
            .inspect(|waker| _ = rustix::io::write(waker, &1_u64.to_ne_bytes()));
    }

    /// Whether other threads serve a listener, which the first must then leave alone.
    pub fn is_busy(&self) -> bool {
        self.running.load(Ordering::Acquire) > 0
    }

    /// Serves one call, and says whether it was a plain one.
    fn serve(
        &self,
        source: &Arc<Source>,
        notification: Notification,
        worker: Option<&Worker>,
    ) -> bool {
        let is_served = worker
            .filter(|_| !source.can_lose_results())
            .and_then(|worker| {
                let state = self.state.read().unwrap_or_else(PoisonError::into_inner);
                Plain::serve(
                    &state,
                    source,
                    &notification,
                    (&worker.procfs, &worker.identities),
                )
                .map(|reply| source.send(notification.id, reply))
            });
        if is_served.is_some() {
            return true;
        }
        let mut alone = self.alone();
        let state = alone.state();
        let awaited = |state: &State| (state.parked.len(), state.nest.newest);
        let (before, has_room) = (awaited(state), state.parked.len() < parked::MAX);
        let parked = Request::serve(source, notification, Word::default(), state, has_room);
        state.parked.extend(parked);
        if self.is_busy() && awaited(state) != before {
            self.nudge();
        }
        false
    }

    /// The first thread's turn. Says whether it has handed the listener to others.
    pub fn take_call(self: &Arc<Self>, source: &Arc<Source>, worker: Option<&Worker>) -> bool {
        // It fails if a signal has ended the call in the meantime.
        let Ok(notification) = source.listener.receive() else {
            return false;
        };
        self.serve(source, notification, worker)
            && !self.is_busy()
            && lock(&source.load).note(notification.thread)
            && self.start(source)
    }

    fn start(self: &Arc<Self>, source: &Arc<Source>) -> bool {
        let count = std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MAX_THREADS);
        let mut alone = self.alone();
        let state = alone.state();
        if let (None, Ok(waker)) = (
            self.waker(),
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK),
        ) {
            let _ = self.nudge.set(waker);
        }
        let has_descriptors = getrlimit(Resource::Nofile)
            .current
            .is_none_or(|limit| limit >= MIN_DESCRIPTORS);
        // In an outer `/proc` the threads could not be told from the workload's.
        let is_safe = state.calls.may_use_threads && has_descriptors && !state.procfs.foreign;
        if count == 1 || !is_safe || self.waker().is_none() {
            return false;
        }
        for worker in (0..count).filter_map(|_| Worker::new(state)) {
            let (shared, source, inherited) = (
                Arc::clone(self),
                Arc::clone(source),
                state.identities.assumed(),
            );
            self.running.fetch_add(1, Ordering::AcqRel);
            let work = move || {
                worker.identities.inherit(inherited);
                // The umask would be every thread's.
                if srt_sys::process::unshare(UnshareFlags::FS).is_ok() {
                    while let Some(notification) = next_call(&source) {
                        shared.serve(&source, notification, Some(&worker));
                    }
                }
                shared.running.fetch_sub(1, Ordering::AcqRel);
                shared.nudge();
            };
            if std::thread::Builder::new().spawn(work).is_err() {
                self.running.fetch_sub(1, Ordering::AcqRel);
            }
        }
        true
    }
}

/// One thread waits at a time, since a receive that finds nothing would never return.
fn next_call(source: &Source) -> Option<Notification> {
    let mut load = lock(&source.load);
    while load.is_high {
        let events = srt_sys::poll::wait([source.listener.as_fd()], Some(Instant::now() + IDLE));
        load.is_high = events.is_ok_and(|events| events[0].contains(PollFlags::IN));
        if let Some(Ok(notification)) = load.is_high.then(|| source.listener.receive()) {
            load.note(notification.thread);
            return Some(notification);
        }
    }
    None
}
