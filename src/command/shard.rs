//! What a shard as a whole is told: batches for its queues, and news for its connections.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{AdminRequest, BackupRequest, Command, EditRefusal, Responder, ToSession};
use crate::base::error::Error;
use crate::base::ids::{ConnectionAddr, Name, QueueId, SessionAddr, ShardId};
use crate::base::ranges::Ranges;
use crate::message::Batch;
use crate::topology::FailedLogin;

#[derive(Debug)]
pub enum ToShard {
    Enqueue(Enqueue),
    /// A message for a direct reply address. It passes no queue.
    DirectReply {
        to: DirectReplyAddr,
        batch: Batch,
        publisher: Publisher,
    },
    /// Gives a publisher back the part of its window that a batch took.
    PublishWindow {
        publisher: Publisher,
        bytes: usize,
    },
    /// The receipt for a batch of the shard's forwarder.
    Forwarded(Receipt),
    /// Whether the sender has no room on the disk. While any shard has none, all publishers wait.
    DiskFull(bool),
    /// The same for the memory that indexes its stored messages.
    IndexFull(bool),
    /// Whether any shard of the cluster is choked. See [`crate::store::Store::is_choked`].
    Choked(bool),
    StoredBytes(StoredBytes),
    /// These exclusive queues of a closing connection may have dead letters to send first. The
    /// shard closes them, and repeats [`super::ToCatalog::DeleteExclusive`] once they are gone.
    CloseExclusive(ConnectionAddr, Vec<QueueId>),
    /// One of those queues is retired, and its connection is not to wait for its dead letters.
    ExclusiveStalled(ConnectionAddr, QueueId),
    /// The catalog has deleted the exclusive queues of a closing connection.
    ExclusiveDeleted(ConnectionAddr),
    AdminRequest(AdminRequest),
    Backup(BackupRequest),
    /// A client of some shard has given a wrong password.
    LoginFailed(FailedLogin),
    /// The reply to [`super::ToCatalog::ReserveQuota`].
    QuotaReserved(ConnectionAddr, Result<(), Error>),
    /// The reply to [`super::ToCatalog::RequestMigration`].
    MigrationAllowed(ConnectionAddr, bool),
    /// The reply to [`super::ToCatalog::Edit`]. It passes through a shard, so that it waits until
    /// that shard has applied the edit too.
    Edited(Responder<Result<(), EditRefusal>>, Result<(), EditRefusal>),
    /// The sender no longer needs the journals of earlier starts.
    Checkpointed,
    /// The broker is to stop.
    Stop,
    /// The sender is stopping, and has sent all that could change a queue.
    Quiesced,
}

/// What some queues count for in their vhost's quota.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holdings {
    pub bytes: u64,
    /// The part of that which is not waiting to go on to other queues.
    pub consumable_bytes: u64,
}

/// What one shard's queues hold of a vhost that has a `max-stored-bytes`.
#[derive(Debug)]
pub struct StoredBytes {
    pub vhost: Name,
    pub from: ShardId,
    pub holdings: Holdings,
    /// From the first shard: whether the vhost stays blocked, even below its limit.
    pub is_held: bool,
}

/// A batch for some of one shard's queues.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Enqueue {
    pub batch: Batch,
    pub queues: SmallVec<[QueueId; 2]>,
    pub publisher: Publisher,
    pub offer: Offer,
    /// Set if the publisher wants a [`Receipt`].
    pub receipt: Option<ReceiptId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Publisher {
    Session(SessionAddr),
    /// The part of a shard that sends on dead letters and delayed messages, for one of its queues.
    Forwarder(ShardId, QueueId),
}

impl Publisher {
    /// Whether it publishes a shard's own traces and events.
    #[inline]
    pub fn is_of_notices(self) -> bool {
        matches!(self, Self::Session(it) if it.connection.is_api() && it == it.connection.socket())
    }

    pub fn shard(self) -> ShardId {
        match self {
            Self::Session(session) => session.connection.shard,
            Self::Forwarder(shard, _) => shard,
        }
    }

    /// The same publisher, as a shard knows it that reaches it through `shard`.
    pub fn on(self, shard: ShardId) -> Self {
        match self {
            Self::Session(session) => Self::Session(session.on(shard)),
            Self::Forwarder(_, source) => Self::Forwarder(shard, source),
        }
    }

    /// The command that brings this publisher a receipt.
    pub fn command(self, receipt: Receipt) -> Command {
        match self {
            Self::Session(session) => Command::Session(session, ToSession::Receipt(receipt)),
            Self::Forwarder(..) => Command::Shard(ToShard::Forwarded(receipt)),
        }
    }
}

/// On what terms a batch is sent, which decides what a queue does if it has no room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Offer {
    /// A publish, or a dead letter that is sent at most once. The queue follows its overflow mode.
    /// A queue that is being deleted counts as having taken them.
    Publish,
    /// The same, but a queue that is being deleted refuses, so that the commit settles nothing.
    Commit,
    /// As for a publish, but the sender keeps what is refused and offers it again. So a message
    /// that the queue dead-letters counts as taken, and a queue that is being deleted refuses.
    Kept,
    /// The same as `Kept`, and the sender also keeps what has no route. So the hidden queue of an
    /// exchange refuses what it cannot route.
    AtLeastOnce,
    /// The queue refuses them whatever its mode, so that they displace no other message.
    Redrive,
    /// The same, for a large message that takes memory which reads need to drain a full disk. A queue takes
    /// it only if a consumer will get it next. The sender keeps what is refused.
    Tentative,
}

impl Offer {
    /// Whether a refusal is final. The broker's own senders offer a refused message again.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Publish | Self::Commit)
    }
}

/// A publisher's own key for one of its batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReceiptId(pub usize);

/// Says that one shard's queues have a batch, on disk if they store it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub id: ReceiptId,
    /// Each queue that refused any of the batch's messages, and their indexes in the batch.
    pub refusals: Vec<(QueueId, Ranges)>,
    /// What hidden queues say of their refusals, each with the indexes of its messages.
    pub late_refusals: Vec<(LateRefusal, Ranges)>,
}

impl Receipt {
    pub fn taken(id: ReceiptId) -> Self {
        Self { id, refusals: Vec::new(), late_refusals: Vec::new() }
    }
}

/// A hidden queue's refusal, which stands for those of the queues behind it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LateRefusal {
    pub by: QueueId,
    pub obstacle: Obstacle,
    /// If some of those queues have taken the message, and the sender is to offer it to the others
    /// itself: those others.
    pub owed: Option<std::sync::Arc<[QueueId]>>,
    /// If a restart would take the hidden queue away: the stored queues that have refused.
    pub stored_refusers: Vec<QueueId>,
}

/// A hash of the queues that refused a message, and of those behind them. Messages with the same
/// one wait for the same thing.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Obstacle(pub u64);

/// A session that takes direct replies, and the secret that a replier must know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectReplyAddr {
    pub session: SessionAddr,
    pub secret: [u8; 16],
}
