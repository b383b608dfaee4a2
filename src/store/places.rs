//! The places of the same messages in many logs, in about two bytes for each.

use serde::{Deserialize, Serialize};

use super::record::{BatchPosition, LogKey};
use crate::base::ids::QueueId;

/// How a place differs from the one before it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Step {
    queue: i64,
    seq: i64,
}

/// Places with the same lane and stamp.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Places {
    /// The steps lead from the first place to this one, so that another can be added at once.
    last: BatchPosition,
    steps: Vec<Step>,
}

impl Places {
    pub(super) fn new(first: BatchPosition) -> Self {
        Self { last: first, steps: Vec::new() }
    }

    pub(super) fn count(&self) -> usize {
        1 + self.steps.len()
    }

    /// Returns false, and adds nothing, if its lane or stamp is another.
    pub(super) fn push(&mut self, place: BatchPosition) -> bool {
        let BatchPosition { log, seq, stamp } = self.last;
        let is_alike = (place.log.lane, place.stamp) == (log.lane, stamp);
        if is_alike {
            let queue = place.log.queue.0.wrapping_sub(log.queue.0).cast_signed();
            self.steps.push(Step { queue, seq: place.seq.wrapping_sub(seq).cast_signed() });
            self.last = place;
        }
        is_alike
    }

    /// In the order in which they were added.
    pub(super) fn iter(&self) -> impl Iterator<Item = BatchPosition> {
        let moved = |BatchPosition { log, seq, stamp }, step: &Step, sign: i64| {
            let queue = QueueId(log.queue.0.wrapping_add_signed(step.queue.wrapping_mul(sign)));
            let seq = seq.wrapping_add_signed(step.seq.wrapping_mul(sign));
            BatchPosition { log: LogKey { queue, ..log }, seq, stamp }
        };
        let first = self.steps.iter().fold(self.last, |place, step| moved(place, step, -1));
        let mut steps = self.steps.iter();
        std::iter::successors(Some(first), move |&place| Some(moved(place, steps.next()?, 1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Stamp;
    use crate::store::testing::LOG;

    #[test]
    fn places_come_back_in_their_order_and_one_with_another_stamp_is_refused() {
        let place = |(queue, seq)| BatchPosition {
            log: LogKey { queue: QueueId(queue), ..LOG },
            seq,
            stamp: Stamp::default(),
        };
        let given = [(7, 100), (9, 0), (u64::MAX, 1 << 50), (2, 5)];
        let mut places = Places::new(place(given[0]));
        assert!(given[1..].iter().all(|&it| places.push(place(it))));
        assert!(!places.push(BatchPosition { stamp: Stamp { at_ms: 1, order: 0 }, ..places.last }));
        assert!(places.iter().map(|it| (it.log.queue.0, it.seq)).eq(given));
    }
}
