//! The id maps and the clocks of a container's new namespaces.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{Linux, LinuxIdMapping};
use rustix::process::{Pid, getegid, geteuid};
use rustix::thread::{self, CapabilitySet};
pub use srt_sandbox::launch::join::{Namespaces, enter, is_own, make};

/// Sets the clocks of a new time namespace, before any process is in it.
pub fn shift_clocks(linux: &Linux) -> Result<()> {
    for (clock, offset) in linux.time_offsets().iter().flatten() {
        let line = format!(
            "{clock} {} {}",
            offset.secs().unwrap_or(0),
            offset.nanosecs().unwrap_or(0)
        );
        fs::write("/proc/self/timens_offsets", line)
            .with_context(|| format!("linux.timeOffsets.{clock}"))?;
    }
    Ok(())
}

/// Writes the id maps of the user namespace that `pid` has just made.
pub fn map_ids(pid: Pid, linux: &Linux) -> Result<()> {
    let held = thread::capabilities(None)?.effective;
    for (kind, map, own, right) in [
        (
            "uid",
            linux.uid_mappings(),
            geteuid().as_raw(),
            CapabilitySet::SETUID,
        ),
        (
            "gid",
            linux.gid_mappings(),
            getegid().as_raw(),
            CapabilitySet::SETGID,
        ),
    ] {
        write_map(
            pid,
            kind,
            map.as_deref().unwrap_or_default(),
            own,
            held.contains(right),
        )
        .with_context(|| format!("linux.{kind}Mappings"))?;
    }
    Ok(())
}

fn write_map(
    pid: Pid,
    kind: &str,
    map: &[LinuxIdMapping],
    own: u32,
    privileged: bool,
) -> Result<()> {
    ensure!(
        !map.is_empty(),
        "a new user namespace needs at least one mapping"
    );
    let pid = pid.as_raw_nonzero();
    let line = |range: &LinuxIdMapping| {
        format!(
            "{} {} {}\n",
            range.container_id(),
            range.host_id(),
            range.size()
        )
    };
    let text: String = map.iter().map(line).collect();
    if privileged || matches!(map, [only] if only.host_id() == own && only.size() == 1) {
        if !privileged && kind == "gid" {
            fs::write(format!("/proc/{pid}/setgroups"), "deny")?;
        }
        return Ok(fs::write(format!("/proc/{pid}/{kind}_map"), text)?);
    }
    let helper = format!("new{kind}map");
    let output = Command::new(&helper)
        .arg(pid.to_string())
        .args(text.split_ascii_whitespace())
        .output();
    let output =
        output.with_context(|| format!("running {helper}, which maps other ids than your own"))?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
