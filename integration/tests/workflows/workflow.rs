//! Running one workflow twice in the same folders, and comparing what came of it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use integration::{Outcome, Run, Scene, User, require, tools};
use serde_json::{Value, json};

use crate::known;

/// A list of shell scripts. Each must succeed outside, and gets a sandbox of its own inside.
pub struct Workflow {
    pub scene: Scene,
    name: &'static str,
    programs: Vec<&'static str>,
    variables: Vec<(String, String)>,
    steps: Vec<Step>,
    unstable: Vec<&'static str>,
    has_held_changes: bool,
}

struct Step {
    script: String,
    is_on_host: bool,
}

/// What one run gave, by aspect: `status`, `stdout`, `stderr`, `notices` and `tree`.
type Record = BTreeMap<&'static str, String>;

#[allow(dead_code)]
impl Workflow {
    /// One for an ordinary user, who may write the working directory.
    pub fn new(name: &'static str) -> Self {
        Self::of(User::Ordinary, name)
    }

    pub fn of(user: User, name: &'static str) -> Self {
        Self {
            scene: Scene::new(user),
            name,
            programs: Vec::new(),
            variables: Vec::new(),
            steps: Vec::new(),
            // The index holds inode numbers.
            unstable: vec!["*/.git/index", "*/.git/*/index"],
            has_held_changes: false,
        }
    }

    /// The programs without which it cannot run, separated by spaces.
    pub fn needs(mut self, programs: &'static str) -> Self {
        self.programs.extend(programs.split(' '));
        self
    }

    /// Replaces the settings. Without a `filesystem` section the working directory stays writable.
    pub fn settings(self, mut settings: Value) -> Self {
        if settings["filesystem"].is_null() {
            settings["filesystem"] = json!({"allowWrite": ["."]});
        }
        self.scene.set(settings);
        self
    }

    /// Sets a variable for every step.
    pub fn variable(mut self, name: &str, value: impl AsRef<Path>) -> Self {
        let value = value.as_ref().display().to_string();
        self.variables.push((name.to_owned(), value));
        self
    }

    /// Puts a folder of [`tools`] first on `PATH`.
    pub fn with_tools(self, folder: &str) -> Self {
        let path = self.shell(false, "echo $PATH");
        self.variable("PATH", format!("{}:{}", tools(folder).display(), path.ok()))
    }

    /// Adds a step that is on the host in both runs, such as the set-up.
    pub fn host(self, script: &str) -> Self {
        self.add(script, true)
    }

    /// Adds a step that is sandboxed in the second run.
    pub fn step(self, script: &str) -> Self {
        self.add(script, false)
    }

    /// Leaves out of the tree what differs between two runs outside, as patterns of `find -path`.
    pub fn unstable(mut self, patterns: &[&'static str]) -> Self {
        self.unstable.extend(patterns);
        self
    }

    /// Compares the tree as the next sandbox sees it, and lets `srt` say what it holds.
    pub fn holds_changes(mut self) -> Self {
        self.has_held_changes = true;
        self
    }

    /// Runs it twice, and fails unless the differences are just the known ones. Gives the scene as
    /// the sandboxed run left it, unless a program is missing.
    #[track_caller]
    pub fn compare(self) -> Option<Scene> {
        let has = |name: &&str| self.shell(false, &format!("command -v {name}")).code == Some(0);
        if !self.programs.iter().all(|name| require(has(name), name)) {
            return None;
        }
        let (outside, inside) = (self.run(false), self.run(true));
        let differs = |aspect: &&str| outside[aspect] != inside[aspect];
        let found: BTreeSet<_> = outside.keys().copied().filter(differs).collect();
        let shown = found
            .iter()
            .map(|aspect| format!("{aspect}:\n{}", contrast(&outside[aspect], &inside[aspect])));
        assert!(
            found == known::differences(self.name),
            "{} must differ in just what {} lists, and differs in {found:?}\n{}",
            self.name,
            known::PAGE,
            shown.collect::<String>()
        );
        Some(self.scene)
    }

    fn add(mut self, script: &str, is_on_host: bool) -> Self {
        let script = script.to_owned();
        self.steps.push(Step { script, is_on_host });
        self
    }

    fn run(&self, is_sandboxed: bool) -> Record {
        self.scene.start_over("");
        let mut record = Record::new();
        for (number, step) in self.steps.iter().enumerate() {
            let outcome = self.shell(is_sandboxed && !step.is_on_host, &step.script);
            if !is_sandboxed {
                outcome.ok();
            }
            let (mut notices, stderr): (Vec<_>, Vec<_>) =
                outcome.stderr.lines().partition(|line| is_notice(line));
            if self.has_held_changes {
                notices.clear();
            }
            let status = format!("{:?}", outcome.code);
            for (aspect, lines) in [
                ("status", vec![status.as_str()]),
                ("stdout", outcome.stdout.lines().collect()),
                ("stderr", stderr),
                ("notices", notices),
            ] {
                let numbered = lines.iter().map(|line| format!("step {number}: {line}\n"));
                record.entry(aspect).or_default().extend(numbered);
            }
        }
        record.insert("tree", self.tree(is_sandboxed && self.has_held_changes));
        record
    }

    /// Each path with its type, mode, owner, link target and checksum.
    fn tree(&self, is_sandboxed: bool) -> String {
        let skips = self.unstable.iter();
        let skips: String = skips.map(|at| format!("-path '{at}' -prune -o ")).collect();
        let list = r"-printf '%p %y %m %U:%G %l\n' -type f -exec cksum {} +";
        let listed = self.shell(is_sandboxed, &format!("find . {skips} {list} | sort"));
        listed.ok().to_owned()
    }

    fn shell(&self, is_sandboxed: bool, script: &str) -> Outcome {
        let mut command: Command = if is_sandboxed {
            let mut srt = self.scene.srt();
            srt.arg("sh");
            srt
        } else {
            self.scene.command("sh")
        };
        for role in ["AUTHOR", "COMMITTER"] {
            command.env(format!("GIT_{role}_DATE"), "2020-01-01T00:00:00Z");
        }
        command.envs(self.variables.iter().cloned());
        command.args(["-ec", script]).run()
    }
}

/// A line of `srt`'s own.
fn is_notice(line: &str) -> bool {
    line.starts_with("srt:")
}

/// The lines that only one side has.
fn contrast(outside: &str, inside: &str) -> String {
    const MOST: usize = 40;
    let only = |side: &str, own: &str, other: &str| -> String {
        let other: BTreeSet<_> = other.lines().collect();
        let lines = own.lines().filter(|line| !other.contains(line)).take(MOST);
        lines.map(|line| format!("  {side} {line}\n")).collect()
    };
    only("outside", outside, inside) + &only("inside ", inside, outside)
}

#[test]
fn a_difference_of_each_kind_is_found() {
    let workflow = Workflow::new("control").step("touch ~/refused && touch made && echo done");
    let (outside, inside) = (workflow.run(false), workflow.run(true));
    assert_eq!(outside.len(), 5);
    for (aspect, text) in &outside {
        assert_ne!(*text, inside[aspect], "{aspect}");
    }
    assert_eq!(outside, workflow.run(false));
}
