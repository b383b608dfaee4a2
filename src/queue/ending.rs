//! The end of a queue, by a delete, the loss of its last consumer or its owner, or `x-expires`.
//!
//! The queue takes nothing more from that moment, but the catalog removes it only when its dead
//! letters have arrived. Until then it keeps its name and its logs, so a crash loses none of them,
//! and nobody is told that it is gone.

use super::common::Common;
use super::context::Context;
use super::machine::Machine;
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{LaneId, SessionAddr};
use crate::command::{CatalogRequest, Command, DeleteConditions, ToCatalog, ToSession};

/// Begins the end. Messages that expire after `at_ms` are not dead-lettered, but go with the queue.
pub(super) fn begin(at_ms: u64, machine: &mut Machine, common: &mut Common, cx: &mut Context) {
    common.lifecycle.begin_expiring(at_ms);
    if let Machine::Work(work) = machine {
        work.dead_letters_mut().reoffer_all();
    }
    advance(machine, common, cx);
    turn_away_clients(machine, cx);
}

/// Asks the catalog to remove the queue, once no dead letter is left to wait for.
pub(super) fn advance(machine: &mut Machine, common: &mut Common, cx: &mut Context) {
    if let Machine::Work(work) = machine
        && !work.drain(common, cx)
    {
        return;
    }
    common.lifecycle.end();
    cx.outbox.to_catalog(ToCatalog::Request(None, CatalogRequest::RemoveQueue(common.def.id)));
}

/// Applies `x-expires`. A queue stays while it keeps dead letters that no target has taken.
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
        begin(at_ms, machine, common, cx);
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
        begin(cx.now_ms, machine, common, cx);
    }
}

/// Begins the end if the conditions hold, and returns how many messages the queue had.
pub(super) fn delete(
    requester: SessionAddr,
    conditions: DeleteConditions,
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
    begin(cx.now_ms, machine, common, cx);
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
    ErrorKind::PreconditionFailed.because(format_args!(
        "{resource} is stopped until `leveret check --repair` is run: {damage}"
    ))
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
