//! Publisher confirms. Every publish ends in exactly one ack or nack, unless its channel closes.

use std::collections::VecDeque;
use std::ops::Range;

use slab::Slab;

use super::Link;
use super::channel::Channel;
use crate::command::batcher::{PublishNumbers, numbers_at};
use crate::command::{Receipt, ReceiptId};
use crate::protocol::amqp091::codec::method::{
    BasicAck, BasicNack, ConfirmSelect, ConfirmSelectOk,
};
use crate::protocol::amqp091::codec::{Exception, ReplyCode};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Pending,
    /// Some queue has refused it. Others have yet to answer.
    Doomed,
    Ack,
    Nack,
    /// The client has been told.
    Told,
}

/// A batch, and how many shards have yet to answer for it.
struct Flight {
    numbers: PublishNumbers,
    shards: usize,
}

#[derive(Default)]
pub(super) struct Confirms {
    /// The client has been told of all publishes up to this number.
    told: u64,
    /// Of the publishes after that.
    standings: VecDeque<Standing>,
    flights: Slab<Flight>,
    /// Resolved since confirms were last sent.
    resolved: Vec<Range<u64>>,
}

impl Confirms {
    #[inline]
    pub(super) fn next_number(&mut self) -> u64 {
        self.standings.push_back(Standing::Pending);
        self.told + self.standings.len() as u64
    }

    /// How many publishes it has numbered, and up to which all have been answered.
    pub(super) fn counts(&self) -> (u64, u64) {
        (self.told + self.standings.len() as u64, self.told)
    }

    pub(super) fn has_flights(&self) -> bool {
        !self.flights.is_empty()
    }

    pub(super) fn launch(&mut self, numbers: PublishNumbers, shards: usize) -> ReceiptId {
        ReceiptId(self.flights.insert(Flight { numbers, shards }))
    }

    fn standings(&mut self, numbers: Range<u64>) -> impl Iterator<Item = &mut Standing> {
        let index = |number: u64| (number.max(self.told + 1) - self.told - 1) as usize;
        self.standings.range_mut(index(numbers.start)..index(numbers.end))
    }

    fn resolve(&mut self, numbers: Range<u64>) {
        for standing in self.standings(numbers.clone()) {
            *standing = if *standing == Standing::Doomed { Standing::Nack } else { Standing::Ack };
        }
        self.resolved.push(numbers);
    }

    fn receive(&mut self, receipt: &Receipt) {
        let flight = &mut self.flights[receipt.id.0];
        flight.shards -= 1;
        let is_last = flight.shards == 0;
        for (_, refused) in &receipt.refusals {
            for numbers in numbers_at(&self.flights[receipt.id.0].numbers.clone(), refused) {
                self.standings(numbers).for_each(|standing| *standing = Standing::Doomed);
            }
        }
        if is_last {
            self.flights.remove(receipt.id.0).numbers.into_iter().for_each(|it| self.resolve(it));
        }
    }

    /// Hands `tell` a number, whether it is an ack, and whether it covers all before it. Only the
    /// resolved prefix is covered so. A publish behind a slower one is told of by itself, so that
    /// a transient message never waits for another's sync.
    fn tell(&mut self, mut tell: impl FnMut(u64, bool, bool)) {
        while let Some(&standing) =
            self.standings.front().filter(|it| !matches!(it, Standing::Pending | Standing::Doomed))
        {
            let count = self.standings.iter().take_while(|&&next| next == standing).count();
            self.standings.drain(..count);
            self.told += count as u64;
            if standing != Standing::Told {
                tell(self.told, standing == Standing::Ack, count > 1);
            }
        }
        while let Some(numbers) = self.resolved.pop() {
            let first = numbers.start.max(self.told + 1);
            for (number, standing) in (first..).zip(self.standings(numbers)) {
                tell(number, std::mem::replace(standing, Standing::Told) == Standing::Ack, false);
            }
        }
    }
}

impl Channel {
    pub(super) fn select_confirms(
        &mut self,
        select: ConfirmSelect,
        link: &mut Link,
    ) -> Result<(), Exception> {
        if self.transaction.is_some() {
            return Err(
                ReplyCode::PreconditionFailed.because("cannot switch from tx to confirm mode")
            );
        }
        self.confirms.get_or_insert_default();
        if !select.no_wait {
            link.output.method(self.addr.number, &ConfirmSelectOk {});
        }
        Ok(())
    }

    /// Confirms a publish that no queue has to take.
    pub(super) fn confirm_at_once(&mut self, link: &mut Link) {
        self.update_confirms(link, |confirms| {
            let number = confirms.next_number();
            confirms.resolve(number..number + 1);
        });
    }

    pub(super) fn confirmed(&mut self, receipt: Receipt, link: &mut Link) {
        self.update_confirms(link, |confirms| confirms.receive(&receipt));
    }

    fn update_confirms(&mut self, link: &mut Link, update: impl FnOnce(&mut Confirms)) {
        let Some(confirms) = &mut self.confirms else { return };
        let had_news = !confirms.resolved.is_empty();
        update(confirms);
        if !had_news && !confirms.resolved.is_empty() {
            link.output.unconfirmed.push(self.addr.number);
        }
    }

    pub(super) fn send_confirms(&mut self, link: &mut Link) {
        let Some(confirms) = &mut self.confirms else { return };
        confirms.tell(|delivery_tag, is_ack, multiple| match is_ack {
            true => link.output.method(self.addr.number, &BasicAck { delivery_tag, multiple }),
            false => link
                .output
                .method(self.addr.number, &BasicNack { delivery_tag, multiple, requeue: false }),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ranges::Ranges;

    fn launch(confirms: &mut Confirms, count: u64, shards: usize) -> ReceiptId {
        let last = (0..count).map(|_| confirms.next_number()).last().unwrap();
        confirms.launch(PublishNumbers::from_elem(last + 1 - count..last + 1, 1), shards)
    }

    fn answer(
        confirms: &mut Confirms,
        id: ReceiptId,
        indexes: Range<u64>,
    ) -> Vec<(u64, bool, bool)> {
        let (mut refused, mut told) = (Ranges::default(), Vec::new());
        refused.insert(indexes);
        confirms.receive(&Receipt { id, refusals: vec![(Default::default(), refused)] });
        confirms.tell(|number, is_ack, multiple| told.push((number, is_ack, multiple)));
        told
    }

    #[test]
    fn multiple_never_covers_a_pending_publish() {
        let confirms = &mut Confirms::default();
        let (slow, quick) = (launch(confirms, 2, 1), launch(confirms, 2, 1));
        assert_eq!(answer(confirms, quick, 0..0), [(3, true, false), (4, true, false)]);
        assert_eq!(answer(confirms, slow, 0..0), [(2, true, true)]);
    }

    #[test]
    fn one_refusal_nacks_once_every_shard_has_answered() {
        let confirms = &mut Confirms::default();
        let id = launch(confirms, 3, 2);
        assert_eq!(answer(confirms, id, 2..3), []);
        assert_eq!(answer(confirms, id, 0..0), [(2, true, true), (3, false, false)]);
    }
}
