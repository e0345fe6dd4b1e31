//! Folds floods, so that a workload can grow neither a log nor the sidecar without bound.
//!
//! An act is passed on at once the first time. Its repeats are counted, and come out as one event
//! at the next tick. Acts that find no room are counted under the target `*`.

use std::collections::{HashMap, VecDeque};

use srt_protocol::events::{AuditRecord, Event};

/// What may wait for a slow reader, and what may be remembered to recognise repeats, in bytes.
const MAX_HELD: usize = 2 << 20;
/// How many different refusals are passed on in a burst, and how many more with each tick.
const REFUSAL_BURST: usize = 1000;
const REFUSALS_PER_TICK: usize = 100;

#[derive(Default)]
pub(super) struct Folder {
    ready: VecDeque<Event>,
    ready_bytes: usize,
    /// Acts seen lately, with their repeats since the last tick.
    recent: HashMap<AuditRecord, Option<Event>>,
    recent_bytes: usize,
    refusals_spent: usize,
}

impl Folder {
    pub fn push(&mut self, mut act: AuditRecord) {
        let bytes = act.bytes.take();
        if let Some(repeats) = self.recent.get_mut(&act) {
            return count(repeats, act, bytes);
        }
        let spent = !act.allowed && self.refusals_spent >= REFUSAL_BURST;
        if spent || self.ready_bytes >= MAX_HELD {
            // What is left of the act comes from our own code, so there are only a few of these.
            (act.target, act.program, act.rule.1) = (Event::MANY.to_owned(), None, None);
            return count(self.recent.entry(act.clone()).or_default(), act, bytes);
        }
        self.refusals_spent += usize::from(!act.allowed);
        let event = Event::new(AuditRecord {
            bytes,
            ..act.clone()
        });
        if self.recent_bytes < MAX_HELD {
            self.recent_bytes += weight(&event);
            self.recent.insert(act, None);
        }
        self.queue(event);
    }

    /// Releases the counted repeats, and forgets the acts that had none.
    pub fn tick(&mut self) {
        let mut folded = Vec::new();
        self.recent
            .retain(|_, repeats| repeats.take().map(|event| folded.push(event)).is_some());
        self.recent_bytes = folded.iter().map(weight).sum();
        self.refusals_spent = self.refusals_spent.saturating_sub(REFUSALS_PER_TICK);
        folded.sort_by_key(|event| event.time);
        folded.into_iter().for_each(|event| self.queue(event));
    }

    pub fn pop(&mut self) -> Option<Event> {
        let event = self.ready.pop_front()?;
        self.ready_bytes -= weight(&event);
        Some(event)
    }

    /// Whether a tick would change nothing.
    pub fn is_idle(&self) -> bool {
        self.recent.is_empty() && self.refusals_spent == 0
    }

    fn queue(&mut self, event: Event) {
        self.ready_bytes += weight(&event);
        self.ready.push_back(event);
    }
}

fn count(repeats: &mut Option<Event>, act: AuditRecord, bytes: Option<(u64, u64)>) {
    let Some(event) = repeats else {
        *repeats = Some(Event::new(AuditRecord { bytes, ..act }));
        return;
    };
    event.count += 1;
    if let Some((sent, received)) = bytes {
        *event.bytes_sent.get_or_insert(0) += sent;
        *event.bytes_received.get_or_insert(0) += received;
    }
}

fn weight(event: &Event) -> usize {
    let text = |part: &Option<String>| part.as_ref().map_or(0, String::len);
    size_of::<Event>() + 2 * event.target.len() + text(&event.program) + text(&event.rule.entry)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drained(mut folder: Folder) -> Vec<Event> {
        folder.tick();
        std::iter::from_fn(|| folder.pop()).collect()
    }

    #[test]
    fn the_first_act_comes_out_at_once_and_its_repeats_as_one_event() {
        let mut folder = Folder::default();
        (0..500).for_each(|_| folder.push(AuditRecord::refused_write("/a")));
        assert_eq!(folder.pop().unwrap().count, 1);
        assert_eq!(folder.pop(), None);
        let counts: Vec<_> = drained(folder).iter().map(|event| event.count).collect();
        assert_eq!(counts, [499]);
    }

    #[test]
    fn a_flood_of_different_names_is_bounded_and_still_counted() {
        for allowed in [false, true] {
            let mut folder = Folder::default();
            for n in 0..50_000 {
                folder.push(AuditRecord {
                    allowed,
                    ..AuditRecord::refused_write(&format!("/{n}"))
                });
            }
            let events = drained(folder);
            assert!(events.len() < 10_000, "{}", events.len());
            assert_eq!(events.iter().map(|event| event.count).sum::<u64>(), 50_000);
            assert_eq!(events.last().unwrap().target, "*");
        }
    }

    #[test]
    fn folded_connections_keep_the_sum_of_their_bytes() {
        let mut folder = Folder::default();
        for sent in 1..=3 {
            let bytes = Some((sent, 10));
            folder.push(AuditRecord {
                allowed: true,
                bytes,
                ..AuditRecord::refused_write("a.test:80")
            });
        }
        let bytes = |event: &Event| (event.bytes_sent.unwrap(), event.bytes_received.unwrap());
        assert_eq!(
            drained(folder).iter().map(bytes).collect::<Vec<_>>(),
            [(1, 10), (5, 20)]
        );
    }

    #[test]
    fn a_quiet_tick_forgets_the_act() {
        let mut folder = Folder::default();
        folder.push(AuditRecord::refused_write("/a"));
        assert!(!folder.is_idle());
        folder.tick();
        assert!(folder.is_idle());
    }
}
