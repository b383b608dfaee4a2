//! What a queue does to its logs. Each change is journalled, or for a replicated queue proposed first.

use std::ops::Range;

use super::Store;
use super::cache::{Backing, Chunk, MemoryCharge};
use super::death::Death;
use super::delivery_marks::MarkWait;
use super::effects::Effect;
use super::entry_parts::EntryPart;
use super::record::{Attempts, BatchPosition, LogKey, Record, Stamp};
use super::ttl_history::TtlHistory;
use super::withheld::Sender;
use crate::base::ids::QueueId;
use crate::message::Batch;

/// How many extents' worth a log that already has a backlog on disk gathers before it spills.
const SPILL_BATCH_EXTENTS: usize = 8;

impl Store {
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

    pub(super) fn append_committed(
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

    pub(super) fn settle_committed(&mut self, key: LogKey, seqs: Range<u64>, body_bytes: u64) {
        let log = self.logs.get_mut(&key).expect("a lane's log is open");
        debug_assert!(seqs.end <= log.state.next_seq, "only appended messages are settled");
        log.unpin(seqs.clone());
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

    pub(super) fn set_committed_attempts(
        &mut self,
        key: LogKey,
        seqs: Range<u64>,
        attempts: Attempts,
    ) {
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

    pub(super) fn note_committed_death(&mut self, key: LogKey, seqs: Range<u64>, death: Death) {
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

    pub(super) fn note_committed_refusal(&mut self, key: LogKey, seqs: Range<u64>, by: &[QueueId]) {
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

    pub(super) fn set_committed_ttls(&mut self, key: LogKey, ttls: &TtlHistory) {
        let log = self.logs.get_mut(&key).expect("a lane's log is open");
        if log.durable {
            self.journal.append(&Record::Ttls { log: key, ttls: ttls.clone() }, None);
            log.state.ttls.clone_from(ttls);
        }
    }
}
