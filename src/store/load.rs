//! Reading messages back from segments: for a queue, or to empty a segment that is mostly dead.

use std::collections::VecDeque;
use std::io;

use bytes::Bytes;

use super::Store;
use super::cache::{Backing, Chunk, parts_within, weight};
use super::disk::{Damage, DiskOp, FileName, Job, JobKind};
use super::record::{self, BatchPosition, DecodedRecord, LogKey, Record};
use super::segment_index::Extent;
use crate::base::ranges::Ranges;
use crate::message::Batch;

/// How many extents a miss reads.
const READ_AHEAD_EXTENTS: usize = 4;
/// How many extents' worth of read messages a log keeps.
const KEPT_EXTENTS: usize = 32;

/// Segments whose few live messages are to move back to memory and the journal, one segment at a
/// time, so that the files can go.
#[derive(Default)]
pub(super) struct Compaction {
    pub waiting: VecDeque<(LogKey, FileName)>,
    /// The segment being emptied, and the starts of the extents that it still has.
    current: Option<(LogKey, FileName, Vec<u64>)>,
}

fn start_load(key: LogKey, extent: &mut Extent, jobs: &mut Vec<Job>) {
    if !std::mem::replace(&mut extent.loading, true) {
        let Extent { file, offset, bytes, .. } = *extent;
        let read = DiskOp::Read { file, offset, bytes: bytes as usize };
        jobs.push(Job::new(JobKind::Load(key, extent.clone()), vec![read]));
    }
}

impl Store {
    /// The chunk that holds the live message `seq`. If it is on disk, this starts a read, and
    /// [`Store::take_woken`] names the queue when that is done.
    #[inline]
    pub fn chunk(&mut self, key: LogKey, seq: u64) -> Option<&mut Chunk> {
        let log = self.logs.get_mut(&key).expect("a lane's log is open");
        log.active = true;
        if log.damage.is_some() {
            return None;
        }
        let chunk = log.cache.holding(seq);
        if chunk.is_none() {
            let is_memory_low = self.meter.bytes() > self.budget.cache_bytes / 2
                || self.read_share_bytes < 4 * READ_AHEAD_EXTENTS * self.budget.extent_bytes;
            let mut extents = log.index.after_mut(seq).peekable();
            let first = extents.peek().filter(|extent| extent.seqs.start <= seq);
            if !first.expect("a live message is in memory or in a segment").loading {
                if log.missed.replace(seq) == Some(seq) {
                    log.pinned = Some(seq);
                }
                let count = if is_memory_low { 1 } else { READ_AHEAD_EXTENTS };
                // An extent with a large message is read only when that is wanted.
                let is_wanted = |it: &&mut Extent| {
                    it.seqs.start <= seq || it.bytes as usize <= 2 * self.budget.extent_bytes
                };
                for extent in extents.take(count).take_while(is_wanted) {
                    start_load(key, extent, &mut self.jobs);
                }
            }
        }
        chunk
    }

    pub(super) fn loaded(&mut self, key: LogKey, read: Extent, outcome: io::Result<Bytes>) {
        let Some(log) = self.logs.get_mut(&key) else { return };
        self.woken.push(key.queue);
        // Meanwhile the extent may have been settled, moved or joined with a later one.
        let extent = log.index.after_mut(read.seqs.start).next();
        let Some(extent) = extent.filter(|it| (it.file, it.offset) == (read.file, read.offset))
        else {
            return;
        };
        let batches = match outcome {
            Ok(bytes) => decode(key, &read, &bytes, &log.state.live),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(Damage { file: read.file, offset: read.offset, cause: "the file is missing" })
            }
            Err(error) => {
                tracing::error!("cannot read {} at offset {}: {error}", read.file, read.offset);
                self.failed_loads.push((key, read));
                return;
            }
        };
        extent.loading = false;
        let is_whole = extent.bytes == read.bytes;
        let batches = match batches {
            Ok(batches) => batches,
            Err(damage) => return (log.damage, self.found_damage) = (Some(damage.into()), true),
        };
        let live = &log.state.live;
        if is_whole && self.compaction.current.as_ref().is_some_and(|it| it.1 == read.file) {
            log.cache.remove_if(read.seqs.clone(), |_| true);
            for (place, batch) in batches {
                for (seq, part) in parts_within(place.seq, batch, live) {
                    if log.durable {
                        let record = Record::Copied(BatchPosition { seq, ..place }, part.meta);
                        self.journal.append(&record, Some(&part));
                    }
                    let (part, charge) = (part.detached(), self.meter.charge(part.frames().len()));
                    log.cache.insert(Chunk::new(seq, part, place.stamp, Backing::Unsaved, charge));
                }
            }
            log.unsaved_from = log.unsaved_from.min(read.seqs.start);
            log.index.remove(read.seqs.end, &mut self.unused_files);
            return;
        }
        if log.cache.weight(Backing::Saved) > KEPT_EXTENTS * self.budget.extent_bytes {
            log.evict_saved();
        }
        // When many logs are read in turn, each keeps only its share of what it asked for next.
        // Otherwise they would evict each other, and read a whole extent for every few messages.
        let is_trimmed = batches.len() > 1
            && batches.iter().map(|(_, batch)| weight(batch)).sum::<usize>()
                > self.read_share_bytes;
        let first = log.missed.filter(|seq| is_trimmed && read.seqs.contains(seq)).unwrap_or(0);
        let shared = (!is_trimmed).then(|| self.meter.charge(read.bytes as usize));
        let mut kept_bytes = 0;
        for (BatchPosition { seq, stamp, .. }, batch) in batches {
            let seqs = seq..seq + u64::from(batch.count());
            if seqs.end <= first || !log.live().overlaps(seqs) {
                continue;
            }
            kept_bytes += weight(&batch);
            if log.cache.holding(seq).is_none() {
                let (batch, charge) = match &shared {
                    Some(charge) => (batch, charge.clone()),
                    None => (batch.detached(), self.meter.charge(batch.frames().len())),
                };
                log.cache.insert(Chunk::new(seq, batch, stamp, Backing::Saved, charge));
            }
            if kept_bytes > self.read_share_bytes {
                break;
            }
        }
    }

    /// Lets the reads that failed for a passing cause be asked for again.
    pub(super) fn retry_loads(&mut self) {
        for (key, read) in self.failed_loads.drain(..) {
            let log = self.logs.get_mut(&key);
            if let Some(extent) = log.and_then(|log| log.index.after_mut(read.seqs.start).next()) {
                extent.loading = false;
                self.woken.push(key.queue);
            }
        }
    }

    /// Reads the next extent of the segment that is being emptied, while memory allows.
    pub(super) fn compact(&mut self) {
        while self.meter.bytes() < self.budget.cache_bytes && self.space.allows_spills() {
            let Some((key, file, starts)) = &mut self.compaction.current else {
                let Some((key, file)) = self.compaction.waiting.pop_front() else { return };
                if let Some(log) = self.logs.get_mut(&key) {
                    log.index.seal(file);
                    let extents = log.index.after(0).filter(|extent| extent.file == file);
                    let starts = extents.map(|extent| extent.seqs.start).collect();
                    self.compaction.current = Some((key, file, starts));
                }
                continue;
            };
            let log = self.logs.get_mut(key).filter(|log| log.damage.is_none());
            let (Some(log), Some(&start)) = (log, starts.last()) else {
                self.compaction.current = None;
                continue;
            };
            match log.index.after_mut(start).next().filter(|extent| extent.file == *file) {
                Some(extent) => return start_load(*key, extent, &mut self.jobs),
                None => starts.pop(),
            };
        }
    }
}

/// The batches of an extent, checked against the index. They must have all its messages of `live`.
pub(super) fn decode(
    key: LogKey,
    extent: &Extent,
    bytes: &Bytes,
    live: &Ranges,
) -> Result<Vec<(BatchPosition, Batch)>, Damage> {
    let (mut batches, mut at, mut seq) = (Vec::new(), 0, extent.seqs.start);
    let damage = |at, cause| Damage { file: extent.file, offset: extent.offset + at as u64, cause };
    while at < extent.bytes as usize {
        match record::read_unchecked_messages(bytes, at).map_err(|cause| damage(at, cause))? {
            DecodedRecord { record: Record::Copied(place, _), batch: Some(batch), end }
                if place.log == key
                    && (seq..extent.seqs.end).contains(&place.seq)
                    && !live.overlaps(seq..place.seq)
                    && u64::from(batch.count()) <= extent.seqs.end - place.seq =>
            {
                (at, seq) = (end, place.seq + u64::from(batch.count()));
                batches.push((place, batch));
            }
            _ => return Err(damage(at, "a record is not the one that the index names")),
        }
    }
    let count: u64 = batches.iter().map(|(_, batch)| u64::from(batch.count())).sum();
    if count != u64::from(extent.count) || live.overlaps(seq..extent.seqs.end) {
        return Err(damage(0, "an extent has other messages than the index says"));
    }
    Ok(batches)
}
