//! The metrics of queues: of all together, or of each.

use std::fmt;

use super::exposition::{Bounds, Detail, Labels, Metric, MetricsWriter};
use crate::admin::stats::{DELIVERIES, ManagementDb, NodeTotals, QueueStats, sum};
use crate::stats::{Event, QueueReport, WAIT_BOUNDS_MS};
use crate::topology::{QueueDef, QueueKind};

const QUEUE_GAUGES: &[Metric<QueueReport>] = &[
    ("rabbitmq_queue_messages", "Ready and unacknowledged messages", |it| it.ready + it.unacked),
    ("rabbitmq_queue_messages_ready", "Messages ready for delivery", |it| it.ready),
    ("rabbitmq_queue_messages_unacked", "Messages awaiting acknowledgement", |it| it.unacked),
    ("rabbitmq_queue_messages_bytes", "Their bodies", |it| it.ready_bytes + it.unacked_bytes),
    ("rabbitmq_queue_consumers", "Consumers of queues", |it| it.consumers),
];

const QUEUE_COUNTERS: &[Metric<QueueReport>] = &[
    ("rabbitmq_queue_messages_published", "Messages sent to the queue", |it| {
        it.counts[Event::Publish]
    }),
    ("rabbitmq_queue_messages_delivered", "Messages that it has delivered", |it| {
        sum(it.counts, DELIVERIES)
    }),
    ("rabbitmq_queue_messages_acked", "Messages acknowledged", |it| it.counts[Event::Ack]),
];

fn queue_labels(def: &QueueDef) -> Labels {
    vec![("vhost", def.vhost.to_string()), ("queue", def.name.to_string())]
}

fn listed(db: &ManagementDb) -> impl Iterator<Item = (&QueueDef, Option<&QueueStats>)> {
    let defs = db.queues.values().flat_map(|it| it.values());
    defs.map(|def| (&**def, db.queue_stats.get(&def.id).map(|it| &**it)))
}

pub(super) fn write_sums(
    db: &ManagementDb,
    totals: &NodeTotals,
    out: &mut MetricsWriter,
) -> fmt::Result {
    let (backlog, consumers) = (db.backlog, totals.sum(|it| it.consumers));
    let (ready, unacked, ready_bytes) = (backlog.ready, backlog.unacked, backlog.bytes);
    let all = QueueReport { ready, unacked, ready_bytes, consumers, ..Default::default() };
    QUEUE_GAUGES.iter().try_for_each(|(name, help, value)| out.gauge(name, help, value(&all)))
}

pub(super) fn write_each(db: &ManagementDb, out: &mut MetricsWriter) -> fmt::Result {
    let each = |value: fn(&QueueReport) -> u64| {
        listed(db)
            .map(move |(def, it)| (queue_labels(def), it.map_or(0, |it| value(&it.report)) as f64))
    };
    QUEUE_GAUGES.iter().try_for_each(|&(name, help, it)| out.gauges(name, help, each(it)))?;
    QUEUE_COUNTERS.iter().try_for_each(|&(name, help, it)| out.counters(name, help, each(it)))
}

pub(super) fn write_time_in_queue(
    db: &ManagementDb,
    detail: Detail,
    out: &mut MetricsWriter,
) -> fmt::Result {
    let age_ms = |it: Option<&QueueStats>| it.map_or(0, |it| db.age_ms(&it.report));
    let total = (detail == Detail::Aggregated).then(|| {
        // A stream keeps what has been read, so its oldest message is waiting for nobody.
        let ages = listed(db).filter(|it| it.0.kind != QueueKind::Stream).map(|it| age_ms(it.1));
        (Labels::new(), ages.max().unwrap_or(0), Some(&db.time_in_queue))
    });
    let rows = || {
        let each = listed(db).take_while(|_| detail == Detail::PerObject);
        let each = each.map(|(def, it)| {
            (queue_labels(def), age_ms(it), it.and_then(|it| it.time_in_queue.as_deref()))
        });
        each.chain(total.clone())
    };
    out.gauges(
        "leveret_queue_oldest_message_age_seconds",
        "How long the oldest message has been in its queue",
        rows().map(|(labels, age_ms, _)| (labels, age_ms as f64 / 1e3)),
    )?;
    out.histograms(
        "leveret_queue_time_in_queue_seconds",
        "How long messages had been in their queue when they were delivered",
        Bounds { values: &WAIT_BOUNDS_MS, per_unit: 1e3 },
        rows().filter_map(|(labels, _, histogram)| Some((labels, *histogram?))),
    )
}
