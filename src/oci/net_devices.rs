//! `linux.netDevices`: moving the host's interfaces into a container, with their addresses.

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use libcontainer::network::address::AddressClient;
use libcontainer::network::link::LinkClient;
use libcontainer::network::network_device::{
    dev_change_net_namespace, resolve_device_name, setup_addresses_in_network_namespace,
};
use libcontainer::network::wrapper::create_network_client;
use oci_spec::runtime::{Linux, LinuxNamespaceType as Kind};
use rustix::process::Pid;

pub fn move_to(linux: &Linux, pid: Pid) -> Result<()> {
    for (name, device) in linux.net_devices().iter().flatten() {
        let moved = || {
            let inside = File::open(format!("/proc/{pid}/ns/net"))?;
            let addresses = dev_change_net_namespace(name, inside.as_raw_fd(), device)?;
            let raise = || {
                super::namespaces::enter(Kind::Network, &inside)?;
                let (name, mut links) = (
                    resolve_device_name(device, name),
                    LinkClient::new(create_network_client())?,
                );
                let index = links.get_by_name(name)?.header.index;
                setup_addresses_in_network_namespace(
                    &addresses,
                    index,
                    name,
                    &mut AddressClient::new(create_network_client())?,
                )?;
                anyhow::Ok(links.set_up(index)?)
            };
            std::thread::scope(|scope| scope.spawn(raise).join())
                .ok()
                .context("raising it")?
        };
        moved().with_context(|| format!("linux.netDevices: {name}"))?;
    }
    Ok(())
}
