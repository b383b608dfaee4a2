//! Spilling: moving messages from memory to segments, and choosing which logs do so.

use std::collections::{BTreeSet, VecDeque};

use super::Store;
use super::cache::Backing;
use super::disk::{FileKind, FileName, Job, JobKind};
use super::log::Log;
use super::record::{BatchPosition, LogKey, Record};
use super::segment_index::Extent;
use super::write_buffer::WriteBuffer;
use crate::base::settings::Budget;

pub(super) struct Spills {
    /// The logs whose `spill_below` is set.
    waiting: VecDeque<LogKey>,
    writing_bytes: usize,
    last_file: FileName,
    /// Segments of durable logs that have been written since the last barrier began.
    pub unsynced: BTreeSet<FileName>,
    /// Set from a refused write until the next tick.
    pub refused: bool,
    /// When the logs may next be searched for memory to free.
    pub next_eviction_ms: u64,
}

impl Spills {
    pub(super) fn new(journal: FileName) -> Self {
        Self {
            waiting: VecDeque::new(),
            writing_bytes: 0,
            last_file: FileName { kind: FileKind::Segment, ..journal },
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
            self.waiting.push_back(key);
        }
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
        self.spills.next_eviction_ms = now_ms + 1 + self.logs.len() as u64 / 2000;
        let mut logs: Vec<_> = self.logs.iter_mut().filter(|it| it.1.cached_bytes() > 0).collect();
        logs.sort_unstable_by_key(|(key, log)| std::cmp::Reverse((log.cached_bytes(), **key)));
        let mut excess_bytes = held_bytes - self.budget.cache_bytes * 3 / 4;
        for (&key, log) in logs {
            excess_bytes = excess_bytes.saturating_sub(log.cached_bytes());
            log.evict_saved();
            self.spills.request(key, log);
            if excess_bytes == 0 {
                break;
            }
        }
    }

    /// Starts as many writes as the budget allows, an extent for each waiting log in turn.
    pub(super) fn start_spills(&mut self) {
        while !self.spills.refused
            && self.space.allows_spills()
            && self.spills.writing_bytes < self.budget.writing_bytes
            && let Some(key) = self.spills.waiting.pop_front()
        {
            let Some(log) = self.logs.get_mut(&key) else { continue };
            let spills = &mut self.spills;
            let Some((extent, mut buffer)) =
                next_extent(key, log, &self.budget, &mut spills.last_file)
            else {
                log.spill_below = None;
                continue;
            };
            spills.writing_bytes += buffer.len();
            spills.waiting.push_back(key);
            let writes = buffer.writes(extent.file, extent.offset);
            let kind = JobKind::Spill { log: key, extent, is_durable: log.durable };
            self.jobs.push(Job::new(kind, writes));
        }
    }

    pub(super) fn spilled(&mut self, key: LogKey, mut extent: Extent, succeeded: bool) {
        self.spills.writing_bytes -= extent.bytes as usize;
        let Some(log) = self.logs.get_mut(&key) else { return };
        let (file, seqs) = (extent.file, extent.seqs.clone());
        if !succeeded {
            self.spills.refused = true;
            log.cache.set_backing(seqs.clone(), Backing::Unsaved);
            log.unsaved_from = log.unsaved_from.min(seqs.start);
            log.index.seal(file);
            self.spills.request(key, log);
        } else {
            log.cache.remove_if(seqs.clone(), |_| true);
            extent.barrier = self.checkpoint.next_barrier();
            if log.durable {
                self.spills.unsynced.insert(file);
            }
            let before = log.index.joinable(&extent, self.budget.extent_bytes);
            match before.map(|before| before.seqs.end) {
                Some(end) if log.cache.overlapping(end..seqs.start).next().is_none() => {
                    log.index.join(end, extent, &log.state.live);
                }
                _ => log.index.insert(extent, &log.state.live),
            }
        }
        log.index.release(file, &mut self.unused_files);
    }
}

/// Encodes the live messages of the next unsaved chunks, and marks those as being written.
fn next_extent(
    key: LogKey,
    log: &mut Log,
    budget: &Budget,
    last_file: &mut FileName,
) -> Option<(Extent, WriteBuffer)> {
    let candidates = log.cache.overlapping(log.unsaved_from..log.spill_below?);
    let mut chunks = candidates.skip_while(|chunk| chunk.backing != Backing::Unsaved).peekable();
    let start = chunks.peek()?.seq;
    let next_extent = log.index.after(start).next().map_or(u64::MAX, |extent| extent.seqs.start);
    let (mut buffer, mut end, mut count, mut body_bytes, mut last_ms) =
        (WriteBuffer::default(), start, 0, 0, 0);
    for chunk in chunks.take_while(|it| it.backing == Backing::Unsaved && it.seq < next_extent) {
        if end > start && buffer.len() + chunk.batch.frames().len() > budget.extent_bytes {
            break;
        }
        for (seq, batch) in chunk.live_parts(&log.state.live) {
            let place = BatchPosition { log: key, seq, stamp: chunk.stamp };
            buffer.push(&Record::Copied(place, batch.meta), Some(&batch));
            count += batch.count();
            body_bytes += batch.body_bytes() as u32;
        }
        (end, last_ms) = (chunk.seqs().end, last_ms.max(chunk.stamp.at_ms));
    }
    log.cache.set_backing(start..end, Backing::Writing);
    log.unsaved_from = end;
    let (file, offset) = log.index.reserve(buffer.len(), budget.segment_bytes, || {
        *last_file = last_file.next();
        *last_file
    });
    let extent = Extent {
        seqs: start..end,
        file,
        offset,
        bytes: buffer.len() as u32,
        count,
        body_bytes,
        last_ms,
        live: 0,
        barrier: 0,
        loading: false,
    };
    Some((extent, buffer))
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
