//! What hiding files costs a reader, and how long a replaced secret is in view.

use std::time::Duration;

use integration::{Run, Scene, Talk, User};

use crate::{medians, row};

const SAVES: usize = 200;

/// Reads a file without a pause, and prints for how many nanoseconds it could read each version.
const SPIN: &str = r#"
import os, sys, time
seen = {}
print("ready", flush=True)
while not os.path.exists("stop"):
    began = time.monotonic_ns()
    try:
        file = os.open(sys.argv[1], os.O_RDONLY)
    except OSError:
        continue
    seen.setdefault(os.read(file, 99), [began, 0])[1] = time.monotonic_ns()
    os.close(file)
print(*(last - first for first, last in seen.values()))
"#;

pub fn run() {
    let scene = &Scene::new(User::Ordinary);
    scene.start_over("mkdir ~/.ssh; touch ~/.bash_history .env; rm ../settings.json; srt-runtime init -o ../settings.json");
    window(scene, "in a write root", ".env");
    window(scene, "elsewhere", "../home/.bash_history");

    for n in 0..50_000 {
        let content = format!("export const a{n} = {n};\n").repeat(n % 150);
        scene.write(format!("{}/{}/{n}.js", n % 50, n % 2500), content);
    }
    search(scene, "ripgrep over 50,000 files, under `init`'s settings");
    let hidden = ["~/.ssh", "~/.bash_history", ".env"];
    scene.set(serde_json::json!({"filesystem": {"allowWrite": ["."], "denyRead": hidden}}));
    search(scene, "The same, hiding only paths");
}

fn search(scene: &Scene, name: &str) {
    let times = medians(15, 2, |case| {
        let mut command = if case == 0 {
            scene.srt()
        } else {
            scene.command("env")
        };
        command.args(["rg", "a49999 =", "."]);
        command
    });
    row(name, times[0], "no sandbox", times[1]);
}

fn window(scene: &Scene, place: &str, file: &str) {
    let mut reader = Talk::start(scene.srt().args(["--quiet", "python3", "-c", SPIN, file]));
    assert_eq!(reader.hear(), "ready");
    let save = format!("echo $n > ../next; mv ../next {file}; sleep 0.02");
    let mut host = scene.command("sh");
    host.args([
        "-ec",
        &format!("for n in $(seq {SAVES}); do {save}; done; touch stop"),
    ])
    .run()
    .ok();
    let heard = reader.hear();
    let spans = heard
        .split_whitespace()
        .map(|span| Duration::from_nanos(span.parse().unwrap()));
    let mut spans: Vec<_> = spans.collect();
    spans.sort();
    let figure = match spans.last() {
        Some(worst) => format!(
            ", for {:.2?} (at worst {worst:.2?})",
            spans[spans.len() / 2]
        ),
        None => String::new(),
    };
    println!(
        "| Saves of a hidden file {place} that a spinning reader sees | {} of {SAVES}{figure} | | | |",
        spans.len()
    );
    scene.outside("rm stop").ok();
}
