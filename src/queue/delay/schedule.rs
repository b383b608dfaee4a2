//! Moving delayed messages from hop to hop, and out of the buffer after the last.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::hops::{Hop, hop_ms, hop_rank};
use super::parked::Parked;
use crate::base::ids::LaneId;
use crate::command::SeqRange;
use crate::message::Batch;
use crate::queue::common::{Common, Timer};
use crate::queue::context::{Context, MustWait};
use crate::queue::forward::ForwardCause;
use crate::queue::grace::Grace;
use crate::queue::incoming::IncomingBatch;
use crate::queue::lane::Lane;
use crate::queue::lanes::Lanes;
use crate::queue::outgoing::Outgoing;
use crate::queue::rank::is_priority_lane;
use crate::store::{Log, LogKey, Stamp, Store};

/// The due time of a message that some queues have taken, if its stamp cannot tell.
const DUE_AT_ONCE: u64 = 0;
/// The due time of a hop that began later than now, as the clock has been set back since the last
/// start. The rest of its delay begins again at once, or all that came after it would wait for it.
const DUE_CLOCK_SET_BACK: u64 = 1;

/// When a hop ends that began at `at_ms`.
fn hop_end_ms(lane: LaneId, at_ms: u64, now_ms: u64) -> u64 {
    if at_ms > now_ms { DUE_CLOCK_SET_BACK } else { at_ms + hop_ms(lane) }
}

/// The stamp with which the rest of a delay begins again.
fn begun_again(stamp: Stamp, now_ms: u64) -> Stamp {
    Stamp { at_ms: now_ms, order: now_ms + stamp.order.saturating_sub(stamp.at_ms).max(1) }
}

/// When a whole delay ends. The stamp has the start of the hop, and as its order that end.
fn delay_end_ms(stamp: Stamp, is_partly_taken: bool, now_ms: u64) -> u64 {
    if is_partly_taken && stamp.order >= now_ms {
        // What has been taken was due, even if the clock has been set back since.
        DUE_AT_ONCE
    } else if stamp.at_ms > now_ms {
        begun_again(stamp, now_ms).order
    } else {
        stamp.order
    }
}

/// Whether some queues have taken the message. It must then stay in its lane, which knows the others.
fn is_partly_taken(log: &Log, seq: u64) -> bool {
    log.refusals().is_some_and(|it| it.leading(seq..seq + 1).0.is_some())
}

/// Whether a hop that begins at `at_ms` would stand behind a later one. That happens to a message that
/// was parked until a restart.
fn would_be_out_of_order(key: LogKey, at_ms: u64, store: &Store) -> bool {
    store
        .last_span_seq(key)
        .and_then(|seq| store.span_from(key, seq))
        .is_some_and(|it| it.last_ms > at_ms)
}

/// When the hop of a lane's first message ends.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct HopEnd {
    due_ms: u64,
    lane: LaneId,
}

/// The lanes that have messages, by when their first is due.
type DueLanes = BinaryHeap<Reverse<HopEnd>>;

/// The delayed messages that are not ready in their lanes, and not yet outgoing.
#[derive(Default)]
pub(super) struct Schedule {
    /// By the ends of their delays.
    parked: Parked,
    /// Large messages that a restart has found, by the ends of their hops. Only a read tells when their
    /// delays end.
    unread: Parked,
    grace: Grace,
}

impl Schedule {
    pub(super) fn count(&self) -> u64 {
        self.parked.count() + self.unread.count()
    }

    /// Returns false if the batch is refused, as there is no room for its lane.
    pub(super) fn begin_delay(
        &mut self,
        batch: Batch,
        delay_ms: u64,
        incoming: &mut IncomingBatch,
        common: &mut Common,
        cx: &mut Context,
    ) -> bool {
        let id = common.lanes.id_at_rank(hop_rank(delay_ms, Hop::First), batch.meta);
        if !common.lanes.admits(id, &common.def, cx) {
            return false;
        }
        let (lane, stamp) = (
            common.lanes.open(id, cx.store),
            Stamp { at_ms: cx.now_ms, order: cx.now_ms + delay_ms },
        );
        let range =
            lane.append(batch, stamp, incoming.charge.clone(), incoming.sender.as_mut(), cx.store);
        match cx.store.large_span(lane.key(), range.seqs.start) {
            Some(_) => self.parked.insert(stamp.order, range, cx.store.account()),
            None => lane.make_ready(range),
        }
        true
    }

    /// Ends the hops and delays that are due, the earliest first, and sets the timer for the next.
    pub(super) fn advance(
        &mut self,
        outgoing: &mut Outgoing,
        common: &mut Common,
        cx: &mut Context,
    ) -> Result<(), MustWait> {
        let (Common { lanes, timer, is_held_back, .. }, mut due) = (common, DueLanes::new());
        // These are undelayed messages that a restart has found.
        for lane in lanes.iter_mut().take_while(|it| is_priority_lane(it.id())) {
            lane.take_all_ready().for_each(|range| outgoing.add(range, ForwardCause::DelayEnded));
        }
        // All the reads that are needed begin at once, as nothing may move until all have ended.
        let unknown = lanes.iter_mut().filter_map(|it| self.enlist(it, &mut due, cx).err()).last();
        unknown.map_or(Ok(()), Err)?;
        loop {
            self.read_due(lanes, timer, cx)?;
            let parked_ms = self.parked.first().map(|(due_ms, _)| due_ms);
            let hop =
                due.peek().map(|it| it.0).filter(|it| parked_ms.is_none_or(|ms| it.due_ms <= ms));
            let Some(due_ms) = hop.map(|it| it.due_ms).or(parked_ms) else { return Ok(()) };
            if due_ms >= cx.now_ms {
                timer.wake_at(due_ms + 1);
                return Ok(());
            }
            // In their lanes, the messages take no memory until others have left.
            if *is_held_back || outgoing.has_long_line() || !cx.budget.take_step() {
                return Err(MustWait);
            }
            match hop {
                Some(_) => self.end_hop(&mut due, outgoing, lanes, timer, cx)?,
                None => outgoing.add(self.parked.pop_first(), ForwardCause::DelayEnded),
            }
        }
    }

    /// Adds a lane to `due` by its first small message. The large ones before that leave its order.
    fn enlist(
        &mut self,
        lane: &mut Lane,
        due: &mut DueLanes,
        cx: &mut Context,
    ) -> Result<(), MustWait> {
        let (id, key, now_ms) = (lane.id(), lane.key(), cx.now_ms);
        while let Some(seq) = lane.ready().first().map(|seqs| seqs.start) {
            let is_taken = is_partly_taken(cx.store.log(key), seq);
            let Some(span) = cx.store.large_span(key, seq) else {
                let due_ms = match is_taken {
                    true => cx.store.chunk(key, seq).map(|it| delay_end_ms(it.stamp, true, now_ms)),
                    false => lane.head_deadline(cx.store, |_, stamp, _| {
                        Some(hop_end_ms(id, stamp.at_ms, now_ms))
                    })?,
                };
                due.push(Reverse(HopEnd { due_ms: due_ms.ok_or(MustWait)?, lane: id }));
                break;
            };
            if !cx.budget.take_step() {
                return Err(MustWait);
            }
            let range = SeqRange { lane: id, seqs: seq..seq + 1, body_bytes: span.body_bytes };
            let due_ms = if is_taken { DUE_AT_ONCE } else { hop_end_ms(id, span.last_ms, now_ms) };
            self.unread.insert(due_ms, lane.take_ready_range(range), cx.store.account());
        }
        Ok(())
    }

    /// Parks the unread messages whose hops have ended. Others wait for that only during the grace.
    fn read_due(
        &mut self,
        lanes: &mut Lanes,
        timer: &mut Timer,
        cx: &mut Context,
    ) -> Result<(), MustWait> {
        while let Some((due_ms, SeqRange { lane, seqs, .. })) = self.unread.first() {
            if due_ms >= cx.now_ms {
                timer.wake_at(due_ms + 1);
                break;
            }
            let key = lanes.get(lane).key();
            let Some(stamp) = cx.store.chunk(key, seqs.start).map(|it| it.stamp) else {
                return if self.grace.is_over(timer, cx.now_ms) { Ok(()) } else { Err(MustWait) };
            };
            let is_taken = is_partly_taken(cx.store.log(key), seqs.start);
            let end_ms = delay_end_ms(stamp, is_taken, cx.now_ms);
            self.parked.insert(end_ms, self.unread.pop_first(), cx.store.account());
        }
        self.grace.reset();
        Ok(())
    }

    /// Moves on the first batch of the first lane of `due`, whose hop has ended.
    fn end_hop(
        &mut self,
        due: &mut DueLanes,
        outgoing: &mut Outgoing,
        lanes: &mut Lanes,
        timer: &mut Timer,
        cx: &mut Context,
    ) -> Result<(), MustWait> {
        let Reverse(HopEnd { due_ms, lane: id }) = due.pop().expect("the caller has seen one");
        let lane = lanes.get(id);
        let (key, seqs) = (lane.key(), lane.ready().first().expect("a lane is due by a message"));
        let chunk = cx.store.chunk(key, seqs.start).ok_or(MustWait)?;
        let (stamp, batch) = (chunk.stamp, chunk.take(seqs.clone(), usize::MAX));
        // Messages that came in one millisecond with one delay keep their order if all are parked.
        if self.parked.has_any_due_at(stamp.order) && self.parked.has_room(cx.store.account()) {
            self.parked.insert(
                stamp.order,
                lane.take_ready(seqs.start, &batch),
                cx.store.account(),
            );
            return self.enlist(lane, due, cx);
        }
        if due_ms == DUE_AT_ONCE || due_ms >= stamp.order {
            outgoing.add(lane.take_ready(seqs.start, &batch), ForwardCause::DelayEnded);
            return self.enlist(lane, due, cx);
        }

        let (hop, next_stamp) = match due_ms {
            DUE_CLOCK_SET_BACK => (Hop::First, begun_again(stamp, cx.now_ms)),
            _ => (Hop::Later, Stamp { at_ms: due_ms, ..stamp }),
        };
        let remaining_ms = next_stamp.order - next_stamp.at_ms;
        let next_id = lanes.id_at_rank(hop_rank(remaining_ms, hop), batch.meta);
        let is_out_of_order = lanes.find(next_id).is_some_and(|next| {
            !next.ready().is_empty()
                && would_be_out_of_order(next.key(), next_stamp.at_ms, cx.store)
        });
        let is_disk_full = cx.store.is_disk_full();
        let lacks_room = cx.store.is_withholding(key.queue) || !cx.store.can_journal(&batch);
        if (is_disk_full || lacks_room || is_out_of_order)
            && self.parked.has_room(cx.store.account())
        {
            let range = lanes.get(id).take_ready(seqs.start, &batch);
            self.parked.insert(next_stamp.order, range, cx.store.account());
        } else if lacks_room || cx.store.is_spilling_behind() || cx.store.is_journal_behind() {
            // A hop is a publish, and like any other waits for the disk to catch up. A full disk will
            // not until messages have left, so the other lanes and the parked ones go on.
            timer.poll_disk(cx);
            if is_disk_full {
                return Ok(());
            }
            cx.store.request_sync();
            return Err(MustWait);
        } else {
            let (range, batch) = (lanes.get(id).take_ready(seqs.start, &batch), batch.detached());
            cx.budget.spend_bytes(batch.frames().len());
            // The journal gets the new copy first, so no crash finds the message in neither lane.
            let (next, charge) = (lanes.open(next_id, cx.store), cx.store.charge(&batch));
            let was_empty = next.ready().is_empty();
            let copy = next.append(batch, next_stamp, charge, None, cx.store);
            next.make_ready(copy);
            cx.store.keep_until_synced(key, range.seqs.clone());
            lanes.get(id).settle(range, cx.store);
            if was_empty && next_id != id {
                self.enlist(lanes.get(next_id), due, cx)?;
            }
        }
        self.enlist(lanes.get(id), due, cx)
    }
}

#[cfg(test)]
mod tests {
    use crate::base::ids::ExchangeId;
    use crate::base::limits::TICK_MS;
    use crate::base::memory::Use;
    use crate::message::{Batch, TableBuf, Value};
    use crate::queue::grace::GRACE_MS;
    use crate::queue::rig::{Rig, with_headers};
    use crate::topology::DELAY_HEADER;

    /// A buffer with messages whose bodies are their delays.
    fn delaying(delays: &str) -> Rig {
        let mut rig = Rig::new(|def| {
            def.hidden_queue_of = Some(ExchangeId(1));
            def.arguments = TableBuf::default().with("x-delayed-type", Value::String(b"direct"));
        });
        rig.publish_batch(with_delays(delays));
        rig
    }

    fn with_delays(delays: &str) -> Batch {
        with_headers(delays, |ms| {
            TableBuf::default().with(DELAY_HEADER, Value::I64(ms.parse().unwrap()))
        })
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

    #[test]
    fn on_a_full_disk_a_message_is_on_time_behind_one_with_a_longer_delay() {
        let rig = &mut delaying("511 300 256");
        rig.set_free_disk(0);
        for delay_ms in [256, 300, 511] {
            rig.advance_to(delay_ms);
            assert_eq!(rig.take_forwards(), "");
            rig.advance_to(delay_ms + 1);
            assert_eq!(rig.take_forwards(), delay_ms.to_string());
        }
    }

    #[test]
    fn a_buffer_drains_with_room_neither_on_the_disk_nor_in_memory() {
        let delays = Vec::from_iter((257..300).map(|ms| ms.to_string())).join(" ");
        let rig = &mut delaying(&delays);
        let _taken = rig.take_room(Use::Retries);
        rig.set_free_disk(0);
        rig.advance_to(300);
        rig.advance_to(300 + TICK_MS);
        rig.advance_to(300 + 2 * TICK_MS);
        assert_eq!(rig.take_forwards(), delays);
    }

    #[test]
    fn small_and_large_messages_of_one_delay_keep_their_order() {
        for delay_ms in [16, 17] {
            let bodies = [0, 600_000, 1].map(|zeros| format!("{}{delay_ms}", "0".repeat(zeros)));
            let rig = &mut delaying(&bodies[0]);
            bodies[1..].iter().for_each(|body| _ = rig.publish_batch(with_delays(body)));
            rig.advance_to(18);
            assert!([(); 3].map(|()| rig.take_forwards()).join(" ") == bodies.join(" "));
        }
    }

    #[test]
    fn a_large_message_that_has_no_room_holds_small_ones_up_only_for_the_grace() {
        let rig = &mut delaying("100");
        let large = "0".repeat(600_000) + "17";
        rig.publish_batch(with_delays(&large));
        let taken = rig.take_room(Use::LargeMessages);
        rig.advance_to(101);
        assert_eq!(rig.take_forwards(), "");
        rig.advance_to(101 + GRACE_MS);
        assert_eq!(rig.take_forwards(), "100");
        rig.publish_batch(with_delays("5"));
        rig.advance_to(107 + GRACE_MS);
        assert_eq!(rig.take_forwards(), "5");
        drop(taken);
        rig.advance_to(108 + GRACE_MS);
        assert!(rig.take_forwards() == large);
    }
}
