//! The settings that a tool works on.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use config_translator::policy::{Context, Policy};
use config_translator::settings::Settings;
use srt_workspace::sources::{self, find_settings, settings_path};
use srt_workspace::trust;

#[derive(Debug, clap::Args)]
pub struct Source {
    /// The settings file [default: the project's .srt-settings.json if you trust it, or ~/.srt-settings.json]
    #[arg(short, long, value_name = "FILE")]
    pub settings: Option<PathBuf>,
}

/// Settings as a run in the working directory would have them.
pub struct Loaded {
    /// With the presets expanded.
    pub settings: Settings,
    pub context: Context,
    pub policy: Policy,
}

impl Source {
    pub fn load(&self) -> Result<Loaded> {
        self.load_in(self.context()?)
    }

    pub fn load_in(&self, context: Context) -> Result<Loaded> {
        let settings = find_settings(self.settings.as_deref())?.settings.expanded();
        let policy = Policy::new(std::slice::from_ref(&settings), &context);
        let policy = policy.with_context(|| self.origin())?;
        for warning in policy.files.warnings() {
            eprintln!("srt-runtime: {warning}");
        }
        Ok(Loaded {
            settings,
            context,
            policy,
        })
    }

    pub fn context(&self) -> Result<Context> {
        let cwd = std::env::current_dir().context("cannot find the working directory")?;
        Ok(match self.projects() {
            Some(file) => {
                sources::context(file.parent().unwrap_or(&cwd).to_owned(), [file.clone()])
            }
            None => sources::context(cwd, settings_path(self.settings.as_deref())?),
        })
    }

    /// The project's file, if that is the one to go by.
    fn projects(&self) -> Option<PathBuf> {
        let file = trust::project_file(&std::env::current_dir().ok()?);
        file.filter(|file| self.settings.is_none() && trust::trusted(file).is_some())
    }

    /// The file to read, unless it is the default one and absent.
    pub fn file(&self) -> Option<PathBuf> {
        let default = || {
            settings_path(None)
                .ok()?
                .filter(|path| path.symlink_metadata().is_ok())
        };
        self.settings
            .clone()
            .or_else(|| self.projects())
            .or_else(default)
    }

    /// What errors call the settings.
    pub fn origin(&self) -> String {
        let file = self.file().map(|file| file.display().to_string());
        file.unwrap_or_else(|| "the default settings".to_owned())
    }
}
