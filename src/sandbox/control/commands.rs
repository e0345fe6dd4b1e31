//! Running a client's command, and staying between the two until it ends.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, bail, ensure};
use config_translator::policy::{Rule, Verdict};
use srt_protocol::control::{Connection, Exit, Request, Response, Spawn};
use srt_protocol::events::{AuditRecord, Operation};
use srt_protocol::relay::MAX_COMMAND;

use super::{Session, lock};

/// The status of a command whose client has gone.
const KILLED: u8 = 128 + 9;

type Start = dyn Fn(u32, Spawn, &[OwnedFd]) -> Result<Connection> + Send + Sync;

/// How a sandbox starts commands.
pub struct Commands {
    start: Box<Start>,
    flush: Box<dyn Fn() + Send + Sync>,
    count: AtomicU32,
    runs: Option<Box<dyn Runs>>,
}

/// Keeps the undo record of commands.
pub trait Runs: Send + Sync {
    /// Gives the id of the command's run.
    fn begin(&self, command: u32, line: &str) -> Result<Option<u64>>;
    /// When it returns, the run can be undone.
    fn end(&self, command: u32, status: u8);
}

impl Commands {
    /// `start` takes a command's number and its standard descriptors, and gives a connection that
    /// tells of it as the protocol does. `flush` passes on the reports that are under way.
    pub fn new(
        start: impl Fn(u32, Spawn, &[OwnedFd]) -> Result<Connection> + Send + Sync + 'static,
        flush: impl Fn() + Send + Sync + 'static,
        runs: Option<Box<dyn Runs>>,
    ) -> Self {
        Self {
            start: Box::new(start),
            flush: Box::new(flush),
            count: AtomicU32::new(0),
            runs,
        }
    }
}

impl Session {
    pub(super) fn run(&self, spawn: Spawn, client: &mut Connection) -> Result<Exit> {
        let passed = client.take_fds();
        let stdio = spawn
            .lent
            .map_or(Ok(passed), |ids| lock(&self.lent).take(ids))?;
        let commands = self.backend()?.commands.as_ref().context(match self.description.is_container {
            true => "that is a container; use `srt-runtime exec`",
            false => "the sandbox takes no other command, since it was started without --name or --detach",
        })?;
        ensure!(stdio.len() == 3, "a spawn must carry three descriptors");
        let words: Vec<OsString> = spawn.command.iter().cloned().map(Into::into).collect();
        let program = words
            .first()
            .context("no command was given")?
            .to_string_lossy()
            .into_owned();
        let command = commands.count.fetch_add(1, Ordering::Relaxed) % MAX_COMMAND + 1;
        let line = crate::options::line(&words);
        let run = commands
            .runs
            .as_ref()
            .map(|runs| runs.begin(command, &crate::options::quoted(&words)))
            .transpose()?
            .flatten();
        let key = self
            .audience
            .join(&self.settings, &line, Some(command), client.sender.clone());
        // The guard cannot read the arguments of a process that still holds our memory.
        let started = AuditRecord::new(
            Operation::Exec,
            program,
            &Verdict::allow(Rule::bare("spawn")),
        );
        self.audience.record(AuditRecord { command, ..started });
        let running = (commands.start)(command, spawn, &stdio);
        drop(stdio);
        let exit = running.and_then(|mut running| relay(client, &mut running));
        (commands.flush)();
        self.audience.leave(key);
        if let Some(runs) = &commands.runs {
            runs.end(command, exit.as_ref().map_or(KILLED, |exit| exit.status));
        }
        exit.map(|exit| Exit { run, ..exit })
    }
}

/// Passes the client's signals to a command, and all that is said of it back, until it has ended.
/// A client that goes takes the command's whole tree along.
fn relay(client: &mut Connection, command: &mut Connection) -> Result<Exit> {
    loop {
        if !command.speaks_before(client)? {
            match client.receive::<Request>() {
                Ok(Some(signal @ Request::Signal { .. })) => ignore_end(command.send(&signal))?,
                Ok(Some(_)) => bail!("while its command runs, a connection takes only signals"),
                Ok(None) | Err(_) => bail!("the client has gone"),
            }
            continue;
        }
        match command.receive()?.context("the sandbox has ended")? {
            Response::Exited(exit) => return Ok(exit),
            Response::Error { message, .. } => bail!(message),
            response => {
                let is_start = matches!(response, Response::Started { .. });
                let fds = if is_start {
                    command.take_fds()
                } else {
                    Vec::new()
                };
                client
                    .sender
                    .send_with(&response, &Vec::from_iter(fds.iter().map(AsFd::as_fd)))?;
            }
        }
    }
}

/// A command that has just ended has said so, and that is read next.
fn ignore_end(sent: io::Result<()>) -> io::Result<()> {
    sent.or_else(|error| {
        if error.kind() == io::ErrorKind::BrokenPipe {
            Ok(())
        } else {
            Err(error)
        }
    })
}
