//! Running a bundle's hooks.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{SigSet, SigmaskHow};
use oci_spec::runtime::{Hook, Hooks};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::Serialize;
use srt_sys::identity::Process;

/// How much of a failed hook's output goes into the error.
const TAIL: u64 = 2048;

/// Refuses a bad hook at once. Were it left until its stage, a `poststop` one would only warn.
pub fn check(hooks: &Hooks) -> Result<()> {
    #[allow(deprecated)]
    let stages = [
        ("prestart", hooks.prestart()),
        ("createRuntime", hooks.create_runtime()),
        ("createContainer", hooks.create_container()),
        ("startContainer", hooks.start_container()),
        ("poststart", hooks.poststart()),
        ("poststop", hooks.poststop()),
    ];
    for (stage, hooks) in stages {
        for (at, hook) in hooks.iter().flatten().enumerate() {
            ensure!(
                hook.path().is_absolute(),
                "hooks.{stage}[{at}].path must be absolute"
            );
            ensure!(
                hook.timeout().is_none_or(|seconds| seconds > 0),
                "hooks.{stage}[{at}].timeout must be above zero"
            );
        }
    }
    Ok(())
}

/// Runs `hooks` in order, each with `state` as its input, and stops at the first that fails.
/// A hook that names no variables gets `variables`, or without those the runtime's own.
pub fn run(
    stage: &str,
    hooks: &Option<Vec<Hook>>,
    state: &impl Serialize,
    variables: Option<&[String]>,
) -> Result<()> {
    outcomes(stage, hooks, state, variables).collect()
}

/// The same, with each hook run as its outcome is asked for.
pub fn outcomes(
    stage: &str,
    hooks: &Option<Vec<Hook>>,
    state: &impl Serialize,
    variables: Option<&[String]>,
) -> impl Iterator<Item = Result<()>> {
    hooks.iter().flatten().enumerate().map(move |(at, hook)| {
        run_one(hook, &serde_json::to_vec(state)?, variables)
            .with_context(|| hook.path().display().to_string())
            .with_context(|| format!("error running {stage} hook #{at}"))
    })
}

fn run_one(hook: &Hook, state: &[u8], variables: Option<&[String]>) -> Result<()> {
    let limit = hook.timeout().map_or(Duration::MAX, |seconds| {
        Duration::from_secs(seconds.unsigned_abs())
    });
    // Files rather than pipes: nothing blocks on a hook that does not read, or leaves a daemon.
    let scratch = || memfd_create("hook", MemfdFlags::CLOEXEC).map(File::from);
    let (mut input, mut output) = (scratch()?, scratch()?);
    input.write_all(state)?;
    input.rewind()?;
    let mut command = Command::new(hook.path());
    if let Some((name, arguments)) = hook.args().as_deref().and_then(<[_]>::split_first) {
        command.arg0(name).args(arguments);
    }
    if let Some(variables) = hook.env().as_deref().or(variables) {
        command.env_clear().envs(
            variables
                .iter()
                .filter_map(|variable| variable.split_once('=')),
        );
    }
    command
        .stdin(input)
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?);
    // A foreground `run` holds every signal, and a hook would inherit that.
    let held = SigSet::empty().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let child = command.spawn();
    held.thread_set_mask()?;
    let mut child = child?;
    let late = hook.timeout().is_some()
        && Process::open(child.id().try_into()?)?
            .is_some_and(|process| !process.ends_within(limit));
    if late {
        child.kill()?;
    }
    let status = child.wait()?;
    ensure!(!late, "it ran past its timeout of {} s", limit.as_secs());
    if status.success() {
        return Ok(());
    }
    let mut said = Vec::new();
    output.seek(SeekFrom::Start(
        output.metadata()?.len().saturating_sub(TAIL),
    ))?;
    output.read_to_end(&mut said)?;
    let said = String::from_utf8_lossy(&said);
    let cause = if status.signal() == Some(libc::SIGSYS) {
        ", bad system call"
    } else {
        ""
    };
    bail!(
        "{status}{cause}{}{}",
        if said.trim().is_empty() { "" } else { ": " },
        said.trim()
    )
}
