//! The consumers that have asked their session for credit, and whose answer is on its way.
//!
//! Until it comes, a new message that such a consumer may well have room for is protected: it
//! neither expires nor is dropped by the length limit.

use crate::base::ids::{ConsumerAddr, IdSet};
use crate::base::limits::CREDIT_WAIT_MS;
use crate::store::Stamp;

#[derive(Default)]
pub(in crate::queue) struct CreditRequests {
    consumers: IdSet<ConsumerAddr>,
    /// Since when there has been a request without a break.
    since_ms: u64,
}

impl CreditRequests {
    pub(in crate::queue) fn len(&self) -> usize {
        self.consumers.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.consumers.is_empty()
    }

    pub(super) fn insert(&mut self, addr: ConsumerAddr, now_ms: u64) {
        if self.is_empty() {
            self.since_ms = now_ms;
        }
        self.consumers.insert(addr);
    }

    pub(super) fn remove(&mut self, addr: ConsumerAddr) {
        self.consumers.remove(&addr);
    }

    /// Whether the messages with this stamp are protected.
    pub(super) fn protect(&self, stamp: Stamp, now_ms: u64) -> bool {
        !self.is_empty() && now_ms < stamp.at_ms + CREDIT_WAIT_MS
    }

    /// Whether a message that expired at `expired_ms` may still be delivered. One that had expired
    /// before anybody asked for credit may not.
    pub(super) fn allow_expired(&self, stamp: Stamp, expired_ms: u64, now_ms: u64) -> bool {
        self.protect(stamp, now_ms) && expired_ms >= self.since_ms
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::rig::consumer;

    #[test]
    fn a_message_is_protected_for_a_while_and_only_if_it_outlived_the_request() {
        let (mut requests, stamp) = (CreditRequests::default(), Stamp { at_ms: 0, order: 0 });
        assert!(!requests.protect(stamp, 10));
        requests.insert(consumer(1), 10);
        assert!(requests.allow_expired(stamp, 10, 20) && !requests.allow_expired(stamp, 9, 20));
        assert!(!requests.protect(stamp, CREDIT_WAIT_MS));
    }
}
