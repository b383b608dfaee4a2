//! The metrics of queues: of all together, or of each.

use std::fmt;

use super::exposition::{Bounds, Labels, MetricsWriter, ObjectMetric, object_metrics};
use super::scope::Scope;
use crate::admin::stats::{ManagementDb, NodeTotals, QueueStats};
use crate::stats::{Counts, Event, WAIT_BOUNDS_MS};
use crate::topology::{QueueDef, QueueKind};

type Gauges<'a> = &'a [ObjectMetric<&'a QueueStats>];

/// RabbitMQ's families of gauges. The consumers are in two of them.
fn gauges<'a>(scope: &Scope) -> impl Iterator<Item = Gauges<'a>> {
    let depths: Gauges = object_metrics! {
        gauge "queue_messages" "Messages in any state" |it| it.report.messages();
        gauge "queue_messages_ready" "Messages ready for delivery" |it| it.report.ready;
        gauge "queue_messages_unacked" "Messages awaiting acknowledgement" |it| it.report.unacked;
    };
    let consumers: Gauges = object_metrics! {
        gauge "queue_consumers" "Consumers of queues" |it| it.report.consumers;
    };
    let others: Gauges = object_metrics! {
        gauge "queue_consumer_utilisation" "The part of the time with consumers and no backlog" |it| it.consumer_capacity();
        gauge "queue_messages_bytes" "The bodies of messages in any state" |it| it.report.message_bytes();
        gauge "queue_messages_ready_bytes" "The bodies of ready messages" |it| it.report.ready_bytes;
        gauge "queue_messages_unacked_bytes" "The bodies of unacknowledged messages" |it| it.report.unacked_bytes;
        gauge "queue_messages_persistent" "Messages that survive a restart" |it| it.report.persistent;
        gauge "queue_messages_persistent_bytes" "Their bodies" |it| it.report.persistent_bytes;
        gauge "queue_messages_ram" "Messages that have not spilled to the disk" |it| it.report.in_memory;
        gauge "queue_messages_ram_bytes" "Their bodies" |it| it.report.in_memory_bytes;
        gauge "queue_messages_ready_ram" "The ready ones among them" |it| it.report.ready_in_memory;
        gauge "queue_messages_unacked_ram" "The unacknowledged ones among them" |it| it.report.unacked_in_memory();
        gauge "queue_process_memory_bytes" "The bodies in memory" |it| it.report.in_memory_bytes;
    };
    let unsummable: Gauges = object_metrics! {
        gauge "queue_consumer_capacity" "The part of the time with consumers and no backlog" |it| it.consumer_capacity();
        gauge "queue_head_message_timestamp" "The timestamp property of the oldest message" |it| it.report.head_timestamp?;
    };
    let has_others = scope.has("queue_metrics");
    let families = [
        (depths, scope.has("queue_coarse_metrics")),
        (consumers, has_others || scope.has("queue_consumer_count")),
        (others, has_others),
        (unsummable, has_others && !scope.is_aggregated()),
    ];
    families.into_iter().filter_map(|(metrics, is_wanted)| is_wanted.then_some(metrics))
}

/// What leaves a queue. The names go on after `queue_` or `channel_`.
pub(super) const DELIVERY_COUNTERS: &[ObjectMetric<Counts>] = object_metrics! {
    counter "messages_delivered_ack" "Messages delivered to consumers that ack" |it| it[Event::Deliver];
    counter "messages_delivered" "Messages delivered to no-ack consumers" |it| it[Event::DeliverNoAck];
    counter "messages_redelivered" "Messages delivered again" |it| it[Event::Redeliver];
    counter "messages_acked" "Messages acknowledged" |it| it[Event::Ack];
    counter "get_ack" "Messages fetched by gets that ack" |it| it[Event::Get];
    counter "get" "Messages fetched by no-ack gets" |it| it[Event::GetNoAck];
    counter "get_empty" "Gets that found no message" |it| it[Event::GetEmpty];
};

const ARRIVALS: &[ObjectMetric<Counts>] = object_metrics! {
    counter "messages_published" "Messages sent to queues" |it| it[Event::Publish];
};

/// Each family of counters, with the middle of its names.
const COUNTERS: [(&str, &str, &[ObjectMetric<Counts>]); 3] = [
    ("queue_delivery_metrics", "queue_", DELIVERY_COUNTERS),
    ("channel_queue_exchange_metrics", "queue_", ARRIVALS),
    ("queue_exchange_metrics", "queue_exchange_", ARRIVALS),
];

fn queue_labels(def: &QueueDef) -> Labels {
    vec![("vhost", def.vhost.to_string()), ("queue", def.name.to_string())]
}

/// Those that this node runs, so that a sum over nodes counts each once.
fn listed(db: &ManagementDb) -> impl Iterator<Item = (&QueueDef, Option<&QueueStats>)> {
    let defs = db.listed_queues().filter(|def| db.view().leads(def.shard));
    defs.map(|def| (def, db.queue_stats.get(&def.id).map(|it| &**it)))
}

pub(super) fn write(
    db: &ManagementDb,
    totals: &NodeTotals,
    scope: &Scope,
    out: &mut MetricsWriter,
) -> fmt::Result {
    if scope.is_aggregated() {
        write_sums(db, totals, scope, out)
    } else {
        write_each(db, scope, out)
    }
}

/// The counters are the channels', which go on counting what deleted queues had.
fn write_sums(
    db: &ManagementDb,
    totals: &NodeTotals,
    scope: &Scope,
    out: &mut MetricsWriter,
) -> fmt::Result {
    let used = db.queue_stats.iter().filter(|(id, _)| {
        db.topology.queue(**id).is_some_and(|it| it.is_listed() && db.view().leads(it.shard))
    });
    let used: Vec<_> = used.map(|(_, stats)| &**stats).collect();
    gauges(scope)
        .try_for_each(|metrics| out.sums(scope.prefix(), metrics, used.iter().copied()))?;
    let mut counts = totals.messages();
    counts[Event::Publish] = counts[Event::Route];
    let mut families = COUNTERS.into_iter();
    families.try_for_each(|(_, middle, metrics)| {
        out.sums(&format!("{}{middle}", scope.prefix()), metrics, [counts])
    })
}

fn write_each(db: &ManagementDb, scope: &Scope, out: &mut MetricsWriter) -> fmt::Result {
    let (prefix, unused) = (scope.prefix(), QueueStats::default());
    let is_meant =
        |def: &QueueDef| scope.admits("vhost", &def.vhost) && scope.admits("queue", &def.name);
    let meant = || listed(db).filter(|(def, _)| is_meant(def));
    let each = || meant().map(|(def, stats)| (queue_labels(def), stats.unwrap_or(&unused)));
    gauges(scope).try_for_each(|metrics| out.each(prefix, metrics, each))?;
    for (_, middle, metrics) in COUNTERS.into_iter().filter(|it| scope.has(it.0)) {
        out.each(&format!("{prefix}{middle}"), metrics, || {
            each().map(|(labels, it)| (labels, it.report.counts))
        })?;
    }
    if gauges(scope).next().is_none() {
        return Ok(());
    }
    let is_held =
        |def: &QueueDef| db.view().placement(def.shard).members.contains(&db.view().own());
    let described = db.listed_queues().filter(|def| is_held(def) && is_meant(def)).map(|def| {
        let membership = if db.view().leads(def.shard) { "leader" } else { "follower" };
        let more = [("queue_type", queue_type(def.kind)), ("membership", membership.into())];
        ([&queue_labels(def)[..], &more].concat(), 1.0)
    });
    out.gauges(&format!("{prefix}queue_info"), "The queue's type", described)
}

/// The value of the label `queue_type`.
pub(super) fn queue_type(kind: QueueKind) -> String {
    format!("rabbit_{}_queue", kind.name())
}

pub(super) fn write_time_in_queue(
    db: &ManagementDb,
    scope: &Scope,
    out: &mut MetricsWriter,
) -> fmt::Result {
    let age_ms = |it: Option<&QueueStats>| it.map_or(0, |it| db.age_ms(&it.report));
    let total = scope.is_aggregated().then(|| {
        // A stream keeps what has been read, so its oldest message is waiting for nobody.
        let ages = listed(db).filter(|it| it.0.kind != QueueKind::Stream).map(|it| age_ms(it.1));
        (Labels::new(), ages.max().unwrap_or(0), Some(&db.time_in_queue))
    });
    let rows = || {
        let each = listed(db).take_while(|_| !scope.is_aggregated());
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
