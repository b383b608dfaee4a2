//! Vhosts, users, exchanges, queues and bindings, and the changes made to them.

mod access;
mod arguments;
mod binding;
mod consumer_arguments;
mod copies;
mod entity;
mod exchange;
mod index;
mod login_throttle;
mod pattern;
mod policy;
mod queue;
mod queue_kind;
mod resource;
pub mod roster;
mod route_trace;
mod routing_table;
mod settings;
mod upgrade;
mod user;
mod vhost;
mod vhost_defaults;

pub use self::access::{DEFAULT_EXCHANGE, LoginOrigin, PermissionDef, Right, TopicPermissionDef};
pub use self::binding::{BindingDef, Destination};
pub use self::consumer_arguments::{ConsumerArguments, StreamFilter, StreamOffset};
pub use self::copies::Copies;
pub use self::entity::{Change, Entity, ParameterDef, VhostDef};
pub use self::exchange::{
    DELAY_HEADER, EVENT_EXCHANGE, ExchangeDef, ExchangeSpec, TRACE_EXCHANGE, delay_ms,
};
pub use self::index::Topology;
pub use self::login_throttle::{
    FailedLogin, LoginDecision, LoginDelay, LoginThrottle, TooManyFailedLogins,
};
pub use self::pattern::Pattern;
pub use self::policy::{ApplyTo, Policies, PolicyDef};
pub use self::queue::{NamedBy, QueueDef, QueueSpec};
pub use self::queue_kind::QueueKind;
pub use self::resource::Resource;
pub use self::route_trace::{Hop, RouteTrace, Via};
pub use self::routing_table::{Ingress, Routes, RoutingTable};
pub use self::settings::{DeadLettering, Deduplication, Overflow, QueueSettings, Retry, RetryWhen};
pub use self::upgrade::losses_by_upgrade;
pub use self::user::{HashAlgorithm, Password, UserDef};
pub use self::vhost::Vhost;
pub use self::vhost_defaults::{DefaultLimits, DefaultPolicy, VhostDefaults};
