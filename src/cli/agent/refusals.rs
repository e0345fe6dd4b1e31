//! Telling the model what the sandbox has refused. But for [`describe`], this runs inside.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use config_translator::policy::files::resolve;
use config_translator::policy::{Context, Policy};
use config_translator::settings::Settings;
use serde_json::{Value, json};
use srt_protocol::events::{AuditRecord, Event, Operation, Summary};

pub const LOG: &str = "refusals.jsonl";
/// In the run's folder.
pub const COMMAND: &str = "bin/srt-refusals";
const RULES: &str = "rules.json";
const MAX_INPUT: u64 = 16 << 20;
const MAX_PATHS: usize = 200;
/// For a refusal to get from the guard into the log.
const LAG: Duration = Duration::from_millis(25);
const ADVICE: &str = "Do not retry these, and do not look for a way round. Only the user can allow them, from outside the sandbox. \
    If the task needs one, stop and tell the user what was refused and how to allow it.";

/// One line with no quote in it, so that a profile can put it anywhere.
pub fn instructions(command: &str) -> String {
    format!(
        "You are running in the srt sandbox. It refuses writes outside the project, reads of secrets, and connections to hosts \
        that the user has not allowed. Such a refusal looks like Permission denied, Read-only file system, HTTP 403 or a failed \
        name lookup. When you meet one, do not retry it, and do not look for a way round. Run {command}, with any file that \
        you could not read as an argument, to get the rule and the way to allow it. Then stop and ask the user, who alone can allow it. \
        git over ssh and signed commits need the user to set credentials.sshAgent. Changes to your own configuration stay inside the \
        sandbox until the user runs srt-runtime held accept."
    )
}

/// Leaves what is needed to name the rule that hides a file. Watching every read would slow each search.
pub fn describe(folder: &Path, settings: &Settings, context: &Context) -> Result<()> {
    let rules = Settings {
        filesystem: settings.filesystem.clone(),
        ..Settings::default()
    };
    Ok(fs::write(
        folder.join(RULES),
        serde_json::to_vec(&(rules, &context.cwd, &context.home))?,
    )?)
}

/// The refusals that reading `paths` meets.
fn hidden(folder: &Path, paths: impl Iterator<Item = String>) -> Result<Vec<Event>> {
    let (settings, project, home): (Settings, PathBuf, Option<PathBuf>) =
        serde_json::from_slice(&fs::read(folder.join(RULES))?)?;
    let files = Policy::new(&[settings], &Context::new(project, home.clone()))?.files;
    let here = Context::new(std::env::current_dir()?, home);
    let paths: BTreeSet<_> = paths
        .filter_map(|path| super::locate(&path, &here))
        .take(MAX_PATHS)
        .map(|path| resolve(&path).path)
        .collect();
    let refusal = |path: PathBuf| {
        let is_closed = fs::File::open(&path)
            .is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied);
        is_closed.then(|| {
            Event::new(AuditRecord::new(
                Operation::FileRead,
                path.display().to_string(),
                &files.may_read(&path),
            ))
        })
    };
    Ok(paths
        .into_iter()
        .filter(|path| !files.may_read(path).allowed)
        .filter_map(refusal)
        .collect())
}

/// The logged events from byte `from` on, and where they end.
fn logged(folder: &Path, from: u64) -> Result<(Vec<Event>, u64)> {
    std::thread::sleep(LAG);
    let (mut file, mut bytes) = (fs::File::open(folder.join(LOG))?, Vec::new());
    let from = from.max(file.metadata()?.len().saturating_sub(MAX_INPUT));
    std::io::Seek::seek(&mut file, std::io::SeekFrom::Start(from))?;
    file.take(MAX_INPUT).read_to_end(&mut bytes)?;
    bytes.truncate(
        bytes
            .iter()
            .rposition(|byte| *byte == b'\n')
            .map_or(0, |last| last + 1),
    );
    let events = bytes
        .split(|byte| *byte == b'\n')
        .filter_map(|line| serde_json::from_slice(line).ok());
    Ok((events.collect(), from + bytes.len() as u64))
}

/// The newest first. There is nothing to say of none.
fn told(events: Vec<Event>) -> Option<String> {
    let mut summary = Summary::new(10);
    events
        .into_iter()
        .rev()
        .filter(|event| !event.allowed && !event.operation.is_decision())
        .for_each(|event| summary.add(event));
    (!summary.is_empty()).then(|| format!("The sandbox refused:\n{summary}{ADVICE}"))
}

/// For the model to run.
pub fn print(folder: &Path) -> Result<()> {
    let paths = std::env::args_os()
        .skip(4)
        .filter_map(|path| path.into_string().ok());
    let text = told([logged(folder, 0)?.0, hidden(folder, paths)?].concat());
    println!(
        "{}",
        text.as_deref()
            .unwrap_or("The sandbox has refused nothing.")
    );
    Ok(())
}

/// A hook as Claude Code and Gemini CLI run it, after a tool or at the start.
pub fn hook(folder: &Path) -> Result<()> {
    let mut text = String::new();
    std::io::stdin().take(MAX_INPUT).read_to_string(&mut text)?;
    let input: Value = serde_json::from_str(&text)?;
    let event = &input["hook_event_name"];
    let context = if event == "SessionStart" {
        Some(instructions(&folder.join(COMMAND).to_string_lossy()))
    } else {
        let mark = std::env::temp_dir().join("srt-refusals-told");
        let (mut events, end) = logged(
            folder,
            fs::read_to_string(&mark)
                .ok()
                .and_then(|text| text.parse().ok())
                .unwrap_or(0),
        )?;
        fs::write(mark, end.to_string())?;
        let is_denial = |line: &&str| {
            ["ermission denied", "EACCES"]
                .iter()
                .any(|sign| line.contains(sign))
        };
        let asked = input["tool_input"].to_string();
        let lines = text.split("\\n").filter(is_denial).chain([asked.as_str()]);
        let words = lines
            .flat_map(|line| line.split([' ', ':', ',', ';', '"', '\'', '\\', '‘', '’']))
            .filter(|word| word.contains(['/', '.']));
        if is_denial(&text.as_str()) {
            events.extend(hidden(folder, words.map(str::to_owned))?);
        }
        told(events)
    };
    println!("{}", context.map_or(json!({}), |context| json!({"hookSpecificOutput": {"hookEventName": event, "additionalContext": context}})));
    Ok(())
}
