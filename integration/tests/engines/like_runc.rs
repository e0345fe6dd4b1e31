//! The less common things that runc does for an engine, and for systemd.

use std::io::Read;
use std::os::unix::net::{UnixDatagram, UnixListener};

use integration::Run;
use serde_json::json;

use crate::{promises, unconfined};

#[test]
fn a_mount_can_be_idmapped() {
    unconfined(|machine| {
        machine.sh("mkdir one-data; touch one-data/file").ok();
        let mut bundle = machine.bundle("one");
        let map = json!([{"containerID": 0, "hostID": 1234, "size": 1}]);
        bundle.bind("../one-data", "/plain").push("/mounts", json!({"source": "../one-data", "destination": "/mapped", "options": ["bind"], "uidMappings": map, "gidMappings": map}));
        assert_eq!(
            bundle.run("stat -c %u:%g /plain/file /mapped/file").ok(),
            "0:0\n1234:1234"
        );
    });
}

#[test]
fn a_network_device_is_moved_in_with_its_address() {
    unconfined(|machine| {
        machine
            .sh("ip link add spare type veth peer other; ip address add 10.9.8.7/24 dev spare")
            .ok();
        let mut bundle = machine.bundle("one");
        bundle
            .push("/linux/namespaces", json!({"type": "network"}))
            .run("ip link show inner")
            .fails();
        bundle.spec["linux"]["netDevices"] = json!({"spare": {"name": "inner"}});
        bundle.run("ip address show inner").prints("10.9.8.7/24");
    });
}

#[test]
fn a_container_runs_without_a_pivot_and_in_the_hosts_mount_namespace() {
    unconfined(|machine| {
        let mut bundle = machine.bundle("one");
        let own = machine.sh("readlink /proc/self/ns/mnt").stdout;
        bundle.save("cat /secrets/key; readlink /proc/self/ns/mnt");
        let apart = machine.runtime("run --no-pivot --bundle one one");
        assert!(apart.ok().starts_with("secret\nmnt:") && !apart.stdout.contains(&own));
        (
            bundle.spec["linux"]["maskedPaths"],
            bundle.spec["linux"]["readonlyPaths"],
        ) = (json!([]), json!([]));
        bundle.without_namespace("mount");
        assert_eq!(bundle.run("readlink /proc/self/ns/mnt").stdout, own);
    });
}

#[test]
fn processors_and_memory_nodes_are_chosen() {
    unconfined(|machine| {
        let mut bundle = machine.bundle("one");
        bundle.spec["process"]["execCPUAffinity"] = json!({"final": "0"});
        bundle.spec["linux"]["memoryPolicy"] = json!({"mode": "MPOL_BIND", "nodes": "0"});
        bundle.start("sleep infinity");
        bundle
            .exec("grep Cpus_allowed_list /proc/self/status; head -n 1 /proc/1/numa_maps")
            .prints("list:\t0\n")
            .prints("bind:0");
    });
}

#[test]
fn a_seccomp_listener_and_a_pidfd_are_handed_over() {
    unconfined(|machine| {
        let [agent, pidfd] =
            ["agent", "pidfd"].map(|name| UnixListener::bind(machine.folder.join(name)).unwrap());
        let mut bundle = machine.bundle("one");
        let rules = json!([{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_NOTIFY"}]);
        bundle.spec["linux"]["seccomp"] = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules, "listenerPath": machine.folder.join("agent"), "listenerMetadata": "note"});
        bundle.save("mkdir /tmp/new");
        std::thread::scope(|scope| {
            let heard = [agent, pidfd].map(|listener| {
                scope.spawn(move || {
                    let mut text = String::new();
                    listener
                        .accept()
                        .unwrap()
                        .0
                        .read_to_string(&mut text)
                        .unwrap();
                    text
                })
            });
            // A plain read drops the descriptor, and a call whose listener is gone has this error.
            machine
                .runtime("run --pidfd-socket pidfd --bundle one one")
                .says("not implemented");
            let [state, kind] = heard.map(|thread| thread.join().unwrap());
            assert!(
                state.contains("seccompFd") && state.contains("note") && kind == "standard",
                "{state} {kind}"
            );
        });
        bundle
            .settings(promises::settings())
            .run("true")
            .fails()
            .says("SCMP_ACT_NOTIFY");
    });
}

#[test]
fn a_service_gets_its_sockets_and_says_that_it_is_ready_with_or_without_a_policy() {
    unconfined(|machine| {
        let manager = UnixDatagram::bind(machine.folder.join("manager")).unwrap();
        manager.set_nonblocking(true).unwrap();
        let mut bundle = machine.bundle("one");
        bundle.bind("/usr", "/usr");
        let say = r#"/usr/bin/python3 -c 'import os, socket; socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"READY=1", os.environ["NOTIFY_SOCKET"])'"#;
        for _ in 0..2 {
            bundle.save(&format!(
                "echo $LISTEN_FDS $LISTEN_PID; head -c 4 <&3; {say}"
            ));
            let mut service = machine.command("sh -c");
            service.arg(
                "LISTEN_FDS=1 LISTEN_PID=$$ exec srt-runtime run --bundle one one 3</etc/passwd",
            );
            assert_eq!(
                service
                    .env("NOTIFY_SOCKET", machine.folder.join("manager"))
                    .run()
                    .ok(),
                "1 1\nroot"
            );
            let mut heard = [0; 64];
            manager.recv(&mut heard).unwrap();
            assert!(String::from_utf8_lossy(&heard).contains("READY=1"));
            bundle.settings(promises::settings());
        }
    });
}
