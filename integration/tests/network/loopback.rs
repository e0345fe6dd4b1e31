//! The sandbox's own loopback, the host's, and ports that are published.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use integration::hosts::MACHINE;
use integration::{Run, Talk, descendants};
use rustix::process::Pid;
use serde_json::json;

use crate::rig::{LISTENERS, Rig, rigged};

fn serve_on_host(rig: &Rig<'_>) {
    for port in [5432, 5433] {
        rig.net
            .serve_locally(port, |mut stream| stream.write_all(b"host"));
    }
}

#[test]
fn only_the_listed_ports_of_the_host_are_reached() {
    rigged(|rig| {
        serve_on_host(rig);
        for (network, expected) in [
            (json!({"allowedDomains": ["*"]}), "--"),
            (json!({"allowedDomains": ["localhost:5432"]}), "host-"),
            (json!({"allowLocalPorts": [5433]}), "-host"),
            (json!({"allowedDomains": ["localhost"]}), "hosthost"),
        ] {
            rig.network(network);
            for listener in LISTENERS {
                let script = format!(
                    "for p in 5432 5433; do wire {listener} localhost $p || printf -; done"
                );
                assert_eq!(rig.sh(&script).ok(), expected, "{listener}");
            }
        }
    });
}

#[test]
fn a_listener_inside_wins_and_may_have_a_port_that_is_also_dialled() {
    rigged(|rig| {
        serve_on_host(rig);
        rig.net
            .serve(5432, |mut stream| stream.write_all(b"remote"));
        let script = "wire serve 0.0.0.0:5432 inside | {
            read _; wire tcp localhost 5432; wire tcp a.test 5432; echo; }";
        let mut running = Talk::start(&mut rig.allow(&["localhost", "a.test"]).script(script));
        assert_eq!([running.hear(), running.hear()], ["inside", "remote"]);
    });
}

#[test]
fn the_host_is_reached_even_if_loopbacks_refusal_is_late() {
    rigged(|rig| {
        serve_on_host(rig);
        let script = "echo ready; read _; for n in 1 2 3; do wire tcp 127.0.0.1 5432; done; echo";
        let mut running = Talk::start(&mut rig.allow(&["localhost:5432"]).script(script));
        assert_eq!(running.hear(), "ready");
        let is_shell = |pid: &Pid| std::fs::read(format!("/proc/{pid}/comm")).unwrap() == b"sh\n";
        let inside = descendants(running.pid())
            .into_iter()
            .find(is_shell)
            .unwrap();
        // The bucket holds one packet, so the answer to each waits.
        let slow = "tc qdisc add dev lo root tbf rate 40kbit burst 100 latency 5s";
        let mut enter = Command::new("nsenter");
        enter.arg(format!("--net=/proc/{inside}/ns/net"));
        enter.args(slow.split(' ')).run().ok();
        assert_eq!(running.say("go").hear(), "hosthosthost");
    });
}

#[test]
fn a_closed_port_is_refused_at_once_even_without_blocking() {
    let script = r#"python3 -c 'import socket; socket.create_connection(("127.0.0.1", 3000), 60)'"#;
    rigged(|rig| {
        for network in [
            json!({}),
            json!({"allowedDomains": ["localhost"], "publish": [3000]}),
        ] {
            let outcome = rig.network(network).sh(script);
            outcome.fails().says("ConnectionRefusedError");
            assert!(
                !outcome.stderr.contains("127.0.0.1:3000"),
                "nothing was denied"
            );
        }
    });
}

#[test]
fn a_published_port_is_reached_on_the_hosts_loopback_only() {
    rigged(|rig| {
        rig.network(json!({"publish": [3000, "8080:3001"]}));
        let script = "wire serve 127.0.0.1:3000 four & wire serve [::1]:3001 six &
                      wire serve 0.0.0.0:3002 private";
        let mut running = Talk::start(&mut rig.script(script));
        assert_eq!([(); 3].map(|()| running.hear()), ["ready"; 3]);
        let read = |port| TcpStream::connect(("127.0.0.1", port)).and_then(io::read_to_string);
        assert_eq!(
            [3000, 8080].map(|port| read(port).unwrap()),
            ["four\n", "six\n"]
        );
        assert!(read(3001).is_err() && read(3002).is_err());
        assert!(TcpStream::connect((MACHINE, 3000)).is_err());
    });
}

#[test]
fn a_published_port_that_is_in_use_is_an_error_at_the_start() {
    rigged(|rig| {
        let taken = TcpListener::bind("127.0.0.1:3000").unwrap();
        rig.network(json!({"publish": [3000]}));
        rig.sh("touch ran")
            .exits(125)
            .says("network.publish")
            .says("3000");
        assert!(!rig.has("ran"));
        drop(taken);
        rig.sh("true").ok();
    });
}
