//! A run's refusals in a few lines, for the end of stderr.

use std::fmt;

use super::Event;

/// The first few different refusals, counted, and the number of the rest.
#[derive(Debug)]
pub struct Summary {
    shown: Vec<Event>,
    room: usize,
    others: u64,
}

impl Summary {
    pub fn new(room: usize) -> Self {
        Self {
            shown: Vec::new(),
            room,
            others: 0,
        }
    }

    pub fn add(&mut self, event: Event) {
        let same =
            |one: &&mut Event| one.operation == event.operation && one.target == event.target;
        if let Some(earlier) = self.shown.iter_mut().find(same) {
            earlier.count = earlier.count.saturating_add(event.count);
        } else if self.shown.len() < self.room && event.target != Event::MANY {
            self.shown.push(event);
        } else {
            self.others = self.others.saturating_add(event.count);
        }
    }

    /// With its heading, for a command that has ended with `status`.
    pub fn told(&self, status: u8) -> String {
        let heading = if status == 0 {
            "the command succeeded, though the sandbox refused"
        } else {
            "the sandbox refused"
        };
        format!("srt: {heading}:\n{self}")
    }

    pub fn is_empty(&self) -> bool {
        self.shown.is_empty() && self.others == 0
    }
}

/// One line for each, each with its newline.
impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shown
            .iter()
            .try_for_each(|event| writeln!(f, "  {event}"))?;
        match self.others {
            0 => Ok(()),
            others => writeln!(f, "  and {others} more"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::AuditRecord;

    #[test]
    fn repeats_are_counted_and_the_rest_is_one_line() {
        let mut summary = Summary::new(1);
        for target in ["/a", "/b", "/a", "/c"] {
            summary.add(Event::new(AuditRecord::refused_write(target)));
        }
        assert_eq!(
            summary.to_string(),
            "  file-write /a, 2 times; to allow it, add \"/a\" to filesystem.allowWrite, or run: srt-runtime allow write /a\n  and 2 more\n"
        );
    }
}
