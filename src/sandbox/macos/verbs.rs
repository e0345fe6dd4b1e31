//! What macOS has of an OCI runtime's verbs: `run`, for a host bundle.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use config_translator::oci::SETTINGS_ANNOTATION;
use config_translator::settings::Settings;
use oci_spec::runtime::Spec;
use srt_protocol::json::read_json;

use super::System;
use crate::options::{FAILURE, RunOptions};

const NO_CONTAINERS: &str = "macOS has no containers. Use `srt COMMAND` or `srt-runtime run DIR` \
    here, and install srt-runtime inside the engine's Linux machine for the rest";

#[cfg(target_os = "macos")]
#[derive(Debug, clap::Args)]
pub struct Globals {}

#[cfg(target_os = "macos")]
impl Globals {
    pub fn root(&self) -> Option<&Path> {
        None
    }
}

#[derive(Debug, clap::Subcommand)]
pub enum Verb {
    /// Run a bundle that `bundle` wrote, under Seatbelt
    Run {
        /// The bundle's folder
        #[arg(short, long, value_name = "DIR")]
        bundle: Option<PathBuf>,
        /// The bundle's folder, unless --bundle gives it
        #[arg(value_name = "ID|DIR")]
        name: PathBuf,
    },
    /// Say whether a sandbox can run on this machine
    Doctor,
    #[command(hide = true, aliases = [
        "start", "state", "kill", "delete", "exec", "list", "ps", "pause", "resume", "update",
        "events", "spec", "features", "checkpoint", "restore",
    ])]
    Create {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        _arguments: Vec<OsString>,
    },
}

/// Carries out one verb, and reports any failure itself.
#[cfg(target_os = "macos")]
pub fn run(_: Globals, verb: Verb) -> ExitCode {
    verb.run(&System::native())
}

impl Verb {
    pub(super) fn run(self, system: &System) -> ExitCode {
        let status = match self {
            Self::Run { bundle, name } => run_bundle(system, &bundle.unwrap_or(name)),
            Self::Doctor => doctor(system),
            Self::Create { .. } => Err(anyhow::anyhow!(NO_CONTAINERS)),
        };
        ExitCode::from(status.unwrap_or_else(|error| {
            eprintln!("srt-runtime: {error:#}");
            FAILURE
        }))
    }
}

fn run_bundle(system: &System, folder: &Path) -> Result<u8> {
    let file = folder.join("config.json");
    let name = file.display();
    let spec: Spec = read_json(&file)?;
    let on_host = spec
        .root()
        .as_ref()
        .is_some_and(|root| root.path() == Path::new("/"));
    ensure!(
        on_host,
        "{name}: root.path is not \"/\", and {NO_CONTAINERS}"
    );
    let annotation = spec
        .annotations()
        .as_ref()
        .and_then(|all| all.get(SETTINGS_ANNOTATION));
    let (Some(settings), Some(process)) = (annotation, spec.process()) else {
        bail!(
            "{name}: it needs a process and the annotation {SETTINGS_ANNOTATION}; write it with `srt-runtime bundle`"
        );
    };
    let settings = Settings::parse(
        settings.as_bytes(),
        &format!("{name}: {SETTINGS_ANNOTATION}"),
    )?;
    let command: Vec<OsString> = process
        .args()
        .iter()
        .flatten()
        .map(OsString::from)
        .collect();
    ensure!(!command.is_empty(), "{name}: process.args is empty");

    let pairs = process
        .env()
        .iter()
        .flatten()
        .filter_map(|pair| pair.split_once('='));
    let mut environment: Vec<(OsString, OsString)> = pairs
        .map(|(name, value)| (name.into(), value.into()))
        .collect();
    // A bundle holds no secret, so the values to mask are our own.
    let secrets = settings.credentials.env_vars.iter();
    environment.extend(
        secrets.filter_map(|one| Some((one.name.as_str().into(), std::env::var_os(&one.name)?))),
    );

    let file = file.canonicalize()?;
    let cwd = process.cwd();
    std::env::set_current_dir(cwd).with_context(|| format!("cannot enter {}", cwd.display()))?;
    system.run(
        &mut RunOptions::unattended(settings, Some(file), environment, &command)?,
        &command,
    )
}

/// Tries a write that the default settings allow, and one that they refuse.
fn doctor(system: &System) -> Result<u8> {
    let outside = tempfile::tempdir()?;
    let script = r#": > "$TMPDIR/allowed" && ! (: > "$0/refused") 2> /dev/null"#;
    let command = [
        "/bin/sh".into(),
        "-c".into(),
        script.into(),
        outside.path().into(),
    ];
    let mut run_options = RunOptions::unattended(Settings::default(), None, Vec::new(), &command)?;
    let status = system.run(&mut run_options, &command)?;
    ensure!(
        status == 0,
        "Seatbelt does not enforce the file rules here: a trial ended with {status}"
    );
    println!("Seatbelt works: a sandbox started, and refused a write outside its rules.");
    Ok(0)
}
