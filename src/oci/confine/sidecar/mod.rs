//! A container's sidecar: it runs the proxy, records refusals and answers later commands, from
//! outside the container but inside its cgroup. It ends with the container, and the container with it.

mod outside;
mod serving;

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use config_translator::policy::network::{NetworkPolicy, Parents};
use nix::sys::signal::SigSet;
use oci_spec::runtime::LinuxNamespaceType as Kind;
use outside::{become_nobody, enter_outer, name_files, publish};
use srt_proxy::Proxy;
use srt_proxy::credentials::Secrets;
use srt_proxy::listeners::Listeners;
use srt_sandbox::launch::network::Layout;
use srt_sandbox::launch::watcher::Watcher;
use srt_sandbox::launch::{confine, helper};
use srt_sandbox::logs::{Log, Recorder, Scope};
use srt_sys::channel::Channel;
use srt_sys::identity::{Identity, Process};
use srt_sys::link::{Link, Listener};
use srt_sys::procfs::is_rootless;

use super::control::{Member, Request};
use super::entry::Entry;
use super::{Plan, control, journal, pod};
use crate::state::{Container, Status};

/// Forks the sidecar, which releases the process at the far end of `first`. Returns once the program
/// runs.
pub fn start(container: &mut Container, first: Link, tether: Option<&Process>) -> Result<()> {
    let plan = Plan::of(container)?;
    let mut owner = plan.owner()?;
    owner
        .iter_mut()
        .try_for_each(|owner| pod::lend_weight(container, owner))?;
    let init = container
        .init()?
        .context("cannot start a container that has stopped")?;
    let mut cgroup = container.record.cgroup.clone();
    let folders = owner
        .iter()
        .chain([&*container])
        .map(|container| container.folder.as_fd());
    let keep: Vec<_> = folders
        .chain([first.as_fd(), init.as_fd()])
        .chain(tether.map(AsFd::as_fd))
        .collect();
    let (pid, link) = helper::fork(c"srt-sidecar", cgroup.as_mut(), &keep, |starter| {
        // A signal to the engine's process group, or to all of the cgroup, is not meant for it.
        SigSet::all().thread_block()?;
        helper::detach()?;
        starter.wait()?;
        let sidecar = Sidecar::set_up(container, owner.as_ref(), &plan, &first, &init)?;
        let inner = sidecar
            .entry
            .namespaces
            .get(Kind::Network)
            .filter(|_| owner.is_none());
        starter.send(
            &inner
                .map(|inner| inner.metadata().map(|inner| inner.ino()))
                .transpose()?,
            &[],
        )?;
        first.release()?;
        sidecar.serve(&first, starter, tether.unwrap_or(&init));
        Ok(())
    })?;
    drop(first);
    container.record.sidecar = Some(Identity::of(pid)?);
    container.save()?;
    link.release()?;
    container.record.inner_network = link.receive()?.0;
    if let Some(inode) = container.record.inner_network {
        container.save()?;
        pod::remember(container, inode)?;
    }
    link.next::<()>().map(drop)
}

struct Sidecar<'a> {
    plan: &'a Plan,
    init: &'a Process,
    control: Listener,
    entry: Entry,
    outer: File,
    /// A member of a pod leaves it asleep.
    proxy: Proxy,
    recorder: Recorder,
    /// The guard's reports. For a member, those of the pod's proxy follow.
    reports: Vec<Channel>,
    /// `resources.timeout`, which counts from the start of the program.
    timeout: Option<Duration>,
    is_host: bool,
    watcher: Watcher,
}

impl<'a> Sidecar<'a> {
    fn set_up(
        container: &Container,
        owner: Option<&Container>,
        plan: &'a Plan,
        first: &Link,
        init: &'a Process,
    ) -> Result<Self> {
        let is_host = container.record.is_host();
        let outer = enter_outer(container, is_host)?;
        // The guard sets itself up meanwhile.
        first.send(&container.report(Status::Created), &[])?;

        let layers = plan.layers.stack();
        let policy = NetworkPolicy::new(&layers)?;
        let published = match (owner, is_host) {
            (Some(_), _) => Vec::new(),
            (None, true) => srt_proxy::publish(&policy, Ipv4Addr::LOCALHOST.into())?,
            (None, false) => publish(&policy, plan.binds_low_ports)?,
        };
        // A container's variables are its image's to set, and must not choose where traffic goes.
        let variables: Vec<_> = std::env::vars_os().filter(|_| is_host).collect();
        let names = name_files(plan)?;
        let options = srt_proxy::Options {
            parents: Parents::from_variables(&variables),
            names: names.clone(),
            ask: None,
        };
        let node_log = plan
            .event_log
            .as_deref()
            .map(|file| Log::open(file, Scope::Violations))
            .transpose()
            .context("eventLog")?;
        let logs = [journal::create(container)?]
            .into_iter()
            .chain(node_log)
            .map(|log| log.of_container(&container.record.id));
        // A container's own settings cannot keep its refusals from the operator who gave it a profile.
        let recorder = Recorder::new(&layers[0], &plan.command, logs.collect(), false);
        let control = Listener::bind(&container.folder.entry(control::SOCKET))?;
        let mut proxy = Proxy::new(policy, options);

        let ((layout, secrets), fds) = first.receive::<(Layout, Secrets)>()?;
        let (guard, events, listeners) = channels(fds)?;
        let entry = Entry::receive(first)?;
        let (start, mut inside) = first.receive()?;
        let inside = inside
            .pop()
            .context("the sidecar has too many open files")?;
        let (watcher, refreshed) = Watcher::start(&layers, start, &secrets, inside.into())?;
        let mut reports = vec![events];
        if let Some(owner) = owner {
            let (ours, theirs) = Channel::pair()?;
            control::ask(
                owner,
                &Request::Join(Box::new(Member { secrets, names })),
                &[guard.as_fd(), theirs.as_fd(), refreshed.as_fd()],
            )?
            .wait()?;
            reports.push(ours);
        } else {
            proxy.serve(
                Listeners {
                    guard: Some(guard),
                    refreshed: Some(refreshed),
                    published,
                    ..layout.listeners(listeners)
                },
                recorder.reporter(),
                secrets,
            );
        }
        owner
            .into_iter()
            .chain([container])
            .try_for_each(|container| helper::hang_up(&container.folder))?;
        if !is_host && !is_rootless() {
            become_nobody().context("giving up root")?;
        }
        confine::sidecar(&[])?;
        let timeout = layers
            .iter()
            .filter_map(|layer| layer.resources.timeout)
            .min();
        Ok(Self {
            plan,
            init,
            control,
            entry,
            outer,
            proxy,
            recorder,
            reports,
            timeout,
            watcher,
            is_host,
        })
    }
}

/// Two channels, and the descriptors that follow them.
fn channels(fds: Vec<OwnedFd>) -> Result<(Channel, Channel, Vec<OwnedFd>)> {
    let mut fds = fds.into_iter();
    let (Some(first), Some(second)) = (fds.next(), fds.next()) else {
        bail!("the sidecar has too many open files");
    };
    Ok((first.into(), second.into(), fds.collect()))
}
