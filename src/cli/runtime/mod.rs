//! The `srt-runtime` command: the tools for writing a policy, and the verbs of an OCI runtime.

mod approve;
mod bundle;
mod cache;
mod check;
mod grants;
#[cfg(target_os = "linux")]
mod held;
#[cfg(target_os = "linux")]
mod history;
mod init;
mod learn;
mod manual;
mod question;
mod running;
mod source;
mod trust;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{ArgAction, Parser, Subcommand};
use config_translator::seatbelt::{self, FOLDER_PREFIX, Run};
use source::Source;
#[cfg(not(target_os = "linux"))]
use srt_sandbox::macos::verbs as runc;

#[cfg(target_os = "linux")]
use super::runc;

/// Engines read this, so it has the shape of runc's.
const VERSION: &str = concat!("version ", env!("CARGO_PKG_VERSION"), "\nspec: 1.2.1");
/// `explain` keeps 1 for a denial.
const FAILED: u8 = 2;

/// Write and check sandbox settings, and run containers under them
#[derive(Debug, Parser)]
#[command(name = "srt-runtime", version = VERSION, disable_version_flag = true)]
struct Cli {
    /// Print the version
    #[arg(short = 'v', short_alias = 'V', long, action = ArgAction::Version)]
    version: (),
    #[command(flatten)]
    globals: runc::Globals,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    #[command(flatten)]
    Tool(Tool),
    #[command(flatten)]
    Container(Box<runc::Verb>),
}

#[derive(Debug, Subcommand)]
enum Tool {
    /// Write a starting settings file for the project in the working directory
    Init(init::Init),
    /// Check the settings, and print them with presets expanded and paths resolved
    Check(Source),
    /// Say whether an act is allowed and by which rule; exit 0 if it is, 1 if not
    Explain(question::Explain),
    /// Print the settings with the additions that a log's refusals call for
    Learn(learn::Learn),
    /// Let `srt` use the project's .srt-settings.json, as it is now
    Trust(trust::Trust),
    /// List the sandboxes that run
    Sandboxes(running::List),
    /// Widen a running sandbox
    Allow(grants::Allow),
    /// Narrow a running sandbox
    Revoke(grants::Change),
    /// Answer a running sandbox's questions as they come
    Approve(approve::Approve),
    /// List the recorded runs of this workspace
    #[cfg(target_os = "linux")]
    History(history::History),
    /// Show what a recorded run has changed
    #[cfg(target_os = "linux")]
    Diff(history::Diff),
    /// Put back what a recorded run has changed; exit 1 if something is left alone
    #[cfg(target_os = "linux")]
    Undo(history::Undo),
    /// List, show, accept or discard the changes to protected files that were kept from the host
    #[cfg(target_os = "linux")]
    Held(held::Held),
    /// List or clear the caches that presets keep for each project
    Cache(cache::Cache),
    /// Write an OCI bundle that runs a command on this host under the settings
    Bundle(bundle::Bundle),
    /// Print the Seatbelt profile that macOS would enforce
    Seatbelt(Source),
    /// Print the JSON Schema of the settings, for an editor
    Schema,
    /// Print completions for a shell
    Completions(manual::Completions),
    /// Write the manual pages
    Man(manual::Man),
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    match cli.command {
        Command::Container(verb) => runc::run(cli.globals, *verb),
        Command::Tool(tool) => tool.run(cli.globals.root()).unwrap_or_else(|error| {
            eprintln!("srt-runtime: {error:#}");
            ExitCode::from(FAILED)
        }),
    }
}

impl Tool {
    /// `root` is the state folder, if it is not the usual one.
    fn run(self, root: Option<&std::path::Path>) -> Result<ExitCode> {
        match self {
            Self::Explain(explain) => return explain.run(),
            Self::Init(init) => init.run(),
            Self::Check(source) => check::run(&source),
            Self::Learn(learn) => learn.run(),
            Self::Trust(trust) => trust.run(),
            Self::Sandboxes(list) => list.run(root),
            Self::Allow(allow) => allow.run(root),
            Self::Revoke(change) => change.revoke(root),
            Self::Approve(approve) => approve.run(root),
            #[cfg(target_os = "linux")]
            Self::History(history) => history.run(),
            #[cfg(target_os = "linux")]
            Self::Diff(diff) => diff.run(),
            #[cfg(target_os = "linux")]
            Self::Undo(undo) => return undo.run(),
            #[cfg(target_os = "linux")]
            Self::Held(held) => held.run(),
            Self::Cache(cache) => cache.run(),
            Self::Bundle(bundle) => bundle.run(),
            Self::Seatbelt(source) => print_profile(&source),
            Self::Schema => print(format!("{:#}\n", config_translator::settings::schema())),
            Self::Completions(completions) => completions.run(),
            Self::Man(man) => man.run(),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}

/// A real run has a tag, a port and a folder of its own.
fn print_profile(source: &Source) -> Result<()> {
    let mut run = Run {
        tag: "srt".to_owned(),
        proxy_port: config_translator::policy::network::PROXY_ADDRESS.port(),
        folder: format!("/private/tmp/{FOLDER_PREFIX}example").into(),
        terminals: Vec::new(),
        hidden: Vec::new(),
    };
    let mut context = run.place(source.context()?);
    context.caches.by_variables = true;
    srt_workspace::Provision::without_guard(&mut context);
    let loaded = source.load_in(context)?;
    for file in &loaded.settings.credentials.files {
        let masked = file.mode == config_translator::settings::CredentialMode::Mask;
        let path = loaded.context.anchor(&file.path).filter(|_| masked);
        run.hidden
            .extend(path.map(|(start, rest)| start.join(rest)));
    }
    print(seatbelt::profile(&loaded.settings, &loaded.policy.files, &run)?.to_string())
}

/// Lines of columns that are padded to one width each.
pub(super) fn table<const N: usize>(
    head: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows = Vec::from_iter([head.map(str::to_owned)].into_iter().chain(rows));
    let widths: [_; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = Vec::from_iter(
            row.iter()
                .zip(widths)
                .map(|(cell, width)| format!("{cell:width$}")),
        );
        cells.join("   ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// A reader that stops early, as `head` does, is no failure.
fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout();
    match stdout
        .write_all(text.as_ref())
        .and_then(|()| stdout.flush())
    {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the output"),
    }
}
