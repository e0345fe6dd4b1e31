//! Freezing a cgroup.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use libcgroups::common::{CgroupManager, FreezerState};

use super::Cgroup;
use super::hierarchy::{UNIFIED, is_unified, write};

/// How long calls that are under way in the kernel get to end.
const SETTLING: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(20);

/// The files of one version's freezer.
struct Freezer {
    /// The file that asks for it, and the word to write there.
    request: (PathBuf, &'static str),
    /// The file that has this line once every thread is frozen.
    result: (PathBuf, &'static str),
}

impl Cgroup {
    fn freezer(&self) -> Option<Freezer> {
        if let Some(folder) = self.legacy("freezer") {
            let state = || (folder.join("freezer.state"), "FROZEN");
            return Some(Freezer {
                request: state(),
                result: state(),
            });
        }
        let folder = self.folders.get(UNIFIED).filter(|_| is_unified())?;
        Some(Freezer {
            request: (folder.join("cgroup.freeze"), "1"),
            result: (folder.join("cgroup.events"), "frozen 1"),
        })
    }

    /// Whether it has been asked to freeze. None of its threads then returns to its program.
    pub fn is_frozen(&self) -> bool {
        self.freezer()
            .and_then(|freezer| fs::read_to_string(freezer.request.0).ok())
            .is_some_and(|state| matches!(state.trim(), "FREEZING" | "FROZEN" | "1"))
    }

    /// It is left thawed if this fails.
    pub fn freeze(&self, is_guarded: bool) -> Result<()> {
        let manager = self.files()?;
        let frozen = match is_guarded {
            true => self.freeze_with_guard(),
            false => manager.freeze(FreezerState::Frozen).map_err(Into::into),
        };
        frozen.inspect_err(|_| drop(self.thaw()))
    }

    pub fn thaw(&self) -> Result<()> {
        Ok(self.files()?.freeze(FreezerState::Thawed)?)
    }

    /// A thread whose call the guard has taken sleeps where no freezer reaches it, and the guard
    /// that would wake it is frozen. The kernel then never reports success, though nothing runs.
    fn freeze_with_guard(&self) -> Result<()> {
        let Freezer { request, result } = self.freezer().context("this host has no freezer")?;
        write(&request.0, request.1).with_context(|| format!("writing {}", request.0.display()))?;
        let began = Instant::now();
        while !fs::read_to_string(&result.0)?
            .lines()
            .any(|line| line == result.1)
        {
            if began.elapsed() > SETTLING && !self.processes().into_iter().any(is_running) {
                break;
            }
            ensure!(began.elapsed() < PATIENCE, "its processes did not freeze");
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }
}

/// Whether any thread of a process is on a processor, or waits for one.
fn is_running(pid: i32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .flatten();
    threads
        .filter_map(|thread| fs::read(thread.path().join("status")).ok())
        .any(|status| String::from_utf8_lossy(&status).contains("\nState:\tR"))
}
