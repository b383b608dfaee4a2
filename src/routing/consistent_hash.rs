//! The consistent-hash exchange: each key goes to one target, and targets share keys by weight.
//!
//! This is weighted rendezvous hashing: every target draws a number from its name and the key,
//! and the best draw wins. The result depends on no order or id, a change moves keys only to or
//! from the target that changed, and a large weight costs nothing. Changing any hash here would
//! move users' keys to other queues.

use std::num::IntErrorKind;
use std::slice;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::operand::with_operand;
use super::{Binding, Text, is_sparse};
use crate::base::error::{Error, ErrorKind};
use crate::message::{Properties, Table, Value};

/// The part of a message that is hashed.
pub(super) enum HashOn {
    RoutingKey,
    Header(Text),
    CorrelationId,
    MessageId,
    Timestamp,
}

impl HashOn {
    pub(super) fn parse(arguments: Table) -> Result<Self, Error> {
        let reason = match (arguments.get("hash-header"), arguments.get("hash-property")) {
            (None, None) => return Ok(Self::RoutingKey),
            (Some(Value::String(name)), None) => return Ok(Self::Header(Text::from_slice(name))),
            (None, Some(Value::String(b"correlation_id"))) => return Ok(Self::CorrelationId),
            (None, Some(Value::String(b"message_id"))) => return Ok(Self::MessageId),
            (None, Some(Value::String(b"timestamp"))) => return Ok(Self::Timestamp),
            (None, Some(other)) => format!("Unsupported property: {other}"),
            (Some(other), None) => {
                format!("Invalid hash-header field type {}; expected longstr", other.type_name())
            }
            (Some(_), Some(_)) => "hash-header and hash-property are mutually exclusive".into(),
        };
        Err(ErrorKind::PreconditionFailed.because(reason))
    }

    /// All messages that lack the hashed part have the same hash.
    #[inline]
    fn hash(&self, key: &[u8], properties: &Properties) -> u64 {
        let value = match self {
            Self::RoutingKey => Some(Value::String(key)),
            Self::Header(name) => {
                let headers = properties.headers.unwrap_or_default().iter();
                headers.filter(|(it, _)| **it == **name).last().map(|(_, value)| value)
            }
            Self::CorrelationId => properties.correlation_id.map(Value::String),
            Self::MessageId => properties.message_id.map(Value::String),
            Self::Timestamp => properties.timestamp.map(Value::Timestamp),
        };
        with_operand(value.unwrap_or(Value::Void), |class, bytes| {
            xxh3_64_with_seed(bytes, class as u64)
        })
    }
}

/// Reads a binding key.
pub(super) fn parse_weight(key: &[u8]) -> Result<u32, Error> {
    let key = String::from_utf8_lossy(key);
    let reason = match key.parse::<i32>().map_err(|error| *error.kind()) {
        Ok(weight @ 1..) => return Ok(weight.cast_unsigned()),
        Ok(_) | Err(IntErrorKind::NegOverflow) => "be greater than 0".into(),
        Err(IntErrorKind::PosOverflow) => format!("not exceed {}", i32::MAX),
        Err(_) => format!("be an integer: <<\"{key}\">>"),
    };
    Err(ErrorKind::PreconditionFailed.because(format_args!("The binding key must {reason}")))
}

/// One binding. Two of the same target draw the same number, so as in RabbitMQ their weights do
/// not add up. The larger counts, since which came first is not known after a restart.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Member<T> {
    name_hash: u64,
    weight: u32,
    target: T,
}

impl<T> Member<T> {
    fn new(Binding { key, target, target_name, .. }: Binding<T>) -> Self {
        let weight = parse_weight(key).expect("the binding was checked");
        Self { name_hash: xxh3_64(target_name), weight, target }
    }
}

pub(super) struct ConsistentHash<T> {
    source: HashOn,
    /// Ascending.
    members: Vec<Member<T>>,
}

impl<T: Copy + Ord> ConsistentHash<T> {
    pub(super) fn new(arguments: Table) -> Self {
        Self {
            source: HashOn::parse(arguments).expect("the exchange was checked"),
            members: vec![],
        }
    }

    pub(super) fn reads_properties(&self) -> bool {
        !matches!(self.source, HashOn::RoutingKey)
    }

    pub(super) fn bind(&mut self, binding: Binding<T>) {
        let member = Member::new(binding);
        self.members.insert(self.members.partition_point(|other| *other < member), member);
    }

    pub(super) fn unbind(&mut self, binding: Binding<T>) {
        let index = self.members.binary_search(&Member::new(binding));
        self.members.remove(index.expect("the target is bound"));
        if is_sparse(self.members.len(), self.members.capacity()) {
            self.members.shrink_to_fit();
        }
    }

    pub(super) fn route(&self, key: &[u8], properties: &Properties, steps: &mut usize) -> &[T] {
        *steps += self.members.len();
        let hash = self.source.hash(key, properties).to_le_bytes();
        let (mut winner, mut shortest): (&[T], _) = (&[], f64::INFINITY);
        for member in &self.members {
            // An exponential waiting time with the weight as its rate: the chance of having the
            // shortest is the member's share of all weights.
            let bits = xxh3_64_with_seed(&hash, member.name_hash) >> 11;
            let (uniform, weight) = (bits as f64 / (1u64 << 53) as f64, f64::from(member.weight));
            // -ln(1 - u) is at least u, which rules out most members without a logarithm.
            if uniform < shortest * weight {
                let wait = -(1.0 - uniform).ln() / weight;
                if wait < shortest {
                    (winner, shortest) = (slice::from_ref(&member.target), wait);
                }
            }
        }
        winner
    }
}
