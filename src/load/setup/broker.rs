//! Connects a plan's publishers and consumers to a broker.

use std::ops::Range;

use anyhow::Result;

use super::connect::connect;
use super::declare::consumed_queue;
use crate::load::threads::socket::ClientSocket;
use crate::load::traffic::channel::LoadChannel;
use crate::load::traffic::connection::LoadConnection;
use crate::load::traffic::consumer::Consumer;
use crate::load::traffic::encoded::DIRECT_REPLY_TO;
use crate::load::traffic::publisher::Publisher;
use crate::load::workload::fields::iso_seconds;
use crate::load::workload::plan::RunPlan;
use crate::message::{TableBuf, Value};
use crate::protocol::amqp091::client::{Address, Connection};
use crate::protocol::amqp091::codec::method::*;

/// The tag that RabbitMQ would choose has 31 bytes, a third of a small delivery.
const CONSUMER_TAG: &[u8] = b"c";

pub fn connect_idle(address: &Address, plan: &RunPlan, index: usize) -> Result<ClientSocket> {
    let name = format!("idle connection {index}");
    let connection = connect(address, &plan.workload, &name)?;
    hand_over(connection, name, Vec::new())
}

/// Connects the consumers that share a connection, from the `first` on.
pub fn connect_consumers(address: &Address, plan: &RunPlan, first: usize) -> Result<ClientSocket> {
    let (workload, name) = (&plan.workload, format!("consumer {first}"));
    let (mut connection, indexes) =
        open(address, plan, &name, first..workload.consumers, workload.consumers_each())?;
    let given = workload.consumer_args.clone().unwrap_or_default();
    let offset = workload.stream_consumer_offset.as_deref().or(plan.is_stream().then_some("first"));
    let mut arguments = given.to_table()?;
    if let Some(offset) = offset.filter(|_| !given.contains("x-stream-offset")) {
        let number = offset.parse().ok().map(Value::I64);
        let value = number.or(iso_seconds(offset).map(Value::Timestamp)).unwrap_or(offset.into());
        arguments.push("x-stream-offset", value);
    }
    // A stream refuses a consumer without a prefetch.
    let prefetch = workload.qos.or(offset.map(|_| 200));

    let mut channels = Vec::new();
    for index in indexes {
        let id = plan.channel_of_consumer(index);
        for (count, global) in [(prefetch, false), (workload.global_qos, true)] {
            if let Some(prefetch_count) = count {
                connection.request(id, BasicQos { prefetch_size: 0, prefetch_count, global })?;
            }
        }
        if workload.ctxsize.is_some() {
            connection.request(id, TxSelect {})?;
        }
        let queue = consumed_queue(plan, &plan.routes.queues[index % plan.routes.queues.len()]);
        if !workload.polling {
            connection.request(id, consume(queue.as_bytes(), workload.autoack, &arguments))?;
        }
        let consumer = Consumer::new(plan, index, &queue, connection.tuning().frame_max);
        channels.push(LoadChannel::new(id, None, Some(consumer)));
    }
    hand_over(connection, name, channels)
}

/// Connects the publishers that share a connection, from the `first` on.
pub fn connect_publishers(address: &Address, plan: &RunPlan, first: usize) -> Result<ClientSocket> {
    let (workload, name) = (&plan.workload, format!("publisher {first}"));
    let (mut connection, indexes) =
        open(address, plan, &name, first..workload.producers, workload.publishers_each())?;
    let mut channels = Vec::new();
    for index in indexes {
        let id = plan.channel_of_publisher(index);
        if workload.confirm.is_some() {
            connection.request(id, ConfirmSelect { no_wait: false })?;
        }
        if workload.ptxsize.is_some() {
            connection.request(id, TxSelect {})?;
        }
        if workload.rpc {
            connection.request(id, consume(DIRECT_REPLY_TO, true, &TableBuf::default()))?;
        }
        let publisher = Publisher::new(plan, index, connection.tuning().frame_max)?;
        let replies = workload.rpc.then(|| Consumer::of_replies(plan, index));
        channels.push(LoadChannel::new(id, Some(publisher), replies));
    }
    hand_over(connection, name, channels)
}

/// Opens a connection with a channel for as many of the clients as share one, and says which.
fn open(
    address: &Address,
    plan: &RunPlan,
    name: &str,
    clients: Range<usize>,
    each_connection: u16,
) -> Result<(Connection, Range<usize>)> {
    let mut connection = connect(address, &plan.workload, name)?;
    let count = clients.len().min(each_connection.into());
    (2..=count).try_for_each(|id| connection.request(id as u16, ChannelOpen {}))?;
    connection.await_replies()?;
    Ok((connection, clients.start..clients.start + count))
}

/// Turns a blocking connection into one that a worker serves.
fn hand_over(
    connection: Connection,
    name: String,
    channels: Vec<LoadChannel>,
) -> Result<ClientSocket> {
    let client = LoadConnection::new(name, connection.tuning(), channels);
    let (transport, unread) = connection.into_transport()?;
    Ok(ClientSocket::new(transport, client, unread))
}

fn consume<'a>(queue: &'a [u8], no_ack: bool, arguments: &'a TableBuf) -> BasicConsume<'a> {
    let (consumer_tag, arguments) = (CONSUMER_TAG, arguments.as_table());
    BasicConsume { queue, consumer_tag, no_ack, arguments, ..Default::default() }
}
