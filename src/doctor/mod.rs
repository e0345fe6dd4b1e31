//! `doctor`: which protections work on this machine, and how to get the others.

mod engines;
mod kernel;
mod trial;

use std::io::Write;

use anyhow::Result;
use serde::Serialize;

/// One thing that was tried.
#[derive(Debug, Serialize)]
struct Check {
    name: &'static str,
    ok: bool,
    detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    fix: Option<String>,
}

impl Check {
    fn pass(name: &'static str, detail: impl Into<String>) -> Self {
        Self {
            name,
            ok: true,
            detail: detail.into(),
            fix: None,
        }
    }

    fn fail(name: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            name,
            ok: false,
            detail: detail.into(),
            fix: Some(fix.into()),
        }
    }
}

/// The best sandbox that started and held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Full,
    /// It needs `enableWeakerNestedSandbox`.
    Weaker,
    None,
}

fn examine() -> Result<(Level, Vec<Check>)> {
    let mut checks = vec![kernel::age()];
    if !checks[0].ok {
        return Ok((Level::None, checks));
    }
    checks.extend(kernel::checks());
    checks.extend(engines::checks());
    let (level, trials) = trial::run()?;
    checks.extend(trials);
    Ok((level, checks))
}

/// Prints the report. The status is 0 if a sandbox can run.
pub fn run(json: bool) -> Result<u8> {
    let (level, checks) = examine()?;
    let mut output = std::io::stdout().lock();
    if json {
        writeln!(
            output,
            "{:#}",
            serde_json::json!({"version": 1, "sandbox": level, "checks": checks})
        )?;
    } else {
        for Check {
            name,
            ok,
            detail,
            fix,
        } in &checks
        {
            writeln!(
                output,
                "{:4}{name:22}{detail}",
                if *ok { "ok" } else { "no" }
            )?;
            fix.iter()
                .try_for_each(|fix| writeln!(output, "{:26}fix: {fix}", ""))?;
        }
        let fixes = || checks.iter().filter_map(|check| check.fix.as_deref());
        if fixes().any(|fix| fix.contains("deploy/")) {
            writeln!(
                output,
                "\nThe packages install deploy/ under share/srt-runtime in /usr or /usr/local."
            )?;
        }
        let verdict = match level {
            Level::Full => "A sandbox can run here.",
            Level::Weaker => {
                "A sandbox can run here only with \"enableWeakerNestedSandbox\": true in its settings."
            }
            Level::None => "No sandbox can run here.",
        };
        writeln!(output, "\n{verdict}")?;
    }
    Ok((level == Level::None).into())
}
