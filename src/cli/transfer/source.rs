//! The queue that messages are taken from.

use std::time::Duration;

use anyhow::{Context, Result};

use super::connection::{self, CHANNEL, QueueCounts};
use super::message::{Deliveries, MessageFacts, SourceDelivery};
use super::pipeline::BATCH_MAX;
use crate::message::frame::{self, ContentHeader};
use crate::message::{Properties, Table, TableBuf};
use crate::protocol::amqp091::client::{Connection, unexpected};
use crate::protocol::amqp091::codec::method::*;

/// A source that is silent for this long has nothing more to deliver.
const IDLE: Duration = Duration::from_secs(2);
const CONSUMER_TAG: &[u8] = b"move";

pub(super) struct SourceQueue<'a> {
    connection: &'a mut Connection,
    queue: &'a [u8],
    /// Whether there is a consumer for which no cancel has been sent.
    is_consuming: bool,
    /// What is still to be read of the last delivery's body.
    unread_body_bytes: u64,
}

impl<'a> SourceQueue<'a> {
    pub(super) fn new(connection: &'a mut Connection, queue: &'a [u8]) -> Self {
        Self { connection, queue, is_consuming: false, unread_body_bytes: 0 }
    }

    pub(super) fn counts(&mut self) -> Result<QueueCounts> {
        connection::counts(self.connection, self.queue)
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
        let tag = deliver.delivery_tag;
        let (exchange, routing_key) = (deliver.exchange.into(), deliver.routing_key.into());
        let ContentHeader { body_bytes, properties, .. } =
            ContentHeader::decode(self.connection.next_content(frame::HEADER)?)?;
        // Whether odd properties are acceptable is for the target to say.
        let user_id = Properties::decode(properties).ok().and_then(|it| it.user_id).map(Vec::from);
        self.unread_body_bytes = body_bytes;
        let facts = MessageFacts { exchange, routing_key, user_id, body_bytes };
        Ok(Some(SourceDelivery { tag, facts, properties: properties.into() }))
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
