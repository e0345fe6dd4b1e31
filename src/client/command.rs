//! Describing a command, and starting the `srt` that confines it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{self, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use srt_protocol::control::{Create, LINK_VARIABLE, Request, Spawn, Text};
use srt_sys::inherit::InheritedFds;

use super::link::Link;
use super::{Child, Output, Sandbox};

/// A command to run in a [`Sandbox`], built like a [`std::process::Command`].
///
/// Its variables and working directory affect the command alone. They change neither the rules nor
/// the process that enforces them, so a model may choose them.
pub struct Command {
    sandbox: Sandbox,
    srt: InheritedFds,
    inherits_environment: bool,
    /// A variable without a value is removed.
    variables: BTreeMap<OsString, Option<OsString>>,
    /// Whether the caller chose stdin, stdout and stderr.
    chosen: [bool; 3],
    timeout: Option<Duration>,
}

impl Command {
    pub(super) fn new(sandbox: &Sandbox, program: &OsStr) -> Self {
        let mut srt = sandbox.srt();
        match sandbox.name() {
            Some(name) => srt.args(["--in", name]),
            None => srt.arg("--workspace").arg(&sandbox.0.workspace),
        };
        srt.arg("--").arg(program);
        Self {
            sandbox: sandbox.clone(),
            srt: InheritedFds::new(srt),
            inherits_environment: true,
            variables: BTreeMap::new(),
            chosen: [false; 3],
            timeout: None,
        }
    }

    /// Adds an argument. No shell reads it.
    pub fn arg(&mut self, arg: impl AsRef<OsStr>) -> &mut Self {
        self.args([arg])
    }

    /// Adds arguments.
    pub fn args(&mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.srt.command.args(args);
        self
    }

    /// Sets a variable. The settings' `environment` and `credentials` rules apply to it too.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        let value = Some(value.as_ref().to_owned());
        self.variables.insert(name.as_ref().to_owned(), value);
        self
    }

    /// Sets variables.
    pub fn envs(
        &mut self,
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> &mut Self {
        let set = |command, (name, value)| Self::env(command, name, value);
        variables.into_iter().fold(self, set)
    }

    /// Leaves a variable out.
    pub fn env_remove(&mut self, name: impl AsRef<OsStr>) -> &mut Self {
        self.variables.insert(name.as_ref().to_owned(), None);
        self
    }

    /// Leaves out this program's variables, and those set so far.
    pub fn env_clear(&mut self) -> &mut Self {
        self.inherits_environment = false;
        self.variables.clear();
        self
    }

    /// Starts the command in `folder` rather than the workspace, from which a relative one is taken.
    pub fn current_dir(&mut self, folder: impl AsRef<Path>) -> &mut Self {
        let folder = self.sandbox.0.workspace.join(folder);
        self.srt.command.current_dir(folder);
        self
    }

    /// Ends the command, and all that it has started, after this long.
    pub fn timeout(&mut self, time: Duration) -> &mut Self {
        self.timeout = Some(time);
        self
    }

    /// Chooses the command's input.
    pub fn stdin(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.srt.command.stdin(stream);
        self.chosen[0] = true;
        self
    }

    /// Chooses the command's output.
    pub fn stdout(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.srt.command.stdout(stream);
        self.chosen[1] = true;
        self
    }

    /// Chooses the command's error output.
    pub fn stderr(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.srt.command.stderr(stream);
        self.chosen[2] = true;
        self
    }

    /// Starts the command. Streams that were not chosen are this program's own.
    pub fn spawn(&mut self) -> io::Result<Child> {
        self.start([Stdio::inherit(), Stdio::inherit(), Stdio::inherit()])
    }

    /// Runs the command to its end.
    pub fn status(&mut self) -> io::Result<ExitStatus> {
        self.spawn()?.wait()
    }

    /// Runs the command to its end, collecting its output and its refusals. Unless its input was
    /// chosen, it has none.
    pub fn output(&mut self) -> io::Result<Output> {
        let streams = [Stdio::null(), Stdio::piped(), Stdio::piped()];
        self.start(streams)?.wait_with_output()
    }

    pub(super) fn start(&mut self, defaults: [Stdio; 3]) -> io::Result<Child> {
        use process::Command as Std;
        let setters: [fn(&mut Std, Stdio) -> &mut Std; 3] = [Std::stdin, Std::stdout, Std::stderr];
        for ((set, stream), chosen) in setters.into_iter().zip(defaults).zip(self.chosen) {
            if !chosen {
                set(&mut self.srt.command, stream);
            }
        }
        let environment = Some(Text::pairs(self.environment()?));
        let timeout_ms = self
            .timeout
            .map(|time| time.as_millis().try_into().unwrap_or(u64::MAX));
        let (ours, theirs) = UnixStream::pair()?;
        let spawned = self.srt.spawn(LINK_VARIABLE, theirs.as_fd());
        drop(theirs);
        let mut process = spawned.map_err(|error| self.explain(&error))?;
        let is_spawned = self.sandbox.name().is_some();
        let link = if is_spawned {
            let command = self.words().map(|word| word.to_owned().into()).collect();
            let directory = self
                .srt
                .command
                .get_current_dir()
                .map(|folder| folder.as_os_str().to_owned().into());
            Link::open(
                ours,
                &Request::Spawn(Spawn {
                    command,
                    directory,
                    environment,
                    timeout_ms,
                    lent: None,
                }),
                (None, None),
                Arc::clone(&self.sandbox.0.events),
            )
        } else {
            self.sandbox.create(
                ours,
                Create {
                    environment,
                    timeout_ms,
                    ..Create::default()
                },
            )
        };
        let link = link
            .inspect_err(|_| _ = process.kill().and_then(|()| process.wait()))
            .map_err(|error| self.explain(&error))?;
        Ok(Child::new(process, link, is_spawned))
    }

    fn words(&self) -> impl Iterator<Item = &OsStr> {
        self.srt
            .command
            .get_args()
            .skip_while(|word| *word != "--")
            .skip(1)
    }

    fn environment(&self) -> io::Result<Vec<(OsString, OsString)>> {
        let inherited = std::env::vars_os().filter(|_| self.inherits_environment);
        let mut all: BTreeMap<_, _> = inherited.collect();
        for (name, value) in &self.variables {
            let Some(value) = value else {
                all.remove(name);
                continue;
            };
            let bad_name = name.is_empty() || name.as_bytes().iter().any(|b| b"=\0".contains(b));
            if bad_name || value.as_bytes().contains(&0) {
                let problem =
                    format!("the variable {name:?} has a bad name, or a NUL in its value");
                return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
            }
            all.insert(name.clone(), value.clone());
        }
        Ok(all.into_iter().collect())
    }

    fn explain(&self, error: &io::Error) -> io::Error {
        let srt = self.sandbox.0.srt.display();
        let folder = self.srt.command.get_current_dir().unwrap_or(Path::new("."));
        let problem = format!("cannot start {srt} in {}: {error}", folder.display());
        io::Error::new(error.kind(), problem)
    }
}

/// The variables are left out, since they may hold secrets.
impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.words()).finish()
    }
}
