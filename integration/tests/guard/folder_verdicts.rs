//! The guard remembers that a folder has no rules. That ends as soon as it gets one.

use integration::{Scene, Talk, each_user};
use serde_json::json;

/// Makes files in `a/b/c` until the verdict is remembered, lets the host run `change`, and makes
/// `a/b/c/x`: as the first call after that, and as the second. Says whether that file reached the host.
fn makes_after(scene: &Scene, setup: &str, change: &str) -> bool {
    scene.start_over(&format!("mkdir -p a/b/c; {setup}"));
    let script =
        "touch a/b/c/1 a/b/c/2 a/b/c/3 && echo ready && read line && touch a/b/c/x a/b/c/x";
    let mut running = Talk::start(scene.srt().args(["sh", "-c", script]));
    assert_eq!(running.hear(), "ready");
    scene.outside(change).ok();
    running.say("go").end();
    scene.has("a/b/c/x")
}

#[test]
fn what_the_host_does_meanwhile_counts_at_once() {
    each_user(|scene| {
        assert!(makes_after(scene, "git init -q", "touch a/b/other"));
        for (setup, change) in [
            ("git init -q", "git config core.hooksPath a/b/c"),
            ("git init -q", "git config include.path ../a/b/c/x"),
            ("git init -q", "ln -s ../../a/b/c/x .git/hooks/pre-push"),
            ("true", "cd a/b; git init -q; git config core.hooksPath c"),
            (
                "git init -q beside",
                "git -C beside config core.hooksPath ../a/b/c",
            ),
            ("true", "ln -s a/b/c/x .bashrc"),
            ("true", "ln -s b/c/x a/.bashrc"),
            (
                "mkdir -p ../next/b/c; cd ../next/b; git init -q; git config core.hooksPath c",
                "mv a old; mv ../next a",
            ),
        ] {
            assert!(!makes_after(scene, setup, change), "{change}");
        }
    });
}

#[test]
fn so_does_a_folder_that_takes_anothers_place_far_down() {
    each_user(|scene| {
        let setup = "mkdir -p 1/2/3/4/c; rm -r a/b; ln -s ../1/2/3/4 a/b; rm -rf ../next; mkdir -p ../next/c";
        let change = "mv 1/2/3/4 1/2/3/old; mv ../next 1/2/3/4";
        assert!(makes_after(scene, setup, change));
        let setup = format!("{setup}; cd ../next; git init -q; git config core.hooksPath c");
        assert!(!makes_after(scene, &setup, change));
    });
}

#[test]
fn so_does_a_revocation() {
    each_user(|scene| {
        assert!(makes_after(
            scene,
            "true",
            "srt-runtime revoke write a/b/c/y"
        ));
        for target in ["write a/b/c/x", "write a/b", "read a/b/c/x"] {
            let change = format!("srt-runtime revoke {target}");
            assert!(!makes_after(scene, "true", &change), "{target}");
        }
    });
}

#[test]
fn a_pattern_is_still_tried_on_each_name() {
    each_user(|scene| {
        for (pattern, is_made) in [("**/y", true), ("**/x", false), ("a/*/c/[x]", false)] {
            for list in ["denyWrite", "denyRead"] {
                scene.set(json!({"filesystem": {"allowWrite": ["."], list: [pattern]}}));
                assert_eq!(makes_after(scene, "true", "true"), is_made, "{pattern}");
            }
        }
    });
}

#[test]
fn a_nested_sandbox_has_verdicts_of_its_own() {
    each_user(|scene| {
        let script = r#"mkdir -p a/b; touch a/b/1 a/b/2 a/b/3
            srt --settings-json '{"filesystem": {"allowWrite": ["."], "denyWrite": ["a/b/x"]}}' touch a/b/y a/b/x"#;
        scene.inside(script).fails();
        assert!(scene.has("a/b/y") && !scene.has("a/b/x"));
    });
}
