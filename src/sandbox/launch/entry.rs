//! What a process needs in order to come under a sandbox's rules, whether first or later.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, bail};
use config_translator::oci::{BaseRestrictions, base_profile};
use srt_guard::Calls;
use srt_sys::channel::Channel;
use srt_sys::link::Link;

use super::join::Namespaces;
use super::notices::ToInit;

#[derive(Debug)]
pub struct Entry {
    pub calls: Calls,
    pub namespaces: Namespaces,
    pub ruleset: OwnedFd,
    /// Carries a [`ToInit`] to the guard.
    pub gate: Channel,
}

/// Loads the seccomp profile that every sandbox with a guard and namespaces has.
pub fn load_profile(calls: Calls) -> Result<()> {
    let restrictions = BaseRestrictions {
        user_namespaces: calls.user_namespaces,
        unix_sockets: true,
        shared_network: false,
    };
    srt_sys::filter::compile_strict(&base_profile(restrictions))?.load()
}

/// Sends this process's calls, and its children's, to the guard at `gate` as those of `command`.
pub fn come_under_guard(calls: Calls, gate: &Channel, command: u32) -> Result<()> {
    let listener = srt_guard::filter(calls)
        .load_with_listener()
        .context("loading the guard's filter")?;
    gate.send(&ToInit::Listener(command), &[listener.as_fd()])
        .context("reaching the guard")
}

pub fn restrict(ruleset: &OwnedFd) -> Result<()> {
    srt_sys::landlock::restrict_self(ruleset.as_fd()).context("applying the Landlock rules")
}

impl Entry {
    pub fn send(&self, link: &Link) -> Result<()> {
        let (kinds, fds) = self.namespaces.parts();
        link.send(
            &(self.calls, kinds),
            &[&self.descriptors()[..], &fds[..]].concat(),
        )
    }

    pub fn receive(link: &Link) -> Result<Self> {
        let ((calls, kinds), fds) = link.receive()?;
        let mut fds = fds.into_iter();
        let (Some(ruleset), Some(gate)) = (fds.next(), fds.next()) else {
            bail!("too many open files to enter the sandbox");
        };
        Ok(Self {
            calls,
            namespaces: Namespaces::from_parts((kinds, fds.collect()))?,
            ruleset,
            gate: gate.into(),
        })
    }

    /// What it needs open once the namespaces are joined.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.ruleset.as_fd(), self.gate.as_fd()]
    }

    /// Puts this process, which is in the sandbox's namespaces, under all but the guard.
    pub fn restrict(&self) -> Result<()> {
        rustix::thread::set_no_new_privs(true)?;
        srt_sys::mark::enter_sandbox()?;
        restrict(&self.ruleset)?;
        load_profile(self.calls)
    }

    /// Puts it under all.
    pub fn apply(&self) -> Result<()> {
        self.restrict()
            .and_then(|()| come_under_guard(self.calls, &self.gate, 0))
    }
}
