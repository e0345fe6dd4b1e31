//! `spec`: a starting `config.json`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::process::{getegid, geteuid};
use serde_json::{Value, json};
use srt_oci::OCI_VERSION;
use srt_sandbox::cgroup::is_unified;

pub fn write(bundle: &Path, rootless: bool) -> Result<()> {
    let path = bundle.join("config.json");
    let text = serde_json::to_string_pretty(&starting_spec(rootless))? + "\n";
    File::create_new(&path)
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("making {}", path.display()))
}

fn starting_spec(rootless: bool) -> Value {
    let words = |text: &str| text.split_ascii_whitespace().collect::<Value>();
    let mount = |destination: &str, kind: &str, source: &str, options: &str| json!({"destination": destination, "type": kind, "source": source, "options": words(options)});
    let terminals = format!(
        "nosuid noexec newinstance ptmxmode=0666 mode=0620{}",
        if rootless { "" } else { " gid=5" }
    );
    let capabilities = words("CAP_AUDIT_WRITE CAP_KILL CAP_NET_BIND_SERVICE");
    let kinds = [
        "pid",
        "ipc",
        "uts",
        "mount",
        if rootless { "user" } else { "network" },
    ];
    let namespaces = kinds.into_iter().chain(is_unified().then_some("cgroup"));
    let mut spec = json!({
        "ociVersion": OCI_VERSION,
        "process": {
            "terminal": true,
            "user": {"uid": 0, "gid": 0},
            "args": ["sh"],
            "env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "TERM=xterm"],
            "cwd": "/",
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            "rlimits": [{"type": "RLIMIT_NOFILE", "hard": 1024, "soft": 1024}],
            "noNewPrivileges": true,
        },
        "root": {"path": "rootfs", "readonly": true},
        "hostname": "srt",
        "mounts": [
            mount("/proc", "proc", "proc", "nosuid noexec nodev"),
            mount("/dev", "tmpfs", "tmpfs", "nosuid strictatime mode=755 size=65536k"),
            mount("/dev/pts", "devpts", "devpts", &terminals),
            mount("/dev/shm", "tmpfs", "shm", "nosuid noexec nodev mode=1777 size=65536k"),
            mount("/dev/mqueue", "mqueue", "mqueue", "nosuid noexec nodev"),
            // Mounting sysfs takes a network namespace of one's own.
            if rootless { mount("/sys", "none", "/sys", "rbind nosuid noexec nodev rro") } else { mount("/sys", "sysfs", "sysfs", "nosuid noexec nodev ro") },
            mount("/sys/fs/cgroup", "cgroup", "cgroup", "nosuid noexec nodev relatime ro"),
        ],
        "linux": {
            "namespaces": namespaces.map(|kind| json!({"type": kind})).collect::<Value>(),
            "maskedPaths": words(
                "/proc/acpi /proc/asound /proc/kcore /proc/keys /proc/latency_stats /proc/sched_debug \
                 /proc/scsi /proc/timer_list /proc/timer_stats /sys/firmware"
            ),
            "readonlyPaths": words("/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger"),
        },
    });
    if rootless {
        let map = |own: u32| json!([{"containerID": 0, "hostID": own, "size": 1}]);
        spec["linux"]["uidMappings"] = map(geteuid().as_raw());
        spec["linux"]["gidMappings"] = map(getegid().as_raw());
    } else {
        spec["linux"]["resources"] = json!({"devices": [{"allow": false, "access": "rwm"}]});
    }
    spec
}
