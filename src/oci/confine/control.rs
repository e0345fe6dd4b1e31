//! What later commands ask of a container's sidecar.

use std::os::fd::BorrowedFd;

use anyhow::{Context, Result, ensure};
use config_translator::settings::Settings;
use serde::{Deserialize, Serialize};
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
    /// Answered with an [`super::entry::Entry`].
    Enter,
    /// Answered with [`super::pod::rules`] and the outer namespace.
    Network,
    /// Serve a member of the pod. It carries the member's guard channel, and one for its events.
    Join(Box<Member>),
    /// Answered with the keys that differ but cannot change.
    Update(Box<Settings>),
}

/// What a pod's proxy needs to know of a member. Its sidecar may be of an earlier release, which
/// knows only the secrets.
#[derive(Debug, Serialize, Deserialize)]
pub struct Member {
    #[serde(flatten)]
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
        let request = Request::Update(Box::new(settings.expanded()));
        Ok(ask(owner.as_ref().unwrap_or(self), &request, &[])?
            .receive()?
            .0)
    }
}
