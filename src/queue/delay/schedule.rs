//! Moving delayed messages from hop to hop, and out of the buffer after the last.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::hops::{Hop, hop_ms, hop_rank};
use crate::base::ids::LaneId;
use crate::base::limits::TICK_MS;
use crate::message::Batch;
use crate::queue::common::Common;
use crate::queue::context::{Context, MustWait};
use crate::queue::forward::ForwardCause;
use crate::queue::lane::Lane;
use crate::queue::lanes::Lanes;
use crate::queue::outgoing::Outgoing;
use crate::queue::rank::is_priority_lane;
use crate::store::{MemoryCharge, Stamp};

/// The due time of an undelayed message that a restart has found in the buffer.
const DUE_UNDELAYED: u64 = 0;
/// The due time of a hop that began later than now, as the clock has been set back since the last
/// start. The rest of its delay begins again at once, or all that came after it would wait for it.
const DUE_CLOCK_SET_BACK: u64 = 1;

/// Returns false if the batch is refused, as there is no room for its lane.
pub(super) fn begin_delay(
    batch: Batch,
    delay_ms: u64,
    charge: &MemoryCharge,
    common: &mut Common,
    cx: &mut Context,
) -> bool {
    let (lanes, stamp) =
        (&mut common.lanes, Stamp { at_ms: cx.now_ms, order: cx.now_ms + delay_ms });
    let id = lanes.id_at_rank(hop_rank(delay_ms, Hop::First), batch.meta);
    let is_admitted = lanes.admits(id, &common.def, cx);
    if is_admitted {
        begin_hop(batch, stamp, Hop::First, charge.clone(), lanes, cx);
    }
    is_admitted
}

/// The stamp has the start of the hop, and as its order the end of the whole delay.
fn begin_hop<'a>(
    batch: Batch,
    stamp: Stamp,
    hop: Hop,
    charge: MemoryCharge,
    lanes: &'a mut Lanes,
    cx: &mut Context,
) -> &'a mut Lane {
    let id = lanes.id_at_rank(hop_rank(stamp.order - stamp.at_ms, hop), batch.meta);
    let lane = lanes.open(id, cx.store);
    let range = lane.append(batch, stamp, charge, None, cx.store);
    lane.make_ready(range);
    lane
}

/// Whether some queues have taken the message. It must then stay in its lane, which knows the others.
fn is_partly_taken(lane: &Lane, seq: u64, cx: &Context) -> bool {
    let refusals = cx.store.log(lane.key()).refusals();
    refusals.is_some_and(|it| it.leading(seq..seq + 1).0.is_some())
}

/// When the hop of a lane's first message ends.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct HopEnd {
    due_ms: u64,
    lane: LaneId,
}

/// The lanes that have messages, by when their first is due.
#[derive(Default)]
struct DueLanes {
    earliest_first: BinaryHeap<Reverse<HopEnd>>,
    /// Whether some lane's first message is being read. It may be the earliest of all.
    is_incomplete: bool,
}

impl DueLanes {
    fn push(&mut self, lane: &mut Lane, cx: &mut Context) {
        let (id, now_ms) = (lane.id(), cx.now_ms);
        let head = lane.ready().first().filter(|_| !is_priority_lane(id));
        let due_ms = match head.map(|seqs| (seqs.start, is_partly_taken(lane, seqs.start, cx))) {
            // A hop writes its message again. On a disk that is low, the message waits out its delay here.
            Some((seq, is_taken)) if is_taken || cx.store.is_disk_full() => {
                let end_ms = cx.store.chunk(lane.key(), seq).map(|it| it.stamp.order);
                // What has been taken was due, even if the clock has been set back since.
                let due_ms =
                    end_ms.map(|ms| if is_taken && ms >= now_ms { DUE_UNDELAYED } else { ms });
                due_ms.map(Some).ok_or(MustWait)
            }
            _ => lane.head_deadline(cx.store, |_, stamp, _| {
                Some(if is_priority_lane(id) {
                    DUE_UNDELAYED
                } else if stamp.at_ms > now_ms {
                    DUE_CLOCK_SET_BACK
                } else {
                    stamp.at_ms + hop_ms(id)
                })
            }),
        };
        self.is_incomplete |= due_ms.is_err();
        if let Ok(Some(due_ms)) = due_ms {
            self.earliest_first.push(Reverse(HopEnd { due_ms, lane: id }));
        }
    }

    fn pop(&mut self) -> Option<HopEnd> {
        self.earliest_first.pop().filter(|_| !self.is_incomplete).map(|it| it.0)
    }
}

/// Ends the hops that are due, the earliest first, and sets the timer for the next.
pub(super) fn end_due_hops(outgoing: &mut Outgoing, common: &mut Common, cx: &mut Context) {
    let (Common { lanes, timer, is_held_back, .. }, mut due) = (common, DueLanes::default());
    // All the reads that are needed begin at once, as nothing may move until all have ended.
    lanes.iter_mut().for_each(|lane| due.push(lane, cx));
    if cx.store.is_disk_full() && lanes.has_ready() {
        timer.wake_at(cx.now_ms + TICK_MS);
    }
    while let Some(HopEnd { due_ms, lane: id }) = due.pop() {
        if due_ms >= cx.now_ms {
            return timer.wake_at(due_ms + 1);
        }
        let lane = lanes.get(id);
        let Some(seqs) = lane.ready().first().filter(|_| cx.budget.take_step()) else { return };
        let Some(chunk) = cx.store.chunk(lane.key(), seqs.start) else { return };
        let (stamp, batch) = (chunk.stamp, chunk.take(seqs.clone(), usize::MAX));
        if due_ms == DUE_UNDELAYED || due_ms >= stamp.order {
            // In their lanes, the messages take no memory until others have left.
            if *is_held_back || outgoing.has_long_line() {
                return;
            }
            outgoing.add(lane.take_ready(seqs.start, &batch), ForwardCause::DelayEnded);
        } else if cx.store.is_spilling_behind() || cx.store.is_journal_behind() {
            // A hop is a publish, and like any other waits for the disk to catch up.
            cx.store.request_sync();
            return timer.poll_disk(cx);
        } else {
            let (range, batch) = (lane.take_ready(seqs.start, &batch), batch.detached());
            cx.budget.spend_bytes(batch.frames().len());
            let (hop, stamp) = if due_ms == DUE_CLOCK_SET_BACK {
                let remaining_ms = stamp.order.saturating_sub(stamp.at_ms).max(1);
                (Hop::First, Stamp { at_ms: cx.now_ms, order: cx.now_ms + remaining_ms })
            } else {
                (Hop::Later, Stamp { at_ms: due_ms, ..stamp })
            };
            // The journal gets the new copy first, so no crash finds the message in neither lane.
            let charge = cx.store.charge(&batch);
            let next = begin_hop(batch, stamp, hop, charge, lanes, cx);
            let was_empty = next.ready().count() == range.count();
            if was_empty && next.id() != id {
                due.push(next, cx);
            }
            let lane = lanes.get(id);
            cx.store.keep_until_synced(lane.key(), range.seqs.clone());
            lane.settle(range, cx.store);
        }
        due.push(lanes.get(id), cx);
    }
}

#[cfg(test)]
mod tests {
    use crate::base::ids::ExchangeId;
    use crate::message::{TableBuf, Value};
    use crate::queue::rig::{Rig, with_headers};
    use crate::topology::DELAY_HEADER;

    /// A buffer with messages whose bodies are their delays.
    fn delaying(delays: &str) -> Rig {
        let mut rig = Rig::new(|def| {
            def.hidden_queue_of = Some(ExchangeId(1));
            def.arguments = TableBuf::default().with("x-delayed-type", Value::String(b"direct"));
        });
        rig.publish_batch(with_headers(delays, |ms| {
            TableBuf::default().with(DELAY_HEADER, Value::I64(ms.parse().unwrap()))
        }));
        rig
    }

    #[test]
    fn a_message_leaves_after_its_last_hop_and_no_sooner() {
        let rig = &mut delaying("5000");
        for end_ms in [4096, 4864, 4992, 5000] {
            assert_eq!((rig.take_forwards().as_str(), rig.deadline_ms()), ("", Some(end_ms + 1)));
            rig.advance_to(end_ms + 1);
        }
        assert_eq!(rig.take_forwards(), "5000");
    }

    #[test]
    fn a_buffer_that_lags_still_sends_messages_in_the_order_of_their_due_times() {
        let rig = &mut delaying("300 17 256 299");
        rig.advance_to(1000);
        assert_eq!(rig.take_forwards(), "17 256 299 300");
    }
}
