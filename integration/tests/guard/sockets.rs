//! Unix sockets.

use std::fs::{self, Permissions};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

use integration::{Outcome, Run, Scene, User, each_user, require};
use serde_json::json;

fn python(scene: &Scene, code: &str) -> Outcome {
    scene
        .srt()
        .args([
            "python3",
            "-c",
            &format!("import os, threading, time\nfrom socket import *\n{code}"),
        ])
        .run()
}

fn open_to_all(scene: &Scene, name: &str) {
    fs::set_permissions(scene.work.join(name), Permissions::from_mode(0o777)).unwrap();
}

#[test]
fn a_hosts_socket_stays_shut_unless_it_is_listed() {
    each_user(|scene| {
        let _listeners = ["listed", "other"].map(|name| {
            let listener = UnixListener::bind(scene.work.join(name)).unwrap();
            open_to_all(scene, name);
            listener
        });
        let connect = |path: &str| python(scene, &format!("socket(AF_UNIX).connect({path})"));
        connect("'listed'").fails().says("PermissionError");
        scene.set(json!({"filesystem": {"allowWrite": ["."]}, "network": {"allowUnixSockets": ["listed"]}}));
        scene.inside("ln -s other link && ln -s listed way").ok();
        connect("'listed'").ok();
        connect("'way'").ok();
        let round = [
            "'other'",
            "'link'",
            "'/proc/self/fd/%d' % os.open('other', os.O_PATH)",
        ];
        for path in round {
            connect(path).fails().says("PermissionError");
        }
        scene.set(json!({"network": {"allowAllUnixSockets": true}}));
        for path in round {
            connect(path).ok();
        }
    });
}

#[test]
fn a_hosts_socket_cannot_be_given_a_listed_name() {
    each_user(|scene| {
        let _listener = UnixListener::bind(scene.work.join("other")).unwrap();
        open_to_all(scene, "other");
        scene.set(json!({"filesystem": {"allowWrite": ["."]}, "network": {"allowUnixSockets": ["listed"]}}));
        python(
            scene,
            "os.rename('other', 'listed'); socket(AF_UNIX).connect('listed')",
        )
        .fails()
        .says("PermissionError");
        python(
            scene,
            "socket(AF_UNIX).bind('own'); os.rename('own', 'listed')",
        )
        .ok();
    });
}

#[test]
fn no_datagram_reaches_the_host() {
    each_user(|scene| {
        let host = UnixDatagram::bind(scene.work.join("log")).unwrap();
        host.set_nonblocking(true).unwrap();
        open_to_all(scene, "log");
        let plain = "socket(AF_UNIX, SOCK_DGRAM).sendto(b'x', 'log')";
        let paired = "a, b = socketpair(AF_UNIX, SOCK_DGRAM); a.sendto(b'x', 'log')";
        python(scene, plain).fails();
        python(scene, "socket(AF_UNIX, SOCK_RAW).sendto(b'x', 'log')").fails();
        python(scene, &format!("try: {paired}\nexcept PermissionError: pass\nwhile a.send(b'yz') and b.recv(9) != b'yz': pass")).ok();
        assert!(host.recv(&mut [0; 8]).is_err());
        scene.set(json!({"network": {"allowAllUnixSockets": true}}));
        for code in [plain, paired] {
            python(scene, code).ok();
            assert_eq!(host.recv(&mut [0; 8]).unwrap(), 1);
        }
    });
}

#[test]
fn abstract_names_are_the_sandboxs_own() {
    each_user(|scene| {
        let name = scene.base.to_str().unwrap();
        let _host =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
        let connect = format!("socket(AF_UNIX).connect('\\0{name}')");
        python(scene, &connect).fails();
        python(
            scene,
            &format!("s = socket(AF_UNIX); s.bind('\\0{name}'); s.listen(); {connect}"),
        )
        .ok();
    });
}

#[test]
fn a_socket_made_inside_keeps_its_name_its_peers_user_and_its_backlog() {
    each_user(|scene| {
        let code = "
import struct
s = socket(AF_UNIX); s.bind('./own'); s.listen(0)
first = socket(AF_UNIX); first.connect('own')
assert first.getpeername() == './own'
accepted = []
threading.Timer(0.1, lambda: accepted.append(s.accept())).start()
socket(AF_UNIX).connect('own')
peer = s.accept()[0].getsockopt(SOL_SOCKET, SO_PEERCRED, 12)
assert struct.unpack('3i', peer)[1:] == (os.getuid(), os.getgid())";
        python(scene, code).ok();
    });
}

#[test]
fn multiprocessing_and_tmux_work_with_no_setting() {
    each_user(|scene| {
        scene.set(json!({}));
        let code = "import multiprocessing as m\nwith m.Manager() as s, m.Pool(2) as p: print(s.list(p.map(abs, [-1, -2])))";
        assert_eq!(python(scene, code).ok(), "[1, 2]");
        let tmux = "export SHELL=/bin/sh; tmux new -d -s inside 'sleep 99' && tmux ls -F '#S'";
        assert_eq!(scene.inside(tmux).ok(), "inside");
    });
}

#[test]
fn postgres_knows_its_client_by_the_socket() {
    let versions = fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .flatten();
    let tools = versions
        .map(|version| version.path().join("bin"))
        .find(|tools| tools.join("initdb").exists());
    if require(tools.is_some(), "postgresql") {
        let script = format!(
            "set -e; PATH={}:$PATH; initdb -N -A peer data > /dev/null; pg_ctl -s -w -D data -l log -o \"-k $TMPDIR\" start
             psql -h $TMPDIR -At -c 'select 6 * 7' postgres",
            tools.unwrap().display()
        );
        assert_eq!(Scene::new(User::Ordinary).inside(&script).ok(), "42");
    }
}

#[test]
fn a_datagram_reaches_the_sandboxs_own_sockets_and_those_that_are_listed() {
    // Before its ABI 9 Landlock cannot tell one peer from another, so none can be named.
    if srt_sys::landlock::abi() < 9 {
        return;
    }
    each_user(|scene| {
        let own = "for name in ['own', '\\0own']:\n a = socket(AF_UNIX, SOCK_DGRAM); a.bind(name); socket(AF_UNIX, SOCK_DGRAM).sendto(b'x', name); assert a.recv(9) == b'x'";
        python(scene, own).ok();
        let host = UnixDatagram::bind(scene.work.join("log")).unwrap();
        open_to_all(scene, "log");
        let acts = [
            "socket(AF_UNIX, SOCK_DGRAM).sendto(b'x', 'log')",
            "a = socket(AF_UNIX, SOCK_DGRAM); a.connect('log'); a.send(b'x')",
        ];
        acts.iter().for_each(|act| _ = python(scene, act).fails());
        scene.set(json!({"network": {"allowUnixSockets": ["log"]}}));
        for act in acts {
            python(scene, act).ok();
            assert_eq!(host.recv(&mut [0; 8]).unwrap(), 1);
        }
    });
}
