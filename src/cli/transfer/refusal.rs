//! Keeps repeated tries from using up the delivery limit of a message that the target refuses.
//!
//! AMQP cannot look at a message without taking it, and a quorum queue counts each return. So the
//! facts of a refused message are recorded in a queue at the target. The next try first publishes
//! a blank message with those facts to that queue, and takes nothing unless it is accepted.

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::capacity::QueueLimits;
use super::connection::{CHANNEL, connect};
use super::message::MessageFacts;
use super::target::TargetQueue;
use crate::message::{Properties, TableBuf, frame};
use crate::protocol::amqp091::client::{Address, Connection};
use crate::protocol::amqp091::codec::method::*;

const BLANK: [u8; 4096] = [0; _];

/// Each of its operations has a connection of its own, since a refusal closes the channel.
pub(super) struct RefusalRecord<'a> {
    target: &'a Address,
    /// The queue that holds the record.
    name: String,
}

impl<'a> RefusalRecord<'a> {
    pub(super) fn of(queue: &[u8], target: &'a Address) -> Self {
        Self { target, name: format!("leveret.move.refused.{:016x}", xxh3_64(queue)) }
    }

    pub(super) fn write(&self, facts: &MessageFacts) -> Result<()> {
        let (mut connection, queue) = (connect(self.target)?, self.name.as_bytes());
        // The record is returned to this queue at each try, so it must have no delivery limit.
        let classic = TableBuf::default().with("x-queue-type", "classic");
        let arguments = classic.as_table();
        let declare = QueueDeclare { queue, durable: true, arguments, ..Default::default() };
        connection.call(CHANNEL, declare)?;
        connection.call(CHANNEL, ConfirmSelect { no_wait: false })?;
        let publish = BasicPublish { routing_key: queue, ..Default::default() };
        let persistent =
            Properties { delivery_mode: Some(Properties::PERSISTENT), ..Default::default() };
        connection.publish(CHANNEL, publish, persistent, &serde_json::to_vec(facts)?)?;
        ensure!(matches!(connection.next_method()?, Method::BasicAck(_)), "it was nacked");
        connection.close()
    }

    /// Fails if there is a record, and a target queue with these limits would still refuse its
    /// message. Otherwise the record is removed.
    pub(super) fn check(&self, limits: QueueLimits) -> Result<()> {
        let (mut connection, queue) = (connect(self.target)?, self.name.as_bytes());
        let passive = QueueDeclare { queue, passive: true, ..Default::default() };
        if connection.exists(CHANNEL, passive)? {
            self.publish_blank(&mut connection, limits).with_context(|| {
                format!(
                    "nothing was taken, as the target still refuses the message that stopped the \
                     last try (if that message is gone, delete the target's queue {})",
                    self.name
                )
            })?;
            connection.call(CHANNEL, QueueDelete { queue, ..Default::default() })?;
        }
        connection.close()
    }

    fn publish_blank(&self, connection: &mut Connection, limits: QueueLimits) -> Result<()> {
        let queue = self.name.as_bytes();
        let Method::BasicGetOk(_) = connection.call(CHANNEL, BasicGet { queue, no_ack: false })?
        else {
            return Ok(());
        };
        connection.next_content(frame::HEADER)?;
        let facts: MessageFacts = serde_json::from_slice(connection.next_content(frame::BODY)?)?;
        let mut names = [&facts.exchange, &facts.routing_key].into_iter().chain(&facts.user_id);
        ensure!(names.all(|name| name.len() <= 255), "its record is damaged");
        limits.check_size(facts.body_bytes)?;
        let mut properties = Vec::new();
        Properties { user_id: facts.user_id.as_deref(), ..Default::default() }
            .encode(&mut properties);

        let mut target = TargetQueue::open(connection, queue)?;
        target.begin_message(&facts, &properties);
        for sent_bytes in (0..facts.body_bytes as usize).step_by(BLANK.len()) {
            target.send_body(&BLANK[..BLANK.len().min(facts.body_bytes as usize - sent_bytes)])?;
        }
        // A nack says only that the record's queue is full, which is no verdict on the message.
        target.next_confirm().map(drop)
    }
}
