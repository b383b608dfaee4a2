//! The metrics of the broker as a whole.

use std::fmt;

use super::exposition::{Bounds, Detail, MetricsWriter};
use crate::admin::broker::{Broker, VERSION};
use crate::admin::stats::{CHURN, DELIVERIES, ManagementDb, NodeTotals, sum};
use crate::base::memory::{Pool, Use};
use crate::protocol::amqp091::server::RABBITMQ_LEVEL;
use crate::runtime::host::Usage;
use crate::stats::{Event, Histogram, SIZE_BOUNDS_BYTES};

/// The middle of each name, its help, and the events that it sums.
const MESSAGES: &[(&str, &str, &[Event])] = &[
    ("received", "Messages from publishers", &[Event::Publish]),
    ("received_confirm", "Messages from publishers that want confirms", &[Event::PublishToConfirm]),
    ("routed", "Copies of messages sent to queues", &[Event::Route]),
    ("confirmed", "Publishes answered with an ack or a nack", &[Event::Confirm]),
    ("unroutable_dropped", "Unroutable messages dropped", &[Event::DropUnroutable]),
    ("unroutable_returned", "Unroutable messages returned", &[Event::ReturnUnroutable]),
    ("delivered", "Messages delivered", DELIVERIES),
    ("delivered_consume_manual_ack", "Messages delivered to consumers that ack", &[Event::Deliver]),
    (
        "delivered_consume_auto_ack",
        "Messages delivered to no-ack consumers",
        &[Event::DeliverNoAck],
    ),
    ("delivered_get_manual_ack", "Messages fetched by gets that ack", &[Event::Get]),
    ("delivered_get_auto_ack", "Messages fetched by no-ack gets", &[Event::GetNoAck]),
    ("get_empty", "Gets that found no message", &[Event::GetEmpty]),
    ("redelivered", "Messages delivered again", &[Event::Redeliver]),
    ("acknowledged", "Messages acknowledged", &[Event::Ack]),
];

pub(super) fn write_node(
    broker: &Broker,
    totals: &NodeTotals,
    db: &ManagementDb,
    detail: Detail,
    out: &mut MetricsWriter,
) -> fmt::Result {
    let process = Usage::now();
    let identity = vec![
        ("rabbitmq_node", broker.node.clone()),
        ("rabbitmq_cluster", broker.cluster_name(&db.topology)),
        (
            "rabbitmq_endpoint",
            if detail == Detail::PerObject { "per-object" } else { "aggregated" }.into(),
        ),
    ];
    out.gauges("rabbitmq_identity_info", "The node and its cluster", [(&identity, 1.0)])?;
    let build = [
        ("rabbitmq_version", RABBITMQ_LEVEL),
        ("product_name", "leveret"),
        ("product_version", VERSION),
    ];
    let build = build.map(|(name, value)| (name, value.into())).into();
    out.gauges("rabbitmq_build_info", "The versions", [(&build, 1.0)])?;
    let settings = &broker.handle.settings;
    let gauges = [
        (
            "rabbitmq_erlang_uptime_seconds",
            "Time since the start",
            broker.started.elapsed().as_secs(),
        ),
        ("rabbitmq_connections", "Open connections", totals.sum(|it| it.connections)),
        ("rabbitmq_channels", "Open channels", totals.sum(|it| it.channels)),
        ("rabbitmq_consumers", "Consumers", totals.sum(|it| it.consumers)),
        ("rabbitmq_queues", "Queues", db.queue_count() as u64),
        ("rabbitmq_process_resident_memory_bytes", "Memory in use", process.resident_bytes),
        (
            "rabbitmq_resident_memory_limit_bytes",
            "The memory limit",
            settings.memory_limit_bytes as u64,
        ),
        ("rabbitmq_disk_space_available_bytes", "Free disk space", broker.handle.free_disk_bytes()),
        (
            "rabbitmq_disk_space_available_limit_bytes",
            "Publishers are blocked below this",
            settings.disk_floor_bytes,
        ),
        (
            "rabbitmq_alarms_free_disk_space_watermark",
            "Whether they are",
            totals.is_disk_full().into(),
        ),
        ("rabbitmq_process_open_fds", "Open files and sockets", process.open_files),
        ("rabbitmq_process_max_fds", "The limit on those", process.open_files_max),
        ("leveret_queues_damaged", "Queues stopped by damaged files", db.backlog.damaged),
    ];
    gauges.into_iter().try_for_each(|(name, help, value)| out.gauge(name, help, value))?;
    write_account(&broker.handle.memory, out)?;
    CHURN.iter().try_for_each(|it| out.counter(it.metric, it.help, totals.sum(it.value)))
}

fn write_account(pool: &Pool, out: &mut MetricsWriter) -> fmt::Result {
    let uses = Use::all().map(|usage| (vec![("holder", usage.name().into())], usage));
    let each = |bytes: fn(&Pool, Use) -> usize| {
        uses.iter().map(move |(labels, usage)| (labels, bytes(pool, *usage) as f64))
    };
    out.gauges("leveret_memory_bytes", "Memory, by what holds it", each(Pool::lent_bytes))?;
    out.gauges("leveret_memory_share_bytes", "What each may hold", each(Pool::share_bytes))?;
    out.gauge("leveret_memory_short", "Whether caches and windows are cut", pool.is_short().into())
}

pub(super) fn write_messages(totals: &NodeTotals, out: &mut MetricsWriter) -> fmt::Result {
    let protocol = vec![("protocol", "amqp091".into())];
    let (counts, one) = (totals.messages(), |value: u64| [(&protocol, value as f64)]);
    for (name, help, events) in MESSAGES {
        out.counters(&format!("rabbitmq_global_messages_{name}"), help, one(sum(counts, events)))?;
    }
    let (publishers, consumers) = (totals.sum(|it| it.publishers), totals.sum(|it| it.consumers));
    out.gauges("rabbitmq_global_publishers", "Channels that have published", one(publishers))?;
    out.gauges("rabbitmq_global_consumers", "Consumers", one(consumers))?;
    let sizes: Histogram = Histogram {
        buckets: std::array::from_fn(|at| totals.sum(|it| it.counters.sizes.buckets[at])),
        sum: totals.sum(|it| it.counters.sizes.sum),
    };
    let help = "Published bodies, each counted at the mean size of its batch";
    out.histograms(
        "rabbitmq_message_size_bytes",
        help,
        Bounds { values: &SIZE_BOUNDS_BYTES, per_unit: 1.0 },
        [(&protocol, sizes)],
    )
}
