//! Where a shard's messages are kept: memory, its journal and its queues' segments.
//!
//! A queue sees only logs. It appends batches, asks for the chunk that holds a message, and settles
//! ranges. The store decides what is in memory, and says which jobs the disk is to do.
//!
//! - A *log* is a sequence of numbered messages. A message is *live* until it is settled.
//! - A *chunk* is a batch of a log's messages in memory.
//! - The *journal* is the shard's write-ahead log. A confirm waits for its sync.
//! - A *segment* is a file to which logs *spill* their backlog. An *extent* is one log's part of it.
//! - A *checkpoint* makes older journal files needless, so that they can be removed.
//! - An *epoch* is one start of the broker.

mod activity;
mod backpressure;
mod bookmark;
mod cache;
mod changes;
mod check;
mod checkpoint;
mod compaction;
mod death;
mod deduplication;
mod delivery_marks;
mod disk;
mod effects;
mod entry_parts;
mod extent;
mod folder;
mod framing;
mod journal;
mod journal_file;
mod large;
mod lists;
mod load;
mod log;
mod log_sender;
mod maintenance;
mod merge;
mod pins;
mod places;
mod proposed;
mod record;
mod recovery;
mod refusals;
mod reload;
mod removals;
mod replay;
mod replica;
pub mod room;
mod seen;
mod segment_index;
mod segments;
mod sharing;
mod space;
mod spare_journal;
mod spill;
mod spill_write;
#[cfg(test)]
mod testing;
mod ttl_history;
mod unrecorded;
mod validation;
mod waiver;
mod withheld;
mod write_buffer;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use bytes::Bytes;

use self::cache::{Backing, MemoryMeter};
pub use self::cache::{Chunk, MemoryCharge};
pub use self::check::{Fault, Findings, Repairable, Tally, check, repair};
pub use self::death::Death;
pub use self::delivery_marks::MarkWait;
use self::disk::JobKind;
pub use self::disk::{Damage, DiskOp, FileKind, FileName, Job, JobToken, Track, is_disk_full};
pub use self::effects::Effects;
pub use self::folder::{DryRun, Folder};
use self::journal::Journal;
pub use self::journal::SyncPoint;
pub use self::log::{Log, Span};
pub use self::log_sender::LogSender;
pub use self::pins::{PinnedFile, PinnedLength};
use self::record::Record;
pub use self::record::{Attempts, DeathReason, LogKey, Stamp};
pub use self::recovery::{Placement, Recovered, RecoveryError, recover};
use self::seen::SeenByQueue;
pub use self::seen::SeenId;
use self::segments::Segments;
pub use self::ttl_history::TtlHistory;
pub use self::withheld::{Answer, Sender};
use crate::base::ids::{GroupId, IdMap, LaneId, QueueId};
use crate::base::memory::Account;
use crate::base::raft_log::RaftLog;
use crate::base::settings::Budget;
use crate::message::Batch;

pub struct Store {
    budget: Budget,
    account: Account,
    logs: IdMap<LogKey, Box<Log>>,
    activity: activity::Activity,
    seen: SeenByQueue,
    /// What the queues that this shard leads have done, beyond what their groups have committed.
    proposed: proposed::Proposed,
    raft_logs: BTreeMap<GroupId, RaftLog>,
    /// The logs of each replicated queue.
    replicated_lanes: IdMap<QueueId, Vec<LaneId>>,
    room: room::Room,
    meter: MemoryMeter,
    journal: Journal,
    marks: delivery_marks::DeliveryMarks,
    unrecorded: unrecorded::Unrecorded,
    removals: removals::Removals,
    withheld: withheld::Withheld,
    space: space::Space,
    spills: spill::Spills,
    segments: Segments,
    loads: load::Loads,
    large: large::LargeMessages,
    compaction: compaction::Compaction,
    merges: merge::Merges,
    checkpoint: checkpoint::Checkpoint,
    maintenance: maintenance::Maintenance,
    /// How many bytes of a read one log may keep in memory.
    read_share_bytes: usize,
    jobs: Vec<Job>,
    /// The queues for which a read, or the wait for a delivery mark, has ended.
    woken: Vec<QueueId>,
    /// Whether a clean stop has been recorded. No checkpoint begins after that.
    closed: bool,
    /// The logs in which a read has met damage.
    damaged: BTreeSet<LogKey>,
    /// Whether the last change of the budget has left too much in memory.
    has_cache_shrunk: bool,
}

impl Store {
    /// `secret` is random, unless this is a simulation.
    pub fn new(budget: Budget, account: Account, recovered: Recovered, secret: u32) -> Self {
        let mut store = Self {
            logs: IdMap::default(),
            activity: Default::default(),
            room: room::Room::new(&account),
            seen: SeenByQueue::new(recovered.seen, &account),
            proposed: proposed::Proposed::new(&account),
            raft_logs: recovered.raft_logs,
            replicated_lanes: IdMap::default(),
            meter: MemoryMeter::default(),
            journal: Journal::new(recovered.journal, recovered.shards, secret),
            marks: Default::default(),
            unrecorded: Default::default(),
            removals: removals::Removals::new(recovered.journal, recovered.old_journals),
            withheld: Default::default(),
            space: space::Space::new(budget.disk_floor_bytes),
            spills: spill::Spills::new(&budget),
            segments: Segments::new(recovered.journal, recovered.segments),
            loads: Default::default(),
            large: Default::default(),
            compaction: Default::default(),
            merges: Default::default(),
            checkpoint: Default::default(),
            maintenance: Default::default(),
            read_share_bytes: budget.cache_bytes / 4,
            jobs: Vec::new(),
            woken: Vec::new(),
            closed: false,
            damaged: BTreeSet::new(),
            has_cache_shrunk: false,
            budget,
            account,
        };
        // All the batches exist by now, so no two have had the same address.
        let mut charges = BTreeMap::new();
        let lists = lists::find_lists(recovered.logs.iter().flat_map(|(_, it)| &it.extents));
        for (key, found) in recovered.logs {
            let mut log = Log { state: found.state, durable: true, ..Log::default() };
            log.replayed_head = found.replayed_head;
            for mut extent in found.extents {
                extent.is_list = lists.contains(&extent.file);
                log.index.insert(extent, &log.state.live, &mut store.segments);
            }
            for part in &found.parts {
                let charge = charges.entry(Arc::as_ptr(&part.batch));
                let charge = charge.or_insert_with(|| store.meter.charge_batch(&part.batch));
                let (seq, stamp, batch) = part.messages();
                charge.note_holder(key.queue);
                log.cache.insert(Chunk::new(seq, batch, stamp, Backing::Unsaved, charge.clone()));
            }
            store.activity.note_change(key, &mut log);
            store.logs.insert(key, log.into());
        }
        if store.removals.has_inherited() {
            store.begin_checkpoint(None);
        }
        store
    }

    /// Follows what other shards have left of the memory for queued messages.
    pub fn set_cache_limits(&mut self, budget: &Budget) {
        self.has_cache_shrunk =
            (budget.cache_bytes + 1..=self.budget.cache_bytes).contains(&self.meter.bytes());
        self.budget.cache_bytes = budget.cache_bytes;
        self.budget.cache_max_bytes = budget.cache_max_bytes;
    }

    pub fn account(&self) -> &Account {
        &self.account
    }

    pub fn log_keys(&self) -> impl Iterator<Item = LogKey> {
        self.logs.keys().copied()
    }

    /// Opens a log, which recovery may have filled.
    pub fn open(&mut self, key: LogKey, durable: bool) -> &Log {
        let log = self.logs.entry(key).or_default();
        log.durable = durable;
        log
    }

    #[inline]
    pub fn log(&self, key: LogKey) -> &Log {
        self.proposed.log(key).unwrap_or_else(|| &self.logs[&key])
    }

    /// The log without what is only proposed. Only this knows what lies on the disk.
    pub fn committed_log(&self, key: LogKey) -> &Log {
        &self.logs[&key]
    }

    /// See [`Log::last_span_seq`].
    pub fn last_span_seq(&self, key: LogKey) -> Option<u64> {
        self.logs[&key].last_span_seq().max(self.proposed.log(key).and_then(Log::last_span_seq))
    }

    /// See [`Log::span_from`].
    pub fn span_from(&self, key: LogKey, seq: u64) -> Option<Span> {
        self.logs[&key].span_from(seq).or_else(|| self.proposed.log(key)?.span_from(seq))
    }

    /// The damage that a read of the log has met. The log delivers nothing until a repair.
    pub fn damage(&self, key: LogKey) -> Option<&Damage> {
        self.logs[&key].damage.as_deref()
    }

    pub fn has_found_damage(&self) -> bool {
        !self.damaged.is_empty()
    }

    pub fn damaged_logs(&self) -> impl Iterator<Item = LogKey> {
        self.damaged.iter().copied()
    }

    /// Drops a log that is empty, or whose queue's deletion the catalog has committed.
    pub fn delete(&mut self, key: LogKey) {
        self.marks.forget(key);
        self.damaged.remove(&key);
        if self.unrecorded.has(key) {
            self.record_unrecorded();
        }
        if let Some(log) = self.logs.remove(&key) {
            self.activity.forget(key);
            self.withheld.settle(key, 0..u64::MAX, 0, log.live());
            log.index.after(0).for_each(|extent| self.segments.remove(extent));
        }
    }

    /// Asks for everything journalled so far to be synced without delay.
    pub fn request_sync(&mut self) -> SyncPoint {
        self.record_unrecorded();
        self.journal.request_sync()
    }

    fn record_unrecorded(&mut self) {
        if !self.unrecorded.is_empty() {
            self.unrecorded.record(|key| &self.logs[&key].state, &mut self.journal);
        }
    }

    /// The point that is reached once everything journalled so far has been synced.
    pub fn sync_point(&self) -> SyncPoint {
        self.journal.sync_point()
    }

    pub fn is_synced(&self, sync_point: SyncPoint) -> bool {
        self.journal.is_synced(sync_point)
    }

    pub fn has_answers(&self) -> bool {
        self.withheld.has_answers()
    }

    pub fn take_answer(&mut self) -> Option<Answer> {
        self.withheld.take_answer()
    }

    /// For a stop, which keeps all that queues have taken, even if that needs the reserve.
    pub fn journal_all_withheld(&mut self) {
        self.withheld.journal_while(|_, _| true, &self.logs, &mut self.journal);
        self.withheld.journal_due_ids(&mut self.seen, &mut self.journal);
    }

    pub fn set_free_disk(&mut self, free_bytes: u64) {
        self.space.set_free(free_bytes);
    }

    /// Whether this shard no longer needs the journals of earlier epochs.
    pub fn has_checkpointed(&self) -> bool {
        self.checkpoint.has_completed
    }

    /// Removes the journals of earlier epochs, once no shard needs them.
    pub fn retire_inherited(&mut self) {
        if !self.closed {
            self.journal.append(&Record::EpochsRetired, None);
            self.removals.add_inherited(self.journal.sync_point());
            self.checkpoint.has_retired_epochs = true;
        }
    }

    /// Records a clean stop. Every message that had been delivered must have been returned.
    pub fn close(&mut self, shards: u16) -> SyncPoint {
        self.record_unrecorded();
        for (&key, log) in self.logs.iter().filter(|(_, log)| log.durable) {
            // Attempts that count have been journalled already.
            for (seqs, attempts) in log.attempts().iter().filter(|it| it.1 == Attempts::default()) {
                self.journal.append(&Record::Returned { log: key, seqs, attempts }, None);
            }
        }
        self.checkpoint.abandon();
        self.compaction = Default::default();
        self.closed = true;
        self.journal.close_write(&mut self.jobs);
        self.journal.append(&Record::Closed { shards }, None);
        self.journal.request_sync()
    }

    /// Moves the store's own work on, and hands over the jobs that are ready for the disk.
    pub fn poll(&mut self, now_ms: u64, jobs: &mut Vec<Job>) {
        self.free_memory(now_ms);
        let has_room = |batch: &Batch, journal: &Journal| self.space.can_journal(batch, journal);
        self.withheld.journal_while(has_room, &self.logs, &mut self.journal);
        self.withheld.journal_due_ids(&mut self.seen, &mut self.journal);
        self.advance_checkpoint();
        self.start_loads();
        self.poll_large_messages(now_ms);
        self.start_spills();
        self.compact();
        self.merge();
        self.remove_unused_files();
        self.journal.poll(now_ms, &mut self.jobs);
        jobs.append(&mut self.jobs);
    }

    fn remove_unused_files(&mut self) {
        self.segments.release_if(|sync_point| self.journal.is_synced(sync_point));
        if self.segments.has_unused() {
            self.record_unrecorded();
        }
        let (sync_point, is_failing) = (self.journal.sync_point(), self.space.is_journal_failing());
        let removals = &mut self.removals;
        self.segments.take_unused().for_each(|lease| removals.add(sync_point, lease));
        if !is_failing && !self.closed {
            for file in removals.waiver.end(&mut self.journal) {
                removals.add(sync_point, file);
            }
        }
        removals.postpone_pinned(&self.space);
        if is_failing && (self.marks.has_waiting() || removals.has_segments()) {
            self.jobs.extend(removals.waiver.ask(self.marks.has_waiting()));
        }
        while let Some((file, step)) = removals.take_due(&self.journal) {
            self.spills.unsynced.remove(&file);
            self.jobs.push(Job::new(JobKind::Remove(file), vec![step]));
        }
    }

    /// When [`Store::poll`] has something to do without any input.
    pub fn deadline_ms(&self) -> Option<u64> {
        let next_eviction_ms = (self.is_memory_full() && self.spills.is_idle()
            || self.has_cache_shrunk)
            .then_some(self.spills.next_eviction_ms);
        let at_once = (self.can_advance_checkpoint()
            || self.can_compact()
            || self.can_merge()
            || self.must_plan_merges())
        .then_some(0);
        [self.journal.due_ms(), next_eviction_ms, self.large_deadline_ms(), at_once]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn complete(&mut self, token: JobToken, outcome: io::Result<Bytes>) {
        match token.0 {
            JobKind::Commit => {
                self.space.note_write(self.journal.file(), outcome.as_ref().err());
                self.journal.committed(outcome.is_ok(), &mut self.jobs);
                self.marks.wake(|it| self.journal.is_synced(it), &mut self.woken);
            }
            JobKind::Recycle => {
                if let Some(unused) = self.journal.spare.prepared(outcome.is_ok()) {
                    self.removals.add(self.journal.sync_point(), unused);
                }
            }
            // A spare that stays is written over, or removed by the next start.
            JobKind::RemoveSpare => {}
            JobKind::Waive => {
                self.removals.waiver.made(outcome.is_ok());
                self.marks.wake(|_| outcome.is_ok(), &mut self.woken);
            }
            JobKind::Spill(spill) => {
                self.space.note_write(spill.first_file(), outcome.as_ref().err());
                self.spilled(spill, outcome.is_ok());
            }
            JobKind::Barrier(files) => self.passed_barrier(files, outcome.is_ok()),
            JobKind::Load(id) => self.loaded(id, outcome),
            JobKind::LoadShared(id, records) => self.loaded_shared(id, &records, outcome),
            JobKind::Merge(reads) => self.read_for_merges(&reads, outcome),
            JobKind::Remove(file) => {
                if let Err(error) = outcome {
                    tracing::warn!("cannot remove {file} before the next start: {error}");
                }
            }
        }
    }

    pub fn has_woken(&self) -> bool {
        !self.woken.is_empty()
    }

    /// Takes a queue that the store no longer keeps waiting.
    pub fn take_woken(&mut self) -> Option<QueueId> {
        self.woken.pop()
    }
}
