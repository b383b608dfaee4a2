//! How a message gets into the one target queue. Clients such as Celery publish a retry to the
//! exchange and the key of the delivery, so those must lead back to the queue.

use anyhow::{Context, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::link::Link;
use super::room::Limits;
use crate::amqp::frame::ContentHeader;
use crate::amqp::method::*;
use crate::amqp::{MOVE_EXCHANGE, Properties};
use crate::load::session::unexpected;

/// Where a message was published.
pub(super) struct Origin {
    pub exchange: Vec<u8>,
    pub key: Vec<u8>,
}

pub(super) enum Route {
    /// leveret puts a message into the chosen queue under any exchange's name.
    Direct,
    /// RabbitMQ would route a message anew, to other queues too. So one that was not simply sent
    /// to its queue goes through a fanout that lasts as long as the queue, and keeps its key.
    Fanout { queue: Vec<u8>, exchange: String, is_declared: bool },
}

impl Route {
    /// Also finds whether the target blocks publishers, and its limits if it tells them.
    pub(super) fn open(target: &mut Link, queue: &[u8]) -> Result<(Self, Option<Limits>)> {
        if target.is_leveret {
            let (exchange, routing_key) = (MOVE_EXCHANGE, queue);
            target.publish_empty(BasicPublish {
                exchange,
                routing_key,
                mandatory: false,
                immediate: true,
            });
            match target.method().context("cannot choose the target queue")? {
                Method::BasicReturn(_) => {}
                other => return Err(unexpected(other)),
            }
            let header = ContentHeader::decode(target.frame()?.payload)?;
            let headers = Properties::decode(header.properties)?.headers;
            return Ok((Self::Direct, Some(Limits::told(headers.unwrap_or_default()))));
        }
        let exchange = format!("leveret.move.{:016x}", xxh3_64(queue));
        // No queue has that name, and only a connection that has published is told of an alarm.
        target
            .publish_empty(BasicPublish { routing_key: exchange.as_bytes(), ..Default::default() });
        target.counts(queue)?;
        Ok((Self::Fanout { queue: queue.into(), exchange, is_declared: false }, None))
    }

    /// Sends the method that the message's content is to follow.
    pub(super) fn publish(&mut self, target: &mut Link, from: &Origin, properties: &[u8]) {
        let (exchange, routing_key) = (&from.exchange[..], &from.key[..]);
        let as_it_came = BasicPublish { exchange, routing_key, mandatory: true, immediate: false };
        let Self::Fanout { queue, exchange: fanout, is_declared } = self else {
            return target.send(BasicPublish { immediate: true, ..as_it_came });
        };
        let has_no_copies = |it: Properties| it.headers.unwrap_or_default().get("CC").is_none();
        if exchange.is_empty()
            && routing_key == queue
            && Properties::decode(properties).is_ok_and(has_no_copies)
        {
            return target.send(as_it_came);
        }
        let exchange = fanout.as_bytes();
        if !std::mem::replace(is_declared, true) {
            target.send(ExchangeDeclare {
                exchange,
                kind: b"fanout",
                durable: true,
                auto_delete: true,
                no_wait: true,
                ..Default::default()
            });
            target.send(QueueBind { queue, exchange, no_wait: true, ..Default::default() });
        }
        target.send(BasicPublish { exchange, ..as_it_came });
    }

    /// The exchange that some messages now name instead of their own.
    pub(super) fn substitute(&self) -> Option<&str> {
        match self {
            Self::Fanout { exchange, is_declared: true, .. } => Some(exchange),
            _ => None,
        }
    }
}
