//! Times what is not a message: one client declares, binds or connects, again and again.

use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Result, ensure};

use super::environment::Environment;
use crate::load::clock::Nanos;
use crate::load::measure::outcome::RunOutcome;
use crate::load::measure::recorder::{Observer, Recorder};
use crate::load::measure::sampling::Sampling;
use crate::load::setup::connect::connect;
use crate::load::workload::settings::{Churn, Workload};
use crate::protocol::amqp091::client::Address;
use crate::protocol::amqp091::client::{Connection, FIRST_CHANNEL};
use crate::protocol::amqp091::codec::method::*;

struct ChurnClient<'a> {
    kind: Churn,
    address: &'a Address,
    workload: &'a Workload,
    connection: Connection,
    queue: String,
}

impl ChurnClient<'_> {
    fn declare(&mut self) -> Result<()> {
        let (queue, durable) = (self.queue.as_bytes(), self.workload.is_persistent());
        self.connection
            .call(FIRST_CHANNEL, QueueDeclare { queue, durable, ..Default::default() })
            .map(drop)
    }

    fn delete(&mut self) -> Result<()> {
        let queue = self.queue.as_bytes();
        self.connection.call(FIRST_CHANNEL, QueueDelete { queue, ..Default::default() }).map(drop)
    }

    /// Does one operation, and returns the time that it spent waiting for the broker.
    fn operate(&mut self, number: u64) -> Result<Nanos> {
        match self.kind {
            Churn::Binding => {
                let key = format!("{}-{number}", self.queue);
                let (queue, routing_key) = (self.queue.as_bytes(), key.as_bytes());
                let exchange = b"amq.direct";
                self.connection.call(
                    FIRST_CHANNEL,
                    QueueBind { queue, exchange, routing_key, ..Default::default() },
                )?;
            }
            Churn::Queue => self.declare().and_then(|()| self.delete())?,
            Churn::Channel => {
                self.connection.call(2, ChannelOpen {})?;
                self.connection.call(2, ChannelClose { reply_code: 200, ..Default::default() })?;
            }
            Churn::Connection => {
                let mut connection = connect(self.address, self.workload, "churn")?;
                connection.close()?;
                return Ok(connection.take_waited().as_nanos() as Nanos);
            }
        }
        Ok(self.connection.take_waited().as_nanos() as Nanos)
    }
}

pub fn run(
    kind: Churn,
    workload: &Workload,
    environment: &Environment,
    observer: Observer,
) -> Result<RunOutcome> {
    ensure!(
        *workload == workload.without_traffic(),
        "--churn moves no messages, so it takes only --pmessages, --flag and the flags of a run"
    );
    let address = &environment.nodes[0];
    // While connections are churned, this one is silent, and sends no heartbeats.
    let silent = Workload { heartbeat: Some(0), ..workload.clone() };
    let mut connection = connect(address, &silent, "churn")?;
    connection.take_waited();
    let queue = format!("perf-churn-{:016x}", fastrand::u64(..));
    let mut client = ChurnClient { kind, address, workload, connection, queue };
    if kind == Churn::Binding {
        client.declare()?;
    }

    let sampling = Sampling::start(workload);
    let mut recorder = Recorder::new(sampling, 1, environment.broker_pid, observer);
    let (mut now, mut ending) = (sampling.clock.start, Ok(()));
    let mut sample = sampling.sample_from(now);
    for number in 0..workload.pmessages.unwrap_or(u64::MAX) {
        if now >= sampling.measure_until || environment.interrupt.load(SeqCst) {
            break;
        }
        let Ok(waited) = client.operate(number).map_err(|error| ending = Err(error)) else {
            break;
        };
        let began = std::mem::replace(&mut now, sampling.clock.now());
        while now >= sample.end {
            recorder.add(&sample);
            sample = sampling.sample_from(sample.end);
        }
        sample.busy += (now - began).saturating_sub(waited);
        sample.measurements.operations += 1;
        sample.measurements.round_trip.record(now - began, 1);
        sample.measurements.last_activity = now;
    }
    sample.end = now;
    recorder.add(&sample);

    let (mut outcome, _) = recorder.finish(now);
    let removal = client.delete().and_then(|()| client.connection.close());
    outcome.error = ending.and(removal).err().map(|error| format!("{error:#}"));
    outcome.workload = workload.clone();
    outcome.product = client.connection.product().into();
    outcome.generator_cpus = environment.cpus.to_vec();
    Ok(outcome)
}
