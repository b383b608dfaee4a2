//! What queues, the catalog and other sessions tell a session.

use serde::{Deserialize, Serialize};

use super::{CatalogReply, Got, QueueReply, Receipt, SeqRange};
use crate::base::ids::{ConsumerId, LaneId, QueueAddr, SessionAddr};
use crate::message::{Annotations, Batch};
use crate::stats::{Counts, Event};

#[derive(Debug, Serialize, Deserialize)]
pub enum ToSession {
    QueueReply(QueueReply),
    CatalogReply(CatalogReply),
    Deliver(ConsumerId, Delivery),
    Receipt(Receipt),
    /// The consumer's queue is gone, or cannot be read.
    Cancelled(ConsumerId),
    /// A queue has so many messages for a consumer that shares the session's prefetch.
    CreditRequest(ConsumerId, u32),
    /// Credit that had reserved this much of the prefetch has been used, or has lapsed.
    CreditUsed(u32),
    /// From the session itself: it is time for the next slice of a long request.
    Continue,
    /// Asks whether the session still takes direct replies under this secret.
    FindRequester {
        secret: [u8; 16],
        asker: SessionAddr,
    },
    /// The reply to that.
    RequesterFound(bool),
    /// A replicated queue has begun to purge or delete so many messages. Only the outlet hears this,
    /// as a later leader that answers the request could not count them.
    Removing(u64),
}

impl ToSession {
    /// The messages that it carries, for a consumer or for a get.
    #[inline]
    pub fn delivery(&self) -> Option<&Delivery> {
        match self {
            Self::Deliver(_, delivery)
            | Self::QueueReply(QueueReply::Got(Ok(Some(Got { delivery, .. })))) => Some(delivery),
            _ => None,
        }
    }

    pub fn delivery_mut(&mut self) -> Option<&mut Delivery> {
        match self {
            Self::Deliver(_, delivery)
            | Self::QueueReply(QueueReply::Got(Ok(Some(Got { delivery, .. })))) => Some(delivery),
            _ => None,
        }
    }
}

/// Consecutive messages of a queue, on their way to a session.
#[derive(Debug, Serialize, Deserialize)]
pub struct Delivery {
    pub queue: QueueAddr,
    pub lane: LaneId,
    /// The number of the first message in its lane.
    pub seq: u64,
    pub redelivered: bool,
    /// If set, the queue holds the messages for the connection's socket, and awaits
    /// [`super::Outcome::Written`] or `Unwritten` whatever becomes of the session.
    pub no_ack: bool,
    /// The messages as they are stored.
    pub batch: Batch,
    pub annotations: Annotations,
}

impl Delivery {
    pub fn range(&self) -> SeqRange {
        let seqs = self.seq..self.seq + u64::from(self.batch.count());
        SeqRange { lane: self.lane, seqs, body_bytes: self.batch.body_bytes() }
    }
}

/// Counts a get by what it has found.
pub fn count_get(counts: &mut Counts, delivery: Option<&Delivery>) {
    match delivery {
        Some(it) if it.no_ack => counts.delivered(Event::GetNoAck, 1, it.redelivered),
        Some(it) => counts.delivered(Event::Get, 1, it.redelivered),
        None => counts[Event::GetEmpty] += 1,
    }
}
