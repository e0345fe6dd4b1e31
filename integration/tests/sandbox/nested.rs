//! `srt` inside `srt`.

use integration::hosts::with_internet;
use integration::{Outcome, Run, Scene, each_user};
use serde_json::{Value, json};

fn nested(scene: &Scene, inner: &Value, script: &str) -> Outcome {
    scene
        .srt()
        .args([
            "srt",
            "--settings-json",
            &inner.to_string(),
            "sh",
            "-c",
            script,
        ])
        .run()
}

#[test]
fn file_rules_can_only_narrow() {
    each_user(|scene| {
        scene.start_over("mkdir a b; echo x > ~/secret");
        let inner = json!({"filesystem": {"allowWrite": ["a", "~"], "denyWrite": ["**/*.key"], "denyRead": ["~/secret"]}});
        nested(
            scene,
            &inner,
            "echo x > a/new && cat a/new && echo x > $TMPDIR/a && git init -q a",
        )
        .ok();
        nested(scene, &inner, "echo x > ~/new").fails();
        for act in [
            "echo x > b/new",
            "echo x > a/new.key",
            "chmod 700 b",
            "cat ~/secret",
            "setsid sh -c 'echo x > b/other'",
        ] {
            nested(scene, &inner, act).fails();
            scene.inside(act).ok();
        }
        let third = r#"srt --settings-json '{"filesystem": {"default": "allow"}}' touch"#;
        nested(scene, &inner, &format!("{third} a/third")).ok();
        nested(scene, &inner, &format!("{third} b/third")).fails();
    });
}

#[test]
fn no_datagram_reaches_the_outer_sandbox_even_if_that_opens_every_socket() {
    each_user(|scene| {
        let open = json!({"network": {"allowAllUnixSockets": true}});
        scene.set(open.clone());
        let send = |settings: &serde_json::Value| {
            let script = format!(
                "import socket, subprocess; s = socket.socket(1, 2); s.bind('\\0a'); exit(subprocess.call(['srt', '--settings-json', '{settings}', 'python3', '-c', r'import socket; socket.socket(1, 2).sendto(b\"x\", \"\\0a\")']))"
            );
            scene.srt().args(["python3", "-c", &script]).run()
        };
        send(&json!({})).fails();
        send(&open).ok();
    });
}

#[test]
fn the_mark_cannot_be_shed() {
    each_user(|scene| {
        let shed = format!(
            "probe call {} 0 {} words:5,5 0",
            libc::SYS_prlimit64,
            libc::RLIMIT_LOCKS
        );
        scene.outside(&shed).ok();
        nested(scene, &json!({}), &shed).fails();
    });
}

#[test]
fn network_rules_can_only_narrow() {
    with_internet(|_| {
        each_user(|scene| {
            scene.set(json!({"network": {"allowedDomains": ["both.test", "outer.test"]}}));
            let inner = json!({"network": {"allowedDomains": ["both.test", "inner.test"]}});
            nested(scene, &inner, "curl -sf http://both.test/").ok();
            nested(scene, &inner, "curl -sf http://inner.test/").fails();
            for act in [
                "curl -sf http://outer.test/",
                "curl -sf --noproxy '*' http://outer.test/",
            ] {
                nested(scene, &inner, act).fails();
                scene.inside(act).ok();
            }
        });
    });
}

#[test]
fn the_outer_sandboxs_sockets_are_foreign_to_the_inner_one() {
    let server = "import socket, subprocess, sys\nunix = socket.socket(socket.AF_UNIX); unix.bind('own'); unix.listen()\n\
                  tcp = socket.create_server(('127.0.0.1', 4000))\nexit(subprocess.call(sys.argv[1:]))";
    each_user(|scene| {
        for (client, opening) in [
            (
                "socket(AF_UNIX).connect('own')",
                json!({"network": {"allowUnixSockets": ["own"]}}),
            ),
            (
                "create_connection(('127.0.0.1', 4000))",
                json!({"network": {"allowLocalPorts": [4000]}}),
            ),
        ] {
            let run = |inner: Value| {
                scene.start_over("");
                let line = [
                    "srt",
                    "--settings-json",
                    &inner.to_string(),
                    "python3",
                    "-c",
                    &format!("from socket import *; {client}"),
                ]
                .map(str::to_owned);
                scene.srt().args(["python3", "-c", server]).args(line).run()
            };
            run(json!({})).fails();
            run(opening).ok();
        }
    });
}

#[test]
fn rules_that_would_swell_the_guard_are_refused() {
    each_user(|scene| {
        let run = |count: usize| {
            let paths: Vec<_> = (0..count)
                .map(|n| format!("{n}{}", "x".repeat(200)))
                .collect();
            scene.write(
                "inner.json",
                json!({"filesystem": {"denyWrite": paths}}).to_string(),
            );
            scene.inside("srt -s inner.json true")
        };
        run(1000).ok();
        run(6000).exits(125).says("more than 64 MiB");
    });
}
