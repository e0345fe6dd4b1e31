//! The proxy as its callers use it, on loopback: with a password, a callback, or several guards.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use config_translator::policy::network::{HostName, Parent};
use serde_json::{Value, json};
use srt_protocol::events::AuditRecord;

use super::*;

fn policy(network: Value) -> NetworkPolicy {
    NetworkPolicy::new(&[serde_json::from_value(json!({"network": network})).unwrap()]).unwrap()
}

fn listener() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn reporter() -> (Reporter, mpsc::Receiver<AuditRecord>) {
    let (sender, acts) = mpsc::channel();
    (Arc::new(move |act| drop(sender.send(act))), acts)
}

/// A woken proxy, and the port of its listener.
fn start(network: Value, options: Options, secrets: Secrets) -> (Proxy, u16) {
    let (listener, port) = listener();
    let mut proxy = Proxy::new(policy(network), options);
    let listeners = Listeners {
        proxy: vec![listener],
        ..Listeners::default()
    };
    proxy.serve(listeners, reporter().0, secrets);
    assert_eq!(proxy.wakers().len(), 1);
    proxy.wake().unwrap();
    assert!(proxy.wakers().is_empty());
    (proxy, port)
}

fn exchange<const N: usize>(listener: u16, request: &[u8]) -> [u8; N] {
    let mut stream = TcpStream::connect(("127.0.0.1", listener)).unwrap();
    stream.write_all(request).unwrap();
    let mut answer = [0; N];
    stream.read_exact(&mut answer).unwrap();
    answer
}

/// The status of a CONNECT.
fn connect(listener: u16, login: &str, host: &str, port: u16) -> String {
    let parent = Parent::parse("test", &format!("{login}@localhost")).unwrap();
    let request = upstream::connect_request(
        upstream::login_header(&parent),
        &HostName::parse(host).unwrap(),
        port,
    );
    String::from_utf8_lossy(&exchange::<12>(listener, request.as_bytes())[9..]).into_owned()
}

#[test]
fn a_proxy_with_a_password_serves_only_those_who_know_it() {
    let (_server, port) = listener();
    let mut secrets = Secrets::default();
    secrets.password = Some("right".into());
    let (proxy, listener) = start(
        json!({"allowLocalPorts": [port]}),
        Options::default(),
        secrets,
    );
    let statuses = ["", "srt:wrong", "srt:right"].map(|l| connect(listener, l, "localhost", port));
    assert_eq!(statuses, ["407", "407", "200"]);
    assert_eq!(exchange(listener, b"\x05\x01\x00"), [5, 0xff]);
    assert_eq!(exchange(listener, b"\x05\x01\x02\x05"), [5, 2, 1, 1]);
    let mut refused = TcpStream::connect(("127.0.0.1", listener)).unwrap();
    let request = socks::Message::encode(1, &HostName::parse("localhost").unwrap(), port);
    let login = b"\x05\x01\x02\x01\x01u\x05wrong";
    refused.write_all(&[&login[..], &request].concat()).unwrap();
    assert_eq!(io::read_to_string(refused).unwrap(), "\x05\x02\x01\x01");
    assert_eq!(
        exchange(listener, b"\x05\x02\x00\x02\x01\x01u\x05wrong"),
        [5, 2, 1, 1]
    );
    assert_eq!(
        exchange(listener, b"\x05\x02\x00\x02\x01\x01u\x05right"),
        [5, 2, 1, 0]
    );
    proxy.finish();
}

#[test]
fn the_owner_is_asked_only_about_hosts_that_no_rule_names() {
    let (_server, port) = listener();
    let questions = Arc::new(AtomicUsize::new(0));
    let asked = Arc::clone(&questions);
    let options = Options {
        names: Some(NameFiles {
            hosts: "127.0.0.1 yes.test no.test denied.test".into(),
            resolv_conf: String::new(),
        }),
        ask: Some(Arc::new(move |question, reply| {
            asked.fetch_add(1, Ordering::SeqCst);
            reply(!question.target.starts_with("no.test:"));
        })),
        ..Options::default()
    };
    let mut network = json!({"allowedDomains": ["127.0.0.1"], "deniedDomains": ["denied.test"]});
    let (proxy, listener) = start(network.clone(), options, Secrets::default());
    let outcome = |host| {
        (
            connect(listener, "", host, port),
            questions.load(Ordering::SeqCst),
        )
    };
    assert_eq!(outcome("denied.test"), ("403".into(), 0));
    assert_eq!(outcome("127.0.0.2"), ("403".into(), 0));
    assert_eq!(outcome("no.test"), ("403".into(), 1));
    assert_eq!(outcome("yes.test"), ("200".into(), 2));
    assert_eq!(outcome("yes.test"), ("200".into(), 3));
    network["strictAllowlist"] = true.into();
    proxy.rules().replace(policy(network)).unwrap();
    assert_eq!(outcome("yes.test"), ("403".into(), 3));
    proxy.finish();
}

#[cfg(target_os = "linux")]
#[test]
fn a_member_that_joins_later_shares_the_relay_and_gets_its_own_reports() {
    use srt_protocol::relay::{FromGuard, ToGuard};

    let ((server, port), (relay, relay_port)) = (listener(), listener());
    let mut proxy = Proxy::new(
        policy(json!({"allowLocalPorts": [port]})),
        Options::default(),
    );
    let (first_reporter, first_acts) = reporter();
    let mut listeners = Listeners::default();
    listeners.relay.push(relay);
    proxy.serve(listeners, first_reporter, Secrets::default());
    proxy.wake().unwrap();

    let (guard, ours) = srt_sys::channel::Channel::pair().unwrap();
    let (second_reporter, second_acts) = reporter();
    let listeners = Listeners {
        guard: Some(ours),
        ..Listeners::default()
    };
    proxy.serve(listeners, second_reporter, Secrets::default());
    let dial = FromGuard::Dial {
        command: 0,
        ticket: [1; 16],
        address: server.local_addr().unwrap(),
        blocking: true,
        program: Some("psql".into()),
    };
    guard.send(&dial, &[]).unwrap();
    let (answer, _) = guard.receive().unwrap().unwrap();
    assert!(matches!(answer, ToGuard::Answer { errno: 0, .. }));

    let show = |ticket: [u8; 16], text: &[u8]| {
        let mut stream = TcpStream::connect(("127.0.0.1", relay_port)).unwrap();
        stream.write_all(&[&ticket, text].concat()).unwrap();
        let _ = stream.shutdown(std::net::Shutdown::Write);
        stream
    };
    assert!(matches!(
        show([2; 16], b"forged").read(&mut [0]),
        Ok(0) | Err(_)
    ));
    let _open = show([1; 16], b"hello");
    assert_eq!(
        io::read_to_string(&server.accept().unwrap().0).unwrap(),
        "hello"
    );
    proxy.finish();
    let act = second_acts.try_recv().unwrap();
    assert_eq!(
        (act.program.as_deref(), act.bytes),
        (Some("psql"), Some((5, 0)))
    );
    assert!(first_acts.try_recv().is_err());
}
