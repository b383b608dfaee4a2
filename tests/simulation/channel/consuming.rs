//! Consuming and settling, and the checks on delivery tags, prefetch and timeouts.

use leveret::base::settings::Settings;
use leveret::message::{Properties, Table, Value};
use leveret::protocol::amqp091::codec::method::*;

use super::{Channel, Mode};
use crate::history::{Delivery, Outcome, Subscription};
use crate::link::{Ended, Incoming};
use crate::sim::trace;

/// A delivery, as its client keeps it.
#[derive(Clone, Debug)]
pub struct Received {
    pub tag: u64,
    pub message: usize,
    pub redelivered: bool,
    pub reply_to: Option<Vec<u8>>,
    pub(super) index: usize,
}

impl Channel {
    fn subscribe(&self, terms: Subscription) -> usize {
        let terms = Subscription { channel: self.id, asked: self.sim.moment(), ..terms };
        let subscriptions = &mut self.sim.history.borrow_mut().subscriptions;
        subscriptions.push(terms);
        subscriptions.len() - 1
    }

    pub async fn consume(
        &mut self,
        queue: &str,
        terms: Subscription,
        arguments: Table<'_>,
    ) -> Result<usize, Ended> {
        let (no_ack, exclusive, prefetch_count) =
            (terms.no_ack, terms.is_exclusive, terms.prefetch);
        // It would lift the channel's prefetch, under which consumers keep the one set before.
        if self.shared_prefetch == 0 {
            self.call(&BasicQos { prefetch_count, ..Default::default() }).await?;
        }
        let subscription = self.subscribe(terms);
        let tag = subscription.to_string().into_bytes();
        let queue = queue.as_bytes();
        self.call(&BasicConsume {
            queue,
            consumer_tag: &tag,
            no_ack,
            exclusive,
            arguments,
            ..Default::default()
        })
        .await?;
        self.sim.history.borrow_mut().subscriptions[subscription].granted_tick =
            Some(self.sim.serial());
        self.consumers.insert(tag, subscription);
        Ok(subscription)
    }

    /// Sets a prefetch for each consumer to come, and one for them all.
    pub async fn share_prefetch(&mut self, each: u16, all: u16) -> Result<(), Ended> {
        self.call(&BasicQos { prefetch_count: each, ..Default::default() }).await?;
        self.shared_prefetch = all;
        self.call(&BasicQos { prefetch_count: all, global: true, prefetch_size: 0 }).await.map(drop)
    }

    pub async fn cancel(&mut self, subscription: usize) -> Result<(), Ended> {
        let tag = subscription.to_string().into_bytes();
        self.sim.history.borrow_mut().subscriptions[subscription].cancelled_tick =
            Some(self.sim.serial());
        self.call(&BasicCancel { consumer_tag: &tag, no_wait: false }).await?;

        self.consumers.remove(&tag);
        Ok(())
    }

    pub async fn get(
        &mut self,
        queue: &str,
        terms: Subscription,
    ) -> Result<Option<Received>, Ended> {
        let no_ack = terms.no_ack;
        let subscription = self.subscribe(Subscription { is_get: true, ..terms });
        let reply = self.call(&BasicGet { queue: queue.as_bytes(), no_ack }).await?;

        let Method::BasicGetOk(ok) = reply.method() else { return Ok(None) };
        Ok(Some(self.delivered(subscription, ok.delivery_tag, ok.redelivered, &reply)))
    }

    pub(super) fn delivered(
        &mut self,
        subscription: usize,
        tag: u64,
        redelivered: bool,
        incoming: &Incoming,
    ) -> Received {
        self.last_tag += 1;
        assert_eq!(tag, self.last_tag, "delivery tags count up");
        let (message, at) = (self.identify(incoming), self.sim.moment());
        trace!(self.sim, "subscription {subscription} has message {message} as tag {tag}");
        let properties = Properties::decode(&incoming.properties).expect("sound properties");
        let header = |name| properties.headers?.get(name);
        let mut history = self.sim.history.borrow_mut();
        let Subscription { no_ack, prefetch, is_get, .. } = history.subscriptions[subscription];
        let (index, reply_to) = (history.deliveries.len(), properties.reply_to.map(Vec::from));
        history.last_delivery_at = self.sim.now();
        history.deliveries.push(Delivery {
            message,
            subscription,
            redelivered,
            at,
            settled: no_ack.then_some((at, Outcome::Ack)),
            is_committed: false,
            relayed: Vec::new(),
            is_failure: false,
            offset: header("x-stream-offset").and_then(Value::as_integer),
            death: header("x-last-death-reason")
                .and_then(Value::as_string)
                .map(|it| String::from_utf8_lossy(it).into()),
        });
        let received = Received { tag, message, redelivered, reply_to, index };
        if no_ack { &mut self.taken } else { &mut self.held }.push(received.clone());

        if !no_ack && !is_get && (prefetch, self.shared_prefetch) != (0, 0) {
            let unsettled = self.held.iter().chain(self.uncommitted.iter().map(|it| &it.0));
            let owners = unsettled.map(|it| history.deliveries[it.index].subscription);
            let own = owners.clone().filter(|&it| it == subscription).count();
            let all = owners.filter(|&it| !history.subscriptions[it].is_get).count();
            assert!(prefetch == 0 || own <= prefetch.into(), "a consumer's prefetch is exceeded");
            let shared = usize::from(self.shared_prefetch);
            assert!(shared == 0 || all <= shared, "a channel's prefetch is exceeded");
        }
        received
    }

    /// Settles the delivery at `index` of those held, or all up to it.
    pub fn settle(&mut self, index: usize, multiple: bool, outcome: Outcome) {
        let (delivery_tag, requeue) = (self.held[index].tag, outcome == Outcome::Requeue);
        let is_failure = outcome != Outcome::Ack && !multiple && self.sim.percent(50);
        match outcome {
            Outcome::Ack => self.send(&BasicAck { delivery_tag, multiple }),
            _ if is_failure => self.send(&BasicReject { delivery_tag, requeue }),
            _ => self.send(&BasicNack { delivery_tag, multiple, requeue }),
        }
        for received in
            self.held.drain(if multiple { 0 } else { index }..=index).collect::<Vec<_>>()
        {
            self.sim.history.borrow_mut().deliveries[received.index].is_failure = is_failure;
            match self.mode {
                Mode::Transactions => self.uncommitted.push((received, outcome)),
                _ => self.record_settlement(&received, outcome),
            }
        }
    }

    pub fn settle_all(&mut self, outcome: Outcome) {
        if let Some(last) = self.held.len().checked_sub(1) {
            self.settle(last, true, outcome);
        }
    }

    /// Requeues all that it holds. No delivery may be on its way.
    pub async fn recover(&mut self) -> Result<(), Ended> {
        std::mem::take(&mut self.held)
            .iter()
            .for_each(|it| self.record_settlement(it, Outcome::Requeue));
        self.call(&BasicRecover { requeue: true }).await.map(drop)
    }

    /// Whether it can have had a delivery for longer than is allowed.
    pub(super) fn may_time_out(&self) -> bool {
        let (now, history) = (self.sim.moment(), self.sim.history.borrow());
        history.subscriptions.iter().filter(|it| it.channel == self.id && !it.no_ack).any(|it| {
            let of_queue =
                it.queue.and_then(|queue| self.sim.plan.queues[queue].consumer_timeout_ms);
            let limit_ms =
                it.timeout_ms.or(of_queue).unwrap_or(Settings::default().consumer_timeout_ms);
            now.ms_since(it.asked) >= limit_ms
        })
    }

    pub(super) fn record_settlement(&self, received: &Received, outcome: Outcome) {
        let now = self.sim.moment();
        self.sim.history.borrow_mut().deliveries[received.index].settled = Some((now, outcome));
    }
}
