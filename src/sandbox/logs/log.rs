//! One destination of events. Its thread starts with the first event, and is the only one that a
//! stalled reader can hold up.

use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use srt_protocol::events::{AuditRecord, Event};

use super::destination;
use super::fold::Folder;

const TICK: Duration = Duration::from_secs(1);
/// How long the end of a run waits for a reader that takes nothing.
const PATIENCE: Duration = Duration::from_secs(3);

/// Which acts a log gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// The refused ones that cost nothing to see, which leaves out reads.
    Unwatched,
    /// The refused ones.
    Violations,
    /// The allowed ones too.
    Audit,
}

type Sink = Box<dyn FnMut(Event) -> io::Result<()> + Send>;

pub struct Log {
    name: String,
    pub(super) scope: Scope,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    folder: Folder,
    /// Here until the thread takes it.
    sink: Option<Sink>,
    container: Option<String>,
    closing: bool,
    ended: bool,
    /// The sink has an event, and has not returned.
    writing: bool,
    written: u64,
    failure: Option<io::Error>,
}

impl Log {
    /// A log that hands each event to `sink`, which may block. Warnings call it `name`.
    pub fn new(
        name: impl Into<String>,
        scope: Scope,
        sink: impl FnMut(Event) -> io::Result<()> + Send + 'static,
    ) -> Self {
        let shared = Arc::new(Shared::default());
        shared.lock().sink = Some(Box::new(sink));
        let name = name.into();
        Self {
            name,
            scope,
            shared,
        }
    }

    /// A log that appends lines to the file at `path`, making it if need be.
    pub fn open(path: &Path, scope: Scope) -> io::Result<Self> {
        let name = path.display().to_string();
        let mut file = destination::open(path).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot open the log {name}: {error}"))
        })?;
        // One write for each line keeps the lines of runs that share the file apart.
        let append = move |event: Event| file.write_all(event.to_line().as_bytes());
        Ok(Self::new(name, scope, append))
    }

    /// Marks each event with a container's id.
    #[must_use]
    pub fn of_container(self, id: &str) -> Self {
        self.shared.lock().container = Some(id.to_owned());
        self
    }

    /// Marks each event with its Pod.
    #[must_use]
    pub fn of_pod(self, origin: Option<srt_protocol::cluster::Origin>) -> Self {
        let mut state = self.shared.lock();
        if let Some(mut sink) = state.sink.take() {
            state.sink = Some(Box::new(move |mut event| {
                event.origin.clone_from(&origin);
                sink(event)
            }));
        }
        drop(state);
        self
    }

    pub(super) fn push(&self, act: AuditRecord) {
        let mut state = self.shared.lock();
        state.folder.push(act);
        if let Some(sink) = state.sink.take() {
            let shared = Arc::clone(&self.shared);
            let thread = std::thread::Builder::new().name("log".into());
            if let Err(error) = thread.spawn(move || shared.write(sink)) {
                (state.ended, state.failure) = (true, Some(error));
            }
        }
        self.shared.changed.notify_all();
    }

    /// Writes what is left. The error says which log lost events, and why.
    pub(super) fn close(&self) -> Result<(), String> {
        let mut state = self.shared.lock();
        state.closing = true;
        self.shared.changed.notify_all();
        while state.sink.is_none() && !state.ended {
            let before = state.written;
            let waited = self
                .shared
                .changed
                .wait_timeout_while(state, PATIENCE, |s| !s.ended);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            if state.writing && state.written == before {
                return Err(format!("{} lost events: nothing reads it", self.name));
            }
        }
        let failure = state.failure.take();
        failure.map_or(Ok(()), |error| {
            Err(format!("{} lost events: {error}", self.name))
        })
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self, mut sink: Sink) {
        let mut next_tick = Instant::now() + TICK;
        let mut state = self.lock();
        loop {
            if let Some(mut event) = state.folder.pop() {
                event.container.clone_from(&state.container);
                state.writing = true;
                drop(state);
                let result = sink(event);
                state = self.lock();
                state.writing = false;
                state.written += 1;
                state.failure = state.failure.take().or(result.err());
            } else if state.folder.is_idle() && state.closing {
                state.ended = true;
                return self.changed.notify_all();
            } else if state.folder.is_idle() {
                state = self
                    .changed
                    .wait(state)
                    .unwrap_or_else(PoisonError::into_inner);
                next_tick = Instant::now() + TICK;
            } else if state.closing || Instant::now() >= next_tick {
                state.folder.tick();
                next_tick = Instant::now() + TICK;
            } else {
                let left = next_tick.saturating_duration_since(Instant::now());
                let waited = self.changed.wait_timeout(state, left);
                state = waited.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn repeats_come_out_while_the_sandbox_still_runs() {
        let (sender, events) = mpsc::channel();
        let sink = move |event| sender.send(event).map_err(io::Error::other);
        let log = Log::new("test", Scope::Violations, sink).of_container("c1");
        (0..3).for_each(|_| log.push(AuditRecord::refused_write("/a")));
        let mut counted = 0;
        while counted < 3 {
            let event: Event = events.recv().unwrap();
            assert_eq!(event.container.as_deref(), Some("c1"));
            counted += event.count;
        }
        assert_eq!(log.close(), Ok(()));
    }

    #[test]
    fn a_stalled_reader_holds_up_neither_the_reporter_nor_the_exit() {
        let (_never, stall) = mpsc::channel::<()>();
        let log = Log::new("test", Scope::Audit, move |_| {
            stall.recv().map_err(io::Error::other)
        });
        (0..20_000).for_each(|n| log.push(AuditRecord::refused_write(&format!("/{n}"))));
        assert_eq!(
            log.close().unwrap_err(),
            "test lost events: nothing reads it"
        );
    }

    #[test]
    fn a_failed_write_is_reported_at_the_end() {
        let log = Log::new("test", Scope::Audit, |_| Err(io::Error::other("disk full")));
        log.push(AuditRecord::refused_write("/a"));
        assert_eq!(log.close().unwrap_err(), "test lost events: disk full");
    }

    #[test]
    fn a_file_is_made_at_once_appended_to_and_never_reached_through_a_link() {
        let folder = tempfile::tempdir().unwrap();
        let (path, link) = (folder.path().join("log"), folder.path().join("link"));
        for lines in 0..2 {
            let log = Log::open(&path, Scope::Violations).unwrap();
            assert_eq!(
                std::fs::read_to_string(&path).unwrap().lines().count(),
                lines
            );
            log.push(AuditRecord::refused_write("/a"));
            log.close().unwrap();
        }
        std::os::unix::fs::symlink(&path, &link).unwrap();
        let error = Log::open(&link, Scope::Violations).err().unwrap();
        assert!(error.to_string().contains("symbolic link"));
    }
}
