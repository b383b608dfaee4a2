//! Which ready message leaves a work queue next.
//!
//! A higher priority goes first. On a quorum queue, which has two, the normal priority gets every
//! third delivery, so that it does not starve.
//!
//! Within a priority, the durable and the transient lane are merged in the order of publishing. For
//! that, the stamp of each transient batch has the durable lane's next sequence number as its
//! `order`. Suppose that `a` and `b` are published as persistent, `c` as transient, and `d` as
//! persistent:
//!
//! ```text
//! durable lane:    a (seq 0)   b (seq 1)   d (seq 2)
//! transient lane:  c (order 2)
//! ```
//!
//! The durable messages below 2 go first, then `c`, then `d`. If `a` is requeued, its number is
//! still below 2, so it takes its old place ahead of `c`.

use std::cell::Cell;
use std::ops::Range;

use crate::base::ids::LaneId;
use crate::queue::common::Common;
use crate::queue::context::MustWait;
use crate::queue::lanes::Lanes;
use crate::queue::rank::rank;
use crate::store::{LogKey, Store};
use crate::topology::QueueKind;

/// How many high-priority messages a quorum queue delivers for each normal one.
const QUORUM_RATIO: u64 = 2;

/// Consecutive ready messages that go before all others. Of a transient lane, only those in the
/// first chunk are sure to: the next chunk has a stamp of its own.
pub(super) struct Head {
    pub lane_index: usize,
    pub seqs: Range<u64>,
}

#[derive(Default)]
pub(super) struct LaneOrder {
    /// How many messages of a quorum queue have gone ahead of a waiting one of normal priority.
    overtakes: u64,
    /// So that message need not stay in memory beside the durable ones that go first. Both may be large.
    last_transient: Cell<Option<TransientHead>>,
}

#[derive(Clone, Copy)]
struct TransientHead {
    lane: LaneId,
    seq: u64,
    order: u64,
}

impl LaneOrder {
    fn order_of(&self, key: LogKey, seq: u64, store: &mut Store) -> Result<u64, MustWait> {
        if let Some(last) =
            self.last_transient.get().filter(|it| (it.lane, it.seq) == (key.lane, seq))
        {
            return Ok(last.order);
        }
        let order = store.chunk(key, seq).ok_or(MustWait)?.stamp.order;
        self.last_transient.set(Some(TransientHead { lane: key.lane, seq, order }));
        Ok(order)
    }

    pub(super) fn head(
        &self,
        common: &Common,
        store: &mut Store,
    ) -> Result<Option<Head>, MustWait> {
        let (lanes, is_quorum) = (&common.lanes, common.def.kind == QueueKind::Quorum);
        let mut heads = (lanes.iter().enumerate())
            .filter_map(|(lane_index, it)| Some(Head { lane_index, seqs: it.head()? }));
        let Some(mut first) = heads.next() else { return Ok(None) };
        let Some(mut second) = heads.next() else { return Ok(Some(first)) };
        let (first_lane, second_lane) = (&lanes[first.lane_index], &lanes[second.lane_index]);
        let count_ahead = if is_quorum {
            QUORUM_RATIO.saturating_sub(self.overtakes)
        } else if rank(first_lane.id()) == rank(second_lane.id()) {
            self.order_of(second_lane.key(), second.seqs.start, store)?
                .saturating_sub(first.seqs.start)
        } else {
            return Ok(Some(first));
        };
        if count_ahead > 0 {
            first.seqs.end = first.seqs.end.min(first.seqs.start + count_ahead);
            return Ok(Some(first));
        }
        if is_quorum {
            second.seqs.end = second.seqs.start + 1;
        }
        Ok(Some(second))
    }

    /// Notes that a quorum queue has delivered `count` messages of a lane.
    pub(super) fn note_delivered(&mut self, lane_index: usize, count: u64, lanes: &Lanes) {
        let overtook = lanes[lane_index + 1..].iter().any(|lower| !lower.ready().is_empty());
        self.overtakes = if overtook { self.overtakes + count } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::Outcome;
    use crate::queue::rig::Rig;

    #[test]
    fn persistent_and_transient_messages_keep_their_order_even_when_requeued() {
        let rig = &mut Rig::new(|def| def.durable = true);
        for (words, persistent) in [("a b", true), ("c", false), ("d", true)] {
            rig.publish_with(words, |meta| meta.persistent = persistent);
        }
        rig.consume(1, 0);
        assert_eq!(rig.settle_deliveries(Outcome::Release { failed: false }), "a b c d");
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "a b c d");
    }

    #[test]
    fn a_higher_priority_goes_first_up_to_the_queues_maximum() {
        let rig = &mut Rig::new(|def| def.settings.max_priority = 2);
        for (word, priority) in [("a", 0), ("b", 2), ("c", 1), ("d", 9)] {
            rig.publish_with(word, |meta| meta.priority = priority);
        }
        rig.consume(1, 0);
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "b d c a");
    }

    #[test]
    fn a_quorum_queue_delivers_one_normal_message_after_two_high_ones() {
        let rig = &mut Rig::new(|def| def.kind = QueueKind::Quorum);
        rig.publish("a b c");
        rig.publish_with("A B C D E", |meta| meta.priority = 5);
        rig.consume(1, 0);
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "A B a C D b E c");
    }
}
