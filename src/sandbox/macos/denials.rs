//! Following the unified log, and reporting the refusals in it.

use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use config_translator::policy::{Policy, Rule, Verdict};
use srt_protocol::events::{AuditRecord, Operation, Reporter};

use super::System;
use super::sweeper::Sweeper;
use crate::logs::seatbelt::Denial;

const MAX_LINE: u64 = 64 << 10;
/// The rule of a refusal that the policy alone would not make.
const PROFILE: Rule = Rule::bare("seatbelt");

/// A running `log stream`.
pub struct Stream {
    process: Child,
    marks: mpsc::Receiver<Mark>,
    patience: Duration,
}

#[derive(PartialEq)]
enum Mark {
    Listening,
    End,
}

/// What turns the log's lines into acts.
pub struct Reader {
    pub tag: String,
    pub policy: Policy,
    pub report: Reporter,
    /// A refusal about this path is ours, and says that all earlier ones have come.
    pub end: PathBuf,
}

impl Stream {
    pub fn start(system: &System, sweeper: &Sweeper, reader: Reader) -> io::Result<Self> {
        let predicate = format!("eventMessage ENDSWITH \"{}\"", reader.tag);
        let (lines, output) = io::pipe()?;
        let (sender, marks) = mpsc::channel();
        let thread = std::thread::Builder::new().name("denials".into());
        thread.spawn(move || reader.follow(BufReader::new(lines), &sender))?;
        let mut log = Command::new(&system.log);
        log.args(["stream", "--style", "ndjson", "--predicate", &predicate])
            .stdin(Stdio::null())
            .stdout(output)
            .stderr(Stdio::null());
        Ok(Self {
            process: sweeper.start_group(log)?,
            marks,
            patience: system.log_patience,
        })
    }

    /// Whether the log came to listen in time.
    pub fn wait_until_listening(&self) -> bool {
        self.wait_for(&Mark::Listening)
    }

    /// Whether the refusal about [`Reader::end`] came in time.
    pub fn wait_for_end(&self) -> bool {
        self.wait_for(&Mark::End)
    }

    fn wait_for(&self, wanted: &Mark) -> bool {
        std::iter::from_fn(|| self.marks.recv_timeout(self.patience).ok())
            .any(|mark| mark == *wanted)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // Both fail only if it has gone already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Reader {
    fn follow(&self, mut lines: impl BufRead, marks: &mpsc::Sender<Mark>) {
        let mut line = Vec::new();
        let mut first = Some(Mark::Listening);
        while let Ok(1..) = lines.by_ref().take(MAX_LINE).read_until(b'\n', &mut line) {
            // `log` repeats its predicate once it is listening.
            let mut mark = first.take();
            match Denial::parse(&line, &self.tag) {
                Some(denial) if Path::new(&denial.target) == self.end => mark = Some(Mark::End),
                Some(denial) => self.pass_on(&denial),
                None => {}
            }
            if mark.is_some_and(|mark| marks.send(mark).is_err()) {
                return;
            }
            line.clear();
        }
    }

    fn pass_on(&self, denial: &Denial) {
        let (files, path) = (&self.policy.files, Path::new(&denial.target));
        let (operation, verdict) = match denial.operation.as_str() {
            name if name.starts_with("file-read") => (Operation::FileRead, files.may_read(path)),
            name if name.starts_with("file-write") => (Operation::FileWrite, files.may_write(path)),
            // Every program asks for names there, before it turns to the proxy.
            "network-outbound" if path.ends_with("mDNSResponder") => return,
            "network-outbound" if path.is_absolute() => {
                (Operation::UnixConnect, files.may_connect_unix(path))
            }
            "network-outbound" => (Operation::NetworkOutbound, Verdict::deny(PROFILE)),
            _ => return tracing::debug!("Seatbelt refused {denial:?}"),
        };
        let verdict = Some(verdict).filter(|verdict| !verdict.allowed);
        let target = denial.target.trim_start_matches("remote:").to_owned();
        let act = AuditRecord {
            program: Some(denial.program.clone()),
            ..AuditRecord::new(
                operation,
                target,
                &verdict.unwrap_or(Verdict::deny(PROFILE)),
            )
        };
        (0..denial.times).for_each(|_| (self.report)(act.clone()));
    }
}
