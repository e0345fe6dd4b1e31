//! `update`.

use anyhow::{Result, ensure};
use srt_sandbox::launch::limits::{WITH_SIDECAR, narrow};

use super::confine::Plan;
use super::state::{Container, Status};

impl Container {
    /// Changes its limits, which stay within those of its policy.
    pub fn set_limits(&mut self, changes: &serde_json::Value) -> Result<()> {
        self.lock()?;
        ensure!(self.status()? != Status::Stopped, "container not running");
        let layers = self
            .record
            .confined
            .then(|| Plan::of(self))
            .transpose()?
            .map(|plan| plan.layers.stack())
            .unwrap_or_default();
        let most: Vec<_> = layers.iter().map(|layer| &layer.resources).collect();
        let resources = narrow(
            self.cgroup()?.resources().with(changes)?,
            &most,
            WITH_SIDECAR,
        )?;
        self.record
            .cgroup
            .as_mut()
            .map(|cgroup| cgroup.update(resources))
            .transpose()?;
        self.save()
    }
}
