//! `x-single-active-consumer`: one consumer gets everything, and the others stand by.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::base::ids::ConsumerAddr;
use crate::topology::QueueKind;

/// Sorts consumers by priority, the highest first, and then by when they came.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Seniority {
    priority: Reverse<i64>,
    serial: u64,
}

impl Seniority {
    pub(super) fn new(priority: i64, serial: u64) -> Self {
        Self { priority: Reverse(priority), serial }
    }

    pub(super) fn priority(self) -> i64 {
        self.priority.0
    }
}

pub(super) struct SingleActive {
    /// Whether a higher priority takes over from the active consumer, as on a quorum queue, or
    /// waits for it to leave.
    preempts: bool,
    candidates: BTreeMap<Seniority, ConsumerAddr>,
    /// One of the candidates.
    active: Option<ConsumerAddr>,
}

impl SingleActive {
    pub(super) fn new(kind: QueueKind) -> Self {
        Self { preempts: kind == QueueKind::Quorum, candidates: BTreeMap::new(), active: None }
    }

    pub(super) fn active(&self) -> Option<ConsumerAddr> {
        self.active
    }

    pub(super) fn add(&mut self, addr: ConsumerAddr, seniority: Seniority) {
        self.candidates.insert(seniority, addr);
    }

    pub(super) fn remove(&mut self, seniority: Seniority) {
        let addr = self.candidates.remove(&seniority).expect("every consumer is a candidate");
        self.active.take_if(|active| *active == addr);
    }

    /// The consumer that may be sent messages. None may while the active one is outranked and still
    /// has unacknowledged messages.
    pub(super) fn elect(
        &mut self,
        has_unacked: impl Fn(ConsumerAddr) -> bool,
    ) -> Option<ConsumerAddr> {
        if self.active.is_some() && !self.preempts {
            return self.active;
        }
        let best = *self.candidates.first_key_value()?.1;
        if self.active.is_some_and(|active| active != best && has_unacked(active)) {
            return None;
        }
        Some(*self.active.insert(best))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::rig::consumer;

    /// Consumer 1 is active, and consumer 2 has a higher priority.
    fn outranked(kind: QueueKind) -> SingleActive {
        let mut single = SingleActive::new(kind);
        single.add(consumer(1), Seniority::new(0, 0));
        single.elect(|_| false);
        single.add(consumer(2), Seniority::new(9, 1));
        single
    }

    #[test]
    fn on_a_classic_queue_a_higher_priority_waits_for_the_active_consumer_to_leave() {
        let mut single = outranked(QueueKind::Classic);
        assert_eq!(single.elect(|_| false), Some(consumer(1)));
        single.remove(Seniority::new(0, 0));
        assert_eq!(single.elect(|_| false), Some(consumer(2)));
    }

    #[test]
    fn on_a_quorum_queue_a_higher_priority_takes_over_when_all_is_settled() {
        let mut single = outranked(QueueKind::Quorum);
        assert_eq!(single.elect(|_| true), None);
        assert_eq!(single.elect(|_| false), Some(consumer(2)));
    }
}
