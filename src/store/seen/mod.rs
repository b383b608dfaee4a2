//! The ids that deduplicating queues remember.

mod ring;
mod withheld;

use serde::{Deserialize, Serialize};

use self::ring::{Entry, ID_BYTES, Ring};
pub(super) use self::withheld::{BatchIds, WithheldIds};
use super::journal::{Journal, SyncPoint};
use super::record::Record;
use super::room;
use crate::base::ids::{IdMap, QueueId};
use crate::base::least;
use crate::base::memory::{Account, Charge, Use};

/// A record has at most this many ids, in about 100 KiB.
const RECORD_IDS: usize = 1024;
/// A queue may have this many ids, the default size of a cache, although others fill the share.
const SMALL_IDS: usize = 128;
/// A search for expired ids among live ones is followed by a pause of 1 ms for this many ids, which
/// keeps it under a hundredth of the core.
const SEARCHED_IDS_EACH_MS: usize = 200;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SeenId {
    /// A 128-bit hash, so that an entry has one size whatever the id's.
    pub id: [u8; 16],
    /// 0 says that the id is to be forgotten.
    pub until_ms: Option<u64>,
}

impl SeenId {
    pub fn has_expired(&self, now_ms: u64) -> bool {
        self.until_ms.is_some_and(|until_ms| until_ms < now_ms)
    }
}

/// Some of a queue's ids, where a checkpoint has more than one record holds.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct SeenPart {
    capacity: u64,
    is_first: bool,
    is_last: bool,
    seen_ids: Vec<SeenId>,
}

/// The ids of one queue.
#[derive(Default)]
pub(super) struct Seen {
    capacity: u64,
    ring: Ring,
    /// No id is kept longer than this.
    latest_ms: u64,
    /// When to search for expired ids, if some expire before older ones do.
    search_ms: Option<u64>,
    /// Once the journal is synced this far, no crash loses the message of a durable id.
    sync_point: SyncPoint,
    /// The parts that a replay has read. They count only once all are there: a crash may have cut
    /// the newest off, and those must not become the oldest.
    parts: Option<Box<Seen>>,
}

impl Seen {
    /// Makes the ids the newest, and forgets the oldest beyond the capacity.
    pub(super) fn insert(&mut self, seen_ids: &[SeenId], capacity: u64, is_durable: bool) {
        self.capacity = capacity;
        for &seen in seen_ids {
            self.ring.remove(&seen.id);
            if seen.until_ms != Some(0) {
                self.note_order(seen);
                self.ring.push(Entry { seen, is_durable });
                self.ring.pop_while(|len, _| len as u64 > capacity);
            }
        }
    }

    fn note_order(&mut self, seen: SeenId) {
        let until_ms = seen.until_ms.unwrap_or(u64::MAX);
        if until_ms < self.latest_ms {
            self.search_ms.get_or_insert(until_ms);
        }
        self.latest_ms = self.latest_ms.max(until_ms);
    }

    pub(super) fn replay_part(&mut self, part: SeenPart) {
        if part.is_first {
            self.parts = Some(Box::default());
        }
        let Some(parts) = &mut self.parts else { return };
        parts.insert(&part.seen_ids, part.capacity, true);
        if part.is_last {
            *self = std::mem::take(parts);
        }
    }

    /// Forgets the ids that have expired. Returns when that is next worth doing.
    pub(super) fn expire(&mut self, now_ms: u64) -> Option<u64> {
        self.ring.pop_while(|_, oldest| oldest.seen.has_expired(now_ms));
        if self.search_ms.take_if(|at_ms| *at_ms < now_ms).is_some() {
            self.ring.retain(|it| !it.seen.has_expired(now_ms));
            let times = || self.ring.iter().map(|it| it.seen.until_ms.unwrap_or(u64::MAX));
            let pause_ms = (self.ring.len() / SEARCHED_IDS_EACH_MS) as u64;
            let earliest_ms = times().min().filter(|_| !times().is_sorted());
            self.search_ms = earliest_ms.map(|at_ms| at_ms.max(now_ms + pause_ms));
            self.latest_ms = times().max().unwrap_or(0);
        }
        least(self.ring.iter().next().and_then(|it| it.seen.until_ms), self.search_ms)
    }

    /// The records of the durable ids.
    pub(super) fn records(&self, queue: QueueId) -> impl Iterator<Item = Record> {
        let mut ids = self.ring.iter().filter(|it| it.is_durable).map(|it| it.seen).peekable();
        let (capacity, mut is_first) = (self.capacity, true);
        std::iter::from_fn(move || {
            ids.peek()?;
            let seen_ids = ids.by_ref().take(RECORD_IDS).collect();
            Some(match (std::mem::take(&mut is_first), ids.peek().is_none()) {
                (true, true) => Record::Seen { queue, capacity, seen_ids },
                (is_first, is_last) => {
                    Record::SeenPart(queue, SeenPart { capacity, is_first, is_last, seen_ids })
                }
            })
        })
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + self.ring.heap_bytes()
    }
}

/// The ids of a shard's queues.
pub(super) struct SeenByQueue {
    queues: IdMap<QueueId, Box<Seen>>,
    /// No id expires before this.
    expiry_ms: Option<u64>,
    account: Account,
    charge: Charge,
}

impl SeenByQueue {
    pub(super) fn new(recovered: Vec<(QueueId, Seen)>, account: &Account) -> Self {
        let whole = |(queue, seen)| (queue, Box::new(Seen { parts: None, ..seen }));
        let queues: IdMap<_, _> = recovered.into_iter().map(whole).collect();
        let mut charge = account.charge(Use::Deduplication);
        charge.set(queues.values().map(|seen| seen.bytes()).sum());
        Self { queues, expiry_ms: Some(0), account: account.clone(), charge }
    }

    pub(super) fn contains(&self, queue: QueueId, id: &[u8; 16], now_ms: u64) -> bool {
        let entry = self.queues.get(&queue).and_then(|seen| seen.ring.get(id));
        entry.is_some_and(|it| !it.seen.has_expired(now_ms))
    }

    /// Whether the queue may remember `count` more ids. One whose cache is full takes no more room.
    pub(super) fn has_room(&self, queue: QueueId, count: usize, capacity: u64) -> bool {
        let len = self.queues.get(&queue).map_or(0, |seen| seen.ring.len());
        let more = count.min((capacity as usize).saturating_sub(len));
        more == 0
            || room::has_room(&self.account, Use::Deduplication, more * ID_BYTES)
            || len + more <= SMALL_IDS && !room::is_exhausted(&self.account, Use::Deduplication)
    }

    pub(super) fn insert(&mut self, queue: QueueId, ids: &[SeenId], capacity: u64, durable: bool) {
        let before_bytes = self.queues.get(&queue).map_or(0, |seen| seen.bytes());
        let seen = self.queues.entry(queue).or_default();
        seen.insert(ids, capacity, durable);
        self.expiry_ms = ids.iter().map(|it| it.until_ms).fold(self.expiry_ms, least);
        self.charge.set(self.charge.bytes() - before_bytes + seen.bytes());
    }

    /// Journals ids that the queue has, and makes them durable. Their messages are journalled or settled.
    pub(super) fn record(&mut self, queue: QueueId, ids: BatchIds, journal: &mut Journal) {
        let BatchIds { capacity, mut seen_ids, is_journalled, .. } = ids;
        let Some(seen) = self.queues.get_mut(&queue) else { return };
        seen_ids.retain(|it| seen.ring.make_durable(&it.id));
        if !seen_ids.is_empty() {
            journal.append(&Record::Seen { queue, capacity, seen_ids }, None);
        }
        if is_journalled {
            self.note_journalled(queue, journal);
        }
    }

    /// Takes note that messages with ids have just been journalled.
    pub(super) fn note_journalled(&mut self, queue: QueueId, journal: &Journal) {
        self.queues.get_mut(&queue).into_iter().for_each(|it| it.sync_point = journal.sync_point());
    }

    pub(super) fn are_messages_synced(&self, queue: QueueId, journal: &Journal) -> bool {
        self.queues.get(&queue).is_none_or(|seen| journal.is_synced(seen.sync_point))
    }

    pub(super) fn remove(&mut self, queue: QueueId) {
        if let Some(seen) = self.queues.remove(&queue) {
            self.charge.set(self.charge.bytes() - seen.bytes());
        }
    }

    pub(super) fn expire(&mut self, now_ms: u64) {
        if self.expiry_ms.take_if(|at_ms| *at_ms < now_ms).is_some() {
            let mut bytes = 0;
            self.queues.retain(|_, seen| {
                self.expiry_ms = least(self.expiry_ms, seen.expire(now_ms));
                bytes += if seen.ring.len() > 0 { seen.bytes() } else { 0 };
                seen.ring.len() > 0
            });
            self.charge.set(bytes);
        }
    }

    /// A queue's ids, oldest first and a record's worth at a time, with its capacity.
    pub(super) fn parts(&self, queue: QueueId) -> impl Iterator<Item = (Vec<SeenId>, u64)> {
        let records = self.queues.get(&queue).into_iter().flat_map(move |it| it.records(queue));
        records.filter_map(|record| match record {
            Record::Seen { capacity, seen_ids, .. }
            | Record::SeenPart(_, SeenPart { capacity, seen_ids, .. }) => {
                Some((seen_ids, capacity))
            }
            _ => None,
        })
    }

    /// The records of all durable ids.
    pub(super) fn records(&self) -> impl Iterator<Item = Record> {
        self.queues.iter().flat_map(|(&queue, seen)| seen.records(queue))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::MIB;
    use crate::base::memory::Pool;

    const QUEUE: QueueId = QueueId(1);

    fn ids(numbers: impl IntoIterator<Item = u128>, until_ms: Option<u64>) -> Vec<SeenId> {
        numbers.into_iter().map(|it| SeenId { id: it.to_le_bytes(), until_ms }).collect()
    }

    fn empty() -> SeenByQueue {
        SeenByQueue::new(Vec::new(), &Account::new(Pool::new(MIB)))
    }

    #[test]
    fn id_is_forgotten_after_its_time_or_when_it_is_the_oldest_of_too_many() {
        let mut seen = empty();
        seen.insert(QUEUE, &ids([1, 2, 1, 3], Some(100)), 2, true);
        let has = |id: u128, now_ms| seen.contains(QUEUE, &id.to_le_bytes(), now_ms);
        assert_eq!([1, 2, 3].map(|id| has(id, 100)), [true, false, true]);
        assert!(!has(3, 101));
    }

    #[test]
    fn expired_ids_give_their_memory_back_without_traffic_even_behind_a_live_one() {
        let mut seen = empty();
        seen.insert(QUEUE, &ids([0], Some(9000)), 1 << 20, true);
        seen.insert(QUEUE, &ids(1..10_000, Some(100)), 1 << 20, true);
        seen.expire(100);
        assert!((200_000..=250_000).contains(&seen.charge.bytes()), "{}", seen.charge.bytes());
        seen.expire(101);
        assert!(seen.charge.bytes() < 1000 && seen.contains(QUEUE, &[0; 16], 101));
        seen.expire(9001);
        assert_eq!(seen.charge.bytes(), 0);
    }

    #[test]
    fn without_room_only_a_full_cache_takes_more_ids() {
        let mut seen = empty();
        seen.insert(QUEUE, &ids(0..30_000, None), 1 << 20, true);
        assert!(!seen.has_room(QUEUE, 1, 1 << 20) && seen.has_room(QUEUE, 1, 30_000));
    }

    #[test]
    fn parts_of_a_checkpoint_count_only_when_all_are_there() {
        const COUNT: usize = 2 * RECORD_IDS + 1;
        let mut seen = Seen::default();
        seen.insert(&ids(0..COUNT as u128, None), COUNT as u64, true);
        let mut replayed = Seen::default();
        let lens = seen.records(QUEUE).map(|record| {
            let Record::SeenPart(_, part) = record else { panic!("{record:?}") };
            replayed.replay_part(part);
            replayed.ring.len()
        });
        assert_eq!(Vec::from_iter(lens), [0, 0, COUNT]);
        assert!(
            replayed.ring.iter().map(|it| it.seen.id).eq(seen.ring.iter().map(|it| it.seen.id))
        );
    }
}
