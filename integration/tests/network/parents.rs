//! Going out through another proxy.

use std::io::Write;
use std::net::TcpStream;

use integration::Run;
use integration::hosts::web::echo;
use integration::hosts::{MACHINE, PARENT_LOGIN, SERVER};
use serde_json::json;

use crate::rig::{BLOCKED, CURLS, rigged};

#[test]
fn every_listener_goes_through_each_kind_of_parent_under_our_rules() {
    rigged(|rig| {
        for (scheme, port) in [("http", 3128), ("https", 3129), ("socks5", 1080)] {
            let url = format!("{scheme}://{PARENT_LOGIN}@parent.test:{port}");
            rig.network(json!({"allowedDomains": ["far.invalid"], "parentProxy": {"http": url}}));
            for curl in CURLS {
                assert_eq!(
                    rig.sh(&format!("{curl} far.invalid")).ok(),
                    "hello from far.invalid"
                );
            }
            assert_eq!(rig.sh("curl -s other.invalid").ok(), BLOCKED);
            let seen = rig.net.take_seen();
            let mut expected = vec![format!("{port} CONNECT far.invalid:80"); 4];
            if scheme != "socks5" {
                expected[0] = format!("{port} GET http://far.invalid:80/");
            }
            assert_eq!(seen.proxied, expected);
            assert!(!seen.lookups.iter().any(|name| name.starts_with("other")));
        }
        rig.sh(&format!("cat {}", rig.settings.display())).fails();
    });
}

#[test]
fn the_callers_proxy_is_used_and_its_password_stays_outside() {
    rigged(|rig| {
        let behind = |login: &str, script: &str| {
            let mut command = rig.allow(&["*.test"]).script(script);
            command.env("http_proxy", format!("http://{login}@{SERVER}:3128"));
            command.env("NO_PROXY", "near.test").run()
        };
        behind(PARENT_LOGIN, "curl -f near.test far.test").ok();
        assert_eq!(rig.net.seen().proxied, ["3128 GET http://far.test:80/"]);
        let visible = behind(PARENT_LOGIN, "cat /proc/*/environ; curl -si far.test").stdout;
        assert!(visible.contains("hello") && !visible.contains("parent-password"));
        let refused = behind("user:wrong", "curl -si far.test").stdout;
        assert!(
            refused.starts_with("HTTP/1.1 502") && refused.contains("login"),
            "{refused}"
        );
        behind("user:wrong", "wire connect far.test 80")
            .fails()
            .says("407");
    });
}

#[test]
fn a_proxy_of_ones_own_on_loopback_gets_the_traffic() {
    rigged(|rig| {
        let answering = |answer: &'static [u8]| {
            move |mut stream: TcpStream| {
                stream.write_all(answer)?;
                echo(&mut &stream, &mut &stream)
            }
        };
        rig.net
            .serve_locally(8000, answering(b"HTTP/1.1 200 OK\r\n\r\n"));
        rig.net
            .serve_locally(8001, answering(&[5, 0, 5, 0, 0, 1, 0, 0, 0, 0, 0, 0]));
        rig.network(
            json!({"allowedDomains": ["*"], "httpProxyPort": 8000, "socksProxyPort": 8001}),
        );
        assert!(
            rig.sh("wire connect a.test 1")
                .ok()
                .starts_with("CONNECT a.test:1 ")
        );
        assert!(
            rig.sh("wire socks a.test 1")
                .ok()
                .ends_with("\x06a.test\0\x01")
        );
    });
}

#[test]
fn address_rules_hold_through_each_kind_of_parent() {
    rigged(|rig| {
        rig.net.point("inner.test", &[[203, 0, 113, 77].into()]);
        for (variable, scheme, port) in [
            ("HTTP_PROXY", "http", 3128),
            ("http_proxy", "https", 3129),
            ("ALL_PROXY", "socks5h", 1080),
        ] {
            let url = format!("{scheme}://{PARENT_LOGIN}@parent.test:{port}");
            let get = |host: &str| {
                let mut command = rig.script(&format!("curl -sS --fail-with-body {host}"));
                command.env(variable, &url).run()
            };
            rig.allow(&["*"]);
            get("inner.test far.invalid").ok();
            assert_eq!(rig.net.take_seen().proxied.len(), 2);
            for key in ["deniedResolvedAddresses", "deniedDomains"] {
                rig.network(json!({"allowedDomains": ["*"], key: ["203.0.113.64/26"]}));
                get("inner.test").fails().says("403");
                let unchecked = get("far.invalid");
                assert!(unchecked.fails().stdout.contains("only the parent proxy"));
                // The parent gets no name, so a second lookup cannot lead it elsewhere.
                assert_eq!(get("outer.test").ok(), "hello from outer.test");
                let asked = [format!("{port} CONNECT {SERVER}:80")];
                assert_eq!(rig.net.take_seen().proxied, asked);
            }
        }
    });
}

#[test]
fn a_parent_is_not_asked_for_a_name_that_leads_to_a_special_address() {
    rigged(|rig| {
        rig.net.point("own.test", &[MACHINE.into()]);
        rig.net.point("both.test", &[MACHINE.into(), SERVER.into()]);
        let url = format!("http://{PARENT_LOGIN}@parent.test:3128");
        rig.network(json!({"allowedDomains": ["*"], "parentProxy": {"http": url}}));
        rig.sh("curl -sSf own.test").fails().says("403");
        rig.sh("curl -sSfp both.test plain.test").ok();
        let asked = [&SERVER.to_string(), "plain.test"].map(|to| format!("3128 CONNECT {to}:80"));
        assert_eq!(rig.net.seen().proxied, asked);
    });
}
