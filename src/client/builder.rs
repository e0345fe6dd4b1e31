//! Checking a sandbox's settings, and finding its workspace and its `srt`.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{env, fmt, fs, io};

use config_translator::policy::Policy;
use config_translator::settings::{PathEntry, Settings as Keys};
use rustix::fs::Access;
use srt_workspace::sources;
use srt_workspace::sources::runtime_config_paths;

use super::callback::Decider;
use super::lasting::{Lasting, LastingOptions};
use super::{Answer, Error, Question, Sandbox, Settings, Shared, State};

/// Describes a [`Sandbox`].
#[must_use]
pub struct Builder {
    settings: Settings,
    workspace: PathBuf,
    srt: Option<PathBuf>,
    decider: Option<Decider>,
    reviewer: Option<super::callback::Reviewer>,
    lasting: Option<LastingOptions>,
}

impl Builder {
    pub(super) fn new(settings: Settings) -> Self {
        Self {
            settings,
            workspace: ".".into(),
            srt: None,
            decider: None,
            reviewer: None,
            lasting: None,
        }
    }

    /// The folder in which commands start, and from which the settings' relative paths do.
    pub fn workspace(mut self, folder: impl Into<PathBuf>) -> Self {
        self.workspace = folder.into();
        self
    }

    /// The `srt` executable, of the same release as this crate. Without it, the one beside this
    /// program is used, or else the first in an absolute folder of `PATH`.
    pub fn srt(mut self, path: impl Into<PathBuf>) -> Self {
        self.srt = Some(path.into());
        self
    }

    /// Decides about a host and port that no rule names, unless `network.strictAllowlist` is set.
    ///
    /// It runs on a thread of its own and may block while the connection waits. A command asks one
    /// question at a time, and remembers each answer until the rules change. A panic means no.
    pub fn ask(mut self, callback: impl Fn(&str, u16) -> bool + Send + Sync + 'static) -> Self {
        self.decider = Some(Decider::Hosts(Arc::new(callback)));
        self
    }

    /// In place of [`Self::ask`]: answers every question that `srt --ask` would put, about files too.
    pub fn on_question(
        mut self,
        callback: impl Fn(&Question) -> Answer + Send + Sync + 'static,
    ) -> Self {
        self.decider = Some(Decider::Questions(Arc::new(callback)));
        self
    }

    /// Decides on HTTP requests: a rule's `when`, what `network.askRead` and `askWrite` name, and with
    /// `network.filterRequest` all that the rules allow. Each call has a thread, and a panic refuses.
    pub fn on_request(
        mut self,
        callback: impl Fn(&crate::Review) -> crate::Decision + Send + Sync + 'static,
    ) -> Self {
        self.reviewer = Some(Arc::new(callback));
        self
    }

    /// Linux: the commands share processes, loopback and temporary files, and what they leave running
    /// goes on until the sandbox is closed or dropped.
    pub fn lasting(mut self) -> Self {
        self.lasting.get_or_insert_default();
        self
    }

    /// Makes it lasting, under a name for `srt --in` and `srt-runtime allow`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.lasting.get_or_insert_default().name = Some(name.into());
        self
    }

    /// Makes it lasting, until it has had no command for this long.
    pub fn idle_timeout(mut self, time: std::time::Duration) -> Self {
        self.lasting.get_or_insert_default().idle_timeout = Some(time);
        self
    }

    /// Checks the settings, and starts a lasting sandbox.
    pub fn build(self) -> Result<Sandbox, Error> {
        let workspace = locate("the workspace", &self.workspace.join("."))?;
        let srt = locate("srt", &self.srt.map_or_else(find_srt, Ok)?)?;
        let mut context = sources::context(workspace.clone(), runtime_config_paths());
        context.programs = srt_workspace::programs::installed_with(&srt);
        let judge = |keys: &Keys| {
            Policy::new(std::slice::from_ref(keys), &context).map_err(Error::settings)
        };

        let mut settings = self.settings.keys.expanded();
        let given = judge(&settings)?;
        // A command that changed the file would be free of its rules the next time.
        let files = settings.filesystem.get_or_insert_default();

        match self.settings.file.as_deref().map(entry).transpose()? {
            file if given.network.holds_password() => files.deny_read.extend(file),
            file => files.deny_write.extend(file),
        }
        let state = Mutex::new(State {
            policy: judge(&settings)?,
            settings,
            running: Vec::new(),
            owner: None,
        });
        let sandbox = Sandbox(Arc::new(Shared {
            srt,
            workspace,
            decider: self.decider,
            reviewer: self.reviewer,
            state,
            events: Arc::default(),
            lasting: Default::default(),
        }));
        if let Some(options) = &self.lasting {
            let _ = sandbox.0.lasting.set(Lasting::start(&sandbox, options)?);
        }
        Ok(sandbox)
    }
}

/// An entry that names `path` exactly. One that came close would protect another file.
fn entry(path: &Path) -> Result<PathEntry, Error> {
    path.to_str().map(PathEntry::literal).ok_or_else(|| {
        let path = path.display();
        Error::settings(format_args!(
            "{path} cannot be protected, since its path is not UTF-8; move it"
        ))
    })
}

fn locate(role: &str, path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).map_err(|error| {
        let path: PathBuf = path.components().collect();
        io::Error::new(
            error.kind(),
            format!("cannot use {} as {role}: {error}", path.display()),
        )
    })
}

fn find_srt() -> io::Result<PathBuf> {
    let beside = env::current_exe().ok().map(|own| own.with_file_name("srt"));
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).filter(|folder| folder.is_absolute());
    let mut candidates = beside
        .into_iter()
        .chain(folders.map(|folder| folder.join("srt")));
    let runs = |path: &PathBuf| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    candidates.find(runs).ok_or_else(|| {
        let problem = "cannot find srt beside this program or on PATH; install it, or name it with Builder::srt";
        io::Error::new(io::ErrorKind::NotFound, problem)
    })
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Builder");
        fields
            .field("workspace", &self.workspace)
            .field("srt", &self.srt)
            .finish_non_exhaustive()
    }
}
