//! What a run has changed, as a patch in git's format.

use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use similar::{ChangeTag, TextDiff};

use super::changes::Changes;
use super::journal::State;
use super::{History, Run};

/// A longer file is named, as a binary one is.
const MAX_TEXT: u64 = 64 << 20;

/// What one run has changed, outside git's own folders.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Diff {
    /// The run.
    pub run: Run,
    /// In the order of their paths.
    pub files: Vec<FileDiff>,
}

/// What has become of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

/// One changed file or symlink.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FileDiff {
    /// From the workspace, or absolute if it is outside.
    pub path: PathBuf,
    /// What has become of it.
    pub kind: ChangeKind,
    /// It is not text, or has more than 64 MiB.
    pub is_binary: bool,
    /// It has been changed since, and what the run left is no longer kept. It is shown as it is now.
    pub is_stale: bool,
    /// How many lines are new.
    pub added: usize,
    /// How many are gone.
    pub removed: usize,
    /// Its part of the patch. A binary file has none.
    pub patch: Vec<u8>,
}

/// A file's mode as git has it, and its text unless it is binary.
type Side = (u32, Option<Vec<u8>>);

impl History {
    /// What `run`, or else the last one that changed something, has changed at or beneath `path`.
    pub fn diff(&self, run: Option<u64>, path: Option<&Path>) -> Result<Diff> {
        let (run, within) = (self.run(run)?, self.within(path));
        let (changes, mut files) = (self.changes(run.id)?, Vec::new());
        for (path, change) in changes
            .paths
            .iter()
            .filter(|(path, change)| path.starts_with(&within) && change.is_change())
        {
            let shown = path.strip_prefix(&self.workspace).unwrap_or(path);
            if shown.iter().any(|name| name == ".git") {
                continue;
            }
            let [before, after] = [&change.before, &change.after].map(|state| {
                state
                    .as_ref()
                    .filter(|state| state.kind().is_file() || state.kind().is_symlink())
            });
            let old = before.map(|state| {
                self.side(&changes, state, true)
                    .unwrap_or((0o100_644, None))
            });
            let left = after.map(|state| self.side(&changes, state, false));
            let is_stale = left == Some(None);
            let new = left.and_then(|left| left.or_else(|| self.present(path)));
            let is_same = old == new
                && old.as_ref().is_none_or(|(_, text)| {
                    text.is_some() || self.is_as_before(&changes, path, after)
                });
            if !is_same {
                files.push(FileDiff {
                    is_stale,
                    ..FileDiff::new(shown, old, new)?
                });
            }
        }
        Ok(Diff { run, files })
    }

    fn side(&self, changes: &Changes, state: &State, is_before: bool) -> Option<Side> {
        side(state, || self.content(changes, state, is_before))
    }

    fn present(&self, path: &Path) -> Option<Side> {
        let state = self
            .state(path)
            .ok()?
            .filter(|state| state.kind().is_file())?;
        side(&state, || {
            super::recorder::open_held(
                &super::reach(&self.root, path, super::HANDLE).ok()?,
                rustix::fs::OFlags::RDONLY,
            )
            .ok()
        })
    }
}

fn side(state: &State, open: impl FnOnce() -> Option<std::fs::File>) -> Option<Side> {
    if let Some(target) = &state.target {
        return Some((0o120_000, Some(target.0.as_os_str().as_bytes().to_vec())));
    }
    let (mut file, mut text) = (open()?, Vec::new());
    // git looks at as much.
    (&file).take(8000).read_to_end(&mut text).ok()?;
    let is_text =
        state.size <= MAX_TEXT && !text.contains(&0) && file.read_to_end(&mut text).is_ok();
    Some((
        if state.mode & 0o100 == 0 {
            0o100_644
        } else {
            0o100_755
        },
        is_text.then_some(text),
    ))
}

/// A name as git writes it.
fn quoted(prefix: &str, path: &Path) -> String {
    let bytes = path
        .strip_prefix("/")
        .unwrap_or(path)
        .as_os_str()
        .as_bytes();
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    let text: String = bytes.iter().map(escape).collect();
    if text.len() == bytes.len() {
        format!("{prefix}{text}")
    } else {
        format!("\"{prefix}{text}\"")
    }
}

impl FileDiff {
    pub(crate) fn new(path: &Path, old: Option<Side>, new: Option<Side>) -> Result<Self> {
        let kind = match (&old, &new) {
            (None, _) => ChangeKind::Added,
            (_, None) => ChangeKind::Deleted,
            _ => ChangeKind::Modified,
        };
        let is_binary = old.iter().chain(&new).any(|(_, text)| text.is_none());
        let mut diff = Self {
            path: path.to_owned(),
            kind,
            is_binary,
            is_stale: false,
            added: 0,
            removed: 0,
            patch: Vec::new(),
        };
        match (&old, &new) {
            _ if is_binary => {}
            // To git, a symlink in a file's place is a removal and an addition.
            (Some((a, _)), Some((b, _))) if a >> 12 != b >> 12 => {
                diff.write(old.as_ref(), None)?;
                diff.write(None, new.as_ref())?;
            }
            _ => diff.write(old.as_ref(), new.as_ref())?,
        }
        Ok(diff)
    }

    fn write(&mut self, old: Option<&Side>, new: Option<&Side>) -> Result<()> {
        let (a, b, patch) = (
            quoted("a/", &self.path),
            quoted("b/", &self.path),
            &mut self.patch,
        );
        writeln!(patch, "diff --git {a} {b}")?;
        match (old, new) {
            (None, Some((mode, _))) => writeln!(patch, "new file mode {mode:o}")?,
            (Some((mode, _)), None) => writeln!(patch, "deleted file mode {mode:o}")?,
            (Some((from, _)), Some((to, _))) if from != to => {
                writeln!(patch, "old mode {from:o}\nnew mode {to:o}")?
            }
            _ => {}
        }
        // A lone carriage return ends no line.
        let [before, after] = [old, new].map(|side| {
            Vec::from_iter(
                side.and_then(|(_, text)| text.as_deref())
                    .unwrap_or_default()
                    .split_inclusive(|byte| *byte == b'\n'),
            )
        });
        if before == after {
            return Ok(());
        }
        for (sign, side, name) in [("---", old, a), ("+++", new, b)] {
            let name = side.map_or("/dev/null", |_| &name);
            writeln!(
                patch,
                "{sign} {name}{}",
                if name.contains(' ') { "\t" } else { "" }
            )?;
        }
        let lines = TextDiff::configure()
            .timeout(Duration::from_secs(2))
            .diff_slices(&before, &after);
        for hunk in lines.unified_diff().iter_hunks() {
            writeln!(patch, "{}", hunk.header())?;
            for line in hunk.iter_changes() {
                self.added += usize::from(line.tag() == ChangeTag::Insert);
                self.removed += usize::from(line.tag() == ChangeTag::Delete);
                write!(patch, "{}", line.tag())?;
                patch.extend(line.value());
                if !line.value().ends_with(b"\n") {
                    patch.extend(b"\n\\ No newline at end of file\n");
                }
            }
        }
        Ok(())
    }
}

impl Diff {
    /// The patch, for `git apply` in the workspace. Lines at its top, which git passes over, name the
    /// binary files and those outside the workspace. If all are outside, their paths start at `/`.
    pub fn patch(&self) -> Vec<u8> {
        let has_inner = self.files.iter().any(|file| file.path.is_relative());
        let (named, shown): (Vec<_>, Vec<_>) = self
            .files
            .iter()
            .partition(|file| file.is_binary || (has_inner && file.path.is_absolute()));
        let name = |file: &&FileDiff| match file.is_binary {
            true => format!(
                "Binary files {} and {} differ\n",
                quoted("a/", &file.path),
                quoted("b/", &file.path)
            ),
            false => format!(
                "Changed outside the workspace: {}\n",
                quoted("/", &file.path)
            ),
        };
        let names = named.iter().map(name).flat_map(String::into_bytes);
        names
            .chain(shown.iter().flat_map(|file| file.patch.iter().copied()))
            .collect()
    }
}
