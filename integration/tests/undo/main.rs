//! `--record`, `history`, `diff` and `undo`.
#![cfg(target_os = "linux")]

mod random;
mod restoring;
mod showing;
mod store;

use integration::{Outcome, Run, Scene};

/// Prints each path with its mode, content and first name.
const TREE: &str = r#"
import os, stat, sys, hashlib
first = {}
def show(path):
    status = os.lstat(path)
    mode, what = status.st_mode, ""
    if stat.S_ISLNK(mode): what = os.readlink(path)
    elif stat.S_ISREG(mode) or stat.S_ISDIR(mode): os.chmod(path, mode | 0o500) if mode & 0o500 != 0o500 and stat.S_ISDIR(mode) or not mode & 0o400 else 0
    if stat.S_ISREG(mode): what = hashlib.md5(open(path, "rb").read()).hexdigest(), first.setdefault(status.st_ino, path), status.st_mtime_ns
    print(ascii(path), oct(mode), status.st_gid, ascii(what), "links", status.st_nlink)
    if stat.S_ISDIR(mode):
        for name in sorted(os.listdir(path)): show(os.path.join(path, name))
    if os.lstat(path).st_mode != mode: os.chmod(path, mode)
show(".")
"#;

fn tree(scene: &Scene) -> String {
    scene
        .command("python3")
        .args(["-c", TREE])
        .run()
        .ok()
        .to_owned()
}

#[track_caller]
fn assert_tree(scene: &Scene, expected: &str, case: &str) {
    let found = tree(scene);
    let only = |a: &str, b: &str| {
        Vec::from_iter(
            a.lines()
                .filter(|line| !b.lines().any(|other| other == *line))
                .map(str::to_owned),
        )
    };
    assert!(
        found == expected,
        "{case}\nmissing {:#?}\nfound {:#?}",
        only(expected, &found),
        only(&found, expected)
    );
}

fn record(scene: &Scene, script: &str) -> Outcome {
    scene.srt().args(["--record", "sh", "-ec", script]).run()
}

fn tool(scene: &Scene, line: &str) -> Outcome {
    scene.outside(&format!("srt-runtime {line}"))
}
