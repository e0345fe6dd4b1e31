//! What the sidecar does on the node while it still has the runtime's rights, and giving those up.

use std::fs::File;
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;

use anyhow::{Context, Result};
use config_translator::policy::network::NetworkPolicy;
use oci_spec::runtime::LinuxNamespaceType as Kind;
use rustix::fs::{Gid, Uid};
use rustix::thread::{self, CapabilitySet};
use srt_proxy::listeners::Published;
use srt_proxy::{NameFiles, credentials};
use srt_sandbox::launch::privileges;

use crate::confine::Plan;
use crate::namespaces;
use crate::namespaces::Namespaces;
use crate::state::Container;

/// Moves to where the container's first process still is, and gives that namespace.
pub fn enter_outer(container: &Container, is_host: bool) -> Result<File> {
    if let Some(init) = container.record.init.filter(|_| !is_host) {
        let theirs = Namespaces::of(init.pid)?;
        container.init()?.context("the container has stopped")?;
        let enter = |kind| {
            theirs
                .get(kind)
                .map_or(Ok(()), |namespace| namespaces::enter(kind, namespace))
        };
        if theirs
            .get(Kind::Network)
            .is_some_and(|outer| !namespaces::is_own(Kind::Network, outer))
        {
            // An ordinary user has rights over it only from inside the container's user namespace.
            let entered = enter(Kind::Network)
                .or_else(|_| enter(Kind::User).and_then(|()| enter(Kind::Network)));
            entered.context("entering the container's network namespace")?;
        }
    }
    Ok(File::open("/proc/self/ns/net")?)
}

/// Binds the published ports on the container's address.
pub fn publish(policy: &NetworkPolicy, binds_low_ports: bool) -> Result<Vec<Published>> {
    let mut sets = thread::capabilities(None)?;
    if !binds_low_ports {
        sets.effective.remove(CapabilitySet::NET_BIND_SERVICE);
    }
    thread::set_capabilities(None, sets)?;
    srt_proxy::publish(policy.published(), IpAddr::V6(Ipv6Addr::UNSPECIFIED))
}

/// Read once, since the container may be able to write the originals. Where the engine gave
/// neither, the host's own resolver serves.
pub fn name_files(plan: &Plan) -> Result<Option<NameFiles>> {
    let read = |given: &Option<PathBuf>, own: &str| match given {
        Some(file) => {
            credentials::read_file(file).with_context(|| format!("reading {}", file.display()))
        }
        None => Ok(credentials::read_file(own.as_ref()).unwrap_or_default()),
    };
    if plan.hosts.is_none() && plan.resolv_conf.is_none() {
        return Ok(None);
    }
    let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
    Ok(Some(NameFiles {
        hosts: text(read(&plan.hosts, "/etc/hosts")?),
        resolv_conf: text(read(&plan.resolv_conf, "/etc/resolv.conf")?),
    }))
}

/// As root, a fault in the proxy would open the node's secrets and the engine's socket. It keeps
/// the right to end the container.
pub fn become_nobody() -> Result<()> {
    let (user, group) = (Uid::from_raw(65534), Gid::from_raw(65534));
    privileges::keep_only(CapabilitySet::KILL | CapabilitySet::SETUID | CapabilitySet::SETGID)?;
    thread::set_keep_capabilities(true)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_res_uid(user, user, user)?;
    privileges::keep_only(CapabilitySet::KILL)
}
