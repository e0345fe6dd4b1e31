//! What release 0.1 wrote. Later releases must open it, so the fixtures are never made anew.

use integration::Run;
use integration::engines::with_machine;
use serde_json::{Value, json};

macro_rules! fixture {
    ($path:literal) => {
        include_str!(concat!("fixtures/0.1/", $path))
    };
}

#[test]
fn a_bundle_of_the_first_format_still_runs_and_confines() {
    with_machine(&["curl"], |machine| {
        let mut spec: Value = serde_json::from_str(fixture!("bundle/config.json")).unwrap();
        let script = "curl -fs allowed.test; curl -fs denied.test; cat ~/secret; touch file && echo inside; touch ../file || echo refused";
        spec["process"]["args"] = json!(["sh", "-c", script]);
        machine.write("box/config.json", spec.to_string());
        machine
            .as_tester("sh -c")
            .arg("mkdir ~/work; echo secret >~/secret")
            .run()
            .ok();
        assert_eq!(
            machine.as_tester("srt-runtime run ./box").run().ok(),
            "hello from allowed.test\ninside\nrefused"
        );
    });
}

#[test]
fn a_state_folder_of_the_first_format_can_still_be_read_and_deleted() {
    with_machine(&[], |machine| {
        let record = fixture!("state/box/state.json");
        machine.write(
            "/run/srt-runtime/box/state.json",
            record.replace(r#""version":1"#, r#""version":99"#),
        );
        machine
            .runtime("delete --force box")
            .exits(1)
            .says("box/state.json has format 99");
        machine.write("/run/srt-runtime/box/state.json", record);
        machine.write(
            "/run/srt-runtime/box/events.jsonl",
            fixture!("state/box/events.jsonl"),
        );
        let state: Value = serde_json::from_str(machine.runtime("state box").ok()).unwrap();
        assert_eq!(
            [&state["status"], &state["bundle"]],
            ["stopped", "/home/tester/box"]
        );
        assert!(
            machine
                .runtime("events box")
                .ok()
                .contains("/home/tester/outside")
        );
        assert!(machine.runtime("list").ok().contains("/home/tester/box"));
        machine.runtime("delete box").ok();
        assert_eq!(machine.leftovers(), "");
    });
}

/// After an upgrade, a new `exec` meets the files of a container that an older release started.
#[test]
fn exec_still_reads_the_template_and_the_policy_of_the_first_format() {
    with_machine(&[], |machine| {
        let script = "mkdir ~/work; cd ~/work; echo {} >../settings; srt-runtime bundle -s ../settings -o ~/box sleep infinity
            srt-runtime run --detach ~/box >/dev/null 2>&1";
        machine.as_tester("sh -ec").arg(script).run().ok();
        machine.write(
            "/run/user/4242/srt-runtime/box/template.json",
            fixture!("state/box/template.json"),
        );
        machine.write(
            "/run/user/4242/srt-runtime/box/policy.json",
            fixture!("state/box/policy.json"),
        );
        assert_eq!(
            machine.as_tester("srt-runtime exec box pwd").run().ok(),
            "/home/tester/work"
        );
    });
}
