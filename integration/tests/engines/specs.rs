//! Each part of a spec is honoured or refused, above all where libcontainer would drop it.

use integration::engines::{Cgroups, with_machine_on};
use serde_json::{Value, json};

use crate::unconfined;

#[test]
fn the_seccomp_profile_holds_for_the_first_process_and_for_exec() {
    unconfined(|machine| {
        let mut bundle = machine.bundle("one");
        bundle.run("mkdir /tmp/control").ok();
        let rule =
            json!({"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": 100});
        bundle.spec["linux"]["seccomp"] =
            json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
        for no_new_privileges in [true, false] {
            bundle.spec["process"]["noNewPrivileges"] = json!(no_new_privileges);
            bundle
                .run("mkdir /tmp/new")
                .exits(1)
                .says("Network is down");
            bundle.start("sleep infinity");
            // A bundle that is changed afterwards changes nothing.
            machine.write("one/config.json", "{}");
            bundle
                .exec_with("--user 1000", "mkdir /tmp/new")
                .exits(1)
                .says("Network is down");
            let flag = bundle.exec("grep NoNewPrivs /proc/self/status");
            assert_eq!(flag.ok().ends_with('1'), no_new_privileges);
            bundle.verb("delete --force").ok();
        }
    });
}

#[test]
fn exec_joins_the_user_namespace_and_is_not_the_hosts_root() {
    unconfined(|machine| {
        let mut bundle = machine.bundle("one");
        bundle
            .push("/linux/namespaces", json!({"type": "user"}))
            .push("/linux/namespaces", json!({"type": "network"}));
        let map = json!([{"containerID": 0, "hostID": 500_000, "size": 2000}]);
        (
            bundle.spec["linux"]["uidMappings"],
            bundle.spec["linux"]["gidMappings"],
        ) = (map.clone(), map);
        machine.sh("chown -hR 500000:500000 one/rootfs; mkdir -m 700 one/closed; mkdir one/closed/in; echo seen >one/closed/in/file").ok();
        // podman 5 leaves the way to its files closed to the container's root.
        bundle
            .bind("closed/in", "/in")
            .bind("closed/in/file", "/file")
            .start("sleep infinity");
        assert_eq!(bundle.exec("cat /in/file /file").ok(), "seen\nseen");
        bundle
            .exec("touch by-root && ip link show lo | grep -q UP")
            .ok();
        bundle.exec_with("--user 1000:1000", "touch by-user").ok();
        assert_eq!(
            machine.sh("stat -c %u:%g one/rootfs/workspace/by-*").ok(),
            "500000:500000\n501000:501000"
        );
    });
}

#[test]
fn device_rules_hold_on_both_versions_of_cgroups() {
    for cgroups in [Cgroups::All, Cgroups::Unified] {
        with_machine_on(cgroups, &[], |machine| {
            machine.configure(json!({"defaultProfile": "unconfined"}));
            let mut bundle = machine.bundle("one");
            // A second name for /dev/kmsg, which is only opened.
            let script = "mknod /dev/log c 1 11; echo >/dev/null && echo null
                (true </dev/log) && echo read; (true >>/dev/log) && echo write; true";
            let rule = |allow: bool, access: &str| json!({"allow": allow, "type": "c", "major": 1, "minor": 11, "access": access});
            for set in ["bounding", "effective", "permitted"] {
                bundle.push(&format!("/process/capabilities/{set}"), json!("CAP_SYSLOG"));
            }
            assert_eq!(bundle.run(script).ok(), "null");
            assert_eq!(
                bundle
                    .push("/linux/resources/devices", rule(true, "rw"))
                    .run(script)
                    .ok(),
                "null\nread\nwrite"
            );
            assert_eq!(
                bundle
                    .push("/linux/resources/devices", rule(false, "w"))
                    .run(script)
                    .ok(),
                "null\nread"
            );
        });
    }
}

#[test]
fn mount_options_that_libcontainer_passes_over_are_honoured() {
    unconfined(|machine| {
        let mut bundle = machine.bundle("one");
        machine.sh("mkdir -p one/data one/rootfs/opt/tool; echo kept >one/rootfs/opt/tool/file; ln -s ../run/stub one/rootfs/etc/stub").ok();
        let tmpfs = json!({"destination": "/opt", "type": "tmpfs", "source": "tmpfs", "options": ["tmpcopyup", "ro"]});
        bundle
            .push("/mounts", tmpfs)
            .bind("config.json", "/etc/stub");
        for kind in ["rprivate", "rslave"] {
            bundle.push("/mounts", json!({"destination": format!("/{kind}"), "source": "data", "options": ["rbind", kind]}));
        }
        bundle.start("sleep infinity");
        assert_eq!(
            bundle.exec("cat /opt/tool/file; test -s /run/stub").ok(),
            "kept"
        );
        bundle.exec("touch /opt/new").exits(1).says("Read-only");
        bundle
            .exec("mkdir /sys/fs/cgroup/new || mkdir /sys/fs/cgroup/pids/new")
            .exits(1)
            .says("Read-only");
        machine.sh("mount -t tmpfs tmpfs /mnt; mkdir one/data/late; mount --bind /mnt one/data/late; touch /mnt/seen").ok();
        assert_eq!(bundle.exec("ls /r*/late/seen").ok(), "/rslave/late/seen");
    });
}

#[test]
fn each_mount_option_of_features_is_taken_and_those_of_a_superblock_hold() {
    unconfined(|machine| {
        let mut bundle = machine.bundle("one");
        let features: Value = serde_json::from_str(machine.runtime("features").ok()).unwrap();
        let options = features["mountOptions"].as_array().unwrap().iter();
        for option in options
            .filter_map(Value::as_str)
            .filter(|option| !matches!(*option, "bind" | "rbind" | "idmap" | "ridmap"))
        {
            let tmpfs = json!({"destination": format!("/m/{option}"), "type": "tmpfs", "options": [option]});
            bundle.push("/mounts", tmpfs);
        }
        bundle.push("/mounts", json!({"destination": "/bound", "source": "/tmp", "options": ["bind", "nosymfollow", "sync"]}));
        let table = bundle.run("cat /proc/mounts");
        let has = |path: &str, option: &str| {
            let line = table
                .ok()
                .lines()
                .find(|line| line.contains(&format!(" {path} ")));
            line.unwrap().split([' ', ',']).any(|word| word == option)
        };
        for option in ["sync", "dirsync", "lazytime", "nosymfollow"] {
            assert!(
                has(&format!("/m/{option}"), option) && !has("/m/defaults", option),
                "{table:?}"
            );
        }
        assert!(has("/bound", "nosymfollow"));
    });
}

#[test]
fn a_capability_that_is_unknown_or_cannot_be_granted_is_a_warning() {
    unconfined(|machine| {
        let mut bundle = machine.bundle("one");
        let set = json!(["CAP_KILL", "CAP_NET_RAW", "CAP_OF_TOMORROW"]);
        bundle.spec["process"]["capabilities"] =
            json!({"bounding": set, "effective": set, "permitted": set});
        let all = bundle.run("grep CapEff /proc/self/status");
        assert!(all.says("CAP_OF_TOMORROW").ok().ends_with("02020"));
        let fewer = machine.sh("setpriv --bounding-set -net_raw srt-runtime run ./one");
        assert!(
            fewer
                .says("CAP_NET_RAW cannot be granted")
                .ok()
                .ends_with("00020")
        );
    });
}

#[test]
fn scheduling_is_read_as_the_specification_writes_it() {
    unconfined(|machine| {
        let mut bundle = machine.bundle("one");
        // The number of its policy.
        let script = "cut -d ' ' -f 41 /proc/1/stat";
        assert_eq!(bundle.run(script).ok(), "0");
        bundle.spec["process"]["scheduler"] = json!({"policy": "SCHED_BATCH", "nice": 19, "flags": ["SCHED_FLAG_RESET_ON_FORK", "SCHED_FLAG_DL_OVERRUN"]});
        assert_eq!(bundle.run(script).ok(), "3");

        let allowed = "grep Cpus_allowed_list /proc/self/status | cut -f 2";
        let all = machine.sh(allowed).ok().to_owned();
        let first = all.split([',', '-']).next().unwrap();
        for (asked, wanted) in [(first, first), ("", &all)] {
            bundle.spec["process"]["execCPUAffinity"] = json!({"final": asked});
            bundle.start("exec sleep infinity");
            assert_eq!(bundle.exec(allowed).ok(), wanted);
            bundle.verb("delete --force").ok();
        }
    });
}

#[test]
fn a_joined_uts_namespace_takes_the_host_name() {
    unconfined(|machine| {
        let first = machine.bundle("first");
        first.start("exec sleep infinity");
        assert_eq!(first.exec("hostname").ok(), "srt");
        let mut second = machine.bundle("second");
        let path = format!("/proc/{}/ns/uts", first.state()["pid"]);
        second
            .without_namespace("uts")
            .push("/linux/namespaces", json!({"type": "uts", "path": path}));
        second.spec["hostname"] = json!("other");
        second.run("true").ok();
        assert_eq!(first.exec("hostname").ok(), "other");
    });
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    unconfined(|machine| {
        let mut bundle = machine.bundle("one");
        bundle.run("true").ok();
        let plain = bundle.spec.clone();
        let mount = |destination: &str, option: &str| json!([{"destination": destination, "source": "/tmp", "options": ["rbind", option]}]);
        let joining = |kind: &str, path: &str| json!([{"type": "mount"}, {"type": "uts"}, {"type": kind, "path": path}]);
        for (section, key, value, named) in [
            (
                "linux",
                "intelRdt",
                json!({"closID": "a"}),
                "linux.intelRdt",
            ),
            ("linux", "netDevices", json!({"eth9": {}}), "netDevices"),
            (
                "linux",
                "seccomp",
                json!({"defaultAction": "SCMP_ACT_NOTIFY"}),
                "SCMP_ACT_NOTIFY",
            ),
            (
                "linux",
                "resources",
                json!({"rdma": {"a": {"hcaHandles": 1}}}),
                "linux.resources.rdma",
            ),
            (
                "linux",
                "sysctl",
                json!({"vm.swappiness": "1"}),
                "vm.swappiness",
            ),
            (
                "process",
                "selinuxLabel",
                json!("container_t"),
                "process.selinuxLabel",
            ),
            (
                "process",
                "user",
                json!({"uid": u32::MAX, "gid": 0}),
                "process.user",
            ),
            ("linux", "maskedPaths", json!(["proc"]), "linux.maskedPaths"),
            (
                "linux",
                "readonlyPaths",
                json!(["proc"]),
                "linux.readonlyPaths",
            ),
            (
                "linux",
                "namespaces",
                joining("ipc", "ipc"),
                "linux.namespaces",
            ),
            (
                "linux",
                "namespaces",
                joining("ipc", "/proc/1/ns/uts"),
                "ipc namespace",
            ),
            (
                "",
                "hooks",
                json!({"poststop": [{"path": "true"}]}),
                "hooks.poststop[0].path",
            ),
            (
                "",
                "hooks",
                json!({"poststop": [{"path": "/bin/true", "timeout": 0}]}),
                "hooks.poststop[0].timeout",
            ),
            ("process", "cwd", json!("relative"), "process.cwd"),
            ("root", "path", json!("absent"), "root.path"),
            ("", "mounts", mount("/data", "idmap"), "idmap"),
            ("", "mounts", mount("/proc/sys", "rw"), "inside /proc"),
            ("", "mounts", mount("/dev", "rw"), "/dev cannot be bound"),
            ("", "ociVersion", json!("2.0.0"), "ociVersion"),
        ] {
            bundle.spec = plain.clone();
            let parent = if section.is_empty() {
                &mut bundle.spec
            } else {
                &mut bundle.spec[section]
            };
            parent[key] = value;
            bundle.run("true").exits(1).says(named);
        }
        bundle.spec = plain;
        bundle.run("true\0").exits(1).says("process.args");
        machine.write("one/config.json", "{\n\"ociVersion\": }");
        machine
            .runtime("run ./one")
            .exits(125)
            .says("one/config.json")
            .says("line 2");
        assert_eq!(machine.leftovers(), "");
    });
}

#[test]
fn what_runc_overlooks_in_a_spec_still_runs() {
    unconfined(|machine| {
        let mut bundle = machine.bundle("one");
        let limit = |files: u32| json!({"type": "RLIMIT_NOFILE", "soft": files, "hard": files});
        bundle.spec["process"]["rlimits"] = json!([limit(2000), limit(1500)]);
        bundle.spec["linux"]["seccomp"] =
            json!({"defaultAction": "SCMP_ACT_ALLOW", "defaultErrnoRet": 1});
        assert_eq!(bundle.run("ulimit -n").ok(), "1500");
    });
}
