//! Whether the disk has room.

use std::io;

use super::disk::{FileKind, FileName};
use super::journal::Journal;
use crate::message::Batch;

pub(super) struct Space {
    floor_bytes: u64,
    free_bytes: u64,
    /// Set below the floor, and cleared a quarter above it, so that it does not flap.
    is_low: bool,
    /// Whether the last write to the journal failed, and the last to a segment.
    is_journal_failing: bool,
    is_segment_failing: bool,
}

impl Space {
    pub(super) fn new(floor_bytes: u64) -> Self {
        Self {
            floor_bytes,
            free_bytes: u64::MAX,
            is_low: false,
            is_journal_failing: false,
            is_segment_failing: false,
        }
    }

    pub(super) fn set_free(&mut self, free_bytes: u64) {
        let margin_bytes = if self.is_low { self.floor_bytes / 4 } else { 0 };
        self.free_bytes = free_bytes;
        self.is_low = free_bytes < self.floor_bytes + margin_bytes;
    }

    pub(super) fn is_low(&self) -> bool {
        self.is_low
    }

    /// Whether publishers are blocked, or soon may be.
    pub(super) fn is_getting_low(&self) -> bool {
        self.free_bytes / 2 < self.floor_bytes || self.is_out_of_room()
    }

    /// The last of the room is kept for the journal, without which nothing can be settled.
    pub(super) fn allows_spills(&self) -> bool {
        self.free_bytes >= self.floor_bytes / 3
    }

    /// How much may still be written of messages.
    #[inline]
    pub(super) fn usable_bytes(&self) -> u64 {
        if self.is_journal_failing {
            0
        } else {
            self.free_bytes.saturating_sub(self.floor_bytes / 3)
        }
    }

    /// Whether no message can be written, to the journal or to a segment.
    pub(super) fn is_out_of_room(&self) -> bool {
        self.usable_bytes() == 0 || self.is_segment_failing
    }

    /// All shards together write no more than there is room for.
    #[inline]
    pub(super) fn can_journal(&self, batch: &Batch, journal: &Journal) -> bool {
        let unstored_bytes = journal.unstored_bytes() * usize::from(journal.shards());
        batch.frames().len().max(unstored_bytes) as u64 <= self.usable_bytes()
    }

    /// Without room for spills, how much one shard may journal for a checkpoint, and again for acks that
    /// nobody waits for. For all shards together it is a quarter of the reserve, which is a sixth of the
    /// floor.
    pub(super) fn reserve_share_bytes(&self, shards: u16) -> Option<usize> {
        (!self.allows_spills()).then(|| (self.floor_bytes / 24 / u64::from(shards)) as usize)
    }

    /// How much one shard may write that it need not, without taking the disk below its floor.
    pub(super) fn spare_bytes(&self, shards: u16) -> u64 {
        self.free_bytes.saturating_sub(self.floor_bytes) / u64::from(shards)
    }

    pub(super) fn is_journal_failing(&self) -> bool {
        self.is_journal_failing
    }

    pub(super) fn note_write(&mut self, file: FileName, error: Option<&io::Error>) {
        let is_failing = match file.kind {
            FileKind::Journal => &mut self.is_journal_failing,
            FileKind::Segment | FileKind::Waiver => &mut self.is_segment_failing,
        };
        let was_failing = std::mem::replace(is_failing, error.is_some());
        if let (Some(error), false) = (error, was_failing) {
            tracing::error!("cannot write {file}, and will keep trying: {error}");
        }
    }

    /// Takes note that no write to a segment is left to try.
    pub(super) fn note_spills_done(&mut self) {
        self.is_segment_failing = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disk_is_low_from_below_the_floor_until_a_quarter_above_it() {
        let mut space = Space::new(1200);
        for (free_bytes, is_low, allows_spills) in [
            (1200, false, true),
            (1199, true, true),
            (399, true, false),
            (1499, true, true),
            (1500, false, true),
        ] {
            space.set_free(free_bytes);
            assert_eq!(
                (space.is_low(), space.allows_spills()),
                (is_low, allows_spills),
                "{free_bytes}"
            );
        }
    }
}
