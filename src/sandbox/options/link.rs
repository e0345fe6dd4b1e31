//! `srt`'s end of the link to the library.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::BufReader;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use anyhow::{Context, Result, ensure};
use config_translator::policy::network::HostName;
use config_translator::settings::Settings;
use srt_protocol::control::{
    FromSrt, Greeting, LINK_VARIABLE, RELEASE, Sender, Start, ToSrt, receive,
};
use srt_proxy::Asker;

use super::update::Updater;
use crate::logs::{Log, Scope};

pub(super) struct Link {
    shared: Arc<Shared>,
    lines: Option<BufReader<UnixStream>>,
    answers: bool,
}

struct Shared {
    sender: Sender,
    questions: Mutex<Questions>,
}

#[derive(Default)]
struct Questions {
    asked: u64,
    open: HashMap<u64, mpsc::Sender<bool>>,
    /// The library has gone, so nothing more will be answered.
    closed: bool,
}

type Environment = Vec<(OsString, OsString)>;

impl Link {
    pub fn open() -> Result<(Self, Settings, Environment)> {
        const SILENT: &str = "the library sent no settings";
        let number = std::env::var(LINK_VARIABLE).ok();
        let number = number.and_then(|text| text.parse().ok()).context(SILENT)?;
        let stream = UnixStream::from(super::adopt(LINK_VARIABLE, number)?);
        let mut lines = BufReader::new(stream.try_clone()?);
        let Greeting { release } = receive(&mut lines).context(SILENT)?.context(SILENT)?;
        ensure!(
            release == RELEASE,
            "this srt is release {RELEASE} and the library is {release}; install the matching srt"
        );
        let start: Start = receive(&mut lines).context(SILENT)?.context(SILENT)?;
        let shared = Arc::new(Shared {
            sender: Sender::new(stream),
            questions: Mutex::default(),
        });
        let link = Self {
            shared,
            lines: Some(lines),
            answers: start.answers,
        };
        Ok((link, start.settings, start.environment))
    }

    pub fn log(&self) -> Log {
        let shared = Arc::clone(&self.shared);
        Log::new("the library", Scope::Violations, move |event| {
            shared.sender.send(&FromSrt::Event(Box::new(event)))
        })
    }

    pub fn asker(&self) -> Option<Asker> {
        let shared = Arc::clone(&self.shared);
        let ask: Asker = Arc::new(move |host, port| shared.ask(host, port));
        self.answers.then_some(ask)
    }

    pub fn listen(&mut self, updater: Arc<Updater>) -> Result<()> {
        let Some(lines) = self.lines.take() else {
            return Ok(());
        };
        let shared = Arc::clone(&self.shared);
        let thread = std::thread::Builder::new().name("link".into());
        let started = thread.spawn(move || shared.follow(lines, &updater));
        started.map(drop).context("cannot listen to the library")
    }
}

impl Shared {
    fn questions(&self) -> MutexGuard<'_, Questions> {
        self.questions
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn ask(&self, host: &HostName, port: u16) -> bool {
        let (reply, answer) = mpsc::channel();
        let mut questions = self.questions();
        if questions.closed {
            return false;
        }
        questions.asked += 1;
        let question = questions.asked;
        questions.open.insert(question, reply);
        drop(questions);
        let host = host.to_string();
        if self
            .sender
            .send(&FromSrt::Ask {
                question,
                host,
                port,
            })
            .is_err()
        {
            self.questions().open.remove(&question);
        }
        answer.recv().unwrap_or(false)
    }

    fn follow(&self, mut lines: BufReader<UnixStream>, updater: &Updater) {
        while let Ok(Some(message)) = receive(&mut lines) {
            match message {
                ToSrt::Update(settings) => {
                    let problem = updater.apply(*settings).err().map(|e| e.to_string());
                    // A library that has gone ends the loop at the next read.
                    let _ = self.sender.send(&FromSrt::Updated(problem));
                }
                ToSrt::Answer { question, allowed } => {
                    if let Some(reply) = self.questions().open.remove(&question) {
                        // The asker waits for nothing else.
                        let _ = reply.send(allowed);
                    }
                }
            }
        }
        let mut questions = self.questions();
        questions.closed = true;
        questions.open.clear();
    }
}
