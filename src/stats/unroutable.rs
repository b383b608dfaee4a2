//! The keys of the latest messages that went to an exchange and reached no queue.

use serde::{Deserialize, Serialize};

use crate::base::ids::{ExchangeId, IdMap};
use crate::base::limits::{
    UNROUTABLE_ALL_HEADERS_MAX_BYTES, UNROUTABLE_HEADERS_MAX_BYTES, UNROUTABLE_KEYS_MAX,
};
use crate::message::{Table, TableBuf};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Miss {
    pub key: Vec<u8>,
    /// How many messages had this key since it last came into the sample.
    pub count: u64,
    pub last_seen_ms: u64,
    /// Those of the latest such message, unless there was no room for them.
    pub headers: Option<TableBuf>,
}

impl Miss {
    fn headers_bytes(&self) -> usize {
        self.headers.as_ref().map_or(0, |it| it.as_table().as_bytes().len())
    }
}

/// For each exchange, a sample of a few distinct keys, the latest first.
#[derive(Debug, Default)]
pub struct Unroutable {
    samples: IdMap<ExchangeId, Vec<Miss>>,
    /// What all their headers take.
    headers_bytes: usize,
}

impl Unroutable {
    pub fn of(&self, exchange: ExchangeId) -> &[Miss] {
        self.samples.get(&exchange).map_or(&[], Vec::as_slice)
    }

    pub fn note(&mut self, exchange: ExchangeId, key: &[u8], headers: Option<Table>, at_ms: u64) {
        self.count(exchange, key, Some(headers.unwrap_or_default()), 1, at_ms);
    }

    /// Adds a sample that was taken elsewhere.
    pub fn merge(&mut self, exchange: ExchangeId, sample: &[Miss]) {
        for Miss { key, count, last_seen_ms, headers } in sample.iter().rev() {
            let headers = headers.as_ref().map(TableBuf::as_table);
            self.count(exchange, key, headers, *count, *last_seen_ms);
        }
    }

    fn count(
        &mut self,
        exchange: ExchangeId,
        key: &[u8],
        headers: Option<Table>,
        count: u64,
        at_ms: u64,
    ) {
        let sample = self.samples.entry(exchange).or_default();
        let mut miss = match sample.iter().position(|it| it.key == key) {
            Some(index) => sample.remove(index),
            None if sample.len() < UNROUTABLE_KEYS_MAX => Miss::default(),
            // The oldest key's buffer is reused, so a flood of new keys allocates nothing.
            None => match sample.pop_if(|oldest| oldest.last_seen_ms <= at_ms) {
                Some(oldest) => Miss { count: 0, ..oldest },
                None => return,
            },
        };
        key.clone_into(&mut miss.key);
        if miss.last_seen_ms <= at_ms {
            self.headers_bytes -= miss.headers_bytes();
            let room_bytes = UNROUTABLE_ALL_HEADERS_MAX_BYTES - self.headers_bytes;
            let room_bytes = room_bytes.min(UNROUTABLE_HEADERS_MAX_BYTES);
            miss.headers = headers.filter(|it| it.as_bytes().len() <= room_bytes).map(Into::into);
            self.headers_bytes += miss.headers_bytes();
        }
        (miss.count, miss.last_seen_ms) = (miss.count + count, miss.last_seen_ms.max(at_ms));
        sample.insert(sample.partition_point(|it| it.last_seen_ms > miss.last_seen_ms), miss);
    }

    /// Adds what a shard has noted, of the exchanges that are still there.
    pub fn absorb(&mut self, other: Self, exists: impl Fn(ExchangeId) -> bool) {
        for (exchange, sample) in other.samples.into_iter().filter(|it| exists(it.0)) {
            self.merge(exchange, &sample);
        }
    }

    pub fn forget(&mut self, exchange: ExchangeId) {
        let sample = self.samples.remove(&exchange).unwrap_or_default();
        self.headers_bytes -= sample.iter().map(Miss::headers_bytes).sum::<usize>();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sample_keeps_the_latest_distinct_keys_and_counts_repeats() {
        let (mut unroutable, exchange) = (Unroutable::default(), ExchangeId(1));
        let last = UNROUTABLE_KEYS_MAX as u64;
        (0..=last).for_each(|at_ms| unroutable.note(exchange, &at_ms.to_be_bytes(), None, at_ms));
        unroutable.count(exchange, &1u64.to_be_bytes(), None, 2, last + 1);
        unroutable.note(exchange, b"older than all", None, 0);
        let sample = unroutable.of(exchange);
        assert_eq!((sample[0].count, sample.len()), (3, UNROUTABLE_KEYS_MAX));
        assert_eq!(sample.last().unwrap().key, 2u64.to_be_bytes());
    }

    #[test]
    fn headers_are_kept_while_there_is_room() {
        let (mut unroutable, headers) = (Unroutable::default(), TableBuf::default());
        let headers = headers.with("a", &*"b".repeat(UNROUTABLE_HEADERS_MAX_BYTES / 2));
        let keeps = |unroutable: &mut Unroutable, id| {
            unroutable.note(ExchangeId(id), b"", Some(headers.as_table()), 0);
            unroutable.of(ExchangeId(id))[0].headers.is_some()
        };
        let first_without = (0..).find(|&id| !keeps(&mut unroutable, id)).unwrap();
        assert!(first_without > 100 && keeps(&mut unroutable, 0));
        unroutable.forget(ExchangeId(0));
        assert!(keeps(&mut unroutable, first_without));
    }
}
