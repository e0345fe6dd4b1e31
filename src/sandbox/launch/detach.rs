//! Leaving a sandbox to run on after the command that made it.

use std::io::{Read, Write};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use rustix::process::{WaitOptions, waitpid};
use rustix::thread::UnshareFlags;

use super::status;

/// Tells the waiting parent that the sandbox runs.
pub struct Ready(std::io::PipeWriter);

impl Ready {
    pub fn announce(mut self, name: &str) -> Result<()> {
        // The sidecar can open nothing by now. Its input is `/dev/null`.
        rustix::stdio::dup2_stderr(rustix::stdio::stdin())?;
        rustix::process::chdir("/")?;
        Ok(self.0.write_all(name.as_bytes())?)
    }
}

/// Runs `serve` in a session of its own. Returns once that is ready, having printed the sandbox's name.
pub fn detach(serve: impl FnOnce(Ready) -> u8) -> Result<u8> {
    let (mut reader, writer) = std::io::pipe()?;
    let child = srt_sys::process::fork(UnshareFlags::empty(), || {
        // The caller may wait for any pipe that it left open to us.
        let alone = srt_sys::process::close_others(&[writer.as_fd()])
            .and_then(|()| rustix::process::setsid());
        if alone.is_ok() {
            serve(Ready(writer))
        } else {
            status::FAILURE
        }
        .into()
    })?;
    let mut name = String::new();
    reader.read_to_string(&mut name)?;
    if name.is_empty() {
        return Ok(status::of(
            waitpid(Some(child), WaitOptions::empty())?
                .context("the sandbox is gone")?
                .1,
        ));
    }
    let _ = writeln!(std::io::stdout(), "{name}");
    Ok(0)
}
