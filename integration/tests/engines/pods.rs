//! Containers that share namespaces, as the members of a pod do.

use integration::engines::{Bundle, Machine, with_machine};
use integration::eventually;
use integration::hosts::SERVER;
use serde_json::{Value, json};

use crate::policy::{IDLE, hosts, reaches};
use crate::promises::{self, ACTS, CONFINED};

/// A container that is to join the network namespace of `pause`, as a pod's member does.
fn member<'a>(
    machine: &'a Machine<'a>,
    id: &str,
    pause: &Bundle<'_>,
    settings: Value,
) -> Bundle<'a> {
    let mut bundle = machine.bundle(id);
    let path = format!("/proc/{}/ns/net", pause.state()["pid"]);
    bundle.settings(settings).push(
        "/linux/namespaces",
        json!({"type": "network", "path": path}),
    );
    bundle
}

#[test]
fn members_share_loopback_only_if_they_share_the_network_policy() {
    with_machine(&[], |machine| {
        let mut pause = machine.bundle("pause");
        pause
            .settings(hosts(&["a.test"]))
            .start("exec httpd -f -p 80 -h /etc");
        let same = member(machine, "same", &pause, hosts(&["a.test"]));
        let other = member(machine, "other", &pause, hosts(&["b.test"]));
        same.start(IDLE);
        other.start(IDLE);
        let local = "wget -Y off -qO- http://127.0.0.1/passwd";
        eventually("the server answers", || same.exec(local).code == Some(0));
        other.exec(local).fails();
        let reached = |bundle| ["a.test", "b.test"].map(|host| reaches(bundle, host));
        assert_eq!(
            (reached(&same), reached(&other)),
            ([true, false], [false, true])
        );

        machine.write("new.json", hosts(&["b.test"]).to_string());
        same.verb("update --settings new.json").ok();
        assert_eq!(
            (reached(&same), reached(&pause)),
            ([false, true], [false, true])
        );
        same.verb("delete --force").ok();
        assert!(reaches(&pause, "b.test"));
    });
}

#[test]
fn a_pause_container_serves_its_members_and_takes_them_with_it() {
    with_machine(&[], |machine| {
        let tls = json!({"caCertPath": "/secrets/ca.pem", "caKeyPath": "/secrets/ca.key"});
        let settings = json!({"network": {"allowedDomains": ["a.test"], "tlsTerminate": tls}});
        let mut pause = machine.bundle("pause");
        pause
            .settings(settings.clone())
            .run("true")
            .exits(1)
            .says("caCertPath");
        pause.spec["annotations"]["io.kubernetes.cri.container-type"] = json!("sandbox");
        pause.spec["linux"]["resources"]["cpu"] = json!({"shares": 2});
        pause.start(IDLE);

        let mut bundle = member(machine, "one", &pause, settings);
        let files = "-keyout one/rootfs/secrets/ca.key -out one/rootfs/secrets/ca.pem";
        machine.sh(&format!("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own {files}")).ok();
        bundle.spec["linux"]["resources"]["cpu"] = json!({"shares": 1024});
        pause.verb("pause").ok();
        bundle.run("true").exits(1).says("is paused");
        pause.verb("resume").ok();
        bundle.start(IDLE);
        bundle
            .exec("cat /secrets/ca.pem && ! cat /secrets/ca.key")
            .ok();
        machine.sh("cd /sys/fs/cgroup; grep -qsx 1024 cpu/srt-runtime/pause/cpu.shares || grep -qx 100 srt-runtime/pause/cpu.weight").ok();
        pause.verb("delete --force").ok();
        eventually("the member ends", || bundle.state()["status"] == "stopped");
    });
}

#[test]
fn a_member_resolves_with_its_own_hosts_file_unless_the_node_forbids_it() {
    with_machine(&[], |machine| {
        let mut pause = machine.bundle("pause");
        pause.settings(hosts(&["absent.test"])).start(IDLE);
        // As for `hostAliases`, which the pause container never gets.
        let mut bundle = member(machine, "one", &pause, hosts(&["absent.test"]));
        machine.write("one/hosts", format!("{SERVER} absent.test\n"));
        bundle.bind("hosts", "/etc/hosts").start(IDLE);
        let inner = |bundle: &Bundle<'_>| bundle.exec("readlink /proc/self/ns/net").ok().to_owned();
        assert_eq!(inner(&bundle), inner(&pause));
        assert!(reaches(&bundle, "absent.test") && !reaches(&pause, "absent.test"));

        machine.configure(json!({"resolvConf": "/etc/resolv.conf"}));
        bundle.verb("delete --force").ok();
        bundle.start(IDLE);
        assert!(!reaches(&bundle, "absent.test"));
    });
}

#[test]
fn refusals_come_out_of_events_and_go_to_the_nodes_log() {
    with_machine(&[], |machine| {
        machine.configure(json!({"eventLog": "/var/log/refusals.jsonl"}));
        let mut pause = machine.bundle("pause");
        pause.settings(promises::settings()).start(IDLE);
        let bundle = member(machine, "one", &pause, promises::settings());
        bundle.start(IDLE);
        machine.daemon("events", &mut machine.command("srt-runtime events one"));
        assert_eq!(bundle.exec(ACTS).ok(), CONFINED);
        let wanted = [
            ("network-outbound", "denied.test:80"),
            ("file-write", "/tmp/file"),
            ("file-read", "/secrets/key"),
        ];
        let holds_all = |text: String, event: fn(Value) -> Value| {
            let events: Vec<_> = text
                .lines()
                .filter_map(|line| serde_json::from_str(line).ok())
                .map(event)
                .collect();
            wanted.iter().all(|(operation, target)| {
                events.iter().any(|event| {
                    event["operation"] == *operation
                        && event["target"] == *target
                        && event["container"] == "one"
                })
            })
        };
        eventually("events has them", || {
            holds_all(machine.log("events"), |line| line["data"].clone())
        });
        eventually("the log has them", || {
            holds_all(machine.sh("cat /var/log/refusals.jsonl").stdout, |line| {
                line
            })
        });
        machine
            .sh("mv /var/log/refusals.jsonl /var/log/refusals.1")
            .ok();
        bundle.exec("touch /tmp/later").fails();
        eventually("a new log has the next", || {
            machine.sh("grep /tmp/later /var/log/refusals.jsonl").code == Some(0)
        });
    });
}

#[test]
fn a_shared_pid_namespace_gives_no_way_into_another_container() {
    with_machine(&[], |machine| {
        promises::prepare(machine);
        let free = machine.bundle("free");
        free.start(IDLE);
        let mut bundle = machine.bundle("one");
        let path = format!("/proc/{}/ns/pid", free.state()["pid"]);
        bundle
            .without_namespace("pid")
            .push("/linux/namespaces", json!({"type": "pid", "path": path}));
        let script = "cat /proc/1/root/secrets/key";
        assert_eq!(bundle.run(script).ok(), "secret");
        bundle
            .settings(promises::settings())
            .run(script)
            .fails()
            .says("Permission denied");
        assert_eq!(bundle.run(ACTS).ok(), CONFINED);
        bundle.start(IDLE);
        machine
            .sh("kill -KILL $(pgrep -x srt-sidecar -r R,S,D)")
            .ok();
        eventually("it stops with its sidecar", || {
            bundle.state()["status"] == "stopped"
        });
        assert_eq!(free.state()["status"], "running");
    });
}

#[test]
fn a_short_name_does_not_get_round_a_denial_of_the_full_one() {
    with_machine(&[], |machine| {
        machine
            .internet
            .point("db.other.svc.test", &[SERVER.into()]);
        machine.write(
            "search.conf",
            format!("nameserver {SERVER}\nsearch svc.test\n"),
        );
        let mut bundle = machine.bundle("one");
        bundle.bind("../search.conf", "/etc/resolv.conf");
        for (denied, code) in [("denied.test", 0), ("*.svc.test", 1)] {
            bundle
                .settings(json!({"network": {"allowedDomains": ["*"], "deniedDomains": [denied]}}));
            bundle.run("wget -qO- http://db.other").exits(code);
        }
    });
}
