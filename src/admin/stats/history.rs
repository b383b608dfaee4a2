//! The history of rates and depths, within a fixed amount of memory.
//!
//! The broker as a whole always has one. A vhost, queue or exchange gets one when it first changes,
//! while half of the memory is free, or else when somebody asks for it. If the memory is full, those
//! that nobody has asked for in the longest time lose theirs.

use std::collections::VecDeque;
use std::ops::Range;

use hashbrown::HashMap;

use super::series::Series;
use crate::base::ids::{ExchangeId, Name, QueueId};
use crate::base::limits::RATE_INTERVAL_MS;
use crate::stats::{Counts, EVENTS};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(in crate::admin) enum Subject {
    Vhost(Name),
    Queue(QueueId),
    Exchange(ExchangeId),
}

pub(super) const FIGURES: usize = EVENTS + 3;

/// A count for each event, and then one for each [`super::Depth`].
pub(super) type Figures = [u64; FIGURES];

pub(super) fn figures(events: Counts, depths: [u64; 3]) -> Figures {
    std::array::from_fn(|at| events.0.get(at).copied().unwrap_or_else(|| depths[at - EVENTS]))
}

/// The API's names for what the process has of the machine.
pub(in crate::admin) const RESOURCE_FIELDS: [&str; 3] = ["mem_used", "fd_used", "disk_free"];

#[derive(Default)]
struct Entry {
    series: Series<FIGURES>,
    asked_s: Option<u64>,
}

/// How many times without figures are remembered.
const GAPS_MAX: usize = 64;
/// One round may be late by chance.
const GAP_MIN_S: u64 = 3 * RATE_INTERVAL_MS / 1000;

/// A place in a table that may be half empty.
const ENTRY_BYTES: usize = 2 * size_of::<(Subject, Entry)>();

pub(in crate::admin) struct History {
    /// When figures were last taken, in seconds since the start.
    now_s: Option<u64>,
    /// The times at which no figures were taken, as the broker stood still.
    gaps_s: VecDeque<Range<u64>>,
    broker: Series<FIGURES>,
    resources: Series<{ RESOURCE_FIELDS.len() }>,
    entries: HashMap<Subject, Entry>,
    /// What the entries take.
    bytes: usize,
    max_bytes: usize,
}

impl History {
    pub(super) fn new(max_bytes: usize) -> Self {
        let (gaps_s, broker, resources, entries) = Default::default();
        Self { now_s: None, gaps_s, broker, resources, entries, bytes: 0, max_bytes }
    }

    pub(super) fn now_s(&self) -> u64 {
        self.now_s.unwrap_or(0)
    }

    /// Whether that time lies in a gap that is at least a step long.
    pub(super) fn lacks(&self, at_s: u64, step_s: u64) -> bool {
        self.gaps_s.iter().any(|gap| gap.contains(&at_s) && gap.end - gap.start >= step_s)
    }

    /// Begins a round of figures. [`Self::record`] follows for what has changed since the last.
    pub(super) fn advance(&mut self, now_s: u64, broker: Figures, resources: [u64; 3]) {
        if let Some(last_s) = self.now_s.replace(now_s).filter(|it| now_s - it >= GAP_MIN_S) {
            if self.gaps_s.len() == GAPS_MAX {
                self.gaps_s.pop_front();
            }
            self.gaps_s.push_back(last_s + 1..now_s);
        }
        self.broker.record(now_s, broker);
        self.resources.record(now_s, resources);
    }

    pub(super) fn record(&mut self, subject: Subject, figures: Figures) {
        if self.bytes < self.max_bytes / 2 || self.has(&subject) {
            let now_s = self.now_s();
            self.update(subject, |entry| entry.series.record(now_s, figures));
        }
    }

    /// For a subject that is reported for the first time, and so was all zeros in the last round.
    pub(super) fn note_first_use(&mut self, subject: Subject) {
        if self.now_s.is_some() {
            self.record(subject, [0; FIGURES]);
        }
    }

    /// Keeps the subject's history in preference to others, or begins it with the present figures.
    pub(super) fn note_interest(&mut self, subject: Subject, present: Figures) {
        let now_s = self.now_s();
        self.update(subject, |entry| {
            entry.asked_s = Some(now_s);
            if entry.series.first_s().is_none() {
                entry.series.record(now_s, present);
            }
        });
    }

    fn update(&mut self, subject: Subject, change: impl FnOnce(&mut Entry)) {
        let entry = self.entries.entry(subject).or_insert_with(|| {
            self.bytes += ENTRY_BYTES;
            Entry::default()
        });
        self.bytes -= entry.series.bytes();
        change(entry);
        self.bytes += entry.series.bytes();
        if self.bytes > self.max_bytes {
            self.make_room();
        }
    }

    /// Frees a quarter, so that this is seldom needed.
    fn make_room(&mut self) {
        let mut order: Vec<_> =
            self.entries.iter().map(|(it, entry)| (entry.asked_s, it.clone())).collect();
        order.sort_unstable_by_key(|&(asked_s, _)| asked_s);
        for (_, subject) in order {
            if self.bytes <= self.max_bytes / 4 * 3 {
                break;
            }
            self.forget(&subject);
        }
        self.entries.shrink_to_fit();
    }

    pub(super) fn forget(&mut self, subject: &Subject) {
        if let Some(entry) = self.entries.remove(subject) {
            self.bytes -= ENTRY_BYTES + entry.series.bytes();
        }
    }

    pub(in crate::admin) fn has(&self, subject: &Subject) -> bool {
        self.entries.contains_key(subject)
    }

    pub(super) fn of(&self, subject: &Subject) -> Option<&Series<FIGURES>> {
        self.entries.get(subject).map(|entry| &entry.series)
    }

    pub(super) fn of_broker(&self) -> &Series<FIGURES> {
        &self.broker
    }

    pub(super) fn of_resources(&self) -> &Series<{ RESOURCE_FIELDS.len() }> {
        &self.resources
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes + self.broker.bytes() + self.resources.bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_standstill_is_a_gap_in_steps_that_are_shorter() {
        let mut history = History::new(100_000);
        [0, 10, 35, 40].into_iter().for_each(|now_s| history.advance(now_s, [0; FIGURES], [0; 3]));
        let lacking = (0..=40).step_by(5).filter(|&at_s| history.lacks(at_s, 5));
        assert_eq!((Vec::from_iter(lacking), history.lacks(20, 60)), (vec![15, 20, 25, 30], false));
    }

    #[test]
    fn memory_is_bounded_and_what_was_asked_for_stays() {
        let (mut history, queue) = (History::new(100_000), |id| Subject::Queue(QueueId(id)));
        for now_s in (0..600).step_by(5) {
            history.advance(now_s, [0; FIGURES], [0; 3]);
            (0..1000).for_each(|id| history.record(queue(id), [now_s; FIGURES]));
            if now_s == 0 {
                assert!(history.of(&queue(999)).is_none());
                history.note_interest(queue(999), [0; FIGURES]);
            }
            assert!(history.bytes <= history.max_bytes);
        }
        let series = history.of(&queue(999)).unwrap();
        assert_eq!([0, 300].map(|at_s| series.at(at_s).map(|it| it[0])), [Some(0), Some(300)]);
        (0..1000).for_each(|id| history.forget(&queue(id)));
        assert_eq!(history.bytes, 0);
    }
}
