//! Connections, channels and consumers.

use serde_json::{Value, json};

use super::queues;
use crate::admin::auth::Tag;
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::flows::Flows;
use crate::admin::json::{encoded, field_value, merged, table, text};
use crate::admin::listing::{Record, fields, one_with_consumers};
use crate::admin::response::no_content;
use crate::admin::stats::{ConnectionKey, ManagementDb, MessageStats, Rate};
use crate::admin::{cluster, connections};
use crate::base::ids::{ConsumerAddr, ShardId};
use crate::stats::{ChannelReport, ConnectionReport, ConsumerReport, Event};
use crate::topology::Destination;

/// The order of a connection's two byte counts.
enum Direction {
    Received,
    Sent,
}

#[derive(Clone, Copy)]
struct ConnectionRow<'a> {
    report: &'a ConnectionReport,
    db: &'a ManagementDb,
}

impl ConnectionRow<'_> {
    fn place(&self) -> Option<(&str, ShardId)> {
        let (node, core) = self.db.view().core_of(self.report.addr.shard)?;
        Some((self.db.view().name_of(node)?, core))
    }

    fn rate(&self, direction: Direction) -> Option<Rate> {
        self.db
            .connections
            .traffic(self.report.addr)
            .map(|it| Rate::new(it.per_second(direction as usize)))
    }

    fn details(&self) -> Value {
        ["name", "peer_host", "peer_port"].into_iter().map(|it| (it, self.field(it))).collect()
    }
}

impl Record for ConnectionRow<'_> {
    fields! { |it|
        "name" => it.report.name(),
        "node" => it.place().map(|(node, _)| node),
        "vhost" => text(&it.report.vhost),
        "user" => text(&it.report.user),
        "state" => &*it.report.state,
        "type" => "network",
        "protocol" => "AMQP 0-9-1",
        "host" => it.report.peer.local.ip().to_string(),
        "port" => it.report.peer.local.port(),
        "peer_host" => it.report.peer.remote.ip().to_string(),
        "peer_port" => it.report.peer.remote.port(),
        "ssl" => it.report.peer.encryption.is_some(),
        "ssl_protocol" => it.report.peer.encryption.as_ref().map(|tls| &*tls.protocol),
        "ssl_cipher" => it.report.peer.encryption.as_ref().map(|tls| &*tls.cipher),
        "peer_cert_subject" => it.report.peer.encryption.as_ref().and_then(|tls| tls.subject.as_deref()),
        "auth_mechanism" => text(&it.report.mechanism),
        "connected_at" => it.report.since_ms,
        "timeout" => it.report.heartbeat_seconds,
        "frame_max" => it.report.frame_max,
        "channel_max" => it.report.channel_max,
        "channels" => it.report.channels.len(),
        "client_properties" => table(it.report.client_properties.as_table()),
        "user_provided_name" => it.report.client_properties.as_table().get("connection_name").map(field_value),
        "recv_oct" => it.report.bytes.read,
        "recv_oct_details" => it.rate(Direction::Received),
        "send_oct" => it.report.bytes.written,
        "send_oct_details" => it.rate(Direction::Sent),
        "rates_span_ms" => it.db.connections.traffic(it.report.addr).and_then(|it| it.span_ms()),
        "core" => it.place().map(|(_, core)| core.0),
    }
}

#[derive(Clone, Copy)]
struct ChannelRow<'a> {
    report: &'a ChannelReport,
    connection: ConnectionRow<'a>,
}

impl Record for ChannelRow<'_> {
    fields! { |it|
        "name" => it.connection.report.channel_name(it.report),
        "number" => it.report.addr.number,
        "node" => it.connection.field("node"),
        "vhost" => it.connection.field("vhost"),
        "user" => it.connection.field("user"),
        "state" => if it.connection.report.state == "flow" { "flow" } else { "running" },
        "connection_details" => it.connection.details(),
        "confirm" => it.report.confirms,
        "transactional" => it.report.is_transactional,
        "prefetch_count" => it.report.load.prefetch,
        "global_prefetch_count" => it.report.load.shared_prefetch,
        "consumer_count" => it.report.load.consumers,
        "messages_unacknowledged" => it.report.load.unacked,
        "messages_unconfirmed" => it.report.load.unconfirmed,
        "messages_uncommitted" => it.report.load.uncommitted_publishes,
        "acks_uncommitted" => it.report.load.uncommitted_settlements,
        "message_stats" => it.connection.db.connections.channel_events(it.report.addr).map(MessageStats::of_channel),
        "rates_span_ms" => it.connection.db.connections.channel_events(it.report.addr).and_then(|it| it.span_ms()),
        "user_provided_name" => it.connection.field("user_provided_name"),
        "latest_exchange" => it.report.exchange.as_ref().map(|name| text(name)),
    }
}

fn channel_rows<'a>(
    db: &'a ManagementDb,
    connections: &'a [ConnectionReport],
) -> impl Iterator<Item = ChannelRow<'a>> {
    connections.iter().flat_map(move |connection| {
        connection
            .channels
            .iter()
            .map(move |report| ChannelRow { report, connection: row(db, connection) })
    })
}

fn row<'a>(db: &'a ManagementDb, report: &'a ConnectionReport) -> ConnectionRow<'a> {
    ConnectionRow { report, db }
}

pub(super) struct ConsumerRow<'a> {
    pub report: &'a ConsumerReport,
    channel: ChannelRow<'a>,
}

impl ConsumerRow<'_> {
    fn activity_status(&self) -> &'static str {
        let (db, ConsumerAddr { session, id }) = (self.channel.connection.db, self.report.addr);
        let public = session.on(db.view().public(session.connection.shard));
        match db.queue_stats.get(&self.report.queue).and_then(|it| it.report.active_consumer) {
            None => "up",
            Some(active) if (active.session, active.id) == (public, id) => "single_active",
            Some(_) => "waiting",
        }
    }

    fn channel_details(&self) -> Value {
        let Self { channel: channel @ ChannelRow { connection, .. }, .. } = self;
        let fields =
            ["name", "number", "node", "user"].into_iter().map(|it| (it, channel.field(it)));
        let connection_name = json!({"connection_name": connection.report.name()});
        merged(merged(connection.details(), connection_name), fields.collect())
    }
}

impl Record for ConsumerRow<'_> {
    fields! { |it|
        "consumer_tag" => json!(encoded(&it.report.tag)),
        "queue" => json!({"name": text(&it.report.queue_name), "vhost": it.channel.field("vhost")}),
        "channel_details" => it.channel_details(),
        "ack_required" => !it.report.no_ack,
        "exclusive" => it.report.exclusive,
        "prefetch_count" => it.report.prefetch,
        "consumer_timeout" => it.report.timeout_ms,
        "arguments" => table(it.report.arguments.as_table()),
        "active" => it.activity_status() != "waiting",
        "activity_status" => it.activity_status(),
        "user_provided_name" => it.channel.field("user_provided_name"),
        "messages_unacknowledged" => it.report.held.count,
        "longest_unacknowledged_ms" => it.report.held.longest_ms,
    }
}

/// The consumers in the vhosts that the path names and the user may access.
pub(super) fn consumer_rows<'a>(
    call: &'a Call,
    db: &'a ManagementDb,
    connections: &'a [ConnectionReport],
) -> impl Iterator<Item = ConsumerRow<'a>> {
    let channels = channel_rows(db, connections).filter(|channel| {
        let vhost = &channel.connection.report.vhost;
        call.path_matches("vhost", vhost) && call.may_access(vhost, &db.topology)
    });
    channels.flat_map(|channel| {
        channel.report.consumers.iter().map(move |report| ConsumerRow { report, channel })
    })
}

/// The connection that the name of a connection or a channel stands for.
fn socket_key(name: &[u8]) -> Option<ConnectionKey> {
    let (remote, rest) = str::from_utf8(name).ok()?.split_once(" -> ")?;
    Some(ConnectionKey::Socket {
        remote: remote.parse().ok()?,
        local: rest.split(' ').next()?.parse().ok()?,
    })
}

/// The connections that the path names. Other users' are included only for the tag `for_all`.
async fn named(call: &Call, for_all: Tag) -> Result<Vec<ConnectionReport>, Failure> {
    let wanted = call.parameter("connection");
    let is_meant = |it: &ConnectionReport| {
        (it.user == call.user.name || for_all.is_held_by(&call.user))
            && call.path_matches("vhost", &it.vhost)
            && call.path_matches("user", &it.user)
            && wanted.is_none_or(|wanted| **wanted == *it.name().as_bytes())
    };
    let mut connections = match wanted.or(call.parameter("channel")).map(|name| socket_key(name)) {
        Some(key) => connections::including(call, key.ok_or_else(Failure::not_found)?, 1).await?,
        None => connections::all(call, is_meant).await?,
    };
    connections.retain(is_meant);
    if wanted.is_some() && connections.is_empty() {
        return Err(Failure::not_found());
    }
    connections.sort_by_key(|it| it.since_ms);
    connections.iter_mut().for_each(|it| it.channels.sort_by_key(|it| it.addr.number));
    Ok(connections)
}

pub(super) async fn visible(call: &Call) -> Result<Vec<ConnectionReport>, Failure> {
    named(call, Tag::Monitoring).await
}

pub(super) async fn connections(call: Call) -> Outcome {
    let (connections, db) = (visible(&call).await?, call.db());
    call.list(connections.iter().map(|it| row(&db, it)))
}

pub(super) async fn connection(call: Call) -> Outcome {
    let (connections, db) = (visible(&call).await?, call.db());
    call.one(connections.first().map(|it| row(&db, it)))
}

pub(super) async fn close(call: Call) -> Outcome {
    let were_there = close_each(named(&call, Tag::Administrator).await?, &call).await?;
    // A connection that migrates to another shard meanwhile can be missed, but it does so once.
    if !were_there || call.parameter("connection").is_none() {
        close_each(named(&call, Tag::Administrator).await.unwrap_or_default(), &call).await?;
    }
    Ok(no_content())
}

/// Returns whether all were still where they had been seen.
async fn close_each(connections: Vec<ConnectionReport>, call: &Call) -> Result<bool, Failure> {
    let given = call.headers.get("x-reason").map(|it| String::from_utf8_lossy(it.as_bytes()));
    let reason = given.as_deref().unwrap_or("Closed via management plugin");
    let mut were_there = true;
    for connection in connections {
        let (user, remote) = (&call.user.name, connection.peer.remote);
        tracing::info!("the user {user:?} closes the connection from {remote}: {reason:?}");
        were_there &= cluster::close(&call.broker, connection.addr, reason).await?;
    }
    Ok(were_there)
}

pub(super) async fn channels(call: Call) -> Outcome {
    let (connections, db) = (visible(&call).await?, call.db());
    call.list(channel_rows(&db, &connections))
}

/// The channels that have published.
pub(super) async fn publishers(call: Call) -> Outcome {
    let (connections, db) = (visible(&call).await?, call.db());
    call.list(channel_rows(&db, &connections).filter(|it| it.report.counts[Event::Publish] > 0))
}

/// Those that have published to a queue. A channel that has more queues than are noted may have, if
/// its latest exchange leads there.
pub(super) async fn publishers_of_queue(call: Call) -> Outcome {
    let (queue, connections) = (queues::find(&call)?, visible(&call).await?);
    let db = call.db();
    let feeding = Flows::new(&db, &queue.vhost).exchanges_before(Destination::Queue(queue.id));
    let feeds = |name| {
        db.topology.exchange_named(&queue.vhost, name).is_ok_and(|it| feeding.contains(&it.id))
    };
    let rows = channel_rows(&db, &connections).filter_map(|row| {
        let known = row.report.published_queues.includes(queue.id);
        let is_possible = || row.report.exchange.as_deref().is_some_and(feeds);
        known.unwrap_or_else(is_possible).then_some((row, known.is_some()))
    });
    call.list_of(rows, |(row, is_certain)| merged(row.to_json(), json!({"certain": is_certain})))
}

pub(super) async fn channel(call: Call) -> Outcome {
    call.broker.refresh_stats().await?;
    let (connections, db) = (visible(&call).await?, call.db());
    let is_named = |it: &ChannelRow| {
        *it.connection.report.channel_name(it.report).as_bytes() == **call.part("channel")
    };
    let row = channel_rows(&db, &connections).find(is_named).ok_or_else(Failure::not_found)?;
    let consumers = row.report.consumers.iter().map(|report| ConsumerRow { report, channel: row });
    one_with_consumers(&call, row.to_json(), consumers.map(|it| it.to_json()))
}

pub(super) async fn consumers(call: Call) -> Outcome {
    call.broker.refresh_stats().await?;
    let consumes = |it: &ConnectionReport| it.channels.iter().any(|it| !it.consumers.is_empty());
    let connections = connections::all(&call, consumes).await?;
    call.list(consumer_rows(&call, &call.db(), &connections))
}
