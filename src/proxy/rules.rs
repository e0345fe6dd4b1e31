//! The rules in force, which can be replaced while the sandbox runs.

use config_translator::policy::network::{Error, NetworkPolicy};
use tokio::sync::watch;

/// A handle on a proxy's rules, for any thread.
#[derive(Clone)]
pub struct Rules {
    current: watch::Sender<NetworkPolicy>,

    /// The CA and the hidden paths were made for these.
    first: NetworkPolicy,
}

impl Rules {
    pub(super) fn new(policy: NetworkPolicy) -> Self {
        Self {
            current: watch::Sender::new(policy.clone()),
            first: policy,
        }
    }

    pub(super) fn watch(&self) -> watch::Receiver<NetworkPolicy> {
        self.current.subscribe()
    }

    /// Puts `policy` in force and closes the connections that it denies. An error changes nothing.
    pub fn replace(&self, policy: NetworkPolicy) -> Result<(), Error> {
        let needs_restart = |key, entry| Error {
            key,
            entry,
            problem: "it was not there at the start; start the sandbox again to add it".into(),
        };
        if policy.terminates_tls() && !self.first.terminates_tls() {
            return Err(needs_restart("network", "tlsTerminate".into()));
        }
        if policy
            .mitm_socket()
            .is_some_and(|socket| Some(socket) != self.first.mitm_socket())
        {
            return Err(needs_restart("network.mitmProxy", "socketPath".into()));
        }
        self.current.send_replace(policy);
        Ok(())
    }
}
