//! `start`.

use anyhow::{Context, Result, bail};
use srt_sys::identity::Process;
use srt_sys::link::Link;

use super::confine::sidecar;
use super::state::{Container, Status};
use super::systemd::Readiness;
use super::{hooks, init};

impl Container {
    /// A container with a policy ends when `tether` does.
    /// Under systemd it returns once the container is ready.
    pub fn start(&mut self, tether: Option<&Process>) -> Result<()> {
        let readiness = Readiness::listen(self)?;
        self.begin(tether)?;
        let main = self.record.init.map_or(0, |init| init.pid);
        readiness.map_or(Ok(()), |readiness| {
            readiness.pass_on(main, || self.init().is_ok_and(|init| init.is_some()))
        })
    }

    pub(super) fn begin(&mut self, tether: Option<&Process>) -> Result<()> {
        self.lock()?;
        match self.status()? {
            Status::Created => {}
            Status::Running => bail!("cannot start an already running container"),
            Status::Stopped => bail!("cannot start a container that has stopped"),
            status => bail!("cannot start a container in the {status} state"),
        }
        let released = self.release(tether);
        self.unlock();
        let state = self.report(Status::Running);
        released
            .and_then(|()| hooks::run("poststart", self.record.hooks.poststart(), &state, None))
            .inspect_err(|_| {
                let _ = self.kill_everything();
            })
    }

    fn release(&mut self, tether: Option<&Process>) -> Result<()> {
        // Once connected, the process ends unless it is released. So whenever this command is
        // killed, the record is true.
        let link = Link::connect(&self.folder.entry(init::SOCKET))
            .context("reaching the container's process")?;
        self.record.reached = Status::Running;
        self.save()?;
        if self.record.confined {
            return sidecar::start(self, link, tether);
        }
        link.send(&self.report(Status::Created), &[])?;
        // The link closes as the program takes over.
        link.next::<()>().map(drop)
    }
}
