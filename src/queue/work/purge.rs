//! `queue.purge`. The messages leave the queue at once, and its logs over as many turns as needed.

use std::collections::VecDeque;
use std::iter::Peekable;

use crate::command::SeqRange;
use crate::queue::common::Common;
use crate::queue::context::Context;
use crate::queue::lanes::Lanes;

/// How many ranges one record of the journal settles at most.
const JOINED_RANGES: usize = 1024;
/// Joining a range takes about as long as rewriting this many bytes of messages.
const RANGE_COST_BYTES: usize = 64;
/// A purge writes this many records before it looks whether the journal keeps up, so one of a
/// queue that is not scattered never waits.
const UNPACED_RECORDS: usize = 16;

/// How many purges the queue had begun before this one.
#[derive(Clone, Copy)]
pub(in crate::queue) struct PurgeId(u64);

struct Purge {
    ranges: Peekable<Box<dyn Iterator<Item = SeqRange>>>,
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
        let ranges: Box<dyn Iterator<Item = SeqRange>> = Box::new(ranges);
        self.running.push_back(Purge { ranges: ranges.peekable(), count });
        id
    }

    pub(in crate::queue) fn has_finished(&self, id: PurgeId) -> bool {
        id.0 < self.finished
    }

    /// How many purged messages are still in the logs.
    pub(in crate::queue) fn count(&self) -> u64 {
        self.running.iter().map(|purge| purge.count).sum()
    }

    #[inline]
    pub(super) fn advance(&mut self, common: &mut Common, cx: &mut Context) {
        // Scattered messages can take more records than the journal's buffer has room for.
        let mut records = 0;
        while let Some(purge) = self.running.front_mut() {
            if records >= UNPACED_RECORDS
                && cx.store.is_journal_behind()
                && !(cx.is_stopping || cx.is_disk_full)
            {
                cx.store.request_sync();
                return common.timer.poll_disk(cx);
            }
            if !cx.take_step_or_finish() {
                return;
            }
            records += 1;
            if !purge.settle_next(&common.lanes, cx) {
                assert_eq!(purge.count, 0, "a purge removes as many messages as it took");
                self.running.pop_front();
                self.finished += 1;
            }
        }
    }
}

impl Purge {
    /// Settles the next ranges as one, as far as nothing live lies between them. Returns false if
    /// there are none.
    fn settle_next(&mut self, lanes: &Lanes, cx: &mut Context) -> bool {
        let Some(SeqRange { lane, mut seqs, mut body_bytes }) = self.ranges.next() else {
            return false;
        };
        let key = lanes.find(lane).expect("a lane stays while it has messages").key();
        let live = cx.store.log(key).live();
        self.count -= seqs.end - seqs.start;
        for _ in 1..JOINED_RANGES {
            let follows = |next: &SeqRange| {
                next.lane == lane
                    && seqs.end <= next.seqs.start
                    && !live.overlaps(seqs.end..next.seqs.start)
            };
            let Some(next) = self.ranges.next_if(follows) else { break };
            self.count -= next.count();
            (seqs.end, body_bytes) = (next.seqs.end, body_bytes + next.body_bytes);
            cx.budget.spend_bytes(RANGE_COST_BYTES);
        }
        cx.store.settle(key, seqs, body_bytes);
        true
    }
}
