//! The `x-` arguments that mean something, each declared once with its rule. Others are ignored.

use super::Resource;
use super::queue_kind::QueueKind::{self, Classic, Quorum, Stream};
use crate::base::error::{Error, ErrorKind};
use crate::base::limits::{DEDUPLICATION_CACHE_MAX, DURATION_MAX_MS};
use crate::message::{Table, TableBuf, Value};

#[derive(Clone, Copy)]
enum Rule {
    Bool,
    /// A name or a routing key, which must fit a short string.
    Name,
    Integer {
        min: i64,
        max: i64,
    },
    /// One of these words, or else the error of that name.
    Word(&'static [&'static str], &'static str),
    /// An age, such as `7D`.
    Age,
    /// The argument has several forms, and is checked where it is read.
    Varied,
}

pub(super) struct Argument {
    pub name: &'static str,
    rule: Rule,
    /// The queue types that have it.
    kinds: &'static [QueueKind],
    /// Whether a redeclaration must repeat it.
    compared: bool,
}

const fn argument(name: &'static str, rule: Rule, kinds: &'static [QueueKind]) -> Argument {
    Argument { name, rule, kinds, compared: true }
}

const fn uncompared(name: &'static str, rule: Rule) -> Argument {
    Argument { name, rule, kinds: ALL, compared: false }
}

const ALL: &[QueueKind] = &[Classic, Quorum, Stream];
const QUEUES: &[QueueKind] = &[Classic, Quorum];
const ANY_INTEGER: Rule = Rule::Integer { min: i64::MIN, max: i64::MAX };
const COUNT: Rule = Rule::Integer { min: 0, max: i64::MAX };
const DURATION: Rule = Rule::Integer { min: 0, max: DURATION_MAX_MS as i64 };
const PERIOD: Rule = Rule::Integer { min: 1, max: DURATION_MAX_MS as i64 };
const CACHE_SIZE: Rule = Rule::Integer { min: 1, max: DEDUPLICATION_CACHE_MAX as i64 };
const QUEUE_TYPE: Rule = Rule::Word(&["classic", "quorum", "stream"], "unsupported_queue_type");
const OVERFLOW: Rule =
    Rule::Word(&["drop-head", "reject-publish", "reject-publish-dlx"], "invalid_overflow");
const STRATEGY: Rule = Rule::Word(&["at-most-once", "at-least-once"], "invalid_dlx_strategy");
const RETRY_TYPE: Rule =
    Rule::Word(&["all", "failed", "returned", "disabled"], "invalid_delayed_retry_type");

pub(super) const QUEUE_ARGUMENTS: &[Argument] = &[
    uncompared("x-queue-type", QUEUE_TYPE),
    uncompared("x-consumer-timeout", COUNT),
    argument("x-expires", PERIOD, QUEUES),
    argument("x-message-ttl", DURATION, QUEUES),
    argument("x-dead-letter-exchange", Rule::Name, QUEUES),
    argument("x-dead-letter-routing-key", Rule::Name, QUEUES),
    argument("x-dead-letter-strategy", STRATEGY, &[Quorum]),
    argument("x-max-length", COUNT, QUEUES),
    argument("x-max-length-bytes", COUNT, ALL),
    argument("x-overflow", OVERFLOW, QUEUES),
    argument("x-max-priority", Rule::Integer { min: 0, max: 255 }, &[Classic]),
    argument("x-single-active-consumer", Rule::Bool, QUEUES),
    argument("x-delivery-limit", ANY_INTEGER, &[Quorum]),
    argument("x-max-age", Rule::Age, &[Stream]),
    argument("x-stream-max-segment-size-bytes", COUNT, &[Stream]),
    argument("x-delayed-retry-type", RETRY_TYPE, QUEUES),
    argument("x-delayed-retry-min", PERIOD, QUEUES),
    argument("x-delayed-retry-max", PERIOD, QUEUES),
    argument("x-message-deduplication", Rule::Bool, ALL),
    argument("x-deduplication-header", Rule::Name, ALL),
    argument("x-cache-size", CACHE_SIZE, ALL),
    argument("x-cache-ttl", DURATION, ALL),
];

pub(super) const EXCHANGE_ARGUMENTS: &[Argument] = &[
    argument("alternate-exchange", Rule::Name, ALL),
    argument("x-message-deduplication", Rule::Bool, ALL),
    argument("x-deduplication-header", Rule::Name, ALL),
    argument("x-cache-size", CACHE_SIZE, ALL),
    argument("x-cache-ttl", DURATION, ALL),
];

pub(super) const CONSUMER_ARGUMENTS: &[Argument] = &[
    argument("x-priority", ANY_INTEGER, QUEUES),
    argument("x-consumer-timeout", COUNT, ALL),
    argument("x-stream-offset", Rule::Varied, &[Stream]),
    argument("x-stream-filter", Rule::Varied, &[Stream]),
    argument("x-stream-match-unfiltered", Rule::Bool, &[Stream]),
];

/// Arguments that mean nothing without another, and the error that says so.
const DEPENDENCIES: &[(&str, &str, &str)] = &[
    ("x-dead-letter-routing-key", "x-dead-letter-exchange", "routing_key_but_no_dlx_defined"),
    ("x-delayed-retry-max", "x-delayed-retry-min", "x-delayed-retry-min is required"),
];

impl Argument {
    pub(super) fn check(&self, value: Value) -> Result<(), String> {
        self.rule.check(value)
    }

    pub(super) fn suits(&self, kind: QueueKind) -> bool {
        self.kinds.contains(&kind)
    }
}

/// The argument that a policy's key stands for.
pub(super) fn for_key(known: &'static [Argument], key: &[u8]) -> Option<&'static Argument> {
    known.iter().find(|it| it.name.trim_start_matches("x-").as_bytes() == key)
}

impl Rule {
    /// The fault, as RabbitMQ words it.
    fn check(self, value: Value) -> Result<(), String> {
        let fault = match (self, value, value.as_integer()) {
            (Self::Bool, Value::Bool(_), _) | (Self::Varied, ..) => return Ok(()),
            (Self::Name, Value::String(name), _) if name.len() <= 255 => return Ok(()),
            (Self::Name, Value::String(_), _) => "name_too_long".into(),
            (Self::Integer { min, max }, _, Some(n)) => match n {
                _ if (min..=max).contains(&n) => return Ok(()),
                ..0 => format!("{{value_negative,{n}}}"),
                0 => "{value_zero,0}".into(),
                _ => format!("{{value_too_large,{n}}}"),
            },
            (Self::Integer { .. }, ..) => {
                format!("\"expected integer, got {}\"", value.type_name())
            }
            (Self::Word(words, fault), Value::String(word), _) => {
                return words
                    .iter()
                    .any(|it| it.as_bytes() == word)
                    .then_some(())
                    .ok_or(fault.into());
            }
            (Self::Age, Value::String(age), _) => {
                return age_ms(age).map(drop).ok_or("invalid_max_age".into());
            }
            _ => format!("{{unacceptable_type,{}}}", value.type_name()),
        };
        Err(fault)
    }
}

pub(super) fn invalid(name: &str, resource: Resource, fault: &str) -> Error {
    ErrorKind::PreconditionFailed
        .because(format_args!("invalid arg '{name}' for {resource}: {fault}"))
}

pub(super) fn check<'a>(
    known: impl IntoIterator<Item = &'a Argument>,
    given: Table,
    resource: Resource,
) -> Result<(), Error> {
    if given.is_empty() {
        return Ok(());
    }
    for Argument { name, rule, .. } in known {
        let Some(value) = given.get(name) else { continue };
        rule.check(value).map_err(|fault| invalid(name, resource, &fault))?;
        let mut needs = DEPENDENCIES.iter().filter(|(dependent, ..)| dependent == name);
        if let Some((.., fault)) = needs.find(|(_, needed, _)| given.get(needed).is_none()) {
            return Err(invalid(name, resource, fault));
        }
        if *name == "x-delayed-retry-type" && value != "disabled".into() {
            let bound = |name| given.get(name).and_then(Value::as_integer);
            let fault = match (bound("x-delayed-retry-min"), bound("x-delayed-retry-max")) {
                (None, _) => "x-delayed-retry-min is required",
                (Some(min), Some(max)) if max < min => "x-delayed-retry-max is below the minimum",
                _ => continue,
            };
            return Err(invalid(name, resource, fault));
        }
    }
    Ok(())
}

/// The arguments that a queue type has.
pub(super) fn of_kind(known: &[Argument], kind: QueueKind) -> impl Iterator<Item = &Argument> {
    known.iter().filter(move |argument| argument.suits(kind))
}

/// Refuses an argument that only other queue types have.
pub(super) fn refuse_foreign(
    known: &[Argument],
    given: Table,
    kind: QueueKind,
    resource: Resource,
) -> Result<(), Error> {
    let mut foreign = known.iter().filter(|argument| !argument.kinds.contains(&kind));
    let Some(Argument { name, .. }) = foreign.find(|it| given.get(it.name).is_some()) else {
        return Ok(());
    };
    let kind = kind.name();
    Err(ErrorKind::PreconditionFailed.because(format_args!(
        "invalid arg '{name}' for {resource} of queue type rabbit_{kind}_queue"
    )))
}

pub(super) fn check_same<'a>(
    known: impl IntoIterator<Item = &'a Argument>,
    received: &TableBuf,
    current: &TableBuf,
    resource: Resource,
) -> Result<(), Error> {
    for Argument { name, .. } in known.into_iter().filter(|argument| argument.compared) {
        let typed = |it: Value| format!("the value '{it}' of type '{}'", it.type_name());
        let (received, current) =
            match (received.as_table().get(name), current.as_table().get(name)) {
                (None, None) => continue,
                (Some(received), Some(current)) if received.is_equivalent(current) => continue,
                (Some(received), Some(current)) => {
                    (format!("'{received}'"), format!("'{current}'"))
                }
                (received, current) => {
                    (received.map_or("none".into(), typed), current.map_or("none".into(), typed))
                }
            };
        return Err(resource.inequivalent(name, received, current));
    }
    Ok(())
}

/// A positive number and one of the units `Y`, `M`, `D`, `h`, `m` and `s`.
pub(super) fn age_ms(text: &[u8]) -> Option<u64> {
    let (unit, digits) = text.split_last()?;
    let unit_seconds = match unit {
        b'Y' => 365 * 86_400,
        b'M' => 30 * 86_400,
        b'D' => 86_400,
        b'h' => 3600,
        b'm' => 60,
        b's' => 1,
        _ => return None,
    };
    let count: u64 = str::from_utf8(digits).ok()?.parse().ok()?;
    count.checked_mul(unit_seconds * 1000).filter(|&ms| ms > 0)
}
