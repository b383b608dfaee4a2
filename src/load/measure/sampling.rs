//! The intervals into which a run is cut.

use super::measurements::Measurements;
use crate::load::clock::{NEVER, Nanos, RunClock, nanos};
use crate::load::workload::settings::Workload;

/// The times at which one sample ends and the next begins: every interval, and where measuring
/// starts and stops.
#[derive(Clone, Copy)]
pub struct Sampling {
    pub clock: RunClock,
    pub measure_from: Nanos,
    pub measure_until: Nanos,
    interval: Nanos,
}

impl Sampling {
    pub fn start(workload: &Workload) -> Self {
        let clock = RunClock::start();
        let measure_from = clock.start + nanos(workload.warmup_seconds());
        let measure_until = workload.time.map_or(NEVER, |time| measure_from + nanos(time));
        Self { clock, measure_from, measure_until, interval: nanos(workload.interval) }
    }

    /// An empty sample that lasts until the next such time.
    pub fn sample_from(&self, start: Nanos) -> Sample {
        let edges = [self.measure_from, self.measure_until].into_iter().filter(|at| *at > start);
        Sample { start, end: edges.fold(start + self.interval, Nanos::min), ..Sample::default() }
    }
}

/// One worker's share of an interval.
#[derive(Default)]
pub struct Sample {
    pub start: Nanos,
    pub end: Nanos,
    /// Time spent on anything but waiting.
    pub busy: Nanos,
    pub measurements: Measurements,
}
