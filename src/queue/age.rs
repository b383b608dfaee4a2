//! How long messages wait: those that have been delivered, and the oldest that is still here.

use super::Queue;
use super::lane::Lane;
use crate::stats::{WAIT_BOUNDS_MS, Waits};
use crate::store::{Stamp, Store};

#[derive(Default)]
pub(super) struct Ages {
    /// Made for the first delivery.
    waits: Option<Box<Waits>>,
    /// Whether a read has been begun to learn when a lane's oldest message came.
    pub is_reading: bool,
}

impl Ages {
    /// A batch came as one, so all its messages have waited equally long.
    #[inline]
    pub(super) fn delivered(&mut self, stamp: Stamp, count: u32, now_ms: u64) {
        let (count, wait_ms) = (u64::from(count), now_ms.saturating_sub(stamp.at_ms));
        self.waits.get_or_insert_default().add(&WAIT_BOUNDS_MS, count, count * wait_ms);
    }
}

/// When the messages of a lane's first chunk came. It outlasts the chunk's time in memory, so a
/// backlog that stands still is read once at most.
#[derive(Clone, Copy, Default)]
pub(super) struct Arrival {
    end_seq: u64,
    at_ms: u64,
}

impl Lane {
    /// Its oldest message, unless `arrival` covers that.
    fn undated(&self, store: &Store) -> Option<u64> {
        Some(store.log(self.key).live().first()?.start).filter(|&seq| seq >= self.arrival.end_seq)
    }

    /// While it is undated, this is when the last message that is stored with it came.
    fn oldest_ms(&self, store: &Store) -> Option<u64> {
        let log = store.log(self.key);
        match self.undated(store) {
            Some(seq) => log.span_from(seq).map(|span| span.last_ms),
            None => log.live().first().map(|_| self.arrival.at_ms),
        }
    }
}

impl Queue {
    pub fn waits(&self) -> Option<&Waits> {
        self.ages.waits.as_deref()
    }

    /// When the oldest message came that is ready, unacknowledged or waiting for a retry.
    pub(super) fn oldest_ms(&self, store: &Store) -> Option<u64> {
        self.lanes.iter().filter_map(|lane| lane.oldest_ms(store)).min()
    }

    /// Whether its oldest message may be older than its report says.
    pub fn is_undated(&self, store: &Store) -> bool {
        self.def.holds_for.is_none()
            && !self.is_damaged()
            && self.lanes.iter().any(|lane| lane.undated(store).is_some())
    }

    /// Learns when each lane's oldest message came. Returns false if that takes a read, after
    /// which the queue goes on with it by itself.
    pub fn date(&mut self, store: &mut Store) -> bool {
        self.ages.is_reading = !self.lanes.iter_mut().all(|lane| {
            let Some(seq) = lane.undated(store) else { return true };
            let Some(chunk) = store.chunk(lane.key, seq) else { return false };
            lane.arrival = Arrival { end_seq: chunk.seqs().end, at_ms: chunk.stamp.at_ms };
            true
        });
        !self.ages.is_reading
    }
}
