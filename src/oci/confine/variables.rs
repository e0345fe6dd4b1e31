//! A container's variables, between the spec's text and the rules.

use std::ffi::OsString;

use anyhow::Result;
use config_translator::policy::environment::EnvironmentPolicy;
use config_translator::settings::Settings;
use oci_spec::runtime::Process;
use srt_proxy::credentials::Secrets;
use srt_sandbox::launch::plan::{Screen, Variables};

/// Puts a later process's variables under the rules. An engine passes it the real secrets.
pub fn apply(screen: &Screen, process: &mut Process, layers: &[Settings]) -> Result<()> {
    let screened = screen.apply(
        &EnvironmentPolicy::new(layers)?,
        &Secrets::default(),
        of(process),
    );
    set(process, &screened);
    Ok(())
}

pub fn of(process: &Process) -> Variables {
    let pairs = process
        .env()
        .iter()
        .flatten()
        .filter_map(|entry| entry.split_once('='));
    pairs
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

pub fn set(process: &mut Process, variables: &[(OsString, OsString)]) {
    let entries = variables
        .iter()
        .map(|(name, value)| format!("{}={}", name.display(), value.display()));
    process.set_env(Some(entries.collect()));
}
