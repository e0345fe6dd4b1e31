//! A later command, from the spawner's `fork` to its program.
//!
//! It never gets the caller's terminal, from which a daemon could go on reading. It gets one of the
//! sandbox's own, and the client joins the two.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, raise};
use rustix::process::{self, Pid, WaitOptions};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::termios::{self, OptionalActions, isatty};
use rustix::thread::UnshareFlags;
use srt_protocol::control::{Spawn, Text};

use super::Spawner;
use crate::launch::{entry, status, terminal, workload};

/// Gives the process, and the master of its terminal.
pub(super) fn start(
    spawner: &Spawner<'_>,
    number: u32,
    mark: u64,
    spawn: Spawn,
    mut stdio: Vec<OwnedFd>,
) -> Result<(Pid, Option<OwnedFd>)> {
    ensure!(stdio.len() == 3, "the sandbox has too many open files");
    let (master, slave) = replace_terminals(&mut stdio)
        .context("making a terminal")?
        .unzip();
    let fail = |error: anyhow::Error| {
        eprintln!("srt: {error:#}");
        status::FAILURE
    };
    let run = || {
        let enter = || {
            if let Some(directory) = spawn.directory.map(OsString::from) {
                process::chdir(&directory)
                    .with_context(|| format!("cannot enter {directory:?} in the sandbox"))?;
            }
            srt_sys::mark::enter_command(mark)?;
            if spawner.entry.calls.shares_namespaces {
                entry::restrict(&spawner.entry.ruleset)?;
            }
            entry::come_under_guard(spawner.entry.calls, &spawner.entry.gate, number)?;
            workload::let_go(spawner.signals, spawner.descriptor_limit)
        };
        let command: Vec<OsString> = spawn.command.into_iter().map(Into::into).collect();
        enter().map_or_else(fail, |()| {
            workload::execute(
                &command,
                &Text::variables(spawn.environment.unwrap_or_default()),
            )
        })
    };
    let begin = || {
        process::setsid()?;
        dup2_stdin(&stdio[0])
            .and_then(|()| dup2_stdout(&stdio[1]))
            .and_then(|()| dup2_stderr(&stdio[2]))?;
        terminal::refuse_folders()?;
        let Some(slave) = &slave else {
            return Ok(run());
        };
        srt_sys::process::close_others(
            &[
                &[slave.as_fd(), spawner.signals.as_fd()][..],
                &spawner.entry.descriptors(),
            ]
            .concat(),
        )?;
        lead_session(spawner, slave, run)
    };
    let pid = srt_sys::process::fork(UnshareFlags::empty(), || {
        begin().unwrap_or_else(fail).into()
    });
    Ok((pid.context("starting the command")?, master))
}

/// Puts a new terminal, set up like the old one, in the place of each of `stdio` that is one.
fn replace_terminals(stdio: &mut [OwnedFd]) -> Result<Option<(OwnedFd, OwnedFd)>> {
    let Some(callers) = stdio.iter().find(|fd| isatty(fd)) else {
        return Ok(None);
    };
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    let slave = ioctl_tiocgptpeer(&master, flags)?;
    rustix::io::ioctl_fionbio(&master, true)?;
    let mut modes = termios::tcgetattr(callers)?;
    if !stdio[..2].iter().all(isatty) {
        // The caller's own terminal stays as it is, and so echoes and ends lines itself.
        modes.local_modes.remove(termios::LocalModes::ECHO);
        modes.output_modes.remove(termios::OutputModes::OPOST);
    }
    termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
    termios::tcsetwinsize(&slave, termios::tcgetwinsize(callers)?)?;
    for fd in stdio.iter_mut().filter(|fd| isatty(fd)) {
        *fd = slave.try_clone()?;
    }
    Ok(Some((master, slave)))
}

/// Stands where a shell would: without a leader above it a command could not be suspended, and its
/// end would hang up on what it left in the background.
fn lead_session(spawner: &Spawner<'_>, slave: &OwnedFd, run: impl FnOnce() -> u8) -> Result<u8> {
    process::ioctl_tiocsctty(slave)?;
    let command = srt_sys::process::fork(UnshareFlags::empty(), || {
        let lead = process::setpgid(None, None)
            .and_then(|()| termios::tcsetpgrp(slave, process::getpid()));
        if lead.is_ok() { run() } else { status::FAILURE }.into()
    })?;
    loop {
        srt_sys::poll::wait([spawner.signals.as_fd()], None)?;
        for (signal, _) in spawner
            .signals
            .take()
            .filter(|(signal, _)| *signal != libc::SIGCHLD)
        {
            let _ = srt_sys::signal::send_to_group(command, signal);
        }
        match process::waitpid(Some(command), WaitOptions::NOHANG | WaitOptions::UNTRACED)? {
            Some((_, status)) if status.stopped() => raise(Signal::SIGSTOP)?,
            Some((_, ended)) => {
                let _ = termios::tcsetpgrp(slave, process::getpid());
                return Ok(status::of(ended));
            }
            None => {}
        }
    }
}
