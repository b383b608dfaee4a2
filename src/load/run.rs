//! One run from end to end: sets up, starts a driver on each core, and judges what came of it.

use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, bail};

use super::board::{Board, Phase};
use super::conductor::Conductor;
use super::driver::Driver;
use super::link::Link;
use super::outcome::Outcome;
use super::plan::Plan;
use super::recorder::{Observer, Recorder};
use super::setup::{self, Declared};
use super::tally::Tally;
use super::timeline::Timeline;
use super::workload::Workload;
use super::{checks, churn, process, relayed};
use crate::cpus;
use crate::protocol::amqp091::client::Address;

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

/// The workload means nothing for this target, so a series goes on without the run.
#[derive(Debug, thiserror::Error)]
#[error("{what} cannot run this workload: {reason}")]
pub struct Unfit {
    pub(super) what: &'static str,
    pub(super) reason: &'static str,
}

/// Fails if the run cannot start. Later trouble is in the outcome, with the results so far.
pub fn run(workload: &Workload, setting: &Setting, observer: Observer) -> Result<Outcome> {
    let plan = Plan::new(workload, setting.nodes[0].is_relay())?;
    if plan.is_relayed {
        relayed::check(&plan)?;
    }
    if workload.tls && setting.nodes.iter().any(|node| !node.is_tls()) {
        bail!(Unfit { what: "a broker at amqp://", reason: "it asks for amqps://" });
    }
    if let Some(pid) = setting.broker_pid {
        process::Usage::of(pid).with_context(|| format!("there is no process {pid}"))?;
    }
    let mut outcome = match workload.churn {
        Some(kind) => churn::run(kind, workload, setting, observer)?,
        None => move_messages(&plan, setting, observer)?,
    };
    outcome.uri = setting.nodes.iter().map(Address::to_string).collect::<Vec<_>>().join(",");
    Ok(outcome)
}

fn move_messages(plan: &Plan, setting: &Setting, observer: Observer) -> Result<Outcome> {
    let (workload, address) = (&plan.workload, &setting.nodes[0]);
    let mut declared = Declared::default();
    let declaring = if plan.is_relayed { Ok(()) } else { declared.declare(address, plan) };
    let outcome = declaring.and_then(|()| drive(plan, setting, observer));

    let is_fill = workload.consumers == 0 && workload.has_named_queues();
    let is_kept = outcome.is_ok() && !workload.auto_delete.unwrap_or(!is_fill);
    let removal = if is_kept { Ok(()) } else { declared.remove(address, plan) };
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

/// Each driver's links. Consumers connect before publishers, so that they miss nothing.
fn connect(plan: &Plan, nodes: &[Address], cpus: usize) -> Result<Vec<Vec<Link>>> {
    type Connect = fn(&Address, &Plan, usize) -> Result<Link>;
    let [idle, consumers, publishers]: [Connect; 3] = match plan.is_relayed {
        true => [relayed::connect_idle, relayed::connect_consumers, relayed::connect_publishers],
        false => [setup::connect_idle, setup::connect_consumers, setup::connect_publishers],
    };
    let all = |connect: Connect, clients: usize, each_connection: u16| {
        let firsts = (0..clients).step_by(each_connection.into()).zip(nodes.iter().cycle());
        firsts.map(|(first, node)| connect(node, plan, first)).collect::<Result<Vec<_>>>()
    };
    let workload = &plan.workload;
    let idle = all(idle, workload.idle, 1)?;
    let consumers = all(consumers, plan.consumers(), workload.channels)?;
    let publishers = all(publishers, workload.producers, workload.channels)?;

    let drivers = cpus.clamp(1, publishers.len() + consumers.len());
    let mut links: Vec<_> = (0..drivers).map(|_| Vec::new()).collect();
    // With as many publishers as drivers, consumer `c` shares a core with publisher `c`.
    let first_of_consumers = if publishers.len() < drivers { publishers.len() } else { 0 };
    for (first, kind) in [(0, publishers), (first_of_consumers, consumers), (0, idle)] {
        (first..).zip(kind).for_each(|(index, link)| links[index % drivers].push(link));
    }
    Ok(links)
}

fn drive(plan: &Plan, setting: &Setting, observer: Observer) -> Result<Outcome> {
    let links = connect(plan, setting.nodes, setting.cpus.len())?;
    let drivers = links.len();
    let board = Board::new(plan, drivers)?;
    let (sender, reports) = crossbeam_channel::unbounded();
    let timeline = Timeline::start(&plan.workload);
    let ready = (links.into_iter().enumerate())
        .map(|(index, links)| Driver::new(plan, &board, index, links, timeline, sender.clone()))
        .collect::<Result<Vec<_>>>()?;
    drop(sender);

    let mut recorder = Recorder::new(timeline, drivers, setting.broker_pid, observer);
    let mut conductor = Conductor::new(plan, &board, timeline, setting.interrupt);
    let clients = std::thread::scope(|scope| {
        let board = &board;
        let start = |(index, driver): (usize, Driver)| {
            let pinned = setting.cpus.get(index).map_or(Ok(()), |&cpu| cpus::pin(cpu));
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
    for publisher in clients.iter().flatten().flat_map(|client| client.publishers()) {
        published[publisher.index] = publisher.batches.counts();
        outcome.unsent += publisher.overdue(stopped_at);
    }
    outcome.checks = checks::judge(plan, &board, &published, &total, conductor.cut_short);
    outcome.error = conductor.error.map(|error| format!("{error:#}"));
    outcome.workload = plan.workload.clone();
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
