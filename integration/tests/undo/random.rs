//! Random calls, a random kill, and an undo give the tree of the start.

use std::time::Duration;

use integration::{Talk, each_user, eventually};
use rustix::process::Signal;

use crate::{assert_tree, record, tool, tree};

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SRT_TEST_SEEDS").map_or(12, |count| count.parse().unwrap())
}

#[test]
fn random_calls_can_be_undone_and_so_can_the_undo() {
    each_user(|scene| {
        for seed in seeds() {
            scene.start_over(&format!("probe random {} 300", seed + 1000));
            let start = tree(scene);
            record(scene, &format!("probe random {seed} 400")).ok();
            let end = tree(scene);
            assert_ne!(start, end);
            tool(scene, "undo").ok();
            assert_tree(scene, &start, &format!("seed {seed}"));
            // The record holds a name that was removed, and that counts as a link.
            let uncounted = |tree: &str| {
                Vec::from_iter(
                    tree.lines()
                        .map(|line| line.split(" links ").next().unwrap().to_owned()),
                )
            };
            tool(scene, "undo").ok();
            assert_eq!(uncounted(&tree(scene)), uncounted(&end), "seed {seed}");
            tool(scene, "undo").ok();
            assert_tree(scene, &start, &format!("seed {seed}, again"));
        }
    });
}

#[test]
fn a_run_that_is_killed_at_any_moment_can_be_undone() {
    each_user(|scene| {
        for seed in seeds() {
            scene.start_over(&format!("probe random {} 300", seed + 1000));
            let start = tree(scene);
            let script =
                format!("touch begun; echo ready; probe random {seed} 1000000 > /dev/null");
            let mut run = Talk::start(scene.srt().args(["--record", "sh", "-c", &script]));
            assert_eq!(run.hear(), "ready");
            std::thread::sleep(Duration::from_millis(seed * 37 % 200));
            run.signal(Signal::KILL);
            run.end();
            eventually("the guard has gone", || {
                tool(scene, "history")
                    .ok()
                    .lines()
                    .last()
                    .unwrap()
                    .contains("killed")
            });
            tool(scene, "undo").ok();
            assert_tree(scene, &start, &format!("seed {seed}"));
        }
    });
}
