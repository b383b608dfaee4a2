//! Handing ready messages to consumers and to `basic.get`.

use super::consumers::Consumers;
use super::dead_letters::DeadLetters;
use super::expiry;
use super::order::{Head, LaneOrder};
use crate::base::ids::SessionAddr;
use crate::command::{Delivery, ToSession};
use crate::message::Annotations;
use crate::queue::common::Common;
use crate::queue::context::{Context, MustWait};
use crate::queue::credit::AckMode;
use crate::store::MarkWait;
use crate::topology::{QueueDef, QueueKind};

/// Why the queue looks for messages to deliver.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trigger {
    /// Messages have just come. This is the one chance of those with a TTL of 0.
    Arrival,
    Other,
}

/// Who is sent a delivery, and how large it may be.
struct Recipient {
    session: SessionAddr,
    ack_mode: AckMode,
    count_max: u64,
    frame_bytes_max: usize,
}

pub(super) struct Dispatcher {
    consumers: Consumers,
    order: LaneOrder,
    /// What the last delivery to a consumer had to wait for, if its mark was not on disk.
    awaited_mark: Option<MarkWait>,
}

impl Dispatcher {
    pub(super) fn new(def: &QueueDef) -> Self {
        Self { consumers: Consumers::new(def), order: LaneOrder::default(), awaited_mark: None }
    }

    pub(super) fn consumers(&self) -> &Consumers {
        &self.consumers
    }

    pub(super) fn consumers_mut(&mut self) -> &mut Consumers {
        &mut self.consumers
    }

    pub(super) fn order(&self) -> &LaneOrder {
        &self.order
    }

    pub(super) fn awaited_mark(&self) -> Option<MarkWait> {
        self.awaited_mark
    }

    /// Delivers for as long as there are ready messages and consumers with credit. Nothing is
    /// delivered while the broker stops.
    pub(super) fn dispatch(
        &mut self,
        trigger: Trigger,
        dead_letters: &mut DeadLetters,
        common: &mut Common,
        cx: &mut Context,
    ) {
        self.awaited_mark = None;
        if cx.is_stopping {
            return;
        }
        // A single active consumer is elected even while the queue is empty.
        while (common.lanes.has_ready() || self.consumers.has_single_active())
            && let Some(next) = self.consumers.next()
            && let Ok(Some(head)) = self.deliverable_head(trigger, dead_letters, common, cx)
        {
            let (addr, credit) = (next.addr, self.consumers.credit(next));
            // Credit that cannot be used at once lapses, and would be asked for again and again.
            let lane = &common.lanes[head.lane_index];
            if credit.must_request()
                && lane.id().is_durable()
                && let Err(mark) =
                    cx.store.permit_delivery(lane.key(), head.seqs.start..head.seqs.start + 1)
            {
                return self.awaited_mark = Some(await_marks(mark, common, cx));
            }
            if credit.request_if_needed(addr, || common.lanes.ready().count, cx.outbox) {
                self.consumers.await_credit(addr, cx.now_ms);
            } else {
                let recipient = Recipient {
                    session: addr.session,
                    ack_mode: credit.ack_mode(),
                    count_max: next.count_max,
                    frame_bytes_max: credit.window_bytes() as usize,
                };
                let delivery = match deliver(head, recipient, &mut self.order, common, cx) {
                    Ok(delivery) => delivery,
                    Err(mark) => return self.awaited_mark = Some(await_marks(mark, common, cx)),
                };
                credit.spend(&delivery.batch);
                let event = credit.ack_mode().delivery_event();
                common.counts.delivered(event, delivery.batch.count(), delivery.redelivered);
                cx.outbox.to_session(addr.session, ToSession::Deliver(addr.id, delivery));
            }
            self.consumers.rotate(next);
        }
    }

    /// Takes one message for a `basic.get`, if there is one.
    pub(super) fn get(
        &mut self,
        session: SessionAddr,
        ack_mode: AckMode,
        dead_letters: &mut DeadLetters,
        common: &mut Common,
        cx: &mut Context,
    ) -> Result<Option<Delivery>, MustWait> {
        let head = self.deliverable_head(Trigger::Other, dead_letters, common, cx)?;
        let recipient = Recipient { session, ack_mode, count_max: 1, frame_bytes_max: usize::MAX };
        let delivery = head.map(|head| deliver(head, recipient, &mut self.order, common, cx));
        delivery.transpose().map_err(|_| MustWait)
    }

    /// Expires what is due at the head, and returns a head that is in memory and may be delivered.
    fn deliverable_head(
        &self,
        trigger: Trigger,
        dead_letters: &mut DeadLetters,
        common: &mut Common,
        cx: &mut Context,
    ) -> Result<Option<Head>, MustWait> {
        while let Some(head) = self.order.head(common, cx.store)? {
            if !(cx.outbox.delivery_room.admit(common.def.id) && cx.budget.take_step()) {
                return Err(MustWait);
            }
            let (lane, seq) = (&common.lanes[head.lane_index], head.seqs.start);
            if common.is_held_back && !cx.store.log(lane.key()).attempts().overlaps(seq..seq + 1) {
                return Ok(None);
            }
            let chunk = cx.store.chunk(lane.key(), seq).ok_or(MustWait)?;
            let (stamp, requests) = (chunk.stamp, self.consumers.credit_requests());
            let is_deliverable =
                expiry::expires_ms(lane.ttls().ttl_ms(seq), stamp, chunk.batch.meta).is_none_or(
                    |at_ms| {
                        let downtime_ms = cx.time_history.downtime_since_ms(stamp.at_ms);
                        let at_ms = at_ms.saturating_sub(downtime_ms);
                        at_ms > cx.now_ms
                            || trigger == Trigger::Arrival && stamp.at_ms == cx.now_ms
                            || requests.allow_expired(stamp, at_ms, cx.now_ms)
                    },
                );
            if is_deliverable {
                let has_room = cx.outbox.delivery_room.admit_head(common.def.id, &chunk.batch);
                return has_room.then_some(Some(head)).ok_or(MustWait);
            }
            expiry::expire_first_chunk(head, dead_letters, common, cx);
        }
        Ok(None)
    }

    /// Whether the head must neither expire nor be dropped, as credit for it may be on its way.
    #[inline]
    pub(super) fn is_head_protected(&self, common: &Common, cx: &mut Context) -> bool {
        let requests = self.consumers.credit_requests();
        if requests.is_empty() {
            return false;
        }
        let Ok(Some(head)) = self.order.head(common, cx.store) else { return false };
        let chunk = cx.store.chunk(common.lanes[head.lane_index].key(), head.seqs.start);
        chunk.is_some_and(|chunk| requests.protect(chunk.stamp, cx.now_ms))
    }
}

/// Has the marks of the other lanes written together with the one that is awaited, so that a queue
/// with priorities waits once.
fn await_marks(awaited: MarkWait, common: &Common, cx: &mut Context) -> MarkWait {
    let durable = common.lanes.iter().filter(|lane| lane.id().is_durable());
    let heads = durable.filter_map(|lane| Some((lane.key(), lane.head()?.start)));
    let waits = heads.filter_map(|(key, seq)| cx.store.permit_delivery(key, seq..seq + 1).err());
    waits.fold(awaited, MarkWait::max)
}

/// Makes messages at the head unacknowledged, and builds their delivery. All the messages of a
/// delivery have come back equally often. It fails if their delivery mark is not yet on disk.
fn deliver(
    head: Head,
    recipient: Recipient,
    order: &mut LaneOrder,
    common: &mut Common,
    cx: &mut Context,
) -> Result<Delivery, MarkWait> {
    let (lane, seq) = (&mut common.lanes[head.lane_index], head.seqs.start);
    let wanted = seq..head.seqs.end.min(seq.saturating_add(recipient.count_max));
    let (attempts, mut end) = cx.store.log(lane.key()).attempts().leading(wanted);
    if lane.id().is_durable() {
        let chunk_end = cx.store.chunk(lane.key(), seq).map_or(end, |chunk| chunk.seqs().end);
        end = cx.store.permit_delivery(lane.key(), seq..end.min(chunk_end))?;
    }
    let chunk = cx.store.chunk(lane.key(), seq).expect("the head is in memory");
    let batch = chunk.take(seq..end, recipient.frame_bytes_max);
    common.waits.record(chunk.stamp, batch.count(), cx.now_ms);
    // The socket settles a `no-ack` delivery, whatever becomes of the session.
    cx.store.note_delivered(lane.key(), seq..seq + u64::from(batch.count()));
    let no_ack = recipient.ack_mode == AckMode::Automatic;
    let settler = if no_ack { recipient.session.connection.socket() } else { recipient.session };
    lane.deliver(seq, &batch, settler);
    let lane = lane.id();
    let mut annotations = Annotations::None;
    if common.def.kind == QueueKind::Quorum {
        order.note_delivered(head.lane_index, batch.count().into(), &common.lanes);
        if let Some(returns @ 1..) = attempts.map(|attempts| attempts.returns) {
            cx.budget.spend_bytes(batch.frames().len());
            annotations = Annotations::DeliveryCount(returns);
        }
    }
    let redelivered = attempts.is_some();
    Ok(Delivery { queue: common.def.addr(), lane, seq, redelivered, no_ack, batch, annotations })
}

#[cfg(test)]
mod tests {
    use crate::command::{Outcome, Subscription, ToQueue};
    use crate::queue::rig::{Rig, consumer, subscription};

    #[test]
    fn a_consumer_has_no_more_than_its_prefetch() {
        let rig = &mut Rig::new(|_| {});
        rig.publish("a b c");
        rig.consume(1, 2);
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "a b");
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "c");
    }

    #[test]
    fn a_message_with_a_ttl_of_zero_waits_for_credit_that_is_on_its_way() {
        let rig = &mut Rig::new(|def| def.settings.message_ttl_ms = Some(0));
        rig.subscribe(Subscription { shares_prefetch: true, ..subscription(1, 0) });
        rig.publish("a");
        rig.advance_to(5);
        rig.handle(ToQueue::Credit { consumer: consumer(1), count: 1, reserved: 1 });
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "a");
    }

    #[test]
    fn the_first_consumer_of_an_empty_classic_queue_stays_its_single_active_one() {
        let rig = &mut Rig::new(|def| def.settings.single_active_consumer = true);
        rig.consume(1, 0);
        let mut senior = subscription(2, 0);
        senior.arguments.priority = 9;
        rig.subscribe(senior);
        rig.publish("a");
        assert_eq!(rig.report().active_consumer, Some(consumer(1)));
    }
}
