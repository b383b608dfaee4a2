//! Policies: settings that an operator gives to queues and exchanges by their names.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::arguments::{self, EXCHANGE_ARGUMENTS, QUEUE_ARGUMENTS};
use super::{Pattern, QueueKind};
use crate::base::ids::Name;
use crate::base::limits::DURATION_MAX_MS;
use crate::message::{Table, TableBuf, Value};

/// The policy keys that are limits. The lowest of argument, policy and operator policy holds.
const LIMITS: &[&str] =
    &["expires", "message-ttl", "max-length", "max-length-bytes", "delivery-limit"];
/// For these an operator policy beats a policy, and an argument beats both.
const CHOICES: &[&str] = &[
    "alternate-exchange",
    "dead-letter-exchange",
    "dead-letter-routing-key",
    "dead-letter-strategy",
    "overflow",
    "max-age",
    "stream-max-segment-size-bytes",
    "consumer-timeout",
    "delayed-retry-type",
    "delayed-retry-min",
    "delayed-retry-max",
];
/// As in RabbitMQ, a policy beats the argument for these keys on these types of queue.
const OVERRIDES: &[(QueueKind, &str)] = &[
    (QueueKind::Quorum, "x-overflow"),
    (QueueKind::Stream, "x-max-age"),
    (QueueKind::Stream, "x-max-length-bytes"),
];
/// These keys tune RabbitMQ's storage or placement, and change nothing that a client sees.
const TUNING: &[&str] = &[
    "queue-mode",
    "queue-version",
    "queue-leader-locator",
    "queue-master-locator",
    "max-in-memory-length",
    "max-in-memory-bytes",
    "target-group-size",
    "initial-cluster-size",
    "stream-filter-size-bytes",
];
/// How the keys begin that ask for mirroring, federation or sharding.
const UNSUPPORTED: &[&str] = &["ha-", "federation-upstream", "shards-per-node", "routing-key"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApplyTo {
    #[default]
    All,
    Exchanges,
    Queues,
    ClassicQueues,
    QuorumQueues,
    Streams,
}

impl ApplyTo {
    pub fn name(self) -> &'static str {
        match self {
            Self::All => "all",
            Self::Exchanges => "exchanges",
            Self::Queues => "queues",
            Self::ClassicQueues => "classic_queues",
            Self::QuorumQueues => "quorum_queues",
            Self::Streams => "streams",
        }
    }

    /// `None` is an exchange.
    pub(super) fn covers(self, kind: Option<QueueKind>) -> bool {
        match self {
            Self::All => true,
            Self::Exchanges => kind.is_none(),
            Self::Queues => kind.is_some(),
            Self::ClassicQueues => kind == Some(QueueKind::Classic),
            Self::QuorumQueues => kind == Some(QueueKind::Quorum),
            Self::Streams => kind == Some(QueueKind::Stream),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PolicyDef {
    pub vhost: Name,
    pub name: Name,
    pub is_operator: bool,
    pub pattern: Pattern,
    pub apply_to: ApplyTo,
    pub priority: i64,
    pub definition: TableBuf,
}

impl PolicyDef {
    /// Returns the keys that RabbitMQ has and leveret cannot honour.
    pub fn check(&self) -> Result<Vec<String>, String> {
        let mut unsupported = Vec::new();
        if self.definition.as_table().is_empty() {
            return Err("the definition is empty".into());
        }
        for (key, value) in self.definition.as_table().iter() {
            let key = &*String::from_utf8_lossy(key);
            if UNSUPPORTED.iter().any(|start| key.starts_with(start)) {
                unsupported.push(key.into());
            } else if LIMITS.contains(&key) || CHOICES.contains(&key) {
                if self.is_operator && !LIMITS.contains(&key) && key != "overflow" {
                    return Err(format!("'{key}' cannot be set by an operator policy"));
                }
                let known = [QUEUE_ARGUMENTS, EXCHANGE_ARGUMENTS].into_iter();
                let argument = known.filter_map(|it| arguments::for_key(it, key.as_bytes())).next();
                // RabbitMQ bounds only the arguments. The queue's settings cut such a time.
                let is_long = matches!(key, "expires" | "message-ttl")
                    && value.as_integer().is_some_and(|ms| ms > DURATION_MAX_MS.cast_signed());
                let argument = argument.expect("each key has its argument");
                let outcome = if is_long { Ok(()) } else { argument.check(value) };
                outcome.map_err(|fault| format!("{value} is not a valid '{key}': {fault}"))?;
            } else if key == "replicas" {
                if value.as_integer().is_none_or(|count| count < 1) {
                    return Err(format!("{value} is not a valid 'replicas': it must be 1 or more"));
                }
            } else if !TUNING.contains(&key) {
                return Err(format!("'{key}' is not a recognised policy setting"));
            }
        }
        Ok(unsupported)
    }
}

/// The policy and the operator policy that apply to one queue or exchange.
#[derive(Clone, Debug, Default)]
pub struct Policies {
    pub policy: Option<Arc<PolicyDef>>,
    pub operator: Option<Arc<PolicyDef>>,
}

impl PartialEq for Policies {
    fn eq(&self, other: &Self) -> bool {
        let addresses =
            |it: &Self| [&it.policy, &it.operator].map(|it| it.as_ref().map(Arc::as_ptr));
        addresses(self) == addresses(other)
    }
}

/// Sets `name` in a table, unless it is a limit and the table has a lower one. A negative limit
/// is none.
fn overlay(table: &mut TableBuf, name: &[u8], value: Value) {
    let key = name.strip_prefix(b"x-").unwrap_or(name);
    let size = |value: Value| value.as_integer().map(i64::cast_unsigned);
    let is_limit = LIMITS.iter().any(|it| it.as_bytes() == key);
    if !(is_limit && table.as_table().get(name).is_some_and(|old| size(old) < size(value))) {
        let mut others = TableBuf::default();
        others.extend(table.as_table().iter().filter(|(other, _)| *other != name));
        *table = others.with(name, value);
    }
}

impl Policies {
    /// The two policies merged into one definition.
    pub fn definition(&self) -> TableBuf {
        let mut merged = TableBuf::default();
        for policy in self.policy.iter().chain(&self.operator) {
            policy
                .definition
                .as_table()
                .iter()
                .for_each(|(key, value)| overlay(&mut merged, key, value));
        }
        merged
    }

    /// The arguments with which a queue would behave as it does under these policies.
    pub(super) fn arguments(&self, kind: QueueKind, declared: Table) -> TableBuf {
        self.merge(kind, declared, OVERRIDES)
    }

    /// A policy beats the argument only for `overrides`.
    pub(super) fn merge(
        &self,
        kind: QueueKind,
        declared: Table,
        overrides: &[(QueueKind, &str)],
    ) -> TableBuf {
        let mut merged = TableBuf::default();
        for (key, value) in self.definition().as_table().iter() {
            if let Some(argument) =
                arguments::for_key(QUEUE_ARGUMENTS, key).filter(|it| it.suits(kind))
            {
                merged.push(argument.name, value);
            }
        }
        if merged.as_table().is_empty() {
            return declared.into();
        }
        for (name, value) in
            QUEUE_ARGUMENTS.iter().filter_map(|it| Some((it.name, declared.get(it.name)?)))
        {
            if !(overrides.contains(&(kind, name)) && merged.as_table().get(name).is_some()) {
                overlay(&mut merged, name.as_bytes(), value);
            }
        }
        merged
    }
}
