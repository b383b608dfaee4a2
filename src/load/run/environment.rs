//! The broker, the CPUs and the interrupt that a run is given.

use std::sync::atomic::AtomicBool;

use crate::protocol::amqp091::client::Address;

/// Where a workload runs.
pub struct Environment<'a> {
    /// The nodes of one broker, which connections take in turn. There is at least one.
    pub nodes: &'a [Address],
    /// The generator has a thread pinned to each. With none, it has one that is not pinned.
    pub cpus: &'a [usize],
    pub broker_pid: Option<u32>,
    /// Ends the run in good order when it is set.
    pub interrupt: &'a AtomicBool,
}
