//! Saying what an agent's run has changed.

use std::path::Path;

use anyhow::Result;
use srt_protocol::events::inert;
use srt_workspace::history::History;

const MAX_NAMED: usize = 5;

/// The newest run in the project's record, or 0.
pub fn last_run(project: &Path) -> u64 {
    let history = History::find(project).ok().flatten();
    let runs = history.and_then(|history| history.runs().ok());
    runs.iter().flatten().map(|run| run.id).max().unwrap_or(0)
}

pub fn tell(project: &Path, last_run: u64) -> Result<()> {
    let Some(history) = History::find(project)? else {
        return Ok(());
    };
    let Some(run) = history
        .runs()?
        .into_iter()
        .filter(|run| run.id > last_run)
        .min_by_key(|run| run.id)
    else {
        return Ok(());
    };
    let files = if run.files == 0 {
        Vec::new()
    } else {
        history.diff(Some(run.id), None)?.files
    };
    let mut names = Vec::from_iter(
        files
            .iter()
            .filter(|file| !file.path.starts_with(".git"))
            .map(|file| inert(&format!("{:.100}", file.path.display().to_string()))),
    );
    let more = names.split_off(names.len().min(MAX_NAMED)).len();
    names.extend((more > 0).then(|| format!("and {more} more")));
    match (run.files, run.id) {
        (0, _) => eprintln!("srt: no file has changed"),
        (_, id) if names.is_empty() => eprintln!(
            "srt: only git's own files have changed; `srt-runtime undo {id}` takes that back"
        ),
        (_, id) => eprintln!(
            "srt: changed: {}; see `srt-runtime diff {id}`, and take it back with `srt-runtime undo {id}`",
            names.join(", ")
        ),
    }
    Ok(())
}
