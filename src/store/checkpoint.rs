//! Retiring journal files.
//!
//! The journal goes on in a new file. Each durable log then gets its older messages into synced
//! segments, or copies them forward if they are few and being consumed, and writes its state. Once that is synced,
//! the old files say nothing that the new one does not.
//!
//! For example, journal 4 is full, queue A has three messages on their way to a consumer, and queue B 100 MB.
//!
//! 1. Journal 4 is sealed, and new records go to journal 5.
//! 2. A is visited: its three messages and its state are written to journal 5.
//! 3. B is visited, and is too large to copy. It spills, and is deferred.
//! 4. Once B has spilled, a *barrier* syncs every segment that has been written.
//! 5. B is visited again: its state, with the list of its extents, is written to journal 5.
//! 6. `Checkpointed` is written and synced, and journal 4 is removed.

use std::collections::{BTreeSet, VecDeque};

use super::Store;
use super::cache::{Backing, Chunk};
use super::disk::{DiskOp, FileName, Job, JobKind};
use super::journal::{NextFile, SealedJournal, SyncPoint};
use super::log::Log;
use super::record::{BATCH_RECORD_BYTES, BatchPosition, LogKey, Record};
use super::segments::Segments;

/// How many logs are visited in a turn.
const TURN_LOGS: usize = 512;

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    /// The logs in `pending` are being visited.
    Visiting,
    /// The logs in `deferred` wait for their spills, and then for a barrier.
    Spilling,
    /// The barrier is under way.
    Syncing,
    /// The disk refused the barrier, or has no room for the deferred logs. The next tick tries again.
    Refused,
    /// All is written, and waits to be synced.
    Ending(SyncPoint),
}

#[derive(Default)]
pub(super) struct Checkpoint {
    stage: Stage,
    /// Logs to visit. Once a log has been visited, the number is where its messages in the new
    /// journal file begin.
    pending: VecDeque<(LogKey, Option<u64>)>,
    deferred: VecDeque<(LogKey, Option<u64>)>,
    /// The sealed file that this checkpoint retires.
    retiring: Option<SealedJournal>,
    /// The segments that extents were moved out of before this checkpoint began, and since. A
    /// restart needs them until a checkpoint has recorded where the messages are now.
    freeing: BTreeSet<FileName>,
    to_free: BTreeSet<FileName>,
    /// How many times this checkpoint has had to defer logs.
    rounds: u32,
    /// How much more this checkpoint may copy forward.
    copy_budget_bytes: usize,
    /// What the last checkpoint wrote: states, and copies of messages.
    state_bytes: usize,
    copied_bytes: usize,
    barriers_begun: u32,
    barriers_done: u32,
    /// Whether a checkpoint has been completed since the start.
    pub has_completed: bool,
    /// Whether this journal has said that earlier epochs are retired. Each checkpoint says it
    /// again, as a power loss can bring some of their files back.
    pub has_retired_epochs: bool,
}

impl Checkpoint {
    /// The barrier that will sync a write that has just completed.
    pub(super) fn next_barrier(&self) -> u32 {
        self.barriers_begun + 1
    }

    pub(super) fn retiring(&self) -> Option<FileName> {
        self.retiring.map(|it| it.file)
    }

    pub(super) fn is_running(&self) -> bool {
        !matches!(self.stage, Stage::Idle)
    }

    /// Keeps a segment until the end of the next checkpoint that begins.
    pub(super) fn hold(&mut self, file: FileName, segments: &mut Segments) {
        if self.to_free.insert(file) {
            segments.hold(file);
        }
    }

    pub(super) fn has_files_to_free(&self) -> bool {
        !self.to_free.is_empty()
    }

    /// Whether it has had to defer logs again. Each extent that is moved can cause that.
    pub(super) fn is_held_up(&self) -> bool {
        self.is_running() && self.rounds > 1
    }

    /// What the next checkpoint will probably write. The journal must outgrow twice this, so that
    /// copying forward stays a fraction of all writing.
    pub(super) fn cost_bytes(&self) -> usize {
        self.state_bytes + self.copied_bytes
    }

    /// Lowers the estimate of the next copies to what the logs now hold only in memory.
    pub(super) fn bound_copies(&mut self, unsaved_bytes: usize) {
        self.copied_bytes = self.copied_bytes.min(unsaved_bytes);
    }

    pub(super) fn abandon(&mut self) {
        self.stage = Stage::Idle;
    }

    /// Visits the logs that wait for their spills again. Consumers may have left so little of
    /// them that it can be copied.
    pub(super) fn revisit_deferred(&mut self) {
        if matches!(self.stage, Stage::Spilling | Stage::Refused) {
            self.pending.append(&mut self.deferred);
            self.stage = Stage::Visiting;
        }
    }

    pub(super) fn retry(&mut self) {
        if matches!(self.stage, Stage::Refused) {
            self.stage = Stage::Spilling;
        }
    }
}

impl Store {
    pub(super) fn can_roll_journal(&self) -> bool {
        !self.checkpoint.is_running() && !self.journal.spare.is_renaming() && !self.closed
    }

    /// Seals the journal file, and begins the checkpoint that retires it.
    pub(super) fn roll_journal(&mut self, next: NextFile) {
        let sealed = self.journal.roll(next, &mut self.jobs);
        self.begin_checkpoint(Some(sealed));
    }

    /// `retiring` is `None` only at the start, when the journal file is new anyway.
    pub(super) fn begin_checkpoint(&mut self, retiring: Option<SealedJournal>) {
        assert!(!self.checkpoint.is_running(), "one checkpoint runs at a time");
        self.record_index_share();
        let before_raft_logs = self.journal.file_bytes();
        for (&group, log) in &self.raft_logs {
            self.journal.append(&Record::RaftLog(group, log.clone()), None);
        }
        let checkpoint = &mut self.checkpoint;
        checkpoint.retiring = retiring;
        let logs = self.logs.iter().filter(|(_, log)| log.durable);
        checkpoint.pending = logs.map(|(&key, _)| (key, None)).collect();
        checkpoint.freeing = std::mem::take(&mut checkpoint.to_free);
        checkpoint.rounds = 0;
        checkpoint.copy_budget_bytes = self.budget.journal_bytes / 8;
        (checkpoint.state_bytes, checkpoint.copied_bytes) =
            (self.journal.file_bytes() - before_raft_logs, 0);
        checkpoint.stage = Stage::Visiting;
    }

    /// Whether [`Store::advance_checkpoint`] has something to do.
    pub(super) fn can_advance_checkpoint(&self) -> bool {
        match self.checkpoint.stage {
            Stage::Idle => {
                let limit_bytes = self.budget.journal_bytes + 2 * self.checkpoint.cost_bytes();
                (self.journal.replay_bytes() > limit_bytes || self.is_choked())
                    && self.can_roll_journal()
            }
            Stage::Visiting => true,
            Stage::Spilling => !self.awaits_spill(),
            Stage::Syncing | Stage::Refused => false,
            Stage::Ending(sync_point) => self.journal.is_synced(sync_point),
        }
    }

    pub(super) fn advance_checkpoint(&mut self) {
        match self.checkpoint.stage {
            _ if !self.can_advance_checkpoint() => {}
            Stage::Idle if self.space.is_low() => self.roll_journal(NextFile::New),
            Stage::Idle => self.roll_journal(NextFile::Recycled),
            Stage::Visiting => self.visit_some(),
            Stage::Spilling => self.begin_barrier_once_spilled(),
            Stage::Syncing | Stage::Refused => {}
            Stage::Ending(_) => {
                match self.checkpoint.retiring.take() {
                    Some(SealedJournal { file, bytes, is_recycled: true })
                        if !self.space.is_low() && !self.removals.is_pinned(file) =>
                    {
                        let next = self.journal.file().next();
                        self.jobs.push(self.journal.spare.prepare(file, next, bytes));
                    }
                    // No later record need be synced for it.
                    Some(retired) => self.removals.add(SyncPoint::default(), retired.file),
                    None => {}
                }
                for file in std::mem::take(&mut self.checkpoint.freeing) {
                    self.segments.release(file);
                }
                self.checkpoint.stage = Stage::Idle;
                self.checkpoint.has_completed = true;
            }
        }
    }

    fn visit_some(&mut self) {
        self.record_unrecorded();
        let limit_bytes = self.journal.file_bytes() + self.budget.writing_bytes / 4;
        for _ in 0..TURN_LOGS {
            let Some((key, first_new_seq)) = self.checkpoint.pending.pop_front() else {
                return self.end_round();
            };
            self.visit(key, first_new_seq);
            if self.journal.file_bytes() > limit_bytes {
                self.journal.request_sync();
                return;
            }
        }
    }

    fn visit(&mut self, key: LogKey, first_new_seq: Option<u64>) {
        let Some(log) = self.logs.get_mut(&key) else { return };
        let (checkpoint, first_withheld) = (&mut self.checkpoint, self.withheld.first_seq(key));
        let first_new_seq = first_new_seq.or(first_withheld).unwrap_or(log.state.next_seq);
        let room_bytes = self.space.reserve_share_bytes(self.journal.shards());
        let room_bytes = room_bytes.map(|it| it.saturating_sub(checkpoint.cost_bytes()));
        if room_bytes == Some(0) && log.live().overlaps(0..first_withheld.unwrap_or(u64::MAX)) {
            return checkpoint.deferred.push_back((key, Some(first_new_seq)));
        }
        let limit_bytes = checkpoint.copy_budget_bytes.min(room_bytes.unwrap_or(usize::MAX));
        // A copy is for what is about to be consumed. A segment is written only once, and holds a batch
        // once for all its logs.
        let is_for_segment =
            |chunk: &Chunk| chunk.is_shared() || chunk.seq < log.copied_below || !log.is_consumed;
        let copy_bytes = bytes_to_copy(log, first_new_seq, limit_bytes).filter(|_| {
            room_bytes.is_some() || !not_in_segments(log, first_new_seq).any(is_for_segment)
        });
        let Some(copy_bytes) = copy_bytes else {
            self.spills.request(key, log);
            return checkpoint.deferred.push_back((key, Some(first_new_seq)));
        };
        let mut older = log.index.after(0).take_while(|extent| extent.seqs.start < first_new_seq);
        if older.any(|extent| extent.barrier > checkpoint.barriers_done) {
            return checkpoint.deferred.push_back((key, Some(first_new_seq)));
        }
        checkpoint.copy_budget_bytes -= copy_bytes;
        (log.copied_below, log.is_consumed) = (first_new_seq, false);
        let before_copies = self.journal.file_bytes();
        for chunk in not_in_segments(log, first_new_seq) {
            for (seq, batch) in chunk.live_parts(log.live()) {
                let place = BatchPosition { log: key, seq, stamp: chunk.stamp };
                self.journal.append(&Record::Copied(place, batch.meta), Some(&batch));
            }
        }
        let before_state = self.journal.file_bytes();
        let synced = log.index.after(0).filter(|it| it.barrier <= checkpoint.barriers_done);
        let extents = synced.cloned().collect();
        let state = self.withheld.journalled_state(key, &log.state);
        for record in state.records(key, extents).chain(self.marks.record(key)) {
            self.journal.append(&record, None);
        }
        checkpoint.copied_bytes += before_state - before_copies;
        checkpoint.state_bytes += self.journal.file_bytes() - before_state;
    }

    fn end_round(&mut self) {
        if !self.checkpoint.deferred.is_empty() {
            let is_short = !self.space.allows_spills() && self.checkpoint.rounds > 0;
            self.checkpoint.stage = if is_short { Stage::Refused } else { Stage::Spilling };
            self.checkpoint.rounds += 1;
            return;
        }
        let before = self.journal.file_bytes();
        for record in self.seen.records() {
            self.journal.append(&record, None);
        }
        self.checkpoint.state_bytes += self.journal.file_bytes() - before;
        if self.checkpoint.has_retired_epochs {
            self.journal.append(&Record::EpochsRetired, None);
        }
        self.journal.append(&Record::Checkpointed, None);
        self.checkpoint.stage = Stage::Ending(self.journal.request_sync());
    }

    /// Whether the first deferred log still has older messages on their way to a segment.
    fn awaits_spill(&self) -> bool {
        self.checkpoint.deferred.front().is_some_and(|&(key, first_new_seq)| {
            self.logs.get(&key).is_some_and(|log| {
                (log.spill_below.is_some() || log.cache.weight(Backing::Writing) > 0)
                    && not_in_segments(log, first_new_seq.unwrap_or(0)).next().is_some()
            })
        })
    }

    fn begin_barrier_once_spilled(&mut self) {
        while !self.checkpoint.deferred.is_empty() {
            if self.awaits_spill() {
                return;
            }
            self.checkpoint.pending.extend(self.checkpoint.deferred.pop_front());
        }
        let files: Vec<_> = std::mem::take(&mut self.spills.unsynced).into_iter().collect();
        let steps =
            files.iter().map(|&file| DiskOp::Sync(file)).chain([DiskOp::SyncFolder]).collect();
        self.jobs.push(Job::new(JobKind::Barrier(files), steps));
        self.checkpoint.barriers_begun += 1;
        self.checkpoint.stage = Stage::Syncing;
    }

    pub(super) fn passed_barrier(&mut self, files: Vec<FileName>, succeeded: bool) {
        if succeeded {
            self.checkpoint.barriers_done = self.checkpoint.barriers_begun;
        } else {
            let in_use = files.into_iter().filter(|&file| self.segments.contains(file));
            self.spills.unsynced.extend(in_use);
        }
        if matches!(self.checkpoint.stage, Stage::Syncing) {
            self.checkpoint.stage = if succeeded { Stage::Visiting } else { Stage::Refused };
        }
    }
}

fn not_in_segments(log: &Log, below: u64) -> impl Iterator<Item = &Chunk> {
    log.cache.overlapping(0..below).filter(|chunk| chunk.backing != Backing::Saved)
}

/// About how much would have to be copied forward, unless it is more than `limit_bytes`.
fn bytes_to_copy(log: &Log, below: u64, limit_bytes: usize) -> Option<usize> {
    not_in_segments(log, below).try_fold(0, |total, chunk| {
        let live = log.live().count_within(chunk.seqs()) as usize;
        let frame_bytes = chunk.batch.frames().len() * live / chunk.batch.count() as usize;
        let total = total + frame_bytes + BATCH_RECORD_BYTES;
        (total <= limit_bytes).then_some(total)
    })
}

#[cfg(test)]
mod tests {
    use crate::store::FileKind;
    use crate::store::testing::*;

    #[test]
    fn checkpoint_without_room_for_spills_ends_once_little_is_left() {
        let mut test = TestStore::new();
        test.store.set_free_disk(0);
        test.broadcast(&logs(2), 1);
        test.append(100);
        test.checkpoint();
        test.idle();
        assert_eq!(test.folder.of_kind(FileKind::Journal).len(), 2);
        test.settle(1..100);
        test.idle();
        assert_eq!(test.folder.0.keys().collect::<Vec<_>>(), [&file(FileKind::Journal, 1)]);
        let mut test = TestStore::recover(test.folder).unwrap();
        assert_eq!(test.live(), [0, 100]);
        test.assert_readable();
    }

    #[test]
    fn checkpoint_removes_the_old_journal_and_loses_neither_a_small_nor_a_large_log() {
        for count in [3, 100] {
            let mut test = TestStore::new();
            test.append(count);
            test.settle(1..2);
            test.checkpoint();
            test.flush();
            assert_eq!(test.folder.of_kind(FileKind::Journal), [file(FileKind::Journal, 1)]);
            assert_eq!(test.folder.of_kind(FileKind::Segment).is_empty(), count == 3);
            let live = test.live();
            let mut test = TestStore::recover(test.folder).unwrap();
            assert_eq!(test.live(), live);
            test.assert_readable();
        }
    }
}
