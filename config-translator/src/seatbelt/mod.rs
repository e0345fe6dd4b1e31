//! The Seatbelt profile that enforces a policy on macOS.
//!
//! Seatbelt takes the last rule that matches, except that the denial of a named operation survives a
//! later allowance of its wildcard. The file rules need neither subtlety: each wildcard is allowed
//! once, and then only denied.

mod files;
mod hidden;
mod names;
mod pattern;
mod system;
mod tree;
mod union;

use std::path::{Path, PathBuf};

use tree::Filter;
pub use tree::Profile;

use crate::policy::Context;
use crate::policy::files::{FilePolicy, Layer};
use crate::settings::{Fallback, Settings};

/// How the name of each run's folder starts. A run sees no such folder but its own.
pub const FOLDER_PREFIX: &str = "srt-run-";

/// Settings that Seatbelt cannot enforce.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// What is particular to one run.
#[derive(Clone, Debug)]
pub struct Run {
    /// Marks this run's refusals in the system's log.
    pub tag: String,
    /// The proxy's port on the loopback.
    pub proxy_port: u16,
    /// A resolved folder, named with [`FOLDER_PREFIX`], for what the sandbox gives its workload.
    pub folder: PathBuf,
    /// The caller's terminals.
    pub terminals: Vec<String>,
    /// Files to hide beyond the policy's: those that Linux would mask.
    pub hidden: Vec<PathBuf>,
}

impl Run {
    /// The workload's `TMPDIR`.
    pub fn temp(&self) -> PathBuf {
        self.folder.join("tmp")
    }

    /// `context`, with this run's temporary folder as the only private one.
    pub fn place(&self, context: Context) -> Context {
        Context {
            private: vec![self.temp()],
            ..context
        }
    }
}

/// The profile for `settings`, whose file rules are `policy`, made in a context that `run` placed.
pub fn profile(settings: &Settings, policy: &FilePolicy, run: &Run) -> Result<Profile, Error> {
    refuse_unenforceable(settings)?;
    let [layer] = policy.layers() else {
        return Err(Error("Seatbelt takes one layer of settings".to_owned()));
    };
    let mut profile = Profile::new(&run.tag);
    system::open(&mut profile, settings);
    network(&mut profile, settings, layer, run)?;
    files::restrict(&mut profile, policy, layer, run)?;
    system::devices(&mut profile, settings, &run.terminals);
    profile.checked()
}

fn refuse_unenforceable(settings: &Settings) -> Result<(), Error> {
    const NO_CGROUPS: &str = "it has no way to limit a group of processes; remove the key";
    let resources = &settings.resources;
    let keys = [
        (resources.memory.is_some(), "resources.memory", NO_CGROUPS),
        (resources.cpus.is_some(), "resources.cpus", NO_CGROUPS),
        (resources.pids.is_some(), "resources.pids", NO_CGROUPS),
        (
            !settings.network.publish.is_empty(),
            "network.publish",
            "the sandbox shares the host's loopback; use network.allowLocalBinding",
        ),
    ];
    keys.into_iter()
        .find(|(set, ..)| *set)
        .map_or(Ok(()), |(_, key, why)| {
            Err(Error(format!("{key} cannot be enforced on macOS: {why}")))
        })
}

fn network(
    profile: &mut Profile,
    settings: &Settings,
    layer: &Layer,
    run: &Run,
) -> Result<(), Error> {
    profile.comment("The network");
    // Outbound traffic is never filtered by its local end, which an unbound socket always matches.
    let remote = |port: &dyn std::fmt::Display| Filter::Ip("remote", format!("localhost:{port}"));
    // `NO_PROXY` names loopback, so what is allowed there, with no rule on its requests, is reached directly.
    let rules = crate::policy::network::NetworkPolicy::new(std::slice::from_ref(settings))
        .map_err(|error| Error(error.to_string()))?;
    let listed = settings
        .network
        .allowed_domains
        .iter()
        .filter_map(|entry| crate::policy::network::HostName::parse_with_port(entry).ok());
    let listed = Vec::from_iter(listed.filter_map(|(host, port)| {
        port.filter(|port| {
            host.is_loopback()
                && rules.may_connect(&host, *port).allowed
                && rules.scrutiny(&host, *port).opaque_rule.is_none()
        })
    }));
    let ports = std::iter::once(&run.proxy_port)
        .chain(&settings.network.allow_local_ports)
        .chain(&listed);
    profile.allow("network-outbound", ports.map(|port| remote(port)));
    if settings.network.allow_local_binding {
        // "localhost" would miss the mapped addresses that a dual-stack socket binds.
        profile.allow(
            "network-bind network-inbound",
            [Filter::Ip("local", "*:*".into())],
        );
        profile.allow("network-outbound", [remote(&"*")]);
    }

    let mut sockets = match &layer.sockets {
        Some(listed) => pattern::covered(listed)?,
        None => vec![Filter::subpath("/")],
    };
    // Not otherwise, since a host's socket could be moved there from any writable folder.
    if settings.default == Some(Fallback::Allow) {
        sockets.push(pattern::subpath(&run.temp())?);
        let tmux = pattern::matching(Path::new("/private/tmp"), "tmux-[0-9]+")?;
        profile.deny("file-write-unlink", [tmux]);
    }
    if !sockets.is_empty() {
        profile.allow("system-socket", [Filter::Words("socket-domain", "AF_UNIX")]);
    }
    let opens_some = !sockets.is_empty();
    profile.allow("network-bind network-inbound network-outbound", sockets);
    // The control sockets of every sandbox.
    profile.deny(
        "network-outbound",
        opens_some.then(|| Filter::regex(r"/\.sandboxes/")),
    );
    Ok(())
}
