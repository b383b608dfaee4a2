//! Messages come in order, and to the consumer whose turn it is.

use std::collections::BTreeMap;

use super::run::Run;
use crate::history::Subscription;
use crate::plan::Kind;

/// One channel's messages of one rank reach a consumer in order, except those that come back.
pub(super) fn check_order(run: &Run) {
    let mut last_ids = BTreeMap::new();
    for delivery in &run.history.deliveries {
        let (subscription, id) = (run.subscription(delivery), delivery.message);
        let Some(queue) = subscription.queue else { continue };
        let (message, spec) = (&run.history.messages[id], &run.plan.queues[queue]);
        // A limit that a policy gives is lifted now and then.
        let returns_go_last =
            spec.kind == Kind::Quorum && (spec.delivery_limit.is_none() || spec.has_policy);
        let is_in_place = !delivery.redelivered
            || subscription.is_only_consumer && spec.retry_ms.is_none() && !returns_go_last;
        let flow = (delivery.subscription, message.channel, spec.rank(message.priority));
        if is_in_place
            && message.delay_ms.is_none()
            && delivery.death.is_none()
            && let Some(last) = last_ids.insert(flow, id).filter(|&last| last >= id)
        {
            run.fail(queue, id, &format!("came after message {last}"));
        }
    }
}

/// A stream's reader begins where it asked to, and skips only what it does not want.
pub(super) fn check_offsets(run: &Run) {
    let mut last_offsets = BTreeMap::new();
    for delivery in &run.history.deliveries {
        let own = run.subscription(delivery);
        let (Some(queue), Some(offset)) = (own.queue, delivery.offset) else { continue };
        let last = last_offsets.insert(delivery.subscription, offset);
        let expected = last.map(|it| it + 1).or(own.offset).unwrap_or(offset);
        // What the reader has passed over, as far as others have seen it there.
        let has_missed = || {
            run.deliveries.range((queue, 0)..(queue + 1, 0)).flat_map(|it| it.1).any(|other| {
                let message = &run.history.messages[other.message];
                let since = if message.delay_ms.is_some() { other.at } else { message.sent };
                other.offset.is_some_and(|it| (expected..offset).contains(&it))
                    && (since.incarnation..=other.at.incarnation).contains(&delivery.at.incarnation)
                    && own.wants(message)
            })
        };
        let has_skipped = offset > expected && !run.plan.queues[queue].is_limited();
        if offset < expected || has_skipped && (own.filter.is_none() || has_missed()) {
            run.fail(queue, delivery.message, "is not at the next offset");
        }
    }
}

pub(super) fn check_single_active(run: &Run) {
    for delivery in &run.history.deliveries {
        let own = run.subscription(delivery);
        let is_single = |&queue: &usize| run.plan.queues[queue].single_active && !own.is_get;
        let Some(queue) = own.queue.filter(is_single) else { continue };
        let is_ahead = |other: &Subscription| {
            let until =
                other.cancelled_tick.unwrap_or(u64::MAX).min(run.history.open_until[other.channel]);
            other.queue == own.queue
                && other.granted_tick.is_some_and(|tick| tick < own.asked.tick)
                && delivery.at.tick < until
        };
        if run.history.subscriptions.iter().any(is_ahead) {
            run.fail(queue, delivery.message, "went to a consumer that was not the active one");
        }
    }
}
