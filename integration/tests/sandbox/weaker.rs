//! Hosts without user namespaces, or on which the guard cannot run.

use std::net::{TcpListener, UdpSocket};
use std::os::unix::process::CommandExt;

use integration::hosts::with_internet;
use integration::{Outcome, Run, Scene, Talk, descendants, each_user, eventually, is_alive};
use rustix::process::{Signal, getpgid, kill_process, kill_process_group};
use serde_json::{Value, json};

/// With `no-getfd` it is what Docker's default profile allows.
const BARE: [&str; 2] = ["no-mounts", "no-namespaces,no-getfd"];

fn command(scene: &Scene, condition: &str, script: &str) -> std::process::Command {
    let mut command = scene.command("probe");
    command
        .args(["under", condition, "srt", "-s"])
        .arg(&scene.settings)
        .args(["sh", "-c", script]);
    command
}

fn under(scene: &Scene, condition: &str, script: &str) -> Outcome {
    command(scene, condition, script).run()
}

fn weaker(scene: &Scene, mut settings: Value) {
    settings["enableWeakerNestedSandbox"] = true.into();
    scene.set(settings);
}

#[test]
fn a_weaker_sandbox_is_refused_with_the_ways_forward() {
    each_user(|scene| {
        for condition in BARE {
            under(scene, condition, "touch ran")
                .exits(125)
                .says("AppArmor")
                .says("enableWeakerNestedSandbox");
        }
        for condition in ["listener", "no-landlock"] {
            under(scene, condition, "touch ran")
                .exits(125)
                .says("guard")
                .says("enableWeakerNestedSandbox");
        }
        weaker(scene, json!({"filesystem": {"allowWrite": ["."]}}));
        under(scene, "listener,no-namespaces", "touch ran")
            .exits(125)
            .says("neither");
        assert!(!scene.has("ran"));
    });
}

#[test]
fn file_rules_hold_in_each_weaker_mode() {
    let setup = "git init -q; mkdir -p ~/.ssh a/b; echo x | tee ~/.ssh/key ~/open .env .zshrc a/b/old.key > /dev/null";
    let existing = [
        "cat ~/.ssh/key",
        "ls ~/.ssh",
        "cat .env",
        "echo x > ~/new",
        "chmod 600 ~/open",
        "echo x > .zshrc",
        "echo x > a/b/old.key",
        "mv a z",
        "echo x > .git/hooks/pre-commit",
        "git config core.pager x",
    ];
    each_user(|scene| {
        for condition in BARE.into_iter().chain(["listener", "no-landlock"]) {
            let absent = BARE
                .contains(&condition)
                .then_some(["echo x > .bashrc", "echo x > new.key"]);
            for act in existing.into_iter().chain(absent.into_iter().flatten()) {
                scene.start_over(setup);
                weaker(
                    scene,
                    json!({"filesystem": {"allowWrite": ["."], "denyRead": ["~/.ssh", ".env"], "denyWrite": ["**/*.key"]}}),
                );
                under(scene, condition, act).fails();
                weaker(scene, json!({"filesystem": {"disabled": true}}));
                under(scene, condition, act).ok();
            }
            scene.start_over(setup);
            weaker(
                scene,
                json!({"filesystem": {"allowWrite": ["."], "denyRead": ["~/.ssh", ".env"]}}),
            );
            let work = "cat ~/open && mkdir new && echo x > new/a && cat new/a && ls new && git add new && git commit -qm a";
            under(
                scene,
                condition,
                &format!("{work} && echo x > $TMPDIR/a > /dev/null"),
            )
            .ok();
        }
    });
}

#[test]
fn domain_rules_hold_in_each_weaker_mode() {
    with_internet(|_| {
        each_user(|scene| {
            weaker(scene, json!({"network": {"allowedDomains": ["good.test"]}}));
            let direct = format!(
                "curl -sf --noproxy '*' http://{}/",
                integration::hosts::SERVER
            );
            scene.outside(&direct).ok();
            for condition in BARE.into_iter().chain(["listener"]) {
                under(scene, condition, "curl -sf http://good.test/").ok();
                for act in [
                    "curl -sf http://other.test/",
                    "getent hosts other.test",
                    &direct,
                ] {
                    under(scene, condition, act).fails();
                }
            }
        });
    });
}

#[test]
fn without_a_namespace_only_the_sandboxs_own_ports_can_be_reached() {
    let (tcp, udp) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        UdpSocket::bind("127.0.0.1:0").unwrap(),
    );
    let (port, udp_port) = (
        tcp.local_addr().unwrap().port(),
        udp.local_addr().unwrap().port(),
    );
    let python = |code: &str| format!("python3 -c 'from socket import *; {code}'");
    let reach = python(&format!("create_connection((\"127.0.0.1\", {port}))"));
    let refused = [
        reach.clone(),
        python(&format!(
            "socket(AF_INET, SOCK_DGRAM).sendto(b\"x\", (\"127.0.0.1\", {udp_port}))"
        )),
        python(&format!(
            "socket().sendto(b\"x\", MSG_FASTOPEN, (\"127.0.0.1\", {port}))"
        )),
        python("socket().bind((\"0.0.0.0\", 0))"),
        // The option could hold a source route.
        python("socket().setsockopt(IPPROTO_IP, IP_OPTIONS, bytes(4))"),
    ];
    let own = python(
        "s = create_server((\"127.0.0.1\", 0)); at = s.getsockname(); create_connection(at); s.close(); create_server(at)",
    );
    each_user(|scene| {
        for condition in BARE {
            weaker(scene, json!({}));
            for act in &refused {
                under(scene, condition, act).fails();
                scene.outside(act).ok();
            }
            under(scene, condition, &python("socket().listen()")).fails();
            under(scene, condition, &own).ok();
            weaker(scene, json!({"network": {"allowLocalPorts": [port]}}));
            under(scene, condition, &reach).ok();
        }
    });
}

#[test]
fn without_a_namespace_the_hosts_processes_and_devices_stay_out_of_reach() {
    each_user(|scene| {
        let holder = "import os; print(os.memfd_create('secret'), flush=True); input()";
        let mut host = Talk::start(scene.command("python3").args(["-c", holder]));
        let (fd, pid) = (host.hear(), host.pid());
        weaker(scene, json!({"filesystem": {"denyRead": ["~"]}}));
        for act in [
            format!("exec 7<> /proc/{pid}/fd/{fd}"),
            format!("cat /proc/{pid}/environ"),
            format!("prlimit --pid {pid} --core=0"),
        ] {
            under(scene, BARE[0], &act).fails();
            scene.outside(&act).ok();
        }
        let landlock = "python3 -c 'import ctypes; print(ctypes.CDLL(None).syscall(444, 0, 0, 1))'";
        let scopes_signals = scene.outside(landlock).ok().parse::<i32>().unwrap() >= 6;
        assert_eq!(
            under(scene, BARE[0], &format!("kill -0 {pid}")).code,
            Some(scopes_signals.into())
        );
        weaker(scene, json!({}));
        if scene.outside("exec 7< /dev/fuse").code == Some(0) {
            under(scene, BARE[0], "exec 7< /dev/fuse").fails();
            weaker(scene, json!({"devices": ["/dev/fuse"]}));
            under(scene, BARE[0], "exec 7< /dev/fuse").ok();
        }
    });
}

#[test]
fn without_the_guard_unix_sockets_are_all_or_nothing() {
    each_user(|scene| {
        let make = "python3 -c 'import socket; socket.socket(socket.AF_UNIX)'";
        weaker(scene, json!({}));
        under(scene, "listener", make).fails();
        weaker(scene, json!({"network": {"allowAllUnixSockets": true}}));
        under(scene, "listener", make).ok();
        weaker(scene, json!({"network": {"allowUnixSockets": ["/run/a"]}}));
        under(scene, "listener", make)
            .exits(125)
            .says("network.allowUnixSockets");
    });
}

#[test]
fn without_a_namespace_no_process_or_temporary_folder_survives() {
    each_user(|scene| {
        weaker(scene, json!({}));
        for victim in ["srt", "guard", "group"] {
            let script =
                "mkdir $TMPDIR/a; setsid sh -c 'sleep 600 &' > /dev/null; echo $TMPDIR; read _";
            let mut running = Talk::start(command(scene, BARE[1], script).process_group(0));
            let temp = running.hear();
            let inside = descendants(running.pid());
            assert!(inside.len() >= 3 && scene.has(&temp));
            eventually("the guard has a group of its own", || {
                getpgid(Some(inside[0])) == Ok(inside[0])
            });
            match victim {
                "srt" => kill_process(running.pid(), Signal::KILL),
                "guard" => kill_process(inside[0], Signal::KILL),
                _ => kill_process_group(running.pid(), Signal::KILL),
            }
            .unwrap();
            eventually("all is gone", || {
                !inside.iter().any(|pid| is_alive(*pid)) && !scene.has(&temp)
            });
        }
    });
}
