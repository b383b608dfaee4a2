//! Nothing that was confirmed is lost.

use super::run::Run;
use crate::history::{Confirm, Delivery, Exit, Message, Outcome, Purge, Subscription, Timestamp};
use crate::plan::{Kind, Overflow, Role};

/// What must hold at `now`, once every queue has been drained.
pub fn check_nothing_is_lost(run: &Run, now: Timestamp) {
    for (id, message) in run.history.messages.iter().enumerate() {
        for &queue in message.queues.iter().filter(|&&queue| must_arrive(run, queue, message)) {
            if is_missing(run, queue, id, now) {
                run.fail(queue, id, "was lost");
            }
        }
    }
    check_relays(run, now);
}

/// A commit that was never answered may have done nothing, or only published. If it has
/// acknowledged a message, its publishes have arrived.
fn check_relays(run: &Run, now: Timestamp) {
    for (&(queue, id), deliveries) in &run.deliveries {
        let (last, message) = (deliveries[deliveries.len() - 1], &run.history.messages[id]);
        let is_acked = |it: &Delivery| it.settled.is_some_and(|it| it.1 == Outcome::Ack);
        let is_taken = is_acked(last)
            && !last.is_committed
            && deliveries.iter().filter(|it| is_acked(it)).count() == 1
            && queue == run.source(queue)
            && message.confirm == Confirm::Ack
            && must_survive(run, queue, message)
            && !may_have_gone(run, queue, id, now);
        for &relayed in last.relayed.iter().filter(|_| is_taken) {
            let mut queues = run.history.messages[relayed].queues.iter();
            if let Some(&queue) = queues.find(|&&it| is_missing(run, it, relayed, now)) {
                run.fail(queue, relayed, &format!("was lost, though its commit took message {id}"));
            }
        }
    }
}

fn is_missing(run: &Run, queue: usize, id: usize, now: Timestamp) -> bool {
    must_survive(run, queue, &run.history.messages[id])
        && !duplicates(run, queue, id).any(|duplicate| is_accounted_for(run, queue, duplicate, now))
}

/// The messages that a queue takes for the same as this one. It forgets a transient one's id
/// at a restart.
fn duplicates(run: &Run, queue: usize, id: usize) -> impl Iterator<Item = usize> {
    let messages = &run.history.messages;
    let dedup_id = messages[id].dedup_id.filter(|_| run.plan.queues[queue].deduplicates);
    let candidates = if dedup_id.is_some() { 0..messages.len() } else { id..id + 1 };
    candidates.filter(move |&other| {
        let (own, other) = (&messages[id], &messages[other]);
        let is_remembered = run.plan.queues[queue].stores(other.persistent)
            || other.sent.incarnation == own.sent.incarnation
            || other.delay_ms.is_some();
        other.dedup_id == own.dedup_id && other.queues.contains(&queue) && is_remembered
    })
}

fn must_arrive(run: &Run, queue: usize, message: &Message) -> bool {
    match message.confirm {
        Confirm::Ack => true,
        Confirm::NotRequested => {
            message.sent.tick < run.history.open_until[message.channel]
                && run.history.exits.get(message.sent.incarnation) != Some(&Exit::Crash)
                && (message.delay_ms.is_some() || !run.plan.queues[queue].may_refuse())
                // A queue refuses while its one node is down, or it has long had no leader.
                && !(run.plan.queues[queue].has_one_copy && run.plan.may_be_unavailable())
                && !(run.history.has_lacked_leader && run.plan.may_be_unavailable())
        }
        _ => false,
    }
}

/// Whether no restart was allowed to drop the message.
fn must_survive(run: &Run, queue: usize, message: &Message) -> bool {
    run.plan.queues[queue].stores(message.persistent) || !run.has_restarted_since(message)
}

/// Whether a client has finished with the message, or the queue was free to drop it.
fn is_accounted_for(run: &Run, queue: usize, id: usize, now: Timestamp) -> bool {
    let is_acked =
        was_settled(run, queue, id, Outcome::Ack) && run.plan.queues[queue].kind != Kind::Stream;
    is_acked || may_have_gone(run, queue, id, now)
}

fn was_settled(run: &Run, queue: usize, id: usize, outcome: Outcome) -> bool {
    run.deliveries_of(queue, id).iter().any(|it| it.settled.is_some_and(|it| it.1 == outcome))
}

/// Whether the message may have left the queue in some other way than by an ack.
fn may_have_gone(run: &Run, queue: usize, id: usize, now: Timestamp) -> bool {
    let (message, spec) = (&run.history.messages[id], &run.plan.queues[queue]);
    if run.history.damaged.contains(&queue) {
        return true;
    }
    if spec.kind == Kind::Stream {
        return spec.has_max_age
            || may_overflow(run, queue)
            || run.deliveries_of(queue, id).iter().any(|it| run.subscription(it).is_only_consumer);
    }
    let is_in_dlq =
        |&dlq: &usize| is_accounted_for(run, dlq, id, now) || !must_survive(run, dlq, message);
    run.history.purges.iter().any(|purge| purge.queue == queue && may_take(run, purge, id))
        || was_written_without_ack(run, queue, id)
        || may_have_died(run, queue, id, now) && spec.dlqs.iter().all(is_in_dlq)
}

fn may_have_died(run: &Run, queue: usize, id: usize, now: Timestamp) -> bool {
    let (message, spec) = (&run.history.messages[id], &run.plan.queues[queue]);
    let may_be_dropped = match spec.overflow {
        Overflow::DropHead => true,
        // Nobody hears of its refusal, so the dead letter must stand for it.
        Overflow::RejectAndDeadLetter => message.delay_ms.is_some() && !spec.dlqs.is_empty(),
        Overflow::Reject => false,
    };
    // A message comes back once for each requeue, and at most once for each consumer that never saw
    // it. Nobody knows whether a no-ack consumer has seen it whose node is gone.
    let may_return = |it: &Subscription| {
        !it.no_ack || run.history.loss_ticks.iter().any(|&tick| it.asked.tick < tick)
    };
    let returns_max = || {
        let consumers = run.history.subscriptions.iter().filter(|it| it.queue == Some(queue));
        run.deliveries_of(queue, id).len()
            + consumers.filter(|it| !it.is_only_consumer && may_return(it)).count()
    };
    let ttl_ms = run.ttl_ms(spec, message).filter(|_| queue == run.source(queue));
    was_settled(run, queue, id, Outcome::Discard)
        || spec.delivery_limit.is_some_and(|limit| returns_max() as u64 > limit)
        || may_be_dropped && may_overflow(run, queue)
        || ttl_ms.is_some_and(|ms| now.ms_since(message.sent) >= ms)
}

/// A stream's limit also counts a message's frames, properties and record, which take no more.
const STORED_FRAMING_BYTES_MAX: u64 = 384;

/// Whether more was sent to the queue than its limits let in. A crash can double a delayed
/// or redriven message.
fn may_overflow(run: &Run, queue: usize) -> bool {
    let spec = &run.plan.queues[queue];
    let (mut count, mut bytes) = (0, 0);
    for message in run.history.messages.iter().filter(|it| it.queues.contains(&queue)) {
        let may_repeat = message.delay_ms.is_some() || spec.is_redriven;
        let repeats = run.history.exits.len() + run.history.lost_processes;
        let copies = if may_repeat { 1 + repeats as u64 } else { 1 };
        let framing_bytes = if spec.kind == Kind::Stream { STORED_FRAMING_BYTES_MAX } else { 0 };
        let message_bytes = framing_bytes + 4 + message.padding_bytes as u64;
        (count, bytes) = (count + copies, bytes + copies * message_bytes);
        if spec.max_length.is_some_and(|max| count > max)
            || spec.max_bytes.is_some_and(|max| bytes > max)
        {
            return true;
        }
    }
    false
}

/// A purge or a deletion takes no dead letter, except one that a full target has refused.
fn may_take(run: &Run, purge: &Purge, id: usize) -> bool {
    let (message, spec) = (&run.history.messages[id], &run.plan.queues[purge.queue]);
    if spec.role == Role::Private {
        return purge.removed.contains(&id) || purge.unacked.contains(&id);
    }
    let is_dead = |delivery: &&Delivery| {
        let mut exits =
            run.history.exits.iter().take(purge.asked.incarnation).skip(delivery.at.incarnation);
        delivery
            .settled
            .is_some_and(|(at, how)| how == Outcome::Discard && at.tick < run.open_until(delivery))
            && exits.all(|&exit| exit != Exit::Crash)
    };
    let may_be_duplicated = spec.is_redriven || message.delay_ms.is_some();
    message.sent.incarnation <= purge.asked.incarnation
        && purge.answered_tick.is_none_or(|tick| message.sent.tick < tick)
        && (spec.at_least_once
            || may_be_duplicated
            || !run.deliveries_of(purge.queue, id).iter().any(is_dead))
}

fn was_written_without_ack(run: &Run, queue: usize, id: usize) -> bool {
    let subscriptions = &run.history.subscriptions;
    run.history.written.range((id, None)..(id + 1, None)).any(|&(_, consumer)| {
        let mut consumers = match consumer {
            Some(index) => subscriptions[index..=index].iter(),
            None => subscriptions.iter(),
        };
        consumers.any(|it| it.queue == Some(queue) && it.no_ack && it.is_get == consumer.is_none())
    })
}
