//! Extents: the parts of a segment that belong to one log.
//!
//! An extent is a row of records. A batch that only this log held is there itself, as `Copied`. A
//! batch that several logs held is written once, as `Shared`, and each log has a `Referenced`.
//! Shared records have files of their own, so references can be rewritten without them. The logs of a
//! wide fanout share their references too, in [`super::lists`].

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::disk::{Damage, DiskOp, FileName};
use super::framing::{DecodedRecord, HEAD_BYTES, Salt};
use super::record::{BatchPosition, LogKey, Record};
use super::write_buffer::WriteBuffer;
use crate::base::ranges::Ranges;
use crate::base::settings::Budget;
use crate::message::{Batch, BatchMeta};

/// What a `Shared` record has before its frames.
const SHARED_PREFIX_BYTES: u32 = HEAD_BYTES as u32 + 1;
/// How many extents' worth of shared messages a packed extent may refer to.
const PACKED_EXTENTS: usize = 256;

/// What counts towards the size of an extent.
#[derive(Clone, Copy)]
pub(super) enum Packing {
    /// All its messages, so that they are read, moved and dropped in small steps.
    Loose,
    /// Little but its own records, so that a wide fanout has a small index.
    Packed,
}

/// A part of a segment that is read in one go. It holds every message of `seqs` that was live when
/// it was written.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Extent {
    pub seqs: Range<u64>,
    pub file: FileName,
    pub offset: u64,
    pub bytes: u32,
    pub count: u32,
    pub body_bytes: u32,
    /// When its newest message was enqueued.
    pub last_ms: u64,
    /// One for each file that its references point into. [`Record::SharingState`] stores them.
    #[serde(skip)]
    pub shared: Box<[SharedSpan]>,
    /// How many of its messages are live.
    #[serde(skip)]
    pub live: u32,
    /// The extent is synced once this many barriers have completed.
    #[serde(skip)]
    pub barrier: u32,
    #[serde(skip)]
    pub loading: bool,
    /// Whether its messages leave it for memory when it has been read.
    #[serde(skip)]
    pub is_moving: bool,
    /// Whether it is a part of a list. A start knows that only of lists that several logs still have.
    #[serde(skip)]
    pub is_list: bool,
}

/// Where an extent's references point in one file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SharedSpan {
    pub file: FileName,
    /// From the first such record to the last. Other records may lie between.
    pub offsets: Range<u64>,
    /// What the extent's messages take of those records.
    pub bytes: u32,
    /// The part of that which the extent's log wrote. No two logs count the same bytes.
    pub written_bytes: u32,
}

/// Where a `Shared` record lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Location {
    pub file: FileName,
    pub offset: u64,
    pub bytes: u32,
}

impl Location {
    pub(super) fn end_offset(self) -> u64 {
        self.offset + u64::from(self.bytes)
    }

    /// This and `next` as one, if that follows it.
    pub(super) fn joined(self, next: Self) -> Option<Self> {
        ((self.file, self.end_offset()) == (next.file, next.offset))
            .then(|| Self { bytes: self.bytes + next.bytes, ..self })
    }

    pub(super) fn read(self) -> DiskOp {
        DiskOp::Read { file: self.file, offset: self.offset, bytes: self.bytes as usize }
    }

    pub(super) fn damage(self, cause: &'static str) -> Damage {
        Damage { file: self.file, offset: self.offset, cause }
    }

    /// The frames of the record, which `bytes` begin with.
    pub(super) fn decode(self, bytes: &Bytes) -> Result<Bytes, Damage> {
        match Salt::NONE.read_unchecked_messages(bytes, 0).map_err(|cause| self.damage(cause))? {
            DecodedRecord { record: Record::Shared, batch: Some(batch), end }
                if end == self.bytes as usize =>
            {
                Ok(batch.frames().clone())
            }
            _ => Err(self.damage("a record is not the one that a reference names")),
        }
    }
}

/// Messages of a `Shared` record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Reference {
    pub record: Location,
    /// Which bytes of the record's frames they are.
    pub frames: Range<u32>,
    pub count: u32,
    pub body_bytes: u32,
    pub meta: BatchMeta,
    /// Whether the record was written for this log, as the first of those that have it.
    pub is_writer: bool,
}

impl Reference {
    pub(super) fn new(record: Location, frames: Range<u32>, part: &Batch, is_writer: bool) -> Self {
        let (count, body_bytes) = (part.count(), part.body_bytes() as u32);
        Self { record, frames, count, body_bytes, meta: part.meta, is_writer }
    }

    /// The messages, given the frames of the whole record.
    pub(super) fn resolve(&self, whole: &Bytes) -> Result<Batch, Damage> {
        let frames = whole.get(self.frames.start as usize..self.frames.end as usize);
        let batch = frames.and_then(|frames| Batch::parse(whole.slice_ref(frames), self.meta));
        let batch = batch.filter(|batch| batch.count() == self.count);
        batch.ok_or(self.record.damage("a record has other messages than a reference says"))
    }

    fn span(&self) -> SharedSpan {
        let Self { record, ref frames, .. } = *self;
        let bytes = (frames.end - frames.start).saturating_add(SHARED_PREFIX_BYTES);
        let (offsets, written_bytes) =
            (record.offset..record.end_offset(), if self.is_writer { bytes } else { 0 });
        SharedSpan { file: record.file, offsets, bytes, written_bytes }
    }
}

/// The messages of one record of an extent.
pub(super) enum Stored {
    Inline(Batch),
    Shared(Reference),
}

/// A record of an extent that has been read.
pub(super) struct ExtentRecord {
    pub place: BatchPosition,
    pub stored: Stored,
    /// Where it begins in the extent.
    offset: u32,
}

/// Where a record begins in its extent, and a number that none of its messages is below.
#[derive(Clone, Copy)]
pub(super) struct RecordStart {
    pub offset: u32,
    pub seq: u64,
}

impl ExtentRecord {
    pub(super) fn start(&self) -> RecordStart {
        RecordStart { offset: self.offset, seq: self.place.seq }
    }

    pub(super) fn seqs(&self) -> Range<u64> {
        self.stored.seqs(self.place.seq)
    }
}

impl Stored {
    /// `None` for a record that names no place in an extent.
    pub(super) fn of(decoded: DecodedRecord) -> Option<(BatchPosition, Self)> {
        match decoded.record {
            Record::Copied(place, _) => Some((place, Self::Inline(decoded.batch?))),
            Record::Referenced(place, reference) => Some((place, Self::Shared(reference))),
            _ => None,
        }
    }

    /// Adds its record to a write.
    pub(super) fn push(&self, place: BatchPosition, buffer: &mut WriteBuffer) {
        match self {
            Self::Inline(batch) => buffer.push(&Record::Copied(place, batch.meta), Some(batch)),
            Self::Shared(reference) => {
                buffer.push(&Record::Referenced(place, reference.clone()), None)
            }
        }
    }

    pub(super) fn seqs(&self, first: u64) -> Range<u64> {
        let count = match self {
            Self::Inline(batch) => batch.count(),
            Self::Shared(reference) => reference.count,
        };
        first..first + u64::from(count)
    }

    pub(super) fn frame_bytes(&self) -> usize {
        match self {
            Self::Inline(batch) => batch.frames().len(),
            Self::Shared(reference) => reference.frames.len(),
        }
    }
}

impl Extent {
    /// An extent without messages or bytes.
    pub(super) fn empty(seq: u64, file: FileName, offset: u64) -> Self {
        Self {
            seqs: seq..seq,
            file,
            offset,
            bytes: 0,
            count: 0,
            body_bytes: 0,
            last_ms: 0,
            shared: Box::default(),
            live: 0,
            barrier: 0,
            loading: false,
            is_moving: false,
            is_list: false,
        }
    }

    /// Counts a batch in, all but the bytes of its record.
    pub(super) fn add(&mut self, place: BatchPosition, stored: &Stored) {
        let body_bytes = match stored {
            Stored::Inline(batch) => batch.body_bytes() as u32,
            Stored::Shared(reference) => reference.body_bytes,
        };
        self.seqs.end = stored.seqs(place.seq).end;
        self.count += (self.seqs.end - place.seq) as u32;
        self.body_bytes = self.body_bytes.saturating_add(body_bytes);
        self.last_ms = self.last_ms.max(place.stamp.at_ms);
        if let Stored::Shared(reference) = stored {
            self.add_span(reference.span());
        }
    }

    pub(super) fn add_span(&mut self, new: SharedSpan) {
        match self.shared.iter_mut().find(|span| span.file == new.file) {
            Some(SharedSpan { offsets, bytes, written_bytes, .. }) => {
                *offsets = offsets.start.min(new.offsets.start)..offsets.end.max(new.offsets.end);
                *bytes = bytes.saturating_add(new.bytes);
                *written_bytes = written_bytes.saturating_add(new.written_bytes);
            }
            None => self.shared = self.shared.iter().cloned().chain([new]).collect(),
        }
    }

    pub(super) fn end_offset(&self) -> u64 {
        self.offset + u64::from(self.bytes)
    }

    pub(super) fn at(self, Location { file, offset, bytes }: Location) -> Self {
        Self { file, offset, bytes, ..self }
    }

    pub(super) fn location(&self) -> Location {
        Location { file: self.file, offset: self.offset, bytes: self.bytes }
    }

    pub(super) fn referred_bytes(&self) -> usize {
        self.shared.iter().map(|span| span.bytes as usize).sum()
    }

    /// Its own bytes, and those that it refers to.
    pub(super) fn total_bytes(&self) -> usize {
        self.bytes as usize + self.referred_bytes()
    }

    /// Whether it is one large message, whose read needs a lease.
    pub(super) fn is_large(&self, budget: &Budget) -> bool {
        self.count == 1 && self.total_bytes() >= budget.large_bytes
    }

    /// Whether it refers to more than is read at once.
    pub(super) fn is_packed(&self, budget: &Budget) -> bool {
        self.count > 1 && self.referred_bytes() > budget.extent_bytes
    }

    /// Extents can be one if the sum of this is at most [`Budget::extent_bytes`]. A large message stays alone.
    pub(super) fn size_bytes(&self, packing: Packing, budget: &Budget) -> usize {
        match packing {
            Packing::Packed if !self.is_large(budget) => {
                self.bytes as usize + self.referred_bytes() / PACKED_EXTENTS
            }
            _ => self.total_bytes(),
        }
    }

    /// The files that a read of it needs. One may come twice.
    pub(super) fn files(&self) -> impl Iterator<Item = FileName> {
        self.shared.iter().map(|span| span.file).chain([self.file])
    }

    /// Whether `next` follows it in its file, and the two are small enough to be one.
    pub(super) fn is_continued_by(&self, next: &Self, packing: Packing, budget: &Budget) -> bool {
        (self.file, self.end_offset()) == (next.file, next.offset)
            && (!next.is_list || self.seqs.end == next.seqs.start)
            && self.size_bytes(packing, budget) + next.size_bytes(packing, budget)
                <= budget.extent_bytes
    }

    /// This extent and the one that continues it in its file, as one.
    pub(super) fn joined(mut self, next: Self) -> Self {
        next.shared.iter().for_each(|span| self.add_span(span.clone()));
        Self {
            seqs: self.seqs.start..next.seqs.end,
            bytes: self.bytes + next.bytes,
            count: self.count + next.count,
            body_bytes: self.body_bytes + next.body_bytes,
            last_ms: self.last_ms.max(next.last_ms),
            barrier: next.barrier,
            ..self
        }
    }

    /// What is left of it without the records before `rest`, unless that is nothing.
    pub(super) fn tail(&self, rest: &[ExtentRecord]) -> Option<Self> {
        let first = rest.first()?;
        let mut tail =
            Self::empty(first.place.seq, self.file, self.offset + u64::from(first.offset));
        rest.iter().for_each(|record| tail.add(record.place, &record.stored));
        Some(Self {
            bytes: self.bytes - first.offset,
            barrier: self.barrier,
            is_list: self.is_list,
            ..tail
        })
    }

    /// The live part of `bytes`, if all messages are taken to be of one size.
    pub(super) fn live_part(&self, bytes: u64) -> u64 {
        (u128::from(bytes) * u128::from(self.live)).div_ceil(self.count.max(1).into()) as u64
    }

    fn names(&self, stored: &Stored) -> bool {
        let Stored::Shared(Reference { record, .. }) = stored else { return true };
        self.shared.iter().any(|span| span.file == record.file)
    }

    pub(super) fn first_record(&self) -> RecordStart {
        RecordStart { offset: 0, seq: self.seqs.start }
    }

    /// Its records from `first` on, with which `bytes` begin, each checked against the index. Nothing
    /// must be taken after an error.
    pub(super) fn records_from(
        &self,
        first: RecordStart,
        key: LogKey,
        bytes: &Bytes,
        live: &Ranges,
    ) -> impl Iterator<Item = Result<ExtentRecord, Damage>> {
        let decode = move |RecordStart { offset, seq }| {
            let damage =
                |cause| Damage { file: self.file, offset: self.offset + u64::from(offset), cause };
            let at = (offset - first.offset) as usize;
            let decoded = Salt::NONE.read_unchecked_messages(bytes, at).map_err(damage)?;
            let end = first.offset + decoded.end as u32;
            let fits = |(place, stored): &(BatchPosition, Stored)| {
                place.log == key
                    && seq <= place.seq
                    && stored.seqs(place.seq).end <= self.seqs.end
                    && !live.overlaps(seq..place.seq)
                    && self.names(stored)
            };
            let found = match decoded.record {
                Record::Listed(entry) => Some(entry.placed(key, seq)),
                _ => Stored::of(decoded),
            };
            let (place, stored) = found
                .filter(fits)
                .ok_or_else(|| damage("a record is not the one that the index names"))?;
            Ok((ExtentRecord { place, stored, offset }, end))
        };
        let mut next = first;
        std::iter::from_fn(move || {
            let decoded = (next.offset < self.bytes).then(|| decode(next))?;
            Some(decoded.map(|(record, offset)| {
                next = RecordStart { offset, seq: record.seqs().end };
                record
            }))
        })
    }

    /// All its records. They must have all its messages of `live`.
    pub(super) fn decode(
        &self,
        key: LogKey,
        bytes: &Bytes,
        live: &Ranges,
    ) -> Result<Vec<ExtentRecord>, Damage> {
        let records: Vec<_> =
            self.records_from(self.first_record(), key, bytes, live).collect::<Result<_, _>>()?;
        let count: u64 = records.iter().map(|it| it.seqs().end - it.place.seq).sum();
        let end = records.last().map_or(self.seqs.start, |it| it.seqs().end);
        if count != u64::from(self.count) || live.overlaps(end..self.seqs.end) {
            return Err(self.location().damage("an extent has other messages than the index says"));
        }
        Ok(records)
    }
}
