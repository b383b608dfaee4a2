//! Messages that outlive their TTL.
//!
//! As in RabbitMQ, a message expires when it is at the head. It is never delivered late, and its
//! TTL is the one that the queue had when it arrived.

use super::dead_letters::DeadLetters;
use super::order::Head;
use crate::base::least;
use crate::message::BatchMeta;
use crate::queue::common::Common;
use crate::queue::context::Context;
use crate::store::{DeathReason, Stamp};

/// The first moment at which a message counts as expired. The clock shows whole milliseconds, so
/// one is added, in order never to be early.
pub(super) fn expires_ms(queue_ttl_ms: Option<u64>, stamp: Stamp, meta: BatchMeta) -> Option<u64> {
    let ttl_ms = least(queue_ttl_ms, meta.ttl_ms)?;
    Some(stamp.at_ms + ttl_ms + u64::from(ttl_ms > 0))
}

/// Expires the messages that were due by `until_ms`, and sets the timer for the next. Returns false
/// if some are left, as they need a read or another turn.
pub(super) fn expire(
    until_ms: u64,
    dead_letters: &mut DeadLetters,
    common: &mut Common,
    cx: &mut Context,
) -> bool {
    let mut is_done = true;
    for index in 0..common.lanes.len() {
        let lane = &common.lanes[index];
        if lane.ready().is_empty()
            || !lane.ttls().has_any_ttl() && !cx.store.log(lane.key()).has_ttls()
        {
            continue;
        }
        is_done &= loop {
            match common.lanes[index].backdated_head_deadline(cx, expires_ms) {
                Ok(None) => break true,
                Ok(Some(at_ms)) if at_ms > until_ms => {
                    common.timer.wake_at(at_ms.max(cx.now_ms + 1));
                    break true;
                }
                Ok(Some(_))
                    if cx.budget.take_step()
                        && let Some(seqs) = common.lanes[index].ready().first()
                        && expire_first_chunk(
                            Head { lane_index: index, seqs },
                            dead_letters,
                            common,
                            cx,
                        ) => {}
                _ => break false,
            }
        };
    }
    is_done
}

/// Expires the first of these ready messages, as far as they lie in one chunk and so share a deadline.
/// Returns false if that chunk is being read.
pub(super) fn expire_first_chunk(
    Head { lane_index, seqs }: Head,
    dead_letters: &mut DeadLetters,
    common: &mut Common,
    cx: &mut Context,
) -> bool {
    let lane = &mut common.lanes[lane_index];
    let Some(chunk) = cx.store.chunk(lane.key(), seqs.start) else { return false };
    let range = lane.take_ready(seqs.start, &chunk.take(seqs, usize::MAX));
    dead_letters.dead_letter(range, DeathReason::Expired, common, cx);
    true
}

#[cfg(test)]
mod tests {
    use crate::command::Outcome;
    use crate::queue::rig::Rig;

    #[test]
    fn a_message_expires_just_after_its_ttl_and_the_queue_asks_to_be_woken_then() {
        let rig = &mut Rig::new(|def| def.settings.message_ttl_ms = Some(100));
        rig.publish("a");
        rig.advance_to(100);
        assert_eq!((rig.report().ready, rig.deadline_ms()), (1, Some(101)));
        rig.advance_to(101);
        assert_eq!((rig.report().ready, rig.deadline_ms()), (0, None));
    }

    #[test]
    fn a_message_that_has_expired_behind_the_head_is_never_delivered() {
        let rig = &mut Rig::new(|_| {});
        rig.publish("a");
        rig.publish_with("b", |meta| meta.ttl_ms = Some(1));
        rig.advance_to(50);
        assert_eq!(rig.report().ready, 2);
        rig.consume(1, 0);
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "a");
    }

    #[test]
    fn a_downtime_that_is_counted_late_expires_only_what_came_before_it() {
        let rig = &mut Rig::new(|def| def.settings.message_ttl_ms = Some(100));
        rig.publish("a");
        rig.advance_to(10);
        rig.publish("b");
        rig.time_history.note_downtime(10, 5000);
        rig.advance_to(20);
        assert_eq!((rig.report().ready, rig.deadline_ms()), (1, Some(111)));
    }

    #[test]
    fn a_ttl_of_zero_reaches_only_a_consumer_that_is_waiting() {
        let rig = &mut Rig::new(|def| def.settings.message_ttl_ms = Some(0));
        rig.publish("a");
        rig.consume(1, 0);
        rig.publish("b");
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "b");
    }
}
