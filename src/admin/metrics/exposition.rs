//! Writing figures that are known already as Prometheus's families of samples.

use std::fmt;

use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use crate::stats::Histogram;

pub(super) type Labels = Vec<(&'static str, String)>;

/// A name, its help, and how to read it from a report.
pub(super) type Figure<T> = (&'static str, &'static str, fn(&T) -> u64);

/// A counter's name gains `_total`.
pub(super) struct Out<'a>(pub DescriptorEncoder<'a>);

impl Out<'_> {
    pub(super) fn gauge(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        let family = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        ConstGauge::new(value).encode(family)
    }

    pub(super) fn counter(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        let family = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        ConstCounter::new(value).encode(family)
    }

    pub(super) fn gauges<'l>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (&'l Labels, f64)>,
    ) -> fmt::Result {
        self.family(MetricType::Gauge, name, help, samples, ConstGauge::new)
    }

    pub(super) fn counters<'l>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (&'l Labels, f64)>,
    ) -> fmt::Result {
        self.family(MetricType::Counter, name, help, samples, ConstCounter::new)
    }

    fn family<'l, M: EncodeMetric>(
        &mut self,
        kind: MetricType,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (&'l Labels, f64)>,
        metric: fn(f64) -> M,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        let mut samples = samples.into_iter();
        samples.try_for_each(|(labels, value)| metric(value).encode(family.encode_family(labels)?))
    }

    /// `per_unit` of the bounds' own units make the one in the name.
    pub(super) fn histograms<'l, const BUCKETS: usize>(
        &mut self,
        name: &str,
        help: &str,
        (bounds, per_unit): (&[u64], f64),
        samples: impl IntoIterator<Item = (&'l Labels, Histogram<BUCKETS>)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Histogram)?;
        samples.into_iter().try_for_each(|(labels, Histogram { buckets, sum })| {
            let bounds = bounds.iter().map(|&bound| bound as f64 / per_unit).chain([f64::MAX]);
            let (sum, count) = (sum as f64 / per_unit, buckets.iter().sum());
            let buckets: Vec<_> = bounds.zip(buckets).collect();
            family.encode_family(labels)?.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)
        })
    }
}
