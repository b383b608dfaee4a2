//! The end of a queue, by a delete, the loss of its last consumer or its owner, or `x-expires`.
//!
//! The queue takes nothing more from that moment. One without dead letters has the catalog remove
//! it. One with dead letters has itself **retired**, which takes its name and bindings, and is
//! removed when they have arrived, even if a restart comes between.
//!
//! Whoever ended the queue is answered when the dead letters have arrived, and can then delete
//! their exchange. Only a full disk or vhost, or a stop of the broker, brings the answer sooner.

use super::common::Common;
use super::context::Context;
use super::drain::Drain;
use super::incoming::IncomingBatch;
use super::machine::Machine;
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{LaneId, SessionAddr};
use crate::base::limits::TICK_MS;
use crate::command::{Author, Command, DeleteConditions, ToCatalog, ToSession, ToShard};
use crate::message::Batch;

/// Begins the end. Messages that expire after `at_ms` are not dead-lettered, but go with the queue.
fn begin(at_ms: u64, author: Author, machine: &mut Machine, common: &mut Common, cx: &mut Context) {
    common.lifecycle.begin_expiring(at_ms, cx.now_ms);
    common.lifecycle.drain().expect("the end has begun").author = author;
    if let Machine::Work(work) = machine {
        work.dead_letters_mut().reoffer_all();
    }
    advance(machine, common, cx);
    turn_away_clients(machine, cx);
}

/// Sends dead letters on, and asks the catalog to remove the queue once none is left to wait for.
pub(super) fn advance(machine: &mut Machine, common: &mut Common, cx: &mut Context) {
    if cx.is_stopping && common.def.is_retired() && common.def.is_stored() {
        // The next start goes on with all that it still finds.
        if machine.has_transient_outgoing() {
            machine.forward(common, cx);
        }
        stop_being_awaited(common, cx);
        return;
    }
    if common.def.is_retired()
        && common.def.is_stored()
        && let Some(lane) = common.lanes.damaged(cx.store)
    {
        // It keeps its dead letters, so that a repair can save the sound ones.
        if stop_being_awaited(common, cx) {
            tracing::error!("{:?}", damage_error(lane, common, cx).reason);
        }
        return;
    }
    if let Machine::Work(work) = machine
        && !work.drain(common, cx)
    {
        // A restart could not tell which messages had overflowed, as it drops the transient messages.
        if work.has_excess_to_dead_letter(common) && !cx.is_stopping {
            return common.timer.wake_at(cx.now_ms + TICK_MS);
        }
        return await_dead_letters(common, cx);
    }
    let author = common.lifecycle.drain().and_then(|drain| drain.author.take());
    common.lifecycle.end();
    cx.outbox.to_catalog(ToCatalog::QueueDrained(common.def.id, author));
}

/// Has the queue retired, and lets its clients go if a lack of room keeps its dead letters from moving.
fn await_dead_letters(common: &mut Common, cx: &mut Context) {
    let drain = common.lifecycle.drain().expect("the end has begun");
    let is_stuck = cx.is_storage_full() && drain.is_stalled(cx.now_ms);
    // After a crash, a retired queue drops each message that the journal does not know as dead.
    let deaths = common.def.is_stored().then(|| drain.deaths(|| cx.store.request_sync())).flatten();
    if deaths.is_some_and(|point| !cx.store.is_synced(point)) {
        common.timer.poll_disk(cx);
    } else if let Some(at_ms) = drain.ask_retirement() {
        let author = drain.author.take();
        cx.outbox.to_catalog(ToCatalog::RetireQueue { id: common.def.id, at_ms, author });
    }
    if is_stuck && common.def.is_retired() {
        stop_being_awaited(common, cx);
    } else if !drain.is_unawaited() {
        common.timer.wake_at(cx.now_ms + TICK_MS);
    }
}

/// Returns whether the queue had been awaited until now.
fn stop_being_awaited(common: &mut Common, cx: &mut Context) -> bool {
    let was_awaited = common.lifecycle.drain().is_some_and(Drain::stop_being_awaited);
    if was_awaited {
        release_owner(common, cx);
    }
    was_awaited
}

/// Ends a queue whose owner has gone.
pub(super) fn close(machine: &mut Machine, common: &mut Common, cx: &mut Context) {
    if !common.lifecycle.is_ending() {
        begin(cx.now_ms, None, machine, common, cx);
    } else if common.lifecycle.drain().is_some_and(|drain| drain.is_unawaited()) {
        release_owner(common, cx);
    }
}

fn release_owner(common: &Common, cx: &mut Context) {
    if let Some(owner) = common.def.owner {
        cx.outbox
            .send(owner.shard, Command::Shard(ToShard::ExclusiveStalled(owner, common.def.id)));
    }
}

/// Drops a batch that was routed before the catalog had heard of the end. It goes with the queue,
/// so it is confirmed only when no crash can bring the queue back without it.
pub(super) fn drop_batch(batch: &Batch, incoming: &mut IncomingBatch, common: &mut Common) {
    incoming.note_queue_gone(batch);
    if incoming.refused.is_empty() && common.lanes.stores(batch.meta) && !common.def.is_retired() {
        let drain = common.lifecycle.drain().expect("the end has begun");
        drain.hold_confirm(incoming.confirm_later(0));
    }
}

/// Confirms those batches, as the catalog has retired or removed the queue.
pub(super) fn confirm_dropped(common: &mut Common, cx: &mut Context) {
    if let Some(drain) = common.lifecycle.drain() {
        drain.release_confirms(cx.late_confirms);
    }
}

/// Applies `x-expires`. A queue stays while it keeps dead letters that no target has taken.
///
/// No client awaits this end, and one can tell it only by the name's being gone. So the queue also
/// stays until its other dead letters have arrived, unless the disk or its vhost is full.
#[inline]
pub(super) fn begin_if_unused(machine: &mut Machine, common: &mut Common, cx: &mut Context) {
    let (Some(period_ms), Machine::Work(work)) = (common.def.settings.expires_ms, &mut *machine)
    else {
        return;
    };
    if !common.lifecycle.is_open() || !work.consumers().set().is_empty() {
        return;
    }
    let at_ms = common.lifecycle.unused_at_ms(period_ms);
    if at_ms > cx.now_ms {
        common.timer.wake_at(at_ms);
    } else if work.dead_letter_overdue(at_ms, common, cx) && work.dead_letters().kept().count == 0 {
        let outgoing = work.dead_letters().outgoing();
        match cx.is_storage_full()
            || outgoing.finished_count() >= common.lifecycle.note_unused(outgoing.added_count())
        {
            true => begin(at_ms, None, machine, common, cx),
            false => common.timer.wake_at(cx.now_ms + TICK_MS),
        }
    }
}

/// Applies `auto-delete`, and starts the period of `x-expires`.
pub(super) fn note_last_consumer_left(
    machine: &mut Machine,
    common: &mut Common,
    cx: &mut Context,
) {
    common.lifecycle.note_use(cx.now_ms);
    // Consumers that a stop of the broker disconnects have not finished with the queue.
    if common.def.auto_delete && !cx.is_stopping {
        begin(cx.now_ms, None, machine, common, cx);
    }
}

/// Begins the end if the conditions hold, and returns how many messages the queue had.
pub(super) fn delete(
    requester: SessionAddr,
    conditions: DeleteConditions,
    author: Author,
    machine: &mut Machine,
    common: &mut Common,
    cx: &mut Context,
) -> Result<u64, Error> {
    let messages = machine.length(common, cx.store);
    let refuse = |why| {
        Err(ErrorKind::PreconditionFailed.because(format_args!("{} {why}", common.def.resource())))
    };
    if conditions.if_empty && messages + machine.refused_outgoing_count() > 0 {
        return refuse("not empty");
    }
    if conditions.if_unused && machine.consumer_count() > 0 {
        return refuse("in use");
    }
    // The other cancellations may be paced. The requester's go at once, so that its consumer tags
    // are free by the time that it has its `delete-ok`.
    for consumer in machine.remove_consumers(|it| it.session == requester) {
        cx.outbox.to_session(requester, ToSession::Cancelled(consumer.id));
    }
    begin(cx.now_ms, author, machine, common, cx);
    Ok(messages)
}

/// Stops a queue that cannot read one of its lanes.
pub(super) fn stop_damaged(
    lane: LaneId,
    machine: &mut Machine,
    common: &mut Common,
    cx: &mut Context,
) {
    common.lifecycle.mark_damaged(lane);
    tracing::error!("{:?}", damage_error(lane, common, cx).reason);
    turn_away_clients(machine, cx);
}

/// What clients are told of a queue with a damaged lane.
pub(super) fn damage_error(lane: LaneId, common: &Common, cx: &Context) -> Error {
    let key = common.lanes.find(lane).expect("a lane stays").key();
    let (resource, damage) = (common.def.resource(), cx.store.damage(key).expect("damage stays"));
    let cure = match common.def.is_replicated() {
        true => "a node with a sound copy leads it",
        false => "`leveret check --repair` is run",
    };
    ErrorKind::PreconditionFailed
        .because(format_args!("{resource} is stopped until {cure}: {damage}"))
}

/// Cancels all consumers, and refuses the messages whose publishers still wait for an answer.
pub(super) fn turn_away_clients(machine: &mut Machine, cx: &mut Context) {
    cx.outbox.send_paced(machine.remove_consumers(|_| true).into_iter().map(|it| {
        (it.session.connection.shard, Command::Session(it.session, ToSession::Cancelled(it.id)))
    }));
    if let Machine::Delay(buffer) = machine {
        buffer.refuse_unconfirmed(cx);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use crate::base::limits::DRAIN_STALL_MS;
    use crate::command::{
        DeleteConditions, Offer, Outcome, QueueReply, QueueRequest, ToCatalog, ToQueue, ToSession,
    };
    use crate::queue::IncomingBatch;
    use crate::queue::rig::{Rig, SESSION, dead_lettering, with_ids};
    use crate::topology::QueueDef;

    /// A durable queue that is being deleted, and has one dead letter.
    fn ending() -> Rig {
        let mut rig =
            Rig::new(|def| (def.durable, def.settings.dead_lettering) = (true, dead_lettering()));
        rig.publish_with("a", |meta| meta.persistent = true);
        rig.consume(1, 0);
        rig.settle_deliveries(Outcome::Reject);
        rig.handle(ToQueue::Request(
            SESSION,
            QueueRequest::Delete(DeleteConditions::default(), None),
        ));
        rig
    }

    fn asks_to_be_retired(rig: &mut Rig) -> bool {
        let commands = rig.with(|_, cx| cx.outbox.take_for_catalog()).unwrap_or_default();
        commands.iter().any(|it| matches!(it, ToCatalog::RetireQueue { .. }))
    }

    /// Returns how many confirms that releases.
    fn retire(rig: &mut Rig) -> usize {
        rig.with(|queue, cx| {
            let def = QueueDef { retired_ms: Some(0), ..(*queue.common.def).clone() };
            queue.redefine(Arc::new(def), cx.now_ms);
            queue.advance(cx);
            cx.late_confirms.len()
        })
    }

    #[test]
    fn a_queue_is_retired_only_when_its_deaths_are_on_disk() {
        let rig = &mut ending();
        assert!(!asks_to_be_retired(rig));
        rig.sync();
        rig.advance_to(1);
        assert!(asks_to_be_retired(rig));
    }

    #[test]
    fn a_persistent_publish_to_an_ending_queue_is_confirmed_only_once_it_is_retired() {
        let (rig, mut batch) = (&mut ending(), with_ids("b"));
        batch.meta.persistent = true;
        rig.with(|queue, cx| {
            let charge = cx.store.charge(&batch);
            let mut incoming = IncomingBatch::new(&charge, Offer::Publish, 0);
            queue.enqueue(&batch, &mut incoming, cx);
            assert_eq!((incoming.unconfirmed, cx.late_confirms.len()), (1, 0));
        });
        assert_eq!(retire(rig), 1);
    }

    #[test]
    fn an_unused_queue_keeps_its_name_until_its_dead_letters_have_arrived() {
        let rig = &mut Rig::new(|def| {
            (def.settings.dead_lettering, def.settings.expires_ms) = (dead_lettering(), Some(10));
            def.settings.message_ttl_ms = Some(1);
        });
        rig.publish("a");
        rig.advance_to(100);
        assert!(!asks_to_be_retired(rig));
        assert_eq!(rig.take_forwards(), "a");
        assert!(rig.with(|queue, _| queue.common.lifecycle.is_gone()));
    }

    #[test]
    fn an_ending_queue_refuses_a_commit() {
        let (rig, batch) = (&mut ending(), with_ids("b"));
        rig.with(|queue, cx| {
            let charge = cx.store.charge(&batch);
            let mut incoming = IncomingBatch::new(&charge, Offer::Commit, 0);
            queue.enqueue(&batch, &mut incoming, cx);
            assert!(!incoming.refused.is_empty());
        });
    }

    #[test]
    fn only_a_full_disk_answers_a_delete_before_the_dead_letters_have_arrived() {
        let rig = &mut ending();
        let is_answered = |rig: &mut Rig| {
            let is_answer = |it| matches!(it, ToSession::QueueReply(QueueReply::Deleted(Ok(_))));
            rig.take_commands().into_iter().any(is_answer)
        };
        retire(rig);
        rig.advance_to(DRAIN_STALL_MS);
        assert!(!is_answered(rig));
        rig.with(|queue, cx| {
            cx.is_disk_full = true;
            queue.advance(cx);
        });
        assert!(is_answered(rig));
    }
}
