//! A container's recent refusals, in its state folder. The sidecar writes them and `events` reads.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, Write};

use anyhow::{Context, Result};
use serde_json::Value;
use srt_protocol::events::{Event, Summary};
use srt_sandbox::logs::{Log, Scope};

use crate::state::Container;

const FILE: &str = "events.jsonl";
/// The state folder is in memory, so at this size the file starts again.
const MAX_BYTES: u64 = 1 << 20;

pub fn create(container: &Container) -> Result<Log> {
    let mut file = File::options()
        .append(true)
        .create(true)
        .open(container.folder.entry(FILE))
        .context("making the event file")?;
    let append = move |event: Event| {
        if file.metadata()?.len() > MAX_BYTES {
            file.set_len(0)?;
        }
        file.write_all(event.to_line().as_bytes())
    };
    Ok(Log::new(FILE, Scope::Violations, append))
}

/// Tells on stderr what may have made a container fail.
pub fn explain(container: &Container) -> Result<()> {
    const LINES: usize = 5;
    container.wait_for_sidecar()?;
    let mut summary = Summary::new(LINES);
    let events = Journal::default().news(container)?.into_iter();
    events
        .filter_map(|event| serde_json::from_value(event).ok())
        .for_each(|event| summary.add(event));
    let mut text = String::new();
    if !summary.is_empty() {
        text = format!("srt-runtime: the sandbox refused:\n{summary}");
    }
    if container
        .cgroup()
        .is_ok_and(|cgroup| cgroup.memory_kills().count() > 0)
    {
        text += "srt-runtime: a process was killed for exceeding resources.memory\n";
    }
    let _ = std::io::stderr().write_all(text.as_bytes());
    Ok(())
}

/// Follows the file from its beginning.
#[derive(Debug, Default)]
pub struct Journal {
    file: Option<BufReader<File>>,
    line: Vec<u8>,
}

impl Journal {
    /// The events that have come since the last call.
    pub fn news(&mut self, container: &Container) -> Result<Vec<Value>> {
        self.file = self.file.take().or_else(|| {
            File::open(container.folder.entry(FILE))
                .ok()
                .map(BufReader::new)
        });
        let Some(file) = &mut self.file else {
            return Ok(Vec::new());
        };
        if file.get_ref().metadata()?.len() < file.stream_position()? {
            file.rewind()?;
            self.line.clear();
        }
        let mut events = Vec::new();
        while file.read_until(b'\n', &mut self.line)? > 0 && self.line.ends_with(b"\n") {
            events.extend(serde_json::from_slice(&self.line).ok());
            self.line.clear();
        }
        Ok(events)
    }
}
