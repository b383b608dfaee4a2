//! The load generator, for any AMQP 0-9-1 broker. `docs/benchmarking.md` has the method.
//!
//! A run is one execution of a [`Workload`]. [`run()`] works the workload out into a plan, sets up
//! its connections, and shares them among worker threads, one for each core. The workers'
//! [`Measurements`] are joined into a [`RunOutcome`].
//!
//! A flow is what one publisher sends to one set of queues. Each body begins with a preamble that
//! gives its flow, its sequence number there and its time, so that any consumer can check it. A
//! burst is the messages that a publisher writes at once.
//!
//! Each part imports only from those before it: `clock`, `verify`, `workload`, `measure`,
//! `traffic`, `threads`, `baseline`, `setup`, `run`.

mod baseline;
mod clock;
mod measure;
mod run;
mod setup;
mod threads;
mod traffic;
mod verify;
mod workload;

pub use self::baseline::{disk, relay};
pub use self::measure::measurements::{Latencies, Measurements};
pub use self::measure::outcome::{Interval, Latency, RunOutcome, Verdict};
pub use self::run::{Environment, run};
pub use self::workload::plan::Unsupported;
pub use self::workload::settings::Workload;
