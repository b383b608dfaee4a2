//! The logs of the queues that a shard leads, as they will be once their groups have committed all
//! that the queues have done.
//!
//! A leader's queue works here as on a single broker, and its replies wait for the commit. The
//! logs that are stored change only as entries are applied, in the same way on every copy. So
//! nothing is ever rolled back: a leader that is deposed drops what is here, and its queues.

use std::ops::Range;

use super::cache::{Backing, Chunk, MemoryCharge};
use super::effects::{Effect, Effects};
use super::seen::SeenByQueue;
use super::{Log, LogKey, SeenId, Stamp};
use crate::base::ids::{GroupId, IdMap, IdSet, LaneId, QueueId};
use crate::base::memory::Account;
use crate::message::Batch;

pub(super) struct Proposed {
    groups: IdMap<QueueId, GroupId>,
    /// Each has a whole state, and the chunks that the stored log lacks.
    logs: IdMap<LogKey, Box<Log>>,
    seen: SeenByQueue,
    /// What has yet to become a proposal.
    effects: IdMap<GroupId, Effects>,
    /// The queues that wait for their next messages to be committed.
    awaiting: IdSet<QueueId>,
}

impl Proposed {
    pub(super) fn new(account: &Account) -> Self {
        let (groups, logs, effects, awaiting) = Default::default();
        Self { groups, logs, seen: SeenByQueue::new(Vec::new(), account), effects, awaiting }
    }

    #[inline]
    pub(super) fn has(&self, queue: QueueId) -> bool {
        !self.groups.is_empty() && self.groups.contains_key(&queue)
    }

    #[inline]
    pub(super) fn log(&self, key: LogKey) -> Option<&Log> {
        if self.logs.is_empty() { None } else { self.logs.get(&key).map(|it| &**it) }
    }

    pub(super) fn seen(&self, queue: QueueId) -> Option<&SeenByQueue> {
        self.has(queue).then_some(&self.seen)
    }

    pub(super) fn add_queue(&mut self, queue: QueueId, group: GroupId, seen: &SeenByQueue) {
        self.groups.insert(queue, group);
        seen.parts(queue).for_each(|(ids, capacity)| self.seen.insert(queue, &ids, capacity, true));
    }

    pub(super) fn remove_queue(&mut self, queue: QueueId, lanes: &[LaneId]) {
        self.groups.remove(&queue);
        self.awaiting.remove(&queue);
        self.seen.remove(queue);
        lanes.iter().for_each(|&lane| _ = self.logs.remove(&LogKey { queue, lane }));
    }

    /// A log that has never had a message begins at `first_seq`.
    pub(super) fn open(&mut self, key: LogKey, stored: &Log, first_seq: u64) -> &Log {
        if !self.logs.contains_key(&key) {
            let mut state = stored.state.clone();
            state.next_seq = if state.next_seq == 0 { first_seq } else { state.next_seq };
            self.logs.insert(key, Log { state, durable: true, ..Log::default() }.into());
            self.recount(key);
        }
        &self.logs[&key]
    }

    pub(super) fn recount(&mut self, key: LogKey) {
        if let Some(log) = self.logs.get(&key).filter(|it| !it.live().is_empty()) {
            let effect = Effect::counted(&log.state);
            self.effects_of(key.queue).push(key, effect);
        }
    }

    fn effects_of(&mut self, queue: QueueId) -> &mut Effects {
        self.effects.entry(self.groups[&queue]).or_default()
    }

    pub(super) fn effects(&self, group: GroupId) -> Option<&Effects> {
        self.effects.get(&group)
    }

    pub(super) fn take_effects(&mut self, group: GroupId) -> Effects {
        self.effects.remove(&group).unwrap_or_default()
    }

    pub(super) fn append(
        &mut self,
        key: LogKey,
        batch: Batch,
        stamp: Stamp,
        charge: MemoryCharge,
    ) -> Range<u64> {
        let seq = self.logs[&key].state.next_seq;
        self.effects_of(key.queue).push_batch(key, seq, stamp, &batch);
        let log = self.logs.get_mut(&key).expect("a lane's log is open");
        log.state.add(seq, &batch);
        log.cache.insert(Chunk::new(seq, batch, stamp, Backing::Unsaved, charge));
        seq..log.state.next_seq
    }

    pub(super) fn change(&mut self, key: LogKey, effect: Effect) {
        let state = &mut self.logs.get_mut(&key).expect("a lane's log is open").state;
        match &effect {
            Effect::Delivered(_) => {}
            Effect::Settled { seqs, body_bytes } => state.settle(seqs.clone(), *body_bytes),
            Effect::Returned { seqs, attempts } => state.attempts.set(seqs.clone(), *attempts),
            Effect::Died { seqs, death } => state.dead.set(seqs.clone(), *death),
            Effect::Refused { seqs, by } => {
                state.refusals.get_or_insert_default().set(seqs.clone(), by[..].into())
            }
            Effect::Ttls(ttls) => state.ttls.clone_from(ttls),
            other => unreachable!("{other:?} is no change to a log's state"),
        }
        self.effects_of(key.queue).push(key, effect);
    }

    pub(super) fn remember(&mut self, queue: QueueId, seen_ids: Vec<SeenId>, capacity: u64) {
        self.seen.insert(queue, &seen_ids, capacity, true);
        let key = LogKey { queue, lane: LaneId::default() };
        self.effects_of(queue).push(key, Effect::Seen { seen_ids, capacity });
    }

    pub(super) fn expire_seen(&mut self, now_ms: u64) {
        self.seen.expire(now_ms);
    }

    pub(super) fn chunk(&mut self, key: LogKey, seq: u64) -> Option<&mut Chunk> {
        self.logs.get_mut(&key)?.cache.holding(seq)
    }

    pub(super) fn await_commit(&mut self, queue: QueueId) {
        self.awaiting.insert(queue);
    }

    /// The stored log now has these messages. Returns whether their queue has been waiting.
    pub(super) fn note_committed(&mut self, key: LogKey, seqs: Range<u64>) -> bool {
        if let Some(log) = self.logs.get_mut(&key) {
            log.cache.remove_if(seqs, |_| true);
        }
        !self.awaiting.is_empty() && self.awaiting.remove(&key.queue)
    }
}
