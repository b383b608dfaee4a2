//! The queue that messages are put into.

use anyhow::{Result, bail};

use super::capacity::QueueLimits;
use super::confirms::Confirm;
use super::connection::{self, CHANNEL};
use super::definitions::SourceKind;
use super::interrupts::Interrupts;
use super::message::MessageFacts;
use super::route::TargetRoute;
use super::source::SourceQueue;
use super::stream_prefix::StreamPrefix;
use crate::protocol::amqp091::client::{Address, Connection, unexpected};
use crate::protocol::amqp091::codec::method::*;

pub(super) struct TargetQueue<'a> {
    connection: &'a mut Connection,
    address: &'a Address,
    queue: &'a [u8],
    /// Whether it had neither messages nor consumers when it was opened.
    was_unused: bool,
    route: TargetRoute,
    limits: Option<QueueLimits>,
}

impl<'a> TargetQueue<'a> {
    /// Fails if the queue is missing, or if the broker blocks publishers.
    pub(super) fn open(
        connection: &'a mut Connection,
        address: &'a Address,
        queue: &'a [u8],
    ) -> Result<Self> {
        let found = connection::counts(connection, queue)?;
        let (route, limits) = TargetRoute::open(connection, queue)?;
        connection.call(CHANNEL, ConfirmSelect { no_wait: false })?;
        let was_unused = found.ready == 0 && found.consumers == 0;
        Ok(Self { connection, address, queue, was_unused, route, limits })
    }

    /// Opens the queue again on a new connection.
    pub(super) fn reconnect(&mut self, interrupts: &Interrupts) -> Result<()> {
        *self.connection = connection::connect(self.address)?;
        interrupts.put_off(self.connection)?;
        let TargetQueue { route, limits, .. } =
            TargetQueue::open(self.connection, self.address, self.queue)?;
        (self.limits, self.was_unused) = (limits, false);
        self.route = route;
        Ok(())
    }

    pub(super) fn was_unused(&self) -> bool {
        self.was_unused
    }

    /// Whether [`Self::ready`] is right for a stream. RabbitMQ's count is late, or 0.
    pub(super) fn counts_streams(&self) -> bool {
        matches!(self.route, TargetRoute::Immediate)
    }

    /// Reads all that a stream has.
    pub(super) fn read_stream(&mut self) -> Result<StreamPrefix> {
        let mut stream = SourceQueue::new(self.connection, self.queue, SourceKind::Stream);
        stream.consume_stream()?;
        StreamPrefix::read(&mut stream, u64::MAX)
    }

    /// The queue's limits, if the broker tells them.
    pub(super) fn limits(&self) -> Option<QueueLimits> {
        self.limits
    }

    pub(super) fn ready(&mut self) -> Result<u64> {
        Ok(connection::counts(self.connection, self.queue)?.ready)
    }

    pub(super) fn substitute_exchange(&self) -> Option<&str> {
        self.route.substitute_exchange()
    }

    /// Sends all of a message but its body, which `send_body` must send next.
    pub(super) fn begin_message(&mut self, facts: &MessageFacts, properties: &[u8]) {
        self.route.send_publish(self.connection, facts, properties);
        self.connection.send_header(CHANNEL, facts.body_bytes as usize, properties);
    }

    pub(super) fn send_body(&mut self, part: &[u8]) -> Result<()> {
        self.connection.send_body(CHANNEL, part)
    }

    pub(super) fn next_confirm(&mut self) -> Result<Confirm> {
        match self.connection.next_method()? {
            Method::BasicAck(BasicAck { delivery_tag: number, multiple }) => {
                Ok(Confirm { number, multiple, is_ack: true })
            }
            Method::BasicNack(BasicNack { delivery_tag: number, multiple, .. }) => {
                Ok(Confirm { number, multiple, is_ack: false })
            }
            Method::BasicReturn(_) => bail!("the target queue is gone"),
            other => Err(unexpected(other)),
        }
    }
}
