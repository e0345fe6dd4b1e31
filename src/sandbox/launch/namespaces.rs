//! The namespaces of a host bundle, and the ids of its user namespace.

use std::fmt::Write;
use std::{fs, io};

use anyhow::{Result, ensure};
use oci_spec::runtime::{Linux, LinuxNamespaceType as Kind};
use rustix::process::{Gid, Pid, PidfdFlags, Uid};
use rustix::thread::UnshareFlags;

/// The namespaces to make. A host bundle must ask for a new one of each kind but cgroup: the host's
/// cgroup mounts are in view, and Java fails if its own path does not fit them.
pub fn flags(linux: &Linux) -> Result<UnshareFlags> {
    let listed = linux.namespaces().as_deref().unwrap_or_default();
    let mut flags = UnshareFlags::empty();
    for (kind, flag) in [
        (Kind::User, UnshareFlags::NEWUSER),
        (Kind::Mount, UnshareFlags::NEWNS),
        (Kind::Pid, UnshareFlags::NEWPID),
        (Kind::Ipc, UnshareFlags::NEWIPC),
        (Kind::Uts, UnshareFlags::NEWUTS),
        (Kind::Network, UnshareFlags::NEWNET),
    ] {
        let is_new = listed
            .iter()
            .any(|namespace| namespace.typ() == kind && namespace.path().is_none());
        ensure!(
            is_new,
            "linux.namespaces: a bundle whose root is / needs a new {kind} namespace"
        );
        flags |= flag;
    }
    Ok(flags)
}

/// In the new user namespace: maps the one user and group that an ordinary user may.
pub fn map_self(user: Uid, group: Gid) -> io::Result<()> {
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))
}

/// From outside, as root: maps every id that exists here to itself in the namespace of `child`.
pub fn map_everyone(child: Pid) -> io::Result<()> {
    let child = srt_sys::procfs::number_of(fs::File::open("/proc")?, child, PidfdFlags::empty())?;
    for name in ["uid_map", "gid_map"] {
        let mut map = String::new();
        for line in fs::read_to_string(format!("/proc/self/{name}"))?.lines() {
            if let [first, _, count] = line.split_whitespace().collect::<Vec<_>>()[..] {
                let _ = writeln!(map, "{first} {first} {count}");
            }
        }
        fs::write(format!("/proc/{child}/{name}"), map)?;
    }
    Ok(())
}
