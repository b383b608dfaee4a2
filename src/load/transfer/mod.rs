//! Moving a queue's messages to another broker. One is acknowledged only once it is confirmed there.

mod link;
mod room;
mod route;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use self::link::{BUFFER_BYTES, CHANNEL, Link};
pub use self::room::Limits;
use self::room::Room;
use self::route::{Origin, Route};
use super::Address;
use super::session::unexpected;
use crate::amqp::TableBuf;
use crate::amqp::frame::{self, ContentHeader, Frame};
use crate::amqp::method::*;

/// Messages that are confirmed and acknowledged together. An interruption repeats at most these.
const BATCH: u16 = 500;
/// A source that is silent for this long has nothing more to give.
const IDLE: Duration = Duration::from_secs(2);
const CONSUMER_TAG: &[u8] = b"move";

#[derive(Clone, Copy, PartialEq)]
pub enum QueueNature {
    Plain,
    /// It drops a message that has come back too often.
    Quorum,
    /// It is copied, as reading removes nothing.
    Stream,
    /// It would vanish with all that it holds if its consumer were cut off.
    AutoDelete,
}

/// The target's answer to the publish numbered `last`, or to all up to it.
struct Confirm {
    last: u64,
    multiple: bool,
    is_taken: bool,
}

pub struct Transfer {
    source: Link,
    target: Link,
    /// Found once there is something to move.
    route: Option<Route>,
    /// The source's delivery tags of the batch under way.
    batch: Vec<u64>,
    /// How many publishes came before that batch.
    published: u64,
    pub moved: u64,
}

impl Transfer {
    /// `vhost` replaces that of both addresses.
    pub fn open(from: &Address, to: &Address, vhost: Option<&str>) -> Result<Self> {
        Ok(Self {
            source: Link::open(from, vhost)?,
            target: Link::open(to, vhost)?,
            route: None,
            batch: Vec::new(),
            published: 0,
            moved: 0,
        })
    }

    /// Moves until the queue is empty. After a failure, all that is not `moved` is still there.
    /// `defined` stands in for the target's limits if it does not tell them.
    pub fn run(&mut self, queue: &[u8], nature: QueueNature, defined: Limits) -> Result<()> {
        let outcome = self.move_all(queue, nature, defined);
        // A goodbye makes sure that the acks before it have been read.
        let closed = self.source.close();
        // After a failure the target may be blocked, and would not answer one.
        outcome.and(closed).and_then(|()| self.target.close())
    }

    /// The exchange that some moved messages name instead of their own.
    pub fn substitute(&self) -> Option<&str> {
        self.route.as_ref()?.substitute()
    }

    fn move_all(&mut self, queue: &[u8], nature: QueueNature, defined: Limits) -> Result<()> {
        let (mut waiting, consumers) = self.source.counts(queue)?;
        if nature == QueueNature::Stream {
            return self.copy_stream(queue, waiting);
        }
        ensure!(consumers == 0, "it has consumers, which may hold messages; stop them first");
        if waiting == 0 {
            return Ok(());
        }
        ensure!(
            nature != QueueNature::AutoDelete,
            "consuming an auto-delete queue would delete it"
        );
        let limits = self.prepare(queue)?.unwrap_or(defined);
        let mut room = Room::new(limits, nature == QueueNature::Quorum);
        while waiting > 0 {
            let before = (self.moved, waiting);
            let count = room.next_batch(self.target.counts(queue)?.0)?;
            let count = count.min(waiting).min(BATCH.into());
            // Nothing is acknowledged before the cancel, so the source sends no more than these.
            self.subscribe(queue, count as u16, TableBuf::default())?;
            self.take(count, &mut room)?;
            (waiting, _) = self.source.counts(queue)?;
            ensure!((self.moved, waiting) != before, "it has {waiting} messages, but sends none");
        }
        Ok(())
    }

    fn copy_stream(&mut self, queue: &[u8], waiting: u64) -> Result<()> {
        self.prepare(queue)?;
        let (there, _) = self.target.counts(queue)?;
        ensure!(there == 0, "the target stream is not empty, so a copy could repeat messages");
        self.subscribe(queue, 2 * BATCH, TableBuf::default().with("x-stream-offset", "first"))?;
        self.take(u64::MAX, &mut Room::new(Limits::default(), false))?;
        ensure!(self.moved >= waiting, "it has {waiting} messages, but sent no more");
        Ok(())
    }

    /// Finds all that can be found wrong with the target before a message is taken. Returns its
    /// limits if it tells them.
    fn prepare(&mut self, queue: &[u8]) -> Result<Option<Limits>> {
        self.check_apart()?;
        self.target.counts(queue)?;
        let (route, limits) = Route::open(&mut self.target, queue)?;
        self.route = Some(route);
        self.target.call(ConfirmSelect { no_wait: false })?;
        Ok(limits)
    }

    /// Two addresses can lead to one vhost. It then shows at the source what is made at the target.
    fn check_apart(&mut self) -> Result<()> {
        let name = format!("leveret.move.{:016x}", fastrand::u64(..));
        let exchange = name.as_bytes();
        self.target.call(ExchangeDeclare { exchange, kind: b"fanout", ..Default::default() })?;
        let probe = ExchangeDeclare { exchange, passive: true, ..Default::default() };
        let is_seen = self.source.call(probe).is_ok();
        self.target.call(ExchangeDelete { exchange, ..Default::default() })?;
        ensure!(!is_seen, "the source and the target are the same queue");
        self.source.reopen()
    }

    fn subscribe(&mut self, queue: &[u8], prefetch_count: u16, arguments: TableBuf) -> Result<()> {
        let (consumer_tag, arguments) = (CONSUMER_TAG, arguments.as_table());
        self.source.call(BasicQos { prefetch_count, ..Default::default() })?;
        self.source.call(BasicConsume { queue, consumer_tag, arguments, ..Default::default() })?;
        Ok(())
    }

    /// Moves `expected` messages, or all that come, and ends the subscription.
    fn take(&mut self, expected: u64, room: &mut Room) -> Result<()> {
        let cancel = BasicCancel { consumer_tag: CONSUMER_TAG, no_wait: false };
        let (mut taken, mut is_cancelled) = (0, false);
        loop {
            if !is_cancelled && (taken == expected || !self.source.speaks_within(IDLE)?) {
                self.source.send(cancel);
                is_cancelled = true;
            }
            let (origin, delivery_tag, is_redelivered) = match self.source.method()? {
                Method::BasicDeliver(it) => {
                    let origin =
                        Origin { exchange: it.exchange.into(), key: it.routing_key.into() };
                    (origin, it.delivery_tag, it.redelivered)
                }
                Method::BasicCancelOk(_) => return self.settle(),
                other => return Err(unexpected(other)),
            };
            let header = self.source.frame()?;
            ensure!(header.kind == frame::HEADER, "the source broke off a message");
            let ContentHeader { body_bytes, properties, .. } =
                ContentHeader::decode(header.payload)?;
            if let Err(refusal) = room.admit(body_bytes, is_redelivered) {
                if !is_cancelled {
                    self.source.send(cancel);
                }
                return self.settle().and(Err(refusal));
            }
            let route = self.route.as_mut().expect("it is found before the subscription");
            route.publish(&mut self.target, &origin, properties);
            frame::write(&mut self.target.out, frame::HEADER, CHANNEL, |out| {
                out.extend_from_slice(header.payload)
            });
            self.pass_body(body_bytes)?;
            self.batch.push(delivery_tag);
            taken += 1;
            if self.batch.len() == usize::from(BATCH) && taken < expected {
                self.settle()?;
            }
        }
    }

    /// A body is never held whole.
    fn pass_body(&mut self, mut left_bytes: u64) -> Result<()> {
        loop {
            if self.target.out.len() >= BUFFER_BYTES {
                self.target.flush()?;
            }
            if left_bytes == 0 {
                return Ok(());
            }
            let Frame { kind, payload, .. } = self.source.frame()?;
            let rest = left_bytes.checked_sub(payload.len() as u64).filter(|_| kind == frame::BODY);
            left_bytes = rest.context("the source broke off a message")?;
            frame::write_body(&mut self.target.out, CHANNEL, payload, self.target.frame_max);
        }
    }

    /// Awaits the batch's confirms, and acknowledges exactly the messages that the target has.
    fn settle(&mut self) -> Result<()> {
        let mut open: Vec<_> = (self.published + 1..).zip(self.batch.drain(..)).collect();
        self.published += open.len() as u64;
        let (mut taken, mut first_refused, mut outcome) = (Vec::new(), u64::MAX, Ok(()));
        while let Some(&(_, first_open)) = open.first() {
            let Confirm { last, multiple, is_taken } = match self.confirm() {
                Ok(confirm) => confirm,
                Err(error) => {
                    (first_refused, outcome) = (first_refused.min(first_open), Err(error));
                    break;
                }
            };
            let is_meant = |number: u64| number == last || multiple && number < last;
            for (_, delivery_tag) in open.extract_if(.., |(number, _)| is_meant(*number)) {
                match is_taken {
                    true => taken.push(delivery_tag),
                    false => first_refused = first_refused.min(delivery_tag),
                }
            }
        }
        // Of many acks just before a goodbye, RabbitMQ's quorum queues apply only the first few.
        if let Some(&delivery_tag) = taken.iter().filter(|&&tag| tag < first_refused).max() {
            self.source.send(BasicAck { delivery_tag, multiple: true });
        }
        for &delivery_tag in taken.iter().filter(|&&tag| tag > first_refused) {
            self.source.send(BasicAck { delivery_tag, multiple: false });
        }
        self.moved += taken.len() as u64;
        outcome?;
        ensure!(self.moved == self.published, "the target queue refuses messages; is it full?");
        self.source.flush()
    }

    fn confirm(&mut self) -> Result<Confirm> {
        match self.target.method()? {
            Method::BasicAck(BasicAck { delivery_tag: last, multiple }) => {
                Ok(Confirm { last, multiple, is_taken: true })
            }
            Method::BasicNack(BasicNack { delivery_tag: last, multiple, .. }) => {
                Ok(Confirm { last, multiple, is_taken: false })
            }
            Method::BasicReturn(_) => bail!("the target queue is gone"),
            other => Err(unexpected(other)),
        }
    }
}
