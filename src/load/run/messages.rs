//! A run that moves messages: it declares, starts a worker on each core, and judges the outcome.

use anyhow::Result;

use super::checks;
use super::environment::Environment;
use crate::cpus;
use crate::load::measure::measurements::Measurements;
use crate::load::measure::outcome::RunOutcome;
use crate::load::measure::recorder::{Observer, Recorder};
use crate::load::measure::sampling::Sampling;
use crate::load::setup::broker;
use crate::load::setup::declare::DeclaredTopology;
use crate::load::setup::relay;
use crate::load::threads::controller::Controller;
use crate::load::threads::socket::ClientSocket;
use crate::load::threads::worker::Worker;
use crate::load::traffic::shared::{Phase, SharedState};
use crate::load::workload::plan::RunPlan;
use crate::protocol::amqp091::client::Address;

pub fn run(plan: &RunPlan, environment: &Environment, observer: Observer) -> Result<RunOutcome> {
    let (workload, address) = (&plan.workload, &environment.nodes[0]);
    let mut declared = DeclaredTopology::default();
    let declaring = if plan.is_relayed { Ok(()) } else { declared.declare(address, plan) };
    let outcome = declaring.and_then(|()| run_workers(plan, environment, observer));

    let only_fills_queues = workload.consumers == 0 && workload.has_named_queues();
    let is_kept = outcome.is_ok() && !workload.auto_delete.unwrap_or(!only_fills_queues);
    let removal = if is_kept { Ok(()) } else { declared.remove(address, plan) };
    let mut outcome = outcome?;
    if let Err(error) = removal {
        outcome.notes.push(format!("What the run declared is still there: {error:#}."));
    }
    if declared.backlog() > 0 && workload.producers > 0 && workload.consumers > 0 {
        let backlog = declared.backlog();
        outcome.notes.push(format!("The figures include {backlog} messages that were waiting."));
    }
    outcome.product = if plan.is_relayed { "byte-copying loop" } else { declared.product() }.into();
    Ok(outcome)
}

/// Each worker's sockets. Consumers connect before publishers, so that they miss nothing.
fn connect(plan: &RunPlan, nodes: &[Address], cpus: usize) -> Result<Vec<Vec<ClientSocket>>> {
    type Connect = fn(&Address, &RunPlan, usize) -> Result<ClientSocket>;
    let [idle, consumers, publishers]: [Connect; 3] = match plan.is_relayed {
        true => [relay::connect_idle, relay::connect_consumers, relay::connect_publishers],
        false => [broker::connect_idle, broker::connect_consumers, broker::connect_publishers],
    };
    let all = |connect: Connect, clients: usize, each_connection: u16| {
        let firsts = (0..clients).step_by(each_connection.into()).zip(nodes.iter().cycle());
        firsts.map(|(first, node)| connect(node, plan, first)).collect::<Result<Vec<_>>>()
    };
    let workload = &plan.workload;
    let idle = all(idle, workload.idle, 1)?;
    let consumers = all(consumers, plan.consumers(), workload.consumers_each())?;
    let publishers = all(publishers, workload.producers, workload.publishers_each())?;

    let workers = cpus.clamp(1, publishers.len() + consumers.len());
    let mut sockets: Vec<_> = (0..workers).map(|_| Vec::new()).collect();
    // With as many publishers as workers, consumer `c` shares a core with publisher `c`.
    let first_of_consumers = if publishers.len() < workers { publishers.len() } else { 0 };
    for (first, kind) in [(0, publishers), (first_of_consumers, consumers), (0, idle)] {
        (first..).zip(kind).for_each(|(index, socket)| sockets[index % workers].push(socket));
    }
    Ok(sockets)
}

fn run_workers(
    plan: &RunPlan,
    environment: &Environment,
    observer: Observer,
) -> Result<RunOutcome> {
    let sockets = connect(plan, environment.nodes, environment.cpus.len())?;
    let workers = sockets.len();
    let shared = SharedState::new(plan, workers)?;
    let (sender, reports) = crossbeam_channel::unbounded();
    let sampling = Sampling::start(&plan.workload);
    let ready = (sockets.into_iter().enumerate())
        .map(|(index, sockets)| {
            Worker::new(plan, &shared, index, sockets, sampling, sender.clone())
        })
        .collect::<Result<Vec<_>>>()?;
    drop(sender);

    let mut recorder = Recorder::new(sampling, workers, environment.broker_pid, observer);
    let controller = Controller::new(plan, &shared, sampling, environment.interrupt);
    let (ending, connections) = std::thread::scope(|scope| {
        let shared = &shared;
        let start = |(index, worker): (usize, Worker)| {
            let pinned = environment.cpus.get(index).map_or(Ok(()), |&cpu| cpus::pin(cpu));
            if pinned.is_err() {
                shared.enter(Phase::Abandoned);
            }
            pinned.map(|()| worker.run())
        };
        let spawn = |each| {
            let thread = std::thread::Builder::new().name("generator".into());
            thread.spawn_scoped(scope, move || start(each)).expect("a thread can be started")
        };
        let threads: Vec<_> = ready.into_iter().enumerate().map(spawn).collect();
        let ending = controller.run(&reports, &mut recorder);
        let joined = threads.into_iter().map(|thread| thread.join().expect("a worker panicked"));
        joined.collect::<Result<Vec<_>>>().map(|connections| (ending, connections))
    })?;

    let stopped_at = ending.stopped_at.min(sampling.measure_until);
    let (mut outcome, total) = recorder.finish(stopped_at);
    let mut published = vec![Vec::new(); plan.workload.producers];
    for publisher in connections.iter().flatten().flat_map(|connection| connection.publishers()) {
        published[publisher.index()] = publisher.messages().counts();
        outcome.unsent += publisher.overdue(stopped_at);
    }
    outcome.checks = checks::judge(plan, &shared, &published, &total, ending.cut_short);
    outcome.error = ending.error.map(|error| format!("{error:#}"));
    outcome.workload = plan.workload.clone();
    outcome.generator_cpus = environment.cpus.iter().copied().take(workers).collect();
    outcome.notes = notes(plan, &outcome, &total);
    if ending.gave_up {
        let patience = plan.workload.patience;
        outcome
            .notes
            .push(format!("The run ended when nothing had moved for {patience} s (--patience)."));
    }
    Ok(outcome)
}

fn notes(plan: &RunPlan, outcome: &RunOutcome, total: &Measurements) -> Vec<String> {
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
    let has_both_ends = workload.producers > 0 && workload.consumers > 0;
    let wants_bound = workload.producers > 0 && (has_both_ends || workload.in_flight.is_some());
    if let Some(reason) = plan.bound_skip_reason().filter(|_| wants_bound) {
        notes.push(format!("Messages in flight were not bounded: {reason}."));
    }
    if workload.producers == 0 && !workload.clocks_agree && !workload.rpc {
        notes.push("Latency across hosts needs --rpc on both, or --clocks-agree.".into());
    }
    notes
}
