//! Which lane a message enters, and which message leaves next.

use std::ops::Range;

use super::Queue;
use super::lane::{Loading, lane_id, rank};
use crate::base::ids::LaneId;
use crate::message::BatchMeta;
use crate::store::{Stamp, Store};
use crate::topology::QueueKind;

/// Ranks below this are priorities, the highest first.
pub(super) const PRIORITY_RANKS: u16 = 256;
/// A quorum queue has two priorities, and this is where the high one begins.
const QUORUM_HIGH: u8 = 5;
/// There, this many high messages go for each normal one, so that none starves.
const QUORUM_RATIO: u64 = 2;

/// Ready messages that go before all others.
pub(super) struct Head {
    pub lane: usize,
    pub seqs: Range<u64>,
}

impl Queue {
    pub(super) fn lane_for(&self, meta: BatchMeta) -> LaneId {
        let priority = match self.def.kind {
            QueueKind::Quorum => u8::from(meta.priority >= QUORUM_HIGH),
            _ => meta.priority.min(self.settings().max_priority),
        };
        lane_id(u16::from(u8::MAX - priority), self.lanes.stores(meta))
    }

    /// A transient batch notes how many persistent messages of its priority came before it.
    pub(super) fn stamp_for(&self, lane: LaneId, now_ms: u64, store: &Store) -> Stamp {
        let twin = self.lanes.find(lane_id(rank(lane), true)).filter(|_| !lane.is_durable());
        Stamp { at_ms: now_ms, order: twin.map_or(0, |twin| store.log(twin.key).next_seq()) }
    }

    /// Only its first chunk is sure to be next.
    pub(super) fn head(&self, store: &mut Store) -> Result<Option<Head>, Loading> {
        let lanes = self.lanes.iter().enumerate().take_while(|it| rank(it.1.id()) < PRIORITY_RANKS);
        let mut heads = lanes.filter_map(|(lane, it)| Some(Head { lane, seqs: it.ready.first()? }));
        let Some(mut first) = heads.next() else { return Ok(None) };
        let Some(second) = heads.next() else { return Ok(Some(first)) };
        let [first_lane, second_lane] = [first.lane, second.lane].map(|index| &self.lanes[index]);
        let first_count = if self.def.kind == QueueKind::Quorum {
            QUORUM_RATIO.saturating_sub(self.lanes.overtakes)
        } else if rank(first_lane.id()) == rank(second_lane.id()) {
            let transient = store.chunk(second_lane.key, second.seqs.start).ok_or(Loading)?;
            transient.stamp.order.saturating_sub(first.seqs.start)
        } else {
            return Ok(Some(first));
        };
        first.seqs.end = first.seqs.end.min(first.seqs.start + first_count);
        if first_count > 0 {
            Ok(Some(first))
        } else if self.def.kind == QueueKind::Quorum {
            Ok(Some(Head { seqs: second.seqs.start..second.seqs.start + 1, ..second }))
        } else {
            Ok(Some(second))
        }
    }

    /// Takes note that `count` messages of a lane have been delivered.
    pub(super) fn count_overtakes(&mut self, lane: usize, count: u64) {
        let overtook = self.lanes[lane + 1..].iter().any(|lower| !lower.ready.is_empty());
        self.lanes.overtakes = if overtook { self.lanes.overtakes + count } else { 0 };
    }
}
