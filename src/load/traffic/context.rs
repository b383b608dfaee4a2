//! What a worker lends to the connection that it is serving.

use super::shared::{Phase, SharedState};
use crate::load::clock::Nanos;
use crate::load::measure::measurements::Measurements;
use crate::load::workload::plan::RunPlan;

pub struct WorkerContext<'a> {
    pub plan: &'a RunPlan,
    pub shared: &'a SharedState,
    /// The worker's number.
    pub worker: usize,
    pub now: Nanos,
    pub phase: Phase,
    /// What has been measured in the current interval.
    pub measurements: Measurements,
}
