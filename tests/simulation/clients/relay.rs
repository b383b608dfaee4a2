//! A client that relays messages from one durable queue to another in transactions, until a crash.

use std::cell::Cell;
use std::rc::Rc;

use leveret::protocol::amqp091::codec::method::QueueDeclare;

use super::{ClientResult, publish_outside_plan};
use crate::channel::{Channel, Mode};
use crate::connection::Connection;
use crate::history::{Outcome, Subscription};
use crate::sim::Sim;

pub const MESSAGES: usize = 12;
const SOURCE: &str = "relay-source";
const TARGET: &str = "relay-target";

pub async fn set_up(sim: Rc<Sim>) -> ClientResult {
    let mut channel = Channel::connect(&sim).await?;
    for queue in [SOURCE, TARGET].map(str::as_bytes) {
        channel.call(&QueueDeclare { queue, durable: true, ..Default::default() }).await?;
    }
    (0..MESSAGES).for_each(|_| _ = publish_outside_plan(&sim, &mut channel, SOURCE));
    channel.await_confirms().await
}

/// Counts in `committed` the messages whose commit has been answered.
pub async fn run(sim: Rc<Sim>, committed: Rc<Cell<usize>>) -> ClientResult {
    let connection = Connection::to_any_shard(&sim).await?;
    let mut channel = Channel::open(&connection, Mode::Transactions).await?;
    for count in 1..=MESSAGES {
        channel.get(SOURCE, Subscription::default()).await?.expect("the source has a message");
        publish_outside_plan(&sim, &mut channel, TARGET);
        channel.settle_all(Outcome::Ack);
        if count == MESSAGES || sim.percent(70) {
            channel.commit().await?;
            committed.set(count);
        }
    }
    Ok(())
}

/// An answered commit has lasted whole, and the last may have repeated messages but lost none.
pub async fn inspect(sim: Rc<Sim>, committed: usize) -> ClientResult {
    let mut channel = Channel::connect(&sim).await?;
    let (left, arrived) = (channel.count(SOURCE).await?, channel.count(TARGET).await?);
    let acked = MESSAGES - left;
    assert!(acked >= committed, "a relay has committed {committed} acks, and {acked} have lasted");
    assert!(arrived >= acked, "a relay has taken {acked} messages, and {arrived} have arrived");
    Ok(())
}
