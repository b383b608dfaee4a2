//! Which messages a crash must flag as `redelivered`.
//!
//! Deliveries are not journalled. Each log has a *mark* instead, which is journalled ahead of them:
//! no message from the mark on has been delivered. Recovery flags what lies below it.
//!
//! For example, a consumer comes to a backlog that begins at message 0, with a prefetch of 10.
//!
//! 1. The mark is set to 74, which is 10 and a *lookahead* of 64. The delivery waits for its sync.
//! 2. At message 43 half of the lookahead is used, and the mark moves to 107. Nothing waits.
//! 3. If the consumer reaches 74 before that is synced, it waits, and the lookahead doubles.
//!
//! A message that is journalled after a mark that covers it needs no wait, since no crash can keep
//! the message and lose the mark. So a queue that is consumed promptly never waits.

use std::collections::BTreeSet;
use std::ops::Range;

use super::journal::{Journal, SyncPoint};
use super::log::Log;
use super::record::{LogKey, Record};
use super::waiver::Waiver;
use crate::base::ids::{IdMap, QueueId};
use crate::base::limits::{DELIVERY_LOOKAHEAD_MAX, DELIVERY_LOOKAHEAD_MIN};

/// On a disk that is low, marks move in steps of at least this many, so that they take little room.
/// It is also the most that a mark is put beyond a batch that is about to be journalled.
const COARSE_LOOKAHEAD: u64 = 16 * DELIVERY_LOOKAHEAD_MIN;

/// What a delivery waits for: the sync of its mark, or a waiver that reaches further.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MarkWait {
    sync_point: SyncPoint,
    waiver_grants: u64,
}

impl MarkWait {
    pub(super) fn is_over(self, journal: &Journal, waiver: &Waiver) -> bool {
        journal.is_synced(self.sync_point) || waiver.grants() > self.waiver_grants
    }
}

#[derive(Default)]
struct Mark {
    /// As last journalled, and when that is synced.
    below: u64,
    sync_point: SyncPoint,
    /// No crash can find the mark lower than this.
    synced_below: u64,
    /// From here up to `below`, each message was journalled after a mark that covered it.
    covered_from: u64,
    delivered_below: u64,
    /// How much the lookahead has grown.
    extra_lookahead: u64,
    /// Whether a delivery has waited for `sync_point`.
    is_awaited: bool,
}

impl Mark {
    fn lookahead(&self) -> u64 {
        DELIVERY_LOOKAHEAD_MIN + self.extra_lookahead
    }

    /// How far deliveries that begin at `seq` may go.
    fn permitted_end(&self, seq: u64) -> u64 {
        if seq.max(self.synced_below) >= self.covered_from { self.below } else { self.synced_below }
    }

    fn refresh(&mut self, journal: &Journal) {
        if journal.is_synced(self.sync_point) {
            self.synced_below = self.below;
        }
    }

    fn move_to(&mut self, below: u64, log: LogKey, next_seq: u64, journal: &mut Journal) {
        if self.below < next_seq {
            self.covered_from = next_seq;
        }
        journal.append(&Record::Delivering { log, below }, None);
        (self.below, self.synced_below) = (below, self.synced_below.min(below));
        (self.sync_point, self.is_awaited) = (journal.sync_point(), false);
    }
}

#[derive(Default)]
pub(super) struct DeliveryMarks {
    marks: IdMap<LogKey, Mark>,
    /// The logs whose lookahead has grown, and how far each had delivered at the last scan.
    grown: IdMap<LogKey, u64>,
    waiting: BTreeSet<(SyncPoint, QueueId)>,
    is_coarse: bool,
}

impl DeliveryMarks {
    /// Covers messages that are about to be journalled.
    pub(super) fn expect(&mut self, log: LogKey, seqs: Range<u64>, journal: &mut Journal) {
        let mark = self.marks.entry(log).or_default();
        if mark.below < seqs.end {
            let lookahead = mark.lookahead().max(COARSE_LOOKAHEAD.min(4 * (seqs.end - seqs.start)));
            mark.refresh(journal);
            mark.move_to(seqs.end + lookahead, log, seqs.start, journal);
        }
    }

    /// How far `seqs` may be delivered now, or else what the first of them waits for.
    #[inline]
    pub(super) fn permit(
        &mut self,
        log: LogKey,
        &Log { ref state, replayed_head, .. }: &Log,
        seqs: Range<u64>,
        waiver: &Waiver,
        journal: &mut Journal,
    ) -> Result<u64, MarkWait> {
        let (next_seq, is_waived) = (state.next_seq, waiver.is_in_force());
        let mark = self.marks.entry(log).or_default();
        mark.refresh(journal);
        let lookahead = mark.lookahead().max(if self.is_coarse { COARSE_LOOKAHEAD } else { 0 });
        let must_move = match mark.synced_below == mark.below {
            true => mark.below < next_seq.min(seqs.end + lookahead / 2),
            false => mark.below <= seqs.start || is_waived && mark.below < seqs.end,
        };
        if must_move {
            mark.move_to(seqs.end + lookahead, log, next_seq, journal);
            journal.request_sync();
        }
        let waived_end = match is_waived {
            true => mark.synced_below.max(replayed_head).saturating_add(waiver.reach()),
            false => 0,
        };
        let end = seqs.end.min(mark.permitted_end(seqs.start).max(waived_end));
        if end > seqs.start {
            mark.delivered_below = mark.delivered_below.max(end);
            return Ok(end);
        }
        if !std::mem::replace(&mut mark.is_awaited, true) && mark.delivered_below > 0 && !is_waived
        {
            mark.extra_lookahead =
                DELIVERY_LOOKAHEAD_MAX.min(2 * mark.lookahead()) - DELIVERY_LOOKAHEAD_MIN;
            self.grown.entry(log).or_insert(0);
        }
        journal.request_sync();
        self.waiting.insert((mark.sync_point, log.queue));
        Err(MarkWait { sync_point: mark.sync_point, waiver_grants: waiver.grants() })
    }

    /// The record with which a checkpoint carries the log's mark forward.
    pub(super) fn record(&self, log: LogKey) -> Option<Record> {
        self.marks.get(&log).map(|mark| Record::Delivering { log, below: mark.below })
    }

    pub(super) fn forget(&mut self, log: LogKey) {
        self.marks.remove(&log);
        self.grown.remove(&log);
    }

    /// Shrinks each lookahead that is more than the log has delivered since the last call.
    pub(super) fn scan(&mut self, next_seq: impl Fn(LogKey) -> u64, journal: &mut Journal) {
        self.grown.retain(|&log, delivered_before| {
            let mark = self.marks.get_mut(&log).expect("a mark stays with its log");
            let delivered =
                mark.delivered_below - std::mem::replace(delivered_before, mark.delivered_below);
            mark.extra_lookahead = mark.extra_lookahead.min(delivered);
            let below = mark.delivered_below + mark.lookahead();
            if !journal.is_synced(mark.sync_point) {
                return true;
            }
            if mark.extra_lookahead == 0 && below < mark.below {
                mark.refresh(journal);
                mark.move_to(below, log, next_seq(log), journal);
            }
            mark.extra_lookahead > 0
        });
    }

    pub(super) fn tick(&mut self, is_disk_low: bool) {
        self.is_coarse = is_disk_low;
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Names the queues whose wait is over.
    pub(super) fn wake(&mut self, is_over: impl Fn(SyncPoint) -> bool, woken: &mut Vec<QueueId>) {
        while let Some(&(_, queue)) = self.waiting.first().filter(|it| is_over(it.0)) {
            self.waiting.pop_first();
            woken.push(queue);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    use crate::store::testing::*;

    const BACKLOG: u64 = 1000;

    fn backlog() -> TestStore {
        let mut test = TestStore::new();
        test.append(BACKLOG as usize);
        test.flush();
        test
    }

    /// Delivers one message after another, and waits whenever it must.
    fn deliver(test: &mut TestStore, seqs: Range<u64>) {
        for seq in seqs {
            while test.store.permit_delivery(LOG, seq..seq + 1).is_err() {
                test.flush();
            }
        }
    }

    fn flagged_after_crash(test: TestStore) -> (TestStore, u64) {
        let test = TestStore::recover(test.folder).unwrap();
        let flagged = test.store.log(LOG).attempts().count();
        (test, flagged)
    }

    #[test]
    fn crash_flags_nothing_of_a_backlog_that_had_no_delivery() {
        assert_eq!(flagged_after_crash(backlog()).1, 0);
    }

    #[test]
    fn crash_flags_what_was_delivered_and_a_lookahead_more_through_checkpoints_and_crashes() {
        let mut test = backlog();
        deliver(&mut test, 0..500);
        test.idle();
        let (mut test, flagged) = flagged_after_crash(test);
        assert_eq!(flagged, 500 + DELIVERY_LOOKAHEAD_MIN);
        deliver(&mut test, 0..1);
        assert_eq!(flagged_after_crash(test).1, flagged);
    }

    #[test]
    fn message_that_was_expected_is_delivered_before_any_sync_and_is_flagged_if_it_survives() {
        let mut test = TestStore::new();
        test.store.expect_delivery(LOG, 1);
        test.append(1);
        assert_eq!(test.store.permit_delivery(LOG, 0..1), Ok(1));
        test.flush();
        assert_eq!(flagged_after_crash(test).1, 1);
    }
}
