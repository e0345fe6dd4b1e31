//! The protected files that a project's sandboxes have made, which a later one may remove.
//!
//! Each run has a file of `INODE-BIRTH` lines in `made/`, whose own mtime is the end of that run.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Result;

use super::Store;
use crate::history::State;

const FOLDER: &str = "made";
/// Past this many, the oldest run's files count as the user's.
const MAX_RUNS: usize = 256;

pub struct Made {
    store: Store,
    own: Option<File>,
    /// The end of the run that made each file, in nanoseconds.
    earlier: HashMap<String, i64>,
    /// The runs that are in `earlier`, with their ends.
    read: HashMap<PathBuf, i64>,
}

impl Made {
    pub fn new(store: Store) -> Self {
        Self {
            store,
            own: None,
            earlier: HashMap::new(),
            read: HashMap::new(),
        }
    }

    /// Oldest first.
    fn runs(&self) -> Vec<(i64, PathBuf)> {
        let entries = fs::read_dir(self.store.folder.0.join(FOLDER))
            .into_iter()
            .flatten()
            .flatten();
        let ended = |entry: fs::DirEntry| {
            let status = entry.metadata().ok()?;
            Some((
                status
                    .mtime()
                    .saturating_mul(1_000_000_000)
                    .saturating_add(status.mtime_nsec()),
                entry.path(),
            ))
        };
        let mut runs = Vec::from_iter(entries.filter_map(ended));
        runs.sort();
        runs
    }

    pub fn note(&mut self, state: &State) -> Result<()> {
        let file = match &mut self.own {
            Some(file) => file,
            None => {
                let folder = self.store.make()?.join(FOLDER);
                fs::create_dir_all(&folder)?;
                self.runs()
                    .iter()
                    .rev()
                    .skip(MAX_RUNS - 1)
                    .try_for_each(|(_, run)| fs::remove_file(run))?;
                let name = format!(
                    "{}-{}",
                    SystemTime::UNIX_EPOCH.elapsed()?.as_nanos(),
                    std::process::id()
                );
                self.own.insert(File::create_new(folder.join(name))?)
            }
        };
        Ok(file.write_all(format!("{}\n", state.id).as_bytes())?)
    }

    /// Notes the end of this run.
    pub fn close(&mut self) {
        self.own
            .take()
            .inspect(|file| _ = file.set_modified(SystemTime::now()));
    }

    /// Whether a run made this, and nobody has written to it since that run ended.
    pub fn has(&mut self, state: &State) -> bool {
        for (end, run) in self.runs() {
            if self.read.insert(run.clone(), end) != Some(end) {
                self.earlier.extend(
                    fs::read_to_string(run)
                        .unwrap_or_default()
                        .lines()
                        .map(|id| (id.to_owned(), end)),
                );
            }
        }
        self.earlier
            .get(&state.id.to_string())
            .is_some_and(|end| state.kind().is_dir() || state.mtime <= *end)
    }
}
