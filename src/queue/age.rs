//! How long messages wait: those that have been delivered, and the oldest that is still here.

use crate::stats::{QueueTimes, WAIT_BOUNDS_MS};
use crate::store::{Log, LogKey, Stamp, Store};

/// How long the delivered messages had been in the queue.
#[derive(Default)]
pub(super) struct WaitTimes {
    /// Made for the first delivery.
    histogram: Option<Box<QueueTimes>>,
}

impl WaitTimes {
    /// Counts `count` messages of one batch, which have all waited equally long.
    #[inline]
    pub(super) fn record(&mut self, stamp: Stamp, count: u32, now_ms: u64) {
        let (count, wait_ms) = (u64::from(count), now_ms.saturating_sub(stamp.at_ms));
        self.histogram.get_or_insert_default().add(&WAIT_BOUNDS_MS, count, count * wait_ms);
    }

    pub(super) fn histogram(&self) -> Option<&QueueTimes> {
        self.histogram.as_deref()
    }
}

/// When the messages of a log's first chunk came. This is kept after the chunk has left memory, so
/// a backlog that stands still is read once at most.
#[derive(Default)]
pub(super) struct OldestTime {
    /// The end of the chunk that `at_ms` is true of.
    end_seq: u64,
    at_ms: u64,
    /// The `timestamp` property of the oldest message when that chunk was last seen in memory.
    timestamp: Option<u64>,
}

impl OldestTime {
    /// The log's oldest message, if its time is not known.
    pub(super) fn unknown_seq(&self, log: &Log) -> Option<u64> {
        Some(log.live().first()?.start).filter(|&seq| seq >= self.end_seq)
    }

    /// When the oldest message came. While that is not known, this is when the last message came
    /// that is stored together with it.
    pub(super) fn estimate_ms(&self, key: LogKey, store: &Store) -> Option<u64> {
        let log = store.log(key);
        match self.unknown_seq(log) {
            Some(seq) => store.span_from(key, seq).map(|span| span.last_ms),
            None => log.live().first().map(|_| self.at_ms),
        }
    }

    /// The `timestamp` property of the oldest message, if it has one that is known.
    pub(super) fn timestamp(&self, log: &Log) -> Option<u64> {
        let seq = log.live().first()?.start;
        let last_seen = self.timestamp.filter(|_| seq < self.end_seq);
        log.peek(seq).map_or(last_seen, |message| message.properties().timestamp)
    }

    /// Learns the exact time. Returns false if that has begun a read.
    pub(super) fn load(&mut self, key: LogKey, store: &mut Store) -> bool {
        let Some(seq) = self.unknown_seq(store.log(key)) else { return true };
        let Some(chunk) = store.chunk(key, seq) else { return false };
        (self.end_seq, self.at_ms) = (chunk.seqs().end, chunk.stamp.at_ms);
        self.timestamp = self.timestamp(store.log(key));
        true
    }
}

#[cfg(test)]
mod tests {
    use crate::queue::rig::Rig;

    #[test]
    fn the_report_has_the_time_of_the_oldest_message() {
        let rig = &mut Rig::new(|_| {});
        for now_ms in [10, 20] {
            rig.advance_to(now_ms);
            rig.publish("a");
        }
        assert!(rig.with(|queue, cx| queue.load_oldest_time(cx.store)));
        assert_eq!(rig.report().oldest_ms, Some(10));
    }
}
