//! The library and its examples, through the real `srt`.

mod commands;
mod examples;
#[cfg(target_os = "linux")]
mod lasting;
mod network;
#[cfg(target_os = "linux")]
mod verdicts;

use std::path::Path;

use integration::{Run, Scene, User, binary, require};
use serde_json::Value;
use srt_runtime::{Builder, Output, Sandbox};

fn builder(scene: &Scene, settings: Value) -> Builder {
    let settings = settings.to_string().parse().unwrap();
    Sandbox::builder(settings)
        .workspace(&scene.work)
        .srt(binary("srt"))
}

/// The library runs as whoever runs the test, so the folders must be that user's.
fn own_scene() -> Scene {
    let root = rustix::process::geteuid().is_root();
    Scene::new(if root { User::Root } else { User::Ordinary })
}

fn shell(sandbox: &Sandbox, script: &str) -> Output {
    sandbox.command("sh").args(["-c", script]).output().unwrap()
}

#[track_caller]
fn text(output: &Output) -> &str {
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    str::from_utf8(&output.stdout).unwrap().trim_end()
}

/// Copies a program of the build to where the scene's user can run it.
fn install(scene: &Scene, program: &Path) -> std::process::Command {
    let copy = scene.base.join(program.file_name().unwrap());
    if !copy.exists() {
        // By another process, since a thread of ours that forked meanwhile would hold it open.
        std::process::Command::new("cp")
            .arg(program)
            .arg(&copy)
            .run()
            .ok();
    }
    scene.command(copy)
}

#[test]
fn all_of_it_holds_for_an_ordinary_user_too() {
    if require(rustix::process::geteuid().is_root(), "root") {
        let scene = Scene::new(User::Ordinary);
        let mut tests = install(&scene, &std::env::current_exe().unwrap());
        tests.env("SRT_TEST_BIN", binary("srt").parent().unwrap());
        let outcome = tests.args(["commands::", "network::"]).run();
        assert!(outcome.ok().contains("commands::") && outcome.ok().contains("network::"));
    }
}
