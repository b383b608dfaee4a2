//! A channel's consumers, `basic.get`, and the deliveries that both bring.

use hashbrown::HashMap;

use super::channel::Channel;
use super::declare::refuse_stream;
use super::timeout::timeout_ms;
use super::unacked::Origin;
use super::unwritten::Source;
use super::waiting::{Then, wire_count};
use super::writer::Deliver;
use super::{Context, Gauges, Link, reply_to};
use crate::base::ids::{ConsumerAddr, ConsumerId, IdMap, Name, QueueAddr};
use crate::base::limits::CHANNEL_CONSUMERS_MAX;
use crate::command::{Answer, Delivery, Question, Subscription, ToQueue, count_get};
use crate::message::TableBuf;
use crate::protocol::amqp091::codec::method::*;
use crate::protocol::amqp091::codec::{Exception, ReplyCode};
use crate::stats::Event;
use crate::topology::{ConsumerArguments, QueueKind};

pub(super) struct Consumer {
    pub tag: Name,
    pub queue: QueueAddr,
    pub queue_name: Name,
    pub no_ack: bool,
    pub exclusive: bool,
    pub prefetch: u16,
    pub arguments: TableBuf,
    pub timeout_ms: u64,
    pub has_own_timeout: bool,
    /// The size of its window, as the queue knows it.
    pub window_bytes: usize,
    /// What it has been sent since the window was last refilled.
    pub used_bytes: usize,
}

impl Consumer {
    /// What it takes here and in its queue, with the slack of their tables.
    fn bytes(&self) -> usize {
        512 + self.tag.len() + 2 * self.arguments.as_table().as_bytes().len()
    }
}

#[derive(Default)]
pub(super) struct Consumers {
    pub by_id: IdMap<ConsumerId, Consumer>,
    by_tag: HashMap<Name, ConsumerId>,
    next_id: u32,
    /// The prefetch of those to come.
    pub prefetch: u16,
}

impl Consumers {
    fn remove(&mut self, id: ConsumerId, link: &mut Link, gauges: &mut Gauges) -> Option<Consumer> {
        let consumer = self.by_id.remove(&id)?;
        self.by_tag.remove(&consumer.tag);
        gauges.consumers -= 1;
        link.footprint.consumer_bytes -= consumer.bytes();
        Some(consumer)
    }

    /// Removes all, and returns them by queue.
    pub(super) fn clear(
        &mut self,
        link: &mut Link,
        gauges: &mut Gauges,
    ) -> IdMap<QueueAddr, Vec<ConsumerId>> {
        gauges.consumers -= self.by_id.len();
        let mut by_queue = IdMap::<_, Vec<_>>::default();
        for (id, consumer) in std::mem::take(self).by_id {
            link.footprint.consumer_bytes -= consumer.bytes();
            by_queue.entry(consumer.queue).or_default().push(id);
        }
        by_queue
    }
}

impl Channel {
    pub(super) fn consume(
        &mut self,
        consume: BasicConsume,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let BasicConsume { consumer_tag, no_ack, exclusive, no_wait, .. } = consume;
        let tag = if consumer_tag.is_empty() {
            cx.entropy.name("amq.ctag-")
        } else {
            consumer_tag.into()
        };
        if self.consumers.by_tag.contains_key(&tag) {
            return Err(ReplyCode::NotAllowed
                .because(format_args!("attempt to reuse consumer tag '{tag}'")));
        }
        if consume.queue == reply_to::PSEUDO_QUEUE {
            return self.consume_replies(tag, consume, link, cx);
        }
        if self.consumers.by_id.len() >= CHANNEL_CONSUMERS_MAX {
            let reason =
                format!("reached maximum ({CHANNEL_CONSUMERS_MAX}) of consumers per channel");
            return Err(ReplyCode::NotAllowed.because(reason));
        }
        link.check_room("consumer", cx)?;
        let def = self.readable_queue(consume.queue, link, cx)?;
        let arguments =
            ConsumerArguments::parse(consume.arguments, &def, cx.now_ms, cx.wall_lead_ms)?;
        let prefetch = self.consumers.prefetch;
        if def.kind == QueueKind::Stream && prefetch == 0 {
            let reason =
                format!("consumer prefetch count is not set for stream {}", def.resource());
            return Err(ReplyCode::PreconditionFailed.because(reason));
        }
        if no_ack {
            refuse_stream(&def, "automatic acknowledgement")?;
        }

        let id = ConsumerId(self.consumers.next_id);
        self.consumers.next_id = id.0.wrapping_add(1);
        cx.gauges.consumers += 1;
        let window_bytes = cx.gauges.window_bytes(&cx.budget);
        let consumer = Consumer {
            tag: tag.clone(),
            queue: def.addr(),
            queue_name: def.name.clone(),
            no_ack,
            timeout_ms: arguments.timeout_ms.unwrap_or(timeout_ms(&def, cx)),
            has_own_timeout: arguments.timeout_ms.is_some(),
            window_bytes,
            used_bytes: 0,
            exclusive,
            prefetch,
            arguments: consume.arguments.into(),
        };
        link.footprint.consumer_bytes += consumer.bytes();
        self.consumers.by_id.insert(id, consumer);
        self.consumers.by_tag.insert(tag, id);
        let shares_prefetch = self.shared_prefetch.is_set();
        let terms = Subscription {
            id,
            no_ack,
            // RabbitMQ ignores the flag on the other types.
            exclusive: exclusive && def.kind == QueueKind::Classic,
            prefetch,
            shares_prefetch,
            window_bytes,
            arguments,
        };
        self.ask(def.addr(), Question::Consume(terms.into()), cx);
        self.wait(Then::Consume { id, no_wait });
        Ok(())
    }

    pub(super) fn consuming(
        &mut self,
        id: ConsumerId,
        no_wait: bool,
        answer: Answer,
        link: &mut Link,
    ) -> Result<(), Exception> {
        let consumer = &self.consumers.by_id[&id];
        match answer {
            Answer::Done if no_wait => {}
            Answer::Done => link
                .output
                .method(self.addr.number, &BasicConsumeOk { consumer_tag: &consumer.tag }),
            _ => return Err(link.no_queue(&consumer.queue_name)),
        }
        Ok(())
    }

    pub(super) fn cancel(&mut self, cancel: BasicCancel, link: &mut Link, cx: &mut Context) {
        let BasicCancel { consumer_tag, no_wait } = cancel;
        if let Some(&id) = self.consumers.by_tag.get(consumer_tag) {
            // It stays until the queue answers, as deliveries may be on their way.
            self.ask(self.consumers.by_id[&id].queue, Question::Cancel(id), cx);
            return self.wait(Then::Cancel { id, no_wait });
        }
        self.reply_consumer.take_if(|consumer| *consumer.tag == *consumer_tag);
        if !no_wait {
            link.output.method(self.addr.number, &BasicCancelOk { consumer_tag });
        }
    }

    pub(super) fn finish_cancel(
        &mut self,
        id: ConsumerId,
        no_wait: bool,
        link: &mut Link,
        cx: &mut Context,
    ) {
        if let (Some(consumer), false) = (self.consumers.remove(id, link, &mut cx.gauges), no_wait)
        {
            link.output.method(self.addr.number, &BasicCancelOk { consumer_tag: &consumer.tag });
        }
    }

    /// The queue has ended a consumer.
    pub(super) fn cancelled(&mut self, id: ConsumerId, link: &mut Link, cx: &mut Context) {
        if !self.is_cancelling(id)
            && !self.defers_cancel(id)
            && let Some(consumer) = self.consumers.remove(id, link, &mut cx.gauges)
            && link.session.hears_cancel
        {
            link.output.method(
                self.addr.number,
                &BasicCancel { consumer_tag: &consumer.tag, no_wait: true },
            );
        }
    }

    pub(super) fn deliver(
        &mut self,
        id: ConsumerId,
        delivery: Delivery,
        link: &mut Link,
        cx: &mut Context,
    ) {
        let consumer =
            self.consumers.by_id.get_mut(&id).expect("a consumer outlives its deliveries");
        let was_due = consumer.used_bytes >= consumer.window_bytes / 4;
        consumer.used_bytes += delivery.batch.frames().len();
        if !was_due && consumer.used_bytes >= consumer.window_bytes / 4 {
            link.refills.push((self.addr.number, id));
        }
        let event = if consumer.no_ack { Event::DeliverNoAck } else { Event::Deliver };
        self.counts.delivered(event, delivery.batch.count(), delivery.redelivered);
        let first_tag = if consumer.no_ack {
            self.unacked.skip(delivery.batch.count())
        } else {
            self.shared_prefetch.unacked += u64::from(delivery.batch.count());
            let origin = Origin::of(&delivery, Some(id), cx.now_ms, consumer.timeout_ms);
            self.unacked.record(origin, &delivery, &mut cx.gauges)
        };
        let deliver = Deliver {
            consumer_tag: consumer.tag.clone(),
            first_tag,
            redelivered: delivery.redelivered,
        };
        let source = Source::of(&delivery);
        link.output.deliveries(self.addr.number, deliver, delivery.batch, source);
    }

    /// Refills a consumer's window, now that all it was sent is in the socket. Returns false if
    /// it must wait, as the records of this channel's deliveries take too much memory.
    pub(super) fn refill(&mut self, id: ConsumerId, cx: &mut Context) -> bool {
        let Some(consumer) = self.consumers.by_id.get_mut(&id) else { return true };
        if !consumer.no_ack
            && cx.gauges.tracking_bytes > cx.budget.tracking_bytes
            && self.unacked.is_large()
        {
            return false;
        }
        let window_bytes = cx.gauges.window_bytes(&cx.budget);
        let bytes = (std::mem::take(&mut consumer.used_bytes) + window_bytes) as i64
            - consumer.window_bytes as i64;
        consumer.window_bytes = window_bytes;
        cx.outbox.to_queue(
            consumer.queue,
            ToQueue::DeliveryWindow { consumer: ConsumerAddr { channel: self.addr, id }, bytes },
        );
        true
    }

    pub(super) fn get(
        &mut self,
        get: BasicGet,
        link: &Link,
        cx: &mut Context,
    ) -> Result<(), Exception> {
        let def = self.readable_queue(get.queue, link, cx)?;
        refuse_stream(&def, "basic.get")?;
        if def.kind == QueueKind::Quorum && def.settings.single_active_consumer {
            return Err(ReplyCode::ResourceLocked.because(format_args!(
                "cannot obtain access to locked {}. basic.get operations are not supported by \
                 quorum queues with single active consumer",
                def.resource()
            )));
        }
        let (queue, no_ack) = (def.addr(), get.no_ack);
        self.ask(queue, Question::Get { no_ack }, cx);
        self.wait(Then::Get {
            queue,
            name: def.name.clone(),
            no_ack,
            timeout_ms: timeout_ms(&def, cx),
        });
        Ok(())
    }

    /// `timeout_ms` is `None` if no acknowledgement is to come.
    pub(super) fn got(
        &mut self,
        delivery: Option<Delivery>,
        remaining: u64,
        timeout_ms: Option<u64>,
        link: &mut Link,
        cx: &mut Context,
    ) {
        let number = self.addr.number;
        count_get(&mut self.counts, delivery.as_ref(), timeout_ms.is_none());
        let Some(delivery) = delivery else { return link.output.method(number, &BasicGetEmpty {}) };
        let delivery_tag = match timeout_ms {
            Some(ms) => self.unacked.record(
                Origin::of(&delivery, None, cx.now_ms, ms),
                &delivery,
                &mut cx.gauges,
            ),
            None => self.unacked.skip(1),
        };
        let message = delivery.batch.messages().next().expect("a batch is never empty");
        let ok = BasicGetOk {
            delivery_tag,
            redelivered: delivery.redelivered,
            exchange: message.exchange(),
            routing_key: message.routing_key(),
            message_count: wire_count(remaining),
        };
        link.output.content(number, &ok, &delivery.batch, Source::of(&delivery));
    }
}
