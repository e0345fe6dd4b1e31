//! Settings as the library's users hold them. The keys are the promise, not the types behind them.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use config_translator::settings::Settings as Keys;

use super::Error;

/// What a sandbox's commands may read, write and reach, in the format of the settings file.
///
/// Parse them from JSON text, and display them to get that text back. The default allows no
/// network, and writing only to a private temporary folder.
#[derive(Clone, Default)]
pub struct Settings {
    pub(super) keys: Keys,
    pub(super) file: Option<PathBuf>,
}

impl Settings {
    pub(super) fn new(keys: Keys) -> Self {
        Self { keys, file: None }
    }

    /// Reads a settings file, which the sandbox's commands then cannot change.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let found = srt_workspace::sources::find_settings(Some(path.as_ref()));
        let found = found.map_err(|error| Error::settings(format_args!("{error:#}")))?;
        Ok(Self {
            keys: found.settings,
            file: found.file,
        })
    }
}

impl FromStr for Settings {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self, Error> {
        let keys = Keys::parse(json.as_bytes(), "settings");
        keys.map(Self::new).map_err(Error::settings)
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        serde_json::to_value(&self.keys)
            .map_err(|_| fmt::Error)?
            .fmt(f)
    }
}

/// The keys are left out, since they may hold a proxy's password.
impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("file", &self.file)
            .finish_non_exhaustive()
    }
}
