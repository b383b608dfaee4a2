//! Asking a channel's leave to deliver, when its consumers share one prefetch.
//!
//! The answer comes by command. Until it has, a message that the consumer may well have room for
//! must neither expire nor overflow.

use super::consumers::{Consumer, Leave};
use super::{Context, Queue};
use crate::base::ids::ConsumerAddr;
use crate::base::limits::CREDIT_WAIT_MS;
use crate::command::ToSession;
use crate::store::Stamp;

impl Consumer {
    /// Whether it must wait for its channel's leave. If so, this asks for it.
    pub(super) fn asks_leave(&mut self, addr: ConsumerAddr, ready: u64, cx: &mut Context) -> bool {
        let must_ask = self.leave == Leave::Needed;
        if must_ask {
            let wanted = ready.min(self.capacity()).min(u16::MAX.into()) as u32;
            self.leave = Leave::Asked;
            cx.outbox.to_session(addr.channel, ToSession::CreditRequest(addr.id, wanted));
        }
        must_ask
    }
}

impl Queue {
    /// What had expired before anybody asked is not spared.
    pub(super) fn note_asking(&mut self, addr: ConsumerAddr, now_ms: u64) {
        if self.consumers.asking.is_empty() {
            self.consumers.asking_since_ms = now_ms;
        }
        self.consumers.asking.insert(addr);
    }

    pub(super) fn spend_grant(
        &mut self,
        addr: ConsumerAddr,
        count: u32,
        reserved: u32,
        cx: &mut Context,
    ) {
        self.consumers.update(addr, |it| it.grant(count));
        self.advance(cx);
        self.consumers.update(addr, |it| it.grant(0));
        cx.outbox.to_session(addr.channel, ToSession::CreditUsed(reserved));
        // It asks again for what has come meanwhile, before that loses its cover.
        self.advance(cx);
        if self.consumers.asking.contains(&addr) && self.consumers.get(addr).leave != Leave::Asked {
            self.consumers.asking.remove(&addr);
        }
    }

    pub(super) fn spares(&self, stamp: Stamp, now_ms: u64) -> bool {
        !self.consumers.asking.is_empty() && now_ms < stamp.at_ms + CREDIT_WAIT_MS
    }

    pub(super) fn spares_head(&self, cx: &mut Context) -> bool {
        if self.consumers.asking.is_empty() {
            return false;
        }
        let Ok(Some(head)) = self.head(cx.store) else { return false };
        let chunk = cx.store.chunk(self.lanes[head.lane].key, head.seqs.start);
        chunk.is_some_and(|chunk| self.spares(chunk.stamp, cx.now_ms))
    }
}
