//! The keys of the latest messages that went to an exchange and reached no queue.

use crate::base::ids::{ExchangeId, IdMap};
use crate::base::limits::UNROUTABLE_KEYS_MAX;

#[derive(Debug, Default)]
pub struct Miss {
    pub key: Vec<u8>,
    /// Since the key last came into the sample.
    pub count: u64,
    pub last_seen_ms: u64,
}

/// For each exchange a few keys, each once, the latest first.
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
            // The oldest gives up its allocation, so a flood of new keys makes none.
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
