//! `trust`: letting `srt` go by a project's own settings file.

use std::io::IsTerminal;

use anyhow::{Context, Result, ensure};
use config_translator::settings::{DEFAULT_FILE, Settings, read_file};
use srt_protocol::events::printable;
use srt_workspace::trust;

#[derive(Debug, clap::Args)]
pub struct Trust {
    /// Do not ask at a terminal
    #[arg(short, long)]
    yes: bool,
    /// Take the trust back
    #[arg(long, conflicts_with = "yes")]
    revoke: bool,
}

impl Trust {
    pub fn run(self) -> Result<()> {
        let cwd = std::env::current_dir().context("cannot find the working directory")?;
        let file = trust::project_file(&cwd).with_context(|| {
            format!("the project has no {DEFAULT_FILE}; `srt-runtime init` writes one")
        })?;
        if self.revoke {
            return trust::distrust(&file);
        }
        let name = printable(&file.to_string_lossy());
        let content = read_file(&file).with_context(|| format!("cannot read {name}"))?;
        // As it is read, since a comment or an escape could make the text look like something else.
        let shown = serde_json::to_string_pretty(&Settings::parse(&content, &name)?.expanded())?;
        super::print(format!(
            "{name} says:\n{}",
            String::from_iter(shown.lines().map(|line| printable(line) + "\n"))
        ))?;
        if !self.yes && std::io::stdin().is_terminal() {
            eprint!("Trust it? [y/N] ");
            let answer = std::io::stdin()
                .lines()
                .next()
                .transpose()?
                .unwrap_or_default();
            ensure!(
                ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
                "{name} stays as it was"
            );
        }
        trust::trust(&file, &content)?;
        eprintln!("srt now uses it in this project, for as long as it stays the same.");
        Ok(())
    }
}
