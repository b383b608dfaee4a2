//! A thread-per-core AMQP 0-9-1 message broker. `docs/architecture.md` explains the parts.

pub mod amqp;
pub mod cli;
pub mod config;
pub mod load;
pub mod routing;
