//! Thousands of small queues on a disk with no room left: consumers must be able to free it.

use std::collections::BTreeSet;
use std::rc::Rc;

use leveret::base::limits::{KIB, MIB};
use leveret::message::Table;
use leveret::store::FileKind;

use crate::channel::{Addressing, Channel, Mode};
use crate::clients::{ClientResult, operator};
use crate::connection::Connection;
use crate::faults::fill_disk;
use crate::history::{Exit, Message, Outcome, Subscription};
use crate::machine::Machine;
use crate::plan::{Exchange, Plan, Queue};
use crate::sim::{SECOND, Sim};

const QUEUES: usize = 2000;
const BROADCASTS: usize = 3;
const BODY_BYTES: usize = KIB;

fn plan() -> Plan {
    let mut plan = Plan {
        shard_memory_bytes: 16 * MIB,
        disk_floor_bytes: 4 * MIB as u64,
        jitter: 1,
        ..Plan::default()
    };
    let queues = (0..QUEUES).map(|_| ("#", plan.add(Queue { durable: true, ..Queue::default() })));
    let queues = queues.collect();
    plan.exchanges.push(Exchange {
        name: "all".into(),
        kind: "fanout",
        is_internal: false,
        alternate: None,
        queues,
        exchanges: Vec::new(),
    });
    plan
}

/// Sends the broadcasts, and one message to each queue alone.
async fn publish(sim: Rc<Sim>) -> ClientResult {
    let message = |queues: BTreeSet<usize>| Message {
        queues,
        persistent: true,
        padding_bytes: BODY_BYTES,
        ..Message::default()
    };
    let mut channel = Channel::open(&Connection::to_shard(&sim, 0).await?, Mode::Confirms).await?;
    for _ in 0..BROADCASTS {
        let addressing = Addressing { exchange: "all", ..Addressing::default() };
        channel.publish(addressing, message((0..QUEUES).collect()));
        channel.await_confirms().await?;
    }
    for (queue, spec) in sim.plan.queues.iter().enumerate() {
        let addressing = Addressing { key: spec.name.as_bytes(), ..Addressing::default() };
        channel.publish(addressing, message([queue].into()));
    }
    channel.await_confirms().await?;
    channel.close().await
}

async fn consume(sim: Rc<Sim>) -> ClientResult {
    let mut channel = Channel::connect(&sim).await?;
    for (queue, spec) in sim.plan.queues.iter().enumerate() {
        let subscription = Subscription { queue: Some(queue), ..Subscription::default() };
        channel.consume(&spec.name, subscription, Table::default()).await?;
        channel.listen(None, |it| it.unacked.len() > BROADCASTS).await?;
        channel.settle_all(Outcome::Ack);
    }
    channel.close().await
}

fn stored_bytes(machine: &Machine) -> usize {
    [FileKind::Journal, FileKind::Segment].map(|it| machine.disk.bytes_of(it) as usize).iter().sum()
}

#[test]
fn full_disk_with_thousands_of_small_queues_drains_after_a_crash_and_a_change_of_cores() {
    let sim = Sim::new(plan(), fastrand::Rng::with_seed(0));
    sim.is_fault_free.set(true);
    let machine = &mut Machine::new(sim.clone());
    machine.start(|| 2).expect("an empty folder is sound");
    machine.run_client("operator", operator::set_up(sim.clone()));
    machine.run_client("publisher", publish(sim.clone()));
    machine.run_for(3 * SECOND);
    let bytes = stored_bytes(machine);
    assert!(bytes < 2 * QUEUES * BODY_BYTES, "the broadcasts are not shared: {bytes} bytes");

    machine.end(Exit::Crash);
    fill_disk(machine, 0);
    machine.start(|| 3).expect("a start needs no room");
    machine.run_client("consumer", consume(sim.clone()));
    machine.eventually(|machine| {
        let bytes = stored_bytes(machine);
        (bytes > QUEUES * BODY_BYTES / 4).then(|| format!("an empty broker keeps {bytes} bytes"))
    });
}
