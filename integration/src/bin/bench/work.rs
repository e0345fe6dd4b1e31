//! What the guard costs on real work. It runs as an ordinary user, but for cargo and npm, which
//! need the caller's toolchain and registry settings.

use std::process::Command;

use integration::{Run, Scene, User};
use serde_json::json;

use crate::{medians, row};

/// What a shell line runs under.
#[derive(Clone, Copy)]
pub enum Under {
    Nothing,
    Srt,
    Recording,
    /// A listener with so many threads, which performs each call and decides nothing.
    Floor(u8),
}

/// A shell line to time.
pub struct Work<'a> {
    pub scene: &'a Scene,
    pub name: &'a str,
    pub rounds: usize,
    /// It runs outside, before each round.
    pub reset: &'a str,
    pub line: &'a str,
}

impl Work<'_> {
    fn shell(&self, under: Under, script: &str) -> Command {
        let mut command = self.scene.command("env");
        if self.scene.has("../as-caller") {
            command
                .envs(std::env::vars_os())
                .env("XDG_CACHE_HOME", self.scene.home.join(".cache"));
        }
        match under {
            Under::Nothing => &mut command,
            Under::Srt | Under::Recording => command
                .arg(integration::binary("srt"))
                .arg("-s")
                .arg(&self.scene.settings)
                .args(matches!(under, Under::Recording).then_some("--record")),
            Under::Floor(threads) => command
                .arg(integration::binary("floor"))
                .arg(threads.to_string()),
        };
        command.args(["sh", "-ec", script]);
        command
    }

    /// Prints a row for `srt` beside each of `others`.
    pub fn compare(&self, others: &[Under]) {
        let cases = [&[Under::Srt], others].concat();
        let times = medians(self.rounds, cases.len(), |case| {
            self.shell(Under::Nothing, &format!("{}; sync", self.reset))
                .run()
                .ok();
            self.shell(cases[case], self.line)
        });
        for (other, time) in others.iter().zip(&times[1..]) {
            match other {
                Under::Recording => row(
                    &format!("{}, with `--record`", self.name),
                    *time,
                    "without",
                    times[0],
                ),
                Under::Floor(_) => row(self.name, times[0], "the floor", *time),
                Under::Nothing | Under::Srt => row(self.name, times[0], "no sandbox", *time),
            }
        }
    }
}

pub fn files() {
    let scene = &Scene::new(User::Ordinary);
    for n in 0..9000 {
        scene.write(
            format!("source/{}/{}/{n}.js", n % 30, n % 900),
            format!("export const a{n} = {n};\n").repeat(n % 150),
        );
    }
    scene.outside("tar cf files.tar source; cd source; git init -q; git add -A; git -c gc.auto=0 commit -qm all; git gc -q").ok();
    // Each run writes to a new folder: ext4 is slow to use the inodes of files just removed.
    let fresh = "mkdir -p old; if [ -e out ]; then mv out $(mktemp -du old/XXXXXX); fi; mkdir out";
    let time = |name, reset: &str, line, others: &[Under]| {
        Work {
            scene,
            name,
            rounds: 7,
            reset,
            line,
        }
        .compare(others)
    };
    time(
        "Unpacking 9,000 files",
        fresh,
        "tar xf files.tar -C out",
        &[Under::Nothing, Under::Floor(1), Under::Recording],
    );
    time(
        "Two unpacks at once",
        &format!("{fresh} out/a out/b"),
        "tar xf files.tar -C out/a & tar xf files.tar -C out/b; wait",
        &[Under::Floor(2)],
    );
    time(
        "`cp -al` of them",
        fresh,
        "cp -al source/[0-9]* out",
        &[Under::Floor(1)],
    );
    time(
        "`rm -r` of them",
        &format!("{fresh}; tar xf files.tar -C out"),
        "rm -r out",
        &[Under::Floor(1), Under::Recording],
    );
    time(
        "Checking them out with git",
        &format!("{fresh}; git clone -qn source out"),
        "git -C out reset -q --hard",
        &[Under::Nothing],
    );
}

pub fn suite() {
    let line = "/usr/bin/python3 -m unittest -q test.test_json test.test_argparse test.test_csv test.test_zipfile 2> /dev/null";
    Work {
        scene: &Scene::new(User::Ordinary),
        name: "A test suite: four of CPython's modules",
        rounds: 3,
        reset: ":",
        line,
    }
    .compare(&[Under::Nothing]);
}

/// The caller's own, with cargo's caches writable, after `prepare` has fetched what it needs.
pub fn callers_scene(prepare: &str) -> Scene {
    let is_root = rustix::process::geteuid().is_root();
    let scene = Scene::new(if is_root { User::Root } else { User::Ordinary });
    let caches = std::env::var("CARGO_HOME").unwrap_or("~/.cargo".into());
    scene.set(json!({"filesystem": {"allowWrite": [".", "../cache", caches]}}));
    scene.write("../as-caller", "");
    scene.mkdir("../cache");
    Command::new("sh")
        .current_dir(&scene.work)
        .args(["-ec", prepare])
        .run()
        .ok();
    scene
}

pub fn cargo() {
    let scene =
        callers_scene("cargo new -q app; cd app; cargo add -q serde_json regex; cargo fetch -q");
    let build = "cd app; CARGO_TARGET_DIR=target cargo build -q --offline -j2";
    Work {
        scene: &scene,
        name: "`cargo build`, two jobs",
        rounds: 3,
        reset: "rm -rf app/target",
        line: build,
    }
    .compare(&[Under::Nothing, Under::Recording]);
}

pub fn npm() {
    let install = "npm ci --silent --no-audit --cache cache";
    let scene = callers_scene(&format!(
        "echo {{}} > package.json; npm install --silent --package-lock-only --cache cache eslint@9 typescript@5 webpack@5; {install}"
    ));
    let aside = "mv node_modules $(mktemp -du old-XXXXXX)";
    Work {
        scene: &scene,
        name: "`npm ci`",
        rounds: 7,
        reset: aside,
        line: &format!("{install} --offline"),
    }
    .compare(&[Under::Nothing, Under::Recording]);
}

/// Each links its files from a warm cache in another write root.
pub fn installers() {
    let scene = &callers_scene(
        r#"npm install --silent --prefix ../tools bun pnpm@10; uv venv -q .venv
    echo '{"dependencies": {"eslint": "9", "typescript": "5", "webpack": "5"}}' > package.json"#,
    );
    let aside = "for old in node_modules site; do if [ -e $old ]; then mv $old $(mktemp -du old-XXXXXX); fi; done";
    for (name, line, offline) in [
        (
            "uv",
            "uv pip install -q --cache-dir ../cache/uv --target site django sympy pandas",
            "--offline",
        ),
        (
            "bun",
            "../tools/node_modules/.bin/bun install --silent --cache-dir ../cache/bun",
            "--frozen-lockfile",
        ),
        (
            "pnpm",
            "../tools/node_modules/.bin/pnpm install --silent --store-dir ../cache/pnpm",
            "--offline",
        ),
    ] {
        let work = Work {
            scene,
            name: &format!("{name}, from a warm cache"),
            rounds: 7,
            reset: aside,
            line: &format!("{line} {offline}"),
        };
        work.shell(Under::Nothing, &format!("{aside}; {line}"))
            .run()
            .ok();
        work.compare(&[Under::Nothing, Under::Floor(2)]);
    }
}
