//! `history`, `diff` and `undo`.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use srt_protocol::events::inert;
use srt_workspace::history::{self, Bounds, UndoOptions};

use super::source::Source;

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct History {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    prune: Option<Prune>,
}

#[derive(Debug, clap::Subcommand)]
enum Prune {
    /// Forget the runs that pass the settings' history.maxSize or maxAge
    Prune {
        #[command(flatten)]
        source: Source,
        /// Forget every run
        #[arg(long)]
        all: bool,
    },
}

/// Which changes a verb is about.
#[derive(Debug, clap::Args)]
struct Selection {
    /// A number from `history` [default: the last run that changed something]
    run: Option<PathBuf>,
    /// Only this file or folder
    path: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub struct Diff {
    #[command(flatten)]
    selection: Selection,
    /// Print only how many lines each file has gained and lost
    #[arg(long, conflicts_with = "json")]
    stat: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, clap::Args)]
pub struct Undo {
    #[command(flatten)]
    selection: Selection,
    /// Say what would be restored, and change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Restore what you or another run have changed too
    #[arg(short, long)]
    force: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn find() -> Result<Option<history::History>> {
    history::History::find(".".as_ref())
}

fn required() -> Result<history::History> {
    find()?.context("no run has been recorded here; start one with `srt --record`")
}

fn shown(path: &Path) -> String {
    inert(&path.to_string_lossy())
}

impl Selection {
    /// One word that is not a number is the path.
    fn parts(self) -> Result<(Option<u64>, Option<PathBuf>)> {
        let id = self
            .run
            .as_ref()
            .and_then(|word| word.to_str()?.parse().ok());
        ensure!(
            id.is_some() || self.path.is_none(),
            "name a run by its number; see `srt-runtime history`"
        );
        let path = if id.is_some() { self.path } else { self.run };
        Ok((id, path.map(std::path::absolute).transpose()?))
    }
}

impl History {
    pub fn run(self) -> Result<()> {
        let history = find()?;
        if let Some(Prune::Prune { source, all }) = self.prune {
            let bounds = if all {
                Bounds {
                    size: 0,
                    age: Duration::ZERO,
                }
            } else {
                (&source.load()?.settings.history).into()
            };
            let count = history.map_or(Ok(0), |history| history.prune(bounds, None))?;
            return super::print(format!("Runs forgotten: {count}\n"));
        }
        let runs = history.map_or(Ok(Vec::new()), |history| history.runs())?;
        let row = |run: &history::Run| {
            let when = humantime::format_rfc3339_seconds(
                SystemTime::UNIX_EPOCH + Duration::from_secs(run.started),
            );
            let status = run.status.map_or(
                if run.is_running { "running" } else { "killed" }.to_owned(),
                |status| status.to_string(),
            );
            [
                run.id.to_string(),
                when.to_string(),
                status,
                run.files.to_string(),
                inert(&format!("{:.100}", run.command)),
            ]
        };
        super::print(match self.json {
            true => serde_json::to_string_pretty(&runs)? + "\n",
            false => super::table(
                ["RUN", "STARTED", "STATUS", "FILES", "COMMAND"],
                runs.iter().map(row),
            ),
        })
    }
}

impl Diff {
    pub fn run(self) -> Result<()> {
        let (run, path) = self.selection.parts()?;
        let diff = required()?.diff(run, path.as_deref())?;
        for file in diff.files.iter().filter(|file| file.is_stale) {
            eprintln!(
                "srt-runtime: {} has been changed since the run, and is shown as it is now",
                shown(&file.path)
            );
        }
        if self.json {
            let entry = |file: &history::FileDiff| {
                json!({
                    "path": file.path.to_string_lossy(), "change": file.kind, "binary": file.is_binary, "added": file.added, "removed": file.removed,
                    "patch": String::from_utf8_lossy(&file.patch),
                })
            };
            return super::print(format!(
                "{:#}\n",
                json!({"run": diff.run, "files": Vec::from_iter(diff.files.iter().map(entry))})
            ));
        }
        if self.stat {
            let row = |file: &history::FileDiff| {
                [
                    shown(&file.path),
                    format!("{:?}", file.kind).to_lowercase(),
                    if file.is_binary {
                        "binary".to_owned()
                    } else {
                        format!("+{} -{}", file.added, file.removed)
                    },
                ]
            };
            return super::print(super::table(
                ["FILE", "CHANGE", "LINES"],
                diff.files.iter().map(row),
            ));
        }
        page(&diff.patch())
    }
}

/// Prints a patch. On a terminal it is coloured and paged, and what a workload wrote stays text.
pub(super) fn page(patch: &[u8]) -> Result<()> {
    if !std::io::stdout().is_terminal() || patch.is_empty() {
        return super::print(patch);
    }
    let is_coloured = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let paint = |line: &str| {
        let colours = [
            ("diff ", "1"),
            ("--- ", "1"),
            ("+++ ", "1"),
            ("@@", "36"),
            ("+", "32"),
            ("-", "31"),
        ];
        let text = Vec::from_iter(line.split('\t').map(inert)).join("\t");
        match colours
            .iter()
            .find(|(start, _)| is_coloured && line.starts_with(start))
        {
            Some((_, colour)) => format!("\x1b[{colour}m{text}\x1b[0m\n"),
            None => text + "\n",
        }
    };
    let text = String::from_iter(String::from_utf8_lossy(patch).lines().map(paint));
    let mut pager = match std::env::var_os("PAGER").filter(|pager| !pager.is_empty()) {
        Some(line) => {
            let mut shell = Command::new("sh");
            shell.arg("-c").arg(line);
            shell
        }
        None => Command::new("less"),
    };
    pager
        .env("LESS", std::env::var_os("LESS").unwrap_or("FRX".into()))
        .stdin(Stdio::piped());
    let Ok(mut pager) = pager.spawn() else {
        return super::print(text);
    };
    // The reader may leave before the end.
    let _ = pager
        .stdin
        .take()
        .map(|mut input| input.write_all(text.as_bytes()));
    Ok(pager.wait().map(drop)?)
}

impl Undo {
    pub fn run(self) -> Result<ExitCode> {
        let ((run, path), history) = (self.selection.parts()?, required()?);
        let undone = history.undo(&UndoOptions {
            run,
            path,
            dry_run: self.dry_run,
            force: self.force,
        })?;
        let near = |path: &Path| {
            path.strip_prefix(history.workspace())
                .unwrap_or(path)
                .to_string_lossy()
                .into_owned()
        };
        let (id, count) = (undone.run.id, undone.restored.len());
        if self.json {
            let left = Vec::from_iter(
                undone
                    .left
                    .iter()
                    .map(|(path, reason)| json!({"path": near(path), "reason": reason})),
            );
            super::print(format!(
                "{:#}\n",
                json!({"run": undone.run, "id": undone.id, "restored": Vec::from_iter(undone.restored.iter().map(|path| near(path))), "left": left})
            ))?;
        } else {
            let listed = undone
                .restored
                .iter()
                .take(if self.dry_run { count } else { 20 });
            let (verb, removal) = if self.dry_run {
                ("would restore", "would remove")
            } else {
                ("restored", "removed")
            };
            super::print(String::from_iter(listed.map(|path| {
                format!(
                    "{} {}\n",
                    if undone.removed.contains(path) {
                        removal
                    } else {
                        verb
                    },
                    inert(&near(path))
                )
            })))?;
            undone.left.iter().for_each(|(path, reason)| {
                eprintln!("left alone {}: {reason}", inert(&near(path)))
            });
            eprintln!(
                "Run {id}, {}: {verb} {count}, left alone {}.",
                inert(&format!("{:.60}", undone.run.command)),
                undone.left.len()
            );
            if srt_workspace::held::Store::find(".".as_ref()).is_ok_and(|store| store.is_some()) {
                eprintln!(
                    "Held changes are not undone. To drop those too: srt-runtime held discard"
                );
            }
            if !undone.left.is_empty() && !self.force {
                eprintln!("To restore those too: srt-runtime undo --force {id}");
            }
        }
        Ok(ExitCode::from(u8::from(!undone.left.is_empty())))
    }
}
