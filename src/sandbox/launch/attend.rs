//! The loop of the process that serves as the guard, in every kind of sandbox.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::unistd::{self, getpgid, getpgrp};
use rustix::process::{Pid, WaitOptions, wait};
use srt_guard::Guard;
use srt_sys::channel::Channel;
use srt_sys::identity::Process;
use srt_sys::link::Link;
use srt_sys::poll::is_ready;

use super::notices::{ToInit, ToSidecar};
use super::signals::{SharedSignals, Signals};
use super::status;

/// The process that the sandbox ends with.
pub enum First {
    /// Our child, in the process group of whoever started the sandbox.
    InCallersGroup(Pid, SharedSignals),
    /// Our child, whose signals are sent to us.
    Child(Pid),
    /// The first process of an image, whose child we are.
    Parent(Process),
    /// The sandbox lasts until it is closed.
    None,
}

pub struct Attendant<'a> {
    pub guard: Option<Guard>,
    pub sidecar: &'a Channel,
    /// Where processes that enter send their listeners, unless they use the sidecar's channel.
    pub gate: Option<Channel>,
    pub signals: &'a Signals,
    pub first: First,
    pub has_timed_out: bool,
}

impl Attendant<'_> {
    /// Gives the sandbox's exit status.
    pub fn attend(&mut self) -> Result<u8> {
        let status = self.serve()?;
        Ok(if self.has_timed_out {
            status::TIMED_OUT
        } else {
            status
        })
    }

    fn serve(&mut self) -> Result<u8> {
        loop {
            let end = match &self.first {
                First::Parent(parent) => parent.as_fd(),
                _ => self.signals.as_fd(),
            };
            let wake: Vec<_> = [end, self.sidecar.as_fd()]
                .into_iter()
                .chain(self.gate.iter().map(AsFd::as_fd))
                .collect();
            match &mut self.guard {
                Some(guard) => guard.serve(&wake)?,
                None => drop(srt_sys::poll::wait(wake, None)?),
            }
            // A signal to the group reaches init before the sidecar can tell of it.
            let has_message = is_ready(self.sidecar);
            self.take_signals();
            if let Some(status) = self.reap()? {
                return Ok(status);
            }
            match self
                .gate
                .as_ref()
                .filter(|gate| is_ready(gate))
                .map(Channel::receive)
                .transpose()?
            {
                Some(Some((listener @ ToInit::Listener(_), fds))) => self.hear(listener, fds)?,
                Some(_) => self.gate = None,
                None => {}
            }
            match has_message.then(|| self.sidecar.receive()).transpose()? {
                Some(None | Some((ToInit::Close, _))) => return Ok(status::KILLED),
                Some(Some((notice, fds))) => self.hear(notice, fds)?,
                None => {}
            }
        }
    }

    fn hear(&mut self, notice: ToInit, fds: Vec<OwnedFd>) -> Result<()> {
        let mut fds = fds.into_iter();
        match (notice, &mut self.guard) {
            (ToInit::Signal(signal), _) => self.pass_on(signal),
            (ToInit::TimeIsUp, _) => {
                self.has_timed_out = true;
                self.pass_on(libc::SIGTERM);
            }
            (ToInit::Listener(command), Some(guard)) => {
                fds.for_each(|listener| guard.adopt(listener, command))
            }
            (ToInit::Answer { id, is_allowed }, Some(guard)) => guard.answer(id, is_allowed),
            (ToInit::Begin(command, line), Some(guard)) => {
                let link = Link::from(fds.next().context("the guard has too many open files")?);
                match guard
                    .with_recording(|recording| recording.begin(command, &line))
                    .transpose()
                    .context("cannot record the run")
                {
                    Ok(run) => _ = link.send(&run, &[]),
                    Err(error) => _ = link.fail(&error),
                }
            }
            // If it fails, the run looks like one that was killed.
            (ToInit::End(command, status), Some(guard)) => {
                _ = guard.with_recording(|recording| recording.note_exit(command, status))
            }
            (ToInit::Change(change, ceiling), Some(guard)) => {
                let link = Link::from(fds.next().context("the guard has too many open files")?);
                fds.for_each(|root| guard.reach_through(root));
                match guard.change(&change, ceiling) {
                    Ok(change) => _ = link.send(&change, &[]),
                    Err(error) => _ = link.fail(&error),
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// What a terminal sends to the process group has reached the workload by itself.
    fn take_signals(&mut self) {
        for (signal, _) in self
            .signals
            .take()
            .filter(|(signal, from_terminal)| !from_terminal && *signal != libc::SIGCHLD)
        {
            match &mut self.first {
                First::InCallersGroup(_, shared) => shared.note(signal),
                First::Child(child) => _ = srt_sys::signal::send_to_child(*child, signal),
                First::Parent(_) | First::None => {}
            }
        }
    }

    fn reap(&self) -> Result<Option<u8>> {
        let first = match &self.first {
            First::Parent(parent) => return Ok(parent.ends_within(Duration::ZERO).then_some(0)),
            First::InCallersGroup(child, _) | First::Child(child) => Some(*child),
            First::None => None,
        };
        while let Ok(Some((child, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            match (Some(child) == first, status.stopping_signal(), &self.first) {
                (true, None, _) => return Ok(Some(status::of(status))),
                (true, Some(signal), First::InCallersGroup(..)) => {
                    self.sidecar.send(&ToSidecar::Stopped(signal), &[])?
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn pass_on(&mut self, signal: i32) {
        match &mut self.first {
            First::InCallersGroup(child, shared) => {
                // Outside the pid namespace a group has the number 0, which only nix allows.
                let group = getpgid(Some(unistd::Pid::from_raw(child.as_raw_pid())));
                if !shared.claim(signal) || group != Ok(getpgrp()) {
                    let _ = srt_sys::signal::send_to_child(*child, signal);
                }
            }
            First::Child(child) => _ = srt_sys::signal::send_to_child(*child, signal),
            First::Parent(parent) => _ = parent.signal(signal),
            First::None => {}
        }
    }
}
