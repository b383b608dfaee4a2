//! Messages that outlive their TTL, and queues that go unused for `x-expires`.
//!
//! As in RabbitMQ, a message expires when it is at the head. It is never delivered late, and its
//! TTL is the one that the queue had when it arrived.

use super::{Context, DeathReason, Queue};
use crate::message::BatchMeta;
use crate::store::Stamp;

/// The first moment at which a message counts as expired. The clock shows whole milliseconds, so
/// one is added to be never early.
pub(super) fn expires_ms(queue_ttl_ms: Option<u64>, stamp: Stamp, meta: BatchMeta) -> Option<u64> {
    let ttl_ms = [queue_ttl_ms, meta.ttl_ms].into_iter().flatten().min()?;
    Some(stamp.at_ms + ttl_ms + u64::from(ttl_ms > 0))
}

impl Queue {
    /// Expires the messages that were due by `until_ms`. Returns false if some are left, as that
    /// takes a read or another turn.
    pub(super) fn expire_messages(&mut self, until_ms: u64, cx: &mut Context) -> bool {
        let mut is_done = true;
        for index in 0..self.lanes.len() {
            let lane = &self.lanes[index];
            if lane.ready.is_empty()
                || !lane.ttls.has_any_ttl() && !cx.store.log(lane.key).has_ttls()
            {
                continue;
            }
            is_done &= loop {
                match self.lanes[index].head_deadline(cx.store, expires_ms) {
                    Ok(None) => break true,
                    Ok(Some(at_ms)) if at_ms > until_ms => {
                        self.wake_at(at_ms.max(cx.now_ms + 1));
                        break true;
                    }
                    Ok(Some(_)) if cx.turn.step() && self.expire_head(index, cx) => {}
                    _ => break false,
                }
            };
        }
        is_done
    }

    /// Expires what is ready of a lane's first chunk. Returns false if that is being read.
    pub(super) fn expire_head(&mut self, lane: usize, cx: &mut Context) -> bool {
        let lane = &mut self.lanes[lane];
        let Some(seqs) = lane.ready.first() else { return false };
        let Some(chunk) = cx.store.chunk(lane.key, seqs.start) else { return false };
        let range = lane.unready(seqs.start, &chunk.take(seqs, usize::MAX));
        self.kill(range, DeathReason::Expired, cx);
        true
    }

    /// A queue stays for as long as it keeps dead letters that their target has not taken.
    pub(super) fn expire_if_unused(&mut self, cx: &mut Context) {
        let Some(expires_ms) = self.settings().expires_ms else { return };
        if self.consumers.is_empty() {
            match self.used_ms + expires_ms + 1 {
                at_ms if at_ms > cx.now_ms => self.wake_at(at_ms),
                at_ms if self.catch_up(at_ms, cx) && self.kept_dead_letters().count == 0 => {
                    self.close(at_ms, cx)
                }
                _ => {}
            }
        }
    }
}
