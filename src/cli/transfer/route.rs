//! How a message gets into the one target queue. Clients such as Celery publish a retry to the
//! exchange and the key of the delivery, so those must lead back to the queue.

use anyhow::{Context, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::capacity::QueueLimits;
use super::connection::{CHANNEL, counts};
use super::message::MessageFacts;
use crate::message::Properties;
use crate::message::frame::{self, ContentHeader};
use crate::protocol::amqp091::client::{Connection, unexpected};
use crate::protocol::amqp091::codec::MOVE_EXCHANGE;
use crate::protocol::amqp091::codec::method::*;

pub(super) enum TargetRoute {
    /// leveret puts a message into the chosen queue under any exchange's name.
    Immediate,
    /// RabbitMQ would route a message anew, to other queues too. So one that was not simply sent
    /// to its queue goes through a fanout that lasts as long as the queue, and keeps its key.
    Fanout { queue: Vec<u8>, exchange: String, is_declared: bool },
}

impl TargetRoute {
    /// Fails if the target blocks publishers. Also returns the queue's limits, if it tells them.
    pub(super) fn open(
        target: &mut Connection,
        queue: &[u8],
    ) -> Result<(Self, Option<QueueLimits>)> {
        if target.product().split(' ').next() == Some(env!("CARGO_PKG_NAME")) {
            let (exchange, routing_key) = (MOVE_EXCHANGE, queue);
            let choice = BasicPublish { exchange, routing_key, mandatory: false, immediate: true };
            target.publish(CHANNEL, choice, Properties::default(), b"")?;
            match target.next_method().context("cannot choose the target queue")? {
                Method::BasicReturn(_) => {}
                other => return Err(unexpected(other)),
            }
            let header = ContentHeader::decode(target.next_content(frame::HEADER)?)?;
            let headers = Properties::decode(header.properties)?.headers;
            return Ok((
                Self::Immediate,
                Some(QueueLimits::from_headers(headers.unwrap_or_default())),
            ));
        }
        let exchange = format!("leveret.move.{:016x}", xxh3_64(queue));
        // No queue has that name, and only a connection that has published is told of an alarm.
        let nowhere = BasicPublish { routing_key: exchange.as_bytes(), ..Default::default() };
        target.publish(CHANNEL, nowhere, Properties::default(), b"")?;
        counts(target, queue)?;
        Ok((Self::Fanout { queue: queue.into(), exchange, is_declared: false }, None))
    }

    /// Sends the method that the message's content is to follow.
    pub(super) fn send_publish(
        &mut self,
        target: &mut Connection,
        facts: &MessageFacts,
        properties: &[u8],
    ) {
        let (exchange, routing_key) = (&facts.exchange[..], &facts.routing_key[..]);
        let as_it_came = BasicPublish { exchange, routing_key, mandatory: true, immediate: false };
        let Self::Fanout { queue, exchange: fanout, is_declared } = self else {
            return target.send(CHANNEL, BasicPublish { immediate: true, ..as_it_came });
        };
        let has_no_copies = |it: Properties| it.headers.unwrap_or_default().get("CC").is_none();
        if exchange.is_empty()
            && routing_key == queue
            && Properties::decode(properties).is_ok_and(has_no_copies)
        {
            return target.send(CHANNEL, as_it_came);
        }
        let exchange = fanout.as_bytes();
        if !std::mem::replace(is_declared, true) {
            target.send(
                CHANNEL,
                ExchangeDeclare {
                    exchange,
                    kind: b"fanout",
                    durable: true,
                    auto_delete: true,
                    no_wait: true,
                    ..Default::default()
                },
            );
            target
                .send(CHANNEL, QueueBind { queue, exchange, no_wait: true, ..Default::default() });
        }
        target.send(CHANNEL, BasicPublish { exchange, ..as_it_came });
    }

    /// The exchange that some messages now name instead of their own.
    pub(super) fn substitute_exchange(&self) -> Option<&str> {
        match self {
            Self::Fanout { exchange, is_declared: true, .. } => Some(exchange),
            _ => None,
        }
    }
}
