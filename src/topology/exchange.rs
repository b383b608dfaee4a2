//! Exchanges: what a declaration says, and when two agree.

use serde::{Deserialize, Serialize};

use super::arguments::{self, EXCHANGE_ARGUMENTS};
use super::settings::Deduplication;
use super::{Policies, QueueKind, Resource};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ExchangeId, Name, QueueId};
use crate::base::limits::DURATION_MAX_MS;
use crate::message::{Table, TableBuf, Value};

use crate::routing::Kind;

const DELAYED_TYPE: &str = "x-delayed-message";
pub(super) const DELAYED_TYPE_ARGUMENT: &str = "x-delayed-type";
pub const DELAY_HEADER: &str = "x-delay";
/// Where a vhost that is traced gets a copy of each publish and delivery.
pub const TRACE_EXCHANGE: &str = "amq.rabbitmq.trace";
/// Where the broker tells what is made, changed and removed, if it is set to.
pub const EVENT_EXCHANGE: &str = "amq.rabbitmq.event";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExchangeDef {
    /// Assigned by the catalog.
    pub id: ExchangeId,
    pub vhost: Name,
    pub name: Name,
    pub kind: Kind,
    /// Whether the exchange holds back messages that have an `x-delay`, to route them as `kind`
    /// later.
    pub delayed: bool,
    pub durable: bool,
    pub auto_delete: bool,
    pub internal: bool,
    pub arguments: TableBuf,
    /// The hidden queue that delays or deduplicates its messages. Assigned by the catalog.
    pub hidden_queue: Option<QueueId>,
    /// The policies that apply. The catalog matches them anew at each start.
    #[serde(skip)]
    pub policies: Policies,
}

/// What a client asks for when it declares an exchange.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExchangeSpec<'a> {
    pub name: &'a [u8],
    pub kind: &'a [u8],
    pub durable: bool,
    pub auto_delete: bool,
    pub internal: bool,
    pub arguments: Table<'a>,
}

impl ExchangeDef {
    pub fn declared(vhost: Name, spec: &ExchangeSpec) -> Result<Self, Error> {
        let resource = Resource::exchange(&vhost, spec.name);
        arguments::check(EXCHANGE_ARGUMENTS, spec.arguments, resource)?;
        let delayed = spec.kind == DELAYED_TYPE.as_bytes();
        let kind = if delayed {
            let name = spec.arguments.get(DELAYED_TYPE_ARGUMENT).and_then(Value::as_string);
            name.and_then(Kind::from_name).ok_or_else(|| {
                let reason = "Invalid argument, 'x-delayed-type' must be an existing exchange type";
                ErrorKind::PreconditionFailed.because(reason)
            })?
        } else {
            Kind::from_name(spec.kind).ok_or_else(|| {
                let reason = format!("unknown exchange type '{}'", Name::from(spec.kind));
                ErrorKind::PreconditionFailed.because(reason)
            })?
        };
        kind.check_exchange(spec.arguments)?;
        Ok(Self {
            id: ExchangeId::default(),
            name: spec.name.into(),
            vhost,
            kind,
            delayed,
            durable: spec.durable,
            auto_delete: spec.auto_delete,
            internal: spec.internal,
            arguments: spec.arguments.into(),
            hidden_queue: None,
            policies: Policies::default(),
        })
    }

    /// The exchanges that every vhost starts with.
    pub fn predeclared(vhost: &Name) -> impl Iterator<Item = Self> {
        let names = [
            ("", "direct"),
            ("amq.direct", "direct"),
            ("amq.fanout", "fanout"),
            ("amq.topic", "topic"),
            ("amq.headers", "headers"),
            ("amq.match", "headers"),
        ];
        let ordinary = names.into_iter().map(|(name, kind)| {
            let (name, kind) = (name.as_bytes(), kind.as_bytes());
            let spec = ExchangeSpec { name, kind, durable: true, ..Default::default() };
            Self::declared(vhost.clone(), &spec).expect("the types exist")
        });
        ordinary.chain([Self::of_broker(vhost, TRACE_EXCHANGE)])
    }

    /// The [`TRACE_EXCHANGE`] or the [`EVENT_EXCHANGE`], to which only the broker publishes.
    pub fn of_broker(vhost: &Name, name: &str) -> Self {
        let (name, kind) = (name.as_bytes(), Kind::Topic.name().as_bytes());
        let spec = ExchangeSpec { name, kind, durable: true, internal: true, ..Default::default() };
        Self::declared(vhost.clone(), &spec).expect("the type exists")
    }

    pub fn is_of_broker(&self) -> bool {
        [TRACE_EXCHANGE, EVENT_EXCHANGE].iter().any(|it| *self.name == *it.as_bytes())
    }

    /// Whether it can be bound to a queue of this type, or with `None` to an exchange.
    pub fn check_destination(&self, queue: Option<QueueKind>) -> Result<(), Error> {
        let reason = match queue {
            _ if self.kind != Kind::LocalRandom => return Ok(()),
            Some(QueueKind::Classic) => return Ok(()),
            Some(kind) => {
                format!("Queue type rabbit_{}_queue not valid for this exchange type", kind.name())
            }
            None => "an x-local-random exchange can be bound only to queues".into(),
        };
        Err(ErrorKind::PreconditionFailed.because(reason))
    }

    pub fn resource(&self) -> Resource<'_> {
        Resource::exchange(&self.vhost, &self.name)
    }

    pub fn type_name(&self) -> &'static str {
        if self.delayed { DELAYED_TYPE } else { self.kind.name() }
    }

    pub fn alternate(&self) -> Option<Name> {
        let policy = self.policies.policy.as_ref().map(|it| &it.definition);
        let mut tables = [&self.arguments].into_iter().chain(policy);
        let name = tables.find_map(|it| it.as_table().get("alternate-exchange"))?.as_string()?;
        // An empty name is none, not the default exchange.
        (!name.is_empty()).then(|| name.into())
    }

    pub fn deduplicates(&self) -> bool {
        Deduplication::of(self.arguments.as_table()).is_some()
    }

    pub fn check_redeclared(&self, again: &Self) -> Result<(), Error> {
        let resource = self.resource();
        resource.check_same("type", again.type_name(), self.type_name())?;
        resource.check_same(DELAYED_TYPE_ARGUMENT, again.kind.name(), self.kind.name())?;
        resource.check_same("durable", again.durable, self.durable)?;
        resource.check_same("auto_delete", again.auto_delete, self.auto_delete)?;
        resource.check_same("internal", again.internal, self.internal)?;
        arguments::check_same(EXCHANGE_ARGUMENTS, &again.arguments, &self.arguments, resource)
    }

    pub fn check_not_internal(&self) -> Result<(), Error> {
        if self.internal {
            let reason = format!("cannot publish to internal {}", self.resource());
            return Err(ErrorKind::AccessRefused.because(reason));
        }
        Ok(())
    }

    /// Refuses the default exchange, which can be neither declared, deleted nor bound.
    pub fn check_not_default(name: &[u8]) -> Result<(), Error> {
        if name.is_empty() {
            let reason = "operation not permitted on the default exchange";
            return Err(ErrorKind::AccessRefused.because(reason));
        }
        Ok(())
    }
}

/// How long a message with these headers asks a delayed exchange to hold it.
pub fn delay_ms(headers: Option<Table>) -> Option<u64> {
    let delay_ms = match headers?.get(DELAY_HEADER)? {
        Value::String(text) => str::from_utf8(text).ok()?.parse().ok()?,
        Value::F32(ms) => ms as i64,
        Value::F64(ms) => ms as i64,
        other => other.as_integer()?,
    };
    u64::try_from(delay_ms).ok().filter(|&ms| ms > 0).map(|ms| ms.min(DURATION_MAX_MS))
}
