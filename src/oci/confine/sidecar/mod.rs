//! A container's sidecar: it runs the proxy, records refusals and answers later commands, from
//! outside the container but inside its cgroup. It ends with the container, and the container with it.

mod outside;
mod remarks;
mod serving;
mod upkeep;

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use config_translator::policy::network::{NetworkPolicy, Parents};
use nix::sys::signal::SigSet;
use oci_spec::runtime::LinuxNamespaceType as Kind;
use outside::{become_nobody, enter_outer, name_files, publish};
use srt_protocol::control::{Description, Registry};
use srt_proxy::Proxy;
use srt_proxy::credentials::Secrets;
use srt_proxy::listeners::Listeners;
use srt_sandbox::control::{Backend, LiveRules, Server, Session};
use srt_sandbox::launch::entry::Entry;
use srt_sandbox::launch::network::Layout;
use srt_sandbox::launch::notices::ToInit;
use srt_sandbox::launch::plan::Screen;
use srt_sandbox::launch::reports::Reports;
use srt_sandbox::launch::supervisor::{Clock, Supervisor};
use srt_sandbox::launch::watcher::Watcher;
use srt_sandbox::launch::{confine, helper};
use srt_sandbox::logs::Recorder;
use srt_sys::channel::Channel;
use srt_sys::identity::{Identity, Process};
use srt_sys::link::{Failure, Link, Listener};
use srt_sys::procfs::is_rootless;

use super::cluster::Follower;
use super::handover::{self, Member, Request};
use super::{Plan, journal, node_log, pod, podman};
use crate::state::{Container, Status};
use upkeep::Upkeep;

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
    let siblings = plan
        .outer
        .map(|outer| pod::Siblings::lock(container, outer))
        .transpose()?;
    let sibling = siblings.as_ref().and_then(|siblings| siblings.inner(&plan));
    let log = plan
        .event_log
        .as_deref()
        .map(node_log::start)
        .transpose()?
        .flatten();
    let folders = owner
        .iter()
        .chain([&*container])
        .map(|container| container.folder.as_fd());
    let keep: Vec<_> = folders
        .chain([first.as_fd(), init.as_fd()])
        .chain(tether.map(AsFd::as_fd))
        .chain(sibling.iter().map(AsFd::as_fd))
        .chain(log.iter().map(AsFd::as_fd))
        .collect();
    let (pid, link) = helper::fork(c"srt-sidecar", cgroup.as_mut(), &keep, |starter| {
        // A signal to the engine's process group, or to all of the cgroup, is not meant for it.
        SigSet::all().thread_block()?;
        helper::detach()?;
        starter.wait()?;
        let sidecar = Sidecar::set_up(
            container,
            owner.as_ref(),
            &plan,
            &first,
            &init,
            (sibling.as_ref(), log.as_ref()),
        )
        .map_err(|error| first_cause(&first, error))?;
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
        first
            .release()
            .map_err(|error| first_cause(&first, error))?;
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
        // A sibling's has no one owner.
        if sibling.is_none() {
            pod::remember(container, inode)?;
        }
    }
    link.next::<()>()?;
    drop((siblings, log));
    podman::declare_ports(&plan.podman, container)
}

/// The guard sets itself up beside the sidecar. If it has failed, `error` only follows from that.
fn first_cause(guard: &Link, error: anyhow::Error) -> anyhow::Error {
    let has_spoken = srt_sys::poll::wait([guard.as_fd()], Some(Instant::now()))
        .is_ok_and(|ready| !ready[0].is_empty());
    if !has_spoken || error.is::<Failure>() {
        return error;
    }
    let reason = guard.next::<()>().err();
    reason
        .filter(|reason| reason.is::<Failure>())
        .unwrap_or(error)
}

struct Sidecar<'a> {
    plan: &'a Plan,
    init: &'a Process,
    handover: Listener,
    entry: Entry,
    screen: Screen,
    outer: File,
    /// A member of a pod leaves its proxy asleep, and has the reports of the pod's after its guard's.
    supervisor: Supervisor,
    session: Arc<Session>,
    /// `resources.timeout`, which counts from the start of the program.
    timeout: Option<Duration>,
    is_host: bool,
    upkeep: Upkeep,
}

impl<'a> Sidecar<'a> {
    fn set_up(
        container: &Container,
        owner: Option<&Container>,
        plan: &'a Plan,
        first: &Link,
        init: &'a Process,
        (sibling, log): (Option<&File>, Option<&std::io::PipeWriter>),
    ) -> Result<Self> {
        let is_host = container.record.is_host();
        let outer = enter_outer(container, is_host)?;
        // The guard sets itself up meanwhile.
        first.send(
            &container.report(Status::Created),
            &Vec::from_iter(sibling.map(AsFd::as_fd)),
        )?;

        let layers = plan.layers.stack();
        let policy = NetworkPolicy::new(&layers)?;
        let published = match (owner, is_host) {
            (Some(_), _) => Vec::new(),
            _ if sibling.is_some() => Vec::new(),
            (None, true) => srt_proxy::publish(policy.published(), Ipv4Addr::LOCALHOST.into())?,
            (None, false) => publish(&policy, plan.binds_low_ports)?,
        };
        // A container's variables are its image's to set, and must not choose where traffic goes.
        let variables: Vec<_> = std::env::vars_os().filter(|_| is_host).collect();
        let names = name_files(plan)?;

        let node_log = plan
            .event_log
            .as_deref()
            .map(|file| node_log::open(file, log))
            .transpose()
            .context("eventLog")?;
        let follower = plan
            .origin
            .as_ref()
            .filter(|_| plan.layers.cluster.is_some())
            .map(Follower::open)
            .transpose()?;
        let logs = [journal::create(container)?]
            .into_iter()
            .chain(node_log)
            .chain(follower.as_ref().map(Follower::log).transpose()?)
            .map(|log| {
                log.of_container(&container.record.id)
                    .of_pod(plan.origin.clone())
            });
        // A container's own settings cannot keep its refusals from the operator who gave it a profile.
        let recorder = Recorder::new(&layers[0], &plan.command, logs.collect(), false);
        let handover = Listener::bind(&container.folder.entry(handover::SOCKET))?;
        let claim = Registry::new(container.folder.root()).claim(&container.control_name())?;
        let description = Description {
            name: Some(claim.name.clone()),
            socket: Some(claim.path().to_string_lossy().into_owned()),
            command: Some(plan.command.clone()),
            is_container: true,
            ..Description::default()
        };
        let session = Session::new(description, &layers[layers.len() - 1], recorder, Vec::new());
        let options = srt_proxy::Options {
            parents: Parents::from_variables(&variables),
            names: names.clone(),
            ask: session.asker(),
            reviewer: Some(session.reviewer()),
        };
        let waiting = policy
            .published()
            .iter()
            .copied()
            .filter(|_| sibling.is_some())
            .collect();
        let upkeep = Upkeep::new(plan, follower, waiting)?;
        let mut proxy = Proxy::new(policy, options);

        let ((layout, secrets), fds) = first.receive::<(Layout, Secrets)>()?;
        let (guard, events, listeners) = channels(fds)?;
        let (entry, (screen, _)) = (Entry::receive(first)?, first.receive()?);
        let gate = Arc::new(Channel::from(entry.gate.as_fd().try_clone_to_owned()?));
        let (start, mut inside) = first.receive()?;
        let inside = inside
            .pop()
            .context("the sidecar has too many open files")?;
        srt_sandbox::launch::mounts::label_with(plan.mount_label.as_deref());
        let (watcher, refreshed) = Watcher::start(&layers, start, &secrets, inside.into())?;
        let mut reports = vec![events];
        if let Some(owner) = owner {
            let (ours, theirs) = Channel::pair()?;
            handover::ask(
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
                upkeep.remarks.reporting_to(session.reporter()),
                secrets,
            );
        }
        owner
            .into_iter()
            .chain([container])
            .try_for_each(|container| helper::hang_up(&container.folder))?;
        if owner.is_none()
            && plan.has_own_address
            && (plan.origin.is_some() || !plan.podman.is_empty())
        {
            // For the ports that are declared later. No workload is in this namespace.
            let _ = std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
        }
        if !is_host && !is_rootless() {
            become_nobody().context("giving up root")?;
        }
        confine::sidecar(&[], upkeep.folder())?;
        let timeout = layers
            .iter()
            .filter_map(|layer| layer.resources.timeout)
            .min();
        let reports = reports
            .into_iter()
            .map(|channel| Reports::new(channel, &session, &gate, false))
            .collect();
        let server = Some(Server {
            claim,
            session: Arc::clone(&session),
        });
        let mut supervisor = Supervisor {
            proxy,
            init: Arc::clone(&gate),
            watcher: Some(watcher),
            reports,
            server,
            clock: Clock::default(),
        };
        let address = if is_host {
            Ipv4Addr::LOCALHOST.into()
        } else {
            std::net::Ipv6Addr::UNSPECIFIED.into()
        };
        let (ceilings, own) = plan.layers.enforced();
        let enforcer = supervisor.enforcer(true, Some(address), ceilings.len());
        let rules = LiveRules::new(ceilings, own, enforcer).with_proxy_of(plan.shares_with.clone());
        session.attach(Backend {
            rules,
            commands: None,
            close: Box::new(move || _ = gate.send(&ToInit::Close, &[])),
        });
        Ok(Self {
            plan,
            init,
            handover,
            entry,
            screen,
            outer,
            supervisor,
            session,
            timeout,
            is_host,
            upkeep,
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

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn the_guards_failure_is_reported_in_place_of_what_followed_from_it() {
        let (guard, sidecar) = Link::pair().unwrap();
        assert_eq!(first_cause(&sidecar, anyhow!("own")).to_string(), "own");
        guard.fail(&anyhow!("no label"));
        drop(guard);
        let broken = sidecar.release().unwrap_err();
        assert_eq!(first_cause(&sidecar, broken).to_string(), "no label");
    }
}
