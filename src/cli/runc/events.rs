//! `events`: a container's refusals, memory kills and usage, one JSON object a line.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use srt_oci::{Container, Journal};

/// How often the counts and the log are looked at.
const GLANCE: Duration = Duration::from_millis(100);

pub fn print(container: &Container, interval: Duration, once: bool) -> Result<()> {
    ensure!(!interval.is_zero(), "--interval must be above zero");
    let emit = |kind: &str, data: Option<Value>| {
        let mut event = json!({"type": kind, "id": container.record.id});
        data.into_iter().for_each(|data| event["data"] = data);
        super::print(&event.to_string())
    };
    let init = container.init()?;
    if once {
        init.context("container not running")?;
        return emit("stats", Some(container.cgroup()?.usage()?));
    }
    let cgroup = container.record.cgroup.as_ref();
    let kills = cgroup.map(|cgroup| cgroup.memory_kills());
    let (mut killed, mut reported, mut journal) = (0, Instant::now(), Journal::default());
    loop {
        let ended = init
            .as_ref()
            .is_none_or(|init| init.ends_within(GLANCE.min(interval)));
        if ended {
            container.wait_for_sidecar()?;
        }
        journal
            .news(container)?
            .into_iter()
            .try_for_each(|event| emit("violation", Some(event)))?;
        let count = kills.as_ref().map_or(0, |kills| kills.count());
        if count > killed {
            emit("oom", None)?;
            killed = count;
        }
        if ended {
            return Ok(());
        }
        if reported.elapsed() >= interval {
            reported = Instant::now();
            match cgroup.map(|cgroup| cgroup.usage()) {
                Some(Ok(usage)) => emit("stats", Some(usage))?,
                Some(Err(error)) => tracing::debug!("no usage to report: {error:#}"),
                None => {}
            }
        }
    }
}
