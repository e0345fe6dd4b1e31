//! One sandbox as the guard knows it: the outermost, or one nested inside it.

use std::net::SocketAddr;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use config_translator::policy::Policy;
use config_translator::policy::git::PathCache;
use serde::{Deserialize, Serialize};
use srt_protocol::events::AuditRecord;
use srt_protocol::relay::Report;
use srt_sys::channel::Channel;

/// Which acts are reported, beyond refused writes and connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Watch {
    #[default]
    Nothing,
    /// Refused reads, and which program made each connection.
    Refusals,
    /// Also the files that change and the programs that run.
    Everything,
}

/// What a guard works from.
pub struct Setup {
    /// With its read patterns expanded.
    pub policy: Policy,
    /// The other end is the proxy's `Listeners::guard`.
    pub proxy: Channel,
    /// The addresses of the proxy's `Listeners::relay`.
    pub relay: Vec<SocketAddr>,
    /// Carries a [`Report`] in each message.
    pub events: Channel,
    pub watch: Watch,
}

#[derive(Clone)]
pub struct Domain {
    /// 0 for the outermost. A later domain has a higher one.
    pub id: u64,
    pub parent: Option<Arc<Domain>>,
    /// Its file rules include those of the domains around it.
    pub policy: Policy,
    pub proxy: Arc<Channel>,
    pub relay: Vec<SocketAddr>,
    pub events: Arc<Channel>,
    pub watch: Watch,
    /// It has no namespaces of its own, so others use its loopback and show in its `/proc`.
    pub shares_namespaces: bool,
    git_paths: Arc<RwLock<PathCache>>,
    /// Of its rules, by [`weight_of`].
    pub weight: usize,
}

/// Roughly the memory that a policy takes, if it came from `text` bytes of settings. Short entries
/// grow the most, and what a pattern matches is not in the text.
pub fn weight_of(policy: &Policy, text: usize) -> usize {
    let layers = policy.files.layers().iter();
    let sets = layers.flat_map(|layer| {
        [
            &layer.deny_read,
            &layer.allow_read,
            &layer.deny_write,
            &layer.allow_write,
            &layer.pinned,
        ]
    });
    let paths = sets.flat_map(|set| {
        set.literals()
            .map(|(path, _)| path)
            .chain(set.globs().map(|(glob, _)| glob.base()))
    });
    64 * text
        + paths
            .map(|path| 3 * path.as_os_str().len() + 256)
            .sum::<usize>()
}

impl Domain {
    pub fn new(setup: Setup, shares_namespaces: bool) -> Self {
        Self {
            id: 0,
            parent: None,
            weight: weight_of(&setup.policy, 0),
            policy: setup.policy,
            proxy: setup.proxy.into(),
            relay: setup.relay,
            events: setup.events.into(),
            watch: setup.watch,
            shares_namespaces,
            git_paths: Arc::default(),
        }
    }

    pub fn inside(parent: Arc<Self>, id: u64, mut setup: Setup, weight: usize) -> Self {
        setup.policy.files = parent.policy.files.narrowed(setup.policy.files);
        setup.watch = setup.watch.max(parent.watch);
        Self {
            id,
            parent: Some(parent),
            weight,
            ..Self::new(setup, true)
        }
    }

    pub fn git_paths(&self) -> RwLockReadGuard<'_, PathCache> {
        self.git_paths
            .read()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub fn git_paths_mut(&self) -> RwLockWriteGuard<'_, PathCache> {
        self.git_paths
            .write()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// This domain and those around it.
    pub fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |domain| domain.parent.as_deref())
    }

    pub fn outermost(&self) -> &Self {
        self.chain().last().unwrap_or(self)
    }

    /// The ids of the chain. What a domain makes counts as made inside each of them.
    pub fn ids(&self) -> Vec<u64> {
        self.chain().map(|domain| domain.id).collect()
    }

    pub fn report(&self, act: AuditRecord) {
        let act = &Report::Act(act);
        for domain in self.chain() {
            // A nested sandbox's channel does not block, so one that never reads loses its events.
            let _ = domain.events.send(act, &[]);
        }
    }
}
