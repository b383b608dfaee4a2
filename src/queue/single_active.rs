//! `x-single-active-consumer`: one consumer gets everything, and the others stand by.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::consumers::Consumer;
use crate::base::ids::{ConsumerAddr, IdMap};

pub(super) struct SingleActive {
    /// Whether a higher priority takes over at once, as on a quorum queue, or only at a vacancy.
    preempts: bool,
    candidates: BTreeMap<(Reverse<i64>, u64), ConsumerAddr>,
    pub active: Option<ConsumerAddr>,
}

impl SingleActive {
    pub(super) fn new(preempts: bool) -> Self {
        Self { preempts, candidates: BTreeMap::new(), active: None }
    }

    fn state(consumer: &Consumer) -> (Reverse<i64>, u64) {
        (Reverse(consumer.priority), consumer.serial)
    }

    pub(super) fn add(&mut self, addr: ConsumerAddr, consumer: &Consumer) {
        self.candidates.insert(Self::state(consumer), addr);
    }

    pub(super) fn remove(&mut self, addr: ConsumerAddr, consumer: &Consumer) {
        self.candidates.remove(&Self::state(consumer));
        self.active.take_if(|active| *active == addr);
    }

    /// Who may be sent messages. Nobody may while an outranked consumer still holds some.
    pub(super) fn elect(&mut self, all: &IdMap<ConsumerAddr, Consumer>) -> Option<ConsumerAddr> {
        if self.active.is_some() && !self.preempts {
            return self.active;
        }
        let best = *self.candidates.first_key_value()?.1;
        if self.active.is_some_and(|active| active != best && all[&active].unacked > 0) {
            return None;
        }
        Some(*self.active.insert(best))
    }
}
