//! The nested sandbox's side: what it asks of the guard around it.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context as _, anyhow, ensure};
use config_translator::policy::{Context, Policy, git};
use config_translator::settings::Settings;
use rustix::io::Errno;
use rustix::net::sockopt::socket_type;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use serde::{Deserialize, Serialize};
use srt_sys::channel::Channel;
use srt_sys::filter::{Filter, fail_with};

use super::REGISTER;
use crate::domain::Watch;
use crate::filter::DATAGRAMS;

/// What a nested sandbox tells the guard.
#[derive(Debug, Serialize, Deserialize)]
pub struct Registration {
    settings: Settings,
    cwd: OsString,
    home: Option<OsString>,
    sources: Vec<OsString>,
    hidden: Vec<OsString>,
    private: Vec<OsString>,
    git: git::GitEnvironment,
    programs: Vec<OsString>,
    pub(super) relay: Vec<SocketAddr>,
    pub(super) watch: Watch,
}

/// Whether this process has a guard.
pub fn is_guarded() -> bool {
    srt_sys::seccomp::call_listener(REGISTER, &[]).is_ok()
}

/// The filter of the sandbox around this one lets datagram sockets be if that may reach every socket.
pub fn refuse_datagrams() -> anyhow::Result<()> {
    let (one, _) = socketpair(
        AddressFamily::UNIX,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    if socket_type(one)? != SocketType::DGRAM {
        return Ok(());
    }
    let mut filter = Filter::default();
    filter.add("socket socketpair", &DATAGRAMS, fail_with(Errno::ACCESS));
    filter.compile().load()
}

impl Registration {
    pub fn new(
        settings: &Settings,
        context: &Context,
        relay: Vec<SocketAddr>,
        watch: Watch,
    ) -> Self {
        let names = |paths: &[PathBuf]| paths.iter().map(OsString::from).collect();
        Self {
            settings: settings.clone(),
            cwd: context.cwd.clone().into(),
            home: context.home.clone().map(OsString::from),
            sources: names(&context.sources),
            programs: names(&context.programs),
            hidden: names(&context.hidden),
            private: names(&context.private),
            git: context.git.clone(),
            relay,
            watch,
        }
    }

    /// The layer that it asks for.
    pub fn policy(&self) -> anyhow::Result<Policy> {
        ensure!(
            self.relay.len() <= 2,
            "a relay has one address of each kind"
        );
        Ok(Policy::new(
            std::slice::from_ref(&self.settings),
            &self.context(),
        )?)
    }

    fn context(&self) -> Context {
        let paths = |names: &[OsString]| names.iter().map(PathBuf::from).collect();
        Context {
            git: self.git.clone(),
            sources: paths(&self.sources),
            programs: paths(&self.programs),
            hidden: paths(&self.hidden),
            private: paths(&self.private),
            ..Context::new(
                PathBuf::from(&self.cwd),
                self.home.as_ref().map(PathBuf::from),
            )
        }
    }

    /// Puts this process and its future children under the policy. Returns the sidecar's ends of
    /// the channels for the proxy and for events. The policy lasts until the first is closed.
    pub fn submit(&self) -> anyhow::Result<(Channel, Channel)> {
        let doing = "registering with the sandbox around this one";
        let number =
            srt_sys::seccomp::call_listener(REGISTER, &serde_json::to_vec(self)?).context(doing)?;
        let events = Channel::from(srt_sys::descriptor::adopt(number.try_into()?)?);
        let (answer, mut fds) = events.receive::<Result<(), String>>()?.context(doing)?;
        answer.map_err(|problem| anyhow!(problem)).context(doing)?;
        Ok((fds.pop().context(doing)?.into(), events))
    }
}
