//! Keeping the index small, by merging a log's small extents into one.
//!
//! A merge reads a row of extents and writes their records again, side by side. It reads no shared
//! batch, so in a fanout it costs a few dozen bytes for each. The old extents serve
//! reads until the new one is written, and their files stay until a checkpoint has recorded it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::ops::Range;

use bytes::Bytes;

use super::Store;
use super::disk::{DiskOp, FileName, Job, JobKind};
use super::extent::{Extent, ExtentRecord, Location, Packing};
use super::folder::part_of;
use super::log::Log;
use super::record::LogKey;
use super::spill_write::Output;
use crate::base::settings::Budget;

/// Extents are merged in rows of at least this many, so a record is seldom written again.
const ROW_MIN_EXTENTS: usize = 4;
/// How many extents' worth may be being merged.
const RUNNING_EXTENTS: usize = 2;
/// What an extent that is being merged takes beside its records.
const EXTENT_COST_BYTES: usize = 256;
/// Extents with no more than this between them are read together. A busy shard ends one read in a turn.
const READ_GAP_BYTES: u64 = 32 << 10;
/// A part of a list is short if it is no more than one of this many parts of an extent.
const SHORT_LIST_PARTS: usize = 512;
/// How many logs are searched for rows in a turn.
const TURN_LOGS: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct MergeId(u64);

/// One extent of a merge's row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct MergeRead {
    place: Location,
    merge: MergeId,
    index: usize,
}

pub(super) struct Merge {
    key: LogKey,
    /// Neighbours in the log, with no live message between them.
    row: Vec<Extent>,
    /// What is live of those that have been read. `None` once a read has failed.
    records: Option<Vec<ExtentRecord>>,
    /// How many reads are under way.
    reads: usize,
}

impl std::fmt::Debug for Merge {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Merge").field(&self.key).field(&self.row).finish()
    }
}

impl Merge {
    fn files(&self) -> BTreeSet<FileName> {
        self.row.iter().flat_map(Extent::files).collect()
    }

    fn cost_bytes(&self) -> usize {
        self.row.iter().map(|extent| extent.bytes as usize + EXTENT_COST_BYTES).sum()
    }

    /// Adds its records to a write, and returns the extent that they make.
    pub(super) fn encode(&mut self, output: &mut Output) -> Extent {
        let mut records = self.records.take().expect("only what has been read is written");
        records.sort_unstable_by_key(|record| record.place.seq);
        let mut extent = Extent::empty(records[0].place.seq, output.file(), 0);
        let location = output.push(|buffer| {
            for ExtentRecord { place, stored, .. } in records {
                extent.add(place, &stored);
                stored.push(place, buffer);
            }
        });
        extent.at(location)
    }
}

/// Whether each extent of the row is settled or in the index as it was, and `merged` overlaps no other.
/// One that has grown is another, even if all that it had before is settled.
fn can_replace(row: &[Extent], merged: &Extent, log: &Log) -> bool {
    let Range { start, end } = merged.seqs;
    let mut indexed = log.index.after(start).take_while(|it| it.seqs.start < end).peekable();
    row.iter().all(|old| {
        indexed.next_if(|it| it.location() == old.location()).is_some()
            || !log.live().overlaps(old.seqs.clone())
    }) && indexed.next().is_none()
}

#[derive(Default)]
pub(super) struct Merges {
    /// The logs that this round has yet to search, each for rows that end by a number.
    unsearched: VecDeque<(LogKey, u64)>,
    /// The fewest extents that there have been since the last round began.
    least_count: usize,
    /// How many extents there were when it began, and whether the index was full.
    searched: (usize, bool),
    /// The reads that have yet to be asked of the disk.
    unread: Vec<MergeRead>,
    reading: BTreeMap<MergeId, Merge>,
    read: Vec<Merge>,
    last_id: MergeId,
    running_bytes: usize,
}

/// The log's last row that ends by `end` and is worth merging.
///
/// A row grows backwards, and takes no extent of more than twice its size so far. So sizes 30, 4, 1,
/// 1, 1, 1 become 30, 8: a log has few extents, and a record is written a few times. An index that
/// is full takes every row that fits. No other takes a long part of a list, which each log would copy.
fn last_row(log: &Log, end: u64, is_full: bool, budget: &Budget) -> Option<Vec<Extent>> {
    let count_min = if is_full { 2 } else { ROW_MIN_EXTENTS };
    let (mut row, mut row_bytes) = (Vec::<&Extent>::new(), 0);
    for extent in std::iter::successors(log.index.up_to(end), |it| log.index.up_to(it.seqs.start)) {
        let is_long_list =
            extent.is_list && extent.bytes as usize > budget.extent_bytes / SHORT_LIST_PARTS;
        let bytes = match is_long_list && !is_full {
            true => budget.extent_bytes,
            false => extent.size_bytes(Packing::Packed, budget),
        };
        let joins = row.last().is_some_and(|next| {
            row_bytes + bytes <= budget.extent_bytes
                && (is_full || bytes <= 2 * row_bytes)
                && !log.live().overlaps(extent.seqs.end..next.seqs.start)
        });
        if !joins {
            if row.len() >= count_min {
                break;
            }
            row.clear();
            row_bytes = 0;
        }
        row.push(extent);
        row_bytes += bytes;
    }
    (row.len() >= count_min).then(|| row.into_iter().rev().cloned().collect())
}

impl Store {
    /// Extents are packed only while the index is large.
    pub(super) fn packing(&self) -> Packing {
        match self.index_bytes() > self.budget.cache_bytes / 6 || self.is_index_full() {
            true => Packing::Packed,
            false => Packing::Loose,
        }
    }

    fn index_state(&self) -> (usize, bool) {
        (self.segments.extent_count(), self.is_index_full())
    }

    /// No round begins while one is under way, or if nothing has changed since the last.
    fn can_plan_merges(&self) -> bool {
        matches!(self.packing(), Packing::Packed)
            && !self.space.is_low()
            && self.merges.unsearched.is_empty()
            && self.merges.running_bytes == 0
            && self.merges.searched != self.index_state()
    }

    /// Whether a round must begin before the next scan, as spills can fill the index between two.
    pub(super) fn must_plan_merges(&self) -> bool {
        let least_count = self.merges.least_count;
        self.segments.extent_count() > least_count + least_count / 8 && self.can_plan_merges()
    }

    pub(super) fn plan_merges(&mut self) {
        if self.can_plan_merges() {
            let (now, merges) = (self.index_state(), &mut self.merges);
            let logs = self.logs.iter().filter(|(_, log)| !log.index.is_empty());
            merges.unsearched = logs.map(|(&key, _)| (key, u64::MAX)).collect();
            // Logs spill in this order too, so their extents lie near each other.
            merges.unsearched.make_contiguous().sort_unstable();
            (merges.least_count, merges.searched) = (now.0, now);
        }
    }

    /// Whether publishers must wait for merges, which would otherwise let the index fill up.
    pub fn is_merging_behind(&self) -> bool {
        self.merges.running_bytes > 0 && self.is_index_large()
    }

    pub(super) fn has_room_to_merge(&self) -> bool {
        self.merges.running_bytes < RUNNING_EXTENTS * self.budget.extent_bytes
    }

    /// Whether [`Store::merge`] has logs to search. It begins many merges together, as they share reads.
    pub(super) fn can_merge(&self) -> bool {
        self.merges.reading.is_empty() && self.can_search()
    }

    fn can_search(&self) -> bool {
        !self.merges.unsearched.is_empty()
            && self.has_room_to_merge()
            && !self.checkpoint.is_held_up()
            && !self.spills.refused
            && !self.space.is_low()
            && !self.closed
    }

    /// Writes the merges that have been read, and starts others.
    pub(super) fn merge(&mut self) {
        self.write_read_merges();
        let count = self.segments.extent_count();
        self.merges.least_count = self.merges.least_count.min(count);
        if self.must_plan_merges() {
            self.plan_merges();
        }
        if self.can_merge() {
            self.search_rows();
        }
        self.start_merge_reads();
    }

    fn search_rows(&mut self) {
        for _ in 0..TURN_LOGS {
            if !self.can_search() {
                return;
            }
            let (key, end) = self.merges.unsearched.pop_front().expect("it can merge");
            let log = self.logs.get(&key).filter(|log| log.damage.is_none());
            let row = log.and_then(|log| last_row(log, end, self.is_index_full(), &self.budget));
            if let Some(row) = row {
                self.merges.unsearched.push_front((key, row[0].seqs.start));
                self.start_merge(key, row);
            }
        }
    }

    pub(super) fn start_merge(&mut self, key: LogKey, row: Vec<Extent>) {
        let merges = &mut self.merges;
        merges.last_id.0 += 1;
        for (index, place) in row.iter().map(Extent::location).enumerate() {
            merges.unread.push(MergeRead { place, merge: merges.last_id, index });
        }
        let merge = Merge { key, reads: row.len(), row, records: Some(Vec::new()) };
        merge.files().into_iter().for_each(|file| self.segments.hold(file));
        merges.running_bytes += merge.cost_bytes();
        merges.reading.insert(merges.last_id, merge);
    }

    fn start_merge_reads(&mut self) {
        self.merges.unread.sort_unstable();
        let mut rest = &self.merges.unread[..];
        while let Some(&MergeRead { place: Location { file, offset, .. }, .. }) = rest.first() {
            let is_near = |[a, b]: &&[MergeRead; 2]| {
                b.place.file == file
                    && b.place.offset <= a.place.end_offset() + READ_GAP_BYTES
                    && b.place.end_offset() - offset <= self.budget.extent_bytes as u64
            };
            let reads;
            (reads, rest) = rest.split_at(1 + rest.array_windows().take_while(is_near).count());
            // Parts of a list overlap, so the last need not end last.
            let end = reads.iter().fold(offset, |end, it| end.max(it.place.end_offset()));
            let bytes = (end - offset) as usize;
            let read = DiskOp::Read { file, offset, bytes };
            self.jobs.push(Job::new(JobKind::Merge(reads.into()), vec![read]));
        }
        self.merges.unread.clear();
    }

    /// Takes the bytes from the first of `reads` to the last.
    pub(super) fn read_for_merges(&mut self, reads: &[MergeRead], outcome: io::Result<Bytes>) {
        for &MergeRead { place, merge, index } in reads {
            let offset = place.offset - reads[0].place.offset;
            let bytes = outcome.as_ref().ok().map(|it| part_of(it, offset, place.bytes as usize));
            // A copy pins nothing of what lay between.
            self.read_for_merge(merge, index, bytes.map(|it| Bytes::copy_from_slice(&it)));
        }
    }

    /// An extent that cannot be read is left for its queue to report.
    fn read_for_merge(&mut self, id: MergeId, index: usize, bytes: Option<Bytes>) {
        let merge = self.merges.reading.get_mut(&id).expect("a merge runs until its reads end");
        let read = self.logs.get(&merge.key).zip(bytes).and_then(|(log, bytes)| {
            let records = merge.row[index].decode(merge.key, &bytes, log.live()).ok()?;
            Some(records.into_iter().filter(|record| log.live().overlaps(record.seqs())))
        });
        match (&mut merge.records, read) {
            (Some(records), Some(read)) => records.extend(read),
            (records, _) => *records = None,
        }
        merge.reads -= 1;
        if merge.reads == 0 {
            self.merges.read.extend(self.merges.reading.remove(&id));
        }
    }

    fn write_read_merges(&mut self) {
        let (mut durable, mut transient) = (Vec::new(), Vec::new());
        let mut spare_bytes = self.space.spare_bytes(self.journal.shards());
        for merge in std::mem::take(&mut self.merges.read) {
            // On a disk that is low, only compaction has merges, and it has counted their room.
            let bytes: u64 = merge.row.iter().map(|extent| u64::from(extent.bytes)).sum();
            let is_written = merge.records.as_ref().is_some_and(|it| !it.is_empty())
                && (bytes <= spare_bytes || merge.row.len() == 1)
                && self.space.allows_spills()
                && !self.closed;
            spare_bytes = spare_bytes.saturating_sub(bytes);
            match self.logs.get(&merge.key).filter(|_| is_written) {
                Some(log) if log.durable => durable.push(merge),
                Some(_) => transient.push(merge),
                None => self.end_merge(merge, None),
            }
        }
        for (merges, are_durable) in [(durable, true), (transient, false)] {
            if !merges.is_empty() {
                self.write_merges(merges, are_durable);
            }
        }
    }

    /// `written` takes the place of the row, unless that has changed meanwhile.
    pub(super) fn end_merge(&mut self, merge: Merge, written: Option<Extent>) {
        self.merges.running_bytes -= merge.cost_bytes();
        let files = merge.files();
        if let Some((mut extent, log)) = written.zip(self.logs.get_mut(&merge.key))
            && log.live().overlaps(extent.seqs.clone())
            && can_replace(&merge.row, &extent, log)
            && !self.closed
        {
            if log.durable {
                files.iter().for_each(|&file| self.checkpoint.hold(file, &mut self.segments));
            }
            extent.barrier = self.checkpoint.next_barrier();
            log.index.replace(extent, &log.state.live, &mut self.segments);
        }
        files.into_iter().for_each(|file| self.segments.release(file));
    }
}

#[cfg(test)]
mod tests {
    use crate::store::DiskOp;
    use crate::store::testing::*;

    /// Each of ten logs has spilled `count` batches of three messages, one at a time.
    fn fanned_out(count: usize) -> TestStore {
        let mut test = TestStore::new();
        for _ in 0..count {
            test.broadcast(&logs(10), 3);
            test.checkpoint();
            test.flush();
        }
        test
    }

    #[test]
    fn small_extents_are_merged_once_the_index_has_grown() {
        let mut test = fanned_out(4);
        test.idle();
        assert_eq!(test.store.segments.extent_count(), 40);
        test.store.budget.cache_bytes /= 2;
        test.store.tick(u64::MAX / 2);
        let read_bytes = test.poll().into_iter().map(|job| {
            let bytes = if let DiskOp::Read { bytes, .. } = job.steps[0] { bytes } else { 0 };
            test.complete(job);
            bytes
        });
        assert!((1..3000).contains(&read_bytes.sum::<usize>()), "only references are read");
        test.flush();
        assert_eq!(test.store.segments.extent_count(), 10);
        test.checkpoint();
        test.flush();
        let mut test = TestStore::recover(test.folder).unwrap();
        assert_eq!((test.live().len(), test.store.segments.extent_count()), (12, 10));
        test.assert_readable();
    }

    #[test]
    fn merge_does_not_replace_an_extent_that_has_grown_since_even_if_its_old_part_is_settled() {
        let mut test = TestStore::new();
        let spill = |test: &mut TestStore, count| {
            test.append(count);
            test.store.spills.request(LOG, test.store.logs.get_mut(&LOG).unwrap());
        };
        spill(&mut test, 4);
        test.flush();
        let row = Vec::from_iter(test.store.log(LOG).index.after(0).cloned());
        assert_eq!(Vec::from_iter(row.iter().map(|it| it.seqs.clone())), [0..3, 3..4]);
        test.store.start_merge(LOG, row);
        spill(&mut test, 1);
        test.poll().into_iter().for_each(|job| test.complete(job));
        test.settle(3..4);
        test.flush();
        assert_eq!(test.live(), [0, 1, 2, 4]);
        test.assert_readable();
    }

    #[test]
    fn index_of_a_fanout_keeps_up_with_its_spills_and_a_read_takes_a_part_of_an_extent() {
        let mut test = fanned_out(100);
        assert!(test.store.segments.extent_count() < 100);
        assert!(test.store.chunk(LOG, 0).is_none());
        test.flush();
        assert!((1..16 << 10).contains(&test.store.held_bytes()));
        TestStore::recover(test.folder).unwrap().assert_readable();
    }

    #[test]
    fn packed_extents_give_back_the_room_of_what_is_settled() {
        let mut test = fanned_out(100);
        for log in logs(10) {
            test.store.settle(log, 0..100, 100_000);
            (100..300).step_by(10).for_each(|it| test.store.settle(log, it..it + 8, 8000));
        }
        (0..3).for_each(|_| test.idle());
        assert!(test.segment_bytes() < 150_000, "{}", test.segment_bytes());
        let mut test = TestStore::recover(test.folder).unwrap();
        assert_eq!(test.live().len(), 40);
        test.assert_readable();
    }
}
