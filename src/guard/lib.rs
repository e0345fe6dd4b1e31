//! The guard: it judges each call that could change a file or open a connection, and performs the
//! allowed ones itself.
//!
//! It has one thread, so nothing that the workload does can come between a verdict and its act. A
//! call that would block is parked and tried again.

#![cfg(target_os = "linux")]

mod caller;
mod calls;
mod domain;
mod files;
mod filter;
mod identity;
mod lookup;
pub mod nested;
mod parked;
mod processes;
mod procfs;
mod replies;
mod request;
pub mod sockets;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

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
use request::{Request, Word};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use srt_protocol::relay::ToGuard;

/// Serves the notifications of any number of filters.
pub struct Guard {
    listeners: Vec<Rc<Source>>,
    parked: Vec<Parked>,
    state: State,
}

/// What outlives one call.
struct State {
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
            calls,
            procfs: Procfs::open().context("opening /proc for the guard")?,
            identities: Identities::own(),
            nest: Nest::new(Domain::new(setup, calls.shares_namespaces)),
            files: files::FileState::new(),
            sockets: sockets::SocketState::default(),
            questions: 0,
            recording: None,
            audited: None,
        };
        Ok(Self {
            listeners: Vec::new(),
            parked: Vec::new(),
            state,
        })
    }

    /// Serves one more listener of [`filter`], whose acts are reported as those of `command`.
    pub fn adopt(&mut self, listener: OwnedFd, command: u32) {
        self.listeners.push(Rc::new(Source::new(listener, command)));
    }

    /// Takes the owner's answer to a question, and judges its call again.
    pub fn answer(&mut self, id: u64, is_allowed: bool) {
        let Some((source, mut asking)) = self
            .parked
            .iter_mut()
            .find_map(|parked| parked.take_asking(id))
        else {
            return;
        };
        asking.approved.extend(is_allowed.then_some(asking.path));
        let word = Word {
            approved: asking.approved,
            is_refused: !is_allowed,
        };
        self.parked.extend(Request::serve(
            &source,
            asking.notification,
            word,
            &mut self.state,
            true,
        ));
        self.state.identities.restore();
    }

    /// Reports each allowed change that `files` would refuse.
    pub fn audit(&mut self, files: FilePolicy) {
        self.state.audited = Some(files);
    }

    /// Where the old state of what changes is kept, if anywhere.
    pub fn recording(&mut self) -> &mut Option<Recording> {
        &mut self.state.recording
    }

    /// Applies a grant or a revocation. The first `ceiling` layers are not widened.
    pub fn change(&mut self, change: &PathChange, ceiling: usize) -> Result<PathChange> {
        let change = self
            .state
            .nest
            .change(change, ceiling)
            .map_err(anyhow::Error::msg)?;
        self.state
            .files
            .keeper
            .iter_mut()
            .for_each(held::Keeper::show);
        self.state.files.take_root();
        Ok(change)
    }

    /// Serves until one of `wake` is readable or closed. It fails if the proxy is gone.
    pub fn serve(&mut self, wake: &[BorrowedFd<'_>]) -> Result<()> {
        loop {
            let domains: Vec<_> = self.state.nest.iter().cloned().collect();
            let listeners = self.listeners.iter().map(|source| source.listener.as_fd());
            let channels = domains.iter().map(|domain| domain.proxy.as_fd());
            let recording = self.state.recording.as_ref();
            let closings = recording.and_then(Recording::waker);
            let all = wake
                .iter()
                .copied()
                .chain(listeners)
                .chain(channels)
                .chain(self.state.files.keeper.iter().map(AsFd::as_fd))
                .chain(closings)
                .chain(self.state.sockets.notices.wakers());
            let mut polled: Vec<_> = all
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
            match poll(
                &mut polled,
                parked::patience(&self.parked, recording.and_then(Recording::due)).as_ref(),
            ) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno).context("waiting for the workload's calls"),
            }
            let ready: Vec<_> = polled.iter().map(PollFd::revents).collect();
            let (woken, rest) = ready.split_at(wake.len());
            let (notified, addressed) = rest.split_at(self.listeners.len());

            let has_keeper = usize::from(self.state.files.keeper.is_some());
            let (addressed, rest) = addressed.split_at(domains.len());
            let (nudged, closed) = rest.split_at(has_keeper);

            if let Some(keeper) = self
                .state
                .files
                .keeper
                .as_mut()
                .filter(|_| !nudged[0].is_empty())
            {
                keeper.hear()?;
                self.state.files.take_root();
            }
            for (index, events) in notified.iter().enumerate().rev() {
                if events.contains(PollFlags::IN) {
                    self.take_call(&Rc::clone(&self.listeners[index]));
                } else if !events.is_empty() {
                    let command = self.listeners.remove(index).command;
                    self.state.identities.restore();
                    self.state
                        .recording
                        .iter_mut()
                        .for_each(|recording| recording.note_gone(command));
                }
            }
            for (domain, _) in domains
                .iter()
                .zip(addressed)
                .filter(|(_, events)| !events.is_empty())
            {
                self.take_message(domain)?;
            }
            self.state.sockets.notices.pass_on();
            if let Some(recording) = &mut self.state.recording {
                if closed.first().is_some_and(|events| !events.is_empty()) {
                    self.state.identities.restore();
                    recording.take_closings(&[]);
                }
                recording.tend();
            }
            self.parked
                .retain_mut(|parked| parked.try_again(&mut self.state));
            if woken.iter().any(|events| !events.is_empty()) {
                self.state.identities.restore();
                return Ok(());
            }
        }
    }

    fn take_call(&mut self, source: &Rc<Source>) {
        // It fails if a signal has ended the call in the meantime.
        if let Ok(notification) = source.listener.receive() {
            let has_room = self.parked.len() < parked::MAX;
            self.parked.extend(Request::serve(
                source,
                notification,
                Word::default(),
                &mut self.state,
                has_room,
            ));
        }
    }

    fn take_message(&mut self, domain: &Domain) -> Result<()> {
        match domain.proxy.receive() {
            Ok(Some((ToGuard::Answer { ticket, errno }, _))) => {
                // A nested sandbox names its own relay, which must be one that it could reach anyway.
                let listening = &self.state.sockets.listening;
                let is_astray = |parent: &Rc<Domain>| {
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
                self.state.nest.close(domain);
                self.parked.retain(|parked| parked.is_in(&self.state.nest));
            }
        }
        Ok(())
    }
}
