//! Catching what libcontainer logs as it fails, since its errors leave out the path or key at fault.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex, PoisonError};

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

struct Collector(Arc<Mutex<Vec<String>>>);

impl<S: Subscriber> Layer<S> for Collector {
    fn enabled(&self, metadata: &tracing::Metadata<'_>, _: Context<'_, S>) -> bool {
        *metadata.level() == Level::ERROR
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                // The error itself is returned.
                "err" | "errno" => Ok(()),
                name => write!(line, " ({name} {value:?})"),
            };
        });
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(line);
    }
}

/// Runs `work`, and gives the errors that it logged on one line.
pub fn collect<T>(work: impl FnOnce() -> T) -> (T, String) {
    let lines = Arc::default();
    let collector = Collector(Arc::clone(&lines));
    let result =
        tracing::subscriber::with_default(tracing_subscriber::registry().with(collector), work);
    let lines = lines.lock().unwrap_or_else(PoisonError::into_inner);
    (
        result,
        lines
            .iter()
            .fold("building the container".to_owned(), |all, line| {
                all + ": " + line
            }),
    )
}
