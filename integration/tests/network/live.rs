//! Rules that change while the command runs.

use std::io::{self, PipeWriter, Write};

use integration::{Talk, eventually};
use serde_json::{Value, json};

use crate::rig::{BLOCKED, LISTENERS, Rig, rigged};

/// Starts `script` with a control descriptor. What srt says goes to the file `log`.
fn controlled(rig: &Rig<'_>, script: &str) -> (Talk, PipeWriter) {
    let (reader, writer) = io::pipe().unwrap();
    let launch = r#"exec srt --settings "$0" --control-fd 3 sh -c "$1" 3<&2 2> log"#;
    let mut command = rig.command("sh");
    command.args(["-c", launch]).arg(&rig.settings).arg(script);
    (Talk::start(command.stderr(reader)), writer)
}

fn send(control: &mut PipeWriter, network: Value) {
    writeln!(control, "{}", json!({"network": network})).unwrap();
}

const FETCH: &str = "while read host; do curl -s $host | grep .; done";

#[test]
fn new_rules_open_one_host_and_close_another() {
    rigged(|rig| {
        let (mut running, mut control) = controlled(rig.allow(&["a.test"]), FETCH);
        assert_eq!(running.say("b.test").hear(), BLOCKED);
        send(&mut control, json!({"allowedDomains": ["b.test"]}));
        eventually("b.test opens", || {
            running.say("b.test").hear() == "hello from b.test"
        });
        assert_eq!(running.say("a.test").hear(), BLOCKED);
    });
}

#[test]
fn rules_that_cannot_be_put_in_force_change_nothing() {
    rigged(|rig| {
        let (mut running, mut control) = controlled(rig.allow(&["a.test"]), FETCH);
        assert_eq!(running.say("b.test").hear(), BLOCKED);
        send(
            &mut control,
            json!({"allowedDomains": ["b.test", "http://c.test"]}),
        );
        writeln!(control, "{{").unwrap();
        let reported = || rig.read("log").matches("previous rules stay").count() == 2;
        eventually("both are reported", reported);
        assert!(rig.read("log").contains("http://c.test"));
        assert_eq!(running.say("b.test").hear(), BLOCKED);
        assert_eq!(running.say("a.test").hear(), "hello from a.test");
    });
}

#[test]
fn a_connection_that_the_new_rules_deny_is_closed_and_others_stay() {
    rigged(|rig| {
        for listener in LISTENERS {
            let script = format!(
                "sleep 600 | {{ wire {listener} b.test 25; echo closed; }} & wire {listener} a.test 7"
            );
            let (mut running, mut control) = controlled(rig.allow(&["*.test"]), &script);
            assert_eq!(running.hear(), "hello");
            assert_eq!(running.say("before").hear(), "before");
            send(&mut control, json!({"allowedDomains": ["a.test"]}));
            assert_eq!(running.hear(), "closed");
            assert_eq!(running.say("after").hear(), "after");
        }
    });
}

#[test]
fn a_new_request_rule_ends_a_response_and_a_tunnel_that_it_cannot_read() {
    rigged(|rig| {
        let script = "sleep 600 | { wire tcp a.test 25; echo closed; } &
                      curl -sN a.test/stream || echo closed; wait";
        let (mut running, mut control) = controlled(rig.allow(&["a.test"]), script);
        let mut greetings = [running.hear(), running.hear()];
        greetings.sort();
        assert_eq!(greetings, ["first", "hello"]);
        send(
            &mut control,
            json!({"allowedDomains": ["a.test"], "denyRead": ["a.test/stream"]}),
        );
        assert_eq!([running.hear(), running.hear()], ["closed"; 2]);
        rig.outside("curl -s a.test/release").ok();
    });
}

#[test]
fn the_command_cannot_reach_the_descriptor() {
    rigged(|rig| {
        let (mut running, control) = controlled(rig, "echo $(readlink /proc/*/fd/*)");
        let pipe = rustix::fs::fstat(control).unwrap().st_ino;
        let visible = running.hear();
        assert!(visible.contains("pipe:["), "its own stdin is one");
        assert!(!visible.contains(&format!("pipe:[{pipe}]")), "{visible}");
    });
}

#[test]
fn the_host_of_a_masked_secret_can_be_closed() {
    rigged(|rig| {
        let token = json!({"name": "GIT_AUTHOR_NAME", "mode": "mask", "injectHosts": ["a.test"]});
        rig.settings(json!({
            "network": {"allowedDomains": ["a.test"]},
            "credentials": {"allowPlaintextInject": true, "envVars": [token]},
        }));
        let (mut running, mut control) = controlled(rig, FETCH);
        assert_eq!(running.say("a.test").hear(), "hello from a.test");
        send(&mut control, json!({"allowedDomains": []}));
        eventually("a.test closes", || running.say("a.test").hear() == BLOCKED);
    });
}
