//! The records that journals and segments consist of. `docs/storage.md` has the format.
//!
//! Variants and fields are stored by position: add new ones at the end only.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::death::Death;
use super::disk::FileName;
use super::extent::{Extent, Reference, SharedSpan};
use super::refusals::Refusals;
use super::seen::{SeenId, SeenPart};
use super::ttl_history::TtlHistory;
use crate::base::ids::{LaneId, QueueId};
use crate::base::ranges::Ranges;
use crate::message::{Batch, BatchMeta};

/// The body's length, the body's checksum, and a checksum of those two.
pub(super) const HEAD_BYTES: usize = 12;
/// About what the record of a batch takes beside the frames.
pub(super) const BATCH_RECORD_BYTES: usize = 32;
/// No `Synced` record has a longer body.
const SYNC_MARKER_MAX_BYTES: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LogKey {
    pub queue: QueueId,
    pub lane: LaneId,
}

/// What a queue notes about a batch when it takes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub at_ms: u64,
    /// Where the batch stands among those of the queue's other lanes.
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

    /// The records from which replay can rebuild this state.
    pub(super) fn records(
        &self,
        log: LogKey,
        extents: Vec<Extent>,
    ) -> impl Iterator<Item = Record> {
        let deaths = self.dead.iter().map(move |(seqs, death)| Record::Died { log, seqs, death });
        let ttls = (!self.ttls.is_empty()).then(|| Record::Ttls { log, ttls: self.ttls.clone() });
        let refusals = self.refusals.iter().flat_map(|it| it.iter());
        let refusals =
            refusals.map(move |(seqs, by)| Record::Refused { log, seqs, by: by.to_vec() });
        let state = self.clone();
        let state = if extents.iter().all(|extent| extent.shared.is_empty()) {
            Record::State { log, state, extents }
        } else {
            let split = |mut extent: Extent| (std::mem::take(&mut extent.shared), extent);
            Record::SharingState { log, state, extents: extents.into_iter().map(split).collect() }
        };
        [state].into_iter().chain(deaths).chain(ttls).chain(refusals)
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
    /// Ends the journal of one of this many shards after a clean stop.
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

    pub(super) fn write(&self, frames: &[u8], out: &mut Vec<u8>) {
        self.write_before(frames, out);
        out.extend_from_slice(frames);
    }

    /// Writes all of the record but the frames, which must follow.
    pub(super) fn write_before(&self, frames: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(&[0; HEAD_BYTES]);
        postcard::to_io(self, &mut *out).expect("a vector takes every write");
        let (head, fields) = out[start..].split_at_mut(HEAD_BYTES);
        let length =
            u32::try_from(fields.len() + frames.len()).expect("a record is smaller than 4 GiB");
        let mut sum = crc32fast::Hasher::new();
        sum.update(fields);
        sum.update(frames);
        head[..4].copy_from_slice(&length.to_le_bytes());
        head[4..8].copy_from_slice(&sum.finalize().to_le_bytes());
        let check = crc32fast::hash(&head[..8]);
        head[8..].copy_from_slice(&check.to_le_bytes());
    }
}

/// A record as read, with its messages if it has any.
pub(super) struct DecodedRecord {
    pub record: Record,
    pub batch: Option<Batch>,
    /// The offset after the record.
    pub end: usize,
}

impl DecodedRecord {
    /// Whether this is the sync marker of a write that began at `at` of `name`.
    pub(super) fn is_sync_marker(&self, name: FileName, at: usize) -> bool {
        matches!(self.record, Record::Synced { file, offset } if (file, offset) == (name, at as u64))
    }
}

/// The length and the checksum of the body of the record at `offset`.
fn read_head(bytes: &[u8], offset: usize) -> Result<(usize, u32), &'static str> {
    let head = bytes[offset..].first_chunk::<HEAD_BYTES>().ok_or("a record is cut short")?;
    let [length, sum, check] = [0, 1, 2].map(|n| u32::from_le_bytes(head.as_chunks().0[n]));
    if crc32fast::hash(&head[..8]) != check {
        return Err("a record's head fails its checksum");
    }
    Ok((length as usize, sum))
}

/// Where the record at `offset` ends, if its head is sound.
pub(super) fn declared_end(bytes: &[u8], offset: usize) -> Option<usize> {
    read_head(bytes, offset).ok().map(|(length, _)| offset + HEAD_BYTES + length)
}

fn read_body(bytes: &[u8], offset: usize) -> Result<&[u8], &'static str> {
    let (length, sum) = read_head(bytes, offset)?;
    let body = bytes[offset + HEAD_BYTES..].get(..length).ok_or("a record is cut short")?;
    if crc32fast::hash(body) == sum { Ok(body) } else { Err("a record fails its checksum") }
}

/// Whether the record at `offset` was written whole, so that no crash explains a flaw in it.
pub(super) fn is_whole(bytes: &[u8], offset: usize) -> bool {
    read_body(bytes, offset).is_ok()
}

/// The record at `offset`, or what is wrong with it.
pub(super) fn read(bytes: &Bytes, offset: usize) -> Result<DecodedRecord, &'static str> {
    let entry = read_unchecked_messages(bytes, offset)?;
    match &entry.batch {
        Some(batch) if !batch.is_well_formed() => Err("a record's messages are malformed"),
        _ => Ok(entry),
    }
}

/// Like [`read`], but relies on the checksum for the messages' frames. Deliveries use this.
pub(super) fn read_unchecked_messages(
    bytes: &Bytes,
    offset: usize,
) -> Result<DecodedRecord, &'static str> {
    let body = read_body(bytes, offset)?;
    let (record, frames) = Record::decode(body).ok_or("an unknown record")?;
    if !record.is_valid() {
        return Err("a record holds impossible numbers");
    }
    let parse =
        |meta| Batch::parse(bytes.slice_ref(frames), meta).ok_or("a record's messages are cut");
    let batch = record.meta().map(parse).transpose()?;
    Ok(DecodedRecord { record, batch, end: offset + HEAD_BYTES + body.len() })
}

/// Whether a sync marker stands at `offset` of `bytes`, which are `file` from `base` on. It takes
/// constant time, whatever a message that lies there pretends to be.
pub(super) fn is_sync_marker(file: FileName, base: usize, bytes: &Bytes, offset: usize) -> bool {
    let length = bytes[offset..].first_chunk().map(|it| u32::from_le_bytes(*it));
    length.is_some_and(|length| (1..=SYNC_MARKER_MAX_BYTES).contains(&length))
        && read(bytes, offset).is_ok_and(|entry| entry.is_sync_marker(file, base + offset))
}

/// The first sound record that begins after `offset`, and where.
pub(super) fn find_after(bytes: &Bytes, offset: usize) -> Option<(usize, DecodedRecord)> {
    (offset + 1..bytes.len()).find_map(|at| Some((at, read(bytes, at).ok()?)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::testing::*;

    #[test]
    fn record_reads_back_and_any_changed_or_missing_byte_is_noticed() {
        let (mut bytes, batch) = (Vec::new(), batch(1));
        let position = BatchPosition { log: LOG, seq: 5, stamp: Stamp::default() };
        Record::Enqueued(position, batch.meta).write(batch.frames(), &mut bytes);
        let decoded = read(&bytes.clone().into(), 0).unwrap();
        assert_eq!((decoded.end, decoded.batch.unwrap().frames()), (bytes.len(), batch.frames()));
        for at in 0..bytes.len() {
            assert!(read(&bytes[..at].to_vec().into(), 0).is_err());
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            assert!(read(&changed.into(), 0).is_err());
        }
    }
}
