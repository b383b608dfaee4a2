//! A work queue's consumers, and which of them is served next.
//!
//! Consumers of one priority take turns, and a lower priority is served only while no consumer of a
//! higher one has credit.

use std::collections::VecDeque;

use super::credit_requests::CreditRequests;
use super::single_active::{Seniority, SingleActive};
use crate::base::error::Error;
use crate::base::ids::ConsumerAddr;
use crate::command::Subscription;
use crate::queue::consumer_set::{Consumer, ConsumerSet};
use crate::queue::credit::Credit;
use crate::topology::QueueDef;

pub(in crate::queue) struct Scheduling {
    seniority: Seniority,
    is_in_rotation: bool,
}

/// The consumers of one priority that may have credit, in the order of their turns. One that has
/// left or run out of credit is dropped when it comes to the front.
struct Rotation {
    priority: i64,
    consumers: VecDeque<ConsumerAddr>,
}

/// The consumer that is served next.
#[derive(Clone, Copy)]
pub(super) struct NextConsumer {
    pub addr: ConsumerAddr,
    /// How many messages it may be sent before another consumer is served.
    pub count_max: u64,
}

pub(in crate::queue) struct Consumers {
    set: ConsumerSet<Scheduling>,
    /// The highest priority first. There are none if the queue has a single active consumer.
    rotations: Vec<Rotation>,
    single_active: Option<Box<SingleActive>>,
    credit_requests: CreditRequests,
    /// How many consumers have ever been added.
    added: u64,
    /// How many consumers have left since the rotations were last cleared of such.
    left_since_cleanup: usize,
}

impl Consumers {
    pub(super) fn new(def: &QueueDef) -> Self {
        let has_single_active = def.settings.single_active_consumer;
        Self {
            set: ConsumerSet::default(),
            rotations: Vec::new(),
            single_active: has_single_active.then(|| SingleActive::new(def.kind).into()),
            credit_requests: CreditRequests::default(),
            added: 0,
            left_since_cleanup: 0,
        }
    }

    pub(in crate::queue) fn set(&self) -> &ConsumerSet<Scheduling> {
        &self.set
    }

    pub(in crate::queue) fn single_active(&self) -> Option<ConsumerAddr> {
        self.single_active.as_ref()?.active()
    }

    pub(in crate::queue) fn credit_requests(&self) -> &CreditRequests {
        &self.credit_requests
    }

    pub(in crate::queue) fn add(
        &mut self,
        addr: ConsumerAddr,
        terms: &Subscription,
        def: &QueueDef,
    ) -> Result<(), Error> {
        let seniority = Seniority::new(terms.arguments.priority, self.added);
        self.set.add(addr, terms, def, || Scheduling { seniority, is_in_rotation: false })?;
        self.added += 1;
        if let Some(single_active) = &mut self.single_active {
            single_active.add(addr, seniority);
        }
        self.update_credit(addr, |_| {});
        Ok(())
    }

    /// Returns whether there was such a consumer.
    pub(in crate::queue) fn remove(&mut self, addr: ConsumerAddr) -> bool {
        let Some(consumer) = self.set.remove(addr) else { return false };
        self.credit_requests.remove(addr);
        if let Some(single_active) = &mut self.single_active {
            single_active.remove(consumer.state.seniority);
        }
        self.left_since_cleanup += 1;
        if self.left_since_cleanup > self.set.len() {
            self.left_since_cleanup = 0;
            self.rotations.retain_mut(|rotation| {
                rotation.consumers.retain(|&addr| self.set.get(addr).is_some());
                !rotation.consumers.is_empty()
            });
        }
        true
    }

    /// Changes a consumer's credit, unless it has left. If it then has some, it joins its rotation.
    pub(in crate::queue) fn update_credit(
        &mut self,
        addr: ConsumerAddr,
        change: impl FnOnce(&mut Credit),
    ) {
        let Some(Consumer { credit, state }) = self.set.get_mut(addr) else { return };
        change(credit);
        if self.single_active.is_none() && !state.is_in_rotation && credit.available() > 0 {
            state.is_in_rotation = true;
            let priority = state.seniority.priority();
            let found = self.rotations.binary_search_by(|it| priority.cmp(&it.priority));
            let index = found.unwrap_or_else(|index| {
                self.rotations.insert(index, Rotation { priority, consumers: VecDeque::new() });
                index
            });
            self.rotations[index].consumers.push_back(addr);
        }
    }

    pub(super) fn next(&mut self) -> Option<NextConsumer> {
        if let Some(single_active) = &mut self.single_active {
            let credit = |addr| &self.set.get(addr).expect("a candidate is a consumer").credit;
            let addr = single_active.elect(|addr| credit(addr).unacked() > 0)?;
            let count_max = credit(addr).available();
            return (count_max > 0).then_some(NextConsumer { addr, count_max });
        }
        for Rotation { consumers, .. } in &mut self.rotations {
            while let Some(&addr) = consumers.front() {
                if let Some(consumer) = self.set.get_mut(addr) {
                    match consumer.credit.available() {
                        0 => consumer.state.is_in_rotation = false,
                        available => {
                            let count_max = if consumers.len() == 1 { available } else { 1 };
                            return Some(NextConsumer { addr, count_max });
                        }
                    }
                }
                consumers.pop_front();
            }
        }
        None
    }

    /// The credit of the consumer that [`Consumers::next`] has named.
    #[inline]
    pub(super) fn credit(&mut self, next: NextConsumer) -> &mut Credit {
        &mut self.set.get_mut(next.addr).expect("it has just been named").credit
    }

    /// Moves the consumer that [`Consumers::next`] has named to the back of its rotation, or out of
    /// it if it has no credit left.
    pub(super) fn rotate(&mut self, next: NextConsumer) {
        let Consumer { credit, state } =
            self.set.get_mut(next.addr).expect("it has just been named");
        state.is_in_rotation &= credit.available() > 0;
        if let Some(rotation) = self.rotations.iter_mut().find(|it| !it.consumers.is_empty()) {
            let first = rotation.consumers.pop_front();
            debug_assert_eq!(first, Some(next.addr));
            rotation.consumers.extend(state.is_in_rotation.then_some(next.addr));
        }
    }

    pub(super) fn await_credit(&mut self, addr: ConsumerAddr, now_ms: u64) {
        self.credit_requests.insert(addr, now_ms);
    }

    pub(in crate::queue) fn stop_awaiting_credit(&mut self, addr: ConsumerAddr) {
        self.credit_requests.remove(addr);
    }

    pub(in crate::queue) fn stop_awaiting_credit_unless_requested(&mut self, addr: ConsumerAddr) {
        if !self.set.get(addr).is_some_and(|consumer| consumer.credit.is_requested()) {
            self.credit_requests.remove(addr);
        }
    }

    pub(super) fn stop_awaiting_all_credit(&mut self) {
        self.credit_requests = CreditRequests::default();
    }

    pub(super) fn has_single_active(&self) -> bool {
        self.single_active.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::tests::batch_of;
    use crate::queue::rig::{consumer, subscription};

    /// Consumers with these priorities and a prefetch of 2. Their ids count from 0.
    fn with_priorities(priorities: &[i64]) -> Consumers {
        let def = QueueDef::default();
        let mut consumers = Consumers::new(&def);
        for (id, &priority) in (0..).zip(priorities) {
            let mut terms = subscription(id, 2);
            terms.arguments.priority = priority;
            consumers.add(consumer(id), &terms, &def).unwrap();
        }
        consumers
    }

    /// Sends one message at a time while any consumer has credit, and returns who got each.
    fn serve(consumers: &mut Consumers) -> Vec<u32> {
        let serve_one = || {
            let next = consumers.next()?;
            consumers.credit(next).spend(&batch_of(&["a"]));
            consumers.rotate(next);
            Some(next.addr.id.0)
        };
        std::iter::from_fn(serve_one).collect()
    }

    #[test]
    fn equals_take_turns_and_a_lower_priority_gets_what_they_cannot_take() {
        assert_eq!(serve(&mut with_priorities(&[0, 5, 5])), [1, 2, 1, 2, 0, 0]);
    }

    #[test]
    fn a_consumer_is_served_again_when_it_has_settled_but_not_when_it_has_left() {
        let consumers = &mut with_priorities(&[0, 0]);
        serve(consumers);
        (0..2).for_each(|id| consumers.update_credit(consumer(id), |credit| credit.settle(1)));
        consumers.remove(consumer(0));
        assert_eq!(serve(consumers), [1]);
    }
}
