//! The node's `eventLog`. A sidecar cannot open a file, so a process beside it does, for each write. That
//! way the log can be rotated.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use srt_protocol::events::Event;
use srt_sandbox::launch::helper;
use srt_sandbox::logs::{Log, Scope};

/// Gives the pipe to that process, unless `path` is not a plain file. It ends when the pipe does.
pub fn start(path: &Path) -> Result<Option<std::io::PipeWriter>> {
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Ok(None);
    }
    let open = || {
        std::fs::File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(path)
    };
    open().with_context(|| format!("eventLog: cannot open the log {}", path.display()))?;
    let (reader, writer) = std::io::pipe()?;
    helper::fork(c"srt-log", None, &[reader.as_fd()], |_| {
        nix::sys::signal::SigSet::all().thread_block()?;
        helper::detach()?;
        for line in BufReader::new(&reader).lines() {
            let _ = open().and_then(|mut file| file.write_all((line? + "\n").as_bytes()));
        }
        Ok(())
    })?;
    Ok(Some(writer))
}

pub fn open(path: &Path, pipe: Option<&std::io::PipeWriter>) -> std::io::Result<Log> {
    let Some(mut pipe) = pipe.map(std::io::PipeWriter::try_clone).transpose()? else {
        return Log::open(path, Scope::Violations);
    };
    Ok(Log::new(
        path.display().to_string(),
        Scope::Violations,
        move |event: Event| pipe.write_all(event.to_line().as_bytes()),
    ))
}
