//! A log: the numbered messages of one lane of a queue, wherever they are kept.

use std::ops::Range;

use super::cache::{Backing, Cache};
use super::disk::Damage;
use super::record::{Attempts, DeathReason, LogState};
use super::segment_index::SegmentIndex;
use super::ttl_history::TtlHistory;
use crate::base::ranges::Ranges;

/// Each live message is in a chunk, in an extent, or in both.
#[derive(Default)]
pub struct Log {
    pub(super) state: LogState,
    pub(super) cache: Cache,
    pub(super) index: SegmentIndex,
    pub(super) durable: bool,
    /// No unsaved chunk ends at or before this.
    pub(super) unsaved_from: u64,
    /// Set while it waits its turn to spill: the chunks below this are to go.
    pub(super) spill_below: Option<u64>,
    /// Whether it has been appended to or read since the last survey.
    pub(super) active: bool,
    /// The message for which a read was last begun.
    pub(super) missed: Option<u64>,
    /// A message that had to be read twice running, and stays until the next survey. Its queue may
    /// need more to go on, such as the head of another lane, and would otherwise read for ever.
    pub(super) spared: Option<u64>,
    pub(super) damage: Option<Box<Damage>>,
}

/// Messages that lie together, in memory or on disk.
pub struct Span {
    pub seqs: Range<u64>,
    pub body_bytes: u64,
    /// When the newest was enqueued.
    pub last_ms: u64,
}

impl Log {
    pub fn next_seq(&self) -> u64 {
        self.state.next_seq
    }

    /// The messages that are not settled.
    pub fn live(&self) -> &Ranges {
        &self.state.live
    }

    pub fn body_bytes(&self) -> u64 {
        self.state.body_bytes
    }

    /// The live messages that were delivered before.
    pub fn attempts(&self) -> &Ranges<Attempts> {
        &self.state.attempts
    }

    /// The live messages of a durable log that are dead letters.
    pub fn dead(&self) -> &Ranges<DeathReason> {
        &self.state.dead
    }

    /// What [`super::Store::set_ttls`] was last given, in this start or an earlier one.
    pub fn queue_ttls(&self) -> &TtlHistory {
        &self.state.ttls
    }

    pub fn has_ttls(&self) -> bool {
        self.state.has_ttls
    }

    pub(super) fn cached_bytes(&self) -> usize {
        self.cache.weight(Backing::Unsaved) + self.cache.weight(Backing::Saved)
    }

    pub(super) fn evict_saved(&mut self) {
        if self.cache.weight(Backing::Saved) > 0 {
            self.cache.remove_if(0..u64::MAX, |chunk| {
                chunk.backing == Backing::Saved
                    && self.spared.is_none_or(|seq| !chunk.seqs().contains(&seq))
            });
        }
    }

    /// The first span that ends after `seq`. It takes no read.
    pub fn span_from(&self, seq: u64) -> Option<Span> {
        let on_disk = self.index.after(seq).next().map(|extent| Span {
            seqs: extent.seqs.clone(),
            body_bytes: extent.body_bytes.into(),
            last_ms: extent.last_ms,
        });
        let before = on_disk.as_ref().map_or(u64::MAX, |span| span.seqs.start);
        let in_memory = self.cache.overlapping(seq..before).next().map(|chunk| Span {
            seqs: chunk.seqs(),
            body_bytes: chunk.batch.body_bytes(),
            last_ms: chunk.stamp.at_ms,
        });
        in_memory.or(on_disk)
    }

    /// Where the newest span begins.
    pub fn last_span_seq(&self) -> Option<u64> {
        let on_disk = self.index.after(0).next_back().map(|extent| extent.seqs.start);
        on_disk.max(self.cache.last().map(|chunk| chunk.seq))
    }
}
