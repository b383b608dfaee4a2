//! An exact record of which messages have come out of a queue, whoever consumed them.

use std::ops::Range;

use hashbrown::HashMap;

use super::body::FlowPosition;

/// Messages with consecutive positions that one consumer received one after another.
#[derive(Clone, Copy, Debug, Default)]
pub struct MessageRange {
    pub first: FlowPosition,
    /// The position of the message that would continue the range.
    pub next: FlowPosition,
}

impl MessageRange {
    fn sequences(self) -> Range<u64> {
        let first = self.first.sequence();
        first..first + self.next.0.wrapping_sub(self.first.0)
    }
}

/// A set of sequence numbers that takes no memory while they come in order.
#[derive(Default)]
struct SequenceSet {
    /// A range of which every number is in the set. It begins at the first number to arrive.
    contiguous: Range<u64>,
    /// The other numbers, as a bitmap: bit `n % 64` of the word at `n / 64`.
    scattered: HashMap<u64, u64>,
    count: u64,
    /// From the lowest number to the highest.
    span: Range<u64>,
}

impl SequenceSet {
    /// Returns how many of the numbers are new.
    fn insert(&mut self, numbers: Range<u64>) -> u64 {
        if self.count == 0 {
            self.contiguous = numbers.start..numbers.start;
            self.span = numbers.clone();
        }
        self.span = self.span.start.min(numbers.start)..self.span.end.max(numbers.end);
        let before = self.count;
        if numbers.start == self.contiguous.end && self.scattered.is_empty() {
            self.contiguous.end = numbers.end;
            self.count += numbers.end - numbers.start;
        } else {
            numbers.for_each(|number| self.insert_one(number));
        }
        self.count - before
    }

    fn insert_one(&mut self, number: u64) {
        if self.contiguous.contains(&number) {
            return;
        }
        let (word, bit) = (self.scattered.entry(number / 64).or_default(), 1 << (number % 64));
        self.count += u64::from(*word & bit == 0);
        *word |= bit;
        if number != self.contiguous.end {
            return;
        }
        while let Some(word) = self.scattered.get_mut(&(self.contiguous.end / 64)) {
            let shift = self.contiguous.end % 64;
            let joining = (*word >> shift).trailing_ones();
            if joining == 0 {
                break;
            }
            *word &= !(u64::MAX >> (64 - joining) << shift);
            if *word == 0 {
                self.scattered.remove(&(self.contiguous.end / 64));
            }
            self.contiguous.end += u64::from(joining);
        }
    }

    /// How many numbers are missing between the lowest and the highest.
    fn gaps(&self) -> u64 {
        self.span.end - self.span.start - self.count
    }
}

#[derive(Default)]
pub struct Arrivals {
    flows: HashMap<u32, SequenceSet>,
    repeated: u64,
    /// Messages that reached a consumer after a later one of their flow.
    reordered: u64,
}

impl Arrivals {
    pub fn flows(&self) -> impl Iterator<Item = u32> {
        self.flows.keys().copied()
    }

    /// How many different messages of a flow have arrived.
    pub fn count_of(&self, flow: u32) -> u64 {
        self.flows.get(&flow).map_or(0, |seen| seen.count)
    }

    /// How many messages are missing between the first and the last that arrived of each flow.
    pub fn gaps(&self) -> u64 {
        self.flows.values().map(SequenceSet::gaps).sum()
    }

    pub fn repeated(&self) -> u64 {
        self.repeated
    }

    pub fn reordered(&self) -> u64 {
        self.reordered
    }

    /// Returns how many of the messages are new. `reached` is one past the highest number of this
    /// flow that the same consumer has had: order holds for each consumer, not between them.
    pub fn record(&mut self, range: MessageRange, reached: &mut u64) -> u64 {
        let Range { start, end } = range.sequences();
        let seen = self.flows.entry(range.first.flow()).or_default();
        let split = (*reached).clamp(start, end);
        let late = if start < split { seen.insert(start..split) } else { 0 };
        let new = late + if split < end { seen.insert(split..end) } else { 0 };
        *reached = end.max(*reached);
        self.reordered += late;
        self.repeated += end - start - new;
        new
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn sequence_set_agrees_with_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (mut seen, mut model) = (SequenceSet::default(), BTreeSet::new());
            for _ in 0..60 {
                let start = random.u64(0..400);
                let numbers = start..start + random.u64(1..70);
                let new = numbers.clone().filter(|number| model.insert(*number)).count();
                assert_eq!(seen.insert(numbers), new as u64);
                let span = model.last().unwrap() - model.first().unwrap() + 1;
                assert_eq!(seen.gaps(), span - model.len() as u64);
            }
        }
    }

    #[test]
    fn competing_consumers_leave_nothing_behind_and_break_no_order() {
        let (mut arrivals, mut reached) = (Arrivals::default(), [0, 0]);
        for number in (0..1000).step_by(2).chain((1..1000).step_by(2)) {
            let range =
                MessageRange { first: FlowPosition(number), next: FlowPosition(number + 1) };
            assert_eq!(arrivals.record(range, &mut reached[number as usize % 2]), 1);
        }
        assert_eq!((arrivals.repeated, arrivals.reordered), (0, 0));
        assert!(arrivals.flows[&0].scattered.is_empty());
    }
}
