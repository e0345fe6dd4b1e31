//! Ten times the usual size, and floods.

use std::fs;
use std::io::{Read, Write};

use integration::{Talk, require};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use crate::rig::rigged_once;

/// The most memory that the sidecar has held beside the pages of its program, in MiB.
fn peak(running: &Talk) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", running.pid())).unwrap();
    let kib = |field: &str| {
        let line = status.lines().find(|line| line.starts_with(field));
        line.unwrap()
            .split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    (kib("VmHWM") - kib("RssFile")) / 1024
}

fn has_descriptors() -> bool {
    let limit = getrlimit(Resource::Nofile);
    let current = limit.maximum;
    setrlimit(Resource::Nofile, Rlimit { current, ..limit }).unwrap();
    require(
        current.is_none_or(|count| count >= 12_000),
        "12,000 descriptors",
    )
}

#[test]
fn five_thousand_tunnels_stay_open_under_ten_thousand_rules() {
    if !has_descriptors() {
        return;
    }
    rigged_once(|rig| {
        let names: Vec<_> = (0..10_000)
            .map(|number| format!("n{number}.test"))
            .collect();
        rig.allow(&names.iter().map(String::as_str).collect::<Vec<_>>());
        let script =
            "exec 3<&0; wire hold 2500 connect n1.test 8 <&3 & wire hold 2500 tcp n9999.test 8";
        let mut running = Talk::start(&mut rig.script(script));
        assert_eq!([running.hear(), running.hear()], ["2500"; 2]);
        assert!(peak(&running) < 56, "{} MiB", peak(&running));
    });
}

#[test]
fn past_the_limit_a_connection_is_refused_and_other_sandboxes_go_on() {
    rigged_once(|rig| {
        for (listener, refusal) in [
            ("connect", "too-many-connections"),
            ("tcp", "No buffer space"),
        ] {
            let script = format!(
                "wire hold 200 {listener} a.test 7 2>&1 | grep --line-buffered -e '{refusal}'"
            );
            let mut command = rig.allow(&["a.test"]).command("prlimit");
            let srt = rig.script(&script);
            command
                .arg("--nofile=400")
                .arg(srt.get_program())
                .args(srt.get_args());
            let mut full = Talk::start(&mut command);
            assert!(full.hear().contains(refusal));
            assert_eq!(rig.sh("curl -s a.test").ok(), "hello from a.test");
        }
    });
}

#[test]
fn floods_of_unfinished_requests_and_of_names_leave_the_sidecar_small() {
    if !has_descriptors() {
        return;
    }
    rigged_once(|rig| {
        let script = "head -n 1 | wire heads 4000 && wire names 17000 a.test &&
            wire names 3000 b.test && curl -fs --retry 9 b.a.test; sleep 600";
        let mut running = Talk::start(&mut rig.allow(&["*.a.test"]).script(script));
        assert_eq!(running.hear(), "4000");
        running.say("");
        assert_eq!(
            [(); 3].map(|()| running.hear()),
            ["17000", "0", "hello from b.a.test"]
        );
        assert!(peak(&running) < 88, "{} MiB", peak(&running));
    });
}

/// Opens 1,500 tunnels to a silent host, and sends 60 KB of `start` through each, and then `end`.
const TUNNELS: &str = r#"
import contextlib, resource, socket
resource.setrlimit(resource.RLIMIT_NOFILE, (12000, 12000))
def flood(start, end):
    tunnels = [socket.create_connection(("127.0.0.1", 61080)) for _ in range(1500)]
    for s in tunnels:
        s.sendall(b"CONNECT a.test:99 HTTP/1.0\r\n\r\n")
        assert b" 200 " in s.recv(100)
    for part in start.ljust(60000, b"\1" if start[0] == 22 else b"x"), end:
        for s in tunnels:
            with contextlib.suppress(OSError):
                s.sendall(part)
    for s in tunnels:
        with contextlib.suppress(OSError):
            s.shutdown(socket.SHUT_WR)
    for s in tunnels:
        with contextlib.suppress(OSError):
            s.recv(1)
"#;

#[test]
fn floods_of_long_first_bytes_in_tunnels_leave_the_sidecar_small() {
    if !has_descriptors() {
        return;
    }
    for (ruled, flood) in [
        ("a.test", r#"flood(b"GET /", b" HTTP/1.1\r\nbad\r\n\r\n")"#),
        ("b.test", r#"flood(b"\x16\3\1\xff\xff", b"")"#),
    ] {
        rigged_once(|rig| {
            let _silent = rig.net.listen(99);
            rig.write("flood.py", [TUNNELS, flood].concat());
            rig.network(json!({"allowedDomains": ["*.test"], "denyWrite": [ruled]}));
            let script = "python3 flood.py && curl -fs --retry 9 a.test && read _";
            let mut running = Talk::start(&mut rig.script(script));
            assert_eq!(running.hear(), "hello from a.test");
            assert!(peak(&running) < 72, "{flood}: {} MiB", peak(&running));
        });
    }
}

/// Each request has the longest head, and then neither its body nor its response is taken.
const STALLS: &str = r#"
import select, socket, ssl, sys
def connect(port):
    s = socket.socket()
    s.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    s.connect(("a.test", port))
    return s
def plain():
    s = connect(99)
    s.sendall(b"PUT /%b HTTP/1.1\r\nHost: a.test\r\nContent-Length: 999999999\r\n\r\n" % (b"x" * 65000))
    return s
def opened():
    s = context.wrap_socket(connect(443), server_hostname="a.test")
    s.sendall(b"PUT /%b HTTP/1.1\r\nHost: a.test\r\nContent-Length: 0\r\n\r\n" % (b"x" * 65000))
    s.sendall(b"PUT /bytes/999999999 HTTP/1.1\r\nHost: a.test\r\nContent-Length: 999999\r\n\r\n" + bytes(999999))
    return s
context = ssl.create_default_context()
held = [globals()[sys.argv[1]]() for _ in range(int(sys.argv[2]))]
for s in held:
    assert s.recv(12) == b"HTTP/1.1 200"
    s.setblocking(False)
while ready := select.select([], held, [], 0.5)[1]:
    for s in ready:
        try: s.send(bytes(65536))
        except (BlockingIOError, ssl.SSLWantWriteError): pass
print("full", flush=True)
sys.stdin.read()
"#;

#[test]
fn a_connection_that_the_proxy_reads_holds_less_than_a_mebibyte() {
    const COUNT: u64 = 32;
    rigged_once(|rig| {
        rig.net.serve(99, |mut stream| {
            stream.read_exact(&mut vec![0; 65_000])?;
            stream.write_all(
                format!("HTTP/1.1 200 OK\r\nX: {}\r\n\r\n", "x".repeat(65_000)).as_bytes(),
            )?;
            std::io::copy(&mut std::io::repeat(0), &mut stream).map(drop)
        });
        rig.write("stall.py", STALLS);
        rig.network(
            json!({"allowWrite": ["a.test/**"], "denyRead": ["a.test/admin"], "tlsTerminate": {}}),
        );
        for kind in ["plain", "opened"] {
            let script =
                format!("curl -fs https://a.test; read _; python3 stall.py {kind} {COUNT}");
            let mut running = Talk::start(&mut rig.script(&script));
            assert_eq!(running.hear(), "hello from a.test");
            let before = peak(&running);
            assert_eq!(running.say("").hear(), "full");
            let grown = peak(&running).saturating_sub(before);
            assert!(grown < COUNT, "{kind}: {grown} MiB");
        }
    });
}

#[test]
fn requests_that_their_clients_gave_up_make_room() {
    let program = r#"
import socket
for _ in range(520):
    with socket.create_connection(("127.0.0.1", 61080)) as s:
        s.sendall(b"GET http://a.test:99/ HTTP/1.1\r\nHost: a.test\r\n\r\n")
"#;
    rigged_once(|rig| {
        let _silent = rig.net.listen(99);
        rig.write("leave.py", program);
        let script = "python3 leave.py && curl -fs --retry 9 a.test";
        assert_eq!(rig.allow(&["a.test"]).sh(script).ok(), "hello from a.test");
    });
}

#[test]
fn the_proxy_has_no_thread_until_it_is_used() {
    rigged_once(|rig| {
        let script = "echo ready; read _; curl -s a.test; read _";
        let mut running = Talk::start(&mut rig.allow(&["a.test"]).script(script));
        let tasks = format!("/proc/{}/task", running.pid());
        let name = |task: fs::DirEntry| fs::read_to_string(task.path().join("comm")).ok();
        let has_thread = || {
            let mut names = fs::read_dir(&tasks).unwrap().flatten().filter_map(name);
            names.any(|name| name == "proxy\n")
        };
        assert_eq!((running.hear(), has_thread()), ("ready".into(), false));
        assert_eq!(running.say("").hear(), "hello from a.test");
        assert!(has_thread());
    });
}
