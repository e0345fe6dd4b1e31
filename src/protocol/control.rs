//! What the library and the `srt` that it started say to each other: JSON lines on a socket pair.
//! It is private, so both must be of one release.

use std::ffi::OsString;
use std::io::{self, BufRead, Read};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, PoisonError};

use config_translator::settings::Settings;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::events::Event;

/// Holds the number of the descriptor on which `srt --linked` finds its end.
pub const LINK_VARIABLE: &str = "SRT_LINK_FD";
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// Room for the largest settings and the largest environment.
const MAX_LINE: u64 = 32 << 20;

/// The library's first line, whose shape never changes.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub release: String,
}

/// Its second line.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub settings: Settings,
    pub environment: Vec<(OsString, OsString)>,
    /// Whether there is a callback to ask.
    pub answers: bool,
}

#[derive(Serialize, Deserialize)]
pub enum ToSrt {
    /// Each is answered with [`FromSrt::Updated`], in order.
    Update(Box<Settings>),
    Answer {
        question: u64,
        allowed: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub enum FromSrt {
    Event(Box<Event>),
    Ask {
        question: u64,
        host: String,
        port: u16,
    },
    /// With the reason, if the rules were not taken.
    Updated(Option<String>),
}

/// The sending half, which threads share.
pub struct Sender(Mutex<UnixStream>);

impl Sender {
    pub fn new(stream: UnixStream) -> Self {
        Self(Mutex::new(stream))
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        let stream = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        io::Write::write_all(&mut &*stream, &line)
    }
}

/// The next message, or `None` at the end.
pub fn receive<T: DeserializeOwned>(lines: &mut impl BufRead) -> io::Result<Option<T>> {
    let mut line = Vec::new();
    match lines.take(MAX_LINE).read_until(b'\n', &mut line)? {
        0 => Ok(None),
        _ => Ok(Some(serde_json::from_slice(&line)?)),
    }
}
