//! `sandboxes`, and choosing the one that another verb is about.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use srt_protocol::control::{Client, Description, Registry};
use srt_protocol::events::inert;

const COMMAND_WIDTH: usize = 40;

#[derive(Debug, clap::Args)]
pub struct List {
    /// Print a JSON list, with the keys name, workspace, command, started, questions and more
    #[arg(long)]
    json: bool,
}

#[derive(Debug, clap::Args)]
pub struct Choice {
    /// The sandbox or container [default: the one whose workspace holds the working directory]
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
}

pub struct Running {
    pub client: Client,
    pub description: Description,
}

fn registry(root: Option<&Path>) -> Result<Registry> {
    Ok(Registry::new(&root.map_or_else(
        srt_workspace::sources::state_root,
        |root| Ok(root.to_owned()),
    )?))
}

fn reach(registry: &Registry, name: &str) -> Result<Running> {
    let mut client = registry.connect(name)?;
    Ok(Running {
        description: client.describe()?,
        client,
    })
}

fn all(registry: &Registry) -> Vec<Running> {
    registry
        .names()
        .iter()
        .filter_map(|name| reach(registry, name).ok())
        .collect()
}

fn table(sandboxes: &[Running]) -> String {
    let row = |Running {
                   description: one, ..
               }: &Running| {
        let age = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs()
            .saturating_sub(one.started);
        let age = humantime::format_duration(Duration::from_secs(age)).to_string();
        let command = format!("{:.COMMAND_WIDTH$}", one.command.as_deref().unwrap_or("-"));
        let workspace = if one.is_container {
            "(container)"
        } else {
            &one.workspace
        };
        let age = age.split(' ').next().unwrap_or_default();
        [
            one.name.as_deref().unwrap_or_default(),
            workspace,
            &command,
            age,
            &one.questions.to_string(),
        ]
        .map(inert)
    };
    super::table(
        ["NAME", "WORKSPACE", "COMMAND", "AGE", "QUESTIONS"],
        sandboxes.iter().map(row),
    )
}

impl List {
    pub fn run(self, root: Option<&Path>) -> Result<()> {
        let sandboxes = all(&registry(root)?);
        let descriptions = Vec::from_iter(sandboxes.iter().map(|one| &one.description));
        super::print(if self.json {
            serde_json::to_string_pretty(&descriptions)? + "\n"
        } else {
            table(&sandboxes)
        })
    }
}

/// No sandbox runs in this folder.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoneHere(String);

impl Choice {
    /// Of nested workspaces the innermost counts.
    pub fn reach(&self, root: Option<&Path>) -> Result<Running> {
        let registry = registry(root)?;
        if let Some(name) = &self.name {
            return reach(&registry, name);
        }
        let cwd = std::env::current_dir().context("cannot find the working directory")?;
        let depth = |one: &Running| {
            (!one.description.is_container && cwd.starts_with(&one.description.workspace))
                .then_some(one.description.workspace.len())
        };
        let mut others = all(&registry);
        let deepest = others.iter().filter_map(depth).max();
        let mut near: Vec<_> = others
            .extract_if(.., |one| deepest.is_some() && depth(one) == deepest)
            .collect();
        match near.len() {
            1 => Ok(near.remove(0)),
            0 if others.is_empty() => Err(NoneHere("no sandbox is running".to_owned()).into()),
            0 => Err(NoneHere(format!(
                "no sandbox has its workspace here; choose one with --name:\n{}",
                table(&others).trim_end()
            ))
            .into()),
            _ => bail!(
                "several sandboxes have their workspace here; choose one with --name:\n{}",
                table(&near).trim_end()
            ),
        }
    }
}
