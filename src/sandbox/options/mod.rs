//! What ties a run of `srt` to whoever started it, on every system: where the settings come from,
//! where events go, and the descriptors over which network rules change.

pub mod control_fd;
mod link;

pub mod update;

use std::ffi::OsString;
use std::fs;
use std::os::fd::{OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result};
use config_translator::policy::Context;
use config_translator::policy::network::{self, NetworkPolicy, Parents};
use config_translator::settings::Settings;
use control_fd::Control;
use link::Link;
use srt_proxy::Asker;
use srt_workspace::sources::{self, find_settings, on_disk};
use update::Updater;

use crate::logs::{Log, Recorder, Scope};

#[derive(Debug, Default, clap::Args)]
pub struct Flags {
    /// The settings file [default: ~/.srt-settings.json]
    #[arg(short, long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// The settings themselves, in place of a file
    #[arg(long, value_name = "JSON", conflicts_with = "settings")]
    settings_json: Option<String>,
    /// The folder from which the settings' relative paths start [default: the working directory]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Append each refusal to FILE as a line of JSON
    #[arg(long, value_name = "FILE")]
    violations: Option<PathBuf>,
    /// Append each refusal, changed file, program and connection to FILE
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,
    /// Do not list the refusals when the command fails
    #[arg(short, long)]
    quiet: bool,
    /// Read new network rules from descriptor N: whole settings, one JSON object a line
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(RawFd).range(3..))]
    control_fd: Option<RawFd>,
    /// The library started us, and sends the rest over its link.
    #[arg(long, hide = true, conflicts_with_all = ["settings", "settings_json"])]
    linked: bool,
}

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
    /// The proxies that our own environment names. The library's `environment` is not to be
    /// trusted with that: a proxy of a model's choosing would be a way out.
    pub parents: Parents,
    pub recorder: Recorder,
    control: Option<Control>,
    link: Option<Link>,
}

impl RunOptions {
    /// Reads the settings and opens the logs. It starts no thread, so a fork may follow.
    pub fn open(flags: &Flags, command: &[OsString]) -> Result<Self> {
        let control = flags.control_fd.map(Control::open).transpose()?;
        let (mut settings_file, mut link, mut logs) = (None, None, Vec::new());
        let (settings, environment) = if flags.linked {
            let (opened, settings, environment) = Link::open()?;
            logs.push(opened.log());
            link = Some(opened);
            (settings, environment)
        } else if let Some(text) = &flags.settings_json {
            let settings = Settings::parse(text.as_bytes(), "--settings-json")?;
            let has_parent = settings.network.parent_proxy.is_some();
            anyhow::ensure!(
                !has_parent
                    || !NetworkPolicy::new(std::slice::from_ref(&settings))?.holds_password(),
                "--settings-json: every process can read a command line, so a parent proxy's password belongs in a settings file"
            );
            (settings, std::env::vars_os().collect())
        } else {
            let (settings, file) = find_settings(flags.settings.as_deref())?;
            settings_file = file;
            (settings, std::env::vars_os().collect())
        };
        let settings = settings.expanded();

        let mut log_files = Vec::new();
        let wanted = [
            (&flags.violations, Scope::Violations),
            (&flags.audit, Scope::Audit),
        ];
        for (path, scope) in wanted {
            let Some(path) = path else { continue };
            logs.push(Log::open(path, scope)?);
            log_files.extend(on_disk(path)?);
        }

        Ok(Self {
            recorder: Recorder::new(&settings, &line(command), logs, !flags.quiet),
            workspace: workspace(flags.workspace.as_deref())?,
            parents: own_parents(),
            logs: log_files,
            settings,
            settings_file,
            environment,
            control,
            link,
        })
    }

    /// For a run with no flags, whose settings came from `file`.
    #[cfg(any(target_os = "macos", test))]
    pub fn unattended(
        settings: Settings,
        file: Option<PathBuf>,
        environment: Vec<(OsString, OsString)>,
        command: &[OsString],
    ) -> Result<Self> {
        let settings = settings.expanded();
        Ok(Self {
            recorder: Recorder::new(&settings, &line(command), Vec::new(), true),
            workspace: workspace(None)?,
            settings_file: file,
            parents: own_parents(),
            logs: Vec::new(),
            control: None,
            link: None,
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

    /// The library's callback, if it has one.
    pub fn asker(&self) -> Option<Asker> {
        self.link.as_ref()?.asker()
    }

    /// Starts to listen for new rules, in threads that hand them to `replace`. Without
    /// `--control-fd` or the library, it does nothing.
    pub fn listen(
        &mut self,
        replace: impl Fn(NetworkPolicy) -> Result<(), network::Error> + Send + Sync + 'static,
    ) -> Result<()> {
        if self.control.is_none() && self.link.is_none() {
            return Ok(());
        }
        let updater = Arc::new(Updater::new(self.settings.clone(), replace));
        if let Some(control) = self.control.take() {
            control.listen(Arc::clone(&updater))?;
        }
        if let Some(link) = &mut self.link {
            link.listen(updater)?;
        }
        Ok(())
    }
}

fn own_parents() -> Parents {
    Parents::from_variables(&std::env::vars_os().collect::<Vec<_>>())
}

/// What `ignoreViolations` is matched against.
fn line(command: &[OsString]) -> String {
    command.join(" ".as_ref()).to_string_lossy().into_owned()
}

fn workspace(named: Option<&Path>) -> Result<PathBuf> {
    let Some(path) = named else {
        return std::env::current_dir().context("cannot find the working directory");
    };
    // The final dot makes the call fail on anything but a folder.
    fs::canonicalize(path.join("."))
        .with_context(|| format!("cannot use {} as the workspace", path.display()))
}

fn adopt(flag: &str, number: RawFd) -> Result<OwnedFd> {
    srt_sys::descriptor::adopt(number)
        .with_context(|| format!("{flag} {number}: the caller did not leave that descriptor open"))
}
