//! The figures of one exchange.

use std::time::Instant;

use serde_json::Value;

use super::rates::{Growth, RateCounters};
use crate::stats::{Counts, Event, ExchangeCount};

/// The fields of an exchange's `message_stats`, and the event that each counts.
pub(super) const EXCHANGE_FIELDS: &[(&str, &[Event])] =
    &[("publish_in", &[Event::Publish]), ("publish_out", &[Event::Route])];

/// An exchange has these once something has been published to it.
pub(in crate::admin) struct ExchangeStats {
    /// Of this node's clients.
    totals: ExchangeCount,
    /// The [`EXCHANGE_FIELDS`] of all nodes.
    rates: RateCounters<2>,
}

impl ExchangeStats {
    pub(super) fn new(began: Instant) -> Self {
        Self { totals: ExchangeCount::default(), rates: RateCounters::new(began) }
    }

    pub(super) fn record(&mut self, more: ExchangeCount) {
        let totals = &mut self.totals;
        totals.published += more.published;
        totals.routed += more.routed;
        totals.to_confirm += more.to_confirm;
        totals.returned += more.returned;
        totals.dropped += more.dropped;
        self.rates.grow([0; 2], [more.published, more.routed], Growth::Recent);
    }

    /// This node's part of the [`EXCHANGE_FIELDS`].
    pub(super) fn own_part(&self) -> [u64; 2] {
        [self.totals.published, self.totals.routed]
    }

    pub(super) fn record_other_part(&mut self, old: [u64; 2], new: [u64; 2], growth: Growth) {
        self.rates.grow(old, new, growth);
    }

    /// The events that the [`EXCHANGE_FIELDS`] count.
    pub(super) fn events_of_cluster(&self) -> Counts {
        let mut counts = Counts::default();
        [counts[Event::Publish], counts[Event::Route]] = self.rates.totals();
        counts
    }

    pub(super) fn end_interval(&mut self, now: Instant) {
        self.rates.end_interval(now);
    }

    /// Of this node.
    pub(in crate::admin) fn events(&self) -> Counts {
        let mut counts = Counts::default();
        counts[Event::Publish] = self.totals.published;
        counts[Event::Route] = self.totals.routed;
        counts[Event::Confirm] = self.totals.to_confirm;
        counts[Event::ReturnUnroutable] = self.totals.returned;
        counts[Event::DropUnroutable] = self.totals.dropped;
        counts
    }

    pub(in crate::admin) fn message_stats(&self) -> Value {
        self.rates.json(std::array::from_fn(|at| EXCHANGE_FIELDS[at].0))
    }
}
