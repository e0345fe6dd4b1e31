//! `srt --in`: one command in a sandbox that runs already, as if it were this process.

use std::ffi::OsString;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::Signal;
use rustix::io::Errno;
use rustix::stdio::stdin;
use rustix::termios::{self, OptionalActions, Termios, isatty};
use srt_protocol::control::{Client, Connection, Exit, Registry, Request, Response, Spawn, Text};
use srt_protocol::events::Summary;
use srt_sys::blocking::Blocking;

use super::signals::Signals;
use super::{status, terminal};
use crate::control;

const SUMMARY_LINES: usize = 5;

fn send(name: &str, spawn: Spawn) -> Result<Client> {
    let client = Registry::new(&srt_workspace::sources::state_root()?).connect(name)?;
    client
        .connection
        .sender
        .send_with(&Request::Spawn(spawn), &terminal::stdio())?;
    Ok(client)
}

/// Runs `command` with this process's directory, variables and standard descriptors.
pub fn run(
    name: &str,
    command: Vec<OsString>,
    timeout: Option<Duration>,
    is_quiet: bool,
) -> Result<u8> {
    let spawn = Spawn {
        command: command.into_iter().map(Into::into).collect(),
        directory: Some(
            std::env::current_dir()
                .context("cannot find the working directory")?
                .into_os_string()
                .into(),
        ),
        environment: Some(Text::pairs(std::env::vars_os())),
        timeout_ms: timeout.map(|time| time.as_millis().try_into().unwrap_or(u64::MAX)),
        lent: None,
    };
    let (mut summary, mut held) = (
        Summary::new(SUMMARY_LINES),
        std::collections::BTreeSet::new(),
    );
    let signals = Signals::hold()?;
    let exit = follow(
        &mut send(name, spawn)?.connection,
        &signals,
        None,
        |response| match response {
            Response::Event { event } if event.allowed => _ = held.insert(event.target),
            Response::Event { event } => summary.add(*event),
            _ => {}
        },
    )?;
    if exit.timed_out {
        eprintln!("srt: the command ran out of time");
    }
    if !is_quiet && !held.is_empty() {
        let held = Vec::from_iter(
            held.into_iter()
                .map(|path| srt_workspace::history::Name(path.into())),
        );
        eprintln!(
            "srt: {}",
            super::notices::held(&held, &std::env::current_dir().unwrap_or_default())
        );
    }
    if !is_quiet && !summary.is_empty() {
        eprint!("{}", summary.told(exit.status));
    }
    if exit.status == status::of_signal(libc::SIGINT) && terminal::is_interactive() {
        signals.suffer(Signal::SIGINT);
    }
    Ok(exit.status)
}

/// The same for a client that cannot pass descriptors. It sends the spawn, and hears all that is
/// said of the command.
pub fn run_for(name: &str, mut client: Connection) -> Result<u8> {
    let sender = client.sender.clone();
    let mut serve = || {
        control::greet(&mut client)?;
        let Some(Request::Spawn(spawn)) = client.receive()? else {
            bail!("the client sent no spawn")
        };
        let signals = Signals::hold()?;
        follow(
            &mut send(name, spawn)?.connection,
            &signals,
            Some(&mut client),
            |response| _ = sender.send(&response),
        )
    };
    let exit = serve().inspect_err(|error| _ = sender.send(&Response::failure(error)))?;
    let _ = sender.send(&Response::Exited(exit.clone()));
    Ok(exit.status)
}

fn follow(
    sandbox: &mut Connection,
    signals: &Signals,
    mut client: Option<&mut Connection>,
    mut hear: impl FnMut(Response),
) -> Result<Exit> {
    let mut joined: Option<Joined> = None;
    loop {
        if !sandbox.has_buffered() && !client.as_ref().is_some_and(|client| client.has_buffered()) {
            let own = [sandbox.as_fd(), signals.as_fd()]
                .into_iter()
                .chain(client.iter().map(AsFd::as_fd));
            let terminals = joined
                .iter()
                .flat_map(|joined| {
                    [
                        joined.is_open.then(|| joined.master.as_fd()),
                        joined.reads.then(stdin),
                    ]
                })
                .flatten();
            srt_sys::poll::wait(own.chain(terminals), None)?;
        }
        joined.iter_mut().for_each(Joined::carry);
        for (signal, _) in signals.take() {
            match (signal, &joined) {
                (libc::SIGWINCH, Some(joined)) => joined.resize(),
                (libc::SIGCHLD | libc::SIGTTIN | libc::SIGTTOU, _) => {}
                _ => {
                    _ = sandbox.send(&Request::Signal {
                        signal,
                        tree: false,
                    })
                }
            }
        }
        let speaks = |one: &Connection| one.has_buffered() || srt_sys::poll::is_ready(one);
        match client
            .as_mut()
            .filter(|client| speaks(client))
            .map(|client| client.receive::<Request>())
        {
            Some(Ok(Some(request))) => _ = sandbox.send(&request),
            // The command goes on, as a child does whose parent has let go of it.
            Some(_) => client = None,
            None => {}
        }
        if !speaks(sandbox) {
            continue;
        }
        match sandbox.receive()?.context("the sandbox has ended")? {
            Response::Error { message, .. } => bail!(message),
            Response::Exited(exit) => {
                joined.iter_mut().for_each(Joined::carry);
                return Ok(exit);
            }
            Response::Stopped => {
                joined.iter_mut().for_each(Joined::leave);
                signals.suffer(Signal::SIGTSTP);
                joined.iter_mut().for_each(Joined::enter);
                sandbox.send(&Request::Signal {
                    signal: libc::SIGCONT,
                    tree: false,
                })?;
            }
            started @ Response::Started { .. } => {
                joined = sandbox.take_fds().pop().map(Joined::new).transpose()?;
                if joined.is_none() {
                    terminal::let_go(false)?;
                }
                hear(started);
            }
            response => hear(response),
        }
    }
}

/// The command's terminal, joined to ours.
struct Joined {
    master: OwnedFd,
    ours: Blocking,
    /// Our terminal's modes, while it is raw.
    modes: Option<Termios>,
    reads: bool,
    is_open: bool,
}

impl Joined {
    fn new(master: OwnedFd) -> Result<Self> {
        let ours = terminal::stdio()
            .into_iter()
            .rfind(|fd| isatty(fd))
            .context("the terminal is gone")?;
        let mut joined = Self {
            master,
            ours: Blocking(ours.try_clone_to_owned()?.into()),
            modes: None,
            reads: false,
            is_open: true,
        };
        joined.enter();
        Ok(joined)
    }

    /// A job in the background must leave the terminal to the one in front.
    fn enter(&mut self) {
        self.reads = isatty(stdin())
            && termios::tcgetpgrp(stdin())
                .map_or(true, |group| group == rustix::process::getpgrp());
        self.modes = termios::tcgetattr(stdin())
            .ok()
            .filter(|_| self.reads && isatty(rustix::stdio::stdout()));
        if let Some(mut raw) = self.modes.clone() {
            raw.make_raw();
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &raw);
        }
        self.resize();
    }

    fn leave(&mut self) {
        self.modes
            .take()
            .inspect(|modes| _ = termios::tcsetattr(stdin(), OptionalActions::Drain, modes));
    }

    fn resize(&self) {
        let _ = termios::tcgetwinsize(&self.ours.0)
            .and_then(|size| termios::tcsetwinsize(&self.master, size));
    }

    /// Passes on what either side has, but not without end: a daemon may write for ever.
    fn carry(&mut self) {
        const END_OF_FILE: &[u8] = b"\x04";
        let mut buffer = [0; 4096];
        for _ in 0..64 {
            match rustix::io::read(&self.master, &mut buffer) {
                Ok(count @ 1..) => _ = self.ours.write_all(&buffer[..count]),
                Err(Errno::AGAIN) => break,
                _ => self.is_open = false,
            }
        }
        if self.reads && srt_sys::poll::is_ready(stdin()) {
            let count = rustix::io::read(stdin(), &mut buffer).unwrap_or(0);
            self.reads = count > 0;
            let mut typed = if self.reads {
                &buffer[..count]
            } else {
                END_OF_FILE
            };
            // A long paste waits for the command, whose output must flow meanwhile.
            while !typed.is_empty() {
                match rustix::io::write(&self.master, typed) {
                    Ok(count) => typed = &typed[count..],
                    Err(Errno::AGAIN) => {
                        let mut output = [0; 4096];
                        srt_sys::poll::is_ready_within(&self.master, Duration::from_millis(10));
                        let _ = rustix::io::read(&self.master, &mut output)
                            .map(|count| self.ours.write_all(&output[..count]));
                    }
                    Err(_) => break,
                }
            }
        }
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        self.leave();
    }
}
