//! Compaction: giving back the room of segments that are mostly dead.
//!
//! It *moves* extents: their live messages go back to memory, and from there to a new segment like
//! any others. A packed extent moves a piece at a time, and references to files that stay are only
//! rewritten. The old files stay until a checkpoint has recorded the new place.

use std::collections::{BTreeMap, VecDeque};

use super::Store;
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

#[derive(Default)]
pub(super) struct Compaction {
    /// The extents to move, each by its log and its first number.
    waiting: VecDeque<(LogKey, u64)>,
}

impl Compaction {
    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Comes back to what a move has left of an extent, once the other logs have had their turn.
    pub(super) fn resume(&mut self, key: LogKey, start: u64) {
        self.waiting.push_back((key, start));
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
    }

    /// Extents are moved while memory allows and no queue waits to read.
    pub(super) fn can_compact(&self) -> bool {
        !self.compaction.is_idle()
            && self.meter.bytes() < self.budget.cache_bytes
            && !self.loads.has_waiting()
            && self.has_room_to_merge()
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
            let is_compacting = |file| self.segments.is_compacting(file);
            let Some(extent) = extent.filter(|it| it.files().any(is_compacting)) else { continue };
            let is_only_rewritten = !extent.shared.is_empty()
                && extent.live == extent.count
                && !extent.shared.iter().any(|span| is_compacting(span.file));
            if is_only_rewritten {
                let row = vec![extent.clone()];
                self.start_merge(key, row);
            } else {
                extent.is_moving = true;
                self.loads.request(key, extent);
                self.start_loads();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::store::FileKind;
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
    fn few_messages_that_many_logs_share_do_not_keep_what_lay_between_them() {
        let (mut test, logs) = (TestStore::new(), logs(22));
        let budget = &mut test.store.budget;
        (budget.cache_bytes, budget.queue_bytes) = (usize::MAX, usize::MAX);
        (budget.segment_bytes, budget.extent_bytes) = (64 << 10, 16 << 10);
        for seq in 0..300 {
            test.broadcast(if seq % 10 == 0 { &logs } else { &logs[..2] }, 1);
        }
        // Of logs that spill together, the first writes what they share.
        for &key in &logs {
            test.store.spills.request(key, test.store.logs.get_mut(&key).unwrap());
            test.flush();
        }
        logs[..2].iter().for_each(|&log| test.store.settle(log, 0..300, 300_000));
        test.idle();
        let (live_bytes, slack_bytes) = (30 * (1100 + 20 * 40), 2 * (64 << 10));
        assert!(test.segment_bytes() < 2 * live_bytes + slack_bytes, "{}", test.segment_bytes());
        let files = test.folder.of_kind(FileKind::Segment);
        test.idle();
        assert_eq!(test.folder.of_kind(FileKind::Segment), files);
        TestStore::recover(test.folder).unwrap().assert_readable();
    }
}
