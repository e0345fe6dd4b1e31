//! The descriptors that `exec` and a pod's later members get from a container's sidecar, or give it.

use std::os::fd::BorrowedFd;

use anyhow::{Context, Result, ensure};
use config_translator::settings::Settings;
use serde::{Deserialize, Serialize};
use srt_protocol::control::{self, MAX_NAME, Registry};
use srt_proxy::NameFiles;
use srt_proxy::credentials::Secrets;
use srt_sys::link::Link;

use super::Plan;
use crate::state::{Container, Status};

/// In the state folder.
pub const SOCKET: &str = "control";
/// How long either side may keep the other waiting.
pub const PATIENCE: std::time::Duration = std::time::Duration::from_secs(30);

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered with an entry, and then the screen for variables.
    Enter,
    /// Answered with [`super::pod::rules`] and the outer namespace.
    Network,
    /// Serve a member of the pod. It carries the member's guard channel, and one for its events.
    Join(Box<Member>),
    /// Publish these ports, which the engine has declared.
    Declare(Vec<u16>),
}

/// What a pod's proxy needs to know of a member.
#[derive(Debug, Serialize, Deserialize)]
pub struct Member {
    pub secrets: Secrets,
    pub names: Option<NameFiles>,
}

/// Sends a request. The answer comes out of the link.
pub fn ask(container: &Container, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<Link> {
    let id = &container.record.id;
    ensure!(
        container.status()? != Status::Paused,
        "container {id} is paused, and its sidecar with it"
    );
    let link = Link::connect(&container.folder.entry(SOCKET))
        .with_context(|| format!("reaching the sidecar of {id}"))?;
    link.limit_waits(PATIENCE)?;
    link.send(request, fds)?;
    Ok(link)
}

impl Container {
    /// Replaces its own network rules, and so those of the pod's members that share its proxy.
    /// Gives the keys of `settings` that differ but cannot change while it runs.
    pub fn set_rules(&self, settings: Settings) -> Result<Vec<String>> {
        ensure!(
            self.record.confined,
            "the container runs unconfined, so it has no rules to change"
        );
        let status = self.status()?;
        ensure!(
            status == Status::Running,
            "container not running: it is {status}"
        );
        let owner = Plan::of(self)?.owner()?;
        let owner = owner.as_ref().unwrap_or(self);
        ensure!(
            owner.status()? != Status::Paused,
            "container {} is paused, and its sidecar with it",
            owner.record.id
        );
        let mut client = Registry::new(owner.folder.root()).connect(&owner.control_name())?;
        Ok(client.call(&control::Request::Update {
            settings: serde_json::to_value(settings)?,
        })?)
    }

    /// The name of its control socket.
    pub fn control_name(&self) -> String {
        self.record
            .id
            .trim_start_matches('-')
            .chars()
            .take(MAX_NAME)
            .collect()
    }
}
