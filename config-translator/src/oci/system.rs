//! The `/proc` and `/dev` of a host bundle.

use std::path::Path;

use oci_spec::runtime::Mount;

use super::{mount, temporary_mounts};
use crate::policy::files::existing_matches;
use crate::policy::{Error, Rule};
use crate::settings::Settings;

const HARMLESS_DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
/// A device can be written through a read-only mount, but its mode cannot be changed.
const DEVICE: &str = "rbind ro nosuid noexec";
/// What the sandbox has of its own, which the host's must not replace.
const OWN: [&str; 6] = [
    "/dev/pts",
    "/dev/ptmx",
    "/dev/shm",
    "/dev/srt",
    "/dev/console",
    "/dev/mqueue",
];

pub(super) fn mounts(settings: &Settings, root_is_writable: bool) -> Result<Vec<Mount>, Error> {
    let mut mounts = vec![
        mount("proc", "proc", "/proc", "nosuid nodev noexec"),
        mount("tmpfs", "tmpfs", "/dev", "ro nosuid nodev mode=755"),
        mount(
            "devpts",
            "devpts",
            "/dev/pts",
            "nosuid noexec newinstance ptmxmode=0666 mode=0620",
        ),
    ];
    if Path::new("/proc/sys/fs/mqueue").exists() {
        mounts.push(mount(
            "mqueue",
            "mqueue",
            "/dev/mqueue",
            "nosuid nodev noexec",
        ));
    }
    mounts.extend(temporary_mounts(std::slice::from_ref(settings), true));
    let mut nodes: Vec<_> = HARMLESS_DEVICES
        .map(|name| Path::new("/dev").join(name))
        .into();
    for entry in &settings.devices {
        let pattern = entry.trim_start_matches("/dev/").trim_end_matches('/');
        let mut found = existing_matches(
            Path::new("/dev"),
            pattern,
            Rule::entry("devices", entry.as_str()),
        )?;
        found.sort();
        for node in found {
            if !OWN
                .iter()
                .map(Path::new)
                .chain(nodes.iter().map(|node| node.as_path()))
                .any(|taken| node.starts_with(taken))
            {
                nodes.push(node);
            }
        }
    }
    mounts.extend(nodes.iter().map(|node| mount("bind", node, node, DEVICE)));
    if root_is_writable && Path::new("/sys").is_dir() {
        mounts.push(mount(
            "bind",
            "/sys",
            "/sys",
            "rbind ro nosuid nodev noexec",
        ));
    }
    Ok(mounts)
}

/// What uid 0 could change in `/proc` without any capability.
pub(super) fn readonly_paths() -> Vec<String> {
    let names = "acpi asound bus driver dynamic_debug fs irq scsi sys sysrq-trigger";
    names
        .split(' ')
        .map(|name| format!("/proc/{name}"))
        .collect()
}
