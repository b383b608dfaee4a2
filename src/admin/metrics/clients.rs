//! The metrics of connections and channels: of all together, or of each that is open.

use std::fmt;

use super::exchanges::PUBLISH_COUNTERS;
use super::exposition::{MetricsWriter, ObjectMetric, object_metrics};
use super::queues::DELIVERY_COUNTERS;
use super::scope::Scope;
use crate::admin::stats::NodeTotals;
use crate::stats::{ChannelLoad, ConnectionReport, Counts, SocketBytes};

const TRAFFIC: &[ObjectMetric<SocketBytes>] = object_metrics! {
    counter "connection_incoming_bytes" "Bytes read from clients" |it| it.read;
    counter "connection_outgoing_bytes" "Bytes written to clients" |it| it.written;
};

const CHANNEL_COUNT: &[ObjectMetric<u64>] = object_metrics! {
    gauge "connection_channels" "Open channels" |it| *it;
};

const LOAD: &[ObjectMetric<ChannelLoad>] = object_metrics! {
    gauge "channel_consumers" "Consumers" |it| it.consumers;
    gauge "channel_messages_unacked" "Deliveries awaiting acknowledgement" |it| it.unacked;
    gauge "channel_messages_unconfirmed" "Publishes awaiting their confirm" |it| it.unconfirmed;
    gauge "channel_messages_uncommitted" "Publishes in an open transaction" |it| it.uncommitted_publishes;
    gauge "channel_acks_uncommitted" "Acknowledgements in an open transaction" |it| it.uncommitted_settlements;
    gauge "consumer_prefetch" "The prefetch for each consumer" |it| it.prefetch;
    gauge "channel_prefetch" "The prefetch for all of a channel's consumers" |it| it.shared_prefetch;
};

const COUNTERS: [(&str, &[ObjectMetric<Counts>]); 2] =
    [("channel_exchange_metrics", PUBLISH_COUNTERS), ("channel_queue_metrics", DELIVERY_COUNTERS)];

/// Whether the scrape needs a report on each connection.
pub(super) fn are_listed(scope: &Scope) -> bool {
    let families = ["connection_coarse_metrics", "connection_metrics", "channel_metrics"];
    !scope.is_aggregated()
        && families.into_iter().chain(COUNTERS.map(|it| it.0)).any(|it| scope.has(it))
}

pub(super) fn write_sums(
    totals: &NodeTotals,
    scope: &Scope,
    out: &mut MetricsWriter,
) -> fmt::Result {
    let (prefix, shards) = (scope.prefix(), || totals.shards().iter());
    out.sums(prefix, TRAFFIC, shards().map(|it| it.counters.socket_bytes))?;
    out.sums(prefix, CHANNEL_COUNT, shards().map(|it| it.channels))?;
    out.sums(prefix, LOAD, shards().map(|it| it.channel_load))?;
    let (prefix, mut families) = (format!("{prefix}channel_"), COUNTERS.into_iter());
    families.try_for_each(|(_, metrics)| out.sums(&prefix, metrics, [totals.messages()]))
}

/// As in RabbitMQ, the label of a connection is `channel` too.
pub(super) fn write_each(
    connections: &[ConnectionReport],
    scope: &Scope,
    out: &mut MetricsWriter,
) -> fmt::Result {
    let prefix = scope.prefix();
    let labels =
        |name, it: &ConnectionReport| vec![("channel", name), ("vhost", it.vhost.to_string())];
    let each = || connections.iter().map(|it| (labels(it.name(), it), it));
    if scope.has("connection_coarse_metrics") {
        out.each(prefix, TRAFFIC, || each().map(|(labels, it)| (labels, it.bytes)))?;
    }
    if scope.has("connection_metrics") {
        out.each(prefix, CHANNEL_COUNT, || {
            each().map(|(labels, it)| (labels, it.channels.len() as u64))
        })?;
    }
    let channels = || {
        connections.iter().flat_map(|connection| {
            connection
                .channels
                .iter()
                .map(|it| (labels(connection.channel_name(it), connection), it))
        })
    };
    if scope.has("channel_metrics") {
        out.each(prefix, LOAD, || channels().map(|(labels, it)| (labels, it.load)))?;
    }
    let (prefix, mut families) =
        (format!("{prefix}channel_"), COUNTERS.into_iter().filter(|it| scope.has(it.0)));
    families.try_for_each(|(_, metrics)| {
        out.each(&prefix, metrics, || channels().map(|(labels, it)| (labels, it.counts)))
    })
}
