//! The ports of `podman -p`. No spec names them, so podman is asked, once it has the container running.

use std::process::{Command, Stdio};

use anyhow::Result;
use serde_json::{Map, Value};
use srt_sandbox::launch::helper;

use super::handover::{self, Request};
use crate::state::Container;

/// podman with its flags, from the command that conmon, our parent, runs at a container's end.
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
    all.windows(2)
        .position(|pair| pair == ["container", "cleanup"])
        .map_or(Vec::new(), |end| all[..end].to_vec())
}

/// Leaves a process to ask, since podman holds the container's lock until `start` returns.
pub fn declare_ports(podman: &[String], container: &Container) -> Result<()> {
    let Some((program, flags)) = podman.split_first() else {
        return Ok(());
    };
    let ask = |_: &_| {
        helper::detach()?;
        let mut inspect = Command::new(program);
        inspect.args(flags).args([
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
