//! Deciding what an undo restores, and what it leaves alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::changes::{Changes, Stage};
use super::journal::State;
use super::restore::Restorer;
use super::{History, Run, path_to};

const CHANGED: &str = "it has been changed since the run, or by someone else during it";

/// What [`History::undo`] is to do.
#[derive(Clone, Debug, Default)]
pub struct UndoOptions {
    /// Without it, the last run that changed something.
    pub run: Option<u64>,
    /// Only what is at or beneath this. A relative one starts at the workspace.
    pub path: Option<PathBuf>,
    /// Change nothing.
    pub dry_run: bool,
    /// Restore what someone else has changed too.
    pub force: bool,
}

/// What an undo has done, or would do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Undone {
    /// The run that was undone.
    pub run: Run,
    /// The undo's own run, unless it changed nothing.
    pub id: Option<u64>,
    /// The paths that are again as the run found them.
    pub restored: Vec<PathBuf>,
    /// Those of them that the run had made, and that are gone.
    pub removed: BTreeSet<PathBuf>,
    /// The paths that stay as they are, each with the reason.
    pub left: Vec<(PathBuf, String)>,
}

/// Each path to restore, with what bears it now.
pub(super) type Steps = BTreeMap<PathBuf, Option<State>>;

impl History {
    /// Puts back what a run has changed. That is itself a run, and can be undone.
    pub fn undo(&self, options: &UndoOptions) -> Result<Undone> {
        let lock = File::open(path_to(&self.folder))?;
        lock.lock().context("cannot wait for another undo")?;
        let mut run = self.run(options.run)?;
        // An undo that was cut short, or left paths alone, is taken up again.
        if let Some(target) = run.undoes.filter(|_| {
            options.run.is_none()
                && (run.status.is_none() || (options.force && run.status != Some(0)))
        }) {
            run = self.run(Some(target))?;
        }
        ensure!(!run.is_running, "run {} has not ended", run.id);
        let changes = self.changes(run.id)?;
        let within = self.within(options.path.as_deref());
        ensure!(
            options.path.is_none() || changes.paths.keys().any(|path| path.starts_with(&within)),
            "run {} has not changed {within:?}",
            run.id
        );
        let mut restorer = Restorer::new(self, &changes);
        if !options.dry_run {
            restorer.open_folders()?;
        }
        let opened = restorer
            .is_at_work()
            .then(|| self.changes_as(run.id, &|path| restorer.state(path)))
            .transpose()?;
        let changes = opened.as_ref().unwrap_or(&changes);
        let mut restorer = restorer.with(changes);
        let (steps, mut left) = self.plan(changes, &restorer, &within, options.force)?;
        if !options.dry_run {
            left.extend(restorer.restore(&steps));
        }
        let restored: Vec<_> = steps
            .into_keys()
            .filter(|path| !left.contains_key(path))
            .collect();
        let removed = restored
            .iter()
            .filter(|path| changes.paths[*path].before.is_none())
            .cloned()
            .collect();
        let id = restorer.finish(u8::from(!left.is_empty()))?;
        Ok(Undone {
            run,
            id,
            restored,
            removed,
            left: left.into_iter().collect(),
        })
    }

    /// What a `path` that the user names stands for. Its last part may be a symlink that a run made.
    pub(super) fn within(&self, path: Option<&Path>) -> PathBuf {
        let Some(path) = path.map(|path| self.workspace.join(path)) else {
            return "/".into();
        };
        let resolve = |path| config_translator::policy::files::resolve(path).path;
        path.parent()
            .zip(path.file_name())
            .map_or_else(|| resolve(&path), |(above, name)| resolve(above).join(name))
    }

    /// The paths that an interrupted undo of `run` was at work on, where nobody has been since.
    fn half_restored(&self, run: u64) -> Result<BTreeSet<PathBuf>> {
        let mut paths = BTreeSet::new();
        for id in self
            .ids()?
            .into_iter()
            .filter(|id| *id > run && self.ending(*id).is_none())
        {
            if self
                .header(id)?
                .is_some_and(|header| header.undoes == Some(run))
            {
                let begun = self
                    .changes(id)?
                    .paths
                    .into_iter()
                    .filter(|(path, change)| {
                        change.stage != Stage::Settled
                            && self
                                .state(path)
                                .is_ok_and(|now| change.is_as_left(now.as_ref()))
                    });
                paths.extend(begun.map(|(path, _)| path));
            }
        }
        Ok(paths)
    }

    /// Whether the git folder has a ref or an index that is newer than the run, and not as the run left or found it.
    fn has_later_refs(&self, changes: &Changes, folder: &Path) -> bool {
        let mut pending = Vec::from(
            ["refs", "worktrees", "HEAD", "index", "packed-refs"].map(|name| folder.join(name)),
        );
        while let Some(path) = pending.pop() {
            match self.state(&path) {
                Ok(Some(now)) if now.kind().is_dir() => {
                    pending.extend(self.list(&path).unwrap_or_default())
                }
                Ok(Some(now))
                    if changes
                        .paths
                        .get(&path)
                        .map_or(changes.is_later(&now), |change| {
                            !change.is_as_left(Some(&now))
                                && !self.is_as_before(changes, &path, Some(&now))
                        }) =>
                {
                    return true;
                }
                _ => {}
            }
        }
        false
    }

    fn plan(
        &self,
        changes: &Changes,
        restorer: &Restorer<'_>,
        within: &Path,
        force: bool,
    ) -> Result<(Steps, BTreeMap<PathBuf, String>)> {
        let (mut steps, mut left, half_restored) = (
            Steps::new(),
            BTreeMap::new(),
            self.half_restored(changes.run)?,
        );
        let is_folder =
            |state: &Option<State>| state.as_ref().is_some_and(|state| state.kind().is_dir());
        for (path, change) in &changes.paths {
            // A file needs the folders above it back.
            let is_above =
                within.starts_with(path) && is_folder(&change.before) && !is_folder(&change.after);
            if !(path.starts_with(within) || is_above)
                || !(change.is_change() || half_restored.contains(path))
            {
                continue;
            }
            let now = match restorer.state(path) {
                Ok(now) => now,
                Err(error) => {
                    left.insert(path.clone(), error.to_string());
                    continue;
                }
            };
            let is_own = change.is_as_left(now.as_ref()) || half_restored.contains(path);
            let id = |state: &Option<State>| {
                state
                    .as_ref()
                    .filter(|state| state.kind().is_file())
                    .map(|state| state.id)
            };
            if (!is_own || id(&now) == id(&change.before))
                && self.is_as_before(changes, path, now.as_ref())
            {
                continue;
            }
            let is_lost = |before: &State| {
                before.kind().is_file() && self.content(changes, before, true).is_none()
            };
            if !is_own && !force {
                left.insert(path.clone(), CHANGED.to_owned());
            } else if change.before.as_ref().is_some_and(is_lost) {
                left.insert(path.clone(), "its old content is no longer kept".to_owned());
            } else {
                steps.insert(path.clone(), now);
            }
        }
        // What someone has committed or staged since may need the run's objects.
        let mut in_use = BTreeMap::new();
        steps.retain(|path, _| {
            let store = path
                .ancestors()
                .find(|above| above.ends_with("objects") && above.iter().any(|name| name == ".git"))
                .and_then(Path::parent);
            changes.paths[path].before.is_some()
                || !store.is_some_and(|folder| {
                    *in_use
                        .entry(folder.to_owned())
                        .or_insert_with(|| self.has_later_refs(changes, folder))
                })
        });
        // A folder goes only if all in it does.
        for (path, now) in steps
            .clone()
            .iter()
            .rev()
            .filter(|(path, now)| is_folder(now) && !is_folder(&changes.paths[*path].before))
        {
            let stays =
                |name: &PathBuf| !steps.contains_key(name) || changes.paths[name].before.is_some();
            if now.is_some()
                && !force
                && self
                    .list(path)
                    .map_or(true, |names| names.iter().any(stays))
            {
                steps.remove(path);
                left.insert(
                    path.clone(),
                    "it holds files that are not the run's".to_owned(),
                );
            }
        }
        Ok((steps, left))
    }
}
