//! The network through `srt` beside the same work without it, against the mock hosts. It needs root.

use std::cell::Cell;
use std::process::Command;

use integration::hosts::{Internet, SERVER, with_internet};
use integration::{Run, Scene, User};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use crate::{medians, row};

const ROUNDS: usize = 9;
const GIBIBYTE: &str = "a.test/bytes/1073741824";
const WAYS: [(&str, &str); 3] = [
    ("tunnel", "--proxytunnel"),
    ("plain TCP", "--noproxy *"),
    ("HTTP proxy", ""),
];

pub fn run() {
    let limit = getrlimit(Resource::Nofile);
    let current = limit.maximum;
    setrlimit(Resource::Nofile, Rlimit { current, ..limit }).unwrap();
    let scene = &Scene::new(User::Ordinary);
    with_internet(|internet| {
        let bench = Bench {
            scene,
            internet,
            runs: Cell::new(0),
        };
        bench.allow(1);
        bench.transfer("1 GiB", GIBIBYTE);
        bench.transfer(
            "300 short connections",
            "-H Connection:close a.test/[1-300]",
        );
        bench.scale();
    });
}

struct Bench<'a> {
    scene: &'a Scene,
    internet: &'a Internet,
    runs: Cell<u8>,
}

impl Bench<'_> {
    fn allow(&self, count: usize) {
        let others = (1..count).map(|number| format!("n{number}.test"));
        let names: Vec<_> = others.chain(["a.test".into()]).collect();
        (self.scene).set(json!({"network": {"allowedDomains": names}}));
    }

    /// Each run dials an address of its own. What an earlier one left closing would take its ports,
    /// and the kernel's search for one, or its wait, would be timed.
    fn move_host(&self) {
        self.runs.update(|runs| runs % 250 + 1);
        let [a, b, c, _] = SERVER.octets();
        self.internet
            .point("a.test", &[[a, b, c, self.runs.get()].into()]);
    }

    fn inside(&self, line: &str) -> Command {
        self.move_host();
        let mut command = self.scene.srt();
        command.args(line.split_whitespace());
        command
    }

    fn transfer(&self, work: &str, arguments: &str) {
        let arguments = format!("-fsS {arguments}");
        let times = medians(ROUNDS, 1 + WAYS.len(), |case| match case {
            0 => {
                self.move_host();
                let mut direct = self.scene.command("curl");
                direct.args(arguments.split(' '));
                direct
            }
            _ => self.inside(&format!("curl {} {arguments}", WAYS[case - 1].1)),
        });
        for ((way, _), time) in WAYS.iter().zip(&times[1..]) {
            row(&format!("{work}, {way}"), *time, "direct", times[0]);
        }
    }

    /// Ten times the work should take at most ten times as long.
    fn scale(&self) {
        let times = medians(ROUNDS, 2, |case| {
            self.allow([10_000, 1000][case]);
            self.inside("curl -fsS -H Connection:close a.test/[1-300]")
        });
        row(
            "300 connections, 10,000 domains",
            times[0],
            "1,000 domains",
            times[1],
        );
        self.allow(1);
        for listener in ["connect", "tcp"] {
            let hold = |case: usize| format!("wire hold {} {listener} a.test 8", [5000, 500][case]);
            assert_eq!(self.inside(&hold(0)).run().ok(), "5000");
            let times = medians(3, 2, |case| self.inside(&hold(case)));
            row(
                &format!("5,000 open connections, {listener}"),
                times[0],
                "500",
                times[1],
            );
        }
    }
}
