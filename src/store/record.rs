//! The records that journals and segments consist of. `docs/storage.md` has the format.
//!
//! Variants and fields are stored by position: add new ones at the end only.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::death::Death;
use super::disk::FileName;
use super::entry_parts::EntryPart;
use super::extent::{Extent, Reference, SharedSpan};
use super::lists::{Holders, ListEntry};
use super::places::Places;
use super::refusals::Refusals;
use super::seen::{SeenId, SeenPart};
use super::ttl_history::TtlHistory;
use crate::base::ids::{GroupId, LaneId, QueueId};
use crate::base::raft_log::{LogWrite, RaftLog};
use crate::base::ranges::Ranges;
use crate::message::{Batch, BatchMeta};

/// About what the record of a batch takes beside the frames.
pub(super) const BATCH_RECORD_BYTES: usize = 32;
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LogKey {
    pub queue: QueueId,
    pub lane: LaneId,
}

/// What a queue notes about a batch when it takes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub at_ms: u64,
    /// Where the batch stands among those of the queue's other lanes. In a lane of hops, that is the
    /// time at which its delay ends.
    pub order: u64,
}

/// What has happened to a message that was delivered and came back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempts {
    /// Zero on a queue that does not count, and for a delivery that a crash may have hidden.
    pub returns: u32,
    /// The returns that were a `basic.reject` or the loss of a consumer.
    pub failures: u32,
}

/// Why a message is a dead letter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeathReason {
    #[default]
    Rejected,
    Expired,
    MaxLength,
    DeliveryLimit,
}

/// Where a batch stands: its log, the number of its first message, and its stamp.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct BatchPosition {
    pub log: LogKey,
    pub seq: u64,
    pub stamp: Stamp,
}

/// Which of a log's messages are unsettled, and what became of them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct LogState {
    pub next_seq: u64,
    pub live: Ranges,
    /// The total size of the bodies of the live messages.
    pub body_bytes: u64,
    /// Has an entry for each live message that was delivered before.
    pub attempts: Ranges<Attempts>,
    /// Whether a live message may have a TTL of its own.
    pub has_ttls: bool,
    /// The live messages that are dead letters. It is stored as [`Record::Died`].
    #[serde(skip)]
    pub dead: Ranges<Death>,
    /// It is stored as [`Record::Ttls`].
    #[serde(skip)]
    pub ttls: TtlHistory,
    /// It is stored as [`Record::Refused`].
    #[serde(skip)]
    pub refusals: Option<Box<Refusals>>,
}

impl LogState {
    pub(super) fn add(&mut self, seq: u64, batch: &Batch) {
        let end = seq + u64::from(batch.count());
        self.next_seq = self.next_seq.max(end);
        self.live.insert(seq..end);
        self.body_bytes += batch.body_bytes();
        self.has_ttls |= batch.meta.ttl_ms.is_some();
    }

    /// The first live message, or else the next.
    pub(super) fn head(&self) -> u64 {
        self.live.first().map_or(self.next_seq, |seqs| seqs.start)
    }

    pub(super) fn settle(&mut self, seqs: Range<u64>, body_bytes: u64) {
        self.live.remove(seqs.clone());
        self.dead.remove(seqs.clone());
        self.refusals.take_if(|refusals| !refusals.remove(seqs.clone()));
        self.attempts.remove(seqs);
        self.body_bytes = self.body_bytes.saturating_sub(body_bytes);
        if self.live.is_empty() {
            (self.body_bytes, self.has_ttls) = (0, false);
        }
    }

    /// Forgets what is known of messages that are not live.
    pub(super) fn prune(&mut self) {
        (self.dead, self.attempts) = (self.dead.among(&self.live), self.attempts.among(&self.live));
        self.refusals = self.refusals.take().and_then(|it| it.among(&self.live));
        self.ttls.end_at(self.next_seq);
    }

    /// The records from which replay can rebuild this state.
    pub(super) fn records(
        mut self,
        log: LogKey,
        extents: Vec<Extent>,
    ) -> impl Iterator<Item = Record> {
        let deaths = self.dead.iter().map(move |(seqs, death)| Record::Died { log, seqs, death });
        let ttls = (!self.ttls.is_empty())
            .then(|| Record::Ttls { log, ttls: std::mem::take(&mut self.ttls) });
        let refusals = self.refusals.iter().flat_map(|it| it.iter());
        let refusals =
            refusals.map(move |(seqs, by)| Record::Refused { log, seqs, by: by.to_vec() });
        let rest = Vec::from_iter(deaths.chain(ttls).chain(refusals));
        let state = self;
        let state = if extents.iter().all(|extent| extent.shared.is_empty()) {
            Record::State { log, state, extents }
        } else {
            let split = |mut extent: Extent| (std::mem::take(&mut extent.shared), extent);
            Record::SharingState { log, state, extents: extents.into_iter().map(split).collect() }
        };
        [state].into_iter().chain(rest)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Record {
    /// The sync marker, which begins each journal write and names its own file and offset.
    /// Everything before it has been synced.
    Synced {
        file: FileName,
        offset: u64,
    },
    /// New messages. Their frames follow.
    Enqueued(BatchPosition, BatchMeta),
    /// The messages of the last `Enqueued`, in another log too.
    EnqueuedAgain(BatchPosition),
    /// A copy of messages that were enqueued earlier. Their frames follow.
    Copied(BatchPosition, BatchMeta),
    Settled {
        log: LogKey,
        seqs: Range<u64>,
        body_bytes: u64,
    },
    Returned {
        log: LogKey,
        seqs: Range<u64>,
        attempts: Attempts,
    },
    /// Replaces all that earlier records said of a log, except the copies, the deaths and
    /// the TTLs of its messages.
    State {
        log: LogKey,
        state: LogState,
        extents: Vec<Extent>,
    },
    /// Ids that a deduplicating queue has seen, oldest first, and how many it keeps.
    Seen {
        queue: QueueId,
        capacity: u64,
        seen_ids: Vec<SeenId>,
    },
    /// This shard's earlier files of this epoch are no longer needed.
    Checkpointed,
    /// No journal of an earlier epoch is needed.
    EpochsRetired,
    /// Ends a journal file that another follows.
    Sealed,
    /// One of this many shards has stopped cleanly. Only what was under way then may follow.
    Closed {
        shards: u16,
    },
    /// Is in the first write of each journal file: this many shards have journals in this epoch.
    Opened {
        shards: u16,
    },
    /// The messages are on their way to a dead-letter exchange, and will never be ready again.
    Died {
        log: LogKey,
        seqs: Range<u64>,
        death: Death,
    },
    /// The TTLs that the queue has had. It replaces any earlier such record of the log.
    Ttls {
        log: LogKey,
        ttls: TtlHistory,
    },
    /// All the messages' target queues have taken them, but for these.
    Refused {
        log: LogKey,
        seqs: Range<u64>,
        by: Vec<QueueId>,
    },
    /// In a segment: messages that several logs have. Their frames follow.
    Shared,
    /// In an extent: messages whose frames are in a `Shared` record.
    Referenced(BatchPosition, Reference),
    /// A `State` in which an extent has references. It is read as a `State`.
    SharingState {
        log: LogKey,
        state: LogState,
        extents: Vec<(Box<[SharedSpan]>, Extent)>,
    },
    /// A part of the ids that a queue has seen. All parts together replace what it had.
    SeenPart(QueueId, SeenPart),
    /// The delivery mark: until the next such record, no message from `below` on is delivered.
    Delivering {
        log: LogKey,
        below: u64,
    },
    /// Begins a checkpoint: the share that indexes had of the memory limit.
    IndexShare {
        bytes: u64,
    },
    /// Stands for an `EnqueuedAgain` in each of many logs.
    EnqueuedWidely(Places),
    /// In a list: messages whose frames are in a `Shared` record, for each log that has this in an extent.
    Listed(ListEntry),
    /// Beside `Shared` records: which logs have a part of a list.
    Holders(Holders),
    /// A change to what this node keeps of a Raft group.
    RaftWrite(GroupId, LogWrite),
    /// Begins a checkpoint: all that the node keeps of a group. It replaces earlier records.
    RaftLog(GroupId, RaftLog),
    /// Voids all earlier records of a group and of these queues.
    CopyDropped(GroupId, Vec<QueueId>),
    /// Stands for an `Enqueued` whose frames are in an entry that this file has.
    EnqueuedFromEntry(BatchPosition, BatchMeta, EntryPart),
    /// What the bodies of the live messages take. A copy that has caught up has it from its leader.
    Counted {
        log: LogKey,
        body_bytes: u64,
    },
}

impl Record {
    /// The record that a body begins with, and the rest of the body.
    pub(super) fn decode(body: &[u8]) -> Option<(Self, &[u8])> {
        match postcard::take_from_bytes(body).ok()? {
            (Self::SharingState { log, state, extents }, rest) => {
                let extents = extents.into_iter().map(|(shared, it)| Extent { shared, ..it });
                Some((Self::State { log, state, extents: extents.collect() }, rest))
            }
            other => Some(other),
        }
    }

    /// That of the messages whose frames follow the record, if any do.
    pub(super) fn meta(&self) -> Option<BatchMeta> {
        match *self {
            Self::Enqueued(_, meta) | Self::Copied(_, meta) => Some(meta),
            Self::Shared => Some(BatchMeta::default()),
            _ => None,
        }
    }
}
