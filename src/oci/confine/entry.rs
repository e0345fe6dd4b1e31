//! What a process needs in order to come under a container's policy, whether first or by `exec`.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, bail};
use config_translator::oci::{BaseRestrictions, base_profile};
use config_translator::policy::PRIVATE_TEMP;
use config_translator::policy::environment::{EnvironmentPolicy, Surroundings};
use config_translator::policy::network::PROXY_ADDRESS;
use config_translator::settings::Settings;
use oci_spec::runtime::{LinuxSeccomp, Process};
use serde::{Deserialize, Serialize};
use srt_guard::Calls;
use srt_proxy::credentials;
use srt_sandbox::launch::mounts::OWN_FOLDER;
use srt_sys::channel::Channel;
use srt_sys::filter;
use srt_sys::link::Link;

use super::guard::Notice;
use crate::namespaces::Namespaces;

pub fn surroundings(has_file_rules: bool) -> Surroundings<'static> {
    Surroundings {
        temp: has_file_rules.then_some(Path::new(PRIVATE_TEMP)),
        proxy: Some(PROXY_ADDRESS),
        ..Surroundings::default()
    }
}

/// The seccomp profile that every sandbox has.
pub fn profile(calls: Calls) -> LinuxSeccomp {
    base_profile(BaseRestrictions {
        user_namespaces: calls.user_namespaces,
        unix_sockets: true,
        shared_network: false,
    })
}

/// The part that is not a descriptor. It holds no secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terms {
    pub calls: Calls,
    pub has_file_rules: bool,
    /// The first process's variables, once the rules are applied.
    pub variables: Vec<String>,
    /// Those of them that stand in for a secret or name the trust bundle.
    pub additions: Vec<String>,
    /// Java's key store is named in each process's own options, and not among the additions.
    #[serde(default)]
    pub has_key_store: bool,
}

#[derive(Debug)]
pub struct Entry {
    pub terms: Terms,
    pub namespaces: Namespaces,
    pub ruleset: OwnedFd,
    /// Carries a [`Notice`] to the guard.
    pub gate: Channel,
}

impl Entry {
    pub fn send(&self, link: &Link) -> Result<()> {
        let (kinds, fds) = self.namespaces.parts();
        link.send(
            &(&self.terms, kinds),
            &[&[self.ruleset.as_fd(), self.gate.as_fd()], &fds[..]].concat(),
        )
    }

    pub fn receive(link: &Link) -> Result<Self> {
        let ((terms, kinds), fds) = link.receive()?;
        let mut fds = fds.into_iter();
        let (Some(ruleset), Some(gate)) = (fds.next(), fds.next()) else {
            bail!("too many open files to enter the container");
        };
        Ok(Self {
            terms,
            namespaces: Namespaces::from_parts((kinds, fds.collect()))?,
            ruleset,
            gate: gate.into(),
        })
    }

    /// What [`Self::apply`] needs open.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.ruleset.as_fd(), self.gate.as_fd()]
    }

    /// Puts a later process's variables under the rules. An engine passes it the real secrets.
    pub fn screen(&self, process: &mut Process, layers: &[Settings]) -> Result<()> {
        let given = variables(process);
        let kept =
            EnvironmentPolicy::new(layers)?.apply(given, &surroundings(self.terms.has_file_rules));
        let java = self
            .terms
            .has_key_store
            .then(|| credentials::java_options(&kept, Path::new(OWN_FOLDER)));
        process.set_env(Some(
            joined(&kept)
                .chain(joined(java.as_slice()))
                .chain(self.terms.additions.iter().cloned())
                .collect(),
        ));
        Ok(())
    }

    /// Confines this process, which is in the container's namespaces and has all its rights still.
    pub fn apply(&self) -> Result<()> {
        rustix::thread::set_no_new_privs(true)?;
        srt_sys::landlock::restrict_self(self.ruleset.as_fd())
            .context("applying the Landlock rules")?;
        filter::compile_strict(&profile(self.terms.calls))?.load()?;
        let listener = srt_guard::filter(self.terms.calls)
            .load_with_listener()
            .context("loading the guard's filter")?;
        self.gate
            .send(&Notice::Listener, &[listener.as_fd()])
            .context("reaching the guard")
    }
}

/// The variables of `process`, by name and value.
pub fn variables(process: &Process) -> Vec<(OsString, OsString)> {
    let entries = process.env().iter().flatten();
    let pairs = entries.filter_map(|entry| entry.split_once('='));
    pairs
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// Variables as a spec writes them.
pub fn joined(variables: &[(OsString, OsString)]) -> impl Iterator<Item = String> {
    variables
        .iter()
        .map(|(name, value)| format!("{}={}", name.display(), value.display()))
}
