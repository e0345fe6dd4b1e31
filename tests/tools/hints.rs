//! What a refusal tells the user to do.

use integration::{Scene, User};
use serde_json::json;

const REPOSITORY: &str = "git init -q; echo 1 > a; git add a; git commit -qm one";

#[test]
fn a_refusal_is_shown_though_the_command_succeeds_and_a_probe_is_not() {
    let scene = &Scene::new(User::Ordinary);
    scene
        .inside("touch ~/a 2>&- || :")
        .exits(0)
        .says("succeeded, though")
        .says("home/a");
    scene.outside(REPOSITORY).ok();
    let stash = scene.inside("echo 2 > a; touch b; git stash -qu && git stash pop -q");
    assert_eq!((stash.ok(), &*stash.stderr), ("", ""));
}

#[test]
fn a_linked_worktree_and_a_new_remote_are_told_the_narrowest_setting() {
    let scene = &Scene::new(User::Ordinary);
    scene
        .outside(&format!(
            "mkdir ~/main; cd ~/main; {REPOSITORY}; git worktree add -q ../../work"
        ))
        .ok();
    scene
        .inside("touch b; git add b")
        .fails()
        .says("set git.allowRepository to true");
    scene.set(json!({"filesystem": {"allowWrite": ["."]}, "git": {"allowRepository": true}}));
    scene.inside("git add b").ok();
    let add = "git remote add up https://git.example.test/a";
    scene.inside(add).fails().says(r#"add "git.example.test" to network.allowedDomains, or run: srt-runtime allow connect git.example.test"#);
    scene.set(json!({"git": {"allowRepository": true}, "network": {"allowedDomains": ["git.example.test"]}}));
    scene.inside(add).ok();
}

#[test]
fn a_failed_run_names_the_variables_that_it_did_not_get() {
    let scene = &Scene::new(User::Ordinary);
    let run = || scene.outside("A_TOKEN=dummy srt -s ../settings.json printenv A_TOKEN");
    assert_eq!(run().ok(), "dummy");
    scene.set(json!({"environment": {"deny": ["*_TOKEN"]}}));
    run().fails().says("withheld these variables: A_TOKEN\n");
}

#[test]
fn a_question_that_nobody_answers_names_its_timeout() {
    let scene = &Scene::new(User::Ordinary);
    scene.set(json!({"askTimeout": "1s"}));
    scene
        .outside("srt -s ../settings.json --ask touch a")
        .fails()
        .says("set askTimeout");
}

#[test]
fn odd_input_gets_a_short_refusal() {
    let scene = &Scene::new(User::Ordinary);
    scene
        .outside("mkfifo config.json; srt-runtime run x")
        .exits(1)
        .says("not a regular file");
    let long = scene.outside("srt-runtime explain write $(printf %0100000d 1)");
    assert!(long.says("at most 4096").stderr.len() < 200);
}
