//! Checking a finished container's `/proc`, which the guard is about to trust.
//!
//! A link in one volume can lead a later mount anywhere, and can be swapped at any time, so only the
//! result tells.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::Linux;
use rustix::fs::{self, Mode, OFlags, ResolveFlags};

/// What lxcfs and the like may replace. Anything else could deceive the runtime.
const REPLACEABLE: &str = "cpuinfo diskstats loadavg meminfo net/dev slabinfo stat swaps uptime \
    sys/crypto/fips_enabled sys/kernel/ns_last_pid";

pub fn is_replaceable(name: &Path) -> bool {
    REPLACEABLE
        .split_ascii_whitespace()
        .any(|file| name == Path::new(file))
}

pub fn verify(linux: &Linux) -> Result<()> {
    let proc = fs::open(
        "/proc",
        OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let own = fs::readlinkat(&proc, "self", Vec::new())
        .is_ok_and(|pid| pid.to_str() == Ok(&std::process::id().to_string()));
    ensure!(
        own && fs::fstatfs(&proc)?.f_type == fs::PROC_SUPER_MAGIC,
        "mounts: one has come to lie over /proc"
    );
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let table = fs::openat2(
        &proc,
        "self/mountinfo",
        flags,
        Mode::empty(),
        ResolveFlags::NO_XDEV,
    );
    let mut bytes = Vec::new();
    std::io::Read::read_to_end(
        &mut File::from(table.context("mounts: one has come to lie inside /proc")?),
        &mut bytes,
    )?;
    let covered: Vec<_> = linux
        .masked_paths()
        .iter()
        .chain(linux.readonly_paths())
        .flatten()
        .collect();
    for point in String::from_utf8_lossy(&bytes)
        .lines()
        .filter_map(|line| line.split(' ').nth(4))
    {
        let is_expected =
            |name: &str| is_replaceable(name.as_ref()) || covered.iter().any(|path| point == *path);
        ensure!(
            point.strip_prefix("/proc/").is_none_or(is_expected),
            "mounts: one has come to lie inside /proc, at {point}"
        );
    }
    Ok(())
}

/// Without `pivot_root` the host's mounts stay in the namespace, and a whole procfs or sysfs among them
/// would let the container mount one with nothing masked.
pub fn detach_hosts(rootfs: &Path) -> Result<()> {
    let table = std::fs::read("/proc/thread-self/mountinfo")?;
    for line in String::from_utf8_lossy(&table).lines().rev() {
        let (place, kind) = (
            line.split(' ').nth(4),
            line.split(" - ")
                .nth(1)
                .and_then(|rest| rest.split(' ').next()),
        );
        let place = place
            .map(|place| place.replace("\\040", " "))
            .filter(|place| !Path::new(place).starts_with(rootfs));
        if let Some(place) = place.filter(|_| matches!(kind, Some("proc" | "sysfs"))) {
            // One that is locked is covered by libcontainer.
            let _ = rustix::mount::unmount(place, rustix::mount::UnmountFlags::DETACH);
        }
    }
    Ok(())
}
