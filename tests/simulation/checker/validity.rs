//! Each delivery has its grounds, and comes neither early nor late.

use leveret::base::limits::CREDIT_WAIT_MS;

use super::Verdict;
use crate::history::{Answer, Delivery, Outcome, Subscription};
use crate::plan::{Kind, Overflow, Role};

impl Verdict<'_> {
    /// Why the queue should not have had this message.
    pub(super) fn unfounded(&self, queue: usize, delivery: &Delivery) -> Option<&'static str> {
        let (id, source) = (delivery.message, self.source(queue));
        let (message, from) = (&self.history.messages[id], &self.plan.queues[source]);
        // A delayed exchange stores whatever it holds.
        let may_survive = message.delay_ms.is_some()
            || [queue, source]
                .iter()
                .chain(from.graves.iter().filter(|_| from.is_redriven))
                .any(|&it| self.plan.queues[it].stores(message.persistent));
        let was_refused = message.answer == Answer::Nack
            && message.queues.iter().filter(|&&it| self.plan.queues[it].may_refuse()).eq([&source])
            && (from.overflow == Overflow::Reject || delivery.death.is_none());
        let was_purged = self.history.purges.iter().any(|purge| {
            let is_earlier = purge.answered_tick.is_some_and(|tick| tick < delivery.at.tick);
            purge.queue == queue && is_earlier && purge.removed.contains(&id)
        });
        let was_buried =
            |&grave: &usize| self.of(grave, id).iter().any(|it| it.at.life < delivery.at.life);
        let is_risen = from.at_least_once
            && delivery.death.is_none()
            && message.delay_ms.is_none()
            && from.graves.iter().any(was_buried);
        let was_rejected = |it: &&Delivery| it.settled.is_some_and(|it| it.1 == Outcome::Discard);
        let has_cause = match delivery.death.as_deref() {
            None => queue == source,
            Some(_) if queue == source && !from.is_redriven => false,
            Some("rejected") => self.of(source, id).iter().any(was_rejected),
            Some("expired") => self
                .ttl_ms(from, message)
                .is_some_and(|ms| delivery.at.ms_since(message.sent) >= ms),
            Some("maxlen") => from.is_limited(),
            Some("delivery_limit") => from.delivery_limit.is_some(),
            Some(_) => false,
        };
        Some(match () {
            () if !message.queues.contains(&source) => "was not routed there",
            () if message.answer == Answer::Uncommitted => "was never committed",
            () if !self.subscription(delivery).wants(message) => "did not pass the filter",
            () if was_refused => "had been refused",
            () if is_risen => "was ready again after it had been dead-lettered",
            () if was_purged => "came back after a purge or a deletion",
            () if !has_cause => "died for no cause",
            () if delivery.at.life > message.sent.life && !may_survive => {
                "is transient, and survived a restart"
            }
            () => return None,
        })
    }

    pub(super) fn untimely(&self, queue: usize, delivery: &Delivery) -> Option<&'static str> {
        let (message, spec) = (&self.history.messages[delivery.message], &self.plan.queues[queue]);
        if let Some(delay_ms) = message.delay_ms {
            return (delivery.at.ms_since(message.sent) < delay_ms)
                .then_some("came before its delay");
        }
        let ttl_ms = self
            .ttl_ms(spec, message)
            .filter(|_| spec.role == Role::Shared && spec.kind != Kind::Stream)
            .filter(|_| !spec.is_governed && delivery.death.is_none())?;
        let (asked, taken_ms) = (self.subscription(delivery).asked, message.answered.ms);
        // A new message is kept for a consumer that is asking its channel for leave.
        let may_be_spared = || {
            let is_earlier =
                |it: &Subscription| it.asked.life == asked.life && it.asked.tick < asked.tick;
            asked.ms < taken_ms + CREDIT_WAIT_MS
                && self
                    .history
                    .subscriptions
                    .iter()
                    .any(|it| it.queue == Some(queue) && is_earlier(it))
        };
        let is_late = asked.ms > taken_ms + ttl_ms + 1 && !may_be_spared();
        (message.answer == Answer::Ack && is_late).then_some("was delivered after it had expired")
    }
}
