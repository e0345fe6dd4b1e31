//! The library's end of a connection to one `srt`. A thread reads it for as long as that runs.

use std::collections::VecDeque;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, NotConnected};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;
use std::{fmt, io, thread};

use srt_protocol::control::{
    Answer, Connection, Decision, Description, Exit, Hello, Question, Reply, Request, Response,
    Review, Sender,
};
use srt_protocol::events::Event;

use super::callback::{Callback, Reviewer};

/// How many events are kept for a command, and how many may wait for a subscriber.
const MAX_EVENTS: usize = 1000;
/// How long an `srt` may take over a request. Only one that is stopped comes near it.
const PATIENCE: Duration = Duration::from_secs(30);

/// The refusals of one command, or of a whole sandbox.
#[derive(Default)]
pub(super) struct Events(Mutex<EventsState>);

#[derive(Default)]
struct EventsState {
    kept: Vec<Event>,
    subscribers: Vec<mpsc::SyncSender<Event>>,
    is_closed: bool,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Events {
    pub fn subscribe(&self) -> mpsc::Receiver<Event> {
        let (subscriber, events) = mpsc::sync_channel(MAX_EVENTS);
        let mut state = lock(&self.0);
        // There is room for all that are kept.
        state
            .kept
            .iter()
            .for_each(|event| drop(subscriber.try_send(event.clone())));
        if !state.is_closed {
            state.subscribers.push(subscriber);
        }
        events
    }

    fn publish(&self, event: &Event) {
        let mut state = lock(&self.0);
        state.subscribers.retain(|subscriber| {
            !matches!(
                subscriber.try_send(event.clone()),
                Err(mpsc::TrySendError::Disconnected(_))
            )
        });
        if state.kept.len() < MAX_EVENTS {
            state.kept.push(event.clone());
        }
    }

    fn close(&self) {
        let mut state = lock(&self.0);
        state.is_closed = true;
        state.subscribers.clear();
    }
}

pub(super) struct Link {
    sender: Sender,
    pub events: Events,
    state: Mutex<LinkState>,
    changed: Condvar,
}

#[derive(Default)]
struct LinkState {
    /// Those who wait for the outcomes of requests, in order.
    waiting: VecDeque<mpsc::Sender<Result<(), String>>>,
    /// The sandbox runs, or why it does not.
    start: Option<Result<Description, String>>,
    exit: Option<Exit>,
    is_closed: bool,
}

/// The outcome of a request, once it has come.
pub(super) struct Pending(mpsc::Receiver<Result<(), String>>);

impl Pending {
    /// An `srt` that has ended has nothing left to change.
    pub fn wait(self) -> io::Result<()> {
        match self.0.recv_timeout(PATIENCE) {
            Ok(outcome) => outcome.map_err(io::Error::other),
            Err(mpsc::RecvTimeoutError::Disconnected) => Ok(()),
            Err(mpsc::RecvTimeoutError::Timeout) => Err(io::ErrorKind::TimedOut.into()),
        }
    }
}

impl Link {
    /// Greets the `srt` at the other end of `socket`, and sends it `first`. Its events go to `all` too.
    pub fn open(
        socket: UnixStream,
        first: &Request,
        (callback, reviewer): (Option<Arc<Callback>>, Option<Reviewer>),
        all: Arc<Events>,
    ) -> io::Result<Arc<Self>> {
        socket.set_write_timeout(Some(PATIENCE))?;
        let connection = Connection::new(socket);
        let link = Arc::new(Self {
            sender: connection.sender.clone(),
            events: Events::default(),
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        let reader = Arc::clone(&link);
        thread::Builder::new()
            .name("srt-link".into())
            .spawn(move || reader.follow(connection, callback.as_ref(), reviewer.as_ref(), &all))?;
        link.tell(&Request::Hello(Hello::own()))
            .and_then(|()| link.tell(first))?;
        Ok(link)
    }

    /// Sends what has no outcome. An `srt` that has ended says why through its status.
    pub fn tell(&self, request: &Request) -> io::Result<()> {
        match self.sender.send(request) {
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset | NotConnected) => {
                Ok(())
            }
            other => other,
        }
    }

    pub fn request(&self, request: &Request) -> io::Result<Pending> {
        let (outcome, pending) = mpsc::channel();
        // Under the lock, so that the outcomes come in the order of the queue.
        let mut state = lock(&self.state);
        if !state.is_closed {
            state.waiting.push_back(outcome);
            self.tell(request)?;
        }
        Ok(Pending(pending))
    }

    pub fn wait_until_started(&self) -> Result<Description, String> {
        let state = self.changed.wait_while(lock(&self.state), |state| {
            state.start.is_none() && !state.is_closed
        });
        state
            .unwrap_or_else(PoisonError::into_inner)
            .start
            .clone()
            .unwrap_or_else(|| Err("srt has ended without a word".to_owned()))
    }

    /// Gives how the command has ended, if `srt` could say.
    pub fn wait_until_closed(&self) -> Option<Exit> {
        let state = self
            .changed
            .wait_while(lock(&self.state), |state| !state.is_closed);
        state.unwrap_or_else(PoisonError::into_inner).exit.clone()
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.state).is_closed
    }

    fn follow(
        self: Arc<Self>,
        mut connection: Connection,
        callback: Option<&Arc<Callback>>,
        reviewer: Option<&Reviewer>,
        all: &Events,
    ) {
        while let Ok(Some(response)) = connection.receive() {
            match response {
                Response::Event { event } => [&self.events, all]
                    .iter()
                    .for_each(|events| events.publish(&event)),
                Response::Question(question) => self.ask(callback, question),
                Response::Review(review) => self.review(reviewer.cloned(), review),
                other => self.note(other),
            }
        }
        self.events.close();
        let mut state = lock(&self.state);
        state.is_closed = true;
        state.waiting.clear();
        self.changed.notify_all();
    }

    fn note(&self, response: Response) {
        let mut state = lock(&self.state);
        match response {
            Response::Description(description) => state.start = Some(Ok(description)),
            Response::Error { message, .. } if state.start.is_none() => {
                state.start = Some(Err(message))
            }
            Response::Error { message, .. } => {
                _ = state
                    .waiting
                    .pop_front()
                    .map(|waiting| waiting.send(Err(message)))
            }
            Response::Done { .. } => {
                _ = state
                    .waiting
                    .pop_front()
                    .map(|waiting| waiting.send(Ok(())))
            }
            Response::Exited(exit) => state.exit = Some(exit),
            _ => {}
        }
        self.changed.notify_all();
    }

    fn review(self: &Arc<Self>, reviewer: Option<Reviewer>, review: Box<Review>) {
        let (link, id) = (Arc::clone(self), review.id);
        let decide = move || {
            let decision = reviewer.and_then(|decide| {
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| decide(&review))).ok()
            });
            link.tell(&Request::Decide {
                id,
                decision: decision.unwrap_or(Decision::Fail),
            })
        };
        if thread::Builder::new()
            .name("srt-review".into())
            .spawn(decide)
            .is_err()
        {
            let _ = self.tell(&Request::Decide {
                id,
                decision: Decision::Fail,
            });
        }
    }

    /// The callback may wait for a person, or call back into the sandbox, so it gets a thread.
    fn ask(self: &Arc<Self>, callback: Option<&Arc<Callback>>, question: Question) {
        let (link, callback, id) = (Arc::clone(self), callback.cloned(), question.id);
        // A command that has ended needs no answer.
        let reply = move |link: &Self, answer| {
            drop(link.request(&Request::Answer(Reply {
                id,
                answer,
                wider: false,
            })))
        };
        let decide = move || {
            reply(
                &link,
                callback.map_or(Answer::No, |callback| callback.decide(&question)),
            )
        };
        if thread::Builder::new()
            .name("srt-ask".into())
            .spawn(decide)
            .is_err()
        {
            reply(self, Answer::No);
        }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").finish_non_exhaustive()
    }
}
