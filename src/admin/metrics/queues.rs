//! The metrics of queues: of all together, or of each.

use std::fmt;

use super::Scrape;
use super::exposition::{Figure, Labels, Out};
use crate::admin::meter::{DELIVERIES, sum};
use crate::admin::view::{QueueFigures, View};
use crate::stats::{Event, QueueReport, WAIT_BOUNDS_MS};
use crate::topology::{QueueDef, QueueKind};

const QUEUE_GAUGES: &[Figure<QueueReport>] = &[
    ("rabbitmq_queue_messages", "Ready and unacknowledged messages", |it| it.ready + it.unacked),
    ("rabbitmq_queue_messages_ready", "Messages ready for delivery", |it| it.ready),
    ("rabbitmq_queue_messages_unacked", "Messages awaiting acknowledgement", |it| it.unacked),
    ("rabbitmq_queue_messages_bytes", "Their bodies", |it| it.ready_bytes + it.unacked_bytes),
    ("rabbitmq_queue_consumers", "Consumers of queues", |it| it.consumers),
];

const QUEUE_COUNTERS: &[Figure<QueueReport>] = &[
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

impl Scrape {
    pub(super) fn queues(&self, view: &View, out: &mut Out) -> fmt::Result {
        if !self.is_per_object {
            let (backlog, consumers) = (view.backlog, self.totals.sum(|it| it.consumers));
            let (ready, unacked, ready_bytes) = (backlog.ready, backlog.unacked, backlog.bytes);
            let all = QueueReport { ready, unacked, ready_bytes, consumers, ..Default::default() };
            return QUEUE_GAUGES
                .iter()
                .try_for_each(|(name, help, figure)| out.gauge(name, help, figure(&all)));
        }
        let (defs, unused) =
            (view.queues.values().flat_map(|it| it.values()), QueueReport::default());
        let queues: Vec<(Labels, _)> = defs
            .map(|def| {
                (
                    queue_labels(def),
                    view.queue_figures.get(&def.id).map_or(&unused, |it| &it.report),
                )
            })
            .collect();
        let each = |figure: fn(&QueueReport) -> u64| {
            queues.iter().map(move |(labels, it)| (labels, figure(it) as f64))
        };
        QUEUE_GAUGES.iter().try_for_each(|&(name, help, it)| out.gauges(name, help, each(it)))?;
        QUEUE_COUNTERS.iter().try_for_each(|&(name, help, it)| out.counters(name, help, each(it)))
    }

    pub(super) fn time_in_queue(&self, view: &View, out: &mut Out) -> fmt::Result {
        let queues = view.queues.values().flat_map(|it| it.values());
        let queues = queues.map(|def| (def, view.queue_figures.get(&def.id)));
        let age_ms = |it: Option<&QueueFigures>| it.map_or(0, |it| view.age_ms(&it.report));
        let rows: Vec<_> = if self.is_per_object {
            queues
                .map(|(def, it)| {
                    (queue_labels(def), age_ms(it), it.and_then(|it| it.waits.as_deref()))
                })
                .collect()
        } else {
            // A stream keeps what has been read, so its oldest message is waiting for nobody.
            let ages = queues.filter(|it| it.0.kind != QueueKind::Stream).map(|it| age_ms(it.1));
            vec![(Labels::new(), ages.max().unwrap_or(0), Some(&view.waits))]
        };
        out.gauges(
            "leveret_queue_oldest_message_age_seconds",
            "How long the oldest message has been in its queue",
            rows.iter().map(|(labels, age_ms, _)| (labels, *age_ms as f64 / 1e3)),
        )?;
        out.histograms(
            "leveret_queue_time_in_queue_seconds",
            "How long messages had been in their queue when they were delivered",
            (&WAIT_BOUNDS_MS, 1e3),
            rows.iter().filter_map(|(labels, _, waits)| Some((labels, *(*waits)?))),
        )
    }
}
