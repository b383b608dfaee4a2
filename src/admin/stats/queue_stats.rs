//! The latest figures of one queue. There may be a million of these, so they are kept small.

use std::time::{Duration, Instant};

use super::peer_figures::Source;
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
pub(super) fn depths(report: &QueueReport) -> [u64; 3] {
    [report.messages(), report.ready, report.unacked]
}

/// One figure for each event, and then one for each [`Depth`].
type Figures = [f32; EVENTS + 3];

/// A queue has these once its shard has reported on it.
#[derive(Default)]
pub(in crate::admin) struct QueueStats {
    pub report: QueueReport,
    pub time_in_queue: Option<Box<QueueTimes>>,
    source: Source,
    /// The growth in the current interval, and that per second in the last whole one.
    grown: Figures,
    rates: Figures,
    /// For how long it had had a backlog when the current interval began, and the part of the last
    /// whole one in which it had.
    backlog_before_ms: u64,
    backlog_share: f32,
}

fn totals(report: &QueueReport) -> impl Iterator<Item = u64> {
    report.counts.0.into_iter().chain(depths(report))
}

impl QueueStats {
    pub(super) fn source(&self) -> Source {
        self.source
    }

    /// A queue's counters begin again at a new leader, and its messages stay.
    pub(super) fn follow(&mut self, source: Source) {
        if std::mem::replace(&mut self.source, source) != source {
            (self.report.counts, self.time_in_queue, self.backlog_before_ms) = Default::default();
        }
    }

    /// What has been recorded in this interval took longer than that.
    pub(super) fn forget_growth(&mut self) {
        self.grown = Figures::default();
    }

    /// Returns whether a message has come or gone, or a consumer.
    pub(super) fn record(&mut self, report: QueueReport) -> bool {
        let has_changed =
            !totals(&self.report).eq(totals(&report)) || self.report.consumers != report.consumers;
        for (grown, (old, new)) in
            self.grown.iter_mut().zip(totals(&self.report).zip(totals(&report)))
        {
            *grown += new.wrapping_sub(old).cast_signed() as f32;
        }
        self.report = report;
        has_changed
    }

    /// `now_ms` is on the shards' clock.
    pub(super) fn end_interval(&mut self, span: Duration, now_ms: u64) {
        self.rates = std::mem::take(&mut self.grown).map(|grown| grown / span.as_secs_f32());
        let total_ms = self.report.backlog_time.total_ms(now_ms);
        let backlog_ms =
            total_ms.saturating_sub(std::mem::replace(&mut self.backlog_before_ms, total_ms));
        self.backlog_share = Duration::from_millis(backlog_ms).div_duration_f32(span).min(1.0);
    }

    /// The part of the time in which a new message would have been delivered at once.
    pub(in crate::admin) fn consumer_capacity(&self) -> f64 {
        let share = if self.report.consumers == 0 { 0.0 } else { 1.0 - self.backlog_share };
        (f64::from(share) * 100.0).round() / 100.0
    }

    pub(in crate::admin) fn growth_per_second(&self, depth: Depth) -> f32 {
        self.rates[EVENTS + depth as usize]
    }

    pub(in crate::admin) fn events(&self, now: Instant) -> RateCounters<EVENTS> {
        RateCounters::of(self.report.counts.0, std::array::from_fn(|at| self.rates[at]), now)
    }

    pub(super) fn depths(&self, now: Instant) -> RateCounters<3> {
        let rates = std::array::from_fn(|at| self.rates[EVENTS + at]);
        RateCounters::of(depths(&self.report), rates, now)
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
                .for_each(|&ready| _ = stats.record(QueueReport { ready, ..Default::default() }));
            stats.end_interval(Duration::from_secs(5), 0);
            assert_eq!(stats.growth_per_second(Depth::Ready), rate);
        }
    }

    #[test]
    fn counters_that_begin_again_at_a_new_leader_give_no_negative_rate() {
        let mut stats = QueueStats::default();
        for (reign, published) in [(1, 500), (2, 10)] {
            let mut report = QueueReport::default();
            report.counts[crate::stats::Event::Publish] = published;
            stats.follow(Source { reign: crate::raft::Reign(reign), ..Source::default() });
            stats.record(report);
            stats.end_interval(Duration::from_secs(5), 0);
        }
        assert_eq!(stats.rates[crate::stats::Event::Publish as usize], 2.0);
    }

    #[test]
    fn capacity_falls_while_a_backlog_stands_even_without_a_report() {
        let (mut stats, mut report) = (QueueStats::default(), QueueReport::default());
        assert_eq!(stats.consumer_capacity(), 0.0);
        report.consumers = 1;
        report.backlog_time.note(true, 4000);
        stats.record(report);
        for (now_ms, capacity) in [(5000, 0.8), (10_000, 0.0)] {
            stats.end_interval(Duration::from_secs(5), now_ms);
            assert_eq!(stats.consumer_capacity(), capacity);
        }
    }
}
