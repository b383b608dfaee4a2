//! The latest figures of one queue. There may be a million of these, so they are kept small.

use std::time::{Duration, Instant};

use super::rates::RateCounters;
use crate::stats::{EVENTS, QueueReport, QueueTimes};

/// The three counts of a queue's messages.
#[derive(Clone, Copy)]
pub(in crate::admin) enum Depth {
    All,
    Ready,
    Unacked,
}

/// Indexed by [`Depth`].
pub(super) fn depths(ready: u64, unacked: u64) -> [u64; 3] {
    [ready + unacked, ready, unacked]
}

/// One figure for each event, and then one for each [`Depth`].
type Figures = [f32; EVENTS + 3];

/// A queue has these once its shard has reported on it.
#[derive(Default)]
pub(in crate::admin) struct QueueStats {
    pub report: QueueReport,
    pub time_in_queue: Option<Box<QueueTimes>>,
    /// The growth in the current interval, and that per second in the last whole one.
    grown: Figures,
    rates: Figures,
}

fn totals(report: &QueueReport) -> impl Iterator<Item = u64> {
    report.counts.0.into_iter().chain(depths(report.ready, report.unacked))
}

impl QueueStats {
    pub(super) fn record(&mut self, report: QueueReport) {
        for (grown, (old, new)) in
            self.grown.iter_mut().zip(totals(&self.report).zip(totals(&report)))
        {
            *grown += new.wrapping_sub(old).cast_signed() as f32;
        }
        self.report = report;
    }

    pub(super) fn end_interval(&mut self, span: Duration) {
        self.rates = std::mem::take(&mut self.grown).map(|grown| grown / span.as_secs_f32());
    }

    pub(in crate::admin) fn growth_per_second(&self, depth: Depth) -> f32 {
        self.rates[EVENTS + depth as usize]
    }

    pub(in crate::admin) fn events(&self, now: Instant) -> RateCounters<EVENTS> {
        RateCounters::of(self.report.counts.0, std::array::from_fn(|at| self.rates[at]), now)
    }

    pub(super) fn depths(&self, now: Instant) -> RateCounters<3> {
        let rates = std::array::from_fn(|at| self.rates[EVENTS + at]);
        RateCounters::of(depths(self.report.ready, self.report.unacked), rates, now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_the_growth_over_all_reports_of_the_last_interval() {
        let mut stats = QueueStats::default();
        for (readies, rate) in [(&[30, 10, 20][..], 4.0), (&[5], -3.0), (&[], 0.0)] {
            readies
                .iter()
                .for_each(|&ready| stats.record(QueueReport { ready, ..Default::default() }));
            stats.end_interval(Duration::from_secs(5));
            assert_eq!(stats.growth_per_second(Depth::Ready), rate);
        }
    }
}
