//! What the connections to the source and to the target have in common.

use std::time::Duration;

use anyhow::Result;

pub(super) use crate::protocol::amqp091::client::FIRST_CHANNEL as CHANNEL;
use crate::protocol::amqp091::client::{Address, Connection, Options, WhenBlocked, unexpected};
use crate::protocol::amqp091::codec::method::*;

/// A broker that is silent for this long, when it owes a reply, is taken to have failed.
const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn connect(address: &Address) -> Result<Connection> {
    let options = Options {
        product: "leveret move",
        name: "leveret move".into(),
        timeout: TIMEOUT,
        timeout_hint: "",
        error_prefix: Some(address.to_string()),
        spin: Duration::ZERO,
        // Either side may rightly be silent while the other is slow.
        heartbeat_seconds: Some(0),
        frame_max: None,
        channel_max: CHANNEL,
        when_blocked: WhenBlocked::Fail,
    };
    Connection::open(address, options)
}

pub(super) struct QueueCounts {
    pub ready: u64,
    pub consumers: u32,
}

pub(super) fn counts(connection: &mut Connection, queue: &[u8]) -> Result<QueueCounts> {
    match connection.call(CHANNEL, QueueDeclare { queue, passive: true, ..Default::default() })? {
        Method::QueueDeclareOk(it) => {
            Ok(QueueCounts { ready: it.message_count.into(), consumers: it.consumer_count })
        }
        other => Err(unexpected(other)),
    }
}
