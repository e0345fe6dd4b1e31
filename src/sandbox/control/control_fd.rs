//! `--control-fd`: whole settings, one JSON object a line.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::RawFd;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use config_translator::settings::{MAX_BYTES, Settings};
use rustix::fs::{OFlags, fcntl_getfl};
use srt_sys::blocking::Blocking;

use super::Session;

pub struct ControlFd {
    name: String,
    source: File,
}

impl ControlFd {
    /// Refuses a descriptor that can never deliver, since the caller counts on tightening the rules.
    pub fn open(number: RawFd) -> Result<Self> {
        let name = format!("--control-fd {number}");
        let source = File::from(crate::options::adopt("--control-fd", number)?);
        let write_only = fcntl_getfl(&source)? & OFlags::ACCMODE == OFlags::WRONLY;
        ensure!(
            !write_only && !source.metadata()?.is_dir(),
            "{name}: it cannot be read; pass the reading end of a pipe, or a socket"
        );
        Ok(Self { name, source })
    }

    pub fn listen(self, session: Arc<Session>) -> Result<()> {
        let follow = move || {
            let Self { name, source } = self;
            let tell = |text: String| {
                // With stderr closed there is nobody to tell.
                let _ = io::stderr().write_all(format!("srt: {text}\n").as_bytes());
            };
            if let Err(error) = follow(
                BufReader::new(Blocking(source)),
                &name,
                |settings| session.update(settings),
                tell,
            ) {
                tell(format!("{name}: {error}; the rules can no longer change"));
            }
        };
        let thread = std::thread::Builder::new().name("control".into());
        thread.spawn(follow).context("cannot follow --control-fd")?;
        Ok(())
    }
}

/// Applies each line in turn. What goes wrong with one is told, and the next still counts.
pub fn follow(
    mut lines: impl BufRead,
    name: &str,
    mut update: impl FnMut(Settings) -> Result<Vec<String>>,
    mut tell: impl FnMut(String),
) -> io::Result<()> {
    loop {
        let mut line = Vec::new();
        let mut limited = lines.by_ref().take(MAX_BYTES as u64 + 1);
        if limited.read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        if line.len() > MAX_BYTES && !line.ends_with(b"\n") {
            lines.skip_until(b'\n')?;
        } else if line.trim_ascii().is_empty() {
            continue;
        }
        let outcome = match Settings::parse(&line, name) {
            Ok(settings) => update(settings).map_err(|e| format!("{name}: {e:#}")),
            Err(error) => Err(error.to_string()),
        };
        match outcome {
            Ok(fixed) if fixed.is_empty() => tracing::debug!("{name}: the new rules are in force"),
            Ok(fixed) => tell(format!(
                "{name}: the new network rules are in force, but {} cannot change while the \
                 command runs",
                fixed.join(", ")
            )),
            Err(problem) => tell(format!("{problem}; the previous rules stay in force")),
        }
    }
}

#[cfg(test)]
mod tests {
    use config_translator::policy::network::NetworkPolicy;
    use config_translator::settings::merge;

    use super::*;

    /// How many lines were applied, and what was said.
    fn followed(input: &str) -> (usize, Vec<String>) {
        let mut applied = 0;
        let update = |wanted| {
            let (merged, fixed) = merge(&Settings::default(), wanted);
            NetworkPolicy::new(&[merged])?;
            applied += 1;
            Ok(fixed)
        };
        let mut told = Vec::new();
        follow(input.as_bytes(), "fd", update, |text| told.push(text)).unwrap();
        (applied, told)
    }

    #[test]
    fn a_bad_line_is_reported_and_the_next_still_counts() {
        let bad = r#"{"network": {"allowedDomains": ["a b"]}}"#;
        let (applied, told) = followed(&format!("{{}}\r\n\n{{\n{bad}\n{{}}"));
        assert_eq!((applied, told.len()), (2, 2), "{told:?}");
        assert!(told.iter().all(|text| text.ends_with("stay in force")));
    }

    #[test]
    fn the_tail_of_an_overlong_line_is_not_taken_for_settings() {
        let (applied, told) = followed(&format!("{}{{}}\n{{}}\n", " ".repeat(MAX_BYTES + 1)));
        assert_eq!(applied, 1);
        assert!(told[0].contains("at most 4 MiB"), "{told:?}");
    }

    #[test]
    fn a_change_that_cannot_take_effect_is_named() {
        let (applied, told) = followed(r#"{"filesystem": {"denyRead": ["/a"]}}"#);
        assert_eq!(applied, 1);
        assert!(told[0].contains("but filesystem cannot change"), "{told:?}");
    }
}
