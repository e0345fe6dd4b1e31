//! The launch path against placeholders for `sandbox-exec` and `log`, which confine nothing.
//!
//! Signals and descriptors belong to a whole process, so each case starts this test program again
//! to play `srt`.

mod network;

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ExitCode, Output};

use clap::Parser;
use integration::{Run, echo_server, eventually};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::options::Flags;

/// Keeps the profile, fails when told to, and logs each `touch` as the kernel logs a refusal.
const SANDBOX_EXEC: &str = r#"#!/bin/sh
here=${0%/*}
printf %s "$2" > "$here/profile"
[ -e "$here/nested" ] && exit 71
tag=${2#*with message \"}
tag=${tag%%\"*}
shift 3
if [ "$3" = /usr/bin/touch ]; then
    printf '{"processID":0,"eventMessage":"Sandbox: touch(7) deny(1) file-write-create %s\\n%s"}\n' \
        "$4" "$tag" >> "$here/entries"
    exit 1
fi
exec "$@"
"#;
const LOG: &str = r#"#!/bin/sh
echo "Filtering the log data using $5"
exec tail -s 0.01 -n +1 -f "${0%/*}/entries"
"#;
const ARGUMENTS: &str = "SRT_STAND_IN_ARGUMENTS";

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    flags: Flags,
    #[arg(last = true)]
    command: Vec<OsString>,
    #[command(subcommand)]
    verb: Option<verbs::Verb>,
}

#[test]
#[ignore = "the other tests start it"]
fn play_srt() {
    let Ok(arguments) = std::env::var(ARGUMENTS) else {
        return;
    };
    let arguments: Vec<String> = serde_json::from_str(&arguments).unwrap();
    let folder = Path::new(&arguments[0]);
    let system = System {
        sandbox_exec: folder.join("sandbox-exec"),
        log: folder.join("log"),
        log_patience: Duration::from_secs(120),
    };
    let cli = Cli::parse_from(&arguments);
    println!("\nplaying");
    let code = match cli.verb {
        Some(verb) => verb.run(&system),
        None => RunOptions::with(&cli.flags, &cli.command, |options| {
            system.run(options, &cli.command)
        })
        .inspect_err(|error| eprintln!("{error:#}"))
        .unwrap_or(125)
        .into(),
    };
    std::process::exit(
        (0..=255)
            .find(|n| ExitCode::from(*n) == code)
            .unwrap()
            .into(),
    );
}

struct Mac(TempDir);

impl Mac {
    fn new() -> Self {
        let mac = Self(tempfile::tempdir().unwrap());
        for (name, text) in [
            ("sandbox-exec", SANDBOX_EXEC),
            ("log", LOG),
            ("entries", ""),
        ] {
            // By another process, since a thread of ours that forked meanwhile would hold it open.
            let write = r#"printf %s "$1" > "$0" && chmod 755 "$0""#;
            let mut shell = Command::new("/bin/sh");
            shell
                .args(["-c", write])
                .arg(mac.path(name))
                .arg(text)
                .run()
                .ok();
        }
        mac
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    /// `launcher` is a shell script that ends by running `"$@"`.
    fn through(&self, launcher: &str, words: &[&str]) -> Command {
        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", launcher, "sh"])
            .arg(std::env::current_exe().unwrap());
        command.args([
            "--exact",
            "macos::tests::play_srt",
            "--ignored",
            "--nocapture",
        ]);
        let arguments = json!([&[self.path("").to_str().unwrap()], words].concat());
        command.env_clear().env(ARGUMENTS, arguments.to_string());
        command
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", self.path(""));
        command.current_dir(self.0.path());
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    fn command(&self, words: &[&str]) -> Command {
        self.through(r#"exec "$@""#, words)
    }

    fn script(&self, settings: Value, script: &str) -> Command {
        self.command(&[
            "--settings-json",
            &settings.to_string(),
            "--",
            "sh",
            "-c",
            script,
        ])
    }
}

/// The exit code, the workload's output and the error output.
fn outcome(command: &mut Command) -> (i32, String, String) {
    let Output {
        status,
        stdout,
        stderr,
    } = command.output().unwrap();
    let stdout = String::from_utf8(stdout).unwrap();
    let stdout = stdout.split_once("playing\n").unwrap().1.trim_end();
    (
        status.code().unwrap(),
        stdout.to_owned(),
        String::from_utf8(stderr).unwrap(),
    )
}

/// Starts the command, and gives the lines that the workload prints.
fn start(command: &mut Command) -> (Child, impl FnMut() -> String + use<>) {
    let mut child = command.spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let lines = lines.map(|line| line.unwrap().trim_end().to_owned());
    let mut lines = lines.skip_while(|line| line != "playing").skip(1);
    (child, move || lines.next().unwrap())
}

fn has_ended(pid: &str) -> bool {
    let state = Command::new("ps")
        .args(["-o", "stat=", "-p", pid])
        .output()
        .unwrap();
    matches!(state.stdout.trim_ascii().first(), None | Some(b'Z'))
}

#[test]
fn the_status_is_the_commands_own() {
    let mac = Mac::new();
    let code = |words: &[&str]| outcome(&mut mac.command(&[&["-q", "--"], words].concat())).0;
    assert_eq!(code(&["sh", "-c", "exit 7"]), 7);
    assert_eq!(code(&["sh", "-c", "kill -s KILL $$"]), 137);
    assert_eq!(code(&["no-such-program"]), 127);
    assert_eq!(code(&["/etc/passwd"]), 126);
    assert_eq!(code(&["sh", "-c", "exit 71"]), 71);
    fs::write(mac.path("nested"), "").unwrap();
    let (code, _, errors) = outcome(&mut mac.command(&["--", "true"]));
    assert!(
        code == 125 && errors.contains("no sandbox inside another"),
        "{errors}"
    );
}

#[test]
fn the_command_gets_its_arguments_variables_and_a_temporary_folder_but_no_descriptor() {
    let mac = Mac::new();
    let settings = json!({"presets": ["maven"], "environment": {"deny": ["HIDDEN"]}}).to_string();
    let script = r#"printf '%s\n' "$1" "$SANDBOX_RUNTIME$SHOWN$HIDDEN" "$TMPDIR" "$JAVA_TOOL_OPTIONS"
        : > "$TMPDIR/a" && ! (: <&7) 2> /dev/null"#;
    let words = [
        "--settings-json",
        &settings,
        "--",
        "sh",
        "-c",
        script,
        "sh",
        "a 'b' $c",
    ];
    let mut command = mac.through(r#"exec "$@" 7< /dev/null"#, &words);
    let (code, output, errors) = outcome(command.env("SHOWN", "x").env("HIDDEN", "y"));
    let lines: Vec<_> = output.lines().collect();
    assert_eq!(
        (code, &lines[..2]),
        (0, &["a 'b' $c", "1x"][..]),
        "{errors}"
    );
    assert!(lines[3].contains("preferIPv4Stack") && lines[3].contains(lines[2]));
    assert!(!Path::new(lines[2]).parent().unwrap().exists());
    assert!(
        fs::read_to_string(mac.path("profile"))
            .unwrap()
            .contains(lines[2])
    );
}

#[test]
fn the_proxy_needs_its_secret_follows_the_rules_and_puts_in_credentials() {
    let (mac, port) = (Mac::new(), echo_server());
    let settings = json!({
        "network": {"allowedDomains": [format!("localhost:{port}")]},
        "credentials": {"allowPlaintextInject": true, "envVars": [{"name": "TOKEN", "mode": "mask"}]},
    });
    let script = format!(
        r#"get() {{ curl -s --noproxy '' -w '%{{http_code}}\n' "$@"; }}
        echo "$TOKEN ${{http_proxy##*:}}"
        get -H "Authorization: Bearer $TOKEN" http://localhost:{port}
        get -o /dev/null -x "${{http_proxy##*@}}" http://localhost:{port}
        get -o /dev/null http://unlisted.test"#
    );
    let (_, output, errors) = outcome(mac.script(settings, &script).env("TOKEN", "real-value"));
    let lines: Vec<_> = output.lines().collect();
    let (token, proxy_port) = lines[0].split_once(' ').unwrap();
    assert!(!token.is_empty() && token != "real-value");
    assert!(
        lines[1].contains("Bearer real-value") && lines[1].ends_with("200"),
        "{output}{errors}"
    );
    assert_eq!(lines[2..], ["407", "403"]);
    let profile = fs::read_to_string(mac.path("profile")).unwrap();
    assert!(profile.contains(&format!("(remote ip \"localhost:{proxy_port}\")")));
}

#[test]
fn rules_change_over_the_control_descriptor() {
    let (mac, port) = (Mac::new(), echo_server());
    let script = format!(
        "while :; do curl -s --noproxy '' -o /dev/null -w '%{{http_code}}\\n' http://localhost:{port}; done"
    );
    let words = ["--control-fd", "3", "--", "sh", "-c", &script];
    let (mut child, mut line) = start(&mut mac.through(r#"exec "$@" 3<&0 < /dev/null"#, &words));
    assert_eq!(line(), "403");
    let allowing = json!({"network": {"allowLocalPorts": [port]}});
    writeln!(child.stdin.as_mut().unwrap(), "{allowing}").unwrap();
    eventually("the port opens", || line() == "200");
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(143));
}

#[test]
fn a_refusal_in_the_log_becomes_an_event_and_a_hint() {
    let mac = Mac::new();
    let words = [
        "--violations",
        "events",
        "--",
        "/usr/bin/touch",
        "/opt/refused",
    ];
    let (code, _, errors) = outcome(&mut mac.command(&words));
    assert!(
        code == 1 && errors.contains("add \"/opt/refused\" to filesystem.allowWrite"),
        "{errors}"
    );
    let event: Value = serde_json::from_slice(&fs::read(mac.path("events")).unwrap()).unwrap();
    let fields = ["operation", "target", "program"].map(|key| event[key].as_str().unwrap());
    assert_eq!(fields, ["file-write", "/opt/refused", "touch"]);
}

#[test]
fn a_signal_reaches_the_handler_and_what_was_left_running_ends() {
    let mac = Mac::new();
    let script = "trap 'echo handled; exit 3' TERM; sleep 600 & echo $!; wait";
    let (mut child, mut line) = start(&mut mac.script(json!({}), script));
    let left = line();
    assert!(!has_ended(&left));
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(line(), "handled");
    assert_eq!(child.wait().unwrap().code(), Some(3));
    eventually("it ends", || has_ended(&left));
}

#[test]
fn killing_srt_ends_the_command_and_removes_its_folder() {
    let mac = Mac::new();
    let script = "sleep 600 & echo $!; echo $TMPDIR; wait";
    let (mut child, mut line) = start(&mut mac.script(json!({}), script));
    let (sleeper, temp) = (line(), PathBuf::from(line()));
    assert!(!has_ended(&sleeper) && temp.exists());
    child.kill().unwrap();
    child.wait().unwrap();
    eventually("both are gone", || {
        has_ended(&sleeper) && !temp.parent().unwrap().exists()
    });
}

#[test]
fn a_command_that_ignores_its_time_out_is_killed() {
    let settings = json!({"resources": {"timeout": "200ms"}});
    let (code, _, errors) = outcome(&mut Mac::new().script(settings, "trap '' TERM; sleep 600"));
    assert!(
        code == 124 && errors.contains("resources.timeout"),
        "{errors}"
    );
}

/// What a terminal shows when `session`, a bash script, runs `script` in the sandbox as `"$@"`.
fn on_terminal(session: &str, script: &str) -> String {
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    unlockpt(&master).unwrap();
    let name = ptsname(&master, Vec::new()).unwrap().into_string().unwrap();
    let launcher = format!(r#"exec setsid -wc bash -c '{session}' sh "$@" <> {name} >&0 2>&0"#);
    let mac = Mac::new();
    let mut child = mac
        .through(&launcher, &["-q", "--", "sh", "-c", script])
        .spawn()
        .unwrap();
    let mut terminal = fs::File::from(master);
    terminal.write_all(b"one\ntwo\n").unwrap();
    child.wait().unwrap();
    let mut shown = String::new();
    // It ends with EIO, now that the other side is closed.
    let _ = terminal.read_to_string(&mut shown);
    shown
}

#[test]
fn a_command_on_a_terminal_reads_it_and_its_caller_gets_it_back() {
    // The second form is a pipeline, in which the terminal is lent only when it is read.
    for pipe in ["", "| cat"] {
        let session = format!(r#""$@" {pipe}; read -r b; echo "outside:$b""#);
        let shown = on_terminal(&session, r#"read -r a; echo "inside:$a""#);
        assert!(
            shown.contains("inside:one") && shown.contains("outside:two"),
            "{shown}"
        );
    }
}

#[test]
fn a_suspended_command_returns_to_the_shell_and_can_be_resumed() {
    let session = r#"set -m; "$@"; read -r b; echo "outside:$b"; fg; echo "status:$?""#;
    let shown = on_terminal(
        session,
        r#"kill -s TSTP 0; read -r a; echo "inside:$a"; exit 5"#,
    );
    assert!(
        ["outside:one", "inside:two", "status:5"]
            .iter()
            .all(|part| shown.contains(part)),
        "{shown}"
    );
}

#[test]
fn a_host_bundle_runs_and_containers_are_refused() {
    let mac = Mac::new();
    let bundle = |root: &str, settings: Value| {
        let spec = json!({
            "ociVersion": "1.2.0",
            "root": {"path": root},
            "annotations": {"io.srt.settings": settings.to_string()},
            "process": {"user": {"uid": 0, "gid": 0}, "cwd": "/usr", "env": ["A=b"],
                "args": ["/bin/sh", "-c", "echo $A $(pwd)"]},
        });
        fs::write(mac.path("config.json"), spec.to_string()).unwrap();
        outcome(&mut mac.command(&["run", "."]))
    };
    assert_eq!(bundle("/", json!({})), (0, "b /usr".into(), String::new()));
    let refusals = [
        (bundle("rootfs", json!({})), "macOS has no containers"),
        (
            bundle("/", json!({"resources": {"cpus": 1}})),
            "resources.cpus",
        ),
        (
            outcome(&mut mac.command(&["kill", "--all", "a"])),
            "macOS has no containers",
        ),
        // The placeholder enforces nothing, and the doctor must see that.
        (outcome(&mut mac.command(&["doctor"])), "does not enforce"),
    ];
    for ((code, output, errors), cause) in refusals {
        assert!(
            code == 125 && output.is_empty() && errors.contains(cause),
            "{errors}"
        );
    }
}
