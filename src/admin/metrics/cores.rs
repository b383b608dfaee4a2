//! The metrics of each core.

use std::fmt;

use super::exposition::{Bounds, Labels, Metric, MetricsWriter};
use crate::stats::{SYNC_BOUNDS_MICROS, ShardReport};

const CORE_COUNTERS: &[Metric<ShardReport>] = &[
    ("leveret_core_handoff_letters", "Commands sent to other cores", |it| {
        it.counters.commands_sent
    }),
    ("leveret_core_handoff_batches", "Batches in which they went", |it| it.counters.envelopes_sent),
    ("leveret_core_dropped_replies", "Direct replies whose requester was gone or behind", |it| {
        it.dropped_replies
    }),
    ("leveret_core_dropped_dead_letters", "Dead letters that no queue took", |it| {
        it.dropped_dead_letters
    }),
    ("leveret_core_dropped_notices", "Traces and events for which there was no room", |it| {
        it.dropped_notices
    }),
];

pub(super) fn write(shards: &[ShardReport], out: &mut MetricsWriter) -> fmt::Result {
    let labels: Vec<Labels> = (0..shards.len()).map(|it| vec![("core", it.to_string())]).collect();
    let each = || labels.iter().zip(shards);

    let busy = each().map(|(labels, it)| (labels, it.busy.as_secs_f64()));
    out.counters("leveret_core_busy_seconds", "CPU time of the core's thread", busy)?;
    let connections = each().map(|(labels, it)| (labels, it.connections as f64));
    out.gauges("leveret_core_connections", "Connections that it serves", connections)?;
    for (name, help, value) in CORE_COUNTERS {
        out.counters(name, help, each().map(|(labels, it)| (labels, value(it) as f64)))?;
    }

    let holders = each().flat_map(|(labels, it)| {
        let with = |holder: &str| [&labels[..], &[("holder", holder.into())]].concat();
        it.memory.map(|(holder, bytes)| (with(holder), bytes as f64))
    });
    let holders: Vec<_> = holders.collect();
    let memory = holders.iter().map(|(labels, bytes)| (labels, *bytes));
    out.gauges("leveret_core_memory_bytes", "Memory, by what holds it", memory)?;

    let syncs = each().map(|(labels, it)| (labels, it.counters.syncs));
    let bounds = Bounds { values: &SYNC_BOUNDS_MICROS, per_unit: 1e6 };
    out.histograms("leveret_core_sync_seconds", "Syncs of its journal", bounds, syncs)
}
