//! What clients do. Each is a task that speaks AMQP through a [`Channel`].

pub mod admin;
mod copies;
mod endings;
mod lifetimes;
pub mod model;
pub mod operator;
pub mod races;
pub mod relay;
pub mod traffic;
mod vhosts;

use std::rc::Rc;

use leveret::message::Table;
use leveret::protocol::amqp091::codec::method::ExchangeDeclare;

use crate::channel::{Addressing, Channel, Mode};
use crate::connection::{ClientError, Connection};
use crate::history::Message;
use crate::sim::Sim;

pub type ClientResult = Result<(), ClientError>;

/// Fails if the broker has closed a channel for any reason but those that faults can bring about.
pub fn expect_justified_close(sim: &Sim, outcome: ClientResult) {
    if let Err(ClientError::ChannelClosed(code, text)) = outcome {
        let has_cause = text.contains("partial tx completion")
            || text.contains("timed out")
            || text.contains("is unavailable") && sim.plan.may_be_unavailable();
        assert!(has_cause, "a channel was closed with {code}: {text}");
    }
}

/// Gives `None` if the broker has closed the channel with `code`, as the caller allows it to.
pub fn unless_closed<T>(
    code: u16,
    outcome: Result<T, ClientError>,
) -> Result<Option<T>, ClientError> {
    match outcome {
        Err(ClientError::ChannelClosed(refused, _)) if refused == code => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub async fn queue_exists(connection: &Rc<Connection>, name: &str) -> Result<bool, ClientError> {
    let mut channel = Channel::open(connection, Mode::Plain).await?;
    match unless_closed(404, channel.count(name).await)? {
        Some(_) => channel.close().await.map(|()| true),
        None => Ok(false),
    }
}

/// Publishes a persistent message to a queue that the checker does not follow.
fn publish_outside_plan(sim: &Sim, channel: &mut Channel, queue: &str) -> usize {
    let message = Message {
        is_outside_plan: true,
        persistent: true,
        mandatory: true,
        padding_bytes: sim.log_uniform(sim.plan.body_bytes_max) as usize,
        ..Default::default()
    };
    channel.publish(Addressing { key: queue.as_bytes(), ..Default::default() }, message)
}

/// The declare of an exchange that goes with its last binding.
fn auto_delete_exchange<'a>(
    exchange: &'a [u8],
    kind: &'a [u8],
    arguments: Table<'a>,
) -> ExchangeDeclare<'a> {
    ExchangeDeclare { exchange, kind, auto_delete: true, arguments, ..Default::default() }
}
