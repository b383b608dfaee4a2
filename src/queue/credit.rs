//! How much a consumer may still be sent.
//!
//! Three things limit that: the consumer's own prefetch, its window of bytes that its socket has
//! yet to take, and a prefetch that it may share with the other consumers of its session. The
//! session keeps the shared one, so the queue asks it for credit before each burst of deliveries.

use crate::base::ids::ConsumerAddr;
use crate::command::outbox::Outbox;
use crate::command::{Subscription, ToSession};
use crate::message::Batch;
use crate::stats::Event;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AckMode {
    /// The client acknowledges each delivery.
    Manual,
    /// `no-ack`: a delivery is settled when the socket has taken it.
    Automatic,
}

impl AckMode {
    pub(super) fn from_no_ack(no_ack: bool) -> Self {
        if no_ack { Self::Automatic } else { Self::Manual }
    }

    /// What a delivery to a consumer is counted as.
    pub(super) fn delivery_event(self) -> Event {
        match self {
            Self::Manual => Event::Deliver,
            Self::Automatic => Event::DeliverNoAck,
        }
    }
}

/// Where a consumer stands with the prefetch of its whole session.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ChannelCredit {
    /// The session has no such prefetch.
    Unlimited,
    /// The queue must ask before it sends anything.
    MustRequest,
    Requested,
    Granted(u32),
}

pub(super) struct Credit {
    ack_mode: AckMode,
    prefetch: u64,
    /// Never more than `prefetch`.
    unacked: u64,
    /// Negative by at most one message, so that a message larger than the window still moves.
    window_bytes: i64,
    session: ChannelCredit,
}

impl Credit {
    pub(super) fn new(terms: &Subscription) -> Self {
        let is_limited = terms.prefetch > 0 && !terms.no_ack;
        Self {
            ack_mode: AckMode::from_no_ack(terms.no_ack),
            prefetch: if is_limited { terms.prefetch.into() } else { u64::MAX },
            unacked: 0,
            window_bytes: terms.window_bytes as i64,
            session: match terms.shares_prefetch {
                true => ChannelCredit::MustRequest,
                false => ChannelCredit::Unlimited,
            },
        }
    }

    pub(super) fn ack_mode(&self) -> AckMode {
        self.ack_mode
    }

    pub(super) fn unacked(&self) -> u64 {
        self.unacked
    }

    pub(super) fn window_bytes(&self) -> i64 {
        self.window_bytes
    }

    /// How many messages the consumer may be sent, supposing that its session grants a request that
    /// has yet to be made.
    pub(super) fn available(&self) -> u64 {
        let of_session = match self.session {
            _ if self.window_bytes <= 0 => 0,
            ChannelCredit::Unlimited | ChannelCredit::MustRequest => u64::MAX,
            ChannelCredit::Requested => 0,
            ChannelCredit::Granted(count) => count.into(),
        };
        of_session.min(self.prefetch - self.unacked)
    }

    /// Asks the session for credit for up to `ready` messages, if that is needed. Returns whether
    /// it was, and the consumer must therefore wait.
    #[inline]
    pub(super) fn request_if_needed(
        &mut self,
        addr: ConsumerAddr,
        ready: impl FnOnce() -> u64,
        outbox: &mut Outbox,
    ) -> bool {
        let is_needed = self.must_request();
        if is_needed {
            let wanted = ready().min(self.available()).min(u16::MAX.into()) as u32;
            self.session = ChannelCredit::Requested;
            outbox.to_session(addr.session, ToSession::CreditRequest(addr.id, wanted));
        }
        is_needed
    }

    #[inline]
    pub(super) fn must_request(&self) -> bool {
        self.session == ChannelCredit::MustRequest
    }

    pub(super) fn is_requested(&self) -> bool {
        self.session == ChannelCredit::Requested
    }

    /// Takes the session's credit for `count` messages.
    pub(super) fn grant(&mut self, count: u32) {
        if self.session != ChannelCredit::Unlimited {
            self.session =
                if count > 0 { ChannelCredit::Granted(count) } else { ChannelCredit::MustRequest };
        }
    }

    /// Gives up what is left of the session's credit.
    pub(super) fn lapse(&mut self) {
        self.grant(0);
    }

    pub(super) fn share_prefetch(&mut self) {
        self.session = ChannelCredit::MustRequest;
    }

    pub(super) fn stop_sharing_prefetch(&mut self) {
        self.session = ChannelCredit::Unlimited;
    }

    /// Takes up where the consumer stood under an earlier leader.
    pub(super) fn restore(&mut self, unacked: u64, window_bytes: i64) {
        (self.unacked, self.window_bytes) = (unacked, window_bytes);
    }

    pub(super) fn resize_window(&mut self, by_bytes: i64) {
        self.window_bytes += by_bytes;
    }

    /// Counts a delivery.
    pub(super) fn spend(&mut self, batch: &Batch) {
        debug_assert!(u64::from(batch.count()) <= self.available(), "a delivery needs credit");
        self.window_bytes -= batch.frames().len() as i64;
        if self.ack_mode == AckMode::Manual {
            self.unacked += u64::from(batch.count());
        }
        if let ChannelCredit::Granted(left) = &mut self.session {
            *left -= batch.count();
        }
    }

    pub(super) fn settle(&mut self, count: u64) {
        debug_assert!(count <= self.unacked, "a consumer settles only what it was sent");
        self.unacked -= count;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::ShardId;
    use crate::message::tests::batch_of;
    use crate::queue::rig::{consumer, subscription};

    #[test]
    fn a_settlement_gives_back_prefetch() {
        let mut credit = Credit::new(&subscription(1, 2));
        credit.spend(&batch_of(&["a", "b"]));
        assert_eq!(credit.available(), 0);
        credit.settle(1);
        assert_eq!(credit.available(), 1);
    }

    #[test]
    fn a_message_larger_than_the_window_is_sent_and_closes_it() {
        let mut credit = Credit::new(&Subscription { window_bytes: 1, ..subscription(1, 5) });
        credit.spend(&batch_of(&["large"]));
        assert_eq!(credit.available(), 0);
    }

    #[test]
    fn a_shared_prefetch_is_requested_again_after_a_grant_lapses() {
        let mut credit = Credit::new(&Subscription { shares_prefetch: true, ..subscription(1, 0) });
        let outbox = &mut Outbox::new(ShardId(0), 1);
        assert!(credit.request_if_needed(consumer(1), || 9, outbox) && credit.available() == 0);
        credit.grant(3);
        assert!(!credit.request_if_needed(consumer(1), || 9, outbox) && credit.available() == 3);
        credit.lapse();
        assert!(credit.request_if_needed(consumer(1), || 9, outbox));
    }
}
