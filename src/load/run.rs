//! One run from end to end: sets up, starts a driver on each core, and judges what came of it.

use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, bail};

use super::address::Address;
use super::board::{Board, Phase};
use super::client::Client;
use super::conductor::Conductor;
use super::driver::{Driver, Timeline};
use super::outcome::Outcome;
use super::plan::Plan;
use super::recorder::{Observer, Recorder};
use super::setup::{self, Declared};
use super::tally::Tally;
use super::transport::Transport;
use super::workload::Workload;
use super::{checks, process, relay};

/// Where a workload runs.
pub struct Setting<'a> {
    /// The nodes of one broker, which connections take in turn. There is at least one.
    pub nodes: &'a [Address],
    /// The generator has a thread pinned to each. With none, it has one that is not pinned.
    pub cpus: &'a [usize],
    pub broker_pid: Option<u32>,
    /// Ends the run in good order when it is set.
    pub interrupt: &'a AtomicBool,
}

/// Fails if the run cannot start. Later trouble is in the outcome, with the results so far.
pub fn run(workload: &Workload, setting: &Setting, observer: Observer) -> Result<Outcome> {
    let address = &setting.nodes[0];
    let plan = Plan::new(workload, address.is_relay())?;
    if let Some(obstacle) = relay::obstacle(&plan).filter(|_| plan.is_relayed) {
        bail!(relay::Unfit(obstacle));
    }
    let mut declared = Declared::default();
    let declaring = if plan.is_relayed { Ok(()) } else { declared.declare(address, &plan) };
    let outcome = declaring.and_then(|()| drive(&plan, setting, observer));

    let is_fill = workload.consumers == 0 && workload.has_named_queues();
    let is_kept = outcome.is_ok() && !workload.auto_delete.unwrap_or(!is_fill);
    let removal = if is_kept { Ok(()) } else { declared.remove(address, &plan) };
    let mut outcome = outcome?;
    if let Err(error) = removal {
        outcome.notes.push(format!("What the run declared is still there: {error:#}."));
    }
    if declared.backlog > 0 && workload.producers > 0 && workload.consumers > 0 {
        let backlog = declared.backlog;
        outcome.notes.push(format!("The figures include {backlog} messages that were waiting."));
    }
    outcome.product = if plan.is_relayed { "byte-copying loop".into() } else { declared.product };
    Ok(outcome)
}

/// Each driver's clients. Consumers connect first, so that they miss nothing.
fn connect(
    plan: &Plan,
    nodes: &[Address],
    drivers: usize,
) -> Result<Vec<Vec<(Transport, Client)>>> {
    let [consumer, publisher] = match plan.is_relayed {
        true => [relay::connect_consumer, relay::connect_publisher],
        false => [setup::connect_consumer, setup::connect_publisher],
    };
    let node = |index: usize| &nodes[index % nodes.len()];
    let consumers = (0..plan.consumers()).map(|index| consumer(node(index), plan, index));
    let consumers = consumers.collect::<Result<Vec<_>>>()?;
    let mut clients: Vec<_> = (0..drivers).map(|_| Vec::new()).collect();
    let publishers = plan.workload.producers;
    for index in 0..publishers {
        clients[index % drivers].push(publisher(node(index), plan, index)?);
    }
    // With as many publishers as drivers, consumer `c` shares a core with publisher `c`.
    let first = if publishers < drivers { publishers } else { 0 };
    for (index, consumer) in consumers.into_iter().enumerate() {
        clients[(first + index) % drivers].push(consumer);
    }
    Ok(clients)
}

fn drive(plan: &Plan, setting: &Setting, observer: Observer) -> Result<Outcome> {
    let drivers = setting.cpus.len().clamp(1, plan.workload.producers + plan.consumers());
    let clients = connect(plan, setting.nodes, drivers)?;
    let board = Board::new(plan, drivers)?;
    let (sender, reports) = crossbeam_channel::unbounded();
    let timeline = Timeline::start(plan);
    let ready = (clients.into_iter().enumerate())
        .map(|(index, clients)| Driver::new(plan, &board, index, clients, timeline, sender.clone()))
        .collect::<Result<Vec<_>>>()?;
    drop(sender);

    let mut recorder = Recorder::new(timeline, drivers, setting.broker_pid, observer);
    let mut conductor = Conductor::new(plan, &board, timeline, setting.interrupt);
    let clients = std::thread::scope(|scope| {
        let board = &board;
        let start = |(index, driver): (usize, Driver)| {
            let pinned = setting.cpus.get(index).map_or(Ok(()), |cpu| {
                process::pin(&[*cpu]).with_context(|| format!("cannot run on CPU {cpu}"))
            });
            if pinned.is_err() {
                board.enter(Phase::Over);
            }
            pinned.map(|()| driver.run())
        };
        let spawn = |each| {
            let thread = std::thread::Builder::new().name("generator".into());
            thread.spawn_scoped(scope, move || start(each)).expect("a thread can be started")
        };
        let threads: Vec<_> = ready.into_iter().enumerate().map(spawn).collect();
        conductor.conduct(&reports, &mut recorder);
        let joined = threads.into_iter().map(|thread| thread.join().expect("a driver panicked"));
        joined.collect::<Result<Vec<_>>>()
    })?;

    let stopped_at = conductor.stopped_at.min(timeline.measure_until);
    let (mut outcome, total) = recorder.finish(stopped_at == timeline.measure_until);
    let mut published = vec![Vec::new(); plan.workload.producers];
    for publisher in clients.iter().flatten().filter_map(|client| client.publisher.as_ref()) {
        published[publisher.index] = publisher.batches.counts();
        outcome.unsent += publisher.overdue(stopped_at);
    }
    outcome.checks = checks::judge(plan, &board, &published, &total, conductor.cut_short);
    outcome.error = conductor.error.map(|error| format!("{error:#}"));
    outcome.workload = plan.workload.clone();
    outcome.uri = setting.nodes.iter().map(Address::to_string).collect::<Vec<_>>().join(",");
    outcome.generator_cpus = setting.cpus.iter().copied().take(drivers).collect();
    outcome.notes = notes(plan, &outcome, &total);
    if conductor.gave_up {
        let patience = plan.workload.patience;
        outcome
            .notes
            .push(format!("The run ended when nothing had moved for {patience} s (--patience)."));
    }
    Ok(outcome)
}

fn notes(plan: &Plan, outcome: &Outcome, total: &Tally) -> Vec<String> {
    let (workload, mut notes) = (&plan.workload, Vec::new());
    if outcome.is_generator_bound() {
        notes.push(format!(
            "The generator was {:.0}% busy, so it may have been the bottleneck: give it more --cpus.",
            outcome.generator_busy * 100.0
        ));
    }
    if outcome.unsent > 0 && !outcome.has_kept_pace() {
        notes.push(format!(
            "The rate was not held: {} messages were overdue at the end, and have no latency here.",
            outcome.unsent
        ));
    }
    if total.blocks > 0 {
        notes.push(format!("The broker sent connection.blocked {} times.", total.blocks));
    }
    let is_whole = workload.producers > 0 && workload.consumers > 0;
    let wants_bound = workload.producers > 0 && (is_whole || workload.in_flight.is_some());
    if let Some(reason) = plan.bound_waiver().filter(|_| wants_bound) {
        notes.push(format!("Messages in flight were not bounded: {reason}."));
    }
    if workload.producers == 0 && !workload.clocks_agree && !workload.rpc {
        notes.push("Latency across hosts needs --rpc on both, or --clocks-agree.".into());
    }
    notes
}
