//! Passes deliveries to the target. Each is acked only once it is confirmed, or is in a spool.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::accepted::AcceptedKinds;
use super::capacity::QueueLimits;
use super::confirms::AckTracker;
use super::interrupts::Interrupts;
use super::message::Deliveries;
use super::source::SourceQueue;
use super::spool::Spool;
use super::stream_prefix::StreamPrefix;
use super::target::TargetQueue;
use super::tell;
use crate::message::Table;
use crate::protocol::amqp091::codec::method::BasicAck;

/// Messages that are confirmed and acked together. An interruption repeats at most these.
pub(super) const BATCH_MAX: u16 = 500;
/// The pause between tries while neither the spool nor the target takes a batch.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Pipeline<'a> {
    target: TargetQueue<'a>,
    limits: QueueLimits,
    /// How many more bytes the target is known to have room for. It tells only a count of messages.
    free_bytes: u64,
    confirms: AckTracker,
    accepted: AcceptedKinds,
}

/// Calls `move_batch` with the count of the source's messages until there are none. That returns
/// how many it has moved.
fn until_empty(
    source: &mut SourceQueue,
    mut move_batch: impl FnMut(&mut SourceQueue, u64) -> Result<u64>,
) -> Result<()> {
    let mut ready = source.counts()?.ready;
    while ready > 0 {
        let moved = move_batch(source, ready)?;
        let before = std::mem::replace(&mut ready, source.counts()?.ready);
        ensure!(moved > 0 || ready != before, "it has {ready} messages, but sends none");
    }
    source.check_unused()
}

impl<'a> Pipeline<'a> {
    pub(super) fn new(target: TargetQueue<'a>, limits: QueueLimits) -> Self {
        let (confirms, accepted) = Default::default();
        let free_bytes =
            limits.bytes.map_or(u64::MAX, |it| if target.was_unused() { it } else { 0 });
        Self { target, limits, free_bytes, confirms, accepted }
    }

    pub(super) fn moved(&self) -> u64 {
        self.confirms.moved()
    }

    pub(super) fn substitute_exchange(&self) -> Option<&str> {
        self.target.substitute_exchange()
    }

    /// Empties a queue that is not harmed by getting messages back.
    pub(super) fn empty_queue(&mut self, source: &mut SourceQueue) -> Result<()> {
        until_empty(source, |source, ready| {
            let count = self.free_places()?.min(ready).min(BATCH_MAX.into());
            // Nothing is acked before the cancel, so the source sends no more than these.
            source.consume(count as u16, Table::default())?;
            self.pass_until_cancelled(source, count)
        })
    }

    /// Empties the spool, and then the queue by way of it.
    pub(super) fn empty_through(
        &mut self,
        source: &mut SourceQueue,
        spool: &mut Spool,
        interrupts: &Interrupts,
    ) -> Result<()> {
        self.empty_spool(spool)?;
        until_empty(source, |source, ready| {
            interrupts.check()?;
            let count = spool.prepare()?.min(self.free_places()?).min(ready);
            source.consume(count as u16, Table::default())?;
            let received = spool.fill(source, count);
            let Some(delivery_tag) = spool.last_tag() else { return received.map(|()| 0) };
            // The ack comes last, so that the source still has the batch if this machine is lost.
            let (taken, passed) = (spool.count(), self.hand_over(spool, interrupts));
            let acked = source.ack(vec![BasicAck { delivery_tag, multiple: true }]);
            received.and(passed).and(acked).map(|()| taken)
        })
    }

    /// Returns only when each message in hand is at the target or in the spool's file.
    fn hand_over(&mut self, spool: &mut Spool, interrupts: &Interrupts) -> Result<()> {
        if let Err(fault) = spool.store() {
            tell(&format!("warning: {fault:#}; the messages go to the target all the same"));
        }
        let (mut passed, mut told) = (self.empty_spool(spool), String::new());
        while let Err(refusal) = &passed
            && let Err(fault) = spool.store()
        {
            let warning = format!(
                "warning: {} messages are held in memory until the spool or the target takes them, \
                 so do not kill the move: {fault:#}; {refusal:#}",
                spool.count()
            );
            if warning != told {
                tell(&warning);
                told = warning;
            }
            std::thread::sleep(RETRY_PAUSE);
            passed = self.reconnect(interrupts).and_then(|()| self.empty_spool(spool));
        }
        passed
    }

    fn reconnect(&mut self, interrupts: &Interrupts) -> Result<()> {
        self.target.reconnect(interrupts)?;
        self.confirms.restart();
        self.accepted = AcceptedKinds::default();
        self.limits = self.target.limits().unwrap_or(self.limits);
        self.free_bytes = self.limits.bytes.map_or(u64::MAX, |_| 0);
        Ok(())
    }

    /// Copies what the target lacks of a stream that has at least `ready` messages.
    pub(super) fn copy_stream(&mut self, source: &mut SourceQueue, ready: u64) -> Result<()> {
        let is_counted = self.target.counts_streams();
        let is_empty = is_counted && self.target.ready()? == 0;
        let held = (!is_empty).then(|| self.target.read_stream()).transpose()?;
        source.consume_stream()?;
        if let Some(held) = &held {
            ensure!(
                StreamPrefix::read(source, held.count)? == *held,
                "the target stream has messages that the source does not begin with; delete it \
                 there, import the definitions again, and copy it afresh"
            );
        }
        let total = held.map_or(0, |it| it.count) + self.pass_until_cancelled(source, u64::MAX)?;
        ensure!(total >= ready, "it has {ready} messages, but sent no more");
        let kept = if is_counted { self.target.ready()? } else { self.target.read_stream()?.count };
        ensure!(
            kept >= total,
            "the target stream has kept only {kept} of {total} messages; to have all, delete it \
             there, declare it with a higher max-length-bytes or max-age, and copy it afresh"
        );
        Ok(())
    }

    fn empty_spool(&mut self, spool: &mut Spool) -> Result<()> {
        while spool.count() > 0 {
            let count = self.free_places()?;
            spool.consume();
            self.pass_until_cancelled(spool, count)?;
        }
        Ok(())
    }

    fn free_places(&mut self) -> Result<u64> {
        self.limits.free_places(self.target.ready()?)
    }

    /// Passes `count` messages, or all that come, and returns how many they were. Even after a
    /// failure, it acks what has arrived.
    fn pass_until_cancelled(&mut self, source: &mut impl Deliveries, count: u64) -> Result<u64> {
        let passed = self.pass_deliveries(source, count);
        source.cancel();
        let settled = self.settle(source);
        passed.and_then(|passed| settled.map(|()| passed))
    }

    fn pass_deliveries(&mut self, source: &mut impl Deliveries, count: u64) -> Result<u64> {
        let (mut passed, mut last_bytes) = (0, 0);
        while let Some(delivery) = source.next_delivery()? {
            let body_bytes = delivery.facts.body_bytes;
            self.limits.check_size(body_bytes)?;
            // If a message is refused, the next could find room that a consumer has just made.
            let goes_alone = self.accepted.insert(&delivery.facts, delivery.properties.len())
                || body_bytes > self.free_bytes;
            self.free_bytes = self.free_bytes.saturating_sub(body_bytes);
            // A small message could fit after a larger one was refused, and so overtake it.
            let may_overtake = self.limits.bytes.is_some() && body_bytes < last_bytes;
            if goes_alone || may_overtake {
                self.await_confirms()?;
            }
            self.target.begin_message(&delivery.facts, &delivery.properties);
            while let Some(part) = source.next_body_part()? {
                self.target.send_body(part)?;
            }
            self.confirms.expect(delivery.tag);
            if goes_alone {
                self.await_confirms()?;
            }
            (passed, last_bytes) = (passed + 1, body_bytes);
            if passed == count {
                source.cancel();
            } else if passed % u64::from(BATCH_MAX) == 0 {
                self.settle(source)?;
            }
        }
        Ok(passed)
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
    fn settle(&mut self, source: &mut impl Deliveries) -> Result<()> {
        let confirmed = self.await_confirms();
        confirmed.and(source.ack(self.confirms.take_acks()))
    }
}
