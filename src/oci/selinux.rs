//! SELinux's labels, applied as runc does.

use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::runtime::Process;

pub fn is_enabled() -> bool {
    // Until a policy is loaded, every process has the label `kernel`.
    Path::new("/sys/fs/selinux/enforce").exists()
        && !std::fs::read("/proc/self/attr/current")
            .is_ok_and(|label| label.starts_with(b"kernel\0"))
}

pub fn label_of(process: &Process) -> Option<&str> {
    process
        .selinux_label()
        .as_deref()
        .filter(|label| !label.is_empty())
}

/// Gives the process's label to one `attribute` of this thread: `exec`, `keycreate` or `current`.
pub fn set(attribute: &str, process: &Process) -> Result<()> {
    let Some(label) = label_of(process) else {
        return Ok(());
    };
    let write = || {
        let mut file = std::fs::File::options()
            .write(true)
            .open(format!("/proc/thread-self/attr/{attribute}"))?;
        // An image could have put something else there, to keep the runtime's label.
        anyhow::ensure!(
            rustix::fs::fstatfs(&file)?.f_type == rustix::fs::PROC_SUPER_MAGIC,
            "/proc is not a procfs"
        );
        Ok(std::io::Write::write_all(&mut file, label.as_bytes())?)
    };
    write().with_context(|| format!("process.selinuxLabel: cannot set {attribute} to {label}"))
}
