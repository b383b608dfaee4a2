//! Counters, and the rates at which they grow.

use std::time::{Duration, Instant};

use serde::ser::{SerializeMap, Serializer};
use serde_json::Value;

use crate::base::limits::RATE_INTERVAL_MS;

/// The length of an interval, unless it is too short to give steady rates.
pub(super) fn steady_span(began: Instant, now: Instant) -> Option<Duration> {
    Some(now - began).filter(|&span| span >= Duration::from_millis(RATE_INTERVAL_MS / 2))
}

/// When counters have grown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Growth {
    Recent,
    /// Over a time that is not known, so it adds nothing to a rate.
    Past,
}

/// `N` counters whose rates are measured over the same intervals.
#[derive(Clone, Copy)]
pub(in crate::admin) struct RateCounters<const N: usize> {
    totals: [u64; N],
    /// Growth per second over the last whole interval.
    rates: [f32; N],
    /// The length of that interval, if there has been one.
    span_ms: Option<u32>,
    /// The totals when the current interval began.
    base: [u64; N],
    began: Instant,
}

impl<const N: usize> RateCounters<N> {
    /// For counters that were zero at `began`.
    pub(in crate::admin) fn new(began: Instant) -> Self {
        Self { totals: [0; N], rates: [0.0; N], span_ms: None, base: [0; N], began }
    }

    /// For rates that were measured elsewhere.
    pub(super) fn of(totals: [u64; N], rates: [f32; N], now: Instant) -> Self {
        Self { totals, rates, span_ms: None, base: totals, began: now }
    }

    pub(super) fn totals(&self) -> [u64; N] {
        self.totals
    }

    pub(in crate::admin) fn set_totals(&mut self, totals: [u64; N]) {
        self.totals = totals;
    }

    /// One of the counters that these are the sum of has gone from `old` to `new`.
    pub(super) fn grow(&mut self, old: [u64; N], new: [u64; N], growth: Growth) {
        for index in 0..N {
            let more = new[index].wrapping_sub(old[index]);
            self.totals[index] = self.totals[index].wrapping_add(more);
            if growth == Growth::Past {
                self.base[index] = self.base[index].wrapping_add(more);
            }
        }
    }

    pub(in crate::admin) fn per_second(&self, index: usize) -> f32 {
        self.rates[index]
    }

    pub(in crate::admin) fn span_ms(&self) -> Option<u32> {
        self.span_ms
    }

    /// Ends the interval and works out its rates, unless it is too short to give steady ones.
    pub(super) fn end_interval(&mut self, now: Instant) {
        if let Some(span) = steady_span(self.began, now) {
            let grown =
                |index: usize| self.totals[index].wrapping_sub(self.base[index]).cast_signed();
            self.rates = std::array::from_fn(|index| grown(index) as f32 / span.as_secs_f32());
            self.span_ms = Some(span.as_millis().try_into().unwrap_or(u32::MAX));
            (self.base, self.began) = (self.totals, now);
        }
    }

    pub(super) fn add(&mut self, other: &Self) {
        for index in 0..N {
            self.totals[index] += other.totals[index];
            self.rates[index] += other.rates[index];
        }
    }

    pub(in crate::admin) fn json(&self, names: [&'static str; N]) -> Value {
        let readings = names.into_iter().zip(self.totals).zip(self.rates);
        let readings =
            readings.map(|((name, total), per_second)| Reading { name, total, per_second });
        write_readings(readings, serde_json::value::Serializer).expect("keys are strings")
    }
}

/// One counter's value and rate, with its name in the API.
pub(in crate::admin) struct Reading {
    pub name: &'static str,
    pub total: u64,
    pub per_second: f32,
}

/// The API gives rates to one decimal place.
pub(in crate::admin) fn rounded(per_second: f32) -> f64 {
    (f64::from(per_second) * 10.0).round() / 10.0
}

/// The value of a `_details` field.
#[derive(serde::Serialize)]
pub(in crate::admin) struct Rate {
    rate: f64,
}

impl Rate {
    pub(in crate::admin) fn new(per_second: f32) -> Self {
        Self { rate: rounded(per_second) }
    }
}

/// Writes RabbitMQ's form: `{"ack": 7, "ack_details": {"rate": 0.2}}`.
pub(super) fn write_readings<S: Serializer>(
    readings: impl IntoIterator<Item = Reading>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let mut map = serializer.serialize_map(None)?;
    for Reading { name, total, per_second } in readings {
        map.serialize_entry(name, &total)?;
        map.serialize_entry(&format_args!("{name}_details"), &Rate::new(per_second))?;
    }
    map.end()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_that_of_the_last_whole_interval() {
        let start = Instant::now();
        let mut counters = RateCounters::new(start);
        for (seconds, total, rate) in
            [(1, 10, 0.0), (5, 50, 10.0), (6, 60, 10.0), (10, 60, 2.0), (15, 60, 0.0)]
        {
            counters.totals = [total];
            counters.end_interval(start + Duration::from_secs(seconds));
            assert_eq!(counters.rates, [rate], "after {seconds} s");
        }
    }
}
