//! What a workload may do, as pure questions. A policy is a stack of layers, and an act must pass
//! every layer.

pub mod caches;
mod context;
pub mod environment;
pub mod files;
pub mod git;
pub mod network;
mod verdict;

pub use context::{Context, PRIVATE_TEMP, TMP};
use environment::EnvironmentPolicy;
use files::FilePolicy;
use network::NetworkPolicy;
pub use verdict::{Rule, Verdict};

use crate::settings::{Settings, spelling};

/// An entry of the settings that cannot be enforced.
pub type Error = network::Error;

/// Every rule of every layer.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// Files and Unix sockets.
    pub files: FilePolicy,
    /// Hosts and requests.
    pub network: NetworkPolicy,
    /// Environment variables.
    pub environment: EnvironmentPolicy,
}

impl Policy {
    /// Checks the rules and resolves their paths on this filesystem. The first layer is the
    /// outermost. Presets must have been expanded.
    pub fn new(layers: &[Settings], context: &Context) -> Result<Self, Error> {
        let network = NetworkPolicy::new(layers)?;
        network.check_credentials(layers)?;
        for settings in layers {
            spelling::paths::check(settings, context)?;
        }
        Ok(Self {
            files: FilePolicy::new(layers, context, network.holds_password())?,
            environment: EnvironmentPolicy::new(layers)?,
            network,
        })
    }
}
