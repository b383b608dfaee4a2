//! A publisher's unconfirmed messages, and how long each waited.

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::{Result, ensure};

use crate::load::clock::Nanos;
use crate::load::measure::measurements::Latencies;
use crate::protocol::amqp091::codec::method::BasicAck;

/// Replaces the time of a message that is settled while an older one is not.
const SETTLED: Nanos = 0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Unconfirmed {
    /// Its place among all its publisher's messages, from 0.
    pub number: u64,
    pub due: Nanos,
}

/// From this tag on, tags and the numbers of their messages rise together.
#[derive(Clone, Copy)]
struct Numbering {
    tag: u64,
    number: u64,
}

pub struct ConfirmTimes {
    /// When each message was due, from the oldest unconfirmed one on.
    due: VecDeque<Nanos>,
    oldest_tag: u64,
    outstanding: u64,
    /// In order of tags, and never empty. Only sending a message again adds one.
    numberings: VecDeque<Numbering>,
}

impl ConfirmTimes {
    pub fn new() -> Self {
        let numberings = [Numbering { tag: 1, number: 0 }].into();
        Self { due: VecDeque::new(), oldest_tag: 1, outstanding: 0, numberings }
    }

    pub fn outstanding(&self) -> u64 {
        self.outstanding
    }

    /// When the oldest unconfirmed message was due.
    pub fn oldest_due(&self) -> Option<Nanos> {
        self.due.front().copied()
    }

    /// The ack that would settle every message.
    pub fn ack_of_all(&self) -> BasicAck {
        BasicAck { delivery_tag: self.next_tag() - 1, multiple: true }
    }

    fn next_tag(&self) -> u64 {
        self.oldest_tag + self.due.len() as u64
    }

    fn number_of(&self, tag: u64) -> u64 {
        let from = self.numberings[self.numberings.partition_point(|it| it.tag <= tag) - 1];
        from.number + (tag - from.tag)
    }

    /// Where in `due` the messages lie that an ack or a nack names.
    #[inline]
    fn named_by(&self, BasicAck { delivery_tag: tag, multiple }: BasicAck) -> Result<Range<usize>> {
        let sent = self.next_tag() - 1;
        ensure!(tag <= sent, "the broker confirmed message {tag}, of {sent} published");
        let end = (tag + 1).saturating_sub(self.oldest_tag) as usize;
        Ok(if multiple { 0 } else { end.saturating_sub(1) }..end)
    }

    /// The messages that an ack or a nack would settle.
    pub fn unconfirmed(&self, ack: BasicAck) -> Result<Vec<Unconfirmed>> {
        let places = self.named_by(ack)?.filter(|at| self.due[*at] != SETTLED);
        let number = |at| self.number_of(self.oldest_tag + at as u64);
        Ok(places.map(|at| Unconfirmed { number: number(at), due: self.due[at] }).collect())
    }

    /// Notes a burst whose first message has this `number`.
    pub fn expect(&mut self, number: u64, due: impl Iterator<Item = Nanos>) {
        let tag = self.next_tag();
        if self.number_of(tag) != number {
            while self.numberings.get(1).is_some_and(|next| next.tag <= self.oldest_tag) {
                self.numberings.pop_front();
            }
            self.numberings.push_back(Numbering { tag, number });
        }
        let before = self.due.len();
        self.due.extend(due);
        self.outstanding += (self.due.len() - before) as u64;
    }

    /// Takes an ack or a nack, and returns how many messages it settles.
    pub fn settle(&mut self, ack: BasicAck, now: Nanos, latencies: &mut Latencies) -> Result<u64> {
        let (named, BasicAck { delivery_tag: tag, multiple }) = (self.named_by(ack)?, ack);

        // Messages of one burst share their time, and so one entry in the histogram.
        let (mut settled, mut burst_due, mut burst_count) = (0, SETTLED, 0);
        for due in self.due.range_mut(named).filter(|due| **due != SETTLED) {
            if *due != burst_due {
                latencies.record(now.saturating_sub(burst_due), burst_count);
                (burst_due, burst_count) = (*due, 0);
            }
            (*due, burst_count, settled) = (SETTLED, burst_count + 1, settled + 1);
        }
        latencies.record(now.saturating_sub(burst_due), burst_count);
        ensure!(multiple || settled == 1, "the broker confirmed message {tag} twice");

        let done = self.due.iter().take_while(|due| **due == SETTLED).count();
        self.due.drain(..done);
        self.oldest_tag += done as u64;
        self.outstanding -= settled;
        Ok(settled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_message_is_settled_once_in_any_order() {
        let (mut confirms, mut latencies) = (ConfirmTimes::new(), Latencies::default());
        confirms.expect(0, [10, 10, 20, 30].into_iter());
        let mut settle = |delivery_tag, multiple| {
            confirms.settle(BasicAck { delivery_tag, multiple }, 100, &mut latencies).ok()
        };
        assert_eq!(settle(2, false), Some(1));
        assert_eq!(settle(2, false), None);
        assert_eq!(settle(3, true), Some(2));
        assert_eq!(settle(1, false), None);
        assert_eq!(settle(5, true), None);
        assert_eq!(confirms.outstanding, 1);
        assert_eq!((latencies.0.count_at(90), latencies.0.count_at(80)), (2, 1));
    }

    #[test]
    fn message_that_is_sent_again_keeps_its_number_under_a_new_tag() {
        let (mut confirms, mut latencies) = (ConfirmTimes::new(), Latencies::default());
        confirms.expect(0, [10, 20, 30].into_iter());
        let nack = BasicAck { delivery_tag: 2, multiple: false };
        assert_eq!(confirms.unconfirmed(nack).unwrap(), [Unconfirmed { number: 1, due: 20 }]);
        confirms.settle(nack, 100, &mut latencies).unwrap();
        confirms.expect(1, [20].into_iter());
        confirms.expect(3, [40, 50].into_iter());
        let all = confirms.unconfirmed(confirms.ack_of_all()).unwrap();
        assert_eq!(all.iter().map(|it| it.number).collect::<Vec<_>>(), [0, 2, 1, 3, 4]);
    }
}
