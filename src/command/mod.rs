//! Everything that one owner can say to another. Commands between two owners keep their order.

mod admin;
pub mod batcher;
mod catalog;
pub mod outbox;

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use self::admin::*;
pub use self::catalog::*;
use crate::base::error::Error;
use crate::base::ids::{
    ConnectionAddr, ConsumerAddr, ConsumerId, LaneId, Name, QueueAddr, QueueId, SessionAddr,
    ShardId, Version,
};
use crate::base::ranges::Ranges;
use crate::message::Batch;
use crate::stats::{Counts, Event};
use crate::topology::{Change, ConsumerArguments, FailedLogin};

/// What a shard's mailbox carries.
#[derive(Debug)]
pub enum Envelope {
    /// They wait until the receiver has the sender's version of the topology. Otherwise a publish
    /// could overtake the creation of its queue.
    Commands { version: Version, commands: Vec<Command> },
    /// The changes that lead to the next version.
    Changes(Arc<[Change]>),
}

#[derive(Debug)]
pub enum Command {
    Queue(QueueId, ToQueue),
    Session(SessionAddr, ToSession),
    Shard(ToShard),
}

/// Which of its batches a publisher is being told about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReceiptId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Publisher {
    Session(SessionAddr),
    /// A shard that passes on dead letters and delayed messages.
    Forwarder(ShardId),
}

/// What a queue does with messages that it has no room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offer {
    /// What its overflow mode says. A queue that is being deleted counts as having taken them.
    Publish,
    /// The same, but the sender keeps what is refused and offers it again. So a message that the
    /// queue dead-letters counts as taken, and a queue that is being deleted refuses.
    Kept,
    /// It refuses them whatever its mode, so that they displace no other message.
    Redrive,
}

/// A batch for some of one shard's queues.
#[derive(Debug)]
pub struct Enqueue {
    pub batch: Batch,
    pub queues: SmallVec<[QueueId; 2]>,
    pub publisher: Publisher,
    pub offer: Offer,
    /// Asks for a [`Receipt`].
    pub receipt: Option<ReceiptId>,
}

/// One shard's queues have a batch as safely as they promise to.
#[derive(Debug)]
pub struct Receipt {
    pub id: ReceiptId,
    /// Each queue that refused any of its messages, and their indexes.
    pub refusals: Vec<(QueueId, Ranges)>,
}

#[derive(Debug)]
pub enum ToShard {
    Enqueue(Enqueue),
    /// A direct reply, which passes no queue.
    DirectReply {
        to: DirectReplyAddr,
        batch: Batch,
        publisher: Publisher,
    },
    /// Gives back a publisher's window.
    PublishWindow {
        publisher: Publisher,
        bytes: usize,
    },
    Forwarded(Receipt),
    /// Whether a shard has no room on the disk. While any has none, all publishers are blocked.
    DiskFull(bool),
    /// These exclusive queues of a connection that is closing may have dead letters to send first.
    /// The shard closes them, and repeats [`ToCatalog::DeleteExclusive`] once they are gone.
    CloseExclusive(ConnectionAddr, Vec<QueueId>),
    /// The catalog has deleted the exclusive queues of a connection that is closing.
    ExclusiveDeleted(ConnectionAddr),
    AdminRequest(AdminRequest),
    /// A client has given a wrong password.
    LoginFailed(FailedLogin),
    /// The answer to [`ToCatalog::ReserveQuota`].
    QuotaReserved(ConnectionAddr, Result<(), Error>),
    /// The answer to [`ToCatalog::RequestMigration`].
    MigrationAllowed(ConnectionAddr, bool),
    /// The answer to [`ToCatalog::Edit`]. It passes through a shard, to wait for that one's version.
    Edited(Responder<Result<(), EditRefusal>>, Result<(), EditRefusal>),
    /// To the first shard: the sender no longer needs the journals of earlier epochs.
    Checkpointed,
    /// The broker is to stop.
    Stop,
    /// The sender is stopping, and has sent all that could change a queue.
    Quiesced,
}

/// A channel that takes direct replies, and the secret that a replier must know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectReplyAddr {
    pub channel: SessionAddr,
    pub secret: [u8; 16],
}

/// Consecutive messages of one of a queue's lanes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SeqRange {
    pub lane: LaneId,
    pub seqs: Range<u64>,
    pub body_bytes: u64,
}

impl SeqRange {
    pub fn count(&self) -> u64 {
        self.seqs.end - self.seqs.start
    }

    /// Takes in `next` if it follows on directly.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Accept,
    /// Dead-letters it, or drops it.
    Reject,
    /// `failed` tells `basic.reject` and the loss of a consumer from `basic.nack` and `recover`.
    Release {
        failed: bool,
    },
    /// The socket has taken a delivery that needs no acknowledgement.
    Written,
    /// Its channel or connection ended before the socket took it.
    Unwritten,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settlement {
    /// `None` for what `basic.get` fetched.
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

#[derive(Debug)]
pub struct Subscription {
    pub id: ConsumerId,
    pub no_ack: bool,
    pub exclusive: bool,
    /// Zero is no limit.
    pub prefetch: u16,
    /// Whether it must ask its channel before each delivery.
    pub shares_prefetch: bool,
    pub window_bytes: usize,
    pub arguments: ConsumerArguments,
}

#[derive(Debug)]
pub enum ToQueue {
    /// Always gets one [`Answer`].
    Ask(SessionAddr, Question),
    Settle(SessionAddr, Settlement),
    /// Changes a consumer's window.
    DeliveryWindow {
        consumer: ConsumerAddr,
        bytes: i64,
    },
    /// The consumer's channel has set or lifted a prefetch of its own.
    SharePrefetch(ConsumerAddr, bool),
    /// Credit for this many deliveries. What the queue cannot use at once lapses. It always
    /// answers with a [`ToSession::CreditUsed`] of `reserved`.
    Credit {
        consumer: ConsumerAddr,
        count: u32,
        /// How much of the channel's prefetch is set aside for them.
        reserved: u32,
    },
    /// The channel's prefetch is used up, so the grant that was asked for will take a while.
    CreditExhausted(ConsumerAddr),
    /// The connection to which the queue is exclusive has ended.
    Close,
}

#[derive(Debug)]
pub enum Question {
    /// The counts for `queue.declare-ok`. Asking keeps a queue from expiring.
    Inspect,
    Consume(Box<Subscription>),
    Cancel(ConsumerId),
    Get {
        no_ack: bool,
    },
    Purge,
    Delete {
        if_unused: bool,
        if_empty: bool,
    },
    /// The channel has ended: cancel these consumers, and requeue all that it holds.
    Release(Vec<ConsumerId>),
    /// Answer once the settlements so far are on disk.
    Sync,
    /// Answer at once, which shows that the commands before have been handled.
    Echo,
}

/// What a queue or the catalog says to a request.
#[derive(Debug)]
pub enum Answer {
    Done,
    Refused(Error),
    Counts {
        messages: u64,
        consumers: usize,
    },
    Got {
        delivery: Option<Delivery>,
        remaining: u64,
    },
    /// The queue takes nothing more. It had this many messages, if this request ended it.
    Gone {
        queue: QueueId,
        messages: u64,
    },
    Declared {
        queue: QueueAddr,
        name: Name,
        is_new: bool,
    },
}

#[derive(Debug)]
pub struct Delivery {
    pub queue: QueueAddr,
    pub lane: LaneId,
    pub seq: u64,
    pub redelivered: bool,
    /// If so, the queue holds it for the connection's socket, and awaits [`Outcome::Written`] or
    /// [`Outcome::Unwritten`] whatever becomes of the channel.
    pub no_ack: bool,
    pub batch: Batch,
}

impl Delivery {
    pub fn range(&self) -> SeqRange {
        let seqs = self.seq..self.seq + u64::from(self.batch.count());
        SeqRange { lane: self.lane, seqs, body_bytes: self.batch.body_bytes() }
    }
}

/// Counts the answer to a `basic.get`.
pub fn count_get(counts: &mut Counts, delivery: Option<&Delivery>, no_ack: bool) {
    match delivery {
        Some(it) if no_ack => counts.delivered(Event::GetNoAck, 1, it.redelivered),
        Some(it) => counts.delivered(Event::Get, 1, it.redelivered),
        None => counts[Event::GetEmpty] += 1,
    }
}

#[derive(Debug)]
pub enum ToSession {
    Answer(Answer),
    Deliver(ConsumerId, Delivery),
    Receipt(Receipt),
    /// The consumer's queue is gone, or cannot be read.
    Cancelled(ConsumerId),
    /// A queue has messages for a consumer that shares the channel's prefetch.
    CreditRequest(ConsumerId, u32),
    /// A grant that reserved this much has been used or has lapsed.
    CreditUsed(u32),
    /// From the channel itself: do the next slice of a long request.
    Continue,
    /// Whether the channel still takes direct replies under this secret. Gets one [`Answer`].
    Probe {
        secret: [u8; 16],
        asker: SessionAddr,
    },
}
