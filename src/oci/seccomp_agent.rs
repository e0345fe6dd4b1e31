//! `SCMP_ACT_NOTIFY`: handing a process's listener to the agent at `linux.seccomp.listenerPath`.

use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{Linux, LinuxSeccompAction as Action};
use rustix::process::Pid;
use serde_json::json;
use srt_sys::filter::Program;

use super::attachment::{connect, send_with};

/// Whether the profile has a call for an agent.
pub fn is_wanted(linux: &Linux) -> Result<bool> {
    let Some(profile) = linux.seccomp() else {
        return Ok(false);
    };
    ensure!(
        profile.default_action() != Action::ScmpActNotify,
        "linux.seccomp: SCMP_ACT_NOTIFY cannot be used as default action"
    );
    let rules = profile
        .syscalls()
        .iter()
        .flatten()
        .filter(|rule| rule.action() == Action::ScmpActNotify);
    let names = Vec::from_iter(rules.flat_map(|rule| rule.names()));
    // runc hands the listener over after a `write`, and we do with `sendmsg`.
    for needed in ["write", "sendmsg"] {
        ensure!(
            names.iter().all(|name| *name != needed),
            "linux.seccomp: SCMP_ACT_NOTIFY cannot be used for the {needed} syscall"
        );
    }
    Ok(!names.is_empty())
}

/// The way to the agent, made outside the container.
pub struct SeccompAgent {
    socket: UnixStream,
    /// Carries the message for it, which names a process that is yet to be born.
    message: (PipeReader, PipeWriter),
    metadata: Option<String>,
}

impl SeccompAgent {
    pub fn of(linux: &Linux) -> Result<Option<Self>> {
        let Some(profile) = is_wanted(linux)?
            .then_some(linux.seccomp().as_ref())
            .flatten()
        else {
            return Ok(None);
        };
        let path = profile
            .listener_path()
            .as_ref()
            .filter(|path| !path.as_os_str().is_empty())
            .context("linux.seccomp: listenerPath is not set")?;
        let socket = connect(path).with_context(|| {
            format!("failed to connect with seccomp agent at {}", path.display())
        })?;
        Ok(Some(Self {
            socket,
            message: std::io::pipe()?,
            metadata: profile.listener_metadata().clone(),
        }))
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.socket.as_fd(), self.message.0.as_fd()]
    }

    /// For the runtime, before it lets `pid` go on.
    pub fn announce(self, pid: Pid, state: &impl serde::Serialize) -> Result<()> {
        let message = json!({"ociVersion": crate::OCI_VERSION, "fds": ["seccompFd"], "pid": pid.as_raw_pid(), "metadata": self.metadata, "state": state}).to_string();
        rustix::pipe::fcntl_setpipe_size(&self.message.1, message.len())
            .context("linux.seccomp: the state is too large for the agent")?;
        Ok((&self.message.1).write_all(message.as_bytes())?)
    }

    /// For that process.
    pub fn load(&self, filter: &Program) -> Result<()> {
        let mut message = Vec::new();
        (&self.message.0).read_to_end(&mut message)?;
        let listener = filter
            .load_with_listener()
            .context("loading linux.seccomp")?;
        send_with(&self.socket, &message, listener.as_fd()).context("reaching the seccomp agent")
    }
}
