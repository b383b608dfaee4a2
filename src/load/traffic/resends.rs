//! The messages that a publisher has to send again, oldest first.

use std::collections::BTreeMap;

use super::confirms::Unconfirmed;
use crate::load::clock::Nanos;

#[derive(Default)]
pub(super) struct Resends {
    /// When each message was first due, by its number.
    waiting: BTreeMap<u64, Nanos>,
    ready_at: Nanos,
}

impl Resends {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// When sending may begin.
    pub(super) fn ready_at(&self) -> Nanos {
        self.ready_at
    }

    /// `ready_at` holds unless others are waiting already, so that none waits for ever.
    pub(super) fn add(&mut self, message: Unconfirmed, ready_at: Nanos) {
        if self.is_empty() {
            self.ready_at = ready_at;
        }
        let known = self.waiting.insert(message.number, message.due);
        assert!(known.is_none(), "a message that waits here is not under way");
    }

    /// Takes up to `count_max` messages whose numbers follow each other. Returns the first number,
    /// and when each was due.
    pub(super) fn take_burst(&mut self, count_max: usize) -> (u64, Vec<Nanos>) {
        let first = *self.waiting.keys().next().expect("a message is waiting");
        let due = (first..).take(count_max).map_while(|number| self.waiting.remove(&number));
        (first, due.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bursts_are_in_order_and_end_at_a_gap() {
        let mut resends = Resends::default();
        for number in [7, 3, 4, 5] {
            resends.add(Unconfirmed { number, due: number * 10 }, number);
        }
        assert_eq!(resends.ready_at(), 7);
        let bursts = [2, 2, 2].map(|count_max| resends.take_burst(count_max));
        assert_eq!(bursts, [(3, vec![30, 40]), (5, vec![50]), (7, vec![70])]);
        assert!(resends.is_empty());
    }
}
