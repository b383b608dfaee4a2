//! One run from end to end.

mod checks;
mod churn;
mod environment;
mod failover;
mod messages;

use anyhow::{Context, Result, bail};

pub use self::environment::Environment;
use crate::load::measure::outcome::RunOutcome;
use crate::load::measure::process::ProcessUsage;
use crate::load::measure::recorder::Observer;
use crate::load::setup::connect::await_nodes;
use crate::load::setup::relay;
use crate::load::workload::plan::{Peer, RunPlan, Unsupported};
use crate::load::workload::settings::Workload;
use crate::protocol::amqp091::client::Address;

/// Fails if the run cannot start. Later trouble is in the outcome, with the results so far.
pub fn run(
    workload: &Workload,
    environment: &Environment,
    observer: Observer,
) -> Result<RunOutcome> {
    let peer = match environment.nodes {
        [first, ..] if first.is_relay() => Peer::Relay,
        [_] => Peer::Broker,
        _ => Peer::Cluster,
    };
    let plan = RunPlan::new(workload, peer)?;
    if plan.is_relayed {
        relay::check(&plan)?;
    } else {
        await_nodes(environment.nodes, workload, environment.interrupt);
    }
    if workload.tls && environment.nodes.iter().any(|node| !node.is_tls()) {
        bail!(Unsupported { what: "a broker at amqp://", reason: "it asks for amqps://" });
    }
    if let Some(pid) = environment.broker_pid {
        ProcessUsage::of(pid).with_context(|| format!("there is no process {pid}"))?;
    }
    let mut outcome = match workload.churn {
        Some(kind) => churn::run(kind, workload, environment, observer)?,
        None => messages::run(&plan, environment, observer)?,
    };
    outcome.uri = environment.nodes.iter().map(Address::to_string).collect::<Vec<_>>().join(",");
    Ok(outcome)
}
