//! `bundle`: the spec that `srt` would run, written down.

use std::ffi::OsString;
use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use config_translator::oci::{Planner, Workload, host_spec};
use config_translator::policy::environment::Surroundings;
use config_translator::policy::network::PROXY_ADDRESS;
use config_translator::policy::{PRIVATE_TEMP, Policy};
use config_translator::settings::PathEntry;

use super::source::{Loaded, Source};

#[derive(Debug, clap::Args)]
pub struct Bundle {
    #[command(flatten)]
    source: Source,
    /// The folder for config.json, which is replaced if it is there
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,
}

impl Bundle {
    pub fn run(self) -> Result<()> {
        let file = std::path::absolute(self.output.join("config.json"))?;
        let name = file.display();
        let Loaded {
            mut settings,
            mut context,
            policy,
        } = self.source.load()?;
        ensure!(
            !policy.network.holds_password(),
            "network.parentProxy: a bundle would store its password; give it in HTTPS_PROXY when you run the bundle"
        );
        fs::create_dir_all(&self.output)
            .with_context(|| format!("cannot make {}", self.output.display()))?;

        // Whoever changes either file chooses the rules of the next run.
        context.sources.push(file.clone());
        let files = settings.filesystem.get_or_insert_default();
        for source in context.sources.drain(..) {
            let path = text(source.into(), "a path")?;
            files.deny_write.push(PathEntry::literal(path));
        }
        // The project's caches are found, made and mounted when the bundle runs.
        context.caches = Default::default();
        // So are the programs that run it.
        context.programs.clear();
        let mut policy = Policy::new(std::slice::from_ref(&settings), &context)?;
        policy.files.expand_reads()?;

        let surroundings = Surroundings {
            temp: Some(Path::new(PRIVATE_TEMP)),
            // On macOS each run has a port of its own.
            proxy: cfg!(target_os = "linux").then_some(PROXY_ADDRESS),
            ..Surroundings::default()
        };
        let variables = policy.environment.apply(std::env::vars_os(), &surroundings);
        let pair = |(name, value): (OsString, OsString)| {
            let what = format!("the variable {}", name.display());
            text([name, value].join("=".as_ref()), &what)
        };
        let mount_plan =
            Planner::new(&policy.files, &context.cwd, None, true).stored(&policy.files);
        let workload = Workload {
            args: self.command,
            env: variables.into_iter().map(pair).collect::<Result<_>>()?,
            cwd: text(context.cwd.into(), "the working directory")?.into(),
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
        };
        let spec = host_spec(&settings, &policy, &mount_plan, workload, true)?;
        let json = serde_json::to_string_pretty(&spec)
            .with_context(|| format!("cannot put a path into {name}"))?;
        write_private(&file, &(json + "\n")).with_context(|| format!("cannot write {name}"))
    }
}

fn text(bytes: OsString, what: &str) -> Result<String> {
    bytes
        .into_string()
        .map_err(|_| anyhow!("{what} is not UTF-8, which a bundle cannot hold; use srt"))
}

/// The file holds the environment, so it is always a new one that only its owner can read.
fn write_private(file: &Path, content: &str) -> std::io::Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let mut options = OpenOptions::new();
    options.write(true).create_new(true).mode(0o600);
    options.open(file)?.write_all(content.as_bytes())
}
