//! The broker's promises, checked against a run's history.
//!
//! A client can read a delivery long after the broker has closed its channel and sent the message
//! to another. So a delivery proves who holds a message only as far as its channel is known to have
//! been open.

use std::collections::BTreeMap;

use leveret::config::LEAVE_WAIT_MS;

use crate::history::{Answer, Delivery, Ending, History, Message, Outcome, Subscription};
use crate::plan::{Kind, Overflow, Plan, Queue, Role};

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
        self.check_duplicates();
        self.check_single_active();
    }

    /// What must hold once every queue has been drained.
    pub fn check_nothing_is_lost(&self) {
        for (id, message) in self.history.messages.iter().enumerate() {
            for &queue in message.queues.iter().filter(|&&queue| self.is_owed(queue, message)) {
                // An id is remembered for longer than a transient message is kept.
                let is_gone = |twin: usize| !self.is_kept(queue, &self.history.messages[twin]);
                if !self.twins(queue, id).any(|it| is_gone(it) || self.is_accounted_for(queue, it))
                {
                    self.fail(queue, id, "was lost");
                }
            }
        }
    }

    fn fail(&self, queue: usize, id: usize, fault: &str) -> ! {
        let spec = &self.plan.queues[queue];
        let mut story =
            format!("{spec:?}\n{:?}\n{:?}", self.history.messages[id], self.history.endings);
        for queue in [queue].into_iter().chain(spec.grave) {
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

    /// The messages that a queue takes for the same as this one.
    fn twins(&self, queue: usize, id: usize) -> impl Iterator<Item = usize> {
        let messages = &self.history.messages;
        let identity = messages[id].identity.filter(|_| self.plan.queues[queue].deduplicates);
        let candidates = if identity.is_some() { 0..messages.len() } else { id..id + 1 };
        candidates.filter(move |&other| {
            messages[other].identity == messages[id].identity
                && messages[other].queues.contains(&queue)
        })
    }

    /// Why the queue should not have had this message.
    fn unfounded(&self, queue: usize, delivery: &Delivery) -> Option<&'static str> {
        let (id, source) = (delivery.message, self.source(queue));
        let (message, from) = (&self.history.messages[id], &self.plan.queues[source]);
        // A delayed exchange stores whatever it holds.
        let may_survive = message.delay_ms.is_some()
            || [queue, source].iter().any(|&it| self.plan.queues[it].stores(message.persistent));
        // A dead letter that has not left by a restart is ready again after it.
        let is_same_life = delivery.at.life == message.sent.life;
        let was_refused = message.answer == Answer::Nack
            && message.queues.iter().filter(|&&it| self.plan.queues[it].may_refuse()).eq([&source])
            && (from.overflow == Overflow::Reject || queue == source && is_same_life);
        let was_purged = self.history.purges.iter().any(|purge| {
            let is_earlier = purge.answered_tick.is_some_and(|tick| tick < delivery.at.tick);
            purge.queue == queue && is_earlier && purge.removed.contains(&id)
        });
        let was_rejected = |it: &&Delivery| it.settled.is_some_and(|it| it.1 == Outcome::Discard);
        let has_cause = match delivery.death.as_deref() {
            None => queue == source,
            Some("rejected") => self.of(source, id).iter().any(was_rejected),
            Some("expired") => ttl_ms(from, message)
                .is_some_and(|ms| message.sent.ms + ms <= delivery.at.latest_ms),
            Some("maxlen") => from.is_limited(),
            Some("delivery_limit") => from.delivery_limit.is_some(),
            Some(_) => false,
        };
        Some(match () {
            () if !message.queues.contains(&source) => "was not routed there",
            () if message.answer == Answer::Uncommitted => "was never committed",
            () if was_refused => "had been refused",
            () if was_purged => "came back after a purge or a deletion",
            () if !has_cause => "died for no cause",
            () if delivery.at.life > message.sent.life && !may_survive => {
                "is transient, and survived a restart"
            }
            () => return None,
        })
    }

    fn untimely(&self, queue: usize, delivery: &Delivery) -> Option<&'static str> {
        let (message, spec) = (&self.history.messages[delivery.message], &self.plan.queues[queue]);
        if let Some(delay_ms) = message.delay_ms {
            return (delivery.at.latest_ms < message.sent.ms + delay_ms)
                .then_some("came before its delay");
        }
        let ttl_ms = ttl_ms(spec, message)
            .filter(|_| spec.role == Role::Shared && spec.kind != Kind::Stream)?;
        let (asked, taken_ms) = (self.subscription(delivery).asked, message.answered.latest_ms);
        // A new message is kept for a consumer that is asking its channel for leave.
        let may_be_spared = || {
            let is_earlier =
                |it: &Subscription| it.asked.life == asked.life && it.asked.tick < asked.tick;
            asked.ms < taken_ms + LEAVE_WAIT_MS
                && self
                    .history
                    .subscriptions
                    .iter()
                    .any(|it| it.queue == Some(queue) && is_earlier(it))
        };
        let is_late = asked.ms > taken_ms + ttl_ms + 1 && !may_be_spared();
        (message.answer == Answer::Ack && is_late).then_some("was delivered after it had expired")
    }

    /// What is wrong with a second delivery of one message.
    fn repeated(&self, queue: usize, first: &Delivery, second: &Delivery) -> Option<&'static str> {
        let (message, spec) = (&self.history.messages[first.message], &self.plan.queues[queue]);
        let endings = &self.history.endings;
        let is_forwarded = message.delay_ms.is_some() || queue != self.source(queue);
        if is_forwarded
            && endings[message.sent.life..second.at.life].iter().any(|&it| it != Ending::Clean)
        {
            // It may have been forwarded twice, and then there are two.
            return None;
        }
        if spec.kind == Kind::Stream {
            let is_safe = message.answer == Answer::Ack || first.at.life == second.at.life;
            return (is_safe && first.offset != second.offset).then_some("changed its offset");
        }
        let (is_same_life, open_until) = (first.at.life == second.at.life, self.open_until(first));
        let is_later = !is_same_life
            || second.at.tick < self.open_until(second) && !self.subscription(second).no_ack;
        if !second.redelivered && (is_later || !first.redelivered) {
            return Some("was repeated without the flag");
        }
        let settled = first.settled.filter(|(at, _)| at.tick < second.at.tick);
        let Some((at, outcome)) = settled.filter(|_| is_later) else {
            return (is_later && second.at.tick < open_until).then_some("had two owners");
        };
        let is_final = match outcome {
            // A dead letter stays in its queue until it has arrived.
            Outcome::Discard if spec.grave.is_some() => is_same_life,
            Outcome::Ack | Outcome::Discard => {
                is_same_life || first.is_committed || endings[first.at.life] != Ending::Crash
            }
            Outcome::Requeue => false,
        };
        let is_early = spec.retry_ms.is_some_and(|ms| is_same_life && second.at.ms < at.ms + ms);
        match () {
            () if at.tick > open_until => None,
            () if is_final => Some("came back after it was settled"),
            () => is_early.then_some("was retried early"),
        }
    }

    /// One channel's messages of one rank reach a consumer in order, except those that come back.
    fn check_order(&self) {
        let (mut last_ids, mut last_offsets) = (BTreeMap::new(), BTreeMap::new());
        for delivery in &self.history.deliveries {
            let (subscription, id) = (self.subscription(delivery), delivery.message);
            let Some(queue) = subscription.queue else { continue };
            let (message, spec) = (&self.history.messages[id], &self.plan.queues[queue]);
            if let Some(offset) = delivery.offset
                && let Some(last) = last_offsets.insert(delivery.subscription, offset)
                && (offset <= last || offset > last + 1 && !spec.is_limited())
            {
                self.fail(queue, id, "does not follow the last offset");
            }
            let is_in_place =
                !delivery.redelivered || subscription.is_sole && spec.retry_ms.is_none();
            let flow = (delivery.subscription, message.channel, spec.rank(message.priority));
            if is_in_place
                && message.delay_ms.is_none()
                && queue == self.source(queue)
                && let Some(last) = last_ids.insert(flow, id).filter(|&last| last >= id)
            {
                self.fail(queue, id, &format!("came after message {last}"));
            }
        }
    }

    fn check_duplicates(&self) {
        let mut firsts = BTreeMap::new();
        for (&(queue, id), deliveries) in &self.deliveries {
            let (message, spec) = (&self.history.messages[id], &self.plan.queues[queue]);
            let Some(identity) = message.identity.filter(|_| spec.deduplicates) else { continue };
            // What was remembered of it is safe with its confirm.
            let is_safe = message.answer == Answer::Ack
                && spec.stores(message.persistent)
                && message.delay_ms.is_none();
            let lives = message.sent.life..=deliveries[0].at.life;
            if let Some((other, was_safe, other_lives)) =
                firsts.insert((queue, identity), (id, is_safe, lives.clone()))
                && (was_safe && is_safe || lives == other_lives && lives.start() == lives.end())
            {
                self.fail(queue, id, &format!("is a duplicate of message {other}"));
            }
        }
    }

    fn check_single_active(&self) {
        for delivery in &self.history.deliveries {
            let own = self.subscription(delivery);
            let is_single = |&queue: &usize| self.plan.queues[queue].single_active && !own.is_get;
            let Some(queue) = own.queue.filter(is_single) else { continue };
            let is_ahead = |other: &Subscription| {
                let until = other
                    .cancelled_tick
                    .unwrap_or(u64::MAX)
                    .min(self.history.open_until[other.channel]);
                other.queue == own.queue
                    && other.granted_tick.is_some_and(|tick| tick < own.asked.tick)
                    && delivery.at.tick < until
            };
            if self.history.subscriptions.iter().any(is_ahead) {
                self.fail(
                    queue,
                    delivery.message,
                    "went to a consumer that was not the active one",
                );
            }
        }
    }

    fn is_owed(&self, queue: usize, message: &Message) -> bool {
        let spec = &self.plan.queues[queue];
        match message.answer {
            // The confirm of a delayed message does not speak for its queue.
            _ if message.delay_ms.is_some() && spec.may_refuse() => false,
            Answer::Ack => true,
            Answer::Unasked => {
                message.sent.tick < self.history.open_until[message.channel]
                    && self.history.endings.get(message.sent.life) != Some(&Ending::Crash)
                    && !spec.may_refuse()
            }
            _ => false,
        }
    }

    /// Whether no restart was free to drop it.
    fn is_kept(&self, queue: usize, message: &Message) -> bool {
        let spec = &self.plan.queues[queue];
        let is_stored =
            spec.stores(message.persistent) && (message.persistent || message.delay_ms.is_none());
        is_stored || !self.has_restarted_since(message)
    }

    /// Whether a client has finished with the message, or the queue was free to drop it.
    fn is_accounted_for(&self, queue: usize, id: usize) -> bool {
        let (message, spec) = (&self.history.messages[id], &self.plan.queues[queue]);
        let was = |outcome| {
            self.of(queue, id).iter().any(|it| it.settled.is_some_and(|it| it.1 == outcome))
        };
        let may_have_died = was(Outcome::Discard)
            || spec.delivery_limit.is_some()
            || spec.is_limited() && spec.overflow == Overflow::DropHead
            || ttl_ms(spec, message).is_some()
                && spec.kind != Kind::Stream
                && queue == self.source(queue);
        if self.history.damaged.contains(&queue) {
            return true;
        }
        if spec.kind == Kind::Stream {
            return spec.is_limited()
                || self.of(queue, id).iter().any(|it| self.subscription(it).is_sole);
        }
        let may_be_purged = self.history.purges.iter().any(|purge| {
            purge.queue == queue
                && message.sent.life <= purge.asked.life
                && purge.answered_tick.is_none_or(|tick| message.sent.tick < tick)
        });
        let may_be_unseen = spec.is_leaky
            && self.history.subscriptions.iter().any(|it| {
                it.queue == Some(queue)
                    && it.no_ack
                    && !it.is_complete
                    && message.sent.life <= it.asked.life
            });
        let is_buried = |grave: usize| {
            self.is_accounted_for(grave, id)
                || !self.plan.queues[grave].stores(message.persistent)
                    && self.has_restarted_since(message)
        };
        was(Outcome::Ack)
            || may_be_purged
            || may_be_unseen
            || may_have_died && spec.grave.is_none_or(is_buried)
    }
}

fn ttl_ms(queue: &Queue, message: &Message) -> Option<u64> {
    [queue.ttl_ms, message.ttl_ms].into_iter().flatten().min()
}
