//! Reading extents back: for a queue, or for compaction.
//!
//! A load reads the extent, and then the `Shared` records that it needs and that are not in memory.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::Store;
use super::bookmark::{Bookmark, Window};
use super::cache::{Backing, CHUNK_OVERHEAD_BYTES, Chunk, MemoryCharge, parts_within};
use super::disk::{Damage, DiskOp, FileName, Job, JobKind};
use super::extent::{Extent, ExtentRecord, Location, Stored};
use super::folder::part_of;
use super::record::{BatchPosition, LogKey};
use super::sharing::{DiskCopy, ReadFrames, SharedReads};
use crate::base::lease::{Lease, leased};
use crate::base::ranges::Ranges;
use crate::base::settings::Budget;
use crate::message::Batch;

/// How many extents a miss reads.
const READ_AHEAD_EXTENTS: usize = 4;
/// How many extents' worth of a packed extent is read or moved at once.
const PACKED_READ_EXTENTS: usize = 2;
/// How many extents' worth of read messages a log keeps.
const KEPT_EXTENTS: usize = 32;
/// How many extents' worth may be being read.
const RUNNING_EXTENTS: usize = 16;
/// Records with no more than this between them are read together, as that costs no further page.
const READ_GAP_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LoadId(u64);

enum Failure {
    Damage(Damage),
    /// A read has failed for a cause that may pass.
    Unreadable,
}

pub(super) struct LoadRequest {
    pub key: LogKey,
    pub extent: Extent,
    /// The first message that is wanted.
    first_seq: u64,
}

struct Load {
    key: LogKey,
    extent: Extent,
    /// For a large message. What is read keeps it.
    lease: Option<Arc<Lease>>,
    /// The first message that is wanted.
    first_seq: u64,
    /// Set if only this part of the extent is read.
    window: Option<Window>,
    /// Whether all its live messages are loaded, so as to leave the extent.
    is_move: bool,
    /// What a move leaves of a packed extent.
    tail: Option<Extent>,
    /// About how much it reads.
    cost_bytes: usize,
    /// Whether only a part is kept, which must then not pin the rest.
    is_trimmed: bool,
    wanted: Vec<(BatchPosition, Stored)>,
    shared: BTreeMap<Location, MemoryCharge>,
    /// How many reads of shared records are under way.
    reads: usize,
    failure: Option<Failure>,
}

struct LoadedBatch {
    place: BatchPosition,
    batch: Batch,
    /// A share in its buffer, if that is a shared record's.
    charge: Option<MemoryCharge>,
}

#[derive(Default)]
pub(super) struct Loads {
    waiting: VecDeque<LoadRequest>,
    running: BTreeMap<LoadId, Load>,
    running_bytes: usize,
    last_id: LoadId,
    /// Their extents count as loading until the next tick.
    failed: Vec<(LogKey, Extent)>,
    pub shared: SharedReads,
}

impl Loads {
    pub(super) fn request(&mut self, key: LogKey, extent: &mut Extent) {
        self.request_from(key, extent, 0);
    }

    fn request_from(&mut self, key: LogKey, extent: &mut Extent, first_seq: u64) {
        if !std::mem::replace(&mut extent.loading, true) {
            self.waiting.push_back(LoadRequest { key, extent: extent.clone(), first_seq });
        }
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }
}

fn failure_of(error: &io::Error, file: FileName, offset: u64) -> Failure {
    if error.kind() == io::ErrorKind::NotFound {
        return Failure::Damage(Damage { file, offset, cause: "the file is missing" });
    }
    tracing::error!("cannot read {file} at offset {offset}: {error}");
    Failure::Unreadable
}

/// How much of the extent's messages is read or moved at once.
fn read_limit_bytes(extent: &Extent, budget: &Budget) -> usize {
    if extent.is_packed(budget) { PACKED_READ_EXTENTS * budget.extent_bytes } else { usize::MAX }
}

fn weight(stored: &Stored) -> usize {
    stored.frame_bytes() + CHUNK_OVERHEAD_BYTES
}

/// How many records it takes for their live ones to weigh `bytes`.
fn count_weighing(records: &[ExtentRecord], bytes: usize, live: &Ranges) -> usize {
    let mut sum_bytes = 0;
    let is_needed = |record: &&ExtentRecord| {
        let is_needed = sum_bytes < bytes;
        sum_bytes += if live.overlaps(record.seqs()) { weight(&record.stored) } else { 0 };
        is_needed
    };
    records.iter().take_while(is_needed).count()
}

impl Load {
    fn with_lease(&self, read: io::Result<Bytes>) -> io::Result<Bytes> {
        let Some(lease) = &self.lease else { return read };
        Ok(leased(read?, lease.clone()))
    }

    /// Keeps about `share_bytes` of the live messages, from the first that is wanted.
    fn trim(&mut self, share_bytes: usize, live: &Ranges) {
        self.is_trimmed = self.extent.count > 1
            && self.wanted.iter().map(|(_, stored)| weight(stored)).sum::<usize>() > share_bytes;
        if !self.is_trimmed {
            return;
        }
        let mut room_bytes = share_bytes;
        self.wanted.retain_mut(|(place, stored)| {
            let seqs = stored.seqs(place.seq);
            let first = live.within(seqs.start.max(self.first_seq)..seqs.end).next();
            let Some((first, ())) = first.filter(|_| room_bytes > 0) else { return false };
            if let Stored::Inline(batch) = stored {
                batch.skip(first.start - place.seq);
                (place.seq, *batch) = (first.start, batch.split_to(u64::MAX, room_bytes));
            }
            room_bytes = room_bytes.saturating_sub(weight(stored));
            true
        });
    }

    fn take_batches(&mut self) -> Result<Vec<LoadedBatch>, Failure> {
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        let marked = |batch: Batch| if self.lease.is_some() { batch.into_leased() } else { batch };
        let resolve = |(place, stored)| match stored {
            Stored::Inline(batch) => Ok(LoadedBatch { place, batch: marked(batch), charge: None }),
            Stored::Shared(reference) => {
                let charge = self.shared[&reference.record].clone();
                let batch = reference.resolve(charge.frames()).map_err(Failure::Damage)?;
                let is_leased = charge.is_leased() && batch.count() == 1;
                let batch = if is_leased { batch.into_leased() } else { batch };
                if reference.is_writer {
                    charge.copies().set_writer(reference.record, self.key);
                }
                Ok(LoadedBatch { place, batch, charge: Some(charge) })
            }
        };
        self.wanted.drain(..).map(resolve).collect()
    }
}

impl Store {
    /// The chunk that holds the live message `seq`. If it is on disk, this starts a read, and
    /// [`Store::take_woken`] names the queue when that is done.
    #[inline]
    pub fn chunk(&mut self, key: LogKey, seq: u64) -> Option<&mut Chunk> {
        let log = self.logs.get_mut(&key).expect("a lane's log is open");
        if seq >= log.state.next_seq {
            return self.proposed.chunk(key, seq);
        }
        self.activity.note_use(key, log);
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
                    it.seqs.start <= seq || it.total_bytes() <= 2 * self.budget.extent_bytes
                };
                for extent in extents.take(count).take_while(is_wanted) {
                    self.loads.request_from(key, extent, seq);
                }
            }
        }
        chunk
    }

    /// The first of `seqs`, as [`Chunk::take`] gives them. They need no pin after this, with which
    /// a large one would keep the memory or the overdraft that its copy waits for.
    pub fn take_to_forward(
        &mut self,
        key: LogKey,
        seqs: Range<u64>,
        frame_bytes: usize,
    ) -> Option<Batch> {
        let batch = self.chunk(key, seqs.start)?.take(seqs.clone(), frame_bytes);
        let log = self.logs.get_mut(&key).expect("a lane's log is open");
        log.unpin(seqs.start..seqs.start + u64::from(batch.count()));
        Some(batch)
    }

    /// Says how many of a stream's consumers read it from the disk, each of which gets a share.
    pub fn set_readers(&mut self, key: LogKey, readers: u32) {
        let log = self.logs.get_mut(&key).expect("a lane's log is open");
        log.is_stream = true;
        if std::mem::replace(&mut log.readers, readers) < readers {
            self.read_share_bytes = self.read_share_bytes.min(self.read_share_of(readers as usize));
        }
    }

    /// How many bytes of a read each of so many readers may keep in memory.
    pub(super) fn read_share_of(&self, readers: usize) -> usize {
        (self.budget.cache_bytes / 4 / readers.max(1)).max(self.budget.extent_bytes / 16)
    }

    /// Starts the loads that wait, as far as their memory allows.
    pub(super) fn start_loads(&mut self) {
        let limit_bytes = RUNNING_EXTENTS * self.budget.extent_bytes;
        while self.loads.running_bytes < limit_bytes
            && let Some(request) = self.loads.waiting.pop_front()
        {
            match request.extent.is_large(&self.budget) {
                true => self.large.await_room(request, self.account.pool()),
                false => self.start_load(request, None),
            }
        }
    }

    pub(super) fn start_load(&mut self, request: LoadRequest, lease: Option<Arc<Lease>>) {
        let LoadRequest { key, extent, first_seq } = request;
        let bookmark = self.logs.get(&key).and_then(|log| log.bookmark.as_deref());
        let kept_bytes = self.read_share_bytes.min(read_limit_bytes(&extent, &self.budget));
        let window =
            Window::new(&extent, bookmark, first_seq, kept_bytes).filter(|_| !extent.is_moving);
        let loads = &mut self.loads;
        loads.last_id.0 += 1;
        let cost_bytes = match extent.is_packed(&self.budget) {
            true => extent.bytes as usize + PACKED_READ_EXTENTS * self.budget.extent_bytes,
            false => extent.total_bytes(),
        };
        loads.running_bytes += cost_bytes;
        let read = window.map_or(extent.location().read(), |it| it.read(&extent));
        self.jobs.push(Job::new(JobKind::Load(loads.last_id), vec![read]));
        let (wanted, shared, failure, reads, is_move, tail, is_trimmed) = Default::default();
        let load = Load {
            key,
            extent,
            lease,
            first_seq,
            window,
            is_move,
            tail,
            cost_bytes,
            is_trimmed,
            wanted,
            shared,
            reads,
            failure,
        };
        loads.running.insert(loads.last_id, load);
    }

    /// Takes the bytes of an extent.
    pub(super) fn loaded(&mut self, id: LoadId, outcome: io::Result<Bytes>) {
        let load = self.loads.running.get_mut(&id).expect("a load runs until its reads end");
        let Some(log) = self.logs.get_mut(&load.key) else { return self.end_load(id) };
        let Some(extent) = log.index.find(&load.extent) else { return self.end_load(id) };
        let is_moving = extent.is_moving;
        let (read, live) = (&load.extent, &log.state.live);
        let decoded = match load.window.take() {
            Some(window) => {
                let bytes = outcome.ok().filter(|_| !is_moving);
                let decode = |bytes| window.decode(read, load.key, &bytes, live, load.first_seq);
                let Some(records) = bytes.and_then(decode) else {
                    let whole = vec![read.location().read()];
                    return self.jobs.push(Job::new(JobKind::Load(id), whole));
                };
                Ok(records)
            }
            None => load
                .with_lease(outcome)
                .map_err(|error| failure_of(&error, read.file, read.offset))
                .and_then(|bytes| read.decode(load.key, &bytes, live).map_err(Failure::Damage)),
        };
        load.is_move = std::mem::take(&mut extent.is_moving);
        let limit_bytes = read_limit_bytes(read, &self.budget);
        let kept_bytes = self.read_share_bytes.min(limit_bytes);
        match decoded {
            Ok(mut records) => {
                if load.is_move {
                    let count = count_weighing(&records, limit_bytes, log.live());
                    load.tail = read.tail(&records.split_off(count));
                } else if read.seqs.contains(&load.first_seq) {
                    let rest =
                        &records[records.partition_point(|it| it.seqs().end <= load.first_seq)..];
                    let kept = &rest[..count_weighing(rest, kept_bytes, log.live())];
                    log.bookmark = Bookmark::new(read, kept).map(Box::new);
                }
                load.wanted = records.into_iter().map(|it| (it.place, it.stored)).collect();
            }
            Err(failure) => load.failure = Some(failure),
        }

        // When many read in turn, each keeps only its share of what it asked for next. Otherwise
        // they would evict each other, and read a whole extent for every few messages.
        if !load.is_move {
            load.trim(kept_bytes, log.live());
        }
        load.wanted.retain(|(place, stored)| log.live().overlaps(stored.seqs(place.seq)));

        let mut missing = Vec::new();
        for (_, stored) in &load.wanted {
            let Stored::Shared(reference) = stored else { continue };
            match self.loads.shared.get(reference.record, &self.meter) {
                Some(charge) => _ = load.shared.insert(reference.record, charge),
                None => missing.push(reference.record),
            }
        }
        missing.sort_unstable();
        missing.dedup();
        let is_near = |a: &Location, b: &Location| {
            let gap_bytes = b.offset.checked_sub(a.end_offset());
            a.file == b.file && gap_bytes.is_some_and(|bytes| bytes <= READ_GAP_BYTES)
        };
        for records in missing.chunk_by(is_near) {
            let Location { file, offset, .. } = records[0];
            let bytes = (records[records.len() - 1].end_offset() - offset) as usize;
            let read = DiskOp::Read { file, offset, bytes };
            self.jobs.push(Job::new(JobKind::LoadShared(id, records.into()), vec![read]));
            load.reads += 1;
        }
        if load.reads == 0 {
            self.end_load(id);
        }
    }

    /// Takes the bytes from the first of `records` to the last.
    pub(super) fn loaded_shared(
        &mut self,
        id: LoadId,
        records: &[Location],
        outcome: io::Result<Bytes>,
    ) {
        let Loads { running, shared, .. } = &mut self.loads;
        let load = running.get_mut(&id).expect("a load runs until its reads end");
        let is_durable = self.logs.get(&load.key).is_some_and(|log| log.durable);
        let (Location { file, offset, .. }, failures) = (records[0], self.spills.failures);
        let taken = load
            .with_lease(outcome)
            .map_err(|error| failure_of(&error, file, offset))
            .and_then(|bytes| {
                for &record in records {
                    let charge = match shared.get(record, &self.meter) {
                        Some(charge) => charge,
                        None => {
                            let stored =
                                part_of(&bytes, record.offset - offset, record.bytes as usize);
                            let frames = record.decode(&stored).map_err(Failure::Damage)?;
                            let all = 0..frames.len() as u32;
                            let (writer, listing) = (None, None);
                            let copy = DiskCopy {
                                record,
                                frames: all,
                                is_durable,
                                failures,
                                writer,
                                listing,
                            };
                            // The record may have other messages than the one that the lease is for.
                            let frames = match &load.lease {
                                Some(lease) if bytes.len() <= lease.bytes() => {
                                    ReadFrames::Leased(frames)
                                }
                                _ => ReadFrames::Borrowed(frames),
                            };
                            shared.insert(copy, frames, &self.meter, &self.segments)
                        }
                    };
                    load.shared.insert(record, charge);
                }
                Ok(())
            });
        load.failure = load.failure.take().or(taken.err());
        load.reads -= 1;
        if load.reads == 0 {
            self.end_load(id);
        }
    }

    fn end_load(&mut self, id: LoadId) {
        let mut load = self.loads.running.remove(&id).expect("a load ends once");
        self.loads.running_bytes -= load.cost_bytes;
        if load.lease.is_some() {
            self.large.note_load_ended(load.key);
        }
        let Some(log) = self.logs.get_mut(&load.key) else { return };
        self.woken.push(load.key.queue);
        self.activity.note_change(load.key, log);
        let Some(extent) = log.index.find(&load.extent) else { return };
        let batches = match load.take_batches() {
            Ok(batches) => batches,
            Err(Failure::Unreadable) => return self.loads.failed.push((load.key, load.extent)),
            Err(Failure::Damage(damage)) => {
                self.damaged.insert(load.key);
                return log.damage = Some(damage.into());
            }
        };
        extent.loading = false;
        if batches.iter().any(|it| it.batch.is_leased()) {
            self.large.note_held(load.key);
        }
        let own = |batch: Batch| (batch.detached(), self.meter.charge(batch.unleased_bytes()));
        if load.is_move && extent.bytes == load.extent.bytes && !self.closed {
            let end = load.tail.as_ref().map_or(load.extent.seqs.end, |tail| tail.seqs.start);
            log.cache.remove_if(load.extent.seqs.start..end, |_| true);
            for LoadedBatch { place, batch, charge } in batches {
                for (seq, part) in parts_within(place.seq, batch, &log.state.live) {
                    let (part, charge) = match &charge {
                        Some(charge) => (part, charge.clone()),
                        None => own(part),
                    };
                    charge.note_holder(load.key.queue);
                    log.cache.insert(Chunk::new(seq, part, place.stamp, Backing::Unsaved, charge));
                }
            }
            log.unsaved_from = log.unsaved_from.min(load.extent.seqs.start);
            if log.durable {
                load.extent.files().for_each(|it| self.checkpoint.hold(it, &mut self.segments));
            }
            let Some(tail) = load.tail else {
                return log.index.remove(load.extent.seqs.end, &mut self.segments);
            };
            self.compaction.resume(load.key, end);
            return log.index.replace(tail, &log.state.live, &mut self.segments);
        }
        log.evict_read((KEPT_EXTENTS * self.budget.extent_bytes).min(self.budget.cache_bytes / 4));
        let whole = (!load.is_trimmed && load.lease.is_none())
            .then(|| self.meter.charge(load.extent.bytes as usize));
        for LoadedBatch { place: BatchPosition { seq, stamp, .. }, batch, charge } in batches {
            // An earlier read may have kept a part of the batch.
            let (seqs, mut absent) = (seq..seq + u64::from(batch.count()), Ranges::default());
            absent.insert(seqs.clone());
            log.cache.overlapping(seqs).for_each(|chunk| absent.remove(chunk.seqs()));
            for (seq, part) in parts_within(seq, batch, &absent) {
                if log.live().overlaps(seq..seq + u64::from(part.count())) {
                    let (part, charge) = match charge.as_ref().or(whole.as_ref()) {
                        Some(charge) => (part, charge.clone()),
                        None => own(part),
                    };
                    log.cache.insert(Chunk::new(seq, part, stamp, Backing::Saved, charge));
                }
            }
        }
    }

    /// Lets the reads that failed for a passing cause be asked for again.
    pub(super) fn retry_loads(&mut self) {
        for (key, read) in self.loads.failed.drain(..) {
            if let Some(log) = self.logs.get_mut(&key) {
                log.index.find(&read).into_iter().for_each(|extent| extent.loading = false);
                self.woken.push(key.queue);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::store::DiskOp;
    use crate::store::testing::*;

    #[test]
    fn readers_far_apart_in_one_log_do_not_evict_what_the_others_have_read_ahead() {
        const READERS: u64 = 8;
        const EACH: u64 = 60;
        let (mut test, mut reads) = (TestStore::new(), 0);
        test.append((READERS * EACH) as usize);
        test.flush();
        test.store.budget.cache_bytes = 128 << 10;
        test.store.set_readers(LOG, READERS as u32);
        for seq in (0..EACH).flat_map(|step| (0..READERS).map(move |it| it * EACH + step)) {
            while test.store.chunk(LOG, seq).map(|it| it.take(seq..seq + 1, usize::MAX)).is_none() {
                for job in test.poll() {
                    reads += u64::from(matches!(job.steps[0], DiskOp::Read { .. }));
                    test.complete(job);
                }
            }
        }
        assert_eq!(reads, READERS * EACH / 3, "each extent of three messages is read once");
    }
}
