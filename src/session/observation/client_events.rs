//! The events about logins, connections, channels, consumers and alarms. Each comes from the shard
//! on which it happens. Callers ask [`Context::has_events`] first.
//!
//! Where RabbitMQ names a connection or a channel by its process, these give its name.

use super::event::Event;
use super::notices::Cause;
use crate::base::ids::SessionAddr;
use crate::base::peer::Peer;
use crate::base::text::cut;
use crate::session::{Client, Context, Pause};
use crate::stats::{ConnectionReport, ConsumerReport};

const PROTOCOL: &str = "{0,9,1}";

/// Whether a client may log in, open a channel or start a consumer.
pub fn admit(cx: &mut Context) -> Result<(), Pause> {
    if !cx.has_events() || cx.notices.admit_client(&cx.gauges) {
        Ok(())
    } else {
        Err(Pause::Events)
    }
}

fn with_peer(event: Event, peer: &Peer) -> Event {
    event
        .text("protocol", PROTOCOL)
        .text("host", peer.local.ip().to_string())
        .number("port", peer.local.port())
        .text("peer_host", peer.remote.ip().to_string())
        .number("peer_port", peer.remote.port())
        .flag("ssl", peer.encryption.is_some())
}

pub(in crate::session) fn login(user: &[u8], has_succeeded: bool, peer: &Peer, cx: &mut Context) {
    let key =
        if has_succeeded { "user.authentication.success" } else { "user.authentication.failure" };
    with_peer(Event::new(key), peer)
        .text("name", cut(user, 255))
        .text("connection_name", peer.connection_name().to_string())
        .text("connection_type", "network")
        .publish(cx);
}

fn connection(key: &'static str, report: &ConnectionReport, cx: &mut Context) {
    let mut event = with_peer(Event::new(key), &report.peer)
        .text("name", report.name())
        .text("pid", report.name())
        .text("node", &cx.settings.node)
        .text("type", "network")
        .text("user", &*report.user)
        .text("vhost", &*report.vhost)
        .text("auth_mechanism", &*report.mechanism)
        .number("connected_at", report.since_ms)
        .number("timeout", report.heartbeat_seconds)
        .number("frame_max", report.frame_max)
        .number("channel_max", report.channel_max)
        .table("client_properties", &report.client_properties);
    let given_name =
        report.client_properties.as_table().get("connection_name").and_then(|it| it.as_string());
    if let Some(name) = given_name {
        event = event.text("user_provided_name", cut(name, 255));
    }
    event.by(Some(&report.user)).publish(cx);
}

pub fn connection_created(report: &ConnectionReport, cx: &mut Context) {
    connection("connection.created", report, cx);
}

pub fn connection_closed(report: &ConnectionReport, cx: &mut Context) {
    connection("connection.closed", report, cx);
}

fn channel_name(number: u16, client: &Client) -> String {
    format!("{} ({number})", client.connection_name())
}

fn channel(key: &'static str, number: u16, client: &Client) -> Event {
    Event::new(key)
        .text("name", channel_name(number, client))
        .text("pid", channel_name(number, client))
        .text("connection", client.connection_name())
        .number("number", number)
        .text("user", &**client.user())
        .text("vhost", &**client.vhost())
        .by(Some(client.user()))
}

pub fn channel_created(number: u16, client: &Client, cx: &mut Context) {
    channel("channel.created", number, client).publish(cx);
}

/// For a session that had these consumers. One of the management API is no channel.
pub(in crate::session) fn session_ended(
    session: SessionAddr,
    consumers: &[ConsumerReport],
    client: &Client,
    cx: &mut Context,
) {
    consumers.iter().for_each(|it| consumer_deleted(it, client, cx));
    if !session.connection.is_api() {
        channel("channel.closed", session.number, client)
            .number("consumer_count", consumers.len())
            .publish(cx);
    }
}

fn consumer(key: &'static str, report: &ConsumerReport, client: &Client) -> Event {
    Event::new(key)
        .text("consumer_tag", &*report.tag)
        .text("queue", &*report.queue_name)
        .text("vhost", &**client.vhost())
        .text("channel", channel_name(report.addr.session.number, client))
        .by(Some(client.user()))
}

pub(in crate::session) fn consumer_created(
    report: &ConsumerReport,
    client: &Client,
    cx: &mut Context,
) {
    consumer("consumer.created", report, client)
        .flag("ack_required", !report.no_ack)
        .flag("exclusive", report.exclusive)
        .number("prefetch_count", report.prefetch)
        .table("arguments", &report.arguments)
        .publish(cx);
}

pub(in crate::session) fn consumer_deleted(
    report: &ConsumerReport,
    client: &Client,
    cx: &mut Context,
) {
    consumer("consumer.deleted", report, client).publish(cx);
}

/// Publishers are blocked for want of `disk` or `memory`, or are no longer.
pub fn alarm(source: &str, is_set: bool, cx: &mut Context) {
    let event = Event::new(if is_set { "alarm.set" } else { "alarm.cleared" });
    event.text("source", source).text("node", &cx.settings.node).publish_to(
        Cause::Unhindered,
        |_| true,
        cx,
    );
}
