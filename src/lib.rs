//! A thread-per-core AMQP 0-9-1 message broker. `docs/architecture.md` explains the parts.

#![cfg_attr(not(feature = "program"), allow(dead_code, unused_imports))]

#[cfg(feature = "program")]
pub mod admin;
pub mod base;
pub mod catalog;
#[cfg(feature = "program")]
pub mod cli;
pub mod command;
#[cfg(feature = "program")]
pub mod cpus;
#[cfg(feature = "program")]
mod load;
pub mod message;
pub mod protocol;
mod queue;
pub mod raft;
pub mod routing;
#[cfg(feature = "program")]
pub mod runtime;
mod session;
pub mod shard;
mod stats;
pub mod store;
pub mod tls;
pub mod topology;
