//! Running a command on macOS: under `sandbox-exec`, with the proxy on the host's loopback.
//!
//! Nothing here is particular to macOS but the two programs of [`System`], so the tests run all of
//! it on Linux against placeholders.

mod denials;
mod job;
mod stage;
mod sweeper;
#[cfg(all(test, target_os = "linux"))]
mod tests;
pub mod verbs;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use denials::{Reader, Stream};
use job::{End, SeatbeltJob};
use stage::Stage;
use sweeper::Sweeper;

use crate::logs::Scope;
use crate::options::RunOptions;

const TIMED_OUT: u8 = 124;
/// What `sandbox-exec` exits with over a profile that it rejects, and one that it cannot apply.
const OWN_FAILURES: [u8; 2] = [65, 71];

/// The programs of macOS that do the work, by absolute path.
struct System {
    sandbox_exec: PathBuf,
    log: PathBuf,
    /// How long the log may take to start, and to deliver what it holds.
    log_patience: Duration,
}

/// Runs `command` in the sandbox, and gives its status.
#[cfg(target_os = "macos")]
pub fn run(flags: &crate::options::Flags, command: Vec<OsString>) -> Result<u8> {
    RunOptions::with(flags, &command, |run_options| {
        System::native().run(run_options, &command)
    })
}

impl System {
    #[cfg(target_os = "macos")]
    fn native() -> Self {
        Self {
            sandbox_exec: "/usr/bin/sandbox-exec".into(),
            log: "/usr/bin/log".into(),
            log_patience: Duration::from_secs(2),
        }
    }

    fn run(&self, run_options: &mut RunOptions, command: &[OsString]) -> Result<u8> {
        anyhow::ensure!(
            !run_options.takes_commands,
            "Seatbelt confines one command and its children, so a sandbox takes no later command; run each with srt"
        );
        anyhow::ensure!(
            !run_options.settings.record,
            "record: Seatbelt does not show a change before it happens, so nothing can be recorded on macOS"
        );
        close_inherited()?;
        let mut stage = Stage::set(run_options)?;
        let sweeper = Sweeper::start(&stage.run.folder).context("cannot start /bin/sh")?;
        let claim = run_options.claim()?;
        let session = run_options.session(claim.as_ref());
        let proxy = stage.start_proxy(run_options, &session, claim)?;
        let log = self.follow_log(run_options, &stage, &sweeper);

        let job = SeatbeltJob::start(self.confined(&stage, command), &sweeper);
        let job = job.with_context(|| format!("cannot start {}", self.sandbox_exec.display()))?;
        let limit = run_options.settings.resources.timeout;
        let end = job.wait(limit).context("cannot wait for the command")?;
        drop(job);
        proxy.finish();

        let status = match end {
            End::Status(status) => status,
            End::TimedOut => {
                eprintln!("srt: the command ran out of time (resources.timeout)");
                TIMED_OUT
            }
        };
        if OWN_FAILURES.contains(&status) && end != End::TimedOut {
            self.check_profile(&stage)?;
        }
        if let Some(log) = log.filter(|_| status != 0 || run_options.recorder.scope().is_some()) {
            self.drain(&log, &stage);
        }
        run_options.finish(
            &session,
            srt_protocol::control::Exit {
                run: None,
                status,
                timed_out: end == End::TimedOut,
            },
        );
        Ok(status)
    }

    fn confined(&self, stage: &Stage, command: &[OsString]) -> Command {
        let mut confined = Command::new(&self.sandbox_exec);
        confined.args(["-p", &stage.profile, "--"]);
        // env tells a missing program from one that cannot be run, but takes a=b for a variable.
        if !command
            .first()
            .is_some_and(|name| name.as_bytes().contains(&b'='))
        {
            confined.args(["/usr/bin/env", "--"]);
        }
        confined.args(command).env_clear();
        confined.envs(stage.environment.iter().cloned());
        confined
    }

    /// Tells a failure of `sandbox-exec` from a command that exited with the same status.
    fn check_profile(&self, stage: &Stage) -> Result<()> {
        let trial = self.confined(stage, &["/usr/bin/true".into()]).output()?;
        match trial.status.code() {
            Some(65) => {
                bail!("sandbox-exec rejects the profile, which `srt-runtime seatbelt` prints")
            }
            Some(71) => bail!(
                "sandbox-exec cannot start a command. macOS allows no sandbox inside another, and \
                 filesystem.denyRead must leave the system's own folders readable"
            ),
            _ => Ok(()),
        }
    }

    /// Only a caller that asked for events waits for the log, or hears that there is none.
    fn follow_log(
        &self,
        run_options: &RunOptions,
        stage: &Stage,
        sweeper: &Sweeper,
    ) -> Option<Stream> {
        let scope = run_options.recorder.scope();
        if scope.is_none() && !run_options.recorder.summarises() {
            return None;
        }
        if scope == Some(Scope::Audit) {
            eprintln!(
                "srt: on macOS, --audit records refusals and connections, but no changed files or programs"
            );
        }
        let reader = Reader {
            tag: stage.run.tag.clone(),
            policy: stage.policy.clone(),
            report: run_options.recorder.reporter(),
            end: end_mark(&stage.run.folder),
        };
        let stream = Stream::start(self, sweeper, reader).ok();
        if scope.is_some() && !stream.as_ref().is_some_and(Stream::wait_until_listening) {
            eprintln!(
                "srt: `log stream` does not answer, so refused files may go unreported; it needs an administrator's account"
            );
        }
        stream
    }

    /// The log is late, so cause one last refusal and wait until it comes through.
    fn drain(&self, log: &Stream, stage: &Stage) {
        let touch = ["/usr/bin/touch".into(), end_mark(&stage.run.folder).into()];
        let refused = self.confined(stage, &touch).stderr(Stdio::null()).status();
        if !(refused.is_ok() && log.wait_for_end()) {
            tracing::debug!("the system's log may have held more refusals");
        }
    }
}

fn end_mark(folder: &Path) -> PathBuf {
    folder.join("end")
}

/// Closes what our caller left open beyond stdio, so that the workload does not inherit it.
fn close_inherited() -> Result<()> {
    let open = std::fs::read_dir("/dev/fd").context("cannot list the open descriptors")?;
    let numbers = open
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    for number in numbers.collect::<Vec<_>>() {
        drop(srt_sys::descriptor::adopt(number));
    }
    Ok(())
}
