//! `features`: which parts of the runtime specification are supported.

use serde_json::{Value, json};
use srt_oci::OCI_VERSION;

const MOUNT_OPTIONS: &str = "\
    async atime bind defaults dev diratime dirsync exec idmap iversion lazytime loud noatime nodev \
    nodiratime noexec noiversion nolazytime norelatime nostrictatime nosuid nosymfollow private \
    ratime rbind rdev rdiratime relatime rexec ridmap rnoatime rnodev rnodiratime rnoexec rnorelatime \
    rnostrictatime rnosuid rnosymfollow ro rprivate rrelatime rro rrw rshared rslave \
    rstrictatime rsuid rsymfollow runbindable rw shared silent slave strictatime suid symfollow \
    sync tmpcopyup unbindable";

pub fn describe() -> Value {
    let each = |prefix: &str, names: &str| -> Value {
        names
            .split_ascii_whitespace()
            .map(|name| format!("{prefix}{name}"))
            .collect()
    };
    let capabilities = rustix::thread::CapabilitySet::all()
        .iter_names()
        .map(|(name, _)| format!("CAP_{name}"));
    let flags = each("SECCOMP_FILTER_FLAG_", "TSYNC SPEC_ALLOW LOG");
    json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": OCI_VERSION,
        "hooks": each("", "prestart createRuntime createContainer startContainer poststart poststop"),
        "mountOptions": each("", MOUNT_OPTIONS),
        "linux": {
            "namespaces": each("", "cgroup ipc mount network pid time user uts"),
            "capabilities": capabilities.collect::<Value>(),
            "cgroup": {"v1": true, "v2": true, "systemd": true, "systemdUser": true, "rdma": false},
            "seccomp": {
                "enabled": true,
                "actions": each("SCMP_ACT_", "ALLOW ERRNO KILL KILL_PROCESS KILL_THREAD LOG NOTIFY TRACE TRAP"),
                "operators": each("SCMP_CMP_", "EQ GE GT LE LT MASKED_EQ NE"),
                "archs": each("SCMP_ARCH_", if cfg!(target_arch = "x86_64") { "X86_64 X86" } else { "AARCH64" }),
                "knownFlags": flags,
                "supportedFlags": flags,
            },
            "apparmor": {"enabled": true},
            "selinux": {"enabled": true},
            "intelRdt": {"enabled": false},
            "mountExtensions": {"idmap": {"enabled": true}},
            "netDevices": {"enabled": true},
            "memoryPolicy": {
                "modes": each("MPOL_", "BIND DEFAULT INTERLEAVE LOCAL PREFERRED PREFERRED_MANY WEIGHTED_INTERLEAVE"),
                "flags": each("MPOL_F_", "NUMA_BALANCING RELATIVE_NODES STATIC_NODES"),
            },
        },
    })
}
