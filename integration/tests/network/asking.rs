//! Hosts and requests that wait for the owner's word.

use integration::{Approver, Run, Talk};
use serde_json::json;

use crate::rig::{CURLS, Rig, STATUS, rigged};

/// A shell in the sandbox, which prints the status of each request that it is told to make.
fn shell(rig: &Rig<'_>, flags: &[&str]) -> Talk {
    let mut command = rig.srt();
    command
        .args(flags)
        .args(["--quiet", "sh"])
        .env("SSL_CERT_FILE", &rig.net.ca);
    let mut shell = Talk::start(&mut command);
    shell.say("echo ready");
    assert_eq!(shell.hear(), "ready");
    shell
}

fn send(shell: &mut Talk, curl: &str, arguments: &str) {
    shell.say(&format!("{curl} {STATUS} {arguments} 2> /dev/null; echo"));
}

#[test]
fn a_host_that_no_rule_names_waits_for_its_answer_on_every_way_out() {
    rigged(|rig| {
        rig.network(json!({"deniedDomains": ["denied.test"]}));
        let mut shell = shell(rig, &["--ask"]);
        let mut approver = Approver::start(rig);
        for curl in CURLS {
            send(&mut shell, curl, "http://a.test/");
            assert_eq!(
                approver.answer("once", false)["target"],
                "a.test:80",
                "{curl}"
            );
            assert_eq!(shell.hear(), "200", "{curl}");
        }
        for (host, answer, status) in [("a.test", "run", "200"), ("b.test", "no", "403")] {
            send(&mut shell, "curl", &format!("http://{host}/"));
            approver.answer(answer, false);
            assert_eq!(shell.hear(), status);
            send(&mut shell, "curl", &format!("http://{host}/"));
            assert_eq!(shell.hear(), status);
        }
        send(&mut shell, "curl", "http://denied.test/");
        assert_eq!(shell.hear(), "403");
        assert_eq!(rig.net.take_seen().requests.len(), CURLS.len() + 2);
    });
}

#[test]
fn an_ask_rule_beats_an_allowance_and_yields_to_a_denial() {
    rigged(|rig| {
        rig.network(json!({
            "tlsTerminate": {}, "allowedDomains": ["a.test"], "askRead": ["b.test"], "denyWrite": ["a.test/admin"],
            "askWrite": [{"path": "a.test/push", "yesLasts": "request", "reason": "It publishes"}, "a.test"],
        }));
        let mut shell = shell(rig, &[]);
        let mut approver = Approver::start(rig);
        for (arguments, answer, status) in [
            ("https://a.test/x", None, "200"),
            ("-d x https://a.test/admin", None, "403"),
            ("-d x https://a.test/x", Some("run"), "200"),
            ("-d x https://a.test/x", None, "200"),
            ("-d x https://a.test/push", Some("run"), "200"),
            ("-d x https://a.test/push", Some("no"), "403"),
            ("https://b.test/", Some("once"), "200"),
            ("http://b.test/", Some("no"), "403"),
            ("http://c.test/", None, "403"),
        ] {
            send(&mut shell, "curl", arguments);
            if let Some(question) = answer.map(|answer| approver.answer(answer, false))
                && arguments.ends_with("push")
            {
                assert_eq!(
                    [&question["target"], &question["reason"]],
                    ["POST https://a.test:443/push", "It publishes"]
                );
            }
            assert_eq!(shell.hear(), status, "{arguments}");
        }
        assert_eq!(rig.net.take_seen().requests.len(), 5);
    });
}

#[test]
fn what_only_a_program_can_decide_is_refused_without_one() {
    rigged(|rig| {
        for (network, status) in [
            (json!({"allowedDomains": ["a.test"]}), "200"),
            (
                json!({"allowedDomains": ["a.test"], "filterRequest": true}),
                "403",
            ),
            (json!({"allowRead": [{"path": "a.test", "when": 1}]}), "403"),
            (
                json!({"allowRead": ["a.test"], "denyRead": [{"path": "a.test", "when": 1}]}),
                "403",
            ),
        ] {
            for curl in CURLS {
                assert_eq!(
                    rig.network(network.clone())
                        .sh(&format!("{curl} {STATUS} http://a.test/"))
                        .ok(),
                    status,
                    "{network}: {curl}"
                );
            }
        }
    });
}

#[test]
fn a_refusal_gives_the_command_that_allows_it() {
    rigged(|rig| {
        rig.outside("echo '{}' > .srt-settings.json; srt-runtime trust --yes")
            .ok();
        let script = "srt -c 'curl -fs http://a.test/ && touch \"it is\"'";
        for _ in 0..2 {
            let refused = rig.command("sh").args(["-c", script]).run();
            let command = refused.stderr.split("or run: ").nth(1).unwrap().trim();
            rig.outside(command).exits(2).says("--save");
            rig.outside(&format!("{command} --save")).ok();
        }
        rig.outside(script).ok();
    });
}
