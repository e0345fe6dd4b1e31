//! `update`: new limits, or new network rules.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use config_translator::settings::Settings;
use serde_json::{Value, json};
use srt_oci::Root;
use srt_protocol::json::read_json;

#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Update {
    /// Replace the container's own network rules with those of this settings file
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// Read limits in the form of linux.resources from this file, or from stdin with -
    #[arg(short, long, value_name = "FILE")]
    resources: Option<PathBuf>,
    /// The weight of its disk traffic, from 10 to 1000
    #[arg(long, value_name = "N")]
    blkio_weight: Option<u16>,
    /// The period that the quota applies to
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_period: Option<u64>,
    /// Processor time in each period, or -1
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_quota: Option<i64>,
    /// Unused quota that may be saved up
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_burst: Option<u64>,
    /// Its weight among cgroups
    #[arg(long, value_name = "N")]
    cpu_share: Option<u64>,
    /// The period for real-time scheduling
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_rt_period: Option<u64>,
    /// Real-time processor time in each period
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_rt_runtime: Option<i64>,
    /// 1 to run only when nothing else wants to
    #[arg(long, value_name = "0|1")]
    cpu_idle: Option<i64>,
    /// The processors that it may use
    #[arg(long, value_name = "LIST")]
    cpuset_cpus: Option<String>,
    /// The memory nodes that it may use
    #[arg(long, value_name = "LIST")]
    cpuset_mems: Option<String>,
    /// Its memory, such as 512M, or -1
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<i64>,
    /// The memory that it keeps under pressure
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_reservation: Option<i64>,
    /// Its memory and swap together, or -1
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_swap: Option<i64>,
    /// Its processes and threads, or -1
    #[arg(long, value_name = "N")]
    pids_limit: Option<i64>,
    /// The container
    id: String,
}

fn size(text: &str) -> Result<i64> {
    if let Ok(bytes) = text.parse() {
        return Ok(bytes);
    }
    let limits: config_translator::settings::Resources =
        serde_json::from_value(json!({"memory": text}))?;
    Ok(limits.memory.unwrap_or(0).try_into()?)
}

impl Update {
    pub(super) fn run(&self, root: &Root) -> Result<()> {
        let mut container = root.open(&self.id)?;
        let mut changes = match self.resources.as_deref() {
            Some(file) if file == Path::new("-") => {
                serde_json::from_reader(std::io::stdin()).context("reading stdin")?
            }
            Some(file) => read_json(file)?,
            None => Value::Null,
        };
        let sections = changes.as_object().map(|sections| sections.values());
        ensure!(
            changes.is_null() || sections.is_some(),
            "--resources must hold a JSON object"
        );
        for (section, key, value) in self
            .flags()
            .into_iter()
            .filter(|(.., value)| !value.is_null())
        {
            ensure!(
                changes[section].is_null() || changes[section].is_object(),
                "--resources: {section} must be an object"
            );
            changes[section][key] = value;
        }
        ensure!(
            !changes.is_null() || self.settings.is_some(),
            "name a limit to change, or --settings"
        );
        if let Some(file) = &self.settings {
            let fixed = container
                .set_rules(Settings::load(file)?)
                .with_context(|| file.display().to_string())?;
            if !fixed.is_empty() {
                tracing::warn!(
                    "left as it was, since it cannot change while the container runs: {}",
                    fixed.join(", ")
                );
            }
        }
        if !changes.is_null() {
            container.set_limits(&changes)?;
        }
        Ok(())
    }

    fn flags(&self) -> [(&str, &str, Value); 14] {
        [
            ("blockIO", "weight", json!(self.blkio_weight)),
            ("cpu", "period", json!(self.cpu_period)),
            ("cpu", "quota", json!(self.cpu_quota)),
            ("cpu", "burst", json!(self.cpu_burst)),
            ("cpu", "shares", json!(self.cpu_share)),
            ("cpu", "realtimePeriod", json!(self.cpu_rt_period)),
            ("cpu", "realtimeRuntime", json!(self.cpu_rt_runtime)),
            ("cpu", "idle", json!(self.cpu_idle)),
            ("cpu", "cpus", json!(self.cpuset_cpus)),
            ("cpu", "mems", json!(self.cpuset_mems)),
            ("memory", "limit", json!(self.memory)),
            ("memory", "reservation", json!(self.memory_reservation)),
            ("memory", "swap", json!(self.memory_swap)),
            // In JSON, engines mean "not set" by 0. As a flag it leaves room for no new process.
            (
                "pids",
                "limit",
                json!(self.pids_limit.map(|most| if most == 0 { 1 } else { most })),
            ),
        ]
    }
}
