//! What a seed decides before its run: the limits, the queues with their features, the exchanges,
//! and by a naive router which queues a message is to reach.

use std::collections::BTreeSet;

use fastrand::Rng;
use leveret::amqp::{TableBuf, Value};
use leveret::config::KIB;

use crate::sim::MS;

pub const KEYS: [&str; 4] = ["a", "b", "c", "d"];
pub const DELAYED_EXCHANGE: &str = "late";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Classic,
    Quorum,
    Stream,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// Anybody publishes to it and consumes from it.
    #[default]
    Shared,
    /// It takes the dead letters of one queue.
    Grave { of: usize },
    /// One clerk does everything with it.
    Private,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Overflow {
    #[default]
    DropHead,
    Reject,
    RejectAndDeadLetter,
}

#[derive(Clone, Debug, Default)]
pub struct Queue {
    pub name: String,
    pub role: Role,
    pub kind: Kind,
    pub durable: bool,
    pub max_priority: u8,
    pub ttl_ms: Option<u64>,
    pub max_length: Option<u64>,
    pub max_bytes: Option<u64>,
    pub overflow: Overflow,
    pub single_active: bool,
    pub delivery_limit: Option<u64>,
    pub retry_ms: Option<u64>,
    pub deduplicates: bool,
    pub grave: Option<usize>,
    pub at_least_once: bool,
    /// Whether clients purge it and consume from it without acknowledging.
    pub is_leaky: bool,
}

impl Queue {
    pub fn is_limited(&self) -> bool {
        self.max_length.is_some() || self.max_bytes.is_some()
    }

    pub fn may_refuse(&self) -> bool {
        self.is_limited() && self.overflow != Overflow::DropHead
    }

    /// Whether a message survives a restart here.
    pub fn stores(&self, persistent: bool) -> bool {
        self.durable && persistent || self.kind != Kind::Classic
    }

    /// Messages of one rank keep their order.
    pub fn rank(&self, priority: u8) -> u8 {
        match self.kind {
            Kind::Quorum => u8::from(priority >= 5),
            _ => priority.min(self.max_priority),
        }
    }

    pub fn arguments(&self, plan: &Plan) -> TableBuf {
        let number = |value: Option<u64>| value.map(|it| Value::I64(it as i64));
        let flag = |is_set: bool| is_set.then_some(Value::Bool(true));
        let text = |is_set: bool, text: &'static str| is_set.then_some(Value::from(text));
        let kind = ["classic", "quorum", "stream"][self.kind as usize];
        let overflow = ["", "reject-publish", "reject-publish-dlx"][self.overflow as usize];
        let no_limit = (self.kind == Kind::Quorum).then_some(Value::I64(-1));
        let entries = [
            ("x-queue-type", text(true, kind)),
            ("x-max-priority", number(Some(self.max_priority.into()).filter(|&it| it > 0))),
            ("x-message-ttl", number(self.ttl_ms)),
            ("x-max-length", number(self.max_length)),
            ("x-max-length-bytes", number(self.max_bytes)),
            ("x-overflow", text(!overflow.is_empty(), overflow)),
            ("x-single-active-consumer", flag(self.single_active)),
            ("x-delivery-limit", number(self.delivery_limit).or(no_limit)),
            ("x-delayed-retry-type", text(self.retry_ms.is_some(), "all")),
            ("x-delayed-retry-min", number(self.retry_ms)),
            ("x-message-deduplication", flag(self.deduplicates)),
            ("x-cache-size", number(self.deduplicates.then_some(100_000))),
            ("x-dead-letter-exchange", text(self.grave.is_some(), "")),
            ("x-dead-letter-routing-key", self.grave.map(|it| plan.queues[it].name[..].into())),
            ("x-dead-letter-strategy", text(self.at_least_once, "at-least-once")),
        ];
        let mut table = TableBuf::default();
        table.extend(entries.into_iter().filter_map(|(name, it)| Some((name.as_bytes(), it?))));
        table
    }
}

#[derive(Debug)]
pub struct Exchange {
    pub name: String,
    pub kind: &'static str,
    pub alternate: Option<usize>,
    pub queues: Vec<(&'static str, usize)>,
    pub exchanges: Vec<(&'static str, usize)>,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub shard_memory_bytes: usize,
    pub disk_floor_bytes: u64,
    /// The longest that one thing takes, short of a stall.
    pub jitter: u64,
    /// How many reads and writes of sockets are cut short.
    pub cut_percent: u64,
    pub checks_deadlines: bool,
    pub fills_disk: bool,
    pub flips_bit: bool,
    pub body_bytes_max: u64,
    pub queues: Vec<Queue>,
    pub exchanges: Vec<Exchange>,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Plan {
    pub fn draw(rng: &mut Rng) -> Self {
        let mut plan = Self {
            shard_memory_bytes: pick(rng, &[16, 32, 64, 64, 256, 2048]) * KIB,
            disk_floor_bytes: pick(rng, &[8, 32, 256]) * KIB as u64,
            jitter: pick(rng, &[MS / 10, MS, 10 * MS]),
            cut_percent: pick(rng, &[0, 10, 60]),
            checks_deadlines: rng.u8(..4) == 0,
            fills_disk: rng.u8(..3) == 0,
            flips_bit: rng.u8(..10) == 0,
            body_bytes_max: pick(rng, &[16, 300, 300, 2000, 20_000]),
            ..Self::default()
        };
        let feature_percent = pick(rng, &[0, 15, 40]);
        for _ in 0..rng.usize(1..=4) {
            plan.add_shared_queue(rng, feature_percent);
        }
        for _ in 0..rng.usize(..=2) {
            plan.add_private_queue(rng);
        }
        plan.add_exchanges(rng);
        plan
    }

    pub fn add(&mut self, queue: Queue) -> usize {
        self.queues.push(Queue { name: format!("q{}", self.queues.len()), ..queue });
        self.queues.len() - 1
    }

    fn add_shared_queue(&mut self, rng: &mut Rng, feature_percent: u8) {
        let has = |rng: &mut Rng| rng.u8(..100) < feature_percent;
        let kind = if has(rng) {
            pick(rng, &[Kind::Quorum, Kind::Quorum, Kind::Stream])
        } else {
            Kind::Classic
        };
        let mut queue = Queue {
            kind,
            durable: kind != Kind::Classic || rng.u8(..5) > 0,
            deduplicates: has(rng) && rng.bool(),
            max_bytes: (has(rng) && rng.bool()).then(|| rng.u64(..20_000)),
            ..Queue::default()
        };
        if kind == Kind::Stream {
            self.add(queue);
            return;
        }
        queue.ttl_ms = has(rng).then(|| pick(rng, &[0, 1, 20, 700]));
        queue.max_length = has(rng).then(|| pick(rng, &[0, 1, 10, 100]));
        queue.single_active = has(rng);
        queue.retry_ms = has(rng).then(|| pick(rng, &[1, 30, 300]));
        queue.is_leaky = rng.u8(..6) == 0;
        if kind == Kind::Quorum {
            queue.delivery_limit = rng.bool().then(|| rng.u64(..3));
            queue.overflow = pick(rng, &[Overflow::DropHead, Overflow::Reject]);
        } else {
            queue.max_priority = if has(rng) { rng.u8(1..6) } else { 0 };
            let modes = [Overflow::DropHead, Overflow::Reject, Overflow::RejectAndDeadLetter];
            queue.overflow = pick(rng, &modes);
        }
        if has(rng) || has(rng) {
            queue.at_least_once = kind == Kind::Quorum && queue.overflow == Overflow::Reject;
            // A grave comes before its queue, so that it is declared first.
            queue.grave = Some(self.add(Queue {
                role: Role::Grave { of: self.queues.len() + 1 },
                kind: pick(rng, &[Kind::Classic, Kind::Quorum]),
                durable: true,
                max_length: queue.at_least_once.then(|| rng.u64(5..50)),
                overflow: Overflow::Reject,
                ..Queue::default()
            }));
        }
        self.add(queue);
    }

    fn add_private_queue(&mut self, rng: &mut Rng) {
        let kind = pick(rng, &[Kind::Classic, Kind::Classic, Kind::Quorum]);
        let max_length = (rng.u8(..3) == 0).then(|| rng.u64(1..60));
        let overflow = pick(rng, &[Overflow::DropHead, Overflow::Reject]);
        // Which message is the head when another must go would depend on the disk's timing.
        let drops_head = max_length.is_some() && overflow == Overflow::DropHead;
        let has_priorities = kind == Kind::Classic && !drops_head && rng.bool();
        self.add(Queue {
            role: Role::Private,
            kind,
            durable: kind != Kind::Classic || rng.u8(..8) > 0,
            max_priority: if has_priorities { rng.u8(1..4) } else { 0 },
            max_length,
            overflow,
            ..Queue::default()
        });
    }

    fn add_exchanges(&mut self, rng: &mut Rng) {
        let (count, shared) = (rng.usize(1..=3), self.queues_where(|it| it.role == Role::Shared));
        let binding =
            |rng: &mut Rng, ends: &[usize]| (pick(rng, &["a", "b", "c", "#"]), pick(rng, ends));
        let all: Vec<_> = (0..count).collect();
        for index in 0..count {
            self.exchanges.push(Exchange {
                name: format!("x{index}"),
                kind: pick(rng, &["direct", "fanout", "topic"]),
                alternate: (rng.u8(..3) == 0).then(|| rng.usize(..count)),
                queues: (0..rng.usize(..5)).map(|_| binding(rng, &shared)).collect(),
                exchanges: (0..rng.usize(..3)).map(|_| binding(rng, &all)).collect(),
            });
        }
        // It routes when it releases, which may be before a transient queue is declared again.
        // And damage to its hidden queue shows only in the log.
        let durable = self.queues_where(|it| it.role == Role::Shared && it.durable);
        if !durable.is_empty() && !self.flips_bit && rng.u8(..3) == 0 {
            self.exchanges.push(Exchange {
                name: DELAYED_EXCHANGE.into(),
                kind: "fanout",
                alternate: None,
                queues: (0..rng.usize(1..3)).map(|_| binding(rng, &durable)).collect(),
                exchanges: Vec::new(),
            });
        }
    }

    pub fn queues_where(&self, is_wanted: impl Fn(&Queue) -> bool) -> Vec<usize> {
        (0..self.queues.len()).filter(|&index| is_wanted(&self.queues[index])).collect()
    }

    pub fn route(&self, first: usize, keys: &[&str]) -> BTreeSet<usize> {
        let (mut queues, mut visited, mut unvisited) =
            (BTreeSet::new(), BTreeSet::new(), vec![first]);
        while let Some(index) = unvisited.pop() {
            if !visited.insert(index) {
                continue;
            }
            let exchange = &self.exchanges[index];
            let matching = |bindings: &[(&str, usize)]| -> Vec<usize> {
                let matches = |key| {
                    exchange.kind == "fanout"
                        || keys.contains(&key)
                        || (exchange.kind, key) == ("topic", "#")
                };
                bindings.iter().filter(|it| matches(it.0)).map(|it| it.1).collect()
            };
            let (to_queues, to_exchanges) =
                (matching(&exchange.queues), matching(&exchange.exchanges));
            if to_queues.is_empty() && to_exchanges.is_empty() {
                unvisited.extend(exchange.alternate);
            }
            queues.extend(to_queues);
            unvisited.extend(to_exchanges);
        }
        queues
    }
}
