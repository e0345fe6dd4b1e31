//! The memory, processor and process limits that settings put on a sandbox or a container.

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use config_translator::settings;
use rustix::process::Pid;
use srt_sys::link::Link;

use super::helper;
use crate::cgroup::{Cgroup, MemoryKills, Resources};

/// The cgroup of a sandbox on the host. It lasts as long as this value.
#[derive(Debug)]
pub struct Limits {
    cgroup: Cgroup,
    kills: MemoryKills,
    /// The keeper removes the cgroup when this closes. The caller could not: it confines itself, and
    /// may be killed. Under systemd the keeper's presence keeps the scope, and its count of kills.
    keeper: Link,
}

impl Limits {
    /// Makes the cgroup, if any limit needs one. It forks, so call it while there is one thread.
    pub fn new(limits: &settings::Resources, has_spawner: bool) -> Result<Option<Self>> {
        let make = |mut cgroup: Cgroup| {
            let copy = cgroup.clone();
            let is_scope = cgroup.is_scope();
            let (_, keeper) = helper::fork(
                c"srt-limits",
                is_scope.then_some(&mut cgroup),
                &[],
                |link| {
                    helper::detach()?;
                    let _ = link.wait();
                    if is_scope { Ok(()) } else { copy.remove() }
                },
            )?;
            let mut limits = Self {
                kills: cgroup.memory_kills(),
                cgroup,
                keeper,
            };
            limits.cgroup.make()?;
            limits.kills = limits.cgroup.memory_kills();
            anyhow::Ok(limits)
        };
        plan(&[limits], WITH_KEEPER + u32::from(has_spawner))?
            .map(make)
            .transpose()
            .with_context(|| refusal(&[limits]))
    }

    /// Moves a process into the cgroup. Do it before that process starts any other.
    pub fn admit(&mut self, pid: Pid) -> Result<()> {
        self.cgroup.adopt(pid)
    }

    /// Whether the kernel has killed a process for exceeding `resources.memory`.
    pub fn killed_for_memory(&self) -> bool {
        self.kills.count() > 0
    }
}

impl Drop for Limits {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(self.keeper.as_fd(), rustix::net::Shutdown::Write);
        let _ = self.keeper.wait();
    }
}

/// Our own processes in the cgroup: the guard and, under systemd, the keeper.
const WITH_KEEPER: u32 = 2;
/// The same for a container: the guard, the watcher, and the sidecar with its three threads.
pub const WITH_SIDECAR: u32 = 6;

/// `asked`, lowered to the limits of every layer, with room for `ours` more processes.
pub fn narrow(asked: Resources, layers: &[&settings::Resources], ours: u32) -> Result<Resources> {
    layers.iter().try_fold(asked, |resources, &limits| {
        let pids = limits.pids.map(|count| count.saturating_add(ours));
        resources.narrowed(&settings::Resources {
            pids,
            ..limits.clone()
        })
    })
}

/// The cgroup that these limits need. Nothing is made yet.
pub fn plan(layers: &[&settings::Resources], ours: u32) -> Result<Option<Cgroup>> {
    let resources = narrow(Resources::default(), layers, ours)?;
    resources
        .first_limit()
        .is_some()
        .then(|| Cgroup::nearby(resources))
        .transpose()
        .with_context(|| refusal(layers))
}

fn refusal(layers: &[&settings::Resources]) -> String {
    let set = |is_set: fn(&settings::Resources) -> bool| layers.iter().any(|limits| is_set(limits));
    let keys = [
        ("resources.memory", set(|limits| limits.memory.is_some())),
        ("resources.cpus", set(|limits| limits.cpus.is_some())),
        ("resources.pids", set(|limits| limits.pids.is_some())),
    ];
    let keys: Vec<_> = keys
        .iter()
        .filter(|(_, set)| *set)
        .map(|(key, _)| *key)
        .collect();
    format!(
        "{} cannot be enforced (it needs root, or a systemd user session on cgroup v2 that is \
         given the controller; see `srt-runtime doctor`)",
        keys.join(", ")
    )
}
