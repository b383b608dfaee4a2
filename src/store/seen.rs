//! The ids that a deduplicating queue remembers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sighting {
    /// A 128-bit hash, so that an entry has one size whatever the id's.
    pub id: [u8; 16],
    pub until_ms: Option<u64>,
}

#[derive(Default)]
pub(super) struct Seen {
    pub capacity: u64,
    pub durable: bool,
    /// Each id's key in `by_age`.
    ages: hashbrown::HashMap<[u8; 16], u64>,
    by_age: BTreeMap<u64, Sighting>,
    next_age: u64,
}

impl Seen {
    pub(super) fn contains(&self, id: &[u8; 16], now_ms: u64) -> bool {
        let sighting = self.ages.get(id).map(|age| &self.by_age[age]);
        sighting.is_some_and(|it| it.until_ms.is_none_or(|until_ms| now_ms <= until_ms))
    }

    /// Makes it the newest, and forgets the oldest beyond the capacity.
    pub(super) fn insert(&mut self, sighting: Sighting) {
        if let Some(age) = self.ages.insert(sighting.id, self.next_age) {
            self.by_age.remove(&age);
        }
        self.by_age.insert(self.next_age, sighting);
        self.next_age += 1;
        while self.by_age.len() as u64 > self.capacity
            && let Some((_, oldest)) = self.by_age.pop_first()
        {
            self.ages.remove(&oldest.id);
        }
    }

    /// Oldest first.
    pub(super) fn sightings(&self) -> Vec<Sighting> {
        self.by_age.values().copied().collect()
    }
}
