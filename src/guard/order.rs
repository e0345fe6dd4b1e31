//! Which calls may be under way together.
//!
//! A call holds the guard's state from its first lookup to its act, and so runs alone. A
//! [plain](crate::files::Plain) one holds it only for its verdict, and is then listed here until it has acted.
//! So is any call whose act may be slow, but all others wait for that one until it has proved so.
//! An act on a file that the guard already holds, such as `chmod`, needs neither the state nor the list.

use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::path::PathBuf;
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

/// A call between its verdict and the end of its act.
pub struct Act {
    id: u64,
    since: Instant,
    /// The folder in which it acts. It stays open for as long as the act is listed.
    pub folder: RawFd,
    /// The inodes that gain or lose a name.
    inodes: [Option<u64>; 2],
    /// The paths that it changes, unless it is plain.
    pub names: Vec<PathBuf>,
}

impl Act {
    pub fn plain(id: u64, folder: RawFd, inodes: [Option<u64>; 2]) -> Self {
        Self {
            id,
            since: Instant::now(),
            folder,
            inodes,
            names: Vec::new(),
        }
    }

    pub fn is_slow(&self) -> bool {
        self.since.elapsed() >= SLOW
    }

    pub fn on_names(id: u64, folder: RawFd, names: Vec<PathBuf>) -> Self {
        Self {
            names,
            ..Self::plain(id, folder, [None; 2])
        }
    }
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
    /// The calls that wait for slow acts. Those could follow one another for ever if they overlapped.
    behind: usize,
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

    /// Otherwise a plain call has to be served alone too.
    pub fn admit_plain(&self) -> bool {
        self.behind == 0 && self.under_way.iter().all(|act| act.names.is_empty())
    }
}

/// A call's hold on the state.
pub(crate) struct Turn<'a> {
    /// There is none while it has stepped aside.
    state: Option<MutexGuard<'a, State>>,
    order: &'a Order,
    /// It may have given a name to another file, so others' lookups are void.
    has_changed: bool,
}

impl Turn<'_> {
    pub fn end(mut self, has_changed: bool) {
        self.has_changed = has_changed;
    }

    /// Waits until one of the acts that are under way has ended, while other calls go on.
    pub fn await_an_act(mut self) {
        let awaited = Vec::from_iter(self.acts.under_way.iter().map(|act| act.id));
        let is_listed = |state: &State, id| state.acts.under_way.iter().any(|act| act.id == id);
        self.acts.behind += 1;
        self.order.wake(&self);
        while !awaited.is_empty() && awaited.iter().all(|id| is_listed(&self, *id)) {
            self.state = (self.state.take()).map(|state| self.order.sleep(state, Duration::MAX));
        }
        self.acts.behind -= 1;
    }

    /// Lists `act` and lets the state go, until [`Self::resume`].
    pub fn step_aside(&mut self, act: Act) {
        self.acts.under_way.push(act);
        self.order.wake(self);
        self.state = None;
    }

    pub fn resume(&mut self, id: u64) {
        self.state = Some(self.order.after_quick_acts(Some(id)));
        self.acts.under_way.retain(|act| act.id != id);
    }
}

impl Deref for Turn<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.state.as_ref().expect("the call has resumed")
    }
}

impl DerefMut for Turn<'_> {
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("the call has resumed")
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if self.has_changed {
            self.acts.alone_at = self.order.tick();
        }
        self.order.wake(self);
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

    /// For what changes no name and no rule.
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// For a plain call's verdict.
    pub fn judging(&self) -> Turn<'_> {
        let mut state = self.state();
        while state.acts.queued > 0 {
            state = self.sleep(state, SLOW);
        }
        Turn {
            state: Some(state),
            order: self,
            has_changed: false,
        }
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
    pub fn alone(&self) -> Turn<'_> {
        Turn {
            state: Some(self.after_quick_acts(None)),
            order: self,
            has_changed: true,
        }
    }

    fn after_quick_acts(&self, own: Option<u64>) -> MutexGuard<'_, State> {
        let mut state = self.state();
        state.acts.queued += 1;
        while let Some(left) = (state.acts.under_way.iter())
            .filter(|act| Some(act.id) != own)
            .filter_map(|act| SLOW.checked_sub(act.since.elapsed()))
            .max()
        {
            state = self.sleep(state, left);
        }
        state.acts.queued -= 1;
        state
    }
}
