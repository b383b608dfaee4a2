//! A queue's arguments as types.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, LazyLock};

use super::QueueKind;
use super::arguments::age_ms;
use crate::base::ids::Name;
use crate::base::limits::DURATION_MAX_MS;
use crate::message::{Table, Value};

/// RabbitMQ's default for a quorum queue.
const DELIVERY_LIMIT: u32 = 20;
/// LavinMQ's default.
const CACHE_SIZE: u64 = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Overflow {
    #[default]
    DropHead,
    Reject,
    RejectAndDeadLetter,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLettering {
    pub exchange: Name,
    /// Replaces the message's own keys.
    pub routing_key: Option<Name>,
    /// Whether a dead letter is kept until some queue takes it.
    pub at_least_once: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryWhen {
    Always,
    /// After `basic.reject`, or the loss of the consumer.
    Failed,
    /// After `basic.nack` or `basic.recover`.
    Returned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    pub when: RetryWhen,
    pub min_ms: u64,
    pub max_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Deduplication {
    pub header: Name,
    pub cache_size: u64,
    pub ttl_ms: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueSettings {
    pub expires_ms: Option<u64>,
    pub message_ttl_ms: Option<u64>,
    pub max_length: Option<u64>,
    pub max_length_bytes: Option<u64>,
    pub overflow: Overflow,
    pub max_priority: u8,
    pub single_active_consumer: bool,
    pub consumer_timeout_ms: Option<u64>,
    /// How often a message may be requeued before it is dead-lettered or dropped.
    pub delivery_limit: Option<u32>,
    pub max_age_ms: Option<u64>,
    pub dead_lettering: Option<DeadLettering>,
    pub retry: Option<Retry>,
    pub deduplication: Option<Deduplication>,
}

/// Settings take more memory than the rest of a definition, so all queues that have the defaults of
/// their type share one copy.
#[derive(Clone, Debug)]
pub struct SharedSettings(Arc<QueueSettings>);

static DEFAULTS: LazyLock<[Arc<QueueSettings>; 2]> = LazyLock::new(|| {
    [QueueKind::Classic, QueueKind::Quorum]
        .map(|kind| QueueSettings::new(kind, Table::default()).into())
});

impl SharedSettings {
    /// The memory that is not shared.
    pub(super) fn own_bytes(&self) -> usize {
        let is_shared = DEFAULTS.iter().any(|it| Arc::ptr_eq(it, &self.0));
        if is_shared { 0 } else { size_of::<QueueSettings>().next_power_of_two() }
    }
}

impl Default for SharedSettings {
    fn default() -> Self {
        QueueSettings::default().into()
    }
}

impl From<QueueSettings> for SharedSettings {
    fn from(settings: QueueSettings) -> Self {
        Self(
            DEFAULTS
                .iter()
                .find(|it| ***it == settings)
                .cloned()
                .unwrap_or_else(|| settings.into()),
        )
    }
}

impl Deref for SharedSettings {
    type Target = QueueSettings;

    #[inline]
    fn deref(&self) -> &QueueSettings {
        &self.0
    }
}

impl DerefMut for SharedSettings {
    fn deref_mut(&mut self) -> &mut QueueSettings {
        Arc::make_mut(&mut self.0)
    }
}

/// Arguments that have passed their rules.
#[derive(Clone, Copy)]
struct Checked<'a>(Table<'a>);

impl<'a> Checked<'a> {
    fn number(self, name: &str) -> Option<u64> {
        self.0.get(name)?.as_integer()?.try_into().ok()
    }

    /// A policy may ask for more than an argument can.
    fn duration_ms(self, name: &str) -> Option<u64> {
        self.number(name).map(|ms| ms.min(DURATION_MAX_MS))
    }

    fn text(self, name: &str) -> Option<&'a [u8]> {
        self.0.get(name)?.as_string()
    }

    fn flag(self, name: &str) -> bool {
        self.0.get(name) == Some(Value::Bool(true))
    }
}

impl Deduplication {
    pub(super) fn of(arguments: Table) -> Option<Self> {
        let given = Checked(arguments);
        given.flag("x-message-deduplication").then(|| Self {
            header: given
                .text("x-deduplication-header")
                .unwrap_or(b"x-deduplication-header")
                .into(),
            cache_size: given.number("x-cache-size").unwrap_or(CACHE_SIZE),
            ttl_ms: given.number("x-cache-ttl"),
        })
    }
}

impl Retry {
    fn of(given: Checked) -> Option<Self> {
        let when = match given.text("x-delayed-retry-type")? {
            b"all" => RetryWhen::Always,
            b"failed" => RetryWhen::Failed,
            b"returned" => RetryWhen::Returned,
            _ => return None,
        };
        let min_ms = given.number("x-delayed-retry-min")?;
        Some(Self { when, min_ms, max_ms: given.number("x-delayed-retry-max").unwrap_or(min_ms) })
    }
}

impl QueueSettings {
    /// A hidden queue has its exchange's arguments, of which only deduplication concerns it.
    pub(super) fn of_hidden_queue(arguments: Table) -> Self {
        Self { deduplication: Deduplication::of(arguments), ..Self::default() }
    }

    /// `arguments` have been checked, and include what policies set.
    pub(super) fn new(kind: QueueKind, arguments: Table) -> Self {
        let given = Checked(arguments);
        let is_quorum = kind == QueueKind::Quorum;
        let overflow = match given.text("x-overflow") {
            Some(b"reject-publish") => Overflow::Reject,
            Some(b"reject-publish-dlx") => Overflow::RejectAndDeadLetter,
            _ => Overflow::DropHead,
        };
        let delivery_limit = match given.0.get("x-delivery-limit").and_then(Value::as_integer) {
            Some(limit) => u32::try_from(limit).ok(),
            None => is_quorum.then_some(DELIVERY_LIMIT),
        };
        Self {
            expires_ms: given.duration_ms("x-expires"),
            message_ttl_ms: given.duration_ms("x-message-ttl"),
            max_length: given.number("x-max-length"),
            max_length_bytes: given.number("x-max-length-bytes"),
            overflow,
            max_priority: given.number("x-max-priority").unwrap_or(0) as u8,
            single_active_consumer: given.flag("x-single-active-consumer"),
            consumer_timeout_ms: given.number("x-consumer-timeout"),
            delivery_limit,
            max_age_ms: given.text("x-max-age").and_then(age_ms),
            dead_lettering: given.text("x-dead-letter-exchange").map(|exchange| DeadLettering {
                exchange: exchange.into(),
                routing_key: given.text("x-dead-letter-routing-key").map(Name::from),
                at_least_once: overflow == Overflow::Reject
                    && given.text("x-dead-letter-strategy") == Some(b"at-least-once"),
            }),
            retry: Retry::of(given),
            deduplication: Deduplication::of(arguments),
        }
    }
}
