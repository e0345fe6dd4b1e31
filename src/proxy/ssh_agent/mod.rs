//! An ssh agent's socket that stands in front of the user's own, and passes on only what the settings allow.

mod filter;
mod known_hosts;

use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use config_translator::policy::{Rule, Verdict};
pub use filter::{Binding, Decision, Rules};
use srt_protocol::events::{AuditRecord, Operation, Reporter};

/// OpenSSH's own limit.
const MAX_MESSAGE: usize = 256 * 1024;
const MAX_CONNECTIONS: usize = 128;
const FAILURE: &[u8] = &[5];

pub struct SshAgent {
    pub listener: UnixListener,
    /// The user's own socket.
    pub upstream: PathBuf,
    pub rules: Rules,
}

fn read(mut stream: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = usize::try_from(u32::from_be_bytes(length))
        .ok()
        .filter(|length| *length <= MAX_MESSAGE);
    let mut message = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
    stream.read_exact(&mut message).map(|()| message)
}

fn write(mut stream: &UnixStream, message: &[u8]) -> io::Result<()> {
    let length = u32::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat())
}

impl SshAgent {
    /// Serves from threads of its own, until the process ends.
    pub fn serve(self, report: Reporter) -> io::Result<()> {
        let shared = Arc::new((self, report));
        let spawn = |work: Box<dyn FnOnce() + Send>| {
            std::thread::Builder::new()
                .name("ssh-agent".into())
                .spawn(work)
                .map(drop)
        };
        spawn(Box::new(move || {
            loop {
                match shared.0.listener.accept() {
                    Ok((client, _)) if Arc::strong_count(&shared) <= MAX_CONNECTIONS => {
                        let shared = Arc::clone(&shared);
                        let _ = spawn(Box::new(move || _ = shared.0.converse(&client, &shared.1)));
                    }
                    _ => std::thread::sleep(Duration::from_millis(20)),
                }
            }
        }))
    }

    fn converse(&self, client: &UnixStream, report: &Reporter) -> io::Result<()> {
        let upstream = UnixStream::connect(&self.upstream).inspect_err(|error| {
            let rule = Rule::entry("ssh agent", format!("yours cannot be reached: {error}"));
            report(AuditRecord::new(
                Operation::SshAgent,
                self.upstream.display().to_string(),
                &Verdict::deny(rule),
            ));
        })?;
        let mut binding = Binding::default();
        loop {
            let message = read(client)?;
            let passes = match self.rules.judge(&mut binding, &message) {
                Decision::Pass => true,
                Decision::Decline => false,
                Decision::Judged(target, verdict) => {
                    report(AuditRecord::new(Operation::SshAgent, target, &verdict));
                    verdict.allowed
                }
            };
            match passes {
                true => write(
                    client,
                    &write(&upstream, &message).and_then(|()| read(&upstream))?,
                )?,
                false => write(client, FAILURE)?,
            }
        }
    }
}
