//! The figures of one exchange.

use std::time::Instant;

use serde_json::Value;

use super::rates::RateCounters;
use crate::stats::{Counts, Event, ExchangeCount};

/// The fields of an exchange's `message_stats`, and the event that each counts.
pub(super) const EXCHANGE_FIELDS: &[(&str, &[Event])] =
    &[("publish_in", &[Event::Publish]), ("publish_out", &[Event::Route])];

/// An exchange has these once something has been published to it.
pub(in crate::admin) struct ExchangeStats {
    totals: ExchangeCount,
    /// For the [`EXCHANGE_FIELDS`].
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
        self.rates.set_totals([totals.published, totals.routed]);
    }

    pub(super) fn end_interval(&mut self, now: Instant) {
        self.rates.end_interval(now);
    }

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
