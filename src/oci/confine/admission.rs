//! Which containers can be held to a policy at all.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use config_translator::settings::Settings;
use oci_spec::runtime::LinuxNamespaceType as Kind;
use rustix::thread::CapabilitySet;
use srt_sandbox::cgroup::allows_all_devices;
use srt_sandbox::launch;
use srt_sandbox::launch::level::{guard_obstacle, refuse_lenient};

use crate::bundle::Bundle;
use crate::capabilities::Sets;
use crate::namespaces::{Namespaces, is_own};

pub fn check(bundle: &Bundle, join: &Namespaces, layers: &[Settings]) -> Result<()> {
    if let Some(obstacle) = guard_obstacle() {
        bail!("a policy cannot be enforced here, since the guard cannot run: {obstacle}");
    }
    layers.iter().try_for_each(refuse_lenient)?;
    launch::terminal::refuse_folders()?;
    ensure!(
        bundle.makes(Kind::Mount),
        "linux.namespaces: a container with a policy needs a new mount namespace"
    );
    ensure!(
        !crate::seccomp_agent::is_wanted(&bundle.linux)?,
        "linux.seccomp: a process can have one listener, and under a policy that is the guard's, so SCMP_ACT_NOTIFY cannot be used"
    );

    let is_admin = Sets::of(&bundle.process)
        .bounding
        .contains(CapabilitySet::SYS_ADMIN);
    let devices = bundle
        .linux
        .resources()
        .as_ref()
        .and_then(|resources| resources.devices().as_deref());
    ensure!(
        !is_admin && !devices.is_some_and(allows_all_devices),
        "the container is privileged (it has CAP_SYS_ADMIN or every device), and could undo its policy; \
         run it without those, or under another runtime"
    );
    ensure!(
        bundle.makes(Kind::Pid)
            || join
                .get(Kind::Pid)
                .is_some_and(|namespace| !is_own(Kind::Pid, namespace)),
        "the container shares the host's pid namespace, where no policy could hold it; \
         run it without --pid=host or hostPID, or under another runtime"
    );
    if bundle.is_host() {
        check_host(bundle)
    } else {
        check_image(bundle, layers)
    }
}

fn check_image(bundle: &Bundle, layers: &[Settings]) -> Result<()> {
    ensure!(
        layers.iter().all(|layer| layer.devices.is_empty()),
        "devices: a container's settings cannot name the host's devices; have the engine pass them"
    );
    let mounts = bundle.spec.mounts().as_deref().unwrap_or_default();
    let options = mounts
        .iter()
        .flat_map(|mount| mount.options().iter().flatten());
    ensure!(
        !options
            .chain(bundle.linux.rootfs_propagation())
            .any(|word| word == "shared" || word == "rshared"),
        "a mount is shared, so the policy's own mounts would appear on the host; use rslave or HostToContainer"
    );
    for (path, kind) in [("/proc", "proc"), ("/dev", "tmpfs")] {
        let last = mounts
            .iter()
            .rfind(|mount| mount.destination() == Path::new(path));
        let fresh = last.is_some_and(|mount| mount.typ().as_deref() == Some(kind));
        ensure!(
            fresh,
            "mounts: a container with a policy needs a {kind} filesystem at {path}"
        );
    }
    Ok(())
}

fn check_host(bundle: &Bundle) -> Result<()> {
    launch::namespaces::flags(&bundle.linux)?;
    let linux = &bundle.linux;
    for (key, present) in [
        ("hostname", bundle.spec.hostname().is_some()),
        ("domainname", bundle.spec.domainname().is_some()),
        (
            "linux.devices",
            linux.devices().iter().flatten().next().is_some(),
        ),
        (
            "linux.rootfsPropagation",
            linux.rootfs_propagation().is_some(),
        ),
        (
            "linux.sysctl",
            linux.sysctl().iter().flatten().next().is_some(),
        ),
    ] {
        ensure!(
            !present,
            "{key} is not supported in a bundle whose root is /"
        );
    }
    let (wanted, own) = (
        bundle.process.user().uid(),
        rustix::process::geteuid().as_raw(),
    );
    ensure!(
        wanted == own,
        "the bundle was written for user {wanted}, and you are {own}; run `srt-runtime bundle` again"
    );
    Ok(())
}
