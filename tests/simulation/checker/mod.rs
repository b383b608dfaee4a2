//! The broker's promises, checked against a run's history.
//!
//! A client can read a delivery long after the broker has closed its channel and sent the message
//! to another. So a delivery proves who holds a message only as far as its channel is known to have
//! been open.

mod grounds;
mod loss;
mod order;
mod repeats;

use std::collections::BTreeMap;

use crate::history::{Answer, Delivery, History, Message, Subscription};
use crate::plan::{Plan, Queue, Role};

pub struct Verdict<'a> {
    plan: &'a Plan,
    history: &'a History,
    /// By queue and message, in the order in which they were read.
    deliveries: BTreeMap<(usize, usize), Vec<&'a Delivery>>,
}

impl<'a> Verdict<'a> {
    pub fn new(plan: &'a Plan, history: &'a History) -> Self {
        let mut deliveries = BTreeMap::<_, Vec<_>>::new();
        for delivery in &history.deliveries {
            if let Some(queue) = history.subscriptions[delivery.subscription].queue {
                deliveries.entry((queue, delivery.message)).or_default().push(delivery);
            }
        }
        Self { plan, history, deliveries }
    }

    /// What must hold at any time.
    pub fn check_safety(&self) {
        for (&(queue, id), deliveries) in &self.deliveries {
            for (index, delivery) in deliveries.iter().enumerate() {
                let fault =
                    self.unfounded(queue, delivery).or_else(|| self.untimely(queue, delivery));
                let mut earlier = deliveries[..index].iter();
                let fault =
                    fault.or_else(|| earlier.find_map(|it| self.repeated(queue, it, delivery)));
                if let Some(fault) = fault {
                    self.fail(queue, id, fault);
                }
            }
        }
        self.check_order();
        self.check_offsets();
        self.check_duplicates();
        self.check_one_end();
        self.check_single_active();
    }

    fn fail(&self, queue: usize, id: usize, fault: &str) -> ! {
        let spec = &self.plan.queues[queue];
        let mut story =
            format!("{spec:?}\n{:?}\n{:?}", self.history.messages[id], self.history.endings);
        for queue in [queue].into_iter().chain(spec.graves.iter().copied()) {
            for delivery in self.of(queue, id) {
                story += &format!("\n{delivery:?}\n    {:?}", self.subscription(delivery));
            }
        }
        panic!("message {id} of {} {fault}\n{story}", spec.name);
    }

    fn of(&self, queue: usize, id: usize) -> &[&'a Delivery] {
        self.deliveries.get(&(queue, id)).map_or(&[], Vec::as_slice)
    }

    fn subscription(&self, delivery: &Delivery) -> &'a Subscription {
        &self.history.subscriptions[delivery.subscription]
    }

    fn open_until(&self, delivery: &Delivery) -> u64 {
        self.history.open_until[self.subscription(delivery).channel]
    }

    fn has_restarted_since(&self, message: &Message) -> bool {
        message.sent.life < self.history.endings.len()
    }

    /// The queue that its messages were published to.
    fn source(&self, queue: usize) -> usize {
        if let Role::Grave { of } = self.plan.queues[queue].role { of } else { queue }
    }
    /// The shortest TTL that the queue can have given the message when it arrived.
    fn ttl_ms(&self, queue: &Queue, message: &Message) -> Option<u64> {
        let is_prompt =
            message.answer == Answer::Ack && message.delay_ms.is_none() && !queue.is_redriven;
        let arrived_tick = if is_prompt { message.answered.tick } else { u64::MAX };
        let mut periods = self.history.governed.iter();
        let has_ttl = !queue.is_governed
            || periods.any(|it| it.start < arrived_tick && message.sent.tick < it.end);
        [queue.ttl_ms.filter(|_| has_ttl), message.ttl_ms].into_iter().flatten().min()
    }
}
