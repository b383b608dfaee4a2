//! Spilling: moving messages from memory to segments, and choosing which logs do so.

use std::collections::{BTreeSet, VecDeque};

use super::Store;
use super::cache::{Backing, Chunk};
use super::disk::{FileName, Job, JobKind};
use super::extent::{Extent, Location, Reference, Stored};
use super::log::Log;
use super::merge::Merge;
use super::record::{BatchPosition, LogKey, Record};
use super::segments::{Segments, Writer};
use super::sharing::DiskCopy;
use super::write_buffer::WriteBuffer;
use crate::base::settings::Budget;
use crate::message::Batch;

/// A log that spills this many extents' worth of its own gets a file to itself. So a checkpoint
/// has at most one file to sync for each such amount, and one for all the rest.
const ALONE_EXTENTS: usize = 4;
/// Encoding a record takes about as long as copying this many bytes. It counts against the budget
/// for writes, so that a turn stays short even if it spills nothing but references.
const RECORD_COST_BYTES: usize = 128;

pub(super) struct Spills {
    /// The logs whose `spill_below` is set.
    waiting: VecDeque<LogKey>,
    alone_bytes: usize,
    /// The cost of the writes that are under way.
    writing_bytes: usize,
    /// How many writes have failed. One that is under way when another fails counts as failed,
    /// since it may refer to what the other was to write.
    pub failures: u64,
    /// Segments of durable logs that have been written since the last barrier began.
    pub unsynced: BTreeSet<FileName>,
    /// Set from a refused write until the next tick.
    pub refused: bool,
    /// When the logs may next be searched for memory to free.
    pub next_eviction_ms: u64,
}

impl Spills {
    pub(super) fn new(budget: &Budget) -> Self {
        Self {
            waiting: VecDeque::new(),
            alone_bytes: ALONE_EXTENTS * budget.extent_bytes,
            writing_bytes: 0,
            failures: 0,
            unsynced: BTreeSet::new(),
            refused: false,
            next_eviction_ms: 0,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.writing_bytes == 0
    }

    /// Queues a spill of all that the log now holds only in memory.
    pub(super) fn request(&mut self, key: LogKey, log: &mut Log) {
        if log.cache.weight(Backing::Unsaved) > 0
            && log.spill_below.replace(log.state.next_seq).is_none()
        {
            log.spills_alone = log.cache.unshared_weight() >= self.alone_bytes;
            self.waiting.push_back(key);
        }
    }
}

/// One write to a segment, with the extents of any number of logs, and one of what they share.
#[derive(Debug)]
pub(super) struct Spill {
    pub file: FileName,
    offset: u64,
    pub is_durable: bool,
    extents: Vec<(LogKey, Extent)>,
    /// Extents that take the place of others.
    merged: Vec<(Merge, Extent)>,
    /// The file of the `Shared` records that are written with it, and where they begin.
    shared: Option<(FileName, u64)>,
    /// The files, and those that the extents refer to.
    held: BTreeSet<FileName>,
    cost_bytes: usize,
    /// [`Spills::failures`] when it began.
    failures: u64,
}

#[derive(Default)]
struct Buffers {
    extents: WriteBuffer,
    shared: WriteBuffer,
}

fn writer_of(key: LogKey, log: &Log) -> Writer {
    match log.spills_alone {
        true => Writer::LargeLog(key),
        false => Writer::SmallLogs { are_durable: log.durable },
    }
}

impl Store {
    /// Frees memory, from the largest logs first, until a quarter of the budget is spare.
    pub(super) fn free_memory(&mut self, now_ms: u64) {
        let held_bytes = self.meter.bytes();
        if held_bytes <= self.budget.cache_bytes || now_ms < self.spills.next_eviction_ms {
            return;
        }
        // The search takes time in proportion to the logs, so many logs make it rarer.
        self.spills.next_eviction_ms = now_ms + 1 + self.activity.holders().len() as u64 / 2000;
        let sizes = self.activity.holders().map(|key| (self.logs[&key].cached_bytes(), key));
        let mut sizes: Vec<_> = sizes.filter(|&(bytes, _)| bytes > 0).collect();
        sizes.sort_unstable_by_key(|&size| std::cmp::Reverse(size));
        let mut excess_bytes = held_bytes - self.budget.cache_bytes * 3 / 4;
        for (_, key) in sizes {
            let log = self.logs.get_mut(&key).expect("a holder is a log");
            excess_bytes = excess_bytes.saturating_sub(log.cache.fair_share(log.cached_bytes()));
            log.evict_saved();
            self.spills.request(key, log);
            if excess_bytes == 0 {
                break;
            }
        }
    }

    /// Starts as many writes as the budget allows.
    pub(super) fn start_spills(&mut self) {
        // An extent must not have messages that a checkpoint leaves out.
        if !self.withheld.is_empty() && self.space.allows_spills() {
            for key in &self.spills.waiting {
                if let Some((first, log)) =
                    self.withheld.first_seq(*key).zip(self.logs.get_mut(key))
                {
                    log.spill_below = log.spill_below.min(Some(first));
                }
            }
        }
        while !self.spills.refused
            && self.space.allows_spills()
            && self.spills.writing_bytes < self.budget.writing_bytes
            && let Some(&key) = self.spills.waiting.front()
        {
            match self.logs.get_mut(&key) {
                Some(log) if unsaved_chunks(log).next().is_some() => {
                    let (writer, is_durable) = (writer_of(key, log), log.durable);
                    self.start_spill(writer, is_durable);
                }
                log => {
                    log.into_iter().for_each(|log| log.spill_below = None);
                    self.spills.waiting.pop_front();
                }
            }
        }
    }

    fn begin_spill(&mut self, writer: Writer, is_durable: bool) -> Spill {
        let (file, offset) = self.segments.begin_write(writer, self.budget.segment_bytes);
        Spill {
            file,
            offset,
            is_durable,
            extents: Vec::new(),
            merged: Vec::new(),
            shared: None,
            held: [file].into(),
            cost_bytes: 0,
            failures: self.spills.failures,
        }
    }

    fn write_spill(&mut self, spill: Spill, mut buffers: Buffers) {
        let shared = spill.shared.map(|place| (place, &mut buffers.shared));
        let writes = shared.into_iter().chain([((spill.file, spill.offset), &mut buffers.extents)]);
        let steps = writes.map(|((file, offset), buffer)| {
            self.segments.grow(file, buffer.len());
            buffer.write(file, offset)
        });
        let steps = steps.collect();
        self.spills.writing_bytes += spill.cost_bytes;
        self.jobs.push(Job::new(JobKind::Spill(spill), steps));
    }

    /// Starts one write, for as many of the first waiting logs as fit and go to the same file.
    fn start_spill(&mut self, writer: Writer, is_durable: bool) {
        let (mut spill, mut buffers) = (self.begin_spill(writer, is_durable), Buffers::default());
        let Self { budget, spills, segments, .. } = self;
        let fills =
            |offset: u64, it: &WriteBuffer| offset as usize + it.len() >= budget.segment_bytes;
        while let Some(&key) = spills.waiting.front()
            && let Some(log) = self.logs.get_mut(&key).filter(|log| writer_of(key, log) == writer)
        {
            if !spill.add_extent(key, log, budget, &mut buffers, segments) {
                log.spill_below = None;
                spills.waiting.pop_front();
            } else if spill.cost_bytes >= budget.writing_bytes / 4
                || fills(spill.offset, &buffers.extents)
                || spill.shared.is_some_and(|(_, offset)| fills(offset, &buffers.shared))
            {
                spills.waiting.rotate_left(1);
                break;
            }
        }
        self.write_spill(spill, buffers);
    }

    /// Starts one write for merges whose extents have been read.
    pub(super) fn write_merges(&mut self, merges: Vec<Merge>, are_durable: bool) {
        let mut spill = self.begin_spill(Writer::Merges { are_durable }, are_durable);
        let mut buffers = Buffers::default();
        for mut merge in merges {
            let extent = merge.encode(spill.file, spill.offset, &mut buffers.extents);
            spill.merged.push((merge, extent));
        }
        spill.cost_bytes = buffers.extents.len();
        self.write_spill(spill, buffers);
    }

    pub(super) fn spilled(&mut self, spill: Spill, is_written: bool) {
        self.spills.writing_bytes -= spill.cost_bytes;
        let files = spill.shared.map(|it| it.0).into_iter().chain([spill.file]);
        let succeeded = is_written && spill.failures == self.spills.failures;
        if !succeeded {
            self.spills.refused = true;
            self.spills.failures += u64::from(spill.failures == self.spills.failures);
            files.clone().for_each(|file| self.segments.seal(file));
        }
        // The runtime keeps a file open from a durable write until its sync.
        if spill.is_durable && is_written {
            self.spills.unsynced.extend(files);
        }
        for (merge, extent) in spill.merged {
            self.end_merge(merge, succeeded.then_some(extent));
        }
        let packing = self.packing();
        for (key, mut extent) in spill.extents {
            let Some(log) = self.logs.get_mut(&key) else { continue };
            self.activity.note_change(key, log);
            let seqs = extent.seqs.clone();
            if !log.live().overlaps(seqs.clone()) {
                continue;
            }
            if !succeeded {
                log.cache.set_backing(seqs.clone(), Backing::Unsaved);
                log.unsaved_from = log.unsaved_from.min(seqs.start);
                self.spills.request(key, log);
                continue;
            }
            log.cache.remove_if(seqs.clone(), |_| true);
            log.cache.shrink();
            extent.barrier = self.checkpoint.next_barrier();
            let before = log.index.joinable(&extent, packing, &self.budget);
            match before.map(|before| before.seqs.end) {
                Some(end) if log.cache.overlapping(end..seqs.start).next().is_none() => {
                    log.index.join(end, extent, &log.state.live, &mut self.segments);
                }
                _ => log.index.insert(extent, &log.state.live, &mut self.segments),
            }
        }
        spill.held.into_iter().for_each(|file| self.segments.release(file));
    }
}

/// The next row of chunks that the log's spill has yet to write.
fn unsaved_chunks(log: &Log) -> impl Iterator<Item = &Chunk> {
    let chunks = log.cache.overlapping(log.unsaved_from..log.spill_below.unwrap_or(0));
    let is_unsaved = |chunk: &&Chunk| chunk.backing == Backing::Unsaved;
    chunks.skip_while(move |chunk| !is_unsaved(chunk)).take_while(is_unsaved)
}

impl Spill {
    /// Encodes the live messages of the log's next unsaved chunks, and marks those as being
    /// written. Returns false if there are none.
    fn add_extent(
        &mut self,
        key: LogKey,
        log: &mut Log,
        budget: &Budget,
        buffers: &mut Buffers,
        segments: &mut Segments,
    ) -> bool {
        let Some(start) = unsaved_chunks(log).next().map(|chunk| chunk.seq) else { return false };
        let next_extent = log.index.after(start).next().map_or(u64::MAX, |it| it.seqs.start);
        let (mut extent, mut records) = (Extent::empty(start, self.file, 0), Vec::new());
        let Buffers { extents: buffer, shared } = buffers;
        let (bytes_before, mut frame_bytes) = (buffer.len() + shared.len(), 0);
        for chunk in unsaved_chunks(log).take_while(|chunk| chunk.seq < next_extent) {
            if frame_bytes > 0 && frame_bytes + chunk.batch.frames().len() > budget.extent_bytes {
                break;
            }
            for (seq, batch) in chunk.live_parts(&log.state.live) {
                let place = BatchPosition { log: key, seq, stamp: chunk.stamp };
                let reference = self.share(key, chunk, &batch, budget, shared, segments);
                let stored =
                    reference.map_or_else(|| Stored::Inline(batch.clone()), Stored::Shared);
                extent.add(place, &stored);
                frame_bytes += batch.frames().len();
                records.push((place, stored));
            }
            extent.seqs.end = chunk.seqs().end;
        }
        let begin = buffer.len();
        self.cost_bytes += records.len() * RECORD_COST_BYTES;
        records.into_iter().for_each(|(place, stored)| stored.push(place, buffer));
        (extent.offset, extent.bytes) = (self.offset + begin as u64, (buffer.len() - begin) as u32);
        self.cost_bytes += buffer.len() + shared.len() - bytes_before;
        log.cache.set_backing(extent.seqs.clone(), Backing::Writing);
        log.unsaved_from = extent.seqs.end;
        self.extents.push((key, extent));
        true
    }

    /// A reference to a part of a chunk, if other logs have it too. The first to come writes it.
    fn share(
        &mut self,
        key: LogKey,
        chunk: &Chunk,
        part: &Batch,
        budget: &Budget,
        buffer: &mut WriteBuffer,
        segments: &mut Segments,
    ) -> Option<Reference> {
        let (frames, copies) = (chunk.charge.shared_range(part)?, chunk.charge.copies());
        let Self { is_durable, failures, .. } = *self;
        let is_usable =
            |it: &DiskCopy| it.failures == failures && segments.takes_references(it.record.file);
        let copy = copies.holding(&frames, is_durable).filter(is_usable).unwrap_or_else(|| {
            let (file, start) = *self.shared.get_or_insert_with(|| {
                let writer = Writer::Shared { are_durable: is_durable };
                let (file, start) = segments.begin_write(writer, budget.segment_bytes);
                if !self.held.insert(file) {
                    segments.release(file);
                }
                (file, start)
            });
            let begin = buffer.len();
            buffer.push(&Record::Shared, Some(part));
            let (offset, bytes) = (start + begin as u64, (buffer.len() - begin) as u32);
            let (record, writer) = (Location { file, offset, bytes }, Some(key));
            let copy = DiskCopy { record, frames: frames.clone(), is_durable, failures, writer };
            copies.insert(copy.clone());
            copy
        });
        if self.held.insert(copy.record.file) {
            segments.hold(copy.record.file);
        }
        let frames = frames.start - copy.frames.start..frames.end - copy.frames.start;
        Some(Reference::new(copy.record, frames, part, copy.writer == Some(key)))
    }
}

#[cfg(test)]
mod tests {
    use crate::store::testing::*;
    use crate::store::{FileKind, Track};

    #[test]
    fn backlog_over_the_budget_blocks_publishers_until_it_has_spilled() {
        let mut test = TestStore::new();
        test.append(100);
        assert!(test.store.is_memory_full());
        test.flush();
        assert_eq!(test.store.held_bytes(), 0);
        test.assert_readable();
        test.settle(0..100);
        test.flush();
        assert_eq!(test.folder.of_kind(FileKind::Segment), []);
    }

    #[test]
    fn refused_spill_keeps_its_messages_and_blocks_publishers_until_a_retry_succeeds() {
        let mut test = TestStore::new();
        test.append(40);
        for job in test.poll() {
            match job.track() {
                Track::Segments => {
                    test.store.complete(job.token, Err(std::io::ErrorKind::StorageFull.into()))
                }
                _ => test.complete(job),
            }
        }
        assert!(test.store.is_disk_full());
        assert!((0..40).all(|seq| test.store.chunk(LOG, seq).is_some()));
        test.store.tick(0);
        test.flush();
        assert!(!test.store.is_disk_full() && test.store.held_bytes() == 0);
        test.assert_readable();
    }

    #[test]
    fn only_the_spills_of_a_durable_log_are_durable() {
        for is_durable in [true, false] {
            let mut test = TestStore::new();
            test.store.open(LOG, is_durable);
            test.append(40);
            let spill = test.poll().into_iter().find(|job| job.track() == Track::Segments);
            assert_eq!(spill.unwrap().is_durable(), is_durable);
        }
    }
}
