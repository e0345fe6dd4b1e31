//! `approve`: answering a sandbox's questions, at a terminal or from a program.

use std::collections::VecDeque;
use std::io::{BufRead, IsTerminal, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;

use anyhow::{Context, Result};
use srt_protocol::control::{
    Access, Answer, Description, MAX_LINE, Question, Reply, Request, Response, Sender,
};
use srt_protocol::events::{escaped_line, printable};

use super::running::{Choice, Running};

#[derive(Debug, clap::Args)]
pub struct Approve {
    #[command(flatten)]
    sandbox: Choice,
    /// Print a line of JSON for each question, and read lines of {"id": …, "answer": …}
    #[arg(long)]
    json: bool,
}

enum Input {
    Sandbox(Response),
    Line(String),
    /// The sandbox has ended.
    Ended,
    /// So has our input.
    Closed,
}

struct Desk {
    is_json: bool,
    sandbox: Description,
    sender: Sender,
    /// The first is the one on the screen.
    waiting: VecDeque<Question>,
    /// The answers whose outcomes are still to come.
    sent: VecDeque<Option<(Question, Reply)>>,
}

impl Approve {
    pub fn run(self, root: Option<&Path>) -> Result<()> {
        let Running {
            mut client,
            description,
        } = self.sandbox.reach(root)?;
        let sender = client.connection.sender.clone();
        sender.send(&Request::Watch {
            events: false,
            questions: true,
        })?;
        // The questions that wait come before this one's answer, and before any line is read.
        sender.send(&Request::Describe)?;
        let (inputs, input) = mpsc::channel();
        let lines = inputs.clone();
        std::thread::spawn(move || {
            while let Ok(Some(response)) = client.connection.receive() {
                let _ = inputs.send(Input::Sandbox(response));
            }
            let _ = inputs.send(Input::Ended);
        });
        let mut reader = Some(move || {
            let mut stdin = std::io::stdin().lock();
            let mut line = Vec::new();
            while std::io::Read::take(&mut stdin, MAX_LINE)
                .read_until(b'\n', &mut line)
                .is_ok_and(|count| count > 0)
            {
                let _ = lines.send(Input::Line(
                    String::from_utf8_lossy(&std::mem::take(&mut line))
                        .trim()
                        .to_owned(),
                ));
            }
            let _ = lines.send(Input::Closed);
        });
        if !self.json {
            eprintln!(
                "Waiting for the questions of {}. Ctrl-C leaves them unanswered.",
                description.name.as_deref().unwrap_or_default()
            );
        }
        let mut desk = Desk {
            is_json: self.json,
            sandbox: description,
            sender,
            waiting: VecDeque::new(),
            sent: [None].into(),
        };
        let mut is_closed = false;
        while !is_closed || !desk.sent.is_empty() {
            match input.recv()? {
                Input::Sandbox(Response::Description(_)) => {
                    _ = reader.take().map(std::thread::spawn)
                }
                Input::Sandbox(response) => desk.hear(response)?,
                Input::Line(line) if line.is_empty() => {}
                Input::Line(line) => desk
                    .read(&line)
                    .unwrap_or_else(|error| eprintln!("srt-runtime: {error:#}")),
                Input::Closed => is_closed = true,
                Input::Ended => {
                    // An answer can be the last thing that a command waited for.
                    desk.sent
                        .drain(..)
                        .flatten()
                        .for_each(|answered| save(&desk.sandbox, &answered));
                    break;
                }
            }
            is_closed &= reader.is_none();
        }
        Ok(())
    }
}

fn save(sandbox: &Description, (question, reply): &(Question, Reply)) {
    if reply.answer == Answer::Save {
        super::grants::save(sandbox, &question.grant(reply.wider))
            .unwrap_or_else(|error| eprintln!("srt-runtime: {error:#}"));
    }
}

impl Desk {
    fn hear(&mut self, response: Response) -> Result<()> {
        match response {
            Response::Question(question) if self.is_json => {
                super::print(escaped_line(&question))?;
                self.waiting.push_back(question);
            }
            Response::Question(question) => {
                self.waiting.push_back(question);
                if self.waiting.len() == 1 {
                    notify(&sentence(&self.waiting[0]));
                    self.prompt()?;
                }
            }
            Response::Settled { id } => {
                let was_shown = self
                    .waiting
                    .front()
                    .is_some_and(|question| question.id == id);
                self.waiting.retain(|question| question.id != id);
                if was_shown && !self.is_json {
                    super::print("\nThat no longer waits.\n")?;
                    self.prompt()?;
                }
            }
            Response::Done { .. } => self
                .sent
                .pop_front()
                .flatten()
                .iter()
                .for_each(|answered| save(&self.sandbox, answered)),
            Response::Error { message, .. } => {
                self.sent.pop_front();
                eprintln!("srt-runtime: {}", printable(&message));
            }
            _ => {}
        }
        Ok(())
    }

    fn prompt(&self) -> Result<()> {
        let Some(question) = self.waiting.front() else {
            return Ok(());
        };
        // What was typed before a question showed is no answer to it.
        let _ = rustix::termios::tcflush(std::io::stdin(), rustix::termios::QueueSelector::IFlush);
        let (bold, plain) = if std::io::stdout().is_terminal() {
            ("\x1b[1m", "\x1b[0m")
        } else {
            ("", "")
        };
        let wider = question.wider.as_ref().map(|wider| {
            format!(
                "  With + after it, as in r+, the answer is for all of {}\n",
                printable(wider)
            )
        });
        let choices = if question.once_only {
            "  [o]nce   [n]o"
        } else {
            "  [o]nce   for this [r]un   [s]ave in the settings   [n]o"
        };
        super::print(format!(
            "\n{bold}{}{plain}\n{choices}\n{}> ",
            sentence(question),
            wider.unwrap_or_default()
        ))?;
        Ok(std::io::stdout().flush()?)
    }

    fn read(&mut self, line: &str) -> Result<()> {
        let reply: Reply = if self.is_json {
            serde_json::from_str(line)
                .context(r#"an answer looks like {"id": 1, "answer": "once"}"#)?
        } else {
            let id = self.waiting.front().context("no question waits")?.id;
            let word = line.trim_end_matches('+').to_lowercase();
            let answers = [
                ("once", Answer::Once),
                ("run", Answer::Run),
                ("save", Answer::Save),
                ("no", Answer::No),
            ];
            let answer = answers
                .iter()
                .find(|(name, _)| !word.is_empty() && name.starts_with(&word))
                .context("type o, r, s or n")?
                .1;
            Reply {
                id,
                answer,
                wider: line.ends_with('+'),
            }
        };
        let at = self
            .waiting
            .iter()
            .position(|question| question.id == reply.id)
            .with_context(|| format!("question {} does not wait", reply.id))?;
        self.sender.send(&Request::Answer(reply))?;
        self.sent
            .push_back(self.waiting.remove(at).map(|question| (question, reply)));
        if self.is_json { Ok(()) } else { self.prompt() }
    }
}

fn sentence(question: &Question) -> String {
    let act = match question.access {
        Access::Connect => "connect to".to_owned(),
        Access::Request => "send".to_owned(),
        other => other.to_string(),
    };
    let reason = question
        .reason
        .as_ref()
        .map(|reason| format!(" ({reason})"))
        .unwrap_or_default();
    printable(&format!(
        "{} wants to {act} {}{reason}",
        question.program.as_deref().unwrap_or("A command"),
        question.target
    ))
}

/// The text is an argument, and never part of a script.
fn notify(text: &str) {
    let mut command = Command::new(if cfg!(target_os = "macos") {
        "osascript"
    } else {
        "notify-send"
    });
    match cfg!(target_os = "macos") {
        true => command.args([
            "-e",
            "on run words",
            "-e",
            "display notification (item 1 of words) with title \"srt\"",
            "-e",
            "end run",
            "--",
            text,
        ]),
        false => command.args([
            "--app-name=srt",
            "--",
            "A sandbox asks",
            &text.replace('&', "&amp;"),
        ]),
    };
    std::thread::spawn(move || {
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status()
    });
}
