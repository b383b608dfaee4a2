//! The intervals into which a run is cut.

use super::clock::{Clock, NEVER, Nanos, nanos};
use super::tally::Tally;
use super::workload::Workload;

/// The times at which tallies are cut: every interval, and where measuring starts and stops.
#[derive(Clone, Copy)]
pub struct Timeline {
    pub clock: Clock,
    pub measure_from: Nanos,
    pub measure_until: Nanos,
    interval: Nanos,
}

impl Timeline {
    pub fn start(workload: &Workload) -> Self {
        let clock = Clock::start();
        let measure_from = clock.start + nanos(workload.warmup_seconds());
        let measure_until = workload.time.map_or(NEVER, |time| measure_from + nanos(time));
        Self { clock, measure_from, measure_until, interval: nanos(workload.interval) }
    }

    /// An empty sample that lasts until the next cut.
    pub fn sample_from(&self, start: Nanos) -> Sample {
        let edges = [self.measure_from, self.measure_until].into_iter().filter(|at| *at > start);
        Sample { start, end: edges.fold(start + self.interval, Nanos::min), ..Sample::default() }
    }
}

/// One driver's share of an interval.
#[derive(Default)]
pub struct Sample {
    pub start: Nanos,
    pub end: Nanos,
    /// Time spent on anything but waiting.
    pub busy: Nanos,
    pub tally: Tally,
}
