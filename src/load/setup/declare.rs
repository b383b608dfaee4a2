//! Declares a plan's topology, and afterwards removes what it created.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hashbrown::HashSet;

use super::connect::{answering_node, connect};
use crate::load::workload::plan::RunPlan;
use crate::load::workload::routes::KeyAndTable;
use crate::message::Table;
use crate::protocol::amqp091::client::{Address, Closed, Connection, FIRST_CHANNEL, short_string};
use crate::protocol::amqp091::codec::method::*;

/// A quorum queue counts the run's own consumers for a moment after they have left.
const CONSUMERS_LEAVE_WITHIN: Duration = Duration::from_secs(1);

/// What a run has found and made on the broker.
#[derive(Default)]
pub struct DeclaredTopology {
    product: String,
    /// Messages that were in the queues before the run.
    backlog: u64,
    queues: HashSet<Vec<u8>>,
    has_made_exchange: bool,
}

impl DeclaredTopology {
    /// The broker's name and version.
    pub fn product(&self) -> &str {
        &self.product
    }

    pub fn backlog(&self) -> u64 {
        self.backlog
    }

    /// Remembers each thing as it is made, so that a failure half-way leaves nothing behind.
    pub fn declare(&mut self, address: &Address, plan: &RunPlan) -> Result<()> {
        let (workload, routes) = (&plan.workload, &plan.routes);
        let mut connection = connect(address, workload, "setup")?;
        self.product = connection.product().into();

        let arguments = workload.exchange_args.clone().unwrap_or_default().to_table()?;
        let exchange = routes.exchange.as_bytes();
        let is_own = workload.exchange.is_none() && !workload.has_named_queues();
        let declare = ExchangeDeclare {
            exchange,
            kind: workload.exchange_type.as_bytes(),
            // It must outlast a restart. Other runs may declare one that has a name of the user's.
            durable: plan.reconnects && workload.is_persistent() && is_own,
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
            // PerfTest's name for the default exchange.
            if arguments.text("x-dead-letter-exchange").is_some_and(|it| it == "amq.default") {
                arguments.set("x-dead-letter-exchange", "");
            }
            if workload.dead_letters {
                let dead = consumed_queue(plan, queue);
                self.declare_queue(&mut connection, plan, &dead, Table::default())?;
                arguments.set("x-dead-letter-exchange", "");
                arguments.set("x-dead-letter-routing-key", &dead);
            }
            self.declare_queue(&mut connection, plan, queue, arguments.to_table()?.as_table())?;
        }

        for (queue, KeyAndTable { key, table }) in bindings(plan) {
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
        plan: &RunPlan,
        name: &str,
        arguments: Table,
    ) -> Result<()> {
        let durable = plan.workload.is_persistent() || refuses_transient_queues(&self.product);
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

    pub fn remove(&self, nodes: &[Address], plan: &RunPlan) -> Result<()> {
        if self.queues.is_empty() && !self.has_made_exchange {
            return Ok(());
        }
        let address = answering_node(nodes, &plan.workload);
        let mut connection = connect(address, &plan.workload, "cleanup")?;
        let deadline = Instant::now() + CONSUMERS_LEAVE_WITHIN;
        for queue in &self.queues {
            if !(plan.workload.has_named_queues() && is_in_use(&mut connection, queue, deadline)?) {
                connection.request(FIRST_CHANNEL, QueueDelete { queue, ..Default::default() })?;
            }
        }
        if self.has_made_exchange {
            let exchange = plan.routes.exchange.as_bytes();
            let to_old_queues = bindings(plan).filter(|(queue, _)| !self.queues.contains(*queue));
            for (queue, KeyAndTable { key, table }) in to_old_queues {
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

/// Whether others still consume from the queue by the deadline.
fn is_in_use(connection: &mut Connection, queue: &[u8], deadline: Instant) -> Result<bool> {
    let declare = QueueDeclare { queue, passive: true, ..Default::default() };
    connection.await_replies()?;
    loop {
        match connection.call(FIRST_CHANNEL, declare) {
            Ok(Method::QueueDeclareOk(it)) if it.consumer_count > 0 => {}
            Err(error) if error.is::<Closed>() => {
                return connection.reopen(FIRST_CHANNEL).map(|()| false);
            }
            other => return other.map(|_| false),
        }
        if Instant::now() >= deadline {
            return Ok(true);
        }
        std::thread::sleep(CONSUMERS_LEAVE_WITHIN / 50);
    }
}

/// RabbitMQ does from 4.3 on, so PerfTest declares durable ones there.
fn refuses_transient_queues(product: &str) -> bool {
    let version = product.strip_prefix("RabbitMQ ").unwrap_or_default();
    version.split('.').map_while(|it| it.parse::<u32>().ok()).ge([4, 3])
}

fn refusal(what: &str, name: &str, exists: bool) -> String {
    let hint = if exists { " (--predeclared uses it as it is)" } else { "" };
    format!("cannot declare the {what} {name:?}{hint}")
}

/// Each binding to make, with its queue.
fn bindings(
    RunPlan { routes, workload, .. }: &RunPlan,
) -> impl Iterator<Item = (&[u8], KeyAndTable)> {
    let is_bound = !routes.exchange.is_empty() && !workload.skip_binding_queues;
    let queues = routes.queues.iter().cycle().take(if is_bound { routes.bindings } else { 0 });
    queues.enumerate().map(|(index, queue)| (queue.as_bytes(), routes.binding(index)))
}

/// The queue from which a queue's messages are consumed.
pub(super) fn consumed_queue(plan: &RunPlan, queue: &str) -> String {
    if plan.workload.dead_letters { format!("{queue}.dead") } else { queue.to_owned() }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_newer_rabbitmqs_refuse_transient_queues() {
        let products = ["RabbitMQ 4.2.5", "RabbitMQ 4.3.0", "RabbitMQ 4.10.1", "leveret 5.0.0"];
        assert_eq!(products.map(super::refuses_transient_queues), [false, true, true, false]);
    }
}
