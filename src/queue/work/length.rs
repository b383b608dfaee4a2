//! `x-max-length` and `x-max-length-bytes`, which count ready messages and their bodies.

use super::dead_letters::DeadLetters;
use super::order::LaneOrder;
use crate::message::Batch;
use crate::queue::common::Common;
use crate::queue::context::Context;
use crate::queue::split::Amount;
use crate::store::DeathReason;
use crate::topology::Overflow;

/// How many messages and body bytes a queue is below its limits, or above them if negative.
pub(super) struct Room {
    count: i64,
    body_bytes: i64,
}

/// The first messages of a batch, which either all fit or all do not.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Leading {
    pub count: u64,
    pub fit: bool,
}

impl Room {
    pub(super) fn of(common: &Common, dead_letters: &DeadLetters) -> Self {
        let settings = &common.def.settings;
        let (ready, dead) = (common.lanes.ready(), dead_letters.in_length(settings));
        let below =
            |limit: Option<u64>, used: u64| limit.map_or(i64::MAX, |it| it as i64 - used as i64);
        Self {
            count: below(settings.max_length, ready.count + dead.count),
            body_bytes: below(settings.max_length_bytes, ready.body_bytes + dead.body_bytes),
        }
    }

    /// By how much a queue that drops its head is too long, if it is.
    #[inline]
    pub(super) fn excess(common: &Common, dead_letters: &DeadLetters) -> Option<Amount> {
        let settings = &common.def.settings;
        let is_limited = settings.max_length.is_some() || settings.max_length_bytes.is_some();
        if !is_limited || settings.overflow != Overflow::DropHead {
            return None;
        }
        let (room, over) = (Self::of(common, dead_letters), |room: i64| room.min(0).unsigned_abs());
        let excess = Amount { count: over(room.count), body_bytes: over(room.body_bytes) };
        (excess != Amount::default()).then_some(excess)
    }

    pub(super) fn leading(mut self, batch: &Batch) -> Leading {
        let count = u64::from(batch.count());
        if self.count <= 0 {
            return Leading { count, fit: false };
        }
        if batch.body_bytes() as i64 <= self.body_bytes {
            return Leading { count: count.min(self.count as u64), fit: true };
        }
        let sizes = || batch.messages().map(|message| message.body_bytes as i64);
        match sizes().take_while(|&size| size > self.body_bytes).count() {
            0 => {
                let fitting = sizes().take(self.count as usize).take_while(|size| {
                    self.body_bytes -= size;
                    self.body_bytes >= 0
                });
                Leading { count: fitting.count() as u64, fit: true }
            }
            too_large => Leading { count: too_large as u64, fit: false },
        }
    }
}

/// Dead-letters messages from the head until the queue is within its limits.
#[inline]
pub(super) fn drop_excess(
    order: &LaneOrder,
    dead_letters: &mut DeadLetters,
    common: &mut Common,
    cx: &mut Context,
) {
    while let Some(excess) = Room::excess(common, dead_letters)
        && let Ok(Some(head)) = order.head(common, cx.store)
        && cx.budget.take_step()
    {
        let (lane, start) = (&mut common.lanes[head.lane_index], head.seqs.start);
        let Some(chunk) = cx.store.chunk(lane.key(), start) else { return };
        let end = head.seqs.end.min(start + excess.count.max(1));
        let mut range = lane.take_ready(start, &chunk.take(start..end, usize::MAX));
        // If the bytes are still too many, what else must go is found one message at a time.
        while range.body_bytes < excess.body_bytes
            && range.seqs.end < head.seqs.end.min(chunk.seqs().end)
        {
            let next = range.seqs.end;
            range.absorb(&lane.take_ready(next, &chunk.take(next..next + 1, usize::MAX)));
        }
        dead_letters.dead_letter(range, DeathReason::MaxLength, common, cx);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::tests::batch_of;
    use crate::queue::rig::{Rig, dead_lettering};

    #[test]
    fn messages_fit_until_either_limit_is_reached() {
        let batch = batch_of(&["aa", "bb", "cc"]);
        let leading = |count, body_bytes| Room { count, body_bytes }.leading(&batch);
        assert_eq!(leading(1, 100), Leading { count: 1, fit: true });
        assert_eq!(leading(9, 5), Leading { count: 2, fit: true });
        assert_eq!(leading(9, 1), Leading { count: 3, fit: false });
    }

    #[test]
    fn a_small_message_is_admitted_after_a_large_one_was_refused() {
        let rig = &mut Rig::new(|def| {
            (def.settings.max_length_bytes, def.settings.overflow) = (Some(3), Overflow::Reject);
        });
        assert_eq!(rig.publish("a large b"), [1]);
    }

    #[test]
    fn no_more_of_the_head_is_dropped_than_the_byte_limit_needs() {
        let rig = &mut Rig::new(|def| {
            def.settings.max_length_bytes = Some(4);
            def.settings.dead_lettering = dead_lettering();
        });
        rig.publish("a bb c ddd");
        assert_eq!(rig.take_forwards(), "a bb");
    }
}
