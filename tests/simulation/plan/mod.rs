//! What a seed decides before its run: the limits, the queues with their features, and the
//! exchanges.

mod exchange;
mod queue;

use fastrand::Rng;
use leveret::base::limits::KIB;

pub use self::exchange::{DELAYED_EXCHANGE, Exchange, KEYS, headers_of, route};
pub use self::queue::{Kind, Overflow, Queue, Role};
use crate::sim::MS;

/// What happens to a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weather {
    /// Links break and come back, and threads stall briefly. Clients notice nothing.
    Calm,
    /// This node is killed, stopped, paused, cut off and wiped. The others' clients see only pauses.
    OneVictim(usize),
    /// That happens to any nodes at any time, and links fail between pairs.
    Storm,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// `None` is a single broker.
    pub weather: Option<Weather>,
    pub nodes: usize,
    pub copies: usize,
    pub shard_memory_bytes: usize,
    pub disk_floor_bytes: u64,
    /// The longest latency of an event, short of a stall.
    pub jitter: u64,
    /// How many reads and writes of sockets are cut short.
    pub cut_percent: u64,
    pub checks_deadlines: bool,
    pub moves_connections: bool,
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
            moves_connections: rng.bool(),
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
        // Only one queue gets a policy, as a policy's pattern is slow to compile.
        if let Some(queue) = plan
            .queues
            .iter_mut()
            .find(|it| it.role == Role::Shared && (it.is_limited() || it.ttl_ms.is_some()))
        {
            queue.has_policy = rng.u8(..3) == 0;
        }
        let listeners = if rng.u8(..6) == 0 { rng.usize(3..=48) } else { 0 };
        let listeners = (0..listeners)
            .map(|_| plan.add(Queue { durable: rng.u8(..8) > 0, ..Queue::default() }))
            .collect();
        plan.add_exchanges(rng, listeners);
        plan
    }

    pub fn draw_for_cluster(rng: &mut Rng) -> Self {
        let nodes = pick(rng, &[2, 3, 3, 3, 3, 3, 4, 5, 5, 7]);
        let victim =
            if nodes > 2 { Weather::OneVictim(rng.usize(..nodes)) } else { Weather::Storm };
        let weather = pick(rng, &[Weather::Calm, victim, victim, Weather::Storm, Weather::Storm]);
        let copies = if nodes >= 5 { pick(rng, &[3, 5]) } else { 3 };
        let mut plan =
            Self { weather: Some(weather), nodes, copies, flips_bit: false, ..Self::draw(rng) };
        plan.fills_disk &= weather == Weather::Storm;
        plan.shard_memory_bytes = plan.shard_memory_bytes.max(64 * KIB);
        for queue in &mut plan.queues {
            // A transient queue goes with its node, which only the races expect.
            queue.durable |= weather != Weather::Calm;
            queue.has_one_copy =
                queue.kind == Kind::Quorum && weather != victim && rng.u8(..4) == 0;
            queue.is_replicated = queue.durable && !queue.has_one_copy;
            (queue.has_policy, queue.is_redriven) =
                (queue.has_policy && weather == Weather::Calm, false);
        }
        plan
    }

    /// Whether a queue may be without a leader for so long that it refuses.
    pub fn may_be_unavailable(&self) -> bool {
        self.weather == Some(Weather::Storm)
    }

    /// Whether a queue's leader may end with dead letters and delayed messages on their way.
    pub fn has_failovers(&self) -> bool {
        self.weather.is_some()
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
            self.add(Queue { has_max_age: rng.u8(..5) == 0, ..queue });
            return;
        }
        queue.ttl_ms = has(rng).then(|| pick(rng, &[0, 1, 20, 700, 1_800_000]));
        queue.max_length = has(rng).then(|| pick(rng, &[0, 1, 10, 100]));
        queue.single_active = has(rng);
        queue.retry_ms = has(rng).then(|| pick(rng, &[1, 30, 300]));
        queue.retry_type = pick(rng, &["all", "all", "failed", "returned"]);
        queue.consumer_timeout_ms = (has(rng) && rng.bool()).then(|| pick(rng, &[50, 600]));
        queue.is_lossy = rng.u8(..6) == 0;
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
            let count = if rng.u8(..3) < 1 + u8::from(queue.at_least_once) { 2 } else { 1 };
            let role = Role::DeadLetter { of: self.queues.len() + count };
            // Dead-letter queues come before their source queue, so that they are declared first.
            for _ in 0..count {
                queue.dlqs.push(self.add(Queue {
                    role,
                    kind: pick(rng, &[Kind::Classic, Kind::Quorum]),
                    durable: true,
                    max_length: queue.at_least_once.then(|| rng.u64(5..50)),
                    overflow: Overflow::Reject,
                    ..Queue::default()
                }));
            }
            queue.is_redriven = count == 1 && rng.u8(..3) == 0;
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
        let role = Role::DeadLetter { of: self.queues.len() + 1 };
        let dlq = rng.bool().then(|| self.add(Queue { role, durable: true, ..Queue::default() }));
        // Dead letters that are kept would count against the limit.
        let may_keep = kind == Kind::Quorum && overflow == Overflow::Reject && max_length.is_none();
        self.add(Queue {
            role: Role::Private,
            // The model has a requeued message keep its place, which it does under any limit.
            delivery_limit: (kind == Kind::Quorum).then_some(1_000_000),
            at_least_once: may_keep && dlq.is_some(),
            dlqs: Vec::from_iter(dlq),
            kind,
            durable: kind != Kind::Classic || rng.u8(..8) > 0,
            max_priority: if has_priorities { rng.u8(1..4) } else { 0 },
            max_length,
            overflow,
            ..Queue::default()
        });
    }

    /// The first exchange gets a binding to each of `listeners`, which makes for a wide fanout.
    fn add_exchanges(&mut self, rng: &mut Rng, listeners: Vec<usize>) {
        let (count, shared) = (rng.usize(1..=3), self.queues_where(|it| it.role == Role::Shared));
        let binding =
            |rng: &mut Rng, ends: &[usize]| (pick(rng, &exchange::PATTERNS), pick(rng, ends));
        let all: Vec<_> = (0..count).collect();
        for index in 0..count {
            self.exchanges.push(Exchange {
                name: format!("x{index}"),
                kind: pick(rng, &["direct", "fanout", "topic", "headers", "x-consistent-hash"]),
                is_internal: false,
                alternate: (rng.u8(..3) == 0).then(|| rng.usize(..count)),
                queues: (0..rng.usize(..5)).map(|_| binding(rng, &shared)).collect(),
                exchanges: (0..rng.usize(..3)).map(|_| binding(rng, &all)).collect(),
            });
        }
        if !listeners.is_empty() {
            let first = &mut self.exchanges[0];
            first.kind = pick(rng, &["fanout", "fanout", "topic"]);
            first.queues.extend(listeners.into_iter().map(|queue| binding(rng, &[queue])));
        }
        // The delayed exchange is bound only to durable queues, as it routes a message on release,
        // which may be before a transient queue is declared again. It keeps what a queue refuses,
        // so each message must fit an empty queue. It is left out when a bit is flipped, since
        // damage to its hidden queue shows only in the log.
        let is_too_small = |it: &Queue| {
            it.max_length == Some(0)
                || it.max_bytes.is_some_and(|max| max < self.body_bytes_max + 4)
        };
        let durable = self.queues_where(|it| {
            it.role == Role::Shared && it.durable && !(it.may_refuse() && is_too_small(it))
        });
        if !durable.is_empty() && !self.flips_bit && rng.u8(..3) == 0 {
            self.exchanges.push(Exchange {
                name: DELAYED_EXCHANGE.into(),
                kind: "fanout",
                is_internal: false,
                alternate: None,
                queues: (0..rng.usize(1..3)).map(|_| binding(rng, &durable)).collect(),
                exchanges: Vec::new(),
            });
        }
        for queue in self.queues.iter().filter(|it| it.dlqs.len() > 1) {
            self.exchanges.push(Exchange {
                name: queue.name.clone(),
                kind: "fanout",
                is_internal: true,
                alternate: None,
                queues: queue.dlqs.iter().map(|&dlq| ("#", dlq)).collect(),
                exchanges: Vec::new(),
            });
        }
    }

    pub fn queues_where(&self, is_wanted: impl Fn(&Queue) -> bool) -> Vec<usize> {
        (0..self.queues.len()).filter(|&index| is_wanted(&self.queues[index])).collect()
    }
}
