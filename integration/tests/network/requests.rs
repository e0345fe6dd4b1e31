//! Rules on single requests.

use serde_json::{Value, json};

use crate::rig::{CURLS, LISTENERS, Rig, STATUS, rigged};

fn opening<'a>(rig: &'a Rig<'_>, mut network: Value) -> &'a Rig<'a> {
    network["tlsTerminate"] = json!({});
    rig.network(network)
}

/// Asserts the status for each of curl's argument lists, and that only a 200 reached the host.
#[track_caller]
fn expect(rig: &Rig<'_>, curl: &str, cases: &[(&str, u16)]) {
    let run =
        |(arguments, _): &(&str, u16)| format!("{curl} --path-as-is {STATUS} {arguments}; echo\n");
    let statuses = rig.sh(&cases.iter().map(run).collect::<String>());
    let statuses = statuses.ok().lines().map(|status| status.parse().unwrap());
    let got: Vec<_> = cases.iter().map(|case| case.0).zip(statuses).collect();
    assert_eq!(got, cases, "{curl}");
    let allowed = cases.iter().filter(|case| case.1 == 200).count();
    assert_eq!(rig.net.take_seen().requests.len(), allowed);
}

#[test]
fn a_host_can_be_read_but_not_written_to() {
    rigged(|rig| {
        opening(
            rig,
            json!({"allowRead": ["docs.test"], "allowWrite": ["docs.test/search"]}),
        );
        for curl in CURLS {
            expect(
                rig,
                curl,
                &[
                    ("https://docs.test/a", 200),
                    ("-I http://docs.test/a", 200),
                    ("-d x https://docs.test/a", 403),
                    ("-d x http://docs.test/a", 403),
                    ("-d x https://docs.test/search", 200),
                ],
            );
        }
        expect(
            rig,
            "curl -s",
            &[
                ("-X DELETE https://docs.test/a", 403),
                ("-X GET -d x https://docs.test/a", 403),
                (
                    "-X GET -d x -H 'Transfer-Encoding: chunked' https://docs.test/a",
                    403,
                ),
                ("-H 'X-HTTP-Method-Override: PUT' https://docs.test/a", 403),
                ("'https://docs.test/a?_method=put'", 403),
                (
                    "-H 'Connection: Upgrade' -H 'Upgrade: websocket' https://docs.test/a",
                    403,
                ),
                ("--http2 http://docs.test/a", 200),
            ],
        );
    });
}

#[test]
fn no_spelling_gets_round_a_denied_path() {
    rigged(|rig| {
        let rule = json!({"path": "a.test/admin", "unless": ["a.test/admin/help"], "reason": "Ask first."});
        opening(
            rig,
            json!({"allowedDomains": ["*.test"], "denyRead": [rule]}),
        );
        expect(
            rig,
            "curl -s",
            &[
                ("https://a.test/administrator", 200),
                ("https://a.test/admin/help", 200),
                ("https://b.test/admin", 200),
                ("https://a.test/admin/x", 403),
                ("https://A.TEST./ADMIN", 403),
                ("https://a.test/%61dmin", 403),
                ("https://a.test/%2561dmin", 403),
                ("https://a.test/admin/help/..%2fx", 403),
                ("-H 'Host: a.test' https://b.test/admin", 403),
                ("-H 'Host: b.test' https://a.test/admin", 403),
                ("-H 'X-Original-URL: /admin' https://a.test/", 403),
                ("--request-target https://a.test/admin https://b.test", 403),
                ("https://a.test/x/../admin", 400),
                ("https://a.test/x/%2e%2e/admin", 400),
                ("https://a.test//admin", 400),
            ],
        );
        assert!(
            rig.sh("curl -s https://a.test/admin")
                .ok()
                .ends_with("Ask first.")
        );
    });
}

#[test]
fn an_ambiguous_path_can_be_normalised_instead() {
    rigged(|rig| {
        rig.network(
            json!({"allowedDomains": ["a.test"], "denyRead": ["a.test/admin"],
                           "ambiguousRequestTarget": "normalize"}),
        );
        rig.sh("curl -f --path-as-is 'a.test/x/../y?q'").ok();
        assert_eq!(rig.net.take_seen().requests[0].target, "/y?q");
        expect(rig, "curl -s", &[("a.test/x/../admin", 403)]);
    });
}

#[test]
fn conflicting_lengths_smuggle_no_request() {
    rigged(|rig| {
        rig.network(json!({"allowedDomains": ["a.test"], "denyRead": ["a.test/admin"]}));
        let bytes = r"POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n25\r\nGET /admin HTTP/1.1\r\nHost: a.test\r\n\r\n\r\n0\r\n\r\n";
        rig.sh(&format!("printf '{bytes}' | wire tcp a.test 80"))
            .ok();
        let requests = rig.net.seen().requests;
        assert_eq!(requests.len(), 1);
        assert_eq!(
            (requests[0].header("content-length"), requests[0].body.len()),
            ("", 0x25)
        );
    });
}

#[test]
fn trailers_reach_a_host_only_where_no_rule_would_have_to_see_them() {
    let request = r"POST http://a.test/ HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\nConnection: x-hop\r\nTrailer: X-Hop, X-Original-URL\r\n\r\n2\r\nhi\r\n0\r\nX-Hop: 1\r\nX-Original-URL: /admin\r\n\r\n";
    rigged(|rig| {
        let trailers = |ruled: &str| {
            rig.network(json!({"allowedDomains": ["*.test"], "denyRead": [ruled]}));
            assert!(rig.ask_proxy(request).contains("hello"));
            let seen = rig.net.take_seen().requests.remove(0);
            assert_eq!(seen.body, b"hi");
            seen.trailers
        };
        assert_eq!(
            trailers("b.test/admin"),
            [("x-original-url".into(), "/admin".into())]
        );
        assert_eq!(trailers("a.test/admin"), []);
    });
}

#[test]
fn a_rule_that_cannot_be_checked_refuses_the_connection() {
    rigged(|rig| {
        for (key, value) in [
            ("denyWrite", json!(["a.test"])),
            ("refuseOpaqueTunnels", json!(true)),
            ("stripResponseHeaders", json!(["set-cookie"])),
        ] {
            let network = json!({"allowedDomains": ["a.test"], key: value});
            rig.network(network.clone());
            for curl in &CURLS[1..] {
                rig.sh(&format!("{curl} https://a.test")).fails();
            }
            rig.sh("wire connect a.test 443").fails().says(key);
            assert!(rig.net.take_seen().requests.is_empty());
            opening(rig, network).sh("curl -f https://a.test").ok();
            assert_eq!(rig.net.take_seen().requests.len(), 1);
        }
    });
}

#[test]
fn other_protocols_are_refused_only_where_a_rule_needs_to_see() {
    rigged(|rig| {
        opening(
            rig,
            json!({"allowedDomains": ["*.test"], "denyWrite": ["a.test"]}),
        );
        for listener in LISTENERS {
            let talk = |host| {
                rig.sh(&format!("echo SSH-2.0-x | wire {listener} {host} 7"))
                    .stdout
            };
            assert_eq!([talk("a.test"), talk("b.test")], ["", "SSH-2.0-x\n"]);
        }
        let fronted = "curl --noproxy '*' -d x -H 'Host: a.test' b.test";
        expect(rig, fronted, &[("", 403)]);
    });
}

#[test]
fn listed_response_headers_are_removed() {
    rigged(|rig| {
        opening(
            rig,
            json!({"allowedDomains": ["a.test"], "stripResponseHeaders": ["set_cookie"]}),
        );
        for curl in CURLS {
            let heads = rig
                .sh(&format!("{curl} -i a.test/reflect https://a.test/reflect"))
                .stdout;
            assert!(
                heads.matches("X-Seen").count() == 2 && !heads.contains("Cookie"),
                "{heads}"
            );
        }
        assert!(
            rig.allow(&["a.test"])
                .sh("curl -si a.test/reflect")
                .ok()
                .contains("Cookie")
        );
    });
}

#[test]
fn require_host_match_refuses_another_allowed_name() {
    rigged(|rig| {
        opening(
            rig,
            json!({"allowedDomains": ["*.test"], "requireHostMatch": true}),
        );
        for curl in CURLS {
            expect(
                rig,
                curl,
                &[
                    ("https://a.test", 200),
                    ("-H 'Host: b.test' https://a.test", 421),
                    ("-H 'Host: a.test:1' https://a.test", 421),
                    ("-H 'Host: b.test' http://a.test", 421),
                ],
            );
        }
        rig.sh("curl --connect-to ::a.test: https://b.test").fails();
    });
}

#[test]
fn a_path_sent_as_spelled_gets_round_no_rule() {
    rigged(|rig| {
        rig.network(
            json!({"allowedDomains": ["a.test"], "denyWrite": ["a.test/admin"],
                           "ambiguousRequestTarget": "asSpelled"}),
        );
        rig.sh("curl -f --path-as-is a.test/x/../y").ok();
        assert_eq!(rig.net.take_seen().requests[0].target, "/x/../y");
        expect(rig, "curl -s", &[("-d x a.test/x/../admin", 403)]);
    });
}

#[test]
fn an_encoded_slash_does_not_widen_a_grant() {
    rigged(|rig| {
        rig.network(json!({"allowRead": ["a.test/pub", "a.test/@scope%2f*"]}));
        let cases = [
            ("a.test/pub/a%2Fb", 200),
            ("a.test/@scope%2Fname", 200),
            ("a.test/pub%2Fother", 403),
        ];
        expect(rig, "curl -s", &cases);
    });
}

#[test]
fn a_denial_takes_a_range_and_refuses_a_query() {
    rigged(|rig| {
        let denying = |entry| rig.network(json!({"allowedDomains": ["*"], "denyWrite": [entry]}));
        let cases = [("-d x 203.0.113.10", 403), ("-d x 203.0.113.200", 200)];
        expect(denying("203.0.113.0/25"), "curl -s", &cases);
        denying("203.0.113.10/25")
            .sh("true")
            .exits(125)
            .says("203.0.113.0/25");
        denying("a.test/x?service=push")
            .sh("true")
            .exits(125)
            .says("query");
    });
}
