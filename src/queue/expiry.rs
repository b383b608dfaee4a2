//! Messages that outlive their TTL, and queues that go unused for `x-expires`.
//!
//! As in RabbitMQ, a message expires when it is at the head. It is never delivered late.

use super::{Context, Queue, Reason};
use crate::message::Traits;
use crate::store::Stamp;

/// The first moment at which a message counts as expired. The clock shows whole milliseconds, so
/// one is added to be never early.
pub(super) fn expires_ms(queue_ttl_ms: Option<u64>, stamp: Stamp, traits: Traits) -> Option<u64> {
    let ttl_ms = [queue_ttl_ms, traits.ttl_ms].into_iter().flatten().min()?;
    Some(stamp.at_ms + ttl_ms + u64::from(ttl_ms > 0))
}

impl Queue {
    pub(super) fn expire_messages(&mut self, cx: &mut Context) {
        let ttl_ms = self.settings().message_ttl_ms;
        for index in 0..self.lanes.len() {
            if self.lanes[index].ready.is_empty()
                || ttl_ms.is_none() && !cx.store.log(self.lanes[index].key).has_ttls()
            {
                continue;
            }
            let rule = |stamp, traits| expires_ms(ttl_ms, stamp, traits);
            while let Ok(Some(at_ms)) = self.lanes[index].head_deadline(cx.store, rule) {
                if at_ms > cx.now_ms {
                    self.wake_at(at_ms);
                    break;
                }
                if !(cx.turn.step() && self.expire_head(index, cx)) {
                    break;
                }
            }
        }
    }

    /// Expires what is ready of a lane's first chunk. Returns false if that is being read.
    pub(super) fn expire_head(&mut self, lane: usize, cx: &mut Context) -> bool {
        let lane = &mut self.lanes[lane];
        let Some(seqs) = lane.ready.first() else { return false };
        let Some(chunk) = cx.store.chunk(lane.key, seqs.start) else { return false };
        let stretch = lane.unready(seqs.start, &chunk.take(seqs, usize::MAX));
        self.kill(stretch, Reason::Expired, cx);
        true
    }

    pub(super) fn expire_if_unused(&mut self, cx: &mut Context) {
        if let (Some(expires_ms), true) = (self.settings().expires_ms, self.consumers.is_empty()) {
            match self.used_ms + expires_ms + 1 {
                at_ms if at_ms > cx.now_ms => self.wake_at(at_ms),
                _ => self.close(cx),
            }
        }
    }
}
