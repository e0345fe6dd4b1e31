//! `exec`: one more process in a container, under all that holds for its first.

use std::os::fd::AsFd;

use anyhow::{Context, Result, bail};
use oci_spec::runtime::Process;
use srt_sandbox::launch::entry::Entry;
use srt_sandbox::launch::plan::Screen;
use srt_sandbox::launch::{helper, terminal};

use super::attachment::{AttachOptions, Attachment};
use super::builder::Builder;
use super::confine::handover::{self, Request};
use super::confine::{Plan, variables};
use super::init::leave_keyring;
use super::namespaces::Namespaces;
use super::program::Program;
use super::seccomp_agent::SeccompAgent;
use super::spawn::Place;
use super::state::{Container, Status};
use super::template::Template;
use super::{capabilities, seal, spawn};

const FAILED: &str = "unable to start container process";

#[derive(Debug)]
pub struct Tenant<'a> {
    pub attach: AttachOptions<'a>,
    /// Cgroups below the container's, as `[CONTROLLERS:]PATH`.
    pub cgroups: &'a [String],
    pub ignore_paused: bool,
}

impl Tenant<'_> {
    /// Runs the process that `describe` makes of the container's own. Unless detached, it gives that
    /// process's exit status.
    pub fn run(
        &self,
        container: &Container,
        describe: impl FnOnce(Process) -> Result<Process>,
    ) -> Result<u8> {
        if !container.record.is_host() {
            seal::ensure()?;
        }
        match container.status()? {
            Status::Paused if !self.ignore_paused => {
                bail!("cannot exec in a paused container (use --ignore-paused to override)")
            }
            status @ (Status::Stopped | Status::Creating) => {
                bail!("cannot exec in a {status} container")
            }
            Status::Created if container.record.confined => {
                bail!("cannot exec in a created container that has a policy; start it first")
            }
            _ => {}
        }
        let mut template = Template::of(container)?;
        let init = container
            .record
            .init
            .context("the container has no process")?;
        let enter = || {
            let link = handover::ask(container, &Request::Enter, &[])?;
            let received =
                Entry::receive(&link).and_then(|entry| Ok((entry, link.receive::<Screen>()?.0)));
            received.context("the container's sidecar is of another release, or has ended; restart the container")
        };
        let (entry, screen) = container.record.confined.then(enter).transpose()?.unzip();
        if let Some(screen) = &screen {
            variables::set(&mut template.process, &screen.first());
        }
        let mut process = template.complete(describe(template.process.clone())?);
        super::process::check(&process)?;
        if let Some(screen) = &screen {
            terminal::refuse_folders()?;
            variables::apply(screen, &mut process, &Plan::of(container)?.layers.stack())?;
            capabilities::limit(&mut process, capabilities::ceiling(&template.process));
        }
        capabilities::warn_of_missing(&process, &template.linux)?;
        let mut attachment = Attachment::new(&self.attach, process.terminal() == Some(true))?;
        std::env::set_current_dir("/")?;

        let own = entry.is_none().then(|| Namespaces::of(init.pid));
        // Had it ended before they were opened, they could be another process's.
        container
            .init()?
            .context("cannot exec in a stopped container")?;
        let own = own.transpose()?.unwrap_or_default();
        let mut cgroup = match &container.record.cgroup {
            None if self.cgroups.is_empty() => None,
            _ => Some(container.cgroup()?.for_tenant(self.cgroups, init.pid)?),
        };
        let (filter, agent) = (template.filter()?, SeccompAgent::of(&template.linux)?);
        let builder = Builder::tenant(&template.linux, &container.folder)?;
        let mut program = Program {
            process: process.clone(),
            filter: filter.as_ref(),
            agent: agent.as_ref(),
            preserved: &attachment.preserved,
        };
        let ways_in: Vec<_> = entry.iter().flat_map(Entry::descriptors).collect();
        let keep = attachment
            .descriptors()
            .chain(ways_in.clone())
            .chain(agent.iter().flat_map(SeccompAgent::descriptors))
            .collect();
        let place = Place {
            cgroup: cgroup.as_mut(),
            join: entry.as_ref().map_or(&own, |entry| &entry.namespaces),
            bundle: None,
            process: &process,
            keep,
        };
        let (pid, link) = spawn::spawn(place, |link| {
            builder.build(&process, attachment.lend_console()?, None)?;
            if !container.record.is_host() {
                // Running out of keys must not stop an `exec` where the container never had a keyring.
                let _ = super::selinux::set("keycreate", &process).and_then(|()| leave_keyring());
            }
            let kept: Vec<_> = program.descriptors().chain([link.as_fd()]).collect();
            srt_sys::process::close_others(&[&kept[..], &ways_in].concat())?;
            program.settle()?;
            link.release()?;
            link.wait()?;
            entry.as_ref().map(Entry::apply).transpose()?;
            srt_sys::process::close_others(&kept)?;
            let path = program.drop_rights()?;
            program.finish()?;
            program.execute(&path)
        })
        .context(FAILED)?;
        // While anyone holds the gate, the guard cannot tell that the sidecar has gone.
        drop(entry);
        tracing::debug!("process {pid} has joined container {}", container.record.id);
        let attend = || {
            agent
                .map(|agent| agent.announce(pid, &container.report(Status::Running)))
                .transpose()?;
            attachment.announce(pid, "setns")?;
            if !self.attach.detach {
                attachment.hold_signals()?;
            }
            link.release()?;
            // Its terminal is put in order before its program can use it.
            link.wait().context(FAILED)?;
            let terminal = attachment.take_terminal()?;
            link.release()?;
            // The link closes as the program takes over.
            link.next::<()>().context(FAILED)?;
            if self.attach.detach {
                Ok(0)
            } else {
                attachment.follow(pid, terminal)
            }
        };
        attend().inspect_err(|_| helper::end(pid))
    }
}
