//! The hidden queue of an exchange that delays or deduplicates.
//!
//! A delay is served in hops, one for each hexadecimal digit of its milliseconds, the longest
//! first. Each length of hop has a lane, in which messages are therefore due in the order in which
//! they came. So delayed messages spill and recover like any others and need no index in memory,
//! at the price of being written once for each hop.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::lane::{Lane, Loading, lane_id, rank};
use super::order::PRIORITY_RANKS;
use super::{Cause, Context, Intake, Queue};
use crate::base::ids::LaneId;
use crate::message::Batch;
use crate::store::{MemoryCharge, Stamp};
use crate::topology::delay_ms;

/// Stands for the end of a hop that began later than now, as the clock has been set back since the
/// last start. It begins again at once, or all that came after it would wait for it.
const UNBEGUN: u64 = 1;

/// The rank of the lane for the next hop. First hops have lanes of their own: they start by the
/// clock, while later ones start when the last was due, which is earlier if the queue lags.
fn hop_rank(remaining_ms: u64, is_first: bool) -> u16 {
    let digit = remaining_ms.ilog2() / 4;
    let hop = (digit << 4) as u16 | (remaining_ms >> (4 * digit)) as u16;
    PRIORITY_RANKS + (hop << 1 | u16::from(is_first))
}

fn hop_ms(lane: LaneId) -> u64 {
    let hop = (rank(lane) - PRIORITY_RANKS) >> 1;
    u64::from(hop & 15) << (4 * (hop >> 4))
}

impl Queue {
    /// `index` is that of the first message.
    pub(super) fn hold(
        &mut self,
        mut batch: Batch,
        mut index: u64,
        intake: &mut Intake,
        cx: &mut Context,
    ) {
        let delays = self.def.delays();
        while batch.count() > 0 {
            let mut asked =
                batch.messages().map(|it| delay_ms(it.properties().headers).filter(|_| delays));
            let delay_ms = asked.next().flatten();
            let count = 1 + asked.take_while(|&next| next == delay_ms).count();
            let part = batch.split_to(count as u64, usize::MAX);
            if let Some(delay_ms) = delay_ms {
                let stamp = Stamp { at_ms: cx.now_ms, order: cx.now_ms + delay_ms };
                self.start_hop(part, stamp, true, intake.charge.clone(), cx);
            } else {
                self.pass(part, index, intake, cx);
            }
            index += count as u64;
        }
    }

    /// The stamp has the start of the hop, and as its order the end of the whole delay.
    fn start_hop(
        &mut self,
        batch: Batch,
        stamp: Stamp,
        is_first: bool,
        charge: MemoryCharge,
        cx: &mut Context,
    ) -> &mut Lane {
        let id =
            lane_id(hop_rank(stamp.order - stamp.at_ms, is_first), self.lanes.stores(batch.meta));
        let lane = self.lanes.open(id, cx.store);
        let range = lane.append(batch, stamp, charge, cx.store);
        lane.make_ready(range);
        lane
    }

    /// Ends the hops that are due, the earliest first.
    pub(super) fn release_due(&mut self, cx: &mut Context) {
        let mut heads = BinaryHeap::new();
        // Every missing head is asked for at once, as none may go until all are known.
        let mut is_loading = false;
        for lane in self.lanes.iter_mut() {
            is_loading |= note_head(lane, &mut heads, cx).is_err();
        }
        while !is_loading && let Some(Reverse((due_ms, id))) = heads.pop() {
            if due_ms >= cx.now_ms {
                return self.wake_at(due_ms + 1);
            }
            let lane = self.lanes.get(id);
            let Some(seqs) = lane.ready.first().filter(|_| cx.turn.step()) else { return };
            let Some(chunk) = cx.store.chunk(lane.key, seqs.start) else { return };
            let (last, batch) = (chunk.stamp, chunk.take(seqs.clone(), usize::MAX));
            if due_ms == 0 || due_ms >= last.order {
                self.dead_letters.add(lane.unready(seqs.start, &batch), Cause::Released);
            } else if cx.store.is_spilling_behind() || cx.store.is_journal_behind() {
                // A hop is a publish, and like any other waits for the disk to catch up.
                return self.await_disk(cx);
            } else {
                // The journal gets the new copy first, so no crash finds the message in neither lane.
                let (range, batch) = (lane.unready(seqs.start, &batch), batch.detached());
                cx.turn.spend(batch.frames().len());
                let stamp = match due_ms {
                    UNBEGUN => Stamp {
                        at_ms: cx.now_ms,
                        order: cx.now_ms + last.order.saturating_sub(last.at_ms).max(1),
                    },
                    _ => Stamp { at_ms: due_ms, ..last },
                };
                let charge = cx.store.charge(&batch);
                let next = self.start_hop(batch, stamp, due_ms == UNBEGUN, charge, cx);
                if next.id() != id && next.ready.count() == range.count() {
                    is_loading |= note_head(next, &mut heads, cx).is_err();
                }
                self.lanes.get(id).settle(range, cx.store);
            }
            is_loading |= note_head(self.lanes.get(id), &mut heads, cx).is_err();
        }
    }
}

/// Notes when the lane's first hop ends. Undelayed messages that a restart has made ready are due
/// at 0.
fn note_head(
    lane: &mut Lane,
    heads: &mut BinaryHeap<Reverse<(u64, LaneId)>>,
    cx: &mut Context,
) -> Result<(), Loading> {
    let (id, now_ms) = (lane.id(), cx.now_ms);
    let rule = |_, stamp: Stamp, _| match () {
        () if rank(id) < PRIORITY_RANKS => Some(0),
        () if stamp.at_ms > now_ms => Some(UNBEGUN),
        () => Some(stamp.at_ms + hop_ms(id)),
    };
    heads.extend(lane.head_deadline(cx.store, rule)?.map(|due_ms| Reverse((due_ms, id))));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::DURATION_MAX_MS;

    #[test]
    fn hops_add_up_to_the_delay() {
        for delay_ms in [1, 15, 16, 17, 255, 4096, 60_000, u32::MAX.into(), DURATION_MAX_MS] {
            let (mut remaining_ms, mut hops) = (delay_ms, 0);
            while remaining_ms > 0 {
                remaining_ms -= hop_ms(lane_id(hop_rank(remaining_ms, hops == 0), true));
                hops += 1;
            }
            assert_eq!(hops, format!("{delay_ms:x}").replace('0', "").len());
        }
    }
}
