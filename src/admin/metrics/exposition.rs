//! Writing values in Prometheus's exposition format.

use std::borrow::Borrow;
use std::fmt;

use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use crate::stats::Histogram;

pub(super) type Labels = Vec<(&'static str, String)>;

/// A metric's name, its help, and how to read its value from a report.
pub(super) type Metric<T> = (&'static str, &'static str, fn(&T) -> u64);

/// Whether a scrape sums the queues, or has a sample for each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Detail {
    Aggregated,
    PerObject,
}

/// The upper bounds of a histogram's buckets.
pub(super) struct Bounds {
    pub values: &'static [u64],
    /// How many of the values' unit make the metric's: 1,000 for milliseconds shown as seconds.
    pub per_unit: f64,
}

/// Writes one family of samples at a time. A counter's name gains `_total`.
pub(super) struct MetricsWriter<'a>(DescriptorEncoder<'a>);

impl<'a> MetricsWriter<'a> {
    pub(super) fn new(encoder: DescriptorEncoder<'a>) -> Self {
        Self(encoder)
    }

    pub(super) fn gauge(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        let family = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        ConstGauge::new(value).encode(family)
    }

    pub(super) fn counter(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        let family = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        ConstCounter::new(value).encode(family)
    }

    pub(super) fn gauges(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (impl Borrow<Labels>, f64)>,
    ) -> fmt::Result {
        self.family(MetricType::Gauge, name, help, samples, ConstGauge::new)
    }

    pub(super) fn counters(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (impl Borrow<Labels>, f64)>,
    ) -> fmt::Result {
        self.family(MetricType::Counter, name, help, samples, ConstCounter::new)
    }

    fn family<M: EncodeMetric>(
        &mut self,
        kind: MetricType,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (impl Borrow<Labels>, f64)>,
        metric: fn(f64) -> M,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        let mut samples = samples.into_iter();
        samples.try_for_each(|(labels, value)| {
            metric(value).encode(family.encode_family(labels.borrow())?)
        })
    }

    pub(super) fn histograms<const BUCKETS: usize>(
        &mut self,
        name: &str,
        help: &str,
        Bounds { values, per_unit }: Bounds,
        samples: impl IntoIterator<Item = (impl Borrow<Labels>, Histogram<BUCKETS>)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Histogram)?;
        samples.into_iter().try_for_each(|(labels, Histogram { buckets, sum })| {
            let bounds = values.iter().map(|&bound| bound as f64 / per_unit).chain([f64::MAX]);
            let (sum, count) = (sum as f64 / per_unit, buckets.iter().sum());
            let buckets: Vec<_> = bounds.zip(buckets).collect();
            family
                .encode_family(labels.borrow())?
                .encode_histogram::<NoLabelSet>(sum, count, &buckets, None)
        })
    }
}
