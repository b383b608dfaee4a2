//! Recording deliveries and settlements, and the checks on delivery tags, prefetch and timeouts.

use std::rc::Rc;

use leveret::base::settings::Settings;
use leveret::message::{Properties, Value};

use crate::connection::Incoming;
use crate::history::{Delivery, Outcome, Subscription};
use crate::sim::{Sim, trace};

/// A delivery, as its client keeps it.
#[derive(Clone, Debug)]
pub struct Received {
    pub tag: u64,
    pub message: usize,
    pub redelivered: bool,
    pub reply_to: Option<Vec<u8>>,
    /// Its index in the history.
    pub(super) index: usize,
}

/// Writes one channel's subscriptions and deliveries to the history.
pub(super) struct DeliveryLog {
    sim: Rc<Sim>,
    /// The channel's index in the history.
    channel: usize,
    last_tag: u64,
}

impl DeliveryLog {
    pub(super) fn new(sim: &Rc<Sim>, channel: usize) -> Self {
        Self { sim: sim.clone(), channel, last_tag: 0 }
    }

    pub(super) fn subscribe(&self, options: Subscription) -> usize {
        let options =
            Subscription { channel: self.channel, asked: self.sim.timestamp(), ..options };
        let subscriptions = &mut self.sim.history.borrow_mut().subscriptions;
        subscriptions.push(options);
        subscriptions.len() - 1
    }

    pub(super) fn record(
        &mut self,
        subscription: usize,
        tag: u64,
        redelivered: bool,
        incoming: &Incoming,
    ) -> Received {
        self.last_tag += 1;
        assert_eq!(tag, self.last_tag, "delivery tags count up");
        let (message, at) = (incoming.message_id(&self.sim), self.sim.timestamp());
        trace!(self.sim, "subscription {subscription} has message {message} as tag {tag}");
        let properties = Properties::decode(&incoming.properties).expect("sound properties");
        let header = |name| properties.headers?.get(name);
        let mut history = self.sim.history.borrow_mut();
        let no_ack = history.subscriptions[subscription].no_ack;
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
        Received { tag, message, redelivered, reply_to, index }
    }

    /// Checks a consumer's prefetch and the channel's `shared` one against all that is unsettled.
    pub(super) fn check_prefetch<'a>(
        &self,
        subscription: usize,
        shared: u16,
        unsettled: impl Iterator<Item = &'a Received> + Clone,
    ) {
        let history = self.sim.history.borrow();
        let Subscription { no_ack, prefetch, is_get, .. } = history.subscriptions[subscription];
        if !no_ack && !is_get && (prefetch, shared) != (0, 0) {
            let owners = unsettled.map(|it| history.deliveries[it.index].subscription);
            let own = owners.clone().filter(|&it| it == subscription).count();
            let all = owners.filter(|&it| !history.subscriptions[it].is_get).count();
            assert!(prefetch == 0 || own <= prefetch.into(), "a consumer's prefetch is exceeded");
            let shared = usize::from(shared);
            assert!(shared == 0 || all <= shared, "a channel's prefetch is exceeded");
        }
    }

    /// Whether the channel can have left a delivery unacked for longer than its consumer timeout.
    pub(super) fn may_time_out(&self) -> bool {
        let (now, history) = (self.sim.timestamp(), self.sim.history.borrow());
        history.subscriptions.iter().filter(|it| it.channel == self.channel && !it.no_ack).any(
            |it| {
                let of_queue =
                    it.queue.and_then(|queue| self.sim.plan.queues[queue].consumer_timeout_ms);
                let limit_ms =
                    it.timeout_ms.or(of_queue).unwrap_or(Settings::default().consumer_timeout_ms);
                now.ms_since(it.asked) >= limit_ms
            },
        )
    }

    pub(super) fn record_settlement(&self, received: &Received, outcome: Outcome) {
        let now = self.sim.timestamp();
        self.sim.history.borrow_mut().deliveries[received.index].settled = Some((now, outcome));
    }
}
