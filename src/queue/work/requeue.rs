//! Delivered messages that come back. Each takes its old place, at once or after a retry delay,
//! unless it is past the delivery limit. On a quorum queue with no limit, one that a client gives
//! back goes last, as one that always comes back would otherwise hold the others up for ever.

use std::ops::Range;

use super::dead_letters::DeadLetters;
use super::retry::{self, Retries, ReturnKind};
use crate::base::ids::SessionAddr;
use crate::command::SeqRange;
use crate::queue::common::Common;
use crate::queue::context::Context;
use crate::queue::lane::Lane;
use crate::queue::split::ByteSplit;
use crate::store::{Attempts, DeathReason, LogKey, Store};
use crate::topology::QueueKind;

/// Makes messages ready and flags them as redelivered, without counting an attempt against them.
pub(super) fn restore(range: SeqRange, lane: &mut Lane, store: &mut Store) {
    let mut rest = range.seqs.clone();
    while let Some((seqs, attempts)) = take_alike(&mut rest, lane.key(), store) {
        if attempts.is_none() {
            store.set_attempts(lane.key(), seqs, Attempts::default());
        }
    }
    lane.make_ready(range);
}

/// Takes the first messages off `rest` that have the same attempts, and returns them with those.
fn take_alike(
    rest: &mut Range<u64>,
    key: LogKey,
    store: &Store,
) -> Option<(Range<u64>, Option<Attempts>)> {
    (!rest.is_empty()).then(|| {
        let (attempts, end) = store.log(key).attempts().leading(rest.clone());
        (std::mem::replace(&mut rest.start, end)..end, attempts)
    })
}

/// The places other than their lane to which returning messages may go.
pub(super) struct Requeuer<'a> {
    retries: &'a mut Retries,
    dead_letters: &'a mut DeadLetters,
}

impl<'a> Requeuer<'a> {
    pub(super) fn new(retries: &'a mut Retries, dead_letters: &'a mut DeadLetters) -> Self {
        Self { retries, dead_letters }
    }

    /// Takes back messages that are no longer unacknowledged.
    pub(super) fn requeue(
        &mut self,
        range: SeqRange,
        kind: ReturnKind,
        common: &mut Common,
        cx: &mut Context,
    ) {
        let (rule, limit) = (common.def.settings.retry, common.def.settings.delivery_limit);
        let lane = common.lanes.get(range.lane);
        // Attempts are counted only where something depends on them.
        if rule.is_none() && common.def.kind != QueueKind::Quorum {
            return restore(range, lane, cx.store);
        }
        let (key, mut split, mut rest) = (lane.key(), ByteSplit::of(&range), range.seqs);
        while let Some((seqs, before)) = take_alike(&mut rest, key, cx.store) {
            let (part, Attempts { returns, failures }) =
                (split.take(seqs.clone()), before.unwrap_or_default());
            let attempts = Attempts {
                returns: returns.saturating_add(1),
                failures: failures.saturating_add((kind != ReturnKind::Returned).into()),
            };
            if limit.is_some_and(|limit| attempts.returns > limit) {
                self.dead_letters.dead_letter(part, DeathReason::DeliveryLimit, common, cx);
            } else if let Some(rule) = rule.filter(|&rule| retry::applies(rule, kind)) {
                self.retries.add(retry::delay_ms(rule, attempts), part, cx);
            } else if limit.is_none()
                && common.def.kind == QueueKind::Quorum
                && kind != ReturnKind::Lost
            {
                common.lanes.get(part.lane).make_ready_last(part, cx.store);
            } else {
                common.lanes.get(part.lane).make_ready(part);
            }
            // Without a dead-letter exchange, those past the limit have just been settled.
            if before != Some(attempts) && cx.store.log(key).live().overlaps(seqs.clone()) {
                cx.store.set_attempts(key, seqs, attempts);
            }
        }
    }

    /// Takes back all that a session has by the queue's own record, which includes deliveries that
    /// the session never saw. Returns false if the turn ends first.
    pub(super) fn requeue_unacked(
        &mut self,
        session: SessionAddr,
        common: &mut Common,
        cx: &mut Context,
    ) -> bool {
        for index in 0..common.lanes.len() {
            while let lane = &mut common.lanes[index]
                && let Some(range) = lane.unacked().first_of(session, lane.id())
            {
                if !cx.take_step_or_finish() {
                    return false;
                }
                lane.take_unacked(session, &range);
                // A stop of the broker is no fault of the messages.
                match cx.is_stopping {
                    true => restore(range, lane, cx.store),
                    false => self.requeue(range, ReturnKind::Lost, common, cx),
                }
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::{Outcome, QueueRequest, ToQueue};
    use crate::queue::rig::{Rig, SESSION, consumer, dead_lettering};

    fn without_delivery_limit() -> Rig {
        Rig::new(|def| (def.kind, def.settings.delivery_limit) = (QueueKind::Quorum, None))
    }

    #[test]
    fn a_requeued_message_keeps_its_place() {
        let rig = &mut Rig::new(|_| {});
        rig.publish("a b");
        rig.consume(1, 1);
        assert_eq!(rig.settle_deliveries(Outcome::Release { failed: true }), "a");
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "a");
    }

    #[test]
    fn with_no_delivery_limit_a_requeued_message_lets_the_others_pass_but_not_for_ever() {
        let rig = &mut without_delivery_limit();
        rig.publish("a b c d");
        rig.consume(1, 1);
        let release = Outcome::Release { failed: true };
        assert_eq!([release; 2].map(|it| rig.settle_deliveries(it)), ["a", "b"]);
        rig.publish("e");
        assert_eq!([Outcome::Accept; 2].map(|it| rig.settle_deliveries(it)), ["c", "d"]);
        assert_eq!([release; 4].map(|it| rig.settle_deliveries(it)), ["a", "b", "e", "a"]);
    }

    #[test]
    fn with_no_delivery_limit_the_messages_of_a_lost_consumer_keep_their_place() {
        let rig = &mut without_delivery_limit();
        rig.publish("a b c");
        rig.consume(1, 2);
        rig.handle(ToQueue::Request(SESSION, QueueRequest::EndSession(vec![consumer(1).id])));
        rig.take_commands();
        rig.consume(2, 1);
        assert_eq!([Outcome::Accept; 3].map(|it| rig.settle_deliveries(it)), ["a", "b", "c"]);
    }

    #[test]
    fn a_message_that_expires_ahead_of_a_requeued_one_does_not_take_that_with_it() {
        let rig = &mut without_delivery_limit();
        rig.publish("a b");
        rig.publish_with("c", |meta| meta.ttl_ms = Some(1));
        rig.consume(1, 1);
        assert_eq!(rig.settle_deliveries(Outcome::Release { failed: true }), "a");
        rig.advance_to(50);
        assert_eq!([Outcome::Accept; 3].map(|it| rig.settle_deliveries(it)), ["b", "a", ""]);
    }

    #[test]
    fn a_message_dies_when_it_comes_back_more_often_than_the_delivery_limit() {
        let rig = &mut Rig::new(|def| {
            (def.kind, def.settings.delivery_limit) = (QueueKind::Quorum, Some(1));
            def.settings.dead_lettering = dead_lettering();
        });
        rig.publish("a");
        rig.consume(1, 0);
        let deliveries = [(); 3].map(|()| rig.settle_deliveries(Outcome::Release { failed: true }));
        assert_eq!(deliveries, ["a", "a", ""]);
        assert_eq!(rig.take_forwards(), "a");
    }
}
