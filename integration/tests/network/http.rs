//! The proxy's listener, as RFC 9110, 9112 and 1928 describe it.

use std::io::{Read, Write};
use std::time::Duration;

use integration::{Talk, eventually};

use crate::rig::{Rig, rigged};

#[test]
fn one_connection_serves_several_hosts_and_judges_each() {
    rigged(|rig| {
        rig.allow(&["a.test", "b.test"]);
        let script = "curl -s -w '%{http_code} %{num_connects}\n' \
                      -o x a.test -o x a.test -o x b.test -o x c.test";
        assert_eq!(rig.sh(script).ok(), "200 1\n200 0\n200 0\n403 0");
    });
}

#[test]
fn a_host_gets_the_request_without_what_was_meant_for_the_proxy() {
    rigged(|rig| {
        rig.allow(&["a.test", "b.test"]).ask_proxy(
            r"POST http://me@a.test/x/../y?q HTTP/1.1\r\nHost: b.test\r\nConnection: x-hop\r\nX-Hop: 1\r\nProxy-Authorization: Basic eDp5\r\nX-Kept: 1\r\nContent-Length: 2\r\n\r\nhi",
        );
        let request = rig.net.seen().requests.remove(0);
        assert_eq!(
            (&*request.target, &*request.body),
            ("/x/../y?q", &b"hi"[..])
        );
        let mut headers: Vec<_> = request
            .headers
            .iter()
            .map(|(n, v)| format!("{n}: {v}"))
            .collect();
        headers.sort();
        assert_eq!(
            headers,
            [
                "content-length: 2",
                "host: a.test",
                "via: 1.1 srt",
                "x-kept: 1"
            ]
        );
    });
}

#[test]
fn bodies_stream_both_ways() {
    rigged(|rig| {
        let mut reader = Talk::start(&mut rig.allow(&["a.test"]).script("curl -sN a.test/stream"));
        assert_eq!(reader.hear(), "first");
        rig.sh("head -c 3000000 /dev/zero | curl -fsS -T - a.test/release")
            .ok();
        assert_eq!(reader.hear(), "last");
        assert_eq!(rig.net.seen().requests[1].body.len(), 3_000_000);
        assert_eq!(
            rig.sh("curl -s a.test/bytes/3000000 | wc -c").ok(),
            "3000000"
        );
    });
}

#[test]
fn bytes_that_follow_an_upgrade_or_a_connect_at_once_are_kept() {
    rigged(|rig| {
        rig.allow(&["a.test"]);
        let upgraded = rig.ask_proxy(
            r"GET http://a.test/socket HTTP/1.1\r\nHost: a.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nframe",
        );
        assert!(
            upgraded.starts_with("HTTP/1.1 101") && upgraded.ends_with("\r\n\r\nframe"),
            "{upgraded}"
        );
        let tunnelled = rig.ask_proxy(r"CONNECT a.test:7 HTTP/1.0\r\n\r\nearly\n");
        assert!(tunnelled.ends_with(" 200 OK\r\n\r\nearly"), "{tunnelled}");
        let many = "x".repeat(50_000);
        let tunnelled = rig.ask_proxy(&format!(r"CONNECT a.test:7 HTTP/1.0\r\n\r\n{many}"));
        assert_eq!(tunnelled.split_once("\r\n\r\n").unwrap().1, many);
    });
}

#[test]
fn what_follows_a_refused_connect_is_not_taken_for_a_request() {
    rigged(|rig| {
        let request = r"GET http://a.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n";
        let connect = r"CONNECT b.test:80 HTTP/1.1\r\nHost: b.test\r\n\r\n";
        assert!(
            !rig.allow(&["a.test"])
                .ask_proxy(&[connect, request].concat())
                .contains("hello")
        );
        assert!(rig.ask_proxy(request).contains("hello"));
    });
}

#[test]
fn a_malformed_request_gets_an_error_and_reaches_no_host() {
    let large = format!(r"GET http://a.test/ HTTP/1.1\r\nX: {}", "x".repeat(100_000));
    let post = |rest: &str| format!(r"POST http://a.test/ HTTP/1.1\r\nHost: a.test\r\n{rest}");
    let cases = [
        (r"GET / HTTP/1.1\r\nHost: a.test".to_owned(), "400"),
        (r"GET http://a.test/ HTTP/1.1".to_owned(), "400"),
        (
            r"GET ftp://a.test/ HTTP/1.1\r\nHost: a.test".to_owned(),
            "400",
        ),
        (r"GET http://0x7f.1/ HTTP/1.0".to_owned(), "400"),
        (r"CONNECT a.test: HTTP/1.0".to_owned(), "400"),
        (r"CONNECT a.test HTTP/1.1\r\nHost: a.test".to_owned(), "400"),
        (
            r"TRACE http://a.test/ HTTP/1.1\r\nHost: a.test".to_owned(),
            "501",
        ),
        (
            r"OPTIONS http://a.test/ HTTP/1.1\r\nHost: a.test\r\nMax-Forwards: 0".to_owned(),
            "200",
        ),
        (post("X-HTTP-Method-Override: trace"), "501"),
        (r"track http://a.test/ HTTP/1.0".to_owned(), "501"),
        (post("Host: a.test"), "400"),
        (post(r"X: a\r\n folded"), "400"),
        (post(r"Content-Length: 1\r\nContent-Length: 2"), "400"),
        (post("Transfer-Encoding: gzip, chunked"), "501"),
        (large, "431"),
    ];
    rigged(|rig| {
        rig.allow(&["*"]);
        for (head, status) in &cases {
            let answer = rig.ask_proxy(&format!(r"{head}\r\n\r\n"));
            assert_eq!(answer.get(9..12), Some(*status), "{head:.80}: {answer}");
        }
        assert!(rig.net.seen().requests.is_empty());
    });
}

/// What a client gets for a request with `method`, when the host's head goes on with `rest`.
fn relayed(rig: &Rig<'_>, port: u16, method: &str, rest: &'static str) -> String {
    rig.net.serve(port, move |mut stream| {
        let _ = stream.read(&mut [0; 4096])?;
        stream.write_all(format!("HTTP/1.1 200 OK\r\n{rest}").as_bytes())
    });
    let request = format!(r"{method} http://a.test:{port}/ HTTP/1.1\r\nHost: a.test\r\n\r\n");
    rig.allow(&["a.test"]).ask_proxy(&request)
}

#[test]
fn a_response_in_a_coding_that_was_not_offered_is_refused() {
    let cases = [
        ("GET", "Transfer-Encoding: Chunked\r\n\r\n0\r\n\r\n", "200"),
        ("HEAD", "Transfer-Encoding: gzip, chunked\r\n\r\n", "200"),
        (
            "GET",
            "Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
            "502",
        ),
        (
            "GET",
            "Transfer-Encoding: chunked, chunked\r\n\r\n0\r\n\r\n",
            "502",
        ),
        ("GET", "Transfer-Encoding: gzip\r\n\r\nx", "502"),
        ("GET", "Content-Length: 1, 2\r\n\r\nxx", "502"),
        ("GET", "X: folded\r\n line\r\n\r\n", "502"),
    ];
    rigged(|rig| {
        for (port, (method, rest, status)) in (100..).zip(cases) {
            let answer = relayed(rig, port, method, rest);
            assert_eq!(answer.get(9..12), Some(status), "{rest}: {answer}");
        }
    });
}

#[test]
fn a_loose_response_is_passed_on_in_good_form() {
    let cases = [
        ("GET", "X-Loose : 1\r\n\r\n", "\nX-Loose: 1\r"),
        (
            "GET",
            "Content-Length: 1, 1\r\n\r\nx",
            "\nContent-Length: 1\r",
        ),
        (
            "HEAD",
            "Content-Length: 1\r\nContent-Length: 1\r\n\r\n",
            "\nContent-Length: 1\r",
        ),
        ("GET", "Date: its own\r\n\r\n", "\nDate: its own\r"),
        ("GET", "\r\n", " GMT\r"),
    ];
    rigged(|rig| {
        for (port, (method, rest, wanted)) in (100..).zip(cases) {
            let answer = relayed(rig, port, method, rest);
            assert_eq!(answer.matches(wanted).count(), 1, "{rest}: {answer}");
        }
    });
}

#[test]
fn a_client_of_http_1_0_is_neither_kept_nor_upgraded() {
    rigged(|rig| {
        rig.allow(&["a.test"]);
        for (version, answers, status) in [("1.1", 2, "101"), ("1.0", 1, "426")] {
            let ask = |path, rest| {
                format!(
                    r"GET http://a.test/{path} HTTP/{version}\r\nHost: a.test\r\n{rest}\r\n\r\n"
                )
            };
            let twice = rig.ask_proxy(&ask("", "Connection: keep-alive").repeat(2));
            assert_eq!(twice.matches("hello").count(), answers, "{twice}");
            let upgrade = ask("socket", r"Connection: Upgrade\r\nUpgrade: websocket");
            assert_eq!(rig.ask_proxy(&upgrade).get(9..12), Some(status));
        }
    });
}

#[test]
fn an_empty_port_is_the_usual_one_and_only_options_takes_an_asterisk() {
    rigged(|rig| {
        rig.network(serde_json::json!({"allowedDomains": ["a.test"], "refuseOpaqueTunnels": true}));
        let answer = rig.ask_proxy(r"GET http://a.test:/ HTTP/1.0\r\n\r\n");
        assert!(answer.contains("hello from a.test"), "{answer}");
        for (method, status) in [("OPTIONS", "200"), ("GET", "400")] {
            let request = format!(r"{method} * HTTP/1.1\r\nHost: a.test\r\n\r\n");
            let answer = rig.sh(&format!("printf '{request}' | wire tcp a.test 80"));
            assert_eq!(answer.ok().get(9..12), Some(status));
        }
    });
}

#[test]
fn socks_refuses_other_commands_methods_and_address_types() {
    rigged(|rig| {
        rig.allow(&["*"]);
        let reply = |command, kind| {
            let request = format!(r"\5\1\0\5\{command}\0\{kind}\313\0\161\12\0\7");
            rig.ask_proxy(&request).as_bytes()[3]
        };
        assert_eq!(
            [reply(1, 1), reply(2, 1), reply(3, 1), reply(1, 5)],
            [0, 7, 7, 8]
        );
        let script = r"printf '\5\1\1' | wire tcp 127.0.0.1 ${HTTP_PROXY##*:} | od -An -tx1";
        assert_eq!(rig.sh(script).ok(), " 05 ff");
    });
}

#[test]
fn a_response_that_breaks_off_does_not_look_whole() {
    rigged(|rig| {
        for (port, linger) in [(98, None), (99, Some(Duration::ZERO))] {
            let got = rig.work.join("got");
            rig.net.serve(port, move |mut stream| {
                let _ = stream.read(&mut [0; 4096])?;
                stream.write_all(b"HTTP/1.1 200 OK\r\n\r\npart")?;
                eventually("the client has the part", || got.exists());
                Ok(rustix::net::sockopt::set_socket_linger(stream, linger)?)
            });
        }
        for version in ["--http1.0", "--http1.1"] {
            let fetch = |port| {
                rig.allow(&["a.test"]).sh(&format!(
                    "rm -f got; curl -fsN -o got {version} a.test:{port} && cat got"
                ))
            };
            assert_eq!(fetch(98).ok(), "part");
            fetch(99).fails();
        }
    });
}

#[test]
fn a_placeholder_address_reaches_the_server_as_its_name() {
    rigged(|rig| {
        let fetch = |options| {
            let address = "$(getent ahostsv4 a.test | head -n 1 | cut -d ' ' -f 1)";
            rig.sh(&format!("curl -fs {options} {address}"))
        };
        rig.allow(&["a.test"]);
        fetch("--proxytunnel").ok();
        rig.network(serde_json::json!({"allowedDomains": ["a.test"], "requireHostMatch": true}));
        assert_eq!(fetch("").ok(), "hello from a.test");
        fetch("--proxytunnel").fails();
    });
}
