//! A queue of the plan, and the arguments that declare it.

use leveret::message::{TableBuf, Value};
pub use leveret::topology::Overflow;

/// The arguments that a queue with `has_policy` gets from its policy instead.
const POLICY_ARGUMENTS: [&str; 7] = [
    "x-message-ttl",
    "x-max-length",
    "x-max-length-bytes",
    "x-delivery-limit",
    "x-delayed-retry-type",
    "x-delayed-retry-min",
    "x-consumer-timeout",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Classic,
    Quorum,
    Stream,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// Any client publishes to the queue and consumes from it.
    #[default]
    Shared,
    /// The dead-letter queue of the queue with index `of`.
    DeadLetter { of: usize },
    /// Only one client uses the queue, and checks it against a model.
    Private,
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
    pub retry_type: &'static str,
    pub consumer_timeout_ms: Option<u64>,
    /// Whether a stream keeps its messages only for a second.
    pub has_max_age: bool,
    pub deduplicates: bool,
    /// Its dead-letter queues. With several, dead letters go through an exchange of the queue's
    /// name.
    pub dlqs: Vec<usize>,
    pub at_least_once: bool,
    /// Whether its dead-letter queue is redriven to it now and then.
    pub is_redriven: bool,
    /// Whether its limits come from a policy, which comes and goes.
    pub has_policy: bool,
    /// Whether clients purge it and consume from it without acknowledging.
    pub is_lossy: bool,
    /// In a cluster, a durable queue is one or the other.
    pub is_replicated: bool,
    pub has_one_copy: bool,
}

/// A queue's settings, divided between its own arguments and the definition of its policy.
pub struct Declaration {
    pub arguments: TableBuf,
    pub policy: TableBuf,
}

impl Queue {
    pub fn is_limited(&self) -> bool {
        self.max_length.is_some() || self.max_bytes.is_some() || self.has_max_age
    }

    pub fn may_refuse(&self) -> bool {
        self.is_limited() && self.overflow != Overflow::DropHead
    }

    /// Whether a message survives a restart here.
    pub fn stores(&self, persistent: bool) -> bool {
        self.durable && persistent || self.kind != Kind::Classic || self.is_replicated
    }

    /// Messages of one rank keep their order.
    pub fn rank(&self, priority: u8) -> u8 {
        match self.kind {
            Kind::Quorum => u8::from(priority >= 5),
            _ => priority.min(self.max_priority),
        }
    }

    /// How long a message waits at least after it has come back.
    pub fn retry_ms(&self, is_failure: bool) -> Option<u64> {
        let other_type = if is_failure { "returned" } else { "failed" };
        self.retry_ms.filter(|_| self.retry_type != other_type && !self.has_policy)
    }

    pub fn declaration(&self, queues: &[Self]) -> Declaration {
        let number = |value: Option<u64>| value.map(|it| Value::I64(it as i64));
        let flag = |is_set: bool| is_set.then_some(Value::Bool(true));
        let text = |is_set: bool, text: &'static str| is_set.then_some(Value::from(text));
        let kind = ["classic", "quorum", "stream"][self.kind as usize];
        let overflow = ["", "reject-publish", "reject-publish-dlx"][self.overflow as usize];
        let (exchange, key) = match self.dlqs[..] {
            [] => (None, None),
            [dlq] => (Some(""), Some(&queues[dlq].name[..])),
            _ => (Some(&self.name[..]), None),
        };
        let entries = [
            ("x-queue-type", text(true, kind)),
            ("x-max-priority", number(Some(self.max_priority.into()).filter(|&it| it > 0))),
            ("x-message-ttl", number(self.ttl_ms)),
            ("x-max-length", number(self.max_length)),
            ("x-max-length-bytes", number(self.max_bytes)),
            ("x-overflow", text(!overflow.is_empty(), overflow)),
            ("x-single-active-consumer", flag(self.single_active)),
            ("x-delivery-limit", number(self.delivery_limit)),
            ("x-delayed-retry-type", text(self.retry_ms.is_some(), self.retry_type)),
            ("x-delayed-retry-min", number(self.retry_ms)),
            ("x-consumer-timeout", number(self.consumer_timeout_ms)),
            ("x-quorum-initial-group-size", number(self.has_one_copy.then_some(1))),
            ("x-max-age", text(self.has_max_age, "1s")),
            ("x-message-deduplication", flag(self.deduplicates)),
            ("x-cache-size", number(self.deduplicates.then_some(100_000))),
            ("x-dead-letter-exchange", exchange.map(Value::from)),
            ("x-dead-letter-routing-key", key.map(Value::from)),
            ("x-dead-letter-strategy", text(self.at_least_once, "at-least-once")),
        ];
        let (mut arguments, mut policy) = (TableBuf::default(), TableBuf::default());
        for (name, value) in entries.into_iter().filter_map(|(name, it)| Some((name, it?))) {
            match self.has_policy && POLICY_ARGUMENTS.contains(&name) {
                true => policy.push(&name[2..], value),
                false => arguments.push(name, value),
            }
        }
        if self.kind == Kind::Quorum && arguments.as_table().get("x-delivery-limit").is_none() {
            arguments.push("x-delivery-limit", Value::I64(-1));
        }
        Declaration { arguments, policy }
    }
}
