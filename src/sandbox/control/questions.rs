//! Acts that wait for the owner's word.

use std::collections::HashSet;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use config_translator::policy::{Rule, Verdict};
use srt_protocol::control::{Access, Answer, Grant, Question, Reply, Response, Sender};
use srt_protocol::events::{AuditRecord, Operation};

use super::{Session, lock};

/// So many are shown at once. The others wait their turn.
const MAX_SHOWN: usize = 16;
/// Past so many acts that wait, one more is refused.
const MAX_WAITING: usize = 4096;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

type Waiter = Box<dyn FnOnce(bool) + Send>;

#[derive(Default)]
pub struct Questions {
    board: Mutex<Board>,
    changed: Condvar,
}

#[derive(Default)]
struct Board {
    /// Oldest first.
    open: Vec<Open>,
    count: u64,
    watchers: Vec<Subscriber>,
    /// What a person has said no to, so that a program which tries again does not ask again.
    refused: HashSet<Grant>,
    /// The requests that have a lasting yes. No rule stands for those.
    approved: HashSet<Grant>,
    has_clock: bool,
    /// The program that was to answer has gone.
    is_deserted: bool,
}

struct Open {
    question: Question,
    waiters: Vec<Waiter>,
    deadline: Option<Instant>,
    is_shown: bool,
}

struct Subscriber {
    key: u64,
    sender: Sender,
    is_owner: bool,
}

impl Board {
    fn tell(&self, response: &Response) {
        // One that has gone is dropped by its own thread.
        self.watchers
            .iter()
            .for_each(|watcher| drop(watcher.sender.send(response)));
    }

    /// A program answers at its own pace. A person is not to be buried.
    fn show_next(&mut self) {
        let room = if self.has_program() {
            usize::MAX
        } else {
            MAX_SHOWN
        };
        for index in 0..self.open.len().min(room) {
            if !std::mem::replace(&mut self.open[index].is_shown, true) {
                self.tell(&Response::Question(self.open[index].question.clone()));
            }
        }
    }

    fn has_program(&self) -> bool {
        self.watchers.iter().any(|watcher| watcher.is_owner)
    }

    fn take(&mut self, is_due: impl Fn(&Open) -> bool) -> Vec<Open> {
        let taken: Vec<_> = self.open.extract_if(.., |open| is_due(open)).collect();
        for open in taken.iter().filter(|open| open.is_shown) {
            self.tell(&Response::Settled {
                id: open.question.id,
            });
        }
        self.show_next();
        taken
    }
}

impl Open {
    fn settle(self, is_allowed: bool) {
        self.waiters
            .into_iter()
            .for_each(|waiter| waiter(is_allowed));
    }
}

impl Questions {
    pub fn waiting(&self) -> usize {
        lock(&self.board).open.len()
    }

    /// Sends `sender` each question, those that wait first. Gives the key for [`Self::unwatch`].
    pub fn watch(&self, sender: Sender, is_owner: bool) -> u64 {
        let mut board = lock(&self.board);
        for open in board.open.iter().filter(|open| open.is_shown) {
            let _ = sender.send(&Response::Question(open.question.clone()));
        }
        board.count += 1;
        let key = board.count;
        board.watchers.push(Subscriber {
            key,
            sender,
            is_owner,
        });
        key
    }

    pub fn unwatch(&self, key: u64) {
        let mut board = lock(&self.board);
        let gone = board
            .watchers
            .extract_if(.., |watcher| watcher.key == key)
            .next();
        if gone.is_some_and(|watcher| watcher.is_owner) {
            board.is_deserted = true;
            board
                .take(|_| true)
                .into_iter()
                .for_each(|open| open.settle(false));
        }
    }

    pub fn forget_refusals(&self) {
        lock(&self.board).refused.clear();
    }
}

impl Session {
    /// `waiter` gets the answer, perhaps at once. Like questions share one.
    pub fn ask(self: &Arc<Self>, mut question: Question, waiter: Waiter) {
        let mut board = lock(&self.questions.board);
        let asked = question.grant(false);
        let is_full = board
            .open
            .iter()
            .map(|open| open.waiters.len())
            .sum::<usize>()
            >= MAX_WAITING;
        if is_full
            || board.is_deserted
            || board.refused.contains(&asked)
            || board.refused.contains(&question.grant(true))
        {
            return waiter(false);
        }
        if !question.once_only && board.approved.contains(&asked) {
            return waiter(true);
        }
        // Two requests to one URL need not carry the same.
        if !question.once_only
            && let Some(open) = board
                .open
                .iter_mut()
                .find(|open| open.question.grant(false) == asked)
        {
            return open.waiters.push(waiter);
        }
        let timeout = self
            .settings
            .ask_timeout
            .or((!board.has_program()).then_some(DEFAULT_TIMEOUT));
        if timeout.is_some() && !board.has_clock {
            let session = Arc::clone(self);
            board.has_clock = std::thread::Builder::new()
                .name("questions".into())
                .spawn(move || session.keep_time())
                .is_ok();
            if !board.has_clock {
                return waiter(false);
            }
        }
        board.count += 1;
        question.id = board.count;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        board.open.push(Open {
            question,
            waiters: vec![waiter],
            deadline,
            is_shown: false,
        });
        board.show_next();
        self.questions.changed.notify_one();
    }

    /// Says no to each question whose time is up.
    fn keep_time(&self) {
        let mut board = lock(&self.questions.board);
        loop {
            let now = Instant::now();
            for open in board.take(|open| open.deadline.is_some_and(|at| at <= now)) {
                self.note(
                    Operation::Answer,
                    &open.question.grant(false),
                    Verdict::deny(Rule::bare("askTimeout")),
                );
                open.settle(false);
            }
            let next = board.open.iter().filter_map(|open| open.deadline).min();
            let left = next.map_or(DEFAULT_TIMEOUT, |at| at - now);
            board = self
                .questions
                .changed
                .wait_timeout(board, left)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
    }

    pub(super) fn answer(&self, reply: Reply) -> Result<()> {
        let is_it = |open: &Open| open.question.id == reply.id;
        let grant = lock(&self.questions.board)
            .open
            .iter()
            .find(|open| is_it(open))
            .map(|open| {
                (
                    open.question.grant(reply.wider),
                    open.question.reason.clone(),
                )
            });
        let (grant, reason) =
            grant.with_context(|| format!("question {} no longer waits", reply.id))?;
        let is_allowed = reply.answer != Answer::No;
        let word = format!("{:?}", reply.answer).to_lowercase();
        self.note(
            Operation::Answer,
            &grant,
            Verdict {
                allowed: is_allowed,
                rule: Rule::entry("owner", word),
            },
        );
        let granted = match reply.answer {
            Answer::Run | Answer::Save if grant.access == Access::Request => {
                let approved = &mut lock(&self.questions.board).approved;
                approved.extend((approved.len() < MAX_WAITING).then(|| grant.clone()));
                Ok(())
            }
            Answer::Run | Answer::Save
                if grant.target.starts_with('/')
                    && !config_translator::policy::files::resolve(grant.target.as_ref())
                        .links
                        .is_empty() =>
            {
                Err(anyhow::anyhow!(
                    "{:?} is a symlink, so it can be answered for only once",
                    grant.target
                ))
            }
            Answer::Run | Answer::Save => self.decide(&grant, true),
            Answer::Once | Answer::No => Ok(()),
        };
        let mut board = lock(&self.questions.board);
        if !is_allowed && !board.has_program() && board.refused.len() < MAX_WAITING {
            board.refused.insert(grant.clone());
        }
        let settled = board.take(|open| {
            is_it(open)
                || (reply.wider
                    && open.question.grant(true) == grant
                    && open.question.reason == reason)
        });
        drop(board);
        settled
            .into_iter()
            .for_each(|open| open.settle(is_allowed && granted.is_ok()));
        granted
    }

    /// Grants or revokes. A grant answers the questions that it covers.
    pub(super) fn decide(&self, grant: &Grant, is_allowed: bool) -> Result<()> {
        let rules = &self.backend()?.rules;
        let grant = rules.change(grant, is_allowed)?;
        if grant.access == Access::Connect && !is_allowed {
            lock(&self.audience.revoked).insert(grant.target.clone());
        }
        let operation = if is_allowed {
            Operation::Grant
        } else {
            Operation::Revoke
        };
        self.note(
            operation,
            &grant,
            Verdict {
                allowed: is_allowed,
                rule: Rule::bare("owner"),
            },
        );
        if is_allowed {
            let covered = lock(&self.questions.board).take(|open| {
                // What an ask rule names keeps its question under a grant for a folder above.
                let asked = open.question.grant(false);
                rules::covers(&grant, &asked)
                    && (open.question.reason.is_none() || asked.target == grant.target)
            });
            covered.into_iter().for_each(|open| open.settle(true));
        }
        Ok(())
    }

    fn note(&self, operation: Operation, grant: &Grant, verdict: Verdict) {
        self.audience
            .record(AuditRecord::new(operation, grant.to_string(), &verdict));
    }
}

use super::rules;
