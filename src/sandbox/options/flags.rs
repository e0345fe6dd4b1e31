//! The flags that describe a sandbox, and the settings that they come to.

use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use config_translator::policy::network::NetworkPolicy;
use config_translator::settings::{Settings, parse_duration};
use serde_json::{Value, json};
use srt_workspace::sources::{Found, find_settings};

#[derive(Debug, Default, clap::Args)]
pub struct Flags {
    /// The settings file [default: the project's .srt-settings.json if you trust it, or ~/.srt-settings.json]
    #[arg(short, long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// The settings themselves, in place of a file
    #[arg(long, value_name = "JSON", conflicts_with = "settings")]
    settings_json: Option<String>,
    /// Let the command write PATH too
    #[arg(long, value_name = "PATH")]
    allow_write: Vec<String>,
    /// Let the command reach HOST too
    #[arg(long, value_name = "HOST")]
    allow_host: Vec<String>,
    /// Hide PATH too
    #[arg(long, value_name = "PATH")]
    deny_read: Vec<String>,
    /// Add the hosts and caches of a tool, such as npm
    #[arg(long, value_name = "NAME")]
    preset: Vec<String>,
    /// Hold a write or connection that no rule names until `srt-runtime approve` answers
    #[arg(long)]
    pub(super) ask: bool,
    /// Record what changes, for `srt-runtime diff` and `undo`
    #[arg(long)]
    pub(super) record: bool,
    /// End the command, and all that it has started, after this long, such as 30s
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// Name the sandbox, so that `srt --in NAME` can run more commands in it
    #[arg(long, value_name = "NAME")]
    pub(super) name: Option<String>,
    /// Leave the sandbox running with no command, and print its name
    #[arg(long, conflicts_with_all = ["control_fd", "linked"])]
    pub detach: bool,
    /// End a sandbox that has had no command for this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub idle_timeout: Option<Duration>,
    /// The folder from which the settings' relative paths start [default: the working directory]
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// Append each refusal to FILE as a line of JSON
    #[arg(long, value_name = "FILE")]
    pub(super) violations: Option<PathBuf>,
    /// Append each refusal, changed file, program and connection to FILE
    #[arg(long, value_name = "FILE")]
    pub(super) audit: Option<PathBuf>,
    /// Do not list what was refused or held
    #[arg(short, long)]
    pub quiet: bool,
    /// Read new network rules from descriptor N: whole settings, one JSON object a line
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(RawFd).range(3..))]
    pub(super) control_fd: Option<RawFd>,
    /// A client has started us, and speaks the control protocol on a descriptor.
    #[arg(long, hide = true)]
    pub linked: bool,
    /// The same client listens on this socket, unless it has gone.
    #[arg(long, hide = true, conflicts_with = "linked")]
    pub(super) owner: Option<PathBuf>,
    /// A client listens on this socket, and may be too busy to answer. The sandbox ends when it goes.
    #[arg(long, hide = true, conflicts_with_all = ["linked", "owner"])]
    pub(crate) client: Option<PathBuf>,
    /// What that client knows the command by.
    #[arg(long, hide = true, requires = "client")]
    pub(super) label: Option<String>,
    /// It answers questions about hosts, or decides on requests.
    #[arg(long, hide = true, requires = "client", value_parser = ["hosts", "requests"])]
    pub(super) decides: Vec<String>,
    /// Settings that stand in for those which the flags lead to.
    #[arg(skip)]
    pub composed: Option<Found>,
    /// A log of the refusals that cost nothing to see.
    #[arg(skip)]
    pub refusals: Option<PathBuf>,
}

impl Flags {
    /// The flags that only a new sandbox can take.
    pub const OF_CREATION: [&str; 19] = [
        "agent",
        "client",
        "record",
        "settings",
        "settings_json",
        "allow_write",
        "allow_host",
        "deny_read",
        "preset",
        "ask",
        "name",
        "detach",
        "idle_timeout",
        "workspace",
        "violations",
        "audit",
        "control_fd",
        "owner",
        "debug",
    ];

    /// `given` are those that a client has sent.
    pub fn settings(&self, given: Option<Value>) -> Result<Found> {
        if let Some(composed) = &self.composed {
            return Ok(composed.clone());
        }
        let mut found = match (given, &self.settings_json) {
            (Some(given), _) => {
                Found::from(Settings::parse(given.to_string().as_bytes(), "settings")?)
            }
            (None, Some(text)) => {
                let settings = Settings::parse(text.as_bytes(), "--settings-json")?;
                ensure!(
                    settings.network.parent_proxy.is_none()
                        || !NetworkPolicy::new(std::slice::from_ref(&settings))?.holds_password(),
                    "--settings-json: every process can read a command line, so a parent proxy's password belongs in a settings file"
                );
                Found::from(settings)
            }
            (None, None) => find_settings(self.settings.as_deref())?,
        };
        self.add_to(
            &mut found.settings,
            found.project.is_some() || self.workspace.is_some(),
        )?;
        Ok(found)
    }

    /// A path on a command line starts at the working directory, wherever those of the settings do.
    fn add_to(&self, settings: &mut Settings, starts_elsewhere: bool) -> Result<()> {
        if [
            &self.allow_write,
            &self.allow_host,
            &self.deny_read,
            &self.preset,
        ]
        .iter()
        .all(|list| list.is_empty())
        {
            return Ok(());
        }
        let start = starts_elsewhere.then(std::env::current_dir).transpose()?;
        let place = |path: &String| match &start {
            Some(start) if !path.starts_with('~') => {
                start.join(path).to_string_lossy().into_owned()
            }
            _ => path.clone(),
        };
        let [writes, hidden] = [&self.allow_write, &self.deny_read]
            .map(|paths| Vec::from_iter(paths.iter().map(place)));
        let added = json!({"presets": self.preset, "filesystem": {"allowWrite": writes, "denyRead": hidden}, "network": {"allowedDomains": self.allow_host}});
        let added = Settings::parse(added.to_string().as_bytes(), "the command line")?;
        let (files, own) = (
            added.filesystem.unwrap_or_default(),
            settings.filesystem.get_or_insert_default(),
        );
        ensure!(
            !own.disabled || files.deny_read.is_empty(),
            "--deny-read: the settings have filesystem.disabled"
        );
        own.allow_write.extend(files.allow_write);
        own.deny_read.extend(files.deny_read);
        settings
            .network
            .allowed_domains
            .extend(added.network.allowed_domains);
        settings.presets.extend(added.presets);
        Ok(())
    }
}
