//! `delete`.

use std::time::Duration;

use anyhow::{Result, ensure};
use srt_sandbox::cgroup::Cgroup;
use srt_sys::identity::Identity;

use super::state::{Container, Status};
use super::{confine, hooks};

/// How long a killed container gets to end.
const PATIENCE: Duration = Duration::from_secs(10);

impl Container {
    /// Removes it. With `force` it may be running, or gone already.
    pub fn delete(&mut self, force: bool) -> Result<()> {
        // Before the lock, so that a command which holds it and waits for the container lets go.
        if force && let Some(init) = self.init()? {
            init.signal(libc::SIGKILL)?;
        }
        if !self.try_lock()? {
            ensure!(force, "container does not exist: {}", self.record.id);
            return Ok(());
        }
        let status = self.status()?;
        let idle = matches!(status, Status::Stopped | Status::Created);
        ensure!(
            force || idle,
            "cannot delete container {} that is not stopped: {status}",
            self.record.id
        );
        self.kill_everything()?;
        // The sidecar ends by itself, once it has sent on what the workload wrote last.
        for identity in [self.record.init, self.record.sidecar]
            .into_iter()
            .flatten()
        {
            if let Some(process) = identity
                .open()?
                .filter(|process| !process.ends_within(PATIENCE))
            {
                process.signal(libc::SIGKILL)?;
                ensure!(
                    process.ends_within(PATIENCE),
                    "process {} is still running after SIGKILL",
                    identity.pid
                );
            }
        }
        confine::forget(self);
        // Once a pid namespace has ended, whatever is in its cgroup belongs to a later container.
        let has_ended = self.record.own_pid_namespace && self.record.reached != Status::Creating;
        self.record
            .cgroup
            .iter()
            .filter(|cgroup| !has_ended || !cgroup.stays_in_use())
            .try_for_each(Cgroup::remove)?;
        self.folder.remove()?;
        self.unlock();
        if self.record.init.is_some() {
            let state = self.report(Status::Stopped);
            // The specification has the remaining hooks run when one fails.
            hooks::outcomes("poststop", self.record.hooks.poststop(), &state, None)
                .filter_map(Result::err)
                .for_each(|error| tracing::warn!("{error:#}"));
        }
        Ok(())
    }

    /// Gives the sidecar of a container that has ended the time to write its last events.
    pub fn wait_for_sidecar(&self) -> Result<()> {
        if let Some(sidecar) = self.record.sidecar.map_or(Ok(None), Identity::open)? {
            sidecar.ends_within(PATIENCE);
        }
        Ok(())
    }
}
