//! `--violations`, `--audit` and the lines that end a failed run.

use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};

use integration::{Outcome, Run, Scene, User, each_user};
use serde_json::{Value, json};

use crate::control::{GET, serve};

fn logged(scene: &Scene, flag: &str, script: &str) -> (Outcome, Vec<Value>) {
    let _ = std::fs::remove_file(scene.work.join("log"));
    let outcome = scene.srt().args([flag, "log", "sh", "-c", script]).run();
    let log = scene.read("log");
    (
        outcome,
        log.lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect(),
    )
}

#[track_caller]
fn find<'a>(events: &'a [Value], operation: &str, end: &str) -> &'a Value {
    let wanted = |event: &&Value| {
        event["operation"] == operation && event["target"].as_str().unwrap().ends_with(end)
    };
    let found = events.iter().find(wanted);
    found.unwrap_or_else(|| panic!("no {operation} of {end} in {events:#?}"))
}

#[test]
fn each_kind_of_refusal_comes_with_its_rule_and_its_fix() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": ["~/keys"]}}));
        scene.write(scene.home.join("keys/id"), "key");
        let socket = scene.base.join("socket");
        let _listener = UnixListener::bind(&socket).unwrap();
        let script = format!(
            "touch allowed ~/out; cat ~/keys/id; {GET} http://a.test; curl -sm 9 --unix-socket ../socket http://localhost"
        );
        let (_, events) = logged(scene, "--violations", &script);
        assert!(
            events
                .iter()
                .all(|event| event["version"] == 1 && event["allowed"] == false)
        );

        let write = find(&events, "file-write", "/out");
        let fix = json!({"action": "add", "key": "filesystem.allowWrite", "value": scene.home.join("out")});
        assert_eq!(write["fix"], fix);
        assert!(write["program"].as_str().unwrap().ends_with("touch"));
        let read = find(&events, "file-read", "/keys/id");
        assert_eq!(
            read["rule"],
            json!({"key": "filesystem.denyRead", "entry": "~/keys"})
        );
        assert_eq!(
            find(&events, "network-outbound", "a.test:80")["fix"]["key"],
            "network.allowedDomains"
        );
        if cfg!(target_os = "linux") {
            assert_eq!(
                find(&events, "unix-connect", "/socket")["fix"]["value"],
                json!(socket)
            );
        }
    });
}

#[test]
fn ordinary_programs_leave_the_log_empty() {
    each_user(|scene| {
        let git = if cfg!(target_os = "linux") {
            "git init -q repo && git -C repo status"
        } else {
            "git --version"
        };
        let script = format!(
            "ls -la . ~ && {git} && python3 -c 'import json, ssl, tempfile; tempfile.mkdtemp()'"
        );
        let (outcome, events) = logged(scene, "--violations", &script);
        outcome.ok();
        assert_eq!(events, [] as [Value; 0]);
    });
}

#[test]
fn the_workload_cannot_change_the_log() {
    each_user(|scene| {
        for attempt in [
            "echo x >> FILE",
            "rm FILE",
            "mv FILE moved",
            "echo x > new && mv new FILE",
            "chmod 0 FILE",
        ] {
            scene.write("other", "");
            logged(scene, "--violations", &attempt.replace("FILE", "other"))
                .0
                .ok();
            let (outcome, events) = logged(scene, "--violations", &attempt.replace("FILE", "log"));
            outcome.fails();
            assert!(find(&events, "file-write", "/log")["fix"].is_null());
        }
    });
}

#[test]
fn an_ignored_refusal_is_silent_and_still_refused() {
    let scene = Scene::new(User::Ordinary);
    scene.set(json!({"ignoreViolations": {"touch": ["~/noise"], "other": ["~/signal"]}}));
    let (outcome, events) = logged(&scene, "--violations", "touch ~/noise ~/signal");
    assert!(!outcome.fails().stderr.contains("noise\" to") && !scene.has("../home/noise"));
    find(&events, "file-write", "/signal");
    assert_eq!(events.len(), 1, "{events:?}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_flood_is_folded_and_counted() {
    let scene = Scene::new(User::Ordinary);
    let flood = "i=0; while [ $i -lt 3000 ]; do i=$((i + 1)); true > ~/same; true > ~/$i; done 2> /dev/null";
    let (_, events) = logged(&scene, "--violations", flood);
    assert_eq!(
        events
            .iter()
            .map(|event| event["count"].as_u64().unwrap())
            .sum::<u64>(),
        6000
    );
    assert!(events.len() < 4000, "{}", events.len());
}

#[test]
fn the_audit_log_has_what_was_allowed_too() {
    each_user(|scene| {
        let port = serve();
        scene.set(json!({"filesystem": {"allowWrite": ["."]}, "network": {"allowedDomains": [format!("localhost:{port}")]}}));
        let (_, events) = logged(
            scene,
            "--audit",
            &format!("touch made ~/refused; {GET} http://localhost:{port}"),
        );
        assert_eq!(find(&events, "file-write", "/refused")["allowed"], false);
        let connection = find(&events, "network-outbound", &format!("localhost:{port}"));
        assert!(
            connection["bytesSent"].as_u64() > Some(0)
                && connection["bytesReceived"].as_u64() > Some(0)
        );
        if cfg!(target_os = "linux") {
            assert_eq!(find(&events, "file-write", "/made")["allowed"], true);
            assert_eq!(find(&events, "exec", "/touch")["allowed"], true);
        }
    });
}

#[test]
fn a_run_ends_with_its_refusals_and_never_on_stdout() {
    each_user(|scene| {
        let refused = format!("exec 2> /dev/null; echo out; {GET} http://a.test > /dev/null");
        let failed = scene.inside(&format!("{refused}; exit 3"));
        failed
            .exits(3)
            .says("add \"a.test:80\" to network.allowedDomains");
        assert_eq!(failed.stdout, "out\n");
        scene.inside(&refused).exits(0).says("a.test:80");
        let quiet = scene
            .srt()
            .args(["--quiet", "sh", "-c", &format!("{refused}; exit 3")])
            .run();
        assert_eq!(quiet.exits(3).stderr, "");
    });
}

#[test]
fn a_files_name_cannot_drive_the_terminal() {
    let scene = Scene::new(User::Ordinary);
    let (outcome, events) = logged(
        &scene,
        "--violations",
        "touch ~/'a\x1b[2J\nsrt: b' 2> /dev/null",
    );
    outcome.fails().says(r"a\u{1b}[2J\nsrt: b");
    assert!(!outcome.stderr.contains('\x1b') && !scene.read("log").contains('\x1b'));
    find(&events, "file-write", "a\x1b[2J\nsrt: b");
}

#[test]
fn a_log_that_cannot_be_opened_refuses_the_start() {
    let scene = Scene::new(User::Ordinary);
    let run = |log| {
        scene
            .srt()
            .args(["--violations", log, "touch", "ran"])
            .run()
    };
    run("absent/log").exits(125).says("absent/log");
    assert!(!scene.has("ran"));
    run("log").ok();
    assert!(scene.has("ran"));
}

#[test]
fn a_log_can_be_a_named_pipe_or_a_socket_that_the_caller_left_open() {
    each_user(|scene| {
        let piped = "mkfifo pipe; cat pipe & srt -q --violations pipe touch ~/a; wait";
        assert!(scene.outside(piped).ok().contains(r#"/home/a""#));

        // Node gives a child a socket for each "pipe".
        for script in [
            "srt -q --violations /dev/fd/3 touch ~/a 3>&1 > /dev/null",
            "srt -q --violations /dev/stdout touch ~/a",
        ] {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let mut shell = scene.command("sh");
            shell.args(["-c", script]).stdout(OwnedFd::from(theirs));
            shell.run().exits(1);
            drop(shell);
            let event: Value = serde_json::from_reader(ours).unwrap();
            assert_eq!(event["target"], json!(scene.home.join("a")));
        }
    });
}

#[test]
fn a_named_pipe_that_nothing_reads_refuses_the_start() {
    let scene = Scene::new(User::Ordinary);
    let outcome = scene.outside("mkfifo pipe && srt --violations pipe echo ran");
    assert_eq!(outcome.exits(125).says("pipe: nothing reads").stdout, "");
}
