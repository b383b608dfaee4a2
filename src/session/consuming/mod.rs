//! A session's consumers and gets, their deliveries, and the settlement of those.

mod consumers;
mod credit;
mod unacked;
mod unwritten;

use std::sync::Arc;

use self::consumers::{Consumer, Consumers, Window};
use self::credit::{Grant, Needs, SharedPrefetch};
pub(super) use self::unacked::Action;
pub use self::unacked::Tags;
use self::unacked::{Origin, Unacked};
pub use self::unwritten::{NoAckSource, RowSize, Unwritten};
use super::declarations::{readable_queue, refuse_stream};
use super::{Client, Context, Delivered, Event, client_events};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ConsumerAddr, ConsumerId, IdMap, IdSet, Name, QueueAddr, SessionAddr};
use crate::base::limits::CHANNEL_CONSUMERS_MAX;
use crate::command::{Delivery, Outcome, Settlement, Subscription, ToQueue, count_get};
use crate::message::Table;
use crate::stats::{self, ConsumerReport, Counts, Held};
use crate::topology::{ConsumerArguments, QueueDef, QueueKind, Right};

/// What a client asks for when it starts a consumer.
#[derive(Clone, Copy, Default)]
pub struct ConsumerSpec<'a> {
    pub queue: &'a [u8],
    /// If it is empty, the broker chooses one.
    pub tag: &'a [u8],
    pub no_ack: bool,
    pub exclusive: bool,
    pub arguments: Table<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PrefetchScope {
    /// For each consumer that starts from now on. Its queue keeps the count.
    EachConsumer,
    /// For all the session's consumers together.
    Session,
}

/// How long a delivery from the queue may stay unacknowledged, unless its consumer has a limit of
/// its own. Zero is for ever.
pub(super) fn timeout_ms(queue: &QueueDef, cx: &Context) -> u64 {
    queue.settings.consumer_timeout_ms.unwrap_or(cx.settings.consumer_timeout_ms)
}

pub(super) struct Consuming {
    addr: SessionAddr,
    consumers: Consumers,
    /// The prefetch for consumers that start later, once the client has set one.
    prefetch: Option<u16>,
    shared: SharedPrefetch,
    unacked: Unacked,
    /// The settlement that the next may extend, so that a row of acks travels as one command.
    unsent: Option<(QueueAddr, Settlement)>,
    counts: Counts,
}

impl Consuming {
    pub(super) fn new(addr: SessionAddr) -> Self {
        let (consumers, shared, unacked, counts) = Default::default();
        Self { addr, consumers, prefetch: None, shared, unacked, unsent: None, counts }
    }

    pub(super) fn readdress(&mut self, addr: SessionAddr) {
        assert_eq!(self.consumers.len(), 0, "a connection moves before any queue knows it");
        self.addr = addr;
    }

    fn addr_of(&self, id: ConsumerId) -> ConsumerAddr {
        ConsumerAddr { session: self.addr, id }
    }

    /// The consumer with this tag, and its queue.
    pub(super) fn find(&self, tag: &[u8]) -> Option<(ConsumerId, QueueAddr)> {
        let id = self.consumers.id_of(tag)?;
        Some((id, self.consumers.get(id)?.queue))
    }

    /// Adds a consumer, and returns what its queue is to be asked.
    pub(super) fn subscribe(
        &mut self,
        spec: ConsumerSpec,
        tag: Name,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<(Arc<QueueDef>, Subscription), Error> {
        if self.consumers.len() >= CHANNEL_CONSUMERS_MAX {
            let reason =
                format!("reached maximum ({CHANNEL_CONSUMERS_MAX}) of consumers per channel");
            return Err(ErrorKind::NotAllowed.because(reason));
        }
        client.footprint.check_room("consumer", cx)?;
        let def = readable_queue(spec.queue, client, cx)?;
        let arguments =
            ConsumerArguments::parse(spec.arguments, &def, cx.now_ms, &cx.time_history)?;
        let ConsumerSpec { no_ack, exclusive, .. } = spec;
        let prefetch = *self.prefetch.get_or_insert(cx.settings.default_prefetch);
        if def.kind == QueueKind::Stream && prefetch == 0 {
            let reason =
                format!("consumer prefetch count is not set for stream {}", def.resource());
            return Err(ErrorKind::PreconditionFailed.because(reason));
        }
        if no_ack {
            refuse_stream(&def, "automatic acknowledgement")?;
        }
        cx.gauges.consumers += 1;
        let window_bytes = cx.gauges.consumer_window_bytes(&cx.budget);
        let consumer = Consumer {
            tag,
            queue: def.addr(),
            queue_name: def.name.clone(),
            no_ack,
            exclusive,
            prefetch,
            arguments: spec.arguments.into(),
            timeout_ms: arguments.timeout_ms.unwrap_or(timeout_ms(&def, cx)),
            has_own_timeout: arguments.timeout_ms.is_some(),
            window: Window::new(window_bytes),
        };
        let subscription = Subscription {
            id: self.consumers.add(consumer, client),
            no_ack,
            // RabbitMQ ignores the flag on the other types.
            exclusive: exclusive && def.kind == QueueKind::Classic,
            prefetch,
            shares_prefetch: self.shared.is_set(),
            window_bytes,
            arguments,
        };
        if let Some(report) = self.report_for_event(subscription.id, cx) {
            client_events::consumer_created(&report, client, cx);
        }
        Ok((def, subscription))
    }

    /// Returns its tag, unless it had been removed already.
    pub(super) fn remove(
        &mut self,
        id: ConsumerId,
        client: &mut Client,
        cx: &mut Context,
    ) -> Option<Name> {
        if let Some(report) = self.report_for_event(id, cx) {
            client_events::consumer_deleted(&report, client, cx);
        }
        self.consumers.remove(id, client, &mut cx.gauges).map(|consumer| consumer.tag)
    }

    fn report_for_event(&self, id: ConsumerId, cx: &Context) -> Option<ConsumerReport> {
        let consumer = self.consumers.get(id).filter(|_| cx.has_events())?;
        Some(self.report(id, consumer, Held::default()))
    }

    #[inline]
    pub(super) fn deliver(&mut self, id: ConsumerId, delivery: Delivery, cx: &mut Context) {
        let consumer = self.consumers.get_mut(id).expect("a consumer outlives its deliveries");
        if consumer.window.spend(delivery.batch.frames().len()) {
            cx.events.push_back(Event::WindowLow(id));
        }
        let (count, consumer_tag) = (delivery.batch.count(), consumer.tag.clone());
        let origin = Origin::of(&delivery, Some(id), cx.now_ms, consumer.timeout_ms);
        let event =
            if delivery.no_ack { stats::Event::DeliverNoAck } else { stats::Event::Deliver };
        self.counts.delivered(event, count, delivery.redelivered);
        if !delivery.no_ack {
            self.shared.note_delivered(count.into());
        }
        let delivered = self.tag(delivery, origin, cx);
        cx.events.push_back(Event::Delivery { consumer_tag, delivered });
    }

    /// A get cannot wait as a consumer does, since its session takes no acknowledgement meanwhile.
    pub(super) fn check_room_for_get(&self, cx: &Context) -> Result<(), Error> {
        if cx.gauges.tracking_bytes > 2 * cx.budget.tracking_bytes && self.unacked.is_in_the_way(cx)
        {
            return Err(ErrorKind::PreconditionFailed.because(format_args!(
"unacknowledged deliveries take the {} bytes that memory-limit gives their records on \
                 this core: acknowledge some before getting more", 2 * cx.budget.tracking_bytes)));
        }
        Ok(())
    }

    /// Takes what a get has found.
    pub(super) fn got(
        &mut self,
        delivery: Option<Delivery>,
        timeout_ms: u64,
        cx: &mut Context,
    ) -> Option<Delivered> {
        count_get(&mut self.counts, delivery.as_ref());
        let delivery = delivery?;
        let origin = Origin::of(&delivery, None, cx.now_ms, timeout_ms);
        Some(self.tag(delivery, origin, cx))
    }

    /// Gives the messages their delivery tags, and remembers those that are to be acknowledged.
    #[inline]
    fn tag(&mut self, delivery: Delivery, origin: Origin, cx: &mut Context) -> Delivered {
        let no_ack = NoAckSource::of(&delivery);
        let first_tag = match no_ack {
            Some(_) => self.unacked.skip(delivery.batch.count()),
            None => self.unacked.record(origin, &delivery, &mut cx.gauges),
        };
        let Delivery { redelivered, batch, annotations, .. } = delivery;
        Delivered { first_tag, redelivered, batch, annotations, no_ack }
    }

    /// A delivery tag for a message that comes from no queue.
    pub(super) fn skip_tag(&mut self) -> u64 {
        self.unacked.skip(1)
    }

    /// Returns false if the consumer must wait, as the records of this session's deliveries take
    /// too much memory, or its own have yet to be traced.
    pub(super) fn refill_window(&mut self, id: ConsumerId, cx: &mut Context) -> bool {
        let addr = self.addr_of(id);
        let Some(consumer) = self.consumers.get_mut(id) else { return true };
        if !consumer.no_ack && self.unacked.is_in_the_way(cx)
            || cx.observer.untraced.has_any_of(addr)
        {
            return false;
        }
        let bytes = consumer.window.refill(cx.gauges.consumer_window_bytes(&cx.budget));
        cx.outbox.to_queue(consumer.queue, ToQueue::DeliveryWindow { consumer: addr, bytes });
        true
    }

    /// Returns the queues that have been told of it.
    pub(super) fn set_prefetch(
        &mut self,
        scope: PrefetchScope,
        count: u16,
        cx: &mut Context,
    ) -> IdSet<QueueAddr> {
        // As in RabbitMQ, a prefetch for each consumer lifts an earlier one for the session.
        let shared_count = if scope == PrefetchScope::Session { count } else { 0 };
        if scope == PrefetchScope::EachConsumer {
            self.prefetch = Some(count);
        }
        let mut told = IdSet::default();
        if self.shared.set_limit(shared_count) {
            for (id, consumer) in self.consumers.iter() {
                cx.outbox.to_queue(
                    consumer.queue,
                    ToQueue::SharePrefetch(self.addr_of(id), shared_count > 0),
                );
                told.insert(consumer.queue);
            }
        }
        self.grant_credit(cx);
        told
    }

    pub(super) fn request_credit(&mut self, id: ConsumerId, count: u32, cx: &mut Context) {
        if !self.shared.is_set() {
            return;
        }
        self.shared.request(id, count);
        self.grant_credit(cx);
        if let (true, Some(consumer)) = (self.shared.has_requests(), self.consumers.get(id)) {
            cx.outbox.to_queue(consumer.queue, ToQueue::CreditExhausted(self.addr_of(id)));
        }
    }

    pub(super) fn release_credit(&mut self, reserved: u32, cx: &mut Context) {
        self.shared.release(reserved);
        self.grant_credit(cx);
    }

    #[inline]
    fn grant_credit(&mut self, cx: &mut Context) {
        let needs = |id| {
            self.consumers
                .get(id)
                .map(|it| if it.no_ack { Needs::OnlyFreePrefetch } else { Needs::Prefetch })
        };
        while self.shared.has_requests()
            && let Some(Grant { consumer: id, count, reserved }) = self.shared.next_grant(needs)
        {
            let queue = self.consumers.get(id).expect("it was just looked up").queue;
            let consumer = ConsumerAddr { session: self.addr, id };
            cx.outbox.to_queue(queue, ToQueue::Credit { consumer, count, reserved });
        }
    }

    /// Acts on delivery tags, and shows `told` each queue that gets a settlement. Returns false,
    /// having done nothing, if the last tag is unknown.
    #[inline(always)]
    pub(super) fn settle(
        &mut self,
        tags: Tags,
        action: Action,
        outcome: Outcome,
        cx: &mut Context,
        mut told: impl FnMut(QueueAddr),
    ) -> bool {
        self.unacked.apply(tags, action, &mut cx.gauges, |Origin { queue, consumer, .. }, range| {
            if consumer.is_some() {
                self.shared.note_settled(range.count());
            }
            told(queue);
            if let Some((same_queue, last)) = &mut self.unsent
                && (*same_queue, last.consumer, last.outcome) == (queue, consumer, outcome)
                && last.range.absorb(&range)
            {
                return;
            }
            if let Some((queue, last)) =
                self.unsent.replace((queue, Settlement { consumer, range, outcome }))
            {
                last.count(&mut self.counts);
                cx.outbox.to_queue(queue, ToQueue::Settle(self.addr, last));
            }
        })
    }

    /// The queue of the settlement that has yet to be sent.
    #[inline]
    pub(super) fn unsent_queue(&self) -> Option<QueueAddr> {
        self.unsent.as_ref().map(|(queue, _)| *queue)
    }

    #[inline]
    pub(super) fn send_settlement(&mut self, cx: &mut Context) {
        if let Some((queue, last)) = self.unsent.take() {
            last.count(&mut self.counts);
            cx.outbox.to_queue(queue, ToQueue::Settle(self.addr, last));
            self.grant_credit(cx);
        }
    }

    #[inline]
    pub(super) fn unacked(&self) -> &Unacked {
        &self.unacked
    }

    pub(super) fn drop_reservations(&mut self) {
        self.unacked.drop_reservations();
    }

    /// A delivery tag that the client has held for longer than it may.
    pub(super) fn overdue_tag(&mut self, now_ms: u64) -> Option<u64> {
        self.unacked.overdue(now_ms)
    }

    /// Follows a change of the queues' consumer timeouts, for deliveries that are already held too.
    pub(super) fn update_timeouts(&mut self, cx: &Context) {
        let of = |queue: QueueAddr| Some(timeout_ms(cx.routing.topology.queue(queue.id())?, cx));
        for consumer in self.consumers.iter_mut().filter(|it| !it.has_own_timeout) {
            consumer.timeout_ms = of(consumer.queue).unwrap_or(consumer.timeout_ms);
        }
        self.unacked.retime(|origin| match origin.consumer {
            Some(id) => self.consumers.get(id).map(|it| it.timeout_ms),
            None => of(origin.queue),
        });
    }

    /// Fails if a consumer's queue may no longer be read.
    pub(super) fn check_rights(&self, client: &Client, cx: &Context) -> Result<(), Error> {
        self.consumers
            .iter()
            .try_for_each(|(_, it)| client.check_queue(Right::Read, &it.queue_name, cx))
    }

    /// Forgets all consumers and deliveries. Returns each queue that had any, with its consumers.
    pub(super) fn clear(
        &mut self,
        client: &mut Client,
        cx: &mut Context,
    ) -> IdMap<QueueAddr, Vec<ConsumerId>> {
        let holders: IdSet<QueueAddr> = self.unacked.clear(&mut cx.gauges).collect();
        let mut queues = self.consumers.clear(client, &mut cx.gauges);
        holders.into_iter().for_each(|queue| _ = queues.entry(queue).or_default());
        queues
    }

    pub(super) fn consumer_count(&self) -> usize {
        self.consumers.len()
    }

    pub(super) fn counts(&self) -> Counts {
        self.counts
    }

    pub(super) fn prefetch(&self, scope: PrefetchScope) -> u16 {
        if scope == PrefetchScope::Session {
            self.shared.limit()
        } else {
            self.prefetch.unwrap_or(0)
        }
    }

    pub(super) fn reports(&self, now_ms: u64) -> Vec<ConsumerReport> {
        let mut held = self.unacked.by_consumer(now_ms);
        let report = |(id, it)| self.report(id, it, held.remove(&id).unwrap_or_default());
        self.consumers.iter().map(report).collect()
    }

    fn report(&self, id: ConsumerId, it: &Consumer, held: Held) -> ConsumerReport {
        ConsumerReport {
            addr: self.addr_of(id),
            tag: it.tag.clone(),
            queue: it.queue.id(),
            queue_name: it.queue_name.clone(),
            no_ack: it.no_ack,
            exclusive: it.exclusive,
            prefetch: it.prefetch,
            timeout_ms: it.timeout_ms,
            arguments: it.arguments.clone(),
            held,
        }
    }

    /// Its part in `Shard::balances`.
    pub(super) fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        note("shared prefetch in use", self.shared.in_use() as i64);
        for (_, consumer) in self.consumers.iter() {
            note("consumers", 1);
            note("bytes of consumers' windows", consumer.window.left_bytes());
        }
    }
}
