//! The load generator: a client for any AMQP 0-9-1 broker. `docs/benchmarking.md` has the method.
//!
//! A [`Workload`] is worked out into a plan, whose clients are state machines without I/O. One
//! driver for each core moves their bytes, and [`run`] gathers their tallies into an [`Outcome`].
//! A [`Transfer`] uses the same client to move a queue between two brokers.

mod acks;
mod batch;
mod board;
mod channel;
mod checks;
mod churn;
mod client;
mod clock;
mod conductor;
mod confirms;
mod connect;
mod consumer;
pub mod disk;
mod driver;
mod fields;
mod ledger;
mod link;
mod outcome;
mod plan;
mod process;
mod publisher;
mod recorder;
pub mod relay;
mod relayed;
mod routes;
mod run;
mod setup;
mod stamp;
mod stream;
mod tally;
mod timeline;
mod workload;

pub use checks::{Check, Verdict};
pub use outcome::{Interval, Latency, Outcome};
pub use run::{Setting, Unfit, run};
pub use tally::Tally;
pub use workload::Workload;
