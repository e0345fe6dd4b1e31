//! The guard's reports on their way to the logs, and its questions on theirs to the owner.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use srt_guard::Watch;
use srt_protocol::events::{AuditRecord, Operation};
use srt_protocol::relay::Report;
use srt_sys::channel::Channel;
use srt_sys::poll::is_ready;

use super::notices::ToInit;
use crate::control::Session;
use crate::logs::Scope;

/// So that a flood of refusals cannot keep the sidecar from its signals.
const BATCH: usize = 512;

pub fn watch(scope: Option<Scope>) -> Watch {
    match scope {
        None | Some(Scope::Unwatched) => Watch::Nothing,
        Some(Scope::Violations) => Watch::Refusals,
        Some(Scope::Audit) => Watch::Everything,
    }
}

/// One channel of reports, which any thread may empty.
pub struct Reports {
    channel: Channel,
    turn: Mutex<()>,
    session: Arc<Session>,
    init: Arc<Channel>,
    /// The guard cannot see into a hidden folder, so it reports looking for a file that is not there
    /// either. On the host such reports are dropped.
    is_on_host: bool,
}

impl Reports {
    pub fn new(
        channel: Channel,
        session: &Arc<Session>,
        init: &Arc<Channel>,
        is_on_host: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            channel,
            turn: Mutex::default(),
            session: Arc::clone(session),
            init: Arc::clone(init),
            is_on_host,
        })
    }

    /// Passes on what has arrived, without waiting. Returns whether more can come.
    pub fn pass_on(&self) -> bool {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        for _ in (0..BATCH).take_while(|_| is_ready(&self.channel)) {
            match self.channel.receive() {
                Ok(Some((Report::Act(act), _))) if self.is_on_host && is_about_nothing(&act) => {}
                Ok(Some((Report::Act(act), _))) => self.session.reporter()(act),
                Ok(Some((Report::Question(question), _))) => {
                    let (id, init) = (question.id, Arc::clone(&self.init));
                    self.session.ask(
                        question,
                        Box::new(move |is_allowed| {
                            _ = init.send(&ToInit::Answer { id, is_allowed }, &[])
                        }),
                    );
                }
                Ok(None) | Err(_) => return false,
            }
        }
        true
    }
}

impl AsFd for Reports {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

fn is_about_nothing(act: &AuditRecord) -> bool {
    let looks = matches!(act.operation, Operation::FileRead | Operation::UnixConnect)
        && act.target.starts_with('/');
    looks
        && !act.allowed
        && !act.target.contains('\u{fffd}')
        && Path::new(&act.target)
            .try_exists()
            .is_ok_and(|exists| !exists)
}
