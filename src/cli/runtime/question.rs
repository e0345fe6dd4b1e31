//! One act that the policy can be asked about, and `explain`, which asks.

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::ValueEnum;
use config_translator::policy::files::resolve;
use config_translator::policy::git::PathCache;
use config_translator::policy::network::HostName;
use config_translator::policy::{Policy, Verdict};
use srt_protocol::events::{AuditRecord, Event, Operation, printable};
use srt_workspace::sources::runtime_config_paths;

use super::source::Source;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Question {
    Read(PathBuf),
    Write(PathBuf),
    Socket(PathBuf),
    /// Without a port, whether any may be reached.
    Host(HostName, Option<u16>),
}

impl Question {
    pub fn ask(&self, policy: &Policy, cache: &mut PathCache) -> Verdict {
        match self {
            Self::Read(path) => policy.files.may_read(path),
            Self::Write(path) => policy.files.may_write_with(cache, path),
            Self::Socket(path) => policy.files.may_connect_unix(path),
            Self::Host(host, Some(port)) => policy.network.may_connect(host, *port),
            Self::Host(host, None) => policy.network.may_resolve(host),
        }
    }

    pub fn target(&self) -> String {
        match self {
            Self::Read(path) | Self::Write(path) | Self::Socket(path) => path.display().to_string(),
            Self::Host(host, Some(port)) => format!("{host}:{port}"),
            Self::Host(host, None) => host.to_string(),
        }
    }

    fn operation(&self) -> Operation {
        match self {
            Self::Read(_) => Operation::FileRead,
            Self::Write(_) => Operation::FileWrite,
            Self::Socket(_) => Operation::UnixConnect,
            Self::Host(..) => Operation::NetworkOutbound,
        }
    }
}

impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.operation(), self.target())
    }
}

#[derive(Debug, clap::Args)]
pub struct Explain {
    #[command(flatten)]
    source: Source,
    /// What the command would do
    #[arg(value_name = "ACT")]
    kind: Kind,
    /// A path; or to connect: HOST, HOST:PORT, a URL or a Unix socket's path
    target: PathBuf,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Kind {
    Read,
    Write,
    Connect,
}

impl Explain {
    pub fn run(self) -> Result<ExitCode> {
        anyhow::ensure!(
            self.target.as_os_str().len() <= 4096,
            "a target may have at most 4096 bytes"
        );
        let mut context = self.source.context()?;
        context.sources.extend(runtime_config_paths());
        let loaded = self.source.load_in(context)?;
        let path = || {
            let anchored = self
                .target
                .to_str()
                .and_then(|text| loaded.context.anchor(text));
            let (start, rest) = anchored
                .map_or((&*loaded.context.cwd, &*self.target), |(start, rest)| {
                    (start, rest.as_ref())
                });
            start.join(rest)
        };
        let (written, files) = (path(), &loaded.policy.files);
        let path = || resolve(&written).path;
        let text = self.target.to_string_lossy();
        let question = match self.kind {
            Kind::Read => Question::Read(path()),
            Kind::Write => Question::Write(path()),
            Kind::Connect if text.starts_with(['/', '.', '~']) => Question::Socket(path()),
            Kind::Connect => host(&text)?,
        };
        let verdict = match question {
            Question::Read(_) => files.as_started(|files| files.may_open_to_read(&written)),
            Question::Write(_) => files.as_started(|files| files.may_open_to_write(&written)),
            _ => question.ask(&loaded.policy, &mut PathCache::default()),
        };
        let event = Event::new(AuditRecord::new(
            question.operation(),
            question.target(),
            &verdict,
        ));
        let rule = match (&event.rule.entry, &event.fix) {
            (None, Some(fix)) if fix.key == event.rule.key => {
                format!("no entry of {} matches", fix.key)
            }
            _ => event.rule.to_string(),
        };
        let outcome = if event.allowed { "allowed" } else { "denied" };
        let mut lines = vec![format!("{outcome}: {question}"), format!("rule: {rule}")];
        let reason = loaded.policy.network.reason(&verdict.rule);
        lines.extend(reason.map(|reason| format!("reason: {reason}")));
        lines.extend(event.fix.map(|fix| format!("to allow it: {fix}")));
        super::print(
            lines
                .iter()
                .map(|line| printable(line) + "\n")
                .collect::<String>(),
        )?;
        Ok(ExitCode::from(u8::from(!event.allowed)))
    }
}

fn host(text: &str) -> Result<Question> {
    let (authority, usual_port) = match text.split_once("://") {
        None => (text, None),
        Some((scheme, rest)) => {
            let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
            let port = match scheme.to_ascii_lowercase().as_str() {
                "http" | "ws" => Some(80),
                "https" | "wss" => Some(443),
                "ssh" => Some(22),
                _ => None,
            };
            (authority.rsplit('@').next().unwrap_or(authority), port)
        }
    };
    let (host, port) = HostName::parse_with_port(authority)
        .with_context(|| format!("cannot read {authority:?} as HOST or HOST:PORT"))?;
    Ok(Question::Host(host, port.or(usual_port)))
}
