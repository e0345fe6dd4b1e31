//! Running containerd on a machine.

use super::Machine;
use crate::eventually;

impl Machine<'_> {
    /// The shell command that stands for `systemctl restart containerd`.
    pub const RESTART_CONTAINERD: &'static str = "kill $(cat /run/containerd.pid)";

    /// Starts containerd with `more` at the end of its configuration.
    pub fn start_containerd(&self, more: &str) {
        self.write(
            "/etc/containerd/config.toml",
            format!("version = 2\n{more}"),
        );
        let mut command = self.command("sh -c");
        command.arg("while :; do containerd & echo $! >/run/containerd.pid; wait; done");
        self.daemon(
            "containerd",
            command.env("SSL_CERT_FILE", &self.internet.ca),
        );
        eventually("containerd answers", || {
            self.sh("test -S /run/containerd/containerd.sock && ctr version")
                .code
                == Some(0)
        });
    }

    /// Daemons that tune the host's kernel as they start get plain files to write to.
    pub fn shield_sysctls(&self) {
        let script = r#"for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
            copy=$(mktemp -p /run) && cat /proc/sys/$name >$copy && mount --bind $copy /proc/sys/$name
        done"#;
        self.sh(script).ok();
    }
}
