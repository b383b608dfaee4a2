//! A publisher's unconfirmed messages, and how long each waited.

use std::collections::VecDeque;

use anyhow::{Result, ensure};

use crate::load::clock::Nanos;
use crate::load::measure::measurements::Latencies;
use crate::protocol::amqp091::codec::method::BasicAck;

/// Replaces the time of a message that is settled while an older one is not.
const SETTLED: Nanos = 0;

pub struct ConfirmTimes {
    /// When each message was due, from the oldest unconfirmed one on.
    due: VecDeque<Nanos>,
    oldest_tag: u64,
    outstanding: u64,
}

impl ConfirmTimes {
    pub fn new() -> Self {
        Self { due: VecDeque::new(), oldest_tag: 1, outstanding: 0 }
    }

    pub fn outstanding(&self) -> u64 {
        self.outstanding
    }

    pub fn expect(&mut self, due: impl Iterator<Item = Nanos>) {
        let before = self.due.len();
        self.due.extend(due);
        self.outstanding += (self.due.len() - before) as u64;
    }

    /// Takes an ack or a nack, and returns how many messages it settles.
    pub fn settle(
        &mut self,
        BasicAck { delivery_tag: tag, multiple }: BasicAck,
        now: Nanos,
        latencies: &mut Latencies,
    ) -> Result<u64> {
        let sent = self.oldest_tag + self.due.len() as u64 - 1;
        ensure!(tag <= sent, "the broker confirmed message {tag}, of {sent} published");
        let end = (tag + 1).saturating_sub(self.oldest_tag) as usize;
        let start = if multiple { 0 } else { end.saturating_sub(1) };

        // Messages of one burst share their time, and so one entry in the histogram.
        let (mut settled, mut burst_due, mut burst_count) = (0, SETTLED, 0);
        for due in self.due.range_mut(start..end).filter(|due| **due != SETTLED) {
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
        confirms.expect([10, 10, 20, 30].into_iter());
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
}
