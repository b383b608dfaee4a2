//! Spilling: moving messages from memory to segments, and choosing which logs do so.

use std::collections::{BTreeSet, VecDeque};

use super::Store;
use super::cache::{Backing, KeptBytes};
use super::disk::FileName;
use super::extent::Packing;
use super::lists::OpenLists;
use super::log::Log;
use super::merge::Merge;
use super::record::LogKey;
use super::segments::Writer;
use super::spill_write::{Spill, SpillEncoder, unsaved_chunks};
use crate::base::settings::Budget;

/// A log that spills this many extents' worth of its own gets a file to itself. So a checkpoint
/// has at most one file to sync for each such amount, and one for all the rest.
const ALONE_EXTENTS: usize = 4;

pub(super) struct Spills {
    /// The logs whose `spill_below` is set.
    waiting: VecDeque<LogKey>,
    alone_bytes: usize,
    lists: OpenLists,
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
    /// What the last search had to leave, as queues are about to use it. No spill frees that.
    pub pinned_bytes: usize,
}

impl Spills {
    pub(super) fn new(budget: &Budget) -> Self {
        Self {
            waiting: VecDeque::new(),
            alone_bytes: ALONE_EXTENTS * budget.extent_bytes,
            lists: OpenLists::default(),
            writing_bytes: 0,
            failures: 0,
            unsynced: BTreeSet::new(),
            refused: false,
            next_eviction_ms: 0,
            pinned_bytes: 0,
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
        let mut pinned = KeptBytes::default();
        for (cached_bytes, key) in sizes {
            let log = self.logs.get_mut(&key).expect("a holder is a log");
            let freed_bytes = log.cache.fair_share(cached_bytes);
            log.evict_saved();
            self.spills.request(key, log);
            let kept_bytes = log.pinned_chunk().map_or(0, |chunk| pinned.add(chunk));
            excess_bytes = excess_bytes.saturating_sub(freed_bytes.saturating_sub(kept_bytes));
            if excess_bytes == 0 {
                break;
            }
        }
        self.spills.pinned_bytes = pinned.total();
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

    /// Starts one write, for as many of the first waiting logs as fit and go to the same file.
    fn start_spill(&mut self, writer: Writer, is_durable: bool) {
        let Self { budget, spills: Spills { waiting, lists, failures, .. }, segments, .. } = self;
        let mut encoder = SpillEncoder::new(writer, is_durable, *failures, budget, segments, lists);
        while let Some(&key) = waiting.front()
            && let Some(log) = self.logs.get_mut(&key).filter(|log| writer_of(key, log) == writer)
        {
            if !encoder.add_extent(key, log) {
                log.spill_below = None;
                waiting.pop_front();
            } else if encoder.is_full() {
                waiting.rotate_left(1);
                break;
            }
        }
        let (job, cost_bytes) = encoder.finish();
        self.spills.writing_bytes += cost_bytes;
        self.jobs.push(job);
    }

    /// Starts one write for merges whose extents have been read.
    pub(super) fn write_merges(&mut self, merges: Vec<Merge>, are_durable: bool) {
        let Self { budget, spills: Spills { lists, failures, .. }, segments, .. } = self;
        let writer = Writer::Merges { are_durable };
        let mut encoder =
            SpillEncoder::new(writer, are_durable, *failures, budget, segments, lists);
        merges.into_iter().for_each(|merge| encoder.add_merge(merge));
        let (job, cost_bytes) = encoder.finish();
        self.spills.writing_bytes += cost_bytes;
        self.jobs.push(job);
    }

    pub(super) fn spilled(&mut self, spill: Spill, is_written: bool) {
        self.spills.writing_bytes -= spill.cost_bytes;
        let succeeded = is_written && spill.failures == self.spills.failures;
        if !succeeded {
            self.spills.refused = true;
            self.spills.failures += u64::from(spill.failures == self.spills.failures);
            spill.files.iter().for_each(|&file| self.segments.seal(file));
        }
        // The runtime keeps a file open from a durable write until its sync.
        if spill.is_durable && is_written {
            self.spills.unsynced.extend(spill.files);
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
            let packing = if extent.is_list && !log.is_stream { Packing::Packed } else { packing };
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
    fn messages_that_are_pinned_block_nobody_as_no_spill_can_free_them() {
        let mut test = TestStore::new();
        test.append(100);
        test.flush();
        (test.store.budget.cache_bytes, test.store.budget.cache_max_bytes) = (100, 200);
        let search = |test: &mut TestStore| {
            test.store.spills.next_eviction_ms = 0;
            test.poll().into_iter().for_each(|job| test.complete(job));
        };
        while test.store.chunk(LOG, 0).is_none() {
            (0..2).for_each(|_| search(&mut test));
        }
        assert!(test.store.held_bytes() > 200 && !test.store.is_memory_full());
        test.append(1);
        assert!(test.store.is_memory_full());
        (0..2).for_each(|_| search(&mut test));
        assert!(test.store.chunk(LOG, 0).is_some() && !test.store.is_memory_full());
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
