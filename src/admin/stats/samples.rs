//! The history as RabbitMQ's API shows it: `samples`, `avg` and `avg_rate` in a `_details` field,
//! for a query such as `lengths_age=60&lengths_incr=5`.

use std::time::{Instant, SystemTime};

use serde_json::{Value, json};

use super::history::{FIGURES, History, RESOURCE_FIELDS, Subject};
use super::series::{KEPT_S, Series};
use super::{DEPTH_FIELDS, EXCHANGE_FIELDS, message_stats};
use crate::admin::failure::Failure;
use crate::admin::json::merged;
use crate::admin::query::Query;
use crate::base::ids::Name;
use crate::base::limits::SAMPLE_STEPS_MAX;
use crate::stats::{EVENTS, Event};

/// How far back a request looks, and in what steps.
#[derive(Clone, Copy)]
struct Range {
    age_s: u64,
    step_s: u64,
}

impl Range {
    fn parse(query: &Query, prefix: &str) -> Result<Option<Self>, Failure> {
        let number = |suffix| query.number(&format!("{prefix}_{suffix}"), u32::MAX as usize);
        let Some((age_s, step_s)) = number("age")?.zip(number("incr")?) else { return Ok(None) };
        let range = Self { age_s: age_s as u64, step_s: step_s as u64 };
        if range.steps() > SAMPLE_STEPS_MAX {
            return Err(Failure::bad(format_args!(
                "{prefix}_age may be at most {SAMPLE_STEPS_MAX} times {prefix}_incr"
            )));
        }
        Ok(Some(range))
    }

    fn steps(self) -> u64 {
        self.age_s / self.step_s
    }

    /// The newest first: now, and then whole multiples of the step, at which a series is exact.
    /// They reach back by the age, or to the first point if that is later.
    fn times_s(self, now_s: u64, first_s: u64) -> impl Iterator<Item = u64> {
        let oldest_s = now_s.saturating_sub(self.age_s.min(KEPT_S));
        std::iter::successors(Some(now_s), move |&at_s| {
            (at_s > oldest_s.max(first_s))
                .then(|| ((at_s - 1) / self.step_s * self.step_s).max(first_s))
        })
    }
}

/// What a request asks of the history.
pub(in crate::admin) struct Sampling {
    lengths: Option<Range>,
    rates: Option<Range>,
    resources: Option<Range>,
    /// The time of day at which the history's seconds begin.
    origin_ms: u64,
}

impl Sampling {
    pub(in crate::admin) fn parse(query: &Query, started: Instant) -> Result<Self, Failure> {
        let origin = (SystemTime::now() - started.elapsed()).duration_since(SystemTime::UNIX_EPOCH);
        Ok(Self {
            lengths: Range::parse(query, "lengths")?,
            rates: Range::parse(query, "msg_rates")?,
            resources: Range::parse(query, "node_stats")?,
            origin_ms: origin.unwrap_or_default().as_secs() * 1000,
        })
    }

    /// How many steps it asks for, of a queue's or an exchange's figures.
    pub(in crate::admin) fn steps(&self) -> u64 {
        self.lengths.iter().chain(&self.rates).map(|range| 1 + range.steps()).sum()
    }

    /// Adds to the depths and the `message_stats` that the record has.
    pub(in crate::admin) fn add_to(
        &self,
        record: &mut Value,
        history: &History,
        subject: &Subject,
    ) {
        let series = history.of(subject);
        self.add_depths(record, history, series.as_slice());
        self.add_rates(record, history, series.as_slice());
    }

    /// For the overview of some vhosts, or else of the whole broker.
    pub(in crate::admin) fn add_to_overview<'a>(
        &self,
        record: &mut Value,
        history: &History,
        vhosts: Option<impl Iterator<Item = &'a Name>>,
    ) {
        let series: Vec<_> = match vhosts {
            Some(names) => {
                names.filter_map(|name| history.of(&Subject::Vhost(name.clone()))).collect()
            }
            None => vec![history.of_broker()],
        };
        self.add_depths(&mut record["queue_totals"], history, &series);
        self.add_rates(record, history, &series);
    }

    pub(in crate::admin) fn add_to_node(&self, record: &mut Value, history: &History) {
        let Some(range) = self.resources else { return };
        for (at, name) in RESOURCE_FIELDS.into_iter().enumerate() {
            self.add(record, name, range, history, &[history.of_resources()], |it| it[at]);
        }
    }

    fn add_depths(&self, record: &mut Value, history: &History, series: &[&Series<FIGURES>]) {
        let Some(range) = self.lengths else { return };
        for (at, name) in (EVENTS..).zip(DEPTH_FIELDS) {
            self.add(record, name, range, history, series, |it| it[at]);
        }
    }

    fn add_rates(&self, record: &mut Value, history: &History, series: &[&Series<FIGURES>]) {
        let Some((range, stats)) = self.rates.zip(record.get_mut("message_stats")) else { return };
        for &(name, events) in message_stats::FIELDS.iter().chain(EXCHANGE_FIELDS) {
            let sum =
                |it: &[u64; FIGURES]| events.iter().map(|&event: &Event| it[event as usize]).sum();
            self.add(stats, name, range, history, series, sum);
        }
    }

    /// Adds the sum of the series to the `_details` of `name`, if the record has those.
    fn add<const N: usize>(
        &self,
        record: &mut Value,
        name: &str,
        range: Range,
        history: &History,
        series: &[&Series<N>],
        figure: impl Fn(&[u64; N]) -> u64,
    ) {
        let Some(details) = record.get_mut(format!("{name}_details")) else { return };
        let Some(first_s) = series.iter().filter_map(|it| it.first_s()).min() else { return };
        let sum = |at_s| series.iter().filter_map(|it| it.at(at_s)).map(&figure).sum::<u64>();
        let times_s = range.times_s(history.now_s(), first_s);
        let times_s = times_s.filter(|&at_s| !history.lacks(at_s, range.step_s));
        let samples: Vec<_> = times_s.map(|at_s| (at_s, sum(at_s))).collect();
        let Some((newest, oldest)) = samples.first().zip(samples.last()) else { return };
        let mean = samples.iter().map(|it| it.1 as f64).sum::<f64>() / samples.len() as f64;
        let rate = (newest.1 as f64 - oldest.1 as f64) / (newest.0 - oldest.0).max(1) as f64;
        let shown = samples.iter().map(
            |(at_s, sample)| json!({"sample": sample, "timestamp": self.origin_ms + at_s * 1000}),
        );
        let more = json!({"samples": shown.collect::<Value>(), "avg": mean, "avg_rate": rate});
        *details = merged(details.take(), more);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_cover_the_age_or_all_that_is_known() {
        let times = |now_s, first_s| {
            Vec::from_iter(Range { age_s: 60, step_s: 60 }.times_s(now_s, first_s))
        };
        assert_eq!(times(120, 0), [120, 60]);
        assert_eq!(times(125, 0), [125, 120, 60]);
        assert_eq!(times(125, 100), [125, 120, 100]);
        assert_eq!(times(0, 0), [0]);
    }
}
