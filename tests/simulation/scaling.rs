//! What a message costs must not depend on how many shards there are.

use leveret::base::limits::MIB;
use leveret::message::Table;

use crate::channel::{Addressing, Channel, Mode};
use crate::clients::operator;
use crate::connection::Connection;
use crate::history::{Message, Outcome, Subscription};
use crate::machine::Machine;
use crate::plan::{Plan, Queue};
use crate::sim::Sim;

const MESSAGES: usize = 200;

/// The commands between shards for messages that cross to their queue and back, one at a time.
fn commands(shards: usize) -> usize {
    let mut plan = Plan {
        shard_memory_bytes: 64 * MIB,
        disk_floor_bytes: MIB as u64,
        jitter: 1,
        ..Plan::default()
    };
    let queue = plan.add(Queue { durable: true, ..Queue::default() });
    let sim = Sim::new(plan, fastrand::Rng::with_seed(0));
    sim.is_fault_free.set(true);
    sim.forbids_connection_loss.set(true);
    let mut machine = Machine::new(sim.clone());
    machine.start(|| shards).expect("an empty folder is sound");
    machine.run_client("operator", operator::set_up(sim.clone()));
    let before = machine.process().commands();
    machine.run_client("client", async move {
        let name = &sim.plan.queues[queue].name;
        let mut channel =
            Channel::open(&Connection::to_shard(&sim, 0).await?, Mode::Confirms).await?;
        channel.consume(name, Subscription::default(), Table::default()).await?;
        for _ in 0..MESSAGES {
            let message =
                Message { queues: [queue].into(), persistent: true, ..Message::default() };
            channel.publish(Addressing { key: name.as_bytes(), ..Addressing::default() }, message);
            channel.await_confirms().await?;
            channel.listen(None, |it| !it.unacked.is_empty()).await?;
            channel.settle_all(Outcome::Ack);
        }
        channel.close().await
    });
    machine.process().commands() - before
}

#[test]
fn commands_for_a_message_do_not_grow_from_2_to_64_shards() {
    let (few, many) = (commands(2), commands(64));
    assert!(few >= MESSAGES, "the messages never left their shard");
    assert!(many <= few, "{many} commands with 64 shards, and {few} with 2");
}
