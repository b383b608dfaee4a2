//! The ids that a deduplicating queue remembers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::record::Record;
use crate::base::ids::QueueId;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SeenId {
    /// A 128-bit hash, so that an entry has one size whatever the id's.
    pub id: [u8; 16],
    pub until_ms: Option<u64>,
}

#[derive(Default)]
pub(super) struct Seen {
    pub capacity: u64,
    /// Each id's key in `by_age`.
    ages: hashbrown::HashMap<[u8; 16], u64>,
    /// Each id, and whether its message survives a restart. An id must not outlast a lost message,
    /// or the publisher's second try would be dropped as a duplicate.
    by_age: BTreeMap<u64, (SeenId, bool)>,
    next_age: u64,
}

impl Seen {
    pub(super) fn contains(&self, id: &[u8; 16], now_ms: u64) -> bool {
        let seen_id = self.ages.get(id).map(|age| &self.by_age[age].0);
        seen_id.is_some_and(|it| it.until_ms.is_none_or(|until_ms| now_ms <= until_ms))
    }

    /// Makes the id the newest, and forgets the oldest beyond the capacity.
    pub(super) fn insert(&mut self, seen_id: SeenId, is_durable: bool) {
        if let Some(age) = self.ages.insert(seen_id.id, self.next_age) {
            self.by_age.remove(&age);
        }
        self.by_age.insert(self.next_age, (seen_id, is_durable));
        self.next_age += 1;
        while self.by_age.len() as u64 > self.capacity
            && let Some((_, (oldest, _))) = self.by_age.pop_first()
        {
            self.ages.remove(&oldest.id);
        }
    }

    /// The record of the durable ids, if there are any.
    pub(super) fn record(&self, queue: QueueId) -> Option<Record> {
        let seen_ids: Vec<_> = self.by_age.values().filter(|it| it.1).map(|it| it.0).collect();
        (!seen_ids.is_empty()).then_some(Record::Seen { queue, capacity: self.capacity, seen_ids })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn id_is_forgotten_after_its_time_or_when_it_is_the_oldest_of_too_many() {
        let mut seen = Seen { capacity: 2, ..Seen::default() };
        for id in [1, 2, 1, 3] {
            seen.insert(SeenId { id: [id; 16], until_ms: Some(100) }, true);
        }
        assert_eq!([1, 2, 3].map(|id| seen.contains(&[id; 16], 100)), [true, false, true]);
        assert!(!seen.contains(&[3; 16], 101));
    }
}
