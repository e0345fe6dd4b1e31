//! The sidecar at work: it passes refusals on, keeps the time, and answers later commands.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use config_translator::policy::network::NetworkPolicy;
use config_translator::settings::{Settings, merge};
use rustix::event::PollFlags;
use srt_protocol::events::Reporter;
use srt_proxy::listeners::Listeners;
use srt_sandbox::launch::{helper, reports};
use srt_sys::identity::Process;
use srt_sys::link::Link;

use super::{Sidecar, channels};
use crate::confine::control::Request;
use crate::confine::guard::Notice;
use crate::confine::{control, pod};

/// How long the guard gets to end a host bundle whose time is up.
const GRACE: Duration = Duration::from_secs(10);

impl Sidecar<'_> {
    pub fn serve(mut self, first: &Link, starter: &Link, tether: &Process) {
        // A failure of its own ends the container too. Only `start` may still be there to hear of it.
        if let Err(error) = self.attend(first, starter, tether) {
            starter.fail(&error);
        }
        let _ = self.init.signal(libc::SIGKILL);
        let reporter = self.recorder.reporter();
        self.reports
            .iter()
            .for_each(|channel| _ = reports::pass_on(channel, &reporter, false));
        self.proxy.finish();
        self.recorder.finish(0);
    }

    fn attend(&mut self, first: &Link, starter: &Link, tether: &Process) -> Result<()> {
        let (mut starting, mut began) = (Some(first), None);
        let reporter = self.recorder.reporter();
        loop {
            let own = [
                self.init.as_fd(),
                self.control.as_fd(),
                tether.as_fd(),
                self.watcher.as_fd(),
            ]
            .into_iter()
            .chain(self.reports.iter().map(AsFd::as_fd));
            let own: Vec<_> = own.chain(starting.map(AsFd::as_fd)).collect();
            let count = own.len();
            let deadline = began
                .zip(self.timeout)
                .and_then(|(began, limit)| Instant::checked_add(&began, limit));
            let ready = srt_sys::poll::wait(own.into_iter().chain(self.proxy.wakers()), deadline)?;
            // The link closes as the program takes over.
            if let Some(first) =
                starting.take_if(|_| !ready[count - 1].is_empty() || !ready[0].is_empty())
            {
                first.next::<()>()?;
                helper::hang_up(starter)?;
                began = Some(Instant::now());
            }
            if ready[count..]
                .iter()
                .any(|events| events.contains(PollFlags::IN))
            {
                self.proxy.wake()?;
            }
            let is_guarded = reports::pass_on(&self.reports[0], &reporter, false);
            if self
                .reports
                .get(1)
                .is_some_and(|channel| !reports::pass_on(channel, &reporter, false))
            {
                self.reports.pop();
            }
            if deadline.is_some_and(|at| at <= Instant::now()) {
                // A guard that is the first process can give the status that says so.
                if self.is_host {
                    self.entry.gate.send(&Notice::TimeIsUp, &[])?;
                    self.init.ends_within(GRACE);
                }
                return Ok(());
            }
            if !ready[0].is_empty() || !ready[2].is_empty() || !is_guarded {
                return Ok(());
            }
            if !ready[3].is_empty() {
                return Err(self.watcher.failure());
            }
            if !ready[1].is_empty() {
                match self.control.accept() {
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
        link.limit_waits(control::PATIENCE)?;
        match link.receive()? {
            (Request::Enter, _) => self.entry.send(link),
            (Request::Network, _) => {
                link.send(&pod::rules(&self.plan.layers), &[self.outer.as_fd()])
            }
            (Request::Join(member), fds) => {
                let (guard, events, mut rest) = channels(fds)?;
                // A member that is paused loses events, rather than stalling the pod's proxy.
                rustix::io::ioctl_fionbio(&events, true)?;
                let reporter: Reporter = Arc::new(move |act| drop(events.send(&act, &[])));
                self.proxy.serve(
                    Listeners {
                        guard: Some(guard),
                        refreshed: rest.pop().map(Into::into),
                        names: member.names,
                        ..Listeners::default()
                    },
                    reporter,
                    member.secrets,
                );
                // It only holds the pod together. Each member has a clock of its own.
                self.timeout = None;
                // Asleep, it would keep the channels of members that have ended.
                self.proxy.wake()?;
                link.release()
            }
            (Request::Update(wanted), _) => link.send(&self.update(*wanted)?, &[]),
        }
    }

    fn update(&self, wanted: Settings) -> Result<Vec<String>> {
        let mut layers = self.plan.layers.clone();
        let (merged, fixed) = merge(&layers.own.unwrap_or_default(), wanted);
        layers.own = Some(merged);
        self.proxy
            .rules()
            .replace(NetworkPolicy::new(&layers.stack())?)?;
        Ok(fixed)
    }
}
