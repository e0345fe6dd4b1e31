//! What is allowed behaves as it does outside.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use integration::{Run, Scene, Talk, User, descendants, each_user, require};
use rustix::process::{Signal, kill_process};
use serde_json::json;

/// Asserts that `script` prints the same inside and outside, and returns that.
#[track_caller]
fn same(scene: &Scene, script: &str) -> String {
    // Deep enough that no name is protected there.
    let run = |side: &str| format!("mkdir -p {side}/1/2/3; cd {side}/1/2/3; exec 2>&1; {script}");
    scene.start_over("");
    let (inside, outside) = (scene.inside(&run("in")), scene.outside(&run("out")));
    let (inside, outside) = (inside.ok().lines(), outside.ok());
    for (index, (inside, expected)) in inside.clone().zip(outside.lines()).enumerate() {
        assert_eq!(inside, expected, "line {index} of {script}");
    }
    assert_eq!(inside.count(), outside.lines().count());
    outside.to_owned()
}

#[test]
fn random_calls_end_as_they_do_outside() {
    let seeds = std::env::var("SRT_TEST_SEEDS").map_or(25, |count| count.parse().unwrap());
    each_user(|scene| {
        for seed in 0..seeds {
            let results = same(scene, &format!("probe random {seed} 600"));
            assert!(results.matches("Ok(").count() > 30, "{results}");
        }
    });
}

#[test]
fn cpythons_file_system_tests_pass_as_they_do_outside() {
    if !require(
        Path::new("/usr/lib/python3.11/test/test_os.py").exists(),
        "libpython3.11-testsuite",
    ) {
        return;
    }
    let scene = Scene::new(User::Ordinary);
    let modules = [
        "os", "posix", "shutil", "tempfile", "pathlib", "glob", "fileio", "stat",
    ]
    .map(|name| format!("test.test_{name}"));
    let runner = "import sys, unittest\nresult = unittest.TestResult()\n\
                  unittest.defaultTestLoader.loadTestsFromNames(sys.argv[1:]).run(result)\n\
                  print(*(test.id() for test, _ in result.errors + result.failures), result.testsRun, sep='\\n', file=open('failed', 'w'))";
    let failures = |mut command: std::process::Command, tests: &[String]| {
        command
            .args(["/usr/bin/python3", "-c", runner])
            .args(tests)
            .run()
            .ok();
        let mut lines: Vec<String> = scene.read("failed").lines().map(str::to_owned).collect();
        assert!(
            lines.pop().unwrap().parse::<usize>().unwrap()
                >= if tests == modules { 1000 } else { tests.len() }
        );
        lines.sort();
        lines
    };
    let inside = failures(scene.srt(), &modules);
    // What fails inside must fail outside too.
    assert_eq!(failures(scene.command("env"), &inside), inside);
}

#[test]
fn fifos_standard_streams_and_proc_self_mean_the_callers() {
    each_user(|scene| {
        let script = "mkfifo pipe; (sleep 0.1; cat pipe) & echo through > pipe; wait
            (echo a > /dev/stdout; echo b > /dev/stderr; echo c > /proc/self/fd/1) 2>&1 | cat
            (echo d > /dev/stdout) > file; cat file
            exec 3> gone; rm gone; echo e > /dev/fd/3; cat /dev/fd/3
            printf named > /proc/self/comm; cat /proc/$$/comm
            bash -c 'tee >(cat) <<< f > /dev/null; wait $!'";
        assert_eq!(same(scene, script), "through\na\nb\nc\nd\ne\nnamed\nf");
    });
}

#[test]
fn the_callers_own_redirection_can_be_reopened_but_its_input_cannot_be_written() {
    each_user(|scene| {
        scene.outside("echo kept > ~/in; srt -s ../settings.json sh -c 'echo a > /dev/stdout; echo b > /dev/stdin' < ~/in > ~/out").fails();
        assert_eq!(scene.outside("cat ~/in ~/out").ok(), "kept\na");
    });
}

#[test]
fn a_signal_interrupts_a_blocked_open_and_repeats_no_call() {
    let code = r#"
import os, signal, timeit
class Late(Exception): pass
def late(*_): raise Late
os.mkfifo("pipe")
signal.signal(signal.SIGALRM, late)
signal.setitimer(signal.ITIMER_REAL, 0.05)
try: open("pipe", "w")
except Late: print("interrupted")
signal.signal(signal.SIGALRM, lambda *_: None)
signal.siginterrupt(signal.SIGALRM, False)
def work(): os.mkdir("d"); os.close(os.open("d/f", os.O_CREAT | os.O_EXCL)); os.unlink("d/f"); os.rmdir("d")
# About one signal a round, however slow the machine is.
pace = timeit.timeit(work, number=20) / 20
signal.setitimer(signal.ITIMER_REAL, pace, pace)
for n in range(1000): work()
signal.setitimer(signal.ITIMER_REAL, 0)"#;
    each_user(|scene| assert_eq!(same(scene, &format!("python3 -c '{code}'")), "interrupted"));
}

/// As when a container is paused, or a laptop suspended.
#[test]
fn stopping_the_guard_at_any_moment_spoils_no_open() {
    let code = r#"
import os
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
print("ready", flush=True)
numbers = set()
for _ in range(1500):
    fd = os.open("a", os.O_CREAT | os.O_WRONLY); numbers.add(fd); fd and os.close(fd)
print(numbers, flush=True); os.read(0, 1)"#;
    each_user(|scene| {
        let mut running = Talk::start(scene.srt().args(["python3", "-c", code]));
        assert_eq!(running.hear(), "ready");
        let (guard, done) = (descendants(running.pid())[0], AtomicBool::new(false));
        let numbers = thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    for signal in [Signal::STOP, Signal::CONT] {
                        kill_process(guard, signal).unwrap();
                        thread::sleep(Duration::from_micros(200));
                    }
                }
            });
            let numbers = running.hear();
            done.store(true, Relaxed);
            numbers
        });
        assert_eq!(numbers, "{3}");
    });
}

#[test]
fn a_call_that_cannot_take_a_descriptor_says_why_and_leaks_none() {
    let code = r#"
import ctypes, errno, os, resource, socket
libc = ctypes.CDLL(None, use_errno=True)
libc.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM, 0, None)
print(errno.errorcode[ctypes.get_errno()], os.open("a", os.O_CREAT | os.O_WRONLY))
libc.prctl(4, 0)
print([end.detach() for end in socket.socketpair(type=socket.SOCK_DGRAM)])
resource.setrlimit(resource.RLIMIT_NOFILE, (6, 6))
try: os.open("a", os.O_WRONLY)
except OSError as error: print(errno.errorcode[error.errno])"#;
    each_user(|scene| {
        assert_eq!(
            same(scene, &format!("python3 -c '{code}'")),
            "EFAULT 3\n[4, 5]\nEMFILE"
        )
    });
}

#[test]
fn threads_long_paths_and_undumpable_callers_work() {
    let code = r#"
import ctypes, os, threading
ctypes.CDLL(None).prctl(4, 0)
def work(n):
    os.mkdir(str(n)); folder = os.open(str(n), 0)
    for m in range(50): os.fchmod(os.open(str(m), os.O_CREAT, dir_fd=folder), 0o600)
threads = [threading.Thread(target=work, args=(n,)) for n in range(8)]
[thread.start() for thread in threads]; [thread.join() for thread in threads]
print(sum(len(names) for _, _, names in os.walk(".")))
for _ in range(30): os.mkdir("x" * 200); os.chdir("x" * 200)
with open("deep", "w") as deep: os.fchmod(deep.fileno(), 0o600)
os.rename("deep", "deeper"); print(os.listdir())"#;
    each_user(|scene| {
        assert_eq!(
            same(scene, &format!("python3 -c '{code}'")),
            "400\n['deeper']"
        )
    });
}

#[test]
fn a_program_can_be_run_as_soon_as_it_is_written() {
    let code = r##"
import os
for n in range(300):
    fd = os.open("run%d" % (n // 2), os.O_CREAT | os.O_WRONLY, 0o755); os.write(fd, b"text"); os.close(fd)
    try: os.execv("run%d" % (n // 2), ["run"])
    except OSError as error: print(error.strerror)"##;
    each_user(|scene| {
        assert_eq!(
            same(scene, &format!("python3 -c '{code}' | uniq")),
            "Exec format error"
        )
    });
}

#[test]
fn a_lease_holds_up_only_the_open_that_breaks_it() {
    let code = r#"
import fcntl, os, signal, threading
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
held = os.open("a", os.O_CREAT); fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_RDLCK)
writer = threading.Thread(target=open, args=("a", "w")); writer.start()
signal.sigwait([signal.SIGIO]); os.mkdir("meanwhile"); print(writer.is_alive()); os.close(held)"#;
    each_user(|scene| assert_eq!(same(scene, &format!("python3 -c '{code}'")), "True"));
}

#[test]
fn static_and_go_programs_work() {
    let scene = Scene::new(User::Ordinary);
    if require(
        scene.outside("command -v go busybox").code == Some(0),
        "go and busybox",
    ) {
        let program = r#"package main
            import "os"
            func main() { os.MkdirAll("a/b", 0o755); os.WriteFile("a/b/c", []byte("go"), 0o644); os.WriteFile(".bashrc", nil, 0o644) }"#;
        scene.write("main.go", program);
        let script = "GOCACHE=$TMPDIR CGO_ENABLED=0 go run main.go && busybox mv a z && busybox cat z/b/c && ! busybox touch .zshrc";
        assert_eq!(scene.inside(script).ok(), "go");
        assert!(!scene.has(".bashrc"));
    }
}

#[test]
fn the_guard_has_no_more_power_than_its_caller() {
    if require(rustix::process::geteuid().is_root(), "root") {
        let scene = Scene::new(User::Root);
        scene.set(json!({"filesystem": {"allowWrite": ["."]}}));
        scene.outside("mkdir theirs; chown 12345 theirs").ok();
        scene.inside("touch theirs/a && chown 7:8 theirs/a").ok();
        let drop_all = format!(
            "probe call {} words:{},0 words:0",
            libc::SYS_capset,
            0x2008_0522
        );
        scene
            .inside(&format!(
                "{drop_all} then {} {} theirs/b 511",
                libc::SYS_mkdirat,
                libc::AT_FDCWD
            ))
            .fails()
            .says("PermissionDenied");
        scene
            .inside(&format!(
                "{drop_all} then {} {} own 511",
                libc::SYS_mkdirat,
                libc::AT_FDCWD
            ))
            .ok();
    }
}
