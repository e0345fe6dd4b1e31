//! What a tunnel carries, and that it goes where it said.

use std::io::Write;
use std::time::Duration;

use integration::eventually;
use serde_json::json;

use crate::rig::{BLOCKED, CURLS, LISTENERS, rigged};

#[test]
fn a_server_may_speak_first_and_answer_after_a_half_close() {
    rigged(|rig| {
        for opening in [json!(null), json!({})] {
            let mut network = json!({"allowedDomains": ["a.test"]});
            if !opening.is_null() {
                network["tlsTerminate"] = opening;
            }
            rig.network(network);
            for listener in LISTENERS {
                let script = format!(
                    "rm -f said; {{ until [ -s said ]; do sleep 0.01; done; printf abc; }} |
                     wire {listener} a.test 25 > said; cat said"
                );
                assert_eq!(rig.sh(&script).ok(), "hello\ngot 3", "{listener}");
            }
        }
    });
}

#[test]
fn many_bytes_arrive_unchanged_both_ways_at_once() {
    rigged(|rig| {
        rig.outside("{ printf '\\0'; head -c 20000000 /dev/urandom; } > sent")
            .ok();
        rig.allow(&["a.test"]);
        // More at once than there are pipes, and read late so that they stall.
        let transfer = |listener| {
            format!("wire {listener} a.test 7 < sent | {{ sleep 0.2; cmp - sent && echo same; }} &")
        };
        let script = LISTENERS.map(transfer).concat().repeat(2) + "wait";
        assert_eq!(rig.sh(&script).ok(), ["same"; 6].join("\n"));
    });
}

#[test]
fn sockets_of_either_family_connect_blocking_or_not() {
    let program = r#"
import socket
for family in socket.AF_INET, socket.AF_INET6:
    for timeout in None, 60:
        with socket.socket(family) as s:
            s.settimeout(timeout)
            s.connect(("a.test", 25))
            print(s.recv(5).decode())
with socket.socket(socket.AF_INET6) as s:
    s.connect(("::ffff:" + socket.gethostbyname("a.test"), 25))
    print(s.recv(5).decode())
"#;
    rigged(|rig| {
        rig.write("sockets.py", program);
        let output = rig
            .allow(&["a.test"])
            .sh("env -i /usr/bin/python3 sockets.py");
        assert_eq!(output.ok(), ["hello"; 5].join("\n"));
    });
}

#[test]
fn what_a_command_wrote_before_it_ended_is_delivered() {
    rigged(|rig| {
        let script =
            "bash -c 'exec 3<> /dev/tcp/a.test/25; read <&3; head -c 300000 /dev/zero >&3'";
        rig.allow(&["a.test"]).sh(script).ok();
        eventually("it has arrived", || !rig.net.seen().deliveries.is_empty());
        assert_eq!(rig.net.seen().deliveries, [300_000]);
    });
}

#[test]
fn a_reset_is_not_passed_on_as_a_clean_end() {
    rigged(|rig| {
        rig.net.serve(99, |mut stream| {
            std::io::copy(&mut stream, &mut std::io::sink())?;
            stream.write_all(b"half")?;
            Ok(rustix::net::sockopt::set_socket_linger(
                stream,
                Some(Duration::ZERO),
            )?)
        });
        for listener in LISTENERS {
            rig.allow(&["a.test"])
                .sh(&format!("wire {listener} a.test 99"))
                .fails()
                .says("reset");
        }
    });
}

#[test]
fn a_denied_host_header_is_refused_on_a_connection_to_an_allowed_host() {
    rigged(|rig| {
        rig.allow(&["a.test", "b.test"]);
        for curl in CURLS {
            assert_eq!(
                rig.sh(&format!("{curl} -H 'Host: c.test' a.test")).ok(),
                BLOCKED
            );
            assert!(rig.net.take_seen().requests.is_empty());
            rig.sh(&format!("{curl} -f -H 'Host: b.test' a.test")).ok();
            let second = format!(
                "{curl} -d x a.test --next {} -H 'Host: c.test' a.test",
                &curl[5..]
            );
            assert_eq!(
                rig.sh(&second).ok(),
                format!("hello from a.test\n{BLOCKED}")
            );
            assert_eq!(rig.net.take_seen().requests.len(), 2);
        }
    });
}

#[test]
fn a_denied_server_name_is_refused_on_a_connection_to_an_allowed_host() {
    rigged(|rig| {
        rig.allow(&["a.test", "b.test"]);
        for curl in &CURLS[1..] {
            let claim = |name| rig.sh(&format!("{curl} --connect-to ::a.test: https://{name}"));
            claim("c.test").fails().says("access denied");
            assert_eq!(claim("b.test").ok(), "hello from b.test");
        }
    });
}

#[test]
fn proxy_connect_joins_stdio_to_a_host() {
    rigged(|rig| {
        rig.allow(&["a.test"]);
        let talk = |host| rig.sh(&format!("printf abcd | srt --proxy-connect {host} 25"));
        assert_eq!(talk("a.test").ok(), "hello\ngot 4");
        assert_ne!(talk("b.test").says(BLOCKED).code, Some(0));
    });
}
