//! `create` and `run`.

use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::process::Pid;
use srt_sandbox::cgroup::{Cgroup, Resources};
use srt_sandbox::launch::{limits, terminal};
use srt_sys::identity::Identity;
use srt_sys::link::Listener;

use super::attachment::{AttachOptions, Attachment};
use super::builder::{Builder, Mounts};
use super::bundle::Bundle;
use super::confine::{Plan, journal};
use super::init::Init;
use super::namespaces::Namespaces;
use super::node::{Layers, Node};
use super::program::Program;
use super::seccomp_agent::SeccompAgent;
use super::spawn::Place;
use super::state::{Container, Record, Root, Status};
use super::template::Template;
use super::{capabilities, hooks, init, net_devices, seal, spawn, systemd};

#[derive(Debug)]
pub struct Creation<'a> {
    pub id: &'a str,
    pub bundle: &'a Path,
    pub node: &'a Node,
    pub attach: AttachOptions<'a>,
    pub systemd_cgroup: bool,
    /// Go on without a cgroup where none may be made and no limit needs one.
    pub rootless: bool,
    pub no_pivot: bool,
    pub no_new_keyring: bool,
}

impl Creation<'_> {
    pub fn create(&self, root: &Root) -> Result<()> {
        self.make(root).map(drop)
    }

    /// Creates and starts. Unless detached, it gives the container's exit status, and deletes the
    /// container unless it is to be kept.
    pub fn run(&self, root: &Root, keep: bool) -> Result<u8> {
        let (mut container, pid, mut attachment) = self.make(root)?;
        let mut attend = || {
            let terminal = attachment.take_terminal()?;
            if self.attach.detach {
                return container.start(None).map(|()| 0);
            }
            attachment.hold_signals()?;
            if !container.record.is_host() {
                let readiness = systemd::Readiness::listen(&container)?;
                container.begin(None)?;
                if let Some(readiness) = readiness {
                    std::thread::spawn(move || {
                        readiness.pass_on(std::process::id().cast_signed(), || true)
                    });
                }
                return attachment.follow(pid, terminal);
            }
            // Like `srt`, a host bundle's command does not outlive this one, and has its refusals explained.
            container.start(Identity::of(rustix::process::getpid())?.open()?.as_ref())?;
            let status = attachment.follow(pid, terminal)?;
            if status != 0 {
                journal::explain(&container)?;
            }
            Ok(status)
        };
        let status = attend();
        if status.is_err() || !(keep || self.attach.detach) {
            container
                .delete(true)
                .unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
        status
    }

    fn make(&self, root: &Root) -> Result<(Container, Pid, Attachment)> {
        ensure!(
            srt_sys::mount::has_setattr(),
            "the kernel has no mount_setattr, which every container needs; use Linux 5.14 or later"
        );
        let mut bundle = Bundle::load(self.bundle)?;
        if !bundle.is_host() {
            seal::ensure()?;
        } else if !self.attach.detach && terminal::is_interactive() {
            // It has a session of its own, so the caller's terminal could not be its controlling one.
            bundle.process.set_terminal(Some(true));
        }
        let preserve_fds = self
            .attach
            .preserve_fds
            .saturating_add(if bundle.is_host() {
                0
            } else {
                systemd::pass_sockets(&mut bundle)
            });
        let attachment = Attachment::new(
            &AttachOptions {
                preserve_fds,
                ..self.attach
            },
            bundle.process.terminal() == Some(true),
        )?;
        root.check_free(self.id)?;
        let layers = match super::confine::cluster::layers(self.node, bundle.origin().as_ref())? {
            None => self
                .node
                .layers(&bundle.spec.annotations().clone().unwrap_or_default())?,
            layers => layers,
        };
        let layers = layers.or(bundle.is_host().then(Layers::default));
        let mut join = Namespaces::named_in(bundle.namespaces())?;
        if !bundle.is_host() {
            layers.iter().try_for_each(Layers::keep_off_the_node)?;
        }

        let plan = layers
            .map(|layers| Plan::new(layers, &bundle, &mut join, self.node, root))
            .transpose()?;
        let mut record = Record::new(self.id, &bundle, plan.is_some());
        record.cgroup = self.choose_cgroup(&bundle, plan.as_ref())?;
        let mut container = root.add(record)?;
        match systemd::offer_notices(&mut bundle, &container).and_then(|()| {
            self.populate(&mut container, &bundle, &attachment, &join, plan.as_ref())
        }) {
            Ok(pid) => Ok((container, pid, attachment)),
            Err(error) => {
                container
                    .delete(true)
                    .unwrap_or_else(|error| tracing::warn!("{error:#}"));
                Err(error.context("unable to start container process"))
            }
        }
    }

    fn choose_cgroup(&self, bundle: &Bundle, plan: Option<&Plan>) -> Result<Option<Cgroup>> {
        let layers = plan.map(|plan| plan.layers.stack()).unwrap_or_default();
        let limits: Vec<_> = layers.iter().map(|layer| &layer.resources).collect();
        let path = bundle
            .linux
            .cgroups_path()
            .as_deref()
            .filter(|path| !path.as_os_str().is_empty());
        let asked = Resources::new(&serde_json::to_value(bundle.linux.resources())?)?;
        if bundle.is_host() && path.is_none() && bundle.linux.resources().is_none() {
            return limits::plan(&limits, limits::WITH_SIDECAR);
        }
        let resources = limits::narrow(asked, &limits, limits::WITH_SIDECAR)?;
        let optional = self.can_spare(&resources);
        let described =
            |scope: Cgroup| scope.with_properties(bundle.spec.annotations().iter().flatten());
        let cgroup = match (path, self.systemd_cgroup) {
            (Some(name), true) => {
                Cgroup::scope(&name.to_string_lossy(), resources).and_then(described)
            }
            (None, true) => {
                Cgroup::scope(&format!(":srt:{}", self.id), resources).and_then(described)
            }
            (path, false) => Cgroup::at(
                &Path::new("/srt-runtime").join(path.unwrap_or(self.id.as_ref())),
                resources,
            ),
        };
        unless_optional(cgroup.context("linux.cgroupsPath"), optional)
    }

    /// Whether the container may go without a cgroup.
    fn can_spare(&self, resources: &Resources) -> bool {
        self.rootless && resources.first_limit().is_none()
    }

    fn make_cgroup(&self, record: &mut Record) -> Result<()> {
        if let Some(cgroup) = &record.cgroup {
            let needing = |limit| format!("the {limit} limit needs a cgroup");
            let made = cgroup.make().with_context(|| {
                cgroup
                    .resources()
                    .first_limit()
                    .map_or("linux.cgroupsPath".into(), needing)
            });
            if unless_optional(made, self.can_spare(cgroup.resources()))?.is_none() {
                let _ = cgroup.remove();
                record.cgroup = None;
            }
        }
        if record.cgroup.is_none() && !record.own_pid_namespace {
            tracing::warn!(
                "with no cgroup and no pid namespace of its own, only the container's first process can be killed"
            );
        }
        Ok(())
    }

    fn populate(
        &self,
        container: &mut Container,
        bundle: &Bundle,
        attachment: &Attachment,
        join: &Namespaces,
        plan: Option<&Plan>,
    ) -> Result<Pid> {
        std::env::set_current_dir(&bundle.folder)?;
        self.make_cgroup(&mut container.record)?;
        let mut template = Template {
            process: bundle.process.clone(),
            linux: bundle.linux.clone(),
        };
        if plan.is_some() {
            capabilities::limit(
                &mut template.process,
                capabilities::ceiling(&bundle.process),
            );
        }
        capabilities::warn_of_missing(&template.process, &template.linux)?;
        let mounts = (!bundle.is_host())
            .then(|| Mounts::plan(bundle, container.record.cgroup.as_ref()))
            .transpose()?;
        let builder = match &mounts {
            Some(mounts) => Builder::container(bundle, mounts, self.no_pivot, &container.folder)?,
            None => Builder::tenant(&bundle.linux, &container.folder)?,
        };
        let (filter, agent) = (template.filter()?, SeccompAgent::of(&bundle.linux)?);
        let listener = Listener::bind(&container.folder.entry(init::SOCKET))?;
        let init = Init {
            bundle,
            plan,
            mounts: mounts.as_ref(),
            attachment,
            listener: &listener,
            new_keyring: !self.no_new_keyring,
            no_pivot: self.no_pivot
                && !bundle.is_host()
                && bundle.makes(oci_spec::runtime::LinuxNamespaceType::Mount),
        };
        let program = Program {
            process: template.process.clone(),
            filter: filter.as_ref(),
            agent: agent.as_ref(),
            preserved: &attachment.preserved,
        };
        let place = Place {
            cgroup: container.record.cgroup.as_mut(),
            join,
            bundle: Some(bundle),
            process: &bundle.process,
            keep: attachment
                .descriptors()
                .chain(mounts.iter().flat_map(Mounts::descriptors))
                .chain(agent.iter().flat_map(SeccompAgent::descriptors))
                .chain([listener.as_fd()])
                .collect(),
        };
        let (pid, link) = spawn::spawn(place, |link| init.run(builder, program, link))?;
        tracing::debug!("container {} is being built by process {pid}", self.id);
        container.record.init = Some(Identity::of(pid)?);
        container.save()?;
        agent
            .map(|agent| agent.announce(pid, &container.report(Status::Creating)))
            .transpose()?;
        link.release()?;
        if let Some(plan) = plan {
            // The variables may hold secrets. The sidecar will have them as the workload sees them.
            template.process.set_env(None);
            plan.save(container)?;
        }
        template.save(container)?;
        if init::pauses(bundle) {
            link.wait()?;
            let (state, hooks) = (container.report(Status::Creating), &container.record.hooks);
            #[allow(deprecated)] // Docker connects the network in such a hook.
            hooks::run("prestart", hooks.prestart(), &state, None)?;
            hooks::run("createRuntime", hooks.create_runtime(), &state, None)?;
            link.send(&state, &[])?;
        }
        link.wait()?;
        net_devices::move_to(&bundle.linux, pid)?;
        attachment.announce(pid, "standard")?;
        container.record.reached = Status::Created;
        container.save()?;
        link.release()?;
        container.unlock();
        Ok(pid)
    }
}

fn unless_optional<T>(result: Result<T>, optional: bool) -> Result<Option<T>> {
    match result {
        Err(error) if optional => {
            tracing::debug!("going on without a cgroup: {error:#}");
            Ok(None)
        }
        result => result.map(Some),
    }
}
