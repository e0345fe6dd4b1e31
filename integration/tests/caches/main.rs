//! The caches that each project has of its own.
#![cfg(target_os = "linux")]

mod command;
mod isolation;
mod warming;

use integration::{Outcome, Run, Scene};
use serde_json::{Value, json};

const STORE: &str = "~/.cache/srt-runtime";

fn presets(scene: &Scene, files: Value) {
    let presets = ["npm", "cargo", "go"];
    scene.set(json!({"presets": presets, "filesystem": files, "enableWeakerNestedSandbox": true}));
}

/// Runs `script` in a sandbox, on a host that is in the probe's `condition`.
fn under(scene: &Scene, condition: &str, script: &str) -> Outcome {
    let mut command = scene.command("probe");
    command.args(["under", condition, "srt", "-s"]);
    command
        .arg(&scene.settings)
        .args(["sh", "-c", script])
        .run()
}

/// Runs `script` in a sandbox whose project is `~/other`.
fn in_other_project(scene: &Scene, script: &str) -> Outcome {
    let other = scene.home.join("other");
    scene.mkdir(&other);
    let mut command = scene.srt();
    command.current_dir(other).args(["sh", "-c", script]).run()
}
