//! Calls that cannot end yet. The guard does not block for one, since the call that would end the
//! wait may have to pass the guard too.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::io::{Errno, Result};
use srt_protocol::relay::Ticket;
use srt_sys::seccomp::Notification;

use super::State;
use super::caller::Caller;
use super::domain::Domain;
use super::files::Opening;
use super::identity::Identity;
use super::nested::Nest;
use super::procfs::Status;
use super::request::{Reply, Request};
use super::sockets::{Connecting, Dialling};
use crate::Source;

/// Past this many, a call that would wait gets EAGAIN.
pub const MAX: usize = 4096;
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(32);
/// ERESTARTSYS: the kernel runs the handler, and then repeats the call or fails it with EINTR.
const RESTART: Errno = Errno::from_raw_os_error(512);

pub enum Wait {
    /// For the guard's state to be let go.
    Act(Box<dyn FnOnce() -> Result<Reply> + Send>),
    /// For a FIFO's reader.
    Open(Opening),
    /// For room in a listener's backlog.
    Connect(Connecting),
    /// For the proxy's answer.
    Dial(Dialling),
    /// The proxy said no.
    Refused(Errno),
    /// For the owner's.
    Answer(Asking),
}

/// A call that has been put to the owner.
pub struct Asking {
    pub id: u64,
    pub path: PathBuf,
    pub notification: Notification,
    pub approved: Vec<PathBuf>,
}

pub struct Parked {
    source: Arc<Source>,
    id: u64,
    caller: Caller,
    identity: Option<Identity>,
    domain: u64,
    wait: Option<Wait>,
    pause: Duration,
    due: Instant,
}

/// How long the guard may sleep.
pub fn patience(parked: &[Parked], other: Option<Instant>) -> Option<Timespec> {
    let due = parked.iter().map(|parked| parked.due).chain(other).min()?;
    due.saturating_duration_since(Instant::now())
        .try_into()
        .ok()
}

impl Parked {
    pub(crate) fn new(source: Arc<Source>, request: &Request<'_>, wait: Wait) -> Self {
        let pause = if matches!(wait, Wait::Dial(_) | Wait::Answer(_)) {
            LONGEST_PAUSE
        } else {
            FIRST_PAUSE
        };
        Self {
            source,
            id: request.id,
            caller: request.caller,
            identity: request.state.identities.assumed(),
            domain: request.domain.id,
            wait: Some(wait),
            pause,
            due: Instant::now() + pause,
        }
    }

    pub fn is_act(&self) -> bool {
        matches!(self.wait, Some(Wait::Act(_)))
    }

    /// Performs its act, on the thread that judged it. Gives the call back if it has to wait.
    pub fn act(mut self) -> Option<Self> {
        if let Some(Wait::Act(act)) = self.wait.take_if(|wait| matches!(wait, Wait::Act(_))) {
            self.wait = self.source.send(self.id, act());
        }
        self.wait.is_some().then_some(self)
    }

    /// Takes the proxy's answer, if it is to this call.
    pub fn hear(&mut self, domain: &Domain, ticket: &Ticket, errno: i32) {
        let ours = |wait: &mut Wait| matches!(wait, Wait::Dial(dial) if dial.ticket == *ticket);
        if self.domain == domain.id
            && let Some(Wait::Dial(dial)) = self.wait.take_if(ours)
        {
            self.wait = Some(match errno {
                0 => dial
                    .into_relay(&domain.relay)
                    .map_or_else(Wait::Refused, Wait::Connect),
                1..=200 => Wait::Refused(Errno::from_raw_os_error(errno)),
                _ => Wait::Refused(Errno::ACCESS),
            });
            (self.due, self.pause) = (Instant::now(), FIRST_PAUSE);
        }
    }

    /// Takes the call out, if it waits for the answer to question `id`.
    pub(crate) fn take_asking(&mut self, id: u64) -> Option<(Arc<Source>, Asking)> {
        match self
            .wait
            .take_if(|wait| matches!(wait, Wait::Answer(asking) if asking.id == id))?
        {
            Wait::Answer(asking) => Some((Arc::clone(&self.source), asking)),
            _ => None,
        }
    }

    /// Whether its sandbox is still open. If not, it ends the call.
    pub fn is_in(&self, nest: &Nest) -> bool {
        let is_open = nest.iter().any(|domain| domain.id == self.domain);
        if !is_open {
            self.source.listener.answer(self.id, Err(Errno::ACCESS));
        }
        is_open
    }

    /// Returns whether the call still waits.
    pub fn try_again(&mut self, state: &mut State) -> bool {
        let now = Instant::now();
        if now < self.due {
            return true;
        }
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        self.due = now + self.pause;
        if let Some(wait) = self
            .wait
            .take()
            .filter(|_| self.source.listener.is_waiting(self.id))
        {
            self.wait = self.source.send(self.id, self.attempt(wait, state));
        }
        self.wait.is_some()
    }

    fn attempt(&self, wait: Wait, state: &mut State) -> Result<Reply> {
        state
            .identities
            .assume(self.identity.as_ref().ok_or(Errno::ACCESS)?)?;
        let reply = match wait {
            Wait::Act(act) => act()?,
            Wait::Open(opening) => opening.attempt()?,
            Wait::Connect(connecting) => connecting.attempt()?,
            Wait::Dial(_) | Wait::Answer(_) => Reply::Later(wait),
            Wait::Refused(errno) => return Err(errno),
        };
        match reply {
            Reply::Later(_) if has_signal(&state.procfs.status(self.caller)?) => Err(RESTART),
            reply => Ok(reply),
        }
    }
}

/// Whether a signal waits for this very thread. One sent to the process goes to its first thread
/// unless that blocks it.
fn has_signal(status: &Status) -> bool {
    let is_first = status.field("Pid") == status.field("Tgid");
    let shared = if is_first { status.bits("ShdPnd") } else { 0 };
    (status.bits("SigPnd") | shared) & !status.bits("SigBlk") != 0
}
