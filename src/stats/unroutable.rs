//! The keys of the latest messages that went to an exchange and reached no queue.

use serde::{Deserialize, Serialize};

use crate::base::ids::{ExchangeId, IdMap};
use crate::base::limits::UNROUTABLE_KEYS_MAX;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Miss {
    pub key: Vec<u8>,
    /// How many messages had this key since it last came into the sample.
    pub count: u64,
    pub last_seen_ms: u64,
}

/// For each exchange, a sample of a few distinct keys, the latest first.
#[derive(Debug, Default)]
pub struct Unroutable(IdMap<ExchangeId, Vec<Miss>>);

impl Unroutable {
    pub fn of(&self, exchange: ExchangeId) -> &[Miss] {
        self.0.get(&exchange).map_or(&[], Vec::as_slice)
    }

    pub fn note(&mut self, exchange: ExchangeId, key: &[u8], count: u64, at_ms: u64) {
        let sample = self.0.entry(exchange).or_default();
        let mut miss = match sample.iter().position(|it| it.key == key) {
            Some(index) => sample.remove(index),
            None if sample.len() < UNROUTABLE_KEYS_MAX => Miss::default(),
            // The oldest key's buffer is reused, so a flood of new keys allocates nothing.
            None => match sample.pop_if(|oldest| oldest.last_seen_ms <= at_ms) {
                Some(oldest) => Miss { key: oldest.key, ..Miss::default() },
                None => return,
            },
        };
        key.clone_into(&mut miss.key);
        (miss.count, miss.last_seen_ms) = (miss.count + count, miss.last_seen_ms.max(at_ms));
        sample.insert(sample.partition_point(|it| it.last_seen_ms > miss.last_seen_ms), miss);
    }

    /// Adds what a shard has noted, of the exchanges that are still there.
    pub fn absorb(&mut self, other: Self, exists: impl Fn(ExchangeId) -> bool) {
        for (exchange, sample) in other.0.into_iter().filter(|it| exists(it.0)) {
            for Miss { key, count, last_seen_ms } in sample.into_iter().rev() {
                self.note(exchange, &key, count, last_seen_ms);
            }
        }
    }

    pub fn forget(&mut self, exchange: ExchangeId) {
        self.0.remove(&exchange);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sample_keeps_the_latest_distinct_keys_and_counts_repeats() {
        let (mut unroutable, exchange) = (Unroutable::default(), ExchangeId(1));
        let last = UNROUTABLE_KEYS_MAX as u64;
        (0..=last).for_each(|at_ms| unroutable.note(exchange, &at_ms.to_be_bytes(), 1, at_ms));
        unroutable.note(exchange, &1u64.to_be_bytes(), 2, last + 1);
        unroutable.note(exchange, b"older than all", 1, 0);
        let sample = unroutable.of(exchange);
        assert_eq!((sample[0].count, sample.len()), (3, UNROUTABLE_KEYS_MAX));
        assert_eq!(sample.last().unwrap().key, 2u64.to_be_bytes());
    }
}
