//! A disk with no room left: consumers must be able to free it.

use std::collections::BTreeSet;
use std::rc::Rc;

use leveret::base::limits::{KIB, MIB};
use leveret::message::Table;
use leveret::store::FileKind;

use crate::channel::{Addressing, Channel, Mode};
use crate::checker::{self, Run};
use crate::clients::{ClientResult, operator};
use crate::connection::Connection;
use crate::faults::fill_disk;
use crate::history::{Exit, Message, Outcome, Subscription};
use crate::machine::Machine;
use crate::plan::{Exchange, Plan, Queue, Role};
use crate::sim::{MS, SECOND, Sim};

const QUEUES: usize = 2000;
const FLOODS: u64 = 12;
const BROADCASTS: usize = 3;
const BODY_BYTES: usize = KIB;

fn plan(queues: usize) -> Plan {
    let mut plan = Plan {
        shard_memory_bytes: 16 * MIB,
        disk_floor_bytes: 4 * MIB as u64,
        jitter: 1,
        ..Plan::default()
    };
    let queues = (0..queues).map(|_| ("#", plan.add(Queue { durable: true, ..Queue::default() })));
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
    let sim = Sim::new(plan(QUEUES), fastrand::Rng::with_seed(0));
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

/// Publishes to all queues and to each alone, until the connection is gone.
async fn flood(sim: Rc<Sim>) -> ClientResult {
    let mut channel = Channel::open(&Connection::to_shard(&sim, 0).await?, Mode::Confirms).await?;
    loop {
        for _ in 0..sim.number(1..=40) {
            let queue = sim.index(0..sim.plan.queues.len());
            let (addressing, queues) = match sim.percent(10) {
                true => (
                    Addressing { exchange: "all", ..Addressing::default() },
                    (0..sim.plan.queues.len()).collect(),
                ),
                false => (
                    Addressing {
                        key: sim.plan.queues[queue].name.as_bytes(),
                        ..Addressing::default()
                    },
                    [queue].into(),
                ),
            };
            let padding_bytes = sim.index(0..8 * KIB);
            channel.publish(
                addressing,
                Message { queues, persistent: true, padding_bytes, ..Message::default() },
            );
        }
        channel.await_confirms().await?;
    }
}

/// Another program takes the whole disk during a flood, and in some runs the reserve is gone too.
#[test]
fn tiny_disk_that_fills_during_a_flood_is_freed_by_consumers_alone() {
    for seed in 0..FLOODS {
        let mut rng = fastrand::Rng::with_seed(seed);
        let plan = Plan {
            shard_memory_bytes: (512 * KIB) << rng.u8(0..3),
            disk_floor_bytes: MIB as u64,
            ..plan(rng.usize(1..60))
        };
        let sim = Sim::new(plan, rng);
        sim.is_fault_free.set(true);
        let machine = &mut Machine::new(sim.clone());
        machine.start(|| sim.index(1..4)).expect("an empty folder is sound");
        machine.run_client("operator", operator::set_up(sim.clone()));
        machine.spawn("flood", flood(sim.clone()));
        while machine.disk.bytes_of(FileKind::Segment) < 4 * MIB as u64 {
            machine.run_for(MS / 4);
        }
        if sim.percent(50) {
            machine.disk.lose_reserve();
        }
        fill_disk(machine, 0);
        machine.run_for(SECOND);
        machine.end(Exit::Crash);
        machine.start(|| sim.index(1..4)).expect("a start needs no room");
        (0..sim.plan.queues.len())
            .for_each(|queue| machine.spawn("drain", operator::drain(sim.clone(), queue)));
        machine.finish_tasks();
        checker::check_nothing_is_lost(
            &Run::new(&sim.plan, &sim.history.borrow()),
            sim.timestamp(),
        );
        machine.eventually(|machine| {
            let bytes = stored_bytes(machine);
            (bytes > MIB / 4).then(|| format!("seed {seed}: a drained broker keeps {bytes} bytes"))
        });
    }
}

/// Publishes to the last queue until it has this many messages.
async fn fill_last_queue(sim: Rc<Sim>, count: usize) -> ClientResult {
    let queue = sim.plan.queues.len() - 1;
    let mut channel = Channel::open(&Connection::to_shard(&sim, 0).await?, Mode::Confirms).await?;
    for _ in 0..count {
        let addressing =
            Addressing { key: sim.plan.queues[queue].name.as_bytes(), ..Addressing::default() };
        let message = Message {
            queues: [queue].into(),
            persistent: true,
            padding_bytes: 4 * KIB,
            ..Message::default()
        };
        channel.publish(addressing, message);
    }
    channel.await_confirms().await?;
    channel.close().await
}

#[test]
fn backlog_that_leaves_by_dead_lettering_drains_from_a_full_disk() {
    const TTL_MS: u64 = 5000;
    for seed in 0..4 {
        let mut plan =
            Plan { shard_memory_bytes: 8 * MIB, disk_floor_bytes: MIB as u64, ..plan(0) };
        let dead =
            plan.add(Queue { role: Role::DeadLetter { of: 1 }, durable: true, ..Queue::default() });
        plan.add(Queue {
            durable: true,
            ttl_ms: Some(TTL_MS),
            dlqs: vec![dead],
            ..Queue::default()
        });
        let sim = Sim::new(plan, fastrand::Rng::with_seed(seed));
        sim.is_fault_free.set(true);
        let machine = &mut Machine::new(sim.clone());
        machine.start(|| 1 + seed as usize % 2).expect("an empty folder is sound");
        machine.run_client("operator", operator::set_up(sim.clone()));
        machine.run_client("publisher", fill_last_queue(sim.clone(), 1000));
        if seed >= 2 {
            machine.disk.lose_reserve();
        }
        fill_disk(machine, 0);
        machine.run_for(2 * TTL_MS * MS);
        machine.run_client("drain", operator::drain(sim.clone(), dead));
        assert_eq!(sim.history.borrow().deliveries.len(), 1000, "seed {seed}");
        machine.eventually(|machine| {
            let bytes = stored_bytes(machine);
            (bytes > MIB / 4).then(|| format!("seed {seed}: a drained broker keeps {bytes} bytes"))
        });
    }
}
