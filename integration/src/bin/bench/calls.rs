//! Single file calls: whether their time grows with the rules or the depth, and how often a signal fails one.

use integration::{Run, Scene, User, binary};
use serde_json::json;

use crate::{medians, row};

/// Prints how many calls failed with `EINTR`. Python's handlers lack `SA_RESTART`.
const CALLS: &str = r#"
import os, signal, sys
folder, count, timer = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
os.makedirs(folder, exist_ok=True); os.chdir(folder)
for name in timer:
    for number in [signal.SIGALRM, signal.SIGPROF]: signal.signal(number, lambda *_: None)
    signal.setitimer(getattr(signal, name), 0.001, 0.001)
failed = 0
for call in [os.mkdir, os.rmdir] * (count // 2):
    while True:
        try: call('name'); break
        except InterruptedError: failed += 1
for name in timer: signal.setitimer(getattr(signal, name), 0)
print(failed)
"#;
const PYTHON: [&str; 3] = ["python3", "-c", CALLS];

pub fn run() {
    let scene = &Scene::new(User::Ordinary);
    let time = |cases: [(usize, usize); 2]| {
        medians(5, 2, |case| {
            let (rules, depth) = cases[case];
            let denied = (0..rules).map(|n| match n % 2 {
                0 => format!("locked/{n}"),
                _ => format!("**/*.key{n}"),
            });
            let denied = Vec::from_iter(denied);
            scene.set(json!({"filesystem": {"allowWrite": ["."], "denyWrite": denied}}));
            let mut command = scene.srt();
            command.args(PYTHON).arg("d/".repeat(depth)).arg("40000");
            command
        })
    };
    let times = time([(2000, 4), (2, 4)]);
    row("40,000 calls, 2,000 rules", times[0], "2 rules", times[1]);
    let times = time([(2, 40), (2, 4)]);
    row("40,000 calls, 40 deep", times[0], "4 deep", times[1]);

    for timer in ["ITIMER_PROF", "ITIMER_REAL"] {
        let mut floor = scene.command(binary("floor"));
        floor.arg("1");
        let [own, theirs] = [scene.srt(), floor].map(|mut command| {
            let ended = command.args(PYTHON).args(["d", "100000", timer]).run();
            ended.ok().to_owned()
        });
        println!(
            "| `EINTR` in 100,000 calls, `{timer}` at 1 kHz | {own} | the floor | {theirs} | |"
        );
    }
}
