//! Changing the rules of a running sandbox.

use config_translator::policy::network::{Error, NetworkPolicy};
use config_translator::settings::{Settings, merge};

/// Puts new network rules in force.
pub struct Updater {
    started_with: Settings,
    replace: Box<dyn Fn(NetworkPolicy) -> Result<(), Error> + Send + Sync>,
}

impl Updater {
    pub fn new(
        started_with: Settings,
        replace: impl Fn(NetworkPolicy) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Self {
        Self {
            started_with,
            replace: Box::new(replace),
        }
    }

    /// Applies what can change, and gives the keys that differ but cannot.
    pub fn apply(&self, wanted: Settings) -> Result<Vec<String>, Error> {
        let (merged, fixed) = merge(&self.started_with, wanted.expanded());
        (self.replace)(NetworkPolicy::new(&[merged])?)?;
        Ok(fixed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_proxys_rules_change_and_the_rest_is_named() {
        let read = |text: &str| Settings::parse(text.as_bytes(), "test").unwrap();
        let running = r#"{"filesystem": {"allowWrite": ["."]},
            "network": {"allowedDomains": ["a.test"], "allowUnixSockets": ["/s"]}}"#;
        let wanted = r#"{"allowPty": true, "network": {"allowedDomains": ["b.test"]}}"#;
        let (merged, fixed) = merge(&read(running), read(wanted));
        assert_eq!(merged, read(&running.replace("a.test", "b.test")));
        assert_eq!(fixed, ["allowPty", "network.allowUnixSockets"]);
    }
}
