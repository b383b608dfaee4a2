//! A queue's figures, for the admin thread.

use super::Queue;
use crate::stats::{Counts, QueueReport};
use crate::store::Store;
use crate::topology::QueueKind;

impl Queue {
    /// Whether its report may be anything but zeros.
    pub fn has_been_used(&self) -> bool {
        !self.lanes.is_empty() || self.consumers.has_had_any() || self.counts != Counts::default()
    }

    pub fn report(&self, store: &Store) -> QueueReport {
        let mut report = QueueReport {
            consumers: self.consumers.len() as u64,
            active_consumer: self.consumers.single_active(),
            is_damaged: self.is_damaged(),
            oldest_ms: self.oldest_ms(store),
            counts: self.counts,
            ..QueueReport::default()
        };
        let mut live = 0;
        for lane in self.lanes.iter() {
            let log = store.log(lane.key);
            let (ready, ready_bytes) = match self.def.kind {
                QueueKind::Stream => (log.live().count(), log.body_bytes()),
                _ => (lane.ready.count(), lane.ready_bytes),
            };
            live += log.live().count();
            report.persistent += if lane.id().is_durable() { log.live().count() } else { 0 };
            report.ready += ready;
            report.ready_bytes += ready_bytes;
            for held in lane.held.values() {
                report.unacked += held.seqs.count();
                report.unacked_bytes += held.body_bytes;
            }
        }
        report.delayed = live.saturating_sub(report.ready + report.unacked);
        report
    }
}
