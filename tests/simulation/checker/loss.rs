//! Nothing that was confirmed is lost.

use super::Verdict;
use crate::history::{Answer, Delivery, Ending, Message, Moment, Outcome, Purge};
use crate::plan::{Kind, Overflow, Role};

impl Verdict<'_> {
    /// What must hold at `now`, once every queue has been drained.
    pub fn check_nothing_is_lost(&self, now: Moment) {
        for (id, message) in self.history.messages.iter().enumerate() {
            for &queue in message.queues.iter().filter(|&&queue| self.is_owed(queue, message)) {
                if self.is_missing(queue, id, now) {
                    self.fail(queue, id, "was lost");
                }
            }
        }
        self.check_relays(now);
    }

    /// A commit that was never answered may have done nothing, or only published. If it has
    /// acknowledged a message, its publishes have arrived.
    fn check_relays(&self, now: Moment) {
        for (&(queue, id), deliveries) in &self.deliveries {
            let (last, message) = (deliveries[deliveries.len() - 1], &self.history.messages[id]);
            let is_acked = |it: &Delivery| it.settled.is_some_and(|it| it.1 == Outcome::Ack);
            let is_taken = is_acked(last)
                && !last.is_committed
                && deliveries.iter().filter(|it| is_acked(it)).count() == 1
                && queue == self.source(queue)
                && message.answer == Answer::Ack
                && self.is_kept(queue, message)
                && !self.may_have_gone(queue, id, now);
            for &relayed in last.relayed.iter().filter(|_| is_taken) {
                let mut queues = self.history.messages[relayed].queues.iter();
                if let Some(&queue) = queues.find(|&&it| self.is_missing(it, relayed, now)) {
                    self.fail(
                        queue,
                        relayed,
                        &format!("was lost, though its commit took message {id}"),
                    );
                }
            }
        }
    }

    fn is_missing(&self, queue: usize, id: usize, now: Moment) -> bool {
        self.is_kept(queue, &self.history.messages[id])
            && !self.twins(queue, id).any(|twin| self.is_accounted_for(queue, twin, now))
    }

    /// The messages that a queue takes for the same as this one. It forgets a transient one's id
    /// at a restart.
    fn twins(&self, queue: usize, id: usize) -> impl Iterator<Item = usize> {
        let messages = &self.history.messages;
        let identity = messages[id].identity.filter(|_| self.plan.queues[queue].deduplicates);
        let candidates = if identity.is_some() { 0..messages.len() } else { id..id + 1 };
        candidates.filter(move |&other| {
            let (own, other) = (&messages[id], &messages[other]);
            let is_remembered = self.plan.queues[queue].stores(other.persistent)
                || other.sent.life == own.sent.life
                || other.delay_ms.is_some();
            other.identity == own.identity && other.queues.contains(&queue) && is_remembered
        })
    }

    fn is_owed(&self, queue: usize, message: &Message) -> bool {
        match message.answer {
            Answer::Ack => true,
            Answer::Unasked => {
                message.sent.tick < self.history.open_until[message.channel]
                    && self.history.endings.get(message.sent.life) != Some(&Ending::Crash)
                    && (message.delay_ms.is_some() || !self.plan.queues[queue].may_refuse())
            }
            _ => false,
        }
    }

    /// Whether no restart was free to drop it.
    fn is_kept(&self, queue: usize, message: &Message) -> bool {
        self.plan.queues[queue].stores(message.persistent) || !self.has_restarted_since(message)
    }

    /// Whether a client has finished with the message, or the queue was free to drop it.
    fn is_accounted_for(&self, queue: usize, id: usize, now: Moment) -> bool {
        let is_acked =
            self.was(queue, id, Outcome::Ack) && self.plan.queues[queue].kind != Kind::Stream;
        is_acked || self.may_have_gone(queue, id, now)
    }

    fn was(&self, queue: usize, id: usize, outcome: Outcome) -> bool {
        self.of(queue, id).iter().any(|it| it.settled.is_some_and(|it| it.1 == outcome))
    }

    /// Whether it may have left the queue in some other way than by an ack.
    fn may_have_gone(&self, queue: usize, id: usize, now: Moment) -> bool {
        let (message, spec) = (&self.history.messages[id], &self.plan.queues[queue]);
        if self.history.damaged.contains(&queue) {
            return true;
        }
        if spec.kind == Kind::Stream {
            return spec.has_max_age
                || self.may_overflow(queue)
                || self.of(queue, id).iter().any(|it| self.subscription(it).is_sole);
        }
        let is_buried =
            |&grave: &usize| self.is_accounted_for(grave, id, now) || !self.is_kept(grave, message);
        self.history.purges.iter().any(|purge| purge.queue == queue && self.may_take(purge, id))
            || self.was_written_without_ack(queue, id)
            || self.may_have_died(queue, id, now) && spec.graves.iter().all(is_buried)
    }

    fn may_have_died(&self, queue: usize, id: usize, now: Moment) -> bool {
        let (message, spec) = (&self.history.messages[id], &self.plan.queues[queue]);
        let may_be_dropped = match spec.overflow {
            Overflow::DropHead => true,
            // Nobody hears of its refusal, so the dead letter must stand for it.
            Overflow::RejectAndDeadLetter => message.delay_ms.is_some() && !spec.graves.is_empty(),
            Overflow::Reject => false,
        };
        // It comes back once for each requeue, and at most once for each consumer that never saw it.
        let returns_max = || {
            let takers = self.history.subscriptions.iter().filter(|it| it.queue == Some(queue));
            self.of(queue, id).len() + takers.filter(|it| !it.is_sole && !it.no_ack).count()
        };
        let ttl_ms = self.ttl_ms(spec, message).filter(|_| queue == self.source(queue));
        self.was(queue, id, Outcome::Discard)
            || spec.delivery_limit.is_some_and(|limit| returns_max() as u64 > limit)
            || may_be_dropped && self.may_overflow(queue)
            || ttl_ms.is_some_and(|ms| now.ms_since(message.sent) >= ms)
    }

    /// Whether more was sent to the queue than its limits let in. A crash can double a delayed
    /// or redriven message.
    fn may_overflow(&self, queue: usize) -> bool {
        let spec = &self.plan.queues[queue];
        let (mut count, mut bytes) = (0, 0);
        for message in self.history.messages.iter().filter(|it| it.queues.contains(&queue)) {
            let may_repeat = message.delay_ms.is_some() || spec.is_redriven;
            let copies = if may_repeat { 1 + self.history.endings.len() as u64 } else { 1 };
            (count, bytes) = (count + copies, bytes + copies * (4 + message.padding_bytes as u64));
            if spec.max_length.is_some_and(|max| count > max)
                || spec.max_bytes.is_some_and(|max| bytes > max)
            {
                return true;
            }
        }
        false
    }

    /// A purge or a deletion takes no dead letter, except one that a full target has refused.
    fn may_take(&self, purge: &Purge, id: usize) -> bool {
        let (message, spec) = (&self.history.messages[id], &self.plan.queues[purge.queue]);
        if spec.role == Role::Private {
            return purge.removed.contains(&id) || purge.held.contains(&id);
        }
        let is_dead = |delivery: &&Delivery| {
            let mut endings =
                self.history.endings.iter().take(purge.asked.life).skip(delivery.at.life);
            delivery.settled.is_some_and(|(at, how)| {
                how == Outcome::Discard && at.tick < self.open_until(delivery)
            }) && endings.all(|&ending| ending != Ending::Crash)
        };
        let may_be_two = spec.is_redriven || message.delay_ms.is_some();
        message.sent.life <= purge.asked.life
            && purge.answered_tick.is_none_or(|tick| message.sent.tick < tick)
            && (spec.at_least_once || may_be_two || !self.of(purge.queue, id).iter().any(is_dead))
    }

    fn was_written_without_ack(&self, queue: usize, id: usize) -> bool {
        let subscriptions = &self.history.subscriptions;
        self.history.written.range((id, None)..(id + 1, None)).any(|&(_, consumer)| {
            let mut takers = match consumer {
                Some(index) => subscriptions[index..=index].iter(),
                None => subscriptions.iter(),
            };
            takers.any(|it| it.queue == Some(queue) && it.no_ack && it.is_get == consumer.is_none())
        })
    }
}
