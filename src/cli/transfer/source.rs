//! The queue that messages are taken from.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::connection::{self, CHANNEL, QueueCounts};
use super::definitions::SourceKind;
use super::message::{Deliveries, MessageFacts, SourceDelivery};
use super::pipeline::BATCH_MAX;
use crate::message::frame::{self, ContentHeader};
use crate::message::{Properties, Table, TableBuf};
use crate::protocol::amqp091::client::{Connection, unexpected};
use crate::protocol::amqp091::codec::method::*;

/// A source that is silent for this long has nothing more to deliver.
const IDLE: Duration = Duration::from_secs(2);
const CONSUMER_TAG: &[u8] = b"move";
pub(super) const HAS_CONSUMERS: &str = "it has consumers, which may hold messages; stop them first";

pub(super) struct SourceQueue<'a> {
    connection: &'a mut Connection,
    queue: &'a [u8],
    kind: SourceKind,
    /// Whether there is a consumer for which no cancel has been sent.
    is_consuming: bool,
    /// What is still to be read of the last delivery's body.
    unread_body_bytes: u64,
}

/// The headers that a queue sets as it delivers, over any that the publisher gave.
fn added_headers(kind: SourceKind, is_redelivered: bool) -> &'static [&'static [u8]] {
    match kind {
        // The second is RabbitMQ 4.3's.
        SourceKind::Quorum if is_redelivered => &[b"x-delivery-count", b"x-acquired-count"],
        SourceKind::Stream => &[b"x-stream-offset"],
        _ => &[],
    }
}

/// The encoded properties without these headers, if they have any of them.
fn without_headers(properties: Properties, names: &[&[u8]]) -> Option<Vec<u8>> {
    let headers =
        properties.headers.filter(|it| names.iter().any(|name| it.get(name).is_some()))?;
    let (mut kept, mut encoded) = (TableBuf::default(), Vec::new());
    kept.extend(headers.iter().filter(|(name, _)| !names.contains(name)));
    let headers = Some(kept.as_table()).filter(|it| !it.is_empty());
    Properties { headers, ..properties }.encode(&mut encoded);
    Some(encoded)
}

impl<'a> SourceQueue<'a> {
    pub(super) fn new(connection: &'a mut Connection, queue: &'a [u8], kind: SourceKind) -> Self {
        Self { connection, queue, kind, is_consuming: false, unread_body_bytes: 0 }
    }

    pub(super) fn counts(&mut self) -> Result<QueueCounts> {
        connection::counts(self.connection, self.queue)
    }

    /// Fails if another client has begun to consume. RabbitMQ's quorum queues count the move's own
    /// consumer until they have applied its last ack.
    pub(super) fn check_unused(&mut self) -> Result<()> {
        let began = Instant::now();
        while self.counts()?.consumers > 0 {
            ensure!(began.elapsed() < IDLE, HAS_CONSUMERS);
            std::thread::sleep(IDLE / 100);
        }
        Ok(())
    }

    pub(super) fn consume(&mut self, prefetch_count: u16, arguments: Table) -> Result<()> {
        let (queue, consumer_tag) = (self.queue, CONSUMER_TAG);
        self.connection.call(CHANNEL, BasicQos { prefetch_count, ..Default::default() })?;
        let consume = BasicConsume { queue, consumer_tag, arguments, ..Default::default() };
        self.connection.call(CHANNEL, consume)?;
        self.is_consuming = true;
        Ok(())
    }

    /// Consumes a stream from its first message.
    pub(super) fn consume_stream(&mut self) -> Result<()> {
        let from_start = TableBuf::default().with("x-stream-offset", "first");
        self.consume(2 * BATCH_MAX, from_start.as_table())
    }
}

impl Deliveries for SourceQueue<'_> {
    fn cancel(&mut self) {
        if std::mem::take(&mut self.is_consuming) {
            let cancel = BasicCancel { consumer_tag: CONSUMER_TAG, no_wait: false };
            self.connection.send(CHANNEL, cancel);
        }
    }

    /// Returns `None` once the consumer is cancelled, which it also is when the queue falls silent.
    fn next_delivery(&mut self) -> Result<Option<SourceDelivery>> {
        assert_eq!(self.unread_body_bytes, 0, "the last body has been read");
        if self.is_consuming && !self.connection.has_input_within(IDLE)? {
            self.cancel();
        }
        let deliver = match self.connection.next_method()? {
            Method::BasicDeliver(it) => it,
            Method::BasicCancelOk(_) => return Ok(None),
            other => return Err(unexpected(other)),
        };
        let (tag, is_redelivered) = (deliver.delivery_tag, deliver.redelivered);
        let (exchange, routing_key) = (deliver.exchange.into(), deliver.routing_key.into());
        let ContentHeader { body_bytes, properties, .. } =
            ContentHeader::decode(self.connection.next_content(frame::HEADER)?)?;
        // Whether odd properties are acceptable is for the target to say.
        let decoded = Properties::decode(properties).unwrap_or_default();
        let user_id = decoded.user_id.map(Vec::from);
        let properties = without_headers(decoded, added_headers(self.kind, is_redelivered))
            .unwrap_or_else(|| properties.into());
        self.unread_body_bytes = body_bytes;
        let facts = MessageFacts { exchange, routing_key, user_id, body_bytes };
        Ok(Some(SourceDelivery { tag, is_redelivered, facts, properties }))
    }

    fn next_body_part(&mut self) -> Result<Option<&[u8]>> {
        if self.unread_body_bytes == 0 {
            return Ok(None);
        }
        let part = self.connection.next_content(frame::BODY)?;
        let rest = self.unread_body_bytes.checked_sub(part.len() as u64);
        self.unread_body_bytes = rest.context("a body is longer than its header says")?;
        Ok(Some(part))
    }

    fn ack(&mut self, acks: Vec<BasicAck>) -> Result<()> {
        acks.into_iter().for_each(|ack| self.connection.send(CHANNEL, ack));
        self.connection.flush()
    }
}
