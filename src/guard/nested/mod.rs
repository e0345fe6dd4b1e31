//! Sandboxes inside the sandbox.
//!
//! A process can have only one seccomp listener, so a nested `srt` registers its policy with the
//! guard that it already has. The guard gives the caller a [`Mark`] of its own.

mod registration;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context as _, ensure};
use config_translator::policy::files::PathChange;
use config_translator::settings::MAX_BYTES;
pub use registration::{Registration, is_guarded, refuse_datagrams};
use rustix::io::{Errno, Result};
use rustix::process::{Resource, Rlimit, Signal, kill_process, prlimit};
use srt_sys::channel::Channel;
use srt_sys::mark::{Mark, OUTERMOST};
use srt_sys::seccomp::AddFdOptions;

use super::caller::Caller;
use super::domain::{Domain, Setup, weight_of};
use super::procfs::Procfs;
use super::request::{Reply, Request};

/// A `prctl` option that no kernel has: "SRT1".
pub const REGISTER: u32 = 0x5352_5431;
pub const MARK: u32 = Resource::Locks as u32;
const MAX_DOMAINS: usize = 256;
const MAX_DEPTH: usize = 8;
/// For the rules of all nested sandboxes together, each with its copy of those around it.
const MAX_RULES_MIB: usize = 64;

/// The domains of one guard.
pub struct Nest {
    open: BTreeMap<u64, Arc<Domain>>,
    /// The id of the newest, open or not.
    pub newest: u64,
}

impl Nest {
    pub fn new(outermost: Domain) -> Self {
        Self {
            open: BTreeMap::from([(0, Arc::new(outermost))]),
            newest: 0,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Domain>> {
        self.open.values()
    }

    /// Applies the owner's `change` to the outermost domain, and so to those inside it.
    pub fn change(
        &mut self,
        change: &PathChange,
        ceiling: usize,
    ) -> std::result::Result<PathChange, String> {
        let mut files = self.open[&0].policy.files.clone();
        let change = files.change(change, ceiling)?;
        // A parent comes before its children.
        for id in Vec::from_iter(self.open.keys().copied()) {
            let mut domain = Domain::clone(&self.open[&id]);
            domain.policy.files = domain.policy.files.within(&files);
            domain.parent = domain
                .parent
                .and_then(|parent| self.open.get(&parent.id).cloned());
            domain.git_paths_mut().reset();
            self.open.insert(id, Arc::new(domain));
        }
        Ok(change)
    }

    pub fn close(&mut self, closed: &Domain) {
        self.open
            .retain(|_, domain| domain.chain().all(|around| around.id != closed.id));
    }

    /// A process whose sandbox has ended is killed.
    pub fn domain_of(&self, caller: Caller, procfs: &Procfs) -> Result<Arc<Domain>> {
        let mark = if self.newest == 0 {
            OUTERMOST
        } else {
            mark_of(caller, procfs)?.sandbox
        };
        let id = OUTERMOST
            .checked_sub(mark)
            .filter(|id| *id <= self.newest)
            .unwrap_or(0);
        self.open.get(&id).cloned().ok_or_else(|| {
            let _ = kill_process(caller.thread, Signal::KILL);
            Errno::ACCESS
        })
    }
}

fn mark_of(caller: Caller, procfs: &Procfs) -> Result<Mark> {
    Mark::of_pid(caller.thread)
        .or_else(|_| Mark::of(procfs.entry(caller, ".", crate::procfs::HANDLE)?))
}

impl Request<'_> {
    pub(super) fn register(&mut self, data: u64, length: u64) -> Result<Reply> {
        let length = usize::try_from(length)
            .ok()
            .filter(|length| *length <= 2 * MAX_BYTES);
        let bytes = self.caller.read(data, length.ok_or(Errno::TOOBIG)?)?;
        if bytes.is_empty() {
            return Ok(Reply::Value(0));
        }
        // The guard makes the channels, so that nobody else can make its ends block.
        let pair = || {
            let (ours, theirs) = Channel::pair().map_err(|_| Errno::MFILE)?;
            rustix::io::ioctl_fionbio(&ours, true).map(|()| (ours, theirs))
        };
        let ((events, their_events), (proxy, their_proxy)) = (pair()?, pair()?);
        let answering = Channel::from(rustix::io::fcntl_dupfd_cloexec(&events, 0)?);
        let answer = self
            .admit(&bytes, proxy, events)
            .map_err(|error| format!("{error:#}"));
        answering
            .send(&answer, &[their_proxy.as_fd()])
            .map_err(|_| Errno::MSGSIZE)?;
        Ok(Reply::File(
            OwnedFd::from(their_events),
            AddFdOptions::new(false),
        ))
    }

    fn admit(&mut self, bytes: &[u8], proxy: Channel, events: Channel) -> anyhow::Result<()> {
        let asked: Registration = serde_json::from_slice(bytes)?;
        ensure!(
            self.state.nest.open.len() <= MAX_DOMAINS,
            "it already holds {MAX_DOMAINS} sandboxes"
        );
        ensure!(
            self.domain.chain().count() <= MAX_DEPTH,
            "sandboxes nest at most {MAX_DEPTH} deep"
        );
        ensure!(
            !self.state.calls.lacks_landlock,
            "without Landlock it cannot hold another"
        );
        let mut policy = asked.policy()?;
        policy.files.expand_reads()?;
        ensure!(
            self.state.calls.writes || !policy.files.restricts(),
            "it has no file rules, so it cannot enforce any; give its settings a \"filesystem\" section"
        );
        let weight = self.domain.weight + weight_of(&policy, bytes.len());
        let nested = self
            .state
            .nest
            .iter()
            .filter(|domain| domain.parent.is_some());
        ensure!(
            weight + nested.map(|domain| domain.weight).sum::<usize>() <= MAX_RULES_MIB << 20,
            "the rules of its nested sandboxes would take more than {MAX_RULES_MIB} MiB"
        );
        let id = self.state.nest.newest + 1;
        let (mark, command) = (
            OUTERMOST - id,
            mark_of(self.caller, &self.state.procfs)?.command,
        );
        self.confirm()?;
        prlimit(
            Some(self.caller.thread),
            Resource::Locks,
            Rlimit {
                current: Some(mark.min(command)),
                maximum: Some(mark),
            },
        )
        .context(
            "it must run as the user that started that sandbox, with no limit on file locks",
        )?;
        let setup = Setup {
            policy,
            proxy,
            relay: asked.relay,
            events,
            watch: asked.watch,
        };
        self.state.nest.open.insert(
            id,
            Arc::new(Domain::inside(Arc::clone(&self.domain), id, setup, weight)),
        );
        self.state.nest.newest = id;
        Ok(())
    }
}
