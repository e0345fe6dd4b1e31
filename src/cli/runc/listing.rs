//! `list` and `ps`.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use srt_oci::{Container, Root};

use super::flags::Format;
use super::print;

pub fn containers(root: &Root, format: Format, quiet: bool) -> Result<()> {
    let containers = root.list()?;
    let reports = containers
        .iter()
        .map(|container| Ok(container.report(container.status()?)));
    let reports: Vec<_> = reports.collect::<Result<_>>()?;
    if quiet {
        return reports.iter().try_for_each(|report| print(report.id));
    }
    if format == Format::Json {
        return print(&serde_json::to_string(&reports)?);
    }
    let rows = reports.into_iter().map(|one| {
        [
            one.id.to_owned(),
            one.pid.to_string(),
            one.status.to_string(),
            one.bundle.display().to_string(),
            one.created.to_owned(),
            one.owner,
        ]
    });
    print(
        crate::cli::runtime::table(["ID", "PID", "STATUS", "BUNDLE", "CREATED", "OWNER"], rows)
            .trim_end(),
    )
}

pub fn processes(container: &Container, format: Format, options: &[String]) -> Result<()> {
    let pids: Vec<_> = container
        .processes()?
        .iter()
        .map(|process| process.pid)
        .collect();
    if format == Format::Json {
        return print(&serde_json::to_string(&pids)?);
    }
    let output = Command::new("ps")
        .args(options)
        .args(options.is_empty().then_some("-ef"))
        .output();
    let output = output.context("running ps; --format json does not need it")?;
    ensure!(
        output.status.success(),
        "ps failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    let table = String::from_utf8_lossy(&output.stdout);
    let (head, rows) = table.split_once('\n').unwrap_or_default();
    let column = head
        .split_ascii_whitespace()
        .position(|title| title == "PID")
        .context("the output of ps has no PID column")?;
    let pid = |row: &str| row.split_ascii_whitespace().nth(column)?.parse().ok();
    let ours = rows
        .lines()
        .filter(|row| pid(row).is_some_and(|pid| pids.contains(&pid)));
    [head].into_iter().chain(ours).try_for_each(print)
}
