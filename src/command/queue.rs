//! What sessions tell and ask a queue, and the reply to each request.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Delivery;
use crate::base::error::Error;
use crate::base::ids::{ConsumerAddr, ConsumerId, LaneId, QueueId, SessionAddr};
use crate::stats::{Counts, Event};
use crate::topology::ConsumerArguments;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToQueue {
    /// Always gets one [`QueueReply`].
    Request(SessionAddr, QueueRequest),
    Settle(SessionAddr, Settlement),
    /// Changes how many bytes a consumer may be sent before its socket has caught up.
    DeliveryWindow {
        consumer: ConsumerAddr,
        bytes: i64,
    },
    /// Whether the consumer must from now on ask its session for credit, as the session has a
    /// prefetch for all its consumers together.
    SharePrefetch(ConsumerAddr, bool),
    /// Credit for this many deliveries. What the queue cannot use at once lapses. The queue always
    /// answers with a [`super::ToSession::CreditUsed`] of `reserved`.
    Credit {
        consumer: ConsumerAddr,
        count: u32,
        /// How much of the session's prefetch is set aside for these deliveries.
        reserved: u32,
    },
    /// The session's prefetch is used up, so the credit that was asked for will take a while.
    CreditExhausted(ConsumerAddr),
    /// The connection to which the queue is exclusive has ended.
    Close,
}

impl ToQueue {
    /// Whose command it is.
    pub fn session_mut(&mut self) -> Option<&mut SessionAddr> {
        match self {
            Self::Request(session, _) | Self::Settle(session, _) => Some(session),
            Self::DeliveryWindow { consumer, .. }
            | Self::SharePrefetch(consumer, _)
            | Self::Credit { consumer, .. }
            | Self::CreditExhausted(consumer) => Some(&mut consumer.session),
            Self::Close => None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum QueueRequest {
    /// Asks for its counts, as a declare does. That keeps a queue from expiring.
    Inspect,
    Subscribe(Box<Subscription>),
    Cancel(ConsumerId),
    Get {
        no_ack: bool,
    },
    Purge,
    Delete(DeleteConditions, super::Author),
    /// The session has ended: the queue cancels these consumers, and requeues all that it held.
    EndSession(Vec<ConsumerId>),
    /// The queue replies once the settlements so far are on disk.
    Sync,
    /// The queue replies at once, which shows that it has handled the commands before.
    Echo,
}

/// One variant for each [`QueueRequest`], in the same order.
#[derive(Debug, Serialize, Deserialize)]
pub enum QueueReply {
    Inspected(Result<QueueCounts, Unavailable>),
    Subscribed(Result<(), Unavailable>),
    /// `ended` names the queue if it is being deleted, by this request or otherwise.
    Cancelled {
        ended: Option<QueueId>,
    },
    /// `None` if the queue is empty.
    Got(Result<Option<Got>, Unavailable>),
    /// How many messages were removed.
    Purged(Result<u64, Unavailable>),
    Deleted(Result<Deleted, Error>),
    SessionEnded {
        ended: Option<QueueId>,
    },
    Synced,
    Echoed,
}

/// Why a queue does not carry out a request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Unavailable {
    /// The queue takes nothing more, though the catalog may still have it.
    Gone(QueueId),
    Refused(Error),
}

impl QueueRequest {
    /// The reply that refuses it. Only a request whose reply has a `Result` can be refused.
    pub fn refusal(&self, error: Error) -> QueueReply {
        match self {
            Self::Inspect => QueueReply::Inspected(Err(Unavailable::Refused(error))),
            Self::Subscribe(_) => QueueReply::Subscribed(Err(Unavailable::Refused(error))),
            Self::Get { .. } => QueueReply::Got(Err(Unavailable::Refused(error))),
            Self::Purge => QueueReply::Purged(Err(Unavailable::Refused(error))),
            Self::Delete(..) => QueueReply::Deleted(Err(error)),
            Self::Cancel(_) | Self::EndSession(_) | Self::Sync | Self::Echo => {
                unreachable!("{self:?} is never refused")
            }
        }
    }
    /// The reply for a queue that has been removed.
    pub fn reply_without_queue(&self, queue: QueueId) -> QueueReply {
        let gone = Unavailable::Gone(queue);
        match self {
            Self::Inspect => QueueReply::Inspected(Err(gone)),
            Self::Subscribe(_) => QueueReply::Subscribed(Err(gone)),
            Self::Cancel(_) => QueueReply::Cancelled { ended: Some(queue) },
            Self::Get { .. } => QueueReply::Got(Err(gone)),
            Self::Purge => QueueReply::Purged(Err(gone)),
            Self::Delete(..) => QueueReply::Deleted(Ok(Deleted { queue, messages: 0 })),
            Self::EndSession(_) => QueueReply::SessionEnded { ended: None },
            Self::Sync => QueueReply::Synced,
            Self::Echo => QueueReply::Echoed,
        }
    }
}

impl QueueReply {
    /// The queue, if this reply says that it is gone.
    pub fn ended_queue(&self) -> Option<QueueId> {
        match *self {
            Self::Inspected(Err(Unavailable::Gone(queue)))
            | Self::Subscribed(Err(Unavailable::Gone(queue)))
            | Self::Got(Err(Unavailable::Gone(queue)))
            | Self::Purged(Err(Unavailable::Gone(queue)))
            | Self::Deleted(Ok(Deleted { queue, .. })) => Some(queue),
            Self::Cancelled { ended } | Self::SessionEnded { ended } => ended,
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueCounts {
    /// Those that are ready.
    pub messages: u64,
    pub consumers: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Got {
    pub delivery: Delivery,
    /// How many messages are still ready.
    pub remaining: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct DeleteConditions {
    pub if_unused: bool,
    pub if_empty: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Deleted {
    pub queue: QueueId,
    /// How many were ready. Zero if the queue had already ended.
    pub messages: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subscription {
    pub id: ConsumerId,
    pub no_ack: bool,
    pub exclusive: bool,
    /// Zero is no limit.
    pub prefetch: u16,
    /// Whether the consumer must ask its session for credit before each delivery.
    pub shares_prefetch: bool,
    pub window_bytes: usize,
    pub arguments: ConsumerArguments,
}

/// Consecutive messages of one of a queue's lanes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SeqRange {
    pub lane: LaneId,
    pub seqs: Range<u64>,
    pub body_bytes: u64,
}

impl SeqRange {
    pub fn count(&self) -> u64 {
        self.seqs.end - self.seqs.start
    }

    /// Grows to take in `next`, if that follows directly. Returns whether it did.
    #[inline]
    pub fn absorb(&mut self, next: &Self) -> bool {
        let follows = self.lane == next.lane && self.seqs.end == next.seqs.start;
        if follows {
            self.seqs.end = next.seqs.end;
            self.body_bytes += next.body_bytes;
        }
        follows
    }
}

/// What becomes of a delivered message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// It is acknowledged, and leaves the queue.
    Accept,
    /// It is dead-lettered, or dropped if the queue has no dead-letter exchange.
    Reject,
    /// It is requeued. A `basic.reject` counts as `failed`, and a nack or a recover does not.
    Release { failed: bool },
    /// The socket has taken a delivery that needs no acknowledgement.
    Written,
    /// The session or the connection ended before the socket took such a delivery.
    Unwritten,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settlement {
    /// `None` for what a get has fetched, and for deliveries that need no acknowledgement.
    pub consumer: Option<ConsumerId>,
    pub range: SeqRange,
    pub outcome: Outcome,
}

impl Settlement {
    #[inline]
    pub fn count(&self, counts: &mut Counts) {
        let event = match self.outcome {
            Outcome::Accept => Event::Ack,
            Outcome::Reject | Outcome::Release { .. } => Event::Reject,
            Outcome::Written | Outcome::Unwritten => return,
        };
        counts[event] += self.range.count();
    }
}
