//! Signals, which the sidecar and init both read from a descriptor.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// What concerns the process that gets it. The rest is passed on to the workload, but for SIGCHLD.
const OWN: [Signal; 10] = [
    Signal::SIGKILL,
    Signal::SIGSTOP,
    Signal::SIGILL,
    Signal::SIGTRAP,
    Signal::SIGBUS,
    Signal::SIGFPE,
    Signal::SIGSEGV,
    Signal::SIGSYS,
    Signal::SIGPIPE,
    Signal::SIGXFSZ,
];
/// What a terminal sends to its whole foreground group.
const OF_TERMINAL: [i32; 6] = [
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
    libc::SIGWINCH,
];

/// After a fork each process reads its own signals from it.
pub struct Signals {
    source: SignalFd,
    /// The caller's mask, which the workload gets.
    inherited: SigSet,
}

impl Signals {
    pub fn hold() -> Result<Self> {
        // Ignoring it would leave no exit status to wait for.
        srt_sys::signal::reset(Signal::SIGCHLD);
        let mut held = SigSet::all();
        OWN.into_iter().for_each(|signal| held.remove(signal));
        let inherited = held.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let source = SignalFd::with_flags(&held, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK);
        Ok(Self {
            source: source.context("listening for signals")?,
            inherited,
        })
    }

    /// The numbers of those that have arrived, each with whether a terminal sent it.
    pub fn take(&self) -> impl Iterator<Item = (i32, bool)> {
        std::iter::from_fn(|| {
            let arrived = self.source.read_signal().ok()??;
            let signal = arrived.ssi_signo.cast_signed();
            Some((
                signal,
                arrived.ssi_code == libc::SI_KERNEL && OF_TERMINAL.contains(&signal),
            ))
        })
    }

    pub fn release(&self) -> Result<()> {
        Ok(self.inherited.thread_set_mask()?)
    }

    /// Lets `signal` do to this process what it did to the workload. A shell goes by that, to
    /// suspend a job or to give up a script.
    pub fn suffer(&self, signal: Signal) {
        let one = SigSet::from(signal);
        let _ = raise(signal);
        let _ = one.thread_unblock();
        let _ = one.thread_block();
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.source.as_fd()
    }
}

/// Signals that reached init by themselves. They went to the whole process group, so the workload
/// has them already when the sidecar passes them on.
#[derive(Default)]
pub struct SharedSignals(HashMap<i32, (u32, Instant)>);

impl SharedSignals {
    /// Longer than a busy machine keeps the sidecar waiting. One that was meant for init alone is
    /// then forgotten.
    const MEMORY: Duration = Duration::from_secs(3);

    pub fn note(&mut self, signal: i32) {
        // Only real-time signals queue. The sidecar may see several of any other as one.
        let earlier = if signal >= libc::SIGRTMIN() {
            self.count(signal)
        } else {
            0
        };
        self.0
            .insert(signal, (earlier.saturating_add(1), Instant::now()));
    }

    /// Whether the workload has had this one. Each note answers once.
    pub fn claim(&mut self, signal: i32) -> bool {
        let count = self.count(signal);
        self.0
            .entry(signal)
            .and_modify(|(left, _)| *left = count.saturating_sub(1));
        count > 0
    }

    fn count(&self, signal: i32) -> u32 {
        let fresh = self
            .0
            .get(&signal)
            .filter(|(_, at)| at.elapsed() < Self::MEMORY);
        fresh.map_or(0, |(count, _)| *count)
    }
}
