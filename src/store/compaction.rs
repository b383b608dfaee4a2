//! Compaction: giving back the room of segments that are mostly dead, and keeping the index small.
//!
//! Both *move* extents: their live messages go back to memory, and from there to a new segment
//! like any others. The old files stay until a checkpoint has recorded the new place.

use std::collections::{BTreeMap, VecDeque};

use super::Store;
use super::extent::Extent;
use super::record::LogKey;
use super::segments::SparseRule;

/// A segment is compacted if no more of it is live.
const LIVE_PERCENT: u64 = 50;
/// The same while publishers wait for room on the disk.
const LOW_DISK_LIVE_PERCENT: u64 = 80;
/// How many segments' worth a shard may waste beyond its live bytes.
const SLACK_SEGMENTS: u64 = 2;
/// How many files are compacted between two checkpoints. Their live part takes room twice until
/// then, so a disk that is low does one.
const ROUND_FILES: usize = 16;
/// About what an extent takes in memory, with its part of the maps.
const EXTENT_INDEX_BYTES: usize = 256;
/// Extents are merged in rows of at least this many, so a message is seldom written again.
const MERGE_EXTENTS: usize = 8;
/// How many extents are moved in a round of merging.
const ROUND_EXTENTS: usize = 32_768;

#[derive(Default)]
pub(super) struct Compaction {
    /// The extents to move, each by its log and its first number.
    waiting: VecDeque<(LogKey, u64)>,
    /// How many extents there were when a search last found none to merge.
    unmergeable_count: usize,
}

impl Compaction {
    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty()
    }
}

impl Store {
    /// Chooses the extents of the next round, once the last is over.
    pub(super) fn plan_compaction(&mut self) {
        if !self.compaction.is_idle() || !self.space.allows_spills() {
            return;
        }
        let (live_percent, slack_bytes, count) = match self.space.is_low() {
            true => (LOW_DISK_LIVE_PERCENT, None, 1),
            false => {
                (LIVE_PERCENT, Some(SLACK_SEGMENTS * self.budget.segment_bytes as u64), ROUND_FILES)
            }
        };
        let waste_min_bytes = self.budget.extent_bytes as u64;
        let mut sparse =
            self.segments.scan(SparseRule { live_percent, waste_min_bytes, slack_bytes });
        // Only a disk that is low already is taken below its floor, so as to get back above it.
        let mut spare_bytes = self.space.spare_bytes(self.journal.shards());
        let mut fits =
            |bytes| spare_bytes.checked_sub(bytes).map(|left| spare_bytes = left).is_some();
        sparse.retain(|&(_, live_bytes)| self.space.is_low() || fits(live_bytes));
        let ranks: BTreeMap<_, _> = sparse.into_iter().map(|it| it.0).zip(0_usize..).collect();
        let logs = || self.logs.iter().filter(|(_, log)| log.damage.is_none());
        if !ranks.is_empty() {
            let mut moves = BTreeMap::<_, Vec<_>>::new();
            for (&key, log) in logs() {
                for extent in log.index.after(0) {
                    let ranked = extent.files().filter_map(|file| Some((ranks.get(&file)?, file)));
                    if let Some(deadest) = ranked.min() {
                        moves.entry(deadest).or_default().push((key, extent.seqs.start));
                    }
                }
            }
            for ((_, file), extents) in moves.into_iter().take(count) {
                self.segments.begin_compacting(file);
                self.compaction.waiting.extend(extents);
            }
        }
        let index_bytes = self.segments.extent_count() * EXTENT_INDEX_BYTES;
        if index_bytes > self.budget.cache_bytes / 4
            && !self.space.is_low()
            && self.segments.extent_count() != self.compaction.unmergeable_count
        {
            let moves = logs().flat_map(|(&key, log)| {
                let starts = mergeable(log.index.after(0), self.budget.extent_bytes);
                starts.into_iter().map(move |(start, bytes)| (key, start, bytes))
            });
            let moves = moves.take(ROUND_EXTENTS).take_while(|&(.., bytes)| fits(bytes));
            self.compaction.waiting.extend(moves.map(|(key, start, _)| (key, start)));
            self.compaction.unmergeable_count =
                if self.compaction.is_idle() { self.segments.extent_count() } else { 0 };
        }
    }

    /// Extents are moved while memory allows and no queue waits to read.
    pub(super) fn can_compact(&self) -> bool {
        !self.compaction.is_idle()
            && self.meter.bytes() < self.budget.cache_bytes
            && !self.loads.has_waiting()
            && !self.checkpoint.is_held_up()
    }

    /// Asks for the next extents to be moved.
    pub(super) fn compact(&mut self) {
        if !self.compaction.is_idle() && !self.space.allows_spills() {
            self.compaction = Compaction::default();
        }
        while self.can_compact()
            && let Some((key, start)) = self.compaction.waiting.pop_front()
        {
            let log = self.logs.get_mut(&key).filter(|log| log.damage.is_none());
            let extent = log.and_then(|log| log.index.after_mut(start).next());
            if let Some(extent) = extent.filter(|extent| extent.seqs.start == start) {
                extent.is_moving = true;
                self.loads.request(key, extent);
                self.start_loads();
            }
        }
    }
}

/// The first numbers and the sizes of the extents that lie in long rows of small ones. A row's extents are of
/// like size, so that a merged one is not written again for each few that follow it.
fn mergeable<'a>(
    extents: impl Iterator<Item = &'a Extent>,
    extent_bytes: usize,
) -> Vec<(u64, u64)> {
    let tier = |extent: &Extent| (extent_bytes / extent.total_bytes()).checked_ilog(MERGE_EXTENTS);
    let extents: Vec<_> = extents.map(|extent| (tier(extent), extent)).collect();
    let rows = extents.chunk_by(|a, b| a.0 == b.0);
    let rows = rows.filter(|row| row.len() >= MERGE_EXTENTS && row[0].0 > Some(0));
    rows.flatten().map(|(_, it)| (it.seqs.start, it.bytes.into())).collect()
}

#[cfg(test)]
mod tests {
    use crate::store::testing::*;

    #[test]
    fn mostly_dead_segment_goes_and_what_logs_shared_of_it_is_still_shared() {
        let (mut test, logs) = (TestStore::new(), logs(4));
        test.broadcast(&logs, 12);
        test.checkpoint();
        test.flush();
        logs.iter().for_each(|&log| test.store.settle(log, 0..10, 10_000));
        test.idle();
        assert_eq!(test.segment_bytes() / batch(2).frames().len(), 1);
        let mut test = TestStore::recover(test.folder).unwrap();
        assert_eq!(test.live(), [10, 11]);
        test.assert_readable();
    }

    #[test]
    fn small_extents_are_merged_once_the_index_has_grown() {
        let (mut test, logs) = (TestStore::new(), logs(10));
        test.store.budget.extent_bytes = 80_000;
        for _ in 0..8 {
            test.broadcast(&logs, 1);
            test.checkpoint();
            test.flush();
        }
        assert_eq!(test.store.segments.extent_count(), 80);
        test.idle();
        assert_eq!(test.store.segments.extent_count(), 10);
        let mut test = TestStore::recover(test.folder).unwrap();
        assert_eq!(test.live().len(), 8);
        test.assert_readable();
    }
}
