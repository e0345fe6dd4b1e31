//! The process that stays outside: it starts init, supervises it, passes signals in, and ends with
//! the workload's status.

use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::Signal;
use rustix::io::Errno;
use rustix::process::{
    Pid, PidfdFlags, WaitOptions, getegid, geteuid, getpid, kill_process, pidfd_open,
    set_child_subreaper, waitpid,
};
use rustix::thread::UnshareFlags;
use srt_protocol::control::{Claim, Exit, Spawn, Text};
use srt_proxy::Proxy;
use srt_proxy::listeners::Listeners;
use srt_sys::channel::Channel;
use srt_sys::link::Cause;
use srt_sys::poll::is_ready_within;

use super::detach::Ready;
use super::job::Job;
use super::level::Level;
use super::limits::Limits;
use super::notices::{ToInit, ToSidecar};
use super::reports::Reports;
use super::signals::Signals;
use super::spawner::Orders;
use super::supervisor::{Clock, Supervisor, Woken};
use super::terminal::{self, Terminal};
use super::watcher::Watcher;
use super::{confine, descendants, init, namespaces, status};
use crate::control::{Backend, Commands, LiveRules, Server, Session};
use crate::options::RunOptions;

const ENDING: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

/// How long init usually takes to end once it is killed, and how much longer it is waited for.
const USUAL_END: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(5);

/// Our child, which is ended when this is dropped.
struct Init {
    pid: Pid,
    channel: Arc<Channel>,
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

    fn hear(&mut self) -> Result<(ToSidecar, Vec<OwnedFd>)> {
        let message = self.channel.receive()?;
        self.has_ended |= matches!(message, Some((ToSidecar::Ended(_), _)));
        match message {
            Some((ToSidecar::Failed(failure), _)) => Err(failure.into()),
            Some(message) => Ok(message),
            None => bail!("the guard was killed, so the sandbox has ended"),
        }
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        let _ = kill_process(self.pid, rustix::process::Signal::KILL);
        if self.is_awaited || !self.has_ended {
            // Not even SIGKILL ends a call that a FUSE server has begun.
            let is_stuck = pidfd_open(self.pid, PidfdFlags::empty()).is_ok_and(|init| {
                self.has_namespaces
                    && !is_ready_within(&init, USUAL_END)
                    && descendants::end_beneath(self.pid.as_raw_pid())
                    && !is_ready_within(&init, PATIENCE)
            });
            if !is_stuck {
                let _ = waitpid(Some(self.pid), WaitOptions::empty());
            }
        }
        if !self.has_namespaces && !self.has_ended {
            descendants::end_all();
        }
    }
}

/// Our child, which is ended when this is dropped.
struct SpawnerProcess(Pid);

impl Drop for SpawnerProcess {
    /// Init cannot end while a command waits to be reaped, so this goes first.
    fn drop(&mut self) {
        super::helper::end(self.0);
    }
}

pub struct Sidecar {
    // Dropped in this order: a cgroup or a folder can go only after the processes in it.
    _spawner: Option<SpawnerProcess>,
    init: Init,
    watcher: Option<Watcher>,
    limits: Option<Limits>,
    job: Job,
    listeners: Listeners,
    orders: Option<Orders>,
    /// Ctrl-C was pressed.
    was_interrupted: bool,
}

impl Sidecar {
    /// Returns once the namespaces are known to work. Until then it can be tried again.
    pub fn start(mut job: Job, run_options: &RunOptions, signals: &Signals) -> Result<Self> {
        terminal::refuse_folders()?;
        let published = srt_proxy::publish(
            job.plan.policy.network.published(),
            Ipv4Addr::LOCALHOST.into(),
        )?;
        let mut limits = Limits::new(&job.settings.resources, job.takes_commands)?;
        let has_namespaces = job.level.has_namespaces();
        let flags = match has_namespaces {
            true => namespaces::flags(job.spec.linux().as_ref().context("the spec has no linux")?)?,
            false => set_child_subreaper(Some(getpid())).map(|()| UnshareFlags::empty())?,
        };
        let (orders, handover, spawner) = match job.takes_commands {
            true => Orders::open(&job, signals, run_options.idle_timeout).map(
                |(orders, handover, pid)| (Some(orders), Some(handover), pid.map(SpawnerProcess)),
            )?,
            false => (None, None, None),
        };
        let ((channel, theirs), ids) = (Channel::pair()?, (geteuid(), getegid()));
        let pid = match srt_sys::process::fork(flags, || {
            init::main(&mut job, theirs, handover, signals, ids).into()
        }) {
            Err(
                errno @ (Errno::PERM
                | Errno::ACCESS
                | Errno::NOSPC
                | Errno::INVAL
                | Errno::NOSYS
                | Errno::USERS),
            ) if has_namespaces => {
                return Err(Cause::NoNamespaces.error(format!("making them: {errno}")));
            }
            pid => pid.context("starting the sandbox's first process")?,
        };
        let is_awaited = limits.is_some() || !has_namespaces || !orphans_are_reaped();
        let mut init = Init {
            pid,
            channel: channel.into(),
            has_namespaces,
            has_ended: false,
            is_awaited,
        };
        if has_namespaces && ids.0.is_root() {
            namespaces::map_everyone(pid)
                .map_err(|error| Cause::NoNamespaces.error(format!("mapping users: {error}")))?;
            init.tell(&ToInit::Mapped);
        }
        if let Some(limits) = &mut limits {
            spawner
                .iter()
                .map(|spawner| spawner.0)
                .chain([pid])
                .try_for_each(|pid| limits.admit(pid))?;
        }
        let (ToSidecar::Listeners(layout), mut fds) = init.hear()? else {
            bail!("the sandbox's first process spoke out of turn");
        };
        let layers = std::slice::from_ref(&job.settings);
        let watcher = job.watched.take().map(|start| {
            let inside = fds.pop().context("too many open files")?;
            Watcher::start(layers, start, &job.plan.prepared.secrets, inside.into())
        });
        let (watcher, refreshed) = watcher.transpose()?.unzip();
        let listeners = Listeners {
            published,
            refreshed,
            ..layout.listeners(fds)
        };
        Ok(Self {
            _spawner: spawner,
            watcher,
            was_interrupted: false,
            init,
            limits,
            job,
            listeners,
            orders,
        })
    }

    pub fn serve(
        mut self,
        run_options: &mut RunOptions,
        claim: Option<Claim>,
        ready: Option<Ready>,
        signals: &Signals,
    ) -> Result<u8> {
        let terminal = Terminal::open().filter(|_| !self.job.command.is_empty());
        terminal::let_go(false)?;
        let session = run_options.session(claim.as_ref());
        let options = srt_proxy::Options {
            parents: run_options.parents.clone(),
            names: None,
            ask: session.asker(),
            reviewer: Some(session.reviewer()),
        };
        let scratch = self
            .job
            .scratch
            .as_ref()
            .and_then(|scratch| scratch.path().parent());
        let sockets = claim.as_ref().and_then(Claim::folder);
        confine::sidecar(
            &Vec::from_iter(
                scratch.into_iter().chain(sockets).chain(
                    run_options
                        .ssh_folder
                        .iter()
                        .filter_map(|folder| folder.path().parent()),
                ),
            ),
            None,
        )?;
        let timeout = self
            .job
            .settings
            .resources
            .timeout
            .filter(|_| !self.job.command.is_empty());
        let mut supervisor = Supervisor {
            proxy: Proxy::new(self.job.plan.policy.network.clone(), options),
            init: Arc::clone(&self.init.channel),
            watcher: self.watcher.take(),
            reports: Vec::new(),
            server: None,
            clock: Clock::start(timeout),
        };
        // The workload did not exist to get these with the rest of the process group.
        if let Some((signal, _)) = signals.take().find(|(signal, _)| ENDING.contains(signal)) {
            return Ok(status::of_signal(signal));
        }
        self.init.tell(&ToInit::Go);
        let mut running = Running {
            run_options,
            session: &session,
            claim,
            ready,
            on_terminal: terminal.is_some(),
            run: None,
        };
        let ended = self.watch(&mut supervisor, &mut running, signals);
        let run = running.run;
        let withheld = super::notices::withheld(
            &run_options.environment,
            &self.job.plan.prepared.environment,
            &self.job.plan.policy.environment,
        );
        let was_killed = self.limits.as_ref().is_some_and(Limits::killed_for_memory);
        let (was_interrupted, timed_out, is_lasting) = (
            self.was_interrupted,
            supervisor.clock.has_run_out,
            self.job.command.is_empty(),
        );
        supervisor.server = None;
        drop(self);
        supervisor.finish();
        terminal.inspect(Terminal::reclaim);
        let status = match ended {
            Err(_) if was_killed => status::KILLED,
            Ok(_) if timed_out => status::TIMED_OUT,
            Ok(_) if is_lasting => 0,
            other => other?,
        };
        if timed_out {
            eprintln!("srt: the command ran longer than resources.timeout");
        } else if was_killed && !is_lasting {
            eprintln!("srt: a process was killed for exceeding resources.memory");
        }
        run_options.finish(
            &session,
            Exit {
                status,
                timed_out,
                run,
            },
        );
        if let Some(text) =
            withheld.filter(|_| (1..124).contains(&status) && run_options.recorder.summarises())
        {
            eprintln!("srt: {text}");
        }
        if was_interrupted && status == status::of_signal(libc::SIGINT) {
            signals.suffer(Signal::SIGINT);
        }
        Ok(status)
    }

    fn watch(
        &mut self,
        supervisor: &mut Supervisor,
        running: &mut Running<'_>,
        signals: &Signals,
    ) -> Result<u8> {
        loop {
            let own = [self.init.channel.as_fd(), signals.as_fd()]
                .into_iter()
                .chain(self.orders.iter().map(AsFd::as_fd));
            let ready = match supervisor.wait(&own.collect::<Vec<_>>())? {
                Woken::Ready(ready) => ready,
                Woken::GraceIsOver => return Ok(status::TIMED_OUT),
                // Init says why.
                Woken::Unguarded => continue,
            };
            for (signal, from_terminal) in signals.take() {
                self.was_interrupted |= from_terminal && signal == libc::SIGINT;
                if self.job.command.is_empty() && ENDING.contains(&signal) {
                    return Ok(0);
                } else if !from_terminal && signal != libc::SIGCHLD {
                    self.init.tell(&ToInit::Signal(signal));
                }
            }
            // The sandbox has been idle for long enough.
            if ready.get(2) == Some(&true) {
                self.orders = None;
                self.init.tell(&ToInit::Close);
            }
            if !ready[0] {
                continue;
            }
            match self.init.hear()? {
                (ToSidecar::Guarded, fds) => self.open_up(supervisor, running, fds)?,
                (ToSidecar::Warning(text), _) => eprintln!("srt: {text}"),
                (ToSidecar::Held(text), _) if running.run_options.recorder.summarises() => {
                    eprintln!("srt: {text}")
                }
                (ToSidecar::Recorded(run), _) => running.run = Some(run),
                // With no terminal there is no shell to continue us.
                (ToSidecar::Stopped(signal), _) if running.on_terminal => {
                    signals.suffer(signal.try_into()?)
                }
                (ToSidecar::Ended(status), _) => return Ok(status),
                _ => {}
            }
        }
    }

    /// Starts to serve the workload and the owner, now that the guard runs.
    fn open_up(
        &mut self,
        supervisor: &mut Supervisor,
        running: &mut Running<'_>,
        channels: Vec<OwnedFd>,
    ) -> Result<()> {
        let (mut channels, session) = (channels.into_iter().map(Channel::from), running.session);
        let listeners = Listeners {
            guard: channels.next(),
            ..std::mem::take(&mut self.listeners)
        };
        let reports = channels
            .next()
            .map(|events| Reports::new(events, session, &supervisor.init, true));
        let commands =
            self.orders
                .as_ref()
                .zip(reports.clone())
                .map(|(orders, reports)| {
                    let (plan, start) = (&self.job.plan, orders.starter());
                    let (screen, policy) = (
                        plan.screen(&running.run_options.environment),
                        plan.policy.environment.clone(),
                    );
                    let (secrets, workspace) = (
                        std::sync::Mutex::new(plan.prepared.secrets.for_masking()),
                        plan.context.cwd.clone(),
                    );
                    let screened = move |number, spawn: Spawn, stdio: &[OwnedFd]| {
                        let apply = |given| {
                            screen.apply(
                                &policy,
                                &secrets
                                    .lock()
                                    .unwrap_or_else(std::sync::PoisonError::into_inner),
                                Text::variables(given),
                            )
                        };
                        let environment = Some(Text::pairs(
                            spawn.environment.map_or_else(|| screen.first(), apply),
                        ));
                        let directory = spawn.directory.map_or(workspace.clone(), |folder| {
                            workspace.join(std::ffi::OsString::from(folder))
                        });
                        start(
                            number,
                            Spawn {
                                environment,
                                directory: Some(directory.into_os_string().into()),
                                ..spawn
                            },
                            stdio,
                        )
                    };
                    let runs = self.job.history.is_some().then(|| {
                        Box::new(super::runs::GuardedRuns(Arc::clone(&supervisor.init))) as _
                    });
                    Commands::new(screened, move || _ = reports.pass_on(), runs)
                });
        supervisor.reports.extend(reports);
        supervisor.proxy.serve(
            listeners,
            session.reporter(),
            std::mem::take(&mut self.job.plan.prepared.secrets),
        );
        let level = self.job.level;
        let enforcer = supervisor.enforcer(
            level.has_own_guard(),
            (level == Level::Full).then_some(Ipv4Addr::LOCALHOST.into()),
            0,
        );
        // A stalled guard would not hear of it, and the supervisor always hears of a signal.
        let (init, is_lasting) = (Arc::clone(&supervisor.init), self.job.command.is_empty());
        let close = move || {
            if is_lasting {
                _ = kill_process(getpid(), rustix::process::Signal::TERM)
            } else {
                _ = init.send(&ToInit::Close, &[])
            }
        };
        let rules = LiveRules::new(
            Vec::new(),
            Some(running.run_options.settings.clone()),
            enforcer,
        );
        session.attach(Backend {
            rules,
            commands,
            close: Box::new(close),
        });
        if running.run_options.has_owner() {
            // The owner may publish a port.
            supervisor.proxy.wake().context("starting the proxy")?;
        }
        running.run_options.listen(session)?;
        supervisor.server = running.claim.take().map(|claim| Server {
            claim,
            session: Arc::clone(session),
        });
        running.ready.take().map_or(Ok(()), |ready| {
            ready.announce(&session.describe().name.unwrap_or_default())
        })
    }
}

/// What [`Sidecar::open_up`] needs from the caller.
struct Running<'a> {
    run_options: &'a mut RunOptions,
    session: &'a Arc<Session>,
    claim: Option<Claim>,
    ready: Option<Ready>,
    on_terminal: bool,
    /// The first command's, in the undo record.
    run: Option<u64>,
}

/// A machine's first process reaps them. A container's may not.
pub fn orphans_are_reaped() -> bool {
    srt_sys::procfs::First::Pid.is_own() == Some(true)
}
