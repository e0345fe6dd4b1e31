//! The library's end of the link to one `srt`. A thread reads it for as long as the command runs.

use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;
use std::{fmt, thread};

use config_translator::settings::Settings;
use srt_protocol::control::{FromSrt, Greeting, RELEASE, Sender, Start, ToSrt, receive};
use srt_protocol::events::Event;

use super::Callback;

/// How many events are kept for a command, and how many may wait for a subscriber.
const MAX_EVENTS: usize = 1000;
/// How long an `srt` may take to accept a message. Only one that is stopped comes near it.
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Link {
    sender: Sender,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    events: Vec<Event>,
    subscribers: Vec<mpsc::SyncSender<Event>>,
    unconfirmed_updates: usize,
    refusal: Option<String>,
    closed: bool,
}

impl Link {
    /// A link, and the end to hand to `srt`.
    pub fn new(callback: Option<Callback>) -> io::Result<(Arc<Self>, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_write_timeout(Some(PATIENCE))?;
        let lines = BufReader::new(ours.try_clone()?);
        let link = Arc::new(Self {
            sender: Sender::new(ours),
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        let reader = Arc::clone(&link);
        let thread = thread::Builder::new().name("srt-link".into());
        thread.spawn(move || reader.follow(lines, callback.as_ref()))?;
        Ok((link, theirs))
    }

    pub fn start(&self, start: &Start) -> io::Result<()> {
        let release = RELEASE.to_owned();
        let greeted = self.sender.send(&Greeting { release });
        unless_ended(greeted.and_then(|()| self.sender.send(start)))
    }

    pub fn send_update(&self, settings: Settings) -> io::Result<()> {
        self.state().unconfirmed_updates += 1;
        unless_ended(self.sender.send(&ToSrt::Update(Box::new(settings))))
    }

    /// Waits until the rules that were sent are in force, or the command has ended.
    pub fn confirm_update(&self) -> io::Result<()> {
        let waiting = |state: &mut State| state.unconfirmed_updates > 0 && !state.closed;
        let waited = self
            .changed
            .wait_timeout_while(self.state(), PATIENCE, waiting);
        let (mut state, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        match state.refusal.take() {
            _ if wait.timed_out() => Err(io::ErrorKind::TimedOut.into()),
            Some(reason) => Err(io::Error::other(reason)),
            None => Ok(()),
        }
    }

    pub fn subscribe(&self) -> mpsc::Receiver<Event> {
        let (subscriber, events) = mpsc::sync_channel(MAX_EVENTS);
        let mut state = self.state();
        for event in &state.events {
            // There is room for all that are kept.
            let _ = subscriber.try_send(event.clone());
        }
        if !state.closed {
            state.subscribers.push(subscriber);
        }
        events
    }

    pub fn wait_until_closed(&self) {
        drop(self.changed.wait_while(self.state(), |state| !state.closed));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn follow(self: Arc<Self>, mut lines: BufReader<UnixStream>, callback: Option<&Callback>) {
        while let Ok(Some(message)) = receive(&mut lines) {
            match message {
                FromSrt::Event(event) => self.publish(*event),
                FromSrt::Ask {
                    question,
                    host,
                    port,
                } => self.ask(callback, question, host, port),
                FromSrt::Updated(refusal) => {
                    let mut state = self.state();
                    state.unconfirmed_updates = state.unconfirmed_updates.saturating_sub(1);
                    state.refusal = refusal;
                    self.changed.notify_all();
                }
            }
        }
        let mut state = self.state();
        state.closed = true;
        state.subscribers.clear();
        self.changed.notify_all();
    }

    fn publish(&self, event: Event) {
        let mut state = self.state();
        state.subscribers.retain(|subscriber| {
            let sent = subscriber.try_send(event.clone());
            !matches!(sent, Err(mpsc::TrySendError::Disconnected(_)))
        });
        if state.events.len() < MAX_EVENTS {
            state.events.push(event);
        }
    }

    /// The callback may wait for a person, or call back into the sandbox, so it gets a thread.
    fn ask(self: &Arc<Self>, callback: Option<&Callback>, question: u64, host: String, port: u16) {
        let (link, callback) = (Arc::clone(self), callback.cloned());
        let decide = move || {
            let call = || callback.is_some_and(|callback| callback(&host, port));
            link.answer(
                question,
                catch_unwind(AssertUnwindSafe(call)).unwrap_or(false),
            );
        };
        let thread = thread::Builder::new().name("srt-ask".into());
        if thread.spawn(decide).is_err() {
            self.answer(question, false);
        }
    }

    fn answer(&self, question: u64, allowed: bool) {
        // A command that has ended needs no answer.
        let _ = self.sender.send(&ToSrt::Answer { question, allowed });
    }
}

/// An `srt` that has ended says why through its status and error output.
fn unless_ended(sent: io::Result<()>) -> io::Result<()> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, NotConnected};
    match sent {
        Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset | NotConnected) => Ok(()),
        other => other,
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").finish_non_exhaustive()
    }
}
