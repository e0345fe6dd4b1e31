//! A command that is running in a sandbox, and what it leaves.

use std::io;
use std::process::{self, ChildStderr, ChildStdin, ChildStdout, ExitStatus};
use std::sync::{Arc, mpsc};

use srt_protocol::control::Request;
use srt_protocol::events::{Event, Summary};

use super::link::Link;

/// How many different refusals an annotation names.
const ANNOTATED: usize = 20;

/// A running command. As with [`std::process::Child`], dropping it leaves the command running.
#[derive(Debug)]
pub struct Child {
    /// The command's input, if it was piped.
    pub stdin: Option<ChildStdin>,
    /// Its output, if it was piped.
    pub stdout: Option<ChildStdout>,
    /// Its error output, if it was piped.
    pub stderr: Option<ChildStderr>,
    process: process::Child,
    pub(super) link: Arc<Link>,
    /// It runs in a lasting sandbox.
    pub(super) is_spawned: bool,
}

/// How a command ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// The command's exit code, or 128 plus its signal; 124 after a time-out, 125 if the sandbox
    /// could not start, 126 if the program could not be run and 127 if it was not found.
    pub status: ExitStatus,
    /// What it wrote to its output.
    pub stdout: Vec<u8>,
    /// What it wrote to its error output.
    pub stderr: Vec<u8>,
    /// What the sandbox refused it.
    pub violations: Vec<Event>,
    /// It was ended for taking too long. Its own status of 124 does not count as that.
    pub timed_out: bool,
    /// With `record` in the settings, its id in the history.
    pub run: Option<u64>,
}

/// What ends a command and all that it has started.
pub(super) fn ending(is_spawned: bool) -> Request {
    const SIGKILL: i32 = 9;
    if is_spawned {
        Request::Signal {
            signal: SIGKILL,
            tree: true,
        }
    } else {
        Request::Close
    }
}

impl Child {
    pub(super) fn new(mut process: process::Child, link: Arc<Link>, is_spawned: bool) -> Self {
        Self {
            is_spawned,
            stdin: process.stdin.take(),
            stdout: process.stdout.take(),
            stderr: process.stderr.take(),
            process,
            link,
        }
    }

    /// The id of the `srt` process, which passes signals on to the command.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Ends the command and everything that it started.
    pub fn kill(&mut self) -> io::Result<()> {
        if self.is_spawned {
            self.link.tell(&ending(true))
        } else {
            self.process.kill()
        }
    }

    /// The command's refusals from its start, as they happen. The channel closes when the command
    /// ends. It holds 1,000 unread events, and later ones are dropped until there is room.
    pub fn violations(&self) -> mpsc::Receiver<Event> {
        self.link.events.subscribe()
    }

    /// Closes the command's input and waits for its end, and for its last events.
    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        drop(self.stdin.take());
        let status = self.process.wait()?;
        self.link.wait_until_closed();
        Ok(status)
    }

    /// The status, if the command has ended.
    pub fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.process.try_wait()?.map(|_| self.wait()).transpose()
    }

    /// Closes the command's input and collects its piped output and its refusals.
    pub fn wait_with_output(mut self) -> io::Result<Output> {
        drop(self.stdin);
        (self.process.stdout, self.process.stderr) = (self.stdout, self.stderr);
        let output = self.process.wait_with_output()?;
        let exit = self.link.wait_until_closed().unwrap_or_default();
        Ok(Output {
            timed_out: exit.timed_out,
            run: exit.run,
            status: output.status,
            stdout: output.stdout,
            stderr: output.stderr,
            violations: self
                .link
                .events
                .subscribe()
                .into_iter()
                .filter(|event| !event.allowed)
                .collect(),
        })
    }
}

/// `stderr`, followed by a `<sandbox_violations>` block that tells a model what was refused and how
/// to allow it. Without violations the text is unchanged.
pub fn annotate(stderr: &[u8], violations: &[Event]) -> String {
    let mut text = String::from_utf8_lossy(stderr).into_owned();
    let mut summary = Summary::new(ANNOTATED);
    for event in violations.iter().filter(|event| !event.allowed) {
        summary.add(event.clone());
    }
    if summary.is_empty() {
        return text;
    }
    if !text.is_empty() && !text.ends_with('\n') {
        text.push('\n');
    }
    text + &format!("<sandbox_violations>\n{summary}</sandbox_violations>\n")
}

#[cfg(test)]
mod tests {
    use srt_protocol::events::AuditRecord;

    use super::*;

    #[test]
    fn the_block_follows_the_text_only_when_something_was_refused() {
        assert_eq!(annotate(b"failed", &[]), "failed");
        assert_eq!(
            annotate(b"failed", &[Event::new(AuditRecord::refused_write("/a"))]),
            "failed\n<sandbox_violations>\n  file-write /a; to allow it, add \"/a\" to \
             filesystem.allowWrite, or run: srt-runtime allow write /a\n</sandbox_violations>\n"
        );
    }
}
