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

/// What the flag `redelivered` says.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    First,
    Redelivered,
}

impl Delivery {
    #[inline(always)]
    pub fn of_flag(redelivered: bool) -> Self {
        if redelivered { Self::Redelivered } else { Self::First }
    }
}

/// What one message may do because of a failover.
#[derive(Default)]
struct Allowance {
    /// How many repeats of it may yet come without the flag `redelivered`.
    copies: u32,
    /// The messages of its flow below this number may come before it.
    overtaken_below: u64,
    /// Whether it is among the `late_copies`.
    is_late_copy: bool,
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
    /// Late messages that are known to be no fault. They are not among the `reordered`.
    late_excused: u64,
    /// Nor are these, which were flagged or sent again, so that an earlier copy may have gone to
    /// another consumer.
    late_copies: u64,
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

    /// A late copy is excused only if a consumer may have taken the original along. That is judged
    /// here and not as it arrives, since the broker may notice a lost consumer before we do.
    pub fn reordered(&self) -> u64 {
        self.reordered + if self.has_lost_consumer { 0 } else { self.late_copies }
    }

    pub fn allowed_repeats(&self) -> u64 {
        self.allowed_repeats
    }

    pub fn allowed_late(&self) -> u64 {
        self.late_excused + if self.has_lost_consumer { self.late_copies } else { 0 }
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
    pub fn record(&mut self, range: MessageRange, delivery: Delivery, reached: &mut u64) -> u64 {
        let Range { start, end } = range.sequences();
        let seen = self.flows.entry(range.first.flow()).or_default();
        let may_be_allowed = !self.allowances.is_empty() && start < seen.span.end;
        if may_be_allowed || delivery == Delivery::Redelivered {
            return self.record_each(range, reached, delivery);
        }
        let split = (*reached).clamp(start, end);
        let late = if start < split { seen.insert(start..split) } else { 0 };
        let new = late + if split < end { seen.insert(split..end) } else { 0 };
        *reached = end.max(*reached);
        self.reordered += late;
        self.repeated += end - start - new;
        new
    }

    #[cold]
    fn record_each(&mut self, range: MessageRange, reached: &mut u64, delivery: Delivery) -> u64 {
        let mut new = 0;
        for position in (range.first.0..range.next.0).map(FlowPosition) {
            let (seen, number) =
                (self.flows.entry(position.flow()).or_default(), position.sequence());
            if seen.insert(number..number + 1) == 1 {
                new += 1;
                self.judge_first(position, *reached, delivery);
            } else {
                self.judge_repeat(position, *reached, delivery);
            }
        }
        *reached = range.sequences().end.max(*reached);
        new
    }

    fn judge_first(&mut self, position: FlowPosition, reached: u64, delivery: Delivery) {
        if delivery == Delivery::Redelivered {
            // Its first delivery may still lie unread in another consumer's socket.
            self.allow_repeat(position);
        }
        match self.allowances.get_mut(&position) {
            _ if position.sequence() >= reached => {}
            Some(allowance) if reached <= allowance.overtaken_below => self.late_excused += 1,
            Some(allowance) if allowance.copies > 0 => {
                allowance.is_late_copy = true;
                self.late_copies += 1;
            }
            _ => self.reordered += 1,
        }
    }

    fn judge_repeat(&mut self, position: FlowPosition, reached: u64, delivery: Delivery) {
        match self.allowances.get_mut(&position) {
            _ if delivery == Delivery::Redelivered => self.allowed_repeats += 1,
            Some(allowance) if allowance.copies > 0 => {
                allowance.copies -= 1;
                self.allowed_repeats += 1;
                // This is the original, in its place. We only happened to read the copy first.
                if position.sequence() >= reached && std::mem::take(&mut allowance.is_late_copy) {
                    self.late_copies -= 1;
                    self.late_excused += 1;
                }
            }
            _ => self.repeated += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::Delivery::{First, Redelivered};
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
        assert_eq!(arrivals.record(range(0..5), First, &mut reached), 5);
        (3..7).for_each(|number| arrivals.allow_repeat(FlowPosition(number)));
        assert_eq!(arrivals.record(range(3..8), First, &mut reached), 3);
        assert_eq!(arrivals.record(range(0..8), Redelivered, &mut reached), 0);
        assert_eq!((arrivals.allowed_repeats(), arrivals.repeated()), (10, 0));
        arrivals.record(range(2..4), First, &mut reached);
        assert_eq!((arrivals.allowed_repeats(), arrivals.repeated()), (10, 2));
    }

    #[test]
    fn nacked_message_may_be_overtaken_only_by_those_sent_before_its_nack() {
        let (mut arrivals, mut reached) = (Arrivals::default(), 0);
        (0..2).for_each(|number| arrivals.allow_overtaking(FlowPosition(number), FlowPosition(5)));
        arrivals.allow_repeat(FlowPosition(2));
        for numbers in [3..5, 0..1, 2..3, 5..6, 1..2] {
            arrivals.record(range(numbers), First, &mut reached);
        }
        assert_eq!((arrivals.allowed_late(), arrivals.reordered()), (1, 2));
    }

    #[test]
    fn flag_excuses_a_late_message_only_if_a_consumer_was_lost() {
        let (mut arrivals, mut reached) = (Arrivals::default(), 0);
        arrivals.record(range(2..5), First, &mut reached);
        assert_eq!(arrivals.record(range(0..2), Redelivered, &mut reached), 2);
        assert_eq!((arrivals.allowed_late(), arrivals.reordered()), (0, 2));
        arrivals.note_lost_consumer();
        assert_eq!((arrivals.allowed_late(), arrivals.reordered()), (2, 0));
    }

    #[test]
    fn copy_that_is_read_before_its_original_breaks_no_order() {
        let (mut arrivals, mut reached) = (Arrivals::default(), [0, 0]);
        (0..2).for_each(|number| arrivals.allow_repeat(FlowPosition(number)));
        arrivals.record(range(1..2), First, &mut reached[0]);
        arrivals.record(range(0..2), First, &mut reached[0]);
        assert_eq!(arrivals.reordered(), 1);
        arrivals.record(range(0..1), First, &mut reached[1]);
        assert_eq!((arrivals.reordered(), arrivals.repeated()), (0, 0));
    }

    #[test]
    fn competing_consumers_leave_nothing_behind_and_break_no_order() {
        let (mut arrivals, mut reached) = (Arrivals::default(), [0, 0]);
        for number in (0..1000).step_by(2).chain((1..1000).step_by(2)) {
            let range = range(number..number + 1);
            assert_eq!(arrivals.record(range, First, &mut reached[number as usize % 2]), 1);
        }
        assert_eq!((arrivals.repeated, arrivals.reordered), (0, 0));
        assert!(arrivals.flows[&0].scattered.is_empty());
    }
}
