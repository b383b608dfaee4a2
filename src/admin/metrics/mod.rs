//! Prometheus metrics: RabbitMQ's under their own names, and leveret's for each core.

mod cores;
mod exposition;
mod queues;

use std::fmt;
use std::sync::Arc;

use axum::Router;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;

use self::exposition::Out;
use super::api::node::VERSION;
use super::api::parameters::name_of_cluster;
use super::broker::Broker;
use super::call::Outcome;
use super::failure::Failure;
use super::guard;
use super::meter::{DELIVERIES, sum};
use super::totals::{CHURN, Totals};
use super::view::View;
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

impl Scrape {
    fn node(&self, view: &View, out: &mut Out) -> fmt::Result {
        let (broker, totals, process) = (&self.broker, &self.totals, Usage::now());
        let identity = vec![
            ("rabbitmq_node", broker.node.clone()),
            ("rabbitmq_cluster", name_of_cluster(&view.topology, broker)),
            (
                "rabbitmq_endpoint",
                if self.is_per_object { "per-object" } else { "aggregated" }.into(),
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
        CHURN.iter().try_for_each(|it| out.counter(it.metric, it.help, totals.sum(it.figure)))
    }

    fn messages(&self, out: &mut Out) -> fmt::Result {
        let (totals, protocol) = (&self.totals, vec![("protocol", "amqp091".into())]);
        let (counts, one) = (totals.messages(), |value: u64| [(&protocol, value as f64)]);
        for (name, help, events) in MESSAGES {
            out.counters(
                &format!("rabbitmq_global_messages_{name}"),
                help,
                one(sum(counts, events)),
            )?;
        }
        let (publishers, consumers) =
            (totals.sum(|it| it.publishers), totals.sum(|it| it.consumers));
        out.gauges("rabbitmq_global_publishers", "Channels that have published", one(publishers))?;
        out.gauges("rabbitmq_global_consumers", "Consumers", one(consumers))?;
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
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (view, out) = (self.broker.view(), &mut Out(encoder));
        self.node(&view, out)?;
        self.messages(out)?;
        self.queues(&view, out)?;
        self.time_in_queue(&view, out)?;
        cores::write(&self.totals.0, out)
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

pub(super) fn router(broker: &Arc<Broker>, is_for_this_machine: bool) -> Router {
    let route = |is_per_object| {
        let broker = broker.clone();
        get(async move |headers: HeaderMap| {
            if is_per_object && is_for_this_machine && !guard::names_this_machine(&headers) {
                let reason = "ask localhost or an IP address, or set the key metrics";
                return Failure::new(StatusCode::FORBIDDEN, reason).into_response();
            }
            scrape(broker, is_per_object).await.into_response()
        })
    };
    Router::new().route("/metrics", route(false)).route("/metrics/per-object", route(true))
}
