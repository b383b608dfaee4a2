//! Handing ready messages to consumers and to `basic.get`.

use super::expiry::expires_ms;
use super::lane::Loading;
use super::order::Head;
use super::{Context, Queue};
use crate::base::ids::SessionAddr;
use crate::command::{Answer, Delivery, ToSession, count_get};
use crate::message::Value;
use crate::stats::Event;
use crate::topology::QueueKind;

impl Queue {
    /// `fresh` says that messages have just come. That is the one chance of those with a TTL of 0.
    pub(super) fn dispatch(&mut self, fresh: bool, cx: &mut Context) {
        while let Some((addr, share)) = self.consumers.next()
            && let Ok(Some(head)) = self.live_head(fresh, cx)
        {
            let consumer = self.consumers.get(addr);
            if consumer.asks_leave(addr, self.lanes.ready_count(), cx) {
                self.note_asking(addr, cx.now_ms);
            } else {
                let (no_ack, window_bytes) = (consumer.no_ack, consumer.window_bytes as usize);
                let delivery = self.take(head, share, window_bytes, addr.channel, no_ack, cx);
                self.consumers
                    .get(addr)
                    .charge(delivery.batch.count(), delivery.batch.frames().len());
                let event = if no_ack { Event::DeliverNoAck } else { Event::Deliver };
                self.counts.delivered(event, delivery.batch.count(), delivery.redelivered);
                cx.outbox.to_session(addr.channel, ToSession::Deliver(addr.id, delivery));
            }
            self.consumers.end_turn(addr);
        }
    }

    pub(super) fn serve_gets(&mut self, cx: &mut Context) {
        while let Some(&(channel, no_ack)) = self.gets.front()
            && self.excess().is_none()
            && let Ok(head) = self.live_head(false, cx)
        {
            let delivery = head.map(|head| self.take(head, 1, usize::MAX, channel, no_ack, cx));
            self.gets.pop_front();
            // The next message is at the head now, and no command need come to wake the queue.
            if !self.spares_head(cx) {
                self.expire_messages(cx.now_ms, cx);
            }
            count_get(&mut self.counts, delivery.as_ref(), no_ack);
            cx.outbox
                .answer(channel, Answer::Got { delivery, remaining: self.lanes.ready_count() });
        }
    }

    /// The head, in memory and not expired. Fails if that takes a read or another turn.
    fn live_head(&mut self, fresh: bool, cx: &mut Context) -> Result<Option<Head>, Loading> {
        while let Some(head) = self.head(cx.store)? {
            if !cx.turn.step() {
                return Err(Loading);
            }
            let (lane, seq) = (&self.lanes[head.lane], head.seqs.start);
            let chunk = cx.store.chunk(lane.key, seq).ok_or(Loading)?;
            let expires_ms = expires_ms(lane.ttls.ttl_ms(seq), chunk.stamp, chunk.batch.meta);
            let has_just_come = fresh && chunk.stamp.at_ms == cx.now_ms;
            if has_just_come
                || expires_ms.is_none_or(|at_ms| at_ms > cx.now_ms)
                || self.spares(chunk.stamp, cx.now_ms)
                    && expires_ms >= Some(self.consumers.asking_since_ms)
            {
                return Ok(Some(head));
            }
            self.expire_head(head.lane, cx);
        }
        Ok(None)
    }

    /// Takes messages from the head for a channel.
    fn take(
        &mut self,
        head: Head,
        count: u64,
        frame_bytes: usize,
        channel: SessionAddr,
        no_ack: bool,
        cx: &mut Context,
    ) -> Delivery {
        let lane = &mut self.lanes[head.lane];
        let seq = head.seqs.start;
        let wanted = seq..head.seqs.end.min(seq.saturating_add(count));
        let (attempts, end) = cx.store.log(lane.key).attempts().leading(wanted);
        let chunk = cx.store.chunk(lane.key, seq).expect("the head is in memory");
        let mut batch = chunk.take(seq..end, frame_bytes);
        self.ages.delivered(chunk.stamp, batch.count(), cx.now_ms);
        let range = lane.unready(seq, &batch);
        let holder = if no_ack { channel.connection.socket() } else { channel };
        let held = lane.held.entry(holder).or_default();
        held.seqs.insert(range.seqs);
        held.body_bytes += range.body_bytes;
        let lane = lane.id();
        if self.def.kind == QueueKind::Quorum {
            self.count_overtakes(head.lane, batch.count().into());
            if let Some(returns @ 1..) = attempts.map(|attempts| attempts.returns) {
                cx.turn.spend(batch.frames().len());
                batch = batch.with_header("x-delivery-count", |_| Value::I64(returns.into()));
            }
        }
        let batch = batch.without_bcc();
        Delivery {
            queue: self.def.addr(),
            lane,
            seq,
            redelivered: attempts.is_some(),
            no_ack,
            batch,
        }
    }
}
