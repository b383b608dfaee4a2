//! Moving a queue's messages to another broker. One is acknowledged only once it is confirmed there.

mod link;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use self::link::{BUFFER_BYTES, CHANNEL, Link};
use super::Address;
use super::session::unexpected;
use crate::message::TableBuf;
use crate::message::frame::{self, ContentHeader, Frame};
use crate::protocol::amqp091::codec::method::*;

/// Messages that are confirmed and acknowledged together. An interruption repeats at most these.
const BATCH: u16 = 500;
/// A source that is silent for this long has nothing more to give.
const IDLE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum QueueNature {
    Plain,
    /// It is copied, as reading removes nothing.
    Stream,
    /// It would vanish with all that it holds if its consumer were cut off.
    AutoDelete,
}

pub struct Transfer {
    source: Link,
    target: Link,
    /// A fanout that only this queue is bound to. The default exchange would replace the routing
    /// key, and send copies to the queues in a `CC` header.
    exchange: String,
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
            exchange: format!("leveret.move.{:016x}", fastrand::u64(..)),
            batch: Vec::new(),
            published: 0,
            moved: 0,
        })
    }

    /// Moves until the queue is empty. After a failure, all that is not `moved` is still there.
    pub fn run(&mut self, queue: &[u8], nature: QueueNature) -> Result<()> {
        let outcome = self.move_all(queue, nature);
        let delete = ExchangeDelete { exchange: self.exchange.as_bytes(), ..Default::default() };
        // A goodbye makes sure that the acks before it have been read.
        let closed = self.source.close();
        let cleaned = self.target.reopen().and_then(|()| {
            self.target.call(delete)?;
            self.target.close()
        });
        outcome.and(closed).and(cleaned)
    }

    fn move_all(&mut self, queue: &[u8], nature: QueueNature) -> Result<()> {
        let (mut waiting, consumers) = self.source.counts(queue)?;
        if nature == QueueNature::Stream {
            let (there, _) = self.target.counts(queue)?;
            ensure!(there == 0, "the target stream is not empty, so a copy could repeat messages");
        } else {
            ensure!(consumers == 0, "it has consumers, which may hold messages; stop them first");
            if waiting == 0 {
                return Ok(());
            }
            ensure!(nature == QueueNature::Plain, "consuming an auto-delete queue would delete it");
        }
        self.prepare(queue)?;
        if nature == QueueNature::Stream {
            self.consume(queue, TableBuf::default().with("x-stream-offset", "first"), u64::MAX)?;
            ensure!(self.moved >= waiting, "it has {waiting} messages, but sent no more");
            return Ok(());
        }
        while waiting > 0 {
            let before = (self.moved, waiting);
            self.consume(queue, TableBuf::default(), waiting)?;
            (waiting, _) = self.source.counts(queue)?;
            ensure!((self.moved, waiting) != before, "it has {waiting} messages, but sends none");
        }
        Ok(())
    }

    fn prepare(&mut self, queue: &[u8]) -> Result<()> {
        let exchange = self.exchange.as_bytes();
        self.target.call(ExchangeDeclare { exchange, kind: b"fanout", ..Default::default() })?;
        let probe = ExchangeDeclare { exchange, passive: true, ..Default::default() };
        ensure!(self.source.call(probe).is_err(), "the source and the target are the same queue");
        self.source.reopen()?;
        self.source.call(BasicQos { prefetch_count: 2 * BATCH, ..Default::default() })?;
        self.target.call(QueueBind { queue, exchange, ..Default::default() })?;
        self.target.call(ConfirmSelect { no_wait: false }).map(drop)
    }

    /// Takes about `expected` messages, or all that come.
    fn consume(&mut self, queue: &[u8], arguments: TableBuf, expected: u64) -> Result<()> {
        let (consumer_tag, arguments) = (&b"move"[..], arguments.as_table());
        self.source.call(BasicConsume { queue, consumer_tag, arguments, ..Default::default() })?;
        let (mut taken, mut is_cancelled) = (0, false);
        loop {
            if !is_cancelled && (taken == expected || !self.source.speaks_within(IDLE)?) {
                self.source.send(BasicCancel { consumer_tag, no_wait: false });
                is_cancelled = true;
            }
            match self.source.method()? {
                Method::BasicDeliver(BasicDeliver { delivery_tag, routing_key, .. }) => {
                    let exchange = self.exchange.as_bytes();
                    self.target.send(BasicPublish {
                        exchange,
                        routing_key,
                        mandatory: true,
                        immediate: false,
                    });
                    self.batch.push(delivery_tag);
                }
                Method::BasicCancelOk(_) => return self.settle(),
                other => return Err(unexpected(other)),
            }
            self.pass_content()?;
            taken += 1;
            if self.batch.len() == usize::from(BATCH) {
                self.settle()?;
            }
        }
    }

    /// The properties are not decoded, and a body is never held whole.
    fn pass_content(&mut self) -> Result<()> {
        let header = self.source.frame()?;
        ensure!(header.kind == frame::HEADER, "the source broke off a message");
        let mut left_bytes = ContentHeader::decode(header.payload)?.body_bytes;
        frame::write(&mut self.target.out, frame::HEADER, CHANNEL, |out| {
            out.extend_from_slice(header.payload)
        });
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
        let (mut taken, mut first_refused) = (Vec::new(), u64::MAX);
        while !open.is_empty() {
            let (last, multiple, is_taken) = match self.target.method()? {
                Method::BasicAck(ack) => (ack.delivery_tag, ack.multiple, true),
                Method::BasicNack(nack) => (nack.delivery_tag, nack.multiple, false),
                Method::BasicReturn(_) => bail!("the target queue is gone"),
                other => return Err(unexpected(other)),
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
        ensure!(self.moved == self.published, "the target queue refuses messages; is it full?");
        self.source.flush()
    }
}
