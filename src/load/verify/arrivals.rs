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

#[derive(Clone, Copy, PartialEq)]
enum Arrival {
    InOrder,
    Late,
    Repeat,
}

/// What one message may do because of a failover.
#[derive(Default)]
struct Allowance {
    /// How many repeats of it may yet come without the flag `redelivered`.
    copies: u32,
    /// The messages of its flow below this number may come before it.
    overtaken_below: u64,
}

#[derive(Default)]
pub struct Arrivals {
    flows: HashMap<u32, SequenceSet>,
    repeated: u64,
    /// Messages that reached a consumer after a later one of their flow.
    reordered: u64,
    allowances: HashMap<FlowPosition, Allowance>,
    /// Repeats that were sent again or flagged. They are not among the `repeated`.
    allowed_repeats: u64,
    /// Late messages that are not among the `reordered`: those sent again after a nack, and those
    /// that are flagged.
    late_after_nack: u64,
    late_redelivered: u64,
    has_lost_consumer: bool,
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

    /// The flag excuses a late message only if a consumer may have taken it along. That is judged
    /// here and not as it arrives, since the broker may notice a lost consumer before we do.
    pub fn reordered(&self) -> u64 {
        self.reordered + if self.has_lost_consumer { 0 } else { self.late_redelivered }
    }

    pub fn allowed_repeats(&self) -> u64 {
        self.allowed_repeats
    }

    pub fn allowed_late(&self) -> u64 {
        self.late_after_nack + if self.has_lost_consumer { self.late_redelivered } else { 0 }
    }

    pub fn note_lost_consumer(&mut self) {
        self.has_lost_consumer = true;
    }

    /// Notes that a message is sent once more, and so may arrive once more.
    pub fn allow_repeat(&mut self, position: FlowPosition) {
        self.allowances.entry(position).or_default().copies += 1;
    }

    /// Notes that a message was nacked when its flow had got as far as `next`.
    pub fn allow_overtaking(&mut self, position: FlowPosition, next: FlowPosition) {
        self.allowances.entry(position).or_default().overtaken_below = next.sequence();
    }

    /// Returns how many of the messages are new. `reached` is one past the highest number of this
    /// flow that the same consumer has had: order holds for each consumer, not between them.
    pub fn record(&mut self, range: MessageRange, reached: &mut u64) -> u64 {
        let Range { start, end } = range.sequences();
        let seen = self.flows.entry(range.first.flow()).or_default();
        if !self.allowances.is_empty() && start < seen.span.end {
            return self.record_each(range, reached, Self::judge_unflagged);
        }
        let split = (*reached).clamp(start, end);
        let late = if start < split { seen.insert(start..split) } else { 0 };
        let new = late + if split < end { seen.insert(split..end) } else { 0 };
        *reached = end.max(*reached);
        self.reordered += late;
        self.repeated += end - start - new;
        new
    }

    /// The same as `record`, for messages that are flagged `redelivered`.
    pub fn record_redelivered(&mut self, range: MessageRange, reached: &mut u64) -> u64 {
        self.record_each(range, reached, Self::judge_redelivered)
    }

    #[cold]
    fn record_each(
        &mut self,
        range: MessageRange,
        reached: &mut u64,
        judge: fn(&mut Self, FlowPosition, Arrival),
    ) -> u64 {
        let mut new = 0;
        for (position, number) in (range.first.0..).map(FlowPosition).zip(range.sequences()) {
            let seen = self.flows.entry(range.first.flow()).or_default();
            let is_new = seen.insert(number..number + 1) == 1;
            let allowance = self.allowances.get(&position);
            let arrival = if !is_new {
                Arrival::Repeat
            } else if number >= *reached {
                Arrival::InOrder
            } else if allowance.is_some_and(|it| *reached <= it.overtaken_below) {
                self.late_after_nack += 1;
                Arrival::InOrder
            } else {
                Arrival::Late
            };
            judge(self, position, arrival);
            new += u64::from(is_new);
        }
        *reached = range.sequences().end.max(*reached);
        new
    }

    fn judge_unflagged(&mut self, position: FlowPosition, arrival: Arrival) {
        match arrival {
            Arrival::InOrder => {}
            Arrival::Late => self.reordered += 1,
            Arrival::Repeat => match self.allowances.get_mut(&position) {
                Some(Allowance { copies: copies @ 1.., .. }) => {
                    *copies -= 1;
                    self.allowed_repeats += 1;
                }
                _ => self.repeated += 1,
            },
        }
    }

    fn judge_redelivered(&mut self, position: FlowPosition, arrival: Arrival) {
        if arrival == Arrival::Repeat {
            self.allowed_repeats += 1;
        } else {
            self.late_redelivered += u64::from(arrival == Arrival::Late);
            // Its first delivery may still lie unread in another consumer's socket.
            self.allow_repeat(position);
        }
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

    fn range(numbers: Range<u64>) -> MessageRange {
        MessageRange { first: FlowPosition(numbers.start), next: FlowPosition(numbers.end) }
    }

    #[test]
    fn message_may_repeat_as_often_as_it_was_sent_again_or_with_the_flag() {
        let (mut arrivals, mut reached) = (Arrivals::default(), 0);
        assert_eq!(arrivals.record(range(0..5), &mut reached), 5);
        (3..7).for_each(|number| arrivals.allow_repeat(FlowPosition(number)));
        assert_eq!(arrivals.record(range(3..8), &mut reached), 3);
        assert_eq!(arrivals.record_redelivered(range(0..8), &mut reached), 0);
        assert_eq!((arrivals.allowed_repeats(), arrivals.repeated()), (10, 0));
        arrivals.record(range(2..4), &mut reached);
        assert_eq!((arrivals.allowed_repeats(), arrivals.repeated()), (10, 2));
    }

    #[test]
    fn nacked_message_may_be_overtaken_only_by_those_sent_before_its_nack() {
        let (mut arrivals, mut reached) = (Arrivals::default(), 0);
        (0..2).for_each(|number| arrivals.allow_overtaking(FlowPosition(number), FlowPosition(5)));
        arrivals.allow_repeat(FlowPosition(2));
        for numbers in [3..5, 0..1, 2..3, 5..6, 1..2] {
            arrivals.record(range(numbers), &mut reached);
        }
        assert_eq!((arrivals.allowed_late(), arrivals.reordered()), (1, 2));
    }

    #[test]
    fn flag_excuses_a_late_message_only_if_a_consumer_was_lost() {
        let (mut arrivals, mut reached) = (Arrivals::default(), 0);
        arrivals.record(range(2..5), &mut reached);
        assert_eq!(arrivals.record_redelivered(range(0..2), &mut reached), 2);
        assert_eq!((arrivals.allowed_late(), arrivals.reordered()), (0, 2));
        arrivals.note_lost_consumer();
        assert_eq!((arrivals.allowed_late(), arrivals.reordered()), (2, 0));
    }

    #[test]
    fn competing_consumers_leave_nothing_behind_and_break_no_order() {
        let (mut arrivals, mut reached) = (Arrivals::default(), [0, 0]);
        for number in (0..1000).step_by(2).chain((1..1000).step_by(2)) {
            let range = range(number..number + 1);
            assert_eq!(arrivals.record(range, &mut reached[number as usize % 2]), 1);
        }
        assert_eq!((arrivals.repeated, arrivals.reordered), (0, 0));
        assert!(arrivals.flows[&0].scattered.is_empty());
    }
}
