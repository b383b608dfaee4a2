//! Taking published messages into a work queue, by the rule of `x-overflow`.

use super::dead_letters::DeadLetters;
use super::dispatch::{Dispatcher, Trigger};
use super::length::{Leading, Room};
use crate::command::Offer;
use crate::message::Batch;
use crate::queue::common::Common;
use crate::queue::context::Context;
use crate::queue::incoming::IncomingBatch;
use crate::store::DeathReason;
use crate::topology::Overflow;

/// `index` is that of the batch's first message. Each part that fits is dispatched at once, which
/// may make room for the next.
pub(super) fn admit(
    mut batch: Batch,
    mut index: u64,
    incoming: &mut IncomingBatch,
    dispatcher: &mut Dispatcher,
    dead_letters: &mut DeadLetters,
    common: &mut Common,
    cx: &mut Context,
) {
    if common.def.settings.max_priority > 0
        && !common.lanes.admits(common.lanes.id_for(&common.def, batch.meta), &common.def, cx)
    {
        return incoming.refused.insert(index..index + u64::from(batch.count()));
    }
    let overflow = match incoming.offer {
        Offer::Redrive | Offer::Tentative => Overflow::Reject,
        Offer::Publish | Offer::Commit | Offer::Kept | Offer::AtLeastOnce => {
            common.def.settings.overflow
        }
    };
    if overflow == Overflow::DropHead {
        append_ready(batch, incoming, dispatcher, common, cx);
        return dispatcher.dispatch(Trigger::Arrival, dead_letters, common, cx);
    }
    // Acknowledgements that came just before may have made room.
    dispatcher.dispatch(Trigger::Other, dead_letters, common, cx);
    let must_dead_letter =
        overflow == Overflow::RejectAndDeadLetter && common.def.settings.dead_lettering.is_some();
    while batch.count() > 0 {
        let Leading { count, fit } = Room::of(common, dead_letters).leading(&batch);
        let part = batch.split_to(count, usize::MAX);
        if fit {
            append_ready(part, incoming, dispatcher, common, cx);
            dispatcher.dispatch(Trigger::Arrival, dead_letters, common, cx);
        } else if must_dead_letter {
            let range = common.lanes.append(&common.def, part, incoming, cx);
            dead_letters.dead_letter(range, DeathReason::MaxLength, common, cx);
        }
        // A sender that would offer a refused message again must not have it dead-lettered twice.
        let is_taken = fit || must_dead_letter && !incoming.offer.is_final();
        if !is_taken {
            incoming.refused.insert(index..index + count);
        }
        index += count;
    }
}

#[inline]
fn append_ready(
    batch: Batch,
    incoming: &mut IncomingBatch,
    dispatcher: &Dispatcher,
    common: &mut Common,
    cx: &mut Context,
) {
    if common.lanes.stores(batch.meta) && !dispatcher.consumers().set().is_empty() {
        let lane = common.lanes.open(common.lanes.id_for(&common.def, batch.meta), cx.store);
        if lane.ready().is_empty() {
            cx.store.expect_delivery(lane.key(), batch.count());
        }
    }
    let range = common.lanes.append(&common.def, batch, incoming, cx);
    common.lanes.get(range.lane).make_ready(range);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::rig::{Rig, dead_lettering};

    #[test]
    fn what_a_consumer_takes_makes_room_and_the_rest_is_refused_and_dead_lettered() {
        let rig = &mut Rig::new(|def| {
            def.settings.max_length = Some(1);
            def.settings.overflow = Overflow::RejectAndDeadLetter;
            def.settings.dead_lettering = dead_lettering();
        });
        rig.consume(1, 1);
        assert_eq!(rig.publish("a b c d"), [2, 3]);
        assert_eq!(rig.take_forwards(), "c d");
    }
}
