//! Connections, channels and consumers.

use serde_json::{Value, json};

use crate::admin::call::{Call, Outcome, done};
use crate::admin::census::Subject;
use crate::admin::failure::Failure;
use crate::admin::guard::{Need, header};
use crate::admin::json::{encoded, merged, table, text};
use crate::admin::listing::{Record, fields};
use crate::admin::meter::{Rate, rate, sum};
use crate::admin::view::View;
use crate::stats::{ChannelReport, ConnectionReport, ConsumerReport, Event};

struct ConnectionRow<'a> {
    of: &'a ConnectionReport,
    view: &'a View,
    node: &'a str,
}

fn name(connection: &ConnectionReport) -> String {
    format!("{} -> {}", connection.peer.remote, connection.peer.local)
}

fn channel_name(connection: &ConnectionReport, channel: &ChannelReport) -> String {
    format!("{} ({})", name(connection), channel.addr.number)
}

impl ConnectionRow<'_> {
    fn rate(&self, index: usize) -> Option<Rate> {
        self.view.census.connection_meters.get(&self.of.addr).map(|it| rate(it.rates[index]))
    }

    fn details(&self) -> Value {
        ["name", "peer_host", "peer_port"].into_iter().map(|it| (it, self.field(it))).collect()
    }
}

impl Record for ConnectionRow<'_> {
    fields! { |it|
        "name" => name(it.of),
        "node" => it.node,
        "vhost" => text(&it.of.vhost),
        "user" => text(&it.of.user),
        "state" => it.of.state,
        "type" => "network",
        "protocol" => "AMQP 0-9-1",
        "host" => it.of.peer.local.ip().to_string(),
        "port" => it.of.peer.local.port(),
        "peer_host" => it.of.peer.remote.ip().to_string(),
        "peer_port" => it.of.peer.remote.port(),
        "ssl" => it.of.peer.encryption.is_some(),
        "ssl_protocol" => it.of.peer.encryption.as_ref().map(|tls| tls.protocol),
        "ssl_cipher" => it.of.peer.encryption.as_ref().map(|tls| tls.cipher),
        "peer_cert_subject" => it.of.peer.encryption.as_ref().and_then(|tls| tls.subject.as_deref()),
        "auth_mechanism" => text(&it.of.mechanism),
        "connected_at" => it.of.since_ms,
        "timeout" => it.of.heartbeat_seconds,
        "frame_max" => it.of.frame_max,
        "channel_max" => it.of.channel_max,
        "channels" => it.of.channels.len(),
        "client_properties" => table(it.of.client_properties.as_table()),
        "user_provided_name" => it.at("client_properties.connection_name"),
        "recv_oct" => it.of.bytes[0],
        "recv_oct_details" => it.rate(0),
        "send_oct" => it.of.bytes[1],
        "send_oct_details" => it.rate(1),
        "core" => it.of.addr.shard.0,
    }
}

struct ChannelRow<'a> {
    of: &'a ChannelReport,
    connection: ConnectionRow<'a>,
}

impl Record for ChannelRow<'_> {
    fields! { |it|
        "name" => channel_name(it.connection.of, it.of),
        "number" => it.of.addr.number,
        "node" => it.connection.node,
        "vhost" => it.connection.field("vhost"),
        "user" => it.connection.field("user"),
        "state" => if it.connection.of.state == "flow" { "flow" } else { "running" },
        "connection_details" => it.connection.details(),
        "confirm" => it.of.confirms,
        "transactional" => it.of.is_transactional,
        "prefetch_count" => it.of.prefetch,
        "global_prefetch_count" => it.of.shared_prefetch,
        "consumer_count" => it.of.consumers.len(),
        "messages_unacknowledged" => sum(it.of.counts, &[Event::Deliver, Event::Get])
            .saturating_sub(sum(it.of.counts, &[Event::Ack, Event::Reject])),
        "messages_unconfirmed" => it.of.counts[Event::PublishToConfirm] - it.of.counts[Event::Confirm],
        "messages_uncommitted" => it.of.uncommitted[0],
        "acks_uncommitted" => it.of.uncommitted[1],
        "message_stats" => it.connection.view.census.channel_meters.get(&it.of.addr).map(|it| it.channel_stats()),
    }
}

impl ChannelRow<'_> {
    fn consumer(&self, consumer: &ConsumerReport) -> Value {
        let queue = self.connection.view.queue_figures.get(&consumer.queue);
        let (is_active, status) = match queue.and_then(|it| it.report.active_consumer) {
            None => (true, "up"),
            Some(active) if active == consumer.addr => (true, "single_active"),
            Some(_) => (false, "waiting"),
        };
        let channel = ["name", "number", "node", "user"].into_iter().map(|it| (it, self.field(it)));
        let connection_name = json!({"connection_name": name(self.connection.of)});
        json!({
            "consumer_tag": encoded(&consumer.tag),
            "queue": {"name": text(&consumer.queue_name), "vhost": self.field("vhost")},
            "channel_details": merged(merged(self.connection.details(), connection_name), channel.collect()),
            "ack_required": !consumer.no_ack,
            "exclusive": consumer.exclusive,
            "prefetch_count": consumer.prefetch,
            "consumer_timeout": consumer.timeout_ms,
            "arguments": table(consumer.arguments.as_table()),
            "active": is_active,
            "activity_status": status,
        })
    }
}

fn channel_rows<'a>(
    call: &'a Call,
    view: &'a View,
    connections: &'a [ConnectionReport],
) -> impl Iterator<Item = ChannelRow<'a>> {
    connections.iter().flat_map(move |connection| {
        connection
            .channels
            .iter()
            .map(move |of| ChannelRow { of, connection: row(call, view, connection) })
    })
}

fn row<'a>(call: &'a Call, view: &'a View, of: &'a ConnectionReport) -> ConnectionRow<'a> {
    ConnectionRow { of, view, node: &call.broker.node }
}

/// The consumers that `is_wanted` picks, in the vhosts that the user may enter.
pub(super) fn consumer_records(
    call: &Call,
    view: &View,
    connections: &[ConnectionReport],
    is_wanted: impl Fn(&ConsumerReport) -> bool,
) -> Vec<Value> {
    let mut records = Vec::new();
    for channel in channel_rows(call, view, connections) {
        let vhost = &channel.connection.of.vhost;
        if call.covers("vhost", vhost) && call.may_enter(vhost, &view.topology) {
            records.extend(
                channel
                    .of
                    .consumers
                    .iter()
                    .filter(|it| is_wanted(it))
                    .map(|it| channel.consumer(it)),
            );
        }
    }
    records
}

/// The connection that the name of a connection or a channel stands for.
fn ends(name: &[u8]) -> Option<Subject> {
    let (remote, rest) = str::from_utf8(name).ok()?.split_once(" -> ")?;
    Some(Subject::Ends(remote.parse().ok()?, rest.split(' ').next()?.parse().ok()?))
}

/// The connections that the path names, of the user's own unless it has the tag for all.
async fn named(call: &Call, for_all: Need) -> Result<Vec<ConnectionReport>, Failure> {
    let wanted = call.parameter("connection");
    let mut connections = match wanted.or(call.parameter("channel")).map(|name| ends(name)) {
        Some(ends) => call.broker.connections_with(ends.ok_or_else(Failure::not_found)?, 1).await?,
        None => call.broker.connections().await?,
    };
    connections.retain(|it| {
        (it.user == call.user.name || for_all.is_met_by(&call.user))
            && call.covers("vhost", &it.vhost)
            && call.covers("user", &it.user)
            && wanted.is_none_or(|wanted| **wanted == *name(it).as_bytes())
    });
    if wanted.is_some() && connections.is_empty() {
        return Err(Failure::not_found());
    }
    connections.sort_by_key(|it| it.since_ms);
    connections.iter_mut().for_each(|it| it.channels.sort_by_key(|it| it.addr.number));
    Ok(connections)
}

pub(super) async fn visible(call: &Call) -> Result<Vec<ConnectionReport>, Failure> {
    named(call, Need::Monitoring).await
}

pub(super) async fn connections(call: Call) -> Outcome {
    let (connections, view) = (visible(&call).await?, call.view());
    call.list(connections.iter().map(|it| row(&call, &view, it)))
}

pub(super) async fn connection(call: Call) -> Outcome {
    let (connections, view) = (visible(&call).await?, call.view());
    call.one(connections.first().map(|it| row(&call, &view, it)))
}

pub(super) async fn close(call: Call) -> Outcome {
    let were_there = close_each(named(&call, Need::Administrator).await?, &call).await?;
    // One that moves to another shard meanwhile can be missed, but it moves only once.
    if !were_there || call.parameter("connection").is_none() {
        close_each(named(&call, Need::Administrator).await.unwrap_or_default(), &call).await?;
    }
    Ok(done(false))
}

/// Returns whether all were still where they had been seen.
async fn close_each(connections: Vec<ConnectionReport>, call: &Call) -> Result<bool, Failure> {
    let reason = header(&call.headers, "x-reason").unwrap_or("Closed via management plugin");
    let mut were_there = true;
    for connection in connections {
        let (user, remote) = (&call.user.name, connection.peer.remote);
        tracing::info!("the user {user:?} closes the connection from {remote}: {reason:?}");
        were_there &= call.broker.close(connection.addr, reason).await?;
    }
    Ok(were_there)
}

pub(super) async fn channels(call: Call) -> Outcome {
    let (connections, view) = (visible(&call).await?, call.view());
    call.list(channel_rows(&call, &view, &connections))
}

pub(super) async fn channel(call: Call) -> Outcome {
    call.broker.sweep().await?;
    let (connections, view) = (visible(&call).await?, call.view());
    let is_named = |it: &ChannelRow| {
        *channel_name(it.connection.of, it.of).as_bytes() == **call.part("channel")
    };
    call.one(channel_rows(&call, &view, &connections).find(is_named).map(|row| {
        let consumers: Value = row.of.consumers.iter().map(|it| row.consumer(it)).collect();
        merged(row.whole(), json!({"consumer_details": consumers}))
    }))
}

pub(super) async fn consumers(call: Call) -> Outcome {
    call.broker.sweep().await?;
    let connections = call.broker.connections().await?;
    call.list(consumer_records(&call, &call.view(), &connections, |_| true))
}
