//! `init`: a commented starting file for the project in the working directory.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::cli::template::starting_file;
use srt_workspace::trust;

#[derive(Debug, clap::Args)]
pub struct Init {
    /// The file to write, which must not exist
    #[arg(short, long, value_name = "FILE", default_value = ".srt-settings.json")]
    output: PathBuf,
}

impl Init {
    pub fn run(self) -> Result<()> {
        let name = self.output.display();
        let created = OpenOptions::new()
            .write(true)
            .create_new(true)
            .open(&self.output);
        if created
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
        {
            bail!("{name} exists already; edit it, or name another file with --output");
        }
        let text = starting_file(Path::new("."));
        created
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write {name}"))?;
        let file = self.output.canonicalize()?;
        let is_projects = file.parent().and_then(trust::project_file).as_ref() == Some(&file);
        let is_trusted = is_projects
            && trust::trust(&file, text.as_bytes())
                .inspect_err(|error| eprintln!("srt-runtime: {error:#}"))
                .is_ok();
        let flag = if is_trusted {
            String::new()
        } else {
            format!(" --settings {name}")
        };
        eprintln!("Wrote {name}. Run a command under it with: srt{flag} COMMAND");
        Ok(())
    }
}
