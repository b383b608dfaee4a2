//! What happened in a period of time: counts and latency histograms.

use hdrhistogram::Histogram;

use crate::load::clock::Nanos;

/// Latencies in nanoseconds, to three significant digits.
#[derive(Clone)]
pub struct Latencies(pub Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new(3).expect("three digits are in range"))
    }
}

impl Latencies {
    #[inline]
    pub fn record(&mut self, latency: Nanos, count: u64) {
        if count > 0 {
            self.0.record_n(latency, count).expect("the histogram grows as needed");
        }
    }

    fn add(&mut self, other: &Self) {
        self.0.add(&other.0).expect("the histogram grows as needed");
    }
}

#[derive(Clone, Default)]
pub struct Measurements {
    pub published: u64,
    pub confirmed: u64,
    pub nacked: u64,
    /// The nacked messages that are not sent again.
    pub refused: u64,
    /// Messages that were sent again. They count as `published` only once.
    pub resent: u64,
    pub returned: u64,
    pub delivered: u64,
    pub replies: u64,
    /// What a run of churn does in place of moving messages.
    pub operations: u64,
    pub corrupt: u64,
    /// How often the broker sent `connection.blocked`.
    pub blocks: u64,
    pub delivery: Latencies,
    pub confirm: Latencies,
    pub round_trip: Latencies,
    /// When a message was last sent, confirmed or received.
    pub last_activity: Nanos,
}

impl Measurements {
    /// A number that grows whenever a message moves.
    pub fn movements(&self) -> u64 {
        self.published + self.confirmed + self.refused + self.delivered + self.replies
    }

    pub fn add(&mut self, other: &Self) {
        self.published += other.published;
        self.confirmed += other.confirmed;
        self.nacked += other.nacked;
        self.refused += other.refused;
        self.resent += other.resent;
        self.returned += other.returned;
        self.delivered += other.delivered;
        self.replies += other.replies;
        self.operations += other.operations;
        self.corrupt += other.corrupt;
        self.blocks += other.blocks;
        self.last_activity = self.last_activity.max(other.last_activity);
        self.add_latencies(other);
    }

    pub fn add_latencies(&mut self, other: &Self) {
        self.delivery.add(&other.delivery);
        self.confirm.add(&other.confirm);
        self.round_trip.add(&other.round_trip);
    }
}
