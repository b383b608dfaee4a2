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
mod bookmark;
mod cache;
mod check;
mod checkpoint;
mod compaction;
mod death;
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
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use self::cache::{Backing, MemoryMeter};
pub use self::cache::{Chunk, MemoryCharge};
pub use self::check::{Fault, Findings, Repairable, Tally, check, repair};
pub use self::death::Death;
pub use self::delivery_marks::MarkWait;
use self::disk::JobKind;
pub use self::disk::{Damage, DiskOp, FileKind, FileName, Job, JobToken, Track, is_disk_full};
use self::effects::Effect;
pub use self::effects::Effects;
use self::entry_parts::EntryPart;
pub use self::folder::{DryRun, Folder};
use self::journal::Journal;
pub use self::journal::SyncPoint;
pub use self::log::{Log, Span};
pub use self::log_sender::LogSender;
pub use self::pins::{PinnedFile, PinnedLength};
pub use self::record::{Attempts, DeathReason, LogKey, Stamp};
use self::record::{BatchPosition, Record};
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

/// How many extents' worth a log that already has a backlog on disk gathers before it spills.
const SPILL_BATCH_EXTENTS: usize = 8;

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

    /// Counts a batch's buffer against the shard's memory, once for all the queues that take it.
    pub fn charge(&self, batch: &Batch) -> MemoryCharge {
        self.meter.charge_batch(batch)
    }

    /// Appends a batch, and returns its messages' sequence numbers. With a `sender`, it is withheld from
    /// the journal.
    pub fn append(
        &mut self,
        key: LogKey,
        batch: Batch,
        stamp: Stamp,
        charge: MemoryCharge,
        sender: Option<&mut Sender>,
    ) -> Range<u64> {
        if self.proposed.has(key.queue) {
            return self.proposed.append(key, batch, stamp, charge);
        }
        self.append_committed(key, batch, stamp, charge, sender, None)
    }

    fn append_committed(
        &mut self,
        key: LogKey,
        batch: Batch,
        stamp: Stamp,
        charge: MemoryCharge,
        sender: Option<&mut Sender>,
        source: Option<EntryPart>,
    ) -> Range<u64> {
        debug_assert!(sender.is_some() || !self.is_withholding(key.queue), "the withheld are last");
        let log = self.logs.get_mut(&key).expect("a lane's log is open");
        let seq = log.state.next_seq;
        let place = BatchPosition { log: key, seq, stamp };
        match sender.filter(|it| it.waits_for(log)) {
            Some(sender) => self.withheld.insert(place, batch.clone(), sender),
            None if log.durable => self.journal.enqueue_from(source, place, &batch),
            None => {}
        }
        log.state.add(seq, &batch);
        charge.note_holder(key.queue);
        if batch.is_leased() {
            self.large.note_held(key);
        }
        log.cache.insert(Chunk::new(seq, batch, stamp, Backing::Unsaved, charge));
        self.activity.note_use(key, log);
        let limit_bytes = match log.index.is_empty() {
            true => self.budget.queue_bytes,
            false => SPILL_BATCH_EXTENTS * self.budget.extent_bytes,
        };
        if log.spill_below.is_none() && log.cache.weight(Backing::Unsaved) > limit_bytes {
            self.spills.request(key, log);
        }
        seq..log.state.next_seq
    }

    /// Says that the next `count` messages of a durable log will be delivered as they are appended.
    pub fn expect_delivery(&mut self, key: LogKey, count: u32) {
        if self.proposed.has(key.queue) {
            return;
        }
        let seq = self.logs[&key].state.next_seq;
        self.marks.expect(key, seq..seq + u64::from(count), &mut self.journal);
    }

    /// Returns how far `seqs` of a durable log may be delivered now. If not at all, the queue is woken
    /// once [`Store::is_delivery_permitted`] holds for the error.
    #[inline]
    pub fn permit_delivery(&mut self, key: LogKey, seqs: Range<u64>) -> Result<u64, MarkWait> {
        // Its group commits each delivery before that leaves.
        if self.proposed.has(key.queue) {
            return Ok(seqs.end);
        }
        self.marks.permit(key, &self.logs[&key], seqs, &self.removals.waiver, &mut self.journal)
    }

    /// Has every copy of a replicated log flag these messages, should they come again.
    #[inline]
    pub fn note_delivered(&mut self, key: LogKey, seqs: Range<u64>) {
        if self.proposed.has(key.queue) {
            self.proposed.change(key, Effect::Delivered(seqs));
        }
    }

    /// Whether [`Store::permit_delivery`] is worth asking again.
    pub fn is_delivery_permitted(&self, wait: MarkWait) -> bool {
        wait.is_over(&self.journal, &self.removals.waiver)
    }

    /// Removes messages for good.
    pub fn settle(&mut self, key: LogKey, seqs: Range<u64>, body_bytes: u64) {
        if self.proposed.has(key.queue) {
            return self.proposed.change(key, Effect::Settled { seqs, body_bytes });
        }
        self.settle_committed(key, seqs, body_bytes)
    }

    fn settle_committed(&mut self, key: LogKey, seqs: Range<u64>, body_bytes: u64) {
        let log = self.logs.get_mut(&key).expect("a lane's log is open");
        debug_assert!(seqs.end <= log.state.next_seq, "only appended messages are settled");
        let (stored, stored_bytes) =
            self.withheld.settle(key, seqs.clone(), body_bytes, log.live());
        if log.durable && !stored.is_empty() {
            match self.space.is_low() {
                true => self.unrecorded.note_settled(key, stored, stored_bytes),
                false => self.journal.append(
                    &Record::Settled { log: key, seqs: stored, body_bytes: stored_bytes },
                    None,
                ),
            }
        }
        if !log.index.is_empty() {
            log.index.settle(seqs.clone(), &log.state.live, &mut self.segments);
        }
        log.state.settle(seqs.clone(), body_bytes);
        log.is_consumed = true;
        self.activity.note_change(key, log);
        log.cache.remove_if(seqs, |chunk| !log.state.live.overlaps(chunk.seqs()));
    }

    /// For messages that have just been appended to another log, and are about to be settled in this one.
    /// Not even a waiver then removes their segments before the new copy is synced.
    pub fn keep_until_synced(&mut self, key: LogKey, seqs: Range<u64>) {
        let extents =
            self.logs[&key].index.after(seqs.start).take_while(|it| it.seqs.start < seqs.end);
        for file in extents.flat_map(|extent| extent.files()) {
            self.segments.hold_until(self.journal.sync_point(), file);
        }
    }

    /// Notes that messages were delivered and came back.
    pub fn set_attempts(&mut self, key: LogKey, seqs: Range<u64>, attempts: Attempts) {
        if self.proposed.has(key.queue) {
            return self.proposed.change(key, Effect::Returned { seqs, attempts });
        }
        self.set_committed_attempts(key, seqs, attempts)
    }

    fn set_committed_attempts(&mut self, key: LogKey, seqs: Range<u64>, attempts: Attempts) {
        let log = self.logs.get_mut(&key).expect("a lane's log is open");
        // The redelivered flag alone is written only at a clean stop. The delivery mark stands for it.
        if log.durable && attempts != Attempts::default() {
            match self.space.is_low() {
                true => self.unrecorded.note_returned(key, seqs.clone()),
                false => self
                    .journal
                    .append(&Record::Returned { log: key, seqs: seqs.clone(), attempts }, None),
            }
        }
        log.state.attempts.set(seqs, attempts);
    }

    /// Notes that messages are dead letters, if a restart would need to know.
    pub fn note_death(&mut self, key: LogKey, seqs: Range<u64>, death: Death) {
        if self.proposed.has(key.queue) {
            return self.proposed.change(key, Effect::Died { seqs, death });
        }
        self.note_committed_death(key, seqs, death)
    }

    fn note_committed_death(&mut self, key: LogKey, seqs: Range<u64>, death: Death) {
        let log = self.logs.get_mut(&key).expect("a lane's log is open");
        if log.durable {
            self.journal.append(&Record::Died { log: key, seqs: seqs.clone(), death }, None);
            log.state.dead.set(seqs, death);
        }
    }

    /// Notes that only these queues have yet to take messages, if a restart would need to know.
    pub fn note_refusal(&mut self, key: LogKey, seqs: Range<u64>, by: &[QueueId]) {
        if self.proposed.has(key.queue) {
            return self.proposed.change(key, Effect::Refused { seqs, by: by.into() });
        }
        self.note_committed_refusal(key, seqs, by)
    }

    fn note_committed_refusal(&mut self, key: LogKey, seqs: Range<u64>, by: &[QueueId]) {
        let log = self.logs.get_mut(&key).expect("a lane's log is open");
        if log.durable {
            self.journal
                .append(&Record::Refused { log: key, seqs: seqs.clone(), by: by.to_vec() }, None);
            log.state.refusals.get_or_insert_default().set(seqs, by.into());
        }
    }

    /// Notes the queue's TTLs, if a restart would need to know them.
    pub fn set_ttls(&mut self, key: LogKey, ttls: &TtlHistory) {
        if self.proposed.has(key.queue) {
            return self.proposed.change(key, Effect::Ttls(ttls.clone()));
        }
        self.set_committed_ttls(key, ttls)
    }

    fn set_committed_ttls(&mut self, key: LogKey, ttls: &TtlHistory) {
        let log = self.logs.get_mut(&key).expect("a lane's log is open");
        if log.durable {
            self.journal.append(&Record::Ttls { log: key, ttls: ttls.clone() }, None);
            log.state.ttls.clone_from(ttls);
        }
    }

    pub fn has_seen(&self, queue: QueueId, id: &[u8; 16], now_ms: u64) -> bool {
        self.proposed.seen(queue).unwrap_or(&self.seen).contains(queue, id, now_ms)
    }

    pub fn has_room_for_ids(&self, queue: QueueId, count: usize, capacity: u64) -> bool {
        self.proposed.seen(queue).unwrap_or(&self.seen).has_room(queue, count, capacity)
    }

    /// Remembers ids. Their messages must have been appended, so that no crash keeps an id whose
    /// message it loses.
    pub fn remember(
        &mut self,
        queue: QueueId,
        seen_ids: Vec<SeenId>,
        capacity: u64,
        durable: bool,
        sender: Option<&Sender>,
    ) {
        if self.proposed.has(queue) {
            return self.proposed.remember(queue, seen_ids, capacity);
        }
        self.remember_committed(queue, seen_ids, capacity, durable, sender)
    }

    fn remember_committed(
        &mut self,
        queue: QueueId,
        seen_ids: Vec<SeenId>,
        capacity: u64,
        mut durable: bool,
        sender: Option<&Sender>,
    ) {
        self.withheld.journal_due_ids(&mut self.seen, &mut self.journal);
        durable &=
            !self.withheld.withhold_ids(queue, &seen_ids, capacity, sender.filter(|_| durable));
        self.seen.insert(queue, &seen_ids, capacity, durable);
        if durable && !seen_ids.is_empty() {
            self.journal.append(&Record::Seen { queue, capacity, seen_ids }, None);
            self.seen.note_journalled(queue, &self.journal);
        }
    }

    /// For a duplicate whose sender does not wait for the journal as such.
    pub fn await_original(&mut self, queue: QueueId, id: [u8; 16], sender: &mut Sender) {
        let are_others_synced = self.seen.are_messages_synced(queue, &self.journal);
        self.withheld.await_original(queue, id, are_others_synced, sender);
    }

    pub fn forget_seen(&mut self, queue: QueueId) {
        self.seen.remove(queue);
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

    /// The bytes that queued messages pin in memory.
    pub fn held_bytes(&self) -> usize {
        self.meter.bytes()
    }

    /// Whether publishers must wait for spills to free memory.
    pub fn is_memory_full(&self) -> bool {
        self.meter.bytes() > self.budget.cache_max_bytes
    }

    /// Whether work that reads before it appends, such as dead-lettering, must wait. What it has
    /// read may itself fill the memory, so it waits only while a spill is under way.
    pub fn is_spilling_behind(&self) -> bool {
        self.is_memory_full() && !self.spills.is_idle()
    }

    /// Whether publishers of persistent messages must wait for the journal or a checkpoint.
    pub fn is_journal_behind(&self) -> bool {
        self.journal.unstored_bytes() > self.budget.writing_bytes
            || self.journal.replay_bytes()
                > 2 * (self.budget.journal_bytes + self.checkpoint.cost_bytes())
            || !self.space.allows_spills() && self.is_worth_retiring(self.journal.file_bytes())
    }

    /// Whether a checkpoint would give back much of what a journal of this size takes.
    fn is_worth_retiring(&self, journal_bytes: usize) -> bool {
        journal_bytes > 2 * (self.budget.extent_bytes + self.checkpoint.cost_bytes())
    }

    /// Whether all publishers must wait for room on the disk.
    pub fn is_disk_full(&self) -> bool {
        self.space.is_low() || self.is_out_of_room() || self.withheld.is_stuck(&self.space)
    }

    /// Whether no message can be written until something is consumed or removed.
    pub fn is_out_of_room(&self) -> bool {
        self.space.is_out_of_room()
    }

    /// Whether the journal can take a batch now.
    #[inline]
    pub fn can_journal(&self, batch: &Batch) -> bool {
        self.space.can_journal(batch, &self.journal)
    }

    /// If so, the queue's next appends must be withheld too.
    #[inline]
    pub fn is_withholding(&self, queue: QueueId) -> bool {
        self.withheld.has_any_of(queue)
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
