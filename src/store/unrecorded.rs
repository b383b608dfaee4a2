//! Settlements and returns that have yet to be journalled, on a disk that is low.
//!
//! A record for each ack could use up the reserve before any segment had become free. Gathered, a
//! queue's acks take one record for each range. A crash undoes them, as it may any late ack.

use std::collections::BTreeMap;
use std::ops::Range;

use super::journal::Journal;
use super::record::{LogKey, LogState, Record};
use crate::base::ranges::Ranges;

#[derive(Default)]
struct Changes {
    settled: Ranges,
    body_bytes: u64,
    returned: Ranges,
}

#[derive(Default)]
pub(super) struct Unrecorded {
    logs: BTreeMap<LogKey, Changes>,
    /// What has been journalled by the clock alone since the disk last had room.
    spent_bytes: usize,
}

impl Unrecorded {
    pub(super) fn is_empty(&self) -> bool {
        self.logs.is_empty()
    }

    pub(super) fn note_settled(&mut self, log: LogKey, seqs: Range<u64>, body_bytes: u64) {
        let changes = self.logs.entry(log).or_default();
        changes.returned.remove(seqs.clone());
        changes.settled.insert(seqs);
        changes.body_bytes += body_bytes;
    }

    pub(super) fn note_returned(&mut self, log: LogKey, seqs: Range<u64>) {
        self.logs.entry(log).or_default().returned.insert(seqs);
    }

    pub(super) fn has(&self, log: LogKey) -> bool {
        self.logs.contains_key(&log)
    }

    /// Whether a tick may journal them, which nobody waits for. `room_bytes` is `None` if the disk has
    /// room to spare.
    pub(super) fn may_record_unasked(&mut self, room_bytes: Option<usize>) -> bool {
        let Some(room_bytes) = room_bytes else {
            self.spent_bytes = 0;
            return true;
        };
        self.spent_bytes < room_bytes
    }

    pub(super) fn record<'a>(
        &mut self,
        state: impl Fn(LogKey) -> &'a LogState,
        journal: &mut Journal,
    ) {
        let bytes_before = journal.file_bytes();
        for (log, Changes { settled, body_bytes: mut left_bytes, returned }) in
            std::mem::take(&mut self.logs)
        {
            let mut left = settled.count();
            for seqs in settled.into_ranges() {
                let count = seqs.end - seqs.start;
                let body_bytes =
                    (u128::from(left_bytes) * u128::from(count) / u128::from(left)) as u64;
                (left, left_bytes) = (left - count, left_bytes - body_bytes);
                journal.append(&Record::Settled { log, seqs, body_bytes }, None);
            }
            for (seqs, attempts) in
                returned.into_ranges().flat_map(|it| state(log).attempts.within(it))
            {
                journal.append(&Record::Returned { log, seqs, attempts }, None);
            }
        }
        self.spent_bytes += journal.file_bytes() - bytes_before;
    }
}

#[cfg(test)]
mod tests {
    use crate::store::testing::*;
    use crate::store::{Attempts, FileKind};

    #[test]
    fn single_acks_on_a_full_disk_take_a_record_for_each_file_that_they_free() {
        let mut test = TestStore::new();
        test.append(600);
        test.idle();
        let (files, journal) =
            (test.folder.of_kind(FileKind::Segment).len(), test.store.journal.file());
        test.store.set_free_disk(0);
        for seq in 0..599 {
            test.settle(seq..seq + 1);
            test.poll().into_iter().for_each(|job| test.complete(job));
        }
        let attempts = Attempts { returns: 2, failures: 1 };
        test.store.set_attempts(LOG, 599..600, attempts);
        test.flush();
        assert_eq!(test.folder.of_kind(FileKind::Segment).len(), 1);
        assert!(test.folder.0[&journal].len() < 200 * files);
        let log = TestStore::recover(test.folder).unwrap().store.logs.remove(&LOG).unwrap();
        assert_eq!((log.body_bytes(), log.attempts().leading(599..600).0), (1000, Some(attempts)));
    }
}
