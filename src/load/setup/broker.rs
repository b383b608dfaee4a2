//! Connects a plan's publishers and consumers to a broker.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;

use super::connect::{connect_within, patience};
use super::declare::consumed_queue;
use crate::load::threads::redial::Opening;
use crate::load::threads::socket::ClientSocket;
use crate::load::traffic::channel::LoadChannel;
use crate::load::traffic::connection::LoadConnection;
use crate::load::traffic::consumer::{Consumer, STREAM_OFFSET};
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
    let connection = open_idle(address, plan, first_opening(plan, index))?;
    hand_over(connection, idle_name(index), Vec::new())
}

/// Connects the consumers that share a connection, from the `first` on.
pub fn connect_consumers(address: &Address, plan: &RunPlan, first: usize) -> Result<ClientSocket> {
    let connection = open_consumers(address, plan, first_opening(plan, first))?;
    let (Clients { name, indexes }, frame_max) =
        (Clients::consumers(plan, first), connection.tuning().frame_max);
    let channel = |index| {
        let consumer = Consumer::new(plan, index, &queue_of(plan, index), frame_max);
        LoadChannel::new(plan.channel_of_consumer(index), None, Some(consumer))
    };
    hand_over(connection, name, indexes.map(channel).collect())
}

/// Connects the publishers that share a connection, from the `first` on.
pub fn connect_publishers(address: &Address, plan: &RunPlan, first: usize) -> Result<ClientSocket> {
    let connection = open_publishers(address, plan, first_opening(plan, first))?;
    let (Clients { name, indexes }, frame_max) =
        (Clients::publishers(plan, first), connection.tuning().frame_max);
    let channel = |index| {
        let publisher = Publisher::new(plan, index, frame_max)?;
        let replies = plan.workload.rpc.then(|| Consumer::of_replies(plan, index));
        Ok(LoadChannel::new(plan.channel_of_publisher(index), Some(publisher), replies))
    };
    hand_over(connection, name, indexes.map(channel).collect::<Result<_>>()?)
}

pub fn open_idle(address: &Address, plan: &RunPlan, opening: Opening) -> Result<Connection> {
    connect_within(address, &plan.workload, &idle_name(opening.first_client), opening.timeout)
}

/// Opens the consumers' channels, and subscribes.
pub fn open_consumers(address: &Address, plan: &RunPlan, opening: Opening) -> Result<Connection> {
    let (workload, clients) = (&plan.workload, Clients::consumers(plan, opening.first_client));
    let mut connection = clients.open(address, plan, opening.timeout)?;
    let given = workload.consumer_args.clone().unwrap_or_default();
    let offset = workload.stream_consumer_offset.as_deref().or(plan.is_stream().then_some("first"));
    let mut arguments = given.to_table()?;
    if let Some(offset) = offset.filter(|_| !given.contains(STREAM_OFFSET)) {
        let number = offset.parse().ok().map(Value::I64);
        let value = number.or(iso_seconds(offset).map(Value::Timestamp)).unwrap_or(offset.into());
        arguments.push(STREAM_OFFSET, value);
    }
    // A stream refuses a consumer without a prefetch.
    let prefetch = workload.qos.or(offset.map(|_| 200));

    for index in clients.indexes {
        let id = plan.channel_of_consumer(index);
        for (count, global) in [(prefetch, false), (workload.global_qos, true)] {
            if let Some(prefetch_count) = count {
                connection.request(id, BasicQos { prefetch_size: 0, prefetch_count, global })?;
            }
        }
        if workload.ctxsize.is_some() {
            connection.request(id, TxSelect {})?;
        }
        if !workload.polling {
            let (queue, place) = (queue_of(plan, index), index - opening.first_client);
            let offset = opening.stream_offsets.get(place).copied().flatten();
            let resumed = offset.map(|offset| from_offset(&arguments, offset));
            let arguments = resumed.as_ref().unwrap_or(&arguments);
            connection.request(id, consume(queue.as_bytes(), workload.autoack, arguments))?;
        }
    }
    Ok(connection)
}

/// Opens the publishers' channels, in the mode that the workload asks for.
pub fn open_publishers(address: &Address, plan: &RunPlan, opening: Opening) -> Result<Connection> {
    let (workload, clients) = (&plan.workload, Clients::publishers(plan, opening.first_client));
    let mut connection = clients.open(address, plan, opening.timeout)?;
    for id in clients.indexes.map(|index| plan.channel_of_publisher(index)) {
        if workload.confirm.is_some() {
            connection.request(id, ConfirmSelect { no_wait: false })?;
        }
        if workload.ptxsize.is_some() {
            connection.request(id, TxSelect {})?;
        }
        if workload.rpc {
            connection.request(id, consume(DIRECT_REPLY_TO, true, &TableBuf::default()))?;
        }
    }
    Ok(connection)
}

/// The publishers or the consumers that share a connection.
struct Clients {
    name: String,
    indexes: Range<usize>,
}

impl Clients {
    fn consumers(RunPlan { workload, .. }: &RunPlan, first: usize) -> Self {
        let end = workload.consumers.min(first + usize::from(workload.consumers_each()));
        Self { name: format!("consumer {first}"), indexes: first..end }
    }

    fn publishers(RunPlan { workload, .. }: &RunPlan, first: usize) -> Self {
        let end = workload.producers.min(first + usize::from(workload.publishers_each()));
        Self { name: format!("publisher {first}"), indexes: first..end }
    }

    /// Opens a connection with a channel for each.
    fn open(&self, address: &Address, plan: &RunPlan, timeout: Duration) -> Result<Connection> {
        let mut connection = connect_within(address, &plan.workload, &self.name, timeout)?;
        (2..=self.indexes.len())
            .try_for_each(|id| connection.request(id as u16, ChannelOpen {}))?;
        connection.await_replies()?;
        Ok(connection)
    }
}

fn first_opening(plan: &RunPlan, first_client: usize) -> Opening<'static> {
    Opening { first_client, timeout: patience(&plan.workload), stream_offsets: &[] }
}

/// A consumer's arguments, with this offset in place of their own.
fn from_offset(arguments: &TableBuf, offset: i64) -> TableBuf {
    let mut changed = TableBuf::default();
    changed
        .extend(arguments.as_table().iter().filter(|(name, _)| *name != STREAM_OFFSET.as_bytes()));
    changed.push(STREAM_OFFSET, Value::I64(offset));
    changed
}

fn idle_name(index: usize) -> String {
    format!("idle connection {index}")
}

fn queue_of(plan: &RunPlan, consumer: usize) -> String {
    consumed_queue(plan, &plan.routes.queues[consumer % plan.routes.queues.len()])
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
