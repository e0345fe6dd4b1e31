//! Changing the network rules, and deciding through the callback.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::sync::mpsc;

use integration::echo_server;
use serde_json::{Value, json};
use srt_runtime::Settings;

use crate::{builder, own_scene, shell, text};

const GET: &str = r"curl -s --noproxy '' -o /dev/null -w '%{http_code}\n'";

fn network(section: Value) -> Settings {
    json!({"network": section}).to_string().parse().unwrap()
}

#[test]
fn new_rules_are_in_force_for_running_and_later_commands_when_the_call_returns() {
    let (scene, port) = (own_scene(), echo_server());
    let sandbox = builder(&scene, json!({})).build().unwrap();
    let get = format!("{GET} http://localhost:{port}");
    let mut command = sandbox.command("sh");
    command.args(["-c", &format!("while read -r _; do {get}; done")]);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut statuses = || {
        child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        [
            answers.next().unwrap().unwrap(),
            text(&shell(&sandbox, &get)).to_owned(),
        ]
    };

    assert_eq!(statuses(), ["403"; 2]);
    sandbox
        .update_network(network(
            json!({"allowedDomains": [format!("localhost:{port}")]}),
        ))
        .unwrap();
    assert_eq!(statuses(), ["200"; 2]);
    assert!(sandbox.may_connect("LOCALHOST", port).allowed);
    assert!(
        sandbox
            .settings()
            .to_string()
            .contains(&format!("localhost:{port}"))
    );

    for bad in [
        json!({"allowedDomains": ["a b"]}),
        json!({"allowAllUnixSockets": true}),
    ] {
        assert!(sandbox.update_network(network(bad)).is_err());
    }
    assert_eq!(statuses(), ["200"; 2]);
    sandbox.update_network(Settings::default()).unwrap();
    assert_eq!(statuses(), ["403"; 2]);
    assert!(child.wait().unwrap().success());
    sandbox.update_network(Settings::default()).unwrap();
}

#[test]
fn the_callback_decides_only_about_hosts_that_no_rule_names() {
    let (scene, parent) = (own_scene(), format!("http://127.0.0.1:{}", echo_server()));
    let hosts = "listed denied yes yes no panic";
    let script = format!("for host in {hosts}; do {GET} http://$host.test; done | xargs");
    for (strict, statuses, questions) in [
        (
            false,
            "200 403 200 200 403 403",
            "yes.test:80 no.test:80 panic.test:80",
        ),
        (true, "200 403 403 403 403 403", ""),
    ] {
        let settings = json!({"network": {
            "allowedDomains": ["listed.test"], "deniedDomains": ["denied.test"],
            "strictAllowlist": strict, "parentProxy": {"http": parent},
        }});
        let (sender, asked) = mpsc::channel();
        let sandbox = builder(&scene, settings).ask(move |host, port| {
            sender.send(format!("{host}:{port}")).unwrap();
            assert_ne!(host, "panic.test", "a callback may panic");
            host != "no.test"
        });
        assert_eq!(text(&shell(&sandbox.build().unwrap(), &script)), statuses);
        assert_eq!(asked.try_iter().collect::<Vec<_>>().join(" "), questions);
    }
}

#[test]
fn a_commands_variables_do_not_choose_the_way_out() {
    let (scene, parent) = (own_scene(), format!("http://127.0.0.1:{}", echo_server()));
    let settings =
        json!({"network": {"allowedDomains": ["a.test"], "parentProxy": {"http": parent}}});
    let mut command = builder(&scene, settings).build().unwrap().command("sh");
    command
        .args(["-c", &format!("{GET} http://a.test")])
        .env("NO_PROXY", "a.test");
    assert_eq!(text(&command.output().unwrap()), "200");
}

#[test]
fn a_question_that_is_never_answered_holds_up_neither_an_update_nor_the_end() {
    let scene = own_scene();
    let (sender, asked) = mpsc::channel();
    let sandbox = builder(&scene, json!({})).ask(move |_, _| {
        let (reply, answer) = mpsc::channel();
        sender.send(reply).unwrap();
        answer.recv().unwrap_or(false)
    });
    let sandbox = sandbox.build().unwrap();
    let mut command = sandbox.command("sh");
    command.args([
        "-c",
        &format!("{GET} http://a.test > /dev/null & read -r _; exit 4"),
    ]);
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    let _unanswered = asked.recv().unwrap();
    sandbox.update_network(Settings::default()).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(4));
}

#[test]
fn an_update_cannot_bring_a_password_from_a_file_that_commands_read() {
    let scene = own_scene();
    let hiding = json!({"filesystem": {"denyRead": ["hidden"]}});
    let sandbox = builder(&scene, hiding).build().unwrap();
    let update = |name: &str| {
        let parent = json!({"http": "http://user:password@parent.test"});
        scene.write(
            name,
            json!({"network": {"parentProxy": parent}}).to_string(),
        );
        sandbox.update_network(Settings::load(scene.work.join(name)).unwrap())
    };
    let error = update("shown").unwrap_err().to_string();
    assert!(error.contains("could read its password"), "{error}");
    assert!(!sandbox.settings().to_string().contains("parent.test"));
    update("hidden/settings").unwrap();
}

#[test]
fn the_program_judges_conditions_questions_and_each_request() {
    use srt_runtime::{Decision, Purpose};
    let (scene, host) = (own_scene(), format!("localhost:{}", echo_server()));
    let rules = json!({
        "allowWrite": [host], "filterRequest": true, "allowPlaintextHeaderSet": true, "askWrite": [format!("{host}/ask")],
        "denyWrite": [{"path": host, "when": {"body": "c2VjcmV0"}}],
    });
    let sandbox = builder(&scene, json!({"network": rules}))
        .on_request(|review| {
            let request = review.request.as_ref().unwrap();
            match (&review.purpose, request.target.as_str()) {
                (Purpose::Condition { .. }, _) if request.body.is_none() => Decision::Body,
                (Purpose::Condition { when }, _)
                    if when["body"] == *request.body.as_ref().unwrap() =>
                {
                    Decision::ALLOW
                }
                (Purpose::Ask { .. }, "/ask?yes") => Decision::ALLOW,
                (Purpose::Condition { .. } | Purpose::Ask { .. }, _) => Decision::DENY,
                (_, "/teapot") => Decision::Deny {
                    reason: Some("not here".into()),
                    status: Some(418),
                },
                (_, "/panic") => panic!("on purpose"),
                _ => Decision::Allow {
                    remove_headers: vec!["x-old".into()],
                    set_headers: vec![("x-new".into(), "1".into())],
                    observe: false,
                },
            }
        })
        .build()
        .unwrap();
    for (path, flags, status) in [
        ("/", "-d plain", "200"),
        ("/", "-d secret", "403"),
        ("/ask?yes", "-d x", "200"),
        ("/ask", "-d x", "403"),
        ("/teapot", "", "418"),
        ("/panic", "", "403"),
    ] {
        assert_eq!(
            text(&shell(
                &sandbox,
                &format!("{GET} {flags} 'http://{host}{path}'")
            )),
            status,
            "{path} {flags}"
        );
    }
    let echoed = shell(
        &sandbox,
        &format!("curl -s --noproxy '' -H 'X_Old: 1' http://{host}/"),
    );
    let echoed = text(&echoed).to_lowercase();
    assert!(
        echoed.contains("x-new: 1") && !echoed.contains("old"),
        "{echoed}"
    );
}
