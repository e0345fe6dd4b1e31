//! Messages in the two forms that engines read from runc.

use std::fmt::{Debug, Write as _};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::SystemTime;

use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::flags::{Globals, LogFormat};

#[derive(Clone)]
pub struct Log {
    file: Option<PathBuf>,
    format: LogFormat,
    debug: bool,
}

impl Log {
    /// Also sends the warnings and debug messages of this process to it.
    pub fn start(globals: &Globals) -> Self {
        let file = globals
            .log
            .as_deref()
            .and_then(|file| std::path::absolute(file).ok());
        let log = Self {
            file,
            format: globals.log_format,
            debug: globals.debug,
        };
        let _ = tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(log.clone()),
        );
        log
    }

    /// containerd shows only what is in the log, and podman only stderr.
    pub fn failure(&self, error: &anyhow::Error) {
        let mut causes: Vec<String> = error.chain().map(ToString::to_string).collect();
        causes.dedup_by(|inner, outer| outer.ends_with(inner.as_str()));
        let message = causes.join(": ");
        if self.file.is_some() || self.format == LogFormat::Json {
            self.write("error", &message);
        }
        if self.file.is_some() || self.format == LogFormat::Text {
            let _ = writeln!(std::io::stderr(), "srt-runtime: {message}");
        }
    }

    fn write(&self, level: &str, message: &str) {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let line = match self.format {
            LogFormat::Json => format!(
                "{}\n",
                serde_json::json!({"level": level, "msg": message, "time": time})
            ),
            LogFormat::Text => format!("time={time:?} level={level} msg={message:?}\n"),
        };
        // Opened for each message, so that no container can inherit it.
        let open = |path| {
            std::fs::File::options()
                .append(true)
                .create(true)
                .mode(0o600)
                .open(path)
        };
        let _ = match self.file.as_ref().and_then(|path| open(path).ok()) {
            Some(mut file) => file.write_all(line.as_bytes()),
            None => std::io::stderr().write_all(line.as_bytes()),
        };
    }
}

impl<S: Subscriber> Layer<S> for Log {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        // Other crates log errors that we go on to handle.
        self.debug || (metadata.target().starts_with("srt_") && *metadata.level() <= Level::WARN)
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        self.write(
            if *event.metadata().level() <= Level::WARN {
                "warning"
            } else {
                "debug"
            },
            &message,
        );
    }
}
