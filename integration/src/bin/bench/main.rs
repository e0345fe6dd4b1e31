//! Measures `srt` beside a peer, and prints a Markdown table. `hack/bench` runs it.
//!
//! Each figure is the median of interleaved runs of the whole command, start-up included. The
//! arguments name the parts to run. With none, all are run.

mod calls;
mod cluster;
mod engine;
mod hidden;
mod memory;
mod network;
mod packages;
mod start;
mod work;

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const PARTS: [(&str, fn()); 13] = [
    ("start", start::run),
    ("memory", memory::run),
    ("files", work::files),
    ("calls", calls::run),
    ("hidden", hidden::run),
    ("cargo", work::cargo),
    ("npm", work::npm),
    ("installers", work::installers),
    ("suite", work::suite),
    ("network", network::run),
    ("engine", engine::run),
    ("cluster", cluster::run),
    ("packages", packages::run),
];

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let names = PARTS.map(|(name, _)| name);
    assert!(
        wanted.iter().all(|name| names.contains(&name.as_str())),
        "the parts are {names:?}"
    );
    println!("| Work | Figure | Beside | Figure | Ratio |\n|---|---|---|---|---|");
    for (name, run) in PARTS {
        if wanted.is_empty() || wanted.iter().any(|own| own == name) {
            run();
        }
    }
}

/// Times each of `cases` commands `rounds` times, after a round that warms the caches. What
/// `command` does before it returns is not timed.
fn medians(rounds: usize, cases: usize, command: impl Fn(usize) -> Command) -> Vec<Duration> {
    let mut times = vec![Vec::new(); cases];
    for round in 0..=rounds {
        // The kernel tears namespaces down in the background, so no case always follows the same one.
        for case in (0..cases).map(|step| (step + round) % cases) {
            let mut command = command(case);
            command.stdin(Stdio::null()).stdout(Stdio::null());
            let start = Instant::now();
            let status = command.status().unwrap();
            times[case].extend((round > 0).then(|| start.elapsed()));
            assert!(status.success(), "{command:?}: {status}");
        }
    }
    times.iter_mut().for_each(|times| times.sort());
    times.iter().map(|times| times[times.len() / 2]).collect()
}

fn row(work: &str, time: Duration, beside: &str, baseline: Duration) {
    let ratio = time.div_duration_f64(baseline);
    println!("| {work} | {time:.2?} | {beside} | {baseline:.2?} | {ratio:.2}× |");
}
