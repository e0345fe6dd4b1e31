//! A scene that is wired to the mock hosts.

use std::ops::Deref;
use std::process::Command;

use integration::hosts::{Internet, with_internet};
use integration::{Outcome, Run, Scene, User, each_user, require};
use serde_json::{Value, json};

/// The ways to reach a host that `wire` knows.
pub const LISTENERS: [&str; 3] = ["connect", "socks", "tcp"];
/// The same for curl, and plain requests to the proxy as well.
pub const CURLS: [&str; 4] = [
    "curl -sS --noproxy ''",
    "curl -sS --noproxy '' --proxytunnel",
    "curl -sS --noproxy '' --proxy $FTP_PROXY",
    "curl -sS --noproxy '*'",
];
pub const BLOCKED: &str = "Connection blocked by network allowlist";

pub struct Rig<'a> {
    pub net: &'a Internet,
    pub scene: &'a Scene,
}

/// Runs `test` as an ordinary user and as root, each time with new hosts.
pub fn rigged(test: impl Fn(&Rig<'_>) + Sync) {
    each_user(|scene| with_internet(|net| test(&Rig { net, scene })));
}

/// For tests that take long, and in which the user makes no difference.
pub fn rigged_once(test: impl Fn(&Rig<'_>) + Sync) {
    let scene = &Scene::new(User::Ordinary);
    with_internet(|net| test(&Rig { net, scene }));
}

impl Deref for Rig<'_> {
    type Target = Scene;

    fn deref(&self) -> &Scene {
        self.scene
    }
}

impl Rig<'_> {
    pub fn allow(&self, hosts: &[&str]) -> &Self {
        self.network(json!({"allowedDomains": hosts}))
    }

    pub fn network(&self, network: Value) -> &Self {
        self.settings(json!({"network": network}))
    }

    /// Sets the settings, with the working directory and the home folder writable.
    pub fn settings(&self, mut settings: Value) -> &Self {
        settings["filesystem"] = json!({"allowWrite": [".", "~"]});
        self.set(settings);
        self
    }

    /// A script in the sandbox, on a machine that trusts the mock CA.
    pub fn script(&self, script: &str) -> Command {
        let mut command = self.srt();
        command.args(["sh", "-c", script]);
        command.env("SSL_CERT_FILE", &self.net.ca);
        command
    }

    pub fn sh(&self, script: &str) -> Outcome {
        self.script(script).run()
    }

    /// Whether a test that needs `program` can go on.
    pub fn has_program(&self, program: &str) -> bool {
        let found = self.outside(&format!("command -v {program}"));
        require(found.code == Some(0), program)
    }

    /// What the proxy's listener answers to these bytes, written as for printf(1).
    pub fn ask_proxy(&self, bytes: &str) -> String {
        let script = format!("printf '{bytes}' | wire tcp 127.0.0.1 ${{HTTP_PROXY##*:}}");
        self.sh(&script).ok().to_owned()
    }
}

/// The options with which curl prints only the status.
pub const STATUS: &str = "-o /dev/null -w '%{http_code}'";
