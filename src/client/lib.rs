//! The library: a client of the control protocol. A [`Sandbox`] starts an `srt` for each command, or
//! one that lasts, and stays linked to it.
//!
//! Building a sandbox takes a process with one thread, and the sidecar confines itself. Neither
//! suits a program that embeds us, so both happen in `srt`.

#![warn(missing_docs)]

mod builder;
mod callback;
mod child;
mod command;
mod future;
mod lasting;
mod link;
mod settings;
mod wrapped;

use std::ffi::{OsStr, OsString};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::{fmt, io};

pub use builder::Builder;
use callback::{Callback, Decider};
pub use child::{Child, Output, annotate};
pub use command::Command;
use config_translator::policy::files::{FilePolicy, resolve};
use config_translator::policy::network::{HostName, NetworkPolicy};
use config_translator::policy::{self, Policy};
pub use config_translator::settings::YesLasts;
use config_translator::settings::{Settings as Keys, merge};
use lasting::Lasting;
use link::{Events, Link};
pub use settings::Settings;
pub use srt_protocol::control::{
    About, Access, Answer, Decision, HttpRequest, Purpose, Question, Review,
};
use srt_protocol::control::{Create, Request};
pub use srt_protocol::events::{Action, Event, Fix, Operation, Rule};
#[cfg(target_os = "linux")]
pub use srt_workspace::history::{ChangeKind, Diff, FileDiff, History, Run, UndoOptions, Undone};
use wrapped::Owner;

/// The longest argument that Linux passes to a program.
const MAX_ARGUMENT: usize = 128 * 1024 - 1;

/// Why a sandbox could not be built or changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The settings cannot be read or enforced. The text names the file or the key.
    #[error("{0}")]
    Settings(String),
    /// The system refused something. The text says what was being done.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    fn settings(problem: impl fmt::Display) -> Self {
        Self::Settings(problem.to_string())
    }
}

/// Whether an act is allowed, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// The act would go ahead.
    pub allowed: bool,
    /// The rule that decides.
    pub rule: Rule,
}

impl Verdict {
    fn new(verdict: &policy::Verdict) -> Self {
        let rule = Rule::from(&verdict.rule);
        let allowed = verdict.allowed;
        Self { allowed, rule }
    }
}

/// A set of rules and a workspace, in which any number of commands can run at once.
///
/// Clones share the rules. Unless it is [lasting](Builder::lasting), each command is confined apart
/// from the others, with a temporary folder of its own, and on Linux its own processes and loopback.
#[derive(Clone)]
pub struct Sandbox(Arc<Shared>);

struct Shared {
    srt: PathBuf,
    workspace: PathBuf,
    decider: Option<Decider>,
    reviewer: Option<callback::Reviewer>,
    state: Mutex<State>,
    events: Arc<Events>,
    lasting: OnceLock<Lasting>,
}

struct State {
    settings: Keys,
    policy: Policy,
    running: Vec<(Weak<Link>, Option<Arc<Callback>>)>,
    owner: Option<Owner>,
}

impl Sandbox {
    /// A sandbox whose workspace is the working directory.
    pub fn new(settings: Settings) -> Result<Self, Error> {
        Self::builder(settings).build()
    }

    /// Starts to describe a sandbox that needs more than its settings.
    pub fn builder(settings: Settings) -> Builder {
        Builder::new(settings)
    }

    /// A command that runs `program`, which is looked up on the command's own `PATH`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        Command::new(self, program.as_ref())
    }

    /// A command line that runs `command` under the present rules, for another process to start.
    ///
    /// While this sandbox exists the command gets its updates, asks its callback and reports to
    /// [`Self::violations`]. Started later, it goes by the rules of now. It is confined apart even from
    /// a lasting sandbox. It fails if the settings hold a parent proxy's password, since every user can
    /// read a command line.
    pub fn wrap(
        &self,
        command: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<Vec<OsString>, Error> {
        let mut state = self.state();
        let json = serde_json::to_string(&state.settings).map_err(Error::settings)?;
        if state.policy.network.holds_password() {
            return Err(Error::settings(
                "network.parentProxy: a command line would show its password; give it in HTTPS_PROXY",
            ));
        }
        if json.len() > MAX_ARGUMENT {
            return Err(Error::settings(
                "a command line has room for 128 KiB of settings; use a file with srt --settings",
            ));
        }
        let Shared { srt, workspace, .. } = &*self.0;
        let mut line = vec![srt.into(), "--settings-json".into(), json.into()];
        if state.owner.is_none() {
            state.owner = Some(Owner::listen(self)?);
        }
        line.extend(
            state
                .owner
                .iter()
                .flat_map(|owner| ["--owner".into(), owner.path.clone().into()]),
        );
        line.extend(["--workspace".into(), workspace.into(), "--".into()]);
        line.extend(command.into_iter().map(|word| word.as_ref().to_owned()));
        Ok(line)
    }

    /// The refusals of all its commands, wrapped ones too, as [`Child::violations`] gives those of one.
    pub fn violations(&self) -> std::sync::mpsc::Receiver<Event> {
        self.0.events.subscribe()
    }

    /// The recorded runs of its workspace, to list, diff and undo. It needs `record` in the settings.
    #[cfg(target_os = "linux")]
    pub fn history(&self) -> Result<History, Error> {
        let found = History::find(&self.0.workspace)
            .map_err(|error| io::Error::other(format!("{error:#}")))?;
        found
            .filter(|history| history.workspace() == self.0.workspace)
            .ok_or_else(|| Error::settings("no run has been recorded here; set \"record\" to true"))
    }

    /// The settings in force, with the presets expanded.
    pub fn settings(&self) -> Settings {
        Settings::new(self.state().settings.clone())
    }

    /// Whether a command could read `path`. A relative one starts at the workspace.
    pub fn may_read(&self, path: impl AsRef<Path>) -> Verdict {
        self.ask(path.as_ref(), FilePolicy::may_open_to_read)
    }

    /// Whether a command could write anything it likes to `path`. It looks at the disk as the
    /// guard would, so the targets of `core.hooksPath` and of protected symlinks are refused too.
    pub fn may_write(&self, path: impl AsRef<Path>) -> Verdict {
        self.ask(path.as_ref(), FilePolicy::may_open_to_write)
    }

    fn ask(&self, path: &Path, question: fn(&FilePolicy, &Path) -> policy::Verdict) -> Verdict {
        let (path, files) = (self.0.workspace.join(path), &self.state().policy.files);
        Verdict::new(&files.as_started(|files| question(files, &path)))
    }

    /// Whether the lists allow `host`. The callback is not asked, and the name is not resolved.
    pub fn may_connect(&self, host: &str, port: u16) -> Verdict {
        Verdict::new(&match HostName::parse(host) {
            Ok(host) => self.state().policy.network.may_connect(&host, port),
            Err(_) => policy::Verdict::deny(policy::network::UNLISTED),
        })
    }

    /// Replaces the network rules with those of `settings`, for running commands too. When it
    /// returns they are in force, and connections that they deny are being closed.
    ///
    /// Sections other than `network` and `presets` are not looked at. It is an error, which changes
    /// nothing, if a key that is fixed at the start differs, such as `network.publish`, or if
    /// they were loaded from a file that holds a password and that commands can read.
    pub fn update_network(&self, settings: Settings) -> Result<(), Error> {
        let wanted = Keys {
            network: settings.keys.expanded().network,
            ..Keys::default()
        };
        let mut state = self.state();
        let (merged, fixed) = merge(&state.settings, wanted);
        if let Some(key) = fixed.first() {
            return Err(Error::settings(format_args!(
                "{key} cannot change in a sandbox; keep its value, or build another sandbox"
            )));
        }
        let network = NetworkPolicy::new(std::slice::from_ref(&merged));
        let network = network.map_err(Error::settings)?;
        if let Some(file) = settings.file.filter(|_| network.holds_password())
            && state.policy.files.may_read(&self.locate(&file)).allowed
        {
            return Err(Error::settings(format_args!(
                "network.parentProxy: commands could read its password in {}; keep that file \
                 under filesystem.denyRead",
                file.display()
            )));
        }
        state.policy.network = network;
        state.settings = merged;
        let update = Request::Update {
            settings: serde_json::to_value(&state.settings).map_err(Error::settings)?,
        };
        state
            .running
            .iter()
            .flat_map(|(_, callback)| callback)
            .for_each(|callback| callback.forget());
        let sent: Vec<_> = state
            .running
            .iter()
            .filter_map(|(link, _)| link.upgrade())
            .map(|link| link.request(&update))
            .collect();
        let confirmed = sent.into_iter().map(|pending| pending?.wait());
        // Every command is waited for, even after one has failed.
        confirmed.fold(Ok(()), Result::and).map_err(|error| {
            let problem = format!("a running command did not take the new rules: {error}");
            io::Error::new(error.kind(), problem).into()
        })
    }

    /// Under one lock, so that a command starts with an update or else is sent it.
    fn create(&self, socket: UnixStream, create: Create) -> io::Result<Arc<Link>> {
        let mut state = self.state();
        let asks = self
            .0
            .decider
            .as_ref()
            .map(Decider::asks)
            .unwrap_or_default();
        let create = Create {
            settings: Some(serde_json::to_value(&state.settings)?),
            asks,
            reviews: self.0.reviewer.is_some(),
            ..create
        };
        let callback = self.0.decider.as_ref().map(Decider::callback);
        let link = Link::open(
            socket,
            &Request::Create(create),
            (callback.clone(), self.0.reviewer.clone()),
            Arc::clone(&self.0.events),
        )?;
        state.running.retain(|(link, _)| link.strong_count() > 0);
        state.running.push((Arc::downgrade(&link), callback));
        Ok(link)
    }

    fn srt(&self) -> std::process::Command {
        let mut srt = std::process::Command::new(&self.0.srt);
        srt.current_dir(&self.0.workspace)
            .args(["--linked", "--quiet"]);
        srt
    }

    fn locate(&self, path: &Path) -> PathBuf {
        resolve(&self.0.workspace.join(path)).path
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Sandbox");
        fields
            .field("workspace", &self.0.workspace)
            .finish_non_exhaustive()
    }
}
