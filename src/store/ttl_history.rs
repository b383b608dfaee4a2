//! Which TTL a queue had when each message of a log arrived.

use serde::{Deserialize, Serialize};

use super::validation::NUMBER_MAX;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Period {
    first_seq: u64,
    ttl_ms: Option<u64>,
}

/// A message's expiry is fixed when it arrives, so a policy that sets or lowers a TTL spares the
/// backlog. The periods are in ascending order, and each lasts until the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TtlHistory(Vec<Period>);

impl TtlHistory {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn ttl_ms(&self, seq: u64) -> Option<u64> {
        self.0.iter().rfind(|period| period.first_seq <= seq)?.ttl_ms
    }

    pub fn has_any_ttl(&self) -> bool {
        self.0.iter().any(|period| period.ttl_ms.is_some())
    }

    /// Whether it has just one period, with this TTL, so that [`TtlHistory::set`] has nothing to
    /// do.
    #[inline]
    pub fn is_only(&self, ttl_ms: Option<u64>) -> bool {
        matches!(self.0[..], [only] if only.ttl_ms == ttl_ms)
    }

    /// Gives the messages from `first_seq` on this TTL, and forgets the periods that end before
    /// `oldest_seq`. Returns whether a message's TTL is now different.
    pub fn set(&mut self, first_seq: u64, ttl_ms: Option<u64>, oldest_seq: u64) -> bool {
        let is_new = self.0.last().is_none_or(|last| last.ttl_ms != ttl_ms);
        if is_new {
            self.0.retain(|period| period.first_seq < first_seq);
            self.0.reserve_exact(1);
            self.0.push(Period { first_seq, ttl_ms });
        }
        let begun = self.0.partition_point(|period| period.first_seq <= oldest_seq);
        self.0.drain(..begun.saturating_sub(1));
        is_new
    }

    /// Has the periods that would begin after `next_seq` begin there.
    pub(super) fn end_at(&mut self, next_seq: u64) {
        self.0.iter_mut().for_each(|period| period.first_seq = period.first_seq.min(next_seq));
    }

    pub(super) fn is_valid(&self) -> bool {
        self.0.is_sorted_by_key(|period| period.first_seq)
            && self.0.iter().all(|period| period.ttl_ms.is_none_or(|ms| ms <= NUMBER_MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_message_keeps_the_ttl_of_its_arrival() {
        let mut history = TtlHistory::default();
        assert!(history.set(0, None, 0) && history.set(10, Some(500), 0));
        assert!(!history.set(15, Some(500), 0) && history.set(20, Some(5), 0));
        let ttls = [9, 10, 19, 20].map(|seq| history.ttl_ms(seq));
        assert_eq!(ttls, [None, Some(500), Some(500), Some(5)]);
    }

    #[test]
    fn a_period_goes_with_its_last_message() {
        let mut history = TtlHistory::default();
        history.set(0, Some(500), 0);
        history.set(10, None, 9);
        assert!(history.has_any_ttl());
        history.set(12, None, 10);
        assert!(history.is_only(None));
    }
}
