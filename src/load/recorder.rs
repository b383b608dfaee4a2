//! Joins the drivers' samples into intervals, and the intervals into an outcome.

use std::collections::BTreeMap;

use super::clock::{Nanos, seconds};
use super::outcome::{Interval, Latency, Outcome};
use super::process::Usage;
use super::tally::Tally;
use super::timeline::{Sample, Timeline};

/// Is shown each interval as it ends.
pub type Observer<'a> = &'a mut dyn FnMut(&Interval, &Tally);

pub struct Recorder<'a> {
    timeline: Timeline,
    drivers: usize,
    broker_pid: Option<u32>,
    observer: Observer<'a>,
    /// Intervals by their start, with how many drivers have reported on each.
    open: BTreeMap<Nanos, (usize, Sample)>,
    intervals: Vec<Interval>,
    pub total: Tally,
    /// Counts of the measured time. Latencies of the drain too, or a last stall would be hidden.
    measured: Tally,
    /// The busiest driver's work in the measured time.
    busy: Nanos,
    /// The broker's usage where measuring began and where it has got to.
    usage: [Option<(Nanos, Usage)>; 2],
}

impl<'a> Recorder<'a> {
    pub fn new(
        timeline: Timeline,
        drivers: usize,
        broker_pid: Option<u32>,
        observer: Observer<'a>,
    ) -> Self {
        let mut recorder = Self {
            timeline,
            drivers,
            broker_pid,
            observer,
            open: BTreeMap::new(),
            intervals: Vec::new(),
            total: Tally::default(),
            measured: Tally::default(),
            busy: 0,
            usage: [None; 2],
        };
        recorder.usage[0] = recorder.usage_now();
        recorder
    }

    fn usage_now(&self) -> Option<(Nanos, Usage)> {
        Some((self.timeline.clock.now(), Usage::of(self.broker_pid?)?))
    }

    pub fn add(&mut self, sample: &Sample) {
        self.total.add(&sample.tally);
        let (reported, joined) = self.open.entry(sample.start).or_default();
        *reported += 1;
        joined.start = sample.start;
        joined.end = joined.end.max(sample.end);
        joined.busy = joined.busy.max(sample.busy);
        joined.tally.add(&sample.tally);
        if *reported == self.drivers {
            self.close_oldest();
        }
    }

    fn close_oldest(&mut self) {
        let Some((_, (_, Sample { start, end, busy, tally }))) = self.open.pop_first() else {
            return;
        };
        let Timeline { clock, measure_from, measure_until, .. } = self.timeline;
        let is_measured = (measure_from..measure_until).contains(&start);
        if is_measured {
            self.measured.add(&tally);
            self.busy += busy;
            self.usage[1] = self.usage_now().or(self.usage[1]);
        } else if start < measure_from {
            self.usage[0] = self.usage_now();
        } else {
            self.measured.add_latencies(&tally);
        }
        let kinds = [&tally.round_trip, &tally.delivery, &tally.confirm];
        let latencies = kinds.into_iter().map(|kind| &kind.0).find(|kind| !kind.is_empty());
        let interval = Interval {
            start: seconds(start - clock.start),
            seconds: seconds(end - start),
            is_measured,
            published: tally.published,
            confirmed: tally.confirmed,
            delivered: tally.delivered,
            operations: tally.operations,
            p50_and_p99: latencies.map(|histogram| {
                [0.5, 0.99]
                    .map(|quantile| histogram.value_at_quantile(quantile) as f64 / 1e3)
                    .into()
            }),
        };
        (self.observer)(&interval, &tally);
        self.intervals.push(interval);
    }

    /// `ran_its_time` is false if a count, an error or the user ended the run. Measuring then
    /// ends with the last message.
    pub fn finish(mut self, ran_its_time: bool) -> (Outcome, Tally) {
        while !self.open.is_empty() {
            self.close_oldest();
        }
        let (total, measured) = (self.total, self.measured);
        let end = if ran_its_time { self.timeline.measure_until } else { measured.last_activity };
        let span = seconds(end.saturating_sub(self.timeline.measure_from));
        let rate = |count: f64| if span > 0.0 { count / span } else { 0.0 };
        let usage = self.usage[0].zip(self.usage[1]);
        let outcome = Outcome {
            seconds: span,
            publish_rate: rate(measured.published as f64),
            confirm_rate: rate(measured.confirmed as f64),
            delivery_rate: rate(measured.delivered as f64),
            operation_rate: rate(measured.operations as f64),
            operations: total.operations,
            published: total.published,
            confirmed: total.confirmed,
            nacked: total.nacked,
            returned: total.returned,
            delivered: total.delivered,
            delivery_latency: Latency::of(&measured.delivery),
            confirm_latency: Latency::of(&measured.confirm),
            round_trip_latency: Latency::of(&measured.round_trip),
            generator_busy: rate(seconds(self.busy)).min(1.0),
            broker_cpu: usage.map(|((from, first), (until, last))| {
                (last.cpu_seconds - first.cpu_seconds) / seconds(until - from)
            }),
            broker_resident_bytes: usage.map(|(_, (_, last))| last.resident_bytes),
            intervals: self.intervals,
            ..Outcome::default()
        };
        (outcome, total)
    }
}
