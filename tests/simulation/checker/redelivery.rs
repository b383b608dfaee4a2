//! A delivery has one owner, and a message comes again only where it may.

use std::collections::BTreeMap;

use super::run::Run;
use crate::history::{Confirm, Delivery, Exit, Outcome};
use crate::plan::Kind;

/// What is wrong with a second delivery of one message.
pub(super) fn why_invalid(
    run: &Run,
    queue: usize,
    first: &Delivery,
    second: &Delivery,
) -> Option<&'static str> {
    let (message, spec) = (&run.history.messages[first.message], &run.plan.queues[queue]);
    let exits = &run.history.exits;
    let (source, has_died) =
        (&run.plan.queues[run.source(queue)], first.death.is_some() || second.death.is_some());
    let may_be_duplicated = (has_died || message.delay_ms.is_some())
        && (run.plan.has_failovers()
            || exits[message.sent.incarnation..second.at.incarnation]
                .iter()
                .any(|&it| it != Exit::Clean));
    if may_be_duplicated || has_died && source.is_redriven {
        return None;
    }
    if spec.kind == Kind::Stream {
        let is_safe =
            message.confirm == Confirm::Ack || first.at.incarnation == second.at.incarnation;
        return (is_safe && first.offset != second.offset).then_some("changed its offset");
    }
    let (is_same_incarnation, open_until) =
        (first.at.incarnation == second.at.incarnation, run.open_until(first));
    let is_later = !is_same_incarnation
        || second.at.tick < run.open_until(second) && !run.subscription(second).no_ack;
    if !second.redelivered && (is_later || !first.redelivered) {
        return Some("was repeated without the flag");
    }
    let settled = first.settled.filter(|(at, _)| at.tick < second.at.tick);
    let Some((at, outcome)) = settled.filter(|_| is_later) else {
        return (is_later && second.at.tick < open_until).then_some("had two owners");
    };
    // The last acks are lost in a crash, and with the node of a queue's only copy.
    let mut losses = run.history.lost_homes.iter().filter(|it| it.0 == queue);
    let has_crashed = !is_same_incarnation && exits[first.at.incarnation] == Exit::Crash
        || losses.any(|it| (first.at.tick..second.at.tick).contains(&it.1));
    let is_final = match outcome {
        Outcome::Ack | Outcome::Discard => first.is_committed || !has_crashed,
        Outcome::Requeue => false,
    };
    let is_early = spec
        .retry_ms(first.is_failure)
        .is_some_and(|ms| is_same_incarnation && second.at.ms < at.ms + ms);
    match () {
        () if at.tick > open_until && !first.is_committed => None,
        () if is_final => Some("came back after it was settled"),
        () => is_early.then_some("was retried early"),
    }
}

pub(super) fn check_duplicates(run: &Run) {
    let mut firsts = BTreeMap::new();
    for (&(queue, id), deliveries) in &run.deliveries {
        let (message, spec) = (&run.history.messages[id], &run.plan.queues[queue]);
        let is_checked = spec.deduplicates && deliveries[0].death.is_none();
        let Some(dedup_id) = message.dedup_id.filter(|_| is_checked) else { continue };
        // The queue has stored the message's deduplication id by the time of its confirm.
        let is_safe = message.confirm == Confirm::Ack
            && spec.stores(message.persistent)
            && message.delay_ms.is_none();
        let incarnations = message.sent.incarnation..=deliveries[0].at.incarnation;
        if let Some((other, was_safe, other_incarnations)) =
            firsts.insert((queue, dedup_id), (id, is_safe, incarnations.clone()))
            && (was_safe && is_safe
                || incarnations == other_incarnations && incarnations.start() == incarnations.end())
        {
            run.fail(queue, id, &format!("is a duplicate of message {other}"));
        }
    }
}

/// However often it dies and is redriven, a message is acknowledged in one place only.
pub(super) fn check_acked_once(run: &Run) {
    for &(queue, id) in run.deliveries.keys() {
        let source = run.source(queue);
        let [dlq] = run.plan.queues[source].dlqs[..] else { continue };
        let is_acked = |it: &&&Delivery| {
            it.settled.is_some_and(|(at, how)| how == Outcome::Ack && at.tick < run.open_until(it))
        };
        let acks =
            run.deliveries_of(source, id).iter().chain(run.deliveries_of(dlq, id)).filter(is_acked);
        let exits = &run.history.exits[run.history.messages[id].sent.incarnation..];
        if acks.count() > 1
            && !run.plan.has_failovers()
            && exits.iter().all(|&it| it == Exit::Clean)
        {
            run.fail(source, id, "was acknowledged twice");
        }
    }
}
