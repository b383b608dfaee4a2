//! The firehose: a copy of each publish and delivery of a vhost, sent to its `amq.rabbitmq.trace`.

use super::notices::{Cause, Notice, Notices};
use super::untraced::UntracedDelivery;
use crate::base::ids::{ConnectionAddr, ConsumerAddr, ConsumerId, SessionAddr};
use crate::base::limits::{TRACE_HEADERS_MAX_BYTES, TURN_ROUTE_STEPS};
use crate::base::text::cut;
use crate::command::Delivery;
use crate::message::{ArrayBuf, BCC, Message, Properties, Table, TableBuf, Value};
use crate::session::{Client, Context, routing_keys};
use crate::topology::TRACE_EXCHANGE;

/// What writing a trace takes, in steps of routing.
const TRACE_STEPS: usize = 128;

/// What all traces of one session say.
fn origin(session: SessionAddr, client: &Client, cx: &Context) -> TableBuf {
    TableBuf::default()
        .with("node", &*cx.settings.node)
        .with("vhost", Value::String(client.vhost()))
        .with("connection", &*client.connection_name())
        .with("channel", Value::I32(session.number.into()))
        .with("user", Value::String(client.user()))
}

/// As many of the names as there is room for.
fn names<'a>(all: impl IntoIterator<Item = &'a [u8]>, room_bytes: usize) -> ArrayBuf {
    let mut array = ArrayBuf::default();
    for name in all {
        if array.as_array().as_bytes().len() + name.len() > room_bytes {
            break;
        }
        array.push(Value::String(name));
    }
    array
}

fn room_bytes(cx: &Context) -> usize {
    TRACE_HEADERS_MAX_BYTES.min(cx.budget.read_bytes / 4)
}

/// The properties as a table, without the headers.
fn plain_properties(of: &Properties) -> TableBuf {
    let texts = [
        ("content_type", of.content_type),
        ("content_encoding", of.content_encoding),
        ("correlation_id", of.correlation_id),
        ("reply_to", of.reply_to),
        ("expiration", of.expiration),
        ("message_id", of.message_id),
        ("type", of.kind),
        ("user_id", of.user_id),
        ("app_id", of.app_id),
        ("cluster_id", of.cluster_id),
    ];
    let numbers = [
        ("delivery_mode", of.delivery_mode.map(|it| Value::I32(it.into()))),
        ("priority", of.priority.map(|it| Value::I32(it.into()))),
        ("timestamp", of.timestamp.map(|it| Value::I64(it.cast_signed()))),
    ];
    let all = texts.map(|(name, text)| (name, text.map(Value::String))).into_iter().chain(numbers);
    let mut table = TableBuf::default();
    table.extend(all.filter_map(|(name, value)| Some((name.as_bytes(), value?))));
    table
}

/// Publishes the trace of a message, with these headers beside its own. Returns the steps taken.
fn trace(
    cause: Cause,
    message: Message,
    vhost: &[u8],
    key: &[u8],
    given: &TableBuf,
    cx: &mut Context,
) -> usize {
    let (properties, room_bytes) = (message.properties(), room_bytes(cx));
    let keys = routing_keys(message.routing_key(), &properties).unwrap_or_default();
    let common = given
        .clone()
        .with("exchange_name", Value::String(message.exchange()))
        .with("routing_keys", Value::Array(names(keys, room_bytes).as_array()));
    let with_properties =
        |table: TableBuf| common.clone().with("properties", Value::Table(table.as_table()));
    // The headers lie two tables deeper here, which may be too deep for a message.
    let whole = properties.headers.filter(|it| it.as_bytes().len() <= room_bytes).map(|headers| {
        let mut shown = TableBuf::default();
        shown.extend(headers.iter().filter(|(name, _)| *name != BCC.as_bytes()));
        with_properties(
            plain_properties(&properties).with("headers", Value::Table(shown.as_table())),
        )
    });
    let whole = whole.filter(|it| Table::parse(it.as_table().as_bytes()).is_ok());
    let body = cut(message.body(), cx.budget.read_bytes);
    let is_cut = body.len() < message.body_bytes || whole.is_none() && properties.headers.is_some();
    let mut headers = whole.unwrap_or_else(|| with_properties(plain_properties(&properties)));
    if is_cut {
        headers.push("truncated", Value::Bool(true));
        headers.push("body_bytes", Value::I64(message.body_bytes as i64));
    }
    let properties = Properties { headers: Some(headers.as_table()), ..Default::default() };
    let notice = Notice { cause, vhost, exchange: TRACE_EXCHANGE, key, properties, body };
    TRACE_STEPS + Notices::publish(&notice, |_| true, cx)
}

/// For a message whose queues are in [`Context::routes`].
pub(super) fn trace_publish(
    message: Message,
    session: SessionAddr,
    client: &mut Client,
    cx: &mut Context,
) {
    let queues = cx.routes.queues.iter().filter_map(|it| cx.routing.topology.queue(it.id()));
    let queues = queues.filter(|it| it.is_listed());
    let named = names(queues.clone().map(|it| &*it.name), room_bytes(cx));
    let mut headers =
        origin(session, client, cx).with("routed_queues", Value::Array(named.as_array()));
    let count = queues.count();
    if named.as_array().iter().count() < count {
        headers.push("routed_queue_count", Value::I64(count as i64));
    }
    let key = [b"publish.", message.exchange()].concat();
    let steps = trace(Cause::Unhindered, message, client.vhost(), &key, &headers, cx);
    client.flow.spend_steps(steps);
}

/// The delivery of a trace is not traced, or there would be no end.
fn is_traced(message: &Message) -> bool {
    message.exchange() != TRACE_EXCHANGE.as_bytes()
}

/// Leaves a delivery for [`trace_deliveries`]. A consumer of traces never waits for that, as it may
/// be the one that makes room for them.
pub(super) fn line_up(
    delivery: &Delivery,
    session: SessionAddr,
    consumer: Option<ConsumerId>,
    client: &Client,
    cx: &mut Context,
) {
    if let Some(queue) = cx.routing.topology.queue(delivery.queue.id())
        && delivery.batch.messages().any(|it| is_traced(&it))
    {
        let redelivered = Value::I32(delivery.redelivered.into());
        let untraced = UntracedDelivery {
            batch: delivery.batch.clone(),
            vhost: client.vhost().clone(),
            key: [b"deliver.", &*queue.name].concat(),
            headers: origin(session, client, cx).with("redelivered", redelivered),
            consumer: consumer.map(|id| ConsumerAddr { session, id }),
        };
        cx.observer.untraced.push_back(untraced, &mut cx.gauges);
    }
}

#[inline]
pub fn can_trace_deliveries(cx: &Context) -> bool {
    !cx.observer.untraced.is_empty() && !cx.notices.holds_up(Cause::Delivery, &cx.gauges)
}

/// Makes as many traces as the turn and the window allow. `wake` is shown the connection of each
/// consumer that may have a new window now.
#[cold]
pub fn trace_deliveries(mut wake: impl FnMut(ConnectionAddr), cx: &mut Context) {
    let mut steps = 0;
    while let Some(mut delivery) = cx.observer.untraced.pop_front(&mut cx.gauges) {
        let UntracedDelivery { batch, vhost, key, headers, consumer } = &delivery;
        let mut count = 0;
        for message in batch.messages() {
            if steps > TURN_ROUTE_STEPS || cx.notices.holds_up(Cause::Delivery, &cx.gauges) {
                break;
            }
            if is_traced(&message) {
                steps += trace(Cause::Delivery, message, vhost, key, headers, cx);
            }
            count += 1;
        }
        if count < batch.count() {
            delivery.batch.skip(count.into());
            return cx.observer.untraced.push_front(delivery, &mut cx.gauges);
        }
        consumer.iter().for_each(|it| wake(it.session.connection));
    }
}
