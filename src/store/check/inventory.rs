//! Which of a log's messages should be there, and where a sound copy of each was found.

use std::ops::Range;

use super::Tally;
use crate::base::ranges::Ranges;
use crate::base::settings::{Budget, Settings};
use crate::message::Batch;
use crate::store::cache::parts_within;
use crate::store::extent::{Extent, Packing};
use crate::store::record::{LogKey, LogState, Stamp};
use crate::store::reload::{LivePart, RecoveredLog};
use crate::store::validation::NUMBER_MAX;

pub(super) const ALL_SEQS: Range<u64> = 0..NUMBER_MAX;
/// Neighbouring records are indexed as one extent up to this size.
const EXTENT_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Inventory {
    /// Messages that are not known to be settled, and of which no copy has been found yet.
    pub wanted: Ranges,
    /// Messages that are known to have been enqueued.
    pub expected: Ranges,
    /// Where the journals say that messages are.
    pub indexed: Vec<Extent>,
    pub is_rebuilt: bool,
    /// The state of the messages that have been found. Each is in exactly one of `extents` and
    /// `batches`.
    pub state: LogState,
    pub extents: Vec<Extent>,
    pub batches: Vec<(u64, Stamp, Batch)>,
    /// What `extents` and `batches` span, settled messages included. None may overlap another.
    spanned: Ranges,
}

impl Inventory {
    /// Looks for the messages that `wanted` names, first among the journals' `copies`.
    pub(super) fn new(
        LogState { next_seq, attempts, dead, .. }: LogState,
        wanted: Ranges,
        mut indexed: Vec<Extent>,
        copies: impl Iterator<Item = (u64, Stamp, Batch)>,
    ) -> Self {
        let state = LogState { next_seq, attempts, dead, ..LogState::default() };
        let mut inventory = Self { wanted, state, ..Self::default() };
        copies.for_each(|(seq, stamp, batch)| inventory.keep_copy(seq, stamp, batch));
        indexed.retain(|extent| inventory.wanted.overlaps(extent.seqs.clone()));
        Self { indexed, ..inventory }
    }

    pub(super) fn recovered(log: RecoveredLog) -> Self {
        let live = log.state.live.clone();
        let inventory = Self::new(
            log.state,
            live.clone(),
            log.extents,
            log.parts.iter().map(LivePart::messages),
        );
        Self { expected: live, ..inventory }
    }

    /// Counts the wanted messages of a batch as found, and returns them.
    fn find(&mut self, seq: u64, batch: Batch) -> Vec<(u64, Batch)> {
        let parts: Vec<_> = parts_within(seq, batch, &self.wanted).collect();
        for (seq, part) in &parts {
            self.state.add(*seq, part);
            self.wanted.remove(*seq..*seq + u64::from(part.count()));
        }
        parts
    }

    pub(super) fn keep_copy(&mut self, seq: u64, stamp: Stamp, batch: Batch) {
        for (seq, part) in self.find(seq, batch) {
            self.spanned.insert(seq..seq + u64::from(part.count()));
            self.batches.push((seq, stamp, part));
        }
    }

    /// Keeps the wanted messages of a segment's record: as an extent if it overlaps nothing that
    /// has been found, and otherwise as a copy.
    pub(super) fn keep_record(&mut self, record: Extent, stamp: Stamp, batch: Batch) {
        let seq = record.seqs.start;
        if self.spanned.overlaps(record.seqs.clone()) {
            return self.keep_copy(seq, stamp, batch.detached());
        }
        if self.find(seq, batch).is_empty() {
            return;
        }
        let budget = Budget {
            extent_bytes: EXTENT_BYTES,
            large_bytes: EXTENT_BYTES,
            ..Settings::default().budget()
        };
        let before = self.extents.pop_if(|before| {
            let between = before.seqs.end..seq;
            before.is_continued_by(&record, Packing::Packed, &budget)
                && between.start <= between.end
                && !self.wanted.overlaps(between.clone())
                && !self.spanned.overlaps(between)
        });
        let extent = match before {
            Some(before) => before.joined(record),
            None => record,
        };
        self.state.next_seq = self.state.next_seq.max(extent.seqs.end);
        self.spanned.insert(extent.seqs.clone());
        self.extents.push(extent);
    }

    pub(super) fn tally(&self, log: LogKey) -> Tally {
        let (mut lost, mut place, mut counted_to) = (Vec::new(), 1, 0);
        for (seqs, ()) in self.expected.iter().flat_map(|(seqs, ())| self.wanted.within(seqs)) {
            let start = place + self.state.live.count_within(counted_to..seqs.start);
            (place, counted_to) = (start + seqs.end - seqs.start, seqs.end);
            match lost.last_mut() {
                Some(Range { end, .. }) if *end == start => *end = place,
                _ => lost.push(start..place),
            }
        }
        Tally { log, sound: self.state.live.count(), lost, is_rebuilt: self.is_rebuilt }
    }
}
