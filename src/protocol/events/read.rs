//! Reads a log back, as an editor or a shell's redirection may have saved it.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use super::{Event, printable};

const MAX_LINE: u64 = 1 << 20;

/// Hands each event of the log at `path` to `take`, holding one line at a time.
pub fn read_log(path: &Path, take: impl FnMut(Event) -> Result<()>) -> Result<()> {
    let name = path.display().to_string();
    let file = File::open(path).with_context(|| unreadable(&name))?;
    read_events(file, &name, take)
}

fn unreadable(name: &str) -> String {
    format!("cannot read the log {name}")
}

/// The same for a log that is open. Errors call it `name`.
pub fn read_events(
    file: impl Read,
    name: &str,
    mut take: impl FnMut(Event) -> Result<()>,
) -> Result<()> {
    let mut lines = BufReader::new(crate::json::decoded(file));
    for number in 1u64.. {
        let mut line = Vec::new();
        let read = lines
            .by_ref()
            .take(MAX_LINE + 1)
            .read_until(b'\n', &mut line);
        match read.with_context(|| unreadable(name))? as u64 {
            0 => break,
            length => ensure!(
                length <= MAX_LINE,
                "{name}:{number}: a line may be at most 1 MiB"
            ),
        }
        let line = str::from_utf8(&line).map_err(|_| {
            anyhow!("{name}:{number}: this is not UTF-8, nor UTF-16 with a byte order mark")
        })?;
        if line.trim().is_empty() {
            continue;
        }
        let event = parse(line).map_err(|problem| {
            anyhow!(
                "{name}:{number}: expected one event on each line, as --violations writes them: {}",
                printable(&problem)
            )
        })?;
        event.map_or(Ok(()), &mut take)?;
    }
    Ok(())
}

/// `srt-runtime events` puts each event in an envelope, and reports usage between them.
fn parse(line: &str) -> Result<Option<Event>, String> {
    let mut value: Value = serde_json::from_str(line).map_err(|error| error.to_string())?;
    let event = match value["type"].as_str() {
        Some("stats" | "oom") => return Ok(None),
        Some("violation") => value["data"].take(),
        _ => value,
    };
    Event::from_json(event)
}
