//! Making the machine, and running commands on it.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::hosts::{Internet, with_internet};
use crate::{Outcome, Run, binary, eventually, require};

/// Which of the host's cgroup hierarchies the machine shows.
#[derive(Clone, Copy, Debug)]
pub enum Cgroups {
    /// Whatever the host has.
    All,
    /// Only version 2, which on a hybrid host has no controllers.
    Unified,
}

/// Runs `test` on a fresh machine, if it can have the programs that `needs` names. It needs root.
pub fn with_machine(needs: &[&str], test: impl FnOnce(&Machine<'_>) + Send) {
    with_machine_on(Cgroups::All, needs, test);
}

/// The same, with a choice of cgroups.
pub fn with_machine_on(cgroups: Cgroups, needs: &[&str], test: impl FnOnce(&Machine<'_>) + Send) {
    let present =
        |program: &&str| std::env::split_paths(&path()).any(|folder| folder.join(program).exists());
    if ["busybox"]
        .iter()
        .chain(needs)
        .all(|program| require(present(program), program))
    {
        with_internet(|internet| test(&Machine::new(internet, cgroups)));
    }
}

fn path() -> String {
    let tools = std::env::var("SRT_TEST_PATH").map_or(String::new(), |path| path + ":");
    format!("/usr/local/bin:{tools}/usr/sbin:/usr/bin:/sbin:/bin")
}

/// Namespaces and cgroups with their own `/etc`, `/run` and `/var/lib`, our binaries in
/// `/usr/local/bin`, and an ordinary user named `tester`. Whatever runs in it ends with it.
pub struct Machine<'a> {
    /// The mock hosts.
    pub internet: &'a Internet,
    /// A scratch folder with the same path inside and outside. Commands start in it.
    pub folder: PathBuf,
    holder: Child,
    daemons: RefCell<Vec<(String, Child)>>,
    _folder: TempDir,
}

impl<'a> Machine<'a> {
    fn new(internet: &'a Internet, cgroups: Cgroups) -> Self {
        let scratch = tempfile::Builder::new()
            .prefix("srt-")
            .tempdir_in("/tmp")
            .unwrap();
        let folder = scratch.path().to_owned();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        fs::write(folder.join("machine.sh"), include_str!("machine.sh")).unwrap();
        let mut command = Command::new("bash");
        command
            .arg(folder.join("machine.sh"))
            .arg(&folder)
            .arg(binary("srt").parent().unwrap());
        command
            .arg(format!("{cgroups:?}").to_lowercase())
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        let mut holder = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut line = String::new();
        BufReader::new(holder.stdout.take().unwrap())
            .read_line(&mut line)
            .unwrap();
        let machine = Self {
            internet,
            folder,
            holder,
            daemons: RefCell::default(),
            _folder: scratch,
        };
        assert_eq!(line, "ready\n", "the machine did not start");
        machine
    }

    /// A command that runs as root. More words can be added to `program`.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new("/bin/sh");
        command
            .arg(self.folder.join("enter"))
            .args(program.split_ascii_whitespace());
        command.env_clear().env("PATH", path()).env("HOME", "/home");
        command
    }

    /// A command that runs as `tester`.
    pub fn as_tester(&self, program: &str) -> Command {
        let mut command = self.command(&format!(
            "setpriv --reuid tester --regid tester --init-groups {program}"
        ));
        command
            .env("HOME", "/home/tester")
            .env("USER", "tester")
            .env("XDG_RUNTIME_DIR", "/run/user/4242");
        command
    }

    /// Runs a shell script as root.
    pub fn sh(&self, script: &str) -> Outcome {
        self.command("sh -ec").arg(script).run()
    }

    /// Runs `srt-runtime` as root, with arguments that spaces separate.
    pub fn runtime(&self, arguments: &str) -> Outcome {
        self.command(&format!("srt-runtime {arguments}")).run()
    }

    /// Writes a file that everyone can read, making its folders. A relative path starts at
    /// [`Self::folder`].
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<str>) {
        let script = r#"mkdir -p "$(dirname "$0")" && printf %s "$1" >"$0""#;
        self.command("sh -c")
            .arg(script)
            .arg(path.as_ref())
            .arg(content.as_ref())
            .run()
            .ok();
    }

    /// Writes the node's configuration.
    pub fn configure(&self, configuration: Value) {
        self.write("/etc/srt-runtime/config.json", configuration.to_string());
    }

    /// Adds a profile to the node.
    pub fn add_profile(&self, name: &str, settings: impl ToString) {
        self.write(
            format!("/etc/srt-runtime/profiles/{name}.json"),
            settings.to_string(),
        );
    }

    /// Starts a program that runs until the machine ends. A failing test shows the end of its output.
    pub fn daemon(&self, name: &str, command: &mut Command) {
        let log = File::create(self.folder.join(format!("{name}.log"))).unwrap();
        let child = command
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn();
        self.daemons
            .borrow_mut()
            .push((name.to_owned(), child.unwrap()));
    }

    /// What a daemon has printed so far.
    pub fn log(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.join(format!("{name}.log"))).unwrap())
            .into_owned()
    }

    /// The runtime's processes, cgroups and state that are still there, one on each line.
    pub fn leftovers(&self) -> String {
        let script = "ps -e -o stat=,comm=,args= | grep -v '^Z' | grep -E '^[^ ]+ +srt' || true
            find /sys/fs/cgroup /run -type d -path '*/srt-runtime/*' ! '(' -name .sandboxes -empty ')' -prune -print -o -type d -name 'srt-[0-9a-f]*' -print";
        self.sh(script).ok().to_owned()
    }

    /// For where a process that no command waits for may still be on its way out.
    #[track_caller]
    pub fn wait_until_clean(&self) {
        eventually("nothing of ours is left", || self.leftovers().is_empty());
    }
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        // A frozen process would keep the pid namespace from ending.
        let thaw = r#"find /sys/fs/cgroup -mindepth 3 -name freezer.state | while read -r file; do echo THAWED >"$file"; done"#;
        let _ = self.command("sh -c").arg(thaw).output();
        drop(self.holder.stdin.take());
        for (name, mut child) in self.daemons.take() {
            let _ = child.wait();
            if std::thread::panicking() {
                let log = self.log(&name);
                let lines: Vec<_> = log.lines().collect();
                eprintln!(
                    "--- {name}\n{}",
                    lines[lines.len().saturating_sub(6)..].join("\n")
                );
            }
        }
        let _ = self.holder.wait();
    }
}
