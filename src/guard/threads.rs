//! Serving a listener from threads of its own: one for each core while several callers keep it busy, and
//! one more for each call that is slow.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFlags, eventfd};
use rustix::process::{Resource, getrlimit};
use rustix::thread::UnshareFlags;
use srt_sys::seccomp::Notification;

use crate::order::{Order, SLOW};
use crate::request::Word;
use crate::worker::Worker;
use crate::{Source, State, lock, parked};

/// For load. Judging is serial, and up to a third of a call.
const MAX_BUSY: usize = 8;
/// With those that wait for a slow call.
const MAX_THREADS: usize = 128;
/// The load is taken over this many calls. It is high if they come within [`IDLE`].
const WINDOW: u32 = 256;
/// More than a workload can make the guard hold, so that no thread takes the last from another's scan.
const MIN_DESCRIPTORS: u64 = 4 * parked::MAX as u64;
const IDLE: Duration = Duration::from_millis(200);

/// What the guard's threads have in common.
pub struct Shared {
    pub order: Order,
    /// Has the first thread look at the state again. There is none where threads cannot be used.
    nudge: OnceLock<Option<OwnedFd>>,
    running: AtomicUsize,
}

/// The threads of one listener.
#[derive(Default)]
pub struct Pool {
    /// Held by the one thread that waits for a call, since a receive that finds nothing would never return.
    load: Mutex<Load>,
    running: AtomicUsize,
    /// Those that are not serving a call.
    free: AtomicUsize,
}

#[derive(Default)]
struct Load {
    caller: u32,
    calls: u32,
    changes: u32,
    window_began: Option<Instant>,
    latest: Option<Instant>,
    /// How many threads the last window called for.
    wanted: usize,
}

impl Load {
    /// Says whether a window has ended.
    fn note(&mut self, caller: u32) -> bool {
        let now = *self.latest.insert(Instant::now());
        let began = *self.window_began.get_or_insert(now);
        self.changes += u32::from(std::mem::replace(&mut self.caller, caller) != caller);
        self.calls += 1;
        if self.calls < WINDOW {
            return false;
        }
        self.wanted = match self.changes >= WINDOW / 8 {
            true => cores(),
            false => usize::from(now - began < IDLE),
        };
        (self.calls, self.changes, self.window_began) = (0, 0, None);
        true
    }
}

fn cores() -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    *CORES.get_or_init(|| {
        std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MAX_BUSY)
    })
}

impl Pool {
    pub fn running(&self) -> usize {
        self.running.load(Ordering::SeqCst)
    }

    /// Whether its threads take the listener's calls. If all are held up, the first thread has to look.
    pub fn is_serving(&self) -> bool {
        let has_just_received = || {
            let latest = self.load.try_lock().map(|load| load.latest);
            latest.map_or(true, |at| at.is_some_and(|at| at.elapsed() < SLOW))
        };
        self.free.load(Ordering::SeqCst) > 0 || (self.running() > 0 && has_just_received())
    }
}

impl Shared {
    pub fn new(state: State) -> Self {
        Self {
            order: Order::new(state),
            nudge: OnceLock::new(),
            running: AtomicUsize::new(0),
        }
    }

    pub fn waker(&self) -> Option<&OwnedFd> {
        self.nudge.get()?.as_ref()
    }

    pub fn nudge(&self) {
        if let Some(waker) = self.waker() {
            let _ = rustix::io::write(waker, &1_u64.to_ne_bytes());
        }
    }

    /// Whether there are other threads than the first.
    pub fn has_threads(&self) -> bool {
        self.running.load(Ordering::SeqCst) > 0
    }

    /// The first thread's turn, when `source` has a call and all its threads are held up.
    pub fn relieve(self: &Arc<Self>, source: &Arc<Source>, worker: &Worker) {
        if !self.add_thread(source, worker)
            && let Ok(mut load) = source.pool.load.try_lock()
        {
            // It is tried again once that is no longer recent.
            load.latest = Some(Instant::now());
        }
    }

    /// The same when it has had no threads since before it was polled.
    pub fn take_call(self: &Arc<Self>, source: &Arc<Source>, worker: &Worker) {
        let pool = &source.pool;
        if worker.has_remote_mounts && self.add_thread(source, worker) {
            return;
        }
        // It fails if a signal has ended the call in the meantime.
        let Ok(notification) = source.listener.receive() else {
            return;
        };
        worker.serve(self, source, notification);
        let mut load = lock(&pool.load);
        if load.note(notification.thread) && load.wanted > 0 {
            self.add_thread(source, worker);
        }
    }

    fn can_use_threads(&self, source: &Source, worker: &Worker) -> bool {
        let waker = || {
            let limit = getrlimit(Resource::Nofile).current;
            let is_safe =
                worker.may_use_threads && limit.is_none_or(|limit| limit >= MIN_DESCRIPTORS);
            is_safe.then(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok())?
        };
        !source.can_lose_results() && self.nudge.get_or_init(waker).is_some()
    }

    fn add_thread(self: &Arc<Self>, source: &Arc<Source>, like: &Worker) -> bool {
        self.spawn(source, like, Self::work)
    }

    /// Serves a call that the owner has answered on a thread of its own, if there can be one.
    pub fn serve_aside(
        self: &Arc<Self>,
        source: &Arc<Source>,
        like: &Worker,
        (notification, word): (Notification, Word),
    ) -> bool {
        self.spawn(source, like, move |shared, source, _| {
            source.pool.free.fetch_sub(1, Ordering::SeqCst);
            Worker::serve_alone(shared, source, notification, &word, true);
            source.pool.free.fetch_add(1, Ordering::SeqCst);
        })
    }

    fn spawn(
        self: &Arc<Self>,
        source: &Arc<Source>,
        like: &Worker,
        job: impl FnOnce(&Arc<Self>, &Arc<Source>, &Worker) + Send + 'static,
    ) -> bool {
        let has_room = self.running.load(Ordering::SeqCst) < MAX_THREADS;
        let worker = (has_room && self.can_use_threads(source, like)).then(|| like.try_clone());
        let Some(Ok(worker)) = worker else {
            return false;
        };
        let counts = [&source.pool.free, &source.pool.running, &self.running];
        counts
            .iter()
            .for_each(|count| _ = count.fetch_add(1, Ordering::SeqCst));
        let (shared, own, inherited) = (
            Arc::clone(self),
            Arc::clone(source),
            like.identities.assumed(),
        );
        let (report, readiness) = std::sync::mpsc::sync_channel(1);
        let work = move || {
            worker.identities.inherit(inherited);
            // The umask would be every thread's.
            let has_own_umask = srt_sys::process::unshare(UnshareFlags::FS).is_ok();
            let _ = report.send(has_own_umask);
            if has_own_umask {
                job(&shared, &own, &worker);
            }
            shared.retire(&own.pool);
        };
        let started = std::thread::Builder::new().spawn(work);
        started.inspect_err(|_| self.retire(&source.pool)).is_ok() && readiness.recv() == Ok(true)
    }

    fn retire(&self, pool: &Pool) {
        for count in [&pool.free, &pool.running, &self.running] {
            count.fetch_sub(1, Ordering::SeqCst);
        }
        self.nudge();
    }

    /// Serves until there is no more need of this thread.
    fn work(self: &Arc<Self>, source: &Arc<Source>, worker: &Worker) {
        let pool = &source.pool;
        loop {
            let mut load = lock(&pool.load);
            let is_spare = pool.free.load(Ordering::SeqCst) > load.wanted.max(1);
            let until = Some(Instant::now() + IDLE);
            let has_call = || {
                let events = srt_sys::poll::wait([source.listener.as_fd()], until);
                events.is_ok_and(|events| events[0].contains(PollFlags::IN))
            };
            if is_spare {
                return;
            }
            if !has_call() {
                load.wanted = 0;
                return;
            }
            let Ok(notification) = source.listener.receive() else {
                continue;
            };
            let is_short = load.note(notification.thread) && pool.running() < load.wanted;
            pool.free.fetch_sub(1, Ordering::SeqCst);
            drop(load);
            if is_short {
                self.add_thread(source, worker);
            }
            worker.serve(self, source, notification);
            pool.free.fetch_add(1, Ordering::SeqCst);
        }
    }
}
