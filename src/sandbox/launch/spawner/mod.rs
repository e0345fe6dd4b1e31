//! The spawner: it starts the later commands of a sandbox, keeps their time, and ends their trees.
//!
//! It has joined every namespace but that of the pids, so no command can signal it. Its children
//! share its Landlock domain, so each can inspect the others' processes, as they could outside.
//! Without namespaces it is init's child, and each command gets a domain of its own.

mod child;
mod tree;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{DumpableBehavior, Pid, Rlimit, WaitOptions, set_dumpable_behavior, wait};
use rustix::thread::UnshareFlags;
use srt_protocol::control::{Connection, Exit, Request, Response, Spawn};
use srt_protocol::relay::MAX_COMMAND;
use srt_sys::channel::Channel;
use srt_sys::link::Link;

use super::entry::Entry;
use super::job::Job;
use super::signals::Signals;
use super::supervisor::GRACE;
use super::{privileges, status, terminal};

/// How often a tree that has been asked to end is looked at.
const POLL: Duration = Duration::from_millis(20);

/// The sidecar's end. It is readable once the spawner has ended.
pub struct Orders(Arc<Channel>);

/// Init's part in starting the spawner.
pub enum Handover {
    /// The spawner waits for its entry here.
    Outside(Link),
    /// Init forks it, to take orders from this channel.
    Child(Channel, Option<Duration>),
}

impl Orders {
    /// The sandbox closes once no command has run for `idle`. Gives the spawner's id if it is ours.
    pub fn open(
        job: &Job,
        signals: &Signals,
        idle: Option<Duration>,
    ) -> Result<(Self, Handover, Option<Pid>)> {
        let (ours, orders) = Channel::pair()?;
        if !job.level.has_namespaces() {
            return Ok((Self(ours.into()), Handover::Child(orders, idle), None));
        }
        let (handover, init) = Link::pair()?;
        let serve = || {
            srt_sys::process::close_others(&[orders.as_fd(), init.as_fd(), signals.as_fd()])?;
            terminal::let_go(true)?;
            rustix::process::setsid()?;
            let descriptor_limit = privileges::raise_descriptor_limit();
            let mut entry = Entry::receive(&init)?;
            std::mem::take(&mut entry.namespaces).join()?;
            privileges::keep_only(privileges::kept(&job.spec))?;
            entry.restrict()?;
            init.release()?;
            Spawner::new(entry, job, signals, descriptor_limit, idle)?.serve(&orders)
        };
        let pid = srt_sys::process::fork(UnshareFlags::empty(), || {
            serve().is_err_and(|error| init.fail(&error)).into()
        });
        Ok((
            Self(ours.into()),
            Handover::Outside(handover),
            Some(pid.context("starting the spawner")?),
        ))
    }

    /// Gives what starts a command, from any thread.
    pub fn starter(
        &self,
    ) -> impl Fn(u32, Spawn, &[OwnedFd]) -> Result<Connection> + Send + Sync + use<> {
        let orders = Arc::clone(&self.0);
        move |number, spawn, stdio| {
            let (ours, theirs) = UnixStream::pair()?;
            orders
                .send(&number, &[theirs.as_fd()])
                .context("the sandbox has ended")?;
            let command = Connection::new(ours);
            drop(theirs);
            command
                .sender
                .send_with(&spawn, &Vec::from_iter(stdio.iter().map(AsFd::as_fd)))?;
            Ok(command)
        }
    }
}

impl AsFd for Orders {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Handover {
    /// In init, once the sandbox is built.
    pub fn take(
        self,
        entry: Entry,
        job: &Job,
        signals: &Signals,
        descriptor_limit: Rlimit,
    ) -> Result<()> {
        let (orders, idle) = match self {
            Self::Outside(link) => {
                return entry
                    .send(&link)
                    .and_then(|()| link.wait())
                    .context("starting the spawner");
            }
            Self::Child(orders, idle) => (orders, idle),
        };
        let serve = || {
            srt_sys::process::close_others(
                &[&[orders.as_fd(), signals.as_fd()][..], &entry.descriptors()].concat(),
            )?;
            terminal::let_go(true)?;
            rustix::process::setsid()?;
            privileges::keep_only(privileges::kept(&job.spec))?;
            Spawner::new(entry, job, signals, descriptor_limit, idle)?.serve(&orders)
        };
        srt_sys::process::fork(UnshareFlags::empty(), || serve().is_err().into())
            .map(drop)
            .context("starting the spawner")
    }
}

impl AsFd for Handover {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Outside(link) => link.as_fd(),
            Self::Child(orders, _) => orders.as_fd(),
        }
    }
}

struct Spawner<'a> {
    entry: Entry,
    signals: &'a Signals,
    descriptor_limit: Rlimit,
    /// `resources.timeout`, which bounds what a command leaves running too.
    limit: Option<Duration>,
    idle: Option<Duration>,
    /// Added to a command's number, to tell its mark from those of other sandboxes.
    marks: u64,
    commands: Vec<Command>,
    /// The terminals of commands whose clients have gone. What still writes there must not block or fail.
    drained: Vec<OwnedFd>,
}

struct Command {
    mark: u64,
    /// Until it has been reaped.
    pid: Option<Pid>,
    /// Until the client has been told of the end.
    client: Option<Connection>,
    terminal: Option<OwnedFd>,
    exit: Exit,
    deadline: Option<Instant>,
    limit: Option<Instant>,
    /// It has ended, and its terminal is still the client's to read.
    is_over: bool,
}

impl<'a> Spawner<'a> {
    fn new(
        entry: Entry,
        job: &Job,
        signals: &'a Signals,
        descriptor_limit: Rlimit,
        idle: Option<Duration>,
    ) -> Result<Self> {
        rustix::thread::set_name(c"sandbox-spawner")?;
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        let marks = u64::from_str_radix(&srt_sys::random::random_hex()?[..5], 16)?
            * (u64::from(MAX_COMMAND) + 2);
        Ok(Self {
            entry,
            signals,
            descriptor_limit,
            limit: job.settings.resources.timeout,
            idle,
            marks,
            commands: Vec::new(),
            drained: Vec::new(),
        })
    }

    fn serve(mut self, orders: &Channel) -> Result<()> {
        let mut last_busy = Instant::now();
        loop {
            let is_busy = self.commands.iter().any(|command| command.client.is_some());
            let closing = self
                .idle
                .filter(|_| !is_busy)
                .and_then(|idle| last_busy.checked_add(idle));
            let deadline = self
                .commands
                .iter()
                .filter_map(Command::next_look)
                .chain(closing)
                .min();
            let clients = self
                .commands
                .iter()
                .filter_map(|command| command.client.as_ref())
                .map(AsFd::as_fd);
            let fds = [orders.as_fd(), self.signals.as_fd()]
                .into_iter()
                .chain(clients)
                .chain(self.drained.iter().map(AsFd::as_fd));
            let mut ready = srt_sys::poll::wait(fds, deadline)?
                .into_iter()
                .map(|events| !events.is_empty());
            let mut next = || ready.next() == Some(true);
            let (has_order, _) = (next(), next());
            self.commands
                .iter_mut()
                .filter(|command| command.client.is_some() && next())
                .for_each(Command::hear);
            self.drained.retain(|terminal| {
                !next()
                    || matches!(
                        rustix::io::read(terminal, &mut [0; 4096]),
                        Ok(1..) | Err(rustix::io::Errno::AGAIN)
                    )
            });
            self.reap();
            self.commands
                .retain_mut(|command| command.advance(&mut self.drained));
            if is_busy {
                last_busy = Instant::now();
            }
            if has_order {
                let Some((number, mut fds)) = orders.receive()? else {
                    return Ok(());
                };
                fds.pop()
                    .into_iter()
                    .for_each(|client| self.start(number, Connection::new(client.into())));
            } else if closing.is_some_and(|at| at <= Instant::now()) {
                return Ok(());
            }
        }
    }

    fn start(&mut self, number: u32, mut client: Connection) {
        let Ok(Some(spawn)) = client.receive::<Spawn>() else {
            return;
        };
        let (mark, now) = (self.marks + u64::from(number), Instant::now());
        let timeout = spawn
            .timeout_ms
            .map(Duration::from_millis)
            .into_iter()
            .chain(self.limit)
            .min();
        match child::start(self, number, mark, spawn, client.take_fds()) {
            Ok((pid, terminal)) => {
                let _ = client.sender.send_with(
                    &Response::Started { command: number },
                    terminal.as_ref().map(AsFd::as_fd).as_slice(),
                );
                let [deadline, limit] = [timeout, self.limit].map(|time| now.checked_add(time?));
                self.commands.push(Command {
                    mark,
                    pid: Some(pid),
                    client: Some(client),
                    terminal,
                    exit: Exit::default(),
                    deadline,
                    limit,
                    is_over: false,
                });
            }
            Err(error) => _ = client.send(&Response::failure(&error)),
        }
    }

    fn reap(&mut self) {
        self.signals.take().for_each(drop);
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            let Some(command) = self
                .commands
                .iter_mut()
                .find(|command| command.pid == Some(pid))
            else {
                continue;
            };
            if !status.stopped() {
                (command.pid, command.exit.status) = (None, status::of(status));
            } else if let Some(client) = command
                .client
                .as_ref()
                .filter(|_| command.terminal.is_some())
            {
                let _ = client.send(&Response::Stopped);
            }
        }
    }
}

impl Command {
    fn next_look(&self) -> Option<Instant> {
        if self.exit.timed_out && !self.is_over {
            Some(Instant::now() + POLL)
        } else {
            self.deadline
        }
    }

    fn hear(&mut self) {
        while let Some(client) = &mut self.client {
            let (message, has_more) = (client.receive(), client.has_buffered());
            match (message, self.pid) {
                (Ok(Some(Request::Signal { signal, tree: true })), _) => self.signal_tree(signal),
                // On a terminal our child passes it on.
                (Ok(Some(Request::Signal { signal, .. })), Some(pid)) => {
                    _ = srt_sys::signal::send_to_group(pid, signal)
                        .or_else(|_| srt_sys::signal::send_to_child(pid, signal))
                }
                (Ok(Some(_)), _) => {}
                (Ok(None) | Err(_), _) => {
                    self.client = None;
                    self.signal_tree(libc::SIGKILL);
                }
            }
            if !has_more {
                return;
            }
        }
    }

    fn signal_tree(&self, signal: i32) {
        if signal != libc::SIGKILL {
            tree::signal(self.mark, signal);
            return;
        }
        // It may not bear its mark yet.
        self.pid
            .into_iter()
            .for_each(|pid| _ = srt_sys::signal::send_to_child(pid, signal));
        tree::kill(self.mark);
    }

    /// Does what is due. Returns whether there is more to do for it later.
    fn advance(&mut self, drained: &mut Vec<OwnedFd>) -> bool {
        let now = Instant::now();
        if self.is_over {
            if self.deadline.is_some_and(|at| now < at) {
                return true;
            }
            (self.is_over, self.deadline) = (false, None);
        }
        if self.deadline.take_if(|at| *at <= now).is_some() {
            self.signal_tree(if self.exit.timed_out {
                libc::SIGKILL
            } else {
                libc::SIGTERM
            });
            self.deadline = (!self.exit.timed_out).then(|| now + GRACE);
            (self.exit.timed_out, self.limit) = (true, None);
        }
        let is_ending =
            self.exit.timed_out && self.deadline.is_some() && tree::signal(self.mark, 0) > 0;
        if self.pid.is_some() || is_ending {
            return true;
        }
        if self.exit.timed_out {
            tree::kill(self.mark);
            self.exit.status = status::TIMED_OUT;
        }
        if let Some(client) = self.client.take() {
            let _ = client.send(&Response::Exited(self.exit.clone()));
            if self.terminal.is_some() {
                // The client reads the rest of the output first.
                self.deadline = Some(now + GRACE);
                self.is_over = true;
                return true;
            }
        }
        drained.extend(self.terminal.take());
        self.deadline = self.limit;
        self.deadline.is_some()
    }
}
