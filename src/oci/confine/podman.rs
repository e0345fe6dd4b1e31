//! The ports of `podman -p`. No spec names them, so podman is asked, once it has the container running.

use std::process::{Command, Stdio};

use anyhow::Result;
use serde_json::{Map, Value};
use srt_sandbox::launch::helper;

use super::handover::{self, Request};
use crate::state::Container;

/// podman with its variables and flags, as `env` takes them, from the command that conmon, our parent, runs at a container's end.
pub fn command() -> Vec<String> {
    let line = std::fs::read(format!(
        "/proc/{}/cmdline",
        std::os::unix::process::parent_id()
    ))
    .unwrap_or_default();
    let line = String::from_utf8_lossy(&line);
    let words = Vec::from_iter(line.split('\0'));
    let values = words
        .windows(2)
        .filter(|pair| ["--exit-command", "--exit-command-arg"].contains(&pair[0]))
        .map(|pair| pair[1].to_owned());
    let all = Vec::from_iter(values);
    let Some(end) = all
        .windows(2)
        .position(|pair| pair == ["container", "cleanup"])
    else {
        return Vec::new();
    };
    // `start` does not get these, by which a rootless podman knows whose it is.
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some(format!("{}={}", name.to_str()?, value.to_str()?)));
    let variables = variables.filter(|variable| {
        ["_CONTAINERS_", "CONTAINERS_", "XDG_", "HOME=", "PATH="]
            .iter()
            .any(|start| variable.starts_with(start))
    });
    variables.chain(all[..end].iter().cloned()).collect()
}

/// Leaves a process to ask, since podman holds the container's lock until `start` returns.
pub fn declare_ports(podman: &[String], container: &Container) -> Result<()> {
    if podman.is_empty() {
        return Ok(());
    }
    let ask = |_: &_| {
        helper::detach()?;
        let mut inspect = Command::new("/usr/bin/env");
        inspect.args(podman).args([
            "container",
            "inspect",
            "--format",
            "{{json .NetworkSettings.Ports}}",
            &container.record.id,
        ]);
        let ports: Map<String, Value> =
            serde_json::from_slice(&inspect.stderr(Stdio::null()).output()?.stdout)?;
        // One that the image only exposes has no binding.
        let bound = ports.iter().filter(|(_, bindings)| bindings.is_array());
        let ports =
            Vec::from_iter(bound.filter_map(|(port, _)| port.strip_suffix("/tcp")?.parse().ok()));
        if ports.is_empty() {
            Ok(())
        } else {
            handover::ask(container, &Request::Declare(ports), &[])?.wait()
        }
    };
    helper::fork(
        c"srt-ports",
        None,
        &[std::os::fd::AsFd::as_fd(&container.folder)],
        ask,
    )
    .map(drop)
}
