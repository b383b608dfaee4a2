//! What a session has to tell its client.

use super::consuming::NoAckSource;
use crate::base::ids::{ConsumerId, Name};
use crate::command::QueueCounts;
use crate::message::{Annotations, Batch};

#[derive(Debug)]
pub enum Event {
    /// The request that the client made last has been carried out.
    Reply(Reply),
    Delivery {
        consumer_tag: Name,
        delivered: Delivered,
    },
    /// A consumer has used a good part of its window. Once the socket has taken all output, the
    /// protocol calls [`super::Session::refill_window`].
    WindowLow(ConsumerId),
    /// The consumer's queue is gone, or cannot be read.
    ConsumerCancelled {
        tag: Name,
    },
    /// Publishes have been resolved. [`super::Session::poll_confirms`] gives their confirms, and
    /// the later it is called, the more each confirm covers.
    ConfirmsReady,
    Confirm(Confirm),
    /// One message that is mandatory and has reached no queue, or else the one that was given to
    /// [`super::Session::return_publish`].
    Returned {
        batch: Batch,
        is_unroutable: bool,
    },
}

/// One variant for each kind of request.
#[derive(Debug)]
pub enum Reply {
    ExchangeDeclared,
    ExchangeDeleted,
    Bound,
    Unbound,
    QueueDeclared {
        name: Name,
        counts: QueueCounts,
    },
    Purged {
        messages: u64,
    },
    QueueDeleted {
        messages: u64,
    },
    PrefetchSet,
    Subscribed {
        tag: Name,
    },
    Cancelled {
        tag: Name,
    },
    Got {
        delivered: Delivered,
        remaining: u64,
    },
    GotNothing,
    /// For [`super::Session::settle_all`], and for any other settlement that took several turns.
    Settled,
    Committed,
    Closed,
}

/// Messages with consecutive delivery tags.
#[derive(Debug)]
pub struct Delivered {
    pub first_tag: u64,
    pub redelivered: bool,
    pub batch: Batch,
    pub annotations: Annotations,
    /// Set if they need no acknowledgement. Their queue must then be told when they are written.
    pub no_ack: Option<NoAckSource>,
}

/// The answer to the publish with this number. A session numbers its publishes from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Confirm {
    pub number: u64,
    /// If not, some queue has refused the message.
    pub is_taken: bool,
    /// Whether it also answers all earlier publishes that have had no answer.
    pub is_cumulative: bool,
}
