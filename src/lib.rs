//! A thread-per-core AMQP 0-9-1 message broker. `docs/architecture.md` explains the parts.

pub mod admin;
pub mod base;
pub mod catalog;
pub mod cli;
pub mod command;
pub mod cpus;
mod load;
pub mod message;
pub mod protocol;
mod queue;
pub mod raft;
pub mod routing;
pub mod runtime;
mod session;
pub mod shard;
mod stats;
pub mod store;
pub mod tls;
pub mod topology;
