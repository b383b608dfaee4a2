//! The messages of a log that are in memory, and the count of what they pin.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::{Rc, Weak};

use bytes::Bytes;

use super::lists::WIDE_LOGS;
use super::record::{BATCH_RECORD_BYTES, Stamp};
use super::sharing::DiskCopies;
use crate::base::ids::QueueId;
use crate::base::ranges::Ranges;
use crate::base::seq_map::SeqMap;
use crate::message::{Batch, Passed};

/// What a chunk takes beside its frames, in a B-tree whose nodes are half full.
pub(super) const CHUNK_OVERHEAD_BYTES: usize = 2 * size_of::<(u64, Chunk)>();
/// What a buffer takes beside its bytes: its charge, and the reference counts of both.
const BUFFER_OVERHEAD_BYTES: usize = size_of::<Charge>() + 48;
/// How many chunks stand for a log when it is asked how much of it other logs hold too.
const SAMPLE_CHUNKS: usize = 16;

/// The bytes that one shard's chunks keep alive.
#[derive(Clone, Default)]
pub(super) struct MemoryMeter(Rc<Cell<usize>>);

impl MemoryMeter {
    pub(super) fn bytes(&self) -> usize {
        self.0.get()
    }

    /// For a buffer that only one log will hold.
    pub(super) fn charge(&self, bytes: usize) -> MemoryCharge {
        self.charge_frames(bytes, Bytes::new(), OnceCell::new())
    }

    /// For a batch of which any number of logs may take all or a part.
    pub(super) fn charge_batch(&self, batch: &Batch) -> MemoryCharge {
        let bytes = if batch.is_leased() { 0 } else { batch.pinned_bytes() };
        self.charge_frames(bytes, batch.frames().clone(), OnceCell::new())
    }

    /// For the frames of a `Shared` record.
    pub(super) fn charge_stored(&self, frames: Bytes, copies: DiskCopies) -> MemoryCharge {
        self.charge_frames(frames.len(), frames, copies.into())
    }

    /// For the frames of a `Shared` record that a lease covers.
    pub(super) fn charge_leased(&self, frames: Bytes, copies: DiskCopies) -> MemoryCharge {
        self.charge_frames(0, frames, copies.into())
    }

    fn charge_frames(
        &self,
        bytes: usize,
        frames: Bytes,
        copies: OnceCell<DiskCopies>,
    ) -> MemoryCharge {
        let bytes = bytes + BUFFER_OVERHEAD_BYTES;
        self.0.update(|held| held + bytes);
        MemoryCharge::new(Rc::new(Charge {
            meter: self.clone(),
            bytes,
            frames,
            copies,
            audience: None.into(),
        }))
    }
}

struct Charge {
    meter: MemoryMeter,
    bytes: usize,
    /// What logs may share. Holding the frames keeps their address unique.
    frames: Bytes,
    /// Set once a `Shared` record has some of `frames`.
    copies: OnceCell<DiskCopies>,
    audience: Cell<Option<QueueId>>,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.meter.0.update(|held| held - self.bytes);
    }
}

/// A share in one buffer, which counts once however many chunks lie in it.
pub struct MemoryCharge(Rc<Charge>);

impl MemoryCharge {
    fn new(charge: Rc<Charge>) -> Self {
        charge.meter.0.update(|held| held + CHUNK_OVERHEAD_BYTES);
        Self(charge)
    }

    pub(super) fn frames(&self) -> &Bytes {
        &self.0.frames
    }

    /// Whether a lease counts the frames, in the place of this.
    pub(super) fn is_leased(&self) -> bool {
        self.0.bytes == BUFFER_OVERHEAD_BYTES && !self.0.frames.is_empty()
    }

    /// Takes note that a log of this queue has a share.
    #[inline]
    pub(super) fn note_holder(&self, queue: QueueId) {
        if Rc::strong_count(&self.0) > WIDE_LOGS && self.0.audience.get().is_none() {
            self.0.audience.set(Some(queue));
        }
    }

    /// The queue with which the holders became many, if they have. See [`super::lists::OpenLists`].
    pub(super) fn audience(&self) -> Option<QueueId> {
        self.0.audience.get()
    }

    pub(super) fn downgrade(&self) -> WeakCharge {
        WeakCharge(Rc::downgrade(&self.0))
    }

    /// Where the batch lies in the frames, if other chunks share those or did when they spilled.
    pub(super) fn shared_range(&self, batch: &Batch) -> Option<Range<u32>> {
        if Rc::strong_count(&self.0) == 1 && self.0.copies.get().is_none() {
            return None;
        }
        let start = batch.frames().as_ptr().addr().checked_sub(self.0.frames.as_ptr().addr())?;
        let end = start + batch.frames().len();
        (end <= self.0.frames.len()).then_some(start as u32..end as u32)
    }

    pub(super) fn copies(&self) -> &DiskCopies {
        self.0.copies.get_or_init(DiskCopies::default)
    }
}

/// Adds up what some chunks keep in memory, as the meter counts it.
#[derive(Default)]
pub(super) struct KeptBytes {
    buffers: BTreeSet<*const Charge>,
    total: usize,
}

impl KeptBytes {
    /// Returns how much the chunk adds.
    pub(super) fn add(&mut self, chunk: &Chunk) -> usize {
        let is_new = self.buffers.insert(Rc::as_ptr(&chunk.charge.0));
        let bytes = CHUNK_OVERHEAD_BYTES + if is_new { chunk.charge.0.bytes } else { 0 };
        self.total += bytes;
        bytes
    }

    pub(super) fn total(&self) -> usize {
        self.total
    }
}

/// Finds a buffer again for as long as a chunk holds it.
pub(super) struct WeakCharge(Weak<Charge>);

impl WeakCharge {
    pub(super) fn upgrade(&self) -> Option<MemoryCharge> {
        self.0.upgrade().map(MemoryCharge::new)
    }
}

impl Clone for MemoryCharge {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl Drop for MemoryCharge {
    fn drop(&mut self) {
        self.0.meter.0.update(|held| held - CHUNK_OVERHEAD_BYTES);
    }
}

/// Whether a segment has a copy of a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Backing {
    /// The chunk is in no segment, so it must stay in memory.
    Unsaved,
    /// The chunk is being written to a segment.
    Writing,
    /// The chunk was read from a segment, so it can be evicted at any time.
    Saved,
}

/// A batch in its place in a log. Some of its messages may be settled.
pub struct Chunk {
    pub seq: u64,
    pub batch: Batch,
    pub stamp: Stamp,
    pub(super) backing: Backing,
    /// Where the last `take` ended, and the next one usually begins.
    passed: Passed,
    pub(super) charge: MemoryCharge,
}

impl Chunk {
    pub(super) fn new(
        seq: u64,
        batch: Batch,
        stamp: Stamp,
        backing: Backing,
        charge: MemoryCharge,
    ) -> Self {
        Self { seq, batch, stamp, backing, passed: Passed::default(), charge }
    }

    pub fn seqs(&self) -> Range<u64> {
        self.seq..self.seq + u64::from(self.batch.count())
    }

    /// The first messages of `seqs`, as far as this chunk holds them. It stops after the message
    /// with which their frames reach `frame_bytes`.
    #[inline]
    pub fn take(&mut self, seqs: Range<u64>, frame_bytes: usize) -> Batch {
        self.batch.part(&mut self.passed, seqs.start - self.seq, seqs.end - seqs.start, frame_bytes)
    }

    /// Whether the last `take` reached the end, so that its reader has no more use for the chunk.
    pub(super) fn is_read_through(&self) -> bool {
        self.passed.count == self.batch.count()
    }

    /// The parts that are in `live`, each with its first sequence number.
    pub(super) fn live_parts(&self, live: &Ranges) -> impl Iterator<Item = (u64, Batch)> {
        parts_within(self.seq, self.batch.clone(), live)
    }

    pub(super) fn is_shared(&self) -> bool {
        self.charge.shared_range(&self.batch).is_some()
    }

    /// About what it takes in a file.
    pub(super) fn stored_bytes(&self) -> usize {
        self.batch.frames().len() + BATCH_RECORD_BYTES
    }

    fn weight(&self) -> usize {
        self.batch.frames().len() + CHUNK_OVERHEAD_BYTES
    }
}

/// The parts of a batch, numbered from `seq`, that are in `wanted`.
pub(super) fn parts_within(
    mut seq: u64,
    mut batch: Batch,
    wanted: &Ranges,
) -> impl Iterator<Item = (u64, Batch)> {
    wanted.within(seq..seq + u64::from(batch.count())).map(move |(part, ())| {
        batch.skip(part.start - seq);
        seq = part.end;
        (part.start, batch.split_to(part.end - part.start, usize::MAX))
    })
}

/// A log's chunks, which do not overlap. The key is the number after a chunk's last message.
#[derive(Default)]
pub(super) struct Cache {
    chunks: SeqMap<Chunk>,
    /// The weight of the chunks of each `Backing`. A shared buffer counts in every log.
    weights: [usize; 3],
    /// About what the chunks that are in no segment will take there.
    unsaved_bytes: usize,
}

impl Cache {
    pub(super) fn weight(&self, backing: Backing) -> usize {
        self.weights[backing as usize]
    }

    pub(super) fn unsaved_bytes(&self) -> usize {
        self.unsaved_bytes
    }

    /// About how much of `weight` is what `part` gives for each chunk, going by the newest.
    fn estimate(&self, weight: usize, part: impl Fn(&Chunk) -> usize) -> usize {
        let sample = || self.chunks.after(0).map(|it| it.1).rev().take(SAMPLE_CHUNKS);
        weight * sample().map(part).sum::<usize>()
            / sample().map(Chunk::weight).sum::<usize>().max(1)
    }

    /// About how much of the unsaved weight no other log has.
    pub(super) fn unshared_weight(&self) -> usize {
        let unshared = |chunk: &Chunk| if chunk.is_shared() { 0 } else { chunk.weight() };
        self.estimate(self.weight(Backing::Unsaved), unshared)
    }

    /// About how much memory `weight` stands for, if each holder of a buffer counts its share.
    pub(super) fn fair_share(&self, weight: usize) -> usize {
        self.estimate(weight, |chunk| {
            let holders = if chunk.is_shared() { Rc::strong_count(&chunk.charge.0) } else { 1 };
            chunk.batch.frames().len() / holders + CHUNK_OVERHEAD_BYTES
        })
    }

    pub(super) fn insert(&mut self, chunk: Chunk) {
        debug_assert!(self.overlapping(chunk.seqs()).next().is_none(), "chunks do not overlap");
        self.weights[chunk.backing as usize] += chunk.weight();
        if chunk.backing != Backing::Saved {
            self.unsaved_bytes += chunk.stored_bytes();
        }
        let replaced = self.chunks.insert(chunk.seqs().end, chunk);
        assert!(replaced.is_none(), "chunks do not overlap");
    }

    #[inline]
    pub(super) fn holding(&mut self, seq: u64) -> Option<&mut Chunk> {
        let (_, chunk) = self.chunks.after_mut(seq).next()?;
        (chunk.seq <= seq).then_some(chunk)
    }

    pub(super) fn overlapping(&self, seqs: Range<u64>) -> impl Iterator<Item = &Chunk> {
        let later = self.chunks.after(seqs.start).map(|(_, chunk)| chunk);
        later.take_while(move |chunk| chunk.seq < seqs.end && !seqs.is_empty())
    }

    /// Frees the room of chunks that have left, which counts with thousands of logs.
    pub(super) fn shrink(&mut self) {
        self.chunks.shrink();
    }

    pub(super) fn last(&self) -> Option<&Chunk> {
        self.chunks.up_to(u64::MAX).map(|it| it.1)
    }

    /// Removes the chunks that overlap `seqs` and are `unwanted`.
    #[inline]
    pub(super) fn remove_if(&mut self, mut seqs: Range<u64>, unwanted: impl Fn(&Chunk) -> bool) {
        loop {
            let found = self.overlapping(seqs.clone()).find(|chunk| unwanted(chunk));
            let Some(end) = found.map(|chunk| chunk.seqs().end) else { return };
            if let Some(chunk) = self.chunks.remove(end) {
                self.weights[chunk.backing as usize] -= chunk.weight();
                if chunk.backing != Backing::Saved {
                    self.unsaved_bytes -= chunk.stored_bytes();
                }
            }
            if end >= seqs.end {
                return;
            }
            seqs.start = end;
        }
    }

    /// Marks chunks that are in no segment as being written, or no longer so.
    pub(super) fn set_backing(&mut self, seqs: Range<u64>, backing: Backing) {
        let later = self.chunks.after_mut(seqs.start).map(|(_, chunk)| chunk);
        for chunk in later.take_while(|chunk| chunk.seq < seqs.end) {
            self.weights[chunk.backing as usize] -= chunk.weight();
            self.weights[backing as usize] += chunk.weight();
            chunk.backing = backing;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::testing::batch;

    #[test]
    fn shared_buffer_counts_once_and_until_its_last_chunk_goes() {
        let meter = MemoryMeter::default();
        let first = meter.charge(5000 - BUFFER_OVERHEAD_BYTES);
        let second = first.clone();
        assert_eq!(meter.bytes(), 5000 + 2 * CHUNK_OVERHEAD_BYTES);
        drop(first);
        assert_eq!(meter.bytes(), 5000 + CHUNK_OVERHEAD_BYTES);
        drop(second);
        assert_eq!(meter.bytes(), 0);
    }

    #[test]
    fn chunk_gives_messages_in_any_order_up_to_its_end_or_the_size() {
        let charge = MemoryMeter::default().charge(0);
        let mut chunk = Chunk::new(10, batch(5), Stamp::default(), Backing::Unsaved, charge);
        assert_eq!(chunk.take(12..14, usize::MAX).count(), 2);
        assert_eq!(chunk.take(11..99, usize::MAX).count(), 4);
        assert_eq!(chunk.take(10..15, 1).count(), 1);
    }
}
