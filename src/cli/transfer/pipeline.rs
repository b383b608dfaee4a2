//! Passes deliveries from the source to the target. Each is acked only once it is confirmed.

use anyhow::{Result, ensure};

use super::accepted::AcceptedKinds;
use super::capacity::{Capacity, TooLarge};
use super::confirms::AckTracker;
use super::message::{MessageFacts, SourceDelivery};
use super::source::SourceQueue;
use super::target::TargetQueue;
use crate::message::{Table, TableBuf};
use crate::protocol::amqp091::client::Closed;

/// Messages that are confirmed and acked together. An interruption repeats at most these.
const BATCH_MAX: u16 = 500;

pub(super) struct Pipeline<'a> {
    source: SourceQueue<'a>,
    target: TargetQueue<'a>,
    capacity: Capacity,
    confirms: AckTracker,
    accepted: AcceptedKinds,
    refused: Option<MessageFacts>,
}

impl<'a> Pipeline<'a> {
    pub(super) fn new(
        source: SourceQueue<'a>,
        target: TargetQueue<'a>,
        capacity: Capacity,
    ) -> Self {
        let (confirms, accepted) = Default::default();
        Self { source, target, capacity, confirms, accepted, refused: None }
    }

    pub(super) fn moved(&self) -> u64 {
        self.confirms.moved()
    }

    pub(super) fn substitute_exchange(&self) -> Option<&str> {
        self.target.substitute_exchange()
    }

    /// The message that stopped the move, if the target refused it for what it is.
    pub(super) fn refused(&self) -> Option<&MessageFacts> {
        self.refused.as_ref()
    }

    /// Moves batches until the source, which has `ready` messages now, is empty.
    pub(super) fn empty_queue(&mut self, mut ready: u64) -> Result<()> {
        while ready > 0 {
            let before = (self.moved(), ready);
            let fitting = self.capacity.next_batch(self.target.ready()?)?;
            let count = fitting.min(ready).min(BATCH_MAX.into());
            // Nothing is acked before the cancel, so the source sends no more than these.
            self.source.consume(count as u16, Table::default())?;
            self.pass_until_cancelled(count)?;
            ready = self.source.counts()?.ready;
            ensure!((self.moved(), ready) != before, "it has {ready} messages, but sends none");
        }
        Ok(())
    }

    /// Copies a stream that has at least `ready` messages.
    pub(super) fn copy_stream(&mut self, ready: u64) -> Result<()> {
        let is_empty = self.target.ready()? == 0;
        ensure!(is_empty, "the target stream is not empty, so a copy could repeat messages");
        let from_start = TableBuf::default().with("x-stream-offset", "first");
        self.source.consume(2 * BATCH_MAX, from_start.as_table())?;
        self.pass_until_cancelled(u64::MAX)?;
        ensure!(self.moved() >= ready, "it has {ready} messages, but sent no more");
        Ok(())
    }

    /// Passes `count` messages, or all that come. Even after a failure, it acks what has arrived.
    fn pass_until_cancelled(&mut self, count: u64) -> Result<()> {
        let passed = self.pass_deliveries(count);
        self.source.cancel();
        passed.and(self.settle())
    }

    fn pass_deliveries(&mut self, count: u64) -> Result<()> {
        let mut passed = 0;
        while let Some(delivery) = self.source.next_delivery()? {
            self.capacity.reserve(&delivery).inspect_err(|error| {
                self.refused = error.is::<TooLarge>().then(|| delivery.facts.clone());
            })?;
            match self.accepted.insert(&delivery.facts) {
                true => self.pass_alone(delivery)?,
                false => self.pass(&delivery)?,
            }
            passed += 1;
            if passed == count {
                self.source.cancel();
            } else if passed % u64::from(BATCH_MAX) == 0 {
                self.settle()?;
            }
        }
        Ok(())
    }

    fn pass(&mut self, delivery: &SourceDelivery) -> Result<()> {
        self.target.begin_message(&delivery.facts, &delivery.properties);
        while let Some(part) = self.source.next_body_part()? {
            self.target.send_body(part)?;
        }
        self.confirms.expect(delivery.tag);
        Ok(())
    }

    fn pass_alone(&mut self, delivery: SourceDelivery) -> Result<()> {
        self.await_confirms()?;
        self.pass(&delivery).and_then(|()| self.await_confirms()).inspect_err(|error| {
            self.refused = error.is::<Closed>().then_some(delivery.facts);
        })
    }

    fn await_confirms(&mut self) -> Result<()> {
        while self.confirms.is_awaiting() {
            let confirm = self.target.next_confirm().inspect_err(|_| self.confirms.give_up())?;
            self.confirms.record(confirm);
        }
        ensure!(!self.confirms.has_failed(), "the target queue refuses messages; is it full?");
        Ok(())
    }

    /// Awaits the confirms, and acks exactly the messages that the target has.
    fn settle(&mut self) -> Result<()> {
        let confirmed = self.await_confirms();
        confirmed.and(self.source.ack(self.confirms.take_acks()))
    }
}
