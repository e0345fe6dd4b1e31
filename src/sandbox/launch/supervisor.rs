//! What every sidecar does while its sandbox runs: it wakes the proxy, passes reports on, takes
//! control connections, keeps the time, and sees that the watcher lives.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use config_translator::policy::files::PathChange;
use config_translator::policy::network::NetworkPolicy;
use config_translator::settings::Publish;
use rustix::event::PollFlags;
use srt_proxy::{Proxy, Publisher, Rules};
use srt_sys::channel::Channel;
use srt_sys::link::Link;

use super::notices::ToInit;
use super::reports::Reports;
use super::watcher::Watcher;
use crate::control::{Enforcer, Server};

/// Between SIGTERM and SIGKILL, once a timeout has passed.
pub const GRACE: Duration = Duration::from_secs(2);

pub struct Supervisor {
    pub proxy: Proxy,
    pub init: Arc<Channel>,
    pub watcher: Option<Watcher>,
    /// The guard's come first.
    pub reports: Vec<Arc<Reports>>,
    pub server: Option<Server>,
    pub clock: Clock,
}

#[derive(Default)]
pub struct Clock {
    deadline: Option<Instant>,
    pub has_run_out: bool,
}

impl Clock {
    pub fn start(limit: Option<Duration>) -> Self {
        Self {
            deadline: limit.and_then(|limit| Instant::now().checked_add(limit)),
            has_run_out: false,
        }
    }
}

/// Why [`Supervisor::wait`] has returned.
pub enum Woken {
    /// Which of the caller's descriptors are readable or closed.
    Ready(Vec<bool>),
    /// The time is up, and the first process has not ended by itself.
    GraceIsOver,
    /// The guard has closed its channel.
    Unguarded,
}

impl Supervisor {
    /// Serves until something happens that is the caller's to deal with.
    pub fn wait(&mut self, own: &[BorrowedFd<'_>]) -> Result<Woken> {
        loop {
            let fds = own
                .iter()
                .copied()
                .chain(self.watcher.iter().map(AsFd::as_fd))
                .chain(self.server.iter().map(AsFd::as_fd));
            let fds = fds
                .chain(self.reports.iter().map(AsFd::as_fd))
                .chain(self.proxy.wakers());
            let polled = srt_sys::poll::wait(fds, self.clock.deadline)?;
            let mut polled = polled.into_iter();
            let mut next =
                |is_there: bool| is_there && polled.next().is_some_and(|events| !events.is_empty());
            let ready: Vec<_> = own.iter().map(|_| next(true)).collect();
            let (has_watcher_ended, has_client) =
                (next(self.watcher.is_some()), next(self.server.is_some()));
            let guard = self.reports.first().cloned();
            self.reports
                .retain(|reports| !next(true) || reports.pass_on());
            if polled
                .any(|events| events.contains(PollFlags::IN) && !events.contains(PollFlags::HUP))
            {
                self.proxy.wake().context("starting the proxy")?;
            }
            if let Some(server) = self.server.as_ref().filter(|_| has_client) {
                // The client may publish a port.
                self.proxy.wake().context("starting the proxy")?;
                server.accept();
            }
            if self
                .clock
                .deadline
                .take_if(|at| *at <= Instant::now())
                .is_some()
            {
                if self.clock.has_run_out {
                    return Ok(Woken::GraceIsOver);
                }
                let _ = self.init.send(&ToInit::TimeIsUp, &[]);
                self.clock = Clock {
                    has_run_out: true,
                    ..Clock::start(Some(GRACE))
                };
            }
            if ready.contains(&true) {
                // If the guard has gone, that is told next time.
                let gone =
                    guard.filter(|guard| !self.reports.iter().any(|kept| Arc::ptr_eq(kept, guard)));
                self.reports.splice(..0, gone);
                return Ok(Woken::Ready(ready));
            }
            if guard.is_some_and(|guard| !self.reports.iter().any(|kept| Arc::ptr_eq(kept, &guard)))
            {
                return Ok(Woken::Unguarded);
            }
            if let Some(watcher) = self.watcher.as_ref().filter(|_| has_watcher_ended) {
                return Err(watcher.failure());
            }
        }
    }

    /// What puts the owner's changes in force. `published_at` is the address of new ports, and
    /// `ceiling` the number of layers that no grant widens.
    pub fn enforcer(
        &mut self,
        has_guard: bool,
        published_at: Option<IpAddr>,
        ceiling: usize,
    ) -> impl Enforcer + use<> {
        Enforcement {
            rules: self.proxy.rules(),
            publisher: published_at.map(|address| (self.proxy.publisher(), address)),
            guard: has_guard.then(|| Arc::clone(&self.init)),
            watcher: self
                .watcher
                .as_mut()
                .and_then(|watcher| watcher.changes.take())
                .map(Mutex::new),
            ceiling,
        }
    }

    /// Call it once the workload is gone. What is still in each channel fits into one batch.
    pub fn finish(self) {
        drop((self.server, self.watcher));
        self.reports
            .iter()
            .for_each(|reports| _ = reports.pass_on());
        self.proxy.finish();
    }
}

struct Enforcement {
    rules: Rules,
    publisher: Option<(Publisher, IpAddr)>,
    guard: Option<Arc<Channel>>,
    watcher: Option<Mutex<Link>>,
    ceiling: usize,
}

impl Enforcer for Enforcement {
    fn set_network(&self, policy: NetworkPolicy) -> Result<()> {
        self.rules.set_network(policy)
    }

    fn publish(&self, ports: Publish) -> Result<()> {
        let Some((publisher, address)) = &self.publisher else {
            return self.rules.publish(ports);
        };
        publisher.add(srt_proxy::publish(&[ports], *address)?);
        Ok(())
    }

    /// The watcher goes first, since it sees the host's symlinks and the guard does not.
    fn change_files(&self, change: &PathChange) -> Result<PathChange> {
        let Some(guard) = &self.guard else {
            return self.rules.change_files(change);
        };
        let (change, root): (PathChange, _) = match &self.watcher {
            Some(watcher) => {
                let watcher = watcher.lock().unwrap_or_else(PoisonError::into_inner);
                watcher
                    .send(&(change, self.ceiling), &[])
                    .and_then(|()| watcher.receive())?
            }
            None => {
                ensure!(
                    change.writes || change.allows,
                    "without mounts, what a command may read is fixed at the start"
                );
                (change.clone(), Vec::new())
            }
        };
        let (outcome, theirs) = Link::pair()?;
        let fds: Vec<_> = [theirs.as_fd()]
            .into_iter()
            .chain(root.iter().map(AsFd::as_fd))
            .collect();
        guard
            .send(&ToInit::Change(change, self.ceiling), &fds)
            .context("the sandbox has ended")?;
        drop(theirs);
        Ok(outcome.receive()?.0)
    }
}
