//! A finished run: its plan and its history, with the deliveries indexed for the checks.

use std::collections::BTreeMap;

use crate::history::{Confirm, Delivery, History, Message, Subscription};
use crate::plan::{Plan, Queue, Role};

pub struct Run<'a> {
    pub(super) plan: &'a Plan,
    pub(super) history: &'a History,
    /// By queue and message, in the order in which they were read.
    pub(super) deliveries: BTreeMap<(usize, usize), Vec<&'a Delivery>>,
}

impl<'a> Run<'a> {
    pub fn new(plan: &'a Plan, history: &'a History) -> Self {
        let mut deliveries = BTreeMap::<_, Vec<_>>::new();
        for delivery in &history.deliveries {
            if let Some(queue) = history.subscriptions[delivery.subscription].queue {
                deliveries.entry((queue, delivery.message)).or_default().push(delivery);
            }
        }
        Self { plan, history, deliveries }
    }

    pub(super) fn fail(&self, queue: usize, id: usize, fault: &str) -> ! {
        let spec = &self.plan.queues[queue];
        let mut details =
            format!("{spec:?}\n{:?}\n{:?}", self.history.messages[id], self.history.exits);
        for queue in [queue].into_iter().chain(spec.dlqs.iter().copied()) {
            for delivery in self.deliveries_of(queue, id) {
                details += &format!("\n{delivery:?}\n    {:?}", self.subscription(delivery));
            }
        }
        panic!("message {id} of {} {fault}\n{details}", spec.name);
    }

    pub(super) fn deliveries_of(&self, queue: usize, id: usize) -> &[&'a Delivery] {
        self.deliveries.get(&(queue, id)).map_or(&[], Vec::as_slice)
    }

    pub(super) fn subscription(&self, delivery: &Delivery) -> &'a Subscription {
        &self.history.subscriptions[delivery.subscription]
    }

    /// The last tick at which the delivery's channel is known to have been open.
    pub(super) fn open_until(&self, delivery: &Delivery) -> u64 {
        self.history.open_until[self.subscription(delivery).channel]
    }

    pub(super) fn has_restarted_since(&self, message: &Message) -> bool {
        message.sent.incarnation < self.history.exits.len()
    }

    /// The queue to which this queue's messages were published: another one, for a dead-letter
    /// queue.
    pub(super) fn source(&self, queue: usize) -> usize {
        if let Role::DeadLetter { of } = self.plan.queues[queue].role { of } else { queue }
    }

    /// The shortest TTL that the queue can have given the message when it arrived.
    pub(super) fn ttl_ms(&self, queue: &Queue, message: &Message) -> Option<u64> {
        let is_prompt =
            message.confirm == Confirm::Ack && message.delay_ms.is_none() && !queue.is_redriven;
        let arrived_tick = if is_prompt { message.answered.tick } else { u64::MAX };
        let mut periods = self.history.policy_periods.iter();
        let has_ttl = !queue.has_policy
            || periods.any(|it| it.start < arrived_tick && message.sent.tick < it.end);
        [queue.ttl_ms.filter(|_| has_ttl), message.ttl_ms].into_iter().flatten().min()
    }
}
