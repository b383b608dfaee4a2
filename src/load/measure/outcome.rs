//! The results of one run, as they are printed, stored and plotted.

use serde::{Deserialize, Serialize};

use super::measurements::Latencies;
use crate::load::workload::settings::Workload;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "verdict")]
pub enum Verdict {
    Passed,
    Breached { messages: u64 },
    NotApplied { reason: String },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    /// What must not happen to a message.
    pub name: String,
    #[serde(flatten)]
    pub verdict: Verdict,
}

/// Percentiles of a latency, in microseconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Latency {
    pub count: u64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p99_9: f64,
    pub p99_99: f64,
    pub max: f64,
    /// Pairs of nines and latency, where 2 nines are the 99th percentile.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub curve: Vec<(f64, f64)>,
}

impl Latency {
    pub fn of(Latencies(histogram): &Latencies) -> Option<Self> {
        let at = |quantile| histogram.value_at_quantile(quantile) as f64 / 1e3;
        // The curve ends where there are too few samples to tell a percentile from the maximum.
        let nines = (0..=50).map(|step| f64::from(step) / 10.0);
        let nines = nines.take_while(|nines| 10f64.powf(*nines) <= histogram.len() as f64);
        (!histogram.is_empty()).then(|| Self {
            count: histogram.len(),
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            p99_9: at(0.999),
            p99_99: at(0.9999),
            max: at(1.0),
            curve: nines.map(|nines| (nines, at(1.0 - 10f64.powf(-nines)))).collect(),
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Interval {
    /// Seconds since the run began, warm-up included.
    pub start: f64,
    pub seconds: f64,
    /// Whether it counts toward the rates: it is neither warm-up nor the drain at the end.
    pub is_measured: bool,
    pub published: u64,
    pub confirmed: u64,
    pub delivered: u64,
    #[serde(default)]
    pub operations: u64,
    /// Percentiles of the latency that `RunOutcome::latency` returns, in microseconds.
    pub p50_and_p99: Option<(f64, f64)>,
}

/// The longest pauses that any of some connections saw, in microseconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pauses {
    pub connections: usize,
    pub confirms: Option<f64>,
    pub deliveries: Option<f64>,
}

/// What became of a run that was ready to reconnect.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failover {
    pub reconnections: u64,
    /// Why the first of them was needed.
    pub first_cause: Option<String>,
    /// Messages that were sent again, since they were unconfirmed or nacked.
    pub resent: u64,
    /// The repeats and the late messages that are no breach.
    pub repeated: u64,
    pub late: u64,
    /// The connections that were never lost, and the others.
    pub stayed: Pauses,
    pub moved: Pauses,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunOutcome {
    pub workload: Workload,
    /// The broker's URI, without a login.
    pub uri: String,
    /// The name and version that the broker gave.
    pub product: String,
    pub generator_cpus: Vec<usize>,
    /// How long was measured.
    pub seconds: f64,
    /// Messages a second while measuring.
    pub publish_rate: f64,
    pub confirm_rate: f64,
    pub delivery_rate: f64,
    /// The operations of `--churn`, each second while measuring and in the whole run.
    #[serde(default)]
    pub operation_rate: f64,
    #[serde(default)]
    pub operations: u64,
    /// Messages in the whole run.
    pub published: u64,
    pub confirmed: u64,
    pub nacked: u64,
    pub returned: u64,
    pub delivered: u64,
    /// Messages that were due before the end, but could not be sent.
    pub unsent: u64,
    pub delivery_latency: Option<Latency>,
    pub confirm_latency: Option<Latency>,
    pub round_trip_latency: Option<Latency>,
    /// The share of its time that the generator's busiest thread worked.
    pub generator_busy: f64,
    /// Cores that the broker's process used, if it is known.
    pub broker_cpu: Option<f64>,
    pub broker_resident_bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failover: Option<Failover>,
    pub checks: Vec<Check>,
    /// What a reader must know to trust the figures.
    pub notes: Vec<String>,
    /// Why the run ended early.
    pub error: Option<String>,
    pub intervals: Vec<Interval>,
}

impl RunOutcome {
    pub fn rate(&self) -> f64 {
        self.workload.headline(self.operation_rate, self.delivery_rate, self.publish_rate)
    }

    /// The headline latency: the longest path that was timed.
    pub fn latency(&self) -> Option<&Latency> {
        let kinds = [&self.round_trip_latency, &self.delivery_latency, &self.confirm_latency];
        kinds.into_iter().flatten().next()
    }

    /// Nanoseconds of the broker's CPU for each message of the headline rate.
    pub fn broker_nanos_each(&self) -> Option<f64> {
        self.broker_cpu.filter(|_| self.rate() > 0.0).map(|cores| cores * 1e9 / self.rate())
    }

    /// Whether at most one message in a hundred was still overdue at the end of a paced run.
    pub fn has_kept_pace(&self) -> bool {
        let publishers = self.workload.producers as f64;
        let allowance = |rate: f64| publishers * (rate * self.seconds / 100.0).max(1.0);
        self.workload.publish_rate().is_some_and(|rate| self.unsent as f64 <= allowance(rate))
    }

    /// A paced generator can be busy with small writes long before it is at its limit.
    pub fn is_generator_bound(&self) -> bool {
        // A run of a few messages is over before anything has to wait.
        self.generator_busy > 0.9 && self.seconds >= 0.05 && !self.has_kept_pace()
    }

    pub fn is_sound(&self) -> bool {
        let is_breach = |check: &Check| matches!(check.verdict, Verdict::Breached { .. });
        self.error.is_none() && !self.checks.iter().any(is_breach)
    }
}
