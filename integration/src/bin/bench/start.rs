//! Starting and ending a sandbox.

use std::process::Command;

use integration::{Scene, User};
use serde_json::{Value, json};

use crate::{medians, row};

/// What bubblewrap needs for the mounts and namespaces of [`scene`].
const BUBBLEWRAP: &str = "--unshare-all --die-with-parent --ro-bind / / --proc /proc --dev /dev --tmpfs /dev/shm \
    --tmpfs /dev/srt/tmp --bind WORK WORK --tmpfs HOME/.ssh --tmpfs HOME/.aws --ro-bind WORK/locked WORK/locked \
    --ro-bind /etc/hosts /etc/hosts --ro-bind /etc/resolv.conf /etc/resolv.conf";

fn settings() -> Value {
    json!({
        "filesystem": {"allowWrite": ["."], "denyWrite": ["locked"], "denyRead": ["~/.ssh", "~/.aws"]},
        "network": {"allowedDomains": ["a.test", "*.b.test"], "deniedDomains": ["c.b.test"]},
    })
}

/// An ordinary user with file and domain rules.
pub fn scene() -> Scene {
    let scene = Scene::new(User::Ordinary);
    scene.start_over("mkdir ~/.ssh ~/.aws; touch locked");
    scene.set(settings());
    scene
}

pub fn bubblewrap(scene: &Scene) -> Command {
    let place = |word: &str| {
        word.replace("WORK", scene.work.to_str().unwrap())
            .replace("HOME", scene.home.to_str().unwrap())
    };
    let mut command = scene.command("bwrap");
    command.args(BUBBLEWRAP.split_whitespace().map(place));
    command
}

/// The npm `srt`, if it is installed.
pub fn reference(scene: &Scene) -> Option<Command> {
    let cli = std::path::Path::new(&std::env::var_os("SRT_TEST_REFERENCE")?).join("dist/cli.js");
    let mut command = scene.command("node");
    command.arg(&cli).arg("--settings").arg(&scene.settings);
    cli.exists().then_some(command)
}

fn with_true(mut command: Command) -> Command {
    command.arg("true");
    command
}

pub fn run() {
    let (plain, large) = (scene(), scene());
    let times = medians(300, 2, |case| {
        with_true(if case == 0 {
            plain.srt()
        } else {
            bubblewrap(&plain)
        })
    });
    row("`srt true`", times[0], "bubblewrap", times[1]);
    let lasting = plain.detach(&[]);
    let times = medians(300, 2, |case| {
        with_true(if case == 0 {
            lasting.srt()
        } else {
            plain.srt()
        })
    });
    row("`srt --in box true`", times[0], "`srt true`", times[1]);
    drop(lasting);
    if reference(&plain).is_some() {
        let times = medians(9, 2, |case| {
            with_true(if case == 0 {
                plain.srt()
            } else {
                reference(&plain).unwrap()
            })
        });
        row("`srt true`", times[0], "the npm `srt`", times[1]);
    }

    (0..50_000).for_each(|n| large.write(format!("{}/{}/{n}.txt", n % 50, n % 2500), ""));
    (0..20).for_each(|n| large.write(format!("{n}/.env"), ""));
    let times = medians(200, 2, |case| with_true([&large, &plain][case].srt()));
    row(
        "The same among 50,000 files",
        times[0],
        "an empty folder",
        times[1],
    );
    let times = medians(200, 2, |case| {
        let mut srt = large.srt();
        srt.args((case == 0).then_some("--record"));
        with_true(srt)
    });
    row("The same with `--record`", times[0], "without", times[1]);
    let mut hiding = settings();
    hiding["filesystem"]["denyRead"] = json!(["~/.ssh", "~/.aws", "**/.env"]);
    large.set(hiding);
    let times = medians(40, 2, |case| match case {
        0 => with_true(large.srt()),
        _ => {
            let mut list = large.command("rg");
            list.args(["--files", "-uu"]);
            list
        }
    });
    row(
        "The same, hiding `**/.env`",
        times[0],
        "`rg --files -uu`",
        times[1],
    );

    scale("paths", 1000, |scene, count| {
        let names: Vec<_> = (0..count).map(|n| format!("{n}.txt")).collect();
        names.iter().for_each(|name| scene.write(name, ""));
        json!({"filesystem": {"allowWrite": ["."], "denyWrite": names}})
    });
    scale("glob matches", 5000, |scene, count| {
        (0..count).for_each(|n| scene.write(format!("{n}/.env"), ""));
        json!({"filesystem": {"allowWrite": ["."], "denyRead": ["**/.env"]}})
    });
    scale(
        "domains",
        10_000,
        |_, count| json!({"network": {"allowedDomains": (0..count).map(|n| format!("n{n}.test")).collect::<Vec<_>>()}}),
    );
}

/// Ten times the work should take at most ten times as long.
fn scale(what: &str, count: usize, prepare: impl Fn(&Scene, usize) -> Value) {
    let scenes = [count, count / 10].map(|count| {
        let scene = Scene::new(User::Ordinary);
        scene.set(prepare(&scene, count));
        scene
    });
    let times = medians(20, 2, |case| with_true(scenes[case].srt()));
    row(
        &format!("`srt true`, {count} {what}"),
        times[0],
        &(count / 10).to_string(),
        times[1],
    );
}
