//! The store as a copy of Raft groups: keeping their logs, and applying their effects.
//!
//! Applying an effect again changes nothing for good, and neither does applying it to a log that is
//! further on. A message's number is never used twice, and a settled message never returns. So a copy
//! may be ahead of the index that it has stored, whether by a crash or by a transfer, and no state
//! need be captured at one moment.

use std::ops::Range;

use super::effects::{Effect, Effects};
use super::entry_parts::EntryPart;
use super::record::{BatchPosition, Record};
use super::{Attempts, LogKey, MemoryCharge, Store};
use crate::base::ids::{GroupId, QueueId};
use crate::base::raft_log::{LogWrite, RaftLog};
use crate::base::ranges::Ranges;
use crate::message::Batch;

impl Store {
    pub fn raft_log(&mut self, group: GroupId) -> &RaftLog {
        self.raft_logs.entry(group).or_default()
    }

    /// Whether [`Store::drop_copy`] may have anything to drop.
    pub fn has_copy(&self, group: GroupId, queues: &[QueueId]) -> bool {
        let has_more_than_vote =
            |log: &RaftLog| log.state().is_some() || log.entries().next().is_some();
        self.raft_logs.get(&group).is_some_and(|log| {
            has_more_than_vote(log)
                || queues.iter().any(|it| self.replicated_lanes.contains_key(it))
        })
    }

    /// The node is no longer a member. One record ends the group's log and its queues' together, so
    /// that no restart finds a log that vouches for messages which are gone. The vote stays, so that
    /// a deposed leader cannot take the node back.
    pub fn drop_copy(&mut self, group: GroupId, queues: Vec<QueueId>) {
        self.record_unrecorded();
        let vote = self.raft_logs.remove(&group).and_then(|log| log.vote().cloned());
        self.journal.append(&Record::CopyDropped(group, queues.clone()), None);
        vote.into_iter().for_each(|vote| self.write_raft_log(group, LogWrite::Vote(vote)));
        queues.into_iter().for_each(|queue| self.delete_copy(queue));
    }

    pub fn write_raft_log(&mut self, group: GroupId, write: LogWrite) {
        if matches!(write, LogWrite::Applied { .. }) {
            self.record_unrecorded();
        }
        self.journal.append(&Record::RaftWrite(group, write.clone()), None);
        self.raft_logs.entry(group).or_default().apply(write);
    }

    /// Opens a log of a replicated queue, which recovery may have filled.
    pub fn open_copy(&mut self, key: LogKey) {
        let lanes = self.replicated_lanes.entry(key.queue).or_default();
        if !lanes.contains(&key.lane) {
            lanes.push(key.lane);
            self.open(key, true);
            self.charge_indexes();
        }
    }

    pub fn copied_logs(&self, queue: QueueId) -> Vec<LogKey> {
        self.replicated_lanes
            .get(&queue)
            .into_iter()
            .flatten()
            .map(|&lane| LogKey { queue, lane })
            .collect()
    }

    /// The catalog has removed the queue.
    pub fn delete_copy(&mut self, queue: QueueId) {
        self.end_lead(queue);
        self.copied_logs(queue).into_iter().for_each(|key| self.delete(key));
        self.replicated_lanes.remove(&queue);
        self.forget_seen(queue);
    }

    /// From now on, what the queue does becomes the group's effects.
    pub fn lead(&mut self, queue: QueueId, group: GroupId) {
        self.proposed.add_queue(queue, group, &self.seen);
    }

    pub fn end_lead(&mut self, queue: QueueId) {
        self.proposed.remove_queue(queue, self.replicated_lanes.get(&queue).map_or(&[], |it| it));
    }

    #[inline]
    pub fn is_led(&self, queue: QueueId) -> bool {
        self.proposed.has(queue)
    }

    /// Whether the message `seq` is only proposed. If so, [`Store::take_woken`] names the queue when
    /// its group has committed more.
    #[inline]
    pub fn awaits_commit(&mut self, key: LogKey, seq: u64) -> bool {
        let is_proposed = self.is_led(key.queue) && seq >= self.committed_log(key).next_seq();
        if is_proposed {
            self.proposed.await_commit(key.queue);
        }
        is_proposed
    }

    /// The weight of what [`Store::take_effects`] would return.
    pub fn effects_bytes(&self, group: GroupId) -> usize {
        self.proposed.effects(group).map_or(0, Effects::weight_bytes)
    }

    pub fn take_effects(&mut self, group: GroupId) -> Effects {
        self.proposed.take_effects(group)
    }

    /// Has all copies of a queue that is led here take over its counts of bytes.
    pub fn recount(&mut self, queue: QueueId) {
        self.copied_logs(queue).into_iter().for_each(|key| self.proposed.recount(key));
    }

    /// How many messages a queue that is led here has, proposed ones included. Any other has none.
    pub fn led_length(&self, queue: QueueId) -> u64 {
        let lanes = self.replicated_lanes.get(&queue).into_iter().flatten();
        let logs = lanes.filter_map(|&lane| self.proposed.log(LogKey { queue, lane }));
        logs.map(|log| log.live().count()).sum()
    }

    /// Whether the disk must catch up before more messages come.
    pub fn is_disk_behind(&self) -> bool {
        self.is_journal_behind() || self.is_spilling_behind()
    }

    /// Whether entries must wait before they are applied. A disk that is out of room catches up only
    /// through the acks in later ones, so then they wait for memory alone. Few have messages, as leaders
    /// let no queue grow while a disk is full.
    pub fn is_copy_behind(&self) -> bool {
        match self.is_out_of_room() {
            true => self.meter.bytes() > 2 * self.budget.cache_max_bytes,
            false => self.is_disk_behind(),
        }
    }

    /// Whether a full disk keeps it from storing or applying entries.
    pub fn is_copy_stuck(&self) -> bool {
        self.space.is_journal_failing() || self.is_out_of_room() && self.is_copy_behind()
    }

    /// As [`Store::apply`], for an entry that the journal will not keep, and queues that are this shard's own.
    pub fn apply_ended(&mut self, mut effects: Effects, is_own: impl Fn(QueueId) -> bool) {
        effects.sources.clear();
        self.apply(effects, is_own);
        self.replicated_lanes.clear();
    }

    /// Applies what a group has committed, to the queues that still `exist`.
    pub fn apply(
        &mut self,
        Effects { batches, list, sources, .. }: Effects,
        exists: impl Fn(QueueId) -> bool,
    ) {
        let charges: Vec<_> = batches.iter().map(|batch| self.charge(batch)).collect();
        for (key, effect) in list.into_iter().filter(|(key, _)| exists(key.queue)) {
            if let Effect::Seen { seen_ids, capacity } = effect {
                self.remember_committed(key.queue, seen_ids, capacity, true, None);
                continue;
            }
            self.open_copy(key);
            match effect {
                Effect::Appended { seq, stamp, batch } => self.append_copy(
                    BatchPosition { log: key, seq, stamp },
                    batches[batch].clone(),
                    charges[batch].clone(),
                    sources.get(batch).copied(),
                ),
                Effect::Delivered(seqs) => self.flag(key, seqs),
                Effect::Settled { seqs, body_bytes } => self.settle_live(key, seqs, body_bytes),
                Effect::Returned { seqs, attempts } if attempts == Attempts::default() => {
                    self.flag(key, seqs)
                }
                Effect::Returned { seqs, attempts } => self.for_live(key, seqs, |store, seqs| {
                    store.set_committed_attempts(key, seqs, attempts)
                }),
                Effect::Died { seqs, death } => self.for_live(key, seqs, |store, seqs| {
                    store.note_committed_death(key, seqs, death)
                }),
                Effect::Refused { seqs, by } => self.for_live(key, seqs, |store, seqs| {
                    store.note_committed_refusal(key, seqs, &by)
                }),
                Effect::Ttls(ttls) => self.set_committed_ttls(key, &ttls),
                Effect::Remaining { live, end } => self.keep_only(key, &live, end),
                Effect::Counted { end, count, body_bytes } => {
                    self.correct_bytes(key, end, count, body_bytes)
                }
                Effect::Seen { .. } => unreachable!("it needs no log"),
            }
        }
    }

    fn append_copy(
        &mut self,
        place: BatchPosition,
        mut batch: Batch,
        charge: MemoryCharge,
        source: Option<EntryPart>,
    ) {
        let BatchPosition { log: key, seq, stamp } = place;
        let end = seq + u64::from(batch.count());
        if self.proposed.note_committed(key, seq..end) {
            self.woken.push(key.queue);
        }
        let state = &mut self.logs.get_mut(&key).expect("it is open").state;
        if state.next_seq < end {
            let source = source.filter(|_| state.next_seq <= seq);
            batch.skip(state.next_seq.saturating_sub(seq));
            state.next_seq = state.next_seq.max(seq);
            self.append_committed(key, batch, stamp, charge, None, source);
        }
    }

    fn for_live(
        &mut self,
        key: LogKey,
        seqs: Range<u64>,
        mut act: impl FnMut(&mut Self, Range<u64>),
    ) {
        let mut start = seqs.start;
        while let Some((part, ())) = { self.logs[&key].live().within(start..seqs.end).next() } {
            start = part.end;
            act(self, part);
        }
    }

    /// Flags those as delivered that are not flagged yet. It is journalled, as no mark stands for it.
    fn flag(&mut self, key: LogKey, seqs: Range<u64>) {
        self.for_live(key, seqs, |store, mut rest| {
            let state = &mut store.logs.get_mut(&key).expect("it is open").state;
            while !rest.is_empty() {
                let (known, end) = state.attempts.leading(rest.clone());
                let (seqs, attempts) =
                    (std::mem::replace(&mut rest.start, end)..end, Attempts::default());
                if known.is_none() {
                    store
                        .journal
                        .append(&Record::Returned { log: key, seqs: seqs.clone(), attempts }, None);
                    state.attempts.set(seqs, attempts);
                }
            }
        });
    }

    fn settle_live(&mut self, key: LogKey, seqs: Range<u64>, body_bytes: u64) {
        let count = u128::from(seqs.end - seqs.start);
        self.for_live(key, seqs, |store, part| {
            let part_bytes = u128::from(body_bytes) * u128::from(part.end - part.start) / count;
            store.settle_committed(key, part, part_bytes as u64);
        });
    }

    fn keep_only(&mut self, key: LogKey, live: &Ranges, end: u64) {
        let log = &self.logs[&key];
        let (mut gone, mean_bytes) =
            (log.live().clone(), log.body_bytes() / log.live().count().max(1));
        gone.remove(end..u64::MAX);
        live.iter().for_each(|(seqs, ())| gone.remove(seqs));
        for seqs in gone.into_ranges() {
            self.settle_committed(key, seqs.clone(), mean_bytes * (seqs.end - seqs.start));
        }
        let state = &mut self.logs.get_mut(&key).expect("it is open").state;
        if state.next_seq < end {
            state.next_seq = end;
            self.journal
                .append(&Record::Settled { log: key, seqs: end - 1..end, body_bytes: 0 }, None);
        }
    }

    /// A copy that a transfer has brought further than the entry that it applies is left as it is.
    fn correct_bytes(&mut self, key: LogKey, end: u64, count: u64, body_bytes: u64) {
        let state = &mut self.logs.get_mut(&key).expect("it is open").state;
        if (state.next_seq, state.live.count()) == (end, count) && state.body_bytes != body_bytes {
            state.body_bytes = body_bytes;
            self.record_unrecorded();
            self.journal.append(&Record::Counted { log: key, body_bytes }, None);
        }
    }
}
