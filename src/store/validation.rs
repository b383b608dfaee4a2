//! What a record must satisfy to be valid. A checksum shows only that it is as it was written.
//!
//! The store's arithmetic and indexes rely on all of this. A record that breaks it is damage, and
//! is reported and repaired like any other.

use std::ops::Range;

use super::disk::FileKind;
use super::extent::{Extent, Reference};
use super::lists::{Holders, ListEntry};
use super::record::{BatchPosition, LogKey, LogState, Record};
use crate::base::limits::SHARDS_MAX;
use crate::message::BatchMeta;

/// No number, size or time comes near this, so their sums cannot overflow.
pub(super) const NUMBER_MAX: u64 = 100_000_000_000_000_000;
/// Enough for every priority, and for every hop of a delay of up to [`NUMBER_MAX`].
const LANES: u16 = 1536;

impl Record {
    pub(super) fn is_valid(&self) -> bool {
        match self {
            Self::Enqueued(place, meta)
            | Self::Copied(place, meta)
            | Self::EnqueuedFromEntry(place, meta, _) => place.is_valid() && is_valid_meta(meta),
            Self::EnqueuedAgain(place) => place.is_valid(),
            Self::Settled { log, seqs, .. }
            | Self::Returned { log, seqs, .. }
            | Self::Died { log, seqs, .. } => log.is_valid() && is_range(seqs),
            Self::State { log, state, extents } => {
                log.is_valid()
                    && state.is_valid()
                    && extents.iter().all(|extent| extent.is_valid(state))
                    && extents.array_windows().all(|[a, b]| a.seqs.end <= b.seqs.start)
            }
            Self::Refused { log, seqs, by } => log.is_valid() && is_range(seqs) && by.is_sorted(),
            Self::Referenced(place, reference) => place.is_valid() && reference.is_valid(),
            Self::EnqueuedWidely(places) => places.iter().all(BatchPosition::is_valid),
            Self::Listed(ListEntry { number, stamp, reference, writer }) => {
                BatchPosition { log: *writer, seq: *number, stamp: *stamp }.is_valid()
                    && reference.is_valid()
            }
            Self::Holders(Holders { entries, number, places, .. }) => {
                entries.file.kind == FileKind::Segment
                    && entries.offset.max(*number) <= NUMBER_MAX
                    && places.iter().all(BatchPosition::is_valid)
            }
            Self::SharingState { .. } => unreachable!("it is read as a `State`"),
            Self::Delivering { log, below } => log.is_valid() && *below <= NUMBER_MAX,
            Self::Counted { log, body_bytes } => log.is_valid() && *body_bytes <= NUMBER_MAX,
            Self::Ttls { log, ttls } => log.is_valid() && ttls.is_valid(),
            Self::Opened { shards } => usize::from(*shards) <= SHARDS_MAX,
            Self::Synced { .. }
            | Self::Seen { .. }
            | Self::SeenPart(..)
            | Self::Checkpointed
            | Self::EpochsRetired
            | Self::Sealed
            | Self::IndexShare { .. }
            | Self::RaftWrite(..)
            | Self::RaftLog(..)
            | Self::CopyDropped(..)
            | Self::Shared
            | Self::Closed { .. } => true,
        }
    }
}

fn is_range(seqs: &Range<u64>) -> bool {
    seqs.start <= seqs.end && seqs.end <= NUMBER_MAX
}

fn is_valid_meta(meta: &BatchMeta) -> bool {
    meta.ttl_ms.is_none_or(|ms| ms <= NUMBER_MAX)
}

impl Reference {
    fn is_valid(&self) -> bool {
        self.record.file.kind == FileKind::Segment
            && self.record.offset <= NUMBER_MAX
            && !self.frames.is_empty()
            && self.frames.end <= self.record.bytes
            && self.count > 0
            && is_valid_meta(&self.meta)
    }
}

impl LogKey {
    fn is_valid(self) -> bool {
        self.lane.0 < LANES
    }
}

impl BatchPosition {
    fn is_valid(self) -> bool {
        let Self { log, seq, stamp } = self;
        log.is_valid()
            && seq <= NUMBER_MAX - u64::from(u32::MAX)
            && stamp.at_ms.max(stamp.order) <= NUMBER_MAX
    }
}

impl LogState {
    fn is_valid(&self) -> bool {
        self.next_seq.max(self.body_bytes) <= NUMBER_MAX
            && self.live.is_sound_below(self.next_seq)
            && self.attempts.is_sound_below(NUMBER_MAX)
    }
}

impl Extent {
    fn is_valid(&self, state: &LogState) -> bool {
        self.files().all(|file| file.kind == FileKind::Segment)
            && self.shared.iter().all(|span| is_range(&span.offsets))
            && self.offset <= NUMBER_MAX
            && self.bytes > 0
            && !self.seqs.is_empty()
            && self.seqs.end <= state.next_seq
            && state.live.count_within(self.seqs.clone()) <= self.count.into()
    }
}
