//! Cleans up after an `srt` that was killed, since macOS ends no child with its parent.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// Collects process groups until its input ends, which happens only when `srt` dies.
const SCRIPT: &str = r#"
while read -r group; do set -- "$@" "-$group"; done
[ $# = 0 ] || kill -s KILL -- "$@"
/bin/rm -rf -- "$0"
"#;

/// A shell outside the sandbox that waits for this process to die. Dropping it dismisses it.
pub struct Sweeper(Child);

impl Sweeper {
    /// Starts one that will remove `folder`.
    pub fn start(folder: &Path) -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", SCRIPT]).arg(folder).env_clear();
        shell.stdin(Stdio::piped()).stdout(Stdio::null());
        shell.stderr(Stdio::null()).process_group(0);
        shell.spawn().map(Self)
    }

    /// Starts `command` as a process group that it will kill too. The child names itself before it
    /// runs anything, so there is no moment at which the death of this process would spare it.
    pub fn start_group(&self, mut command: Command) -> io::Result<Child> {
        let input = self.0.stdin.as_ref().ok_or(io::ErrorKind::BrokenPipe)?;
        command.process_group(0);
        srt_sys::announce::spawn(command, input.as_fd())
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        // Both fail only if it has gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
