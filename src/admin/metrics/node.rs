//! The metrics of the broker as a whole.

use std::fmt;
use std::time::SystemTime;

use super::exposition::{Bounds, MetricsWriter, ObjectMetric, object_metrics};
use super::queues::queue_type;
use super::scope::{Detail, Scope};
use crate::admin::broker::{Broker, VERSION};
use crate::admin::stats::{CHURN, DELIVERIES, ManagementDb, NodeTotals, sum};
use crate::base::memory::{Pool, Use};
use crate::protocol::amqp091::server::RABBITMQ_LEVEL;
use crate::runtime::host::Usage;
use crate::stats::{DeadLetterStrategy, Deaths, Event, Histogram, Logins, SIZE_BOUNDS_BYTES};
use crate::topology::{QueueDef, QueueKind};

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

const LOGINS: &[ObjectMetric<Logins>] = object_metrics! {
    counter "auth_attempts" "Logins" |it| it.succeeded + it.failed;
    counter "auth_attempts_succeeded" "Logins that succeeded" |it| it.succeeded;
    counter "auth_attempts_failed" "Logins that were refused" |it| it.failed;
};

const DEATHS: &[ObjectMetric<Deaths>] = object_metrics! {
    counter "rejected" "Messages that a client rejected" |it| it.rejected;
    counter "expired" "Messages that outlived their TTL" |it| it.expired;
    counter "maxlen" "Messages that a length limit pushed out" |it| it.max_length;
    counter "delivery_limit" "Messages that came back too often" |it| it.delivery_limit;
};

pub(super) fn write_names(
    node: &str,
    cluster: &str,
    detail: Detail,
    out: &mut MetricsWriter,
) -> fmt::Result {
    let identity = vec![
        ("rabbitmq_node", node.into()),
        ("rabbitmq_cluster", cluster.into()),
        ("rabbitmq_endpoint", detail.name().into()),
    ];
    out.gauges("rabbitmq_identity_info", "The node and its cluster", [(&identity, 1.0)])?;
    let build = [
        ("rabbitmq_version", RABBITMQ_LEVEL),
        ("product_name", "leveret"),
        ("product_version", VERSION),
    ];
    let build = build.map(|(name, value)| (name, value.into())).into();
    out.gauges("rabbitmq_build_info", "The versions", [(&build, 1.0)])
}

/// Writes those of RabbitMQ's families that are about the node.
pub(super) fn write_families(
    broker: &Broker,
    totals: &NodeTotals,
    scope: &Scope,
    out: &mut MetricsWriter,
) -> fmt::Result {
    let (process, settings, prefix) = (Usage::now(), &broker.handle.settings, scope.prefix());
    let used = [
        ("process_resident_memory_bytes", "Memory in use", process.resident_bytes),
        ("disk_space_available_bytes", "Free disk space", broker.handle.free_disk_bytes()),
        ("process_open_fds", "Open files and sockets", process.open_files),
    ];
    let limits = [
        ("resident_memory_limit_bytes", "The memory limit", settings.memory_limit_bytes as u64),
        (
            "disk_space_available_limit_bytes",
            "Publishers are blocked below this",
            settings.disk_floor_bytes,
        ),
        ("process_max_fds", "The limit on open files", process.open_files_max),
        ("erlang_uptime_seconds", "Time since the start", broker.started.elapsed().as_secs()),
    ];
    let used = used.into_iter().filter(|_| scope.has("node_coarse_metrics"));
    for (name, help, value) in used.chain(limits.into_iter().filter(|_| scope.has("node_metrics")))
    {
        out.gauge(&format!("{prefix}{name}"), help, value)?;
    }
    for churn in CHURN.iter().filter(|_| scope.has("connection_churn_metrics")) {
        out.counter(&format!("{prefix}{}", churn.metric), churn.help, totals.sum(churn.value))?;
    }
    if !scope.has("auth_attempt_metrics") {
        return Ok(());
    }
    let logins = broker.login_counts.since_start(totals);
    out.each(prefix, LOGINS, || {
        logins.into_iter().map(|(protocol, it)| (vec![("protocol", protocol.into())], it))
    })
}

/// Writes what is in none of RabbitMQ's families.
pub(super) fn write_state(
    broker: &Broker,
    totals: &NodeTotals,
    db: &ManagementDb,
    out: &mut MetricsWriter,
) -> fmt::Result {
    let (process, is_own) = (Usage::now(), |def: &&QueueDef| db.view().leads(def.shard));
    let unix_s =
        |at: SystemTime| at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    let gauges = [
        (
            "process_start_time_seconds",
            "The time of the start",
            unix_s(SystemTime::now() - broker.started.elapsed()),
        ),
        ("rabbitmq_connections", "Open connections", totals.sum(|it| it.connections)),
        ("rabbitmq_channels", "Open channels", totals.sum(|it| it.channels)),
        ("rabbitmq_consumers", "Consumers", totals.sum(|it| it.consumers)),
        ("rabbitmq_queues", "Queues", db.listed_queues().filter(is_own).count() as u64),
        (
            "rabbitmq_alarms_free_disk_space_watermark",
            "Whether the disk blocks publishers",
            totals.is_disk_full().into(),
        ),
        (
            "rabbitmq_alarms_memory_used_watermark",
            "Whether memory blocks publishers",
            totals.is_index_full().into(),
        ),
        (
            "rabbitmq_alarms_file_descriptor_limit",
            "Whether no more files can be opened",
            (process.open_files >= process.open_files_max).into(),
        ),
        (
            "leveret_queues_damaged",
            "Queues stopped by damaged files",
            db.damaged_queues().filter(is_own).count() as u64,
        ),
    ];
    gauges.into_iter().try_for_each(|(name, help, value)| out.gauge(name, help, value))?;
    if let Some(expiry) = broker.tls.as_ref().and_then(|tls| tls.first_expiry()) {
        out.gauge(
            "leveret_certificate_expiry_timestamp_seconds",
            "When the first certificate ends",
            unix_s(expiry),
        )?;
    }
    write_account(&broker.handle.memory, out)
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

pub(super) fn write_deaths(totals: &NodeTotals, out: &mut MetricsWriter) -> fmt::Result {
    let (prefix, deaths) = ("rabbitmq_global_messages_dead_lettered_", totals.deaths());
    let labels = |kind, strategy: DeadLetterStrategy| {
        vec![("queue_type", queue_type(kind)), ("dead_letter_strategy", strategy.name().into())]
    };
    out.each(prefix, DEATHS, || {
        deaths.iter().map(|(kind, strategy, it)| (labels(kind, strategy), it))
    })?;
    let confirmed =
        [(labels(QueueKind::Quorum, DeadLetterStrategy::AtLeastOnce), deaths.confirmed as f64)];
    out.counters(
        &format!("{prefix}confirmed"),
        "At-least-once dead letters that arrived",
        confirmed,
    )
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
