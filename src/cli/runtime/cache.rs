//! `cache`: showing and clearing the caches that projects have of their own.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use config_translator::policy::files::resolve;
use serde_json::json;
use srt_protocol::events::printable;
use srt_workspace::Project;

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Cache {
    #[command(flatten)]
    listing: Listing,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Debug, clap::Args)]
struct Listing {
    /// Print a JSON list, with the keys project, store and bytes
    #[arg(long)]
    json: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// List each project that has caches, with their size (the default)
    List(Listing),
    /// Remove a project's caches
    Clear {
        /// The project's folder, which need not exist any more [default: the working directory]
        #[arg(value_name = "DIR")]
        project: Option<PathBuf>,
        /// Remove those of every project
        #[arg(long, conflicts_with = "project")]
        all: bool,
    },
}

impl Cache {
    pub fn run(self) -> Result<()> {
        let projects = Project::all()?;
        match self.action.unwrap_or(Action::List(self.listing)) {
            Action::List(listing) => listing.print(&projects),
            Action::Clear { all: true, .. } => projects.iter().try_for_each(Project::clear),
            Action::Clear { project, .. } => clear(&projects, project.as_deref()),
        }
    }
}

fn clear(projects: &[Project], named: Option<&Path>) -> Result<()> {
    let folder = std::path::absolute(named.unwrap_or(Path::new(".")));
    let folder = resolve(&folder.context("cannot find the project's folder")?).path;
    let own: Vec<_> = projects.iter().filter(|one| one.is_of(&folder)).collect();
    ensure!(
        !own.is_empty() || folder.is_dir(),
        "{folder:?} is no folder, and has no caches; `srt-runtime cache` lists the projects"
    );
    if own.is_empty() {
        eprintln!("srt-runtime: {folder:?} has no caches");
    }
    own.into_iter().try_for_each(Project::clear)
}

impl Listing {
    fn print(&self, projects: &[Project]) -> Result<()> {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let rows = projects.iter().map(|project| {
            let workspace = project.workspace().as_deref().map(text);
            (workspace, text(&project.folder), project.size())
        });
        if self.json {
            let object = |(project, store, bytes)| json!({"project": project, "store": store, "bytes": bytes});
            return super::print(format!(
                "{:#}\n",
                serde_json::Value::from_iter(rows.map(object))
            ));
        }
        let mut table = format!("{:>10}  PROJECT\n", "SIZE");
        for (project, store, bytes) in rows {
            let name = project.unwrap_or_else(|| format!("unknown, in {store}"));
            table += &format!("{:>10}  {}\n", size(bytes), printable(&name));
        }
        super::print(table)
    }
}

fn size(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB")];
    let unit = units.into_iter().find(|(shift, _)| bytes >> shift > 0);
    let (shift, name) = unit.unwrap_or((10, "KiB"));
    let tenths = bytes.saturating_mul(10) >> shift;
    format!("{}.{} {name}", tenths / 10, tenths % 10)
}
