//! The projects' settings files that the user has read and trusts.
//!
//! The record of one is a copy of it, in a folder that no sandbox may write. A run goes by that copy,
//! and only while the file is the same.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use config_translator::settings::{DEFAULT_FILE, read_file};

const FORMAT: &[u8] = b"srt-runtime trust 1\n";

/// The nearest settings file at or above `folder`, but for the home folder's own.
pub fn project_file(folder: &Path) -> Option<PathBuf> {
    let home = std::env::home_dir().map(|home| home.canonicalize().unwrap_or(home));
    let folders = folder
        .ancestors()
        .take_while(|folder| Some(*folder) != home.as_deref());
    folders
        .map(|folder| folder.join(DEFAULT_FILE))
        .find(|file| file.is_file())
}

fn record_of(file: &Path) -> Result<PathBuf> {
    let [own, _] = crate::sources::node_folders();
    let folder = own.context("trust is kept under your home folder, and HOME is not set")?;
    Ok(folder
        .join("trusted")
        .join(crate::store::name(file.parent().unwrap_or(file))))
}

fn record(file: &Path, content: &[u8]) -> Vec<u8> {
    [FORMAT, file.as_os_str().as_bytes(), b"\0", content].concat()
}

/// The content of `file`, if that is what the user trusts.
pub fn trusted(file: &Path) -> Option<Vec<u8>> {
    let kept = fs::read(record_of(file).ok()?).ok()?;
    read_file(file)
        .ok()
        .filter(|content| kept == record(file, content))
}

/// Trusts `file` for as long as it holds `content`.
pub fn trust(file: &Path, content: &[u8]) -> Result<()> {
    let path = record_of(file)?;
    let write = || {
        DirBuilder::new()
            .mode(0o700)
            .recursive(true)
            .create(path.parent().unwrap_or(&path))?;
        fs::write(&path, record(file, content))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn distrust(file: &Path) -> Result<()> {
    match fs::remove_file(record_of(file)?) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.context("cannot remove the record"),
    }
}
