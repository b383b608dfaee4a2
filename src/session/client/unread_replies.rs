//! Direct replies that a requester has yet to read.
//!
//! They pass no queue, so they can neither spill nor wait there. A shard keeps them up to a budget.
//! Past that, a replier gets its window back only when its requester has caught up, and a requester
//! that does not read is closed.

use crate::base::error::{Error, ErrorKind};
use crate::base::limits::{CLIENT_FREE_BYTES, KIB, STALL_MS, TICK_MS};
use crate::command::Publisher;
use crate::session::Context;

#[derive(Default)]
pub struct UnreadReplies {
    bytes: usize,
    /// The parts of repliers' windows that have not been given back.
    withheld: Vec<(Publisher, usize)>,
    stalled_ms: u64,
}

impl UnreadReplies {
    /// Counts a reply that has joined the output, and took `window_bytes` of its replier's window.
    pub fn add(&mut self, replier: Publisher, window_bytes: usize, cx: &mut Context) {
        self.bytes += window_bytes;
        cx.gauges.direct_reply_bytes += window_bytes;
        self.withheld.push((replier, window_bytes));
        self.release_if_room(cx);
    }

    /// After a write, when the connection has so much output left in all.
    #[inline]
    pub fn update(&mut self, unwritten_bytes: usize, cx: &mut Context) {
        if let written @ 1.. = self.bytes.saturating_sub(unwritten_bytes) {
            self.bytes -= written;
            cx.gauges.direct_reply_bytes -= written;
            // One that has a large part of the budget must read about a megabyte a second.
            let has_much = self.bytes > cx.budget.direct_reply_bytes / 16;
            self.stalled_ms =
                if has_much { self.stalled_ms.saturating_sub((written / KIB) as u64) } else { 0 };
            self.release_if_room(cx);
        }
    }

    fn is_in_the_way(&self, cx: &Context) -> bool {
        self.bytes > CLIENT_FREE_BYTES
            && cx.gauges.direct_reply_bytes > cx.budget.direct_reply_bytes
    }

    fn release_if_room(&mut self, cx: &mut Context) {
        if !self.is_in_the_way(cx) {
            self.release(cx);
        }
    }

    /// Gives repliers their windows back, as when the connection ends.
    pub fn release(&mut self, cx: &mut Context) {
        self.withheld
            .drain(..)
            .for_each(|(replier, bytes)| cx.outbox.return_window(replier, bytes));
    }

    /// Fails if the budget has long been spent, and it has hardly read meanwhile.
    pub fn tick(&mut self, cx: &mut Context) -> Result<(), Error> {
        self.release_if_room(cx);
        self.stalled_ms = if self.is_in_the_way(cx) {
            self.stalled_ms + TICK_MS
        } else {
            self.stalled_ms.saturating_sub(TICK_MS)
        };
        if self.stalled_ms > STALL_MS {
            let reason = format!(
                "{} bytes of direct replies are unread, and the memory is needed",
                self.bytes
            );
            return Err(ErrorKind::ResourceExhausted.because(reason));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::{QueueId, ShardId};
    use crate::base::limits::MIB;
    use crate::session::tests::context;

    const REPLIER: Publisher = Publisher::Forwarder(ShardId(0), QueueId(1));

    fn is_window_returned(cx: &mut Context) -> bool {
        std::iter::from_fn(|| cx.outbox.next_local()).count() > 0
    }

    #[test]
    fn a_replier_waits_only_while_the_shards_budget_is_spent() {
        let (cx, mut replies) = (&mut context(), UnreadReplies::default());
        replies.add(REPLIER, cx.budget.direct_reply_bytes, cx);
        assert!(is_window_returned(cx));
        replies.add(REPLIER, MIB, cx);
        assert!(!is_window_returned(cx));
        replies.update(cx.budget.direct_reply_bytes, cx);
        assert!(is_window_returned(cx));
    }

    #[test]
    fn a_requester_fails_only_if_it_holds_a_replier_up_and_does_not_read() {
        let (cx, mut replies) = (&mut context(), UnreadReplies::default());
        let (ticks, mut left_bytes) =
            (2 * STALL_MS / TICK_MS, cx.budget.direct_reply_bytes + 1000 * MIB);
        replies.add(REPLIER, left_bytes, cx);
        for _ in 0..ticks {
            left_bytes -= MIB;
            replies.update(left_bytes, cx);
            assert!(replies.tick(cx).is_ok());
        }
        assert!((0..ticks).any(|_| replies.tick(cx).is_err()));
    }
}
