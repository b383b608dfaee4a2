//! `queue.purge`. The messages leave the queue at once, and its logs over as many turns as needed.

use std::collections::VecDeque;

use crate::command::SeqRange;
use crate::queue::context::Context;
use crate::queue::lanes::Lanes;

/// How many purges the queue had begun before this one.
#[derive(Clone, Copy)]
pub(in crate::queue) struct PurgeId(u64);

struct Purge {
    ranges: Box<dyn Iterator<Item = SeqRange>>,
    /// How many messages `ranges` has left.
    count: u64,
}

#[derive(Default)]
pub(in crate::queue) struct Purges {
    /// The oldest first, which is the order in which they finish.
    running: VecDeque<Purge>,
    finished: u64,
}

impl Purges {
    pub(super) fn begin(
        &mut self,
        count: u64,
        ranges: impl Iterator<Item = SeqRange> + 'static,
    ) -> PurgeId {
        let id = PurgeId(self.finished + self.running.len() as u64);
        self.running.push_back(Purge { ranges: Box::new(ranges), count });
        id
    }

    pub(in crate::queue) fn has_finished(&self, id: PurgeId) -> bool {
        id.0 < self.finished
    }

    /// How many purged messages are still in the logs.
    pub(super) fn count(&self) -> u64 {
        self.running.iter().map(|purge| purge.count).sum()
    }

    #[inline]
    pub(super) fn advance(&mut self, lanes: &mut Lanes, cx: &mut Context) {
        while let Some(purge) = self.running.front_mut()
            && cx.take_step_or_finish()
        {
            if let Some(range) = purge.ranges.next() {
                purge.count -= range.count();
                lanes.get(range.lane).settle(range, cx.store);
            } else {
                assert_eq!(purge.count, 0, "a purge removes as many messages as it took");
                self.running.pop_front();
                self.finished += 1;
            }
        }
    }
}
