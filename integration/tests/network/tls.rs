//! `network.tlsTerminate`.

use std::net::{Shutdown, TcpStream};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use integration::hosts::web::echo;
use integration::hosts::{SERVER, with_internet};
use integration::{Run, Scene, Talk, User};
use serde_json::json;

use crate::rig::{BLOCKED, CURLS, Rig, STATUS, rigged, rigged_once};

fn opening<'a>(rig: &'a Rig<'_>, tls: serde_json::Value) -> &'a Rig<'a> {
    rig.network(json!({"allowedDomains": ["*.test"], "tlsTerminate": tls}))
}

fn issuer(rig: &Rig<'_>, curl: &str, host: &str) -> String {
    let script = format!("{curl} -fv https://{host} > out 2>&1 && grep -o 'issuer: .*' out");
    rig.sh(&script).ok().to_owned()
}

#[test]
fn tls_is_opened_by_every_listener_except_for_excluded_hosts() {
    rigged(|rig| {
        opening(rig, json!({"excludeDomains": ["pinned.test"]}));
        for curl in CURLS[1..].iter().chain(&["env -i curl"]) {
            assert!(issuer(rig, curl, "a.test").contains("srt-runtime"));
            assert!(issuer(rig, curl, "pinned.test").contains("mock hosts"));
        }
        assert_eq!(
            rig.sh("curl -s -H 'Host: a.invalid' https://a.test").ok(),
            BLOCKED
        );
    });
}

#[test]
fn python_node_and_git_trust_the_bundle() {
    rigged_once(|rig| {
        rig.net.repository("r");
        let script = r#"set -e
            python3 -c 'import ssl, urllib.request as u
c = ssl.create_default_context(); c.verify_flags |= ssl.VERIFY_X509_STRICT
print(u.urlopen("https://py.test", context=c).read().decode(), end="")'
            node -e 'fetch("https://node.test").then(r => r.text()).then(t => console.log(t.trim()))'
            git clone -q https://git.test/git/r && cat r/README"#;
        let output = opening(rig, json!({})).sh(script);
        assert_eq!(
            output.ok(),
            "hello from py.test\nhello from node.test\nhello"
        );
    });
}

#[test]
fn java_trusts_the_bundle_and_what_it_trusted_before() {
    let program = r#"class Get { public static void main(String[] urls) throws Exception {
        for (var url : urls) java.net.URI.create(url).toURL().openStream().transferTo(System.out);
    } }"#;
    const FAST: &str = "-XX:-UsePerfData -XX:TieredStopAtLevel=1";
    rigged_once(|rig| {
        if !rig.has_program("javac") {
            return;
        }
        rig.write("Get.java", program);
        rig.mkdir("jdk/lib/security");
        let keytool = "keytool -J-XX:-UsePerfData -storepass changeit";
        let import = "-importcert -noprompt -storetype JKS -keystore jdk/lib/security/cacerts";
        let ca = rig.net.ca.display();
        rig.outside(&format!(
            "javac -J-XX:-UsePerfData Get.java && {keytool} {import} -file {ca}"
        ))
        .ok();
        opening(rig, json!({"excludeDomains": ["pinned.test"]}));
        let get = |start: &str, host: &str| format!("{start} java {FAST} Get https://{host}");
        let list = format!("{keytool} -list -keystore /dev/srt/ca-bundle.jks >&2");
        let opened = rig.sh(&format!("{} && {list}", get("", "a.test")));
        assert_eq!(opened.says("ca-bundle.jks").ok(), "hello from a.test");
        if Path::new("/etc/ssl/certs/java/cacerts").exists() {
            let bare = rig.sh(&get("env -i PATH=/usr/bin", "a.test"));
            assert_eq!(bare.ok(), "hello from a.test");
        }
        // Here only Java's own store knows the mock CA.
        let mut pinned = rig.srt();
        pinned.args(["sh", "-c", &get("", "pinned.test")]);
        pinned.run().fails().says("PKIX");
        pinned.env("JAVA_HOME", rig.work.join("jdk"));
        assert_eq!(pinned.run().ok(), "hello from pinned.test");
    });
}

#[test]
fn cargo_trusts_the_bundle() {
    // Only whoever built the tests is sure to be able to run their cargo.
    let scene = &Scene::new(User::Root);
    with_internet(|net| {
        let entry = json!({"name": "a", "vers": "1.0.0", "deps": [], "features": {},
                           "cksum": "0".repeat(64)});
        net.publish("1/a", entry.to_string());
        net.publish("config.json", r#"{"dl": "https://crates.test"}"#);
        let manifest = "package.name = 'user'\ndependencies.a = {version = '1', registry = 'mock'}";
        scene.write("Cargo.toml", manifest);
        scene.write("src/lib.rs", "");
        let rig = Rig { net, scene };
        let mut cargo = opening(&rig, json!({})).script("$CARGO generate-lockfile");
        let program = Path::new(env!("CARGO"));
        cargo
            .env("CARGO", program)
            .env("RUSTC", program.with_file_name("rustc"));
        cargo.env(
            "CARGO_REGISTRIES_MOCK_INDEX",
            "sparse+https://crates.test/files/",
        );
        cargo.run().ok();
        assert!(scene.read("Cargo.lock").contains("crates.test"));
    });
}

#[test]
fn the_real_server_is_verified_whatever_the_command_accepts() {
    rigged(|rig| {
        let answer = opening(rig, json!({}))
            .sh("curl -ski --suppress-connect-headers https://untrusted.test")
            .stdout;
        assert!(
            answer.starts_with("HTTP/1.1 502") && answer.contains("certificate"),
            "{answer}"
        );
        assert_eq!(
            rig.inside(&format!("curl -s {STATUS} https://a.test")).ok(),
            "502"
        );
        assert!(rig.net.seen().requests.is_empty());
        assert_eq!(
            rig.sh(&format!("curl -s {STATUS} https://a.test")).ok(),
            "200"
        );
    });
}

#[test]
fn a_given_ca_signs_and_its_key_cannot_be_read() {
    rigged(|rig| {
        let make = "openssl genrsa -traditional -out ca.key 2048 && cat ca.key > both.pem &&
            openssl req -x509 -key ca.key -subj '/O=Us/CN=our own CA' -out ca.crt &&
            openssl req -x509 -newkey ed25519 -nodes -keyout other.key -subj /CN=extra >> both.pem";
        rig.outside(make).ok();
        let extra = ["both.pem", "absent.pem"];
        opening(
            rig,
            json!({"caCertPath": "ca.crt", "caKeyPath": "ca.key", "extraCaCertPaths": extra}),
        );
        assert!(issuer(rig, "curl", "a.test").contains("our own CA"));
        rig.sh("cat ca.key").fails();
        let blocks = rig.sh("grep -o 'BEGIN.*[A-Z]' $SSL_CERT_FILE");
        assert_eq!(blocks.ok(), ["BEGIN CERTIFICATE"; 3].join("\n"));
        opening(
            rig,
            json!({"caCertPath": "ca.crt", "caKeyPath": "other.key"}),
        );
        rig.sh("true").exits(125).says("not the key of caCertPath");
    });
}

#[test]
fn streams_and_websockets_pass_as_they_come() {
    rigged(|rig| {
        let mut reader =
            Talk::start(&mut opening(rig, json!({})).script("curl -sN https://a.test/stream"));
        assert_eq!(reader.hear(), "first");
        rig.outside("curl -s a.test/release").ok();
        assert_eq!(reader.hear(), "last");
        let client = "openssl s_client -quiet -verify_quiet -crlf -connect a.test:443";
        let mut socket = Talk::start(&mut rig.script(client));
        socket.say("GET /socket HTTP/1.1\nHost: a.test\nConnection: Upgrade\nUpgrade: websocket\n");
        assert!(socket.hear().starts_with("HTTP/1.1 101"));
        while !socket.hear().is_empty() {}
        for frame in ["one", "two"] {
            assert_eq!(socket.say(frame).hear(), frame);
        }
    });
}

#[test]
fn opened_tunnels_are_limited_in_number_and_handshakes_in_time() {
    rigged(|rig| {
        let script = "curl -sN https://a.test/stream | { read _; wire connect a.test 443 2>&1; }";
        let mut second = Talk::start(&mut opening(rig, json!({"maxTunnels": 1})).script(script));
        assert!(second.hear().contains("503"));
        assert_eq!(second.hear(), "X-Proxy-Error: too-many-tunnels");
        rig.outside("curl -s a.test/release").ok();
        let stalling =
            r"{ printf '\26\3\1'; sleep 600; } | { wire tcp a.test 443 > /dev/null; echo closed; }";
        opening(rig, json!({"handshakeTimeoutMs": 100}));
        assert_eq!(Talk::start(&mut rig.script(stalling)).hear(), "closed");
    });
}

#[test]
fn a_connection_that_the_server_dropped_before_the_first_request_is_made_again() {
    rigged(|rig| {
        let is_first = AtomicBool::new(true);
        let real = Mutex::new(
            rig.net
                .out_there(|| TcpStream::connect((SERVER, 443)).unwrap()),
        );
        rig.net.serve(444, move |stream| {
            if is_first.swap(false, Ordering::SeqCst) {
                return stream.peek(&mut [0]).map(drop);
            }
            let real = real.lock().unwrap();
            let (back, client) = (real.try_clone()?, stream.try_clone()?);
            std::thread::spawn(move || echo(&mut &back, &mut &client));
            echo(&mut &stream, &mut &*real)?;
            real.shutdown(Shutdown::Both)
        });
        let output = opening(rig, json!({})).sh("curl -s https://a.test:444");
        assert_eq!(output.ok(), "hello from a.test:444");
    });
}
