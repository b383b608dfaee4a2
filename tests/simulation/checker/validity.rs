//! Each delivery is one that should happen, and comes neither early nor late.

use leveret::base::limits::CREDIT_WAIT_MS;

use super::run::Run;
use crate::history::{Confirm, Delivery, Outcome, Subscription};
use crate::plan::{Kind, Overflow, Role};

/// Why the queue should not have had this message.
pub(super) fn why_invalid(run: &Run, queue: usize, delivery: &Delivery) -> Option<&'static str> {
    let (id, source) = (delivery.message, run.source(queue));
    let (message, from) = (&run.history.messages[id], &run.plan.queues[source]);
    // A delayed exchange stores whatever it holds.
    let may_survive = message.delay_ms.is_some()
        || [queue, source]
            .iter()
            .chain(from.dlqs.iter().filter(|_| from.is_redriven))
            .any(|&it| run.plan.queues[it].stores(message.persistent));
    let was_refused = message.confirm == Confirm::Nack
        && !run.plan.may_be_unavailable()
        && message.queues.iter().filter(|&&it| run.plan.queues[it].may_refuse()).eq([&source])
        && (from.overflow == Overflow::Reject || delivery.death.is_none());
    let was_purged = run.history.purges.iter().any(|purge| {
        let is_earlier = purge.answered_tick.is_some_and(|tick| tick < delivery.at.tick);
        purge.queue == queue && is_earlier && purge.removed.contains(&id)
    });
    let was_dead_lettered = |&dlq: &usize| {
        run.deliveries_of(dlq, id).iter().any(|it| it.at.incarnation < delivery.at.incarnation)
    };
    let is_back_from_dlq = from.at_least_once
        && delivery.death.is_none()
        && message.delay_ms.is_none()
        && from.dlqs.iter().any(was_dead_lettered);
    let was_rejected = |it: &&Delivery| it.settled.is_some_and(|it| it.1 == Outcome::Discard);
    let has_cause = match delivery.death.as_deref() {
        None => queue == source,
        Some(_) if queue == source && !from.is_redriven => false,
        Some("rejected") => run.deliveries_of(source, id).iter().any(was_rejected),
        Some("expired") => {
            run.ttl_ms(from, message).is_some_and(|ms| delivery.at.ms_since(message.sent) >= ms)
        }
        Some("maxlen") => from.is_limited(),
        Some("delivery_limit") => from.delivery_limit.is_some(),
        Some(_) => false,
    };
    Some(match () {
        () if !message.queues.contains(&source) => "was not routed there",
        () if message.confirm == Confirm::Uncommitted => "was never committed",
        () if !run.subscription(delivery).wants(message) => "did not pass the filter",
        () if was_refused => "had been refused",
        () if is_back_from_dlq => "was ready again after it had been dead-lettered",
        () if was_purged => "came back after a purge or a deletion",
        () if !has_cause => "died for no cause",
        () if delivery.at.incarnation > message.sent.incarnation && !may_survive => {
            "is transient, and survived a restart"
        }
        () => return None,
    })
}

pub(super) fn why_mistimed(run: &Run, queue: usize, delivery: &Delivery) -> Option<&'static str> {
    let (message, spec) = (&run.history.messages[delivery.message], &run.plan.queues[queue]);
    if let Some(delay_ms) = message.delay_ms {
        return (delivery.at.ms_since(message.sent) < delay_ms).then_some("came before its delay");
    }
    let ttl_ms = run
        .ttl_ms(spec, message)
        .filter(|_| spec.role == Role::Shared && spec.kind != Kind::Stream)
        .filter(|_| !spec.has_policy && delivery.death.is_none())?;
    let (asked, taken_ms) = (run.subscription(delivery).asked, message.answered.ms);
    // A new message is spared its TTL while its queue waits for a channel to grant credit.
    let may_be_spared = || {
        let is_earlier = |it: &Subscription| {
            it.asked.incarnation == asked.incarnation && it.asked.tick < asked.tick
        };
        asked.ms < taken_ms + CREDIT_WAIT_MS
            && run.history.subscriptions.iter().any(|it| it.queue == Some(queue) && is_earlier(it))
    };
    let is_late = asked.ms > taken_ms + ttl_ms + 1 && !may_be_spared();
    (message.confirm == Confirm::Ack && is_late).then_some("was delivered after it had expired")
}
