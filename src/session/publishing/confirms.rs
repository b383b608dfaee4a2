//! Publisher confirms. Every publish ends in exactly one ack or nack, unless its session ends.

use std::collections::VecDeque;
use std::ops::Range;

use slab::Slab;

use crate::command::batcher::{PublishNumbers, numbers_at};
use crate::command::{Receipt, ReceiptId};
use crate::session::event::Confirm;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Pending,
    /// Some queue has refused it. Others have yet to answer.
    Refused,
    Ack,
    Nack,
    /// The client has been told.
    Told,
}

/// A batch, and how many shards have yet to answer for it.
struct InFlight {
    numbers: PublishNumbers,
    shards: usize,
}

#[derive(Default)]
pub(super) struct Confirms {
    /// The client has been told of all publishes up to this number.
    told: u64,
    /// Of the publishes after that.
    states: VecDeque<State>,
    in_flight: Slab<InFlight>,
    /// Resolved since confirms were last sent.
    resolved: Vec<Range<u64>>,
}

impl Confirms {
    #[inline]
    pub(super) fn next_number(&mut self) -> u64 {
        self.states.push_back(State::Pending);
        self.told + self.states.len() as u64
    }

    pub(super) fn published_count(&self) -> u64 {
        self.told + self.states.len() as u64
    }

    /// Up to which number all have been confirmed.
    pub(super) fn confirmed_count(&self) -> u64 {
        self.told
    }

    pub(super) fn has_news(&self) -> bool {
        !self.resolved.is_empty()
    }

    pub(super) fn has_batches_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Awaits so many receipts for the batch that holds these publishes.
    pub(super) fn track(&mut self, numbers: PublishNumbers, shards: usize) -> ReceiptId {
        ReceiptId(self.in_flight.insert(InFlight { numbers, shards }))
    }

    fn states(&mut self, numbers: Range<u64>) -> impl Iterator<Item = &mut State> {
        let index = |number: u64| (number.max(self.told + 1) - self.told - 1) as usize;
        self.states.range_mut(index(numbers.start)..index(numbers.end))
    }

    pub(super) fn resolve(&mut self, numbers: Range<u64>) {
        for state in self.states(numbers.clone()) {
            *state = if *state == State::Refused { State::Nack } else { State::Ack };
        }
        self.resolved.push(numbers);
    }

    pub(super) fn receive(&mut self, receipt: &Receipt) {
        let flight = &mut self.in_flight[receipt.id.0];
        flight.shards -= 1;
        let is_last = flight.shards == 0;
        for (_, refused) in &receipt.refusals {
            for numbers in numbers_at(&self.in_flight[receipt.id.0].numbers.clone(), refused) {
                self.states(numbers).for_each(|state| *state = State::Refused);
            }
        }
        if is_last {
            self.in_flight.remove(receipt.id.0).numbers.into_iter().for_each(|it| self.resolve(it));
        }
    }

    /// Hands `tell` the confirms for what has been resolved. A cumulative one covers only the resolved
    /// prefix. A publish behind a slower one is confirmed by itself, so that a transient message
    /// never waits for another's sync.
    pub(super) fn tell(&mut self, mut tell: impl FnMut(Confirm)) {
        while let Some(&state) =
            self.states.front().filter(|it| !matches!(it, State::Pending | State::Refused))
        {
            let count = self.states.iter().take_while(|&&next| next == state).count();
            self.states.drain(..count);
            self.told += count as u64;
            if state != State::Told {
                tell(Confirm {
                    number: self.told,
                    is_taken: state == State::Ack,
                    is_cumulative: count > 1,
                });
            }
        }
        while let Some(numbers) = self.resolved.pop() {
            let first = numbers.start.max(self.told + 1);
            for (number, state) in (first..).zip(self.states(numbers)) {
                tell(Confirm {
                    number,
                    is_taken: std::mem::replace(state, State::Told) == State::Ack,
                    is_cumulative: false,
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ranges::Ranges;

    fn track(confirms: &mut Confirms, count: u64, shards: usize) -> ReceiptId {
        let last = (0..count).map(|_| confirms.next_number()).last().unwrap();
        confirms.track(PublishNumbers::from_elem(last + 1 - count..last + 1, 1), shards)
    }

    fn answer(
        confirms: &mut Confirms,
        id: ReceiptId,
        indexes: Range<u64>,
    ) -> Vec<(u64, bool, bool)> {
        let (mut refused, mut told) = (Ranges::default(), Vec::new());
        refused.insert(indexes);
        confirms.receive(&Receipt {
            id,
            refusals: vec![(Default::default(), refused)],
            late_refusals: Vec::new(),
        });
        confirms.tell(|it| told.push((it.number, it.is_taken, it.is_cumulative)));
        told
    }

    #[test]
    fn multiple_never_covers_a_pending_publish() {
        let confirms = &mut Confirms::default();
        let (slow, quick) = (track(confirms, 2, 1), track(confirms, 2, 1));
        assert_eq!(answer(confirms, quick, 0..0), [(3, true, false), (4, true, false)]);
        assert_eq!(answer(confirms, slow, 0..0), [(2, true, true)]);
    }

    #[test]
    fn one_refusal_nacks_once_every_shard_has_answered() {
        let confirms = &mut Confirms::default();
        let id = track(confirms, 3, 2);
        assert_eq!(answer(confirms, id, 2..3), []);
        assert_eq!(answer(confirms, id, 0..0), [(2, true, true), (3, false, false)]);
    }
}
