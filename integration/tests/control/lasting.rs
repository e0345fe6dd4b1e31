//! `--detach`, `--in` and `delete`.

use integration::{Run, Scene, Talk, User, each_user, eventually};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

const SERVER: &str = "python3 -m http.server 3000 >/dev/null 2>&1 &";

fn pid_of(scene: &Scene, name: &str) -> Option<Pid> {
    let all: Vec<Value> =
        serde_json::from_str(scene.runtime().args(["sandboxes", "--json"]).run().ok()).unwrap();
    Pid::from_raw(
        all.iter().find(|one| one["name"] == name)?["pid"]
            .as_i64()?
            .try_into()
            .ok()?,
    )
}

#[test]
fn commands_share_processes_loopback_and_temporary_files() {
    each_user(|scene| {
        scene.write("page", "hello");
        let sandbox = scene.detach(&[]);
        sandbox.run(&format!("{SERVER} echo $! > $TMPDIR/pid")).ok();
        eventually("the server answers", || {
            sandbox.run("curl -fs localhost:3000/page").stdout == "hello"
        });
        // As `lsof` and `fuser` do.
        assert!(
            sandbox
                .run("ls -l /proc/$(cat $TMPDIR/pid)/fd")
                .ok()
                .contains("socket:")
        );
        scene.inside("curl -fs localhost:3000/page").fails();
        sandbox.run("kill $(cat $TMPDIR/pid)").ok();
        eventually("the server ends", || {
            sandbox.run("curl -fs localhost:3000/page").code != Some(0)
        });
    });
}

#[test]
fn each_command_has_its_own_status_folder_variables_and_refusals() {
    each_user(|scene| {
        scene
            .set(json!({"filesystem": {"allowWrite": ["."]}, "environment": {"deny": ["SECRET"]}}));
        scene.mkdir("sub");
        let sandbox = scene.detach(&[]);
        let mut own = sandbox.srt();
        own.current_dir(scene.work.join("sub"))
            .env("A", "1")
            .env("SECRET", "dummy");
        assert_eq!(
            own.args(["-c", "echo ${PWD##*/} $A $SECRET; exit 7"])
                .run()
                .exits(7)
                .stdout,
            "sub 1\n"
        );
        sandbox.srt().arg("absent").run().exits(127);
        sandbox.srt().arg("/").run().exits(126);
        let mut other = Talk::start(
            sandbox
                .srt()
                .args(["-c", "exec 2>&1; touch ../other; read; exit 1"]),
        );
        assert!(other.hear().contains("other"));
        let refused = sandbox.run("touch ../mine; curl -s mine.test; getent hosts looked-up.test");
        refused
            .says("file-write")
            .says("/mine")
            .says("mine.test:80")
            .says("looked-up.test");
        assert!(!refused.stderr.contains("/other"), "{refused:?}");
        scene
            .outside(&format!(
                "srt --in {} -c 'echo out > /dev/stdout' > ../log",
                sandbox.name
            ))
            .ok();
        assert_eq!(scene.read("../log"), "out\n");
    });
}

#[test]
fn a_timeout_ends_that_commands_whole_tree_and_no_other() {
    each_user(|scene| {
        let sandbox = scene.detach(&[]);
        sandbox.run("sleep 501 >/dev/null 2>&1 &").ok();
        let script = "trap 'echo asked' TERM; (setsid env -i sh -c 'trap \"\" TERM; sleep 502' &) ; sleep 503";
        let ended = sandbox.srt().args(["--timeout", "1s", "-c", script]).run();
        assert_eq!(ended.exits(124).stdout, "asked\n");
        assert_eq!(sandbox.run("pgrep -ax sleep | cut -d' ' -f3").ok(), "501");
        // So does a client that is killed.
        let mut client = Talk::start(
            sandbox
                .srt()
                .args(["-c", "setsid sleep 504 & echo on; wait"]),
        );
        client.hear();
        client.signal(Signal::KILL);
        eventually("its tree ends", || {
            sandbox.run("pgrep -cx sleep").stdout == "1\n"
        });
    });
}

#[test]
fn nothing_that_a_command_does_ends_the_sandbox() {
    each_user(|scene| {
        let sandbox = scene.detach(&[]);
        for act in [
            "kill -KILL -1",
            "kill -KILL 0",
            "kill -KILL 1; kill -STOP 1; kill -TERM 1",
            "pkill -KILL .",
            "kill -KILL $PPID",
        ] {
            sandbox.run(act);
            sandbox.run("touch still").ok();
        }
    });
}

#[test]
fn a_name_is_taken_only_while_its_sandbox_runs() {
    each_user(|scene| {
        let sandbox = scene.detach(&[]);
        let name = &sandbox.name;
        scene
            .srt()
            .args(["--detach", "--name", name])
            .run()
            .exits(125)
            .says("is running");
        scene
            .srt()
            .args(["--detach", "--name", "../x"])
            .run()
            .exits(125)
            .says("cannot name a sandbox");
        scene
            .runtime()
            .args(["delete", name])
            .run()
            .exits(1)
            .says("--force");
        let sidecar = pid_of(scene, name).unwrap();
        sandbox.run("sleep 500 >/dev/null 2>&1 &").ok();
        let processes = integration::descendants(sidecar);
        kill_process(sidecar, Signal::KILL).unwrap();
        eventually("all of it ends", || {
            !processes.iter().any(|pid| integration::is_alive(*pid))
        });
        sandbox.run("true").exits(125).says("no sandbox named");
        drop(scene.detach(&[]));
        assert_eq!(pid_of(scene, name), None);
    });
}

#[test]
fn an_idle_sandbox_ends_and_a_busy_one_does_not() {
    let scene = Scene::new(User::Ordinary);
    let sandbox = scene.detach(&["--idle-timeout", "3s"]);
    sandbox.run("sleep 4").ok();
    eventually("it ends", || pid_of(&scene, &sandbox.name).is_none());
}

#[test]
fn a_command_gets_a_terminal_of_its_own_and_its_daemon_outlives_it() {
    const DRIVER: &str = r#"
import os, pty, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execvp("srt", ["srt", "--in", sys.argv[1], "-c", sys.argv[2]])
seen = b""
def until(text):
    global seen
    while text not in seen:
        seen += os.read(terminal, 999)
until(b"ready")
os.write(terminal, b"typed\n")
until(b"got typed")
os.write(terminal, b"\x03")
until(b"interrupted")
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"#;
    let script = "trap 'echo interrupted; exit 5' INT; (while echo . >&2; do sleep 0.2; done) & \
        echo ready > /dev/tty; read line; echo got $line; until false; do sleep 0.1; done";
    each_user(|scene| {
        let sandbox = scene.detach(&[]);
        assert_eq!(
            scene
                .command("python3")
                .args(["-c", DRIVER, &sandbox.name, script])
                .run()
                .ok(),
            "5"
        );
        sandbox.run("sleep 3; pgrep -f 'whil[e] echo'").ok();
    });
}
