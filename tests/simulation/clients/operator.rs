//! The client that sets the plan up after each start, and at the end drains and removes it.

use std::rc::Rc;

use leveret::message::TableBuf;
use leveret::protocol::amqp091::codec::method::*;

use super::{ClientResult, expect_justified_close, queue_exists};
use crate::channel::{Channel, Mode};
use crate::connection::{ClientError, Connection};
use crate::history::{Outcome, Subscription};
use crate::plan::{DELAYED_EXCHANGE, Kind};
use crate::sim::{SECOND, Sim};

/// Longer than any delay or retry.
pub const QUIET: u64 = 2 * SECOND;

pub async fn declare_queue(sim: &Sim, channel: &mut Channel, queue: usize) -> ClientResult {
    let spec = &sim.plan.queues[queue];
    let (name, arguments) = (spec.name.as_bytes(), spec.declaration(&sim.plan.queues).arguments);
    let (durable, arguments) = (spec.durable, arguments.as_table());
    sim.history.borrow_mut().exists.remove(&queue);
    channel.call(&QueueDeclare { queue: name, durable, arguments, ..Default::default() }).await?;
    sim.history.borrow_mut().exists.insert(queue, true);
    Ok(())
}

/// Checks that durable queues have survived, and no others.
pub async fn check_which_queues_exist(sim: Rc<Sim>) -> ClientResult {
    let (connection, expected) =
        (Connection::to_any_shard(&sim).await?, sim.history.borrow().exists.clone());
    for (queue, existed) in expected {
        let spec = &sim.plan.queues[queue];
        assert_eq!(
            queue_exists(&connection, &spec.name).await?,
            existed && spec.durable,
            "whether {spec:?} exists"
        );
    }
    Ok(())
}

/// What is durable is declared only once, so that traffic shows whether it has survived.
pub async fn set_up(sim: Rc<Sim>) -> ClientResult {
    check_which_queues_exist(sim.clone()).await?;
    let (plan, is_first) = (&sim.plan, !sim.history.borrow().is_declared);
    let mut channel = Channel::connect(&sim).await?;
    for (queue, spec) in plan.queues.iter().enumerate() {
        if !spec.durable || sim.history.borrow().exists.get(&queue) != Some(&true) {
            declare_queue(&sim, &mut channel, queue).await?;
        }
    }
    for spec in plan.exchanges.iter().filter(|_| is_first) {
        let (mut kind, mut arguments) = (spec.kind, TableBuf::default());
        if let Some(alternate) = spec.alternate {
            arguments.push("alternate-exchange", &plan.exchanges[alternate].name[..]);
        }
        if spec.name == DELAYED_EXCHANGE {
            arguments.push("x-delayed-type", std::mem::replace(&mut kind, "x-delayed-message"));
        }
        let (exchange, kind, arguments) =
            (spec.name.as_bytes(), kind.as_bytes(), arguments.as_table());
        channel
            .call(&ExchangeDeclare {
                exchange,
                kind,
                durable: true,
                internal: spec.is_internal,
                arguments,
                ..Default::default()
            })
            .await?;
    }
    for spec in &plan.exchanges {
        let source = spec.name.as_bytes();
        for &(pattern, queue) in
            spec.queues.iter().filter(|it| is_first || !plan.queues[it.1].durable)
        {
            let (key, arguments) = spec.binding(pattern);
            let (queue, routing_key) = (plan.queues[queue].name.as_bytes(), key.as_bytes());
            channel
                .call(&QueueBind {
                    queue,
                    exchange: source,
                    routing_key,
                    arguments: arguments.as_table(),
                    no_wait: false,
                })
                .await?;
        }
        for &(pattern, other) in spec.exchanges.iter().filter(|_| is_first) {
            let (key, arguments) = spec.binding(pattern);
            let (destination, routing_key) =
                (plan.exchanges[other].name.as_bytes(), key.as_bytes());
            channel
                .call(&ExchangeBind {
                    destination,
                    source,
                    routing_key,
                    arguments: arguments.as_table(),
                    no_wait: false,
                })
                .await?;
        }
    }
    sim.history.borrow_mut().is_declared = true;
    sim.history.borrow_mut().is_set_up = true;
    channel.close().await
}

/// Acknowledges all that a queue has or gets, until no queue has delivered anything for a while.
pub async fn drain(sim: Rc<Sim>, queue: usize) -> ClientResult {
    let (spec, connection) = (&sim.plan.queues[queue], Connection::to_any_shard(&sim).await?);
    let drained = async {
        if !queue_exists(&connection, &spec.name).await? {
            return Ok(());
        }
        let mut channel = Channel::open(&connection, Mode::Plain).await?;
        if sim.percent(20) {
            channel.share_prefetch(64, sim.log_uniform(100) as u16).await?;
        }
        let options = Subscription {
            queue: Some(queue),
            prefetch: 64,
            is_only_consumer: true,
            ..Default::default()
        };
        let mut arguments = TableBuf::default();
        if spec.kind == Kind::Stream {
            arguments.push("x-stream-offset", "first");
        }
        channel.consume(&spec.name, options, arguments.as_table()).await?;
        sim.history.borrow_mut().last_delivery_at = sim.now();
        while sim.now() < sim.history.borrow().last_delivery_at + QUIET {
            channel.listen(Some(QUIET / 4), |it| !it.unacked.is_empty()).await?;
            channel.settle_all(Outcome::Ack);
        }
        let left = channel.count(&spec.name).await?;
        assert!(
            left == 0 || spec.kind == Kind::Stream,
            "{spec:?} keeps {left} messages from its consumer"
        );
        channel.close().await
    };
    let outcome = drained.await;
    let mut history = sim.history.borrow_mut();
    match (outcome, history.flipped) {
        (Err(ClientError::ChannelClosed(_, text)), Some((file, _)))
            if text.contains(&format!("{file} is damaged at offset")) =>
        {
            history.damaged.insert(queue);
            Ok(())
        }
        (outcome, _) => outcome,
    }
}

/// Acknowledges what a queue delivers until it goes quiet, beside any other clients.
pub async fn consume_backlog(sim: Rc<Sim>, queue: usize) -> ClientResult {
    let consumed = async {
        let mut channel = Channel::connect(&sim).await?;
        let options = Subscription { queue: Some(queue), prefetch: 64, ..Default::default() };
        channel.consume(&sim.plan.queues[queue].name, options, Default::default()).await?;
        loop {
            channel.listen(Some(QUIET), |it| !it.unacked.is_empty()).await?;
            if channel.unacked.is_empty() {
                return channel.close().await;
            }
            channel.settle_all(Outcome::Ack);
        }
    };
    expect_justified_close(&sim, consumed.await);
    Ok(())
}

/// Deletes the queues that a drain does not empty, and some others.
pub async fn clean_up(sim: Rc<Sim>) -> ClientResult {
    let mut channel = Channel::connect(&sim).await?;
    for (queue, spec) in sim.plan.queues.iter().enumerate() {
        if spec.kind == Kind::Stream || !sim.history.borrow().damaged.is_empty() || sim.percent(20)
        {
            channel
                .call(&QueueDelete { queue: spec.name.as_bytes(), ..Default::default() })
                .await?;
            sim.history.borrow_mut().exists.insert(queue, false);
        }
    }
    channel.close().await
}
