//! The sidecar at work: it supervises the container, and lets later processes and members in.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use srt_protocol::events::Reporter;
use srt_protocol::relay::Report;
use srt_proxy::listeners::Listeners;
use srt_sandbox::launch::helper;
use srt_sandbox::launch::notices::ToInit;
use srt_sandbox::launch::supervisor::{Clock, GRACE, Woken};
use srt_sys::identity::Process;
use srt_sys::link::Link;

use super::{Sidecar, channels};
use crate::confine::handover::{self, Request};
use crate::confine::pod;

impl Sidecar<'_> {
    pub fn serve(mut self, first: &Link, starter: &Link, tether: &Process) {
        // A failure of its own ends the container too. Only `start` may still be there to hear of it.
        if let Err(error) = self.attend(first, starter, tether) {
            starter.fail(&error);
        }
        let _ = self.init.signal(libc::SIGKILL);
        self.supervisor.finish();
        self.session.finish(0);
    }

    fn attend(&mut self, first: &Link, starter: &Link, tether: &Process) -> Result<()> {
        let mut starting = Some(first);
        loop {
            let own = [
                self.init.as_fd(),
                tether.as_fd(),
                self.handover.as_fd(),
                self.upkeep.as_fd(),
            ]
            .into_iter()
            .chain(starting.map(AsFd::as_fd));
            let ready = match self.supervisor.wait(&own.collect::<Vec<_>>())? {
                Woken::Ready(ready) => ready,
                Woken::Unguarded => {
                    return starting.map_or(Ok(()), |first| first.next::<()>().map(drop));
                }
                Woken::GraceIsOver => {
                    // A guard that is the first process can give the status that says so.
                    if self.is_host {
                        self.entry.gate.send(&ToInit::Close, &[])?;
                        self.init.ends_within(GRACE);
                    }
                    return Ok(());
                }
            };
            // The link closes as the program takes over.
            if let Some(first) = starting.take_if(|_| ready[0] || ready[4]) {
                first.next::<()>()?;
                helper::hang_up(starter)?;
                self.supervisor.clock = Clock::start(self.timeout);
            }
            if ready[0] || ready[1] {
                return Ok(());
            }
            if ready[3] && !self.upkeep.tend(self.plan, &self.session)? {
                return Ok(());
            }
            if ready[3] && self.plan.shares_with.is_none() {
                // It may have a port to serve.
                self.supervisor.proxy.wake()?;
            }
            if ready[2] {
                match self.handover.accept() {
                    Ok(link) => self
                        .answer(&link)
                        .unwrap_or_else(|error| _ = link.fail(&error)),
                    // The proxy has taken every descriptor, and the command stays in the queue.
                    Err(_) => _ = self.init.ends_within(Duration::from_millis(50)),
                }
            }
        }
    }

    fn answer(&mut self, link: &Link) -> Result<()> {
        anyhow::ensure!(
            !srt_sys::mark::is_workload(link),
            "a sandboxed process cannot enter a container"
        );
        link.limit_waits(handover::PATIENCE)?;
        match link.receive()? {
            (Request::Enter, _) => self
                .entry
                .send(link)
                .and_then(|()| link.send(&self.screen, &[])),
            (Request::Network, _) => {
                link.send(&pod::rules(&self.plan.layers), &[self.outer.as_fd()])
            }
            (Request::Declare(ports), _) => self
                .upkeep
                .declare(self.plan, ports.into_iter())
                .and_then(|()| link.release()),
            (Request::Join(member), fds) => {
                let (guard, events, mut rest) = channels(fds)?;
                // A member that is paused loses events, rather than stalling the pod's proxy.
                rustix::io::ioctl_fionbio(&events, true)?;
                let reporter: Reporter =
                    Arc::new(move |act| drop(events.send(&Report::Act(act), &[])));
                let listeners = Listeners {
                    guard: Some(guard),
                    refreshed: rest.pop().map(Into::into),
                    names: member.names,
                    ..Listeners::default()
                };
                self.supervisor.proxy.serve(
                    listeners,
                    self.upkeep.remarks.reporting_to(reporter),
                    member.secrets,
                );
                // It only holds the pod together. Each member has a clock of its own.
                (self.timeout, self.supervisor.clock) = (None, Clock::default());
                // Asleep, it would keep the channels of members that have ended.
                self.supervisor.proxy.wake()?;
                link.release()
            }
        }
    }
}
