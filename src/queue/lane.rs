//! A queue's lanes. Each is a log and who has which of its messages.
//!
//! Persistent and transient messages never share a lane, so a restart drops whole lanes and
//! leaves no holes in the others.

use std::ops::Range;

use super::age::Arrival;
use crate::base::ids::{IdMap, LaneId, QueueId, SessionAddr};
use crate::base::ranges::Ranges;
use crate::command::SeqRange;
use crate::message::{Batch, BatchMeta};
use crate::store::{LogKey, MemoryCharge, Stamp, Store, TtlHistory};
use crate::topology::{QueueDef, QueueKind};

/// What one channel has not yet acknowledged.
#[derive(Default)]
pub(super) struct Held {
    pub seqs: Ranges,
    pub body_bytes: u64,
}

/// Each live message of the log is ready, held by a channel, waiting for a retry or on its way to
/// another queue.
pub(super) struct Lane {
    pub key: LogKey,
    pub ready: Ranges,
    pub ready_bytes: u64,
    /// No entry is empty.
    pub held: IdMap<SessionAddr, Held>,
    /// A message and when it is due, so that waiting for the head needs no chunk in memory.
    pub known_deadline: Option<(u64, Option<u64>)>,
    pub arrival: Arrival,
    pub ttls: TtlHistory,
}

/// The chunk that is needed is being read.
pub(super) struct Loading;

impl Lane {
    pub(super) fn id(&self) -> LaneId {
        self.key.lane
    }

    pub(super) fn append(
        &mut self,
        batch: Batch,
        stamp: Stamp,
        charge: MemoryCharge,
        store: &mut Store,
    ) -> SeqRange {
        let body_bytes = batch.body_bytes();
        SeqRange { lane: self.id(), seqs: store.append(self.key, batch, stamp, charge), body_bytes }
    }

    /// Gives the messages that come from now on the queue's present TTL.
    #[inline]
    pub(super) fn set_ttl(&mut self, ttl_ms: Option<u64>, store: &mut Store) {
        if self.ttls.is_only(ttl_ms) {
            return;
        }
        let log = store.log(self.key);
        let oldest_seq = log.live().first().map_or(log.next_seq(), |seqs| seqs.start);
        // Messages that were stored without a history count as having come under this TTL.
        let first_seq = if self.ttls.is_empty() { oldest_seq } else { log.next_seq() };
        if self.ttls.set(first_seq, ttl_ms, oldest_seq) {
            store.set_ttls(self.key, &self.ttls);
        }
    }

    pub(super) fn make_ready(&mut self, range: SeqRange) {
        self.ready.insert(range.seqs);
        self.ready_bytes += range.body_bytes;
    }

    /// Takes the messages of `batch`, which begin at `seq`, out of the ready ones.
    pub(super) fn unready(&mut self, seq: u64, batch: &Batch) -> SeqRange {
        let seqs = seq..seq + u64::from(batch.count());
        self.unready_range(SeqRange { lane: self.id(), seqs, body_bytes: batch.body_bytes() })
    }

    pub(super) fn unready_range(&mut self, range: SeqRange) -> SeqRange {
        self.ready.remove(range.seqs.clone());
        let left_bytes = self.ready_bytes.saturating_sub(range.body_bytes);
        self.ready_bytes = if self.ready.is_empty() { 0 } else { left_bytes };
        range
    }

    /// The ready messages' bytes, for those who take some out without reading them.
    pub(super) fn ready_shares(&self) -> Shares {
        Shares { lane: self.id(), count: self.ready.count(), body_bytes: self.ready_bytes }
    }

    pub(super) fn settle(&self, range: SeqRange, store: &mut Store) {
        store.settle(self.key, range.seqs, range.body_bytes);
    }

    /// When the first ready message is due, by a rule that looks at its chunk and its queue's TTL.
    pub(super) fn head_deadline(
        &mut self,
        store: &mut Store,
        rule: impl FnOnce(Option<u64>, Stamp, BatchMeta) -> Option<u64>,
    ) -> Result<Option<u64>, Loading> {
        let Some(Range { start, .. }) = self.ready.first() else { return Ok(None) };
        if let Some((_, deadline_ms)) = self.known_deadline.filter(|&(seq, _)| seq == start) {
            return Ok(deadline_ms);
        }
        let chunk = store.chunk(self.key, start).ok_or(Loading)?;
        let deadline_ms = rule(self.ttls.ttl_ms(start), chunk.stamp, chunk.batch.meta);
        self.known_deadline = Some((start, deadline_ms));
        Ok(deadline_ms)
    }
}

/// Splits a total of body bytes over parts by their counts, so that the parts add up exactly.
pub(super) struct Shares {
    pub lane: LaneId,
    pub count: u64,
    pub body_bytes: u64,
}

impl Shares {
    pub(super) fn of(range: &SeqRange) -> Self {
        Self { lane: range.lane, count: range.count(), body_bytes: range.body_bytes }
    }

    pub(super) fn take(&mut self, seqs: Range<u64>) -> SeqRange {
        let count = seqs.end - seqs.start;
        let body_bytes =
            (u128::from(self.body_bytes) * u128::from(count) / u128::from(self.count)) as u64;
        self.count -= count;
        self.body_bytes -= body_bytes;
        SeqRange { lane: self.lane, seqs, body_bytes }
    }
}

/// A lane's id is its rank, in which lower goes first, and then whether it is transient.
pub(super) fn lane_id(rank: u16, durable: bool) -> LaneId {
    LaneId(rank << 1 | u16::from(!durable))
}

pub(super) fn rank(lane: LaneId) -> u16 {
    lane.0 >> 1
}

pub(super) struct Lanes {
    queue: QueueId,
    /// Whether the queue stores transient messages, and whether it stores persistent ones.
    stores: [bool; 2],
    /// By id. A lane is made for its first message, and stays.
    lanes: Vec<Lane>,
    /// How many messages have gone ahead of a waiting one of lower priority.
    pub overtakes: u64,
}

impl Lanes {
    pub(super) fn new(def: &QueueDef) -> Self {
        let stores_all = def.kind != QueueKind::Classic || def.is_stored() && def.delays();
        let stores = [stores_all, def.is_stored()];
        Self { queue: def.id, stores, lanes: Vec::new(), overtakes: 0 }
    }

    /// Whether such a message survives a restart here.
    pub(super) fn stores(&self, meta: BatchMeta) -> bool {
        self.stores[usize::from(meta.persistent)]
    }

    pub(super) fn open(&mut self, id: LaneId, store: &mut Store) -> &mut Lane {
        let index = self.position(id).unwrap_or_else(|index| {
            let key = LogKey { queue: self.queue, lane: id };
            let log = store.open(key, id.is_durable());
            let (ready, ready_bytes) = (log.live().clone(), log.body_bytes());
            let lane = Lane {
                key,
                ready,
                ready_bytes,
                held: IdMap::default(),
                known_deadline: None,
                arrival: Arrival::default(),
                ttls: log.queue_ttls().clone(),
            };
            self.lanes.reserve_exact(1);
            self.lanes.insert(index, lane);
            index
        });
        &mut self.lanes[index]
    }

    fn position(&self, id: LaneId) -> Result<usize, usize> {
        self.lanes.binary_search_by_key(&id, Lane::id)
    }

    pub(super) fn find(&self, id: LaneId) -> Option<&Lane> {
        self.position(id).ok().map(|index| &self.lanes[index])
    }

    pub(super) fn get(&mut self, id: LaneId) -> &mut Lane {
        let index = self.position(id).expect("a lane stays");
        &mut self.lanes[index]
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub(super) fn ready_count(&self) -> u64 {
        self.iter().map(|lane| lane.ready.count()).sum()
    }

    pub(super) fn ready_bytes(&self) -> u64 {
        self.iter().map(|lane| lane.ready_bytes).sum()
    }

    pub(super) fn damaged(&self, store: &Store) -> Option<LaneId> {
        let suspects = if store.has_found_damage() { &self.lanes[..] } else { &[] };
        suspects.iter().find(|lane| store.damage(lane.key).is_some()).map(Lane::id)
    }
}

impl std::ops::Deref for Lanes {
    type Target = [Lane];

    fn deref(&self) -> &[Lane] {
        &self.lanes
    }
}

impl std::ops::DerefMut for Lanes {
    fn deref_mut(&mut self) -> &mut [Lane] {
        &mut self.lanes
    }
}
