//! Our own processes are killed, starved and crowded. `SRT_TEST_ROUNDS` sets how often.

use std::time::Duration;

use integration::hosts::with_internet;
use integration::{Run, Scene, Talk, User, descendants, each_user, eventually, is_alive, require};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

fn rounds(usual: u64) -> u64 {
    std::env::var("SRT_TEST_ROUNDS").map_or(usual, |count| count.parse().unwrap())
}

#[test]
fn no_process_survives_srt_its_guard_or_its_command() {
    each_user(|scene| {
        for (victim, code) in [
            ("srt", None),
            ("sandbox-init", Some(125)),
            ("sandbox-watcher", Some(125)),
            ("sh", Some(137)),
        ] {
            let mut running = Talk::start(scene.srt().args([
                "sh",
                "-c",
                "setsid sleep 600 & echo ready; read _; touch late",
            ]));
            assert_eq!(running.hear(), "ready");
            let all = [vec![running.pid()], descendants(running.pid())].concat();
            assert_eq!(all.len(), 5);
            let name = |pid: &Pid| std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap();
            let find = || {
                all.iter()
                    .copied()
                    .find(|pid| name(pid).trim_end() == victim)
            };
            eventually("it has its name", || find().is_some());
            kill_process(find().unwrap(), Signal::KILL).unwrap();
            assert_eq!(running.end(), code, "{victim}");
            eventually("all are gone", || !all.iter().any(|pid| is_alive(*pid)));
            assert!(!scene.has("late"));
        }
    });
}

#[test]
fn a_write_waits_for_a_stopped_guard_and_dies_with_it() {
    each_user(|scene| {
        let mut running = Talk::start(scene.srt().args([
            "sh",
            "-c",
            "while read name; do echo trying; echo > $name; echo done; done",
        ]));
        assert_eq!(
            [running.say("first").hear(), running.hear()],
            ["trying", "done"]
        );
        let guard = descendants(running.pid())[0];
        kill_process(guard, Signal::STOP).unwrap();
        eventually("it has stopped", || {
            scene
                .read(format!("/proc/{guard}/status"))
                .contains("stopped")
        });
        assert_eq!(running.say("second").hear(), "trying");
        kill_process(guard, Signal::KILL).unwrap();
        assert_eq!(running.end(), Some(125));
        assert!(scene.has("first") && !scene.has("second"));
    });
}

#[test]
fn a_kill_at_any_moment_leaves_nothing_running_or_unconfined() {
    let scene = Scene::new(User::Ordinary);
    let script = "exec 2> /dev/null; for n in 1 2 3 4 5 6; do echo x > free; echo x > .bashrc; echo x > ~/out; done; true";
    let began = std::time::Instant::now();
    scene.inside(script).ok();
    let span = u64::try_from(began.elapsed().as_micros()).unwrap();
    for round in 0..rounds(150) {
        let mut running = Talk::start(
            scene
                .srt()
                .args(["-q", "sh", "-c", script])
                .stderr(std::process::Stdio::null()),
        );
        let dice = round.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        std::thread::sleep(Duration::from_micros(dice % span));
        let child = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", running.pid()))
            .unwrap_or_default();
        let guard = child
            .trim()
            .parse()
            .ok()
            .and_then(rustix::process::Pid::from_raw);
        let _ = kill_process(
            guard.filter(|_| round % 2 == 0).unwrap_or(running.pid()),
            Signal::KILL,
        );
        running.end();
        // The pipe ends only when no process that inherited it is left.
        assert_eq!(running.hear(), "");
        eventually("the guard is gone", || !guard.is_some_and(is_alive));
    }
    assert_eq!(scene.outside("find . ~ -mindepth 1").ok(), "./free");
    scene.inside(script).ok();
}

#[test]
fn a_start_that_runs_out_of_descriptors_runs_nothing_unconfined() {
    each_user(|scene| {
        let run = |limit| {
            scene.outside(&format!("ulimit -n {limit}; exec srt -q -s ../settings.json sh -c 'touch .bashrc; touch free'"))
        };
        let codes: Vec<_> = (4..48).map(|limit| run(limit).code).collect();
        assert!(
            codes
                .iter()
                .all(|code| matches!(code, Some(0 | 1 | 125 | 127))),
            "{codes:?}"
        );
        assert!(
            codes.contains(&Some(125)) && codes.last() == Some(&Some(0)) && !scene.has(".bashrc")
        );
    });
}

#[test]
fn a_start_that_runs_out_of_processes_says_so() {
    let scene = Scene::new(User::Ordinary);
    let run = |limit: &str| scene.command("prlimit").args([limit, "srt", "true"]).run();
    run("--nproc=1").exits(125).says("first process");
    run("--nproc=10000").ok();
}

#[test]
fn a_full_disk_fails_the_write_and_keeps_the_old_config() {
    with_internet(|_| {
        let scene = Scene::new(User::Root);
        scene.outside("mount -t tmpfs -o size=256k x .").ok();
        scene.outside("git init -q").ok();
        let before = scene.read(".git/config");
        let full = scene.inside("cp .git/config new; echo '[user] name = x' >> new; cat /dev/zero > filler; mv new .git/config");
        let (after, freed) = (
            scene.read(".git/config"),
            scene.inside("rm filler; mv new .git/config"),
        );
        scene.outside("umount -l .").ok();
        full.fails().says("No space");
        assert_eq!(before, after);
        freed.ok();
    });
}

#[test]
fn many_sandboxes_share_one_workspace() {
    let scene = Scene::new(User::Ordinary);
    scene.set(json!({"filesystem": {"allowWrite": ["."], "denyRead": ["**/.env"]}}));
    let start = |n| {
        let script = format!(
            "mkdir {n}; touch {n}/.env; rm -r {n}; touch done-{n}; echo ready; read _; ! touch .bashrc 2> /dev/null"
        );
        Talk::start(scene.srt().args(["sh", "-c", &script]))
    };
    let mut all: Vec<_> = (0..200).map(start).collect();
    all.iter_mut()
        .for_each(|running| assert_eq!(running.hear(), "ready"));
    all.iter_mut()
        .for_each(|running| assert_eq!(running.say("").end(), Some(0)));
    assert_eq!(scene.outside("ls -A | wc -l").ok(), "200");
}

#[test]
fn starts_in_a_row_leave_nothing_behind() {
    let scene = Scene::new(User::Ordinary);
    let script = format!(
        "for n in $(seq {}); do srt -s ../settings.json true || exit; done; echo done; read _",
        rounds(200)
    );
    let mut running = Talk::start(scene.command("sh").args(["-c", &script]));
    assert_eq!(running.hear(), "done");
    assert_eq!(descendants(running.pid()), []);
    assert_eq!(scene.outside("find . ~ -mindepth 1").ok(), "");
}

#[test]
fn a_container_that_reaps_nothing_is_left_no_zombie() {
    if require(rustix::process::geteuid().is_root(), "root") {
        let init = "import os, subprocess; subprocess.check_call(['srt', 'true']); print(sum(map(str.isdigit, os.listdir('/proc'))))";
        let mut container = Scene::new(User::Root).command("unshare");
        container
            .current_dir("/")
            .args(["--pid", "--fork", "--mount-proc", "python3", "-c", init]);
        assert_eq!(container.run().ok(), "1");
    }
}

#[test]
fn a_flood_of_calls_does_not_grow_the_guard_or_the_sidecar() {
    let flood = "import os\nfor n in range(6000):\n  name = '%d' % n + 'x' * 200\n  os.mkdir(name); open(name + '/.bashrc', 'w')\n  \
                 try: open('../' + name, 'w')\n  except OSError: pass\n\
                 for n in range(32):\n  os.makedirs('r%d/.git' % n); open('r%d/.git/config' % n, 'wb', 0).write(b'#' * 1000000)\n\
                 print('done', flush=True); input()";
    let scene = Scene::new(User::Ordinary);
    let mut running = Talk::start(scene.srt().args(["python3", "-c", flood]));
    assert_eq!(running.hear(), "done");
    for pid in [running.pid(), descendants(running.pid())[0]] {
        let status = scene.read(format!("/proc/{pid}/status"));
        let kilobytes = status.lines().find_map(|line| {
            line.strip_prefix("RssAnon:")?
                .trim()
                .strip_suffix(" kB")?
                .parse::<u32>()
                .ok()
        });
        assert!(kilobytes.unwrap() < 16 * 1024, "{status}");
    }
}
