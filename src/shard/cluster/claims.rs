//! What one shard's sessions have of a group's queues, as far as the group has committed it.
//!
//! An outlet notes here what passes through it. It can so tell a new leader of every consumer and
//! unacknowledged delivery, and sessions never learn that the leader has changed.

use std::collections::BTreeMap;

use crate::base::ids::{ConsumerAddr, ConsumerId, LaneId, QueueId, SessionAddr};
use crate::base::ranges::Ranges;
use crate::command::cluster::{Claim, Claimed, ConsumerState, Seniority};
use crate::command::{Delivery, QueueRequest, Settlement, Subscription, ToQueue};
use crate::message::Annotations;
use crate::topology::StreamOffset;

#[derive(Default)]
struct Held {
    seqs: Ranges,
    body_bytes: u64,
}

#[derive(Default)]
pub(super) struct Claims {
    consumers: BTreeMap<ConsumerAddr, (QueueId, ConsumerState)>,
    /// Those that a queue has been asked for, in the inputs that were committed last.
    subscribing: BTreeMap<ConsumerAddr, (QueueId, Subscription)>,
    /// No entry is empty.
    held: BTreeMap<(SessionAddr, QueueId, LaneId), Held>,
}

impl Claims {
    /// A command has taken effect. This comes before the outputs that follow from it.
    pub(super) fn note_handled(&mut self, queue: QueueId, command: &ToQueue) {
        match *command {
            ToQueue::Settle(session, ref settlement) => self.settle(session, queue, settlement),
            ToQueue::DeliveryWindow { consumer, bytes } => {
                self.update(consumer, |it| it.window_bytes += bytes)
            }
            ToQueue::SharePrefetch(consumer, is_shared) => {
                self.update(consumer, |it| it.terms.shares_prefetch = is_shared)
            }
            ToQueue::Request(session, QueueRequest::Subscribe(ref terms)) => {
                self.subscribing
                    .insert(ConsumerAddr { session, id: terms.id }, (queue, (**terms).clone()));
            }
            ToQueue::Request(session, QueueRequest::EndSession(_)) => self.release(session, queue),
            _ => {}
        }
    }

    /// A request has been answered.
    pub(super) fn note_answered(&mut self, queue: QueueId, command: &ToQueue) {
        match *command {
            ToQueue::Request(session, QueueRequest::Cancel(id)) => {
                self.remove_consumer(session, id)
            }
            ToQueue::Request(session, QueueRequest::EndSession(ref ids)) => {
                ids.iter().for_each(|&id| self.remove_consumer(session, id));
                self.release(session, queue);
            }
            _ => {}
        }
    }

    pub(super) fn note_subscribed(
        &mut self,
        consumer: ConsumerAddr,
        seniority: Seniority,
        offset: StreamOffset,
    ) {
        if let Some((queue, mut terms)) = self.subscribing.remove(&consumer) {
            terms.arguments.offset = offset;
            let window_bytes = terms.window_bytes as i64;
            self.consumers.insert(
                consumer,
                (queue, ConsumerState { terms, seniority, unacked: 0, window_bytes }),
            );
        }
    }

    /// All outputs of the handled commands have come, or never will.
    pub(super) fn end_outputs(&mut self) {
        self.subscribing.clear();
    }

    pub(super) fn remove_consumer(&mut self, session: SessionAddr, id: ConsumerId) {
        self.consumers.remove(&ConsumerAddr { session, id });
    }

    pub(super) fn note_delivery(
        &mut self,
        session: SessionAddr,
        consumer: Option<ConsumerId>,
        delivery: &Delivery,
    ) {
        let stream_end = match &delivery.annotations {
            Annotations::StreamOffsets(offsets) => offsets.last().map(|it| it.end),
            _ => None,
        };
        if let Some(id) = consumer {
            self.update(ConsumerAddr { session, id }, |it| {
                it.window_bytes -= delivery.batch.frames().len() as i64;
                it.unacked += if delivery.no_ack { 0 } else { delivery.batch.count().into() };
                it.terms.arguments.offset =
                    stream_end.map_or(it.terms.arguments.offset, StreamOffset::Number);
            });
        }
        if stream_end.is_none() {
            let holder = if delivery.no_ack { session.connection.socket() } else { session };
            let (held, range) = (
                self.held.entry((holder, delivery.queue.id(), delivery.lane)).or_default(),
                delivery.range(),
            );
            held.seqs.insert(range.seqs);
            held.body_bytes += range.body_bytes;
        }
    }

    fn update(&mut self, consumer: ConsumerAddr, change: impl FnOnce(&mut ConsumerState)) {
        self.consumers
            .get_mut(&consumer)
            .into_iter()
            .zip([change])
            .for_each(|(it, change)| change(&mut it.1));
    }

    fn settle(
        &mut self,
        session: SessionAddr,
        queue: QueueId,
        Settlement { consumer, range, .. }: &Settlement,
    ) {
        if let &Some(id) = consumer {
            self.update(ConsumerAddr { session, id }, |it| it.unacked -= range.count());
        }
        if let Some(held) = self.held.get_mut(&(session, queue, range.lane)) {
            held.seqs.remove(range.seqs.clone());
            held.body_bytes = held.body_bytes.saturating_sub(range.body_bytes);
            if held.seqs.is_empty() {
                self.held.remove(&(session, queue, range.lane));
            }
        }
    }

    fn release(&mut self, session: SessionAddr, queue: QueueId) {
        let lanes = (session, queue, LaneId(0))..=(session, queue, LaneId(u16::MAX));
        self.held.extract_if(lanes, |_, _| true).for_each(drop);
    }

    pub(super) fn to_claims(&self) -> Vec<Claim> {
        let consumers = self.consumers.iter().map(|(addr, (queue, state))| Claim {
            queue: *queue,
            session: addr.session,
            claimed: Claimed::Consumer(state.clone()),
        });
        let held = self.held.iter().map(|(&(session, queue, lane), held)| Claim {
            queue,
            session,
            claimed: Claimed::Deliveries {
                lane,
                seqs: held.seqs.clone(),
                body_bytes: held.body_bytes,
            },
        });
        consumers.chain(held).collect()
    }

    pub(super) fn into_consumers(self) -> impl Iterator<Item = ConsumerAddr> {
        self.consumers.into_keys()
    }
}
