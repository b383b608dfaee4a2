//! Connects a plan's clients to the relay, and tells it how to stand in for a broker.

use std::io::{Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::load::baseline::relay::{ConsumerInput, GREETING_BYTES, MAGIC, RelayRole};
use crate::load::threads::socket::ClientSocket;
use crate::load::traffic::channel::LoadChannel;
use crate::load::traffic::connection::LoadConnection;
use crate::load::traffic::consumer::Consumer;
use crate::load::traffic::publisher::Publisher;
use crate::load::workload::plan::{RunPlan, Unsupported};
use crate::protocol::amqp091::client::Address;
use crate::protocol::amqp091::client::{Transport, Tuning};

const TUNING: Tuning = Tuning::DEFAULT;

fn unsupported(reason: &'static str) -> Unsupported {
    Unsupported { what: "the relay", reason }
}

/// Fails if copying bytes cannot stand in for a broker in this workload.
pub fn check(plan: &RunPlan) -> Result<(), Unsupported> {
    let w = &plan.workload;
    Err(unsupported(if w.producers == 0 || w.consumers == 0 {
        "it stores nothing, so it needs publishers and consumers"
    } else if w.churn.is_some() || w.nack || w.ptxsize.or(w.ctxsize).is_some() {
        "it only copies messages"
    } else if w.tls {
        "it has no TLS"
    } else if w.publishers_each().max(w.consumers_each()) > 1 {
        "it knows no channels"
    } else if !w.variable_size.is_empty() {
        "it counts messages by one size"
    } else if plan.routes.is_broadcast() && w.producers > 1 {
        "it cannot merge publishers"
    } else if w.rpc && (w.confirm.is_some() || !w.autoack || w.polling || plan.copies() > 1) {
        "it cannot tell replies from anything else that a client sends or awaits"
    } else if w.polling && !(w.autoack && plan.is_bounded()) {
        "it can answer basic.get only without acks, and with a bound on what is in flight"
    } else {
        return Ok(());
    }))
}

/// The prefetch of each of the relay's consumers, which stands for all that share its messages.
/// Without a bound on what is in flight it has none, since the relay would have to hold a backlog.
fn prefetch(plan: &RunPlan) -> Option<u64> {
    let workload = &plan.workload;
    let each = workload.prefetch().filter(|_| !workload.autoack && plan.is_bounded())?;
    Some(each * workload.consumers.div_ceil(plan.consumers()) as u64)
}

fn join(
    address: &Address,
    plan: &RunPlan,
    group: u32,
    role: RelayRole,
    connection: LoadConnection,
) -> Result<ClientSocket> {
    let mut transport =
        Transport::connect(address, Duration::from_secs_f64(plan.workload.patience))?;
    let mut greeting = [0; GREETING_BYTES];
    postcard::to_slice(&(MAGIC, group, role), &mut greeting)?;
    transport.write_all(&greeting)?;
    let mut answer = [0; MAGIC.len()];
    let is_relay = transport.read_exact(&mut answer).is_ok() && answer == MAGIC;
    let transport =
        is_relay.then_some(transport).with_context(|| format!("{address} is not a relay"))?;
    Ok(ClientSocket::new(transport, connection, Vec::new()))
}

pub fn connect_idle(address: &Address, plan: &RunPlan, index: usize) -> Result<ClientSocket> {
    let connection = LoadConnection::new(format!("idle connection {index}"), TUNING, Vec::new());
    // No flow is numbered 0.
    join(address, plan, 0, RelayRole::Consumer(ConsumerInput::Nothing), connection)
}

pub fn connect_consumers(address: &Address, plan: &RunPlan, index: usize) -> Result<ClientSocket> {
    let consumer = Consumer::new(plan, index, "", TUNING.frame_max);
    let first = if plan.workload.polling { Some(0) } else { prefetch(plan) };
    let answer = match first.zip(consumer.credit_frame()) {
        Some((first, frame)) => ConsumerInput::Credit {
            first,
            each: frame.deliveries,
            request_bytes: frame.bytes as u64,
        },
        None if plan.workload.rpc => ConsumerInput::Replies,
        None => ConsumerInput::Nothing,
    };
    let channels = vec![LoadChannel::new(1, None, Some(consumer))];
    let connection = LoadConnection::new(format!("consumer {index}"), TUNING, channels);
    let group = plan.flow_id(index % plan.workload.producers, 0);
    join(address, plan, group, RelayRole::Consumer(answer), connection)
}

pub fn connect_publishers(address: &Address, plan: &RunPlan, index: usize) -> Result<ClientSocket> {
    let (workload, publisher) = (&plan.workload, Publisher::new(plan, index, TUNING.frame_max)?);
    let is_confirmed = workload.confirm.is_some();
    let must_count = is_confirmed || workload.polling || prefetch(plan).is_some();
    ensure!(
        !must_count || publisher.messages().is_uniform(),
        unsupported("it can count only messages that are all of one size")
    );
    let message_bytes = publisher.messages().message_bytes() as u64;
    let replies = workload.rpc.then(|| Consumer::of_replies(plan, index));
    let channels = vec![LoadChannel::new(1, Some(publisher), replies)];
    let connection = LoadConnection::new(format!("publisher {index}"), TUNING, channels);
    let role = RelayRole::Publisher { message_bytes, is_confirmed };
    join(address, plan, plan.flow_id(index, 0), role, connection)
}
