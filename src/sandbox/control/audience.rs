//! Who hears of an act: the sandbox's own logs, the client whose command it came from, and those
//! that watch.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use config_translator::settings::Settings;
use srt_protocol::control::{Response, Sender};
use srt_protocol::events::{AuditRecord, Event};

use super::lock;
use crate::logs::{Log, Recorder, Scope};

pub struct Audience {
    own: Recorder,
    clients: Mutex<Vec<Subscriber>>,
    keys: AtomicU64,
    pub(super) revoked: Mutex<std::collections::HashSet<String>>,
}

struct Subscriber {
    key: u64,
    /// Without one it hears of every command.
    command: Option<u32>,
    recorder: Recorder,
}

/// A log that sends refusals to a client.
pub fn log_to(client: Sender) -> Log {
    let send = move |event: Event| {
        if !event.operation.is_decision() {
            // A client that has gone has lost nothing that it wanted.
            let _ = client.send(&Response::Event {
                event: Box::new(event),
            });
        }
        Ok(())
    };
    Log::new("the client", Scope::Violations, send)
}

impl Audience {
    pub(super) fn new(own: Recorder) -> Self {
        Self {
            own,
            clients: Mutex::default(),
            keys: AtomicU64::new(0),
            revoked: Mutex::default(),
        }
    }

    /// `line` is what `ignoreViolations` is matched against. Gives the key for [`Self::leave`].
    pub(super) fn join(
        &self,
        settings: &Settings,
        line: &str,
        command: Option<u32>,
        client: Sender,
    ) -> u64 {
        let key = self.keys.fetch_add(1, Ordering::Relaxed);
        let recorder = Recorder::new(settings, line, vec![log_to(client)], false);
        lock(&self.clients).push(Subscriber {
            key,
            command,
            recorder,
        });
        key
    }

    /// Returns once the client has been sent all that it was to hear of.
    pub(super) fn leave(&self, key: u64) {
        let gone = lock(&self.clients)
            .extract_if(.., |client| client.key == key)
            .next();
        gone.inspect(|client| client.recorder.finish(0));
    }

    pub(super) fn record(&self, mut act: AuditRecord) {
        // A host is revoked by adding it to that list, though the settings do not have it there.
        if let ("network.deniedDomains", Some(entry)) = (&*act.rule.0, &act.rule.1)
            && lock(&self.revoked).contains(entry)
        {
            act.rule.0 = config_translator::policy::files::REVOKED.to_owned();
        }
        let clients = lock(&self.clients);
        let origin = clients
            .iter()
            .find(|client| client.command == Some(act.command));
        if origin.is_none_or(|client| client.recorder.record(act.clone())) {
            let watchers = clients.iter().filter(|client| client.command.is_none());
            watchers.for_each(|client| _ = client.recorder.record(act.clone()));
            self.own.record(act);
        }
    }

    pub(super) fn finish(&self, status: u8) {
        let clients = std::mem::take(&mut *lock(&self.clients));
        clients.iter().for_each(|client| client.recorder.finish(0));
        self.own.finish(status);
    }
}
