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

/// One of RabbitMQ's metrics, of which each queue, exchange or the like has a value.
pub(super) struct ObjectMetric<T> {
    /// Without the prefix, which depends on the endpoint.
    pub name: &'static str,
    pub help: &'static str,
    pub is_counter: bool,
    /// `None` if the object has no such value.
    pub value: fn(&T) -> Option<f64>,
}

/// Declares a table of [`ObjectMetric`]s.
macro_rules! object_metrics {
    ($($kind:ident $name:literal $help:literal |$it:ident| $value:expr;)*) => {
        &[$($crate::admin::metrics::exposition::ObjectMetric {
            name: $name,
            help: $help,
            is_counter: object_metrics!(@is_counter $kind),
            value: |$it| Some($crate::admin::metrics::exposition::Number::sample($value)),
        },)*]
    };
    (@is_counter counter) => { true };
    (@is_counter gauge) => { false };
}
pub(super) use object_metrics;

pub(super) trait Number {
    fn sample(self) -> f64;
}

impl Number for u64 {
    fn sample(self) -> f64 {
        self as f64
    }
}

impl Number for f64 {
    fn sample(self) -> f64 {
        self
    }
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

    /// Writes each metric with a sample for each of the objects.
    pub(super) fn each<T, I: Iterator<Item = (Labels, T)>>(
        &mut self,
        prefix: &str,
        metrics: &[ObjectMetric<T>],
        objects: impl Fn() -> I,
    ) -> fmt::Result {
        metrics.iter().try_for_each(|metric| {
            let samples = objects().filter_map(|(labels, it)| Some((labels, (metric.value)(&it)?)));
            self.samples_of(prefix, metric, samples)
        })
    }

    /// Writes each metric's sum over the objects.
    pub(super) fn sums<T>(
        &mut self,
        prefix: &str,
        metrics: &[ObjectMetric<T>],
        objects: impl IntoIterator<Item = T>,
    ) -> fmt::Result {
        let mut sums = vec![0.0; metrics.len()];
        for object in objects {
            for (sum, metric) in sums.iter_mut().zip(metrics) {
                *sum += (metric.value)(&object).unwrap_or(0.0);
            }
        }
        let mut all = metrics.iter().zip(sums);
        all.try_for_each(|(metric, sum)| self.samples_of(prefix, metric, [(Labels::new(), sum)]))
    }

    fn samples_of<T>(
        &mut self,
        prefix: &str,
        metric: &ObjectMetric<T>,
        samples: impl IntoIterator<Item = (Labels, f64)>,
    ) -> fmt::Result {
        let name = format!("{prefix}{}", metric.name);
        match metric.is_counter {
            true => self.counters(&name, metric.help, samples),
            false => self.gauges(&name, metric.help, samples),
        }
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
            let bounds = values.iter().map(|&bound| bound as f64 / per_unit).chain([f64::INFINITY]);
            let (sum, count) = (sum as f64 / per_unit, buckets.iter().sum());
            let buckets: Vec<_> = bounds.zip(buckets).collect();
            family
                .encode_family(labels.borrow())?
                .encode_histogram::<NoLabelSet>(sum, count, &buckets, None)
        })
    }
}
