//! Nothing that was confirmed is lost.

use super::{Verdict, ttl_ms};
use crate::history::{Answer, Ending, Message, Outcome};
use crate::plan::{Kind, Overflow};

impl Verdict<'_> {
    /// What must hold once every queue has been drained.
    pub fn check_nothing_is_lost(&self) {
        for (id, message) in self.history.messages.iter().enumerate() {
            for &queue in message.queues.iter().filter(|&&queue| self.is_owed(queue, message)) {
                let is_excused = !self.is_kept(queue, message)
                    || self.twins(queue, id).any(|twin| self.is_accounted_for(queue, twin));
                if !is_excused {
                    self.fail(queue, id, "was lost");
                }
            }
        }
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
        let is_buried = |&grave: &usize| {
            self.is_accounted_for(grave, id)
                || !self.plan.queues[grave].stores(message.persistent)
                    && self.has_restarted_since(message)
        };
        was(Outcome::Ack)
            || may_be_purged
            || may_be_unseen
            || may_have_died && spec.graves.iter().all(is_buried)
    }
}
