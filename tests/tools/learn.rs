//! `learn`.

use integration::{Outcome, Run, Scene, User, each_user};
use serde_json::{Value, json};

use crate::policy::tool;

pub fn refusal(operation: &str, target: impl Into<Value>) -> String {
    let key = match operation {
        "file-write" => "filesystem.allowWrite",
        "unix-connect" => "network.allowUnixSockets",
        _ => "network.allowedDomains",
    };
    let event = json!({
        "version": 1, "time": "2026-01-01T00:00:00Z", "operation": operation, "target": target.into(),
        "allowed": false, "rule": {"key": key}, "count": 1,
        "fix": {"action": "add", "key": key, "value": "*"},
    });
    format!("{event}\n")
}

fn learn(scene: &Scene, log: impl AsRef<[u8]>) -> Outcome {
    scene.write("events", log);
    tool(scene, "learn", &["events"])
}

fn learned(outcome: &Outcome) -> Value {
    serde_json::from_str(outcome.ok()).unwrap()
}

#[test]
fn what_was_learned_lets_the_command_through_and_lifts_no_denial() {
    each_user(|scene| {
        scene.write(
            &scene.settings,
            "{\n  // mine\n  \"filesystem\": {\"denyRead\": [\"~/keys\"]}\n}\n",
        );
        scene.write(scene.home.join("keys/id"), "key");
        let needed = "mkdir ~/out && echo a > ~/out/a && echo b > ~/out/b";
        let script = format!("{needed}; cat ~/keys/id; touch ~/.bashrc");
        scene
            .srt()
            .args(["--violations", "../events", "sh", "-c", &script])
            .run()
            .fails();

        let outcome = tool(scene, "learn", &["../events"]);
        assert!(outcome.ok().contains("// mine") && outcome.ok().contains(r#""~/out""#));
        outcome
            .says("keys/id (filesystem.denyRead: ~/keys)")
            .says(".bashrc (protected name: .bashrc)");
        scene.write(&scene.settings, outcome.ok());
        scene.inside(needed).ok();
        for still_refused in ["cat ~/keys/id", "touch ~/.bashrc", "touch ~/other"] {
            scene.inside(still_refused).fails();
        }
    });
}

#[test]
fn a_file_gets_its_own_entry_and_a_crowd_its_folder_but_never_the_home_folder() {
    let scene = Scene::new(User::Ordinary);
    let write = |name: &str| refusal("file-write", json!(scene.home.join(name)));
    let names = [
        "one/a", "many/a", "many/b", "many/c", "many/c/d", "x", "y", "z*",
    ];
    let outcome = learn(scene.set(json!({})), names.map(write).concat());
    assert_eq!(
        learned(&outcome)["filesystem"]["allowWrite"],
        json!(["~/many", "~/one/a", "~/x", "~/y", {"path": "~/z*", "literal": true}])
    );
}

#[test]
fn a_host_is_added_with_its_port_and_a_socket_by_its_path() {
    let scene = Scene::new(User::Ordinary);
    let hosts = [
        "a.test",
        "a.test:443",
        "b.test",
        "[2001:db8::1]:22",
        "up.test:443",
        "old.test:80",
    ];
    let log = hosts.map(|host| refusal("network-outbound", host)).concat()
        + &refusal("unix-connect", "/opt/s");
    scene.set(json!({"network": {"allowedDomains": ["old.test"], "deniedDomains": ["up.test"]}}));
    let outcome = learn(&scene, log);
    let network = &learned(outcome.says("up.test:443 (network.deniedDomains: up.test)"))["network"];
    assert_eq!(
        network["allowedDomains"],
        json!(["old.test", "a.test:443", "b.test", "[2001:db8::1]:22"])
    );
    assert_eq!(network["allowUnixSockets"], json!(["/opt/s"]));
}

#[test]
fn no_target_that_a_workload_chose_can_widen_an_entry() {
    let scene = Scene::new(User::Ordinary);
    let home = scene.home.to_str().unwrap();
    let paths = [
        "/",
        "/usr",
        home,
        scene.base.to_str().unwrap(),
        "~",
        ".",
        "/opt/a/..",
        "/dev/sda",
        "*",
    ];
    let hosts = ["*", "*.test", "*:443", "0.0.0.0/0", "a.test\n"];
    let log = paths.map(|path| refusal("file-write", path)).concat()
        + &hosts.map(|host| refusal("network-outbound", host)).concat()
        + &["/opt/*", "/", "@abstract"]
            .map(|path| refusal("unix-connect", path))
            .concat();
    let outcome = learn(scene.set(json!({})), log);
    assert_eq!(learned(&outcome), json!({}));
    assert_eq!(
        outcome
            .stderr
            .lines()
            .filter(|line| line.starts_with("left refused"))
            .count(),
        17
    );
}

#[test]
fn a_path_that_no_entry_can_hold_does_not_stop_the_rest() {
    let scene = Scene::new(User::Ordinary);
    let log = refusal("file-write", "/opt/a".repeat(1000)) + &refusal("file-write", "/opt/b");
    let outcome = learn(scene.set(json!({})), log);
    let files = &learned(outcome.says("no entry could name it"))["filesystem"];
    assert_eq!(files["allowWrite"], json!(["/opt/b"]));
}

#[test]
fn a_log_is_read_as_it_was_saved_and_a_bad_one_is_named_by_its_line() {
    let scene = Scene::new(User::Ordinary);
    let line = refusal("network-outbound", "a.test:443");
    let windows = format!("\u{feff}{}\r\n\r\n", line.trim_end());
    let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let enveloped = format!(
        "{}\n{}\n",
        json!({"type": "stats", "id": "c", "data": {}}),
        json!({"type": "violation", "id": "c", "data": line.parse::<Value>().unwrap()})
    );
    for log in [windows.into_bytes(), wide, enveloped.into_bytes()] {
        assert_eq!(
            learned(&learn(&scene, log))["network"]["allowedDomains"],
            json!(["a.test:443"])
        );
    }
    learn(&scene, format!("{line}{}", &line[..40]))
        .exits(2)
        .says("events:2: ");
    tool(&scene, "learn", &["/dev/zero"])
        .exits(2)
        .says("at most 1 MiB");
    let flood: String = (0..10_001)
        .map(|n| refusal("network-outbound", format!("h{n}.test:1")))
        .collect();
    learn(&scene, flood).exits(2).says("more than 10000");
}

#[test]
fn a_log_of_the_first_release_is_understood() {
    let scene = Scene::new(User::Ordinary);
    let outcome = learn(
        scene.set(json!({})),
        include_str!("../../src/protocol/events/fixtures/version-1.jsonl"),
    );
    let settings = learned(&outcome);
    assert_eq!(
        settings["filesystem"]["allowWrite"],
        json!(["/srv/out/a.txt"])
    );
    assert!(
        settings["network"]["allowUnixSockets"][0]
            .as_str()
            .unwrap()
            .ends_with("/run/db.sock")
    );
}

#[test]
fn temporary_names_become_one_pattern() {
    let scene = &Scene::new(User::Ordinary);
    let log = ["812.17a", "90.3"].map(|end| {
        refusal(
            "file-write",
            format!("{}/.tool.json.tmp.{end}", scene.home.display()),
        )
    });
    assert_eq!(
        learned(&learn(scene, log.concat()))["filesystem"]["allowWrite"],
        json!([".", "~/.tool.json.tmp.*"])
    );
}
