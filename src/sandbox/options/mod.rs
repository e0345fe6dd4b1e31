//! What ties a run of `srt` to whoever started it, on every system: where the settings come from,
//! where events go, and who may control it.

mod flags;
mod owner;
mod ssh;

use std::ffi::OsString;
use std::fs;
use std::os::fd::{OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use config_translator::policy::Context;
use config_translator::policy::network::Parents;
use config_translator::settings::Settings;
pub use flags::Flags;
pub use owner::linked;
use srt_protocol::control::{
    Access, Claim, Connection, Create, Description, Exit, Registry, Response, Sender, Text,
};
use srt_workspace::sources::{self, on_disk};

use crate::control::control_fd::ControlFd;
use crate::control::{Session, log_to};
use crate::logs::{Log, Recorder, Scope};

/// The exit status when the sandbox itself fails.
pub const FAILURE: u8 = 125;

/// What the caller asked for, with its logs and descriptors open.
pub struct RunOptions {
    /// With the presets expanded.
    pub settings: Settings,
    /// The absolute path of the settings file, which may be absent. The workload must not write it.
    pub settings_file: Option<PathBuf>,
    /// The absolute paths of the logs. The workload must not write them.
    pub logs: Vec<PathBuf>,
    /// Where the policy's relative paths start. The workload starts in our own working directory.
    pub workspace: PathBuf,
    /// The workload's environment, before the settings' rules are applied to it.
    pub environment: Vec<(OsString, OsString)>,
    /// The proxies that our own environment names. A client's `environment` is not to be
    /// trusted with that: a proxy of a model's choosing would be a way out.
    pub parents: Parents,
    pub recorder: Recorder,
    /// What the owner is asked about where no rule decides.
    pub asks: Vec<Access>,
    /// The client that has created the sandbox decides on requests.
    reviews: bool,
    /// The sandbox ends when that client goes.
    is_tethered: bool,
    pub takes_commands: bool,
    pub idle_timeout: Option<Duration>,
    name: Option<String>,
    /// The command that the sandbox ends with.
    line: Option<String>,
    control_fd: Option<ControlFd>,
    ssh_agent: Option<srt_proxy::ssh_agent::SshAgent>,
    /// That of its socket.
    pub ssh_folder: Option<srt_workspace::RunFolder>,
    /// The client that has created the sandbox, until a thread serves it.
    owner: Option<Connection>,
    to_owner: Option<Sender>,
}

impl RunOptions {
    /// Reads the settings, opens the logs, and has `run` use them. A client that has created the
    /// sandbox hears of any failure. No thread is started, so `run` may fork.
    pub fn with(
        flags: &Flags,
        command: &[OsString],
        run: impl FnOnce(&mut Self) -> Result<u8>,
    ) -> Result<u8> {
        let control_fd = flags.control_fd.map(ControlFd::open).transpose()?;
        let (owner, create) = owner::open(flags)?.unzip();
        let to_owner = owner.as_ref().map(|owner| owner.sender.clone());
        let opened = Self::open(flags, command, create.unwrap_or_default(), to_owner.clone());
        let ended = opened.and_then(|opened| {
            run(&mut Self {
                control_fd,
                owner,
                ..opened
            })
        });
        ended.or_else(|error| {
            let sent = to_owner.map(|owner| owner.send(&Response::failure(&error)));
            // With no command, stderr is the client's own, and the client reports the failure.
            match sent {
                Some(Ok(())) if command.is_empty() => Ok(FAILURE),
                _ => Err(error),
            }
        })
    }

    fn open(
        flags: &Flags,
        command: &[OsString],
        create: Create,
        to_owner: Option<Sender>,
    ) -> Result<Self> {
        let mut found = flags.settings(create.settings)?;
        found.settings.record |= flags.record;
        let timeout = &mut found.settings.resources.timeout;
        *timeout = [
            *timeout,
            flags.timeout,
            create.timeout_ms.map(Duration::from_millis),
        ]
        .into_iter()
        .flatten()
        .min();
        let mut logs = Vec::from_iter(to_owner.clone().filter(|_| !command.is_empty()).map(log_to));
        let mut log_files = Vec::new();
        for (path, scope) in [
            (&flags.violations, Scope::Violations),
            (&flags.audit, Scope::Audit),
            (&flags.refusals, Scope::Unwatched),
        ] {
            let Some(path) = path else { continue };
            logs.push(Log::open(path, scope)?);
            log_files.extend(on_disk(path)?);
        }
        let environment = create
            .environment
            .map_or_else(|| std::env::vars_os().collect(), Text::variables);
        let plain = Self::unattended(found.settings, found.file, environment, command)?;
        Ok(Self {
            recorder: Recorder::new(&plain.settings, &line(command), logs, !flags.quiet),
            workspace: workspace(flags.workspace.as_deref().or(found.project.as_deref()))?,
            logs: log_files,
            asks: if flags.ask {
                vec![Access::Write, Access::Connect]
            } else {
                create.asks
            },
            reviews: create.reviews,
            is_tethered: command.is_empty() || flags.client.is_some(),
            takes_commands: command.is_empty() || flags.name.is_some(),
            idle_timeout: flags.idle_timeout,
            name: flags.name.clone(),
            to_owner,
            ..plain
        })
    }

    /// For a run with no flags, whose settings came from `file`.
    pub fn unattended(
        settings: Settings,
        file: Option<PathBuf>,
        environment: Vec<(OsString, OsString)>,
        command: &[OsString],
    ) -> Result<Self> {
        let mut settings = settings.expanded();
        let (ssh_agent, ssh_folder) = ssh::open(&mut settings)?.unzip();
        Ok(Self {
            ssh_agent,
            ssh_folder,
            recorder: Recorder::new(&settings, &line(command), Vec::new(), true),
            workspace: workspace(None)?,
            settings_file: file,
            parents: Parents::from_variables(&std::env::vars_os().collect::<Vec<_>>()),
            logs: Vec::new(),
            asks: Vec::new(),
            reviews: false,
            is_tethered: false,
            takes_commands: false,
            idle_timeout: None,
            name: None,
            line: (!command.is_empty()).then(|| line(command)),
            control_fd: None,
            owner: None,
            to_owner: None,
            settings,
            environment,
        })
    }

    /// What the settings' paths are read against.
    pub fn context(&self) -> Context {
        let files = self.settings_file.iter().chain(&self.logs);
        let mut context = sources::context(self.workspace.clone(), files.cloned());
        if !self.settings.presets.is_empty() {
            let given = |name: &str| self.environment.iter().rfind(|(own, _)| own == name);
            (context.caches).read_variables(|name| Some(given(name)?.1.clone()));
        }
        context
    }

    /// Makes the control socket. A run that does not depend on one goes on without.
    pub fn claim(&self) -> Result<Option<Claim>> {
        let claim = sources::state_root()
            .map(|root| Registry::new(&root))
            .and_then(|registry| match &self.name {
                Some(name) => Registry::check_name(name).and_then(|()| registry.claim(name)),
                None => registry.claim_any("srt"),
            });
        let is_needed = self.takes_commands || (self.to_owner.is_none() && !self.asks.is_empty());
        claim.map(Some).or_else(|error| {
            if is_needed {
                Err(error)
            } else {
                tracing::debug!("no control socket: {error:#}");
                Ok(None)
            }
        })
    }

    pub fn session(&self, claim: Option<&Claim>) -> Arc<Session> {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let description = Description {
            name: claim.map(|claim| claim.name.clone()),
            socket: claim.map(|claim| text(claim.path())),
            workspace: text(&self.workspace),
            command: self.line.clone(),
            settings_file: self.settings_file.as_deref().map(text),
            ..Description::default()
        };
        let session = Session::new(
            description,
            &self.settings,
            self.recorder.clone(),
            self.asks.clone(),
        );
        if let Some(owner) = self.to_owner.clone().filter(|_| self.reviews) {
            session.review_by(owner);
        }
        session
    }

    pub fn has_owner(&self) -> bool {
        self.to_owner.is_some()
    }

    /// Starts the threads that serve `--control-fd` and the client that has created the sandbox.
    pub fn listen(&mut self, session: &Arc<Session>) -> Result<()> {
        if let Some(agent) = self.ssh_agent.take() {
            agent
                .serve(session.reporter())
                .context("cannot serve the ssh agent's socket")?;
        }
        if let Some(control_fd) = self.control_fd.take() {
            control_fd.listen(Arc::clone(session))?;
        }
        if let Some(owner) = self.owner.take() {
            let _ = owner.send(&Response::Description(session.describe()));
            session
                .serve_owner(owner, self.is_tethered, !self.asks.is_empty())
                .context("cannot listen to the client")?;
        }
        Ok(())
    }

    /// Completes the logs, and tells the client how the sandbox has ended.
    pub fn finish(&self, session: &Session, exit: Exit) {
        session.finish(exit.status);
        self.to_owner
            .iter()
            .for_each(|owner| _ = owner.send(&Response::Exited(exit.clone())));
    }
}

/// What `ignoreViolations` is matched against.
pub(crate) fn line(command: &[OsString]) -> String {
    command.join(" ".as_ref()).to_string_lossy().into_owned()
}

/// A command line as a person would type it.
#[cfg_attr(target_os = "macos", allow(dead_code))]
pub(crate) fn quoted(command: &[OsString]) -> String {
    let words = Vec::from_iter(command.iter().map(|word| word.to_string_lossy()));
    shlex::try_join(words.iter().map(|word| &**word)).unwrap_or_else(|_| line(command))
}

fn workspace(named: Option<&Path>) -> Result<PathBuf> {
    let Some(path) = named else {
        return std::env::current_dir().context("cannot find the working directory");
    };
    // The final dot makes the call fail on anything but a folder.
    fs::canonicalize(path.join("."))
        .with_context(|| format!("cannot use {} as the workspace", path.display()))
}

pub(crate) fn adopt(flag: &str, number: RawFd) -> Result<OwnedFd> {
    srt_sys::descriptor::adopt(number)
        .with_context(|| format!("{flag} {number}: the caller did not leave that descriptor open"))
}
