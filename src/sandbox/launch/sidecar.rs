//! The process that stays outside: it starts init, runs the proxy, passes signals in, and ends
//! with the workload's status.

use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::signal::Signal;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{
    Pid, WaitOptions, getegid, geteuid, getpid, kill_process, set_child_subreaper, waitpid,
};
use rustix::thread::UnshareFlags;
use srt_protocol::events::Reporter;
use srt_proxy::Proxy;
use srt_proxy::listeners::Listeners;
use srt_sys::channel::Channel;

use super::job::Job;
use super::level::NoNamespaces;
use super::link::{ToInit, ToSidecar};
use super::signals::Signals;
use super::terminal::Terminal;
use super::watcher::Watcher;
use super::{confine, descendants, init, namespaces, reports, status, terminal};
use crate::launch::limits::Limits;
use crate::options::RunOptions;

/// Between SIGTERM and SIGKILL, once `resources.timeout` has passed.
const GRACE: Duration = Duration::from_secs(2);

/// Our child, which is ended when this is dropped.
struct Init {
    pid: Pid,
    channel: Channel,
    has_namespaces: bool,
    /// It has said that no process of the workload is left.
    has_ended: bool,
    /// It is waited for even so, though the kernel takes a while over its namespaces.
    is_awaited: bool,
}

impl Init {
    fn tell(&self, message: &ToInit) {
        // If it is gone, its next message says why.
        let _ = self.channel.send(message, &[]);
    }

    fn hear(&mut self) -> Result<(ToSidecar, Vec<std::os::fd::OwnedFd>)> {
        let message = self.channel.receive()?;
        self.has_ended |= matches!(message, Some((ToSidecar::Ended(_), _)));
        match message {
            Some((ToSidecar::Failed(problem), _)) => Err(anyhow!(problem)),
            Some((ToSidecar::NoNamespaces(cause), _)) => Err(NoNamespaces(cause).into()),
            Some(message) => Ok(message),
            None => bail!("the guard was killed, so the sandbox has ended"),
        }
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        let _ = kill_process(self.pid, rustix::process::Signal::KILL);
        if self.is_awaited || !self.has_ended {
            let _ = waitpid(Some(self.pid), WaitOptions::empty());
        }
        if !self.has_namespaces && !self.has_ended {
            descendants::end_all();
        }
    }
}

pub struct Sidecar {
    // Dropped in this order: a cgroup or a folder can go only after the processes in it.
    init: Init,
    watcher: Option<Watcher>,
    limits: Option<Limits>,
    job: Job,
    listeners: Listeners,
    /// Ctrl-C was pressed.
    was_interrupted: bool,
}

impl Sidecar {
    /// Returns once the namespaces are known to work. Until then it can be tried again.
    pub fn start(mut job: Job, signals: &Signals) -> Result<Self> {
        terminal::refuse_folders()?;
        let published = srt_proxy::publish(&job.policy.network, Ipv4Addr::LOCALHOST.into())?;
        let mut limits = Limits::new(&job.settings.resources)?;
        let has_namespaces = job.level.has_namespaces();
        let flags = match has_namespaces {
            true => namespaces::flags(job.spec.linux().as_ref().context("the spec has no linux")?)?,
            false => set_child_subreaper(Some(getpid())).map(|()| UnshareFlags::empty())?,
        };
        let ((channel, theirs), ids) = (Channel::pair()?, (geteuid(), getegid()));
        let pid = match srt_sys::process::fork(flags, || {
            init::main(&mut job, theirs, signals, ids).into()
        }) {
            Err(
                errno @ (Errno::PERM
                | Errno::ACCESS
                | Errno::NOSPC
                | Errno::INVAL
                | Errno::NOSYS
                | Errno::USERS),
            ) if has_namespaces => {
                bail!(NoNamespaces(format!("making them: {errno}")))
            }
            pid => pid.context("starting the sandbox's first process")?,
        };
        let mut init = Init {
            pid,
            channel,
            has_namespaces,
            has_ended: false,
            is_awaited: limits.is_some() || !has_namespaces || !orphans_are_reaped(),
        };
        if has_namespaces && ids.0.is_root() {
            namespaces::map_everyone(pid)
                .map_err(|error| NoNamespaces(format!("mapping users: {error}")))?;
            init.tell(&ToInit::Mapped);
        }
        limits
            .as_mut()
            .map(|limits| limits.admit(pid))
            .transpose()?;
        let (ToSidecar::Listeners(layout), mut fds) = init.hear()? else {
            bail!("the sandbox's first process spoke out of turn");
        };
        let layers = std::slice::from_ref(&job.settings);
        let watcher = job.watched.take().map(|start| {
            let inside = fds.pop().context("too many open files")?;
            Watcher::start(layers, start, &job.prepared.secrets, inside.into())
        });
        let (watcher, refreshed) = watcher.transpose()?.unzip();
        Ok(Self {
            watcher,
            was_interrupted: false,
            init,
            limits,
            job,
            listeners: Listeners {
                published,
                refreshed,
                ..layout.listeners(fds)
            },
        })
    }

    pub fn serve(mut self, mut run_options: RunOptions, signals: &Signals) -> Result<u8> {
        let terminal = Terminal::open();
        terminal::let_go(false)?;
        let options = srt_proxy::Options {
            parents: run_options.parents.clone(),
            names: None,
            ask: run_options.asker(),
        };
        let scratch = self
            .job
            .scratch
            .as_ref()
            .and_then(|scratch| scratch.path().parent());
        confine::sidecar(scratch.as_slice())?;
        let mut proxy = Proxy::new(self.job.policy.network.clone(), options);
        let rules = proxy.rules();
        run_options.listen(move |policy| rules.replace(policy))?;
        // The workload did not exist to get these with the rest of the process group.
        let ends = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];
        if let Some((signal, _)) = signals.take().find(|(signal, _)| ends.contains(signal)) {
            return Ok(status::of_signal(signal));
        }
        self.init.tell(&ToInit::Go);

        let reporter = run_options.recorder.reporter();
        let mut events = None;
        let ended = self.watch(
            &mut proxy,
            &mut events,
            &reporter,
            signals,
            terminal.is_some(),
        );
        let was_killed = self.limits.as_ref().is_some_and(Limits::killed_for_memory);
        let was_interrupted = self.was_interrupted;
        drop(self);
        // What is still in the channel fits into one batch.
        events.inspect(|events| _ = reports::pass_on(events, &reporter, true));
        proxy.finish();
        terminal.inspect(Terminal::reclaim);
        let status = match ended {
            Err(_) if was_killed => status::KILLED,
            other => other?,
        };
        if was_killed {
            eprintln!("srt: a process was killed for exceeding resources.memory");
        }
        run_options.recorder.finish(status);
        if was_interrupted && status == status::of_signal(libc::SIGINT) {
            signals.suffer(Signal::SIGINT);
        }
        Ok(status)
    }

    fn watch(
        &mut self,
        proxy: &mut Proxy,
        events: &mut Option<Channel>,
        reporter: &Reporter,
        signals: &Signals,
        on_terminal: bool,
    ) -> Result<u8> {
        let mut deadline = self
            .job
            .settings
            .resources
            .timeout
            .and_then(|limit| Instant::now().checked_add(limit));
        let mut timed_out = false;
        loop {
            let own = [
                self.init.channel.as_fd(),
                signals.as_fd(),
                self.watcher.as_ref().map_or(signals.as_fd(), AsFd::as_fd),
            ]
            .into_iter()
            .chain(events.iter().map(AsFd::as_fd));
            let ready = srt_sys::poll::wait(own.chain(proxy.wakers()), deadline)?;
            let (own, listeners) = ready.split_at(3 + usize::from(events.is_some()));

            if listeners.contains(&PollFlags::IN) {
                proxy.wake().context("starting the proxy")?;
            }
            if own.get(3).is_some_and(|ready| !ready.is_empty()) {
                events.take_if(|events| !reports::pass_on(events, reporter, true));
            }
            for (signal, from_terminal) in signals.take() {
                self.was_interrupted |= from_terminal && signal == libc::SIGINT;
                if !from_terminal && signal != libc::SIGCHLD {
                    self.init.tell(&ToInit::Signal(signal));
                }
            }
            if deadline.take_if(|at| *at <= Instant::now()).is_some() {
                if timed_out {
                    return Ok(report_timeout());
                }
                self.init.tell(&ToInit::Signal(libc::SIGTERM));
                (deadline, timed_out) = (Some(Instant::now() + GRACE), true);
            }
            if own[0].is_empty() {
                if let Some(watcher) = self.watcher.as_ref().filter(|_| !own[2].is_empty()) {
                    return Err(watcher.failure());
                }
                continue;
            }
            match self.init.hear()? {
                (ToSidecar::Guarded, fds) => {
                    let mut channels = fds.into_iter().map(Channel::from);
                    let listeners = Listeners {
                        guard: channels.next(),
                        ..std::mem::take(&mut self.listeners)
                    };
                    proxy.serve(
                        listeners,
                        reporter.clone(),
                        std::mem::take(&mut self.job.prepared.secrets),
                    );
                    *events = channels.next();
                }
                // With no terminal there is no shell to continue us.
                (ToSidecar::ShortOfSpace, _) => {
                    eprintln!("{}", super::temporary::SHORTAGE)
                }
                (ToSidecar::Stopped(signal), _) if on_terminal => {
                    signals.suffer(signal.try_into()?)
                }
                (ToSidecar::Ended(_), _) if timed_out => return Ok(report_timeout()),
                (ToSidecar::Ended(status), _) => return Ok(status),
                _ => {}
            }
        }
    }
}

fn report_timeout() -> u8 {
    eprintln!("srt: the command ran longer than resources.timeout");
    status::TIMED_OUT
}

/// A machine's first process reaps them. A container's may not.
pub fn orphans_are_reaped() -> bool {
    srt_sys::procfs::First::Pid.is_own() == Some(true)
}
