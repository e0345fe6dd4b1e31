//! Calls on a filesystem that does not answer.

use std::process::Command;
use std::time::Duration;

use integration::hosts::with_internet;
use integration::{Run, Scene, Talk, User, descendants, eventually, is_alive, require};
use rustix::process::Pid;
use serde_json::json;

/// Shows `backing` at `work/far`. While `stalled` exists, the operation that it names waits on any path with
/// `slow` in it, and makes `waiting`. It gives up after 40 seconds, so that a test fails rather than hangs.
const FILESYSTEM: &str = r#"
import os, random, time, fusepy
def stalled():
    try: return time.time() < os.path.getmtime('stalled') + 40 and open('stalled').read()
    except OSError: return None
class Far(fusepy.Operations):
    def __call__(self, name, path, *rest):
        while 'slow' in path and stalled() == name: open('waiting', 'w').close(); time.sleep(0.01)
        if 'tardy' in path and name in ['mkdir', 'rmdir']: time.sleep(random.uniform(0.05, 0.15))
        return getattr(self, name)('backing' + path, *rest)
    def init(self, path): print('mounted', flush=True)
    def getattr(self, path, file=None):
        status = os.lstat(path)
        return {key: getattr(status, key) for key in ['st_mode', 'st_nlink', 'st_size', 'st_uid', 'st_gid']}
    def create(self, path, mode): open(path, 'w').close(); os.chown(path, *fusepy.fuse_get_context()[:2]); return 0
    def readdir(self, path, file): return os.listdir(path)
    def rename(self, old, new): os.rename(old, 'backing' + new)
    def symlink(self, path, target): os.symlink(target, path)
    def truncate(self, path, length, file=None): os.truncate(path, length)
    def write(self, path, data, offset, file): return len(data)
    def utimens(self, path, times): pass
    def open(self, path, flags): return 0
    mkdir, rmdir, unlink, chmod, readlink = os.mkdir, os.rmdir, os.unlink, os.chmod, os.readlink
random.seed(1)
fusepy.FUSE(Far(), 'work/far', foreground=True, allow_other=True, attr_timeout=0, entry_timeout=0)
"#;

/// Unmounts when it is dropped.
struct Far<'a>(&'a Scene, #[expect(dead_code)] Talk);

impl<'a> Far<'a> {
    fn mount(scene: &'a Scene) -> Self {
        let setup = "mkdir far ../backing; touch ../backing/slow.old";
        scene.outside(setup).ok();
        let mut python = Command::new("/usr/bin/python3");
        let mut server = Talk::start(python.current_dir(&scene.base).args(["-c", FILESYSTEM]));
        assert_eq!(server.hear(), "mounted");
        Self(scene, server)
    }

    /// Runs `slow` in a sandbox, and `then` once the first has come to wait for `operation`.
    fn stall(&self, (operation, slow): (&str, &str), then: &str) -> Talk {
        let scene = self.0;
        let script =
            format!("touch first; echo ready; read line; {slow} & read line; {then}; wait $!");
        let mut running = Talk::start(scene.srt().args(["--quiet", "sh", "-c", &script]));
        assert_eq!(running.hear(), "ready");
        let _ = std::fs::remove_file(scene.base.join("waiting"));
        scene.write("../stalled", operation);
        running.say("go");
        eventually("a call that waits", || scene.has("../waiting"));
        running.say("go on");
        running
    }

    fn is_waiting(&self) -> bool {
        std::fs::remove_file(self.0.base.join("waiting")).unwrap();
        (0..200).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            self.0.has("../waiting")
        })
    }

    fn answer(&self) {
        self.0.write("../stalled", "");
    }
}

impl Drop for Far<'_> {
    fn drop(&mut self) {
        self.answer();
        let mount = self.0.work.join("far");
        Command::new("umount").arg("-l").arg(mount).run();
    }
}

fn each_user_with_fuse(test: impl Fn(&Scene, &Far<'_>) + Sync) {
    let found = Command::new("/usr/bin/python3")
        .args(["-c", "import fusepy"])
        .output();
    if require(found.is_ok_and(|found| found.status.success()), "fusepy") {
        with_internet(|_| {
            for scene in [User::Ordinary, User::Root].map(Scene::new) {
                test(&scene, &Far::mount(&scene));
            }
        });
    }
}

#[test]
fn a_slow_call_holds_up_no_other() {
    each_user_with_fuse(|_, far| {
        let others = "mkdir d; echo a > d/a; echo b >> d/a; chmod 600 d/a; ln d/a d/b; mv d/b d/c; \
            ln -s a d/s; mv d e; rm -r e; curl -s http://refused.test";
        for (operation, call) in [
            ("getattr", "touch far/slow.looked-up"),
            ("create", "touch far/slow.made"),
            ("mkdir", "mkdir far/slow.folder"),
            ("open", "echo >> far/slow.old"),
            ("chmod", "chmod 600 far/slow.old"),
            (
                "truncate",
                "python3 -c 'import os; os.truncate(\"far/slow.old\", 0)'",
            ),
            ("rename", "mv far/slow.old far/slow.new"),
            ("unlink", "rm far/slow.new"),
            ("rename", "mv far/slow.folder far/moved"),
            ("symlink", "ln -s a far/slow.link"),
            ("create", "ln -sf far near; touch near/slow.linked"),
        ] {
            let others = format!("(set -e; {others}) >/dev/null; echo $?");
            let mut running = far.stall((operation, call), &others);
            assert_eq!(running.hear(), "0", "{call}");
            assert!(far.is_waiting(), "{call}");
            far.answer();
            assert_eq!(running.end(), Some(0), "{call}");
        }
    });
}

#[test]
fn a_write_root_with_a_slow_call_is_not_scanned_meanwhile() {
    each_user_with_fuse(|scene, far| {
        scene.set(json!({"filesystem": {"allowWrite": [".", "far"]}}));
        // Scans expire after two seconds.
        let mut running = far.stall(
            ("mkdir", "mkdir far/slow"),
            "sleep 2.1; touch second; echo $?",
        );
        assert_eq!(running.hear(), "0");
        assert!(far.is_waiting());
        far.answer();
        assert_eq!(running.end(), Some(0));
    });
}

#[test]
fn a_stream_of_slow_calls_starves_no_other() {
    each_user_with_fuse(|scene, _| {
        let script = r#"
import os, threading, time
def churn(path):
    while True: os.mkdir(path); os.rmdir(path)
for n in range(8): os.mkdir(f'far/{n}')
for n in range(8): threading.Thread(target=churn, args=[f'far/{n}/tardy'], daemon=True).start()
time.sleep(0.3); open('far/slow.old', 'a').close(); os._exit(0)
"#;
        scene.set(json!({"filesystem": {"allowWrite": ["."]}, "resources": {"timeout": "30s"}}));
        scene.srt().args(["python3", "-c", script]).run().ok();
    });
}

#[test]
fn a_slow_call_does_not_put_off_the_timeout() {
    each_user_with_fuse(|scene, far| {
        scene.set(json!({"filesystem": {"allowWrite": ["."]}, "resources": {"timeout": "5s"}}));
        let mut running = far.stall(("mkdir", "mkdir far/slow"), "true");
        assert_eq!(running.end(), Some(124));
        assert!(far.is_waiting());
    });
}

#[test]
fn nor_does_one_that_holds_up_the_whole_guard() {
    each_user_with_fuse(|scene, far| {
        scene.set(json!({"filesystem": {"allowWrite": ["."]}, "resources": {"timeout": "3s"}}));
        scene.outside("mkdir ../backing/slow").ok();
        let slow = "trap '' TERM; mkdir far/slow/objects";
        let mut running = far.stall(("mkdir", slow), "(echo started; sleep 1000; true); true");
        assert_eq!(running.hear(), "started");
        let processes = descendants(running.pid());
        let is_workload = |pid: &&Pid| {
            std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "sh\n")
        };
        let workload = Vec::from_iter(processes.iter().filter(is_workload));
        assert_eq!(running.end(), Some(124));
        assert!(!workload.is_empty() && !workload.iter().any(|pid| is_alive(**pid)));
        assert!(far.is_waiting());
    });
}

/// Runs `slow`, and `other` while that waits. Says whether `other` passed it.
fn passes(scene: &Scene, far: &Far<'_>, slow: (&str, &str), other: &str) -> bool {
    let then = format!(
        "({other}; touch passed) & for n in $(seq 40); do [ -e passed ] || sleep 0.05; done; echo waited"
    );
    let mut running = far.stall(slow, &then);
    assert_eq!(running.hear(), "waited");
    let has_passed = scene.has("passed");
    far.answer();
    running.end();
    scene.outside("rm passed").ok();
    has_passed
}

#[test]
fn a_call_that_could_race_a_slow_one_waits_for_it() {
    each_user_with_fuse(|scene, far| {
        let setup = "mkdir -p ../backing/a/b ../backing/c/slow/inner; git init -q";
        scene.outside(setup).ok();
        let making = ("create", "touch far/a/b/slow.$$.$(date +%N)");
        assert!(!passes(
            scene,
            far,
            making,
            "mv far/a far/z; mv far/z far/a"
        ));
        assert!(!passes(scene, far, making, "git config user.name other"));
        assert!(passes(
            scene,
            far,
            making,
            "git config user.name >/dev/null"
        ));
        // The guard then cannot tell which filesystem a path is on.
        let blind = ("create", "chmod 0 /tmp; touch far/a/b/slow.blind");
        let mut running = far.stall(blind, "ln -s x far/a/link & sleep 1; echo waited; wait");
        assert_eq!(running.hear(), "waited");
        assert!(!scene.has("../backing/a/link"));
        far.answer();
        running.end();
        assert!(scene.has("../backing/a/link"));
        let moving = ("rename", "mv far/c/slow far/c/moved");
        assert!(!passes(scene, far, moving, "touch far/c/slow/inner/file"));
    });
}
