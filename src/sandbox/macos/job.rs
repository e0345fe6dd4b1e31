//! Runs the workload as a job of its own, so that all of it can be signalled and ended, and makes
//! that job behave for the caller's shell as the bare command would.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use libc::{
    SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU, SIGUSR1,
    SIGUSR2, SIGWINCH,
};
use nix::sys::signal::{SigSet, Signal as NixSignal};
use rustix::process::{
    Pid, Signal, WaitOptions, WaitStatus, getpgrp, getpid, kill_process, kill_process_group,
    waitpid,
};
use rustix::termios::{tcgetpgrp, tcsetpgrp};
use signal_hook::iterator::Signals;

use super::sweeper::Sweeper;

const FORWARDED: [i32; 9] = [
    SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH, SIGTSTP, SIGCONT,
];
/// What a command that has run out of time gets between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);

/// How a job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// With its exit code, or 128 plus its signal.
    Status(u8),
    TimedOut,
}

pub struct SeatbeltJob {
    /// The command, whose id is the group's too.
    leader: Pid,
    signals: mpsc::Receiver<i32>,
    terminal: Option<File>,
}

impl SeatbeltJob {
    pub fn start(command: Command, sweeper: &Sweeper) -> io::Result<Self> {
        let mut caught = Signals::new(FORWARDED.iter().chain(&[SIGCHLD]))?;
        let (sender, signals) = mpsc::channel();
        let thread = std::thread::Builder::new().name("signals".into());
        thread.spawn(move || caught.forever().try_for_each(|one| sender.send(one)))?;
        let job = Self {
            leader: Pid::from_child(&sweeper.start_group(command)?),
            signals,
            terminal: File::open("/dev/tty").ok(),
        };
        job.lend_terminal_if_interactive();
        Ok(job)
    }

    pub fn wait(&self, limit: Option<Duration>) -> io::Result<End> {
        let mut deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        let mut timed_out = false;
        loop {
            let options = WaitOptions::NOHANG | WaitOptions::UNTRACED;
            if let Some((_, status)) = waitpid(Some(self.leader), options)? {
                match status.stopping_signal() {
                    Some(signal) => self.stopped(signal),
                    None if timed_out => return Ok(End::TimedOut),
                    None => return Ok(End::Status(code(status))),
                }
            }
            let left = deadline.map(|end| end.saturating_duration_since(Instant::now()));
            match self.signals.recv_timeout(left.unwrap_or(Duration::MAX)) {
                Ok(SIGCHLD) => {}
                Ok(signal) => self.forward(signal),
                Err(_) if timed_out => {
                    self.signal(Signal::KILL);
                    deadline = None;
                }
                Err(_) => {
                    self.signal(Signal::TERM);
                    (timed_out, deadline) = (true, Some(Instant::now() + GRACE));
                }
            }
        }
    }

    /// What a terminal sends goes to a whole job, and the rest to the command alone.
    fn forward(&self, number: i32) {
        let Some(signal) = Signal::from_named_raw(number) else {
            return;
        };
        if number == SIGCONT {
            self.lend_terminal_if_interactive();
        }
        if matches!(number, SIGTERM | SIGUSR1 | SIGUSR2) {
            // It may just have ended.
            let _ = kill_process(self.leader, signal);
        } else {
            self.signal(signal);
        }
    }

    /// The job gets the terminal when it first needs it. Any other stop is shown to the caller's
    /// shell as ours, and SIGCONT is passed on when that shell resumes us.
    fn stopped(&self, signal: i32) {
        if matches!(signal, SIGTTIN | SIGTTOU)
            && (self.move_terminal(getpgrp(), self.leader) || self.holds_terminal(self.leader))
        {
            return self.signal(Signal::CONT);
        }
        if self.terminal.is_some() {
            self.move_terminal(self.leader, getpgrp());
            let _ = kill_process(getpid(), Signal::STOP);
        }
    }

    /// In a pipeline the terminal stays where it is, since a pager may be reading it.
    fn lend_terminal_if_interactive(&self) {
        if io::stdin().is_terminal() && io::stdout().is_terminal() {
            self.move_terminal(getpgrp(), self.leader);
        }
    }

    fn holds_terminal(&self, group: Pid) -> bool {
        let terminal = self.terminal.as_ref();
        terminal.is_some_and(|terminal| tcgetpgrp(terminal) == Ok(group))
    }

    fn move_terminal(&self, from: Pid, to: Pid) -> bool {
        let Some(terminal) = self.terminal.as_ref().filter(|_| self.holds_terminal(from)) else {
            return false;
        };
        // Taking it back is done from the background, which would stop us.
        let stop = SigSet::from(NixSignal::SIGTTOU);
        let moved = stop.thread_block().is_ok() && tcsetpgrp(terminal, to).is_ok();
        stop.thread_unblock().is_ok() && moved
    }

    fn signal(&self, signal: Signal) {
        // The group may be empty by now.
        let _ = kill_process_group(self.leader, signal);
    }
}

/// Whatever the command left running ends with it, as on Linux.
impl Drop for SeatbeltJob {
    fn drop(&mut self) {
        self.move_terminal(self.leader, getpgrp());
        self.signal(Signal::KILL);
    }
}

fn code(status: WaitStatus) -> u8 {
    let signalled = status.terminating_signal().map(|signal| 128 + signal);
    let code = signalled.or(status.exit_status());
    code.and_then(|code| code.try_into().ok())
        .unwrap_or(u8::MAX)
}
