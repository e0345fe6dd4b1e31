//! Finding programs, running them, and checking how they ended.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// One of the workspace's binaries: from `SRT_TEST_BIN`, or from the build that made this test.
pub fn binary(name: &str) -> PathBuf {
    let folder = std::env::var_os("SRT_TEST_BIN")
        .map(PathBuf::from)
        .unwrap_or_else(|| {
            let test = std::env::current_exe().unwrap();
            test.ancestors().nth(2).unwrap().to_owned()
        });
    let path = folder.join(name);
    assert!(
        path.exists(),
        "{} is missing: run `cargo build --workspace`",
        path.display()
    );
    path
}

/// Whether a test can go on. Under `CI=true` a missing part fails it instead.
#[must_use]
pub fn require(present: bool, part: &str) -> bool {
    if !present {
        assert!(
            std::env::var("CI").as_deref() != Ok("true"),
            "this test needs {part}"
        );
        eprintln!("skipped: this test needs {part}");
    }
    present
}

/// Waits until `condition` holds. The limit only ends a test that has already failed.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// How a command ended.
#[derive(Debug)]
pub struct Outcome {
    /// The command line, for failure messages.
    pub command: String,
    /// The exit code, unless a signal ended it.
    pub code: Option<i32>,
    /// Its output.
    pub stdout: String,
    /// Its error output.
    pub stderr: String,
}

impl Outcome {
    /// Asserts success and gives the output without its last newline.
    #[track_caller]
    pub fn ok(&self) -> &str {
        self.exits(0).stdout.trim_end_matches('\n')
    }

    /// Asserts the exit code.
    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        self
    }

    /// Asserts that the workload ran and failed. A sandbox that never started does not count.
    #[track_caller]
    pub fn fails(&self) -> &Self {
        assert!(
            !matches!(self.code, None | Some(0 | 125..=127)),
            "{self:#?}"
        );
        self
    }

    /// Asserts success, and that the output holds `text`.
    #[track_caller]
    pub fn prints(&self, text: &str) -> &Self {
        assert!(self.ok().contains(text), "no {text:?} in {self:#?}");
        self
    }

    /// Asserts that the error output holds `text`.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "no {text:?} in {self:#?}");
        self
    }
}

/// Runs a command to its end.
pub trait Run {
    /// Runs with no input, collecting the output.
    fn run(&mut self) -> Outcome;
}

impl Run for Command {
    fn run(&mut self) -> Outcome {
        let words = std::iter::once(self.get_program()).chain(self.get_args());
        let command = format!("{:?}", words.collect::<Vec<_>>());
        let output = self.stdin(Stdio::null()).output();
        let output = output.unwrap_or_else(|error| panic!("{command}: {error}"));
        Outcome {
            command,
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

/// Where `hack/tools.sh` puts the programs that are not on `SRT_TEST_PATH`.
pub fn tools(folder: &str) -> PathBuf {
    let path = PathBuf::from(std::env::var_os("SRT_TEST_PATH").unwrap_or_default());
    let cache = path.ancestors().nth(2).unwrap_or("/absent".as_ref());
    cache.join(folder)
}
