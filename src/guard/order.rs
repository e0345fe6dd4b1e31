//! Which calls may be under way together.
//!
//! A call holds the guard's state from its first lookup to its act, and so runs alone. A
//! [plain](crate::files::Plain) one holds it only for its verdict, and is then listed here until it has acted.

use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::{State, lock};

/// An act that has lasted this long is slow, and holds up only the calls that it could race.
pub const SLOW: Duration = Duration::from_millis(20);
const STRIPES: usize = 1024;

/// The guard's state, and the turns that its threads take with it.
pub struct Order {
    state: Mutex<State>,
    /// An act has ended, or a call that waited to run alone has.
    changed: Condvar,
    /// Counts the calls and acts that have ended.
    clock: AtomicU64,
}

/// A time on the [`Order`]'s clock, from before a call's first lookup.
#[derive(Clone, Copy)]
pub struct Moment(u64);

/// A plain call between its verdict and the end of its act.
pub struct Act {
    id: u64,
    since: Instant,
    /// The folder in which it acts. It stays open for as long as the act is listed.
    pub folder: RawFd,
    /// The inodes that gain or lose a name.
    inodes: [Option<u64>; 2],
}

/// The acts that are under way, and when others ended.
#[derive(Default)]
pub struct Acts {
    pub under_way: Vec<Act>,
    /// When a call last ran alone.
    alone_at: u64,
    /// When an inode of each stripe last gained or lost a name.
    renamed_at: Vec<u64>,
    /// The calls that wait for quick acts to end. No other begins meanwhile.
    queued: usize,
    /// The threads that wait for [`Order::changed`].
    sleeping: usize,
}

fn stripe(inode: u64) -> usize {
    usize::try_from(inode % STRIPES as u64).unwrap_or(0)
}

impl Acts {
    /// Whether what a plain call has looked up since `moment` still holds, for its `inodes` too.
    pub fn are_unchanged(&self, Moment(moment): Moment, inodes: [Option<u64>; 2]) -> bool {
        let is_still = |inode: u64| {
            self.renamed_at
                .get(stripe(inode))
                .is_none_or(|at| *at <= moment)
                && !(self.under_way.iter()).any(|act| act.inodes.contains(&Some(inode)))
        };
        self.alone_at <= moment && inodes.into_iter().flatten().all(is_still)
    }

    pub fn begin(&mut self, id: u64, folder: RawFd, inodes: [Option<u64>; 2]) {
        self.under_way.push(Act {
            id,
            since: Instant::now(),
            folder,
            inodes,
        });
    }
}

/// The state, while no act is under way but slow ones.
pub(crate) struct Alone<'a> {
    state: MutexGuard<'a, State>,
    order: &'a Order,
    has_changed: bool,
}

impl Alone<'_> {
    /// Ends a call that has given no name to another file, so that others' lookups stand.
    pub fn leave_unchanged(mut self) {
        self.has_changed = false;
    }
}

impl Deref for Alone<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Alone<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Alone<'_> {
    fn drop(&mut self) {
        if self.has_changed {
            self.state.acts.alone_at = self.order.tick();
        }
        self.order.wake(&self.state);
    }
}

impl Order {
    pub fn new(state: State) -> Self {
        Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
            clock: AtomicU64::new(0),
        }
    }

    pub fn now(&self) -> Moment {
        Moment(self.clock.load(Ordering::SeqCst))
    }

    fn tick(&self) -> u64 {
        self.clock.fetch_add(1, Ordering::SeqCst) + 1
    }

    fn wake(&self, state: &State) {
        if state.acts.sleeping > 0 {
            self.changed.notify_all();
        }
    }

    fn sleep<'a>(&self, mut state: MutexGuard<'a, State>, most: Duration) -> MutexGuard<'a, State> {
        state.acts.sleeping += 1;
        let woken = self.changed.wait_timeout(state, most);
        let (mut state, _) = woken.unwrap_or_else(PoisonError::into_inner);
        state.acts.sleeping -= 1;
        state
    }

    /// For what changes no file and no rule.
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// For a plain call's verdict.
    pub fn judging(&self) -> MutexGuard<'_, State> {
        let mut state = self.state();
        while state.acts.queued > 0 {
            state = self.sleep(state, SLOW);
        }
        state
    }

    /// Takes the act of call `id` off the list, and gives the state for what it has to note.
    pub fn end(&self, id: u64) -> MutexGuard<'_, State> {
        let mut state = self.state();
        let acts = &mut state.acts;
        if let Some(at) = acts.under_way.iter().position(|act| act.id == id) {
            for inode in acts.under_way.swap_remove(at).inodes.into_iter().flatten() {
                acts.renamed_at.resize(STRIPES, 0);
                acts.renamed_at[stripe(inode)] = self.tick();
            }
        }
        self.wake(&state);
        state
    }

    /// Waits for the acts that are not slow.
    pub fn alone(&self) -> Alone<'_> {
        let mut state = self.state();
        state.acts.queued += 1;
        while let Some(left) = (state.acts.under_way.iter())
            .filter_map(|act| SLOW.checked_sub(act.since.elapsed()))
            .max()
        {
            state = self.sleep(state, left);
        }
        state.acts.queued -= 1;
        Alone {
            state,
            order: self,
            has_changed: true,
        }
    }

    /// Waits for the slow acts, while other calls go on.
    pub fn await_slow_acts(&self) {
        let mut state = self.state();
        while (state.acts.under_way.iter()).any(|act| act.since.elapsed() >= SLOW) {
            state = self.sleep(state, Duration::MAX);
        }
    }
}
