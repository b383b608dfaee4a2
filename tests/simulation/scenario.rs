//! The course of one seed: several troubled lives of the broker, and a last one that turns calm.

use std::rc::Rc;

use leveret::shard::Shard;
use leveret::store::{DiskOp, FileKind, RecoveryError};

use crate::clients::{admin, clerk, crowd, operator, races};
use crate::history::Ending;
use crate::plan::{Plan, Role};
use crate::process::Fuse;
use crate::sim::{Event, MS, SECOND, Sim, trace};
use crate::verdict::Verdict;
use crate::world::{PATIENCE, World};
use crate::{audit, boot, faults};

/// Panics if the broker breaks a promise. Returns a digest of all that clients have read.
pub fn run(seed: u64) -> u32 {
    let mut rng = fastrand::Rng::with_seed(seed);
    let sim = Sim::new(Plan::draw(&mut rng), rng);
    trace!(sim, "{:#?}", sim.plan);
    let world = &mut World::new(sim.clone());
    for _ in 0..sim.number(0..=4) {
        troubled_life(world);
    }
    let has_started =
        if sim.plan.flips_bit { start_with_flipped_bit(world) } else { last_life(world) };
    if has_started {
        world.have("racer", races::clear_up(sim.clone()));
        if sim.plan.fills_disk && sim.percent(30) {
            drain_on_a_full_disk(world);
        }
        drain(world);
        let now = sim.moment();
        Verdict::new(&sim.plan, &sim.history.borrow()).check_nothing_is_lost(now);
        world.have("operator", operator::clear_up(sim.clone()));
        expect_no_residue(world);
        world.stop();
        start(world);
        world.have("roll call", operator::take_roll(sim.clone()));
        drain(world);
        expect_no_residue(world);
    }
    let history = sim.history.borrow();
    Verdict::new(&sim.plan, &history).check_safety();
    history.digest
}

fn shard_count(sim: &Sim) -> usize {
    match sim.number(0..=49) {
        0 => sim.pick(&[sim.index(9..33), sim.index(9..64), 64]),
        1..5 => sim.index(5..9),
        _ => sim.index(1..5),
    }
}

fn start(world: &mut World) {
    let sim = world.sim.clone();
    world
        .start(|| shard_count(&sim))
        .unwrap_or_else(|error| panic!("the broker does not start: {error}"));
}

fn spawn_clients(world: &mut World) {
    let sim = &world.sim.clone();
    sim.is_busy.set(true);
    for _ in 0..sim.number(1..=3) {
        world.spawn("publisher", crowd::attend(sim.clone(), crowd::publish));
    }
    for _ in 0..sim.number(0..=3) {
        world.spawn("consumer", crowd::attend(sim.clone(), crowd::consume));
    }
    for _ in 0..sim.pick(&[0, 0, 1, 3]) {
        world.spawn("racer", races::race(sim.clone()));
    }
    for queue in sim.plan.queues_where(|it| it.is_governed) {
        world.spawn("governor", admin::govern(sim.clone(), queue));
    }
    for queue in sim.plan.queues_where(|it| it.is_redriven) {
        world.spawn("redriver", admin::redrive(sim.clone(), queue));
    }
    for queue in sim.plan.queues_where(|it| it.role == Role::Private) {
        if sim.percent(70) {
            world.spawn("clerk", clerk::work(sim.clone(), queue));
        }
    }
}

/// The steps at which a crash is aimed, and how late: any, or those that checkpoints take.
const CRASH_POINTS: [Fuse; 5] = [
    Fuse { steps: 400, counts: |_| true },
    Fuse { steps: 100, counts: |step| matches!(step, DiskOp::Sync(_)) },
    Fuse { steps: 16, counts: |step| matches!(step, DiskOp::SyncFolder) },
    Fuse { steps: 16, counts: |step| matches!(step, DiskOp::Remove(_)) },
    Fuse {
        steps: 8,
        counts: |step| matches!(step, DiskOp::Sync(file) if file.kind == FileKind::Segment),
    },
];

fn troubled_life(world: &mut World) {
    let sim = world.sim.clone();
    start(world);
    sim.soon(Event::Fault);
    let Fuse { steps, counts } = sim.pick(&CRASH_POINTS);
    let mut fuse = sim.percent(50).then(|| Fuse { steps: sim.number(0..=steps), counts });
    if sim.percent(30) {
        world.process().fuse = fuse.take();
    }
    sim.history.borrow_mut().is_set_up = false;
    world.spawn("operator", operator::set_up(sim.clone()));
    if world.run_until(5 * SECOND, World::has_no_tasks) && sim.history.borrow().is_set_up {
        world.process().fuse = world.process().fuse.take().or(fuse);
        spawn_clients(world);
        world.run_for(
            sim.pick(&[10 * MS, 100 * MS, SECOND, 4 * SECOND]) * sim.number(1..=100) / 100,
        );
    }
    if world.has_crashed() || sim.percent(50) { world.end(Ending::Crash) } else { world.stop() }
}

fn calm_down(world: &mut World) {
    world.sim.is_calm.set(true);
    // Publishers are blocked for longer than their heartbeats allow them to be silent.
    if world.sim.plan.fills_disk && world.sim.percent(20) {
        faults::fill_disk(world, 0);
        world.run_for(3 * SECOND);
    }
    world.sim.is_busy.set(false);
    world.disk.mend();
    world.finish_tasks();
    await_desertion(world);
}

fn await_desertion(world: &mut World) {
    world.settle(|world| {
        (!world.process().is_deserted()).then(|| "a connection is never closed".into())
    });
    world.run_for(MS);
}

fn last_life(world: &mut World) -> bool {
    let sim = world.sim.clone();
    world.disk.mend();
    start(world);
    world.have("operator", operator::set_up(sim.clone()));
    sim.soon(Event::Fault);
    spawn_clients(world);
    world.run_for(sim.number(MS..=2 * SECOND));
    calm_down(world);
    // The catalog tries once a second what the disk has refused.
    if sim.history.borrow().disk_has_failed {
        world.run_for(SECOND + MS);
    }
    sim.is_orderly.set(true);
    world.have("inspector", races::inspect(sim.clone()));
    expect_agreement(world);
    true
}

/// Returns false if the damage stops the start, as it may if it says where.
fn start_with_flipped_bit(world: &mut World) -> bool {
    let sim = world.sim.clone();
    let flipped = world.disk.flip_bit();
    trace!(sim, "flipped {flipped:?}");
    sim.history.borrow_mut().flipped = flipped;
    sim.is_calm.set(true);
    sim.is_orderly.set(true);
    world.disk.mend();
    match (world.start(|| shard_count(&sim)), flipped) {
        (Ok(()), _) => true,
        (Err(RecoveryError::Damage(it)), Some((file, offset)))
            if it.file == file && it.offset <= offset =>
        {
            false
        }
        (Err(error), _) => panic!("with a bit flipped at {flipped:?}, the broker says: {error}"),
    }
}

fn spawn_drains(world: &mut World) {
    world.sim.history.borrow_mut().last_delivery_at = world.sim.now();
    for queue in 0..world.sim.plan.queues.len() {
        world.spawn("drain", operator::drain(world.sim.clone(), queue));
    }
}

/// The counters are looked at just before the consumers leave, which would hide what they leaked.
fn drain(world: &mut World) {
    spawn_drains(world);
    let sim = world.sim.clone();
    let (quiet_at, limit) =
        (|| sim.history.borrow().last_delivery_at + operator::QUIET - MS, sim.now() + PATIENCE);
    // A damaged queue keeps its messages, so then only what is on its way is waited for.
    let is_sound = sim.history.borrow().flipped.is_none();
    loop {
        while let Some(rest @ 1..) = quiet_at().checked_sub(sim.now()) {
            assert!(sim.now() < limit, "deliveries never end");
            world.run_for(rest);
        }
        let complaint = audit::balances(world.process());
        let Some(complaint) = complaint.filter(|it| is_sound || it.contains("forwarder")) else {
            break;
        };
        assert!(sim.now() + operator::QUIET < limit, "with every queue drained, {complaint}");
        sim.history.borrow_mut().last_delivery_at = sim.now();
    }
    world.finish_tasks();
}

/// Consumers are the way out of a full disk, so they must not need any of it.
fn drain_on_a_full_disk(world: &mut World) {
    faults::fill_disk(world, 0);
    spawn_drains(world);
    world.finish_tasks();
    world.disk.mend();
}

fn expect_agreement(world: &mut World) {
    let leftovers = world.sim.history.borrow().leftovers.clone();
    let names: Vec<_> = leftovers.iter().map(String::as_str).chain(races::CONTESTED).collect();
    world.settle(|world| audit::replicas(world.process(), &names));
}

/// With no client and no message, the broker holds no memory and next to no disk.
fn expect_no_residue(world: &mut World) {
    await_desertion(world);
    let sim: Rc<Sim> = world.sim.clone();
    // A journal is retired at twice an extent and its last checkpoint.
    let checkpoint_bytes = 4096 * sim.plan.queues.len();
    let allowed_bytes =
        2 * (sim.shards.get() * boot::settings(&sim).budget().extent_bytes + checkpoint_bytes);
    world.settle(|world| {
        let [journals, segments] =
            [FileKind::Journal, FileKind::Segment].map(|it| world.disk.bytes_of(it));
        let on_disk = (segments > 0 || journals > allowed_bytes as u64)
            .then(|| format!("{journals} bytes of journals and {segments} of segments"));
        let cached_bytes: usize = world.process().shards().map(Shard::cached_bytes).sum();
        let in_memory = (cached_bytes > 0).then(|| format!("{cached_bytes} bytes in memory"));
        let residue = on_disk.or(in_memory).map(|it| format!("an empty broker keeps {it}"));
        residue.or_else(|| audit::balances(world.process()))
    });
    expect_agreement(world);
}
