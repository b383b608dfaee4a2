//! The metrics of the vhosts that have a `max-stored-bytes`.

use std::fmt;

use super::exposition::{Labels, Metric, MetricsWriter};
use super::scope::Scope;
use crate::admin::stats::storage_quotas;
use crate::stats::{ShardReport, StorageQuotaReport};

const GAUGES: &[Metric<StorageQuotaReport>] = &[
    ("leveret_vhost_stored_bytes", "What counts against the vhost's quota", |it| it.stored_bytes),
    ("leveret_vhost_max_stored_bytes", "The vhost's quota", |it| it.limit_bytes),
    ("leveret_vhost_blocked", "Whether it blocks the vhost's publishers", |it| {
        it.is_blocked.into()
    }),
];

pub(super) fn write(shards: &[ShardReport], scope: &Scope, out: &mut MetricsWriter) -> fmt::Result {
    let quotas = storage_quotas(shards);
    let blocked = quotas.values().filter(|it| it.is_blocked).count();
    out.gauge("leveret_vhosts_blocked", "Vhosts that their quota blocks", blocked as u64)?;
    if scope.is_aggregated() || quotas.is_empty() {
        return Ok(());
    }
    let rows: Vec<(Labels, _)> =
        quotas.values().map(|it| (vec![("vhost", it.vhost.to_string())], it)).collect();
    GAUGES.iter().try_for_each(|(name, help, value)| {
        out.gauges(name, help, rows.iter().map(|(labels, it)| (labels, value(it) as f64)))
    })
}
