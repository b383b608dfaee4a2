//! The course of one seed: several incarnations of the broker with faults, and a last one in which
//! the faults stop and every queue is drained. An incarnation lasts from a start to an exit.

use std::cell::Cell;
use std::rc::Rc;

use leveret::shard::Shard;
use leveret::store::{DiskOp, FileKind, RecoveryError};
use leveret::topology::Entity;

use crate::checker::{self, Run};
use crate::clients::{admin, model, operator, races, relay, traffic};
use crate::history::{Exit, Purge};
use crate::machine::{LIVENESS_TIMEOUT, Machine};
use crate::plan::{Kind, Plan, Role};
use crate::process::CrashPoint;
use crate::sim::{Event, MS, SECOND, Sim, trace};
use crate::{audit, backup, boot, faults};

/// Panics if the broker breaks a promise. Returns a digest of all that clients have read.
pub fn run(seed: u64) -> u32 {
    let mut rng = fastrand::Rng::with_seed(seed);
    let sim = Sim::new(Plan::draw(&mut rng), rng);
    trace!(sim, "{:#?}", sim.plan);
    let machine = &mut Machine::new(sim.clone());
    for _ in 0..sim.number(0..=4) {
        faulty_incarnation(machine);
    }
    let has_started = if sim.plan.flips_bit {
        start_with_flipped_bit(machine)
    } else {
        last_incarnation(machine)
    };
    if has_started {
        machine.run_client("race client", races::clean_up(sim.clone()));
        if sim.plan.fills_disk && sim.percent(30) {
            drain_on_a_full_disk(machine);
        }
        drain(machine);
    }
    let awaits_repair = has_started && deleted_queue_awaits_repair(machine);
    let has_dead_letters =
        |it: &Purge| it.answered_tick.is_none() && !sim.plan.queues[it.queue].dlqs.is_empty();
    if has_started && !(awaits_repair && sim.history.borrow().purges.iter().any(has_dead_letters)) {
        let now = sim.timestamp();
        checker::check_nothing_is_lost(&Run::new(&sim.plan, &sim.history.borrow()), now);
    }
    if has_started && !awaits_repair {
        machine.run_client("operator", operator::clean_up(sim.clone()));
        expect_nothing_left(machine);
        machine.stop();
        start(machine);
        machine.run_client("queue check", operator::check_which_queues_exist(sim.clone()));
        drain(machine);
        expect_nothing_left(machine);
        crash_during_a_relay(machine);
    }
    let history = sim.history.borrow();
    checker::check_safety(&Run::new(&sim.plan, &history));
    history.digest
}

/// Whether damage has stopped a queue that was sending its last dead letters. No client is told of that.
fn deleted_queue_awaits_repair(machine: &mut Machine) -> bool {
    let is_retired = |it| matches!(it, Entity::Queue(def) if def.is_retired());
    let is_stopped = |shard: &Shard| {
        shard.has_found_damage() && shard.routing().topology.entities().any(is_retired)
    };
    machine.process().shards().any(is_stopped)
}

fn shard_count(sim: &Sim) -> usize {
    match sim.number(0..=49) {
        0 => sim.pick(&[sim.index(9..33), sim.index(9..64), 64]),
        1..5 => sim.index(5..9),
        _ => sim.index(1..5),
    }
}

fn start(machine: &mut Machine) {
    let sim = machine.sim.clone();
    machine
        .start(|| shard_count(&sim))
        .unwrap_or_else(|error| panic!("the broker does not start: {error}"));
}

fn spawn_clients(machine: &mut Machine) {
    let sim = &machine.sim.clone();
    sim.is_load_on.set(true);
    for _ in 0..sim.number(1..=3) {
        machine.spawn("publisher", traffic::repeat_sessions(sim.clone(), traffic::publish));
    }
    for _ in 0..sim.number(0..=3) {
        machine.spawn("consumer", traffic::repeat_sessions(sim.clone(), traffic::consume));
    }
    for _ in 0..sim.pick(&[0, 0, 1, 3]) {
        machine.spawn("race client", races::race(sim.clone()));
    }
    for queue in sim.plan.queues_where(|it| it.has_policy) {
        machine.spawn("policy client", admin::toggle_policy(sim.clone(), queue));
    }
    if sim.percent(15) {
        machine.spawn("quota client", admin::vary_quota(sim.clone()));
    }
    for queue in sim.plan.queues_where(|it| it.is_redriven) {
        machine.spawn("redrive client", admin::redrive(sim.clone(), queue));
    }
    for queue in sim.plan.queues_where(|it| it.role == Role::Private) {
        if sim.percent(70) {
            machine.spawn("model client", model::run(sim.clone(), queue));
        }
    }
}

/// The kinds of disk step at which a crash is aimed, each with the most that may pass before it.
/// The first is any step, and the others are those that checkpoints take.
const CRASH_POINTS: [CrashPoint; 5] = [
    CrashPoint { steps: 400, counts: |_| true },
    CrashPoint { steps: 100, counts: |step| matches!(step, DiskOp::Sync(_)) },
    CrashPoint { steps: 16, counts: |step| matches!(step, DiskOp::SyncFolder) },
    CrashPoint { steps: 16, counts: |step| matches!(step, DiskOp::Remove(_)) },
    CrashPoint {
        steps: 8,
        counts: |step| matches!(step, DiskOp::Sync(file) if file.kind == FileKind::Segment),
    },
];

fn faulty_incarnation(machine: &mut Machine) {
    let sim = machine.sim.clone();
    start(machine);
    sim.soon(Event::Fault);
    let CrashPoint { steps, counts } = sim.pick(&CRASH_POINTS);
    let mut crash_point =
        sim.percent(50).then(|| CrashPoint { steps: sim.number(0..=steps), counts });
    if sim.percent(30) {
        machine.process().crash_point = crash_point.take();
    }
    sim.history.borrow_mut().is_set_up = false;
    machine.spawn("operator", operator::set_up(sim.clone()));
    if machine.run_until(5 * SECOND, Machine::has_no_tasks) && sim.history.borrow().is_set_up {
        machine.process().crash_point = machine.process().crash_point.take().or(crash_point);
        spawn_clients(machine);
        machine.run_for(
            sim.pick(&[10 * MS, 100 * MS, SECOND, 4 * SECOND]) * sim.number(1..=100) / 100,
        );
        match sim.number(0..=9) {
            0 => _ = backup::copy_slowly(machine),
            1 | 2 => return backup::lose_machine_and_restore(machine),
            _ => {}
        }
    }
    if machine.has_crashed() || sim.percent(50) { machine.end(Exit::Crash) } else { machine.stop() }
}

fn stop_faults(machine: &mut Machine) {
    machine.sim.is_fault_free.set(true);
    // Publishers are blocked for longer than their heartbeats allow them to be silent.
    if machine.sim.plan.fills_disk && machine.sim.percent(20) {
        faults::fill_disk(machine, 0);
        machine.run_for(3 * SECOND);
    }
    machine.sim.is_load_on.set(false);
    machine.disk.clear_faults();
    lift_quota(machine);
    finish_publishers(machine);
    await_idle(machine);
}

/// Runs clients that may publish to their end. A full index rightly blocks them until messages are consumed,
/// and then must let them go on.
pub fn finish_publishers(machine: &mut Machine) {
    let sim = machine.sim.clone();
    let may_be_blocked = |machine: &Machine| {
        sim.history.borrow().has_index_filled_memory && machine.shards().any(audit::index_may_block)
    };
    machine.run_until(LIVENESS_TIMEOUT, |it| it.has_no_tasks() || may_be_blocked(it));
    if !may_be_blocked(machine) {
        return machine.expect_no_tasks();
    }
    for queue in sim.plan.queues_where(|it| it.role != Role::Private && it.kind != Kind::Stream) {
        machine.spawn("backlog consumer", operator::consume_backlog(sim.clone(), queue));
    }
    machine.finish_tasks();
}

/// The quota stays, out of reach, so that the shards' counts of it are checked too.
fn lift_quota(machine: &mut Machine) {
    if machine.sim.history.borrow().has_had_quota {
        // An edit that is on its way must not come after this one.
        machine.run_for(SECOND);
        machine.spawn("quota client", admin::set_quota(machine.sim.clone(), Some(1 << 40)));
    }
}

fn await_idle(machine: &mut Machine) {
    machine.eventually(|machine| {
        (!machine.process().is_idle()).then(|| "a connection is never closed".into())
    });
    machine.run_for(MS);
}

fn last_incarnation(machine: &mut Machine) -> bool {
    let sim = machine.sim.clone();
    machine.disk.clear_faults();
    start(machine);
    machine.run_client("operator", operator::set_up(sim.clone()));
    sim.soon(Event::Fault);
    spawn_clients(machine);
    machine.run_for(sim.number(MS..=2 * SECOND));
    if sim.percent(10) {
        backup::copy_slowly(machine);
    }
    stop_faults(machine);
    // The catalog tries once a second what the disk has refused.
    if sim.history.borrow().disk_has_failed {
        machine.run_for(SECOND + MS);
    }
    sim.forbids_connection_loss.set(true);
    machine.spawn("race check", races::inspect(sim.clone()));
    finish_publishers(machine);
    expect_agreement(machine);
    true
}

/// Returns false if the damage stops the start, as it may if it says where.
fn start_with_flipped_bit(machine: &mut Machine) -> bool {
    let sim = machine.sim.clone();
    let flipped = machine.disk.flip_bit();
    trace!(sim, "flipped {flipped:?}");
    sim.history.borrow_mut().flipped = flipped;
    sim.is_fault_free.set(true);
    sim.forbids_connection_loss.set(true);
    machine.disk.clear_faults();
    match (machine.start(|| shard_count(&sim)), flipped) {
        (Ok(()), _) => {
            // A damaged queue would keep its vhost over a quota, and so all dead letters waiting.
            lift_quota(machine);
            true
        }
        (Err(RecoveryError::Damage(it)), Some((file, offset)))
            if it.file == file && it.offset <= offset =>
        {
            false
        }
        (Err(error), _) => panic!("with a bit flipped at {flipped:?}, the broker says: {error}"),
    }
}

fn spawn_drains(machine: &mut Machine) {
    machine.sim.history.borrow_mut().last_delivery_at = machine.sim.now();
    for queue in 0..machine.sim.plan.queues.len() {
        machine.spawn("drain", operator::drain(machine.sim.clone(), queue));
    }
}

/// Drains every queue. The counters are checked before the consumers leave, since that would hide
/// what they have leaked.
pub fn drain(machine: &mut Machine) {
    spawn_drains(machine);
    let sim = machine.sim.clone();
    let (quiet_at, limit) = (
        || sim.history.borrow().last_delivery_at + operator::QUIET - MS,
        sim.now() + LIVENESS_TIMEOUT,
    );
    // A damaged queue keeps its messages, so then only what is on its way is waited for.
    let is_sound = sim.history.borrow().flipped.is_none();
    loop {
        while let Some(rest @ 1..) = quiet_at().checked_sub(sim.now()) {
            assert!(sim.now() < limit, "deliveries never end");
            machine.run_for(rest);
        }
        let violation = audit::balances(machine.shards());
        let Some(violation) = violation.filter(|it| is_sound || it.contains("forwarder")) else {
            break;
        };
        assert!(sim.now() + operator::QUIET < limit, "with every queue drained, {violation}");
        sim.history.borrow_mut().last_delivery_at = sim.now();
    }
    machine.finish_tasks();
}

/// Consumers are the way out of a full disk, so they must not need any of it.
fn drain_on_a_full_disk(machine: &mut Machine) {
    faults::fill_disk(machine, 0);
    spawn_drains(machine);
    machine.finish_tasks();
    machine.disk.clear_faults();
}

/// A commit can be torn only if one shard lags while another goes on, and the crash comes just then.
/// Chance seldom brings that about.
fn crash_during_a_relay(machine: &mut Machine) {
    let (sim, committed) = (machine.sim.clone(), Rc::new(Cell::new(0)));
    machine.run_client("relay", relay::set_up(sim.clone()));
    sim.forbids_connection_loss.set(false);
    machine.spawn("relay", relay::run(sim.clone(), committed.clone()));
    let before_stall = sim.index(1..relay::MESSAGES);
    machine.run_until(LIVENESS_TIMEOUT, |_| committed.get() >= before_stall);
    for _ in 0..sim.shards.get() {
        machine.process().stall_something(sim.now() + SECOND);
    }
    machine.run_for(sim.log_uniform(SECOND));
    machine.end(Exit::Crash);
    start(machine);
    sim.forbids_connection_loss.set(true);
    machine.run_client("relay check", relay::inspect(sim.clone(), committed.get()));
}

fn expect_agreement(machine: &mut Machine) {
    let race_queues = machine.sim.history.borrow().race_queues.clone();
    let names: Vec<_> = race_queues.iter().map(String::as_str).chain(races::SHARED_NAMES).collect();
    machine.eventually(|machine| audit::topologies(machine.process(), &names));
}

/// With no client and no message, the broker holds no memory and next to no disk.
fn expect_nothing_left(machine: &mut Machine) {
    await_idle(machine);
    let sim: Rc<Sim> = machine.sim.clone();
    // A journal is retired at twice an extent and its last checkpoint.
    let checkpoint_bytes = 4096 * sim.plan.queues.len();
    let allowed_bytes =
        2 * (sim.shards.get() * boot::settings(&sim).budget().extent_bytes + checkpoint_bytes);
    machine.eventually(|machine| {
        let [journals, segments] =
            [FileKind::Journal, FileKind::Segment].map(|it| machine.disk.bytes_of(it));
        let on_disk = (segments > 0 || journals > allowed_bytes as u64)
            .then(|| format!("{journals} bytes of journals and {segments} of segments"));
        let cached_bytes: usize = machine.process().shards().map(Shard::cached_bytes).sum();
        let in_memory = (cached_bytes > 0).then(|| format!("{cached_bytes} bytes in memory"));
        let left = on_disk.or(in_memory).map(|it| format!("an empty broker keeps {it}"));
        left.or_else(|| audit::balances(machine.shards()))
            .or_else(|| audit::account_is_clear(machine.shards()))
    });
    expect_agreement(machine);
}
