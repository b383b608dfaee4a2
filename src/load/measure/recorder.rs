//! Joins the workers' samples into intervals, and the intervals into an outcome.

use std::collections::BTreeMap;

use super::measurements::Measurements;
use super::outcome::{Interval, Latency, RunOutcome};
use super::process::ProcessUsage;
use super::sampling::{Sample, Sampling};
use crate::load::clock::{Nanos, seconds};

/// A function that is called with each interval as it ends.
pub type Observer<'a> = &'a mut dyn FnMut(&Interval, &Measurements);

/// An interval on which not every worker has reported yet.
#[derive(Default)]
struct OpenInterval {
    reported: usize,
    joined: Sample,
}

#[derive(Clone, Copy)]
struct UsageReading {
    at: Nanos,
    usage: ProcessUsage,
}

pub struct Recorder<'a> {
    sampling: Sampling,
    workers: usize,
    broker_pid: Option<u32>,
    observer: Observer<'a>,
    /// The key is the start of the interval.
    open: BTreeMap<Nanos, OpenInterval>,
    intervals: Vec<Interval>,
    total: Measurements,
    /// The counts of the measured time. Its latencies include the drain's, so a last stall shows.
    measured: Measurements,
    /// The busiest worker's work in the measured time.
    busy: Nanos,
    /// The broker's usage where measuring began and where it has got to.
    first_usage: Option<UsageReading>,
    last_usage: Option<UsageReading>,
}

impl<'a> Recorder<'a> {
    pub fn new(
        sampling: Sampling,
        workers: usize,
        broker_pid: Option<u32>,
        observer: Observer<'a>,
    ) -> Self {
        let mut recorder = Self {
            sampling,
            workers,
            broker_pid,
            observer,
            open: BTreeMap::new(),
            intervals: Vec::new(),
            total: Measurements::default(),
            measured: Measurements::default(),
            busy: 0,
            first_usage: None,
            last_usage: None,
        };
        recorder.first_usage = recorder.usage_now();
        recorder
    }

    fn usage_now(&self) -> Option<UsageReading> {
        Some(UsageReading {
            at: self.sampling.clock.now(),
            usage: ProcessUsage::of(self.broker_pid?)?,
        })
    }

    pub fn add(&mut self, sample: &Sample) {
        self.total.add(&sample.measurements);
        let OpenInterval { reported, joined } = self.open.entry(sample.start).or_default();
        *reported += 1;
        joined.start = sample.start;
        joined.end = joined.end.max(sample.end);
        joined.busy = joined.busy.max(sample.busy);
        joined.measurements.add(&sample.measurements);
        if *reported == self.workers {
            self.close_oldest();
        }
    }

    fn close_oldest(&mut self) {
        let Some((_, OpenInterval { joined: Sample { start, end, busy, measurements }, .. })) =
            self.open.pop_first()
        else {
            return;
        };
        let Sampling { clock, measure_from, measure_until, .. } = self.sampling;
        let is_measured = (measure_from..measure_until).contains(&start);
        if is_measured {
            self.measured.add(&measurements);
            self.busy += busy;
            self.last_usage = self.usage_now().or(self.last_usage);
        } else if start < measure_from {
            self.first_usage = self.usage_now();
        } else {
            self.measured.add_latencies(&measurements);
        }
        let kinds = [&measurements.round_trip, &measurements.delivery, &measurements.confirm];
        let latencies = kinds.into_iter().map(|kind| &kind.0).find(|kind| !kind.is_empty());
        let interval = Interval {
            start: seconds(start - clock.start),
            seconds: seconds(end - start),
            is_measured,
            published: measurements.published,
            confirmed: measurements.confirmed,
            delivered: measurements.delivered,
            operations: measurements.operations,
            p50_and_p99: latencies.map(|histogram| {
                [0.5, 0.99]
                    .map(|quantile| histogram.value_at_quantile(quantile) as f64 / 1e3)
                    .into()
            }),
        };
        (self.observer)(&interval, &measurements);
        self.intervals.push(interval);
    }

    /// Returns the outcome and the totals. If a count, an error or the user stopped the run before
    /// its time was up, measuring ends with the last message.
    pub fn finish(mut self, stopped_at: Nanos) -> (RunOutcome, Measurements) {
        let ran_its_time = stopped_at >= self.sampling.measure_until;
        while !self.open.is_empty() {
            self.close_oldest();
        }
        let (total, measured) = (self.total, self.measured);
        let end = if ran_its_time { self.sampling.measure_until } else { measured.last_activity };
        let span = seconds(end.saturating_sub(self.sampling.measure_from));
        let rate = |count: f64| if span > 0.0 { count / span } else { 0.0 };
        let usage = self.first_usage.zip(self.last_usage);
        let outcome = RunOutcome {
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
            broker_cpu: usage.map(|(first, last)| {
                (last.usage.cpu_seconds - first.usage.cpu_seconds) / seconds(last.at - first.at)
            }),
            broker_resident_bytes: usage.map(|(_, last)| last.usage.resident_bytes),
            intervals: self.intervals,
            ..RunOutcome::default()
        };
        (outcome, total)
    }
}
