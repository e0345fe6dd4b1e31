//! One command in an open sandbox, from Python and from Node.

use std::path::Path;
use std::time::Duration;

use integration::Run;

use crate::row;
use crate::work::callers_scene;

// Each prints the seconds that `true` takes inside and outside, a line for each round.
const PYTHON: &str = r#"
import subprocess, timeit, srt_runtime
with srt_runtime.Sandbox({"filesystem": {"allowWrite": ["."]}}) as box:
    for _ in range(300):
        acts = (lambda: box.run(["true"]), lambda: subprocess.run(["true"], capture_output=True))
        print(*(timeit.timeit(act, number=1) for act in acts))
"#;
const NODE: &str = r#"
const time = async act => { const start = performance.now(); await act(); return (performance.now() - start) / 1000 }
require('node').Sandbox.create({ filesystem: { allowWrite: ['.'] } }).then(async box => {
    for (let round = 0; round < 300; round++)
        console.log(await time(() => box.run(['true'])), await time(() => child_process.spawnSync('true')))
})
"#;

pub fn run() {
    let bindings = Path::new(env!("CARGO_MANIFEST_DIR")).join("../bindings");
    let scene = callers_scene(":");
    for (language, program, beside) in [
        (
            "Python",
            ["/usr/bin/python3", "-Bc", PYTHON],
            "`subprocess.run`",
        ),
        ("Node", ["node", "-e", NODE], "`spawnSync`"),
    ] {
        let outcome = scene
            .command(program[0])
            .args(&program[1..])
            .env(
                "SRT_RUNTIME_BIN",
                integration::binary("srt").parent().unwrap(),
            )
            .env("PYTHONPATH", bindings.join("python"))
            .env("NODE_PATH", &bindings)
            .run();
        let [inside, outside] = [0, 1].map(|column| {
            let seconds = |line: &str| line.split(' ').nth(column).unwrap().parse().unwrap();
            let mut times: Vec<_> = outcome
                .ok()
                .lines()
                .map(seconds)
                .map(Duration::from_secs_f64)
                .collect();
            times.sort();
            times[times.len() / 2]
        });
        row(
            &format!("`true` in an open sandbox, from {language}"),
            inside,
            beside,
            outside,
        );
    }
}
