//! A thread-per-core AMQP 0-9-1 message broker. `docs/architecture.md` explains the parts.

pub mod admin;
pub mod amqp;
pub mod catalog;
pub mod cli;
pub mod config;
pub mod connection;
pub mod cpus;
pub mod ids;
pub mod letter;
pub mod load;
pub mod message;
pub mod peer;
pub mod post;
pub mod queue;
pub mod ranges;
pub mod routing;
pub mod runtime;
pub mod shard;
pub mod sorter;
pub mod stats;
pub mod steady;
pub mod store;
pub mod text;
pub mod timeline;
pub mod tls;
pub mod topology;
