//! Totals, and the rates at which they grow.

use std::time::{Duration, Instant};

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::Value;

use crate::base::limits::RATE_INTERVAL_MS;
use crate::stats::{Counts, EVENTS, Event};

#[derive(Clone, Copy)]
pub(super) struct Meter<const N: usize> {
    pub totals: [u64; N],
    /// A second, over the last whole interval.
    pub rates: [f32; N],
    /// The totals when this interval began.
    base: [u64; N],
    began: Instant,
}

impl<const N: usize> Meter<N> {
    /// For totals that were zero at `began`.
    pub(super) fn new(began: Instant) -> Self {
        Self { totals: [0; N], rates: [0.0; N], base: [0; N], began }
    }

    /// Ends the interval, if it has lasted about long enough.
    pub(super) fn roll(&mut self, now: Instant) {
        let span = now - self.began;
        if span >= Duration::from_millis(RATE_INTERVAL_MS / 2) {
            let grown =
                |index: usize| self.totals[index].wrapping_sub(self.base[index]).cast_signed();
            self.rates = std::array::from_fn(|index| grown(index) as f32 / span.as_secs_f32());
            (self.base, self.began) = (self.totals, now);
        }
    }

    pub(super) fn add(&mut self, other: &Self) {
        for index in 0..N {
            self.totals[index] += other.totals[index];
            self.rates[index] += other.rates[index];
        }
    }

    /// RabbitMQ's form: each total, and its rate under `_details`.
    pub(super) fn json(&self, names: [&str; N]) -> Value {
        figures(
            names.into_iter().enumerate().map(|(at, name)| (name, self.totals[at], self.rates[at])),
        )
    }
}

pub(super) fn rounded(rate: f32) -> f64 {
    (f64::from(rate) * 10.0).round() / 10.0
}

#[derive(serde::Serialize)]
pub(super) struct Rate {
    rate: f64,
}

pub(super) fn rate(rate: f32) -> Rate {
    Rate { rate: rounded(rate) }
}

pub(super) fn figures<'a>(all: impl IntoIterator<Item = (&'a str, u64, f32)>) -> Value {
    write_figures(all, serde_json::value::Serializer).expect("keys are strings")
}

fn write_figures<'a, S: Serializer>(
    all: impl IntoIterator<Item = (&'a str, u64, f32)>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let mut map = serializer.serialize_map(None)?;
    for (name, total, per_second) in all {
        map.serialize_entry(name, &total)?;
        map.serialize_entry(&format_args!("{name}_details"), &rate(per_second))?;
    }
    map.end()
}

pub(super) const DELIVERIES: &[Event] =
    &[Event::Deliver, Event::DeliverNoAck, Event::Get, Event::GetNoAck];

/// The first few are known only to a channel, not to a queue.
const MESSAGE_STATS: &[(&str, &[Event])] = &[
    ("confirm", &[Event::Confirm]),
    ("return_unroutable", &[Event::ReturnUnroutable]),
    ("drop_unroutable", &[Event::DropUnroutable]),
    ("publish", &[Event::Publish]),
    ("deliver_get", DELIVERIES),
    ("deliver", &[Event::Deliver]),
    ("deliver_no_ack", &[Event::DeliverNoAck]),
    ("get", &[Event::Get]),
    ("get_no_ack", &[Event::GetNoAck]),
    ("get_empty", &[Event::GetEmpty]),
    ("redeliver", &[Event::Redeliver]),
    ("ack", &[Event::Ack]),
];
const CHANNEL_ONLY: usize = 3;

pub(super) fn sum(counts: Counts, events: &[Event]) -> u64 {
    events.iter().map(|&event| counts[event]).sum()
}

/// RabbitMQ's `message_stats`.
pub(super) struct MessageStats {
    meter: Meter<EVENTS>,
    left_out: usize,
}

impl Serialize for MessageStats {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        write_figures(self.meter.stats().skip(self.left_out), serializer)
    }
}

impl Meter<EVENTS> {
    pub(super) fn channel_stats(&self) -> MessageStats {
        MessageStats { meter: *self, left_out: 0 }
    }

    pub(super) fn queue_stats(&self) -> MessageStats {
        MessageStats { meter: *self, left_out: CHANNEL_ONLY }
    }

    /// One figure of those, without the cost of the others.
    pub(super) fn stat(&self, name: &str) -> Option<(u64, f32)> {
        self.stats().find(|it| it.0 == name).map(|(_, total, rate)| (total, rate))
    }

    fn stats(&self) -> impl Iterator<Item = (&'static str, u64, f32)> {
        MESSAGE_STATS.iter().map(|&(name, events)| {
            let rate = events.iter().map(|&event| self.rates[event as usize]).sum();
            (name, sum(Counts(self.totals), events), rate)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_that_of_the_last_whole_interval() {
        let start = Instant::now();
        let mut meter = Meter::new(start);
        for (seconds, total, rate) in
            [(1, 10, 0.0), (5, 50, 10.0), (6, 60, 10.0), (10, 60, 2.0), (15, 60, 0.0)]
        {
            meter.totals = [total];
            meter.roll(start + Duration::from_secs(seconds));
            assert_eq!(meter.rates, [rate], "after {seconds} s");
        }
    }
}
