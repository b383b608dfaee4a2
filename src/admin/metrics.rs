//! Prometheus metrics: RabbitMQ's under their own names, and leveret's for each core.

use std::fmt;
use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::api::node::{Process, VERSION};
use super::api::parameters::name_of_cluster;
use super::broker::{Broker, Totals};
use super::call::Outcome;
use super::meter::{DELIVERIES, sum};
use super::view::{QueueFigures, View};
use crate::connection::RABBITMQ_LEVEL;
use crate::stats::{
    Event, Histogram, QueueReport, SIZE_BOUNDS_BYTES, SYNC_BOUNDS_MICROS, ShardReport,
    WAIT_BOUNDS_MS,
};
use crate::topology::{QueueDef, QueueKind};

type Labels = Vec<(&'static str, String)>;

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

/// In the order of [`Totals::churn`].
const CHURN: [(&str, &str); 7] = [
    ("rabbitmq_connections_opened", "Connections opened"),
    ("rabbitmq_connections_closed", "Connections closed"),
    ("rabbitmq_channels_opened", "Channels opened"),
    ("rabbitmq_channels_closed", "Channels closed"),
    ("rabbitmq_queues_declared", "Declarations of queues"),
    ("rabbitmq_queues_created", "Queues created"),
    ("rabbitmq_queues_deleted", "Queues deleted"),
];

type Figure<T> = (&'static str, &'static str, fn(&T) -> u64);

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

const CORE_COUNTERS: &[Figure<ShardReport>] = &[
    ("leveret_core_handoff_letters", "Letters sent to other cores", |it| it.counters.letters_sent),
    ("leveret_core_handoff_batches", "Batches in which they went", |it| it.counters.batches_sent),
    ("leveret_core_dropped_replies", "Direct replies whose requester was gone or behind", |it| {
        it.dropped_replies
    }),
    ("leveret_core_dropped_dead_letters", "Dead letters that no queue took", |it| {
        it.dropped_dead_letters
    }),
];

/// All that one scrape shows.
struct Scrape {
    broker: Arc<Broker>,
    totals: Totals,
    is_per_object: bool,
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Scrape")
    }
}

struct Out<'a>(DescriptorEncoder<'a>);

impl Out<'_> {
    /// A counter's name gains `_total`.
    fn family<'l>(
        &mut self,
        kind: MetricType,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (&'l Labels, f64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        samples.into_iter().try_for_each(|(labels, value)| match kind {
            MetricType::Counter => ConstCounter::new(value).encode(family.encode_family(labels)?),
            _ => ConstGauge::new(value).encode(family.encode_family(labels)?),
        })
    }

    fn gauge(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        ConstGauge::new(value).encode(self.0.encode_descriptor(
            name,
            help,
            None,
            MetricType::Gauge,
        )?)
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        ConstCounter::new(value).encode(self.0.encode_descriptor(
            name,
            help,
            None,
            MetricType::Counter,
        )?)
    }

    /// `per_unit` of the bounds' own units make the one in the name.
    fn histograms<'l, const BUCKETS: usize>(
        &mut self,
        name: &str,
        help: &str,
        (bounds, per_unit): (&[u64], f64),
        samples: impl IntoIterator<Item = (&'l Labels, Histogram<BUCKETS>)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Histogram)?;
        samples.into_iter().try_for_each(|(labels, Histogram { buckets, sum })| {
            let bounds = bounds.iter().map(|&bound| bound as f64 / per_unit).chain([f64::MAX]);
            let (count, buckets): (u64, Vec<_>) =
                (buckets.iter().sum(), bounds.zip(buckets).collect());
            family.encode_family(labels)?.encode_histogram::<NoLabelSet>(
                sum as f64 / per_unit,
                count,
                &buckets,
                None,
            )
        })
    }
}

fn queue_labels(def: &QueueDef) -> Labels {
    vec![("vhost", def.vhost.to_string()), ("queue", def.name.to_string())]
}

impl Scrape {
    fn node(&self, view: &View, out: &mut Out) -> fmt::Result {
        let (broker, totals, process) = (&self.broker, &self.totals, Process::now());
        let identity = vec![
            ("rabbitmq_node", broker.node.clone()),
            ("rabbitmq_cluster", name_of_cluster(&view.topology, broker)),
            (
                "rabbitmq_endpoint",
                if self.is_per_object { "per-object" } else { "aggregated" }.into(),
            ),
        ];
        out.family(
            MetricType::Gauge,
            "rabbitmq_identity_info",
            "The node and its cluster",
            [(&identity, 1.0)],
        )?;
        let build = [
            ("rabbitmq_version", RABBITMQ_LEVEL),
            ("product_name", "leveret"),
            ("product_version", VERSION),
        ];
        let build = build.map(|(name, value)| (name, value.into())).into();
        out.family(MetricType::Gauge, "rabbitmq_build_info", "The versions", [(&build, 1.0)])?;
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
            ("rabbitmq_queues", "Queues", view.queue_count() as u64),
            ("rabbitmq_process_resident_memory_bytes", "Memory in use", process.resident_bytes),
            (
                "rabbitmq_resident_memory_limit_bytes",
                "The memory limit",
                settings.memory_limit_bytes as u64,
            ),
            (
                "rabbitmq_disk_space_available_bytes",
                "Free disk space",
                broker.handle.free_disk_bytes(),
            ),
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
            ("leveret_queues_damaged", "Queues stopped by damaged files", view.backlog.damaged),
        ];
        gauges.into_iter().try_for_each(|(name, help, value)| out.gauge(name, help, value))?;
        CHURN
            .into_iter()
            .zip(totals.churn())
            .try_for_each(|((name, help), value)| out.counter(name, help, value))
    }

    fn messages(&self, out: &mut Out) -> fmt::Result {
        let (totals, protocol) = (&self.totals, vec![("protocol", "amqp091".into())]);
        let (counts, one) = (totals.messages(), |value: u64| [(&protocol, value as f64)]);
        for (name, help, events) in MESSAGES {
            out.family(
                MetricType::Counter,
                &format!("rabbitmq_global_messages_{name}"),
                help,
                one(sum(counts, events)),
            )?;
        }
        let (publishers, consumers) =
            (totals.sum(|it| it.publishers), totals.sum(|it| it.consumers));
        out.family(
            MetricType::Gauge,
            "rabbitmq_global_publishers",
            "Channels that have published",
            one(publishers),
        )?;
        out.family(MetricType::Gauge, "rabbitmq_global_consumers", "Consumers", one(consumers))?;
        let sizes: Histogram = Histogram {
            buckets: std::array::from_fn(|at| totals.sum(|it| it.counters.sizes.buckets[at])),
            sum: totals.sum(|it| it.counters.sizes.sum),
        };
        let help = "Published bodies, each counted at the mean size of its run";
        out.histograms(
            "rabbitmq_message_size_bytes",
            help,
            (&SIZE_BOUNDS_BYTES, 1.0),
            [(&protocol, sizes)],
        )
    }

    fn queues(&self, view: &View, out: &mut Out) -> fmt::Result {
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
        for (kind, figures) in
            [(MetricType::Gauge, QUEUE_GAUGES), (MetricType::Counter, QUEUE_COUNTERS)]
        {
            for (name, help, figure) in figures {
                out.family(
                    kind,
                    name,
                    help,
                    queues.iter().map(|(labels, it)| (labels, figure(it) as f64)),
                )?;
            }
        }
        Ok(())
    }

    fn time_in_queue(&self, view: &View, out: &mut Out) -> fmt::Result {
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
        out.family(
            MetricType::Gauge,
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

    fn cores(&self, out: &mut Out) -> fmt::Result {
        let cores: Vec<(Labels, _)> = self
            .totals
            .0
            .iter()
            .enumerate()
            .map(|(index, it)| (vec![("core", index.to_string())], it))
            .collect();
        let each = || cores.iter().map(|(labels, shard)| (labels, *shard));
        let busy = each().map(|(labels, it)| (labels, it.busy.as_secs_f64()));
        out.family(
            MetricType::Counter,
            "leveret_core_busy_seconds",
            "CPU time of the core's thread",
            busy,
        )?;
        let connections = each().map(|(labels, it)| (labels, it.connections as f64));
        out.family(
            MetricType::Gauge,
            "leveret_core_connections",
            "Connections that it serves",
            connections,
        )?;
        for (name, help, figure) in CORE_COUNTERS {
            out.family(
                MetricType::Counter,
                name,
                help,
                each().map(|(labels, it)| (labels, figure(it) as f64)),
            )?;
        }
        let memory: Vec<(Labels, _)> = each()
            .flat_map(|(labels, it)| {
                it.memory.map(|(holder, bytes)| {
                    ([&labels[..], &[("holder", holder.into())]].concat(), bytes)
                })
            })
            .collect();
        let memory = memory.iter().map(|(labels, bytes)| (labels, *bytes as f64));
        out.family(
            MetricType::Gauge,
            "leveret_core_memory_bytes",
            "Memory, by what holds it",
            memory,
        )?;
        let syncs = each().map(|(labels, it)| (labels, it.counters.syncs));
        out.histograms(
            "leveret_core_sync_seconds",
            "Syncs of its journal",
            (&SYNC_BOUNDS_MICROS, 1e6),
            syncs,
        )
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (view, out) = (self.broker.view(), &mut Out(encoder));
        self.node(&view, out)?;
        self.messages(out)?;
        self.queues(&view, out)?;
        self.time_in_queue(&view, out)?;
        self.cores(out)
    }
}

async fn scrape(broker: Arc<Broker>, is_per_object: bool) -> Outcome {
    broker.watch().await?;
    broker.sweep().await?;
    let (totals, mut registry, mut text) =
        (broker.totals().await?, Registry::default(), String::new());
    registry.register_collector(Box::new(Scrape { broker, totals, is_per_object }));
    prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
    Ok(([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response())
}

pub(super) fn router(broker: &Arc<Broker>) -> Router {
    let route = |is_per_object| {
        let broker = broker.clone();
        get(move || scrape(broker, is_per_object))
    };
    Router::new().route("/metrics", route(false)).route("/metrics/per-object", route(true))
}
