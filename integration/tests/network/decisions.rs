//! Which hosts can be reached, by whichever listener.

use std::io::Write;
use std::net::IpAddr;

use integration::hosts::{MACHINE, SERVER, SERVER_V6, SILENT_V6};
use integration::{Talk, eventually};
use serde_json::json;

use crate::rig::{BLOCKED, CURLS, LISTENERS, STATUS, rigged, rigged_once};

#[test]
fn every_listener_gives_the_same_decisions() {
    let cases = [
        ("a.test", true),
        ("A.TEST.", true),
        ("sub.a.test", false),
        ("x.wild.test", true),
        ("wild.test", false),
        ("no.wild.test", false),
        ("xn--bcher-kva.test", true),
        ("web.test", true),
        ("tls-only.test", false),
        ("six.test", true),
        ("203.0.113.20", true),
        ("203.0.113.21", false),
        ("203.0.113.130", true),
        ("203.0.113.131", false),
        ("[2001:db8:1::2]", true),
        ("fenced.wild.test", false),
    ];
    rigged(|rig| {
        rig.net.point("six.test", &[SERVER_V6.into()]);
        rig.net
            .point("fenced.wild.test", &[IpAddr::from([203, 0, 113, 99])]);
        rig.network(json!({
            "allowedDomains": ["a.test", "*.wild.test", "bücher.test", "web.test:80", "six.test",
                "tls-only.test:443", "203.0.113.20", "203.0.113.128/25", "[2001:db8:1::2]:80"],
            "deniedDomains": ["no.wild.test", "203.0.113.131"],
            "deniedResolvedAddresses": ["203.0.113.96/28"],
        }));
        let hosts = cases.map(|(host, _)| format!("'{host}'")).join(" ");
        let expected = cases.map(|(host, allowed)| format!("{host} {allowed}"));
        for curl in CURLS {
            let script = format!(
                r#"for h in {hosts}; do
                    {curl} -fgo /dev/null "http://$h/" && echo "$h true" || echo "$h false"
                done"#
            );
            assert_eq!(rig.sh(&script).ok(), expected.join("\n"), "{curl}");
            let reached = rig.net.take_seen().requests.len();
            assert_eq!(reached, cases.iter().filter(|case| case.1).count());
        }
    });
}

#[test]
fn an_empty_allow_list_allows_nothing() {
    rigged(|rig| {
        let attempts = CURLS
            .map(|curl| format!("{curl} -f a.test {SERVER};"))
            .concat()
            + "true";
        for network in [json!({"allowedDomains": []}), json!({})] {
            assert_eq!(rig.network(network).sh(&attempts).ok(), "");
        }
        let seen = rig.net.seen();
        assert!(seen.lookups.is_empty() && seen.requests.is_empty());
        assert_eq!(rig.allow(&["*"]).sh(&attempts).ok().lines().count(), 8);
    });
}

#[test]
fn a_refusal_says_so_in_the_terms_of_its_listener() {
    rigged(|rig| {
        rig.network(json!({
            "allowedDomains": ["a.test:80"],
            "deniedDomains": ["old.test"],
            "deniedDomainReasons": {"old.test": "Use a.test."},
        }));
        let answer = rig.sh("curl -si b.test").ok().to_owned();
        assert!(
            answer.starts_with("HTTP/1.1 403") && answer.ends_with(BLOCKED),
            "{answer}"
        );
        assert!(answer.contains("X-Proxy-Error: blocked-by-allowlist"));
        assert_eq!(
            rig.sh("curl -s old.test").ok(),
            format!("{BLOCKED}\nUse a.test.")
        );
        rig.sh("wire connect b.test 80").fails().says(BLOCKED);
        rig.sh("wire socks b.test 80").fails().says("SOCKS reply 2");
        rig.sh("wire tcp b.test 80").fails().says("not known");
        rig.sh("wire tcp a.test 7")
            .fails()
            .says("Permission denied");
        rig.sh(&format!("wire tcp {SERVER} 80"))
            .fails()
            .says("Permission denied");
    });
}

#[test]
fn no_lookup_or_other_datagram_leaves_the_machine() {
    rigged(|rig| {
        rig.allow(&["*.a.test"]);
        let found = rig.sh("getent hosts secret.a.test");
        assert!(!found.ok().contains(&SERVER.to_string()));
        rig.sh("getent hosts secret.b.test").fails();
        rig.sh("curl -f secret.b.test").fails();
        let datagram =
            format!("import socket; socket.socket(type=2).sendto(b'x', ('{SERVER}', 53))");
        rig.sh(&format!(r#"python3 -c "{datagram}""#))
            .fails()
            .says("unreachable");
        assert_eq!(rig.net.seen().lookups, [""; 0]);
        rig.sh("curl -f dialled.a.test").ok();
        assert!(rig.net.seen().lookups.contains(&"dialled.a.test".into()));
    });
}

#[test]
fn a_name_in_the_hosts_file_is_judged_by_name() {
    rigged(|rig| {
        let entries = format!("127.0.0.1 localhost\n{SERVER} db.internal other.internal\n");
        std::fs::write(&rig.net.hosts_file, entries).unwrap();
        rig.allow(&["db.internal"]);
        assert_eq!(rig.sh("echo hi | wire tcp db.internal 7").ok(), "hi");
        rig.sh("getent hosts other.internal").fails();
    });
}

#[test]
fn a_name_that_leads_to_this_machine_is_refused_unless_the_address_is_listed() {
    rigged(|rig| {
        let listener = std::net::TcpListener::bind("0.0.0.0:8000").unwrap();
        rig.net
            .accept(listener, |mut stream| stream.write_all(b"host"));
        for address in [IpAddr::from([127, 0, 0, 1]), MACHINE.into()] {
            rig.net.point("inward.test", &[address]);
            for listener in LISTENERS {
                let knock = |allowed: &[&str]| {
                    rig.allow(allowed)
                        .sh(&format!("wire {listener} inward.test 8000"))
                };
                assert_eq!(knock(&["*"]).exits(1).stdout, "");
                assert_eq!(knock(&["inward.test", &address.to_string()]).ok(), "host");
            }
        }
    });
}

#[test]
fn a_name_that_resolves_differently_the_second_time_is_vetted_again() {
    rigged_once(|rig| {
        rig.net
            .serve_locally(80, |_| panic!("the host's loopback was dialled"));
        let script = "while read _; do curl -s turncoat.test | head -n 1 | grep .; done";
        let mut asking = Talk::start(&mut rig.allow(&["turncoat.test"]).script(script));
        assert_eq!(asking.say("").hear(), "hello from turncoat.test");
        assert_eq!(rig.net.seen().lookups.len(), 2, "one lookup, of A and AAAA");
        rig.net
            .point("turncoat.test", &[IpAddr::from([127, 0, 0, 1])]);
        let mut answer = String::new();
        eventually("the new address is seen", || {
            answer = asking.say("").hear();
            !answer.starts_with("hello")
        });
        assert!(
            answer.contains("blocked") && answer.contains("loopback"),
            "{answer}"
        );
    });
}

#[test]
fn odd_bytes_in_a_socks_name_reach_no_resolver() {
    rigged(|rig| {
        rig.allow(&["*.a.test"]);
        let reply = |odd: &str| {
            let request = format!(r"\5\1\0\5\1\0\3\16b.test{odd}.a.test\0\7");
            rig.ask_proxy(&request).as_bytes()[3]
        };
        for odd in [r"\000", r"\n", r"\040", "%%", "/", "@", r"\377"] {
            assert_eq!(reply(odd), 2, "{odd}");
        }
        assert_eq!(rig.net.seen().lookups, [""; 0]);
        assert_eq!(reply("x"), 0);
    });
}

#[test]
fn a_failed_dial_gives_its_cause() {
    rigged(|rig| {
        rig.allow(&["*.test"]);
        let answer = |url| {
            rig.sh(&format!("curl -s -w ' %{{http_code}}' {url}"))
                .stdout
        };
        let refused = answer("a.test:9");
        assert!(
            refused.contains("refused") && refused.ends_with("502"),
            "{refused}"
        );
        let absent = answer("absent.test");
        assert!(
            absent.contains("Looking up absent.test") && absent.ends_with("502"),
            "{absent}"
        );
        rig.sh("wire connect a.test 9").fails().says("502");
        rig.sh("wire socks a.test 9").fails().says("SOCKS reply 5");
        rig.sh("wire tcp a.test 9").fails().says("refused");
        rig.sh("curl --noproxy '*' a.test:9").fails();
        rig.sh("curl --noproxy '*' absent.test").fails();
        // Without blocking, the true outcome comes only if the dial ends soon enough.
        let status = || rig.sh("curl --noproxy '*' a.test:9").code;
        eventually("curl cannot connect", || status() == Some(7));
    });
}

#[test]
fn a_family_that_never_answers_does_not_stop_the_other() {
    rigged_once(|rig| {
        rig.net
            .point("both.test", &[SILENT_V6.into(), SERVER.into()]);
        let status = rig
            .allow(&["both.test"])
            .sh(&format!("curl -s {STATUS} both.test"));
        assert_eq!(status.ok(), "200");
    });
}

#[test]
#[ignore = "waits out the 30 seconds of a dial"]
fn a_host_that_never_answers_gives_504() {
    rigged_once(|rig| {
        rig.net.point("silent.test", &[SILENT_V6.into()]);
        let status = rig
            .allow(&["silent.test"])
            .sh(&format!("curl -s {STATUS} silent.test"));
        assert_eq!(status.ok(), "504");
    });
}
