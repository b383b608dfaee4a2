//! The course of one seed of a cluster: it forms, takes load through faults, heals, and is drained.

use leveret::base::limits::LEASE_MS;
use leveret::catalog::cluster::STATUS_MS;
use leveret::shard::Shard;
use leveret::store::FileKind;

use super::{Cluster, faults};
use crate::audit;
use crate::checker::{self, Run};
use crate::clients::{admin, model, operator, races, traffic};
use crate::machine::{LIVENESS_TIMEOUT, Machine};
use crate::plan::{Plan, Role, Weather};
use crate::scenario::{drain, finish_publishers};
use crate::sim::{Event, MS, SECOND, Sim, trace};

/// Panics if the cluster breaks a promise. Returns a digest of all that clients have read.
pub fn run(seed: u64) -> u32 {
    let mut rng = fastrand::Rng::with_seed(seed);
    let sim = Sim::new(Plan::draw_for_cluster(&mut rng), rng);
    trace!(sim, "{:#?}", sim.plan);
    let machine = &mut Machine::new(sim.clone());
    sim.clock.start(0);
    sim.shards.set(6);
    machine.cluster = Some(Cluster::new(&sim));
    await_settled(machine);
    machine.run_client("operator", operator::set_up(sim.clone()));
    assert!(sim.history.borrow().is_set_up, "a sound cluster has refused the set-up");

    sim.is_load_on.set(true);
    sim.soon(Event::Fault);
    spawn_calm_clients(machine);
    for _ in 0..sim.number(1..=6) {
        for _ in 0..sim.number(1..=2) {
            machine.spawn("publisher", traffic::repeat_sessions(sim.clone(), traffic::publish));
        }
        for _ in 0..sim.number(0..=2) {
            machine.spawn("consumer", traffic::repeat_sessions(sim.clone(), traffic::consume));
        }
        machine.run_for(sim.number(MS..=sim.pick(&[SECOND / 4, 3 * SECOND])));
    }

    heal(machine);
    sim.forbids_connection_loss.set(true);
    sim.history.borrow_mut().has_lacked_leader = machine.shards().any(Shard::has_lacked_leader);
    machine.spawn("race check", races::inspect(sim.clone()));
    finish_publishers(machine);
    machine.run_client("race client", races::clean_up(sim.clone()));
    machine.eventually(|machine| audit::copies_agree(machine.shards()));
    drain(machine);
    forget_what_lost_processes_heard(machine);
    checker::check_nothing_is_lost(&Run::new(&sim.plan, &sim.history.borrow()), sim.timestamp());
    machine.run_client("operator", operator::clean_up(sim.clone()));
    expect_nothing_left(machine);
    let history = sim.history.borrow();
    checker::check_safety(&Run::new(&sim.plan, &history));
    history.digest
}

/// These expect exact counts and flags, and transient queues that stay.
fn spawn_calm_clients(machine: &mut Machine) {
    let sim = machine.sim.clone();
    if sim.plan.weather == Some(Weather::Calm) {
        for _ in 0..sim.pick(&[0, 1, 3]) {
            machine.spawn("race client", races::race(sim.clone()));
        }
        for queue in sim.plan.queues_where(|it| it.has_policy) {
            machine.spawn("policy client", admin::toggle_policy(sim.clone(), queue));
        }
        for queue in sim.plan.queues_where(|it| it.role == Role::Private) {
            machine.spawn("model client", model::run(sim.clone(), queue));
        }
    }
}

fn await_settled(machine: &mut Machine) {
    let is_settled = |machine: &Machine| machine.cluster.as_ref().is_some_and(Cluster::is_settled);
    let limit = machine.sim.now() + LIVENESS_TIMEOUT;
    while !is_settled(machine) {
        let standings =
            Vec::from_iter(machine.cluster().nodes.iter().map(|it| it.standing().cloned()));
        assert!(machine.sim.now() < limit, "the cluster does not come together: {standings:?}");
        machine.run_for(50 * MS);
    }
}

/// The victim may stay down, so that the other copies must have everything.
fn heal(machine: &mut Machine) {
    let sim = machine.sim.clone();
    trace!(sim, "the faults stop");
    sim.is_fault_free.set(true);
    sim.is_load_on.set(false);
    let cluster = machine.cluster();
    cluster.cuts.clear();
    for node in &mut cluster.nodes {
        node.start_at = 0;
        node.disk.clear_faults();
    }
    finish_publishers(machine);
    // A lease that has lapsed is noticed only a little later.
    let mut may_lose_more = true;
    while may_lose_more {
        await_settled(machine);
        let lost = machine.cluster().lost.len();
        machine.run_for((LEASE_MS + 2 * STATUS_MS) * MS);
        may_lose_more = machine.cluster().lost.len() > lost;
    }
    await_settled(machine);
    let Some(Weather::OneVictim(victim)) = sim.plan.weather else { return };
    // The faults seldom last until a snapshot is old enough.
    if machine.cluster().snapshot.is_some() {
        faults::go_back_in_time(machine.cluster(), victim);
        await_settled(machine);
    }
    if sim.percent(50) {
        let cluster = machine.cluster();
        let index = sim.index(0..cluster.nodes.len());
        cluster.end(index, true, u64::MAX);
        await_settled(machine);
    }
}

/// A reply shows that a node has passed on what came before it, and not that a group has that.
fn forget_what_lost_processes_heard(machine: &mut Machine) {
    let (sim, lost) = (machine.sim.clone(), &machine.cluster().lost);
    let history = &mut *sim.history.borrow_mut();
    history.lost_processes = lost.len() + sim.plan.nodes;
    for (open_until, process) in history.open_until.iter_mut().zip(&history.processes) {
        if process.is_some_and(|it| lost.contains(&it)) {
            *open_until = 0;
        }
    }
}

/// With no client and no message, no copy holds memory or a segment.
fn expect_nothing_left(machine: &mut Machine) {
    machine.eventually(|machine| {
        let running = machine.cluster().nodes.iter().filter(|it| it.id().is_some());
        let segments: u64 = running.map(|it| it.disk.bytes_of(FileKind::Segment)).sum();
        let cached_bytes: usize = machine.shards().map(Shard::cached_bytes).sum();
        let left = (segments > 0 || cached_bytes > 0).then(|| {
            format!(
                "an empty cluster keeps {segments} bytes of segments and {cached_bytes} in memory"
            )
        });
        let kept = Vec::from_iter(machine.shards().flat_map(Shard::stored_messages));
        let left = (!kept.is_empty()).then(|| format!("a copy keeps messages: {kept:?}")).or(left);
        left.or_else(|| audit::balances(machine.shards()))
            .or_else(|| audit::account_is_clear(machine.shards()))
    });
}
