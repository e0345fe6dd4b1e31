//! `held`: the changes to protected files that this project's sandboxes see and the host does not.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use srt_protocol::events::inert;
use srt_workspace::held::{Change, Store};

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Held {
    /// Print a JSON list, with the keys path and change
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// List the held files (the default)
    List,
    /// Print the changes as a patch
    Show(Selection),
    /// Make the changes on the host, where they can run code as you
    Accept(Selection),
    /// Drop the changes, so that sandboxes see the host's files again
    Discard(Selection),
}

#[derive(Debug, clap::Args)]
struct Selection {
    /// Only these files or folders
    paths: Vec<PathBuf>,
}

impl Held {
    pub fn run(self) -> Result<()> {
        let action = self.action.unwrap_or(Action::List);
        let paths = match &action {
            Action::List => &[],
            Action::Show(selection) | Action::Accept(selection) | Action::Discard(selection) => {
                &selection.paths[..]
            }
        };
        let paths = paths.iter().map(|path| {
            let path = std::path::absolute(path)?;
            // The last name may be a symlink that is itself held.
            let resolved = path.parent().zip(path.file_name()).map(|(folder, name)| {
                config_translator::policy::files::resolve(folder)
                    .path
                    .join(name)
            });
            Ok(resolved.unwrap_or_else(|| config_translator::policy::files::resolve(&path).path))
        });
        let paths = paths.collect::<Result<Vec<_>>>()?;
        let store = Store::find(".".as_ref())?;
        let mut held = store
            .as_ref()
            .map(|store| store.open(Duration::from_secs(30)))
            .transpose()?;
        let mut changes = Vec::new();
        if let Some(held) = &mut held {
            held.follow_known();
            if matches!(action, Action::Discard(_)) {
                held.forget_oversized(&paths);
            }
            held.save()?;
            changes = held.changes(&paths)?;
        }
        for path in &paths {
            ensure!(
                changes.iter().any(|change| change.path.starts_with(path)),
                "nothing is held at {path:?}; `srt-runtime held` lists what is"
            );
        }
        let relative = |change: &Change| {
            store
                .iter()
                .find_map(|store| change.path.strip_prefix(store.workspace()).ok())
                .unwrap_or(&change.path)
                .to_owned()
        };
        let kind = |change: &Change| format!("{:?}", change.kind()).to_lowercase();
        if self.json {
            let object = |change| json!({"path": relative(change).to_string_lossy(), "change": kind(change)});
            return super::print(format!(
                "{:#}\n",
                serde_json::Value::from_iter(changes.iter().map(object))
            ));
        }
        let Some(mut held) = held.filter(|_| !changes.is_empty()) else {
            eprintln!("Nothing is held.");
            return Ok(());
        };
        let table = super::table(
            ["FILE", "CHANGE"],
            changes
                .iter()
                .map(|change| [inert(&relative(change).to_string_lossy()), kind(change)]),
        );
        let done = match action {
            Action::List => return super::print(table),
            Action::Show(_) => {
                let patches = changes
                    .iter()
                    .map(|change| change.patch(&relative(change)))
                    .collect::<Result<Vec<_>>>()?;
                held.note_seen(&changes, paths.is_empty())?;
                // A pager may stay open for long.
                drop(held);
                return super::history::page(&patches.concat());
            }
            Action::Accept(_) => held.accept(&changes),
            Action::Discard(_) => held.discard(&changes),
        };
        held.follow_known();
        held.tidy();
        if done.is_ok() && held.changes(&[]).is_ok_and(|left| left.is_empty()) {
            held.forget_seen();
        }
        held.save()?;
        done.and_then(|()| super::print(table))
    }
}
