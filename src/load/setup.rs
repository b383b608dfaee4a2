//! Declares a plan's topology, connects its clients, and afterwards removes what it created.

use std::ops::Range;

use anyhow::{Context, Result};
use hashbrown::HashSet;

use super::channel::Channel;
use super::client::{Client, DIRECT_REPLY_TO};
use super::connect::connect;
use super::consumer::Consumer;
use super::link::Link;
use super::plan::Plan;
use super::publisher::Publisher;
use super::routes::Route;
use crate::message::{Table, TableBuf};
use crate::protocol::amqp091::client::Address;
use crate::protocol::amqp091::client::short_string;
use crate::protocol::amqp091::client::{Connection, FIRST_CHANNEL};
use crate::protocol::amqp091::codec::method::*;

/// The tag that RabbitMQ would choose has 31 bytes, a third of a small delivery.
const CONSUMER_TAG: &[u8] = b"c";

/// What a run has found and made on the broker.
#[derive(Default)]
pub struct Declared {
    pub product: String,
    /// Messages that were in the queues before the run.
    pub backlog: u64,
    queues: HashSet<Vec<u8>>,
    has_made_exchange: bool,
}

impl Declared {
    /// Remembers each thing as it is made, so that a failure half-way leaves nothing behind.
    pub fn declare(&mut self, address: &Address, plan: &Plan) -> Result<()> {
        let (workload, routes) = (&plan.workload, &plan.routes);
        let mut connection = connect(address, workload, "setup")?;
        self.product = connection.product().into();

        let arguments = workload.exchange_args.clone().unwrap_or_default().to_table()?;
        let exchange = routes.exchange.as_bytes();
        let declare = ExchangeDeclare {
            exchange,
            kind: workload.exchange_type.as_bytes(),
            arguments: arguments.as_table(),
            ..Default::default()
        };
        if !exchange.is_empty() && !exchange.starts_with(b"amq.") {
            let exists =
                connection.exists(FIRST_CHANNEL, ExchangeDeclare { passive: true, ..declare })?;
            let passive = exists && workload.predeclared;
            let answer = connection.call(FIRST_CHANNEL, ExchangeDeclare { passive, ..declare });
            answer.with_context(|| refusal("exchange", &routes.exchange, exists))?;
            self.has_made_exchange = !exists;
        }

        for queue in &routes.queues {
            let mut arguments = workload.queue_args.clone().unwrap_or_default();
            workload.queue_type().inspect(|kind| arguments.set("x-queue-type", kind));
            if workload.dead_letters {
                let dead = source(plan, queue);
                self.declare_queue(&mut connection, plan, &dead, Table::default())?;
                arguments.set("x-dead-letter-exchange", "");
                arguments.set("x-dead-letter-routing-key", &dead);
            }
            self.declare_queue(&mut connection, plan, queue, arguments.to_table()?.as_table())?;
        }

        for (queue, Route { key, table }) in bindings(plan) {
            let (routing_key, arguments, no_wait) = (key.as_bytes(), table.as_table(), false);
            connection.request(
                FIRST_CHANNEL,
                QueueBind { queue, exchange, routing_key, no_wait, arguments },
            )?;
        }
        connection.close()
    }

    fn declare_queue(
        &mut self,
        connection: &mut Connection,
        plan: &Plan,
        name: &str,
        arguments: Table,
    ) -> Result<()> {
        let durable = plan.workload.is_persistent();
        let declare =
            QueueDeclare { queue: short_string(name)?, durable, arguments, ..Default::default() };
        // Once a name with the run's random prefix has proved to be free, the others are too.
        if !plan.workload.has_named_queues() && !self.queues.is_empty() {
            self.queues.insert(name.into());
            return connection.request(FIRST_CHANNEL, declare);
        }
        let exists = connection.exists(FIRST_CHANNEL, QueueDeclare { passive: true, ..declare })?;
        let passive = exists && plan.workload.predeclared;
        let answer = connection.call(FIRST_CHANNEL, QueueDeclare { passive, ..declare });
        if let Method::QueueDeclareOk(queue) =
            answer.with_context(|| refusal("queue", name, exists))?
        {
            self.backlog += u64::from(queue.message_count);
        }
        self.queues.extend((!exists).then(|| name.as_bytes().to_vec()));
        Ok(())
    }

    pub fn remove(&self, address: &Address, plan: &Plan) -> Result<()> {
        if self.queues.is_empty() && !self.has_made_exchange {
            return Ok(());
        }
        let mut connection = connect(address, &plan.workload, "cleanup")?;
        for queue in &self.queues {
            connection.request(FIRST_CHANNEL, QueueDelete { queue, ..Default::default() })?;
        }
        if self.has_made_exchange {
            let exchange = plan.routes.exchange.as_bytes();
            let to_old_queues = bindings(plan).filter(|(queue, _)| !self.queues.contains(*queue));
            for (queue, Route { key, table }) in to_old_queues {
                let (routing_key, arguments) = (key.as_bytes(), table.as_table());
                connection.request(
                    FIRST_CHANNEL,
                    QueueUnbind { queue, exchange, routing_key, arguments },
                )?;
            }
            connection.await_replies()?;
            // Another run may have bound its own queues to it meanwhile, and then it stays.
            if connection
                .call(FIRST_CHANNEL, ExchangeDelete { exchange, if_unused: true, no_wait: false })
                .is_err()
            {
                return Ok(());
            }
        }
        connection.close()
    }
}

fn refusal(what: &str, name: &str, exists: bool) -> String {
    let hint = if exists { " (--predeclared uses it as it is)" } else { "" };
    format!("cannot declare the {what} {name:?}{hint}")
}

/// Each binding to make, with its queue.
fn bindings(Plan { routes, workload, .. }: &Plan) -> impl Iterator<Item = (&[u8], Route)> {
    let is_bound = !routes.exchange.is_empty() && !workload.skip_binding_queues;
    let queues = routes.queues.iter().cycle().take(if is_bound { routes.bindings } else { 0 });
    queues.enumerate().map(|(index, queue)| (queue.as_bytes(), routes.binding(index)))
}

/// The queue from which a queue's messages are consumed.
fn source(plan: &Plan, queue: &str) -> String {
    if plan.workload.dead_letters { format!("{queue}.dead") } else { queue.to_owned() }
}

pub fn connect_idle(address: &Address, plan: &Plan, index: usize) -> Result<Link> {
    let name = format!("idle connection {index}");
    let connection = connect(address, &plan.workload, &name)?;
    link(connection, name, Vec::new())
}

/// Connects the consumers that share a connection, from the `first` on.
pub fn connect_consumers(address: &Address, plan: &Plan, first: usize) -> Result<Link> {
    let (workload, name) = (&plan.workload, format!("consumer {first}"));
    let (mut connection, indexes) = open(address, plan, &name, first..workload.consumers)?;
    let mut arguments = workload.consumer_args.clone().unwrap_or_default();
    if plan.is_stream() && !arguments.contains("x-stream-offset") {
        arguments.set("x-stream-offset", "first");
    }
    let arguments = arguments.to_table()?;
    // A stream refuses a consumer without a prefetch.
    let prefetch = workload.qos.or(plan.is_stream().then_some(200));

    let mut channels = Vec::new();
    for index in indexes {
        let id = plan.channel_of(index);
        for (count, global) in [(prefetch, false), (workload.global_qos, true)] {
            if let Some(prefetch_count) = count {
                connection.request(id, BasicQos { prefetch_size: 0, prefetch_count, global })?;
            }
        }
        if workload.ctxsize.is_some() {
            connection.request(id, TxSelect {})?;
        }
        let queue = source(plan, &plan.routes.queues[index % plan.routes.queues.len()]);
        if !workload.polling {
            connection.request(id, consume(queue.as_bytes(), workload.autoack, &arguments))?;
        }
        let consumer = Consumer::new(plan, index, &queue, connection.tuning().frame_max);
        channels.push(Channel::new(id, None, Some(consumer)));
    }
    link(connection, name, channels)
}

/// Connects the publishers that share a connection, from the `first` on.
pub fn connect_publishers(address: &Address, plan: &Plan, first: usize) -> Result<Link> {
    let (workload, name) = (&plan.workload, format!("publisher {first}"));
    let (mut connection, indexes) = open(address, plan, &name, first..workload.producers)?;
    let mut channels = Vec::new();
    for index in indexes {
        let id = plan.channel_of(index);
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
        channels.push(Channel::new(id, Some(publisher), replies));
    }
    link(connection, name, channels)
}

/// Opens a connection with a channel for as many of the clients as share one, and says which.
fn open(
    address: &Address,
    plan: &Plan,
    name: &str,
    clients: Range<usize>,
) -> Result<(Connection, Range<usize>)> {
    let mut connection = connect(address, &plan.workload, name)?;
    let count = clients.len().min(plan.workload.channels.into());
    (2..=count).try_for_each(|id| connection.request(id as u16, ChannelOpen {}))?;
    connection.await_replies()?;
    Ok((connection, clients.start..clients.start + count))
}

fn link(connection: Connection, name: String, channels: Vec<Channel>) -> Result<Link> {
    let client = Client::new(name, connection.tuning(), channels);
    let (stream, unread) = connection.into_transport()?;
    Ok(Link::new(stream, client, unread))
}

fn consume<'a>(queue: &'a [u8], no_ack: bool, arguments: &'a TableBuf) -> BasicConsume<'a> {
    let (consumer_tag, arguments) = (CONSUMER_TAG, arguments.as_table());
    BasicConsume { queue, consumer_tag, no_ack, arguments, ..Default::default() }
}
