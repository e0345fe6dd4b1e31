//! What a sidecar looks after now and then: its Pod's policy, and ports that it could not open yet.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::Result;

use config_translator::settings::Publish;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use srt_sandbox::control::Session;

use super::remarks::Remarks;
use crate::confine::Plan;
use crate::confine::cluster::{Change, Follower};
use crate::node::Node;

pub struct Upkeep {
    timer: OwnedFd,
    follower: Option<Follower>,
    node: Node,
    /// A sibling may have these open, until it ends.
    waiting: Vec<Publish>,
    pub remarks: Remarks,
}

impl Upkeep {
    pub fn new(plan: &Plan, follower: Option<Follower>, waiting: Vec<Publish>) -> Result<Self> {
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )?;
        let mut node = plan.node.clone();
        node.folder.clone_from(&plan.node_folder);
        let mut upkeep = Self {
            timer,
            follower,
            node,
            waiting,
            remarks: Remarks::default(),
        };
        upkeep.remarks.set(&plan.layers)?;
        let declared = plan
            .layers
            .cluster
            .iter()
            .filter(|_| plan.shares_with.is_none() && plan.has_own_address)
            .flat_map(|pod| &pod.ports);
        upkeep.declare(plan, declared.copied())?;
        Ok(upkeep)
    }

    /// What the sidecar must be able to read.
    pub fn folder(&self) -> Option<&Path> {
        self.follower.as_ref().map(|follower| &*follower.path)
    }

    /// The timer runs only where there is something to look after.
    pub fn declare(&mut self, plan: &Plan, ports: impl Iterator<Item = u16>) -> Result<()> {
        let listed = Vec::from_iter(
            plan.layers
                .stack()
                .into_iter()
                .flat_map(|layer| layer.network.publish)
                .map(|ports| ports.outside),
        );
        let ports =
            ports.filter(|port| plan.layers.takes_declared_ports() && !listed.contains(port));
        self.waiting.extend(ports.map(|port| Publish {
            outside: port,
            inside: port,
        }));
        if self.follower.is_some() || !self.waiting.is_empty() {
            let [it_value, it_interval] =
                [1, 500_000_000].map(|tv_nsec| Timespec { tv_sec: 0, tv_nsec });
            timerfd_settime(
                &self.timer,
                TimerfdTimerFlags::empty(),
                &Itimerspec {
                    it_interval,
                    it_value,
                },
            )?;
        }
        Ok(())
    }

    /// Call it when the descriptor is readable. Says whether the container may go on.
    pub fn tend(&mut self, plan: &Plan, session: &Session) -> Result<bool> {
        let _ = rustix::io::read(&self.timer, &mut [0; 8]);
        let rules = session.rules()?;
        self.waiting.retain(|ports| rules.declare(*ports).is_err());
        let is_pause = plan
            .origin
            .as_ref()
            .is_some_and(|origin| origin.container_name.is_none());
        Ok(
            match self
                .follower
                .as_mut()
                .and_then(|follower| follower.look(&self.node, &plan.layers, is_pause))
            {
                Some(Change::Live(layers)) if plan.shares_with.is_none() => {
                    let (ceilings, own) = layers.enforced();
                    rules
                        .replace(ceilings, own)
                        .and_then(|()| self.remarks.set(&layers))
                        .is_ok()
                }
                Some(Change::Restart) => false,
                _ => true,
            },
        )
    }
}

impl AsFd for Upkeep {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
