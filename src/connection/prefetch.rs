//! `basic.qos`. A prefetch for each consumer is kept by its queue. One for the whole channel is
//! kept here, granted to the queues that ask, and given back as soon as it is not used.

use std::collections::VecDeque;

use super::channel::Channel;
use super::waiting::Then;
use super::{Context, Link};
use crate::base::ids::{ConsumerAddr, ConsumerId, IdSet};
use crate::command::{Question, ToQueue};
use crate::protocol::amqp091::codec::method::{BasicQos, BasicQosOk};
use crate::protocol::amqp091::codec::{Exception, ReplyCode};

#[derive(Default)]
pub(super) struct SharedPrefetch {
    /// Zero is no limit.
    pub limit: u16,
    /// Deliveries to the channel's consumers.
    pub unacked: u64,
    /// In grants that queues have not yet reported on.
    pub granted: u64,
    wanting: VecDeque<(ConsumerId, u32)>,
}

impl SharedPrefetch {
    pub(super) fn is_set(&self) -> bool {
        self.limit > 0
    }
}

impl Channel {
    pub(super) fn qos(
        &mut self,
        qos: BasicQos,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        if qos.prefetch_size != 0 {
            return Err(ReplyCode::NotImplemented
                .because(format_args!("prefetch_size!=0 ({})", qos.prefetch_size)));
        }
        if !qos.global {
            self.consumers.prefetch = qos.prefetch_count;
        }
        // As in RabbitMQ, a prefetch for each consumer lifts an earlier one for the channel.
        let limit = if qos.global { qos.prefetch_count } else { 0 };
        let shares = limit > 0;
        let mut told = IdSet::default();
        if shares != self.shared_prefetch.is_set() {
            self.shared_prefetch.wanting.clear();
            for (&id, consumer) in &self.consumers.by_id {
                let addr = ConsumerAddr { channel: self.addr, id };
                cx.outbox.to_queue(consumer.queue, ToQueue::SharePrefetch(addr, shares));
                told.insert(consumer.queue);
            }
        }
        self.shared_prefetch.limit = limit;
        self.grant(cx);
        // One frame has made a command for each consumer, so the next waits until those are handled.
        told.into_iter().for_each(|queue| self.ask(queue, Question::Echo, cx));
        self.wait(Then::reply(self.addr, &BasicQosOk {}, false));
        self.finish_waiting(link, cx)
    }

    pub(super) fn wanted(&mut self, id: ConsumerId, count: u32, cx: &mut Context) {
        if self.shared_prefetch.is_set() {
            self.shared_prefetch.wanting.push_back((id, count));
            self.grant(cx);
            if !self.shared_prefetch.wanting.is_empty()
                && let Some(consumer) = self.consumers.by_id.get(&id)
            {
                cx.outbox.to_queue(
                    consumer.queue,
                    ToQueue::CreditExhausted(ConsumerAddr { channel: self.addr, id }),
                );
            }
        }
    }

    pub(super) fn spent(&mut self, count: u32, cx: &mut Context) {
        self.shared_prefetch.granted -= u64::from(count);
        self.grant(cx);
    }

    /// Shares out what is free among those who want it, in the order in which they asked.
    pub(super) fn grant(&mut self, cx: &mut Context) {
        let shared = &mut self.shared_prefetch;
        while let free @ 1.. =
            u64::from(shared.limit).saturating_sub(shared.unacked + shared.granted)
            && let Some((id, wanted)) = shared.wanting.pop_front()
        {
            let Some(consumer) = self.consumers.by_id.get(&id) else { continue };
            // As in RabbitMQ, a no-ack consumer needs some prefetch to be free, and uses none.
            let share = free.div_ceil(shared.wanting.len() as u64 + 1).min(wanted.into()) as u32;
            let (count, reserved) = if consumer.no_ack { (wanted, 0) } else { (share, share) };
            shared.granted += u64::from(reserved);
            let (queue, consumer) = (consumer.queue, ConsumerAddr { channel: self.addr, id });
            cx.outbox.to_queue(queue, ToQueue::Credit { consumer, count, reserved });
        }
    }
}
