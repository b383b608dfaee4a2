//! Which queues have acted since they were last measured, and the charges for what they keep.
//!
//! Measuring a queue once a tick costs its messages nothing, and an idle queue is never visited.

use std::collections::VecDeque;

use crate::base::ids::QueueId;
use crate::base::limits::TICK_MS;
use crate::base::memory::{Account, Charge, Use};
use crate::queue::Footprint;

/// How many queues are measured in a turn.
pub(super) const TURN_QUEUES: usize = 512;

pub(super) struct Upkeep {
    changed: VecDeque<QueueId>,
    /// How many of those belong to the present round.
    due_count: usize,
    next_round_ms: u64,
    ranges: Charge,
    outgoing: Charge,
    ids: Charge,
}

impl Upkeep {
    pub(super) fn new(account: &Account) -> Self {
        let [ranges, outgoing, ids] =
            [Use::Indexes, Use::Retries, Use::Deduplication].map(|it| account.charge(it));
        Self { changed: VecDeque::new(), due_count: 0, next_round_ms: 0, ranges, outgoing, ids }
    }

    pub(super) fn note_change(&mut self, id: QueueId) {
        self.changed.push_back(id);
    }

    pub(super) fn has_work(&self) -> bool {
        self.due_count > 0
    }

    /// The next queue to be measured. It may have been removed meanwhile.
    #[inline]
    pub(super) fn pop_due(&mut self, now_ms: u64) -> Option<QueueId> {
        if self.due_count == 0 && now_ms >= self.next_round_ms {
            (self.due_count, self.next_round_ms) = (self.changed.len(), now_ms + TICK_MS);
        }
        self.due_count = self.due_count.checked_sub(1)?;
        self.changed.pop_front()
    }

    pub(super) fn replace(&mut self, old: Footprint, new: Footprint) {
        let change = |charge: &mut Charge, old, new| charge.set(charge.bytes() - old + new);
        change(&mut self.ranges, old.ranges_bytes, new.ranges_bytes);
        change(&mut self.outgoing, old.outgoing_bytes, new.outgoing_bytes);
        change(&mut self.ids, old.ids_bytes, new.ids_bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::MIB;
    use crate::base::memory::Pool;

    #[test]
    fn a_queue_that_acts_during_a_round_waits_for_the_next() {
        let mut upkeep = Upkeep::new(&Account::new(Pool::new(64 * MIB)));
        upkeep.note_change(QueueId(1));
        assert_eq!(upkeep.pop_due(0), Some(QueueId(1)));
        upkeep.note_change(QueueId(1));
        assert_eq!([TICK_MS - 1, TICK_MS].map(|ms| upkeep.pop_due(ms)), [None, Some(QueueId(1))]);
    }
}
