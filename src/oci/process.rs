//! Reading the `process` of a bundle or of `exec`.

use anyhow::{Result, ensure};
use oci_spec::runtime::{Capability, Process};
use serde::Deserialize;
use serde_json::Value;

/// Scheduler flags as the specification writes them, and as oci-spec reads them.
const FLAGS: [(&str, &str); 2] = [
    ("SCHED_FLAG_RESET_ON_FORK", "SCHED_RESET_ON_FORK"),
    ("SCHED_FLAG_DL_OVERRUN", "SCHED_FLAG_D_L_OVERRUN"),
];

/// Rewrites what the specification allows and oci-spec refuses. Says whether there was any.
pub fn respell(process: &mut Value) -> bool {
    let before = process.clone();
    let sets = process
        .get_mut("capabilities")
        .and_then(Value::as_object_mut);
    for (set, names) in sets.into_iter().flatten() {
        if let Value::Array(names) = names {
            names.retain(|name| {
                let is_unknown = name.is_string() && Capability::deserialize(name).is_err();
                if is_unknown {
                    tracing::warn!("process.capabilities.{set}: {name} is unknown, and left out");
                }
                !is_unknown
            });
        }
    }
    let flags = process
        .pointer_mut("/scheduler/flags")
        .and_then(Value::as_array_mut);
    for flag in flags.into_iter().flatten() {
        if let Some((_, read)) = FLAGS.iter().find(|(written, _)| flag == written) {
            *flag = (*read).into();
        }
    }
    if let Some(Value::Object(lists)) = process.get_mut("execCPUAffinity") {
        lists.retain(|_, cpus| cpus != "");
    }
    *process != before
}

/// Refuses what cannot be honoured.
pub fn check(process: &Process) -> Result<()> {
    ensure!(
        process.args().iter().flatten().next().is_some(),
        "process.args is empty"
    );
    ensure!(
        !process
            .args()
            .iter()
            .flatten()
            .any(|word| word.contains('\0')),
        "process.args holds a NUL byte"
    );
    ensure!(
        process.cwd().is_absolute(),
        "process.cwd must be an absolute path"
    );
    let user = process.user();
    let mut ids = user
        .additional_gids()
        .iter()
        .flatten()
        .copied()
        .chain([user.uid(), user.gid()]);
    // To the kernel this id means "leave it as it is", which would be root.
    ensure!(
        ids.all(|id| id != u32::MAX),
        "process.user: {} is not an id",
        u32::MAX
    );
    for (at, variable) in process.env().iter().flatten().enumerate() {
        let named = variable
            .split_once('=')
            .is_some_and(|(name, _)| !name.is_empty());
        ensure!(
            named && !variable.contains('\0'),
            "process.env[{at}] is not of the form NAME=VALUE"
        );
    }
    ensure!(
        super::selinux::label_of(process).is_none() || super::selinux::is_enabled(),
        "process.selinuxLabel: selinux label is specified in config, but selinux is disabled or not supported"
    );
    if let Some(profile) = process
        .apparmor_profile()
        .as_ref()
        .filter(|name| !name.is_empty())
    {
        let enabled = libcontainer::apparmor::is_enabled().unwrap_or(false);
        ensure!(
            enabled,
            "process.apparmorProfile is {profile:?}, but AppArmor is off on this host"
        );
    }
    Ok(())
}
