//! A disk with no room left: consumers must be able to free it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

use leveret::base::limits::{KIB, MIB};
use leveret::message::{Table, TableBuf, Value};
use leveret::protocol::amqp091::codec::method::{ExchangeBind, ExchangeDeclare, QueueBind};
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

/// Sources whose messages expire, and the way from them to the one queue that is consumed.
#[derive(Clone, Copy, Debug)]
struct DeadLettering {
    sources: usize,
    exchanges: &'static [Hidden],
    /// Whether the queue at the end does.
    deduplicates: bool,
    /// Of each source.
    count: usize,
    body_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Hidden {
    Delaying,
    Deduplicating,
}

const DEAD: usize = 0;
const TTL_MS: u64 = 5000;
const PLAIN: DeadLettering = DeadLettering {
    sources: 1,
    exchanges: &[],
    deduplicates: false,
    count: 1000,
    body_bytes: 4 * KIB,
};

impl DeadLettering {
    fn plan(self, cores: usize) -> Plan {
        let mut plan = Plan {
            shard_memory_bytes: 8 * MIB / cores,
            disk_floor_bytes: MIB as u64,
            body_bytes_max: self.body_bytes as u64,
            ..plan(0)
        };
        let (role, deduplicates) = (Role::DeadLetter { of: 1 }, self.deduplicates);
        plan.add(Queue { role, durable: true, deduplicates, ..Queue::default() });
        for _ in 0..self.sources {
            // With several, dead letters go through an exchange of the queue's name.
            let dlqs = vec![DEAD; 1 + self.exchanges.len()];
            plan.add(Queue { durable: true, ttl_ms: Some(TTL_MS), dlqs, ..Queue::default() });
        }
        plan
    }

    /// Declares the exchanges, from the last to those of the sources.
    async fn bind(self, sim: Rc<Sim>) -> ClientResult {
        let (mut channel, mut next) = (Channel::connect(&sim).await?, None::<String>);
        let hidden = self.exchanges.iter().enumerate().rev();
        let hidden = hidden.map(|(index, &kind)| (format!("hidden-{index}"), Some(kind)));
        let own = sim.plan.queues[1..].iter().map(|it| (it.name.clone(), None));
        for (name, hidden) in hidden.chain(own) {
            let (kind, arguments) = match (hidden, TableBuf::default()) {
                (None, none) => ("fanout", none),
                (Some(Hidden::Delaying), it) => {
                    ("x-delayed-message", it.with("x-delayed-type", "fanout"))
                }
                (Some(Hidden::Deduplicating), it) => {
                    ("fanout", it.with("x-message-deduplication", Value::Bool(true)))
                }
            };
            let (exchange, kind, arguments) =
                (name.as_bytes(), kind.as_bytes(), arguments.as_table());
            channel
                .call(&ExchangeDeclare {
                    exchange,
                    kind,
                    durable: true,
                    arguments,
                    ..Default::default()
                })
                .await?;
            let queue = sim.plan.queues[DEAD].name.as_bytes();
            match next.as_ref().map(String::as_bytes) {
                Some(destination) => {
                    channel
                        .call(&ExchangeBind { destination, source: exchange, ..Default::default() })
                        .await?
                }
                None => channel.call(&QueueBind { queue, exchange, ..Default::default() }).await?,
            };
            next = hidden.map(|_| name).or(next);
        }
        channel.close().await
    }

    fn has_ids(self) -> bool {
        self.deduplicates || self.exchanges.contains(&Hidden::Deduplicating)
    }

    /// If the messages have ids, every second one is a duplicate.
    async fn publish(self, sim: Rc<Sim>, numbers: Range<usize>) -> ClientResult {
        let mut channel =
            Channel::open(&Connection::to_shard(&sim, 0).await?, Mode::Confirms).await?;
        for number in numbers {
            let queue = 1 + number / self.count;
            let addressing =
                Addressing { key: sim.plan.queues[queue].name.as_bytes(), ..Addressing::default() };
            let message = Message {
                queues: [queue].into(),
                persistent: true,
                padding_bytes: self.body_bytes,
                dedup_id: self.has_ids().then_some(number as u64 / 2),
                delay_ms: self.exchanges.contains(&Hidden::Delaying).then_some(0x11),
                ..Message::default()
            };
            channel.publish(addressing, message);
        }
        channel.await_confirms().await?;
        channel.close().await
    }

    /// Fills the disk as soon as all is confirmed, and consumes nothing but the dead letters.
    fn drains_from_a_full_disk(self) {
        for seed in 0..4 {
            let (cores, count) = (1 + seed as usize % 2, self.sources * self.count);
            let sim = Sim::new(self.plan(cores), fastrand::Rng::with_seed(seed));
            sim.is_fault_free.set(true);
            let machine = &mut Machine::new(sim.clone());
            machine.start(|| cores).expect("an empty folder is sound");
            machine.run_client("operator", operator::set_up(sim.clone()));
            machine.run_client("binder", self.bind(sim.clone()));
            machine.run_client("publisher", self.publish(sim.clone(), 0..count - 1));
            machine.run_for(2 * SECOND);
            // If the last message is a large one, it fits into the journal, but not into a segment too.
            fill_disk(machine, (MIB + MIB / 2).max(self.body_bytes + MIB / 2) as u64);
            machine.run_for(SECOND);
            machine.run_client("publisher", self.publish(sim.clone(), count - 1..count));
            if seed >= 2 {
                machine.disk.lose_reserve();
            }
            fill_disk(machine, 0);
            machine.run_for(2 * TTL_MS * MS);
            machine.run_client("drain", operator::drain(sim.clone(), DEAD));
            let count = count / if self.has_ids() { 2 } else { 1 };
            assert_eq!(sim.history.borrow().deliveries.len(), count, "seed {seed} of {self:?}");
            machine.eventually(|machine| {
                let bytes = stored_bytes(machine);
                (bytes > MIB / 4).then(|| format!("seed {seed} of {self:?} keeps {bytes} bytes"))
            });
        }
    }
}

#[test]
fn backlog_that_leaves_by_dead_lettering_drains_from_a_full_disk() {
    PLAIN.drains_from_a_full_disk();
}

#[test]
fn dead_letters_for_a_queue_that_deduplicates_drain_from_a_full_disk() {
    DeadLettering { deduplicates: true, ..PLAIN }.drains_from_a_full_disk();
}

#[test]
fn dead_letters_for_exchanges_that_delay_or_deduplicate_drain_from_a_full_disk() {
    use Hidden::*;
    for exchanges in [&[Delaying][..], &[Deduplicating], &[Deduplicating, Delaying, Deduplicating]]
    {
        DeadLettering { sources: 5, count: 200, exchanges, ..PLAIN }.drains_from_a_full_disk();
    }
}

#[test]
fn large_dead_letter_that_is_in_no_segment_drains_from_a_full_disk_with_those_before_it() {
    for count in [1, 4] {
        DeadLettering { count, body_bytes: 2 * MIB, ..PLAIN }.drains_from_a_full_disk();
    }
}
