//! The control protocol: what a sandbox and its owner say to each other. `docs/control.md`
//! describes it for those who write a client.

mod client;
mod connection;
mod registry;
mod review;
mod text;

use std::fmt;

pub use client::{Client, Error};
pub use connection::{Connection, MAX_LINE, Sender, read_message};
pub use registry::{Claim, FOLDER, MAX_NAME, Registry};
pub use review::{About, Decision, HttpRequest, MAX_BODY, Purpose, Responded, Review};
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use text::Text;

use crate::events::Event;

/// Fields and messages may be added within a version. None is removed or changes its meaning.
pub const PROTOCOL: u32 = 1;
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// Holds the number of the descriptor on which `srt --linked` finds its connection.
pub const LINK_VARIABLE: &str = "SRT_LINK_FD";

/// What a client sends.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Request {
    Hello(Hello),
    Create(Create),
    Describe,
    /// It carries the command's three standard descriptors, or names lent ones.
    Spawn(Spawn),
    /// Gives this connection up, to become a standard descriptor of a command.
    Lend,
    /// For the connection's command, or with `tree` for all that it has started.
    Signal {
        signal: i32,
        #[serde(default)]
        tree: bool,
    },
    Update {
        settings: Value,
    },
    Grant(Grant),
    Revoke(Grant),
    Watch {
        #[serde(default)]
        events: bool,
        #[serde(default)]
        questions: bool,
    },
    Answer(Reply),
    /// It has no outcome.
    Decide {
        id: u64,
        decision: Decision,
    },
    Close,
}

/// What a sandbox sends.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Response {
    Hello(Hello),
    /// `fixed` has the keys of an update that differ but cannot change.
    Done {
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        fixed: Vec<String>,
    },
    Error {
        kind: ErrorKind,
        message: String,
    },
    Description(Description),
    /// It carries the master of the command's terminal, if there is one.
    Started {
        command: u32,
    },
    Lent {
        id: u64,
    },
    Stopped,
    Exited(Exit),
    Event {
        event: Box<Event>,
    },
    Question(Question),
    Review(Box<Review>),
    Responded(Responded),
    /// The question no longer waits.
    Settled {
        id: u64,
    },
}

impl Response {
    pub const DONE: Self = Self::Done { fixed: Vec::new() };

    /// An error that names a key of the settings is about them. Any other is the sandbox's.
    pub fn failure(error: &anyhow::Error) -> Self {
        let of_settings = error.chain().any(|cause| {
            cause.is::<config_translator::policy::Error>()
                || cause.is::<config_translator::settings::Error>()
        });
        let kind = if of_settings {
            ErrorKind::Settings
        } else {
            ErrorKind::Sandbox
        };
        Self::Error {
            kind,
            message: format!("{error:#}"),
        }
    }
}

/// The first message of each side. Its first two fields never change.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub protocol: u32,
    #[serde(default)]
    pub release: String,
    /// What `srt --client` was told to call its command.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

impl Hello {
    pub fn own() -> Self {
        Self {
            protocol: PROTOCOL,
            release: RELEASE.to_owned(),
            label: None,
        }
    }

    /// Refuses a peer that speaks another version.
    pub fn check(&self) -> Result<(), String> {
        let (protocol, release) = (self.protocol, crate::events::printable(&self.release));
        match protocol {
            PROTOCOL => Ok(()),
            _ => Err(format!(
                "release {release} speaks control protocol {protocol}, and release {RELEASE} speaks {PROTOCOL}; use one release for both"
            )),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ErrorKind {
    Settings,
    Sandbox,
    Protocol,
}

/// What the client that started `srt` asks of it.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Create {
    /// Without them the command line says where they are.
    pub settings: Option<Value>,
    /// Without it the process's own is used.
    pub environment: Option<Vec<(Text, Text)>>,
    /// What to ask this client about where no rule decides.
    pub asks: Vec<Access>,
    /// This client decides on requests.
    pub reviews: bool,
    /// It can only lower `resources.timeout`.
    pub timeout_ms: Option<u64>,
}

/// A command to start in a sandbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spawn {
    pub command: Vec<Text>,
    /// Without it the command starts in the workspace.
    pub directory: Option<Text>,
    /// Without it the command gets the one that the sandbox was created with.
    pub environment: Option<Vec<(Text, Text)>>,
    pub timeout_ms: Option<u64>,
    /// The standard descriptors, from a client that cannot pass any.
    pub lent: Option<[u64; 3]>,
}

/// How a command ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Exit {
    pub status: u8,
    pub timed_out: bool,
    /// Its id in the undo record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Description {
    /// It has none if it could not make a socket.
    pub name: Option<String>,
    /// The path of that socket.
    pub socket: Option<String>,
    pub workspace: String,
    /// The one that it ends with.
    pub command: Option<String>,
    /// Seconds since 1970.
    pub started: u64,
    pub pid: u32,
    pub settings_file: Option<String>,
    pub is_container: bool,
    /// How many wait for an answer.
    pub questions: usize,
}

/// What can be granted, revoked and asked about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "camelCase")]
pub enum Access {
    /// Reading a file or folder
    Read,
    /// Changing a file or folder
    Write,
    /// Reaching a host
    Connect,
    /// Making a port inside reachable from outside
    Publish,
    /// Sending what a network rule asks about. It is answered, and not granted
    #[value(skip)]
    Request,
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Grant {
    pub access: Access,
    /// A path, an entry of `allowedDomains`, or one of `publish`.
    pub target: String,
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.access, self.target)
    }
}

/// An act that waits for the owner's word.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Question {
    /// What an answer names it by.
    pub id: u64,
    /// The kind of act.
    pub access: Access,
    /// An absolute path with no symlink in it, `host:port`, or a method and a URL.
    pub target: String,
    /// A wider target that the owner may rather grant, such as the folder.
    pub wider: Option<String>,
    /// The program that tries it, when that is known.
    pub program: Option<String>,
    /// What the rule that asks says about it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Any yes counts as `once`.
    #[serde(
        default,
        rename = "onceOnly",
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub once_only: bool,
}

impl Question {
    /// It gets its id when it is asked.
    pub fn new(
        access: Access,
        target: String,
        wider: Option<String>,
        program: Option<String>,
    ) -> Self {
        Self {
            id: 0,
            access,
            target,
            wider,
            program,
            reason: None,
            once_only: false,
        }
    }

    /// What a lasting yes would grant.
    pub fn grant(&self, wider: bool) -> Grant {
        let target = self
            .wider
            .as_ref()
            .filter(|_| wider)
            .unwrap_or(&self.target);
        Grant {
            access: self.access,
            target: target.clone(),
        }
    }
}

/// The owner's word on a [`Question`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Answer {
    /// Yes, for the acts that wait now.
    Once,
    /// Yes, for as long as the sandbox runs.
    Run,
    /// The same, and whoever answers writes it into the settings file.
    Save,
    /// No.
    No,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reply {
    pub id: u64,
    pub answer: Answer,
    /// It is about the question's wider target.
    #[serde(default)]
    pub wider: bool,
}
